// Shortcuts, and telling them from text that is typed while no field has the focus.
//
// A key that is no shortcut starts a line of text, which lasts until Enter, Esc or a click on a link or button.
// An approval needs a line of its own: one letter after a pause, then Enter.

/** The silence that must come before a letter that approves. */
const PAUSE = 600;
/** After this much silence, shortcuts that decide nothing work again within a line of text. */
const LONG_PAUSE = 2000;
/** How long a letter waits for its Enter. */
const CONFIRM_WITHIN = 5000;

const bindings = new Set();
let lastKeyAt = 0;
let isInText = false;
/** The button that the last key chose. */
let chosen = null;
/** The name of the field in which the current line was begun. */
let writingIn = null;

/**
 * Single keys, which do nothing in a field or a dialog. An action gets `{ isAlone }`, which says that its key is no
 * part of a text. It returns false if it had nothing to act on.
 */
export function shortcuts(actions, signal) {
  bindings.add(actions);
  signal.addEventListener("abort", () => bindings.delete(actions));
}

/** Whether a key was pressed within the last `millis`. */
export const isTyping = (millis) => performance.now() - lastKeyAt < millis;

/** Has the next key press `button`, if that key is Enter. */
export function choose(button) {
  chosen = button;
  button.focus();
}

/** The rest of the line goes to the field with this name, even if it loses the focus or is drawn anew. */
export function writeIn(field) {
  [isInText, writingIn] = [true, field.name];
}

/** Keeps Space and Enter from pressing a button just because it has the focus. */
export function withoutKeys(button) {
  const block = (event) => [" ", "Enter"].includes(event.key) && event.preventDefault();
  for (const type of ["keydown", "keyup"]) button.addEventListener(type, block);
  return button;
}

function endLine() {
  [isInText, writingIn, chosen] = [false, null, null];
}

function onKey(event) {
  const { key } = event;
  // A browser's autofill sends events that have no key.
  if (!key || ["Shift", "Control", "Alt", "Meta"].includes(key) || event.isComposing) return;
  const silence = event.timeStamp - lastKeyAt;
  const isPlain = !event.ctrlKey && !event.metaKey && !event.altKey;
  const button = chosen;
  [lastKeyAt, chosen] = [event.timeStamp, null];

  if (button?.matches(":focus") && key === "Enter" && isPlain && silence < CONFIRM_WITHIN) button.click();
  button?.blur();

  if (key === "Tab") writingIn = null;
  const isCharacter = key.length === 1 && isPlain;
  let field = event.target.closest("input, textarea");
  if (!field && writingIn && (isCharacter || key === "Enter" || key === "Backspace")) {
    field = document.getElementsByName(writingIn)[0];
    field?.focus();
  }
  if (key === "Escape") field?.blur();
  if (key === "Enter" || key === "Escape") return endLine();
  if (!isCharacter) return;
  const isTaken = field || document.querySelector("dialog");
  if (isTaken || button) isInText = true;
  // A space by itself scrolls the page.
  if (isTaken || key === " ") return;

  const action = [...bindings].find((actions) => Object.hasOwn(actions, key))?.[key];
  const mayAct = action && (!isInText || silence >= LONG_PAUSE);
  if (!mayAct || action({ isAlone: !isInText && silence >= PAUSE }) === false) isInText = true;
  else event.preventDefault();
}

document.addEventListener("keydown", onKey, { capture: true });
document.addEventListener("pointerup", (event) => event.target.closest("a, button") && endLine());
// The first keys in a window may be the end of what was typed in another.
addEventListener("focus", (event) => ([lastKeyAt, chosen] = [event.timeStamp, null]));
