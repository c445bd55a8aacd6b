//! The one thread that writes. Operations that arrive together share a commit.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use tokio::sync::oneshot;

use super::chain::{Chain, Entry};
use super::sql::Database;
use super::tx::Tx;
use super::{Result, Shared};

/// How often queued records are committed and other processes' signals are looked for.
const TICK: Duration = Duration::from_millis(20);
const RETRY_AFTER: Duration = Duration::from_millis(250);
const MAX_BATCH: usize = 256;

pub trait Job: Send {
    fn run(&mut self, tx: &mut Tx<'_>) -> Result<()>;
    /// Gets the fate of the commit. Returns itself if it must be run again.
    fn finish(self: Box<Self>, outcome: Result<()>) -> Option<Box<dyn Job>>;
}

/// An operation whose caller waits for it and hears of a failure.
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

    fn finish(self: Box<Self>, outcome: Result<()>) -> Option<Box<dyn Job>> {
        let Self { value, reply, .. } = *self;
        if let Some(result) = outcome.map(|()| value).transpose() {
            reply.send(result).ok();
        }
        None
    }
}

/// An operation that must not be lost, such as settling a call. It is tried until it is committed.
pub struct Persistent<F>(pub F);

impl<F: Fn(&mut Tx<'_>) -> Result<()> + Send + 'static> Job for Persistent<F> {
    fn run(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        self.0(tx)
    }

    fn finish(self: Box<Self>, outcome: Result<()>) -> Option<Box<dyn Job>> {
        outcome.is_err().then_some(self)
    }
}

pub struct Writer {
    pub database: Box<dyn Database>,
    pub chain: Chain,
    pub shared: Arc<Shared>,
    pub seen_signal: i64,
    /// Records that are not committed yet.
    pub backlog: Vec<Entry>,
}

impl Writer {
    pub fn serve(mut self, jobs: &Receiver<Box<dyn Job>>) {
        let mut batch: Vec<Box<dyn Job>> = Vec::new();
        loop {
            // After a failure, even an empty commit is tried: it is how service resumes.
            let failing = self.shared.fault.lock().is_some();
            let patience = if failing { RETRY_AFTER } else { TICK };
            match jobs.recv_timeout(patience) {
                Ok(job) => batch.push(job),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            batch.extend(jobs.try_iter().take(MAX_BATCH));
            let queued = std::mem::take(&mut *self.shared.queue.lock());
            self.backlog.extend(queued.into_iter().filter_map(|entry| entry()));
            if failing || !batch.is_empty() || !self.backlog.is_empty() {
                batch = self.commit(batch);
            }
            // A store that cannot be read cannot be written either, and that failure is the one reported.
            self.shared.signals.deliver(&mut *self.database, &mut self.seen_signal).ok();
        }
    }

    /// Returns the jobs that must be tried again.
    fn commit(&mut self, mut jobs: Vec<Box<dyn Job>>) -> Vec<Box<dyn Job>> {
        let committed = self.transaction(&mut jobs);
        match &committed {
            Ok(_) => self.backlog.clear(),
            Err(_) => drop(self.database.script("ROLLBACK")),
        }
        let fault = committed.as_ref().err().cloned();
        let earlier = std::mem::replace(&mut *self.shared.fault.lock(), fault.clone());
        match (earlier, fault) {
            (None, Some(error)) => tracing::error!("{error}; requests are refused until it works again"),
            (Some(_), None) => tracing::info!("the store works again"),
            _ => {}
        }
        self.shared.drained.notify_waiters();
        let outcomes = committed.unwrap_or_else(|error| vec![Err(error); jobs.len()]);
        jobs.into_iter().zip(outcomes).filter_map(|(job, outcome)| job.finish(outcome)).collect()
    }

    fn transaction(&mut self, jobs: &mut [Box<dyn Job>]) -> Result<Vec<Result<()>>> {
        self.database.begin_write()?;
        let mut tx = self.shared.tx(&mut *self.database);
        let mut outcomes = Vec::with_capacity(jobs.len());
        for job in jobs {
            let logged = tx.entries.len();
            tx.execute("SAVEPOINT job", &[])?;
            let outcome = job.run(&mut tx);
            if let Err(error) = &outcome {
                tx.entries.truncate(logged);
                // A full disk ends the whole transaction, and is then the cause to report.
                tx.execute("ROLLBACK TO SAVEPOINT job", &[]).map_err(|_| error.clone())?;
            }
            tx.execute("RELEASE SAVEPOINT job", &[])?;
            outcomes.push(outcome);
        }
        let entries = tx.entries;
        self.chain.append(&mut *self.database, &self.backlog.iter().chain(&entries).collect::<Vec<_>>())?;
        self.database.execute("COMMIT", &[])?;
        Ok(outcomes)
    }
}
