//! Waiting for a reservation, and holding one.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::ledger;
use crate::audit::Record;
use crate::base::clock::Timestamp;
use crate::base::crypto::new_id;
use crate::base::money::Money;
use crate::base::refusal::Refusal;
use crate::run::Run;
use crate::store::Store;
use crate::store::ledger::share::{Need, WaitPhase};
use crate::store::ledger::{Cap, Claim, Claimed, Closing, Settlement, Tightest};

/// See [`WaitPhase`].
const EARLY_WAIT: Duration = Duration::from_secs(10);
/// The longest total wait.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(300);
const DAY_MILLIS: i64 = 24 * 3600 * 1000;

/// Proof that a call's worst case is committed against the budget. Dropped unsettled, it is given back.
pub struct Reservation {
    pub amount: Money,
    entry: LedgerEntry,
}

/// An id in the ledger: first a queue entry, then a reservation. It cleans up after a caller that
/// is cancelled at any point, since the store runs this process's writes for one run in order.
struct LedgerEntry {
    store: Store,
    id: String,
    run: Arc<Run>,
    is_open: bool,
}

impl LedgerEntry {
    /// The claim has left nothing in the ledger.
    fn closed_with(mut self, admission: Admission) -> Admission {
        self.is_open = false;
        admission
    }
}

impl Drop for LedgerEntry {
    fn drop(&mut self) {
        if self.is_open {
            let (id, lineage) = (std::mem::take(&mut self.id), self.run.lineage.clone());
            self.store.settle(Settlement {
                id,
                lineage,
                reserved: Money::ZERO,
                cost: Money::ZERO,
                record: None,
            });
        }
    }
}

pub enum Admission {
    Reserved(Reservation),
    /// Have the provider count the input tokens, then try again.
    Count,
    Refused(Tightest),
}

/// `since` is when the call first asked, so that counting its input does not start the wait again.
pub async fn reserve(
    store: &Store,
    run: &Arc<Run>,
    caps: Arc<[Cap]>,
    need: Need,
    since: Instant,
    record: &Record,
) -> Result<Admission, Refusal> {
    let entry = LedgerEntry { store: store.clone(), id: new_id("rsv"), run: run.clone(), is_open: true };
    let record: Arc<str> = serde_json::to_string(record).unwrap_or_default().into();
    let (mut wakeups, mut has_waited) = (store.subscribe(&entry.id), false);
    loop {
        let (phase, next_phase) = match since.elapsed() {
            waited if waited < EARLY_WAIT => (WaitPhase::Early, since + EARLY_WAIT),
            waited if waited < MAX_WAIT => (WaitPhase::Late, since + MAX_WAIT),
            _ => (WaitPhase::TimedOut, since),
        };
        let (id, lineage, caps, record) =
            (entry.id.clone(), run.lineage.clone(), caps.clone(), record.clone());
        match store.claim(Claim { id, lineage, caps, need, phase, has_waited, record }).await? {
            Claimed::Granted(amount) => return Ok(Admission::Reserved(Reservation { amount, entry })),
            Claimed::Count => return Ok(entry.closed_with(Admission::Count)),
            Claimed::Refused(tightest) => return Ok(entry.closed_with(Admission::Refused(tightest))),
            Claimed::RunEnded => return Err(run.ended_refusal()),
            Claimed::Wait => has_waited = true,
        }
        // Only time itself is not signalled: the next phase, and the new day's budget.
        let wake_at = next_phase.min(Instant::now() + until_midnight());
        tokio::select! {
            _ = tokio::time::timeout_at(wake_at, wakeups.changed()) => {}
            () = run.ended() => return Err(run.ended_refusal()),
        }
    }
}

fn until_midnight() -> Duration {
    Duration::from_millis((DAY_MILLIS - Timestamp::now().millis().rem_euclid(DAY_MILLIS)).unsigned_abs())
}

/// How a reservation ends.
#[derive(Clone, Debug)]
pub enum Charge {
    Exactly(Money),
    /// The call may have been billed, and no usage came.
    Estimated,
    /// The provider is still working on the job with this id.
    Later(String),
}

impl Reservation {
    /// Settles, and writes the request's closing record in the same commit.
    pub fn close(mut self, charge: Charge, mut record: Record) {
        self.entry.is_open = false;
        let (id, run, reserved) = (std::mem::take(&mut self.entry.id), self.entry.run.clone(), self.amount);
        let billed = match charge {
            Charge::Exactly(cost) => Some(cost),
            Charge::Estimated => None,
            Charge::Later(job) => {
                // Its flags are counted once, with the record that settles it.
                record.flags.clear();
                return self.entry.store.persist(run.lock(), move |tx| {
                    tx.log(record.clone().entry(run.lineage.clone()));
                    tx.hand_to_job(&id, &job)
                });
            }
        };
        let (lineage, cost) = (run.lineage.clone(), billed.unwrap_or(reserved));
        let entry = move |closing, at| {
            let mut record = record.clone();
            match closing {
                Closing::Settled => ledger::price(&mut record, reserved, billed),
                Closing::ChargedBefore if cost > reserved => {
                    (record.cost_usd, record.overrun_usd) = (Some(cost - reserved), Some(cost - reserved));
                }
                Closing::ChargedBefore => {}
                Closing::GivenUp => {
                    record.message =
                        Some("Its cost could not be stored, so its reservation stays set aside.".into());
                    // Its flags are counted with the record that settles it once this process has ended.
                    record.flags.clear();
                }
            }
            record.settled_at = record.cost_usd.map(|_| at);
            record.entry(run.lineage.clone())
        };
        self.entry.store.settle(Settlement { id, lineage, reserved, cost, record: Some(Box::new(entry)) });
    }
}
