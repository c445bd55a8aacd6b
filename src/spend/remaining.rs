//! What a run can still spend, and which of the budgets that it is under sets that amount.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::period;
use crate::base::money::Money;
use crate::config::budget::Budget;
use crate::run::Run;
use crate::run::status::{self, RunStatus, State};
use crate::store::ledger::{Cap, Period};
use crate::store::{Result, Tx};

/// A run as `runs show` gives it.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct RunDetails {
    #[serde(flatten)]
    pub status: RunStatus,
    /// None once the run has ended.
    #[serde(flatten)]
    pub remaining: Option<Remaining>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Remaining {
    /// Neither spent nor reserved.
    pub remaining_usd: Money,
    pub limited_by: Limit,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Limit {
    kind: Kind,
    /// A run's id, `owner NAME` or `profile NAME`.
    of: String,
    budget_usd: Money,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "LimitKind")]
enum Kind {
    Own,
    /// Or a further ancestor's.
    Parent,
    Daily,
    Monthly,
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, of, budget_usd } = self;
        match kind {
            Kind::Own => write!(f, "its own budget"),
            Kind::Parent => write!(f, "the {budget_usd} budget of parent {of}"),
            Kind::Daily => write!(f, "the {budget_usd} daily budget of {of}"),
            Kind::Monthly => write!(f, "the {budget_usd} monthly budget of {of}"),
        }
    }
}

pub fn details(tx: &mut Tx<'_>, id: &str, budgets: &[Budget]) -> Result<Option<RunDetails>> {
    let Some(status) = status::show(tx, id)? else { return Ok(None) };
    let run = if status.state == State::Active { Run::load(tx, id)? } else { None };
    let remaining = run.map(|run| remaining(tx, &run, budgets)).transpose()?.flatten();
    Ok(Some(RunDetails { status, remaining }))
}

fn remaining(tx: &mut Tx<'_>, run: &Run, budgets: &[Budget]) -> Result<Option<Remaining>> {
    let all = tx.budgets(&run.lineage, &period::caps(budgets, run))?;
    // In a tie the outermost is named, since raising an inner one would not help.
    Ok(all.into_iter().rev().min_by_key(|one| one.room.free).map(|least| {
        let kind = match least.cap {
            Some(Cap { period: Period::Day, .. }) => Kind::Daily,
            Some(Cap { period: Period::Month, .. }) => Kind::Monthly,
            None if least.run == run.id => Kind::Own,
            None => Kind::Parent,
        };
        let limited_by = Limit { kind, of: least.run, budget_usd: least.budget };
        Remaining { remaining_usd: least.room.free, limited_by }
    }))
}
