//! What an operation sees of the store while it runs.

use super::chain::Entry;
use super::key::StoreKey;
use super::presence::Presence;
use super::sql::{Database, FromCell, Param, Row, params};
use super::{Result, signals};

/// All of an operation takes effect or none, and no other writer runs in between.
pub struct Tx<'a> {
    pub database: &'a mut dyn Database,
    pub key: &'a StoreKey,
    /// This process, as reservations and runs name it.
    pub process: &'a str,
    pub(super) presence: &'a Presence,
    pub(super) entries: Vec<Entry>,
}

impl Tx<'_> {
    pub fn execute(&mut self, sql: &str, params: &[Param<'_>]) -> Result<u64> {
        self.database.execute(sql, params)
    }

    pub fn all<T>(
        &mut self,
        sql: &str,
        params: &[Param<'_>],
        read: impl Fn(&mut Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.database.query(sql, params)?.iter_mut().map(read).collect()
    }

    pub fn first<T>(
        &mut self,
        sql: &str,
        params: &[Param<'_>],
        read: impl Fn(&mut Row) -> Result<T>,
    ) -> Result<Option<T>> {
        self.database.query(sql, params)?.first_mut().map(read).transpose()
    }

    /// The first column of the first row.
    pub fn value<T: FromCell>(&mut self, sql: &str, params: &[Param<'_>]) -> Result<Option<T>> {
        self.first(sql, params, Row::take)
    }

    /// Appends to the audit log in the same commit.
    pub fn log(&mut self, entry: Entry) {
        self.entries.push(entry);
    }

    /// Wakes those who subscribed to the topic, in every process, once this is committed.
    pub fn signal(&mut self, topic: &str) -> Result<()> {
        signals::publish(self.database, topic)
    }

    /// Those of these processes that have died.
    pub fn dead(&mut self, processes: Vec<String>) -> Result<Vec<String>> {
        let mut dead = Vec::new();
        for process in processes {
            if self.presence.has_died(self.database, &process)? {
                dead.push(process);
            }
        }
        Ok(dead)
    }

    /// A sealed secret of the deployment, made by whichever process needs it first.
    pub fn secret(&mut self, name: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        if let Some(sealed) = self.value("SELECT sealed FROM secrets WHERE name = ?1", params![name])? {
            return self.key.open(name, sealed);
        }
        let secret = make()?;
        let sealed = self.key.seal(name, &secret)?;
        self.execute("INSERT INTO secrets VALUES (?1, ?2)", params![name, sealed])?;
        Ok(secret)
    }
}
