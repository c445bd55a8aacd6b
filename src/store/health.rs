//! Whether the store works. Nothing may go out while it does not.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::backlog::MAX_QUEUED;
use super::{Result, StoreError};

/// New requests wait when the database has been silent for this long, since their run may have been stopped.
const MAX_SILENCE: Duration = Duration::from_secs(5);

pub struct Health {
    /// When the database was last heard from, or why the last commit failed.
    state: Mutex<Result<Instant>>,
    /// How many refusals there have been since the store began to fail.
    refused_meanwhile: AtomicUsize,
    pub changed: Notify,
    /// The failure is for good.
    stopped: CancellationToken,
}

impl Health {
    pub fn new() -> Self {
        Self {
            state: Mutex::new(Ok(Instant::now())),
            refused_meanwhile: AtomicUsize::new(0),
            changed: Notify::new(),
            stopped: CancellationToken::new(),
        }
    }

    pub fn failure(&self) -> Option<StoreError> {
        self.state.lock().as_ref().err().cloned()
    }

    pub fn is_responsive(&self) -> Result<bool> {
        self.state.lock().clone().map(|last_heard| last_heard.elapsed() < MAX_SILENCE)
    }

    /// The signals of other processes have been read.
    pub fn heard(&self) {
        if let Ok(last_heard) = &mut *self.state.lock() {
            *last_heard = Instant::now();
        }
        self.changed.notify_waiters();
    }

    /// For a migration or a key that this process cannot follow.
    pub fn stop(&self, error: StoreError) {
        let mut state = self.state.lock();
        *state = Err(error);
        self.stopped.cancel();
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.is_cancelled()
    }

    pub async fn stopped(&self) -> StoreError {
        self.stopped.cancelled().await;
        self.failure().unwrap_or_else(|| StoreError::new("it can no longer be used"))
    }

    pub fn fail(&self, error: &StoreError) {
        if !self.is_stopped() && std::mem::replace(&mut *self.state.lock(), Err(error.clone())).is_ok() {
            tracing::error!("{error}; requests are refused until it works again");
        }
        self.changed.notify_waiters();
    }

    /// A write has been committed.
    pub fn recover(&self) {
        let mut state = self.state.lock();
        if state.is_ok() || self.is_stopped() {
            return;
        }
        *state = Ok(Instant::now());
        drop(state);
        tracing::info!("the store works again");
        if let lost @ 1.. = self.refused_meanwhile.swap(0, Relaxed).saturating_sub(MAX_QUEUED) {
            tracing::warn!("{lost} refusals were not recorded while it failed");
        }
        self.changed.notify_waiters();
    }

    /// While the store fails, nothing else bounds the records that wait in memory.
    pub fn has_room_for_refusal(&self) -> bool {
        self.state.lock().is_ok() || self.refused_meanwhile.fetch_add(1, Relaxed) < MAX_QUEUED
    }
}
