//! The index by which records are found, at a cost that hardly grows with the log.
//!
//! The log is cut into blocks. For each term, such as a host or a verdict, a block has one row with the set of its
//! records that have the term. So a common term costs a bit for each record, and a search intersects a few rows.

mod members;
pub(super) mod search;
pub(super) mod term;
mod times;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use self::members::Members;
use self::times::Times;
use super::Record;
use crate::store::tables::audit_index::TermRow;
use crate::store::{Result, Tx};

/// Records in a block: about as many as have a bitmap that SQLite keeps within its page. Stored indexes depend on it.
const BLOCK: usize = 7168;

/// A record with its place in the log. One that is damaged has only a message that says so.
pub struct Logged {
    pub seq: i64,
    pub run: Option<String>,
    pub record: Record,
}

fn block_of(seq: i64) -> i64 {
    seq.div_euclid(BLOCK as i64)
}

fn place_of(seq: i64) -> usize {
    seq.rem_euclid(BLOCK as i64) as usize
}

/// The records come in the log's order, after all that were added before.
pub fn add(tx: &mut Tx<'_>, records: &[Logged]) -> Result<()> {
    let runs: BTreeSet<_> = records.iter().filter_map(|logged| logged.run.as_deref()).collect();
    let owners = tx.owners_of_runs(&Vec::from_iter(runs))?;
    for records in records.chunk_by(|one, next| block_of(one.seq) == block_of(next.seq)) {
        let Some(last) = records.last() else { continue };
        let block = block_of(last.seq);
        add_terms(tx, block, records, &owners)?;
        let mut times = Times::decode(&tx.spans_of_block(block)?);
        records.iter().for_each(|logged| times.add(place_of(logged.seq), logged.record.at));
        tx.put_times(&times.row(block, last.seq))?;
    }
    Ok(())
}

fn add_terms(
    tx: &mut Tx<'_>,
    block: i64,
    records: &[Logged],
    owners: &BTreeMap<String, String>,
) -> Result<()> {
    let mut by_term = HashMap::<_, Vec<i64>>::new();
    for Logged { seq, run, record } in records {
        let owner = run.as_ref().and_then(|run| owners.get(run));
        for term in term::of_record(record, run.as_deref(), owner.map(String::as_str)) {
            by_term.entry(term).or_default().push(*seq);
        }
    }
    let by_key: BTreeMap<_, _> = by_term.into_iter().map(|(term, seqs)| (term.key(), seqs)).collect();
    let keys: Vec<_> = by_key.keys().map(Vec::as_slice).collect();
    let stored: HashMap<_, _> = tx.terms_in_block(&keys, block)?.into_iter().collect();
    let row = |(term, seqs): (Vec<u8>, Vec<i64>)| {
        let mut members = Members::decode(stored.get(&term).map_or(&[], Vec::as_slice));
        seqs.iter().for_each(|seq| members.insert(place_of(*seq)));
        TermRow { term, block, last: seqs.last().copied().unwrap_or_default(), members: members.encode() }
    };
    tx.put_terms(&by_key.into_iter().map(row).collect::<Vec<_>>())
}
