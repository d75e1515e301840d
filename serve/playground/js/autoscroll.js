/** Keeps the end of a growing node in view, from when the reader scrolls to it until they leave. */
class Autoscroll {
  #node;
  #isOn = true;
  #top = 0; // where the node was last seen or put
  #isDue = false;

  constructor(node) {
    this.#node = node;
    node.addEventListener("scroll", () => this.#noticeScrolling());
    // A wheel or a key scrolls smoothly, and our next jump would cancel that before it had moved.
    const leave = (isUpward) => (this.#isOn &&= !(isUpward && node.scrollTop > 0));
    node.addEventListener("wheel", ({ deltaY }) => leave(deltaY < 0), { passive: true });
    node.addEventListener("keydown", ({ key }) => leave(["ArrowUp", "PageUp", "Home"].includes(key)));
  }

  /** Call after adding to the node. It scrolls once a frame, since each time lays the page out. */
  update() {
    if (this.#isDue) return;
    this.#isDue = true;
    requestAnimationFrame(() => {
      this.#isDue = false;
      this.#noticeScrolling();
      if (this.#isOn) this.toEnd();
    });
  }

  toEnd() {
    this.#node.scrollTop = this.#node.scrollHeight;
    [this.#isOn, this.#top] = [true, this.#node.scrollTop];
  }

  pause() {
    this.#isOn = false;
  }

  #noticeScrolling() {
    const { scrollTop, scrollHeight, clientHeight } = this.#node;
    const below = scrollHeight - scrollTop - clientHeight;
    // A node that shrinks scrolls up by itself, but then it is still at its end.
    if (scrollTop < this.#top) this.#isOn = below < 1;
    if (scrollTop > this.#top) this.#isOn ||= below < 40;
    this.#top = scrollTop;
  }
}
