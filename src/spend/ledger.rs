//! The ledger's atomic steps. Every amount is entered for a run and for each of its ancestors.

use super::share::{Need, Patience, Room, Share, share};
use crate::audit::{Flag, Kind, Record};
use crate::base::money::Money;
use crate::run;
use crate::store::sql::params;
use crate::store::{Result, StoreError, Tx};

/// The budget in a run's line that has the least left.
#[derive(Clone, Debug)]
pub struct Tightest {
    pub run: String,
    pub budget: Money,
    /// Before any top-up.
    pub first_budget: Money,
    pub room: Room,
}

pub fn tightest(tx: &mut Tx<'_>, lineage: &[String]) -> Result<Tightest> {
    let mut all = Vec::new();
    for id in lineage {
        all.extend(tx.first(
            "SELECT budget, spent, reserved, first_budget FROM runs WHERE id = ?1",
            params![id],
            |row| {
                let (budget, spent, reserved): (Money, Money, Money) =
                    (row.take()?, row.take()?, row.take()?);
                let room = Room { free: budget - spent - reserved, unspent: budget - spent };
                Ok(Tightest { run: id.clone(), budget, first_budget: row.take()?, room })
            },
        )?);
    }
    let free = all.iter().map(|one| one.room.free).min().unwrap_or_default();
    let mut tightest = all
        .into_iter()
        .min_by_key(|one| one.room.unspent)
        .ok_or_else(|| StoreError::new("a run has vanished"))?;
    tightest.room.free = free;
    Ok(tightest)
}

pub struct Claim<'a> {
    /// Names the call in the queue, and then its reservation.
    pub id: &'a str,
    pub lineage: &'a [String],
    pub need: Need,
    pub patience: Patience,
    /// The audit record to write if this process dies before it settles.
    pub record: &'a str,
}

/// Reserves, or puts the call in the queue, or says why neither.
pub fn claim(tx: &mut Tx<'_>, claim: &Claim<'_>) -> Result<(Share, Tightest)> {
    let Claim { id, lineage, need, patience, record } = *claim;
    let (root, process) = (lineage.last().map_or("", String::as_str), tx.process);
    let tightest = tightest(tx, lineage)?;
    let head = head_of_queue(tx, root)?;
    let outcome = match share(need, tightest.room, patience) {
        // First come, first served: a stream of small calls must not starve a large one.
        Share::Grant(_)
            if patience != Patience::Exhausted && head.as_deref().is_some_and(|head| head != id) =>
        {
            Share::Wait
        }
        outcome => outcome,
    };
    if let Share::Grant(amount) = outcome {
        let sql = "INSERT INTO reservations VALUES (?1, ?2, ?3, ?4, NULL, ?5)";
        tx.execute(sql, params![id, lineage.first().map(String::as_str), amount, process, record])?;
        for run in lineage {
            tx.execute("UPDATE runs SET reserved = reserved + ?2 WHERE id = ?1", params![run, amount])?;
        }
    }
    if outcome == Share::Wait {
        let sql = "INSERT INTO spend_queue SELECT ?1, ?2, COALESCE(MAX(place), 0) + 1, ?3 FROM spend_queue WHERE root = ?2
                   ON CONFLICT DO NOTHING";
        tx.execute(sql, params![id, root, process])?;
    } else if head.is_some() {
        leave_queue(tx, id, root)?;
    }
    Ok((outcome, tightest))
}

fn head_of_queue(tx: &mut Tx<'_>, root: &str) -> Result<Option<String>> {
    tx.value("SELECT id FROM spend_queue WHERE root = ?1 ORDER BY place LIMIT 1", params![root])
}

fn wake_queue(tx: &mut Tx<'_>, root: &str) -> Result<()> {
    head_of_queue(tx, root)?.map_or(Ok(()), |head| tx.signal(&head))
}

pub fn leave_queue(tx: &mut Tx<'_>, id: &str, root: &str) -> Result<()> {
    if tx.execute("DELETE FROM spend_queue WHERE id = ?1", params![id])? > 0 {
        wake_queue(tx, root)
    } else {
        Ok(())
    }
}

/// Closes a reservation and enters the cost in `record`. With no cost, the whole reservation is charged as an
/// estimate. Returns false, and does nothing, if it was closed before.
pub fn settle(tx: &mut Tx<'_>, id: &str, cost: Option<Money>, record: &mut Record) -> Result<bool> {
    let sql = "DELETE FROM reservations WHERE id = ?1 RETURNING run, amount";
    let Some((run, reserved)) =
        tx.first(sql, params![id], |row| Ok((row.take::<String>()?, row.take::<Money>()?)))?
    else {
        return Ok(false);
    };
    record.flags.extend(cost.is_none().then_some(Flag::Estimated));
    let cost = cost.unwrap_or(reserved);
    let overrun = cost - reserved;
    (record.reserved_usd, record.cost_usd) = (Some(reserved), Some(cost));
    record.overrun_usd = (overrun > Money::ZERO).then_some(overrun);
    let lineage = run::lineage(tx, &run)?;
    for run in lineage.iter() {
        let sql = "UPDATE runs SET reserved = reserved - ?2, spent = spent + ?3, overrun = overrun + ?4 WHERE id = ?1";
        tx.execute(sql, params![run, reserved, cost, overrun])?;
    }
    wake_queue(tx, lineage.last().unwrap_or(&run))?;
    Ok(true)
}

/// Settles a reservation whose request has closed or was lost, under the record that was kept with it.
pub fn settle_late(
    tx: &mut Tx<'_>,
    id: &str,
    cost: Option<Money>,
    usage: Option<serde_json::Value>,
) -> Result<()> {
    let sql = "SELECT run, record FROM reservations WHERE id = ?1";
    let Some((run, kept)) =
        tx.first(sql, params![id], |row| Ok((row.take::<String>()?, row.take::<String>()?)))?
    else {
        return Ok(());
    };
    let mut record =
        Record { kind: Kind::Settled, at: Default::default(), usage, ..serde_json::from_str(&kept)? };
    settle(tx, id, cost, &mut record)?;
    let lineage = run::lineage(tx, &run)?;
    tx.log(record.entry(lineage));
    Ok(())
}

/// Keeps a reservation open, beyond this process, for a job that the provider runs in the background.
pub fn defer(tx: &mut Tx<'_>, id: &str, job: &str) -> Result<()> {
    tx.execute("UPDATE reservations SET process = NULL, job = ?2 WHERE id = ?1", params![id, job]).map(drop)
}

/// The reservation of a background job in this family of runs, and the record kept with it.
pub fn of_job(tx: &mut Tx<'_>, root: &str, job: &str) -> Result<Option<(String, Record)>> {
    let sql = "SELECT reservations.id, record FROM reservations JOIN runs ON runs.id = run WHERE job = ?1 AND root = ?2";
    tx.first(sql, params![job, root], |row| Ok((row.take()?, serde_json::from_str(&row.take::<String>()?)?)))
}

/// Charges what a dead process had reserved: any of its calls may have been sent.
pub fn abandon_process(tx: &mut Tx<'_>, process: &str) -> Result<()> {
    let sql = "SELECT id, root FROM spend_queue WHERE process = ?1";
    for (id, root) in
        tx.all(sql, params![process], |row| Ok((row.take::<String>()?, row.take::<String>()?)))?
    {
        leave_queue(tx, &id, &root)?;
    }
    let ids: Vec<String> =
        tx.all("SELECT id FROM reservations WHERE process = ?1", params![process], |row| row.take())?;
    ids.iter().try_for_each(|id| settle_late(tx, id, None, None))
}

/// Charges the background jobs of ended families, whose usage nobody will fetch.
pub fn abandon_jobs(tx: &mut Tx<'_>) -> Result<()> {
    let sql = "SELECT reservations.id FROM reservations JOIN runs ON runs.id = run JOIN runs AS top ON top.id = runs.root
               WHERE job IS NOT NULL AND top.ended_at IS NOT NULL";
    let ids: Vec<String> = tx.all(sql, &[], |row| row.take())?;
    ids.iter().try_for_each(|id| settle_late(tx, id, None, None))
}

pub fn top_up(tx: &mut Tx<'_>, run: &str, amount: Money, by: &str) -> Result<()> {
    let budget =
        tx.value::<Money>("SELECT budget FROM runs WHERE id = ?1", params![run])?.unwrap_or_default()
            + amount;
    tx.execute("UPDATE runs SET budget = ?2 WHERE id = ?1", params![run, budget])?;
    let (message, approver) = (Some(format!("by {amount}")), Some(by.to_owned()));
    let lineage = run::lineage(tx, run)?;
    tx.log(
        Record { budget_usd: Some(budget), message, approver, ..Record::new(Kind::ToppedUp) }
            .entry(lineage.clone()),
    );
    wake_queue(tx, lineage.last().map_or(run, String::as_str))
}
