//! The ledger's rarer steps, with their records: late settlements and top-ups.

use crate::audit::{Flag, Kind, Record};
use crate::base::clock::Timestamp;
use crate::base::money::Money;
use crate::run;
use crate::store::ledger::Tightest;
use crate::store::{Result, StoreError, Tx};

/// Writes what a reservation came to into its record. With no cost, all of it is charged as an estimate.
pub(super) fn price(record: &mut Record, reserved: Money, cost: Option<Money>) {
    record.flags.extend(cost.is_none().then_some(Flag::Estimated));
    let cost = cost.unwrap_or(reserved);
    (record.reserved_usd, record.cost_usd) = (Some(reserved), Some(cost));
    record.overrun_usd = (cost > reserved).then_some(cost - reserved);
}

/// Settles a reservation whose request has closed or was lost, under the record that was kept with it. Does nothing
/// if it was settled before.
pub fn settle_late(
    tx: &mut Tx<'_>,
    id: &str,
    cost: Option<Money>,
    usage: Option<serde_json::Value>,
) -> Result<()> {
    let Some(open) = tx.reservation(id)? else { return Ok(()) };
    let mut record = Record {
        kind: Kind::Settled,
        at: Default::default(),
        usage: usage.map(Into::into),
        ..serde_json::from_str(&open.record)?
    };
    price(&mut record, open.amount, cost);
    let lineage = run::lineage(tx, &open.run)?;
    tx.remove_reservation(id)?;
    tx.book(&lineage, open.amount, cost.unwrap_or(open.amount), *record.settled_at.insert(Timestamp::now()))?;
    tx.log(record.entry(lineage));
    Ok(())
}

/// The reservation of a background job in this tree of runs, and the record kept with it.
pub fn of_job(tx: &mut Tx<'_>, root: &str, job: &str) -> Result<Option<(String, Record)>> {
    let Some(id) = tx.reservation_of_job(root, job)? else { return Ok(None) };
    tx.reservation(&id)?.map(|open| Ok((id, serde_json::from_str(&open.record)?))).transpose()
}

/// Raises the budget that `run` spends from, and returns the run whose own budget that is.
pub fn top_up(tx: &mut Tx<'_>, run: &str, amount: Money, by: &str) -> Result<String> {
    let lineage = run::lineage(tx, run)?;
    let innermost = tx.budgets(&lineage, &[])?.into_iter().next();
    let Tightest { run: owner, budget, .. } =
        innermost.ok_or_else(|| StoreError::new("a run has vanished"))?;
    let budget = budget + amount;
    tx.set_budget(lineage.last().unwrap_or(&owner), &owner, budget)?;
    let (message, approver) = (Some(format!("by {amount}")), Some(by.to_owned()));
    let record = Record { budget_usd: Some(budget), message, approver, ..Record::new(Kind::ToppedUp) };
    tx.log(record.entry(lineage.iter().skip_while(|id| **id != owner).cloned().collect()));
    Ok(owner)
}
