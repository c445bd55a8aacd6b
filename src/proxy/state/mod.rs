//! What all connections of one process share.

mod bad_tokens;
pub mod held_replies;
pub mod mcp_directory;
pub mod mcp_tasks;
mod policy_record;
pub mod reload;
pub mod settings;
mod spenders;

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use arc_swap::ArcSwap;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::bad_tokens::BadTokenLog;
use self::held_replies::HeldReplies;
use self::mcp_directory::Directory;
use self::settings::Settings;
use self::spenders::Spenders;
use crate::base::files::Descriptors;
use crate::base::target::Target;
use crate::base::tasks;
use crate::config::Config;
use crate::config::credential::Credential;
use crate::credential::broker::Broker;
use crate::credential::keyring::Keyring;
use crate::lifecycle::registry::Registry;
use crate::lifecycle::upkeep;
use crate::quota::Account;
use crate::quota::memory::{self, Memory};
use crate::quota::slots::Slots;
use crate::report;
use crate::run::{Run, retention};
use crate::spend::first_call::FirstCalls;
use crate::store::Store;
use crate::tls::Authority;
use crate::tls::listener::ListenerTls;

pub struct ProxyState {
    pub store: Store,
    pub runs: Registry,
    pub keyring: Arc<Keyring>,
    pub broker: Arc<Broker>,
    pub authority: Authority,
    /// Where agents reach this proxy.
    pub address: Target,
    /// Set once a sidecar's run has ended.
    pub has_no_run: AtomicBool,
    pub spenders: Spenders,
    pub first_calls: FirstCalls,
    pub(super) mcp: Directory,
    pub(super) memory: Arc<Memory>,
    pub(super) slots: Arc<Slots>,
    /// Of the proxy's listener. `tollgate run` has none.
    pub(super) tls: Option<Arc<ListenerTls>>,
    pub(super) held_replies: HeldReplies,
    pub(super) bad_tokens: BadTokenLog,
    /// False under `run` with no terminal: nobody is looking at this process.
    pub(super) is_watched: bool,
    /// Under `run`, whose agent is on this machine.
    pub is_attached: bool,
    listeners: Vec<SocketAddr>,
    settings: ArcSwap<Settings>,
    reloads: watch::Sender<()>,
    tasks: TaskTracker,
    /// Cancelled when the process stops taking new requests.
    pub(super) draining: CancellationToken,
    /// Cancelled when it drops those that are still open.
    cut: CancellationToken,
}

pub struct Setup {
    pub config: Config,
    pub store: Store,
    pub keyring: Keyring,
    pub address: Target,
    /// Every address that this process listens on.
    pub listeners: Vec<SocketAddr>,
    /// Under `tollgate run`, which serves only its own run.
    pub attached: bool,
    pub is_watched: bool,
}

impl ProxyState {
    pub async fn open(setup: Setup) -> anyhow::Result<Arc<Self>> {
        let Setup { config, store, keyring, address, listeners, attached, is_watched } = setup;
        let tls = config.proxy.tls.as_ref().filter(|_| !attached);
        let tls = tls.map(|files| ListenerTls::open("proxy.tls", files)).transpose()?;
        let (settings, keyring) = (Settings::new(config, &listeners)?, Arc::new(keyring));
        let memory = Arc::new(Memory::within(memory::available()));
        let state = Arc::new(Self {
            broker: Broker::new(keyring.clone(), store.clone(), settings.upstream.clone()),
            settings: ArcSwap::from_pointee(settings),
            authority: Authority::open(&store).await?,
            runs: Registry::new(store.clone(), attached),
            store,
            keyring,
            address,
            has_no_run: AtomicBool::new(false),
            spenders: Spenders::default(),
            first_calls: FirstCalls::default(),
            mcp: Default::default(),
            slots: Slots::new(Descriptors::of_process().traffic, !attached, memory.clone()),
            memory,
            tls,
            held_replies: Default::default(),
            bad_tokens: Default::default(),
            is_watched,
            is_attached: attached,
            listeners,
            reloads: watch::Sender::new(()),
            tasks: TaskTracker::new(),
            draining: CancellationToken::new(),
            cut: CancellationToken::new(),
        });
        state.learn_keys();
        state.mcp.load(&state.store).await?;
        let follower = state.clone();
        state.spawn_background(async move { follower.mcp.follow(&follower.store).await });
        let follower = state.clone();
        state.spawn_background(async move { follower.authority.follow(&follower.store).await });
        let follower = state.clone();
        state.spawn_background(async move { report::follow(&follower.store).await });
        let follower = state.clone();
        state.spawn_background(async move { follower.store.follow_key().await });
        let (keeper, mut reloads) = (state.clone(), state.reloads());
        state.spawn_background(async move {
            let mut clock = retention::CheckedClock::default();
            loop {
                let settings = keeper.settings();
                // Reports must have read a record, and looked up its run, before either is removed.
                let may_remove = settings.config.audit.retention.is_none()
                    || report::catch_up(&keeper.store).await.is_ok();
                let wait = if may_remove {
                    retention::apply(&keeper.store, &settings.config.audit, &mut clock).await
                } else {
                    Duration::from_secs(1)
                };
                drop(settings);
                tokio::time::timeout(wait, reloads.changed()).await.ok();
            }
        });
        let keeper = state.clone();
        state.spawn_background(async move {
            loop {
                tokio::time::sleep(Duration::from_secs(1)).await;
                // A file may have been rotated.
                keeper.learn_keys();
                // A failing store is reported where it fails.
                upkeep::keep_up(&keeper.store).await.ok();
            }
        });
        Ok(state)
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.settings.load_full()
    }

    /// False once a reload has replaced these settings.
    pub fn is_current(&self, settings: &Arc<Settings>) -> bool {
        Arc::ptr_eq(&self.settings.load(), settings)
    }

    pub fn account_of(&self, run: &Run) -> Account {
        Account::new(self.memory.clone(), run.lineage.clone())
    }

    /// Takes effect on every call that has not left yet, and on whatever is still open. On an error nothing changes.
    pub fn reconfigure(&self, config: Config) -> anyhow::Result<()> {
        let settings = Arc::new(Settings::new(config, &self.listeners)?);
        self.broker.reconfigure(settings.upstream.clone());
        let old = self.settings.swap(settings.clone());
        let is_new = |new: &&Arc<Credential>| old.config.credentials().all(|old| old.secret != new.secret);
        let added: Vec<_> = settings.config.credentials().filter(is_new).cloned().collect();
        let broker = self.broker.clone();
        self.spawn_background(async move { drop(broker.learn(&added).await) });
        self.learn_keys();
        self.reloads.send_replace(());
        Ok(())
    }

    pub fn reloads(&self) -> watch::Receiver<()> {
        self.reloads.subscribe()
    }

    /// A key must be known to be scrubbed, even if this process has not sent it yet. One that cannot be
    /// read is reported when a call needs it.
    fn learn_keys(&self) {
        let config = &self.settings().config;
        for credential in config.credentials() {
            if let Ok(key) = self.keyring.read(&credential.secret) {
                self.keyring.attribute(&key, &credential.name);
            }
        }
        config
            .approvals
            .secrets()
            .chain(config.audit.secrets())
            .for_each(|source| drop(self.keyring.read(source)));
    }

    /// Runs work that [`Self::close`] waits for.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(tasks::until(self.cut.child_token().cancelled_owned(), Box::pin(task)));
    }

    /// Runs work that has no end of its own, until the proxy closes.
    pub fn spawn_background(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.cut.child_token().run_until_cancelled_owned(task));
    }

    pub fn is_draining(&self) -> bool {
        self.draining.is_cancelled()
    }

    /// Takes no new requests, and returns when the open ones have finished.
    pub async fn drain(&self) {
        self.draining.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Cuts what is still open. Each cut request queues its closing record as it is dropped.
    pub async fn close(&self) {
        self.cut.cancel();
        self.drain().await;
        self.broker.close().await;
    }
}
