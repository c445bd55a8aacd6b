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
pub struct Additions {
    stretches: Vec<Stretch>,
    last: Option<Logged>,
}

/// Records in a row, of one block and one run, that have the same terms. A busy run makes long ones.
struct Stretch {
    block: i64,
    run: Option<String>,
    terms: Vec<Term>,
    records: Vec<(i64, Timestamp)>,
}

impl Additions {
    pub fn note(&mut self, logged: Logged) {
        let Logged { seq, run, record } = &logged;
        let is_like = |last: &Logged| {
            block_of(last.seq) == block_of(*seq) && last.run == *run && term::are_same(&last.record, record)
        };
        if !self.last.as_ref().is_some_and(is_like) {
            let (run, terms) = (run.clone(), term::of_record(record));
            self.stretches.push(Stretch { block: block_of(*seq), run, terms, records: Vec::new() });
        }
        self.stretches.last_mut().into_iter().for_each(|stretch| stretch.records.push((*seq, record.at)));
        self.last = Some(logged);
    }

    pub fn store(self, tx: &mut Tx<'_>) -> Result<()> {
        let runs: BTreeSet<_> = self.stretches.iter().filter_map(|stretch| stretch.run.as_deref()).collect();
        let owners = tx.owners_of_runs(&Vec::from_iter(runs))?;
        for stretches in self.stretches.chunk_by(|one, next| one.block == next.block) {
            let records = || stretches.iter().flat_map(|stretch| &stretch.records);
            let Some(&(last, _)) = records().next_back() else { continue };
            add_terms(tx, block_of(last), stretches, &owners)?;
            let mut times = Times::decode(&tx.spans_of_block(block_of(last))?);
            records().for_each(|(seq, at)| times.add(place_of(*seq), *at));
            tx.put_times(&times.row(block_of(last), last))?;
        }
        Ok(())
    }
}

fn add_terms(
    tx: &mut Tx<'_>,
    block: i64,
    stretches: &[Stretch],
    owners: &BTreeMap<String, String>,
) -> Result<()> {
    let mut by_term = HashMap::<_, Vec<i64>>::new();
    for Stretch { run, terms, records, .. } in stretches {
        let owner = run.as_ref().and_then(|run| owners.get(run)).map(|owner| term::of_owner(owner));
        for term in terms.iter().cloned().chain(run.as_deref().map(term::of_run)).chain(owner) {
            by_term.entry(term).or_default().extend(records.iter().map(|(seq, _)| seq));
        }
    }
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
