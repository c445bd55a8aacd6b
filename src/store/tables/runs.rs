//! Runs, their marks, and which of them are sidecars'.

use std::collections::BTreeMap;

use crate::base::clock::Timestamp;
use crate::base::crypto::Hash;
use crate::base::money::Money;
use crate::store::sql::{Columns, Row, columns, params};
use crate::store::{Lock, Result, Tx};

columns! {
    /// What is set when a run starts. The migrations explain the columns.
    pub struct RunRow {
        pub id: String,
        pub parent: Option<String>,
        pub root: String,
        pub profile: String,
        pub owner: String,
        pub command: Option<String>,
        pub token_hash: Vec<u8>,
        pub sealed_keys: Vec<u8>,
        pub process: Option<String>,
        pub created_at: Timestamp,
        pub deadline: Timestamp,
        pub ended_at: Option<Timestamp>,
        pub end_reason: Option<String>,
        pub first_budget: Option<Money>,
        pub budget: Money,
        pub max_requests: Option<u32>,
        pub requests_per_minute: Option<u32>,
        pub budget_is_set: bool,
        pub observed: bool,
        pub contained: bool,
        pub config: Option<String>,
        pub project: Option<String>,
    }
}

/// The run `?1` and its ancestors. The depth is bounded, in case somebody has made a run its own ancestor.
const LINE: &str = "WITH RECURSIVE line (member, depth) AS (
    SELECT id, 0 FROM runs WHERE id = ?1
    UNION ALL SELECT parent, depth + 1 FROM line JOIN runs ON id = member WHERE parent IS NOT NULL AND depth < 16)";

/// The statements that delete everything of the run tree whose root is `?1`.
const REMOVALS: &[&str] = &[
    "DELETE FROM notices WHERE approval IN (SELECT id FROM approvals WHERE run IN (SELECT id FROM runs WHERE root = ?1))",
    "DELETE FROM deliveries WHERE approval IN (SELECT id FROM approvals WHERE run IN (SELECT id FROM runs WHERE root = ?1))",
    "DELETE FROM approvals WHERE run IN (SELECT id FROM runs WHERE root = ?1)",
    "DELETE FROM grants WHERE run IN (SELECT id FROM runs WHERE root = ?1)",
    "DELETE FROM follow_ups WHERE run IN (SELECT id FROM runs WHERE root = ?1)",
    "DELETE FROM tallies WHERE run IN (SELECT id FROM runs WHERE root = ?1)",
    "DELETE FROM run_labels WHERE run IN (SELECT id FROM runs WHERE root = ?1)",
    "DELETE FROM run_commands WHERE run IN (SELECT id FROM runs WHERE root = ?1)",
    "DELETE FROM marks WHERE root = ?1",
    "DELETE FROM mcp_streams WHERE root = ?1",
    "DELETE FROM runs WHERE root = ?1",
];

impl Tx<'_> {
    pub fn add_run(&mut self, run: &RunRow) -> Result<()> {
        self.insert("runs", run)
    }

    pub fn run(&mut self, id: &str) -> Result<Option<RunRow>> {
        Ok(self.select("FROM runs WHERE id = ?1", params![id])?.pop())
    }

    /// The run, then its ancestors.
    pub fn run_and_ancestors(&mut self, id: &str) -> Result<Vec<RunRow>> {
        let sql =
            format!("{LINE} SELECT {} FROM line JOIN runs ON id = member ORDER BY depth", RunRow::NAMES);
        self.all(&sql, params![id], RunRow::read)
    }

    /// The same, as ids.
    pub fn lineage(&mut self, id: &str) -> Result<Vec<String>> {
        self.all(&format!("{LINE} SELECT member FROM line ORDER BY depth"), params![id], Row::take)
    }

    pub fn run_with_token(&mut self, hash: Hash) -> Result<Option<String>> {
        self.value("SELECT id FROM runs WHERE token_hash = ?1", params![hash])
    }

    /// The run of this `tollgate run` process.
    pub fn own_run(&mut self) -> Result<Option<String>> {
        let (sql, process) =
            ("SELECT id FROM runs WHERE ended_at IS NULL AND process = ?1 AND parent IS NULL", self.process);
        self.value(sql, params![process])
    }

    pub fn deadline_if_active(&mut self, id: &str) -> Result<Option<Timestamp>> {
        let sql = "SELECT deadline FROM runs WHERE id = ?1 AND ended_at IS NULL AND deadline > ?2";
        self.value(sql, params![id, Timestamp::now()])
    }

    /// The children of a run that have not ended, each with its deadline.
    pub fn open_children(&mut self, root: &str, parent: &str) -> Result<Vec<(String, Timestamp)>> {
        let sql = "SELECT id, deadline FROM runs WHERE root = ?1 AND parent = ?2 AND ended_at IS NULL";
        self.all(sql, params![root, parent], |row| Ok((row.take()?, row.take()?)))
    }

    pub fn family_size(&mut self, root: &str) -> Result<i64> {
        Ok(self.value("SELECT COUNT(*) FROM runs WHERE root = ?1", params![root])?.unwrap_or(0))
    }

    pub fn count_active_runs(&mut self) -> Result<i64> {
        Ok(self.value("SELECT COUNT(*) FROM runs WHERE ended_at IS NULL", &[])?.unwrap_or(0))
    }

    pub fn runs_active_at(&mut self, time: Timestamp) -> Result<Vec<String>> {
        self.all(
            "SELECT id FROM runs WHERE ended_at IS NULL AND deadline > ?1 ORDER BY id",
            params![time],
            Row::take,
        )
    }

    pub fn set_deadline(&mut self, id: &str, deadline: Timestamp) -> Result<()> {
        self.defer("UPDATE runs SET deadline = ?2 WHERE id = ?1", params![id, deadline])
    }

    pub fn set_keys(&mut self, id: &str, token_hash: Hash, sealed: &[u8]) -> Result<()> {
        self.defer(
            "UPDATE runs SET token_hash = ?2, sealed_keys = ?3 WHERE id = ?1",
            params![id, token_hash, sealed],
        )
    }

    /// The tokens that hosts have issued to it go too.
    pub fn end_run(&mut self, id: &str, at: Timestamp, reason: &str) -> Result<()> {
        self.defer("UPDATE runs SET ended_at = ?2, end_reason = ?3 WHERE id = ?1", params![id, at, reason])?;
        self.defer("DELETE FROM issued_tokens WHERE run = ?1", params![id])
    }

    /// Root runs that ended before this time, and that nothing needs any more.
    pub fn forgettable_roots(&mut self, before: Timestamp, most: u32) -> Result<Vec<String>> {
        let sql = "SELECT id FROM runs WHERE created_at < ?1 AND ended_at < ?1 AND parent IS NULL
                   AND id NOT IN (SELECT run FROM sidecars)
                   AND id NOT IN (SELECT root FROM reservations JOIN runs AS owner ON owner.id = run) LIMIT ?2";
        self.all(sql, params![before, most], Row::take)
    }

    pub fn forget_family(&mut self, root: &str) -> Result<()> {
        self.lock(&super::notices::lock())?;
        REMOVALS.iter().try_for_each(|sql| self.defer(sql, params![root]))
    }

    /// What a family has spent, and each of its marks with the request that caused it.
    pub fn spent_and_marks(&mut self, root: &str) -> Result<(Money, BTreeMap<String, String>)> {
        let sql = "SELECT spent, mark, cause FROM runs LEFT JOIN marks ON marks.root = id WHERE id = ?1";
        let (mut spent, mut marks) = (Money::ZERO, BTreeMap::new());
        for mut row in self.database.query(sql, params![root])? {
            spent = row.take()?;
            marks.extend(row.take::<Option<String>>()?.zip(row.take::<Option<String>>()?));
        }
        Ok((spent, marks))
    }

    /// Returns whether it is new.
    pub fn add_mark(&mut self, root: &str, mark: &str, cause: &str) -> Result<bool> {
        let sql = "INSERT INTO marks VALUES (?1, ?2, ?3) ON CONFLICT DO NOTHING";
        Ok(self.execute(sql, params![root, mark, cause])? > 0)
    }

    /// The latest run of a sidecar, which this locks.
    pub fn sidecar_run(&mut self, name: &str) -> Result<Option<String>> {
        let run: Option<String> = self.value("SELECT run FROM sidecars WHERE name = ?1", params![name])?;
        run.iter().try_for_each(|run| self.lock(&Lock::run(run)))?;
        Ok(run)
    }

    /// The latest run of the store's sidecar, if it has exactly one.
    pub fn only_sidecar_run(&mut self) -> Result<Option<String>> {
        self.value("SELECT run FROM sidecars WHERE (SELECT COUNT(*) FROM sidecars) = 1", params![])
    }

    pub fn set_sidecar_run(&mut self, name: &str, run: &str) -> Result<()> {
        let sql = "INSERT INTO sidecars VALUES (?1, ?2) ON CONFLICT (name) DO UPDATE SET run = excluded.run";
        self.defer(sql, params![name, run])
    }
}
