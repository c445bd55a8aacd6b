// The field for a denial's reason. It is there before its card has loaded, and stays while a person types in it.

import { fill, h } from "./dom.js";
import { writeIn } from "./keyboard.js";

/** Unsent reasons by approval, kept while a person looks at something else. */
const drafts = new Map();

export class Reason {
  /** Shows what was left unsent once the call has closed. */
  note = h("small", { hidden: true });
  #id;
  #isClosed = false;
  #isForNext = false;

  constructor(id) {
    this.#id = id;
    this.input = h("input.reason", {
      name: `reason-${id}`,
      "aria-label": "Reason for denying",
      autocomplete: "off",
      maxlength: 2000,
      onfocus: () => writeIn(this.input),
      oninput: () => this.set(this.input.value),
      onblur: () => this.#draw(),
    });
    this.set(drafts.get(id) ?? "");
  }

  /** True also while the window is in the background. */
  get isFocused() {
    return document.activeElement === this.input;
  }

  focus() {
    this.input.hidden = false;
    this.input.focus();
    this.#draw();
  }

  set(text) {
    if (this.input.value !== text) this.input.value = text;
    if (text) drafts.set(this.#id, text);
    else drafts.delete(this.#id);
    this.#draw();
  }

  /** Empties the field and returns what it held. */
  take() {
    const text = this.input.value;
    this.set("");
    this.input.blur();
    return text;
  }

  /** `isForNext` says that what is typed from now on is meant for the call that follows. */
  setState({ isClosed, isForNext }) {
    [this.#isClosed, this.#isForNext] = [isClosed, isForNext];
    this.#draw();
  }

  #draw() {
    const { input, isFocused } = this;
    input.placeholder = this.#isForNext ? "Reason for denying the next call" : "Reason, for the agent";
    input.hidden = this.#isClosed && !isFocused;
    this.note.hidden = !this.#isClosed || !input.value || (this.#isForNext && isFocused);
    fill(this.note, !this.note.hidden && ["Your reason was not sent: ", input.value]);
  }
}
