//! A run's spend and budget over time, worked out from the audit log.

use serde::Serialize;

use crate::audit::{Kind, Record};
use crate::base::clock::Timestamp;
use crate::base::money::Money;
use crate::run::status::RunStatus;
use crate::store::sql::params;
use crate::store::{Result, Store};

/// The life of a run is cut into this many slices, and each gives at most one point.
const SLICES: i64 = 500;

#[derive(Clone, Copy, Default, Serialize)]
pub struct Point {
    at: Timestamp,
    spent_usd: Money,
    budget_usd: Money,
}

/// The first point is the start of the run. Spend includes that of its descendants.
pub async fn of_run(store: &Store, run: &RunStatus) -> Result<Vec<Point>> {
    let life = run.ended_at.unwrap_or_else(Timestamp::now).millis() - run.created_at.millis();
    let slice = |at: Timestamp| (at.millis() - run.created_at.millis()) / (life / SLICES + 1).max(1);
    let (mut points, mut now, mut after) = (Vec::<Point>::new(), Point::default(), 0);
    loop {
        let records = page(store, run.id.clone(), after).await?;
        let Some((last, _)) = records.last() else { return Ok(points) };
        after = *last;
        for record in records.iter().filter_map(|(_, text)| serde_json::from_str::<Record>(text).ok()) {
            match (record.kind, record.cost_usd, record.budget_usd) {
                (Kind::Request | Kind::Settled, Some(cost), _) => now.spent_usd += cost,
                (Kind::RunStarted | Kind::ToppedUp, _, Some(budget))
                    if record.run.as_ref() == Some(&run.id) =>
                {
                    now.budget_usd = budget;
                }
                _ => continue,
            }
            // Calls overlap, so the log is not quite in order of time.
            now.at = now.at.max(record.at);
            match points.as_mut_slice() {
                [_, .., last] if slice(last.at) == slice(now.at) => *last = now,
                _ => points.push(now),
            }
        }
    }
}

/// Reads one page at a time, so that other readers are not blocked.
async fn page(store: &Store, run: String, after: i64) -> Result<Vec<(i64, String)>> {
    let sql = "WITH RECURSIVE family (id, root) AS (
                   SELECT id, root FROM runs WHERE id = ?1
                   UNION ALL SELECT runs.id, runs.root FROM runs
                       JOIN family ON runs.root = family.root AND runs.parent = family.id)
               SELECT seq, record FROM audit_log
               WHERE run IN (SELECT id FROM family) AND seq > ?2 AND record LIKE '%usd\":%' ORDER BY seq LIMIT 5000";
    store.browse(move |tx| tx.all(sql, params![run, after], |row| Ok((row.take()?, row.take()?)))).await
}
