//! The active runs that this process serves, by token.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::end;
use crate::base::clock::{LOOK_EVERY, Timestamp};
use crate::base::crypto::Hash;
use crate::run::{EndReason, Run, is_active, token_hash};
use crate::store::{Result, Store};

type Live = Mutex<HashMap<Hash, Arc<Run>>>;

pub struct Registry {
    store: Store,
    /// Under `tollgate run`: serve this process's own run and its children, and no other.
    attached: bool,
    live: Arc<Live>,
    /// Serialises store lookups, so that a flood of wrong tokens cannot take all of the store's readers.
    looking_up: tokio::sync::Mutex<()>,
}

impl Registry {
    pub fn new(store: Store, attached: bool) -> Self {
        let live = Arc::default();
        tokio::spawn(end_overdue(Arc::downgrade(&live)));
        Self { store, attached, live, looking_up: tokio::sync::Mutex::default() }
    }

    /// Also returns ended runs, so that the caller can be told that its run has ended.
    pub async fn identify(&self, token: &str) -> Result<Option<Arc<Run>>> {
        let key = token_hash(token);
        let known = || self.live.lock().get(&key).filter(|run| !run.has_ended()).cloned();
        if let Some(run) = known() {
            return Ok(Some(run));
        }
        let _turn = self.looking_up.lock().await;
        if let Some(run) = known() {
            return Ok(Some(run));
        }
        let found =
            self.store.read(move |tx| tx.run_with_token(key)?.map_or(Ok(None), |id| Run::load(tx, &id)));
        let served_here = |run: &Run| run.process.as_deref() == self.attached.then(|| self.store.process());
        let Some(run) = found.await?.filter(served_here).map(Arc::new) else { return Ok(None) };
        if run.has_ended() {
            run.ended.cancel();
            return Ok(Some(run));
        }
        self.live.lock().insert(key, run.clone());
        let (store, live, watched) = (self.store.clone(), self.live.clone(), run.clone());
        tokio::spawn(async move {
            watch(&store, &watched).await;
            watched.ended.cancel();
            let mut live = live.lock();
            // A renewed run has taken over the token.
            if live.get(&key).is_some_and(|run| Arc::ptr_eq(run, &watched)) {
                live.remove(&key);
            }
        });
        Ok(Some(run))
    }
}

/// Ends runs whose deadline has passed before their timer fired, as after a laptop's sleep or a clock change.
async fn end_overdue(live: Weak<Live>) {
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        let (Some(live), now) = (live.upgrade(), Timestamp::now()) else { return };
        live.lock().values().filter(|run| run.deadline() <= now).for_each(|run| run.ended.cancel());
    }
}

/// Returns when the run ends, whichever process ends it.
async fn watch(store: &Store, run: &Run) {
    let stopped = async {
        let mut changes = store.subscribe(&run.id);
        loop {
            let id = run.id.clone();
            match store.read(move |tx| tx.deadline_if_active(&id)).await {
                Ok(Some(deadline)) => {
                    run.set_deadline(deadline);
                    changes.changed().await;
                }
                Ok(None) => return,
                Err(_) => tokio::time::sleep(Duration::from_millis(250)).await,
            }
        }
    };
    let overdue = async {
        while !run.deadline().has_passed() {
            tokio::time::sleep(run.deadline().remaining()).await;
        }
    };
    tokio::select! {
        () = stopped => {}
        () = overdue => {}
        () = run.ended() => {}
    }
    if run.deadline().has_passed() {
        let id = run.id.clone();
        // It may have been extended while this process could not read the store.
        store.persist(run.lock(), move |tx| {
            if is_active(tx, &id)? { Ok(()) } else { end(tx, &id, EndReason::Deadline, None) }
        });
    }
}
