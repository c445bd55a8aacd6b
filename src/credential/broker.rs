//! Getting the key for a call, from whichever source has it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use arc_swap::ArcSwap;
use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use http::{Request, Response};
use secrecy::ExposeSecret;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::cache::{Cache, Lease};
use super::keyring::{Keyring, Secret};
use super::sigv4;
use super::source::{aws, command, git, github_app, login, oauth, vault};
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::config::credential::{Credential, SecretSource};
use crate::config::secret::Aws;
use crate::run::Run;
use crate::store::Store;
use crate::upstream::Upstream;

/// The timeout for one call to a source.
pub const TIMEOUT: Duration = Duration::from_secs(20);
pub const MAX_REPLY: usize = 4 << 20;

pub struct Broker {
    pub keyring: Arc<Keyring>,
    pub store: Store,
    upstream: ArcSwap<Upstream>,
    /// Secrets that all runs share.
    shared: Cache<(SecretSource, Duration), Secret>,
    /// By the run's id.
    per_run: Cache<(String, SecretSource), Secret>,
    /// What a `credential_process` has printed.
    pub(super) aws_keys: Cache<(SecretSource, Duration), sigv4::Keys>,
    /// By role and run.
    aws_sessions: Cache<(Aws, String), sigv4::Keys>,
    shutdown_guards: TaskTracker,
    closing: CancellationToken,
}

/// The context in which a source fetches the secret of one credential.
#[derive(Clone)]
pub struct Fetcher {
    pub broker: Arc<Broker>,
    /// How long to keep a secret that does not say when it expires.
    pub refresh: Duration,
    credential: String,
}

impl Broker {
    pub fn new(keyring: Arc<Keyring>, store: Store, upstream: Arc<Upstream>) -> Arc<Self> {
        Arc::new(Self {
            keyring,
            store,
            upstream: upstream.into(),
            shared: Cache::default(),
            per_run: Cache::default(),
            aws_keys: Cache::default(),
            aws_sessions: Cache::default(),
            shutdown_guards: TaskTracker::new(),
            closing: CancellationToken::new(),
        })
    }

    pub fn reconfigure(&self, upstream: Arc<Upstream>) {
        self.upstream.store(upstream);
    }

    /// The real key, or a refusal that names the credential and never a secret.
    pub async fn key_for(
        self: &Arc<Self>,
        credential: &Credential,
        run: &Arc<Run>,
    ) -> Result<Secret, Refusal> {
        let fetcher = self.fetcher(credential);
        let key = match &credential.secret {
            SecretSource::GithubApp(app) => {
                let mint = || github_app::mint(fetcher, *app.clone(), run.clone());
                let token =
                    Box::pin(self.per_run.get(&(run.id.clone(), credential.secret.clone()), mint)).await;
                token.and_then(|token| self.keyring.remember(token.expose_secret()))
            }
            source => fetcher.key(source).await,
        };
        let key = key.map_err(|error| self.unavailable(credential, &error))?;
        // Check again, since the run may have ended during a slow fetch.
        run.check_active().map(|()| key)
    }

    /// As [`Self::key_for`], for a credential whose source is `config`.
    pub async fn aws_keys_for(
        self: &Arc<Self>,
        credential: &Credential,
        config: &Aws,
        run: &Arc<Run>,
    ) -> Result<sigv4::Keys, Refusal> {
        let fetcher = self.fetcher(credential);
        let keys = match config.role.clone() {
            None => aws::configured(&fetcher, &config.keys).await,
            Some(role) => {
                let (source, id) = (config.keys.clone(), run.id.clone());
                let assume = || async move {
                    let session =
                        aws::assume(&fetcher, &aws::configured(&fetcher, &source).await?, &role, &id).await;
                    session.with_context(|| format!("cannot assume {}", role.arn))
                };
                self.aws_sessions.get(&(config.clone(), run.id.clone()), assume).await
            }
        };
        let keys = keys.map_err(|error| self.unavailable(credential, &error))?;
        run.check_active().map(|()| keys)
    }

    /// A server has turned the key down. It may have been rotated or revoked, so the next call fetches it again.
    pub fn invalidate(&self, credential: &Credential, run: &Run) {
        self.shared.invalidate(&(credential.secret.clone(), credential.refresh.0));
        self.per_run.invalidate(&(run.id.clone(), credential.secret.clone()));
    }

    /// Reads the stored keys of these credentials ahead of any call: a key must be known to be scrubbed.
    /// Gives each one's key, None where it is minted on first use, or why it has none.
    pub async fn learn(self: &Arc<Self>, credentials: &[Arc<Credential>]) -> Vec<Result<Option<Secret>>> {
        // A user with a subscription login does not need the preset's API key.
        let has_login = credentials.iter().any(|credential| credential.is_login());
        let learn =
            async |credential: &Arc<Credential>| self.fetcher(credential).learn(&credential.secret).await;
        let all: Vec<_> = credentials.iter().map(learn).collect();
        let keys = join_all(all).await;
        let outcomes = || credentials.iter().zip(&keys);
        for (credential, key) in outcomes() {
            // A preset may offer several kinds of key for one service, as Slack's does.
            let has_other =
                || outcomes().any(|(other, key)| key.is_ok() && other.host[..] == credential.host[..]);
            if let Err(error) = key
                && !(credential.is_from_preset && (has_login || has_other()))
            {
                tracing::warn!("the credential {:?} has no key: {}", credential.name, self.describe(error));
            }
        }
        keys
    }

    pub fn fetcher(self: &Arc<Self>, credential: &Credential) -> Fetcher {
        Fetcher { broker: self.clone(), refresh: credential.refresh.0, credential: credential.name.clone() }
    }

    pub fn unavailable(&self, credential: &Credential, error: &anyhow::Error) -> Refusal {
        Reason::Unavailable.because(format!(
            "The key of the credential {:?} is not available: {}. The call was not sent.",
            credential.name,
            self.describe(error)
        ))
    }

    /// An error may quote a server, and a server may quote what it was sent.
    pub fn describe(&self, error: &anyhow::Error) -> String {
        self.keyring.scrubber().scrub_text(&format!("{error:#}")).trim_end_matches('.').to_owned()
    }

    /// Delays [`Self::close`] while it is held. For a token that is being rotated, or is still to be revoked.
    pub fn shutdown_guard(&self) -> TaskTrackerToken {
        self.shutdown_guards.token()
    }

    pub async fn closing(&self) {
        self.closing.cancelled().await;
    }

    /// Revokes what was minted for runs, and lets rotations finish.
    pub async fn close(&self) {
        self.closing.cancel();
        self.shutdown_guards.close();
        if tokio::time::timeout(TIMEOUT, self.shutdown_guards.wait()).await.is_err() {
            tracing::warn!("a source of keys did not answer; a token may not have been revoked or saved");
        }
    }
}

impl Fetcher {
    /// Reads what is stored, and mints nothing.
    pub async fn learn(&self, source: &SecretSource) -> Result<Option<Secret>> {
        match source {
            SecretSource::Oauth(config) => oauth::learn(self, config).await.map(|()| None),
            SecretSource::GithubApp(config) => github_app::private_key(self, config).await.map(|_| None),
            SecretSource::Aws(config) => aws::configured(self, &config.keys).await.map(|_| None),
            SecretSource::Login(config) => login::learn(self, config).map(Some),
            _ => self.key(source).await.map(Some),
        }
    }

    /// A secret of one line, which is scrubbed from now on.
    pub async fn key(&self, source: &SecretSource) -> Result<Secret> {
        let key = match source {
            SecretSource::Env(_) | SecretSource::File(_) => self.broker.keyring.read(source),
            _ => self.broker.keyring.remember(self.text(source).await?.expose_secret()),
        };
        key.inspect(|key| self.broker.keyring.attribute(key, &self.credential))
    }

    /// Registers part of a longer secret as this credential's key, so that it is scrubbed.
    pub fn remember(&self, value: &str) -> Result<Secret> {
        let keyring = &self.broker.keyring;
        keyring.remember(value).inspect(|key| keyring.attribute(key, &self.credential))
    }

    /// A secret of any shape. The caller must register its secret parts for scrubbing. Boxed, since sources nest.
    pub fn text<'a>(&'a self, source: &'a SecretSource) -> BoxFuture<'a, Result<Secret>> {
        Box::pin(async move {
            let (fetcher, key) = (self.clone(), (source.clone(), self.refresh));
            let cache = &self.broker.shared;
            match source.clone() {
                SecretSource::Env(_) | SecretSource::File(_) => self.broker.keyring.read_whole(source),
                SecretSource::Aws(_) => bail!("`aws` signs requests, and gives no secret to another source"),
                SecretSource::Command(config) => {
                    cache.get(&key, || async move { fetcher.keep(&command::run(&config).await?) }).await
                }
                SecretSource::Git(login) => {
                    cache.get(&key, || async move { fetcher.keep(&git::token(&login).await?) }).await
                }
                SecretSource::Oauth(config) => {
                    cache.get(&key, || async move { oauth::mint(&fetcher, &config).await }).await
                }
                SecretSource::GithubApp(_) => bail!("`github_app` can only be a credential's own `secret`"),
                SecretSource::Login(config) => {
                    cache.get(&key, || async move { login::access_token(&fetcher, &config).await }).await
                }
                SecretSource::Vault(config) => {
                    cache
                        .get(&key, || async move { fetcher.keep(&vault::read(&fetcher, &config).await?) })
                        .await
                }
            }
        })
    }

    fn keep(&self, text: &str) -> Result<Lease<Secret>> {
        // Scrub a renewed key at once, since it works even before a call uses it. Callers register parts of longer
        // texts.
        self.broker.keyring.remember(text.trim()).ok();
        Ok(Lease::lasting(Arc::new(text.trim().into()), self.refresh))
    }

    /// Goes out as `[upstream]` says: its roots, `connect_to` and the corporate proxy.
    pub async fn call(&self, target: &Target, request: Request<Bytes>) -> Result<Response<Bytes>> {
        self.upstream().call(target, request, TIMEOUT, MAX_REPLY).await
    }

    pub fn upstream(&self) -> Arc<Upstream> {
        self.broker.upstream.load_full()
    }
}
