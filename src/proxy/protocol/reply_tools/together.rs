//! Tool calls that reach the agent together. One that was let through may wait long for a person to decide another.

use std::collections::VecDeque;

use crate::proxy::admit::Watch;
use crate::tool::reply::Found;

pub struct Together {
    undecided: VecDeque<Found>,
    passed: Vec<Found>,
    /// One for each that has passed.
    watches: Vec<Watch>,
    is_decided: bool,
}

impl Together {
    pub fn new(calls: Vec<Found>) -> Self {
        Self { undecided: calls.into(), passed: Vec::new(), watches: Vec::new(), is_decided: false }
    }

    /// The next call to decide: each in turn, and then again any whose verdict no longer stands.
    pub async fn next(&mut self) -> Option<Found> {
        if let Some(call) = self.undecided.pop_front() {
            return Some(call);
        }
        let withdrawn = Watch::first_withdrawn(&self.watches).await;
        self.is_decided = withdrawn.is_none();
        let (index, _) = withdrawn?;
        self.watches.remove(index);
        Some(self.passed.remove(index))
    }

    /// `watch` is None for a call that was denied.
    pub fn decided(&mut self, call: Found, watch: Option<Watch>) {
        if let Some(watch) = watch {
            self.passed.push(call);
            self.watches.push(watch);
        }
    }
}

impl Drop for Together {
    fn drop(&mut self) {
        if !self.is_decided {
            self.watches.iter().for_each(Watch::reply_abandoned);
        }
    }
}
