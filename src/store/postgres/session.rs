//! One connection, driven by the thread that uses it. A writer holds the lock of the whole store, so it must not wait
//! to be scheduled on the proxy's busy workers.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::{FutureExt, TryStreamExt};
use tokio::runtime::Runtime;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Statement};

use super::{Address, dialect};
use crate::base::text::with_causes;
use crate::store::sql::{Cell, Param, Row};
use crate::store::{Result, StoreError};

pub const CONNECT_WITHIN: Duration = Duration::from_secs(5);
/// Longer than `statement_timeout`, so that it ends only the wait for a server that says nothing.
const ANSWER_WITHIN: Duration = Duration::from_secs(12);
const MAX_STATEMENTS: usize = 512;

/// The server ends the transaction of a process that hangs or is cut off, which frees the lock for the others.
/// Text that the database could not encode would block the log, and a reservation must outlast a power cut.
const SETTINGS: &str = "
    SET statement_timeout = '10s';
    SET idle_in_transaction_session_timeout = '5s';
    SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 1; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = '8s';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off';
    DO $$ BEGIN
        IF current_setting('server_encoding') NOT IN ('UTF8', 'SQL_ASCII') THEN
            RAISE 'the encoding of the database must be UTF8';
        END IF;
    END $$";

type Outcome<T> = std::result::Result<T, tokio_postgres::Error>;

pub struct Session {
    driver: Driver,
    client: Client,
    statements: HashMap<(String, Vec<Type>), Statement>,
    deferred: Vec<(Statement, Vec<Cell>)>,
}

impl Session {
    pub fn open(address: &Address) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let mut driver = Driver(Some(runtime.map_err(|error| StoreError::new(error.to_string()))?));
        let client = driver.run(CONNECT_WITHIN, async {
            let (client, connection) = address.config.connect(address.tls.clone()).await?;
            tokio::spawn(connection);
            client.batch_execute(SETTINGS).await.map(|()| client)
        })?;
        Ok(Self { driver, client, statements: HashMap::new(), deferred: Vec::new() })
    }

    pub fn execute(&mut self, sql: &str, params: &[Param<'_>]) -> Result<u64> {
        let statement = self.prepare(sql, params)?;
        self.exchange(async |client| client.execute_raw(&statement, dialect::values(params)).await)
    }

    pub fn query(&mut self, sql: &str, params: &[Param<'_>]) -> Result<Vec<Row>> {
        let statement = self.prepare(sql, params)?;
        let rows: Vec<_> = self.exchange(async |client| {
            client.query_raw(&statement, dialect::values(params)).await?.try_collect().await
        })?;
        rows.iter().map(dialect::row).collect()
    }

    pub fn script(&mut self, sql: &str) -> Result<()> {
        self.exchange(async |client| client.batch_execute(sql).await)
    }

    pub fn defer(&mut self, sql: &str, params: &[Param<'_>]) -> Result<()> {
        let statement = self.prepare(sql, params)?;
        self.deferred.push((statement, dialect::values(params)));
        Ok(())
    }

    fn prepare(&mut self, sql: &str, params: &[Param<'_>]) -> Result<Statement> {
        let key = (sql.to_owned(), params.iter().map(dialect::type_of).collect::<Vec<_>>());
        if let Some(statement) = self.statements.get(&key) {
            return Ok(statement.clone());
        }
        let statement =
            self.exchange(async |client| client.prepare_typed(&dialect::statement(sql), &key.1).await)?;
        if self.statements.len() >= MAX_STATEMENTS {
            self.statements.clear();
        }
        self.statements.insert(key, statement.clone());
        Ok(statement)
    }

    /// Sends what was deferred and then `request`, in one round trip.
    fn exchange<T>(&mut self, request: impl AsyncFnOnce(&Client) -> Outcome<T>) -> Result<T> {
        let (client, deferred) = (&self.client, std::mem::take(&mut self.deferred));
        let (earlier, answer) = self.driver.run(ANSWER_WITHIN, async {
            // The client sends a request when it is first polled, so this fixes their order.
            let mut sent = Vec::new();
            for (statement, values) in &deferred {
                let mut answer = Box::pin(client.execute_raw(statement, values));
                match answer.as_mut().now_or_never() {
                    Some(outcome) => drop(outcome?),
                    None => sent.push(answer),
                }
            }
            let earlier = async {
                for answer in sent {
                    answer.await?;
                }
                Outcome::Ok(())
            };
            Ok(tokio::join!(biased; earlier, request(client)))
        })?;
        // It may have been a savepoint, and rolling back to the one before would undo another operation.
        earlier.inspect_err(|_| self.driver = Driver(None))?;
        Ok(answer?)
    }
}

/// After a failure it is empty, and the connection is closed.
struct Driver(Option<Runtime>);

impl Driver {
    fn run<T>(&mut self, limit: Duration, work: impl Future<Output = Outcome<T>>) -> Result<T> {
        let runtime = self.0.as_ref().ok_or_else(|| StoreError::new("the connection was lost"))?;
        let outcome = match runtime.block_on(async { tokio::time::timeout(limit, work).await }) {
            Ok(outcome) => outcome.map_err(StoreError::from),
            Err(_) => Err(StoreError::new("the database did not answer in time")),
        };
        outcome.inspect_err(|_| *self = Self(None))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        // A plain drop would block, which an async task may not.
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl From<tokio_postgres::Error> for StoreError {
    /// The details of a server's error may quote a row, so only its message is kept.
    fn from(error: tokio_postgres::Error) -> Self {
        Self::new(error.as_db_error().map_or_else(|| with_causes(&error), |error| error.message().to_owned()))
    }
}
