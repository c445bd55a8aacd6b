// One held call: what would happen, why it is held, whose it is, the whole request, and the decision.

import { get, hasRole, post } from "./api.js";
import { badge, empty, facts, fill, h, runLink, toast } from "./dom.js";
import { span, usd, when } from "./format.js";
import { choose, withoutKeys } from "./keyboard.js";
import { Reason } from "./reason.js";
import { goesOn, requestView } from "./request.js";

/** The second click of a double click must not approve the card that follows. */
const ARM_AFTER = 600;
const STATES = {
  pending: ["warn", "Waiting"],
  approved: ["good", "Approved"],
  denied: ["bad", "Denied"],
  expired: ["neutral", "Expired"],
  void: ["neutral", "Run ended"],
};

export const standing = ({ state }) => badge(...STATES[state]);

export class Card {
  element = h("article.panel.card");
  /** Whether an answer given here is on its way, or has closed the call. */
  isAnswered = false;
  #approval = null;
  #events;
  #canDecide = hasRole("admin", "approver");
  #isArmed = false;
  #isListed = true;
  #reason;
  #content = h("div.content", empty("Loading…"));
  #status = h("p.status");
  #warnings = h("div");
  #votes = h("p.notice", { hidden: true });
  #outcome = h("p.outcome", { role: "status", hidden: true });
  #hint = h("small", { hidden: true });
  #approve = {
    once: this.#approveButton("button.primary.once", "once", "Approve once", "a"),
    run: this.#approveButton("button.for-run", "run", "Approve for this run", "r"),
  };
  #deny = h("button.danger", { type: "button", onclick: () => this.#sendDenial() }, "Deny");
  #footer = h("footer");

  /** `events` has `onAnswered(card)`, `onStillOpen(card)` if that did not close it, and `onClosed(card, approval)`. */
  constructor(id, events) {
    this.id = id;
    this.#events = events;
    this.#reason = new Reason(id);
    // The form has no submit button, so Enter in the field denies even while the buttons are asleep.
    const onsubmit = (event) => {
      event.preventDefault();
      this.#sendDenial();
    };
    const denial = h("form.deny", { onsubmit }, this.#reason.input, this.#deny);
    const choices = this.#canDecide && [h("div.choices", Object.values(this.#approve), denial), this.#reason.note];
    fill(this.#footer, this.#warnings, this.#votes, this.#outcome, choices, this.#hint);
    fill(this.element, this.#content, this.#footer);
    this.#draw();
    this.#load();
  }

  get #isClosed() {
    return this.#approval !== null && this.#approval.state !== "pending";
  }

  #approveButton(selector, scope, label, key) {
    const onclick = () => this.#send({ answer: "approve", scope });
    return withoutKeys(h(selector, { type: "button", title: `Or press ${key}, then Enter`, onclick }, label));
  }

  /** Has the next Enter approve. False if that is not on offer now. */
  chooseApproval(scope) {
    const button = this.#approve[scope];
    if (!button.isConnected || button.disabled || button.hidden) return false;
    choose(button);
    return true;
  }

  /** False if this person cannot give a reason. */
  focusReason() {
    if (this.#canDecide) this.#reason.focus();
    return this.#reason.isFocused;
  }

  /** What is being typed for the call that follows this one, or null. */
  takeTypedAhead() {
    return this.isAnswered && this.#reason.isFocused ? this.#reason.take() : null;
  }

  continueReason(text) {
    this.#reason.set(this.#reason.input.value + text);
    this.focusReason();
  }

  async #load() {
    try {
      const approval = await get(`/approvals/${this.id}?formatted=true`);
      this.#show(approval, await get(`/runs/${approval.run}`));
    } catch (error) {
      const again = !error.code && h("button", { onclick: () => this.#load() }, "Try again");
      fill(this.#content, empty("This call cannot be shown", error.message, " ", again));
      this.#footer.hidden = error.code === "not_found";
    }
  }

  #show(approval, run) {
    const { summary, notes, concerns, request, top_up: topUp } = approval;
    const rules = concerns.map(({ rule, subject }) => h("div", h("code", rule), " on ", h("code", subject)));
    const left = run.limited_by ? `, ${usd(run.remaining_usd)} left` : "";
    const origin = [run.command, `profile ${run.profile}`, `owner ${run.owner}`, `${usd(run.spent_usd)} spent${left}`];
    const context = facts([
      ["Why", notes.length > 0 && notes.map((note) => h("div", note))],
      ["Rule", rules.length > 0 && rules],
      ["Run", [runLink(run.id), h("span.muted", ` · ${origin.filter(Boolean).join(" · ")}`)]],
      ["Marks", run.marks.length > 0 && run.marks.map((mark) => badge("warn", mark))],
    ]);
    const unread = h("p.notice", { hidden: true });
    const whole = request ? requestView(request, unread) : h("p.muted", "The request is no longer kept.");
    const end = h("div");
    fill(this.#content, this.#status, h("h2", summary), context, whole, end);
    fill(this.#warnings, goesOn(end), unread);

    if (topUp) fill(this.#approve.once, `Add ${usd(topUp.amount_usd)}`);
    const covers = [...new Set(concerns.map(({ subject }) => subject))].join(", ");
    const hint = `“For this run” also allows all else that this rule holds on ${covers}, until the run ends.`;
    fill(this.#hint, this.#canDecide ? covers && hint : "Only an approver can decide this.");
    this.#settle(approval);
    if (!this.#isListed) this.update(null);
    setTimeout(() => {
      this.#isArmed = true;
      this.#draw();
    }, ARM_AFTER);
  }

  /** The footer's parts are only hidden, never replaced, so that a person who is typing keeps the focus. */
  #draw() {
    const isClosed = this.#isClosed;
    for (const button of [...Object.values(this.#approve), this.#deny]) {
      button.disabled = !this.#isArmed || this.isAnswered;
      button.hidden = isClosed;
    }
    this.#approve.run.hidden ||= this.#approval?.concerns.length === 0;
    this.#warnings.hidden = isClosed;
    this.#hint.hidden = isClosed || !this.#hint.textContent;
    this.#votes.hidden = isClosed || !this.#approval?.votes.length;
    this.#outcome.hidden = !isClosed;
    this.#reason.setState({ isClosed, isForNext: this.isAnswered });
  }

  #sendDenial() {
    if (this.isAnswered || this.#isClosed) return this.#reason.input.blur();
    const typed = this.#reason.take();
    this.#send({ answer: "deny", reason: typed.trim() || null }, typed);
  }

  /** The queue moves on without waiting for the reply, so that the next keys find the next card. */
  async #send(answer, typed = "") {
    this.isAnswered = true;
    this.#draw();
    this.#events.onAnswered(this);
    const link = () => !this.element.isConnected && h("a", { href: `/approvals/${this.id}` }, "Show the call");
    try {
      this.#settle(await post(`/approvals/${this.id}/decision`, answer));
      if (this.#isClosed) return;
      if (link()) toast("Your yes is counted. That earlier call waits for somebody else. ", link());
    } catch (error) {
      const what = answer.answer === "deny" ? "denial" : "approval";
      toast(h("strong", `Your ${what} was not confirmed. `), error.message, " ", link());
      if (typed && !this.#reason.isFocused) this.#reason.set(typed);
      if (error.code === "conflict") this.update(null);
    }
    this.isAnswered = false;
    this.#draw();
    this.#events.onStillOpen(this);
  }

  /** `listed` is its entry in the pending list, if it still has one. */
  update(listed) {
    this.#isListed = Boolean(listed);
    if (this.#approval?.state !== "pending") return;
    if (listed) this.#settle(listed);
    else get(`/approvals/${this.id}`).then((approval) => this.#settle(approval), () => {});
  }

  #settle(approval) {
    // Replies can overtake each other, and nothing that has closed opens again.
    if (this.#isClosed) return;
    this.#approval = approval;
    this.tick();
    const voters = approval.votes.map(({ by }) => by).join(" and ");
    fill(this.#votes, voters && `${voters} said yes. It waits for somebody else.`);
    if (this.#isClosed) fill(this.#outcome, standing(approval), " ", outcome(approval));
    this.#draw();
    if (this.#isClosed) this.#events.onClosed(this, approval);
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

function outcome({ state, decision }) {
  if (state === "void") return "Its run ended before anybody decided. Nothing was sent.";
  if (!decision) return "Nobody decided in time. Nothing was sent.";
  const scope = { once: "Once, by", run: "For the rest of the run, by" }[decision.scope] ?? "By";
  const reason = decision.reason ? `: ${decision.reason}` : ".";
  return `${scope} ${decision.by} (${decision.via}) at ${when(decision.at)}${reason}`;
}
