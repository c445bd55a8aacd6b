// The whole request of a held call, as its card shows it.

import { fill, h } from "./dom.js";
import { count, number } from "./format.js";

/** How many characters of a body are laid out at a time. */
const PORTION = 100_000;

export function requestView({ method, url, headers, body, body_is_base64: isBinary }, unread) {
  const fields = headers.map(([name, value]) => h("div", h("span.muted", `${name}: `), value));
  const head = h("pre.head", h("div", h("strong", method), " ", url), fields);
  if (!body) return [h("h3", "Request", h("small", "no body")), head];
  let lines = 1;
  for (let at = body.indexOf("\n"); at >= 0; at = body.indexOf("\n", at + 1)) lines += 1;
  const size = isBinary ? "binary, shown in base64" : count(lines, "line");
  return [h("h3", "Request"), head, h("h3", "Body", h("small", size)), bodyView(body, unread)];
}

/** A huge body would freeze the page, so it comes in portions. `unread` says so beside the buttons. */
function bodyView(body, unread) {
  const text = h("pre.body");
  const more = h("button", { onclick: extend }, "Show more");
  let shown = 0;
  function extend() {
    // A portion must not end inside a surrogate pair, which could be an invisible character.
    const end = shown + PORTION + Number(body.codePointAt(shown + PORTION - 1) > 0xffff);
    text.append(h("span", body.slice(shown, end)));
    shown = end;
    more.hidden = unread.hidden = shown >= body.length;
    fill(unread, !unread.hidden && `${number(body.length - shown)} more characters of the body are not shown yet.`);
  }
  extend();
  return [text, more];
}

/** The buttons stay in view and can cover the end of the request, which must not look as if it had ended. */
export function goesOn(end) {
  const onclick = () => scrollBy({ top: innerHeight / 2, behavior: "smooth" });
  const cue = h("button.goes-on", { onclick, hidden: true }, "↓ The request goes on");
  const watching = new AbortController();
  const look = () => {
    if (cue.isConnected) cue.hidden = end.getBoundingClientRect().top <= cue.parentElement.getBoundingClientRect().top + 1;
    else watching.abort();
  };
  for (const event of ["scroll", "resize"]) addEventListener(event, look, { signal: watching.signal });
  new ResizeObserver(look).observe(end.parentElement);
  return cue;
}
