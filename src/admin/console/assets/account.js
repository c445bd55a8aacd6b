// The account of a run: its totals, and what it did step by step. The server tells it, as it does for `tollgate log`.

import { get, keepFresh } from "./api.js";
import { badge, fill, form, h, runLink } from "./dom.js";
import { count, isToday, number, usd, when, words } from "./format.js";
import { partsView } from "./request.js";

const TONES = {
  approved: "good", granted: "good", refused: "bad", denied: "bad", failed: "bad",
  would_ask: "warn", would_deny: "warn", unanswered: "warn", waiting: "warn", open: "warn",
};
/** The server's name for each filter, its label, and what the summary counts of it. */
const FILTERS = [
  ["", "All", () => null],
  ["commands", "Commands", (counts) => counts.commands],
  ["edits", "Edits", (counts) => counts.edits],
  ["tools", "Other tools", (counts) => counts.other_tools],
  ["requests", "Requests", () => null],
  ["refused", "Refused", (counts) => counts.refused + counts.routine],
  ["failed", "Failed", (counts) => counts.failed],
  ["approvals", "Approvals", () => null],
];
const FILE_TONES = { added: "good", deleted: "bad" };
/** A longer list of totals shows the rest on request. */
const FIRST_ROWS = 6;

function label({ kind, outcome, status }) {
  if (outcome === "noted") return null;
  const name = { granted: "Under a grant", allowed: { command: "Command", edit: "Edit", tool: "Tool call" }[kind] }[outcome];
  const showsStatus = status && (outcome === "failed" ? status >= 400 : kind === "request" && !name);
  return badge(TONES[outcome] ?? "neutral", `${name ?? words(outcome)}${showsStatus ? ` · ${status}` : ""}`);
}

/** A command is set as code. Only the backticks that Tollgate put around it count. */
function title({ kind, title: text }) {
  const [, command, rest] = (kind === "command" && /^Run `(.*)`([^`]*)$/su.exec(text)) || [];
  return command ? ["Run ", h("code", command), rest] : text;
}

function row(step) {
  const { run, depth, notes, parts, approval } = step;
  const [, rest] = step.kind === "event" && depth > 0 ? step.title.split(`The child ${run}`) : [];
  const told = rest ? ["The child ", runLink(run), rest] : [depth > 0 && h("span.child", runLink(run)), title(step)];
  const line = [h(isToday(step.at) ? "time.muted" : "time.muted.dated", when(step.at)), h("span", label(step)), h("span.what", told, notes.map((note) => h("small", note)))];
  const style = `step.${step.kind}.is-${step.outcome}.depth-${Math.min(depth, 3)}`;
  if (parts.length === 0 && !approval && step.kind !== "request") return h(`div.${style}`, h("div.head", line));
  const details = h(`details.${style}`, h("summary.head", line));
  const open = () => {
    const unread = h("p.notice");
    const links = [
      approval && h("a", { href: `/approvals/${encodeURIComponent(approval)}` }, "The question and its answer"),
      h("a", { href: `/audit?at=${step.seq}` }, `Record ${step.seq} in the audit log`),
    ];
    details.append(h("div.card.arguments", partsView(parts, unread), unread, h("p.links", links)));
  };
  details.addEventListener("toggle", open, { once: true });
  return details;
}

/** `opened` has the titles of the lists that are shown whole, which stay so when they are drawn again. */
function totalsPanel(heading, rows, opened, ...after) {
  if (rows.length + after.filter(Boolean).length === 0) return null;
  const rest = rows.slice(FIRST_ROWS);
  const ontoggle = ({ target }) => opened[target.open ? "add" : "delete"](heading);
  const more = rest.length > 0 && h("details", { open: opened.has(heading), ontoggle }, h("summary", `${number(rest.length)} more`), rest);
  return h("section.panel", h("h2", heading), rows.slice(0, FIRST_ROWS), more, after);
}

function usageRow({ name, requests, refused, failed, cost_usd: cost, notional_usd: notional }, noun) {
  const amount = cost > 0 ? usd(cost) : notional > 0 && `${usd(notional)} at API prices`;
  const troubles = [refused > 0 && badge("bad", `${number(refused)} refused`), failed > 0 && badge("bad", `${number(failed)} failed`)];
  return h("div.total", h("span.what", name, " ", troubles), h("span.figure", h("span.muted", count(requests, noun)), amount && h("b", amount)));
}

function totals({ hosts, models, children, changes }, opened) {
  const child = ({ id, depth, profile, spent_usd: spent }) =>
    h(`div.total.depth-${Math.min(depth - 1, 3)}`, h("span.what", runLink(id)), h("span.figure", h("span.muted", profile), h("b", usd(spent))));
  const file = ({ path, change }) => h("div.total.file", h("span", badge(FILE_TONES[change] ?? "neutral", words(change))), h("span.what.mono", path));
  return [
    totalsPanel("Requests by host", hosts.map((host) => usageRow(host, "request")), opened),
    totalsPanel("Models", models.map((model) => usageRow(model, "call")), opened),
    totalsPanel("Child runs", children.map(child), opened),
    changes && totalsPanel(
      "Files",
      changes.files.map(file),
      opened,
      changes.unlisted > 0 && h("small", `And ${count(changes.unlisted, "other file")}, not listed.`),
      changes.touched_git && h("small", "Git's history or settings changed."),
    ),
  ];
}

/** The totals and the timeline. The filter is in the address, so that Back and a reload keep it. */
export async function account(id, signal) {
  const [panels, filters, unfinished] = [h("div.totals"), h("div.step-kinds", { role: "group", "aria-label": "Kind of step" }), h("div")];
  const [list, none] = [h("div"), h("p.more", "There is no such step.")];
  const more = form("form.more", () => readOn(), h("button", "Show later steps"));
  const asked = new URLSearchParams(location.search).get("only");
  const opened = new Set();
  let place = { only: FILTERS.some(([name]) => name === asked) ? asked : "", after: 0, hasMore: false };
  let [summary, summed, sumAgainAt] = [null, null, 0];

  async function readOn() {
    const from = place;
    const query = new URLSearchParams({ after: from.after, ...(from.only && { only: from.only }) });
    const { steps, last, has_more: hasMore } = await get(`/runs/${id}/account?${query}`, signal);
    // Another read or another filter has come first.
    if (place !== from) return;
    place = { ...from, after: last, hasMore };
    if (from.after === 0) fill(list);
    for (const step of steps) {
      list.querySelector(`[data-seq="${step.replaces}"]`)?.remove();
      list.appendChild(row(step)).dataset.seq = step.seq;
    }
    [more.hidden, none.hidden] = [!hasMore, hasMore || list.childElementCount > 0];
    unfinished.hidden = hasMore || Boolean(from.only);
    if (hasMore && steps.length === 0) await readOn();
  }

  /** It reads all of the run's records, so for a long run it is done less often. */
  async function sum() {
    const [began, upTo] = [Date.now(), place.after];
    const latest = await get(`/runs/${id}/account/summary`, signal);
    [summed, sumAgainAt] = [upTo, Date.now() + 20 * (Date.now() - began)];
    const hasChanged = (part) => JSON.stringify(summary?.[part]) !== JSON.stringify(latest[part]);
    if (["hosts", "models", "children", "changes"].some(hasChanged)) fill(panels, totals(latest, opened));
    if (hasChanged("unfinished")) fill(unfinished, latest.unfinished.map(row));
    summary = latest;
    drawFilters();
  }

  const buttons = FILTERS.map(([only]) => h("button", { onclick: () => choose(only) }));
  function drawFilters() {
    FILTERS.forEach(([only, name, counted], at) => {
      const amount = counted(summary.counts);
      fill(buttons[at], name, amount > 0 && h("span.muted", ` ${number(amount)}`)).setAttribute("aria-pressed", only === place.only);
    });
  }

  function choose(only) {
    history.replaceState(null, "", location.pathname + (only && `?only=${only}`));
    place = { only, after: 0, hasMore: false };
    drawFilters();
    // The next refresh tries again.
    readOn().catch(() => {});
  }

  await readOn();
  await sum();
  keepFresh(async () => {
    if (!place.hasMore) await readOn();
    if ((place.hasMore || place.after !== summed) && Date.now() >= sumAgainAt) await sum();
  }, signal);
  return [
    panels,
    h("header.title", h("h2", "Timeline"), h("a", { href: `/audit?run=${id}` }, "Search its records")),
    fill(filters, buttons),
    h("div.panel.steps", list, unfinished, none, more),
  ];
}
