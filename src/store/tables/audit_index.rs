//! `audit_terms` and `audit_times`: the index of the audit log. `audit/index` gives their bytes a meaning.

use super::audit_pages::direction;
use super::lists::{Bindings, MAX_LIST};
use crate::store::sql::{Param, Row, insert_rows, params};
use crate::store::{Result, Tx};

/// The records of one block that have a term.
pub struct TermRow {
    pub term: Vec<u8>,
    pub block: i64,
    /// The newest of them.
    pub last: i64,
    pub members: Vec<u8>,
}

/// When the records of one block were made.
pub struct TimeRow {
    pub block: i64,
    pub last: i64,
    pub earliest: i64,
    pub latest: i64,
    pub spans: Vec<u8>,
}

/// At most `limit` rows, from one end of the blocks `low` to `high`.
#[derive(Clone, Copy)]
pub struct Blocks {
    pub low: i64,
    pub high: i64,
    pub newest_first: bool,
    pub limit: u32,
}

impl Tx<'_> {
    /// Each block that has the term, with its members.
    pub fn blocks_with_term(&mut self, term: &[u8], blocks: Blocks) -> Result<Vec<(i64, Vec<u8>)>> {
        let sql = format!(
            "SELECT block, members FROM audit_terms WHERE term = ?1 AND block BETWEEN ?2 AND ?3
             ORDER BY block {} LIMIT ?4",
            direction(blocks.newest_first)
        );
        self.all(&sql, params![term, blocks.low, blocks.high, blocks.limit], |row| {
            Ok((row.take()?, bytes(row)))
        })
    }

    /// Each block that reaches into the time, with its spans. Those are empty if it lies wholly within.
    pub fn blocks_in_time(&mut self, since: i64, until: i64, blocks: Blocks) -> Result<Vec<(i64, Vec<u8>)>> {
        let sql = format!(
            "SELECT block, CASE WHEN earliest < ?1 OR latest >= ?2 THEN spans END FROM audit_times
             WHERE latest >= ?1 AND earliest < ?2 AND block BETWEEN ?3 AND ?4 ORDER BY block {} LIMIT ?5",
            direction(blocks.newest_first)
        );
        let values = params![since, until, blocks.low, blocks.high, blocks.limit];
        self.all(&sql, values, |row| Ok((row.take()?, bytes(row))))
    }

    /// Each of these terms that the block has, with its members.
    pub fn terms_in_block(&mut self, terms: &[&[u8]], block: i64) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
        let mut found = Vec::new();
        for terms in terms.chunks(MAX_LIST) {
            let mut values = Bindings::default();
            let (block, terms) =
                (values.one(Param::Int(block)), values.list(terms.iter().copied().map(Param::Bytes)));
            let sql =
                format!("SELECT term, members FROM audit_terms WHERE term IN {terms} AND block = {block}");
            found.extend(self.all(&sql, &values.0, |row| Ok((bytes(row), bytes(row))))?);
        }
        Ok(found)
    }

    pub fn put_terms(&mut self, rows: &[TermRow]) -> Result<()> {
        let rows: Vec<_> = rows
            .iter()
            .map(|it| {
                [Param::Bytes(&it.term), Param::Int(it.block), Param::Int(it.last), Param::Bytes(&it.members)]
            })
            .collect();
        let replacing = "ON CONFLICT (term, block) DO UPDATE SET last_seq = excluded.last_seq, members = excluded.members";
        insert_rows(self.database, "audit_terms", &rows, replacing)
    }

    /// Empty for a new block.
    pub fn spans_of_block(&mut self, block: i64) -> Result<Vec<u8>> {
        let sql = "SELECT spans FROM audit_times WHERE block = ?1";
        Ok(self.first(sql, params![block], |row| Ok(bytes(row)))?.unwrap_or_default())
    }

    pub fn put_times(&mut self, row: &TimeRow) -> Result<()> {
        let sql = "INSERT INTO audit_times VALUES (?1, ?2, ?3, ?4, ?5)
                   ON CONFLICT (block) DO UPDATE SET last_seq = ?2, earliest = ?3, latest = ?4, spans = ?5";
        self.database.defer(sql, params![row.block, row.last, row.earliest, row.latest, row.spans])
    }

    /// Removes the rows that have no record after `seq`.
    pub fn remove_index_up_to(&mut self, seq: i64) -> Result<()> {
        self.execute("DELETE FROM audit_terms WHERE last_seq <= ?1", params![seq])?;
        self.execute("DELETE FROM audit_times WHERE last_seq <= ?1", params![seq]).map(drop)
    }
}

fn bytes(row: &mut Row) -> Vec<u8> {
    row.take().unwrap_or_default()
}
