//! Reading the audit log, a page at a time.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Record;
use super::index::search::Search;
use super::index::term;
use crate::base::clock::{Timestamp, typed_time};
pub use crate::store::tables::audit_pages::Stored;
use crate::store::tables::audit_pages::Window;
use crate::store::{Result, Tx};

pub const MAX_PAGE: u32 = 1000;
/// As a `reason`, it finds every refusal.
pub const ANY_REASON: &str = "any";

/// A record must meet every condition that is set.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Filter {
    pub run: Option<String>,
    /// Text that the record contains, in any letter case. No index has it.
    pub search: Option<String>,
    /// With or without a port.
    pub host: Option<String>,
    /// With or without its toolset.
    pub tool: Option<String>,
    /// allow, ask or deny; of an approval, approved, denied, expired or void.
    pub verdict: Option<String>,
    /// A refusal's code, or `any`.
    pub reason: Option<String>,
    pub approver: Option<String>,
    pub kind: Option<String>,
    /// Only records of this time or later: RFC 3339, a day in UTC, or 2h for two hours ago.
    #[serde(deserialize_with = "typed_time")]
    #[schemars(with = "Option<String>")]
    pub since: Option<Timestamp>,
    /// Only records from before this time.
    #[serde(deserialize_with = "typed_time")]
    #[schemars(with = "Option<String>")]
    pub until: Option<Timestamp>,
    /// Only records with a higher number.
    pub after: Option<i64>,
    /// Only records with a lower number.
    pub before: Option<i64>,
    pub newest_first: bool,
    /// At most 1000.
    pub limit: Option<u32>,
}

impl Filter {
    /// Whether it finds only what has been indexed. `report::records` brings the index up to date first.
    pub fn needs_index(&self, owner: Option<&str>) -> bool {
        !term::of_fields(self).is_empty()
            || self.since.or(self.until).is_some()
            || (owner.is_some() && self.run.is_none())
    }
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
        let damaged = || Record {
            run: self.run.clone(),
            message: Some("This record is damaged; run `tollgate audit verify`.".into()),
            ..Record::default()
        };
        let record = serde_json::from_str::<Record>(&self.record).ok().filter(|record| record.v != 0);
        Numbered { seq: self.seq, record: record.unwrap_or_else(damaged) }
    }

    pub(super) fn time(&self) -> Option<Timestamp> {
        #[derive(Deserialize)]
        struct Dated {
            at: Timestamp,
        }
        serde_json::from_str::<Dated>(&self.record).ok().map(|dated| dated.at)
    }
}

pub fn page(tx: &mut Tx<'_>, filter: &Filter) -> Result<Vec<Stored>> {
    page_for(tx, filter, None)
}

/// With an `owner`, only the records of their runs.
pub fn page_for(tx: &mut Tx<'_>, filter: &Filter, owner: Option<&str>) -> Result<Vec<Stored>> {
    let (run, text) = (filter.run.as_deref(), filter.search.as_deref().filter(|text| !text.is_empty()));
    if let Some((run, owner)) = run.zip(owner)
        && tx.owners_of_runs(&[run])?.get(run).is_none_or(|actual| actual != owner)
    {
        return Ok(Vec::new());
    }
    let window = Window {
        after: filter.after.unwrap_or(i64::MIN),
        before: filter.before.unwrap_or(i64::MAX),
        newest_first: filter.newest_first,
        limit: filter.limit.unwrap_or(MAX_PAGE).min(MAX_PAGE),
    };
    if !filter.needs_index(owner) {
        return tx.records_within(window, run, text);
    }
    let mut terms = term::of_fields(filter);
    terms.extend(run.map(term::of_run).or(owner.map(term::of_owner)));
    let time = filter.since.map_or(0, Timestamp::millis)..filter.until.map_or(i64::MAX, Timestamp::millis);
    Search { terms, time: filter.since.or(filter.until).map(|_| time), text, window }.page(tx)
}
