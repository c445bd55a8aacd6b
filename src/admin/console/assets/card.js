// One held call: what would happen, why it is held, whose it is, the whole request, and the decision.

import { get, hasRole, post, session } from "./api.js";
import { badge, empty, facts, fill, h, runLink, toast } from "./dom.js";
import { standing } from "./endings.js";
import { span, usd, when } from "./format.js";
import { choose, withoutKeys } from "./keyboard.js";
import { Reason } from "./reason.js";
import { exactView, goesOn, partsView } from "./request.js";

/** The second click of a double click must not approve the card that follows. */
const ARM_AFTER = 600;
/** A longer account of what a wider approval covers would crowd out the call, so it stands above the call. */
const SHORT_COVERS = 200;

export class Card {
  element = h("article.panel.card");
  /** Whether an answer given here is on its way, or has closed the call. */
  isAnswered = false;
  #approval = null;
  #events;
  #canDecide = hasRole("admin", "approver");
  #isArmed = false;
  /** An update that came while it was loading. */
  #early = null;
  #reason;
  #content = h("div.content", empty("Loading…"));
  #status = h("p.status");
  #next = h("button.next", { onclick: () => this.#events.onNext(), hidden: true }, "Next ›");
  #warnings = h("div");
  #votes = h("p.notice", { hidden: true });
  #outcome = h("p.outcome", { role: "status", hidden: true });
  #hint = h("small", { hidden: true });
  #approve = {
    once: this.#approveButton("button.primary.once", "once", "Approve once", "a"),
    run: this.#approveButton("button.for-run", "run", [h("span.wide", "Approve "), "for this run"], "r"),
    always: this.#approveButton("button.always", "always", "Always", "p"),
  };
  #deny = h("button.danger", { type: "button", onclick: () => this.#sendDenial() }, "Deny");
  #footer = h("footer");

  /**
   * `events` has `onAnswered(card)`, `onStillOpen(card)` if that did not close it, `onClosed(card, approval)` and
   * `onNext()`.
   */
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

  /** Whether leaving it would take away a reason that is being typed, or the note that one was not sent. */
  get hasReason() {
    return this.#reason.isFocused || this.#reason.input.value !== "";
  }

  offerNext(isOffered) {
    this.#next.hidden = !isOffered;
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
      const approval = await get(`/approvals/${this.id}?view=presentation`);
      this.#show(approval, await get(`/runs/${approval.run}`));
    } catch (error) {
      const again = !error.code && h("button", { onclick: () => this.#load() }, "Try again");
      fill(this.#content, empty("This call cannot be shown", error.message, " ", again));
      this.#footer.hidden = error.code === "not_found";
    }
  }

  #show(approval, run) {
    const { notes, covers, presentation, offers_always: offersAlways, top_up: topUp } = approval;
    const left = run.limited_by ? `, ${usd(run.remaining_usd)} left` : "";
    const origin = [run.command, `profile ${run.profile}`, `owner ${run.owner}`, `${usd(run.spent_usd)} spent${left}`];
    const isShort = covers.join().length <= SHORT_COVERS;
    const context = facts([
      ["Why", notes.length > 0 && notes.map((note) => h("div", note))],
      ["Covers", !isShort && covers.map((what) => h("div", what))],
      ["Run", [runLink(run.id), h("span.muted.wide", ` · ${origin.filter(Boolean).join(" · ")}`)]],
      ["Marks", run.marks.length > 0 && run.marks.map((mark) => badge("warn", mark))],
    ]);
    const [unread, end] = [h("p.notice", { hidden: true }), h("div")];
    const isKept = presentation.parts.length > 0;
    const whole = isKept ? partsView(presentation.parts, unread) : h("p.muted", "The request is no longer kept.");
    const top = h("header", this.#status, this.#next);
    fill(this.#content, top, h("h2", presentation.heading), context, whole, end, isKept && exactView(this.id));
    fill(this.#warnings, goesOn(end), unread);

    if (topUp) fill(this.#approve.once, `Add ${usd(topUp.amount_usd)}`);
    if (approval.extend_seconds) fill(this.#approve.once, `Add ${span(1000 * approval.extend_seconds)}`);
    const wider = offersAlways ? "“For this run”, and “Always” in this project, also allow " : "“For this run” also allows ";
    const what = isShort ? covers.map((one, at) => [at > 0 && " and ", h("span.covers", one)]) : "what is under “Covers”";
    fill(this.#hint, this.#canDecide ? covers.length > 0 && [wider, what, "."] : "Only an approver can decide this.");
    this.#settle(approval);
    if (this.#early && this.#early.votes.length >= approval.votes.length) this.#settle(this.#early);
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
    const isForOthers = this.#approval?.turn?.is_yours === false;
    this.#approve.once.hidden ||= isForOthers;
    this.#approve.run.hidden ||= isForOthers || this.#approval?.covers.length === 0;
    this.#approve.always.hidden ||= this.#approve.run.hidden || !this.#approval?.offers_always;
    this.#warnings.hidden = isClosed;
    this.#hint.hidden = isClosed || (isForOthers && this.#canDecide) || !this.#hint.textContent;
    this.#votes.hidden = isClosed || !this.#votes.textContent;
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
      const decided = await post(`/approvals/${this.id}/decision`, answer);
      // If it is still open, the list says whose turn it is now.
      if (decided.state !== "pending") return this.#settle(decided);
      if (link()) toast("Your yes is counted. That earlier call waits for somebody else. ", link());
    } catch (error) {
      const what = answer.answer === "deny" ? "denial" : "approval";
      toast(h("strong", `Your ${what} was not confirmed. `), error.message, " ", link());
      if (typed && !this.#reason.isFocused) this.#reason.set(typed);
    }
    this.isAnswered = false;
    this.#draw();
    this.#events.onStillOpen(this);
  }

  /** `latest` is its entry in the pending list, or what is known of how it ended. */
  update(latest) {
    if (this.#approval) this.#settle(latest);
    else this.#early = latest;
  }

  #settle(approval) {
    // Replies can overtake each other: nothing that has closed opens again, and no delivery is forgotten.
    if (this.#isClosed && (approval.state === "pending" || !approval.delivery)) return;
    this.#approval = approval;
    this.tick();
    fill(this.#votes, whoseTurn(approval));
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

function whoseTurn({ turn, votes }) {
  if (!turn) return null;
  const voters = votes.map(({ by }) => (by === session().user ? "You" : by)).join(" and ");
  const whose = turn.is_yours ? "It is your turn." : "It waits for somebody else.";
  return [voters && `${voters} said yes. `, h("strong", whose), " ", turn.needs];
}

function outcome({ state, decision, delivery }) {
  if (state === "void" && decision) return "The policy changed, so the call is judged anew.";
  if (state === "void") return "Its run ended before anybody decided. Nothing was sent.";
  if (!decision) return "Nobody decided in time. Nothing was sent.";
  const scopes = { once: "Once, by", run: "For the rest of the run, by", always: "Always in this project, by" };
  const reason = decision.reason ? `: ${decision.reason}` : ".";
  const detail = state === "denied" ? "Nothing was sent." : delivery?.detail;
  const decided = `${scopes[decision.scope] ?? "By"} ${decision.by} (${decision.via}) at ${when(decision.at)}${reason}`;
  return [decided, detail && h("span.delivery", detail)];
}
