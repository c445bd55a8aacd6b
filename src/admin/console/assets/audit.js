// The audit log, with its filters and verification. The server does the finding.

import { call, get, hasRole, keepFresh } from "./api.js";
import { empty, fill, form, h } from "./dom.js";
import { addressWith, choiceField, filtered, pager, textField, timeFields } from "./filters.js";
import { count, number } from "./format.js";
import { item } from "./records.js";
import { HELD } from "./stale.js";

const PAGE = 100;
/** How many later records are shown above one that a link names. */
const CONTEXT = 3;
const VERIFY_WITHIN = 300_000;
const REASONS = ["any", "policy_denied", "approval_denied", "budget_exhausted", "secret_leak", "tool_changed"];
const KINDS = ["request", "tool_call", "approval_asked", "approval_decided", "run_started", "run_ended", "marked"];
const VERDICTS = { "": "Any", allow: "Allow", ask: "Ask", deny: "Deny", approved: "Approval given", denied: "Approval denied", expired: "Approval expired" };
const FILTERS = {
  searchLabel: "Search the audit log",
  searchHint: "Any text in a record",
  fields: [
    textField("host", "Host"),
    textField("tool", "Tool"),
    choiceField("verdict", "Verdict", VERDICTS),
    textField("reason", "Reason", "any, a code", REASONS),
    textField("approver", "Approver"),
    textField("kind", "Kind", "", KINDS),
    textField("run", "Run"),
    ...timeFields,
  ],
  paging: ["before", "after", "at"],
};

/** The records that the address names, newest first, and whether there are more on each side. */
async function pageAt({ before, after }, read) {
  if (after && !before) {
    const page = await read({ after, limit: PAGE + 1 });
    // Short of a whole page, the newest page has them all.
    if (page.length > PAGE) return { page: page.slice(0, PAGE).toReversed(), hasNewer: true, hasOlder: true };
  }
  const page = await read({ newest_first: true, limit: PAGE + 1, ...(before && { before }) });
  return { page: page.slice(0, PAGE), hasNewer: Boolean(before), hasOlder: page.length > PAGE };
}

async function list(filter, signal) {
  const query = new URLSearchParams(location.search);
  const [at, after, before] = ["at", "after", "before"].map((name) => Number.parseInt(query.get(name), 10) || 0);
  const place = { after, before: at ? at + CONTEXT + 1 : before };
  const read = (range) => get(`/audit?${new URLSearchParams({ ...filter, ...range })}`, signal);
  const readEnd = async () => (await get("/audit?newest_first=true&limit=1", signal))[0]?.seq ?? 0;
  let searchedTo = await readEnd();
  let { page, hasNewer, hasOlder } = await pageAt(place, read);
  const [rows, foot] = [h("div.records"), h("div")];

  // The records that are open belong to the place that Back returns to.
  const opened = new Set(history.state?.opened ?? [at]);
  function row(stored) {
    const details = item(stored, !filter.run);
    details.open = opened.has(stored.seq);
    details.classList.toggle("named", stored.seq === at);
    details.addEventListener("toggle", () => {
      opened[details.open ? "add" : "delete"](stored.seq);
      if (!signal.aborted) history.replaceState({ ...history.state, opened: [...opened] }, "");
    });
    return details;
  }

  function drawFoot() {
    const [newest, oldest] = [page[0]?.seq, page.at(-1)?.seq];
    const none = Object.keys(filter).length > 0 || hasNewer
      ? empty("No record matches", "A host, a tool, a reason and a name must be given in full.")
      : empty("Nothing is recorded yet", "Every request and every decision will be listed here.");
    const pages = pager(
      hasNewer && ["‹ Newer", { after: newest, before: "", at: "" }],
      page.length > 0 && `Records ${number(newest)} to ${number(oldest)}`,
      hasOlder && ["Older ›", { before: oldest, after: "", at: "" }],
    );
    fill(foot, page.length === 0 && none, pages);
  }

  /** Searches only what has been logged since the last time. */
  async function addNew() {
    const end = await readEnd();
    if (end <= searchedTo) return null;
    const news = await read({ after: Math.max(searchedTo, page[0]?.seq ?? 0), newest_first: true, limit: PAGE + 1 });
    if (news.length > 0 && matchMedia("(hover)").matches && rows.matches(":hover")) return HELD;
    searchedTo = end;
    if (news.length === 0) return null;
    const all = [...news, ...page];
    // A record that is being read stays, unless so many have come that some between would be missing.
    const lastOpen = news.length > PAGE ? -1 : all.findLastIndex(({ seq }) => opened.has(seq));
    page = all.slice(0, Math.min(10 * PAGE, Math.max(PAGE, lastOpen + 1)));
    hasOlder ||= all.length > page.length;
    rows.prepend(...news.map(row));
    while (rows.children.length > page.length) rows.lastChild.remove();
    return drawFoot();
  }

  rows.append(...page.map(row));
  drawFoot();
  if (!hasNewer) keepFresh(addNew, signal);
  const isMissing = at > 0 && !page.some(({ seq }) => seq === at);
  return [
    isMissing && h("p.notice.bad", `Record ${number(at)} is not in the log. These are the records around its place.`),
    hasNewer && h("p.earlier", h("small", "New records do not appear on this page. ", h("a", { href: addressWith({ before: "", after: "", at: "" }) }, "Go to the newest"))),
    h("div.panel", rows, foot),
  ];
}

export async function auditPage(main, signal) {
  const verdict = h("div", { role: "status" });
  async function verify() {
    fill(verdict, h("p.notice.neutral", "Verifying…"));
    const reply = await call("/audit/verification", { signal, patience: VERIFY_WITHIN }).finally(() => fill(verdict));
    const { ok, records: sound, head, problem, broken_at: at } = await reply.json();
    const intact = [`The log is intact: ${count(sound, "record")}, ending in `, h("span.mono", head), "."];
    const broken = [`The log is not intact: ${problem}. `, at && h("a", { href: `/audit?at=${at}` }, `Show record ${at}`)];
    fill(verdict, ok ? h("p.notice.good", intact) : h("p.notice.bad", broken));
  }

  const view = filtered(FILTERS, list, signal);
  await view.show();
  const verifying = hasRole("admin", "approver", "viewer") && form("form", verify, h("button", "Verify"));
  fill(main, h("header.title", h("h1", "Audit log"), view.clear, view.search, verifying), verdict, view.bar, view.results);
}
