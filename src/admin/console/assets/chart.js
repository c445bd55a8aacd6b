// Spend against budget over time.

import { h, svg } from "./dom.js";
import { usd, when } from "./format.js";

export function chart(run, history) {
  const start = Date.parse(run.created_at);
  const end = Math.max(run.ended_at ? Date.parse(run.ended_at) : Date.now(), start + 1000);
  const points = [...history, { ...run, at: end }];
  const top = Math.max(run.budget_usd, run.spent_usd) || 1;
  const x = (at) => Math.min(100, ((new Date(at) - start) / (end - start)) * 100);
  const y = (amount) => 100 - (amount / top) * 100;
  const steps = (field) => `M0 ${y(points[0][field])}${points.map((point) => `H${x(point.at)}V${y(point[field])}`).join("")}`;
  const label = `${usd(run.spent_usd)} spent of a budget of ${usd(run.budget_usd)}`;
  const plot = svg(
    "svg",
    { viewBox: "0 0 100 100", preserveAspectRatio: "none", role: "img", "aria-label": label },
    svg("path.grid", { d: "M0 0H100M0 50H100M0 100H100" }),
    svg("path.area", { d: `${steps("spent_usd")}V100H0Z` }),
    svg("path.budget", { d: steps("budget_usd") }),
    svg("path.spent", { d: steps("spent_usd") }),
  );
  const amounts = h("div.amounts", [top, top / 2, 0].map((amount) => h("span", usd(amount))));
  return h("div.chart", amounts, plot, h("div.times", h("span", when(start)), h("span", run.ended_at ? when(end) : "now")));
}
