//! Adding the costs in audit records to the tables of the report.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Deserialize;

use super::budgets::accounts_of;
use super::{DAY, EXACT_FOR, OTHER, before};
use crate::audit::{Flag, Kind, Record};
use crate::base::clock::Timestamp;
use crate::base::money::Money;
use crate::config::meter::known_host;
use crate::provider::Usage;
use crate::report::Logged;
use crate::store::ledger::Period;
use crate::store::tables::spend_report::{SpendKey, SpendSums, SpendingRun};
use crate::store::{Result, Tx};

/// An agent chooses the names of models and hosts. A tree of runs gets this many pairs of them in a day.
const MAX_NAMES: usize = 100;
/// Calls that cost nothing get fewer, so that they cannot use up the names of those that cost something.
const MAX_NAMES_FOR_NOTHING: usize = 20;

/// What one record adds.
struct Entry {
    at: Timestamp,
    key: SpendKey,
    sums: SpendSums,
    /// Written by 0.1.0, so its cost is also in the spend that was carried over from the ledger.
    is_carried: bool,
}

type Runs = BTreeMap<String, SpendingRun>;

/// What some records add to the report.
#[derive(Default)]
pub struct Additions(Vec<Entry>);

impl Additions {
    pub fn note(&mut self, logged: &Logged) {
        self.0.extend(Entry::of(logged));
    }

    pub fn store(self, tx: &mut Tx<'_>) -> Result<()> {
        add(tx, self.0)
    }
}

fn add(tx: &mut Tx<'_>, mut entries: Vec<Entry>) -> Result<()> {
    if entries.is_empty() {
        return Ok(());
    }
    let ids = distinct(entries.iter().map(|entry| &entry.key.run));
    let mut runs: Runs = tx.spending_runs(&ids)?.into_iter().map(|run| (run.id.clone(), run)).collect();
    // Where retention has removed the run, only the carried spend still knows the owner.
    entries.retain(|entry| !entry.is_carried || runs.contains_key(&entry.key.run));
    if entries.is_empty() {
        return Ok(());
    }
    for Entry { key, .. } in &mut entries {
        let unknown = || SpendingRun { id: key.run.clone(), root: key.run.clone(), ..SpendingRun::default() };
        key.root = runs.entry(key.run.clone()).or_insert_with(unknown).root.clone();
    }
    tx.add_spending_runs(&runs.values().collect::<Vec<_>>())?;
    limit_names(tx, &mut entries)?;
    take_from_carried(tx, &entries, &runs)?;

    let mut days = BTreeMap::<_, SpendSums>::new();
    for Entry { key, sums, .. } in &entries {
        let day = days.entry(key).or_default();
        *day = day.plus(*sums);
    }
    tx.add_spend_days(&Vec::from_iter(days))?;
    let calls: Vec<_> = entries.iter().map(|entry| (entry.at, &entry.key, entry.sums)).collect();
    // A day longer than they are needed, since the clocks of two machines differ.
    tx.add_spend_calls(&calls, before(Timestamp::now(), EXACT_FOR + DAY))
}

impl Entry {
    fn of(Logged { run, record, .. }: &Logged) -> Option<Self> {
        if !matches!(record.kind, Kind::Request | Kind::Settled) {
            return None;
        }
        let sums = Some(sums(record)).filter(|sums| *sums != SpendSums::default())?;
        let took = record.duration_ms.filter(|_| record.kind == Kind::Request).unwrap_or(0);
        let at = record.settled_at.unwrap_or(record.at.after(Duration::from_millis(took)));
        let (provider, model) = (provider(record), record.model.clone().unwrap_or_default());
        let key =
            SpendKey { day: Period::Day.at(at), root: String::new(), run: run.clone()?, provider, model };
        Some(Self { at, key, sums, is_carried: record.settled_at.is_none() && record.cost_usd.is_some() })
    }
}

fn sums(record: &Record) -> SpendSums {
    let spent_usd = record.cost_usd.unwrap_or_default();
    let usage = record.usage.as_deref().and_then(|usage| Usage::deserialize(usage).ok());
    let tokens = usage.as_ref().map(Usage::all_tokens).unwrap_or_default();
    let count = |tokens: u64| tokens.try_into().unwrap_or(i64::MAX);
    SpendSums {
        calls: counts_as_call(record).into(),
        spent_usd,
        estimated_usd: if record.flags.contains(&Flag::Estimated) { spent_usd } else { Money::ZERO },
        notional_usd: record.notional_usd.unwrap_or_default(),
        notional_spent_usd: if record.notional_usd.is_some() { spent_usd } else { Money::ZERO },
        input_tokens: count(tokens.prompt()),
        cache_read_tokens: count(tokens.read_from_cache()),
        cache_write_tokens: count(tokens.written_to_cache()),
        output_tokens: count(tokens.generated()),
    }
}

/// A model call that was sent, or any call that cost something. One with two records counts with its `settled` one.
fn counts_as_call(record: &Record) -> bool {
    let had_reservation = record.reserved_usd.is_some_and(|reserved| reserved > Money::ZERO);
    // Its cost is then none, or only what it ran over a reservation that another process has charged.
    let is_settled_elsewhere = had_reservation && record.cost_usd == record.overrun_usd;
    let was_sent_to_model = record.model.is_some() && record.reason.is_none();
    let cost = record.cost_usd.or(record.notional_usd);
    !is_settled_elsewhere && cost.is_some_and(|cost| cost > Money::ZERO || was_sent_to_model)
}

/// Whose prices applied, or else the host.
fn provider(record: &Record) -> String {
    record.provider.clone().unwrap_or_else(|| {
        let url = record.action.as_deref().and_then(|action| action.split_once("://")).unwrap_or_default().1;
        let authority = url.split(['/', '?']).next().unwrap_or_default();
        known_host(authority).map_or(authority, |known| known.provider).to_owned()
    })
}

fn limit_names(tx: &mut Tx<'_>, entries: &mut [Entry]) -> Result<()> {
    let keys = || entries.iter().map(|entry| &entry.key);
    let stored =
        tx.spend_names(&distinct(keys().map(|key| &key.day)), &distinct(keys().map(|key| &key.root)))?;
    let mut used = BTreeMap::<_, BTreeSet<_>>::new();
    for SpendKey { day, root, provider, model, .. } in stored.into_iter().filter(|key| key.provider != OTHER)
    {
        used.entry((day, root)).or_default().insert((provider, model));
    }
    for Entry { key, sums, .. } in entries {
        let names = used.entry((key.day.clone(), key.root.clone())).or_default();
        let is_free = sums.spent_usd + sums.notional_usd == Money::ZERO;
        let name = (key.provider.clone(), key.model.clone());
        if names.len() < if is_free { MAX_NAMES_FOR_NOTHING } else { MAX_NAMES } {
            names.insert(name);
        } else if !names.contains(&name) {
            (key.provider, key.model) = (OTHER.into(), OTHER.into());
        }
    }
    Ok(())
}

/// What stays carried in the end is the spend whose records retention had removed before the upgrade.
fn take_from_carried(tx: &mut Tx<'_>, entries: &[Entry], runs: &Runs) -> Result<()> {
    let mut costs = BTreeMap::<_, Money>::new();
    for Entry { key, sums, .. } in entries.iter().filter(|entry| entry.is_carried) {
        let Some(SpendingRun { owner, profile, .. }) = runs.get(&key.run) else { continue };
        for account in accounts_of(owner, profile) {
            *costs.entry((account, &key.day)).or_default() += sums.spent_usd;
        }
    }
    if costs.is_empty() {
        return Ok(());
    }
    let mut carried = tx.carried_spend(&distinct(costs.keys().map(|(account, _)| account)))?;
    let mut changed = BTreeSet::new();
    for ((account, day), mut cost) in costs {
        // Such a record says only when its call ended, and the ledger may have booked it on another day.
        let first = carried.partition_point(|row| row.day < *day);
        for at in (first..carried.len()).chain((0..first).rev()) {
            let row = &mut carried[at];
            if row.account == account && cost > Money::ZERO {
                (row.spent, cost) = (row.spent - cost, cost - row.spent);
                changed.insert(at);
            }
        }
    }
    tx.set_carried_spend(&changed.into_iter().map(|at| &carried[at]).collect::<Vec<_>>())
}

fn distinct<'a>(texts: impl Iterator<Item = &'a String>) -> Vec<&'a str> {
    texts.map(String::as_str).collect::<BTreeSet<_>>().into_iter().collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Its process was cut off, another charged the reservation, and then the provider's usage came after all.
    #[test]
    fn a_call_with_two_records_counts_once_with_all_its_cost() {
        let of = |record| sums(&serde_json::from_value(record).unwrap());
        let charged = of(
            json!({"kind": "settled", "model": "m", "reserved_usd": 2, "cost_usd": 2, "flags": ["estimated"]}),
        );
        let mut closing = json!({"model": "m", "reserved_usd": 2, "usage": {"tokens": {"input": 7}}});
        let within = charged.plus(of(closing.clone()));
        (closing["cost_usd"], closing["overrun_usd"]) = (0.5.into(), 0.5.into());
        let beyond = charged.plus(of(closing));

        let facts = |it: SpendSums| (it.calls, it.spent_usd.usd(), it.estimated_usd.usd(), it.input_tokens);
        assert_eq!([facts(within), facts(beyond)], [(1, 2.0, 2.0, 7), (1, 2.5, 2.0, 7)]);
    }
}
