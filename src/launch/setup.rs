//! Starting the agent and waiting for it, whichever gate it is behind.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio_util::sync::CancellationToken;

use super::capture::Capture;
use super::dotenv_rewrite::SecretRewriter;
use super::env_files::EnvFiles;
use super::environment::{self, OsVariables, Secrets};
use super::isolation::IsolationState;
use super::logins::{self, CodexHome, CodexLoginGuard};
use super::ports::{Listened, Ports};
use super::process::{Agent, Ending};
use super::terminal::asking::Asking;
use super::terminal::pipe::Pipes;
use super::terminal::relay::Relay;
use super::workspace::{Changes, InUse, Workspace};
use super::{Launch, preload, runaway, summary};
use crate::base::files::raise_open_file_limit;
use crate::base::tasks;
use crate::config::Config;
use crate::config::program::Program;
use crate::control::Control;
use crate::credential::keyring::Keyring;
use crate::run::git::GitHost;
use crate::run::variables::Variables;
use crate::sandbox::view::{self, Scene};
use crate::sandbox::{Confinement, Network};
use crate::tls;

/// How long calls that the agent left open may take to report their usage.
const SETTLE_WITHIN: Duration = Duration::from_secs(30);

pub struct LaunchSetup {
    pub isolation_state: IsolationState,
    pub workspace: Workspace,
    relay: Option<Relay>,
    env_files: EnvFiles,
}

/// What a run gives its agent.
pub struct AgentInputs<'a> {
    pub run: &'a str,
    /// Its way to the proxy, and its stand-ins.
    pub variables: Variables,
    /// The CA's certificate, and where its files go if the agent is not isolated.
    pub trust: (&'a str, PathBuf),
    /// By the name of their credential. A gateway does not tell.
    pub stand_ins: BTreeMap<String, String>,
    /// Login files, each with what the agent reads there.
    pub logins: Vec<(PathBuf, String)>,
    pub git_hosts: Vec<GitHost>,
    /// Further variables, which hold no stand-in.
    pub settings: OsVariables,
}

/// What must be wired up before an isolated agent starts.
pub struct SandboxHandles {
    pub network: Arc<Network>,
    pub config_is_in_reach: bool,
}

pub struct Running {
    agent: Agent,
    relay: Option<Relay>,
    pipes: Pipes,
    ports: Ports,
    workspace: InUse,
    _codex: (Option<CodexHome>, Option<CodexLoginGuard>),
}

pub struct Exit {
    /// The command's exit status.
    pub code: u8,
    pub changes: Changes,
    pub listened: Listened,
}

impl LaunchSetup {
    pub fn prepare(launch: &Launch, config: &Config, env_files: EnvFiles) -> Result<Self> {
        let relay = if launch.may_use_terminal { Relay::open() } else { Ok(None) };
        let mut relay = relay.context("cannot make a terminal for the command")?;
        let isolation_state = IsolationState::prepare(launch, &config.isolation, relay.as_mut())?;
        let workspace = Workspace::prepare(launch, config, isolation_state.why_open().is_none())?;
        Ok(Self { isolation_state, workspace, relay, env_files })
    }

    pub fn is_watched(&self) -> bool {
        self.relay.is_some()
    }

    /// `wire` is called last of all before the command starts.
    pub fn start(
        self,
        launch: &Launch,
        (config, keyring): (&Config, &Keyring),
        inputs: AgentInputs<'_>,
        wire: impl FnOnce(Option<SandboxHandles>) -> Result<Option<Arc<Capture>>>,
    ) -> Result<Running> {
        let (Self { isolation_state, workspace, mut relay, env_files }, Launch { options, command, .. }) =
            (self, launch);
        let AgentInputs {
            run,
            mut variables,
            trust: (certificate, directory),
            stand_ins,
            mut logins,
            mut git_hosts,
            settings,
        } = inputs;
        let programs = programs(launch, config);
        let command = &Program::complete(&programs, command);
        if programs.iter().any(|program| program.command == "codex") {
            logins::add_codex_key(&mut logins, &variables);
        }
        let trust = if isolation_state.why_open().is_some() {
            let files = tls::publish(certificate, &directory)?;
            preload::publish(&directory)?;
            files
        } else {
            view::trust_files()
        };
        variables.extend(trust.variables());
        let mut prepared =
            environment::prepare(&options.env, variables, Secrets::new(config, keyring, &launch.pass_env))?;
        prepared.variables.extend(settings);
        // A gateway has credentials of its own.
        let is_local = options.env.get(crate::control::remote::URL_VARIABLE).is_none();
        let keys = config.credentials().filter(|key| is_local && stand_ins.contains_key(&key.name));
        let keys: Vec<_> = keys.map(AsRef::as_ref).collect();
        let (scripts, is_isolated) =
            (trust.ca.parent().unwrap_or(&directory), isolation_state.why_open().is_none());
        preload::add_variables(&mut prepared.variables, scripts, command, is_isolated);
        super::ssh_aliases::add_to(&mut git_hosts);
        prepared.configure_git(&git_hosts);
        let has_git_login = !git_hosts.is_empty();
        summary::announce(run, &prepared, (launch, config), &keys, &workspace, isolation_state.why_open());
        let Workspace { project, inspected, checkpoint } = workspace;
        let (IsolationState::Isolated(sandbox, pipes), Some(inspected)) = (isolation_state, inspected) else {
            let codex_home = CodexHome::make(run, &logins)?;
            let codex_login = CodexLoginGuard::new(&prepared.own);
            prepared
                .variables
                .extend(codex_home.iter().map(|home| ("CODEX_HOME".into(), home.0.clone().into())));
            let workspace = InUse {
                project,
                has_git_login,
                confinement: None,
                checkpoint: checkpoint.assign(run, Vec::new())?,
            };
            let ports = Ports::open(run, wire(None)?, &launch.publish)?;
            let agent = Agent::start(command, prepared.variables, relay.as_mut())?;
            // Only now, since the command should start with the limit that it was given.
            raise_open_file_limit();
            return Ok(Running {
                agent,
                relay,
                pipes: Pipes::default(),
                ports,
                workspace,
                _codex: (codex_home, codex_login),
            });
        };
        let rewriter = SecretRewriter {
            outer: &options.env,
            prepared: &prepared,
            keyring,
            stand_ins: &stand_ins,
            withheld: Default::default(),
        };
        let scene = Scene {
            options,
            config,
            command,
            variables: prepared.variables.clone(),
            certificate,
            scripts: &preload::SCRIPTS,
            git_hosts: &git_hosts,
            readable: [&launch.boundary.read[..], &config.isolation.read].concat(),
            programs,
            logins,
            env_files: env_files.paths(),
            fixed: env_files.named.into_iter().chain(launch.report.clone()).collect(),
            disguise: &rewriter,
        };
        let (confinement, outline) = Confinement::begin(inspected, scene, sandbox.handles()?)?;
        rewriter.announce(&env_files.unused);
        let workspace = InUse {
            project,
            has_git_login,
            confinement: Some(confinement),
            checkpoint: checkpoint.assign(run, outline.writable)?,
        };
        let capture = wire(Some(SandboxHandles {
            network: sandbox.network(),
            config_is_in_reach: outline.config_is_in_reach,
        }))?;
        let ports = Ports::open(run, capture, &launch.publish)?;
        let agent = Agent::start_isolated(sandbox, &outline.plan, relay.is_some())?;
        Ok(Running { agent, relay, pipes, ports, workspace, _codex: (None, None) })
    }
}

/// Those of the profile, and those that a preset declares for this command. A gateway's presets are not known here.
fn programs(launch: &Launch, config: &Config) -> Vec<Program> {
    let mut programs =
        config.profile(launch.options.profile()).map(|it| it.programs.clone()).unwrap_or_default();
    let by_name =
        launch.command.first().map(|command| Program::for_command(command.as_ref())).unwrap_or_default();
    programs.extend(by_name);
    // The user's own takes the place of a preset's.
    let mut seen = std::collections::HashSet::new();
    programs.retain(|program| seen.insert(program.command.clone()));
    programs
}

impl Running {
    /// Waits until the command exits or `ended` comes, then a while for `settled`.
    pub async fn wait(
        self,
        (control, run): (&Control, &str),
        asking: Option<Asking<'_>>,
        ended: impl Future<Output = ()>,
        settled: impl Future<Output = ()>,
    ) -> Result<Exit> {
        let Self { mut agent, relay, pipes, ports, workspace, _codex } = self;
        let (stops, done) = (agent.stops(), CancellationToken::new());
        // A person at the terminal can top the run up, or end it.
        let is_unattended = relay.is_none();
        let ended = async {
            tokio::select! {
                () = ended => {}
                () = workspace.has_failed() => {}
                () = runaway::watch(control, run), if is_unattended => {}
            }
        };
        let relaying =
            async { if let Some(relay) = relay { relay.run(asking, stops, &done).await } else { Ok(()) } };
        let waiting = async {
            let _done = done.drop_guard_ref();
            agent.wait(ended).await
        };
        let (Ending { code, was_interrupted }, relayed) = tokio::join!(waiting, relaying);
        let changes = tasks::run_blocking(|| workspace.finish());
        pipes.finish().await;
        let listened = ports.close().await;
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
        Ok(Exit { code, changes, listened })
    }
}
