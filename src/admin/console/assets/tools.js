// Pinned tools and documents, with what has changed since they were trusted.

import { get, hasRole, keepFresh, post } from "./api.js";
import { badge, dialog, empty, fill, h } from "./dom.js";
import { count } from "./format.js";

const STATES = { changed: "Changed", added: "New" };
const LINES = { "+": "div.good", "-": "div.bad", "@": "div.muted" };
/** Above this many lines a diff is shown without colours, which would freeze the page. */
const COLOURED = 5000;

/** `pieces` is the line after its sign, and every second one has changed. */
function lineView(line, pieces) {
  const style = LINES[line[0]] ?? "div";
  if (!pieces) return h(style, line);
  return h(`${style}.compared`, line[0], pieces.map((piece, at) => (at % 2 ? h("mark.word", piece) : piece)));
}

function diffView({ name, state, diff, marked = {} }) {
  const lines = diff.trimEnd().split("\n");
  const content = lines.length > COLOURED ? diff : lines.map((line, at) => lineView(line, marked[at]));
  return [h("h3", h("span.mono", name), badge("warn", STATES[state])), h("pre.diff", content)];
}

function serverView({ server, tools, change }, refresh) {
  const withheld = tools.filter(({ diff }) => diff !== null);
  const trusted = tools.filter(({ diff }) => diff === null).map(({ name }) => [h("code", name), " "]);
  const label = `Trust ${count(withheld.length, "change")}`;
  // The digest is of the diff in this view, so a change that came later is refused.
  const act = () => post("/tools/trust", { server, change }).finally(() => refresh().catch(() => {}));
  const warning = h("p", "Every run will get the new text of ", h("code", server), ", and its model will read it.");
  const onclick = () => dialog(`${label}?`, warning, { label: "Trust", tone: "primary", act });
  const title = h("h2", server, " ", change ? badge("warn", "Changed") : badge("good", "Trusted"));
  return h(
    "article.panel.card",
    h("div.content", title, trusted.length > 0 && h("p.muted", "Trusted: ", trusted), withheld.map(diffView)),
    change && h("footer", hasRole("admin") && h("button.primary", { onclick }, label), h("small", "Until then agents cannot see or call what has changed.")),
  );
}

export async function toolsPage(main, signal) {
  const list = h("div.pins");
  let shown = null;

  async function refresh() {
    const servers = await get("/tools", signal);
    if (JSON.stringify(servers) === shown) return;
    shown = JSON.stringify(servers);
    const changedFirst = servers.toSorted((one, other) => !one.change - !other.change);
    const none = empty("Nothing is pinned yet", "An MCP server's tools are pinned when an agent first lists them.");
    fill(list, servers.length ? changedFirst.map((server) => serverView(server, refresh)) : h("div.panel", none));
  }

  await refresh();
  fill(main, h("header.title", h("h1", "Tools")), list);
  keepFresh(refresh, signal);
}
