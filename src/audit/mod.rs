//! The record of every decision. The store chains and signs the records; this module gives them their shape.

pub mod arguments;
pub mod files;
pub mod index;
pub mod query;
pub mod retention;
pub mod verify;

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::base::clock::Timestamp;
use crate::base::money::{self, Money};
use crate::base::redact::RedactedJson;
use crate::base::refusal::Reason;
use crate::base::target::OWN_HOST;
use crate::store::chain::Entry;
use crate::store::tables::arguments::SealedArguments;

/// The version of the record format.
const FORMAT: u32 = 1;

/// How the action of a line to an MCP server on stdio starts.
pub const OVER_STDIO: &str = "MCP over stdio to";

/// How the message of a tool call in a reply starts, if the call was handed over.
pub const PASSED_TO: &str = "It was passed to";

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// Closes a request: sent and answered, refused, or given up.
    #[default]
    Request,
    /// A request that has left and is still open. Its `request` record follows, unless Tollgate is killed.
    Sent,
    /// A cost that became known, or was assumed, after its request had closed.
    Settled,
    /// A tool call in a reply, which has the `request` of the call that the reply answers.
    ToolCall,
    ToolWithheld,
    ToolsTrusted,
    RunStarted,
    RunEnded,
    FilesChanged,
    ArgumentsErased,
    Marked,
    PortPublished,
    ToppedUp,
    Extended,
    ApprovalAsked,
    /// One person's yes, under a rule that restricts who approves.
    ApprovalVoted,
    ApprovalDecided,
    ApprovalUsed,
    /// These three are about approvals for always.
    GrantCreated,
    GrantUsed,
    GrantRevoked,
    CaRotated,
    StoreKeyRotated,
    AuditKeyRotated,
    PolicyChanged,
    /// A person's tokens, sessions, runs and grants were ended.
    Offboarded,
    TokenCreated,
    TokenRevoked,
    SignedIn,
}

/// Holds no header and no body. Secrets in its text are masked when it becomes an [`Entry`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub v: u32,
    pub at: Timestamp,
    pub kind: Kind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run: Option<String>,
    /// Ties together the records of one request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request: Option<String>,
    /// The method and URL.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub action: Option<String>,
    /// For a tool call in a reply: the method and URL of the request, without its query.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply_to: Option<String>,
    /// The methods in a request to an MCP server that calls no tool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mcp_method: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rule: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tools: Vec<ToolRecord>,
    /// The salted digest of the tools' arguments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub arguments: Option<String>,
    /// Those arguments, until the record becomes an [`Entry`].
    #[serde(skip)]
    pub sealed_arguments: Option<arguments::Sealed>,
    /// The run's records up to this time have lost their arguments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub erased_up_to: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub changes: Option<Box<files::ChangedFiles>>,
    /// The reply broke off or reported an error, whatever its status.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub failed: bool,
    /// Set if `approval` was given for another call than this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub covered_by: Option<Coverage>,
    /// The reason code of a refusal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remedy: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approval: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grant: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approver: Option<String>,
    /// When a call that needed an approval got it, or stopped waiting.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_until: Option<Timestamp>,
    /// What the approver decided through.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credential: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// Whose prices apply to a model call, if that is known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provider: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Arc<Value>>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "money::recorded")]
    pub reserved_usd: Option<Money>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "money::recorded")]
    pub cost_usd: Option<Money>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "money::recorded")]
    pub overrun_usd: Option<Money>,
    /// What a call on a subscription would have cost with an API key.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "money::recorded")]
    pub notional_usd: Option<Money>,
    /// When its cost was booked, which decides the day that it belongs to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settled_at: Option<Timestamp>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub budget_usd: Option<Money>,
    /// Whether `tollgate run` isolated the agent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub isolated: Option<bool>,
    /// Whether its project also had a checkpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub contained: Option<bool>,
    /// Set at the start of a run whose verdicts are only recorded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed: Option<bool>,
    /// The rates that were assumed for a model that is not listed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub provisional_price: Option<String>,
    /// The most input tokens that the reservation allowed for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_bound: Option<u64>,
    /// The output limit that Tollgate put in the request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_limit: Option<u64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub flags: Vec<Flag>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
    /// On an unread connection: from the agent, and to it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_sent: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_received: Option<u64>,
}

/// How the approval of one call came to release another.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Coverage {
    Grant,
    /// The call completes the action that was approved.
    EarlierStep,
}

/// The decision on one tool call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ToolRecord {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub toolset: Option<String>,
    pub source: String,
    pub server: String,
    pub rule: Option<String>,
    pub verdict: String,
}

/// Something about a call that the report of its run counts.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Flag {
    /// No final usage came, so it was charged the most that it can have cost.
    Estimated,
    /// Its cost had no provable bound.
    Unbounded,
    /// Its model has no known price, and is on a subscription or at an internal address.
    Unpriced,
    /// Its model is not listed, and was given the price of its relatives.
    Provisional,
    /// Its output limit was lowered to fit the budget.
    Lowered,
    /// The reply ran into the lowered limit.
    Cut,
    /// A real key in the reply was overwritten.
    Scrubbed,
    /// The request carried a real key. It was stopped, or the key was replaced.
    SecretLeak,
    /// The policy would have denied or held it, but the run is observed.
    Observed,
}

/// For one call, so that absurd usage cannot overflow a sum.
const MAX_TALLIED_NANOS: i64 = 10_000_000_000_000;

/// The names of a run's counters.
pub mod tally {
    pub const REQUESTS: &str = "requests";
    pub const MODEL_CALLS: &str = "model_calls";
    /// In nano-dollars.
    pub const NOTIONAL: &str = "notional";
    pub const REFUSED: &str = "refused:";
    pub const FLAGGED: &str = "flagged:";
}

impl Record {
    pub fn new(kind: Kind) -> Self {
        Self { kind, ..Self::default() }
    }

    /// `runs` is the run that it belongs to, then that run's ancestors.
    pub fn entry(mut self, runs: Arc<[String]>) -> Entry {
        self.v = FORMAT;
        self.run = runs.first().cloned();
        if self.at == Timestamp::default() {
            self.at = Timestamp::now();
        }
        let sealed = self.sealed_arguments.take();
        let (digest, arguments) =
            sealed.map(|it| (it.digest, SealedArguments { at: self.at, sealed: it.bytes })).unzip();
        self.arguments = digest;
        if self.cost_usd.or(self.notional_usd).is_some() {
            self.settled_at.get_or_insert_with(Timestamp::now);
        }
        // Strings and numbers always serialise.
        Entry {
            tallies: self.tallies(),
            record: RedactedJson::new(&self).unwrap_or_default(),
            runs,
            arguments,
        }
    }

    /// Whether its request was for Tollgate itself or for an MCP server on stdio, and so is none of the run's traffic.
    pub fn is_local(&self) -> bool {
        let action = self.action.as_deref().unwrap_or_default();
        let host = action
            .split_once(':')
            .and_then(|(_, rest)| rest.strip_prefix("//")?.split(['/', ':', '?']).next());
        action.starts_with(OVER_STDIO) || host == Some(OWN_HOST)
    }

    fn tallies(&self) -> Vec<(Cow<'static, str>, i64)> {
        let mut tallies = Vec::new();
        let mut count = |name: Cow<'static, str>| tallies.push((name, 1));
        if self.kind == Kind::Request && !self.is_local() {
            count(tally::REQUESTS.into());
        }
        if matches!(self.kind, Kind::Request | Kind::ToolCall)
            && let Some(code) = self.reason.as_deref().filter(|code| !Reason::is_unmissed(code))
        {
            count(format!("{}{code}", tally::REFUSED).into());
        }
        if matches!(self.kind, Kind::Request | Kind::Settled | Kind::ToolCall) {
            if self.model.is_some() && self.cost_usd.or(self.notional_usd).is_some() && self.reason.is_none()
            {
                count(tally::MODEL_CALLS.into());
            }
            self.flags.iter().for_each(|flag| count(format!("{}{}", tally::FLAGGED, name_of(flag)).into()));
        }
        tallies.extend(
            self.notional_usd.map(|cost| (tally::NOTIONAL.into(), cost.nanos().min(MAX_TALLIED_NANOS))),
        );
        tallies
    }
}

/// The spelling that a unit variant has in JSON.
pub fn name_of(variant: &impl Serialize) -> String {
    serde_json::to_value(variant).ok().and_then(|name| name.as_str().map(str::to_owned)).unwrap_or_default()
}
