// Amounts and times as people read them.

/** Cents always, and further digits where a small amount needs them. */
export function usd(amount) {
  const maximumFractionDigits = amount < 0.001 ? 6 : amount < 0.1 ? 4 : 2;
  return `$${amount.toLocaleString("en-US", { minimumFractionDigits: 2, maximumFractionDigits })}`;
}

export const number = (amount) => amount.toLocaleString("en-US");
export const count = (amount, noun) => `${number(amount)} ${noun}${amount === 1 ? "" : "s"}`;
export const words = (code) => code.charAt(0).toUpperCase() + code.slice(1).replaceAll("_", " ");

const CLOCK = new Intl.DateTimeFormat("en-US", { timeStyle: "medium", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat("en-US", { month: "short", day: "numeric" });

export const isToday = (time) => new Date(time).toDateString() === new Date().toDateString();

/** In local time, with the day unless it is today. */
export function when(time) {
  const date = new Date(time);
  return `${isToday(time) ? "" : `${DAY.format(date)}, `}${CLOCK.format(date)}`;
}

/** A span of milliseconds in its two largest units. */
export function span(millis) {
  const seconds = Math.max(0, Math.floor(millis / 1000));
  const [minutes, hours, days] = [60, 3600, 86400].map((unit) => Math.floor(seconds / unit));
  if (days) return `${days}d ${hours % 24}h`;
  if (hours) return `${hours}h ${minutes % 60}m`;
  return minutes ? `${minutes}m ${seconds % 60}s` : `${seconds}s`;
}
