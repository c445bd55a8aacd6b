//! Finding runs, and reading what a list of them shows: `run_labels`, `run_commands`, and their tallies and marks.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::lists::{Bindings, MAX_LIST, containing};
use crate::base::clock::{Timestamp, typed_time};
use crate::base::money::Money;
use crate::store::sql::{Param, Row, params};
use crate::store::{Result, Tx};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "RunState")]
pub enum State {
    Active,
    Ended,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Sort {
    /// Active runs first, and the newest first among each
    #[default]
    Active,
    Newest,
    Oldest,
    /// The dearest first
    Spent,
}

/// A run must meet every condition that is set.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RunFilter {
    pub id: Option<String>,
    /// Text in the id, owner, profile, project, program or a label, in any letter case.
    pub search: Option<String>,
    pub owner: Option<String>,
    pub project: Option<String>,
    pub profile: Option<String>,
    pub parent: Option<String>,
    /// Each is `KEY=VALUE`, or `KEY` for any value.
    #[serde(rename = "label")]
    pub labels: Vec<String>,
    pub state: Option<State>,
    /// Started at or after this: RFC 3339, a day in UTC, or 2h for two hours ago.
    #[serde(deserialize_with = "typed_time")]
    #[schemars(with = "Option<String>")]
    pub since: Option<Timestamp>,
    /// Started before this.
    #[serde(deserialize_with = "typed_time")]
    #[schemars(with = "Option<String>")]
    pub until: Option<Timestamp>,
    pub sort: Sort,
    pub offset: u32,
    #[serde(default = "RunFilter::usual_limit")]
    pub limit: u32,
}

impl RunFilter {
    pub const MAX_LIMIT: u32 = 1_000_000;

    pub const fn usual_limit() -> u32 {
        1000
    }
}

pub struct ListedRun {
    pub id: String,
    pub end_reason: Option<String>,
    pub ended_at: Option<Timestamp>,
    pub parent: Option<String>,
    pub profile: String,
    pub owner: String,
    pub project: Option<String>,
    pub command: Option<String>,
    pub sealed_command_line: Option<Vec<u8>>,
    pub observed: bool,
    pub contained: bool,
    pub created_at: Timestamp,
    pub deadline: Timestamp,
    pub budget: Money,
    pub spent: Money,
    pub reserved: Money,
    pub overrun: Money,
}

/// What other tables hold about a run.
pub enum RunFact {
    Tally(String, i64),
    Label(String, String),
    Mark(String),
}

impl Tx<'_> {
    pub fn find_runs(&mut self, filter: &RunFilter) -> Result<Vec<ListedRun>> {
        let (pattern, mut values) = (filter.search.as_deref().map(containing), Bindings::default());
        let conditions = conditions(filter, pattern.as_deref(), &mut values).join(" AND ");
        let order = match filter.sort {
            Sort::Active => "(ended_at IS NULL) DESC, created_at DESC, id DESC",
            Sort::Newest => "created_at DESC, id DESC",
            Sort::Oldest => "created_at, id",
            Sort::Spent => "spent DESC, created_at DESC, id DESC",
        };
        let [limit, offset] = [filter.limit, filter.offset].map(|count| values.one(Param::Int(count.into())));
        let sql = format!(
            "SELECT id, end_reason, ended_at, parent, profile, owner, project, command,
                    (SELECT sealed_line FROM run_commands WHERE run = runs.id),
                    observed, contained, created_at, deadline, budget, spent, reserved, overrun
             FROM runs WHERE {conditions} ORDER BY {order} LIMIT {limit} OFFSET {offset}"
        );
        self.all(&sql, &values.0, |row| {
            Ok(ListedRun {
                id: row.take()?,
                end_reason: row.take()?,
                ended_at: row.take()?,
                parent: row.take()?,
                profile: row.take()?,
                owner: row.take()?,
                project: row.take()?,
                command: row.take()?,
                sealed_command_line: row.take()?,
                observed: row.take()?,
                contained: row.take()?,
                created_at: row.take()?,
                deadline: row.take()?,
                budget: row.take()?,
                spent: row.take()?,
                reserved: row.take()?,
                overrun: row.take()?,
            })
        })
    }

    /// Each with the id of its run.
    pub fn run_facts(&mut self, runs: &[&str]) -> Result<Vec<(String, RunFact)>> {
        let mut facts = Vec::new();
        for runs in runs.chunks(MAX_LIST) {
            let mut values = Bindings::default();
            let runs = values.list(runs.iter().map(|run| Param::Text(run)));
            let sql = format!(
                "SELECT run, name, count, NULL FROM tallies WHERE run IN {runs}
                 UNION ALL SELECT run, key, NULL, value FROM run_labels WHERE run IN {runs}
                 UNION ALL SELECT id, mark, NULL, NULL FROM runs JOIN marks USING (root) WHERE id IN {runs}"
            );
            // PostgreSQL types a column by the first two parts, so one of those has a value for each.
            facts.extend(self.all(&sql, &values.0, |row| {
                let (run, name) = (row.take()?, row.take()?);
                let fact = match (row.take()?, row.take()?) {
                    (Some(count), _) => RunFact::Tally(name, count),
                    (_, Some(value)) => RunFact::Label(name, value),
                    _ => RunFact::Mark(name),
                };
                Ok((run, fact))
            })?);
        }
        Ok(facts)
    }

    /// By the run's id, for those that exist.
    pub fn owners_of_runs(&mut self, runs: &[&str]) -> Result<BTreeMap<String, String>> {
        let mut owners = BTreeMap::new();
        for runs in runs.chunks(MAX_LIST) {
            let mut values = Bindings::default();
            let runs = values.list(runs.iter().map(|run| Param::Text(run)));
            let sql = format!("SELECT id, owner FROM runs WHERE id IN {runs}");
            owners
                .extend(self.all(&sql, &values.0, |row| Ok((row.take::<String>()?, row.take::<String>()?)))?);
        }
        Ok(owners)
    }

    /// The ids of an owner's runs that have not ended.
    pub fn active_runs_of(&mut self, owner: &str) -> Result<Vec<String>> {
        self.all("SELECT id FROM runs WHERE owner = ?1 AND ended_at IS NULL", params![owner], Row::take)
    }

    /// A key that the run has keeps its value.
    pub fn add_labels(&mut self, run: &str, labels: &BTreeMap<String, String>) -> Result<()> {
        if labels.is_empty() {
            return Ok(());
        }
        let mut values = Bindings::default();
        let rows: Vec<_> = labels
            .iter()
            .map(|(key, value)| values.row([run, key.as_str(), value.as_str()].map(Param::Text)))
            .collect();
        let sql = format!("INSERT INTO run_labels VALUES {} ON CONFLICT DO NOTHING", rows.join(", "));
        self.database.defer(&sql, &values.0)
    }

    pub fn copy_labels(&mut self, from: &str, to: &str) -> Result<()> {
        let sql = "INSERT INTO run_labels SELECT ?2, key, value FROM run_labels WHERE run = ?1";
        self.database.defer(sql, params![from, to])
    }

    pub fn add_command_line(&mut self, run: &str, sealed: &[u8]) -> Result<()> {
        self.database.defer("INSERT INTO run_commands VALUES (?1, ?2)", params![run, sealed])
    }
}

fn conditions<'a>(filter: &'a RunFilter, pattern: Option<&'a str>, values: &mut Bindings<'a>) -> Vec<String> {
    let state = match filter.state {
        Some(State::Active) => "ended_at IS NULL",
        Some(State::Ended) => "ended_at IS NOT NULL",
        None => "1 = 1",
    };
    let mut conditions = vec![state.to_owned()];
    let RunFilter { id, owner, project, profile, parent, .. } = filter;
    for (column, wanted) in [("id", id), ("owner", owner), ("project", project), ("profile", profile)] {
        conditions.extend(wanted.as_deref().map(|it| format!("{column} = {}", values.one(Param::Text(it)))));
    }
    if let Some(parent) = parent {
        let parent = values.one(Param::Text(parent));
        conditions.push(format!("parent = {parent} AND root = (SELECT root FROM runs WHERE id = {parent})"));
    }
    for (test, time) in [(">=", filter.since), ("<", filter.until)] {
        conditions
            .extend(time.map(|it| format!("created_at {test} {}", values.one(Param::Int(it.millis())))));
    }
    for label in &filter.labels {
        let wanted = match label.split_once('=') {
            Some((key, value)) => format!("(key, value) = {}", values.row([key, value].map(Param::Text))),
            None => format!("key = {}", values.one(Param::Text(label))),
        };
        conditions.push(format!("id IN (SELECT run FROM run_labels WHERE {wanted})"));
    }
    if let Some(pattern) = pattern {
        let like = format!(r"LIKE {} ESCAPE '\'", values.one(Param::Text(pattern)));
        conditions.push(format!(
            "(LOWER(id || ' ' || owner || ' ' || profile || ' ' || COALESCE(project, '') || ' ' || COALESCE(command, '')) {like}
              OR id IN (SELECT run FROM run_labels WHERE LOWER(key || '=' || value) {like}))"
        ));
    }
    conditions
}
