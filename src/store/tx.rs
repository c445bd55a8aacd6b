//! What an operation sees of the store while it runs.

use super::chain::Entry;
use super::key::StoreKey;
use super::presence::Presence;
use super::sql::{Columns, Database, FromCell, Param, Row, placeholders};
use super::{Lock, Result};

/// All of a write takes effect or none. No other writer under its lock runs in between, but any other may.
pub struct Tx<'a> {
    pub(super) database: &'a mut dyn Database,
    pub key: &'a StoreKey,
    /// This process, as reservations and runs name it.
    pub process: &'a str,
    pub(super) presence: &'a Presence,
    pub(super) entries: Vec<Entry>,
}

impl Tx<'_> {
    pub(super) fn execute(&mut self, sql: &str, params: &[Param<'_>]) -> Result<u64> {
        self.database.execute(sql, params)
    }

    /// For a statement whose count of rows is not needed, which saves a round trip.
    pub(super) fn defer(&mut self, sql: &str, params: &[Param<'_>]) -> Result<()> {
        self.database.defer(sql, params)
    }

    pub(super) fn insert<T: Columns>(&mut self, table: &str, row: &T) -> Result<()> {
        let values = row.values();
        let sql = format!("INSERT INTO {table} ({}) VALUES ({})", T::NAMES, placeholders(0, values.len()));
        self.defer(&sql, &values)
    }

    /// `rest` starts with FROM.
    pub(super) fn select<T: Columns>(&mut self, rest: &str, params: &[Param<'_>]) -> Result<Vec<T>> {
        self.all(&format!("SELECT {} {rest}", T::NAMES), params, T::read)
    }

    pub(super) fn exists(&mut self, sql: &str, params: &[Param<'_>]) -> Result<bool> {
        Ok(!self.database.query(sql, params)?.is_empty())
    }

    pub(super) fn all<T>(
        &mut self,
        sql: &str,
        params: &[Param<'_>],
        read: impl Fn(&mut Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.database.query(sql, params)?.iter_mut().map(read).collect()
    }

    pub(super) fn first<T>(
        &mut self,
        sql: &str,
        params: &[Param<'_>],
        read: impl Fn(&mut Row) -> Result<T>,
    ) -> Result<Option<T>> {
        self.database.query(sql, params)?.first_mut().map(read).transpose()
    }

    /// The first column of the first row.
    pub(super) fn value<T: FromCell>(&mut self, sql: &str, params: &[Param<'_>]) -> Result<Option<T>> {
        self.first(sql, params, Row::take)
    }

    /// Appends to the audit log in the same commit.
    pub fn log(&mut self, entry: Entry) {
        self.entries.push(entry);
    }

    /// Wakes those who subscribed to the topic, in every process, once this is committed.
    pub fn signal(&mut self, topic: &str) -> Result<()> {
        self.database.signal(topic)
    }

    /// Takes a further lock, in the order that [`Lock`] gives.
    pub fn lock(&mut self, lock: &Lock) -> Result<()> {
        self.database.lock(lock)
    }
}
