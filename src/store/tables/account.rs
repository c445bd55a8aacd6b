//! What the account of a run is told from: the run with its descendants, and their records.

use super::arguments::{RecordRow, WITH_FAMILY};
use super::lists::Bindings;
use crate::base::money::Money;
use crate::store::sql::{Param, Row, params};
use crate::store::{Result, Tx};

pub struct FamilyRow {
    pub id: String,
    pub parent: Option<String>,
    pub profile: String,
    /// With that of its descendants.
    pub spent: Money,
}

impl Tx<'_> {
    /// A run and its descendants, the oldest first. Empty if there is no such run.
    pub fn family_rows(&mut self, run: &str) -> Result<Vec<FamilyRow>> {
        let sql = format!(
            "{WITH_FAMILY} SELECT id, parent, profile, spent FROM runs
             WHERE id IN (SELECT id FROM family) ORDER BY created_at, id"
        );
        self.all(&sql, params![run], |row| {
            Ok(FamilyRow { id: row.take()?, parent: row.take()?, profile: row.take()?, spent: row.take()? })
        })
    }

    /// The records of a run and its descendants with their arguments, in order.
    pub fn family_records(&mut self, run: &str, after: i64, limit: u32) -> Result<Vec<RecordRow>> {
        let sql = format!(
            "{WITH_FAMILY} {} WHERE log.seq IN (
                 SELECT seq FROM audit_log WHERE run IN (SELECT id FROM family) AND seq > ?2 ORDER BY seq LIMIT ?3)
             ORDER BY log.seq",
            RecordRow::SELECT
        );
        self.all(&sql, params![run, after, limit], RecordRow::read)
    }

    pub fn numbered_records(&mut self, numbers: &[i64]) -> Result<Vec<RecordRow>> {
        if numbers.is_empty() {
            return Ok(Vec::new());
        }
        let mut values = Bindings::default();
        let list = values.list(numbers.iter().copied().map(Param::Int));
        let sql = format!("{} WHERE log.seq IN {list} ORDER BY log.seq", RecordRow::SELECT);
        self.all(&sql, &values.0, RecordRow::read)
    }

    /// As [`Self::family_records`], but the last ones up to and including a number.
    pub fn family_records_up_to(&mut self, run: &str, last: i64, limit: u32) -> Result<Vec<RecordRow>> {
        let sql = format!(
            "{WITH_FAMILY} {} WHERE log.seq IN (
                 SELECT seq FROM audit_log WHERE run IN (SELECT id FROM family) AND seq <= ?2 ORDER BY seq DESC LIMIT ?3)
             ORDER BY log.seq",
            RecordRow::SELECT
        );
        self.all(&sql, params![run, last, limit], RecordRow::read)
    }

    /// The first `approval_decided` records of a run and its descendants.
    pub fn family_decisions(&mut self, run: &str, limit: u32) -> Result<Vec<String>> {
        let sql = format!(
            "{WITH_FAMILY} SELECT record FROM audit_log
             WHERE run IN (SELECT id FROM family) AND record LIKE ?2 ORDER BY seq LIMIT ?3"
        );
        self.all(&sql, params![run, r#"%"kind":"approval_decided"%"#, limit], Row::take)
    }

    /// As [`Self::family_records`], without the arguments.
    pub fn bare_family_records(&mut self, run: &str, after: i64, limit: u32) -> Result<Vec<(i64, String)>> {
        let sql = format!(
            "{WITH_FAMILY} SELECT seq, record FROM audit_log
             WHERE run IN (SELECT id FROM family) AND seq > ?2 ORDER BY seq LIMIT ?3"
        );
        self.all(&sql, params![run, after, limit], |row| Ok((row.take()?, row.take().unwrap_or_default())))
    }
}
