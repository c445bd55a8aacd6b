//! The calls that wait for money. Each budget has its own queue, so a child that is short blocks no sibling.
//!
//! Only the first of a queue is woken: by a settlement, by a top-up, or when the one before it leaves.

use crate::store::sql::params;
use crate::store::{Lock, Result, Tx};

/// A call's position in the queues.
pub(super) struct Position<'a> {
    /// The budget in whose queue it is, and its sequence number among all waiting calls.
    own: Option<(String, i64)>,
    /// A budget that it needs, and that an earlier call waits for.
    pub behind: Option<&'a str>,
}

impl Position<'_> {
    pub fn is_queued(&self) -> bool {
        self.own.is_some()
    }
}

impl Tx<'_> {
    pub(super) fn position<'a>(&mut self, id: &str, queues: &'a [String]) -> Result<Position<'a>> {
        if !self.is_any_call_waiting()? {
            return Ok(Position { own: None, behind: None });
        }
        let sql = "SELECT run, place FROM spend_queue WHERE id = ?1";
        let own: Option<(String, i64)> =
            self.first(sql, params![id], |row| Ok((row.take()?, row.take()?)))?;
        let place = own.as_ref().map_or(i64::MAX, |(_, place)| *place);
        for queue in queues {
            if self.exists(
                "SELECT 1 FROM spend_queue WHERE run = ?1 AND place < ?2 LIMIT 1",
                params![queue, place],
            )? {
                return Ok(Position { own, behind: Some(queue) });
            }
        }
        Ok(Position { own, behind: None })
    }

    /// Usually none is, and then no queue need be looked at.
    fn is_any_call_waiting(&mut self) -> Result<bool> {
        self.exists("SELECT 1 FROM spend_queue LIMIT 1", &[])
    }

    /// A call that moves to another queue keeps its sequence number.
    pub(super) fn wait_in(&mut self, id: &str, queue: &str, position: &Position<'_>) -> Result<()> {
        match &position.own {
            None => {
                let sql =
                    "INSERT INTO spend_queue SELECT ?1, ?2, COALESCE(MAX(place), 0) + 1, ?3 FROM spend_queue";
                let process = self.process;
                self.defer(sql, params![id, queue, process])
            }
            Some((before, _)) if before != queue => {
                self.defer("UPDATE spend_queue SET run = ?2 WHERE id = ?1", params![id, queue])?;
                self.wake_queue(before)
            }
            Some(_) => Ok(()),
        }
    }

    pub(super) fn wake_queue(&mut self, queue: &str) -> Result<()> {
        let sql = "SELECT id FROM spend_queue WHERE run = ?1 ORDER BY place LIMIT 1";
        self.value::<String>(sql, params![queue])?.map_or(Ok(()), |head| self.signal(&head))
    }

    /// Wakes the queues of a lineage's runs and accounts.
    pub(super) fn wake_queues_of(&mut self, lineage: &[String]) -> Result<()> {
        if !self.is_any_call_waiting()? {
            return Ok(());
        }
        let sql = "SELECT 'owner ' || owner, 'profile ' || profile FROM runs WHERE id = ?1";
        let accounts: Option<[String; 2]> =
            self.first(sql, params![lineage.last()], |row| Ok([row.take()?, row.take()?]))?;
        lineage.iter().chain(accounts.iter().flatten()).try_for_each(|queue| self.wake_queue(queue))
    }

    /// Under the lock that [`Self::queue_lock`] gives.
    pub fn leave_queue(&mut self, id: &str) -> Result<()> {
        let sql = "DELETE FROM spend_queue WHERE id = ?1 RETURNING run";
        self.value::<String>(sql, params![id])?.map_or(Ok(()), |queue| self.wake_queue(&queue))
    }

    /// A run's queue is locked by its root, and an account's by its name, which has a space.
    pub fn queue_lock(queue: &str) -> Lock {
        if queue.contains(' ') { Lock::named(queue) } else { Lock::run(queue) }
    }
}
