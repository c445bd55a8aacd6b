//! Getting the key for a call, from whichever source has it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use arc_swap::ArcSwap;
use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use http::{Request, Response};
use secrecy::ExposeSecret;

use super::cache::{Cache, Lease};
use super::keyring::{Keyring, Secret};
use super::source::{command, vault};
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::config::credential::{Credential, SecretSource};
use crate::run::Run;
use crate::upstream::Upstream;

const PATIENCE: Duration = Duration::from_secs(20);
const MAX_REPLY: usize = 4 << 20;

pub struct Broker {
    pub keyring: Arc<Keyring>,
    upstream: ArcSwap<Upstream>,
    /// What is the same for every run.
    shared: Cache<(SecretSource, Duration), Secret>,
}

/// What a source works with while it fetches for one credential.
#[derive(Clone)]
pub struct Fetcher {
    pub broker: Arc<Broker>,
    /// How long to keep a secret that does not say when it expires.
    pub refresh: Duration,
}

impl Broker {
    pub fn new(keyring: Arc<Keyring>, upstream: Arc<Upstream>) -> Arc<Self> {
        Arc::new(Self { keyring, upstream: upstream.into(), shared: Cache::default() })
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
        let key = self.fetcher(credential).key(&credential.secret).await;
        let key = key.map_err(|error| self.unavailable(credential, &error))?;
        // A source may take its time.
        run.check_active().map(|()| key)
    }

    /// Reads the stored keys of these credentials ahead of any call: a key must be known to be scrubbed.
    /// Gives each one's key, or why it has none.
    pub async fn learn(self: &Arc<Self>, credentials: &[Arc<Credential>]) -> Vec<Result<Option<Secret>>> {
        let learn = async |credential: &Arc<Credential>| {
            let key = self.fetcher(credential).key(&credential.secret).await.map(Some);
            key.inspect_err(|error| {
                tracing::warn!("the credential {:?} has no key: {}", credential.name, self.describe(error));
            })
        };
        let all: Vec<_> = credentials.iter().map(learn).collect();
        join_all(all).await
    }

    pub fn fetcher(self: &Arc<Self>, credential: &Credential) -> Fetcher {
        Fetcher { broker: self.clone(), refresh: credential.refresh.0 }
    }

    pub fn unavailable(&self, credential: &Credential, error: &anyhow::Error) -> Refusal {
        Reason::Unavailable.because(format!(
            "The key of the credential {:?} is not available: {}. The call was not sent.",
            credential.name,
            self.describe(error)
        ))
    }

    /// An error may quote a server, and a server may quote what it was sent.
    fn describe(&self, error: &anyhow::Error) -> String {
        self.keyring.scrubber().scrub_text(&format!("{error:#}")).trim_end_matches('.').to_owned()
    }
}

impl Fetcher {
    /// A secret of one line, which is scrubbed from now on.
    pub async fn key(&self, source: &SecretSource) -> Result<Secret> {
        match source {
            SecretSource::Env(_) | SecretSource::File(_) => self.broker.keyring.read(source),
            _ => self.broker.keyring.remember(self.text(source).await?.expose_secret()),
        }
    }

    /// A secret of any shape. The caller has its secret parts remembered. Boxed, since sources nest.
    pub fn text<'a>(&'a self, source: &'a SecretSource) -> BoxFuture<'a, Result<Secret>> {
        Box::pin(async move {
            let (fetcher, key) = (self.clone(), (source.clone(), self.refresh));
            let cache = &self.broker.shared;
            match source.clone() {
                SecretSource::Env(_) | SecretSource::File(_) => self.broker.keyring.read_whole(source),
                SecretSource::Command(config) => {
                    cache.get(&key, || async move { fetcher.keep(&command::run(&config).await?) }).await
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
        // A renewed key is live at once, though no call may ask for it yet. Longer texts are their readers' task.
        self.broker.keyring.remember(text.trim()).ok();
        Ok(Lease::lasting(Arc::new(text.trim().into()), self.refresh))
    }

    /// Goes out as `[upstream]` says: its roots, `connect_to` and the corporate proxy.
    pub async fn call(&self, target: &Target, request: Request<Bytes>) -> Result<Response<Bytes>> {
        self.broker.upstream.load_full().call(target, request, PATIENCE, MAX_REPLY).await
    }
}
