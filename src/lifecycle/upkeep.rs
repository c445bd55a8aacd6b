//! Periodic cleanup: ends runs past their deadline, and closes whatever a dead process left open.

use super::end;
use crate::approval::decide;
use crate::base::clock::Timestamp;
use crate::run::EndReason;
use crate::spend::ledger;
use crate::store::sql::{Row, params};
use crate::store::{Result, Store};

/// Every command does this first, and a proxy does it every second, so no daemon is needed.
pub async fn tidy(store: &Store) -> Result<()> {
    let sql = "SELECT process FROM runs WHERE ended_at IS NULL AND process IS NOT NULL
               UNION SELECT process FROM reservations WHERE process IS NOT NULL
               UNION SELECT process FROM spend_queue";
    store
        .write(move |tx| {
            let processes = tx.all(sql, &[], Row::take)?;
            for process in &tx.dead(processes)? {
                ledger::abandon_process(tx, process)?;
                let sql = "SELECT id FROM runs WHERE ended_at IS NULL AND process = ?1";
                for id in tx.all(sql, params![process], Row::take::<String>)? {
                    end(tx, &id, EndReason::Exited, None)?;
                }
            }
            let sql = "SELECT id FROM runs WHERE ended_at IS NULL AND deadline <= ?1";
            for id in tx.all(sql, params![Timestamp::now()], Row::take::<String>)? {
                end(tx, &id, EndReason::Deadline, None)?;
            }
            ledger::abandon_jobs(tx)?;
            decide::sweep(tx)
        })
        .await
}
