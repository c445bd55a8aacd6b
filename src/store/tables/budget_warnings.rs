//! How far daily and monthly budgets are used, and the warnings about those that are nearly used up.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::clock::Timestamp;
use crate::base::money::{self, Money};
use crate::store::sql::{Row, params};
use crate::store::{Lock, Result, Tx};

const WARNING: &str = "id, account, period, budget, spent, at, run";

/// For the warnings and their notices.
pub fn lock() -> Lock {
    Lock::named("budget warnings")
}

/// A row of the ledger's `period_spend`.
pub struct PeriodSpend {
    /// `owner NAME` or `profile NAME`.
    pub account: String,
    /// `2030-01-31` or `2030-01`.
    pub period: String,
    pub spent: Money,
}

/// What the active runs of an owner under a profile have set aside.
pub struct OpenSpend {
    pub owner: String,
    pub profile: String,
    pub reserved: Money,
}

#[derive(Clone, Serialize, Deserialize, JsonSchema)]
pub struct BudgetWarning {
    pub id: String,
    #[serde(rename = "of")]
    pub account: String,
    pub period: String,
    #[serde(with = "money::exact")]
    #[schemars(with = "Money")]
    pub budget_usd: Money,
    #[serde(with = "money::exact")]
    #[schemars(with = "Money")]
    pub spent_usd: Money,
    pub at: Timestamp,
    /// The root run whose terminal shows it. None until a run is seen to spend from the budget.
    pub run: Option<String>,
}

impl BudgetWarning {
    fn from_row(row: &mut Row) -> Result<Self> {
        Ok(Self {
            id: row.take()?,
            account: row.take()?,
            period: row.take()?,
            budget_usd: row.take()?,
            spent_usd: row.take()?,
            at: row.take()?,
            run: row.take()?,
        })
    }
}

/// A warning that Slack or a webhook is still to be told.
pub struct BudgetNotice {
    pub warning: BudgetWarning,
    /// Attempts so far, including the current one.
    pub attempts: u32,
}

impl Tx<'_> {
    pub fn spend_in_periods(&mut self, [day, month]: &[String; 2]) -> Result<Vec<PeriodSpend>> {
        let sql = "SELECT account, period, spent FROM period_spend WHERE period IN (?1, ?2)";
        self.all(sql, params![day, month], |row| {
            Ok(PeriodSpend { account: row.take()?, period: row.take()?, spent: row.take()? })
        })
    }

    /// One row for each active root run.
    pub fn open_spend(&mut self) -> Result<Vec<OpenSpend>> {
        let sql = "SELECT owner, profile, reserved FROM runs WHERE ended_at IS NULL AND parent IS NULL";
        self.all(sql, &[], |row| {
            Ok(OpenSpend { owner: row.take()?, profile: row.take()?, reserved: row.take()? })
        })
    }

    pub fn budget_warnings_in(&mut self, [day, month]: &[String; 2]) -> Result<Vec<BudgetWarning>> {
        let sql = format!("SELECT {WARNING} FROM budget_warnings WHERE period IN (?1, ?2)");
        self.all(&sql, params![day, month], BudgetWarning::from_row)
    }

    pub fn budget_warnings_of(&mut self, run: &str) -> Result<Vec<BudgetWarning>> {
        let sql =
            format!("SELECT {WARNING} FROM budget_warnings WHERE run = ?1 ORDER BY at, period DESC, account");
        self.all(&sql, params![run], BudgetWarning::from_row)
    }

    /// Returns false, and does nothing, if another process was first.
    pub fn add_budget_warning(&mut self, warning: &BudgetWarning, destinations: &[String]) -> Result<bool> {
        let BudgetWarning { id, account, period, budget_usd, spent_usd, at, run } = warning;
        let sql = "INSERT INTO budget_warnings VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT DO NOTHING";
        if self.execute(sql, params![id, account, period, *budget_usd, *spent_usd, *at, *run])? == 0 {
            return Ok(false);
        }
        for destination in destinations {
            self.defer("INSERT INTO budget_notices VALUES (?1, ?2, 0, ?3)", params![id, destination, *at])?;
        }
        Ok(true)
    }

    /// Returns false if the warning has a run already.
    pub fn give_budget_warning(&mut self, id: &str, run: &str) -> Result<bool> {
        let sql = "UPDATE budget_warnings SET run = ?2 WHERE id = ?1 AND run IS NULL";
        Ok(self.execute(sql, params![id, run])? > 0)
    }

    pub fn forget_budget_warnings(&mut self, before: Timestamp) -> Result<()> {
        let sql =
            "DELETE FROM budget_notices WHERE warning IN (SELECT id FROM budget_warnings WHERE at < ?1)";
        self.defer(sql, params![before])?;
        self.defer("DELETE FROM budget_warnings WHERE at < ?1", params![before])
    }

    /// The notice that has been due the longest.
    pub fn due_budget_notice(&mut self, destination: &str) -> Result<Option<BudgetNotice>> {
        let sql = format!(
            "SELECT {WARNING}, attempts + 1 FROM budget_notices JOIN budget_warnings ON id = warning
             WHERE destination = ?1 AND due_at <= ?2 ORDER BY due_at, period DESC, account LIMIT 1"
        );
        self.first(&sql, params![destination, Timestamp::now()], |row| {
            Ok(BudgetNotice { warning: BudgetWarning::from_row(row)?, attempts: row.take()? })
        })
    }

    pub fn postpone_budget_notice(
        &mut self,
        notice: &BudgetNotice,
        destination: &str,
        due: Timestamp,
    ) -> Result<()> {
        let sql =
            "UPDATE budget_notices SET attempts = ?3, due_at = ?4 WHERE warning = ?1 AND destination = ?2";
        self.defer(sql, params![notice.warning.id, destination, notice.attempts, due])
    }

    pub fn remove_budget_notice(&mut self, notice: &BudgetNotice, destination: &str) -> Result<()> {
        let sql = "DELETE FROM budget_notices WHERE warning = ?1 AND destination = ?2";
        self.defer(sql, params![notice.warning.id, destination])
    }
}
