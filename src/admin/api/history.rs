//! A run's spend and budget over time, worked out from the audit log.

use schemars::JsonSchema;
use serde::Serialize;

use crate::audit::Kind;
use crate::base::clock::Timestamp;
use crate::base::money::Money;
use crate::run::status::RunStatus;
use crate::store::{Result, Store};

/// The life of a run is cut into this many slices, and each gives at most one point.
const SLICES: i64 = 500;
/// Records in one read, so that other readers get their turn.
const AT_A_TIME: u32 = 5000;

#[derive(Clone, Copy, Default, Serialize, JsonSchema)]
#[schemars(rename = "SpendPoint")]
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
        let id = run.id.clone();
        let records = store.browse(move |tx| tx.records_with_amounts(&id, after, AT_A_TIME)).await?;
        let Some(last) = records.last() else { return Ok(points) };
        after = last.seq;
        for record in records.iter().map(|stored| stored.parsed().record) {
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
        if records.len() < AT_A_TIME as usize {
            return Ok(points);
        }
    }
}
