//! Durable state. Each concern writes its operations once, as functions over a [`Tx`]; the store makes them
//! atomic across processes, commits them in groups and keeps the database off the async workers.

pub mod chain;
mod job;
pub mod key;
pub mod postgres;
mod presence;
mod readers;
mod schema;
pub mod signals;
pub mod sql;
mod sqlite;
pub mod tables;
mod tx;
mod writer;

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::Context;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use self::chain::{Chain, Entry, Signer};
use self::job::{Awaited, Job, Persistent};
use self::key::StoreKey;
use self::postgres::{Address, Postgres};
use self::presence::Presence;
use self::readers::Readers;
use self::signals::{Signals, Subscription};
use self::sql::Database;
use self::sqlite::Sqlite;
pub use self::tx::Tx;
use self::writer::Writer;
use crate::base::crypto::random_bytes;
use crate::base::files::make_private_directory;
use crate::base::refusal::{Reason, Refusal};

/// With this many records waiting, new requests wait too.
const MAX_QUEUED: usize = 20_000;
/// New requests also wait when the database has been silent for this long, since their run may have been stopped.
const MAX_SILENCE: Duration = Duration::from_secs(5);
/// Includes the wait to learn whether a commit was made, if the connection was lost during it.
const WRITE_WITHIN: Duration = Duration::from_secs(30);
/// How long a process that is ending keeps trying to commit what it has queued.
const CLOSE_WITHIN: Duration = Duration::from_secs(4);
const SQLITE_READERS: usize = 2;
const POSTGRES_READERS: usize = 4;

#[derive(Clone, Debug, thiserror::Error)]
#[error("the store failed: {0}")]
pub struct StoreError(String);

pub type Result<T> = std::result::Result<T, StoreError>;

impl StoreError {
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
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

type QueuedEntry = Box<dyn FnOnce() -> Option<Entry> + Send>;

struct Shared {
    key: StoreKey,
    presence: Presence,
    signals: Arc<Signals>,
    queue: Mutex<Vec<QueuedEntry>>,
    later: Mutex<Vec<QueuedEntry>>,
    progress: Notify,
    /// When the database was last heard from, or why the last commit failed.
    health: Mutex<Result<Instant>>,
    /// How many refusals there have been since the store began to fail.
    refused_meanwhile: AtomicUsize,
}

impl Shared {
    fn tx<'a>(&'a self, database: &'a mut dyn Database) -> Tx<'a> {
        Tx {
            database,
            key: &self.key,
            process: &self.presence.id,
            presence: &self.presence,
            entries: Vec::new(),
        }
    }
}

#[derive(Clone)]
pub struct Store(Arc<Handle>);

struct Handle {
    shared: Arc<Shared>,
    jobs: mpsc::Sender<Box<dyn Job>>,
    readers: Readers,
    signer: Arc<Signer>,
}

impl Store {
    /// Opens the store in a state directory, making whatever is missing.
    pub fn open(directory: &Path, key: Option<StoreKey>) -> anyhow::Result<Self> {
        let path = directory.join("tollgate.db");
        let prepare = || {
            make_private_directory(directory)?;
            // SQLite gives its other files the mode of this one. An existing file is not opened here,
            // because closing it would drop the locks that this process holds on it.
            std::fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(&path).ok();
            Presence::by_lock(directory)
        };
        let presence =
            prepare().with_context(|| format!("cannot use the state directory {}", directory.display()))?;
        let key = key.map_or_else(|| StoreKey::read_or_make(&directory.join("store.key")), Ok)?;
        let connect = || Sqlite::open(&path).map(|database| Box::new(database) as Box<dyn Database>);
        Self::start(connect, SQLITE_READERS, key, presence)
            .with_context(|| format!("cannot open {}", path.display()))
    }

    /// Opens the store in a PostgreSQL database, making its tables if they are missing.
    pub async fn connect(address: Address, key: StoreKey) -> anyhow::Result<Self> {
        let opening = tokio::task::spawn_blocking(move || {
            let presence = Presence::by_lease();
            let process = presence.id.clone();
            let connect =
                || Ok(Box::new(Postgres::new(address.clone(), process.clone())) as Box<dyn Database>);
            Self::start(connect, POSTGRES_READERS, key, presence)
                .with_context(|| format!("cannot use {address} (`store.url`)"))
        });
        opening.await?
    }

    fn start(
        connect: impl Fn() -> Result<Box<dyn Database>>,
        readers: usize,
        key: StoreKey,
        presence: Presence,
    ) -> anyhow::Result<Self> {
        let shared = Arc::new(Shared {
            key,
            presence,
            signals: Arc::default(),
            queue: Mutex::default(),
            later: Mutex::default(),
            progress: Notify::new(),
            health: Mutex::new(Ok(Instant::now())),
            refused_meanwhile: AtomicUsize::new(0),
        });
        let mut database = connect()?;
        database.begin_write()?;
        let is_new = schema::migrate(&mut *database)?;
        shared.key.check(&mut shared.tx(&mut *database))?;
        let seed = shared.tx(&mut *database).secret("the audit key", || Ok(random_bytes::<32>().to_vec()))?;
        let signer = Arc::new(Signer::new(&seed)?);
        let mut chain = Chain::new(signer.clone());
        if is_new {
            chain.start(&mut *database)?;
        }
        let seen_signal = signals::latest(&mut *database)?;
        database.commit()?;

        let (jobs, inbox) = mpsc::channel();
        let writer = Writer::new(database, chain, shared.clone(), seen_signal);
        std::thread::Builder::new().name("store".into()).spawn(move || writer.serve(&inbox))?;
        let readers = Readers::new((0..readers).map(|_| connect()).collect::<Result<_>>()?);
        Ok(Self(Arc::new(Handle { shared, jobs, readers, signer })))
    }

    /// Returns once the operation is committed. It is run at most once. Rarely, it takes effect in spite of an error.
    pub async fn write<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&mut Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.commit(Some(operation), None).await
    }

    async fn commit<T: Send + 'static>(
        &self,
        operation: Option<impl FnOnce(&mut Tx<'_>) -> Result<T> + Send + 'static>,
        value: Option<T>,
    ) -> Result<T> {
        let (reply, outcome) = oneshot::channel();
        self.0.jobs.send(Box::new(Awaited { operation, value, reply })).ok();
        let outcome = tokio::time::timeout(WRITE_WITHIN, outcome).await.ok().and_then(|sent| sent.ok());
        outcome.unwrap_or_else(|| Err(StoreError::new("a commit was not confirmed in time")))
    }

    /// Queues an operation that outlasts an outage. It runs after earlier writes of this process, and takes effect
    /// once. One that fails while the store works is logged, tried again a few times, and then given up.
    #[track_caller]
    pub fn persist(&self, operation: impl Fn(&mut Tx<'_>) -> Result<()> + Send + 'static) {
        self.persist_or_log(operation, || None);
    }

    /// As [`Self::persist`], with a record for the audit log in case the operation is given up.
    #[track_caller]
    pub fn persist_or_log(
        &self,
        operation: impl Fn(&mut Tx<'_>) -> Result<()> + Send + 'static,
        fallback: impl FnOnce() -> Option<Entry> + Send + 'static,
    ) {
        let queued_at = std::panic::Location::caller();
        self.0.jobs.send(Box::new(Persistent { operation, fallback, queued_at, failures: 0 })).ok();
    }

    /// Runs queries against one snapshot.
    pub async fn read<T: Send + 'static>(
        &self,
        queries: impl FnOnce(&mut Tx<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = self.0.shared.clone();
        self.0.readers.run(move |database| queries(&mut shared.tx(database))).await
    }

    /// As [`Self::log`], for a record that will probably be withdrawn. Early commits skip it, to give it that time.
    pub fn log_later(&self, entry: impl FnOnce() -> Option<Entry> + Send + 'static) {
        self.0.shared.later.lock().push(Box::new(entry));
    }

    /// Queues a record for the next group commit. `entry` runs then, off the request path, and withdraws it by
    /// returning None.
    pub fn log(&self, entry: impl FnOnce() -> Option<Entry> + Send + 'static) {
        self.0.shared.queue.lock().push(Box::new(entry));
    }

    /// Whether one more refusal can be recorded. While the store fails, nothing else bounds what waits in memory.
    pub fn has_room_for_refusal(&self) -> bool {
        let shared = &self.0.shared;
        shared.health.lock().is_ok() || shared.refused_meanwhile.fetch_add(1, Relaxed) < MAX_QUEUED
    }

    /// Waits while the log is behind, and fails while it cannot be written: nothing goes out unrecorded.
    pub async fn ready(&self) -> Result<()> {
        while !self.is_keeping_up()? {
            // The wait is bounded in case the commit came just before it began.
            tokio::time::timeout(Duration::from_millis(50), self.0.shared.progress.notified()).await.ok();
        }
        Ok(())
    }

    /// What [`Self::ready`] waits for.
    pub fn is_keeping_up(&self) -> Result<bool> {
        let last_heard = self.0.shared.health.lock().clone()?;
        Ok(last_heard.elapsed() < MAX_SILENCE && self.0.shared.queue.lock().len() < MAX_QUEUED)
    }

    /// Returns once everything queued so far is committed.
    pub async fn flush(&self) -> Result<()> {
        self.commit(None::<fn(&mut Tx<'_>) -> Result<()>>, Some(())).await
    }

    /// Flushes, and gives up this process's claim on whatever it still holds.
    pub async fn close(&self) -> Result<()> {
        let (began, mut flushed) = (Instant::now(), self.write(postgres::leave).await);
        while flushed.is_err() && began.elapsed() < CLOSE_WITHIN {
            tokio::time::sleep(Duration::from_millis(250)).await;
            flushed = self.write(postgres::leave).await;
        }
        self.0.shared.presence.withdraw();
        flushed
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

    pub fn signer(&self) -> Arc<Signer> {
        self.0.signer.clone()
    }
}
