// One record of the audit log, as a row that opens.

import { badge, facts, h, runLink } from "./dom.js";
import { usd, when, words } from "./format.js";

const DAMAGED = { kind: "damaged", message: "This record is damaged. Verify the log." };
const TEXTS = ["run", "request", "action", "rule", "verdict", "reason", "message", "approval", "approver", "model"];

function parse(text) {
  const record = JSON.parse(text);
  // An object in place of a text would be taken for an element's attributes.
  const isSound = TEXTS.every((name) => typeof (record[name] ?? "") === "string");
  return isSound && typeof record.kind === "string" && Date.parse(record.at) ? record : { ...DAMAGED, text };
}

/** Whatever was done to a record, it has a row, and the others keep theirs. */
export function item(stored, showsRun) {
  try {
    return row(stored, parse(stored.record), showsRun);
  } catch {
    return row(stored, { ...DAMAGED, text: stored.record }, showsRun);
  }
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

function row({ seq, hash }, record, showsRun) {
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
    if (name === "run" && held) return runLink(held);
    if (name === "approval") return h("a.mono", { href: `/approvals/${encodeURIComponent(held)}` }, held);
    return h("span.mono", typeof held === "string" ? held : JSON.stringify(held));
  };
  const all = () => facts(Object.entries({ seq, ...record, hash }).map(([name, held]) => [name, value(name, held)]));
  const details = h("details", summary);
  details.addEventListener("toggle", () => details.append(all()), { once: true });
  return details;
}
