//! The arguments of tool calls. They are sealed apart from the chain, and their record has only a salted digest.
//! So they can be erased while the log still verifies, and then not even a short one can be guessed.

pub mod mask;

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;

use super::{Kind, Record};
use crate::base::clock::Timestamp;
use crate::base::crypto::{hash, random_bytes};
use crate::base::text::count;
use crate::store::key::StoreKey;
use crate::store::tables::arguments::{ArgumentsRow, RecordRow, SEALED_AS};
use crate::store::{Result, Store, Tx, chain};

const MAX_PER_CALL: usize = 64 << 10;
/// For a request that carries several calls.
const MAX_PER_RECORD: usize = 128 << 10;
const SALT: usize = 16;
const RUNS_AT_A_TIME: u32 = 50;
const RECORDS_AT_A_TIME: u32 = 200;

/// The arguments of one call.
pub struct Kept {
    pub args: Value,
    /// Whether part of them was left out.
    pub is_cut: bool,
}

/// The arguments of a record's tool calls, on their way into the log.
#[derive(Clone, Debug)]
pub struct Sealed {
    pub(super) digest: String,
    pub(super) bytes: Arc<[u8]>,
}

/// The arguments of a call that is still open. They are sealed only with its record, since the store key may be
/// rotated meanwhile.
pub struct Masked(Vec<u8>);

impl Masked {
    /// `all` is in the order of the record's `tools`. `mask_keys` hides the keys that are known.
    pub fn new(all: &[&Value], mask_keys: &dyn Fn(&str) -> String) -> Self {
        let room = (MAX_PER_RECORD / all.len().max(1)).min(MAX_PER_CALL);
        let mut plain = random_bytes::<SALT>().to_vec();
        // A line for each, so that none is nested deeper than it was when it was parsed.
        for (args, is_cut) in all.iter().map(|args| mask::masked(args, room, mask_keys)) {
            plain.push(if is_cut { b'~' } else { b'=' });
            plain.extend_from_slice(args.to_string().as_bytes());
            plain.push(b'\n');
        }
        plain.shrink_to_fit();
        Self(plain)
    }

    pub fn seal(&self, key: &StoreKey) -> Option<Sealed> {
        Some(Sealed { digest: digest(&self.0), bytes: key.seal(SEALED_AS, &self.0).ok()?.into() })
    }
}

fn digest(plain: &[u8]) -> String {
    hex::encode(hash([plain]))
}

/// What there is of a record's arguments.
pub enum Opened {
    NotRecorded,
    Erased,
    /// The row is not the one that the record vouches for.
    Altered,
    Kept(Vec<Kept>),
}

pub fn open(key: &StoreKey, record: &Record, row: Option<ArgumentsRow>) -> Opened {
    let read = |line: &[u8]| {
        let (mark, json) = line.split_first()?;
        Some(Kept { args: serde_json::from_slice(json).unwrap_or_default(), is_cut: *mark == b'~' })
    };
    match row.map(|row| genuine(key, record, row)) {
        _ if record.arguments.is_none() => Opened::NotRecorded,
        None => Opened::Erased,
        Some(None) => Opened::Altered,
        Some(Some(lines)) => Opened::Kept(lines.split(|byte| *byte == b'\n').filter_map(read).collect()),
    }
}

/// The lines in the row. Its run and time count too, since they decide when it is erased.
fn genuine(
    key: &StoreKey,
    record: &Record,
    ArgumentsRow { run, at, sealed }: ArgumentsRow,
) -> Option<Vec<u8>> {
    let plain = key.open(SEALED_AS, sealed).ok()?;
    let is_its = record.run == Some(run) && record.at == at && record.arguments == Some(digest(&plain));
    plain.get(SALT..).filter(|_| is_its).map(<[u8]>::to_vec)
}

/// The first record whose arguments were changed, or removed with no record of that, and what is wrong with it.
/// The chain must have been verified.
pub(super) fn first_problem(tx: &mut Tx<'_>) -> Result<Option<(i64, String)>> {
    // For each run, the newest record without its arguments that no erasure has explained yet.
    let (mut missing, mut after) = (HashMap::<Option<String>, (Timestamp, i64)>::new(), 0);
    loop {
        let rows = tx.records_about_arguments(after, RECORDS_AT_A_TIME)?;
        let Some(last) = rows.last() else { break };
        after = last.seq;
        for RecordRow { seq, record, arguments } in rows {
            let Ok(record) = serde_json::from_str::<Record>(&record) else { continue };
            if let Some(up_to) = record.erased_up_to {
                if missing.get(&record.run).is_some_and(|(at, _)| *at <= up_to) {
                    missing.remove(&record.run);
                }
            } else if record.arguments.is_some() {
                match arguments.map(|row| genuine(tx.key, &record, row)) {
                    Some(Some(_)) => {}
                    Some(None) => {
                        return Ok(Some((seq, format!("the arguments of record {seq} were changed"))));
                    }
                    None => {
                        let newest = missing.entry(record.run).or_default();
                        *newest = (*newest).max((record.at, seq));
                    }
                }
            }
        }
    }
    let first = missing.into_values().map(|(_, seq)| seq).min();
    Ok(first.map(|seq| (seq, format!("the arguments of record {seq} were removed outside Tollgate"))))
}

/// Erases the arguments that are older than `before`, of all runs or of one with its descendants, and records that for
/// each run. Returns the number of records that lost theirs.
pub async fn erase(store: &Store, run: Option<String>, before: Timestamp, by: Option<String>) -> Result<u64> {
    let mut total = 0;
    loop {
        let (of, by) = (run.clone(), by.clone());
        let erasing = store.write(chain::lock(), move |tx| {
            let erased = tx.erase_arguments(of.as_deref(), before, RUNS_AT_A_TIME)?;
            for row in &erased {
                let record = Record {
                    erased_up_to: Some(row.up_to),
                    approver: by.clone(),
                    message: Some(format!("of {}", count(row.records, "record"))),
                    ..Record::new(Kind::ArgumentsErased)
                };
                tx.log(record.entry([row.run.clone()].into()));
            }
            Ok(erased)
        });
        let erased = erasing.await?;
        total += erased.iter().map(|row| row.records).sum::<u64>();
        // A run that goes on could add more for ever.
        if erased.is_empty() || (run.is_some() && erased.len() < RUNS_AT_A_TIME as usize) {
            return Ok(total);
        }
    }
}
