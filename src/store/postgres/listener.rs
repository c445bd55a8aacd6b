//! Reading signals. `LISTEN` does not work through a pooler, so they are rows, which each process polls.
//!
//! Transactions commit in any order, so no counter can say which rows are new. A snapshot can: the new ones are those
//! that the snapshot of the last poll did not see.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::session::Answer;
use super::statement::Statement;
use crate::store::sql::params;
use crate::store::{Result, Shared, StoreError};

/// A commit takes a poll along if there was none for this long, which saves a round trip of its own.
const ALONG_AFTER: Duration = Duration::from_millis(10);
/// Half of the time for which `tollgate_renew_lease` keeps signals.
const TRUSTED_FOR: Duration = Duration::from_secs(30);

const POLL: &str = "
    SELECT CAST(txid_current_snapshot() AS TEXT), tollgate_millis(pg_postmaster_start_time()), topic
    FROM (SELECT 1) AS one LEFT JOIN (
        SELECT DISTINCT topic FROM signals WHERE xid >= txid_snapshot_xmin(CAST(?1 AS txid_snapshot))
        AND NOT txid_visible_in_snapshot(xid, CAST(?1 AS txid_snapshot))) AS fresh ON true";

#[derive(Default)]
pub struct Listener {
    last_asked: Mutex<Option<Instant>>,
    heard: Mutex<Option<Heard>>,
}

/// Every signal that this snapshot sees has been delivered.
struct Heard {
    snapshot: String,
    /// After a restart or a failover, the server may use numbers of transactions again.
    server_started: i64,
    at: Instant,
}

impl Listener {
    pub fn poll(&self, is_urgent: bool) -> Option<Statement> {
        self.poll_after(if is_urgent { Duration::ZERO } else { ALONG_AFTER })
    }

    /// None if the last poll began less than `quiet` ago.
    pub fn poll_after(&self, quiet: Duration) -> Option<Statement> {
        let mut last_asked = self.last_asked.lock();
        if last_asked.is_some_and(|at| at.elapsed() < quiet) {
            return None;
        }
        *last_asked = Some(Instant::now());
        let snapshot = self.heard.lock().as_ref().map(|heard| heard.snapshot.clone());
        Some(Statement::new(POLL, params![snapshot]))
    }

    pub fn hear(&self, answer: &Answer, shared: &Shared) {
        match self.deliver(answer, shared) {
            Ok(()) => shared.health.heard(),
            Err(error) => shared.fail(&error),
        }
    }

    fn deliver(&self, answer: &Answer, shared: &Shared) -> Result<()> {
        let mut now = None;
        for mut row in answer.rows()? {
            now = Some(Heard { snapshot: row.take()?, server_started: row.take()?, at: Instant::now() });
            row.take::<Option<String>>()?.into_iter().for_each(|topic| shared.signals.wake(&topic));
        }
        let now = now.ok_or_else(|| StoreError::new("the signals could not be read"))?;
        let mut heard = self.heard.lock();
        let continues =
            |last: &Heard| last.server_started == now.server_started && last.at.elapsed() < TRUSTED_FOR;
        if !heard.as_ref().is_some_and(continues) {
            shared.signals.wake_all();
        }
        *heard = Some(now);
        Ok(())
    }

    /// Has the next poll wake every waiter, as after an outage.
    pub fn start_over(&self) {
        self.heard.lock().take();
    }
}
