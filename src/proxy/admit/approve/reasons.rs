//! The reasons for which a person must agree to a call.

use crate::approval::Concern;
use crate::approval::quorum::Quorum;
use crate::config::rule::Rule;
use crate::config::values::Verdict;
use crate::policy::Decision;
use crate::proxy::admit::judge::{self, Ruling};
use crate::proxy::admit::price::{Billing, Bound, Priced};
use crate::proxy::admit::{Call, Protocol};
use crate::tool::call::ToolCall;

#[derive(Clone)]
pub struct ApprovalReason {
    /// What an approval or a grant answers.
    pub concern: Concern,
    /// For the approver.
    pub note: String,
    /// What would make asking unnecessary.
    pub remedy: String,
    pub is_about_tool: bool,
    /// How the concern's subject ends, if its rule reads the run's marks.
    marked: String,
}

/// One for each rule that asks, about the request and about each tool call, and one for a cost that has no bound.
pub(super) fn of(Priced { judged, billing, .. }: &Priced<'_>) -> Vec<ApprovalReason> {
    let (call, ruling) = (&*judged.round.call, &*judged.ruling);
    let mut reasons: Vec<ApprovalReason> = Vec::new();
    for (tool, decision) in ruling.parts(call).filter(|(_, decision)| decision.verdict == Verdict::Ask) {
        for rule in &decision.asking {
            let reason = by_rule(ruling, call, tool, decision, rule.as_deref());
            if !reasons.iter().any(|known| known.concern == reason.concern) {
                reasons.push(reason);
            }
        }
    }
    reasons.extend(by_cost(billing, call));
    for reason in &mut reasons {
        reason.concern.subject = judged.round.exchange.mask(&reason.concern.subject);
    }
    reasons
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
    let (note, remedy) = (format!("{what} is held by {author}."), judge::remedy(rule, &call.target, tool));
    let mut reason = ApprovalReason {
        is_about_tool: tool.is_some(),
        ..ApprovalReason::new(name.unwrap_or("policy.default"), call, note, remedy)
    };
    reason.concern.rule_digest = rule.map(Rule::digest).unwrap_or_default();
    reason.concern.quorum = rule.and_then(Quorum::of);
    if let Some(quorum) = &reason.concern.quorum {
        reason.note += &format!(" It needs the approval of {}.", quorum.describe());
    }
    if let Some(tool) = tool {
        reason.concern.subject = format!("{} on {}", tool.full_name(), tool.server);
    }
    // A grant under such a rule is for the marks that the approver saw, and a new mark asks again.
    if rule.and_then(|rule| rule.when.as_ref()).is_some_and(|when| when.reads("run.marks")) {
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
        };
        Self { concern, note, remedy, is_about_tool: false, marked: String::new() }
    }

    /// An approval of the same call at an earlier step answers this too, unless it did not show these marks,
    /// or did not take the same people.
    pub fn is_answered_by(&self, seen: &[Concern]) -> bool {
        let showed_marks =
            |seen: &Concern| seen.rule == self.concern.rule && seen.subject.ends_with(&self.marked);
        (self.marked.is_empty() || seen.iter().any(showed_marks))
            && (self.concern.quorum.is_none() || seen.iter().any(|seen| seen.quorum == self.concern.quorum))
    }
}
