// A held call's parts, as its card shows them, and the exact request behind them.

import { get } from "./api.js";
import { fill, h } from "./dom.js";
import { number } from "./format.js";

/** How many characters of a call are laid out at a time. A line with an element of its own counts for some more. */
const PORTION = 100_000;
const PER_LINE = 30;
const SIGNS = { "+": ["added", "+"], "-": ["removed", "−"], " ": ["same", ""], "@": ["header", ""] };

/** A huge call would freeze the page, so it comes in portions. `unread` says so beside the buttons. */
export function partsView(parts, unread) {
  const more = h("button.show-more", { onclick: extend }, "Show more");
  const view = h("div.parts", more);
  const steps = layOut(parts, (element) => more.before(element));
  let left = parts.reduce((sum, { text }) => sum + (text?.length ?? 0), 0);
  function extend() {
    let step = {};
    for (let room = PORTION; room > 0 && !(step = steps.next()).done; room -= step.value + PER_LINE) left -= step.value;
    more.hidden = unread.hidden = step.done;
    const rest = left > 0 ? `${number(left)} more characters of the call are` : "The end of the call is";
    fill(unread, !step.done && `${rest} not shown yet.`);
  }
  extend();
  return view;
}

/** Adds a little at each step, and yields how many characters that was. */
function* layOut(parts, add) {
  for (const { title, name, kind, text, fields } of parts) {
    const box = h(kind === "fields" ? "dl.part.fields" : `div.part.${kind}`);
    const heading = h("h3", title, name && h("code", name));
    // Headers seldom matter, and stay in view so that none is hidden.
    add(h(["Headers", "Tool", "MCP message"].includes(title) ? "section.minor" : "section", heading, box));
    if (kind === "fields") box.append(...fields.flatMap(([key, value]) => [h("dt", key), h("dd", value)]));
    else if (kind === "text") yield* inPieces(text, box);
    else if (kind === "script") yield* scriptLines(text, box);
    else yield* diffLines(text, box);
  }
}

function* inPieces(text, element) {
  for (let start = 0, end; start < text.length; start = end) {
    // A piece must not end inside a surrogate pair, which could be an invisible character.
    end = Math.min(text.length, start + PORTION + Number(text.codePointAt(start + PORTION - 1) > 0xffff));
    element.append(h("span", text.slice(start, end)));
    yield end - start;
  }
}

/** The mark in the margin is drawn by CSS, so that it is not copied and no text can imitate it. */
function addLine(box, style, mark) {
  const content = h("span");
  box.append(h(`div.line.${style}`, { "data-mark": mark }, content));
  return content;
}

function* scriptLines(text, box) {
  for (const [at, line] of text.replace(/\n$/, "").split("\n").entries()) {
    yield* inPieces(line, addLine(box, "same", String(at + 1)));
    yield 1;
  }
}

function* diffLines(text, box) {
  const lines = text ? text.split("\n") : [];
  for (const [at, line] of lines.entries()) {
    const [own, other] = [line.slice(1), counterpart(lines, at)?.slice(1)];
    const content = addLine(box, ...SIGNS[line[0]]);
    const isCompared = other !== undefined && own.length + other.length < PORTION / 10;
    if (isCompared) fill(content, withChangeMarked(own, other));
    else yield* inPieces(own, content);
    yield 2 + (isCompared ? own.length : 0);
  }
}

/** The other line, where one line replaces one line. */
function counterpart(lines, at) {
  const first = lines[at][0] === "+" ? at - 1 : at;
  const signs = [-1, 0, 1, 2].map((step) => lines[first + step]?.[0] ?? " ").join("");
  return /^[^-]-\+[^+]$/.test(signs) ? lines[first === at ? at + 1 : first] : undefined;
}

function withChangeMarked(line, otherLine) {
  const [own, other] = [Array.from(line), Array.from(otherLine)];
  const most = Math.min(own.length, other.length);
  let [start, end] = [0, 0];
  while (start < most && own[start] === other[start]) start += 1;
  while (start + end < most && own.at(-1 - end) === other.at(-1 - end)) end += 1;
  const isInWord = (at) => /\w/.test(own[at - 1] ?? "") && /\w/.test(own[at] ?? "");
  while (isInWord(start)) start -= 1;
  while (isInWord(own.length - end)) end -= 1;
  const piece = (from, to) => own.slice(from, to).join("");
  const changed = piece(start, own.length - end);
  return [piece(0, start), changed && h("span.changed", changed), piece(own.length - end)];
}

/** The request as it is stored. It is loaded when somebody opens it. */
export function exactView(id) {
  const content = h("div");
  const load = async () => {
    const { method, url, headers, body, body_is_base64: isBinary } = (await get(`/approvals/${id}`)).request;
    const head = [`${method} ${url}`, ...headers.map(([name, value]) => `${name}: ${value}`)].join("\n");
    const parts = [{ title: "Head", text: head }, { title: isBinary ? "Body, in base64" : "Body", text: body }];
    const unread = h("p.notice");
    fill(content, partsView(parts.filter(({ text }) => text).map((part) => ({ ...part, kind: "text" })), unread), unread);
  };
  const ontoggle = () => view.open && load().catch((error) => fill(content, h("p.problem", error.message)));
  const view = h("details.exact", { ontoggle }, h("summary", "Exact request"), content);
  return view;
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
