//! The ledger's atomic steps. Every amount is booked for a run and for each of its ancestors.

use super::period::{self, Cap};
use super::queue;
use super::share::{Need, Room, Share, WaitPhase, share};
use crate::audit::{Flag, Kind, Record};
use crate::base::money::Money;
use crate::run;
use crate::store::sql::params;
use crate::store::{Result, StoreError, Tx};

/// The budget with the least left, among those of a run, its ancestors and its periods.
#[derive(Clone, Debug)]
pub struct Tightest {
    /// For a daily or monthly budget, its account.
    pub run: String,
    pub cap: Option<Cap>,
    pub budget: Money,
    /// Before any top-up.
    pub first_budget: Money,
    pub room: Room,
}

/// The budgets of the runs in `lineage` that have their own, innermost first, then the daily and monthly ones.
pub(super) fn budgets(tx: &mut Tx<'_>, lineage: &[String], caps: &[Cap]) -> Result<Vec<Tightest>> {
    let mut all = Vec::new();
    for id in lineage {
        all.extend(tx.first(
            "SELECT budget, spent, reserved, first_budget FROM runs WHERE id = ?1 AND first_budget IS NOT NULL",
            params![id],
            |row| {
                let (budget, spent, reserved): (Money, Money, Money) =
                    (row.take()?, row.take()?, row.take()?);
                let room = Room { free: budget - spent - reserved, unspent: budget - spent };
                Ok(Tightest { run: id.clone(), cap: None, budget, first_budget: row.take()?, room })
            },
        )?);
    }
    for cap in caps {
        let (budget, room) = (cap.amount, cap.room(tx)?);
        all.push(Tightest { run: cap.account(), cap: Some(cap.clone()), budget, first_budget: budget, room });
    }
    Ok(all)
}

pub fn tightest(tx: &mut Tx<'_>, lineage: &[String], caps: &[Cap]) -> Result<Tightest> {
    tightest_of(&budgets(tx, lineage, caps)?)
}

fn tightest_of(budgets: &[Tightest]) -> Result<Tightest> {
    let mut tightest = budgets.iter().min_by_key(|one| one.room.unspent).ok_or_else(missing_run)?.clone();
    tightest.room.free = budgets.iter().map(|one| one.room.free).min().unwrap_or_default();
    Ok(tightest)
}

fn missing_run() -> StoreError {
    StoreError::new("a run has vanished")
}

pub struct Claim<'a> {
    /// The id of the call's queue entry, and later of its reservation.
    pub id: &'a str,
    pub lineage: &'a [String],
    pub caps: &'a [Cap],
    pub need: Need,
    pub phase: WaitPhase,
    /// The audit record to write if this process dies before it settles.
    pub record: &'a str,
}

/// Reserves, or puts the call in the queue, or says why neither.
pub fn claim(tx: &mut Tx<'_>, claim: &Claim<'_>) -> Result<(Share, Tightest)> {
    let Claim { id, lineage, caps, need, phase, record } = *claim;
    let budgets = budgets(tx, lineage, caps)?;
    let tightest = tightest_of(&budgets)?;
    // A settlement wakes only the queues of runs. Calls queued on a daily or monthly budget poll instead.
    let mut queues: Vec<String> = lineage.iter().cloned().chain(caps.iter().map(Cap::account)).collect();
    queues.dedup();
    let position = queue::position(tx, id, &queues)?;
    let mut outcome = share(need, tightest.room, tightest.budget, phase);
    let waits_for = match outcome {
        Share::Wait => budgets.iter().rev().min_by_key(|one| one.room.free).map(|one| one.run.as_str()),
        // First come, first served: a stream of small calls must not starve a large one.
        Share::Grant(_) if phase != WaitPhase::TimedOut => position.behind,
        _ => None,
    };
    if let Some(run) = waits_for {
        outcome = Share::Wait;
        queue::wait_for(tx, id, run, &position)?;
    } else if position.is_queued() {
        queue::leave(tx, id)?;
    }
    if let Share::Grant(amount) = outcome {
        let (sql, process) = ("INSERT INTO reservations VALUES (?1, ?2, ?3, ?4, NULL, ?5)", tx.process);
        tx.database.defer(sql, params![id, lineage.first().map(String::as_str), amount, process, record])?;
        for run in lineage {
            tx.database
                .defer("UPDATE runs SET reserved = reserved + ?2 WHERE id = ?1", params![run, amount])?;
        }
    }
    Ok((outcome, tightest))
}

/// Closes a reservation and writes the cost to `record`. With no cost, the whole reservation is charged as an
/// estimate. Returns false, and does nothing, if it was closed before.
pub fn settle(tx: &mut Tx<'_>, id: &str, cost: Option<Money>, record: &mut Record) -> Result<bool> {
    let sql = "SELECT run, amount, parent FROM reservations LEFT JOIN runs ON runs.id = run WHERE reservations.id = ?1";
    let found = tx.first(sql, params![id], |row| Ok((row.take()?, row.take()?, row.take()?)))?;
    let Some((run, reserved, parent)): Option<(String, Money, Option<String>)> = found else {
        return Ok(false);
    };
    tx.database.defer("DELETE FROM reservations WHERE id = ?1", params![id])?;
    record.flags.extend(cost.is_none().then_some(Flag::Estimated));
    let cost = cost.unwrap_or(reserved);
    let overrun = cost - reserved;
    (record.reserved_usd, record.cost_usd) = (Some(reserved), Some(cost));
    record.overrun_usd = (overrun > Money::ZERO).then_some(overrun);
    let lineage = if parent.is_some() { run::lineage(tx, &run)? } else { [run].into() };
    book_cost(tx, &lineage, reserved, cost)?;
    lineage.iter().try_for_each(|run| queue::wake(tx, run))?;
    Ok(true)
}

/// For a call whose process was cut off for so long that another charged its reservation in full. That charge
/// stands, and what the provider billed beyond it is added.
pub fn add_overrun(tx: &mut Tx<'_>, lineage: &[String], overrun: Money, record: &mut Record) -> Result<()> {
    if overrun > Money::ZERO {
        (record.cost_usd, record.overrun_usd) = (Some(overrun), Some(overrun));
        book_cost(tx, lineage, Money::ZERO, overrun)?;
    }
    Ok(())
}

fn book_cost(tx: &mut Tx<'_>, lineage: &[String], reserved: Money, cost: Money) -> Result<()> {
    period::charge(tx, lineage, cost)?;
    // The sums stop at the largest amount, as those of `Money` do: a provider may report any usage.
    let sql = "UPDATE runs SET reserved = reserved - ?2,
                   spent = CASE WHEN spent < ?5 - ?3 THEN spent + ?3 ELSE ?5 END,
                   overrun = CASE WHEN overrun < ?5 - ?4 THEN overrun + ?4 ELSE ?5 END
               WHERE id = ?1";
    let overrun = cost - reserved;
    lineage
        .iter()
        .try_for_each(|run| tx.database.defer(sql, params![run, reserved, cost, overrun, Money::MAX]))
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

/// The reservation of a background job in this tree of runs, and the record kept with it.
pub fn of_job(tx: &mut Tx<'_>, root: &str, job: &str) -> Result<Option<(String, Record)>> {
    let sql = "SELECT reservations.id, record FROM reservations JOIN runs ON runs.id = run WHERE job = ?1 AND root = ?2";
    tx.first(sql, params![job, root], |row| Ok((row.take()?, serde_json::from_str(&row.take::<String>()?)?)))
}

/// Charges what a dead process had reserved: any of its calls may have been sent.
pub fn abandon_process(tx: &mut Tx<'_>, process: &str) -> Result<()> {
    queue::drop_process(tx, process)?;
    let ids: Vec<String> =
        tx.all("SELECT id FROM reservations WHERE process = ?1", params![process], |row| row.take())?;
    ids.iter().try_for_each(|id| settle_late(tx, id, None, None))
}

/// Charges the background jobs of ended run trees, whose usage nobody will fetch.
pub fn abandon_jobs(tx: &mut Tx<'_>) -> Result<()> {
    let sql = "SELECT reservations.id FROM reservations JOIN runs ON runs.id = run JOIN runs AS top ON top.id = runs.root
               WHERE job IS NOT NULL AND top.ended_at IS NOT NULL";
    let ids: Vec<String> = tx.all(sql, &[], |row| row.take())?;
    ids.iter().try_for_each(|id| settle_late(tx, id, None, None))
}

/// Raises the budget that `run` spends from, and returns the run whose own budget that is.
pub fn top_up(tx: &mut Tx<'_>, run: &str, amount: Money, by: &str) -> Result<String> {
    let lineage = run::lineage(tx, run)?;
    let Tightest { run: owner, budget, .. } =
        budgets(tx, &lineage, &[])?.into_iter().next().ok_or_else(missing_run)?;
    let (budget, mut sharing) = (budget + amount, vec![owner.clone()]);
    while let Some(run) = sharing.pop() {
        tx.execute("UPDATE runs SET budget = ?2 WHERE id = ?1", params![run, budget])?;
        let sql = "SELECT id FROM runs WHERE root = ?1 AND parent = ?2 AND first_budget IS NULL";
        sharing.extend(
            tx.all(sql, params![lineage.last().map(String::as_str), run], |row| row.take::<String>())?,
        );
    }
    let (message, approver) = (Some(format!("by {amount}")), Some(by.to_owned()));
    let record = Record { budget_usd: Some(budget), message, approver, ..Record::new(Kind::ToppedUp) };
    let runs = run::lineage(tx, &owner)?;
    tx.log(record.entry(runs));
    queue::wake(tx, &owner)?;
    Ok(owner)
}
