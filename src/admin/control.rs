//! An operator's operations on the store. Every way in goes through these.

use anyhow::{Context, Result};

use crate::approval::{Answer, Approval, Decider, desk};
use crate::audit::query::{self, Filter, Stored};
use crate::audit::verify::{self, Verification};
use crate::base::target::Target;
use crate::config::{Config, Options};
use crate::run::status::{self, RunStatus};
use crate::run::{self, EndReason, upkeep};
use crate::store::Store;
use crate::store::key::StoreKey;

#[derive(Debug, thiserror::Error)]
#[error("there is no {0} {1:?}")]
pub struct NotFound(&'static str, String);

#[derive(Clone)]
pub struct Control {
    pub store: Store,
}

impl Control {
    pub async fn open(options: &Options, config: &Config) -> Result<Self> {
        let key = config.store.key.as_ref().map(|source| StoreKey::from_source(source, &options.env));
        let store =
            Store::open(&Options::state_directory()?, key.transpose().context("cannot use `store.key`")?)?;
        upkeep::tidy(&store).await?;
        Ok(Self { store })
    }

    pub async fn runs(&self, limit: u32) -> Result<Vec<RunStatus>> {
        Ok(self.store.read(move |tx| status::list(tx, limit)).await?)
    }

    pub async fn run(&self, id: &str) -> Result<RunStatus> {
        let wanted = id.to_owned();
        Ok(self
            .store
            .read(move |tx| status::show(tx, &wanted))
            .await?
            .ok_or_else(|| NotFound("run", id.to_owned()))?)
    }

    /// Ends the run and its descendants. Stopping one that has ended changes nothing.
    pub async fn stop(&self, id: &str, by: &str) -> Result<RunStatus> {
        let (wanted, by) = (id.to_owned(), by.to_owned());
        self.store.write(move |tx| run::end(tx, &wanted, EndReason::Stopped, Some(&by))).await?;
        self.run(id).await
    }

    pub async fn pending(&self) -> Result<Vec<Approval>> {
        Ok(self.store.read(desk::pending).await?)
    }

    /// With the whole request.
    pub async fn approval(&self, id: &str) -> Result<Approval> {
        let wanted = id.to_owned();
        Ok(self
            .store
            .read(move |tx| desk::show(tx, &wanted))
            .await?
            .ok_or_else(|| NotFound("approval", id.to_owned()))?)
    }

    pub async fn decide(&self, id: &str, answer: Answer, decider: Decider) -> Result<Approval> {
        let id = id.to_owned();
        Ok(self.store.write(move |tx| desk::decide(tx, &id, answer, decider)).await??)
    }

    pub async fn audit(&self, filter: Filter) -> Result<Vec<Stored>> {
        Ok(self.store.read(move |tx| query::page(tx, &filter)).await?)
    }

    pub async fn verify(&self) -> Result<Verification> {
        Ok(verify::verify(&self.store).await?)
    }
}

/// Where agents reach the proxy, if it listens on `listen`.
pub fn proxy_address(config: &Config, mut listen: std::net::SocketAddr) -> Target {
    if listen.ip().is_unspecified() {
        listen.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
    }
    let public = config.proxy.public_url.as_ref().map(|url| url.target.clone());
    public.unwrap_or(Target { host: listen.ip().into(), port: listen.port(), tls: false })
}
