// The server puts these in the page: "repaired" or "failed", for the diagnostics that are either.
const OUTCOMES = JSON.parse(document.body.dataset.outcomes);

/** One reply of the model, on screen and as the messages that later requests send back. */
class Reply {
  node = fromTemplate("reply");
  callList = new CallList(this.#part(".calls"));
  #tokens = new TokenStrip(this.#part(".tokens"));
  #texts = { reasoning_content: this.#part(".reasoning p"), content: this.#part(".content") };
  #askedAt = performance.now();
  #first = null; // when the first tokens came, and how many they were
  #lastAt = null;
  #ending = [];

  get isEmpty() {
    return !this.callList.calls.length && Object.values(this.#texts).every((node) => !node.textContent);
  }

  get messages() {
    const texts = Object.entries(this.#texts).map(([field, node]) => [field, node.textContent]);
    const { calls, results } = this.callList;
    return [{ role: "assistant", ...Object.fromEntries(texts), tool_calls: calls }, ...results];
  }

  add(chunk) {
    const { delta = {}, logprobs, finish_reason: finish } = chunk.choices[0] ?? {};
    for (const [field, node] of Object.entries(this.#texts)) if (delta[field]) show(node, delta[field]);
    for (const call of delta.tool_calls ?? []) this.callList.add(call);
    for (const diagnostic of chunk.diagnostics ?? []) this.#addDiagnostic(diagnostic);
    if (logprobs?.content.length) {
      this.#tokens.add(logprobs.content);
      this.#lastAt = performance.now();
      this.#first ??= { time: this.#lastAt, count: this.#tokens.count };
    }
    if (finish === "length") this.#ending.push("cut off at the token limit");
    if (chunk.usage) {
      const { prompt_tokens: count, prompt_tokens_details: details } = chunk.usage;
      this.#ending.unshift(`prompt of ${count}, ${details.cached_tokens} cached`);
    }
    if (this.#first) this.#showSpeed();
  }

  /** Says why the reply ended early. If it is empty, that is all that stays on screen. */
  interrupt(reason, { isFault }) {
    const alert = this.#part("[role=alert]");
    alert.className = isFault ? "fault" : "hint";
    if (this.isEmpty) this.node.replaceChildren(alert);
    show(alert, reason);
  }

  #part(selector) {
    return this.node.querySelector(selector);
  }

  #addDiagnostic({ code, message }) {
    const outcome = OUTCOMES[code] ?? "note";
    const item = element("li", "", { className: outcome });
    item.append(element("b", outcome), " ", element("code", code), " ", message);
    show(this.#part(".diagnostics"), item);
  }

  #showSpeed() {
    const [first, { count, forcedCount }] = [this.#first, this.#tokens];
    const rate = (1000 * (count - first.count)) / (this.#lastAt - first.time);
    this.#part(".speed").textContent = [
      `${count} tokens, ${forcedCount} forced`,
      `first in ${((first.time - this.#askedAt) / 1000).toFixed(2)} s`,
      ...(Number.isFinite(rate) ? [`${rate.toFixed(1)} tokens/s`] : []),
      ...this.#ending,
    ].join(" · ");
  }
}
