// Reports of spend. Amounts are BigInt nano-dollars from the reply's own digits, so that sums are exact.

import { call } from "./api.js";

const NANOS = 1_000_000_000n;
export const DAY = 86_400_000;

function nanos(text) {
  const [whole, fraction = ""] = text.split(".");
  return BigInt(whole + fraction.padEnd(9, "0"));
}

// A browser that does not give the source still has every digit of an amount under a million dollars.
const revive = (name, value, context) =>
  name.endsWith("_usd") && typeof value === "number" ? nanos(context?.source ?? value.toFixed(9)) : value;

export const parse = (text) => JSON.parse(text, revive);
export const read = async (path, signal) => (await call(path, { signal })).text();

function written(amount, digits) {
  const unit = 10n ** BigInt(9 - digits);
  const rounded = ((amount + unit / 2n) / unit) * unit;
  const fraction = String(rounded % NANOS).padStart(9, "0").replace(/0+$/, "").padEnd(2, "0");
  return `$${(rounded / NANOS).toLocaleString("en-US")}.${fraction}`;
}

export const exact = (amount) => written(amount, 9);
/** Cents always, and further digits where a small amount needs them. */
export const dollars = (amount) => written(amount, amount < 1000n ? 9 : amount < 1_000_000n ? 6 : amount < NANOS / 10n ? 4 : 2);
/** Only for drawing. */
export const percent = (part, whole) => (whole > 0n ? Math.min(100, Number((part * 10_000n) / whole) / 100) : 0);

export const dayOf = (time) => new Date(time).toISOString().slice(0, 10);

export function monthStart(day, later = 0) {
  const date = new Date(day);
  return dayOf(Date.UTC(date.getUTCFullYear(), date.getUTCMonth() + later));
}
