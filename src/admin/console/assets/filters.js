// A bar of filters whose values live in the address, so that a link, a reload and Back all keep them.

import { connection } from "./api.js";
import { empty, fill, h } from "./dom.js";

const TYPING_PAUSE = 250;

const suggestions = (id, values) => h("datalist", { id }, values.map((value) => h("option", { value })));

export const textField = (name, title, placeholder = "", suggested = []) => ({ name, title, placeholder, suggested });
/** `choices` has the text for each value. */
export const choiceField = (name, title, choices) => ({ name, title, choices });
export const timeFields = [
  textField("since", "Since", "2h or a date", ["15m", "1h", "24h", "7d", "30d"]),
  textField("until", "Until", "now"),
];

/** The console shows local times, so it takes a typed one as local. The API would take it as UTC. */
function inUtc(typed) {
  const [, day, time = "00:00"] = /^(\d{4}-\d\d-\d\d)(?:[ T](\d\d:\d\d(?::\d\d)?))?$/.exec(typed) ?? [];
  return (day && new Date(`${day}T${time}`).toJSON()) ?? typed;
}

/** This page's address with some parameters changed. An empty value removes one. */
export function addressWith(changes) {
  const query = new URLSearchParams(location.search);
  for (const [name, value] of Object.entries(changes)) {
    if (value) query.set(name, value);
    else query.delete(name);
  }
  return `${location.pathname}?${query}`.replace(/\?$/, "");
}

function control({ name, title, placeholder, suggested, choices }, value) {
  const list = `${name}-values`;
  const options = choices && Object.entries(Object.hasOwn(choices, value) ? choices : { ...choices, [value]: value }).map(([held, text]) => h("option", { value: held }, text));
  const input = choices
    ? h("select", { name, "aria-label": title }, options)
    : h("input", { name, placeholder, autocomplete: "off", spellcheck: "false", list: suggested.length > 0 && list });
  input.value = value;
  return [input, h("label", h("small", title), input, suggested?.length > 0 && suggestions(list, suggested))];
}

/**
 * Shows `load(filter, signal)` in `results`, now and whenever a filter changes. `paging` names the parameters that
 * hold the place in the list, which a change of filter drops.
 */
export function filtered({ searchLabel, searchHint, fields, paging }, load, signal) {
  const given = new URLSearchParams(location.search);
  const search = h("input", { type: "search", name: "search", placeholder: searchHint, "aria-label": searchLabel });
  search.value = given.get("search") ?? "";
  const controls = fields.map((field) => control(field, given.get(field.name) ?? ""));
  const inputs = [search, ...controls.map(([input]) => input)];
  const values = () => Object.fromEntries(inputs.map(({ name, value }) => [name, value.trim()]));
  const clear = h("a.clear", { href: location.pathname }, "Clear filters");
  const isSet = controls.some(([input]) => input.value);
  const bar = h("details.filters", { open: isSet }, h("summary", "Filters"), h("div", controls.map(([, label]) => label)));
  const wide = matchMedia("(width >= 56rem)");
  bar.open ||= wide.matches;
  wide.addEventListener("change", () => (bar.open ||= wide.matches), { signal });
  const results = h("div.results");
  let [current, typing] = [new AbortController(), null];

  async function show() {
    current.abort();
    current = new AbortController();
    const wanted = AbortSignal.any([signal, current.signal]);
    const set = Object.entries(values()).filter(([, value]) => value);
    clear.hidden = set.length === 0;
    results.ariaBusy = "true";
    try {
      const filter = set.map(([name, value]) => [name, ["since", "until"].includes(name) ? inUtc(value) : value]);
      const view = await load(Object.fromEntries(filter), wanted);
      if (!wanted.aborted) fill(results, view);
    } catch (error) {
      const again = h("button", { onclick: show }, "Try again");
      if (!wanted.aborted) fill(results, h("div.panel", empty("The search failed", error.message, h("br"), again)));
      if (!error.code) connection.addEventListener("online", show, { once: true, signal: wanted });
    }
    if (!wanted.aborted) results.ariaBusy = "false";
  }

  function apply(how = "replaceState") {
    clearTimeout(typing);
    if (signal.aborted) return;
    history[how](null, "", addressWith({ ...values(), ...Object.fromEntries(paging.map((name) => [name, ""])) }));
    show();
  }

  for (const input of inputs) {
    input.addEventListener("input", () => {
      clearTimeout(typing);
      typing = setTimeout(apply, input.tagName === "SELECT" ? 0 : TYPING_PAUSE);
    });
  }

  /** For a value in a row that a person has clicked. Back undoes it. */
  function narrow(name, value) {
    inputs.find((input) => input.name === name).value = value;
    bar.open = true;
    apply("pushState");
  }

  return { search, clear, bar, results, show, narrow };
}

/** Links to the neighbouring pages, each `[text, changes to the address]` or false. */
export function pager(earlier, place, later) {
  const link = (one) => (one ? h("a", { href: addressWith(one[1]) }, one[0]) : h("span"));
  return (earlier || later) && h("div.pager", link(earlier), h("small", place), link(later));
}
