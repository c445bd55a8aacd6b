//! SQLite, shared by any number of processes on one machine.

use std::path::Path;
use std::time::Duration;

use rusqlite::types::ValueRef;
use rusqlite::{Connection, ErrorCode, params_from_iter};

use super::sql::{Cell, Database, Definition, Param, Row};
use super::{Result, StoreError};

/// How often a busy database is tried again, a millisecond apart. SQLite's own handler backs off
/// to 100 ms, and a busy neighbour then starves it.
const BUSY_TRIES: i32 = 10_000;

pub struct Sqlite(Connection);

impl Sqlite {
    pub fn open(path: &Path) -> Result<Self> {
        let mut connection = Connection::open(path)?;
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
        connection.pragma_update(None, "temp_store", "memory")?;
        Ok(Self(connection))
    }
}

fn wait_while_busy(tries: i32) -> bool {
    std::thread::sleep(Duration::from_millis(1));
    tries < BUSY_TRIES
}

impl Database for Sqlite {
    fn execute(&mut self, sql: &str, params: &[Param<'_>]) -> Result<u64> {
        Ok(self.0.prepare_cached(sql)?.execute(params_from_iter(params.iter().map(bound)))? as u64)
    }

    fn query(&mut self, sql: &str, params: &[Param<'_>]) -> Result<Vec<Row>> {
        let mut statement = self.0.prepare_cached(sql)?;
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
        Ok(self.0.execute_batch(definition.sqlite)?)
    }

    fn begin_read(&mut self) -> Result<()> {
        self.defer("BEGIN", &[])
    }

    fn begin_write(&mut self) -> Result<()> {
        self.defer("BEGIN IMMEDIATE", &[])
    }

    fn commit(&mut self) -> Result<()> {
        self.defer("COMMIT", &[])
    }

    fn roll_back(&mut self) {
        self.defer("ROLLBACK", &[]).ok();
    }

    fn did_commit(&mut self) -> Result<bool> {
        Ok(false)
    }
}

fn cell(value: ValueRef<'_>) -> Cell {
    match value {
        ValueRef::Null => Cell::Null,
        ValueRef::Integer(value) => Cell::Int(value),
        // SQLite turns a sum that overflows into a float; the cast saturates.
        ValueRef::Real(value) => Cell::Int(value as i64),
        ValueRef::Text(text) => Cell::Text(String::from_utf8_lossy(text).into_owned()),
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
