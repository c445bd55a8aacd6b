//! The index by which records are found, at a cost that hardly grows with the log.
//!
//! The log is cut into blocks. For each term, such as a host or a verdict, a block has one row with the set of its
//! records that have the term. So a common term costs a bit for each record, and a search intersects a few rows.

mod members;
pub(super) mod search;
pub(super) mod term;
mod times;

use std::collections::{BTreeMap, HashMap};

use self::members::Members;
use self::term::Term;
use self::times::Times;
use super::Record;
use crate::base::clock::Timestamp;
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

/// What some records add to the index. They come in the log's order, after all that were added before.
#[derive(Default)]
pub struct Additions(Vec<Block>);

#[derive(Default)]
struct Block {
    number: i64,
    times: Vec<(i64, Timestamp)>,
    by_term: HashMap<Term, Vec<i64>>,
    by_run: BTreeMap<String, Vec<i64>>,
}

impl Additions {
    pub fn note(&mut self, Logged { seq, run, record }: &Logged) {
        if self.0.last().is_none_or(|block| block.number != block_of(*seq)) {
            self.0.push(Block { number: block_of(*seq), ..Block::default() });
        }
        let Some(block) = self.0.last_mut() else { return };
        block.times.push((*seq, record.at));
        term::of_record(record)
            .into_iter()
            .for_each(|term| block.by_term.entry(term).or_default().push(*seq));
        run.iter().for_each(|run| block.by_run.entry(run.clone()).or_default().push(*seq));
    }

    pub fn store(self, tx: &mut Tx<'_>) -> Result<()> {
        for Block { number, times, mut by_term, by_run } in self.0 {
            let owners = tx.owners_of_runs(&Vec::from_iter(by_run.keys().map(String::as_str)))?;
            for (run, seqs) in by_run {
                if let Some(owner) = owners.get(&run) {
                    by_term.entry(term::of_owner(owner)).or_default().extend(&seqs);
                }
                by_term.insert(term::of_run(&run), seqs);
            }
            add_terms(tx, number, by_term)?;
            let mut spans = Times::decode(&tx.spans_of_block(number)?);
            times.iter().for_each(|(seq, at)| spans.add(place_of(*seq), *at));
            tx.put_times(&spans.row(number, times.last().map_or(0, |(seq, _)| *seq)))?;
        }
        Ok(())
    }
}

fn add_terms(tx: &mut Tx<'_>, block: i64, by_term: HashMap<Term, Vec<i64>>) -> Result<()> {
    let by_key: BTreeMap<_, _> = by_term.into_iter().map(|(term, seqs)| (term.key(), seqs)).collect();
    let keys: Vec<_> = by_key.keys().map(Vec::as_slice).collect();
    let stored: HashMap<_, _> = tx.terms_in_block(&keys, block)?.into_iter().collect();
    let row = |(term, seqs): (Vec<u8>, Vec<i64>)| {
        let mut members = Members::decode(stored.get(&term).map_or(&[], Vec::as_slice));
        seqs.iter().for_each(|seq| members.insert(place_of(*seq)));
        TermRow { term, block, last: seqs.into_iter().max().unwrap_or_default(), members: members.encode() }
    };
    tx.put_terms(&by_key.into_iter().map(row).collect::<Vec<_>>())
}
