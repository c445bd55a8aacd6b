// The audit log, with search and verification.

import { get } from "./api.js";
import { empty, fill, form, h, runLink } from "./dom.js";
import { count } from "./format.js";
import { records } from "./records.js";

const TYPING_PAUSE = 250;

export async function auditPage(main, signal) {
  const query = new URLSearchParams(location.search);
  const run = query.get("run");
  const search = h("input", {
    type: "search",
    value: query.get("search") ?? "",
    placeholder: "Search by host, rule, reason or person",
    "aria-label": "Search the audit log",
  });
  const [results, verdict] = [h("div"), h("div", { role: "status" })];
  let [current, typing] = [new AbortController(), null];

  async function show() {
    if (signal.aborted) return;
    current.abort();
    current = new AbortController();
    const filter = Object.fromEntries(Object.entries({ run, search: search.value.trim() }).filter(([, value]) => value));
    history.replaceState(null, "", `/audit?${new URLSearchParams(filter)}`.replace(/\?$/, ""));
    fill(results, await records(filter, AbortSignal.any([signal, current.signal])));
  }

  async function verify() {
    const { ok, records: sound, head, problem } = await get("/audit/verification");
    const intact = [`The log is intact: ${count(sound, "record")}, ending in `, h("span.mono", head), "."];
    fill(verdict, ok ? h("p.notice.good", intact) : h("p.notice.bad", `The log is not intact: ${problem}.`));
  }

  const failed = (error) => error.name === "AbortError" || fill(results, empty("The search failed", error.message));
  search.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(() => show().catch(failed), TYPING_PAUSE);
  });
  const scope = run && h("span.muted", "of ", runLink(run), " · ", h("a", { href: "/audit" }, "all runs"));
  fill(main, h("header.title", h("h1", "Audit log"), scope, search, form("form", verify, h("button", "Verify"))), verdict, results);
  await show().catch((error) => error.name === "AbortError" || Promise.reject(error));
}
