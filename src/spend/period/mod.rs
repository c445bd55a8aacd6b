//! Which daily and monthly budgets a run is under.

use crate::config::budget::Budget;
use crate::run::Run;
use crate::store::ledger::{Cap, Holder, Period};

/// The caps from the first `[[budget]]` for the run's owner, and the first for its root's profile. The root's is
/// used because an agent can name any profile for a child, and must not spend that profile's budget.
pub fn caps(budgets: &[Budget], run: &Run) -> Vec<Cap> {
    let profile = run.profiles.last().map_or("", String::as_str);
    let entries = [
        (Holder::Owner, run.owner.as_str(), budgets.iter().find(|budget| budget.is_for_owner(&run.owner))),
        (Holder::Profile, profile, budgets.iter().find(|budget| budget.is_for_profile(profile))),
    ];
    let mut caps = Vec::new();
    for (holder, name, budget) in entries {
        let Some(budget) = budget else { continue };
        for (period, amount) in [(Period::Day, budget.daily_usd), (Period::Month, budget.monthly_usd)] {
            caps.extend(amount.map(|amount| Cap { holder, name: name.to_owned(), period, amount }));
        }
    }
    caps
}

#[cfg(test)]
mod tests;
