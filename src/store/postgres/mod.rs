//! PostgreSQL, shared by any number of processes on any number of machines.
//!
//! Writes run side by side, each under the [`Lock`] that it names. Nothing here outlives a transaction, such as a
//! setting, a prepared statement or a lock, so a pooler may give each transaction another connection.

mod address;
mod commit;
mod lanes;
mod listener;
mod pool;
mod pulse;
mod sequencer;
mod session;
mod statement;
mod steps;
mod tls;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use parking_lot::Mutex;
use tokio::runtime::{Handle, Runtime};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio_util::sync::CancellationToken;

pub use self::address::Address;
use self::commit::Receipts;
use self::listener::Listener;
use self::pool::{Hosts, Pool};
pub(super) use self::sequencer::seal as seal_records;
use self::session::{Cause, Failure, Session};
pub use self::statement::Call;
use self::steps::Steps;
use super::job::Job;
use super::sql::Database;
use super::{Lock, Result, Shared, StoreError, TURN_WITHIN, WRITE_WITHIN};

const CONNECTIONS_FOR_CALLS: usize = 20;
/// Reads, and writes that take several round trips, may each use this many of those. The rest stay free for calls.
const SHARE: usize = 8;
const CONNECTIONS_FOR_OPERATORS: usize = 4;

/// Processes that start together take turns, by a lock of the schema whose first key spells "toll". A migration may
/// index a large table. Text that the database could not encode would block the log.
const OPEN: &str = "
    SET LOCAL statement_timeout = '15min';
    SELECT pg_advisory_xact_lock(1953459308, oid::int) FROM pg_namespace WHERE nspname = current_schema();
    DO $$ BEGIN
        IF current_setting('server_encoding') NOT IN ('UTF8', 'SQL_ASCII') THEN
            RAISE 'the encoding of the database must be UTF8';
        END IF;
    END $$";
const BEGIN_SNAPSHOT: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY;
    SET LOCAL statement_timeout = '10s'; SET LOCAL idle_in_transaction_session_timeout = '30s'";

/// It has a thread of its own, so that a transaction that holds locks never waits for the proxy's busy workers.
pub struct Postgres {
    cluster: Arc<Cluster>,
    _runtime: OwnRuntime,
}

/// This process's view of the database.
struct Cluster {
    shared: Arc<Shared>,
    runtime: Handle,
    for_calls: Pool,
    for_operators: Pool,
    for_pulse: Pool,
    reads: Arc<Semaphore>,
    writes_in_steps: Semaphore,
    /// The lanes that are open, with the jobs that have come since each last looked.
    lanes: Mutex<HashMap<Lock, Vec<Box<dyn Job>>>>,
    receipts: Receipts,
    listener: Listener,
    has_staged: AtomicBool,
    writing_records: tokio::sync::Mutex<()>,
}

struct OwnRuntime(Option<Runtime>);

impl Drop for OwnRuntime {
    fn drop(&mut self) {
        // A plain drop would block, which an async task may not.
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Postgres {
    pub(super) async fn open(address: Address, shared: Arc<Shared>) -> anyhow::Result<Self> {
        let hosts = Hosts::of(address);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("store")
            .enable_all()
            .build()?;
        let (handle, runtime) = (runtime.handle().clone(), OwnRuntime(Some(runtime)));
        let cluster = Arc::new(Cluster {
            shared,
            runtime: handle.clone(),
            for_calls: Pool::new(&hosts, CONNECTIONS_FOR_CALLS)?,
            for_operators: Pool::new(&hosts, CONNECTIONS_FOR_OPERATORS)?,
            for_pulse: Pool::new(&hosts, 1)?,
            reads: Semaphore::new(SHARE).into(),
            writes_in_steps: Semaphore::new(SHARE),
            lanes: Mutex::default(),
            receipts: Receipts::default(),
            listener: Listener::default(),
            has_staged: AtomicBool::new(false),
            writing_records: tokio::sync::Mutex::default(),
        });
        handle.spawn(cluster.clone().prepare()).await??;
        handle.spawn(cluster.clone().keep_pulse());
        handle.spawn(cluster.clone().keep_chaining());
        Ok(Self { cluster, _runtime: runtime })
    }

    pub(super) fn submit(&self, lock: Lock, job: Box<dyn Job>) {
        self.cluster.submit(lock, job);
    }

    /// Those under which this process has writes waiting or under way.
    pub(super) fn locks(&self) -> Vec<Lock> {
        self.cluster.lanes.lock().keys().cloned().collect()
    }

    pub(super) async fn commit_records(&self) -> Result<()> {
        let cluster = self.cluster.clone();
        self.in_time(async move { cluster.commit_records().await }).await
    }

    pub(super) async fn chain_records(&self) -> Result<()> {
        let cluster = self.cluster.clone();
        self.in_time(async move { cluster.chain_records(&cluster.for_calls).await }).await
    }

    /// The work goes on if the wait for it ends, since a commit must learn its outcome.
    async fn in_time(&self, work: impl Future<Output = Result<()>> + Send + 'static) -> Result<()> {
        let outcome = tokio::time::timeout(WRITE_WITHIN, self.cluster.runtime.spawn(work)).await;
        outcome.ok().and_then(|joined| joined.ok()).unwrap_or_else(|| Err(session::no_answer()))
    }

    /// With no transaction, so that one statement is one round trip.
    pub(super) async fn read<T: Send + 'static>(
        &self,
        queries: impl FnOnce(&mut dyn Database) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let turn = tokio::time::timeout(TURN_WITHIN, self.cluster.reads.clone().acquire_owned()).await;
        let turn = turn.ok().and_then(|turn| turn.ok()).ok_or_else(StoreError::busy)?;
        self.query(Session::new(&self.cluster.for_calls), CancellationToken::new(), queries, Some(turn)).await
    }

    pub(super) async fn browse<T: Send + 'static>(
        &self,
        queries: impl FnOnce(&mut dyn Database) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        // A database that takes no writes can still be read.
        let cluster = self.cluster.clone();
        self.in_time(async move { cluster.chain_records(&cluster.for_operators).await }).await.ok();
        let session = Session::begin(&self.cluster.for_operators, BEGIN_SNAPSHOT.into());
        let abandoned = CancellationToken::new();
        let _guard = abandoned.clone().drop_guard();
        self.query(session, abandoned, queries, None).await
    }

    async fn query<T: Send + 'static>(
        &self,
        mut session: Session,
        abandoned: CancellationToken,
        queries: impl FnOnce(&mut dyn Database) -> Result<T> + Send + 'static,
        turn: Option<OwnedSemaphorePermit>,
    ) -> Result<T> {
        let (reply, outcome) = oneshot::channel();
        self.cluster.runtime.spawn(async move {
            let connected =
                abandoned.run_until_cancelled(session.connect()).await.map(|client| client.map(drop));
            match connected {
                Some(Ok(())) => {
                    if let Ok((steps, value)) = Steps::new(session, abandoned).run(queries).await {
                        reply.send(value).ok();
                        steps.session.roll_back().await;
                    }
                }
                Some(Err(failure)) => drop(reply.send(Err(failure.error))),
                None => {}
            }
            drop(turn);
        });
        outcome.await.unwrap_or_else(|_| Err(StoreError::new("a read was interrupted")))
    }
}

impl Cluster {
    /// Migrates the store, and takes this process's lease.
    async fn prepare(self: Arc<Self>) -> anyhow::Result<()> {
        let (session, shared) =
            (Session::begin(&self.for_pulse, format!("{}; {OPEN}", commit::BEGIN)), self.shared.clone());
        let preparing = Steps::new(session, CancellationToken::new()).run(move |database| {
            shared.prepare(database)?;
            database.defer("SELECT tollgate_forget_processes()", &[])?;
            anyhow::Ok(())
        });
        let (steps, prepared) = preparing.await?;
        prepared?;
        let renewal = [self.renewal()];
        let committing = tokio::time::timeout(WRITE_WITHIN, self.commit(steps.session, Vec::new(), &renewal));
        committing.await.map_err(|_| session::no_answer())?.map_err(|lost| lost.failure.error)?;
        Ok(())
    }

    fn fail(&self, failure: &Failure) {
        match failure.cause {
            Cause::Outdated => self.shared.health.stop(failure.error.clone()),
            Cause::KeyRetired => self.shared.leave_retired_key(),
            _ => self.shared.fail(&failure.error),
        }
    }
}

/// The driver has no kind of error for this, only its words.
pub(super) fn with_advice(error: anyhow::Error) -> anyhow::Error {
    if !error.to_string().contains("server does not support TLS") {
        return error;
    }
    anyhow::anyhow!(
        "{error}. Turn TLS on there, or add `sslmode=disable` to the URL if nobody else can read that network"
    )
}
