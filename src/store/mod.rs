//! Durable state, in SQLite or PostgreSQL. All SQL is in this folder.
//!
//! `tables/` and `ledger/` have the typed operations, as methods of a [`Tx`]. A concern puts them together in a
//! closure, which [`Store::write`] makes atomic under a [`Lock`]. The three writes that every request makes are
//! methods of the store itself, and take one round trip.

mod backlog;
pub mod chain;
mod health;
mod job;
pub mod key;
pub mod ledger;
mod lock;
pub mod postgres;
mod presence;
mod reseal;
mod schema;
pub mod signals;
mod sql;
mod sqlite;
pub mod tables;
mod tx;

use std::panic::Location;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::oneshot;

pub use self::backlog::Deferred;
use self::backlog::{Backlog, MAX_QUEUED};
use self::chain::{AUDIT_KEY, Chain, Entry};
use self::health::Health;
use self::job::{Awaited, Job, Once, Operation, Persistent, Repeatable};
use self::key::StoreKey;
pub use self::lock::Lock;
use self::postgres::{Address, Postgres};
use self::presence::Presence;
use self::signals::{Signals, Subscription};
use self::sql::Database;
use self::sqlite::Sqlite;
pub use self::tx::Tx;
use crate::base::crypto::random_bytes;
use crate::base::refusal::{Reason, Refusal};

/// Includes the wait to learn whether a commit was made, if the connection was lost during it.
const WRITE_WITHIN: Duration = Duration::from_secs(30);
/// How long a read waits for a free connection.
const TURN_WITHIN: Duration = Duration::from_secs(15);
/// How long a process that is ending keeps trying to commit what it has queued.
const CLOSE_WITHIN: Duration = Duration::from_secs(4);
const RETRY_AFTER: Duration = Duration::from_millis(250);

#[derive(Clone, Debug, thiserror::Error)]
#[error("the store failed: {0}")]
pub struct StoreError(String);

pub type Result<T> = std::result::Result<T, StoreError>;

impl StoreError {
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    fn busy() -> Self {
        Self::new("all of its connections are busy")
    }
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self(format!("a stored value is damaged ({error})"))
    }
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        Reason::Unavailable
            .because(format!("Tollgate cannot go on without its store, and {error}. Try again shortly."))
    }
}

/// What is the same with either database.
struct Shared {
    key: StoreKey,
    presence: Presence,
    signals: Arc<Signals>,
    backlog: Backlog,
    health: Health,
}

impl Shared {
    fn new(key: StoreKey, presence: Presence) -> Arc<Self> {
        let (signals, backlog) = Default::default();
        Arc::new(Self { key, presence, signals, backlog, health: Health::new() })
    }

    fn tx<'a>(&'a self, database: &'a mut dyn Database) -> Tx<'a> {
        Tx {
            database,
            key: &self.key,
            process: &self.presence.id,
            presence: &self.presence,
            entries: Vec::new(),
        }
    }

    /// Makes whatever is missing, in a transaction that excludes other processes that do the same.
    fn prepare(&self, database: &mut dyn Database) -> anyhow::Result<Chain> {
        let is_new = schema::migrate(database)?;
        let mut tx = self.tx(database);
        self.key.check(&mut tx)?;
        tx.secret(AUDIT_KEY, || Ok(random_bytes::<32>().to_vec()))?;
        tx.announce_next_key()?;
        let mut chain = Chain::open(&mut tx)?;
        if is_new {
            chain.start(&mut tx)?;
        }
        Ok(chain)
    }

    fn fail(&self, error: &StoreError) {
        self.presence.note_outage();
        self.health.fail(error);
    }
}

enum Engine {
    Sqlite(Sqlite),
    Postgres(Postgres),
}

#[derive(Clone)]
pub struct Store(Arc<Handle>);

struct Handle {
    shared: Arc<Shared>,
    engine: Engine,
}

impl Store {
    /// Opens the store in a state directory, making whatever is missing.
    pub fn open(directory: &Path, key: Option<StoreKey>) -> anyhow::Result<Self> {
        let (shared, sqlite) = Sqlite::open(directory, key)?;
        Ok(Self(Arc::new(Handle { shared, engine: Engine::Sqlite(sqlite) })))
    }

    /// Opens the store in a PostgreSQL database, making its tables if they are missing.
    pub async fn connect(address: Address, key: StoreKey) -> anyhow::Result<Self> {
        let (shared, name) = (Shared::new(key, Presence::by_lease()), address.to_string());
        let postgres = Postgres::open(address, shared.clone())
            .await
            .map_err(postgres::with_advice)
            .with_context(|| format!("cannot use {name} (`store.url`)"))?;
        Ok(Self(Arc::new(Handle { shared, engine: Engine::Postgres(postgres) })))
    }

    /// Returns once the operation is committed. It is run at most once. Rarely, it takes effect in spite of an error.
    pub async fn write<T: Send + 'static>(
        &self,
        lock: Lock,
        operation: impl FnOnce(&mut Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.commit(lock, Some(Once(Some(operation))), None).await
    }

    async fn commit<O: Operation>(
        &self,
        lock: Lock,
        operation: Option<O>,
        value: Option<O::Output>,
    ) -> Result<O::Output> {
        let (reply, outcome) = oneshot::channel();
        self.submit(lock, Box::new(Awaited { operation, value, reply }));
        let outcome = tokio::time::timeout(WRITE_WITHIN, outcome).await.ok().and_then(|sent| sent.ok());
        outcome.unwrap_or_else(|| Err(StoreError::new("a commit was not confirmed in time")))
    }

    /// Queues an operation that outlasts an outage, and takes effect once. One that fails while the store works is
    /// logged, tried again a few times, and then given up.
    #[track_caller]
    pub fn persist(&self, lock: Lock, operation: impl Fn(&mut Tx<'_>) -> Result<()> + Send + 'static) {
        self.queue(lock, Repeatable(operation));
    }

    #[track_caller]
    fn queue(&self, lock: Lock, operation: impl Operation<Output = ()>) {
        self.submit(lock, Box::new(Persistent { operation, queued_at: Location::caller(), failures: 0 }));
    }

    fn submit(&self, lock: Lock, job: Box<dyn Job>) {
        match &self.0.engine {
            Engine::Sqlite(sqlite) => sqlite.submit(job),
            Engine::Postgres(postgres) => postgres.submit(lock, job),
        }
    }

    /// A short read that an agent waits for. Each of its statements may see later commits than the one before, and
    /// the audit log and the tallies may lag.
    pub async fn read<T: Send + 'static>(
        &self,
        queries: impl FnOnce(&mut Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = self.0.shared.clone();
        let queries = move |database: &mut dyn Database| queries(&mut shared.tx(database));
        match &self.0.engine {
            Engine::Sqlite(sqlite) => sqlite.for_agents.run(queries).await,
            Engine::Postgres(postgres) => postgres.read(queries).await,
        }
    }

    /// An operator's read, of one snapshot that has every committed record. It has connections of its own, so no agent
    /// waits behind it, and it is broken off if it is dropped.
    pub async fn browse<T: Send + 'static>(
        &self,
        queries: impl FnOnce(&mut Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = self.0.shared.clone();
        let queries = move |database: &mut dyn Database| queries(&mut shared.tx(database));
        match &self.0.engine {
            Engine::Sqlite(sqlite) => sqlite.for_operators.run(queries).await,
            Engine::Postgres(postgres) => postgres.browse(queries).await,
        }
    }

    /// Returns once every record that is committed, by any process, is in the audit log.
    pub async fn chain_records(&self) -> Result<()> {
        match &self.0.engine {
            Engine::Sqlite(_) => Ok(()),
            Engine::Postgres(postgres) => postgres.chain_records().await,
        }
    }

    /// Queues a record for the next commit.
    pub fn log(&self, entry: Entry) {
        self.0.shared.backlog.push(entry);
    }

    /// As [`Self::log`], for a record that will probably be withdrawn. `entry` runs a few milliseconds later, unless
    /// the result is dropped first.
    pub fn log_later(&self, entry: impl FnOnce() -> Entry + Send + 'static) -> Deferred {
        self.0.shared.backlog.push_later(Box::new(entry))
    }

    /// Whether one more refusal can be recorded.
    pub fn has_room_for_refusal(&self) -> bool {
        self.0.shared.health.has_room_for_refusal()
    }

    /// Waits while the log is behind, and fails while it cannot be written: nothing goes out unrecorded.
    pub async fn ready(&self) -> Result<()> {
        while !self.is_keeping_up()? {
            // The wait is bounded in case the commit came just before it began.
            let changed = self.0.shared.health.changed.notified();
            tokio::time::timeout(Duration::from_millis(50), changed).await.ok();
        }
        Ok(())
    }

    /// What [`Self::ready`] waits for.
    pub fn is_keeping_up(&self) -> Result<bool> {
        Ok(self.0.shared.health.is_responsive()? && self.0.shared.backlog.len() < MAX_QUEUED)
    }

    /// Returns, with the reason, once the store has changed so that this process can never use it again.
    pub async fn outdated(&self) -> StoreError {
        self.0.shared.health.stopped().await
    }

    /// Returns once the writes that this process has queued under this lock are committed.
    pub async fn flush_under(&self, lock: Lock) -> Result<()> {
        self.commit(lock, None::<Repeatable<fn(&mut Tx<'_>) -> Result<()>>>, Some(())).await
    }

    /// Returns once everything queued so far is committed. It waits for all runs, so no request should.
    pub async fn flush(&self) -> Result<()> {
        let Engine::Postgres(postgres) = &self.0.engine else { return self.flush_under(Lock::Nothing).await };
        postgres.commit_records().await?;
        // Their commits may carry records too, and hand them back if they fail.
        futures_util::future::try_join_all(postgres.locks().into_iter().map(|lock| self.flush_under(lock)))
            .await?;
        postgres.commit_records().await
    }

    /// Flushes, and gives up this process's claim on whatever it still holds.
    pub async fn close(&self) -> Result<()> {
        let leave = async || {
            self.flush().await?;
            self.chain_records().await?;
            self.write(Lock::Nothing, |tx| tx.leave()).await
        };
        let (began, mut left) = (std::time::Instant::now(), leave().await);
        while left.is_err() && began.elapsed() < CLOSE_WITHIN && !self.0.shared.health.is_stopped() {
            tokio::time::sleep(RETRY_AFTER).await;
            left = leave().await;
        }
        self.0.shared.presence.withdraw();
        left
    }

    /// Whether a recurring duty falls to this process. Of the replicas on one PostgreSQL, one has it until it ends.
    /// On one machine all have it, since any of them may be suspended while it looks alive.
    pub async fn has_duty(&self, duty: &str) -> Result<bool> {
        if matches!(self.0.engine, Engine::Sqlite(_)) {
            return Ok(true);
        }
        let (asked, wanted) = (duty.to_owned(), duty.to_owned());
        match self.read(move |tx| tx.holder_of(&asked)).await? {
            Some(holder) => Ok(holder == self.process()),
            None => self.write(Lock::named("duties"), move |tx| tx.take_duty(&wanted)).await,
        }
    }

    pub fn subscribe(&self, topic: &str) -> Subscription {
        self.0.shared.signals.subscribe(topic)
    }

    /// Whether anything in this process waits for `topic`.
    pub fn has_subscriber(&self, topic: &str) -> bool {
        self.0.shared.signals.has_subscriber(topic)
    }

    pub fn process(&self) -> &str {
        &self.0.shared.presence.id
    }

    pub fn key(&self) -> &StoreKey {
        &self.0.shared.key
    }
}
