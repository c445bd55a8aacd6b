//! Holding a call until a person decides.
//!
//! An approval belongs to a run and to the fingerprint of one call, not to a connection. A client that gives up
//! and resends joins it, and one that comes back after the decision finds it waiting.

pub mod card;
pub mod cover;
pub mod decide;
pub mod delivery;
pub mod extension;
pub mod fingerprint;
pub mod grant;
pub mod hold;
pub mod present;
pub mod quorum;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::cover::Cover;
use self::delivery::Delivery;
use self::quorum::{Quorum, Vote};
use crate::base::clock::Timestamp;
use crate::base::money::Money;

/// The signal that the list of pending approvals has changed.
pub const QUEUE_CHANGED: &str = "approvals";

/// The log target of the line that says a call is waiting. A terminal that asks by itself leaves it out.
pub const WAITING_HINT: &str = "tollgate::waiting";

/// What a person is asked. All of its text may come from the agent.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Question {
    /// One plain sentence on what would happen.
    pub summary: String,
    /// Why it is asked, and whatever else the person should weigh.
    pub notes: Vec<String>,
    /// The rules that ask.
    pub concerns: Vec<Concern>,
    /// What a wider approval would cover, in plain phrases. Empty where none is on offer.
    #[serde(default)]
    pub covers: Vec<String>,
    /// Whether the scope `always` is on offer too.
    #[serde(default)]
    pub offers_always: bool,
    /// Set if approving raises a budget rather than releases a call.
    pub top_up: Option<TopUp>,
    /// Set if approving moves the run's deadline by this many seconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub extend_seconds: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Concern {
    pub rule: String,
    /// Changes with what the rule says. A name alone can come to mean another rule when the config is edited.
    #[serde(default)]
    pub rule_digest: String,
    /// A host or a tool.
    pub subject: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quorum: Option<Quorum>,
    /// Grants answer it if they cover each of these. With none, it is asked about every time.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub covers: Vec<Cover>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub owner_may_approve: bool,
}

impl Question {
    /// Whether every rule that asks lets the run's owner answer without the role `approver`.
    pub fn is_for_owner(&self) -> bool {
        !self.concerns.is_empty() && self.concerns.iter().all(|concern| concern.owner_may_approve)
    }

    /// Whether the same rules, as they are written, ask both.
    fn has_rules_of(&self, other: &Self) -> bool {
        self.concerns.iter().map(Concern::granted_rule).eq(other.concerns.iter().map(Concern::granted_rule))
    }
}

impl Concern {
    /// The rule as a grant names it.
    fn granted_rule(&self) -> String {
        format!("{} {}", self.rule, self.rule_digest)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TopUp {
    /// The run whose budget is used up: the caller or an ancestor.
    pub run: String,
    pub amount_usd: Money,
}

/// The whole request as the approver sees it, with keys masked.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct HeldRequest {
    pub method: String,
    pub url: String,
    pub headers: Vec<(String, String)>,
    /// After any compression is undone.
    pub body: String,
    /// Whether `body` is in base64, because it is not UTF-8 text.
    pub body_is_base64: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "ApprovalState")]
pub enum State {
    Pending,
    Approved,
    Denied,
    Expired,
    /// Its run ended first, or a reload changed what the policy says of the call.
    Void,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    #[default]
    Once,
    /// What the question says that it covers, for the rest of the run.
    Run,
    /// The same, in every run that this owner starts in this project.
    Always,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "answer", rename_all = "lowercase")]
pub enum Answer {
    Approve {
        scope: Scope,
    },
    /// The agent gets to read the reason.
    Deny {
        reason: Option<String>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Decider {
    pub by: String,
    /// `cli`, `terminal`, `console`, `api`, `slack` or `reload`.
    pub via: String,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Decision {
    #[serde(flatten)]
    pub answer: Answer,
    #[serde(flatten)]
    pub decider: Decider,
    pub at: Timestamp,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Approval {
    pub id: String,
    pub run: String,
    pub state: State,
    #[serde(flatten)]
    pub question: Question,
    /// How many times the call has been sent.
    pub copies: u32,
    /// Whether the outcome has reached the agent.
    pub delivered: bool,
    pub created_at: Timestamp,
    pub expires_at: Timestamp,
    /// Who has said yes, if a rule restricts who approves.
    pub votes: Vec<Vote>,
    pub decision: Option<Decision>,
    /// Whether an approved call was sent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delivery: Option<Delivery>,
    /// Only where one approval is shown, and until a week after it expires.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub request: Option<HeldRequest>,
}
