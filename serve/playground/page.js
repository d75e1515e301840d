"use strict";
// Whatever comes from the server is put in text nodes, and never parsed as HTML.

const MODES = ["auto", "required", "none"];
const byId = (id) => document.getElementById(id);
const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

const measured = new Set(); // the nodes whose scroll position has been read in this frame
let messages = [];
let running = null; // the AbortController of the reply that is being written
let unanswered = null; // the reply whose calls wait for their results

function element(tag, text, properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

function show(node, ...children) {
  node.append(...children);
  node.closest("[hidden]")?.removeAttribute("hidden");
}

/** Runs `change`, and keeps the end in view unless the reader has scrolled away from it. */
function following(node, change) {
  // Measuring lays the page out. Doing that for every token would freeze it under a fast model.
  if (!measured.has(node)) {
    const wasAtEnd = node.scrollHeight - node.scrollTop - node.clientHeight < 40;
    measured.add(node);
    requestAnimationFrame(() => {
      measured.delete(node);
      if (wasAtEnd) node.scrollTop = node.scrollHeight;
    });
  }
  change();
}

async function request(path, options = {}) {
  const key = byId("key").value.trim();
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  const message = `${response.status}: ${body?.error?.message ?? response.statusText}`;
  throw Object.assign(new Error(message), { status: response.status });
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

async function describeServer() {
  try {
    const props = await (await request("props")).json();
    const facts = [props.model, props.quantize === "none" ? props.dtype : props.quantize, props.device];
    byId("about").textContent = [...facts, props.tool_format ?? "no tool format"].join(" · ");
  } catch (error) {
    byId("about").textContent = error.status === 401 ? "Enter this server's API key." : error.message;
    if (error.status === 503) setTimeout(describeServer, 2000);
  }
}

/** Each tool may be bare, or nested under `function` as OpenAI has it. */
function readTools() {
  const tools = JSON.parse(byId("tools").value.trim() || "[]");
  if (!Array.isArray(tools)) throw new Error("The tools must be a JSON list.");
  const functions = tools.map((tool) => tool?.function ?? tool);
  if (functions.some((one) => typeof one?.name !== "string")) throw new Error("Each tool needs a name.");
  return functions;
}

function offerChoices() {
  const choice = byId("choice");
  const fault = byId("tools-fault");
  try {
    const chosen = choice.value;
    const named = readTools().map(({ name }) => new Option(name, `tool:${name}`));
    choice.replaceChildren(...MODES.map((mode) => new Option(mode)), ...named);
    choice.value = chosen;
    if (!choice.value) choice.value = "auto";
    fault.hidden = true;
  } catch (error) {
    Object.assign(fault, { textContent: error.message, hidden: false });
  }
}

function requestBody(turns) {
  const number = (id) => (byId(id).value === "" ? null : byId(id).valueAsNumber);
  const [choice, system, thinking] = ["choice", "system", "thinking"].map((id) => byId(id).value);
  const named = { type: "function", function: { name: choice.slice("tool:".length) } };
  return {
    messages: [...(system ? [{ role: "system", content: system }] : []), ...turns],
    tools: readTools().map((one) => ({ type: "function", function: one })),
    tool_choice: MODES.includes(choice) ? choice : named,
    chat_template_kwargs: thinking ? { enable_thinking: thinking === "true" } : {},
    temperature: number("temperature"),
    max_tokens: number("limit"),
    logprobs: true, // they say which tokens were forced
    stream: true,
    stream_options: { include_usage: true },
  };
}

class Reply {
  message = { role: "assistant", content: "", reasoning_content: "", tool_calls: [] };
  node = fromTemplate("reply");
  #decoder = new TextDecoder(); // a token may hold part of a character
  #asked = performance.now();
  #first = null;
  #last = null;
  #forced = 0;
  #ending = [];

  part(selector) {
    return this.node.querySelector(selector);
  }

  add(chunk) {
    if (chunk.error) throw new Error(chunk.error.message);
    const { delta = {}, logprobs, finish_reason: finish } = chunk.choices[0] ?? {};
    for (const [field, selector] of [["reasoning_content", ".reasoning p"], ["content", ".content"]]) {
      if (!delta[field]) continue;
      this.message[field] += delta[field];
      show(this.part(selector), delta[field]);
    }
    for (const call of delta.tool_calls ?? []) this.#addCall(call);
    if (logprobs?.content.length) this.#addTokens(logprobs.content);
    for (const { code, message } of chunk.diagnostics ?? []) {
      const item = element("li", message);
      item.prepend(element("code", code));
      show(this.part(".diagnostics"), item);
    }
    if (finish === "length") this.#ending.push("cut off at the token limit");
    if (chunk.usage) {
      const { prompt_tokens: count, prompt_tokens_details: details } = chunk.usage;
      this.#ending.unshift(`prompt of ${count}, ${details.cached_tokens} cached`);
    }
    if (this.#first) this.#showSpeed();
  }

  fail(text) {
    show(this.part(".fault"), text);
    this.part(".speed").hidden = !this.#first;
  }

  results() {
    const fields = this.node.querySelectorAll(".call textarea");
    return this.message.tool_calls.map(({ id }, index) => (
      { role: "tool", tool_call_id: id, content: fields[index].value }
    ));
  }

  takeResults(isOpen) {
    this.part(".calls button").hidden = !isOpen;
    for (const field of this.node.querySelectorAll(".call textarea")) field.readOnly = !isOpen;
  }

  #addCall({ id, type, function: called }) {
    this.message.tool_calls.push({ id, type, function: called });
    const node = fromTemplate("call");
    node.querySelector("b").textContent = called.name;
    node.querySelector("span").textContent = called.arguments;
    show(this.part(".calls"), node);
  }

  #addTokens(tokens) {
    const nodes = tokens.map(({ token, bytes, logprob, forced }) => {
      const text = bytes.length ? this.#decoder.decode(Uint8Array.from(bytes), { stream: true }) : token;
      const title = `The model gave this ${(100 * Math.exp(logprob)).toPrecision(3)}%`;
      return element(forced ? "mark" : "span", text, { title });
    });
    const strip = this.part(".tokens pre");
    following(strip, () => show(strip, ...nodes));
    this.#forced += tokens.filter((token) => token.forced).length;
    this.#last = { time: performance.now(), count: (this.#last?.count ?? 0) + tokens.length };
    this.#first ??= this.#last;
  }

  #showSpeed() {
    const [first, last] = [this.#first, this.#last];
    const rate = (1000 * (last.count - first.count)) / (last.time - first.time);
    this.part(".speed").textContent = [
      `${last.count} tokens, ${this.#forced} forced`,
      `first in ${((first.time - this.#asked) / 1000).toFixed(2)} s`,
      ...(Number.isFinite(rate) ? [`${rate.toFixed(1)} tokens/s`] : []),
      ...this.#ending,
    ].join(" · ");
  }
}

/** Sends any results that are due, and the question if there is one. A failed turn is not kept. */
async function ask(question) {
  if (running) return;
  const [chat, reply, earlier, answered] = [byId("chat"), new Reply(), messages, unanswered];
  const turns = [...earlier, ...(answered?.results() ?? [])];
  if (question) {
    turns.push({ role: "user", content: question });
    chat.append(element("p", question, { className: "question" }));
  }
  chat.append(reply.node);
  chat.scrollTop = chat.scrollHeight;
  answered?.takeResults(false);
  setRunning(new AbortController());
  try {
    const options = { method: "POST", body: JSON.stringify(requestBody(turns)), signal: running.signal };
    for await (const chunk of chunksOf(await request("v1/chat/completions", options))) {
      following(chat, () => reply.add(chunk));
    }
    messages = [...turns, reply.message];
    unanswered = reply.message.tool_calls.length ? reply : null;
  } catch (error) {
    following(chat, () => reply.fail(error.name === "AbortError" ? "Stopped." : error.message));
    if (reply.node.isConnected) byId("message").value ||= question;
  }
  following(chat, () => unanswered?.takeResults(true));
  setRunning(null);
}

function setRunning(controller) {
  running = controller;
  byId("send").hidden = Boolean(running);
  byId("stop").hidden = !running;
}

document.addEventListener("submit", (event) => {
  event.preventDefault();
  if (event.target !== byId("composer")) return ask("");
  const question = byId("message").value.trim();
  if (!question || running) return;
  byId("message").value = "";
  ask(question);
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  if (!event.target.matches("form textarea:read-write")) return;
  event.preventDefault();
  event.target.form.requestSubmit();
});
byId("stop").onclick = () => running.abort();
byId("clear").onclick = () => {
  running?.abort();
  [messages, unanswered] = [[], null];
  byId("chat").replaceChildren();
};
byId("tools").oninput = offerChoices;
byId("key").onchange = describeServer;
offerChoices();
describeServer();
