//! Reading pages of `audit_log`.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::arguments::WITH_FAMILY;
use super::lists::{Bindings, containing};
use crate::store::sql::{Dialect, Param, Row, params};
use crate::store::{Result, Tx};

/// A record exactly as it was hashed.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "AuditRecord")]
pub struct Stored {
    pub seq: i64,
    pub run: Option<String>,
    pub record: String,
    pub hash: String,
}

/// Where in the log a page lies.
#[derive(Clone, Copy)]
pub struct Window {
    /// Both ends are left out.
    pub after: i64,
    pub before: i64,
    pub newest_first: bool,
    pub limit: u32,
}

impl Tx<'_> {
    /// `text` is looked for in each record, in any letter case.
    pub fn records_within(
        &mut self,
        window: Window,
        run: Option<&str>,
        text: Option<&str>,
    ) -> Result<Vec<Stored>> {
        let (pattern, mut values) = (text.map(containing), Bindings::default());
        let [after, before, limit] =
            [window.after, window.before, window.limit.into()].map(|it| values.one(Param::Int(it)));
        let way = direction(window.newest_first);
        let (range, order) = match run.map(|run| values.one(Param::Text(run))) {
            // Given `run = ?`, PostgreSQL may read the whole log in order, looking for a long run that ended long ago.
            Some(run) if self.database.dialect() == Dialect::Postgres => (
                format!("(run, seq) > ({run}, {after}) AND (run, seq) < ({run}, {before})"),
                format!("run {way}, seq {way}"),
            ),
            // SQLite would seek only to the run in that form, and then scan its records.
            Some(run) => (format!("run = {run} AND seq > {after} AND seq < {before}"), format!("seq {way}")),
            None => (format!("seq > {after} AND seq < {before}"), format!("seq {way}")),
        };
        let has_text = and_like(pattern.as_deref(), &mut values);
        self.all(
            &format!("{SELECT} WHERE {range} {has_text} ORDER BY {order} LIMIT {limit}"),
            &values.0,
            stored,
        )
    }

    /// The next records in order, with their hashes left empty.
    pub fn records_after(&mut self, seq: i64, limit: u32) -> Result<Vec<Stored>> {
        let sql = "SELECT seq, run, record FROM audit_log WHERE seq > ?1 ORDER BY seq LIMIT ?2";
        self.all(sql, params![seq, limit], stored)
    }

    /// Those of these records that exist and have `text`.
    pub fn records_numbered(
        &mut self,
        seqs: &[i64],
        text: Option<&str>,
        newest_first: bool,
    ) -> Result<Vec<Stored>> {
        if seqs.is_empty() {
            return Ok(Vec::new());
        }
        let (pattern, mut values) = (text.map(containing), Bindings::default());
        let seqs = values.list(seqs.iter().copied().map(Param::Int));
        let (has_text, way) = (and_like(pattern.as_deref(), &mut values), direction(newest_first));
        self.all(&format!("{SELECT} WHERE seq IN {seqs} {has_text} ORDER BY seq {way}"), &values.0, stored)
    }

    /// The next records of a run and its descendants that name an amount.
    pub fn records_with_amounts(&mut self, run: &str, after: i64, limit: u32) -> Result<Vec<Stored>> {
        let sql = format!(
            "{WITH_FAMILY}
             {SELECT} WHERE run IN (SELECT id FROM family) AND seq > ?2 AND record LIKE '%usd\":%'
             ORDER BY seq LIMIT ?3"
        );
        self.all(&sql, params![run, after, limit], stored)
    }
}

const SELECT: &str = "SELECT seq, run, record, hash FROM audit_log";

pub(super) fn direction(newest_first: bool) -> &'static str {
    if newest_first { "DESC" } else { "ASC" }
}

fn and_like<'a>(pattern: Option<&'a str>, values: &mut Bindings<'a>) -> String {
    let like = |pattern| format!(r"AND LOWER(record) LIKE {} ESCAPE '\'", values.one(Param::Text(pattern)));
    pattern.map(like).unwrap_or_default()
}

/// A column of the wrong type was changed from outside. It reads as empty and fails its hash.
fn stored(row: &mut Row) -> Result<Stored> {
    Ok(Stored {
        seq: row.take()?,
        run: row.take().unwrap_or_default(),
        record: row.take().unwrap_or_default(),
        hash: hex::encode(row.take::<Vec<u8>>().unwrap_or_default()),
    })
}
