//! The operations that the writer runs, and what becomes of one that fails.

use std::panic::Location;
use std::time::Duration;

use tokio::sync::oneshot;

use super::chain::Entry;
use super::tx::Tx;
use super::{Result, StoreError};

/// For an operation that fails while the store works. The wait doubles each time, so they span about 16 seconds.
const MAX_ATTEMPTS: u32 = 7;
const FIRST_WAIT: Duration = Duration::from_millis(250);

pub trait Job: Send {
    fn run(&mut self, tx: &mut Tx<'_>) -> Result<()>;
    fn has_failed(&self) -> bool {
        false
    }
    /// It only waits for the commit.
    fn is_empty(&self) -> bool {
        false
    }
    /// Its transaction was committed: with its changes, or without them if it failed.
    fn finish(self: Box<Self>, outcome: Result<()>) -> Next;
    /// The whole transaction failed. Returns itself if it must be run again once the store works.
    fn interrupt(self: Box<Self>, error: &StoreError) -> Option<Box<dyn Job>>;
}

/// What is left for the writer to do about a job.
pub enum Next {
    Nothing,
    Retry(Box<dyn Job>, Duration),
    Log(Entry),
}

/// An operation whose caller waits for the result.
pub struct Awaited<F, T> {
    pub operation: Option<F>,
    pub value: Option<T>,
    pub reply: oneshot::Sender<Result<T>>,
}

impl<F: FnOnce(&mut Tx<'_>) -> Result<T> + Send, T: Send> Job for Awaited<F, T> {
    fn run(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        // A caller that has gone, such as a client that hung up, must not use up an approval.
        let operation = self.operation.take().filter(|_| !self.reply.is_closed());
        self.value = operation.map(|operation| operation(tx)).transpose()?;
        Ok(())
    }

    fn is_empty(&self) -> bool {
        self.operation.is_none()
    }

    fn finish(self: Box<Self>, outcome: Result<()>) -> Next {
        let Self { value, reply, .. } = *self;
        if let Some(result) = outcome.map(|()| value).transpose() {
            reply.send(result).ok();
        }
        Next::Nothing
    }

    fn interrupt(self: Box<Self>, error: &StoreError) -> Option<Box<dyn Job>> {
        self.reply.send(Err(error.clone())).ok();
        None
    }
}

/// An operation that nobody waits for, such as settling a call. It is retried after any outage of the store.
pub struct Persistent<F, R> {
    pub operation: F,
    /// Makes the record that is logged in its place if it is given up.
    pub fallback: R,
    pub queued_at: &'static Location<'static>,
    pub failures: u32,
}

impl<F, R> Job for Persistent<F, R>
where
    F: Fn(&mut Tx<'_>) -> Result<()> + Send + 'static,
    R: FnOnce() -> Option<Entry> + Send + 'static,
{
    fn run(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        (self.operation)(tx)
    }

    fn has_failed(&self) -> bool {
        self.failures > 0
    }

    fn finish(mut self: Box<Self>, outcome: Result<()>) -> Next {
        let Err(error) = outcome else { return Next::Nothing };
        let (place, wait) = (self.queued_at, FIRST_WAIT * (1 << self.failures));
        self.failures += 1;
        if self.failures == MAX_ATTEMPTS {
            tracing::error!("a write from {place} is given up after {MAX_ATTEMPTS} attempts: {error}");
            return (self.fallback)().map_or(Next::Nothing, Next::Log);
        }
        if self.failures == 1 {
            tracing::warn!("a write from {place} will be tried again: {error}");
        }
        Next::Retry(self, wait)
    }

    fn interrupt(self: Box<Self>, _: &StoreError) -> Option<Box<dyn Job>> {
        Some(self)
    }
}
