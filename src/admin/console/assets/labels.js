// Short labels for the queue's rows, which keep the places where a call differs from the others.

/** About what fits the two lines of a row. */
const ROOM = 72;
/** How many calls on either side, in sorted order, a call is compared with. */
const NEIGHBOURS = 50;
/** The characters that are kept before and after a difference, and at the end of a URL. */
const [BEFORE, AFTER, END] = [10, 12, 30];

/** The start, which is never cut and has a URL's whole host; the part that may be cut; what follows a URL. */
const split = (summary) => (/^(Send \S+ to \S+?:\/\/[^/ ]+)(\S*)(.*)$/su.exec(summary) ?? /^(\S* ?\S{0,12})(.*)()$/su.exec(summary)).slice(1);

function sharedLength(one, other) {
  let at = 0;
  while (at < one.length && one[at] === other[at]) at += 1;
  return at;
}

/** A map from each summary to its label. */
export function labels(summaries) {
  const sorted = [...new Set(summaries)].sort();
  const pieces = sorted.map(split);
  const label = (summary, place) => {
    const [start, middle, end] = pieces[place];
    if (start.length + middle.length <= ROOM) return summary;
    const near = pieces.slice(Math.max(0, place - NEIGHBOURS), place + NEIGHBOURS + 1);
    const alike = near.filter(([otherStart, other]) => otherStart === start && other !== middle);
    const differences = [...new Set(alike.map(([, other]) => sharedLength(middle, other)))].sort((a, b) => a - b);
    const isUrl = start.includes("://");
    // The row shows an early difference anyway.
    if (!isUrl && !differences.some((at) => start.length + at + AFTER > ROOM)) return summary;
    const last = differences.slice(-2);
    const after = last.length > 1 ? AFTER : END;
    const wordStart = (at) => at - /[/?&= ]?[^/?&= ]*$/.exec(middle.slice(Math.max(0, at - BEFORE), at))[0].length;
    const spans = last.length > 0 ? last.map((at) => [wordStart(at), at + after]) : [[middle.length - END, middle.length]];
    return start.replace(/^Send (\S+) to (?:https:\/\/)?/, "$1 ") + keepOnly(middle, [[0, 1], ...spans]) + end;
  };
  return new Map(sorted.map((summary, place) => [summary, label(summary, place)]));
}

function keepOnly(text, spans) {
  let [kept, reached] = ["", 0];
  for (const [from, to] of spans) {
    kept += (from > reached ? "…" : "") + text.slice(Math.max(from, reached), to);
    reached = Math.max(reached, to);
  }
  return (reached < text.length ? `${kept}…` : kept).toWellFormed();
}
