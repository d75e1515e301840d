// Requests to the server. Each failure becomes an Error whose message tells the user what to do.

async function request(path, options = {}) {
  const key = byId("key").value.trim();
  if (/[^ -~]/.test(key)) throw new Error("The API key has a character that no key can have.");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, ...options }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const { status, statusText } = response;
  const body = await response.json().catch(() => null);
  let message = `${status}: ${body?.error?.message ?? statusText}`;
  if (status === 401) message = key ? "That API key is wrong." : "Enter this server's API key.";
  if (status === 429) message = `The server is busy, so send this again in a moment. ${message}`;
  throw Object.assign(new Error(message), { status });
}

/** Yields the chunks of a streamed chat completion. */
async function* streamChat(body, signal) {
  const response = await request("v1/chat/completions", { method: "POST", body: JSON.stringify(body), signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let rest = "";
  for (let piece; !(piece = await read()).done && !signal.aborted; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

/** Shows in the header what the server runs, or why it would not say. */
async function describeServer() {
  const key = byId("key").value;
  let text;
  try {
    const props = await (await request("props")).json();
    const facts = [props.model, props.quantize === "none" ? props.dtype : props.quantize, props.device];
    text = [...facts, props.tool_format ?? "no tool format"].join(" · ");
  } catch (error) {
    text = error.message;
    if (error.status === 503) setTimeout(describeServer, 2000);
  }
  if (byId("key").value === key) byId("about").textContent = text;
}

byId("key").onchange = describeServer;
describeServer();
