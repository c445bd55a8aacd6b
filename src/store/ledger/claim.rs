//! Reserving a call's worst case.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::budgets::Tightest;
use super::period::{Cap, Holder, Period};
use super::share::{Need, Room, Share, WaitPhase, share};
use crate::base::clock::Timestamp;
use crate::base::money::Money;
use crate::store::job::Operation;
use crate::store::key::StoreKey;
use crate::store::postgres::Call;
use crate::store::sql::params;
use crate::store::{Lock, Result, Store, Tx};

#[derive(Clone)]
pub struct Claim {
    /// The id of the call's queue entry, and later of its reservation. It is signalled when the call should try again.
    pub id: String,
    pub lineage: Arc<[String]>,
    /// The owner's before the profile's, and the daily before the monthly.
    pub caps: Arc<[Cap]>,
    pub need: Need,
    pub phase: WaitPhase,
    /// Whether it was told to wait before.
    pub has_waited: bool,
    /// The audit record to write if this process dies before it settles.
    pub record: Arc<str>,
}

#[derive(Debug)]
pub enum Claimed {
    Granted(Money),
    /// It is in a queue.
    Wait,
    /// Its input must be counted first.
    Count,
    Refused(Tightest),
    RunEnded,
}

impl Store {
    /// Reserves, or puts the call in a queue, or says why neither.
    pub async fn claim(&self, claim: Claim) -> Result<Claimed> {
        self.commit(Lock::root_of(&claim.lineage), Some(claim), None).await
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Answer {
    Grant(i64),
    Wait,
    Count,
    Refuse(Vec<Budget>),
    Ended,
}

#[derive(Deserialize)]
struct Budget {
    name: String,
    amounts: [i64; 4],
}

impl Operation for Claim {
    type Output = Claimed;

    fn run(&mut self, tx: &mut Tx<'_>) -> Result<Claimed> {
        let Self { id, lineage, caps, need, phase, record, .. } = &*self;
        let run = lineage.first().map_or("", String::as_str);
        if tx.deadline_if_active(run)?.is_none() {
            return Ok(Claimed::RunEnded);
        }
        let budgets = tx.budgets(lineage, caps)?;
        let tightest = Tightest::of(&budgets)?;
        let queues: Vec<String> = lineage.iter().cloned().chain(caps.iter().map(Cap::account)).collect();
        let position = tx.position(id, &queues)?;
        let outcome = share(*need, tightest.room, tightest.budget, *phase);
        let waits_for = match outcome {
            Share::Wait => budgets.iter().rev().min_by_key(|one| one.room.free).map(|one| one.run.as_str()),
            // First come, first served: a stream of small calls must not starve a large one.
            Share::Grant(_) if *phase != WaitPhase::TimedOut => position.behind,
            _ => None,
        };
        if let Some(queue) = waits_for {
            return tx.wait_in(id, queue, &position).map(|()| Claimed::Wait);
        }
        if position.is_queued() {
            tx.leave_queue(id)?;
        }
        let amount = match outcome {
            Share::Grant(amount) => amount,
            Share::Count => return Ok(Claimed::Count),
            Share::Wait | Share::Refuse => return Ok(Claimed::Refused(tightest)),
        };
        let (sql, process) = ("INSERT INTO reservations VALUES (?1, ?2, ?3, ?4, NULL, ?5)", tx.process);
        tx.defer(sql, params![id, run, amount, process, &**record])?;
        for run in lineage.iter() {
            tx.defer("UPDATE runs SET reserved = reserved + ?2 WHERE id = ?1", params![run, amount])?;
        }
        Ok(Claimed::Granted(amount))
    }

    fn call(&self, _: &StoreKey, process: &str) -> Result<Option<Call>> {
        let sql = "tollgate_claim(?1, ?2, string_to_array(?3, ' '), ?4, ARRAY[?5::bigint, ?6::bigint, ?7::bigint, ?8::bigint],
                                  ARRAY[?9, ?10], ?11, ?12, ?13, ?14, ?15, ?16)";
        let cap = |holder, period| {
            self.caps.iter().find(|cap| cap.holder == holder && cap.period == period).map(|cap| cap.amount)
        };
        let (Need { least, comfortable, full, count_saves }, [day, month]) =
            (self.need, Period::both(Timestamp::now()));
        let mut call = Call::new(
            sql,
            params![
                self.id,
                process,
                self.lineage.join(" "),
                Timestamp::now(),
                cap(Holder::Owner, Period::Day),
                cap(Holder::Owner, Period::Month),
                cap(Holder::Profile, Period::Day),
                cap(Holder::Profile, Period::Month),
                day,
                month,
                least,
                comfortable,
                full,
                count_saves,
                self.phase.name(),
                &*self.record
            ],
        );
        call.signals = self.has_waited;
        Ok(Some(call))
    }

    fn output(&mut self, answer: Value) -> Result<Option<Claimed>> {
        let budgets = match serde_json::from_value(answer)? {
            Answer::Grant(amount) => return Ok(Some(Claimed::Granted(Money::from_nanos(amount)))),
            Answer::Wait => return Ok(Some(Claimed::Wait)),
            Answer::Count => return Ok(Some(Claimed::Count)),
            Answer::Ended => return Ok(Some(Claimed::RunEnded)),
            Answer::Refuse(budgets) => budgets,
        };
        // The caps come last.
        let of_runs = std::iter::repeat_n(None, budgets.len().saturating_sub(self.caps.len()));
        let caps = of_runs.chain(self.caps.iter().cloned().map(Some));
        let budgets = budgets.into_iter().zip(caps).map(|(Budget { name, amounts }, cap)| {
            let [budget, first_budget, free, unspent] = amounts.map(Money::from_nanos);
            Tightest { run: name, cap, budget, first_budget, room: Room { free, unspent } }
        });
        Tightest::of(&budgets.collect::<Vec<_>>()).map(|tightest| Some(Claimed::Refused(tightest)))
    }
}

#[cfg(test)]
impl Tx<'_> {
    pub fn claim(&mut self, mut claim: Claim) -> Result<Claimed> {
        claim.run(self)
    }
}
