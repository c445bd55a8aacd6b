// One run: its spend, what it did, and the means to stop it or top it up.

import { account } from "./account.js";
import { get, hasRole, keepFresh, post, session } from "./api.js";
import { chart } from "./chart.js";
import { badge, dialog, facts, fill, h, runLink } from "./dom.js";
import { count, number, span, usd, when, words } from "./format.js";
import { onPending } from "./pending.js";
import { meter, refused, runState } from "./runs.js";

const tile = (name, value, ...rest) => h("div.panel.tile", h("small", name), h("strong", value), rest);

function limit({ kind, of, budget_usd: budget }) {
  if (kind === "own") return "its own budget";
  if (kind === "parent") return [`the ${usd(budget)} budget of parent `, runLink(of)];
  return `the ${usd(budget)} ${kind} budget of ${of}`;
}

function leftTile({ remaining_usd: left, reserved_usd: reserved, limited_by: limitedBy }) {
  if (!limitedBy) return tile("Left to spend", usd(0), h("small", "the run has ended"));
  const held = reserved > 0 && h("small", `${usd(reserved)} reserved`);
  return tile("Left to spend", usd(left), h("small", "limited by ", limit(limitedBy)), held);
}

function tiles(run) {
  const time = run.ended_at
    ? tile("Ran for", span(new Date(run.ended_at) - new Date(run.created_at)), h("small", `ended ${when(run.ended_at)}`))
    : tile("Time left", span(new Date(run.deadline) - Date.now()), h("small", `until ${when(run.deadline)}`));
  return [
    tile("Spent", [usd(run.spent_usd), h("span.muted", ` of ${usd(run.budget_usd)}`)], meter(run)),
    leftTile(run),
    tile("Requests", number(run.requests), h("small", `${count(run.model_calls, "model call")}, ${refused(run)} refused`)),
    time,
  ];
}

function details(run) {
  const tally = (counts) => Object.entries(counts).map(([code, times]) => `${words(code)}: ${number(times)}`).join(", ");
  const command = run.command_line ?? run.command;
  return facts([
    ["Command", command && h("code", command)],
    ["Project", run.project],
    ["Labels", Object.entries(run.labels).map(([key, value]) => `${key}=${value}`).join(", ")],
    ["Profile", run.profile],
    ["On a subscription", run.notional_usd > 0 && `${usd(run.notional_usd)} at API prices`],
    ["Observed", run.observed && "The policy is not enforced"],
    ["Owner", run.owner],
    ["Parent", run.parent && runLink(run.parent)],
    ["Started", when(run.created_at)],
    ["Marks", run.marks.length > 0 && run.marks.map((mark) => badge("warn", mark))],
    ["Refused", tally(run.refusals)],
    ["Flagged", tally(run.flagged)],
    ["Overrun", run.overrun_usd > 0 && usd(run.overrun_usd)],
  ]);
}

export async function runPage(main, signal, id) {
  const [state, figures, plot, about, held] = [h("span"), h("div.tiles"), h("div"), h("div"), h("span")];
  const buttons = h("div.buttons", hasRole("admin") && h("button", { onclick: topUp }, "Top up"), h("button.danger", { onclick: stop }, "Stop run"));
  let [run, history] = [null, []];

  async function refresh() {
    const latest = await get(`/runs/${id}`, signal);
    // The history is worked out from the audit log, which can lag the ledger by a moment.
    const last = history.at(-1);
    if (last?.spent_usd !== latest.spent_usd || last?.budget_usd !== latest.budget_usd) {
      history = await get(`/runs/${id}/spend`, signal);
    }
    draw(latest);
  }

  function draw(latest) {
    if (JSON.stringify(run) !== JSON.stringify(latest)) fill(about, details(latest));
    run = latest;
    fill(state, runState(run));
    fill(figures, tiles(run));
    fill(plot, chart(run, history));
    const mayStop = hasRole("admin") || (hasRole("launcher") && run.owner === session().user);
    buttons.hidden = run.state !== "active" || !mayStop;
  }

  function topUp() {
    const amount = h("input", { type: "number", min: 0.01, step: "any", value: 5, required: true });
    // The key names the budget that the person saw. So a second try adds nothing, even after a reload or in another
    // tab, while a top-up of the raised budget is a new one.
    const headers = { "idempotency-key": `console-from-${run.budget_usd}` };
    const act = () => post(`/runs/${id}/top-up`, { amount_usd: amount.valueAsNumber }, headers).then(draw);
    const isLimitedElsewhere = run.limited_by && run.limited_by.kind !== "own";
    const other = isLimitedElsewhere && [` Only ${usd(run.remaining_usd)} is left of `, limit(run.limited_by), "."];
    const content = [h("p", `The budget is ${usd(run.budget_usd)}.`, other), h("label", "US dollars to add", amount)];
    dialog("Top up this run", content, { label: "Add to budget", tone: "primary", act });
    amount.select();
  }

  function stop() {
    const content = h("p", "Its connections are cut and its keys stop working, and so do its children's. This cannot be undone.");
    dialog("Stop this run?", content, { label: "Stop it", tone: "danger", act: () => post(`/runs/${id}/stop`).then(draw) });
  }

  await refresh();
  const legend = h("small.legend", h("span.spent", "Spent"), h("span.budget", "Budget"));
  fill(
    main,
    h("header.title", h("h1.mono", run.id), state, held, buttons),
    figures,
    h("div.split", h("section.panel", h("h2", "Spend over time", legend), plot), h("section.panel", h("h2", "Details"), about)),
    await account(run.id, signal),
  );
  onPending((pending) => {
    const own = pending.filter((approval) => approval.run === run.id);
    fill(held, own.length > 0 && h("a", { href: `/approvals/${own[0].id}` }, `${count(own.length, "call")} waiting`));
  }, signal);
  keepFresh(refresh, signal);
}
