// One held call: what would happen, why it is held, whose it is, the whole request, and the decision.

import { get, hasRole, post } from "./api.js";
import { badge, empty, facts, fill, form, h, runLink } from "./dom.js";
import { count, number, span, usd, when } from "./format.js";

/** The second click of a double click must not approve the card that follows. */
const ARM_AFTER = 600;
/** How many characters of a body are laid out at a time. */
const PORTION = 100_000;
const STATES = {
  pending: ["warn", "Waiting"],
  approved: ["good", "Approved"],
  denied: ["bad", "Denied"],
  expired: ["neutral", "Expired"],
  void: ["neutral", "Run ended"],
};

/** Half-typed reasons by approval, kept while a person looks at something else. */
const drafts = new Map();

export const standing = ({ state }) => badge(...STATES[state]);

export class Card {
  element = h("article.panel.card", empty("Loading…"));
  wasDecidedHere = false;
  #approval = null;
  #onClosed;
  #status = h("p.status");
  #footer = h("footer");
  #votes = h("p.notice", { hidden: true });

  /** `onClosed(card, approval)` is called once it is known to be pending no more. */
  constructor(id, onClosed) {
    this.id = id;
    this.#onClosed = onClosed;
    this.#load();
  }

  async #load() {
    try {
      const approval = await get(`/approvals/${this.id}?formatted=true`);
      this.#show(approval, await get(`/runs/${approval.run}`));
    } catch (error) {
      const again = !error.code && h("button", { onclick: () => this.#load() }, "Try again");
      fill(this.element, empty("This call cannot be shown", error.message, " ", again));
    }
  }

  #show(approval, run) {
    const { summary, notes, concerns, request } = approval;
    const rules = concerns.map(({ rule, subject }) => h("div", h("code", rule), " on ", h("code", subject)));
    const origin = [run.command, `profile ${run.profile}`, `owner ${run.owner}`].filter(Boolean).join(" · ");
    const context = facts([
      ["Why", notes.length > 0 && notes.map((note) => h("div", note))],
      ["Rule", rules.length > 0 && rules],
      ["Run", [runLink(run.id), h("span.muted", ` · ${origin} · ${usd(run.spent_usd)} of ${usd(run.budget_usd)} spent`)]],
      ["Marks", run.marks.length > 0 && run.marks.map((mark) => badge("warn", mark))],
    ]);
    const unread = h("p.notice", { hidden: true });
    const whole = request ? requestView(request, unread) : h("p.muted", "The request is no longer kept.");
    const end = h("div");
    fill(this.element, h("div.content", this.#status, h("h2", summary), context, whole, end), this.#footer);
    this.#approval = approval;
    if (approval.state === "pending") fill(this.#footer, goesOn(end), unread, this.#votes, this.#choices());
    this.#settle(approval);
  }

  #choices() {
    if (!hasRole("admin", "approver")) return h("small", "Only an approver can decide this.");
    const { concerns, top_up: topUp } = this.#approval;
    const reason = h("input.reason", {
      placeholder: "Reason, for the agent",
      "aria-label": "Reason for denying",
      maxlength: 2000,
      oninput: () => drafts.set(this.id, reason.value),
    });
    reason.value = drafts.get(this.id) ?? "";
    const approve = (scope) => () => this.#decide({ answer: "approve", scope });
    const deny = () => this.#decide({ answer: "deny", reason: reason.value.trim() || null });
    const covers = concerns.map(({ subject }) => subject).filter((one, at, all) => all.indexOf(one) === at);
    const choices = h(
      "fieldset.choices",
      { disabled: true },
      form("form", approve("once"), h("button.primary.once", topUp ? `Add ${usd(topUp.amount_usd)}` : "Approve once")),
      concerns.length > 0 && form("form", approve("run"), h("button.for-run", "Approve for this run")),
      form("form.deny", deny, reason, h("button.danger", "Deny")),
    );
    setTimeout(() => (choices.disabled = false), ARM_AFTER);
    const hint = `“For this run” also allows all else that this rule holds on ${covers.join(", ")}, until the run ends.`;
    return [choices, concerns.length > 0 && h("small", hint)];
  }

  async #decide(answer) {
    try {
      const decided = await post(`/approvals/${this.id}/decision`, answer);
      this.wasDecidedHere = decided.state !== "pending";
      drafts.delete(this.id);
      this.#settle(decided);
    } catch (error) {
      if (error.code !== "conflict") throw error;
      this.#settle(await get(`/approvals/${this.id}`));
    }
  }

  /** `listed` is its entry in the pending list, if it still has one. */
  update(listed) {
    if (this.#approval?.state !== "pending") return;
    if (listed) this.#settle(listed);
    else get(`/approvals/${this.id}`).then((approval) => this.#settle(approval), () => {});
  }

  #settle(approval) {
    // Replies can overtake each other, and nothing that has closed opens again.
    if (approval.state === "pending" && this.#approval.state !== "pending") return;
    this.#approval = approval;
    this.tick();
    this.#votes.hidden = approval.votes.length === 0;
    fill(this.#votes, `${approval.votes.map(({ by }) => by).join(" and ")} said yes. It waits for somebody else.`);
    if (approval.state === "pending") return;
    const unsent = drafts.get(this.id);
    fill(
      this.#footer,
      h("p.outcome", { role: "status" }, standing(approval), " ", outcome(approval)),
      unsent && h("small", "Your reason was not sent: ", unsent),
    );
    this.#onClosed(this, approval);
  }

  tick() {
    if (!this.#approval) return;
    const { state, created_at, expires_at, copies } = this.#approval;
    const left = state === "pending" && `expires in ${span(new Date(expires_at) - Date.now())}`;
    const rest = [copies > 1 && `tried ${copies} times`, left].filter(Boolean).join(" · ");
    // On a phone there is room only for what matters more.
    const asked = h(rest ? "span.wide" : "span", `Asked at ${when(created_at)}`, rest && " · ");
    fill(this.#status, standing(this.#approval), h("span", asked, rest));
  }
}

/** The buttons stay in view and can cover the end of the request, which must not look as if it had ended. */
function goesOn(end) {
  const onclick = () => scrollBy({ top: innerHeight / 2, behavior: "smooth" });
  const cue = h("button.goes-on", { onclick, hidden: true }, "↓ The request goes on");
  const watching = new AbortController();
  const look = () => {
    if (cue.isConnected) cue.hidden = end.getBoundingClientRect().top <= cue.parentElement.getBoundingClientRect().top + 1;
    else watching.abort();
  };
  for (const event of ["scroll", "resize"]) addEventListener(event, look, { signal: watching.signal });
  new ResizeObserver(look).observe(end.parentElement);
  return cue;
}

function outcome({ state, decision }) {
  if (state === "void") return "Its run ended before anybody decided. Nothing was sent.";
  if (!decision) return "Nobody decided in time. Nothing was sent.";
  const scope = { once: "Once, by", run: "For the rest of the run, by" }[decision.scope] ?? "By";
  const reason = decision.reason ? `: ${decision.reason}` : ".";
  return `${scope} ${decision.by} (${decision.via}) at ${when(decision.at)}${reason}`;
}

function requestView({ method, url, headers, body, body_is_base64: isBinary }, unread) {
  const fields = headers.map(([name, value]) => h("div", h("span.muted", `${name}: `), value));
  const head = h("pre.head", h("div", h("strong", method), " ", url), fields);
  if (!body) return [h("h3", "Request", h("small", "no body")), head];
  let lines = 1;
  for (let at = body.indexOf("\n"); at >= 0; at = body.indexOf("\n", at + 1)) lines += 1;
  const size = isBinary ? "binary, shown in base64" : count(lines, "line");
  return [h("h3", "Request"), head, h("h3", "Body", h("small", size)), bodyView(body, unread)];
}

/** A huge body would freeze the page, so it comes in portions. `unread` says so beside the buttons. */
function bodyView(body, unread) {
  const text = h("pre.body");
  const more = h("button", { onclick: extend }, "Show more");
  let shown = 0;
  function extend() {
    // A portion must not end inside a surrogate pair, which could be an invisible character.
    const end = shown + PORTION + Number(body.codePointAt(shown + PORTION - 1) > 0xffff);
    text.append(h("span", body.slice(shown, end)));
    shown = end;
    more.hidden = unread.hidden = shown >= body.length;
    fill(unread, !unread.hidden && `${number(body.length - shown)} more characters of the body are not shown yet.`);
  }
  extend();
  return [text, more];
}
