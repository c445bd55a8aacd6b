//! Running an operation statement by statement. It is plain code, so it gets a thread while it waits for answers.

use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::session::{ANSWER_WITHIN, Answer, Session};
use super::statement::Statement;
use crate::store::sql::{Database, Definition, Dialect, Param, Row, params};
use crate::store::{Lock, Result, StoreError};

const MIGRATE_WITHIN: std::time::Duration = std::time::Duration::from_secs(15 * 60);

pub struct Steps {
    pub session: Session,
    pub has_signalled: bool,
    abandoned: CancellationToken,
    runtime: Handle,
}

impl Steps {
    pub fn new(session: Session, abandoned: CancellationToken) -> Self {
        Self { session, has_signalled: false, abandoned, runtime: Handle::current() }
    }

    pub async fn run<T: Send + 'static>(
        mut self,
        work: impl FnOnce(&mut dyn Database) -> T + Send + 'static,
    ) -> Result<(Self, T)> {
        let task = tokio::task::spawn_blocking(move || {
            let outcome = work(&mut self);
            (self, outcome)
        });
        task.await.map_err(|_| StoreError::new("an operation was interrupted"))
    }

    fn send(&mut self, statement: Statement) -> Result<Answer> {
        let Self { session, abandoned, runtime, .. } = self;
        runtime.block_on(async {
            if let Some(answer) = abandoned.run_until_cancelled(session.send(statement)).await {
                return answer;
            }
            let error = StoreError::new("nobody waits for this read");
            session.break_off(error.clone()).await;
            Err(error)
        })
    }
}

impl Database for Steps {
    fn dialect(&self) -> Dialect {
        Dialect::Postgres
    }

    fn execute(&mut self, sql: &str, params: &[Param<'_>]) -> Result<u64> {
        Ok(self.send(Statement::new(sql, params))?.changed)
    }

    fn defer(&mut self, sql: &str, params: &[Param<'_>]) -> Result<()> {
        self.session.deferred.push(Statement::new(sql, params));
        Ok(())
    }

    fn query(&mut self, sql: &str, params: &[Param<'_>]) -> Result<Vec<Row>> {
        self.send(Statement::new(sql, params))?.rows()
    }

    fn define(&mut self, definition: &Definition) -> Result<()> {
        self.session.answer_within = MIGRATE_WITHIN;
        let outcome = self.send(Statement::Script(definition.postgres.into()));
        self.session.answer_within = ANSWER_WITHIN;
        outcome.map(drop)
    }

    fn lock(&mut self, lock: &Lock) -> Result<()> {
        let (sql, name) = match lock {
            Lock::Run(id) => {
                ("SELECT 1 FROM runs WHERE id = (SELECT root FROM runs WHERE id = ?1) FOR NO KEY UPDATE", id)
            }
            Lock::Approval(id) => (
                "SELECT 1 FROM runs WHERE id = (SELECT root FROM approvals WHERE id = ?1) FOR NO KEY UPDATE",
                id,
            ),
            Lock::Named(name) => ("SELECT tollgate_lock(?1)", name),
            Lock::Nothing => return Ok(()),
        };
        self.defer(sql, params![name])
    }

    fn signal(&mut self, topic: &str) -> Result<()> {
        self.has_signalled = true;
        self.defer("INSERT INTO signals (topic) VALUES (?1)", params![topic])
    }
}
