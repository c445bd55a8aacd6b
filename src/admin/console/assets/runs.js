// The list of runs.

import { get, keepFresh } from "./api.js";
import { badge, empty, fill, h, runLink } from "./dom.js";
import { number, usd, when } from "./format.js";

const LIMIT = 500;
const ENDINGS = { exited: ["neutral", "Exited"], deadline: ["warn", "Timed out"], stopped: ["bad", "Stopped"] };

export const runState = (run) => badge(...(ENDINGS[run.end_reason] ?? ["good", "Active"]));
export const refused = (run) => Object.values(run.refusals).reduce((sum, times) => sum + times, 0);

export function meter({ spent_usd: spent, budget_usd: budget }) {
  const share = budget > 0 ? Math.min(1, spent / budget) : 1;
  const bar = h(share >= 0.9 ? "span.high" : "span");
  bar.style.width = `${share * 100}%`;
  return h("span.meter", bar);
}

const row = (run) =>
  h(
    "tr",
    h("td", runLink(run.id), h("small", [run.command, run.profile, run.owner].filter(Boolean).join(" · "))),
    h("td", runState(run)),
    h("td", usd(run.spent_usd), h("span.muted", ` of ${usd(run.budget_usd)}`), meter(run)),
    h("td.wide.figure", number(run.requests)),
    h("td.wide.figure", number(refused(run))),
    h("td.wide.figure", when(run.created_at)),
  );

function table(runs) {
  const figures = ["Requests", "Refused", "Started"].map((name) => h("th.wide.figure", name));
  const head = h("tr", h("th", "Run"), h("th", "State"), h("th", "Spent"), figures);
  return h("table", h("thead", head), h("tbody", runs.map(row)));
}

export async function runsPage(main, signal) {
  const search = h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter the runs", oninput: draw });
  const panel = h("div.panel");
  let runs = await get(`/runs?limit=${LIMIT}`, signal);

  function draw() {
    const wanted = search.value.trim().toLowerCase();
    const found = runs.filter((run) => [run.id, run.command, run.profile, run.owner].join(" ").toLowerCase().includes(wanted));
    const focused = panel.querySelector(":focus")?.href;
    const start = ["Start one with ", h("code", "tollgate run -- COMMAND"), " or ", h("code", "tollgate runs create"), "."];
    const none = runs.length ? empty("No run matches", "Try an id, a profile or an owner.") : empty("No runs yet", start);
    const cut = ["These are the first ", number(LIMIT), " runs. ", h("code", "tollgate runs list"), " shows more."];
    fill(panel, found.length ? table(found) : none, runs.length === LIMIT && h("p.more", cut));
    [...panel.querySelectorAll("a")].find(({ href }) => href === focused)?.focus({ preventScroll: true });
  }

  draw();
  fill(main, h("header.title", h("h1", "Runs"), search), panel);
  keepFresh(async () => {
    const latest = await get(`/runs?limit=${LIMIT}`, signal);
    const wouldMove = latest.some(({ id }, at) => id !== runs[at]?.id) && panel.querySelector("a:hover");
    if (wouldMove || JSON.stringify(latest) === JSON.stringify(runs)) return;
    runs = latest;
    draw();
  }, signal);
}
