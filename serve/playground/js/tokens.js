/** A reply's tokens. A click, a tap or the arrow keys select one, to show its probability. */
class TokenStrip {
  count = 0;
  forcedCount = 0;
  #strip;
  #readout;
  #scroll;
  #decoder = new TextDecoder(); // a token may hold part of a character
  #selected = null;
  #colouring;
  #values = new Map(); // what processors emitted, by token

  constructor(node) {
    [this.#strip, this.#readout] = [node.querySelector("pre"), node.querySelector(".probability")];
    this.#scroll = new Autoscroll(this.#strip);
    this.#colouring = node.querySelector(".colouring select");
    this.#colouring.onchange = () => this.#colour();
    this.#strip.onclick = ({ target }) => target.title && this.#select(target);
    this.#strip.onkeydown = (event) => this.#move(event);
  }

  add(tokens) {
    const nodes = tokens.map(({ token, bytes, logprob, forced, values }) => {
      const text = bytes.length ? this.#decoder.decode(Uint8Array.from(bytes), { stream: true }) : token;
      const percent = (100 * Math.exp(logprob)).toPrecision(3);
      const title = `The model gave ${JSON.stringify(token)} ${percent}%${forced ? ", and it was forced" : ""}.`;
      const emitted = Object.entries(values ?? {}).map(([name, value]) => ` ${name} is ${value?.toPrecision(3)}.`);
      const node = element(forced ? "mark" : "span", text, { title: title + emitted.join("") });
      if (values) this.#offer(node, values);
      return node;
    });
    show(this.#strip, ...nodes);
    if (this.#values.size) this.#colour();
    this.#scroll.update();
    this.count += tokens.length;
    this.forcedCount += tokens.filter((token) => token.forced).length;
  }

  /** The first value that comes is the one that colours the tokens, until another is chosen. */
  #offer(node, values) {
    const [select, isFirst] = [this.#colouring, !this.#values.size];
    this.#values.set(node, values);
    const known = [...select.options].map((option) => option.value);
    select.append(...Object.keys(values).filter((name) => !known.includes(name)).map((name) => new Option(name)));
    if (isFirst) [select.selectedIndex, select.parentElement.hidden] = [1, false];
  }

  /** From no colour for the reply's lowest value, to the most for its highest. */
  #colour() {
    const numbers = [...this.#values.values()].map((values) => values[this.#colouring.value]).filter(Number.isFinite);
    const [low, high] = [Math.min, Math.max].map((pick) => numbers.reduce((a, b) => pick(a, b), numbers[0]));
    for (const [node, { [this.#colouring.value]: value }] of this.#values) {
      const share = Number.isFinite(value) ? (50 * (value - low)) / (high - low || 1) : null;
      node.style.background = share === null ? "" : `color-mix(in srgb, var(--accent) ${share}%, transparent)`;
    }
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
