//! The one thread that writes. Operations that arrive together share a commit.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::chain::{Chain, Entry};
use super::sql::Database;
use super::tx::Tx;
use super::{Result, Shared, StoreError};
use crate::base::metrics::METRICS;

/// How often queued records are committed and other processes' signals are looked for.
const TICK: Duration = Duration::from_millis(20);
const RETRY_AFTER: Duration = Duration::from_millis(250);
const MAX_BATCH: usize = 256;
/// After this long a transaction takes on no more operations, so that other processes get their turn.
const MAX_TURN: Duration = Duration::from_millis(250);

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

/// A transaction that has run to its end.
struct Batch {
    jobs: Vec<Box<dyn Job>>,
    outcomes: Vec<Result<()>>,
    /// How much of the backlog it holds.
    records: usize,
}

pub struct Writer {
    database: Box<dyn Database>,
    chain: Chain,
    shared: Arc<Shared>,
    seen_signal: i64,
    /// Operations that have yet to run, in order.
    waiting: Vec<Box<dyn Job>>,
    /// Records that are not committed yet.
    backlog: Vec<Entry>,
    /// Its commit failed, perhaps only on the way back. Until the database says which, nothing else is written:
    /// to run it again could double it, and to drop it could lose it.
    in_doubt: Option<(Batch, StoreError)>,
    last_commit: Instant,
}

impl Writer {
    pub fn new(database: Box<dyn Database>, chain: Chain, shared: Arc<Shared>, seen_signal: i64) -> Self {
        let (waiting, backlog, last_commit) = (Vec::new(), Vec::new(), Instant::now());
        Self { database, chain, shared, seen_signal, waiting, backlog, in_doubt: None, last_commit }
    }

    pub fn serve(mut self, jobs: &Receiver<Box<dyn Job>>) {
        let (mut was_cut_off, mut last_tick) = (false, Instant::now());
        loop {
            let failing = self.shared.health.lock().is_err();
            match jobs.recv_timeout(if failing {
                RETRY_AFTER
            } else {
                TICK.saturating_sub(last_tick.elapsed())
            }) {
                Ok(job) => self.waiting.push(job),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            // An attempt may take seconds to fail, so all who wait hear of it together.
            self.waiting.extend(jobs.try_iter().take(if failing { usize::MAX } else { MAX_BATCH }));
            let mut queued = Vec::new();
            if last_tick.elapsed() >= TICK {
                (queued, last_tick) = (std::mem::take(&mut *self.shared.later.lock()), Instant::now());
            }
            queued.append(&mut self.shared.queue.lock());
            self.backlog.extend(queued.into_iter().filter_map(|entry| entry()));
            // After a failure, a commit is tried even with nothing to do: it is how service resumes.
            let has_work = !self.waiting.is_empty() || !self.backlog.is_empty();
            if has_work || failing || was_cut_off || self.shared.presence.needs_renewal(self.last_commit) {
                let (began, outcome) = (Instant::now(), self.commit());
                METRICS.commit_seconds.observe(began.elapsed().as_secs_f64());
                self.report(outcome);
            }
            was_cut_off = self.deliver_signals(was_cut_off).is_err();
        }
    }

    /// A store that cannot be read cannot be written either, and that failure is the one reported.
    fn deliver_signals(&mut self, was_cut_off: bool) -> Result<()> {
        if was_cut_off {
            self.shared.presence.note_outage();
            self.shared.signals.start_over(&mut *self.database, &mut self.seen_signal)?;
        }
        self.shared.signals.deliver(&mut *self.database, &mut self.seen_signal)?;
        if let Ok(last_heard) = &mut *self.shared.health.lock() {
            *last_heard = Instant::now();
        }
        self.shared.progress.notify_waiters();
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        self.settle_doubt()?;
        let outcomes = self.transaction().inspect_err(|_| self.database.roll_back())?;
        let jobs = self.waiting.drain(..outcomes.len()).collect();
        let batch = Batch { jobs, outcomes, records: self.backlog.len() };
        let Err(error) = self.database.commit() else {
            self.finish(batch);
            return Ok(());
        };
        self.database.roll_back();
        self.in_doubt = Some((batch, error.clone()));
        if self.settle_doubt()? { Ok(()) } else { Err(error) }
    }

    /// Returns whether there was a batch in doubt that turned out to be committed.
    fn settle_doubt(&mut self) -> Result<bool> {
        let did_commit = self.in_doubt.is_some() && self.database.did_commit()?;
        match self.in_doubt.take() {
            Some((batch, _)) if did_commit => self.finish(batch),
            Some((batch, error)) => self.fail(batch.jobs, &error),
            None => {}
        }
        Ok(did_commit)
    }

    fn finish(&mut self, Batch { jobs, outcomes, records }: Batch) {
        self.last_commit = Instant::now();
        self.backlog.drain(..records);
        let again = jobs.into_iter().zip(outcomes).filter_map(|(job, outcome)| job.finish(outcome));
        self.waiting.splice(..0, again);
    }

    /// The store counts as failing before anybody hears of it, so that their next request is refused too.
    fn fail(&mut self, jobs: Vec<Box<dyn Job>>, error: &StoreError) {
        let health = std::mem::replace(&mut *self.shared.health.lock(), Err(error.clone()));
        if health.is_ok() {
            tracing::error!("{error}; requests are refused until it works again");
        }
        self.waiting.splice(..0, jobs.into_iter().filter_map(|job| job.finish(Err(error.clone()))));
    }

    fn report(&mut self, outcome: Result<()>) {
        let was_working = self.shared.health.lock().is_ok();
        match outcome {
            Ok(()) if was_working => {}
            Ok(()) => {
                *self.shared.health.lock() = Ok(Instant::now());
                tracing::info!("the store works again");
                let refused = self.shared.refused_meanwhile.swap(0, std::sync::atomic::Ordering::Relaxed);
                if let lost @ 1.. = refused.saturating_sub(super::MAX_QUEUED) {
                    tracing::warn!("{lost} refusals were not recorded while it failed");
                }
            }
            Err(error) => {
                self.shared.presence.note_outage();
                let jobs = std::mem::take(&mut self.waiting);
                self.fail(jobs, &error);
                self.shared.progress.notify_waiters();
            }
        }
    }

    /// Runs what is waiting, up to the commit.
    fn transaction(&mut self) -> Result<Vec<Result<()>>> {
        self.database.begin_write()?;
        let mut tx = self.shared.tx(&mut *self.database);
        if self.shared.health.lock().is_err() {
            // A commit that changes nothing succeeds on a full disk too, and would let requests through.
            tx.signal("the store was tried")?;
        }
        let (began, mut outcomes) = (Instant::now(), Vec::with_capacity(self.waiting.len()));
        for job in &mut self.waiting {
            if !outcomes.is_empty() && began.elapsed() > MAX_TURN {
                break;
            }
            let logged = tx.entries.len();
            tx.database.defer("SAVEPOINT job", &[])?;
            let outcome = job.run(&mut tx);
            if let Err(error) = &outcome {
                tx.entries.truncate(logged);
                // A full disk or a lost connection ends the whole transaction, and is then the cause to report.
                tx.execute("ROLLBACK TO SAVEPOINT job", &[]).map_err(|_| error.clone())?;
            }
            tx.database.defer("RELEASE SAVEPOINT job", &[])?;
            outcomes.push(outcome);
        }
        let entries = tx.entries;
        self.chain.append(&mut *self.database, &self.backlog.iter().chain(&entries).collect::<Vec<_>>())?;
        Ok(outcomes)
    }
}
