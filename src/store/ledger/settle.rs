//! Closing a reservation, and booking what the call cost.

use std::sync::Arc;

use serde_json::Value;

use super::period::Period;
use crate::base::clock::Timestamp;
use crate::base::money::Money;
use crate::store::chain::Entry;
use crate::store::job::Operation;
use crate::store::key::StoreKey;
use crate::store::postgres::{Call, seal_records};
use crate::store::sql::{Dialect, Row, columns, params};
use crate::store::{Lock, Result, Store, Tx};

/// The end of a call, by the process that made it. A call that is still in a queue leaves that.
pub struct Settlement {
    pub id: String,
    pub lineage: Arc<[String]>,
    pub reserved: Money,
    pub cost: Money,
    /// Makes the record that is committed with it, given when the cost is booked. None for a call that was never sent.
    pub record: Option<Box<dyn Fn(Closing, Timestamp) -> Entry + Send>>,
}

#[derive(Clone, Copy)]
pub enum Closing {
    Settled,
    /// Its process was cut off for so long that another charged the reservation in full. That charge stands, and what
    /// the provider billed beyond it is added.
    ChargedBefore,
    /// The store kept refusing the settlement.
    GivenUp,
}

impl Store {
    /// It outlasts an outage, as [`Store::persist`] does.
    #[track_caller]
    pub fn settle(&self, settlement: Settlement) {
        self.queue(Lock::root_of(&settlement.lineage), settlement);
    }
}

impl Settlement {
    fn entry(&self, closing: Closing, at: Timestamp) -> Option<Entry> {
        self.record.as_ref().map(|make| make(closing, at))
    }
}

impl Operation for Settlement {
    type Output = ();
    /// If it is lost, the reservation is charged in full, as after any crash.
    const NEEDS_SYNC: bool = false;

    fn run(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        let now = Timestamp::now();
        let closing = if let Some(released) = tx.remove_reservation(&self.id)? {
            tx.book(&self.lineage, released, self.cost, now)?;
            Closing::Settled
        } else {
            tx.leave_queue(&self.id)?;
            if self.cost > self.reserved {
                tx.book(&self.lineage, Money::ZERO, self.cost - self.reserved, now)?;
            }
            Closing::ChargedBefore
        };
        tx.entries.extend(self.entry(closing, now));
        Ok(())
    }

    fn call(&self, key: &StoreKey, _: &str) -> Result<Option<Call>> {
        let now = Timestamp::now();
        let sealed =
            self.entry(Closing::Settled, now).map(|entry| seal_records(key, &[&entry])).transpose()?;
        let (sql, [day, month]) =
            ("tollgate_settle(?1, string_to_array(?2, ' '), ?3, ARRAY[?4, ?5], ?6)", Period::both(now));
        let mut call =
            Call::new(sql, params![self.id, self.lineage.join(" "), self.cost, day, month, sealed]);
        (call.logs, call.root) = (sealed.is_some(), self.lineage.last().cloned());
        Ok(Some(call))
    }

    fn output(&mut self, answer: Value) -> Result<Option<()>> {
        let was_open: bool = serde_json::from_value(answer)?;
        Ok((was_open || self.record.is_none()).then_some(()))
    }

    fn given_up(&self) -> Option<Entry> {
        self.entry(Closing::GivenUp, Timestamp::now())
    }
}

columns! {
    pub struct OpenReservation {
        pub run: String,
        pub amount: Money,
        /// The audit record to write should nobody be left to settle it.
        pub record: String,
    }
}

impl Tx<'_> {
    pub fn reservation(&mut self, id: &str) -> Result<Option<OpenReservation>> {
        Ok(self.select("FROM reservations WHERE id = ?1", params![id])?.pop())
    }

    /// Returns its amount, which must then be released by [`Self::book`].
    pub fn remove_reservation(&mut self, id: &str) -> Result<Option<Money>> {
        let sql = "SELECT amount FROM reservations WHERE id = ?1";
        let Some(amount) = self.value(sql, params![id])? else { return Ok(None) };
        self.defer("DELETE FROM reservations WHERE id = ?1", params![id]).map(|()| Some(amount))
    }

    /// Releases what was reserved, charges the cost, and wakes the calls that wait for that money. It locks the
    /// accounts, which other runs need, so it should be a write's last statement.
    pub fn book(&mut self, lineage: &[String], released: Money, cost: Money, at: Timestamp) -> Result<()> {
        if self.database.dialect() == Dialect::Postgres {
            let (sql, [day, month]) =
                ("SELECT tollgate_book(string_to_array(?1, ' '), ?2, ?3, ARRAY[?4, ?5])", Period::both(at));
            return self.defer(sql, params![lineage.join(" "), released, cost, day, month]);
        }
        if let Some(root) = lineage.last().filter(|_| cost > Money::ZERO) {
            self.charge_accounts(root, cost, at)?;
        }
        // The sums stop at the largest amount, as those of `Money` do: a provider may report any usage.
        let sql = "UPDATE runs SET reserved = reserved - ?2,
                       spent = CASE WHEN spent < ?5 - ?3 THEN spent + ?3 ELSE ?5 END,
                       overrun = CASE WHEN overrun < ?5 - ?4 THEN overrun + ?4 ELSE ?5 END
                   WHERE id = ?1";
        let overrun = cost - released;
        lineage
            .iter()
            .try_for_each(|run| self.defer(sql, params![run, released, cost, overrun, Money::MAX]))?;
        self.wake_queues_of(lineage)
    }

    /// Keeps a reservation open, beyond this process, for a job that the provider runs in the background.
    pub fn hand_to_job(&mut self, id: &str, job: &str) -> Result<()> {
        self.defer("UPDATE reservations SET process = NULL, job = ?2 WHERE id = ?1", params![id, job])
    }

    /// The id of the reservation of a background job in this tree of runs.
    pub fn reservation_of_job(&mut self, root: &str, job: &str) -> Result<Option<String>> {
        let sql = "SELECT reservations.id FROM reservations JOIN runs ON runs.id = run WHERE job = ?1 AND root = ?2";
        self.first(sql, params![job, root], Row::take)
    }
}
