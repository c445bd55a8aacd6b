//! The sealed arguments of tool calls. They lie beside the audit log, so that they can be erased while its chain stays whole.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::base::clock::Timestamp;
use crate::store::sql::{Database, Param, Row, insert_rows, params};
use crate::store::{Result, Tx};

/// The name that they are sealed under. The digest ties them to their record.
pub const SEALED_AS: &str = "the arguments of tool calls";

/// Starts a statement in which `family` has the run `?1` and its descendants.
pub(super) const WITH_FAMILY: &str = "WITH RECURSIVE family (id, root) AS (
    SELECT id, root FROM runs WHERE id = ?1
    UNION ALL SELECT runs.id, runs.root FROM runs JOIN family ON runs.root = family.root AND runs.parent = family.id)";

/// The arguments of all the tool calls in one record.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SealedArguments {
    /// The time of the record.
    pub at: Timestamp,
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    pub sealed: Arc<[u8]>,
}

/// A record is staged as JSON, where a list of numbers would be four times as long.
fn to_base64<S: Serializer>(bytes: &[u8], serializer: S) -> std::result::Result<S::Ok, S::Error> {
    serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Arc<[u8]>, D::Error> {
    BASE64_STANDARD.decode(String::deserialize(deserializer)?).map(Arc::from).map_err(de::Error::custom)
}

/// Each comes with the number and the run of its record.
pub(in crate::store) fn insert(
    database: &mut dyn Database,
    all: &[(i64, Option<&str>, &SealedArguments)],
) -> Result<()> {
    let rows = all.iter().map(|&(seq, run, SealedArguments { at, sealed })| {
        [Param::Int(seq), Param::Text(run.unwrap_or_default()), Param::Int(at.millis()), Param::Bytes(sealed)]
    });
    // A number is used twice only after somebody has cut the log, which must not stop it for good.
    let replacing =
        "ON CONFLICT (seq) DO UPDATE SET run = excluded.run, at = excluded.at, sealed = excluded.sealed";
    insert_rows(database, "tool_arguments", &Vec::from_iter(rows), replacing)
}

/// A record, and the row of arguments that has its number.
pub struct RecordRow {
    pub seq: i64,
    pub record: String,
    pub arguments: Option<ArgumentsRow>,
}

pub struct ArgumentsRow {
    pub run: String,
    pub at: Timestamp,
    pub sealed: Vec<u8>,
}

impl RecordRow {
    pub(super) const SELECT: &str = "SELECT log.seq, log.record, kept.seq, kept.run, kept.at, kept.sealed
        FROM audit_log AS log LEFT JOIN tool_arguments AS kept ON kept.seq = log.seq";

    /// A column of the wrong type was changed from outside. It reads as empty, and then fails its check.
    pub(super) fn read(row: &mut Row) -> Result<Self> {
        let (seq, record) = (row.take()?, row.take().unwrap_or_default());
        let arguments = row.take::<Option<i64>>()?.map(|_| ArgumentsRow {
            run: row.take().unwrap_or_default(),
            at: row.take().unwrap_or_default(),
            sealed: row.take().unwrap_or_default(),
        });
        Ok(Self { seq, record, arguments })
    }
}

/// What was erased of one run.
pub struct ErasedRow {
    pub run: String,
    pub records: u64,
    /// The time of the newest of them.
    pub up_to: Timestamp,
}

impl Tx<'_> {
    /// At least the records that have arguments or tell of their erasure, in order.
    pub fn records_about_arguments(&mut self, after: i64, limit: u32) -> Result<Vec<RecordRow>> {
        let select = RecordRow::SELECT;
        let sql = format!(
            r#"{select} WHERE log.seq > ?1 AND log.record LIKE '%"arguments%' ORDER BY log.seq LIMIT ?2"#
        );
        self.all(&sql, params![after, limit], RecordRow::read)
    }

    /// Erases what is older than `before`, for at most `runs` runs. With `of`, only for that run and its descendants.
    pub fn erase_arguments(
        &mut self,
        of: Option<&str>,
        before: Timestamp,
        runs: u32,
    ) -> Result<Vec<ErasedRow>> {
        let (start, which) = match of {
            Some(_) => (WITH_FAMILY, "run IN (SELECT id FROM family)"),
            None => {
                ("", "?1 = '' AND run IN (SELECT run FROM tool_arguments WHERE at < ?2 ORDER BY at LIMIT ?3)")
            }
        };
        let sql = format!(
            "{start} SELECT run, COUNT(*), MAX(at) FROM tool_arguments WHERE {which} AND at < ?2 GROUP BY run LIMIT ?3"
        );
        let erased = self.all(&sql, params![of.unwrap_or_default(), before, runs], |row| {
            Ok(ErasedRow { run: row.take()?, records: row.take()?, up_to: row.take()? })
        })?;
        for ErasedRow { run, up_to, .. } in &erased {
            self.database
                .defer("DELETE FROM tool_arguments WHERE run = ?1 AND at <= ?2", params![run, *up_to])?;
        }
        Ok(erased)
    }

    /// For when the records up to this one are removed.
    pub fn remove_arguments_up_to(&mut self, seq: i64) -> Result<()> {
        self.database.defer("DELETE FROM tool_arguments WHERE seq <= ?1", params![seq])
    }
}
