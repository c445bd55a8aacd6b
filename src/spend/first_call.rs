//! At an internal address, a model with no price may be free or a router's alias for a paid one. Only a reply tells
//! which, so the first call's bound is only assumed. A run and its children make such calls one at a time
//! in each process.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{Mutex as Queue, OwnedMutexGuard};

use super::reservation::MAX_WAIT;
use crate::base::refusal::{Reason, Refusal};
use crate::run::Run;

/// The next one waits until this is dropped.
pub type FirstCall = OwnedMutexGuard<()>;

#[derive(Default)]
pub struct FirstCalls {
    by_root: Mutex<HashMap<String, Weak<Queue<()>>>>,
}

impl FirstCalls {
    pub async fn wait(&self, run: &Run) -> Result<FirstCall, Refusal> {
        tokio::select! {
            biased;
            first_call = self.queue_of(run.root()).lock_owned() => Ok(first_call),
            () = run.ended() => Err(run.ended_refusal()),
            () = tokio::time::sleep(MAX_WAIT) => Err(Reason::Unavailable
                .because("The first call to a model with no price has not ended, so this one was not sent.")
                .remedy("Try again, or give the model a [[price]], with rates of 0 if it is free.")),
        }
    }

    fn queue_of(&self, root: &str) -> Arc<Queue<()>> {
        let mut by_root = self.by_root.lock();
        by_root.retain(|_, queue| queue.strong_count() > 0);
        let queue = by_root.get(root).and_then(Weak::upgrade).unwrap_or_default();
        by_root.insert(root.to_owned(), Arc::downgrade(&queue));
        queue
    }
}
