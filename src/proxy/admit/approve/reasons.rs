//! The reasons for which a person must agree to a call.

use super::covers::Covers;
use crate::approval::Concern;
use crate::approval::quorum::Quorum;
use crate::config::rule::Rule;
use crate::config::values::Verdict;
use crate::policy::Decision;
use crate::proxy::admit::judge::{self, Ruling};
use crate::proxy::admit::price::{Billing, Bound, Priced};
use crate::proxy::admit::{Call, Protocol};
use crate::tool::call::ToolCall;

/// Stands for a rule's name where it is the default that asks.
pub const DEFAULT_RULE: &str = "policy.default";

#[derive(Clone)]
pub struct ApprovalReason {
    /// What an approval or a grant answers.
    pub concern: Concern,
    /// For the approver.
    pub note: String,
    /// What would make asking unnecessary.
    pub remedy: String,
    /// Whether that is an exception to a preset's question.
    needs_exception: bool,
    /// Whether an exception to another question about the same action lifts this one too, by being the first match.
    yields: bool,
    pub is_about_tool: bool,
    /// Whether a grant for it may outlast the run. A guard on what this run has read or spent is for each run anew.
    pub may_last: bool,
    /// How the concern's subject ends, if its rule reads the run's marks.
    marked: String,
}

/// Whether there is any reason to ask.
pub(super) fn exist(Priced { judged, billing, .. }: &Priced<'_>) -> bool {
    let call = &*judged.round.call;
    judged.ruling.parts(call).any(|(_, decision)| decision.verdict == Verdict::Ask)
        || by_cost(billing, call).is_some()
}

/// One for each rule that asks, about the request and about each tool call, and one for a cost that has no bound.
pub(super) fn of(Priced { judged, billing, .. }: &Priced<'_>, covers: &Covers) -> Vec<ApprovalReason> {
    let (call, ruling, exchange) = (&*judged.round.call, &*judged.ruling, &*judged.round.exchange);
    let mut reasons: Vec<ApprovalReason> = Vec::new();
    let mut add = |mut reason: ApprovalReason, tool: Option<usize>, circumstance: &str| {
        reason.concern.subject = exchange.mask(&reason.concern.subject);
        for mut cover in covers.of_action(tool) {
            cover.phrase = exchange.mask(&cover.phrase);
            reason.concern.covers.push(cover.only_with(&format!("{circumstance}{}", reason.marked)));
        }
        if !reasons.iter().any(|known| known.concern == reason.concern) {
            reasons.push(reason);
        }
    };
    // A default has no digest, so it goes by the names of its profiles.
    let mut profiles = exchange.run.profiles.clone();
    profiles.dedup();
    let mut indexes = 0..;
    for (tool, decision) in ruling.parts(call) {
        let index = tool.and_then(|_| indexes.next());
        for rule in decision.asking.iter().filter(|_| decision.verdict == Verdict::Ask) {
            let circumstance = if rule.is_none() { profiles.join("\n") } else { String::new() };
            add(by_rule(ruling, call, tool, decision, rule.as_deref()), index, &circumstance);
        }
    }
    if let Some(reason) = by_cost(billing, call) {
        add(reason, None, "");
    }
    if let Some(first) = reasons.first_mut().filter(|_| covers.may_rewrite) {
        first.note += " It may be a forced push: its pack does not show that it only adds commits.";
    }
    reasons
}

/// What would make asking unnecessary, without the steps that another one already takes.
pub(super) fn remedy(reasons: &[ApprovalReason]) -> String {
    let has_exception =
        |subject: &str| reasons.iter().any(|it| it.needs_exception && it.concern.subject == subject);
    let needed = reasons.iter().filter(|it| !it.yields || !has_exception(&it.concern.subject));
    let mut remedies: Vec<_> = needed.map(|reason| reason.remedy.as_str()).collect();
    remedies.dedup();
    remedies.join(" ")
}

fn by_rule(
    ruling: &Ruling,
    call: &Call,
    tool: Option<&ToolCall>,
    decision: &Decision,
    rule: Option<&Rule>,
) -> ApprovalReason {
    let name = rule.map(|rule| rule.name.as_str());
    let author = if name == decision.rule_name() { decision.author() } else { Decision::name_author(name) };
    let what = tool.map_or("It".into(), |tool| format!("The tool {:?}", tool.full_name()));
    let (note, remedy) =
        (format!("{what} is held by {author}."), judge::remedy(rule, &call.target, tool).text);
    let mut reason = ApprovalReason {
        is_about_tool: tool.is_some(),
        needs_exception: rule.is_some_and(|rule| rule.always && rule.can_be_overridden()),
        yields: rule.is_none_or(|rule| !rule.always && !rule.over_wildcards && rule.can_be_overridden()),
        ..ApprovalReason::new(name.unwrap_or(DEFAULT_RULE), call, note, remedy)
    };
    reason.concern.rule_digest = rule.map(Rule::digest).unwrap_or_default();
    reason.concern.quorum = rule.and_then(Quorum::of);
    reason.concern.owner_may_approve = rule.is_some_and(|rule| rule.owner_may_approve);
    reason.may_last = reason.concern.quorum.is_none() && !rule.is_some_and(Rule::reads_progress);
    if let Some(quorum) = &reason.concern.quorum {
        reason.note += &format!(" It needs the approval of {}.", quorum.describe());
    }
    if let Some(tool) = tool {
        reason.concern.subject = format!("{} on {}", tool.full_name(), tool.server);
    }
    // A grant under such a rule is for the marks that the approver saw, and a new mark asks again.
    if rule.is_some_and(Rule::reads_marks) {
        for (mark, cause) in ruling.progress.iter().flat_map(|progress| &progress.marks) {
            reason.marked += &format!(", marked {mark}");
            reason.note += &format!(" The run is marked {mark:?} by {cause}.");
        }
        reason.concern.subject += &reason.marked;
    }
    reason
}

fn by_cost(billing: &Billing, call: &Call) -> Option<ApprovalReason> {
    let Billing::Model(metered) = billing else { return None };
    let Bound::ByApproval(amount) = metered.bound else { return None };
    let note = format!(
        "Its cost has no upper bound ({}): up to {amount} is set aside, and it may cost more than that and pass the budget.",
        metered.quote.unbounded()?
    );
    let remedy = "To allow such calls, set `reserve_usd` on a rule that matches them.";
    Some(ApprovalReason::new("spend.unbounded", call, note, remedy.into()))
}

impl ApprovalReason {
    fn new(rule: &str, call: &Call, note: String, remedy: String) -> Self {
        let concern = Concern {
            rule: rule.to_owned(),
            rule_digest: String::new(),
            // A grant for requests to a host must not cover an unread connection to it.
            subject: if call.protocol == Protocol::Tcp { call.url() } else { call.target.authority() },
            quorum: None,
            covers: Vec::new(),
            owner_may_approve: false,
        };
        Self {
            concern,
            note,
            remedy,
            needs_exception: false,
            yields: false,
            is_about_tool: false,
            may_last: false,
            marked: String::new(),
        }
    }

    /// An approval of the same call at an earlier step answers this too, unless it did not show these marks,
    /// or did not take the same people.
    pub fn is_answered_by(&self, seen: &[Concern]) -> bool {
        let showed_marks =
            |seen: &Concern| seen.rule == self.concern.rule && seen.subject.ends_with(&self.marked);
        (self.marked.is_empty() || seen.iter().any(showed_marks))
            && (self.concern.owner_may_approve || !seen.iter().all(|seen| seen.owner_may_approve))
            && (self.concern.quorum.is_none() || seen.iter().any(|seen| seen.quorum == self.concern.quorum))
    }
}
