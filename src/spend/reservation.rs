//! Waiting for a reservation, and holding one.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::ledger::{self, Claim, Tightest};
use super::period::Cap;
use super::queue;
use super::share::{Need, Share, WaitPhase};
use crate::audit::Record;
use crate::base::crypto::new_id;
use crate::base::money::Money;
use crate::base::refusal::Refusal;
use crate::run::Run;
use crate::store::{Store, Tx};

/// See [`WaitPhase`].
const EARLY_WAIT: Duration = Duration::from_secs(10);
/// The longest total wait.
const MAX_WAIT: Duration = Duration::from_secs(300);
/// Waiters are woken when they reach the head of the queue. They also poll, to move on to the next wait phase.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Proof that a call's worst case is committed against the budget. Dropped unsettled, it is given back.
pub struct Reservation {
    pub amount: Money,
    entry: LedgerEntry,
}

/// An id in the ledger: first a queue entry, then a reservation. It cleans up after a caller that
/// is cancelled at any point, since the store runs this process's writes in order.
struct LedgerEntry {
    store: Store,
    id: String,
    run: Arc<Run>,
    is_open: bool,
}

impl Drop for LedgerEntry {
    fn drop(&mut self) {
        if self.is_open {
            let id = std::mem::take(&mut self.id);
            self.store.persist(move |tx| {
                queue::leave(tx, &id)?;
                ledger::settle(tx, &id, Some(Money::ZERO), &mut Record::default()).map(drop)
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
    let mut entry = LedgerEntry { store: store.clone(), id: new_id("rsv"), run: run.clone(), is_open: true };
    let record: Arc<str> = serde_json::to_string(record).unwrap_or_default().into();
    let mut wakeups = store.subscribe(&entry.id);
    loop {
        let phase = match since.elapsed() {
            waited if waited < EARLY_WAIT => WaitPhase::Early,
            waited if waited < MAX_WAIT => WaitPhase::Late,
            _ => WaitPhase::TimedOut,
        };
        let (id, caller, caps, record) = (entry.id.clone(), run.clone(), caps.clone(), record.clone());
        let claimed = store.write(move |tx| {
            let claim =
                Claim { id: &id, lineage: &caller.lineage, caps: &caps, need, phase, record: &record };
            crate::run::is_active(tx, &caller.id)?.then(|| ledger::claim(tx, &claim)).transpose()
        });
        let (share, tightest) = claimed.await?.ok_or_else(|| run.ended_refusal())?;
        entry.is_open = matches!(share, Share::Grant(_) | Share::Wait);
        match share {
            Share::Grant(amount) => return Ok(Admission::Reserved(Reservation { amount, entry })),
            Share::Count => return Ok(Admission::Count),
            Share::Refuse => return Ok(Admission::Refused(tightest)),
            Share::Wait => tokio::select! {
                _ = tokio::time::timeout(POLL_INTERVAL, wakeups.changed()) => {}
                () = run.ended() => return Err(run.ended_refusal()),
            },
        }
    }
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
    pub fn close(mut self, charge: Charge, record: Record) {
        self.entry.is_open = false;
        let (id, lineage) = (std::mem::take(&mut self.entry.id), self.entry.run.lineage.clone());
        let amount = self.amount;
        let record = Arc::new(record);
        let (unsettled, runs) = (record.clone(), lineage.clone());
        let fallback = move || {
            let message = Some("Its cost could not be stored, so its reservation stays set aside.".into());
            // Its flags are counted with the record that settles it once this process has ended.
            Some(Record { message, flags: Vec::new(), ..Record::clone(&unsettled) }.entry(runs))
        };
        let settle = move |tx: &mut Tx<'_>| {
            let mut record = Record::clone(&record);
            match &charge {
                Charge::Exactly(cost) => {
                    if !ledger::settle(tx, &id, Some(*cost), &mut record)? {
                        ledger::add_overrun(tx, &lineage, *cost - amount, &mut record)?;
                    }
                }
                Charge::Estimated => drop(ledger::settle(tx, &id, None, &mut record)?),
                Charge::Later(job) => {
                    // Its flags are counted once, with the record that settles it.
                    record.flags.clear();
                    ledger::defer(tx, &id, job)?;
                }
            }
            tx.log(record.entry(lineage.clone()));
            Ok(())
        };
        self.entry.store.persist_or_log(settle, fallback);
    }
}
