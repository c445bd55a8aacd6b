//! The budgets that a run spends from, and raising one.

use super::period::Cap;
use super::share::Room;
use crate::base::money::Money;
use crate::store::sql::{Row, params};
use crate::store::{Result, StoreError, Tx};

/// One budget; or the one with the least left, among those of a run, its ancestors and its periods.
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

impl Tightest {
    pub fn of(budgets: &[Self]) -> Result<Self> {
        let tightest = budgets.iter().min_by_key(|one| one.room.unspent);
        let mut tightest = tightest.ok_or_else(|| StoreError::new("a run has vanished"))?.clone();
        tightest.room.free = budgets.iter().map(|one| one.room.free).min().unwrap_or_default();
        Ok(tightest)
    }
}

impl Tx<'_> {
    /// The budgets of the runs in `lineage` that have their own, innermost first, then the daily and monthly ones.
    pub fn budgets(&mut self, lineage: &[String], caps: &[Cap]) -> Result<Vec<Tightest>> {
        let mut all = Vec::new();
        for id in lineage {
            let sql = "SELECT budget, spent, reserved, first_budget FROM runs WHERE id = ?1 AND first_budget IS NOT NULL";
            all.extend(self.first(sql, params![id], |row| {
                let budget = row.take()?;
                let room = Room::of(budget, row.take()?, row.take()?);
                Ok(Tightest { run: id.clone(), cap: None, budget, first_budget: row.take()?, room })
            })?);
        }
        for cap in caps {
            let (budget, room) = (cap.amount, self.room_under(cap)?);
            all.push(Tightest {
                run: cap.account(),
                cap: Some(cap.clone()),
                budget,
                first_budget: budget,
                room,
            });
        }
        Ok(all)
    }

    /// Sets the budget of a run, and of the descendants that share it.
    pub fn set_budget(&mut self, root: &str, run: &str, budget: Money) -> Result<()> {
        let mut sharing = vec![run.to_owned()];
        while let Some(run) = sharing.pop() {
            self.defer("UPDATE runs SET budget = ?2 WHERE id = ?1", params![run, budget])?;
            let sql = "SELECT id FROM runs WHERE root = ?1 AND parent = ?2 AND first_budget IS NULL";
            sharing.extend(self.all(sql, params![root, run], Row::take::<String>)?);
        }
        self.wake_queue(run)
    }

    /// What has been added to a run under an idempotency key. It is one of the run's tallies, and is kept as long.
    pub fn added_under(&mut self, run: &str, key: &str) -> Result<Option<Money>> {
        self.value("SELECT count FROM tallies WHERE run = ?1 AND name = 'top-up ' || ?2", params![run, key])
    }

    pub fn note_added_under(&mut self, run: &str, key: &str, amount: Money) -> Result<()> {
        self.defer("INSERT INTO tallies VALUES (?1, 'top-up ' || ?2, ?3)", params![run, key, amount])
    }
}
