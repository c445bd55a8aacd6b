//! A run as `runs list` and `run --report` give it.

use std::collections::{BTreeMap, HashMap};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{EndReason, description};
use crate::audit::tally;
use crate::base::clock::Timestamp;
use crate::base::money::Money;
use crate::store::tables::run_search::{ListedRun, RunFact};
pub use crate::store::tables::run_search::{RunFilter, Sort, State};
use crate::store::{Result, Tx};

/// Amounts and counts include the run's descendants.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "Run")]
pub struct RunStatus {
    pub id: String,
    pub state: State,
    pub end_reason: Option<EndReason>,
    pub parent: Option<String>,
    pub profile: String,
    pub owner: String,
    /// The directory that its agent worked in.
    #[serde(default)]
    pub project: Option<String>,
    /// The program alone.
    pub command: Option<String>,
    /// With its arguments, masked.
    #[serde(default)]
    pub command_line: Option<String>,
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
    /// Whether the policy's verdicts were only recorded.
    pub observed: bool,
    /// Whether the agent was isolated and its project had a checkpoint. An older gateway does not say.
    #[serde(default)]
    pub contained: bool,
    pub created_at: Timestamp,
    pub deadline: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub budget_usd: Money,
    pub spent_usd: Money,
    pub reserved_usd: Money,
    pub overrun_usd: Money,
    /// What calls on a subscription would have cost. It is part of `spent_usd` only under a budget that was set.
    pub notional_usd: Money,
    pub requests: u64,
    pub model_calls: u64,
    /// By reason code.
    pub refusals: BTreeMap<String, u64>,
    /// How many calls carry each audit flag.
    pub flagged: BTreeMap<String, u64>,
    pub marks: Vec<String>,
}

pub fn show(tx: &mut Tx<'_>, id: &str) -> Result<Option<RunStatus>> {
    Ok(list(tx, &RunFilter { id: Some(id.to_owned()), limit: 1, ..RunFilter::default() })?.pop())
}

pub fn list(tx: &mut Tx<'_>, filter: &RunFilter) -> Result<Vec<RunStatus>> {
    let rows = tx.find_runs(filter)?;
    let mut facts = HashMap::<_, Vec<_>>::new();
    for (run, fact) in tx.run_facts(&rows.iter().map(|row| row.id.as_str()).collect::<Vec<_>>())? {
        facts.entry(run).or_default().push(fact);
    }
    let status = |row: ListedRun| {
        let mut status = from_row(tx, row)?;
        facts.remove(&status.id).into_iter().flatten().for_each(|fact| status.add(fact));
        status.marks.sort();
        Ok(status)
    };
    rows.into_iter().map(status).collect()
}

fn from_row(tx: &Tx<'_>, row: ListedRun) -> Result<RunStatus> {
    Ok(RunStatus {
        command_line: row.sealed_command_line.and_then(|it| description::open_command_line(tx, &row.id, it)),
        id: row.id,
        state: if row.ended_at.is_some() { State::Ended } else { State::Active },
        end_reason: serde_json::from_value(row.end_reason.into())?,
        ended_at: row.ended_at,
        parent: row.parent,
        profile: row.profile,
        owner: row.owner,
        project: row.project,
        command: row.command,
        labels: BTreeMap::new(),
        observed: row.observed,
        contained: row.contained,
        created_at: row.created_at,
        deadline: row.deadline,
        budget_usd: row.budget,
        spent_usd: row.spent,
        reserved_usd: row.reserved,
        overrun_usd: row.overrun,
        notional_usd: Money::ZERO,
        requests: 0,
        model_calls: 0,
        refusals: BTreeMap::new(),
        flagged: BTreeMap::new(),
        marks: Vec::new(),
    })
}

impl RunStatus {
    fn add(&mut self, fact: RunFact) {
        match fact {
            RunFact::Label(key, value) => drop(self.labels.insert(key, value)),
            RunFact::Mark(mark) => self.marks.push(mark),
            RunFact::Tally(name, amount) => {
                let count = amount.try_into().unwrap_or(0);
                if let Some(code) = name.strip_prefix(tally::REFUSED) {
                    self.refusals.insert(code.to_owned(), count);
                } else if let Some(flag) = name.strip_prefix(tally::FLAGGED) {
                    self.flagged.insert(flag.to_owned(), count);
                } else if name == tally::NOTIONAL {
                    self.notional_usd = Money::from_nanos(amount);
                } else if name == tally::REQUESTS {
                    self.requests = count;
                } else if name == tally::MODEL_CALLS {
                    self.model_calls = count;
                }
            }
        }
    }
}
