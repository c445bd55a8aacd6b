// The list of runs. The server filters, sorts and pages it.

import { get, keepFresh } from "./api.js";
import { badge, empty, fill, h, runLink } from "./dom.js";
import { choiceField, filtered, pager, textField, timeFields } from "./filters.js";
import { number, usd, when } from "./format.js";
import { HELD } from "./stale.js";

const PAGE = 100;
const ENDINGS = { exited: ["neutral", "Exited"], deadline: ["warn", "Timed out"], stopped: ["bad", "Stopped"] };
const FILTERS = {
  searchLabel: "Filter the runs",
  searchHint: "Id, owner, project, program or label",
  fields: [
    choiceField("state", "State", { "": "Any", active: "Active", ended: "Ended" }),
    textField("owner", "Owner"),
    textField("project", "Project", "/path/to/it"),
    textField("label", "Label", "key=value"),
    ...timeFields,
    choiceField("sort", "Order", { "": "Active first", newest: "Newest", oldest: "Oldest", spent: "Most spent" }),
  ],
  paging: ["offset"],
};

export const runState = (run) => badge(...(ENDINGS[run.end_reason] ?? ["good", "Active"]));
export const refused = (run) => Object.values(run.refusals).reduce((sum, times) => sum + times, 0);

export function meter({ spent_usd: spent, budget_usd: budget }) {
  const share = budget > 0 ? Math.min(1, spent / budget) : 1;
  const bar = h(share >= 0.9 ? "span.high" : "span");
  bar.style.width = `${share * 100}%`;
  return h("span.meter", bar);
}

function row(run, narrow) {
  const tag = (name, value, text = value) =>
    h(`button.tag.${name}`, { "data-key": `${run.id} ${name} ${value}`, title: `Only this ${name}`, onclick: () => narrow(name, value) }, text);
  const link = runLink(run.id);
  link.dataset.key = run.id;
  const tags = [
    tag("owner", run.owner),
    run.project && tag("project", run.project, run.project.split("/").at(-1) || run.project),
    Object.entries(run.labels).map(([key, value]) => tag("label", `${key}=${value}`)),
  ];
  const notes = [run.parent && "child", run.profile !== "default" && `profile ${run.profile}`].filter(Boolean).join(" · ");
  const command = run.command_line ?? run.command;
  return h(
    "tr",
    h("td", h("div.tags", link, tags, notes && h("small", notes)), command && h("small.command.mono", command)),
    h("td", runState(run), h("small.narrow", when(run.created_at))),
    h("td", usd(run.spent_usd), h("span.muted", ` of ${usd(run.budget_usd)}`), meter(run)),
    h("td.wide.figure", number(run.requests)),
    h("td.wide.figure", number(refused(run))),
    h("td.wide.figure", when(run.created_at)),
  );
}

function table(runs, narrow) {
  const figures = ["Requests", "Refused", "Started"].map((name) => h("th.wide.figure", name));
  const head = h("tr", h("th", "Run"), h("th", "State"), h("th", "Spent"), figures);
  return h("table.runs", h("thead", head), h("tbody", runs.map((run) => row(run, narrow))));
}

async function list(filter, signal, narrow) {
  const offset = Math.max(0, Number.parseInt(new URLSearchParams(location.search).get("offset"), 10) || 0);
  // One more than is shown tells whether there is a next page.
  const read = () => get(`/runs?${new URLSearchParams({ ...filter, offset, limit: PAGE + 1 })}`, signal);
  const panel = h("div.panel");
  let runs = await read();

  function draw() {
    const focused = panel.querySelector(":focus")?.dataset.key;
    const shown = runs.slice(0, PAGE);
    const start = ["Start one with ", h("code", "tollgate run -- COMMAND"), " or ", h("code", "tollgate runs create"), "."];
    const isFiltered = offset > 0 || Object.keys(filter).some((name) => name !== "sort");
    const none = isFiltered ? empty("No run matches", "An owner, a project and a label must be given in full.") : empty("No runs yet", start);
    const pages = pager(
      offset > 0 && ["‹ Previous", { offset: Math.max(0, offset - PAGE) }],
      shown.length > 0 && `Runs ${number(offset + 1)} to ${number(offset + shown.length)}`,
      runs.length > PAGE && ["Next ›", { offset: offset + PAGE }],
    );
    fill(panel, shown.length ? table(shown, narrow) : none, pages);
    [...panel.querySelectorAll("[data-key]")].find(({ dataset }) => dataset.key === focused)?.focus({ preventScroll: true });
  }

  draw();
  keepFresh(async () => {
    const latest = await read();
    if (JSON.stringify(latest) === JSON.stringify(runs)) return null;
    const wouldMove = latest.some(({ id }, at) => id !== runs[at]?.id);
    if (wouldMove && matchMedia("(hover)").matches && panel.querySelector("td :is(a, button):hover")) return HELD;
    runs = latest;
    return draw();
  }, signal);
  return panel;
}

export async function runsPage(main, signal) {
  const view = filtered(FILTERS, (filter, wanted) => list(filter, wanted, view.narrow), signal);
  await view.show();
  fill(main, h("header.title", h("h1", "Runs"), view.clear, view.search), view.bar, view.results);
}
