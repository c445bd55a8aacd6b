// Building the page. A string only ever becomes text, with its unseen characters spelled out.

const UNSEEN = /((?:(?![ \n\t])[\p{Cc}\p{White_Space}\p{Default_Ignorable_Code_Point}\u2800\ufff9-\ufffb])+)/u;

const codePoints = (text) =>
  Array.from(text, (c) => `U+${c.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`).join(" ");

/** For a notification or another place that takes no elements. */
export const plain = (text) =>
  text.split(UNSEEN).map((part, at) => (at % 2 ? `[${codePoints(part)}]` : part)).join("");

function append(element, child) {
  if (typeof child !== "string") return element.append(child);
  child.split(UNSEEN).forEach((part, at) => {
    element.append(at % 2 ? h("mark.unseen", { title: "Invisible or control character" }, codePoints(part)) : part);
  });
}

/** Replaces the children. Lists are flattened, and `false`, `null`, `undefined` and `""` are left out. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child) append(element, child);
  return element;
}

function dress(element, classes, rest) {
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(rest[0]?.constructor === Object ? rest.shift() : {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, rest);
}

/** `h("a.button", { href, onclick }, ...children)`. The attributes may be left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return dress(document.createElement(tag), classes, rest);
}

export function svg(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  return dress(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, rest);
}

export const badge = (tone, text) => h(`span.badge.${tone}`, text);
export const runLink = (id) => h("a.mono", { href: `/runs/${encodeURIComponent(id)}` }, id);
export const empty = (title, ...advice) => h("div.empty", h("h2", title), h("p", advice));

/** A list of `[name, value]`, without those that have no value. */
export const facts = (pairs) =>
  h("dl.facts", pairs.filter(([, value]) => value).map(([name, value]) => [h("dt", name), h("dd", value)]));

/** A form whose failure is shown in it, and which is not sent twice at once. */
export function form(selector, submit, ...children) {
  const problem = h("p.problem", { role: "alert" });
  let isBusy = false;
  const onsubmit = async (event) => {
    event.preventDefault();
    if (isBusy) return;
    isBusy = true;
    fill(problem);
    await submit().catch((error) => fill(problem, error.message));
    isBusy = false;
  };
  return h(selector, { onsubmit }, children, problem);
}

/** Asks before `act` is done. With no `act` it only tells. */
export function dialog(title, content, { label, tone, act } = {}) {
  const submit = async () => {
    await act();
    box.close();
  };
  const cancel = h("button", { type: "button", onclick: () => box.close() }, act ? "Cancel" : "Close");
  const buttons = h("div.buttons", cancel, act && h(`button.${tone}`, label));
  const box = h("dialog", { "aria-label": title, onclose: () => box.remove() });
  document.body.append(fill(box, form("form", submit, h("h2", title), content, buttons)));
  box.showModal();
}

/** A message that outlasts the page on which it arose. It replaces the one before, and takes no focus. */
export function toast(...content) {
  const close = h("button.quiet", { onclick: () => box.remove() }, "Dismiss");
  const box = h("div.toast.panel", { role: "alert" }, h("p", content), close);
  document.querySelector(".toast")?.remove();
  document.body.append(box);
}
