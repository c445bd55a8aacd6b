// Who spent what, and what is left of the daily and monthly budgets. All choices are in the URL.

import { call, keepFresh } from "./api.js";
import { empty, fill, h, runLink, toast } from "./dom.js";
import { count, number } from "./format.js";
import { columns, timeline } from "./spend-chart.js";
import { DAY, dayOf, dollars, exact, monthStart, parse, percent, read } from "./spend-data.js";

const FIELDS = {
  model: "Model", owner: "Owner", provider: "Provider", project: "Project", profile: "Profile", label: "Labels",
  run: "Run", root: "Run with children", day: "Day", month: "Month",
};
const TIMES = ["day", "month"];
const ROWS = 50;
const MAX_ROWS = 1000;
/** The largest groups get a colour of their own in the chart. */
const COLOURS = 5;
/** The budgets that are most used are shown without being asked for. */
const BUDGETS = 4;

const daysAgo = (days) => dayOf(Date.now() - days * DAY);
/** Each has its name, its first day, and the day after its last. */
const periods = () => ({
  month: ["This month", monthStart(daysAgo(0)), monthStart(daysAgo(0), 1)],
  today: ["Today", daysAgo(0), daysAgo(-1)],
  "7d": ["Last 7 days", daysAgo(6), daysAgo(-1)],
  "30d": ["Last 30 days", daysAgo(29), daysAgo(-1)],
  "last-month": ["Last month", monthStart(daysAgo(0), -1), monthStart(daysAgo(0))],
  all: ["All time"],
});

const fieldName = (field) => (field.startsWith("label:") ? `Label ${field.slice(6)}` : FIELDS[field] ?? field);
const amount = (value) => h("span", { title: exact(value) }, dollars(value));
const tile = (name, value, ...notes) => h("div.panel.tile", h("small", name), h("strong", value), notes.map((note) => note && h("small", note)));
const compact = (tokens) => h("span", { title: number(tokens) }, tokens.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: 3 }));
const cacheShare = ({ cache_share: share }) => (share === null ? "–" : `${Math.round(share * 100)}%`);

function bar(selector, share) {
  const filled = h(selector);
  filled.style.width = `${share}%`;
  return h("span.meter", filled);
}

function tiles(total) {
  const { estimated_usd: estimated, notional_spent_usd: counted } = total;
  return [
    tile("Spent", amount(total.spent_usd), count(total.calls, "call"), estimated > 0n && [amount(estimated), " of it is estimated"]),
    tile("On subscriptions", amount(total.notional_usd), "at API prices", counted > 0n && [amount(counted), " of it counts as spent"]),
    tile("Tokens in", compact(total.input_tokens), total.input_tokens > 0 && `${cacheShare(total)} read from a cache`),
    tile("Tokens out", compact(total.output_tokens)),
  ];
}

function budgetList(budgets, others) {
  const used = (one) => (one.budget_usd > 0n ? percent(one.budget_usd - one.remaining_usd, one.budget_usd) : 100);
  const item = (one) =>
    h(
      "li",
      h("div", h("span", one.of, h("span.muted", ` · ${one.kind}`)), h("strong", amount(one.remaining_usd), " left")),
      bar(used(one) >= 100 ? "span.gone" : used(one) >= 80 ? "span.high" : "span", used(one)),
      h("small", amount(one.spent_usd), " of ", amount(one.budget_usd), " spent", one.reserved_usd > 0n && [", ", amount(one.reserved_usd), " reserved"]),
    );
  if (!budgets.length) return h("p.muted", "No daily or monthly budget applies. A ", h("code", "[[budget]]"), " in the config sets one.");
  const items = budgets.toSorted((a, b) => used(b) - used(a)).map(item);
  const rest = items.splice(BUDGETS);
  fill(others, h("summary", `${number(rest.length)} more`), h("ul.budgets", rest));
  return [h("ul.budgets", items), rest.length > 0 && others];
}

function table({ rows, rest, total }, by) {
  const apart = [["Estimated", "estimated_usd"], ["On subscriptions", "notional_usd"]].filter(([, name]) => total[name] > 0n);
  const largest = rows.reduce((most, { spent_usd: spent }) => (spent > most ? spent : most), 0n);
  const cell = (field, value) => {
    if (value === null) return h("span.muted", "None");
    return field === "run" || field === "root" ? runLink(value) : value;
  };
  const figures = (row) => [
    h(
      "td.figure.spent",
      amount(row.spent_usd),
      row !== total && bar("span", percent(row.spent_usd, largest)),
      h("small.narrow", count(row.calls, "call")),
      apart.map(([title, name]) => row[name] > 0n && h("small.narrow", dollars(row[name]), ` ${title.toLowerCase()}`)),
    ),
    apart.map(([, name]) => h("td.wide.figure", row[name] > 0n ? amount(row[name]) : "–")),
    [number(row.calls), number(row.input_tokens), cacheShare(row), number(row.output_tokens)].map((text) => h("td.wide.figure", text)),
  ];
  const wide = (names) => names.map((name) => h("th.wide.figure", name));
  const head = [h("th.figure.spent", "Spent"), wide([...apart.map(([title]) => title), "Calls", "Tokens in", "Cached", "Tokens out"])];
  const summary = (name, row) => h("tr", h("td", { colspan: by.length }, name), figures(row));
  return h(
    "table",
    h("thead", h("tr", by.map((field) => h("th", fieldName(field))), head)),
    h("tbody", rows.map((row) => h("tr", by.map((field) => h("td.name", cell(field, row[field]))), figures(row))), rest && summary("All others", rest)),
    h("tfoot", summary("Total", total)),
  );
}

/** The chart's series: the largest groups of `field`, and what they leave of each step. */
function series(measure, unit, days, { field, largest, parts }) {
  const others = new Map();
  const add = (amounts, step, value) => amounts.set(step, (amounts.get(step) ?? 0n) + value);
  for (const row of days) add(others, unit === "day" ? row.day : row.day.slice(0, 7), row[measure]);
  const named = largest.filter((group) => group[measure] > 0n).map((group, at) => {
    const amounts = new Map(parts.filter((row) => row[field] === group[field]).map((row) => [row[unit], row[measure]]));
    amounts.forEach((value, step) => add(others, step, -value));
    return { name: group[field] ?? "None", tone: `tone-${at}`, amounts };
  });
  const rest = field ? { name: "All others", tone: "tone-rest" } : { name: "Total", tone: "tone-0" };
  return [...named, ...([...others.values()].some((value) => value > 0n) ? [{ ...rest, amounts: others }] : [])];
}

function select(label, options, value, onchange) {
  const option = ([key, name]) => h("option", { value: key, selected: key === value }, name);
  return h("select", { "aria-label": label, onchange: ({ target }) => onchange(target.value) }, options.map(option));
}

export async function spendPage(main, signal) {
  const [figures, plot, budgets, results] = [h("div.tiles"), h("section.panel"), h("div"), h("div.panel.breakdown")];
  const [when, fields, otherBudgets] = [h("div.buttons"), h("div.fields"), h("details")];
  const chosen = () => {
    const query = new URLSearchParams(location.search);
    const period = Object.hasOwn(periods(), query.get("period")) ? query.get("period") : "month";
    return { period, by: query.has("by") ? [...new Set(query.getAll("by"))] : ["model"] };
  };
  let [limit, drawn, loading] = [ROWS, {}, new AbortController()];

  function path(by, more = {}) {
    const [, since, until] = periods()[chosen().period];
    const bounds = Object.entries({ since, until }).filter(([, day]) => day);
    return `/spend?${new URLSearchParams([...by.map((field) => ["by", field]), ...bounds, ...Object.entries(more)])}`;
  }

  function choose(changes) {
    const { period, by } = { ...chosen(), ...changes };
    history.pushState(null, "", `/spend?${new URLSearchParams([["period", period], ...by.map((field) => ["by", field])])}`);
    [limit, drawn] = [ROWS, {}];
    reload();
  }

  function reload() {
    loading.abort();
    loading = new AbortController();
    refresh().catch((error) => error.name === "AbortError" || fill(results, empty("The report failed", error.message)));
  }

  async function download() {
    const file = await (await call(path(chosen().by, { format: "csv" }))).blob();
    const link = h("a", { href: URL.createObjectURL(file), download: "tollgate-spend.csv" });
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  }

  function drawControls(labels) {
    const { period, by } = chosen();
    const keys = labels.flatMap(({ label }) => label?.split(", ") ?? []).filter((pair) => pair.includes("="));
    const all = new Set([...Object.keys(FIELDS), ...keys.map((pair) => `label:${pair.split("=")[0]}`).sort(), ...by]);
    const state = JSON.stringify([period, by, [...all]]);
    if (fields.dataset.state === state) return;
    fields.dataset.state = state;
    const focused = document.activeElement.closest("select")?.ariaLabel;
    const picker = (label, at) => {
      const offered = [...all].filter((field) => !by.slice(0, at).includes(field)).map((field) => [field, fieldName(field)]);
      const onchange = (field) => choose({ by: [...new Set(by.toSpliced(at, 1, field).filter(Boolean))] });
      return h("label", h("span", at ? "and" : "By"), select(label, at ? [["", "Nothing else"], ...offered] : offered, by[at] ?? "", onchange));
    };
    fill(fields, ["First field", "Second field", "Third field"].slice(0, by.length + 1).map(picker));
    const names = Object.entries(periods()).map(([key, [name]]) => [key, name]);
    const onclick = () => download().catch((error) => toast(error.message));
    fill(when, select("Period", names, period, (key) => choose({ period: key })), h("button", { onclick }, "Download CSV"));
    [...main.querySelectorAll("select")].find(({ ariaLabel }) => ariaLabel === focused)?.focus();
  }

  async function chart({ rows: days, total }, load) {
    const { period, by } = chosen();
    const [, since, until] = periods()[period];
    if (!total.spent_usd && !total.notional_usd) return [h("h2", "Over time"), h("p.muted", "Nothing was spent in this time.")];
    const last = until ? dayOf(Date.parse(until) - DAY) : [days.at(-1).day, daysAgo(0)].sort().at(-1);
    const steps = timeline(since ?? [days[0].day, daysAgo(6)].sort()[0], last);
    const field = by.find((one) => !TIMES.includes(one));
    const queries = field ? [path([field], { limit: COLOURS }), path([steps.unit, field], { limit: 5000 })] : [];
    const [largest = [], parts = []] = await Promise.all(queries.map(async (query) => (await load(query)).rows));
    // Somebody who has only a subscription still sees their use.
    const [measure, title] = total.spent_usd ? ["spent_usd", "Spent"] : ["notional_usd", "On subscriptions"];
    return [h("h2", `${title} by ${steps.unit}`, h("small", "UTC")), columns(steps, series(measure, steps.unit, days, { field, largest, parts }))];
  }

  /** Asks for the rest only if a day's total has changed. */
  async function refresh() {
    const current = AbortSignal.any([signal, loading.signal]);
    const load = async (query) => parse(await read(query, current));
    const [days, left] = await Promise.all([read(path(["day"]), current), read("/budgets", current)]);
    if (left !== drawn.left) fill(budgets, budgetList(parse(left), otherBudgets));
    drawn.left = left;
    if (days === drawn.days) return;
    const { by } = chosen();
    const queries = [load(path(by, { limit })), load(path(["label"], { limit: MAX_ROWS })), chart(parse(days), load)];
    const [report, labels, drawing] = await Promise.all(queries);
    current.throwIfAborted();
    drawn.days = days;
    drawControls(labels.rows);
    fill(figures, tiles(report.total));
    fill(plot, drawing);
    const onclick = () => {
      [limit, drawn] = [MAX_ROWS, {}];
      reload();
    };
    const more = limit < MAX_ROWS ? h("button", { onclick }, "Show more") : "The CSV has the others.";
    const none = empty("No paid calls in this time", "Model calls, and calls that a rule prices, appear here once they are settled.");
    fill(results, report.rows.length ? table(report, by) : none, report.rest && h("p.more", more));
  }

  await refresh();
  main.classList.add("spend");
  fill(
    main,
    h("header.title", h("h1", "Spend"), when),
    figures,
    h("div.split", plot, h("section.panel", h("h2", "Budgets now"), budgets)),
    h("header.title", h("h2", "Breakdown"), fields),
    results,
  );
  keepFresh(refresh, signal);
}
