//! One thing that a run did or that was done to it, and how it ended.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Only;
use super::repeats::Handed;
use crate::approval::present::Part;
use crate::audit::{Coverage, Flag, Kind, PASSED_TO, Record};
use crate::base::clock::Timestamp;
use crate::base::refusal::Reason;

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Step {
    /// The number of its first record.
    pub seq: i64,
    pub at: Timestamp,
    pub run: String,
    /// 0 for the run that the account is of, 1 for its child, and so on.
    pub depth: usize,
    pub kind: StepKind,
    pub outcome: Outcome,
    pub title: String,
    /// Why it ended so, and who had a say.
    pub notes: Vec<String>,
    /// What the server answered.
    pub status: Option<u16>,
    /// The question that was asked about this very call.
    pub approval: Option<String>,
    /// The arguments, or the requests that it sums up.
    pub parts: Vec<Part>,
    /// For an MCP call, the `seq` of the step in which a model asked for it. If that is on an earlier page, remove it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaces: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum StepKind {
    Command,
    Edit,
    /// Any other tool call.
    Tool,
    Request,
    /// A person's answer, or the lack of one.
    Approval,
    /// In the life of a run.
    Event,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Allowed,
    /// A person agreed to this very call.
    Approved,
    /// It passed under a grant that was given for another call.
    Granted,
    /// These two are what the policy would have done, in a run that is observed.
    WouldAsk,
    WouldDeny,
    Refused,
    /// A person said no.
    Denied,
    Unanswered,
    Waiting,
    /// It was sent, and has not ended or was lost with its process.
    Open,
    Failed,
    /// Nothing was decided.
    Noted,
}

impl Outcome {
    pub(super) fn has_passed(self) -> bool {
        matches!(self, Self::Allowed | Self::Approved | Self::Granted | Self::WouldAsk | Self::WouldDeny)
    }
}

impl Step {
    /// Takes over who had a say in the call, unless it says so itself.
    pub(super) fn replace(&mut self, earlier: Handed) {
        self.replaces = Some(earlier.seq);
        if self.outcome == Outcome::Allowed {
            self.outcome = earlier.outcome;
        }
        if self.approval.is_none() {
            self.approval = earlier.approval;
            let new: Vec<_> = earlier.notes.into_iter().filter(|note| !self.notes.contains(note)).collect();
            self.notes.splice(..0, new);
        }
    }

    pub(super) fn is_among(&self, only: Only) -> bool {
        match only {
            Only::Commands => self.kind == StepKind::Command,
            Only::Edits => self.kind == StepKind::Edit,
            Only::Tools => self.kind == StepKind::Tool,
            Only::Requests => self.kind == StepKind::Request,
            Only::Refused => matches!(self.outcome, Outcome::Refused | Outcome::WouldDeny),
            Only::Failed => self.outcome == Outcome::Failed,
            Only::Approvals => self.kind == StepKind::Approval || self.outcome == Outcome::Granted,
        }
    }
}

/// How the call of a record ended. `verdict` is that on the part of it which is asked about.
pub(super) fn outcome_of(record: &Record, verdict: Option<&str>) -> Outcome {
    let is = |reason: Reason| record.reason.as_deref() == Some(reason.code());
    let has_failed = match record.kind {
        Kind::Sent => return Outcome::Open,
        Kind::ToolCall => !record.message.as_ref().is_some_and(|message| message.starts_with(PASSED_TO)),
        _ => record.failed || record.status.is_none_or(|status| status >= 400),
    };
    match verdict {
        _ if is(Reason::UpstreamFailed) || is(Reason::UpstreamTimeout) => Outcome::Failed,
        _ if is(Reason::ApprovalPending) => Outcome::Unanswered,
        _ if record.reason.is_some() => Outcome::Refused,
        _ if record.status.is_none()
            && has_failed
            && record.approval.is_some()
            && record.approver.is_none() =>
        {
            Outcome::Unanswered
        }
        _ if has_failed => Outcome::Failed,
        _ if record.covered_by == Some(Coverage::Grant) => Outcome::Granted,
        _ if record.approver.is_some() && record.verdict.as_deref() == Some("ask") => Outcome::Approved,
        Some("deny") if record.flags.contains(&Flag::Observed) => Outcome::WouldDeny,
        Some("ask") if record.flags.contains(&Flag::Observed) => Outcome::WouldAsk,
        _ => Outcome::Allowed,
    }
}

pub(super) fn notes_on(record: &Record, outcome: Outcome, rule: Option<&str>) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some((by, approval)) = record.approver.as_ref().zip(record.approval.as_ref()) {
        notes.push(match record.covered_by {
            Some(Coverage::Grant) => format!("Under a grant that {by} gave for another call."),
            Some(Coverage::EarlierStep) => format!("It completes a call that {by} approved ({approval})."),
            None if record.verdict.as_deref() == Some("ask") => format!("Approved by {by} ({approval})."),
            None => format!("{by} raised the budget for it ({approval})."),
        });
    }
    match (outcome, record.status) {
        (Outcome::Failed, Some(status @ 400..)) if record.reason.is_none() => {
            notes.push(format!("The server answered {status}."));
        }
        (Outcome::Refused | Outcome::Failed | Outcome::Unanswered, _) => notes.extend(record.message.clone()),
        (Outcome::WouldAsk | Outcome::WouldDeny, _) => {
            let by = rule.map_or_else(|| "the default".into(), |rule| format!("the rule {rule:?}"));
            notes.push(format!("That is the verdict of {by}. The run is only observed, so it passed."));
        }
        _ => {}
    }
    notes
}

/// The method and the host of a request.
pub(super) fn destination(record: &Record) -> Option<(&str, &str)> {
    let (method, url) = record.action.as_deref()?.split_once(' ')?;
    let (_, rest) = url.split_once("://").filter(|(scheme, _)| !scheme.contains(' '))?;
    Some((method, rest.split(['/', '?']).next()?))
}
