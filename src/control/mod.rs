//! An operator's operations, on the store or through a gateway's admin API. The CLI, the API and Slack all use these.

pub mod account;
pub mod client;
pub mod create_run;
pub mod explain;
pub mod grants;
pub mod offboard;
pub mod remote;
mod run_query;
mod spend;
pub mod tokens;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use schemars::JsonSchema;
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::remote::{Remote, segment};
use self::tokens::TokenStatus;
use crate::approval::{Answer, Approval, Decider, QUEUE_CHANGED, decide, extension};
use crate::audit::query::{Filter, Stored};
use crate::audit::verify::{self, Verification};
use crate::base::money::Money;
use crate::base::target::Target;
use crate::config::access::{Name, Role};
use crate::config::store::DatabaseUrl;
use crate::config::values::Span;
use crate::config::{Config, Options};
use crate::credential::keyring::Keyring;
use crate::lifecycle::upkeep;
use crate::run::EndReason;
use crate::run::status::{self, RunFilter, RunStatus};
use crate::spend::remaining::{self, RunDetails};
use crate::store::key::StoreKey;
use crate::store::postgres::Address;
use crate::store::{Lock, Store, tables};
use crate::tls::Authority;
use crate::{pin, report};

const POLL_EVERY: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
#[error("there is no {0} {1:?}")]
pub struct NotFound(pub &'static str, pub String);

#[derive(Clone)]
pub enum Control {
    Local(Store),
    Remote(Arc<Remote>),
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Certificate {
    /// In PEM.
    pub certificate: String,
}

/// Whose credential a call to a gateway has.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Identity {
    /// The owner of the runs that it creates. The admin token has none, and goes by the `by` of each request.
    pub name: Option<Name>,
    pub roles: Vec<Role>,
}

impl Control {
    /// The gateway that `TOLLGATE_URL` names, else the store.
    pub async fn open(options: &Options, config: &Config) -> Result<Self> {
        Ok(match Remote::named(options, config)? {
            Some(remote) => Self::Remote(remote.into()),
            None => Self::Local(open_store(options, config).await?),
        })
    }

    /// The owner of the runs that this user starts. A gateway takes it from the token, if that has a name.
    pub async fn owner(&self, user: String) -> Result<String> {
        let Self::Remote(api) = self else { return Ok(user) };
        let Identity { name, .. } = api.get("/caller").await?;
        // A gateway keeps an email address in lower case.
        Ok(name.or_else(|| user.parse().ok()).map_or(user, |name| name.as_str().to_owned()))
    }

    pub async fn runs(&self, filter: RunFilter) -> Result<Vec<RunStatus>> {
        match self {
            Self::Local(store) => Ok(store.browse(move |tx| status::list(tx, &filter)).await?),
            Self::Remote(api) => api.get(&format!("/runs?{}", run_query::write(&filter))).await,
        }
    }

    pub async fn run(&self, id: &str) -> Result<RunStatus> {
        let wanted = id.to_owned();
        match self {
            Self::Local(store) => {
                let found = store.browse(move |tx| status::show(tx, &wanted)).await?;
                Ok(found.ok_or_else(|| NotFound("run", id.to_owned()))?)
            }
            Self::Remote(api) => api.get(&format!("/runs/{}", segment(id))).await,
        }
    }

    /// With what it can still spend. A gateway goes by the daily and monthly budgets of its own config.
    pub async fn run_details(&self, id: &str, config: Config) -> Result<RunDetails> {
        let wanted = id.to_owned();
        match self {
            Self::Local(store) => {
                let found = store.browse(move |tx| remaining::details(tx, &wanted, &config.budgets)).await?;
                Ok(found.ok_or_else(|| NotFound("run", id.to_owned()))?)
            }
            Self::Remote(api) => api.get(&format!("/runs/{}", segment(id))).await,
        }
    }

    /// Ends the run and its descendants. Stopping one that has ended changes nothing.
    pub async fn stop(&self, id: &str, by: &str) -> Result<RunStatus> {
        let (wanted, by) = (id.to_owned(), by.to_owned());
        match self {
            Self::Local(store) => {
                store
                    .write(Lock::run(id), move |tx| {
                        crate::lifecycle::end(tx, &wanted, EndReason::Stopped, Some(&by))
                    })
                    .await?;
                self.run(id).await
            }
            Self::Remote(api) => api.post(&format!("/runs/{}/stop", segment(id)), &json!({"by": by})).await,
        }
    }

    /// Raises the budget that an active run spends from.
    pub async fn top_up(&self, id: &str, amount: Money, decider: Decider) -> Result<RunStatus> {
        match self {
            Self::Local(store) => {
                let run = self.run(id).await?.id;
                let adding = store.write(Lock::run(id), move |tx| {
                    let is_active = crate::run::is_active(tx, &run)?;
                    is_active.then(|| decide::top_up(tx, &run, amount, &decider)).transpose()
                });
                adding.await?.with_context(|| format!("{id} has ended, so it cannot be topped up"))?;
                self.run(id).await
            }
            Self::Remote(api) => {
                let body = json!({"amount_usd": amount, "by": decider.by});
                api.post(&format!("/runs/{}/top-up", segment(id)), &body).await
            }
        }
    }

    /// Moves an active run's deadline.
    pub async fn extend(&self, id: &str, span: Span, decider: Decider) -> Result<RunStatus> {
        match self {
            Self::Local(store) => {
                let run = self.run(id).await?.id;
                store.write(Lock::run(id), move |tx| extension::extend(tx, &run, span.0, &decider)).await??;
                self.run(id).await
            }
            Self::Remote(api) => {
                api.post(
                    &format!("/runs/{}/extend", segment(id)),
                    &json!({"duration": span, "by": decider.by}),
                )
                .await
            }
        }
    }

    pub async fn pending(&self) -> Result<Vec<Approval>> {
        match self {
            Self::Local(store) => Ok(store.browse(decide::pending).await?),
            Self::Remote(api) => api.get("/approvals").await,
        }
    }

    /// The held calls of a run, or of a root's whole family, whose outcome has not reached the agent.
    pub async fn held(&self, run: &str) -> Result<Vec<Approval>> {
        let wanted = run.to_owned();
        match self {
            Self::Local(store) => Ok(store.browse(move |tx| decide::abandoned(tx, &wanted)).await?),
            Self::Remote(api) => api.get(&format!("/runs/{}/held", segment(run))).await,
        }
    }

    /// Waits until the pending approvals are other than `seen`, and returns them. It is safe to cancel.
    pub async fn queue_changed(&self, seen: &[Approval]) -> Result<Vec<Approval>> {
        let mut changes = match self {
            Self::Local(store) => Some(store.subscribe(QUEUE_CHANGED)),
            Self::Remote(_) => None,
        };
        loop {
            let pending = self.pending().await?;
            let standing = |one: &Approval| (one.id.clone(), one.votes.len());
            if !pending.iter().map(standing).eq(seen.iter().map(standing)) {
                return Ok(pending);
            }
            match (&mut changes, pending.iter().map(|one| one.expires_at).min()) {
                (None, _) => tokio::time::sleep(POLL_EVERY).await,
                (Some(changes), None) => changes.changed().await,
                // With no proxy running, nothing signals an expiry.
                (Some(changes), Some(expiry)) => {
                    tokio::select! { () = changes.changed() => {}, () = expiry.reached() => {} }
                }
            }
        }
    }

    /// With the whole request.
    pub async fn approval(&self, id: &str) -> Result<Approval> {
        let wanted = id.to_owned();
        match self {
            Self::Local(store) => {
                let found = store.browse(move |tx| decide::show(tx, &wanted)).await?;
                Ok(found.ok_or_else(|| NotFound("approval", id.to_owned()))?)
            }
            Self::Remote(api) => api.get(&format!("/approvals/{}", segment(id))).await,
        }
    }

    /// With a local store, the decider's name is taken on trust. A gateway takes it from the token.
    pub async fn decide(&self, id: &str, answer: Answer, decider: Decider) -> Result<Approval> {
        let id = id.to_owned();
        match self {
            Self::Local(store) => Ok(decide::decide(store, &id, answer, decider, None).await??),
            Self::Remote(api) => {
                let mut body = serde_json::to_value(answer)?;
                (body["by"], body["via"]) = (decider.by.into(), decider.via.into());
                api.post(&format!("/approvals/{}/decision", segment(&id)), &body).await
            }
        }
    }

    pub async fn tokens(&self) -> Result<Vec<TokenStatus>> {
        match self {
            Self::Local(store) => Ok(store.browse(tokens::list).await?),
            Self::Remote(api) => api.get("/tokens").await,
        }
    }

    pub async fn revoke_token(&self, id: &str, by: &str) -> Result<TokenStatus> {
        let (wanted, by) = (id.to_owned(), by.to_owned());
        match self {
            Self::Local(store) => {
                let found =
                    store.write(tables::tokens::lock(), move |tx| tokens::revoke(tx, &wanted, &by)).await?;
                Ok(found.ok_or_else(|| NotFound("token", id.to_owned()))?)
            }
            Self::Remote(api) => {
                api.post(&format!("/tokens/{}/revoke", segment(id)), &json!({"by": by})).await
            }
        }
    }

    pub async fn tools(&self) -> Result<Vec<pin::Server>> {
        match self {
            Self::Local(store) => Ok(store.browse(pin::list).await?),
            Self::Remote(api) => api.get("/tools").await,
        }
    }

    /// Returns the server as it was, with the changes that are now trusted.
    pub async fn trust(&self, server: &str, change: Option<String>, by: &str) -> Result<pin::Server> {
        let (server, by) = (server.to_owned(), by.to_owned());
        match self {
            Self::Local(store) => Ok(store
                .write(tables::pins::lock(&server), move |tx| pin::trust(tx, &server, change.as_deref(), &by))
                .await??),
            Self::Remote(api) => {
                api.post("/tools/trust", &json!({"server": server, "change": change, "by": by})).await
            }
        }
    }

    pub async fn audit(&self, filter: Filter) -> Result<Vec<Stored>> {
        match self {
            Self::Local(store) => Ok(report::records(store, filter, None).await?),
            Self::Remote(api) => api.get(&format!("/audit?{}", remote::query(&filter)?)).await,
        }
    }

    pub async fn verify(&self) -> Result<Verification> {
        match self {
            Self::Local(store) => Ok(verify::verify(store).await?),
            Self::Remote(api) => api.get("/audit/verification").await,
        }
    }

    pub async fn ca(&self) -> Result<Certificate> {
        match self {
            Self::Local(store) => {
                Ok(Certificate { certificate: Authority::open(store).await?.certificate() })
            }
            Self::Remote(api) => api.get("/ca").await,
        }
    }
}

pub async fn open_store(options: &Options, config: &Config) -> Result<Store> {
    let read =
        |source: &Option<_>| source.as_ref().map(|it| StoreKey::from_source(it, &options.env)).transpose();
    let key = read(&config.store.key).context("cannot use `store.key`")?;
    let next = read(&config.store.next_key).context("cannot use `store.next_key`")?;
    let store = match (&config.store.url, key.map(|key| key.with_next(next))) {
        (Some(url), Some(key)) => {
            Store::connect(address(url, options).context("cannot use `store.url`")?, key).await?
        }
        (_, key) => Store::open(&Options::state_directory()?, key)?,
    };
    upkeep::tidy(&store).await?;
    Ok(store)
}

fn address(url: &DatabaseUrl, options: &Options) -> Result<Address> {
    match url {
        DatabaseUrl::Written(url) => Address::parse(url),
        DatabaseUrl::Secret(source) => {
            Address::parse(Keyring::new(options.env.clone()).read(source)?.expose_secret())
        }
    }
}

/// Where agents reach the proxy, if it listens on `listen`.
pub fn proxy_address(config: &Config, listen: std::net::SocketAddr) -> Target {
    let own = || Target { tls: config.proxy.tls.is_some(), ..reachable(listen) };
    config.proxy.public_url.as_ref().map_or_else(own, |url| url.target.clone())
}

/// Where this machine reaches a listener.
pub fn reachable(listen: std::net::SocketAddr) -> Target {
    let ip = if listen.ip().is_unspecified() { std::net::Ipv4Addr::LOCALHOST.into() } else { listen.ip() };
    Target { host: ip.into(), port: listen.port(), tls: false }
}

/// The console's page for an approval. It holds no secret, so it can go into a chat message.
pub fn approval_url(console_url: &str, id: &str) -> String {
    format!("{console_url}/approvals/{id}")
}
