//! Ending runs and cleaning up after them. This touches approvals and money, so it sits above both.

pub mod registry;
pub mod sidecar;
pub mod upkeep;

use crate::approval::decide;
use crate::audit::{Kind, Record, name_of};
use crate::base::clock::Timestamp;
use crate::run::{EndReason, RUNS_CHANGED, lineage};
use crate::store::{Result, Tx};

/// Ends a run and its descendants, and voids what they have pending. Does nothing to one that has ended.
pub fn end(tx: &mut Tx<'_>, id: &str, reason: EndReason, by: Option<&str>) -> Result<()> {
    let now = Timestamp::now();
    let Some(run) = tx.run(id)?.filter(|run| run.ended_at.is_none()) else { return Ok(()) };
    let (reason, at) = if run.deadline <= now { (EndReason::Deadline, run.deadline) } else { (reason, now) };
    tx.end_run(id, at, &name_of(&reason))?;
    let record = Record {
        message: Some(name_of(&reason)),
        approver: by.map(str::to_owned),
        ..Record::new(Kind::RunEnded)
    };
    let runs = lineage(tx, id)?;
    tx.log(record.entry(runs));
    decide::void_all(tx, id)?;
    tx.signal(id)?;
    tx.signal(RUNS_CHANGED)?;
    tx.open_children(&run.root, id)?.iter().try_for_each(|(child, _)| end(tx, child, reason, by))
}
