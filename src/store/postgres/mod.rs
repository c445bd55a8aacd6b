//! PostgreSQL, shared by any number of processes on any number of machines.
//!
//! As in SQLite, one transaction writes at a time. So an operation needs no locks of its own and is never
//! retried for a conflict, and the audit log has one order.

mod address;
mod dialect;
mod session;

use std::time::Duration;

pub use self::address::Address;
use self::session::Session;
use super::sql::{Database, Definition, Param, Row, params};
use super::{Result, StoreError, Tx};

/// A process that has committed nothing for this long counts as dead.
pub const LEASE: Duration = Duration::from_secs(15);
/// A process's row is kept this long: after a lost connection it needs the row to learn if its last commit succeeded.
const FORGET_AFTER: Duration = Duration::from_secs(30 * 24 * 3600);
const FORGET_EVERY: i64 = 10_000;
/// The database's clock, since those of the processes may differ.
const NOW: &str = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) * 1000 AS BIGINT)";

/// Each statement after the lock sees all that earlier writers committed. Each schema has a lock of its own,
/// whose first key spells "toll".
const BEGIN_WRITE: &str = "
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SELECT pg_advisory_xact_lock(1953459308, oid::int) FROM pg_namespace WHERE nspname = current_schema()";
const BEGIN_READ: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY";

/// Connects when it is first used, and again whenever the connection has been lost.
pub struct Postgres {
    address: Address,
    session: Option<Session>,
    process: String,
    /// How many commits this has attempted. Each writes its number into the process's row.
    commits: i64,
    may_defer: bool,
}

impl Postgres {
    pub fn new(address: Address, process: String) -> Self {
        Self { address, session: None, process, commits: 0, may_defer: true }
    }

    /// The only place that connects. Reconnecting within a transaction would run the rest of it outside the
    /// transaction.
    fn begin(&mut self, sql: &str) -> Result<()> {
        let began = std::time::Instant::now();
        match self.session.take().map(|mut session| session.script(sql).map(|()| session)) {
            Some(Ok(session)) => self.session = Some(session),
            Some(Err(error)) if began.elapsed() >= session::CONNECT_WITHIN => return Err(error),
            // An immediate failure means that the connection was closed while idle, so reconnecting may still work.
            _ => {
                let mut session = Session::open(&self.address)?;
                session.script(sql)?;
                self.session = Some(session);
            }
        }
        Ok(())
    }

    fn session(&mut self) -> Result<&mut Session> {
        self.session.as_mut().ok_or_else(|| StoreError::new("there is no connection to the database"))
    }
}

impl Database for Postgres {
    fn execute(&mut self, sql: &str, params: &[Param<'_>]) -> Result<u64> {
        self.session()?.execute(sql, params)
    }

    fn defer(&mut self, sql: &str, params: &[Param<'_>]) -> Result<()> {
        if self.may_defer { self.session()?.defer(sql, params) } else { self.execute(sql, params).map(drop) }
    }

    fn allow_deferring(&mut self, is_allowed: bool) {
        self.may_defer = is_allowed;
    }

    fn query(&mut self, sql: &str, params: &[Param<'_>]) -> Result<Vec<Row>> {
        self.session()?.query(sql, params)
    }

    fn define(&mut self, definition: &Definition) -> Result<()> {
        self.session()?.script(definition.postgres)
    }

    fn begin_read(&mut self) -> Result<()> {
        self.begin(BEGIN_READ)
    }

    fn begin_write(&mut self) -> Result<()> {
        self.begin(BEGIN_WRITE)
    }

    fn commit(&mut self) -> Result<()> {
        self.commits += 1;
        let (process, commits) = (self.process.clone(), self.commits);
        if commits % FORGET_EVERY == 0 {
            let sql = format!("DELETE FROM processes WHERE seen_at < {NOW} - ?1");
            self.defer(&sql, params![(FORGET_AFTER.as_millis() as i64)])?;
        }
        let sql = format!(
            "INSERT INTO processes VALUES (?1, ?2, {NOW}) ON CONFLICT (id) DO UPDATE SET commits = ?2, seen_at = {NOW}"
        );
        self.defer(&sql, params![process, commits])?;
        self.session()?.script("COMMIT")
    }

    fn roll_back(&mut self) {
        self.session.take_if(|session| session.script("ROLLBACK").is_err());
    }

    fn did_commit(&mut self) -> Result<bool> {
        // Once the write lock is held, the earlier transaction has either committed or rolled back.
        self.begin_write()?;
        let (process, commits) = (self.process.clone(), self.commits);
        let found =
            self.query("SELECT 1 FROM processes WHERE id = ?1 AND commits = ?2", params![process, commits]);
        self.roll_back();
        Ok(!found?.is_empty())
    }
}

/// Gives up the lease.
pub fn leave(tx: &mut Tx<'_>) -> Result<()> {
    let process = tx.process;
    tx.execute("UPDATE processes SET has_left = 1 WHERE id = ?1", params![process]).map(drop)
}

/// Whether a process has left or let its lease run out. After a restart of the server, each gets a whole new one.
pub fn has_lapsed(database: &mut dyn Database, process: &str) -> Result<bool> {
    let sql = format!(
        "SELECT 1 FROM processes WHERE id = ?1 AND has_left = 0
         AND GREATEST(seen_at, CAST(EXTRACT(EPOCH FROM pg_postmaster_start_time()) * 1000 AS BIGINT)) > {NOW} - ?2"
    );
    Ok(database.query(&sql, params![process, (LEASE.as_millis() as i64)])?.is_empty())
}
