// The live list of pending approvals, and notifications of new ones.

import { call, sleep } from "./api.js";
import { plain } from "./dom.js";
import { freshness } from "./stale.js";

/** In seconds. Until the wait is over, silence cannot be told from a lost connection. */
const [WAIT, SLOW] = [10, 5];

const changes = new EventTarget();
let pending = null;

/** Calls `show` with the list once it is known, and again whenever it changes. */
export function onPending(show, signal) {
  changes.addEventListener("change", () => show(pending), { signal });
  if (pending) show(pending);
}

export async function follow(signal, open) {
  // A browser allows six connections to a host, so only one tab keeps one waiting. The others ask now and then.
  let isFirstTab = false;
  const lead = () => {
    isFirstTab = true;
    return new Promise((release) => signal.addEventListener("abort", release));
  };
  navigator.locks?.request("queue", { signal }, lead).catch(() => {});

  let tag = "";
  pending = null;
  async function update(wait) {
    const request = { signal, headers: { "if-none-match": tag }, patience: 2000 * (wait + SLOW) };
    const reply = await call(`/approvals?wait=${wait}`, request);
    if (!reply.ok) return;
    const latest = await reply.json();
    if (pending) announce(pending, latest, open);
    [pending, tag] = [latest, reply.headers.get("etag")];
    changes.dispatchEvent(new Event("change"));
  }

  const attempt = freshness(signal);
  while (!signal.aborted) {
    const wait = isFirstTab ? WAIT : 0;
    if (await attempt(() => update(wait), 1000 * (wait + SLOW))) {
      // Timers crawl in a hidden tab, which is where a notification matters.
      if (!isFirstTab || !document.hidden || pending.length > 50) await sleep(isFirstTab ? 200 : 1500);
    } else {
      tag = "";
      await sleep(2000);
    }
  }
}

function announce(before, after, open) {
  const known = new Set(before.map(({ id }) => id));
  const [first, ...others] = after.filter(({ id }) => !known.has(id));
  if (!first || document.hasFocus() || window.Notification?.permission !== "granted") return;
  const title = others.length ? `${others.length + 1} calls need approval` : "A call needs approval";
  try {
    new Notification(title, { body: plain(first.summary), tag: first.id }).addEventListener("click", () => {
      window.focus();
      open(`/approvals/${first.id}`);
    });
  } catch {
    // Phones allow notifications only from a service worker. The queue must go on regardless.
  }
}
