//! Committing exactly once, even if the connection is lost meanwhile.
//!
//! Each transaction ends by inserting numbered receipts. A process that got no answer inserts the first of those
//! numbers itself. Either the receipt is there, with the answers, or the transaction can now never commit.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;
use serde_json::Value;

use super::Cluster;
use super::pool::Pool;
use super::sequencer;
use super::session::{Answer, Cause, Failure, Session};
use super::statement::{Call, Statement};
use crate::base::metrics::METRICS;
use crate::store::chain::Entry;
use crate::store::schema::VERSION;
use crate::store::sql::params;
use crate::store::{RETRY_AFTER, Result};

/// How many of the records that wait in memory one commit takes along.
pub const RECORDS_AT_A_TIME: usize = 1000;

/// The server ends the transaction of a process that hangs or is cut off, which frees its locks. A reservation must
/// outlast a power cut, whatever the server's default.
pub const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL statement_timeout = '10s'; SET LOCAL idle_in_transaction_session_timeout = '5s';
    SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off'";

/// The receipt numbers that this process has given out.
#[derive(Default)]
pub struct Receipts {
    /// The next, and the first of each transaction whose outcome is not known yet.
    numbers: Mutex<(i64, BTreeSet<i64>)>,
}

impl Receipts {
    fn open(&self, count: usize) -> Range<i64> {
        let (next, open) = &mut *self.numbers.lock();
        let first = std::mem::replace(next, *next + count as i64);
        open.insert(first);
        first..*next
    }

    fn close(&self, numbers: &Range<i64>) {
        self.numbers.lock().1.remove(&numbers.start);
    }

    /// No receipt below this will be asked for.
    pub fn oldest_needed(&self) -> i64 {
        let (next, open) = &*self.numbers.lock();
        open.first().copied().unwrap_or(*next)
    }
}

/// Nothing of the transaction took effect.
pub struct NotCommitted {
    pub failure: Failure,
    /// Which of its calls failed, if one did.
    pub call: Option<usize>,
}

impl From<Failure> for NotCommitted {
    fn from(failure: Failure) -> Self {
        Self { failure, call: None }
    }
}

type Outcome = std::result::Result<Vec<Value>, NotCommitted>;

impl Cluster {
    pub(super) fn begin(&self, pool: &Pool) -> Session {
        // The fingerprint is hexadecimal.
        let key = self.shared.key.sealing_fingerprint();
        Session::begin(pool, format!("{BEGIN}; SELECT tollgate_check_writer({VERSION}, '{key}')"))
    }

    /// Ends a transaction in one round trip: what was deferred, its records, at least one call, and the commit.
    /// Returns the calls' answers.
    pub(super) async fn commit(&self, mut session: Session, entries: Vec<Entry>, calls: &[Call]) -> Outcome {
        let began = Instant::now();
        session.connect().await?;
        // Records that were made earlier go first, so that the log keeps their order. A call may yet wait for its run's
        // lock, so it takes along only that run's.
        let logs = !entries.is_empty() || calls.iter().any(|call| call.logs);
        let mut earlier = if logs { self.shared.backlog.take(RECORDS_AT_A_TIME) } else { Vec::new() };
        if let Some(root) = calls.iter().find_map(|call| call.root.as_ref()) {
            self.shared
                .backlog
                .put_back(earlier.extract_if(.., |entry| entry.runs.last() != Some(root)).collect());
        }
        let all: Vec<_> = earlier.iter().chain(&entries).collect();
        let staging = (!all.is_empty()).then(|| sequencer::stage(&self.shared.key, &all)).transpose();
        let outcome = match staging {
            Ok(staging) => {
                session.deferred.extend(staging);
                self.commit_once(&mut session, calls).await
            }
            Err(error) => Err(Failure { cause: Cause::Statement, error }.into()),
        };
        if outcome.is_err() {
            self.shared.backlog.put_back(earlier);
        }
        self.has_staged.fetch_or(logs, Relaxed);
        METRICS.commit_seconds.observe(began.elapsed().as_secs_f64());
        outcome
    }

    async fn commit_once(&self, session: &mut Session, calls: &[Call]) -> Outcome {
        let began = Instant::now();
        let mut outcome = self.attempt(session, calls).await;
        if outcome.as_ref().is_err_and(|lost| session.may_try_again(&lost.failure, began)) {
            outcome = self.attempt(session, calls).await;
        }
        session.in_transaction = false;
        outcome
    }

    async fn attempt(&self, session: &mut Session, calls: &[Call]) -> Outcome {
        let (numbers, process) = (self.receipts.open(calls.len()), &self.shared.presence.id);
        let mut statements = session.deferred.clone();
        let first_call = statements.len();
        statements.extend(calls.iter().zip(numbers.clone()).map(|(call, n)| call.with_receipt(process, n)));
        let commit = statements.len();
        statements.push(Statement::Script("COMMIT".into()));
        statements.extend(self.listener.poll(calls.iter().any(|call| call.signals)));

        let (answers, failure) = session.exchange(&statements).await;
        answers.get(commit + 1).into_iter().for_each(|poll| self.listener.hear(poll, &self.shared));
        let outcome = match failure.filter(|_| answers.len() <= commit) {
            None => Ok(answers.iter().take(commit).skip(first_call).flat_map(json_in).collect()),
            // An error from the commit itself may come from a pooler that has lost the server.
            Some(failure) if failure.cause == Cause::Lost || answers.len() == commit => {
                self.recover_answers(&session.pool, &numbers).await.ok_or_else(|| failure.into())
            }
            Some(failure) => Err(NotCommitted { failure, call: answers.len().checked_sub(first_call) }),
        };
        self.receipts.close(&numbers);
        outcome
    }

    /// None if the transaction did not commit. Running it again could apply it twice and dropping it could lose it,
    /// so this waits for as long as the database cannot say.
    async fn recover_answers(&self, pool: &Pool, numbers: &Range<i64>) -> Option<Vec<Value>> {
        loop {
            match self.look_for_receipts(pool, numbers).await {
                Ok(answers) => return Some(answers).filter(|answers| !answers.is_empty()),
                Err(error) => self.shared.fail(&error),
            }
            tokio::time::sleep(RETRY_AFTER).await;
        }
    }

    async fn look_for_receipts(&self, pool: &Pool, numbers: &Range<i64>) -> Result<Vec<Value>> {
        let (mut session, process) = (Session::new(pool), &self.shared.presence.id);
        let sql = "INSERT INTO receipts VALUES (?1, ?2, NULL) ON CONFLICT DO NOTHING";
        session.deferred.push(Statement::new(sql, params![process, numbers.start]));
        let sql = "SELECT answer FROM receipts WHERE process = ?1 AND number >= ?2 AND number < ?3
                   AND answer IS NOT NULL ORDER BY number";
        Ok(json_in(&session.send(Statement::new(sql, params![process, numbers.start, numbers.end])).await?))
    }
}

/// The first column of each row. The transaction is committed, so a bad answer is its operation's to report.
fn json_in(answer: &Answer) -> Vec<Value> {
    let texts = answer.rows().unwrap_or_default().into_iter().map(|mut row| row.take::<String>());
    texts.map(|text| serde_json::from_str(&text.unwrap_or_default()).unwrap_or_default()).collect()
}
