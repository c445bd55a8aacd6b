// How a call ended, once it has left the list of those that wait.

import { get, sleep } from "./api.js";
import { badge } from "./dom.js";

const STATES = {
  pending: ["warn", "Waiting"],
  approved: ["good", "Approved"],
  denied: ["bad", "Denied"],
  expired: ["neutral", "Expired"],
  void: ["neutral", "Run ended"],
};
const DELIVERIES = {
  waiting: ["warn", "Approved, not sent yet"],
  sent: ["good", "Approved and sent"],
  not_sent: ["bad", "Approved, not sent"],
};
const LONGEST_PAUSE = 5000;

export function standing({ state, decision, delivery, turn }) {
  if (state === "void" && decision) return badge("neutral", "Policy changed");
  if (turn) return turn.is_yours ? badge("warn", "Your turn") : badge("neutral", "Waiting for others");
  return badge(...(DELIVERIES[delivery?.state] ?? STATES[state]));
}

/** Returns a function that follows a closed call, and calls `show` with it until nothing more can change. */
export function endings(show, signal) {
  const followed = new Set();
  // One request at a time, since a run that ends can close a thousand calls.
  let turn = Promise.resolve();
  const load = (id) => (turn = turn.then(() => get(`/approvals/${id}?view=status`, signal).catch((error) => ({ error }))));
  return async (id) => {
    if (followed.has(id)) return;
    followed.add(id);
    for (let pause = 150; !signal.aborted; pause = Math.min(2 * pause, LONGEST_PAUSE)) {
      const approval = await load(id);
      if (approval.error?.code === "not_found") return;
      if (!approval.error) {
        show(approval);
        if (approval.state !== "pending" && !["waiting", "released"].includes(approval.delivery?.state)) return;
      }
      await sleep(pause);
    }
  };
}
