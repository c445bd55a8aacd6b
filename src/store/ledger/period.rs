//! The daily and monthly budgets of owners and profiles, which all their runs share.
//!
//! A cost belongs to the period in which it is settled. An open reservation counts against whichever period it is
//! now, so a call that spans midnight has room in both.

use super::share::Room;
use crate::base::clock::Timestamp;
use crate::base::money::Money;
use crate::store::sql::params;
use crate::store::{Result, Tx};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Period {
    Day,
    Month,
}

impl Period {
    /// In UTC: the start of the time as RFC 3339 writes it.
    pub fn at(self, time: Timestamp) -> String {
        time.to_string().chars().take(if self == Self::Day { 10 } else { 7 }).collect()
    }

    /// The day and the month.
    pub(super) fn both(time: Timestamp) -> [String; 2] {
        [Self::Day.at(time), Self::Month.at(time)]
    }
}

/// Whose account it is: that of a root run's owner, or of its profile.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Holder {
    Owner,
    Profile,
}

impl Holder {
    /// Also a column of `runs`.
    fn word(self) -> &'static str {
        if self == Self::Owner { "owner" } else { "profile" }
    }
}

/// One budget that a run is under.
#[derive(Clone, Debug, PartialEq)]
pub struct Cap {
    pub holder: Holder,
    pub name: String,
    pub period: Period,
    pub amount: Money,
}

impl Cap {
    pub fn account(&self) -> String {
        format!("{} {}", self.holder.word(), self.name)
    }

    /// Its adjective, when it starts again, and its key in the config.
    pub fn words(&self) -> [&'static str; 3] {
        match self.period {
            Period::Day => ["daily", "at midnight UTC", "daily_usd"],
            Period::Month => ["monthly", "on the first of the month, UTC", "monthly_usd"],
        }
    }
}

impl Tx<'_> {
    pub fn room_under(&mut self, cap: &Cap) -> Result<Room> {
        // CROSS JOIN has SQLite start from the few open reservations, not from all the runs that there ever were.
        let sql = format!(
            "SELECT COALESCE((SELECT spent FROM period_spend WHERE account = ?1 AND period = ?2), 0),
                    CAST(COALESCE(SUM(amount), 0) AS BIGINT)
             FROM reservations CROSS JOIN runs CROSS JOIN runs AS top
             WHERE runs.id = reservations.run AND top.id = runs.root AND top.{} = ?3",
            cap.holder.word()
        );
        let (account, period) = (cap.account(), cap.period.at(Timestamp::now()));
        let found =
            self.first(&sql, params![account, period, cap.name], |row| Ok((row.take()?, row.take()?)))?;
        let (spent, reserved) = found.unwrap_or_default();
        Ok(Room::of(cap.amount, spent, reserved))
    }

    /// Spend is recorded even with no budget, so that a budget added later counts what was spent before.
    pub(super) fn charge_accounts(&mut self, root: &str, cost: Money, at: Timestamp) -> Result<()> {
        // Spelt out, since SQLite would make a temporary table for a join of two lists.
        let sql = "INSERT INTO period_spend
                   SELECT 'owner ' || owner, ?2, ?4 FROM runs WHERE id = ?1
                   UNION ALL SELECT 'owner ' || owner, ?3, ?4 FROM runs WHERE id = ?1
                   UNION ALL SELECT 'profile ' || profile, ?2, ?4 FROM runs WHERE id = ?1
                   UNION ALL SELECT 'profile ' || profile, ?3, ?4 FROM runs WHERE id = ?1
                   ON CONFLICT (account, period) DO UPDATE
                   SET spent = CASE WHEN period_spend.spent < ?5 - ?4 THEN period_spend.spent + ?4 ELSE ?5 END";
        let [day, month] = Period::both(at);
        self.defer(sql, params![root, day, month, cost, Money::MAX])
    }

    /// The clock cannot be moved, so a test puts the books back in time.
    #[cfg(test)]
    pub fn rename_period(&mut self, from: &str, to: &str) -> Result<()> {
        self.defer("UPDATE period_spend SET period = ?2 WHERE period = ?1", params![from, to])
    }
}
