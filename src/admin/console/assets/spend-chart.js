// Spend over time, as stacked columns.

import { h, plain } from "./dom.js";
import { DAY, dayOf, dollars, monthStart, percent } from "./spend-data.js";

const MAX_DAYS = 92;
const MAX_MONTHS = 60;
const NAMES = {
  day: new Intl.DateTimeFormat("en-US", { month: "short", day: "numeric", timeZone: "UTC" }),
  month: new Intl.DateTimeFormat("en-US", { month: "short", year: "numeric", timeZone: "UTC" }),
};

/** The days from `first` to `last`, or their months if they are too many to draw. */
export function timeline(first, last) {
  const [start, end] = [Date.parse(first), Date.parse(last)];
  const days = Math.max(1, (end - start) / DAY + 1);
  if (days <= MAX_DAYS) return { unit: "day", steps: Array.from({ length: days }, (_, at) => dayOf(start + at * DAY)) };
  const months = Array.from({ length: MAX_MONTHS }, (_, at) => monthStart(last, at + 1 - MAX_MONTHS).slice(0, 7));
  return { unit: "month", steps: months.filter((month) => month >= first.slice(0, 7)) };
}

/** The least round amount that is not under `most`, and whose half is round too. */
function ceiling(most) {
  const unit = 10n ** BigInt(String(most).length - 1);
  return [1n, 2n, 3n, 4n, 6n, 8n, 10n].map((factor) => factor * unit).find((top) => top >= most);
}

/** `series` is a list of `{ name, tone, amounts }`, with a map from a step to its amount. */
export function columns({ unit, steps }, series) {
  const partsAt = (step) => series.map((one) => ({ ...one, amount: one.amounts.get(step) ?? 0n })).filter(({ amount }) => amount > 0n);
  const sum = (parts) => parts.reduce((all, { amount }) => all + amount, 0n);
  const top = ceiling(steps.map((step) => sum(partsAt(step))).reduce((most, one) => (one > most ? one : most), 2n));
  const nameOf = (step) => NAMES[unit].format(new Date(step));

  function column(step) {
    const parts = partsAt(step);
    const lines = [`${nameOf(step)}: ${dollars(sum(parts))}`, ...parts.map(({ name, amount }) => `${plain(name)}: ${dollars(amount)}`)];
    const segment = ({ tone, amount }) => {
      const element = h(`span.${tone}`);
      element.style.height = `${percent(amount, top)}%`;
      return element;
    };
    return h("div.column", { role: "img", title: lines.join("\n"), "aria-label": lines.join(", ") }, parts.map(segment));
  }

  const ends = [...new Set([steps[0], steps.at(-1)])];
  return [
    h(
      "div.chart",
      h("div.amounts", [top, top / 2n, 0n].map((amount) => h("span", dollars(amount)))),
      h("div.columns", steps.map(column)),
      h(ends.length > 1 ? "div.times" : "div.times.single", ends.map((step) => h("span", nameOf(step)))),
    ),
    h("ul.key", series.map(({ name, tone }) => h("li", h(`span.swatch.${tone}`), h("span", name)))),
  ];
}
