// The queue. Rows are added only at the end and stay when they close, so nothing moves under the pointer.

import { Card, standing } from "./card.js";
import { badge, empty, fill, h } from "./dom.js";
import { number, when } from "./format.js";
import { shortcuts } from "./keyboard.js";
import { onPending } from "./pending.js";

export function queuePage(main, signal, wanted) {
  /** By id, in order of arrival. */
  const rows = new Map();
  /** The ids of calls whose answer is on its way, or has closed them. */
  const answered = new Set();
  let card = null;

  const list = h("ol.rows");
  const heading = h("h1", "Waiting");
  const clear = h("button.quiet", { onclick: clearClosed, hidden: true }, "Clear finished");
  const search = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter the queue" });
  const side = h("aside.panel", h("header", heading, clear), search, list);
  const stage = h("section.stage");
  const layout = h("div.queue", { hidden: true }, side, stage);
  const nothing = empty(
    "Nothing is waiting for you",
    "When a rule says ",
    h("code", 'action = "ask"'),
    ", the call is held and appears here at once. ",
    h("a", { href: "/audit?search=approval_decided" }, "See past decisions"),
  );
  nothing.hidden = true;
  fill(main, layout, nothing);

  const applyFilter = (row) => (row.item.hidden = !row.text.includes(search.value.trim().toLowerCase()));
  search.addEventListener("input", () => rows.forEach(applyFilter));

  function add({ id, summary, run, created_at, concerns }) {
    const onclick = (event) => {
      event.preventDefault();
      open(id);
    };
    const status = h("span", when(created_at));
    const link = h("a", { href: `/approvals/${id}`, onclick }, h("span.what", summary), h("small", h("span.mono", run), status));
    const text = [id, summary, run, ...concerns.map(({ rule }) => rule)].join(" ").toLowerCase();
    const row = { id, text, link, status, item: h("li", link), isOpen: true };
    rows.set(id, row);
    applyFilter(row);
    list.append(row.item);
  }

  function close(row, mark) {
    row.isOpen = false;
    row.item.classList.add("closed");
    fill(row.status, mark);
    clear.hidden = false;
  }

  function clearClosed() {
    for (const row of rows.values()) {
      if (row.isOpen) continue;
      row.item.remove();
      rows.delete(row.id);
    }
    clear.hidden = true;
    if (!rows.has(card?.id)) open(nextOpen()?.id);
  }

  const visible = () => [...rows.values()].filter(({ item }) => !item.hidden);

  function nextOpen() {
    const all = visible();
    const later = all.slice(all.findIndex(({ id }) => id === card?.id) + 1);
    return [...later, ...all].find(({ id, isOpen }) => isOpen && !answered.has(id));
  }

  function step(by) {
    const all = visible();
    const row = all[all.findIndex(({ id }) => id === card?.id) + by];
    if (!row) return;
    open(row.id);
    row.item.scrollIntoView({ block: "nearest" });
  }

  /** A card that somebody else has closed stays, since the next keys were meant for it. */
  function moveOn() {
    const next = (!card || card.isAnswered) && !signal.aborted && nextOpen();
    if (next) open(next.id);
  }

  const events = {
    onAnswered({ id }) {
      answered.add(id);
      moveOn();
    },
    onStillOpen: ({ id }) => answered.delete(id),
    onClosed({ id }, approval) {
      if (rows.has(id)) close(rows.get(id), standing(approval));
    },
  };

  function open(id) {
    rows.get(card?.id)?.link.removeAttribute("aria-current");
    rows.get(id)?.link.setAttribute("aria-current", "true");
    const typedAhead = card?.takeTypedAhead() ?? null;
    card = id ? new Card(id, events) : null;
    fill(stage, card?.element);
    scrollTo(0, 0);
    history.replaceState(null, "", id ? `/approvals/${id}` : "/");
    arrange();
    if (typedAhead !== null) card?.continueReason(typedAhead);
  }

  function arrange() {
    layout.hidden = !card && rows.size === 0;
    nothing.hidden = !layout.hidden;
  }

  if (wanted) open(wanted);
  onPending((pending) => {
    const byId = new Map(pending.map((approval) => [approval.id, approval]));
    for (const approval of pending) if (!rows.has(approval.id)) add(approval);
    for (const row of rows.values()) if (row.isOpen && !byId.has(row.id)) close(row, badge("neutral", "Closed"));
    fill(heading, pending.length ? `${number(pending.length)} waiting` : "Nothing waiting");
    rows.get(card?.id)?.link.setAttribute("aria-current", "true");
    card?.update(byId.get(card.id));
    moveOn();
    arrange();
  }, signal);

  const ticking = setInterval(() => card?.tick(), 1000);
  signal.addEventListener("abort", () => clearInterval(ticking));
  const approve = (scope) => ({ isAlone }) => Boolean(isAlone && card?.chooseApproval(scope));
  const deny = () => Boolean(card?.focusReason());
  shortcuts({ j: () => step(1), k: () => step(-1), a: approve("once"), r: approve("run"), d: deny }, signal);
}
