//! Reading the audit log, a page at a time.

use serde::{Deserialize, Serialize};

use super::Record;
use crate::store::sql::{Row, params};
use crate::store::{Result, Tx};

pub const MAX_PAGE: u32 = 1000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Filter {
    pub run: Option<String>,
    /// Text that the record contains, in any letter case.
    pub search: Option<String>,
    /// Only records with a higher number.
    pub after: Option<i64>,
    /// Only records with a lower number.
    pub before: Option<i64>,
    pub newest_first: bool,
    pub limit: Option<u32>,
}

/// A record exactly as it was hashed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stored {
    pub seq: i64,
    pub run: Option<String>,
    pub record: String,
    pub hash: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Numbered {
    pub seq: i64,
    #[serde(flatten)]
    pub record: Record,
}

impl Stored {
    /// A record that somebody has damaged still shows, as one that says so.
    pub fn parsed(&self) -> Numbered {
        let damaged = |_| Record {
            message: Some("This record is damaged; run `tollgate audit verify`.".into()),
            ..Record::default()
        };
        Numbered { seq: self.seq, record: serde_json::from_str(&self.record).unwrap_or_else(damaged) }
    }
}

pub fn page(tx: &mut Tx<'_>, filter: &Filter) -> Result<Vec<Stored>> {
    page_for(tx, filter, None)
}

/// With an `owner`, only the records of their runs.
pub fn page_for(tx: &mut Tx<'_>, filter: &Filter, owner: Option<&str>) -> Result<Vec<Stored>> {
    let of_owner = if owner.is_some() { "run IN (SELECT id FROM runs WHERE owner = ?6)" } else { "?6 = ''" };
    let owner = owner.unwrap_or_default();
    let of_run = if filter.run.is_some() { "run = ?1" } else { "?1 = ''" };
    let order = if filter.newest_first { "DESC" } else { "ASC" };
    let sql = format!(
        r"SELECT seq, run, record, hash FROM audit_log
          WHERE {of_run} AND {of_owner} AND seq > ?2 AND seq < ?3 AND (?4 = '%%' OR LOWER(record) LIKE ?4 ESCAPE '\')
          ORDER BY seq {order} LIMIT ?5"
    );
    let search = filter.search.as_deref().unwrap_or_default().to_ascii_lowercase();
    let like = format!("%{}%", search.replace('\\', r"\\").replace('%', r"\%").replace('_', r"\_"));
    let (after, before) = (filter.after.unwrap_or(i64::MIN), filter.before.unwrap_or(i64::MAX));
    let (run, limit) =
        (filter.run.as_deref().unwrap_or_default(), filter.limit.unwrap_or(MAX_PAGE).min(MAX_PAGE));
    tx.all(&sql, params![run, after, before, like, limit, owner], |row: &mut Row| {
        // A column of the wrong type was changed from outside. It reads as empty and fails its hash.
        Ok(Stored {
            seq: row.take()?,
            run: row.take().unwrap_or_default(),
            record: row.take().unwrap_or_default(),
            hash: hex::encode(row.take::<Vec<u8>>().unwrap_or_default()),
        })
    })
}
