//! The proxies under test.

mod peers;
pub mod replicas;
mod rules;
pub mod tollgate;

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::client::Route;
use crate::load::SETTLING;
use crate::process::Process;
use crate::stage::Stage;
use tollgate::Tollgate;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kind {
    Tollgate,
    /// The release of Tollgate that TOLLGATE_EARLIER_BIN names
    Earlier,
    Nginx,
    Squid,
    Mitmproxy,
    Litellm,
}

pub struct Proxy {
    pub kind: Kind,
    pub process: Process,
    pub route: Route,
    tollgate: Option<Tollgate>,
}

impl Kind {
    pub const ALL: &[Self] =
        &[Self::Tollgate, Self::Earlier, Self::Nginx, Self::Squid, Self::Mitmproxy, Self::Litellm];
    /// Those that carry any request.
    pub const GENERAL: &[Self] = &[Self::Tollgate, Self::Earlier, Self::Nginx, Self::Squid, Self::Mitmproxy];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tollgate => "Tollgate",
            Self::Earlier => "the earlier release",
            Self::Nginx => "nginx",
            Self::Squid => "Squid",
            Self::Mitmproxy => "mitmproxy",
            Self::Litellm => "LiteLLM",
        }
    }
}

impl Proxy {
    pub async fn start(stage: &Stage, kind: Kind) -> Result<Self> {
        let (process, route) = match kind {
            Kind::Tollgate => return tollgate::start(stage, tollgate::RULES).await,
            Kind::Earlier => return tollgate::start_earlier(stage).await,
            Kind::Nginx => peers::nginx(stage).await?,
            Kind::Squid => peers::squid(stage).await?,
            Kind::Mitmproxy => peers::mitmproxy(stage).await?,
            Kind::Litellm => peers::litellm(stage).await?,
        };
        Ok(Self { kind, process, route, tollgate: None })
    }

    /// Those of `kinds` that the command line has not left out.
    pub async fn start_chosen(stage: &Stage, kinds: &[Kind]) -> Result<Vec<Self>> {
        let mut proxies = Vec::new();
        for kind in stage.options.chosen(kinds) {
            proxies.push(Self::start(stage, kind).await?);
        }
        Ok(proxies)
    }

    pub fn tollgate(&mut self) -> Result<&mut Tollgate> {
        self.tollgate.as_mut().context("only Tollgate has runs")
    }

    /// Returns once the proxy has done what it put off, so that a round pays for its own records and no others.
    pub async fn settle(&self) -> Result<()> {
        tokio::time::sleep(SETTLING).await;
        match &self.tollgate {
            Some(tollgate) if self.kind == Kind::Tollgate => tollgate.index_records().await,
            _ => Ok(()),
        }
    }

    /// Names the proxy in a failure, and adds what it printed.
    pub fn blame<T>(&self, result: Result<T>) -> Result<T> {
        result.with_context(|| {
            format!("through {}, which printed:\n{}", self.kind.name(), self.process.last_output())
        })
    }

    /// Ends the proxy. Tollgate must first show that it did its whole job.
    pub async fn finish(self) -> Result<()> {
        match &self.tollgate {
            Some(tollgate) => self.blame(tollgate.check(&self.route).await),
            None => Ok(()),
        }
    }

    pub async fn finish_all(proxies: Vec<Self>) -> Result<()> {
        for proxy in proxies {
            proxy.finish().await?;
        }
        Ok(())
    }
}
