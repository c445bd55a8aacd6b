//! The one thread that writes. Operations that arrive together share a commit.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::chain::{Chain, Entry};
use super::job::{Job, Next};
use super::sql::Database;
use super::{Result, Shared, StoreError};
use crate::base::metrics::METRICS;

/// How often queued records are committed and other processes' signals are looked for.
const TICK: Duration = Duration::from_millis(20);
const RETRY_AFTER: Duration = Duration::from_millis(250);
const MAX_BATCH: usize = 256;
/// A commit costs as much as several operations. So after one that this many have shared, the next waits a moment for
/// more. A lone caller never waits.
const BUSY_BATCH: usize = 4;
const GATHER_FOR: Duration = Duration::from_micros(500);
/// After this long a transaction takes no more operations, so that other processes can get the write lock.
const MAX_TRANSACTION_TIME: Duration = Duration::from_millis(250);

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
    /// Operations that failed by themselves, and when each is run again.
    retries: Vec<(Instant, Box<dyn Job>)>,
    /// Records that are not committed yet.
    backlog: Vec<Entry>,
    /// A batch whose commit failed, but perhaps only its acknowledgement was lost. Nothing else is written until the
    /// database says which: running it again could apply it twice, and dropping it could lose it.
    in_doubt: Option<(Batch, StoreError)>,
    last_commit: Instant,
}

impl Writer {
    pub fn new(database: Box<dyn Database>, chain: Chain, shared: Arc<Shared>, seen_signal: i64) -> Self {
        let (waiting, retries, backlog, last_commit) = (Vec::new(), Vec::new(), Vec::new(), Instant::now());
        Self { database, chain, shared, seen_signal, waiting, retries, backlog, in_doubt: None, last_commit }
    }

    pub fn serve(mut self, jobs: &Receiver<Box<dyn Job>>) {
        let (mut was_cut_off, mut last_tick, mut last_batch) = (false, Instant::now(), 0);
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
            if last_batch >= BUSY_BATCH && !self.waiting.is_empty() {
                std::thread::sleep(GATHER_FOR);
            }
            // An attempt may take seconds to fail, so all waiting operations are failed together.
            self.waiting.extend(jobs.try_iter().take(if failing { usize::MAX } else { MAX_BATCH }));
            let due = self.retries.extract_if(.., |(at, _)| *at <= Instant::now());
            self.waiting.splice(..0, due.map(|(_, job)| job));
            last_batch = self.waiting.len();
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
        for (job, outcome) in jobs.into_iter().zip(outcomes) {
            match job.finish(outcome) {
                Next::Nothing => {}
                Next::Retry(job, wait) => self.retries.push((Instant::now() + wait, job)),
                Next::Log(entry) => self.backlog.push(entry),
            }
        }
    }

    /// Marks the store as failing before telling the callers, so that their next request is refused too.
    fn fail(&mut self, jobs: Vec<Box<dyn Job>>, error: &StoreError) {
        let health = std::mem::replace(&mut *self.shared.health.lock(), Err(error.clone()));
        if health.is_ok() {
            tracing::error!("{error}; requests are refused until it works again");
        }
        self.waiting.splice(..0, jobs.into_iter().filter_map(|job| job.interrupt(error)));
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
        let is_failing = self.shared.health.lock().is_err();
        if is_failing {
            // A commit that changes nothing succeeds on a full disk too, and would let requests through.
            tx.signal("the store was tried")?;
        }
        let (began, mut outcomes) = (Instant::now(), Vec::with_capacity(self.waiting.len()));
        for job in &mut self.waiting {
            if !outcomes.is_empty() && began.elapsed() > MAX_TRANSACTION_TIME {
                break;
            }
            if job.is_empty() {
                outcomes.push(Ok(()));
                continue;
            }
            let logged = tx.entries.len();
            tx.database.defer("SAVEPOINT job", &[])?;
            // A deferred statement that fails ends the transaction, so one bad job could keep the store down.
            tx.database.allow_deferring(!is_failing && !job.has_failed());
            let outcome = job.run(&mut tx);
            tx.database.allow_deferring(true);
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
