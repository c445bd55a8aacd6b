//! The warning that a daily or monthly budget is nearly used up. It is a row in the store, so there is one for each
//! budget and period however many processes notice.

use super::budgets::{self, Kind, accounts_of};
use super::{DAY, before};
use crate::audit::name_of;
use crate::base::clock::Timestamp;
use crate::base::crypto::new_id;
use crate::base::money::Money;
use crate::config::Config;
pub use crate::store::tables::budget_warnings::BudgetWarning as Warning;
use crate::store::tables::budget_warnings::{self, PeriodSpend};
use crate::store::{Result, Store};

pub const PERCENT: i128 = 80;
/// Longer than any month.
const KEPT_DAYS: u32 = 40;

/// A root run that has just spent something.
pub struct Spender {
    pub run: String,
    pub owner: String,
    pub profile: String,
}

/// Which budgets a process answers for.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// Under `tollgate run`, whose config need not be that of other runs.
    OfSpenders,
    All,
}

/// Stores the warnings that are due, with their notices, and returns those that this call was the one to store. Each
/// goes to the terminal of the first of `spenders` that is under its budget.
pub async fn raise(
    store: &Store,
    config: &Config,
    spenders: &[Spender],
    reach: Reach,
) -> Result<Vec<Warning>> {
    let periods = budgets::current_periods();
    let reading =
        store.read(move |tx| Ok((tx.spend_in_periods(&periods)?, tx.budget_warnings_in(&periods)?)));
    let (spend, earlier) = reading.await?;
    let (mut new, mut given) = (Vec::new(), Vec::new());
    for PeriodSpend { account, period, spent } in spend {
        let Some(budget) = budgets::amount(config, &account, &period).filter(|it| is_near(spent, *it)) else {
            continue;
        };
        let spender = spenders.iter().find(|it| accounts_of(&it.owner, &it.profile).contains(&account));
        let run = spender.map(|spender| spender.run.clone());
        // A budget that was raised since its warning can pass the mark again.
        let covers =
            |it: &&Warning| it.account == account && it.period == period && is_near(it.spent_usd, budget);
        match earlier.iter().find(covers) {
            Some(warning) if warning.run.is_none() && run.is_some() => {
                given.push(Warning { run, ..warning.clone() })
            }
            None if run.is_some() || reach == Reach::All => {
                let (id, at) = (new_id("warn"), Timestamp::now());
                new.push(Warning { id, account, period, budget_usd: budget, spent_usd: spent, at, run });
            }
            _ => {}
        }
    }
    if new.is_empty() && given.is_empty() {
        return Ok(new);
    }
    new.sort_by_key(|warning| (Kind::of_period(&warning.period) == Kind::Monthly, warning.account.clone()));
    let destinations = config.approvals.destinations();
    let writing = store.write(budget_warnings::lock(), move |tx| {
        tx.forget_budget_warnings(before(Timestamp::now(), KEPT_DAYS * DAY))?;
        let mut own = Vec::new();
        for warning in new {
            own.extend(tx.add_budget_warning(&warning, &destinations)?.then_some(warning));
        }
        for warning in given {
            let is_given = tx.give_budget_warning(&warning.id, warning.run.as_deref().unwrap_or_default())?;
            // A gateway has logged it already, and the run's launcher fetches it.
            own.extend((is_given && reach == Reach::OfSpenders).then_some(warning));
        }
        Ok(own)
    });
    writing.await
}

fn is_near(spent: Money, budget: Money) -> bool {
    i128::from(spent.nanos()) * 100 >= i128::from(budget.nanos()) * PERCENT
}

/// A sentence without its capital and its full stop.
pub fn describe(Warning { account, period, budget_usd, spent_usd, .. }: &Warning) -> String {
    let kind = Kind::of_period(period);
    let renewal = if kind == Kind::Daily { "at midnight UTC" } else { "on the first of the month, UTC" };
    format!(
        "the {} budget of {account} has passed {PERCENT}%: {spent_usd} of {budget_usd} is spent, and it starts again {renewal}",
        name_of(&kind)
    )
}
