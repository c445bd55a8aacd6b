//! One connection to SQLite.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rusqlite::types::ValueRef;
use rusqlite::{ErrorCode, InterruptHandle, params_from_iter};

use crate::store::signals::Signals;
use crate::store::sql::{Cell, Database, Definition, Dialect, Param, Row, params};
use crate::store::{Lock, Result, StoreError};

/// A process that falls further behind than this wakes all its waiters instead.
const SIGNALS_KEPT: i64 = 10_000;
/// How often a busy database is tried again, a millisecond apart. SQLite's own handler backs off
/// to 100 ms, and a busy neighbour then starves it.
const BUSY_TRIES: i32 = 10_000;

pub struct Connection {
    sqlite: rusqlite::Connection,
    /// During a read: whether its caller has gone.
    is_abandoned: Option<Arc<AtomicBool>>,
    syncs: bool,
}

impl Connection {
    pub fn open(path: &Path) -> Result<Self> {
        let mut connection = rusqlite::Connection::open(path)?;
        connection.busy_handler(Some(wait_while_busy))?;
        connection.set_prepared_statement_cache_capacity(128);
        // Processes that make the file together race for this switch, and SQLite does not call the handler for it.
        let mut tries = 0;
        while let Err(error) = connection.pragma_update(None, "journal_mode", "wal") {
            if error.sqlite_error_code() != Some(ErrorCode::DatabaseBusy) || !wait_while_busy(tries) {
                return Err(error.into());
            }
            tries += 1;
        }
        // A reservation must outlast a power cut. Group commit keeps that affordable.
        connection.pragma_update(None, "synchronous", "full")?;
        // What is erased must not stay in a free page.
        connection.pragma_update(None, "secure_delete", "on")?;
        connection.pragma_update(None, "temp_store", "memory")?;
        Ok(Self { sqlite: connection, is_abandoned: None, syncs: true })
    }

    pub fn interrupt_handle(&self) -> InterruptHandle {
        self.sqlite.get_interrupt_handle()
    }

    /// Starts a transaction that sees one snapshot, and leaves it open.
    pub fn read<T>(
        &mut self,
        is_abandoned: Arc<AtomicBool>,
        queries: impl FnOnce(&mut dyn Database) -> Result<T>,
    ) -> Result<T> {
        self.is_abandoned = Some(is_abandoned);
        self.defer("BEGIN", &[]).and_then(|()| queries(self))
    }

    /// Starts a transaction that excludes every other writer, in any process. Unless it `syncs`, its commit outlasts this
    /// process at once, and a power cut only after the next that does.
    pub fn begin_write(&mut self, syncs: bool) -> Result<()> {
        if syncs != self.syncs {
            self.sqlite.pragma_update(None, "synchronous", if syncs { "full" } else { "normal" })?;
            self.syncs = syncs;
        }
        self.defer("BEGIN IMMEDIATE", &[])
    }

    /// The rows that it has changed so far.
    pub fn changes(&self) -> u64 {
        self.sqlite.total_changes()
    }

    pub fn commit(&mut self) -> Result<()> {
        self.defer("COMMIT", &[])
    }

    pub fn roll_back(&mut self) {
        self.defer("ROLLBACK", &[]).ok();
    }

    pub fn latest_signal(&mut self) -> Result<i64> {
        self.query("SELECT COALESCE(MAX(seq), 0) FROM signals", &[])?
            .pop()
            .map_or(Ok(0), |mut row| row.take())
    }

    /// Wakes the waiters of everything published after `seen`, and moves `seen` on.
    pub fn deliver_signals(&mut self, signals: &Signals, seen: &mut i64) -> Result<()> {
        for mut row in
            self.query("SELECT seq, topic FROM signals WHERE seq > ?1 ORDER BY seq", params![*seen])?
        {
            let (seq, topic): (i64, String) = (row.take()?, row.take()?);
            if seq == *seen + 1 {
                signals.wake(&topic);
            } else {
                signals.wake_all();
            }
            *seen = seq;
        }
        Ok(())
    }
}

fn wait_while_busy(tries: i32) -> bool {
    std::thread::sleep(Duration::from_millis(1));
    tries < BUSY_TRIES
}

impl Database for Connection {
    fn dialect(&self) -> Dialect {
        Dialect::Sqlite
    }

    fn execute(&mut self, sql: &str, params: &[Param<'_>]) -> Result<u64> {
        Ok(self.sqlite.prepare_cached(sql)?.execute(params_from_iter(params.iter().map(bound)))? as u64)
    }

    fn query(&mut self, sql: &str, params: &[Param<'_>]) -> Result<Vec<Row>> {
        if self.is_abandoned.as_ref().is_some_and(|is_abandoned| is_abandoned.load(Relaxed)) {
            return Err(StoreError::new("nobody waits for this read"));
        }
        let mut statement = self.sqlite.prepare_cached(sql)?;
        let columns = statement.column_count();
        let rows = statement.query_map(params_from_iter(params.iter().map(bound)), |row| {
            let cells: rusqlite::Result<Vec<_>> =
                (0..columns).map(|index| row.get_ref(index).map(cell)).collect();
            Ok(Row(cells?.into_iter()))
        })?;
        Ok(rows.collect::<rusqlite::Result<_>>()?)
    }

    fn defer(&mut self, sql: &str, params: &[Param<'_>]) -> Result<()> {
        self.execute(sql, params).map(drop)
    }

    fn define(&mut self, definition: &Definition) -> Result<()> {
        Ok(self.sqlite.execute_batch(definition.sqlite)?)
    }

    fn lock(&mut self, _: &Lock) -> Result<()> {
        Ok(())
    }

    fn signal(&mut self, topic: &str) -> Result<()> {
        let seq = self.latest_signal()? + 1;
        self.defer("INSERT INTO signals VALUES (?1, ?2)", params![seq, topic])?;
        self.defer("DELETE FROM signals WHERE seq <= ?1", params![seq - SIGNALS_KEPT])
    }
}

fn cell(value: ValueRef<'_>) -> Cell {
    match value {
        ValueRef::Null => Cell::Null,
        ValueRef::Integer(value) => Cell::Int(value),
        // SQLite turns a sum that overflows into a float; the cast saturates.
        ValueRef::Real(value) => Cell::Int(value as i64),
        // The strict check is several times quicker than the lossy one.
        ValueRef::Text(text) => Cell::Text(
            str::from_utf8(text).map_or_else(|_| String::from_utf8_lossy(text).into(), String::from),
        ),
        ValueRef::Blob(bytes) => Cell::Bytes(bytes.to_vec()),
    }
}

fn bound<'a>(param: &Param<'a>) -> ValueRef<'a> {
    match *param {
        Param::Null => ValueRef::Null,
        Param::Int(value) => ValueRef::Integer(value),
        Param::Text(text) => ValueRef::Text(text.as_bytes()),
        Param::Bytes(bytes) => ValueRef::Blob(bytes),
    }
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        Self::new(error.to_string())
    }
}
