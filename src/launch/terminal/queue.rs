//! The held calls of a run, in the order in which its terminal asks about them.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use crate::approval::Approval;
use crate::approval::present::{TOOL_METHOD, heading};
use crate::base::clock::Timestamp;
use crate::control::Control;

/// While calls are waiting already, further ones ring at most this often.
const ANNOUNCE_EVERY: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct HeldCall {
    pub id: String,
    pub summary: String,
    /// Short, for the status line.
    pub heading: String,
    created_at: Timestamp,
    /// A tool call, more money or more time. The agent cannot go on without it, whereas a request may be a background one.
    stops_agent: bool,
    is_announced: bool,
    /// The person passed it over, or has given their vote.
    is_skipped: bool,
}

impl HeldCall {
    fn of(approval: Approval) -> Self {
        let is_tool = approval.request.is_some_and(|request| request.method == TOOL_METHOD);
        Self {
            stops_agent: is_tool
                || approval.question.top_up.is_some()
                || approval.question.extend_seconds.is_some(),
            id: approval.id,
            heading: heading::short(&approval.question.summary),
            summary: approval.question.summary,
            created_at: approval.created_at,
            is_announced: false,
            is_skipped: false,
        }
    }
}

#[derive(Default)]
pub struct Queue {
    calls: Vec<HeldCall>,
    announced_at: Option<Instant>,
}

impl Queue {
    /// Calls whose client is still there come first. Among equals the newest does: an agent that has made another
    /// call since was not waiting for the earlier one.
    pub async fn update(&mut self, control: &Control, pending: &[String]) {
        self.calls.retain(|call| pending.contains(&call.id));
        if self.calls.is_empty() {
            self.announced_at = None;
        }
        for id in pending {
            if self.calls.iter().all(|call| call.id != *id) {
                self.calls.extend(control.approval(id).await.map(HeldCall::of));
            }
        }
        let has_client = |id: &str| match control {
            Control::Local(store) => store.has_subscriber(id),
            Control::Remote(_) => true,
        };
        self.calls
            .sort_by_cached_key(|call| Reverse((has_client(&call.id), call.stops_agent, call.created_at)));
    }

    pub fn waiting(&self) -> impl Iterator<Item = &HeldCall> {
        self.calls.iter().filter(|call| !call.is_skipped)
    }

    pub fn skip(&mut self, id: &str) {
        self.calls.iter_mut().filter(|call| call.id == id).for_each(|call| call.is_skipped = true);
    }

    /// The first call that the person has not been told of, if it is time to tell them.
    pub fn announce(&mut self) -> Option<HeldCall> {
        let is_due = self.announced_at.is_none_or(|at| at.elapsed() >= ANNOUNCE_EVERY);
        let new = self.waiting().find(|call| is_due && !call.is_announced)?.clone();
        self.announced_at = Some(Instant::now());
        self.mark_announced();
        Some(new)
    }

    pub fn mark_announced(&mut self) {
        self.calls.iter_mut().for_each(|call| call.is_announced = true);
    }
}
