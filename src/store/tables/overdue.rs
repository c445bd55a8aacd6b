//! Finding what time, or the death of a process, has left to be closed.

use crate::base::clock::Timestamp;
use crate::store::sql::params;
use crate::store::{Lock, Result, Tx};

/// Of the kinds that depend on no process.
const AT_A_TIME: u32 = 1000;

pub enum Overdue {
    /// Its process has died, or it is a background job whose runs have ended.
    Reservation(String),
    /// A call of a dead process that was waiting for money.
    Waiter(String),
    /// Its `tollgate run` has died.
    Orphan(String),
    PastDeadline(String),
    ExpiredApproval(String),
    /// There are approvals whose requests or notices are too old to keep.
    OldApprovals,
}

/// Each row has a kind, an id, what to lock, and the process that it depends on.
const OVERDUE: &str = "
    SELECT 'reservation', id, run, process FROM reservations WHERE process <> ?3
    UNION ALL SELECT 'waiter', id, run, process FROM spend_queue WHERE process <> ?3
    UNION ALL SELECT 'orphan', id, root, process FROM runs WHERE ended_at IS NULL AND process IS NOT NULL AND process <> ?3
    UNION ALL SELECT 'reservation', reservations.id, run, NULL FROM reservations CROSS JOIN runs CROSS JOIN runs AS top
        WHERE job IS NOT NULL AND runs.id = run AND top.id = runs.root AND top.ended_at IS NOT NULL
    UNION ALL SELECT * FROM (
        SELECT 'deadline', id, root, NULL FROM runs WHERE ended_at IS NULL AND deadline <= ?1 LIMIT ?4) AS late
    UNION ALL SELECT * FROM (
        SELECT 'approval', id, root, NULL FROM approvals WHERE state = 'pending' AND expires_at <= ?1 LIMIT ?4) AS expired
    UNION ALL SELECT 'old', '', '', NULL
        WHERE EXISTS (SELECT 1 FROM approvals WHERE sealed_request IS NOT NULL AND expires_at < ?2)
           OR EXISTS (SELECT 1 FROM notices WHERE due_at < ?2 AND (SELECT expires_at FROM approvals WHERE id = approval) < ?2)";

impl Tx<'_> {
    /// Each with the lock that closing it needs. Approvals that expired before `too_old` are old.
    pub fn overdue(&mut self, too_old: Timestamp) -> Result<Vec<(Lock, Overdue)>> {
        let process = self.process;
        let rows: Vec<(String, String, String, Option<String>)> =
            self.all(OVERDUE, params![Timestamp::now(), too_old, process, AT_A_TIME], |row| {
                Ok((row.take()?, row.take()?, row.take()?, row.take()?))
            })?;
        // Asked second, so that nothing counts that a process has begun since it was found dead.
        let holders: std::collections::BTreeSet<_> = rows.iter().filter_map(|row| row.3.clone()).collect();
        let dead = self.dead(holders.into_iter().collect())?;
        let due = rows.into_iter().filter(|row| row.3.as_ref().is_none_or(|holder| dead.contains(holder)));
        let with_lock = |(kind, id, under, _): (String, String, String, _)| match kind.as_str() {
            "reservation" => (Lock::Run(under), Overdue::Reservation(id)),
            "waiter" => (Self::queue_lock(&under), Overdue::Waiter(id)),
            "orphan" => (Lock::Run(under), Overdue::Orphan(id)),
            "deadline" => (Lock::Run(under), Overdue::PastDeadline(id)),
            "approval" => (Lock::Run(under), Overdue::ExpiredApproval(id)),
            _ => (super::notices::lock(), Overdue::OldApprovals),
        };
        Ok(due.map(with_lock).collect())
    }
}
