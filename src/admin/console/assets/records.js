// Audit records, newest first, for the log and for a run's timeline.

import { get, keepFresh } from "./api.js";
import { badge, empty, facts, fill, form, h, runLink } from "./dom.js";
import { usd, when, words } from "./format.js";

const PAGE = 100;

function parse(text) {
  try {
    const record = JSON.parse(text);
    if (typeof record.kind === "string" && Date.parse(record.at)) return record;
  } catch {
    // It is shown as damaged.
  }
  return { kind: "damaged", message: "This record is damaged. Verify the log." };
}

function label({ kind, reason, verdict = "", status, failed, approver, covered_by: coveredBy, flags = [] }) {
  if (reason) return badge("bad", words(reason));
  if (kind === "request" && (failed || status >= 400)) return badge("bad", failed ? "Failed" : `Failed · ${status}`);
  if (flags.includes("observed")) return badge("warn", `Would ${verdict}`);
  if (coveredBy === "grant" && (status || kind === "tool_call")) return badge("good", "Under a grant");
  const passed = approver && verdict === "ask" ? "Approved" : "Allowed";
  if (kind === "request") return status ? badge("good", `${passed} · ${status}`) : badge("neutral", "Given up");
  if (kind === "approval_decided") return badge({ approved: "good", denied: "bad" }[verdict] ?? "neutral", words(verdict));
  return badge({ approval_asked: "warn", marked: "warn", damaged: "bad" }[kind] ?? "neutral", words(kind));
}

function item({ seq, hash, record: text }, showsRun) {
  const record = parse(text);
  const notes = [
    ...(record.kind === "tool_call" ? [] : record.tools ?? []).map((tool) => `${tool?.name} on ${tool?.server}`),
    record.model,
    record.rule && `rule ${record.rule}`,
    record.approver && (record.covered_by === "grant" ? `granted by ${record.approver} for another call` : `by ${record.approver}`),
    record.budget_usd !== undefined && `budget ${usd(record.budget_usd)}`,
    record.observed && "observed",
    ...(record.flags ?? []),
    record.action && !record.reason && record.message,
  ];
  const summary = h(
    "summary",
    h("time.muted", record.at && when(record.at)),
    h("span", label(record)),
    h("span.what", record.action ?? record.message, h("small", notes.filter(Boolean).join(" · "))),
    h("span.figure", record.cost_usd > 0 && usd(record.cost_usd)),
    showsRun && h("span.wide.mono.muted", record.run),
  );
  const value = (name, held) => {
    if (name === "run") return runLink(held);
    if (name === "approval") return h("a.mono", { href: `/approvals/${encodeURIComponent(held)}` }, held);
    return h("span.mono", typeof held === "string" ? held : JSON.stringify(held));
  };
  const all = () => facts(Object.entries({ seq, ...record, hash }).map(([name, held]) => [name, value(name, held)]));
  const details = h("details", summary);
  Object.assign(details.dataset, { kind: record.kind, request: record.request });
  details.addEventListener("toggle", () => details.append(all()), { once: true });
  return details;
}

/** A timeline needs the record that a request was sent only while it has no outcome. */
function dropAnswered(list) {
  const ofKind = (kind) => [...list.querySelectorAll(`[data-kind="${kind}"]`)];
  const closed = new Set(ofKind("request").map((row) => row.dataset.request));
  for (const row of ofKind("sent")) if (closed.has(row.dataset.request)) row.remove();
}

/** The records that match `filter`. New ones come in at the top, except while the pointer is on the list. */
export async function records(filter, signal, isTimeline = false) {
  const read = (range) => get(`/audit?${new URLSearchParams({ ...filter, limit: PAGE, ...range })}`, signal);
  const items = (page) => page.map((stored) => item(stored, !filter.run));
  const list = h("div.records");
  const none = filter.search
    ? empty("No record matches", "Try a host, a rule, a reason code or a person's name.")
    : empty("Nothing is recorded yet", "Every request and every decision will be listed here.");
  const more = form("form.more", readOlder, h("button", "Show older"));
  let [newest, oldest] = [0, null];

  async function readOlder() {
    const page = await read({ newest_first: true, ...(oldest && { before: oldest }) });
    list.append(...items(page));
    if (isTimeline) dropAnswered(list);
    [newest, oldest] = [newest || (page[0]?.seq ?? 0), page.at(-1)?.seq];
    [more.hidden, none.hidden] = [page.length < PAGE, newest > 0];
  }

  await readOlder();
  // A search reads the whole log, which is too much to repeat.
  if (!filter.search) {
    keepFresh(async () => {
      if (matchMedia("(hover)").matches && list.matches(":hover")) return;
      const page = (await read({ after: newest })).toReversed();
      list.prepend(...items(page));
      if (isTimeline) dropAnswered(list);
      newest = page[0]?.seq ?? newest;
      none.hidden = newest > 0;
    }, signal);
  }
  return fill(h("div.panel"), list, none, more);
}
