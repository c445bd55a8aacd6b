//! The totals of a run and its descendants, and what has not ended.

use std::collections::{BTreeMap, HashMap};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::old_grants::OldGrants;
use super::repeats::{REACH, Repeats, has_mcp_call};
use super::routine::Routine;
use super::step::{Outcome, Step, StepKind, destination, outcome_of};
use super::tell::{describe, steps_of};
use super::{Family, Told, records_in};
use crate::audit::files::ChangedFiles;
use crate::audit::{Coverage, Kind, Record, ToolRecord};
use crate::base::money::Money;
use crate::base::refusal::Reason;
use crate::base::tasks::run_blocking;
use crate::run::status;
use crate::store::{Result, Store};

const RECORDS_AT_A_TIME: u32 = 5000;
/// Further hosts or models share the row [`OTHERS`].
const MAX_ROWS: usize = 200;
const OTHERS: &str = "(others)";
const MAX_UNFINISHED: usize = 20;
/// How many calls that have not ended are kept track of.
const MAX_OPEN: usize = 100_000;

#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "AccountSummary")]
pub struct Summary {
    pub counts: Counts,
    /// The busiest first.
    pub hosts: Vec<Usage>,
    /// The dearest first.
    pub models: Vec<Usage>,
    /// Each after its parent.
    pub children: Vec<Child>,
    /// None unless `tollgate run` has ended and found changes.
    pub changes: Option<ChangedFiles>,
    /// The first calls that wait for a person or are open.
    pub unfinished: Vec<Step>,
}

/// Tool calls count whether or not they passed.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Counts {
    pub commands: u64,
    pub edits: u64,
    pub other_tools: u64,
    pub requests: u64,
    /// Without the routine ones.
    pub refused: u64,
    /// Refusals of telemetry and the like, which the program goes on without.
    pub routine: u64,
    pub failed: u64,
    /// Questions that a person answered with yes.
    pub approved: u64,
    /// Calls that passed under a grant.
    pub granted: u64,
}

/// Of one host or model.
#[derive(Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    pub name: String,
    pub requests: u64,
    pub refused: u64,
    pub failed: u64,
    pub cost_usd: Money,
    /// What calls on a subscription would have cost.
    pub notional_usd: Money,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Child {
    pub id: String,
    pub depth: usize,
    pub profile: String,
    /// With that of its descendants.
    pub spent_usd: Money,
}

#[derive(Default)]
struct Adding {
    summary: Summary,
    hosts: BTreeMap<String, Usage>,
    models: BTreeMap<String, Usage>,
    /// The record that began each request or question that has not ended, by its id.
    open: HashMap<String, i64>,
    has_mcp_calls: bool,
    has_calls_in_replies: bool,
    routine: Routine,
}

/// Reads all of the run's records, a few thousand at a time so that other readers get their turn.
pub async fn summary(store: &Store, run: &str) -> Result<Summary> {
    let id = run.to_owned();
    let command = store.browse(move |tx| status::show(tx, &id)).await?.and_then(|run| run.command);
    let mut adding = Adding { routine: Routine::of_command(command.as_deref()), ..Adding::default() };
    let (mut after, mut old_grants) = (0, OldGrants::default());
    loop {
        let id = run.to_owned();
        let rows = store.browse(move |tx| tx.bare_family_records(&id, after, RECORDS_AT_A_TIME)).await?;
        let parse = |(seq, text): &(i64, String)| Some((*seq, serde_json::from_str(text).ok()?));
        let mut records: Vec<(i64, Record)> = run_blocking(|| rows.iter().filter_map(parse).collect());
        old_grants.mark(store, run, records.iter_mut().map(|(_, record)| record).collect()).await?;
        run_blocking(|| records.into_iter().for_each(|(seq, record)| adding.add(seq, record)));
        after = rows.last().map_or(after, |(last, _)| *last);
        if rows.len() < RECORDS_AT_A_TIME as usize {
            break;
        }
    }
    let Adding { mut summary, hosts, models, open, has_mcp_calls, has_calls_in_replies, .. } = adding;
    if has_mcp_calls && has_calls_in_replies {
        discount_repeats(store, run, after, &mut old_grants, &mut summary.counts).await?;
    }
    let (id, mut open) = (run.to_owned(), Vec::from_iter(open.into_values()));
    open.sort_unstable();
    open.truncate(MAX_UNFINISHED);
    let reading = store.browse(move |tx| {
        let rows = tx.numbered_records(&open)?;
        Ok((Told::all(tx, rows), tx.family_rows(&id)?))
    });
    let (unfinished, rows) = reading.await?;
    let order: Vec<_> = rows.iter().map(|row| (row.id.clone(), row.parent.clone())).collect();
    let family = Family::new(run, rows);
    summary.unfinished =
        run_blocking(|| unfinished.iter().flat_map(|told| steps_of(told, &family)).collect());
    add_children(run, &order, &family, &mut summary.children);
    (summary.hosts, summary.models) = (hosts.into_values().collect(), models.into_values().collect());
    summary.hosts.sort_by_key(|host| std::cmp::Reverse(host.requests));
    summary.models.sort_by_key(|model| std::cmp::Reverse(model.cost_usd.max(model.notional_usd)));
    Ok(summary)
}

/// A call that is on record twice counts once. Only its arguments show that, so this reads the records up to `last`
/// again, with those.
async fn discount_repeats(
    store: &Store,
    run: &str,
    last: i64,
    old_grants: &mut OldGrants,
    counts: &mut Counts,
) -> Result<()> {
    let (mut repeats, mut after) = (Repeats::default(), 0);
    while after < last {
        let id = run.to_owned();
        let reading = store.browse(move |tx| {
            let rows = tx.family_records(&id, after, REACH as u32)?;
            Ok(Told::all(tx, rows))
        });
        let mut told = reading.await?;
        after = told.last().map_or(last, |one| one.seq);
        old_grants.mark(store, run, records_in(&mut told)).await?;
        run_blocking(|| {
            for one in told.iter().filter(|one| one.seq <= last) {
                let is_granted = one.record.as_ref().is_some_and(|it| it.covered_by == Some(Coverage::Grant));
                for earlier in repeats.add(one).into_iter().flatten() {
                    let of_kind = counts.of_tools_like(&earlier.tool);
                    *of_kind = of_kind.saturating_sub(1);
                    let is_granted_twice = is_granted && earlier.outcome == Outcome::Granted;
                    counts.granted = counts.granted.saturating_sub(is_granted_twice.into());
                }
            }
        });
    }
    Ok(())
}

impl Counts {
    fn of_tools_like(&mut self, tool: &ToolRecord) -> &mut u64 {
        match describe(tool, None).0 {
            StepKind::Command => &mut self.commands,
            StepKind::Edit => &mut self.edits,
            _ => &mut self.other_tools,
        }
    }
}

/// `order` has each run with its parent, the oldest first.
fn add_children(of: &str, order: &[(String, Option<String>)], family: &Family, children: &mut Vec<Child>) {
    for (id, _) in order.iter().filter(|(id, parent)| parent.as_deref() == Some(of) && *id != family.top) {
        let Some(row) = family.rows.get(id) else { continue };
        let (depth, profile) = (family.depth(id), row.profile.clone());
        children.push(Child { id: id.clone(), depth, profile, spent_usd: row.spent });
        add_children(id, order, family, children);
    }
}

impl Adding {
    fn add(&mut self, seq: i64, record: Record) {
        let (request, approval) = (record.request.clone(), record.approval.clone());
        match record.kind {
            Kind::Sent if self.open.len() < MAX_OPEN => self.open.extend(request.map(|id| (id, seq))),
            Kind::ApprovalAsked if self.open.len() < MAX_OPEN => {
                self.open.extend(approval.map(|id| (id, seq)))
            }
            Kind::ApprovalDecided => {
                self.open.remove(&approval.unwrap_or_default());
                let is_by_person = record.via.as_deref() != Some("reload")
                    && !record.message.as_ref().is_some_and(|how| how.starts_with("covered by"));
                self.summary.counts.approved +=
                    u64::from(is_by_person && record.verdict.as_deref() == Some("approved"));
            }
            Kind::Request => {
                self.open.remove(&request.unwrap_or_default());
                let outcome = self.count(&record);
                self.add_usage(&record, Some(outcome));
            }
            Kind::Settled => {
                self.open.remove(&request.unwrap_or_default());
                self.add_usage(&record, None);
            }
            Kind::ToolCall => {
                self.count(&record);
            }
            Kind::FilesChanged => self.summary.changes = record.changes.map(|changes| *changes),
            _ => {}
        }
    }

    /// Returns the outcome that it counts as.
    fn count(&mut self, record: &Record) -> Outcome {
        let is_routine = Reason::is_unmissed(record.reason.as_deref().unwrap_or_default())
            || self.routine.cause(record).is_some();
        let outcome = if is_routine { Outcome::Noted } else { outcome_of(record, None) };
        let counts = &mut self.summary.counts;
        counts.routine += u64::from(is_routine);
        counts.refused += u64::from(outcome == Outcome::Refused);
        counts.failed += u64::from(outcome == Outcome::Failed);
        counts.granted += u64::from(record.covered_by == Some(Coverage::Grant));
        // A provider's tools are only offered to its model.
        for tool in record.tools.iter().filter(|tool| tool.source != "provider") {
            *counts.of_tools_like(tool) += 1;
        }
        self.has_mcp_calls |= has_mcp_call(record);
        self.has_calls_in_replies |= record.kind == Kind::ToolCall;
        outcome
    }

    /// Without an `outcome`, it is a cost that became known after its request had been counted.
    fn add_usage(&mut self, record: &Record, outcome: Option<Outcome>) {
        let host = destination(record).map(|(_, host)| host).filter(|_| !record.is_local());
        self.summary.counts.requests += u64::from(!record.is_local() && outcome.is_some());
        for (rows, name) in [(&mut self.hosts, host), (&mut self.models, record.model.as_deref())] {
            let Some(name) = name else { continue };
            let name = if rows.len() < MAX_ROWS || rows.contains_key(name) { name } else { OTHERS };
            let row =
                rows.entry(name.into()).or_insert_with(|| Usage { name: name.into(), ..Usage::default() });
            row.requests += u64::from(outcome.is_some());
            row.refused += u64::from(outcome == Some(Outcome::Refused));
            row.failed += u64::from(outcome == Some(Outcome::Failed));
            row.cost_usd += record.cost_usd.unwrap_or_default();
            row.notional_usd += record.notional_usd.unwrap_or_default();
        }
    }
}
