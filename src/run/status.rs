//! A run as `runs list` and `run --report` give it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{EndReason, marks};
use crate::audit::tally;
use crate::base::clock::Timestamp;
use crate::base::money::Money;
use crate::store::sql::{Row, params};
use crate::store::{Result, Tx};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Active,
    Ended,
}

/// Amounts and counts include the run's descendants.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunStatus {
    pub id: String,
    pub state: State,
    pub end_reason: Option<EndReason>,
    pub parent: Option<String>,
    pub profile: String,
    pub owner: String,
    pub command: Option<String>,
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
    let sql =
        "SELECT root, end_reason, ended_at, parent, profile, owner, command, observed, contained, created_at,
                      deadline, budget, spent, reserved, overrun FROM runs WHERE id = ?1";
    let Some((root, mut status)) =
        tx.first(sql, params![id], |row| Ok((row.take::<String>()?, from_row(id, row)?)))?
    else {
        return Ok(None);
    };
    status.marks = marks::read(tx, &root)?.into_keys().collect();
    let tallies = tx.all("SELECT name, count FROM tallies WHERE run = ?1", params![id], |row| {
        Ok((row.take::<String>()?, row.take()?))
    })?;
    for (name, count) in tallies {
        if let Some(code) = name.strip_prefix(tally::REFUSED) {
            status.refusals.insert(code.to_owned(), count);
        } else if let Some(flag) = name.strip_prefix(tally::FLAGGED) {
            status.flagged.insert(flag.to_owned(), count);
        } else if name == tally::NOTIONAL {
            status.notional_usd = Money::from_nanos(count.try_into().unwrap_or(i64::MAX));
        } else if name == tally::REQUESTS {
            status.requests = count;
        } else if name == tally::MODEL_CALLS {
            status.model_calls = count;
        }
    }
    Ok(Some(status))
}

fn from_row(id: &str, row: &mut Row) -> Result<RunStatus> {
    let end_reason = serde_json::from_value(row.take::<Option<String>>()?.into())?;
    let ended_at: Option<Timestamp> = row.take()?;
    Ok(RunStatus {
        id: id.to_owned(),
        state: if ended_at.is_some() { State::Ended } else { State::Active },
        end_reason,
        ended_at,
        parent: row.take()?,
        profile: row.take()?,
        owner: row.take()?,
        command: row.take()?,
        observed: row.take()?,
        contained: row.take()?,
        created_at: row.take()?,
        deadline: row.take()?,
        budget_usd: row.take()?,
        spent_usd: row.take()?,
        reserved_usd: row.take()?,
        overrun_usd: row.take()?,
        notional_usd: Money::ZERO,
        requests: 0,
        model_calls: 0,
        refusals: BTreeMap::new(),
        flagged: BTreeMap::new(),
        marks: Vec::new(),
    })
}

/// Active runs first, and the newest first among each. With an `owner`, only theirs.
pub fn list(tx: &mut Tx<'_>, limit: u32, owner: Option<&str>) -> Result<Vec<RunStatus>> {
    let of_owner = if owner.is_some() { "owner = ?2" } else { "?2 = ''" };
    let sql = format!(
        "SELECT id FROM runs WHERE {of_owner} ORDER BY ended_at IS NOT NULL, created_at DESC LIMIT ?1"
    );
    let ids: Vec<String> = tx.all(&sql, params![limit, owner.unwrap_or_default()], Row::take)?;
    ids.iter().filter_map(|id| show(tx, id).transpose()).collect()
}

/// The ids of an owner's runs that have not ended.
pub fn active_of(tx: &mut Tx<'_>, owner: &str) -> Result<Vec<String>> {
    tx.all("SELECT id FROM runs WHERE owner = ?1 AND ended_at IS NULL", params![owner], Row::take)
}
