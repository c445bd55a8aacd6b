//! The daily and monthly budgets of owners and profiles, which all their runs share.
//!
//! A cost belongs to the period in which it is settled. An open reservation counts against whichever period it is
//! now, so a call that spans midnight has room in both.

use super::share::Room;
use crate::base::clock::Timestamp;
use crate::base::money::Money;
use crate::config::budget::Budget;
use crate::run::Run;
use crate::store::sql::params;
use crate::store::{Result, Tx};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Period {
    Day,
    Month,
}

impl Period {
    /// In UTC: the start of the time as RFC 3339 writes it.
    pub(super) fn at(self, time: Timestamp) -> String {
        time.to_string().chars().take(if self == Self::Day { 10 } else { 7 }).collect()
    }
}

/// One budget that a run is under.
#[derive(Clone, Debug, PartialEq)]
pub struct Cap {
    /// The column of `runs` that says whose it is: `owner` or `profile`.
    column: &'static str,
    name: String,
    pub(super) period: Period,
    pub amount: Money,
}

/// The caps from the first `[[budget]]` for the run's owner, and the first for its root's profile. The root's is
/// used because an agent can name any profile for a child, and must not spend that profile's budget.
pub fn caps(budgets: &[Budget], run: &Run) -> Vec<Cap> {
    let profile = run.profiles.last().map_or("", String::as_str);
    let entries = [
        ("owner", run.owner.as_str(), budgets.iter().find(|budget| budget.is_for_owner(&run.owner))),
        ("profile", profile, budgets.iter().find(|budget| budget.is_for_profile(profile))),
    ];
    let mut caps = Vec::new();
    for (column, name, budget) in entries {
        let Some(budget) = budget else { continue };
        for (period, amount) in [(Period::Day, budget.daily_usd), (Period::Month, budget.monthly_usd)] {
            caps.extend(amount.map(|amount| Cap { column, name: name.to_owned(), period, amount }));
        }
    }
    caps
}

impl Cap {
    pub fn account(&self) -> String {
        format!("{} {}", self.column, self.name)
    }

    /// Its adjective, when it starts again, and its key in the config.
    pub fn words(&self) -> [&'static str; 3] {
        match self.period {
            Period::Day => ["daily", "at midnight UTC", "daily_usd"],
            Period::Month => ["monthly", "on the first of the month, UTC", "monthly_usd"],
        }
    }

    pub(super) fn room(&self, tx: &mut Tx<'_>) -> Result<Room> {
        // CROSS JOIN has SQLite start from the few open reservations, not from all the runs that there ever were.
        let sql = format!(
            "SELECT COALESCE((SELECT spent FROM period_spend WHERE account = ?1 AND period = ?2), 0),
                    CAST(COALESCE(SUM(amount), 0) AS BIGINT)
             FROM reservations CROSS JOIN runs CROSS JOIN runs AS top
             WHERE runs.id = reservations.run AND top.id = runs.root AND top.{} = ?3",
            self.column
        );
        let (account, period) = (self.account(), self.period.at(Timestamp::now()));
        let found =
            tx.first(&sql, params![account, period, self.name], |row| Ok((row.take()?, row.take()?)))?;
        let (spent, reserved): (Money, Money) = found.unwrap_or_default();
        Ok(Room { free: self.amount - spent - reserved, unspent: self.amount - spent })
    }
}

/// Spend is recorded even with no budget, so that a budget added later counts what was spent before.
pub(super) fn charge(tx: &mut Tx<'_>, lineage: &[String], cost: Money) -> Result<()> {
    let Some(root) = lineage.last().filter(|_| cost > Money::ZERO) else { return Ok(()) };
    // Spelt out, since SQLite would make a temporary table for a join of two lists.
    let sql = "INSERT INTO period_spend
               SELECT 'owner ' || owner, ?2, ?4 FROM runs WHERE id = ?1
               UNION ALL SELECT 'owner ' || owner, ?3, ?4 FROM runs WHERE id = ?1
               UNION ALL SELECT 'profile ' || profile, ?2, ?4 FROM runs WHERE id = ?1
               UNION ALL SELECT 'profile ' || profile, ?3, ?4 FROM runs WHERE id = ?1
               ON CONFLICT (account, period) DO UPDATE
               SET spent = CASE WHEN period_spend.spent < ?5 - ?4 THEN period_spend.spent + ?4 ELSE ?5 END";
    let now = Timestamp::now();
    tx.database.defer(sql, params![root, Period::Day.at(now), Period::Month.at(now), cost, Money::MAX])
}

#[cfg(test)]
mod tests;
