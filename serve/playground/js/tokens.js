/** A reply's tokens. A click, a tap or the arrow keys select one, to show its probability. */
class TokenStrip {
  count = 0;
  forcedCount = 0;
  #strip;
  #readout;
  #scroll;
  #decoder = new TextDecoder(); // a token may hold part of a character
  #selected = null;

  constructor(node) {
    [this.#strip, this.#readout] = [node.querySelector("pre"), node.querySelector(".probability")];
    this.#scroll = new Autoscroll(this.#strip);
    this.#strip.onclick = ({ target }) => target.title && this.#select(target);
    this.#strip.onkeydown = (event) => this.#move(event);
  }

  add(tokens) {
    const nodes = tokens.map(({ token, bytes, logprob, forced }) => {
      const text = bytes.length ? this.#decoder.decode(Uint8Array.from(bytes), { stream: true }) : token;
      const percent = (100 * Math.exp(logprob)).toPrecision(3);
      const title = `The model gave ${JSON.stringify(token)} ${percent}%${forced ? ", and it was forced" : ""}.`;
      return element(forced ? "mark" : "span", text, { title });
    });
    show(this.#strip, ...nodes);
    this.#scroll.update();
    this.count += tokens.length;
    this.forcedCount += tokens.filter((token) => token.forced).length;
  }

  #move(event) {
    const { firstChild: first, lastChild: last } = this.#strip;
    const { nextSibling = first, previousSibling = last } = this.#selected ?? {};
    const token = { ArrowRight: nextSibling, ArrowLeft: previousSibling, Home: first, End: last }[event.key];
    if (!token || event.altKey || event.metaKey) return;
    event.preventDefault();
    this.#select(token);
    token.scrollIntoView({ block: "nearest" });
  }

  #select(token) {
    this.#selected?.classList.remove("selected");
    token.classList.add("selected");
    this.#selected = token;
    this.#readout.textContent = token.title;
    this.#scroll.pause();
  }
}
