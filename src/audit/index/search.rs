//! Finding the records that have several terms and lie within a time.

use std::collections::VecDeque;
use std::ops::Range;

use super::members::Members;
use super::term::Term;
use super::times::{SPAN, Times};
use super::{BLOCK, block_of};
use crate::store::tables::audit_index::Blocks;
use crate::store::tables::audit_pages::{Stored, Window};
use crate::store::tables::lists::MAX_LIST;
use crate::store::{Result, Tx};

/// Most pages are filled from their first block or two. One that is not may need many.
const ROWS_AT_FIRST: u32 = 4;
const ROWS_LATER: u32 = 256;

pub struct Search<'a> {
    pub terms: Vec<Term>,
    /// In milliseconds.
    pub time: Option<Range<i64>>,
    pub text: Option<&'a str>,
    pub window: Window,
}

impl Search<'_> {
    /// There must be a term or a time.
    pub fn page(&self, tx: &mut Tx<'_>) -> Result<Vec<Stored>> {
        let Window { after, before, newest_first, limit } = self.window;
        let conditions = self.terms.iter().map(|term| Condition::Term(term.key()));
        let mut lists: Vec<_> =
            conditions.chain(self.time.clone().map(Condition::Time)).map(BlockList::new).collect();
        let mut left = Blocks { low: block_of(after.max(0)), high: block_of(before), newest_first, limit: 0 };
        let (limit, mut found, mut candidates) = (limit as usize, Vec::new(), Vec::new());
        // The index knows no text and only rough times, so those can rule a candidate out.
        let mut batch = if self.time.is_some() { limit + SPAN } else { limit }.min(MAX_LIST);
        while let Some((block, members)) = next_shared(tx, &mut lists, &mut left)? {
            let mut places = members.places();
            while let Some(place) = if newest_first { places.next_back() } else { places.next() } {
                let seq = block.saturating_mul(BLOCK as i64).saturating_add(place as i64);
                candidates.extend((after < seq && seq < before).then_some(seq));
                if candidates.len() >= batch {
                    found.extend(self.confirmed(tx, &std::mem::take(&mut candidates))?);
                    if found.len() >= limit {
                        found.truncate(limit);
                        return Ok(found);
                    }
                    batch = (2 * batch).min(MAX_LIST);
                }
            }
        }
        found.extend(self.confirmed(tx, &candidates)?);
        found.truncate(limit);
        Ok(found)
    }

    fn confirmed(&self, tx: &mut Tx<'_>, candidates: &[i64]) -> Result<Vec<Stored>> {
        let mut records = tx.records_numbered(candidates, self.text, self.window.newest_first)?;
        if let Some(time) = &self.time {
            records.retain(|stored| stored.time().is_some_and(|at| time.contains(&at.millis())));
        }
        Ok(records)
    }
}

/// The next block that every list has, and the records in it that they all have. Each list skips ahead to where
/// the others are, so a rare term spares the reading of a common one.
fn next_shared(
    tx: &mut Tx<'_>,
    lists: &mut [BlockList],
    left: &mut Blocks,
) -> Result<Option<(i64, Members)>> {
    'blocks: while left.low <= left.high {
        let start = if left.newest_first { left.high } else { left.low };
        for list in lists.iter_mut() {
            let Some(block) = list.first_within(tx, *left)? else { return Ok(None) };
            if block != start {
                *(if left.newest_first { &mut left.high } else { &mut left.low }) = block;
                continue 'blocks;
            }
        }
        (left.low, left.high) =
            if left.newest_first { (left.low, start - 1) } else { (start + 1, left.high) };
        let mut members = Members::ALL;
        lists.iter().for_each(|list| members.keep_only(&list.first_members()));
        return Ok(Some((start, members)));
    }
    Ok(None)
}

enum Condition {
    Term(Vec<u8>),
    Time(Range<i64>),
}

/// The blocks that have a record that meets one condition, read as they are needed.
struct BlockList {
    condition: Condition,
    rows: VecDeque<(i64, Vec<u8>)>,
    /// How many rows to read next. None once there are no more.
    to_read: Option<u32>,
}

impl BlockList {
    fn new(condition: Condition) -> Self {
        Self { condition, rows: VecDeque::new(), to_read: Some(ROWS_AT_FIRST) }
    }

    /// Drops the blocks that are no longer among those `left`.
    fn first_within(&mut self, tx: &mut Tx<'_>, left: Blocks) -> Result<Option<i64>> {
        while self.rows.front().is_some_and(|(block, _)| !(left.low..=left.high).contains(block)) {
            self.rows.pop_front();
        }
        if let Some(limit) = self.to_read.filter(|_| self.rows.is_empty()) {
            let blocks = Blocks { limit, ..left };
            let rows = match &self.condition {
                Condition::Term(key) => tx.blocks_with_term(key, blocks)?,
                Condition::Time(time) => tx.blocks_in_time(time.start, time.end, blocks)?,
            };
            self.to_read = (rows.len() == limit as usize).then_some(ROWS_LATER);
            self.rows = rows.into();
        }
        Ok(self.rows.front().map(|(block, _)| *block))
    }

    fn first_members(&self) -> Members {
        match (&self.condition, self.rows.front()) {
            (_, None) => Members::NONE,
            (Condition::Term(_), Some((_, members))) => Members::decode(members),
            (Condition::Time(_), Some((_, spans))) if spans.is_empty() => Members::ALL,
            (Condition::Time(time), Some((_, spans))) => Times::decode(spans).around(time.start, time.end),
        }
    }
}
