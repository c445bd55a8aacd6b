//! One use of a pooled connection. Statements are gathered, and sent together when an answer is needed.

use std::time::{Duration, Instant};

use deadpool::managed::Object;
use futures_util::TryStreamExt;
use futures_util::future::join_all;
use tokio::time::timeout;
use tokio_postgres::Client;
use tokio_postgres::error::Severity;

use super::pool::{Connector, Pool};
use super::statement::{self, Statement};
use crate::base::text::with_causes;
use crate::store::sql::Row;
use crate::store::{Result, StoreError, schema};

pub const CONNECT_WITHIN: Duration = Duration::from_secs(5);
/// Longer than `statement_timeout`, so that it ends only the wait for a server that says nothing.
pub const ANSWER_WITHIN: Duration = Duration::from_secs(12);

/// What `tollgate_check_writer` raises.
const OUTDATED: &str = "TG001";
const KEY_RETIRED: &str = "TG002";
/// The starts of the error codes that are no statement's fault: the connection, the server's resources, its shutdown,
/// its disk, and a server that has become a standby.
const SERVER_FAULTS: [&str; 5] = ["08", "53", "57P", "58", "25006"];

#[derive(Clone)]
pub struct Failure {
    pub cause: Cause,
    pub error: StoreError,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    /// The server refused a statement, and works.
    Statement,
    /// The server cannot be reached, or takes no writes. Nothing after the last answer was run.
    Server,
    /// The connection broke or fell silent, and what was sent may have been run.
    Lost,
    Outdated,
    KeyRetired,
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        let cause = match error.as_db_error().map(|error| (error.code().code(), error.parsed_severity())) {
            Some((OUTDATED, _)) => return Self { cause: Cause::Outdated, error: schema::outdated() },
            Some((KEY_RETIRED, _)) => Cause::KeyRetired,
            None | Some((_, Some(Severity::Fatal | Severity::Panic))) => Cause::Lost,
            Some((code, _)) if SERVER_FAULTS.iter().any(|start| code.starts_with(start)) => Cause::Server,
            Some(_) => Cause::Statement,
        };
        Self { cause, error: error.into() }
    }
}

#[derive(Default)]
pub struct Answer {
    rows: Vec<tokio_postgres::Row>,
    pub changed: u64,
}

impl Answer {
    pub fn rows(&self) -> Result<Vec<Row>> {
        self.rows.iter().map(statement::row).collect()
    }
}

pub struct Session {
    pub pool: Pool,
    connection: Option<Object<Connector>>,
    pub deferred: Vec<Statement>,
    /// Whether anything has been answered. Until then all can be sent again, on another connection.
    pub has_answers: bool,
    /// Whether a transaction may be open, so that the connection must not go back to the pool.
    pub in_transaction: bool,
    pub answer_within: Duration,
    is_waiting: bool,
    /// After one, nothing more is sent: on another connection it would run outside the transaction.
    pub failure: Option<Failure>,
}

impl Session {
    pub fn new(pool: &Pool) -> Self {
        Self {
            pool: pool.clone(),
            connection: None,
            deferred: Vec::new(),
            has_answers: false,
            in_transaction: false,
            answer_within: ANSWER_WITHIN,
            is_waiting: false,
            failure: None,
        }
    }

    /// Nothing is set for longer than the transaction, since a pooler shares the connection.
    pub fn begin(pool: &Pool, script: String) -> Self {
        let mut session = Self::new(pool);
        session.deferred.push(Statement::Script(script.into()));
        session.in_transaction = true;
        session
    }

    pub async fn connect(&mut self) -> std::result::Result<&Client, Failure> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.pool.get().await.map_err(|error| Failure { cause: Cause::Server, error })?,
        };
        Ok(&self.connection.insert(connection).client)
    }

    /// Sends what was deferred and then `statement`, which is no commit.
    pub async fn send(&mut self, statement: Statement) -> Result<Answer> {
        if let Some(failure) = &self.failure {
            return Err(failure.error.clone());
        }
        let (mut statements, began) = (std::mem::take(&mut self.deferred), Instant::now());
        statements.push(statement);
        let (mut answers, mut failure) = self.exchange(&statements).await;
        if failure.as_ref().is_some_and(|failure| self.may_try_again(failure, began)) {
            (answers, failure) = self.exchange(&statements).await;
        }
        (self.has_answers, self.failure) = (true, failure.clone());
        failure.map_or_else(|| Ok(answers.pop().unwrap_or_default()), |failure| Err(failure.error))
    }

    /// A quick failure at the start means that the connection went bad while it lay idle, so another may work.
    pub fn may_try_again(&self, failure: &Failure, began: Instant) -> bool {
        !self.has_answers
            && matches!(failure.cause, Cause::Server | Cause::Lost)
            && began.elapsed() < CONNECT_WITHIN
    }

    /// One round trip. Returns the answers up to the first failure.
    pub async fn exchange(&mut self, statements: &[Statement]) -> (Vec<Answer>, Option<Failure>) {
        self.is_waiting = true;
        let patience = self.answer_within;
        let outcomes = match self.connect().await {
            // The driver sends a statement when it is first polled, so they go in order.
            Ok(client) => timeout(patience, join_all(statements.iter().map(|one| run(client, one))))
                .await
                .unwrap_or_else(|_| vec![Err(Failure { cause: Cause::Lost, error: no_answer() })]),
            Err(failure) => vec![Err(failure)],
        };
        self.is_waiting = false;
        let mut answers = Vec::with_capacity(outcomes.len());
        for outcome in outcomes {
            match outcome {
                Ok(answer) => answers.push(answer),
                Err(failure) => {
                    self.disconnect();
                    if failure.cause != Cause::Statement {
                        self.pool.start_afresh();
                    }
                    return (answers, Some(failure));
                }
            }
        }
        (answers, None)
    }

    pub async fn roll_back(mut self) {
        if self.in_transaction && self.has_answers && self.failure.is_none() {
            self.exchange(&[Statement::Script("ROLLBACK".into())]).await;
        }
        self.in_transaction = false;
    }

    /// Stops the statement whose answer is no longer awaited.
    pub async fn break_off(&mut self, error: StoreError) {
        if let Some(connection) = self.connection.as_ref().filter(|_| self.is_waiting) {
            let (token, tls) = (connection.client.cancel_token(), self.pool.address().tls.clone());
            timeout(CONNECT_WITHIN, token.cancel_query(tls)).await.ok();
        }
        self.disconnect();
        self.failure = Some(Failure { cause: Cause::Statement, error });
    }

    /// The server then rolls back whatever was open.
    fn disconnect(&mut self) {
        drop(self.connection.take().map(Object::take));
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if self.is_waiting || (self.in_transaction && self.has_answers) {
            self.disconnect();
        }
    }
}

async fn run(client: &Client, statement: &Statement) -> std::result::Result<Answer, Failure> {
    match statement {
        Statement::Script(sql) => Ok(client.batch_execute(sql).await.map(|()| Answer::default())?),
        Statement::Single { sql, values } => {
            let values: Vec<_> = values.iter().map(|(value, kind)| (value, kind.clone())).collect();
            let mut stream = std::pin::pin!(client.query_typed_raw(sql, values).await?);
            let mut rows = Vec::new();
            while let Some(row) = stream.try_next().await? {
                rows.push(row);
            }
            Ok(Answer { rows, changed: stream.rows_affected().unwrap_or(0) })
        }
    }
}

pub fn no_answer() -> StoreError {
    StoreError::new("the database did not answer in time")
}

impl From<tokio_postgres::Error> for StoreError {
    /// The details of a server's error may quote a row, so only its message is kept.
    fn from(error: tokio_postgres::Error) -> Self {
        Self::new(error.as_db_error().map_or_else(|| with_causes(&error), |error| error.message().to_owned()))
    }
}
