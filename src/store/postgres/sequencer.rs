//! Putting committed records into the audit log, off the path of the calls that made them.
//!
//! A transaction only stages its records, sealed, so that somebody who can write to the database cannot have one of
//! their own signed. Whoever holds the log's lock moves them into the chain.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::oneshot;

use super::Cluster;
use super::pool::Pool;
use super::session::Session;
use super::statement::Statement;
use crate::store::chain::{self, Chain, Entry};
use crate::store::job::{Awaited, Once};
use crate::store::key::StoreKey;
use crate::store::sql::params;
use crate::store::{Result, StoreError, Tx};

const CHAIN_EVERY: Duration = Duration::from_millis(500);
const SEALED_AS: &str = "staged audit records";

/// Up to 1,000 rows, and no more once they hold 4 MiB.
const OLDEST: &str = "
    SELECT id, sealed FROM (
        SELECT id, sealed, SUM(octet_length(sealed)) OVER (ORDER BY id) - octet_length(sealed) AS before
        FROM (SELECT id, sealed FROM audit_staged ORDER BY id LIMIT 1000) AS oldest) AS sized
    WHERE before < 4194304 ORDER BY id";

pub fn seal(key: &StoreKey, entries: &[&Entry]) -> Result<Vec<u8>> {
    key.seal(SEALED_AS, &serde_json::to_vec(entries)?)
}

pub(super) fn stage(key: &StoreKey, entries: &[&Entry]) -> Result<Statement> {
    Ok(Statement::new("INSERT INTO audit_staged (sealed) VALUES (?1)", params![seal(key, entries)?]))
}

impl Cluster {
    /// Chains what this process has staged. What a dead one leaves behind goes with it, or with the upkeep.
    pub(super) async fn keep_chaining(self: Arc<Self>) {
        let mut was_failing = false;
        loop {
            tokio::time::sleep(CHAIN_EVERY).await;
            if !self.has_staged.swap(false, Relaxed) && !was_failing {
                continue;
            }
            let outcome = self.chain_records(&self.for_calls).await;
            if let Err(error) = &outcome
                && !was_failing
                && self.shared.health.failure().is_none()
            {
                tracing::error!("records are kept but not yet in the audit log, because {error}");
            }
            was_failing = outcome.is_err();
        }
    }

    /// Returns once all that was staged by now is chained. `pool` is for asking whether there is any.
    pub(super) async fn chain_records(self: &Arc<Self>, pool: &Pool) -> Result<()> {
        let newest = Statement::new("SELECT COALESCE(MAX(id), 0) FROM audit_staged", &[]);
        let newest = Session::new(pool).send(newest).await?.rows()?.pop();
        let (newest, mut reached): (i64, _) = (newest.map_or(Ok(0), |mut row| row.take())?, 0);
        while reached < newest {
            let ((reply, outcome), operation) = (oneshot::channel(), Some(Once(Some(chain_oldest))));
            self.submit(chain::lock(), Box::new(Awaited { operation, value: None, reply }));
            let last = outcome.await.map_err(|_| StoreError::new("chaining records was interrupted"))??;
            reached = last.unwrap_or(newest);
        }
        Ok(())
    }
}

/// Returns the id of the last row that it took.
fn chain_oldest(tx: &mut Tx<'_>) -> Result<Option<i64>> {
    let rows: Vec<(i64, Vec<u8>)> = tx.all(OLDEST, &[], |row| Ok((row.take()?, row.take()?)))?;
    // This fails in a process that lacks the store's key, which must not take the rows for forged.
    let mut chain = Chain::open(tx)?;
    let (mut ids, mut entries) = (Vec::new(), Vec::<Option<Entry>>::new());
    let last = rows.last().map(|(id, _)| *id);
    for (id, sealed) in rows {
        ids.push(id.to_string());
        match tx.key.open(SEALED_AS, sealed) {
            Ok(json) => entries.extend(serde_json::from_slice::<Vec<Entry>>(&json)?.into_iter().map(Some)),
            Err(_) => {
                tracing::error!("a staged record was not written by Tollgate; run `tollgate audit verify`");
                entries.push(None);
            }
        }
    }
    chain.append(tx, &entries.iter().map(Option::as_ref).collect::<Vec<_>>())?;
    let sql = "DELETE FROM audit_staged WHERE id = ANY (CAST(string_to_array(?1, ' ') AS BIGINT[]))";
    tx.defer(sql, params![ids.join(" ")]).map(|()| last)
}
