//! Creating a run for `tollgate serve`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Control;
use crate::base::labels::Labels;
use crate::base::money::Money;
use crate::base::refusal::Reason;
use crate::base::target::Target;
use crate::base::text::shorten;
use crate::config::file::Url;
use crate::config::values::Span;
use crate::config::{Config, DEFAULT_PROFILE};
use crate::credential::keyring::Keyring;
use crate::credential::stand_in;
use crate::run::create::{MAX_COMMAND, NewRun, create};
use crate::run::description::Description;
use crate::run::git::{self, GitHost};
use crate::run::variables::{self, PROXY, Variables};
use crate::store::Store;

const MAX_PROJECT: usize = 4096;

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunRequest {
    /// If left out, the parent's, else a launcher's only one, else `default`.
    pub profile: Option<String>,
    pub budget_usd: Option<Money>,
    /// Such as 30m or 8h.
    pub ttl: Option<Span>,
    pub parent: Option<String>,
    /// Needs `policy.allow_observe` in the profile.
    #[serde(default)]
    pub observe: bool,
    /// The run's owner.
    pub by: Option<String>,
    /// The program's name, for the record.
    pub command: Option<String>,
    /// Whether the launcher isolates the agent. It is not verified.
    pub isolated: Option<bool>,
    /// Whether its project also has a checkpoint. It is not verified, and rules read it as `run.contained`.
    #[serde(default)]
    pub contained: bool,
    /// Where the agent works. It is not verified, and reaches only the owner's own grants.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project: Option<String>,
    /// `command` with its arguments.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command_line: Option<String>,
    #[serde(default)]
    pub labels: Labels,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "CreatedRun")]
pub struct Issued {
    pub id: String,
    /// The agent's proxy settings and stand-in keys. Those that name the CA's files are left to the agent's machine.
    pub env: Variables,
    /// The hosts in the profile's rules, so that a launcher knows which ports to capture.
    pub hosts: Vec<String>,
    /// Those of its TCP rules, whose connections a launcher passes on without waiting for the client to speak.
    #[serde(default)]
    pub tcp_hosts: Vec<String>,
    #[serde(default)]
    pub git_hosts: Vec<GitHost>,
}

impl Issued {
    pub fn proxy_has_tls(&self) -> bool {
        self.env.get(PROXY[0]).is_some_and(|url| url.starts_with("https://"))
    }

    /// The proxy URL in the run's variables, with the run's login.
    pub fn proxy(&self) -> Result<Url> {
        let given = self.env.get(PROXY[0]).context("the gateway named no proxy")?;
        given.parse().map_err(|why| anyhow!("cannot use the gateway's proxy: {why}"))
    }
}

/// What creating a run needs: a store, a policy, and the proxy that will serve it.
pub struct RunCreator<'a> {
    pub store: &'a Store,
    pub config: &'a Config,
    pub keyring: &'a Keyring,
    pub proxy: &'a Target,
}

impl RunCreator<'_> {
    pub async fn issue(&self, order: RunRequest) -> Result<Issued> {
        let parent = match &order.parent {
            Some(id) => Some(Control::Local(self.store.clone()).run(id).await?),
            None => None,
        };
        let inherited = parent.as_ref().map(|parent| parent.labels.clone()).unwrap_or_default();
        let labels = order.labels.added_to(inherited).map_err(|why| Reason::BadRequest.because(why))?;
        let name = order.profile.or(parent.map(|parent| parent.profile));
        let profile = self.config.profile(name.as_deref().unwrap_or(DEFAULT_PROFILE));
        let profile = profile.map_err(|error| Reason::BadRequest.because(error.to_string()))?;
        if order.observe && !profile.allow_observe {
            let why = format!(
                "The profile {:?} does not permit observed runs; set `policy.allow_observe = true` in it.",
                profile.name
            );
            return Err(Reason::BadRequest.because(why).into());
        }
        if order.project.as_ref().is_some_and(|project| project.is_empty() || project.len() > MAX_PROJECT) {
            return Err(Reason::BadRequest
                .because(format!("`project` must have 1 to {MAX_PROJECT} bytes."))
                .into());
        }
        let usual = NewRun::under(profile, order.by.unwrap_or_default(), order.parent);
        let (budget, ttl) = (order.budget_usd.or(usual.budget), order.ttl.map(|ttl| ttl.0).or(usual.ttl));
        let command = order.command.map(|command| shorten(&command, MAX_COMMAND).into_owned());
        let isolation =
            order.isolated.map(|is| is.then_some(()).ok_or_else(|| "the launcher says so".into()));
        let new = NewRun {
            command,
            project: order.project,
            description: Description { labels, command_line: order.command_line },
            isolation,
            contained: order.contained && order.isolated == Some(true),
            observe: order.observe,
            budget,
            ttl,
            stand_ins: stand_in::for_profile(profile, self.keyring),
            ..usual
        };
        let run = self.store.write(new.lock(), move |tx| create(tx, new)).await??;
        let hosts: BTreeSet<_> = profile.reachable_hosts().map(ToString::to_string).collect();
        Ok(Issued {
            hosts: hosts.into_iter().collect(),
            tcp_hosts: profile.tcp_hosts().map(ToString::to_string).collect(),
            git_hosts: git::hosts(&run, profile),
            env: variables::of_run(&run, profile, self.proxy),
            id: run.id,
        })
    }
}
