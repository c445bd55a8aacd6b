//! Operations on their way to a commit, and what becomes of one that fails.

use std::panic::Location;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::oneshot;

use super::chain::Entry;
use super::key::StoreKey;
use super::postgres::Call;
use super::tx::Tx;
use super::{Result, StoreError};

/// For an operation that fails while the store works. The wait doubles each time, so they span about 16 seconds.
const MAX_ATTEMPTS: u32 = 7;
const FIRST_WAIT: Duration = Duration::from_millis(250);

/// A write. All of it takes effect or none.
pub trait Operation: Send + 'static {
    type Output: Send + 'static;
    /// Whether it must be on the disk, and so outlast a power cut, before anything goes on.
    const NEEDS_SYNC: bool = true;
    /// Whether it can be run again after it has been rolled back.
    const IS_REPEATABLE: bool = true;

    /// Does it statement by statement.
    fn run(&mut self, tx: &mut Tx<'_>) -> Result<Self::Output>;

    /// The same as one call of a function in PostgreSQL, for an operation that every request makes.
    fn call(&self, _key: &StoreKey, _process: &str) -> Result<Option<Call>> {
        Ok(None)
    }

    /// What the answer to that call means. None if the function has left the work to [`Self::run`].
    fn output(&mut self, _answer: Value) -> Result<Option<Self::Output>> {
        Ok(None)
    }

    /// The record that is logged in its place if it is given up.
    fn given_up(&self) -> Option<Entry> {
        None
    }
}

pub struct Once<F>(pub Option<F>);

impl<F, T> Operation for Once<F>
where
    F: FnOnce(&mut Tx<'_>) -> Result<T> + Send + 'static,
    T: Send + 'static,
{
    type Output = T;
    const IS_REPEATABLE: bool = false;

    fn run(&mut self, tx: &mut Tx<'_>) -> Result<T> {
        self.0.take().ok_or_else(|| StoreError::new("a write was interrupted"))?(tx)
    }
}

pub struct Repeatable<F>(pub F);

impl<F: Fn(&mut Tx<'_>) -> Result<()> + Send + 'static> Operation for Repeatable<F> {
    type Output = ();

    fn run(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        self.0(tx)
    }
}

/// An operation, with whoever is to hear of its outcome.
pub trait Job: Send {
    /// It has nothing to do, or nobody to do it for, and only keeps its place in the order.
    fn is_empty(&self) -> bool;
    fn needs_sync(&self) -> bool;
    fn is_repeatable(&self) -> bool;
    fn run(&mut self, tx: &mut Tx<'_>) -> Result<()>;
    fn call(&self, key: &StoreKey, process: &str) -> Result<Option<Call>>;
    /// Returns whether it is done. If not, it must be run.
    fn take_answer(&mut self, answer: Value) -> Result<bool>;
    /// It was committed, or it failed by itself while the store worked.
    fn finish(self: Box<Self>, outcome: Result<()>) -> Next;
    /// The store failed. Returns itself if it must be run again once the store works.
    fn interrupt(self: Box<Self>, error: &StoreError) -> Option<Box<dyn Job>>;
}

/// What is left to do about a job.
pub enum Next {
    Nothing,
    Retry(Box<dyn Job>, Duration),
    Log(Entry),
}

/// An operation whose caller waits for the result.
pub struct Awaited<O: Operation> {
    /// None to wait only for the jobs before it.
    pub operation: Option<O>,
    pub value: Option<O::Output>,
    pub reply: oneshot::Sender<Result<O::Output>>,
}

impl<O: Operation> Job for Awaited<O> {
    /// A caller that has gone, such as a client that hung up, must not use up an approval.
    fn is_empty(&self) -> bool {
        self.operation.is_none() || self.reply.is_closed()
    }

    fn needs_sync(&self) -> bool {
        O::NEEDS_SYNC && self.operation.is_some()
    }

    fn is_repeatable(&self) -> bool {
        O::IS_REPEATABLE
    }

    fn run(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        self.value = self.operation.as_mut().map(|operation| operation.run(tx)).transpose()?;
        Ok(())
    }

    fn call(&self, key: &StoreKey, process: &str) -> Result<Option<Call>> {
        self.operation.as_ref().map_or(Ok(None), |operation| operation.call(key, process))
    }

    fn take_answer(&mut self, answer: Value) -> Result<bool> {
        self.value = self.operation.as_mut().map_or(Ok(None), |operation| operation.output(answer))?;
        Ok(self.value.is_some())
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
pub struct Persistent<O> {
    pub operation: O,
    pub queued_at: &'static Location<'static>,
    pub failures: u32,
}

impl<O: Operation<Output = ()>> Job for Persistent<O> {
    fn is_empty(&self) -> bool {
        false
    }

    fn needs_sync(&self) -> bool {
        O::NEEDS_SYNC
    }

    fn is_repeatable(&self) -> bool {
        O::IS_REPEATABLE
    }

    fn run(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        self.operation.run(tx)
    }

    fn call(&self, key: &StoreKey, process: &str) -> Result<Option<Call>> {
        self.operation.call(key, process)
    }

    fn take_answer(&mut self, answer: Value) -> Result<bool> {
        Ok(self.operation.output(answer)?.is_some())
    }

    fn finish(mut self: Box<Self>, outcome: Result<()>) -> Next {
        let Err(error) = outcome else { return Next::Nothing };
        let (place, wait) = (self.queued_at, FIRST_WAIT * (1 << self.failures));
        self.failures += 1;
        if self.failures == MAX_ATTEMPTS {
            tracing::error!("a write from {place} is given up after {MAX_ATTEMPTS} attempts: {error}");
            return self.operation.given_up().map_or(Next::Nothing, Next::Log);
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
