// The queue. Rows are added only at the end and stay when they close, so nothing moves under the pointer.

import { Card } from "./card.js";
import { badge, empty, fill, h } from "./dom.js";
import { endings, standing } from "./endings.js";
import { count, number, when } from "./format.js";
import { isTyping, shortcuts } from "./keyboard.js";
import { labels } from "./labels.js";
import { onPending } from "./pending.js";

/** How long a call that no longer needs this person stays, so that keys meant for it do not reach the next. */
const LINGER = 3000;

export function queuePage(main, signal, wanted) {
  /** By id, in order of arrival. */
  const rows = new Map();
  /** The ids of calls whose answer is on its way, or has closed them. */
  const answered = new Set();
  let card = null;
  /** When the card's call stopped needing this person. Null if it does, or if they chose to look at it anyway. */
  let doneAt = null;

  const list = h("ol.rows");
  const heading = h("h1", "Waiting");
  const clear = h("button.quiet", { onclick: clearClosed, hidden: true }, "Clear finished");
  const search = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter the queue" });
  const filtered = h("button.quiet.filtered", { onclick: () => filter(""), hidden: true });
  const side = h("aside.panel", h("header", heading, clear), search, filtered, list);
  const stage = h("section.stage");
  const layout = h("div.queue", { hidden: true }, side, stage);
  const nothing = empty(
    "Nothing is waiting for you",
    "When a rule says ",
    h("code", 'action = "ask"'),
    ", the call is held and appears here at once. ",
    h("a", { href: "/audit?kind=approval_decided" }, "See past decisions"),
  );
  nothing.hidden = true;
  fill(main, layout, nothing);

  function filter(text = search.value) {
    if (search.value !== text) search.value = text;
    const wanted = text.trim().toLowerCase();
    for (const row of rows.values()) row.item.hidden = !row.text.includes(wanted);
    arrange();
  }
  search.addEventListener("input", () => filter());
  // A browser that empties the field on Esc need not tell of it.
  search.addEventListener("keydown", ({ key }) => key === "Escape" && filter(""));

  function add({ id, summary, run, created_at, concerns }) {
    const onclick = (event) => {
      event.preventDefault();
      open(id);
    };
    const [what, status] = [h("span.what"), h("span", when(created_at))];
    const link = h("a", { href: `/approvals/${id}`, onclick }, what, h("small", h("span.mono", run), status));
    const text = [id, summary, run, ...concerns.map(({ rule }) => rule)].join(" ").toLowerCase();
    const row = { id, summary, text, link, what, status, item: h("li", link), isOpen: true };
    rows.set(id, row);
    list.append(row.item);
  }

  function relabel() {
    const all = labels([...rows.values()].map(({ summary }) => summary));
    for (const row of rows.values()) {
      if (row.label === all.get(row.summary)) continue;
      row.label = all.get(row.summary);
      // A long word, such as a URL, starts on the line that it is on and breaks anywhere.
      fill(row.what, row.label.split(/(\S{21,})/).map((piece, at) => (at % 2 ? h("span.long", piece) : piece)));
    }
  }

  /** Brings a row up to date with an approval, or with the bare fact that it has closed. */
  function mark(row, approval) {
    const neededMe = needsMe(row);
    row.isOpen &&= approval?.state === "pending";
    row.isForOthers = approval?.turn?.is_yours === false;
    if (row.id === card?.id && neededMe && !needsMe(row)) doneAt = Date.now();
    row.item.classList.toggle("closed", !row.isOpen);
    clear.hidden &&= row.isOpen;
    if (!approval) fill(row.status, badge("neutral", "Closed"));
    else if (approval.turn || approval.state !== "pending") fill(row.status, standing(approval));
  }

  const needsMe = (row) => row.isOpen && !row.isForOthers;

  const followEnding = endings((approval) => {
    if (rows.has(approval.id) && approval.state !== "pending") mark(rows.get(approval.id), approval);
    if (card?.id === approval.id) card.update(approval);
  }, signal);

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

  /** The next call that waits, for this person if there is such a call. */
  function nextOpen() {
    const all = visible();
    const later = all.slice(all.findIndex(({ id }) => id === card?.id) + 1);
    const waiting = [...later, ...all].filter(({ id, isOpen }) => isOpen && id !== card?.id && !answered.has(id));
    return waiting.find(needsMe) ?? waiting[0];
  }

  function step(by) {
    const all = visible();
    const row = all[all.findIndex(({ id }) => id === card?.id) + by];
    if (row) open(row.id);
  }

  /** At once after an answer given here. Otherwise only once the person has had time to see why, and is not typing. */
  function moveOn() {
    const next = !signal.aborted && nextOpen();
    if (!next) return;
    const hasLingered = doneAt !== null && Date.now() - doneAt >= LINGER && !isTyping(LINGER) && !card.hasReason;
    if (card && !card.isAnswered && !(hasLingered && needsMe(next))) return;
    open(next.id);
    if (!needsMe(next)) doneAt = 0;
  }

  const events = {
    onAnswered({ id }) {
      answered.add(id);
      moveOn();
    },
    onStillOpen: ({ id }) => answered.delete(id),
    onClosed({ id }, approval) {
      if (rows.get(id)?.isOpen) mark(rows.get(id), approval);
      followEnding(id);
    },
    onNext: () => open(nextOpen()?.id ?? card.id),
  };

  /** Scrolls only the list: on a phone it lies below the card, which must stay in view. */
  function reveal(item) {
    const [row, box] = [item.getBoundingClientRect(), list.getBoundingClientRect()];
    list.scrollTop += Math.min(row.top - box.top, Math.max(0, row.bottom - box.bottom));
  }

  function open(id) {
    rows.get(card?.id)?.link.removeAttribute("aria-current");
    rows.get(id)?.link.setAttribute("aria-current", "true");
    const typedAhead = card?.takeTypedAhead() ?? null;
    [card, doneAt] = [id ? new Card(id, events) : null, null];
    fill(stage, card?.element);
    scrollTo(0, 0);
    history.replaceState(null, "", id ? `/approvals/${id}` : "/");
    arrange();
    if (rows.has(id)) reveal(rows.get(id).item);
    if (typedAhead !== null) card?.continueReason(typedAhead);
  }

  function arrange() {
    layout.hidden = !card && rows.size === 0;
    nothing.hidden = !layout.hidden;
    card?.offerNext(Boolean(nextOpen()));
    const unseen = [...rows.values()].filter(({ isOpen, item }) => isOpen && item.hidden).length;
    filtered.hidden = unseen === 0;
    fill(filtered, `Show ${count(unseen, "more waiting call")}`);
  }

  if (wanted) open(wanted);
  onPending((pending) => {
    const byId = new Map(pending.map((approval) => [approval.id, approval]));
    const known = rows.size;
    for (const approval of pending) if (!rows.has(approval.id)) add(approval);
    if (rows.size > known) relabel();
    for (const row of rows.values()) {
      if (!row.isOpen) continue;
      mark(row, byId.get(row.id));
      if (!row.isOpen) followEnding(row.id);
    }
    fill(heading, pending.length ? `${number(pending.length)} waiting` : "Nothing waiting");
    rows.get(card?.id)?.link.setAttribute("aria-current", "true");
    if (byId.has(card?.id)) card.update(byId.get(card.id));
    else if (card) followEnding(card.id);
    filter();
    moveOn();
  }, signal);

  const ticking = setInterval(() => {
    card?.tick();
    if (doneAt !== null) moveOn();
  }, 1000);
  signal.addEventListener("abort", () => clearInterval(ticking));
  const approve = (scope) => ({ isAlone }) => Boolean(isAlone && card?.chooseApproval(scope));
  const deny = () => Boolean(card?.focusReason());
  const answers = { a: approve("once"), r: approve("run"), p: approve("always"), d: deny };
  shortcuts({ j: () => step(1), k: () => step(-1), ...answers }, signal);
}
