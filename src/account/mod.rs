//! The account of a run: what it and its descendants did, told from their records as a person would tell it.
//! `tollgate log` and the console both show this. Any text in it may come from the agent.

mod old_grants;
mod repeats;
pub mod routine;
mod step;
mod summary;
mod tell;

use std::collections::HashMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::old_grants::OldGrants;
use self::repeats::{REACH, has_mcp_call};
pub use self::step::{Outcome, Step, StepKind};
pub use self::summary::{Summary, Usage, summary};
use self::tell::Teller;
use crate::audit::Record;
use crate::audit::arguments::{self, Opened};
use crate::base::tasks::run_blocking;
use crate::run::create::MAX_DEPTH;
use crate::store::tables::account::FamilyRow;
use crate::store::tables::arguments::RecordRow;
use crate::store::{Result, Store, Tx};

const USUAL_STEPS: u32 = 200;
const MAX_STEPS: u32 = 1000;
/// A page also ends once it has read this many records, or arguments of this size.
const MAX_RECORDS: usize = 20_000;
const MAX_ARGUMENT_BYTES: usize = 2 << 20;
/// No fewer than [`REACH`], so that only the first read of a page can repeat what came before the page.
const RECORDS_AT_A_TIME: u32 = REACH as u32;

/// Which page is wanted.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Wanted {
    /// The `last` of the page before.
    pub after: i64,
    /// Steps: 200 by default, at most 1000. A record's steps stay together.
    pub limit: Option<u32>,
    pub only: Option<Only>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Only {
    Commands,
    Edits,
    Tools,
    Requests,
    Refused,
    Failed,
    Approvals,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "AccountPage")]
pub struct Page {
    /// The oldest first. There may be none although more follow.
    pub steps: Vec<Step>,
    /// The number of the last record that it covers.
    pub last: i64,
    pub has_more: bool,
}

pub async fn page(store: &Store, run: &str, wanted: &Wanted) -> Result<Page> {
    let limit = wanted.limit.unwrap_or(USUAL_STEPS).clamp(1, MAX_STEPS) as usize;
    let (mut teller, mut last) = (Teller::new(wanted.only), wanted.after);
    let (mut records, mut bytes, mut old_grants) = (0, 0, OldGrants::default());
    loop {
        let id = run.to_owned();
        let reading = store.browse(move |tx| {
            let rows = tx.family_records(&id, last, RECORDS_AT_A_TIME)?;
            let family = Family::new(&id, if rows.is_empty() { Vec::new() } else { tx.family_rows(&id)? });
            Ok((Told::all(tx, rows), family))
        });
        let (mut told, family) = reading.await?;
        old_grants.mark(store, run, records_in(&mut told)).await?;
        if records == 0 && last > 0 && told.iter().filter_map(|one| one.record.as_ref()).any(has_mcp_call) {
            let id = run.to_owned();
            let reading = store.browse(move |tx| {
                let rows = tx.family_records_up_to(&id, last, RECORDS_AT_A_TIME)?;
                Ok(Told::all(tx, rows))
            });
            let mut earlier = reading.await?;
            old_grants.mark(store, run, records_in(&mut earlier)).await?;
            run_blocking(|| earlier.iter().for_each(|one| teller.recall(one)));
        }
        let is_last_read = told.len() < RECORDS_AT_A_TIME as usize;
        let is_full = run_blocking(|| {
            told.into_iter().any(|one| {
                let is_full =
                    teller.steps() >= limit || records >= MAX_RECORDS || bytes >= MAX_ARGUMENT_BYTES;
                if !is_full {
                    (last, records, bytes) = (one.seq, records + 1, bytes + one.size);
                    teller.add(one, &family);
                }
                is_full
            })
        });
        if is_full || is_last_read {
            return Ok(Page { steps: teller.finish(), last, has_more: is_full });
        }
    }
}

/// A record with its arguments.
struct Told {
    seq: i64,
    /// None if it is damaged.
    record: Option<Record>,
    arguments: Opened,
    /// Of the arguments.
    size: usize,
}

fn records_in(told: &mut [Told]) -> Vec<&mut Record> {
    told.iter_mut().filter_map(|one| one.record.as_mut()).collect()
}

impl Told {
    fn all(tx: &Tx<'_>, rows: Vec<RecordRow>) -> Vec<Self> {
        rows.into_iter().map(|row| Self::of(tx, row)).collect()
    }

    fn of(tx: &Tx<'_>, RecordRow { seq, record, arguments }: RecordRow) -> Self {
        let record: Option<Record> = serde_json::from_str(&record).ok();
        let size = arguments.as_ref().map_or(0, |row| row.sealed.len());
        let arguments =
            record.as_ref().map_or(Opened::NotRecorded, |it| arguments::open(tx.key, it, arguments));
        Self { seq, record, arguments, size }
    }
}

/// The run that the account is of, and its descendants.
struct Family {
    top: String,
    rows: HashMap<String, FamilyRow>,
}

impl Family {
    fn new(top: &str, rows: Vec<FamilyRow>) -> Self {
        Self { top: top.to_owned(), rows: rows.into_iter().map(|row| (row.id.clone(), row)).collect() }
    }

    /// How many generations below the top a run is.
    fn depth(&self, run: &str) -> usize {
        let line = std::iter::successors(Some(run), |run| self.rows.get(*run)?.parent.as_deref());
        line.take(MAX_DEPTH + 1).take_while(|run| *run != self.top).count()
    }
}
