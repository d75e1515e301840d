const NOT_RUN = "The call was not run.";

/** A reply's tool calls, each with a field for its result. */
class CallList {
  calls = [];
  #form;
  #fields = [];

  constructor(form) {
    this.#form = form;
  }

  add({ id, type, function: called }) {
    const node = fromTemplate("call");
    node.querySelector("b").textContent = called.name;
    node.querySelector("span").textContent = called.arguments;
    this.calls.push({ id, type, function: called });
    this.#fields.push(node.querySelector("textarea"));
    show(this.#form, node);
  }

  get firstEmpty() {
    return this.#fields.find((field) => !field.value.trim());
  }

  get results() {
    return this.calls.map(({ id }, index) => ({ role: "tool", tool_call_id: id, content: this.#fields[index].value }));
  }

  /** Lets the user write the results. */
  open() {
    for (const field of this.#fields) if (field.value === NOT_RUN) field.value = "";
    this.#setOpen(true);
  }

  /** Fixes the results for sending. A call that the user passed over says so, on screen too. */
  close() {
    for (const field of this.#fields) if (!field.value.trim()) field.value = NOT_RUN;
    this.#setOpen(false);
  }

  #setOpen(isOpen) {
    this.#form.querySelector("button").hidden = !isOpen;
    for (const field of this.#fields) field.readOnly = !isOpen;
  }
}
