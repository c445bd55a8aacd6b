// Saying so when what is on the screen is no longer kept up to date.

import { fill, h } from "./dom.js";
import { when } from "./format.js";

/** What a refresh returns if it has news but keeps it back, so that nothing moves under the pointer. */
export const HELD = Symbol("held");

export const staleNotice = h("p.stale", { role: "status", hidden: true });
const troubles = new Map();

function draw() {
  const all = [...troubles.values()];
  const stopped = all.filter(({ why }) => why).sort((one, other) => one.since - other.since)[0];
  staleNotice.hidden = all.length === 0;
  staleNotice.classList.toggle("stopped", Boolean(stopped));
  if (stopped) fill(staleNotice, h("strong", `This page stopped updating at ${when(stopped.since)}. `), stopped.why);
  else fill(staleNotice, all.length > 0 && "Updates are paused while you point at the list.");
}

/** One part of the screen that updates itself, until `signal` ends it. */
export function freshness(signal) {
  const part = {};
  let since = Date.now();
  const set = (trouble) => {
    if (trouble && !signal.aborted) troubles.set(part, trouble);
    else if (!troubles.delete(part)) return;
    draw();
  };
  signal.addEventListener("abort", () => set(null));

  /** Runs one update. It counts as stopped if that fails, or has not ended after `patience` milliseconds. */
  return async function attempt(update, patience) {
    const late = setTimeout(() => set({ since, why: "Tollgate is slow to answer." }), patience);
    try {
      const outcome = await update();
      since = Date.now();
      set(outcome === HELD ? {} : null);
      return true;
    } catch (error) {
      set({ since, why: error.message });
      return false;
    } finally {
      clearTimeout(late);
    }
  };
}
