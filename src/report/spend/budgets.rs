//! What is left of each daily and monthly budget, read from the ledger.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::base::clock::Timestamp;
use crate::base::money::{self, Money};
use crate::config::Config;
use crate::store::ledger::Period;
use crate::store::{Result, Tx};

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "BudgetKind")]
pub enum Kind {
    Daily,
    Monthly,
}

impl Kind {
    pub fn of_period(period: &str) -> Self {
        if period.len() == "2030-01".len() { Self::Monthly } else { Self::Daily }
    }
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Budget")]
pub struct BudgetUse {
    pub kind: Kind,
    /// `owner NAME` or `profile NAME`.
    pub of: String,
    /// `2030-01-31` or `2030-01`.
    pub period: String,
    #[serde(with = "money::exact")]
    #[schemars(with = "Money")]
    pub budget_usd: Money,
    #[serde(with = "money::exact")]
    #[schemars(with = "Money")]
    pub spent_usd: Money,
    #[serde(with = "money::exact")]
    #[schemars(with = "Money")]
    pub reserved_usd: Money,
    /// Neither spent nor reserved.
    #[serde(with = "money::exact")]
    #[schemars(with = "Money")]
    pub remaining_usd: Money,
}

/// The budgets of every profile, and of each owner who is named in the config, is active or has spent this month.
/// With an `owner`, only theirs.
pub fn list(tx: &mut Tx<'_>, config: &Config, owner: Option<&str>) -> Result<Vec<BudgetUse>> {
    if config.budgets.is_empty() {
        return Ok(Vec::new());
    }
    let periods = current_periods();
    let spent: BTreeMap<_, _> = tx
        .spend_in_periods(&periods)?
        .into_iter()
        .map(|row| ((row.account, row.period), row.spent))
        .collect();
    let mut reserved = BTreeMap::<_, Money>::new();
    for open in tx.open_spend()? {
        for account in accounts_of(&open.owner, &open.profile) {
            *reserved.entry(account).or_default() += open.reserved;
        }
    }
    let accounts = match owner {
        Some(owner) => [format!("owner {owner}")].into(),
        None => with_named(spent.keys().map(|(account, _)| account).chain(reserved.keys()), config),
    };
    let mut budgets = Vec::new();
    for (of, period) in accounts.iter().flat_map(|of| periods.iter().map(move |period| (of, period))) {
        let Some(budget_usd) = amount(config, of, period) else { continue };
        let (of, period) = (of.clone(), period.clone());
        let spent_usd = spent.get(&(of.clone(), period.clone())).copied().unwrap_or_default();
        let reserved_usd = reserved.get(&of).copied().unwrap_or_default();
        let (kind, remaining_usd) = (Kind::of_period(&period), budget_usd - spent_usd - reserved_usd);
        budgets.push(BudgetUse { kind, of, period, budget_usd, spent_usd, reserved_usd, remaining_usd });
    }
    Ok(budgets)
}

fn with_named<'a>(seen: impl Iterator<Item = &'a String>, config: &Config) -> BTreeSet<String> {
    let mut accounts: BTreeSet<_> = seen.cloned().collect();
    // The config has its owners in lower case.
    let known: BTreeSet<_> = accounts.iter().map(|account| account.to_lowercase()).collect();
    let owners = config.budgets.iter().flat_map(|budget| budget.named_owners());
    accounts.extend(owners.map(|owner| format!("owner {owner}")).filter(|account| !known.contains(account)));
    accounts.extend(config.profiles.keys().map(|profile| format!("profile {profile}")));
    accounts
}

/// The ledger's accounts for a root run.
pub(super) fn accounts_of(owner: &str, profile: &str) -> [String; 2] {
    [format!("owner {owner}"), format!("profile {profile}")]
}

/// Today and this month.
pub(super) fn current_periods() -> [String; 2] {
    let now = Timestamp::now();
    [Period::Day, Period::Month].map(|period| period.at(now))
}

/// What the first `[[budget]]` for an account allows in a period.
pub(super) fn amount(config: &Config, account: &str, period: &str) -> Option<Money> {
    let (kind, name) = account.split_once(' ')?;
    let mut budgets = config.budgets.iter();
    let budget =
        budgets.find(|it| if kind == "owner" { it.is_for_owner(name) } else { it.is_for_profile(name) })?;
    match Kind::of_period(period) {
        Kind::Daily => budget.daily_usd,
        Kind::Monthly => budget.monthly_usd,
    }
}
