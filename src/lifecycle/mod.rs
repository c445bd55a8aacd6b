//! Ending runs and cleaning up after them. This touches approvals and money, so it sits above both.

pub mod registry;
pub mod sidecar;
pub mod upkeep;

use crate::approval::decide;
use crate::audit::{Kind, Record, name_of};
use crate::base::clock::Timestamp;
use crate::run::{EndReason, RUNS_CHANGED, lineage};
use crate::store::sql::params;
use crate::store::{Result, Tx};

/// Ends a run and its descendants, and voids what they have pending. Does nothing to one that has ended.
pub fn end(tx: &mut Tx<'_>, id: &str, reason: EndReason, by: Option<&str>) -> Result<()> {
    let now = Timestamp::now();
    let sql = "SELECT deadline FROM runs WHERE id = ?1 AND ended_at IS NULL";
    let Some(deadline) = tx.value::<Timestamp>(sql, params![id])? else { return Ok(()) };
    let (reason, at) = if deadline <= now { (EndReason::Deadline, deadline) } else { (reason, now) };
    tx.execute(
        "UPDATE runs SET ended_at = ?2, end_reason = ?3 WHERE id = ?1",
        params![id, at, name_of(&reason)],
    )?;
    let record = Record {
        message: Some(name_of(&reason)),
        approver: by.map(str::to_owned),
        ..Record::new(Kind::RunEnded)
    };
    let runs = lineage(tx, id)?;
    tx.log(record.entry(runs.clone()));
    decide::void_all(tx, id)?;
    tx.execute("DELETE FROM issued_tokens WHERE run = ?1", params![id])?;
    tx.signal(id)?;
    tx.signal(RUNS_CHANGED)?;
    let sql = "SELECT id FROM runs WHERE root = ?1 AND parent = ?2";
    let children: Vec<String> =
        tx.all(sql, params![runs.last().map(String::as_str), id], |row| row.take())?;
    children.iter().try_for_each(|child| end(tx, child, reason, by))
}
