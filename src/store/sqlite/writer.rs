//! The one thread that writes. Operations that arrive together share a commit.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::connection::Connection;
use crate::base::metrics::METRICS;
use crate::store::backlog::TICK;
use crate::store::chain::{Chain, Entry};
use crate::store::job::{Job, Next};
use crate::store::sql::Database;
use crate::store::{RETRY_AFTER, Result, Shared, Tx, schema};

const MAX_BATCH: usize = 256;
/// A commit costs as much as several operations. So after one that this many have shared, the next waits for as long as
/// more keep coming, up to [`MAX_GATHERS`] times [`GATHER_FOR`]. A lone caller never waits.
const BUSY_BATCH: usize = 4;
const GATHER_FOR: Duration = Duration::from_micros(500);
const MAX_GATHERS: usize = 6;
/// After this long a transaction takes no more operations, so that other processes can get the write lock.
const MAX_TRANSACTION_TIME: Duration = Duration::from_millis(250);
/// How long settlements may be committed without being on the disk.
const SYNC_WITHIN: Duration = Duration::from_millis(200);
/// How often a process with nothing to write looks whether the store has been migrated.
const CHECK_SCHEMA_EVERY: Duration = Duration::from_secs(2);

pub struct Writer {
    database: Connection,
    chain: Chain,
    shared: Arc<Shared>,
    seen_signal: i64,
    /// Operations that have yet to run, in order.
    waiting: Vec<Box<dyn Job>>,
    /// Operations that failed by themselves, and when each is run again.
    retries: Vec<(Instant, Box<dyn Job>)>,
    /// Records that are not committed yet.
    records: Vec<Entry>,
    /// The time of the first commit that is not on the disk yet.
    unsynced_since: Option<Instant>,
}

impl Writer {
    pub fn new(database: Connection, chain: Chain, shared: Arc<Shared>, seen_signal: i64) -> Self {
        let (waiting, retries, records) = Default::default();
        Self { database, chain, shared, seen_signal, waiting, retries, records, unsynced_since: None }
    }

    pub fn serve(mut self, jobs: &Receiver<Box<dyn Job>>) {
        let (mut last_tick, mut last_commit) = (Instant::now(), Instant::now());
        let (mut is_unreadable, mut last_batch) = (false, 0);
        loop {
            let is_failing = self.shared.health.failure().is_some();
            let patience = if is_failing { RETRY_AFTER } else { TICK.saturating_sub(last_tick.elapsed()) };
            match jobs.recv_timeout(patience) {
                Ok(job) => self.waiting.push(job),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if last_batch >= BUSY_BATCH && !self.waiting.is_empty() {
                self.gather(jobs);
            }
            // An attempt may take seconds to fail, so all waiting operations are failed together.
            let room = if is_failing { usize::MAX } else { MAX_BATCH.saturating_sub(self.waiting.len()) };
            self.waiting.extend(jobs.try_iter().take(room));
            let due = self.retries.extract_if(.., |(at, _)| *at <= Instant::now());
            self.waiting.splice(..0, due.map(|(_, job)| job));
            last_batch = self.waiting.len();
            if last_tick.elapsed() >= TICK {
                last_tick = Instant::now();
                self.shared.backlog.tick();
            }
            self.records.append(&mut self.shared.backlog.take(usize::MAX));
            // After a failure, a commit is tried even with nothing to do: it is how service resumes.
            let has_work = !self.waiting.is_empty() || !self.records.is_empty() || self.is_sync_due();
            if has_work || is_failing || is_unreadable || last_commit.elapsed() > CHECK_SCHEMA_EVERY {
                last_commit = Instant::now();
                self.commit(is_failing);
                METRICS.commit_seconds.observe(last_commit.elapsed().as_secs_f64());
            }
            // A store that cannot be read cannot be written either, and that failure is the one reported.
            is_unreadable =
                self.database.deliver_signals(&self.shared.signals, &mut self.seen_signal).is_err();
            if !is_unreadable {
                self.shared.health.heard();
            }
        }
    }

    fn gather(&mut self, jobs: &Receiver<Box<dyn Job>>) {
        for _ in 0..MAX_GATHERS {
            std::thread::sleep(GATHER_FOR);
            let before = self.waiting.len();
            self.waiting.extend(jobs.try_iter().take(MAX_BATCH.saturating_sub(before)));
            if self.waiting.len() == before {
                return;
            }
        }
    }

    fn is_sync_due(&self) -> bool {
        self.unsynced_since.is_some_and(|since| since.elapsed() >= SYNC_WITHIN)
    }

    fn commit(&mut self, is_failing: bool) {
        // Only settlements may go without: a reservation on the disk stands for each of them.
        let has_only_settlements = !self.waiting.is_empty() && self.records.is_empty();
        let syncs = is_failing
            || !has_only_settlements
            || self.is_sync_due()
            || self.waiting.iter().any(|job| job.needs_sync());
        match self.transaction(is_failing, syncs) {
            Ok(outcomes) => {
                self.unsynced_since = (!syncs).then(|| self.unsynced_since.unwrap_or_else(Instant::now));
                self.shared.health.recover();
                self.records.clear();
                for (job, outcome) in self.waiting.drain(..outcomes.len()).zip(outcomes) {
                    match job.finish(outcome) {
                        Next::Nothing => {}
                        Next::Retry(job, wait) => self.retries.push((Instant::now() + wait, job)),
                        Next::Log(entry) => self.records.push(entry),
                    }
                }
            }
            Err(error) => {
                self.database.roll_back();
                // The store is marked as failing before the callers hear, so that their next request is refused too.
                self.shared.fail(&error);
                self.waiting = self.waiting.drain(..).filter_map(|job| job.interrupt(&error)).collect();
            }
        }
    }

    /// Runs and commits the first of the jobs that wait, and returns how each went.
    fn transaction(&mut self, is_failing: bool, syncs: bool) -> Result<Vec<Result<()>>> {
        self.database.begin_write(syncs)?;
        if schema::is_outdated(&mut self.database)? {
            self.shared.health.stop(schema::outdated());
            return Err(schema::outdated());
        }
        let changes_before = self.database.changes();
        let mut tx = self.shared.tx(&mut self.database);
        if tx.seals_with_retired_key()? {
            self.shared.leave_retired_key();
        }
        if let Some(error) = self.shared.health.failure().filter(|_| self.shared.health.is_stopped()) {
            return Err(error);
        }
        let (began, mut outcomes) = (Instant::now(), Vec::with_capacity(self.waiting.len()));
        for group in self.waiting.chunk_by_mut(|one, next| one.is_repeatable() && next.is_repeatable()) {
            if !outcomes.is_empty() && began.elapsed() > MAX_TRANSACTION_TIME {
                break;
            }
            // A savepoint copies each page that is changed under it, so a group shares one unless some job fails.
            if group.len() > 1 && run_together(&mut tx, group)?.is_ok() {
                outcomes.resize(outcomes.len() + group.len(), Ok(()));
                continue;
            }
            for job in group.chunks_mut(1) {
                outcomes.push(run_together(&mut tx, job)?);
            }
        }
        let entries = std::mem::take(&mut tx.entries);
        let all: Vec<_> = self.records.iter().chain(&entries).map(Some).collect();
        self.chain.append(&mut tx, &all)?;
        // A commit that changes nothing syncs nothing. It also succeeds on a full disk, and would let requests through.
        let must_write = is_failing || (syncs && self.unsynced_since.is_some());
        if must_write && (self.database.changes() == changes_before || outcomes.iter().any(Result::is_err)) {
            self.database.signal("the store was tried")?;
        }
        self.database.commit().map(|()| outcomes)
    }
}

/// All of the jobs take effect or none. The outer error is a failure of the store.
fn run_together(tx: &mut Tx<'_>, jobs: &mut [Box<dyn Job>]) -> Result<Result<()>> {
    if jobs.iter().all(|job| job.is_empty()) {
        return Ok(Ok(()));
    }
    let logged = tx.entries.len();
    tx.database.defer("SAVEPOINT jobs", &[])?;
    let outcome = jobs.iter_mut().filter(|job| !job.is_empty()).try_for_each(|job| job.run(tx));
    if let Err(error) = &outcome {
        tx.entries.truncate(logged);
        // A full disk ends the whole transaction, and is then the cause to report.
        tx.database.defer("ROLLBACK TO SAVEPOINT jobs", &[]).map_err(|_| error.clone())?;
    }
    tx.database.defer("RELEASE SAVEPOINT jobs", &[]).map(|()| outcome)
}
