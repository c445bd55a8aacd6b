//! Starting the agent and waiting for it, whichever gate it is behind.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio_util::sync::CancellationToken;

use super::env_files::EnvFiles;
use super::environment::{self, OsVariables, Secrets};
use super::isolation::Network;
use super::place::Place;
use super::process::{Agent, Ending};
use super::terminal::pipe::Pipes;
use super::terminal::relay::{Asking, Relay};
use super::view::{self, Scene};
use super::{Launch, runaway, summary};
use crate::admin::control::Control;
use crate::base::files::raise_open_file_limit;
use crate::config::Config;
use crate::credential::keyring::Keyring;
use crate::proxy::ca;
use crate::run::variables::Variables;

/// How long calls that the agent left open may take to report their usage.
const SETTLE_WITHIN: Duration = Duration::from_secs(30);

pub struct Stage {
    pub place: Place,
    relay: Option<Relay>,
    env_files: EnvFiles,
}

/// What a run gives its agent.
pub struct Outfit<'a> {
    pub run: &'a str,
    /// Its way to the proxy, and its stand-ins.
    pub variables: Variables,
    /// The CA's certificate, and where its files go if the agent is not isolated.
    pub trust: (&'a str, PathBuf),
    /// Files that an isolated agent reads with another content.
    pub overlays: Vec<(PathBuf, String)>,
    /// Further variables, which hold no stand-in.
    pub settings: OsVariables,
}

/// What must be wired up before an isolated agent starts.
pub struct Enclosure {
    pub network: Arc<Network>,
    pub config_is_in_reach: bool,
}

pub struct Running {
    agent: Agent,
    relay: Option<Relay>,
    pipes: Pipes,
}

impl Stage {
    pub fn set(launch: &Launch, env_files: EnvFiles) -> Result<Self> {
        let relay = if launch.may_use_terminal { Relay::open() } else { Ok(None) };
        let mut relay = relay.context("cannot make a terminal for the command")?;
        Ok(Self { place: Place::prepare(launch.isolation, relay.as_mut())?, relay, env_files })
    }

    pub fn is_watched(&self) -> bool {
        self.relay.is_some()
    }

    /// `wire` is called last of all before the command starts.
    pub fn start(
        self,
        launch: &Launch,
        (config, keyring): (&Config, &Keyring),
        outfit: Outfit<'_>,
        wire: impl FnOnce(Option<Enclosure>) -> Result<()>,
    ) -> Result<Running> {
        let (Self { place, mut relay, env_files }, Launch { options, command, isolation, .. }) =
            (self, launch);
        let Outfit { run, mut variables, trust: (certificate, directory), overlays, settings } = outfit;
        let trust = if place.why_open().is_some() {
            ca::publish(certificate, &directory)?
        } else {
            view::trust_files()
        };
        variables.extend(trust.variables());
        let mut prepared =
            environment::prepare(&options.env, variables, Secrets::new(config, keyring, &launch.pass_env))?;
        prepared.variables.extend(settings);
        summary::announce(run, &prepared, place.why_open(), launch.observe);
        let (agent, pipes) = match place {
            Place::Open(_) => {
                wire(None)?;
                (Agent::start(command, prepared.variables, relay.as_mut())?, Pipes::default())
            }
            Place::Isolated(sandbox, pipes) => {
                let view = view::build(Scene {
                    env_files: env_files.overlays(&options.env, &prepared),
                    fixed: env_files.named.into_iter().chain(launch.report.clone()).collect(),
                    variables: prepared.variables,
                    isolation: *isolation,
                    options,
                    config,
                    command,
                    certificate,
                    overlays,
                })?;
                wire(Some(Enclosure {
                    network: sandbox.network(),
                    config_is_in_reach: view.config_is_in_reach,
                }))?;
                (Agent::start_isolated(sandbox, &view.plan, relay.is_some())?, pipes)
            }
        };
        // Only now, since the command should start with the limit that it was given.
        raise_open_file_limit();
        Ok(Running { agent, relay, pipes })
    }
}

impl Running {
    /// Waits until the command exits or `ended` comes, then a while for `settled`. Returns the exit status.
    pub async fn wait(
        self,
        (control, run): (&Control, &str),
        asking: Option<Asking<'_>>,
        ended: impl Future<Output = ()>,
        settled: impl Future<Output = ()>,
    ) -> Result<u8> {
        let Self { mut agent, relay, pipes } = self;
        let (stops, done) = (agent.stops(), CancellationToken::new());
        // A person at the terminal can top the run up, or end it.
        let is_unattended = relay.is_none();
        let ended = async {
            tokio::select! { () = ended => {}, () = runaway::watch(control, run), if is_unattended => {} }
        };
        let relaying =
            async { if let Some(relay) = relay { relay.run(asking, stops, &done).await } else { Ok(()) } };
        let waiting = async {
            let _done = done.drop_guard_ref();
            agent.wait(ended).await
        };
        let (Ending { code, was_interrupted }, relayed) = tokio::join!(waiting, relaying);
        pipes.finish().await;
        relayed.context("cannot relay the terminal")?;
        let patience = if was_interrupted { Duration::from_secs(1) } else { SETTLE_WITHIN };
        let notice = async {
            tokio::time::sleep(Duration::from_secs(2)).await;
            tracing::info!(
                "waiting for open calls to report their usage; Ctrl-C charges their reservations instead"
            );
            agent.next_signal().await;
        };
        tokio::select! {
            _ = tokio::time::timeout(patience, settled) => {}
            () = notice => {}
        }
        Ok(code)
    }
}
