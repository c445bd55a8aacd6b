//! Whether an approved call was really sent. The agent may have stopped waiting, or a later step may refuse it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Approval, QUEUE_CHANGED, State};
use crate::base::redact;
use crate::base::text::shorten;
use crate::store::{Lock, Store};

const MAX_REASON: usize = 400;

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Delivery {
    pub state: DeliveryState,
    /// In a sentence or two.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum DeliveryState {
    /// No copy of the call has taken the approval yet.
    Waiting,
    /// One has, and is on its way through the remaining steps.
    Released,
    Sent,
    NotSent,
    /// It was released, and no more is known.
    Unknown,
}

impl Delivery {
    /// For an approved call that has no delivery on record. None for any other approval.
    pub(super) fn inferred(approval: &Approval, has_run_ended: bool) -> Option<Self> {
        // One that no rule asked for gives money or time, and releases no call.
        if approval.state != State::Approved || approval.question.concerns.is_empty() {
            return None;
        }
        let (state, detail) = match (approval.delivered, has_run_ended || approval.expires_at.has_passed()) {
            (true, false) => (DeliveryState::Released, "It is released, and not yet known to be sent."),
            (true, true) => {
                (DeliveryState::Unknown, "It was released. Whether it was sent is not on record.")
            }
            (false, false) => (
                DeliveryState::Waiting,
                "It has not been sent. If the agent has stopped waiting, it goes out when the agent tries again.",
            ),
            (false, true) => (DeliveryState::NotSent, "It was not sent: the agent had stopped waiting."),
        };
        Some(Self { state, detail: detail.into() })
    }

    pub fn may_change(&self) -> bool {
        matches!(self.state, DeliveryState::Waiting | DeliveryState::Released)
    }
}

/// Follows one copy of a call that was held, and records what becomes of it. Dropping it records that it was not sent.
pub struct Tracker {
    store: Store,
    approvals: Vec<String>,
    /// How many of them, from the first, have released this copy. Any other may yet release another copy.
    released: usize,
    is_recorded: bool,
    /// What to record when it is dropped, if it counts as sent then.
    once_dropped: Option<String>,
}

impl Tracker {
    pub fn new(store: Store) -> Self {
        Self { store, approvals: Vec::new(), released: 0, is_recorded: false, once_dropped: None }
    }

    pub fn released_by(&mut self, approval: &str) {
        self.approvals.retain(|known| known != approval);
        self.released = self.released.min(self.approvals.len());
        self.approvals.insert(self.released, approval.to_owned());
        self.released += 1;
    }

    /// A call may also leave without its approval, if a reload allows it.
    pub fn waits_for(&mut self, approval: &str) {
        self.approvals.push(approval.to_owned());
    }

    pub fn sent(&mut self, detail: &str) {
        self.released = self.approvals.len();
        self.record(Delivery { state: DeliveryState::Sent, detail: detail.into() });
    }

    /// For a tool call that is let through in a reply. It is passed on once this is dropped.
    pub fn joins_reply(&mut self, detail: Option<String>) {
        self.once_dropped = detail;
    }

    /// The reply is kept for a resend, which this tracker will not see.
    pub fn reply_abandoned(&mut self) {
        let detail = "The agent stopped waiting for its reply. It gets this call if it asks again.";
        self.record(Delivery { state: DeliveryState::Unknown, detail: detail.into() });
    }

    /// It replaces [`Self::sent`], for a call that turns out not to have left.
    pub fn not_sent(&mut self, why: &str) {
        let detail = format!("It was not sent. {}", shorten(&redact::text(why), MAX_REASON));
        self.record(Delivery { state: DeliveryState::NotSent, detail });
    }

    /// As [`Self::not_sent`], unless the outcome is recorded already.
    pub fn refused(&mut self, why: &str) {
        if !self.is_recorded {
            self.not_sent(why);
        }
    }

    fn record(&mut self, delivery: Delivery) {
        self.is_recorded = true;
        for id in self.approvals.iter().take(self.released) {
            let (id, delivery) = (id.clone(), delivery.clone());
            self.store.persist(Lock::approval(&id), move |tx| {
                tx.set_delivery(&id, &serde_json::to_string(&delivery)?)?;
                tx.signal(&id)?;
                tx.signal(QUEUE_CHANGED)
            });
        }
    }
}

impl Drop for Tracker {
    fn drop(&mut self) {
        if let Some(detail) = self.once_dropped.take().filter(|_| !self.is_recorded) {
            self.sent(&detail);
        }
        self.refused("The agent stopped waiting before it could leave.");
    }
}
