//! `tollgate run`: one agent, with a gate of its own for as long as it lives.

mod capture;
mod env_files;
mod environment;
pub mod isolation;
mod local_exit;
mod logins;
pub mod mcp;
mod place;
mod process;
mod resolver;
pub mod session;
mod summary;
pub mod terminal;
mod tree;
mod view;

use std::ffi::OsString;
use std::io::{IsTerminal, Write};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use self::env_files::EnvFiles;
use self::environment::Secrets;
use self::isolation::Isolation;
use self::place::Place;
use self::process::{Agent, Ending};
use self::terminal::pipe::Pipes;
use self::terminal::relay::{Asking, Relay};
use self::view::Scene;
use crate::admin::control::{Control, open_store};
use crate::admin::links::Links;
use crate::admin::listener::Admin;
use crate::admin::notify::Notifier;
use crate::admin::remote::URL_VARIABLE;
use crate::base::money::Money;
use crate::base::refusal::Reason;
use crate::base::target::Target;
use crate::base::text::shorten;
use crate::config::source::Source;
use crate::config::{Config, Options};
use crate::credential::keyring::Keyring;
use crate::credential::stand_in;
use crate::proxy::gate::{Gate, Setup};
use crate::proxy::{listener, reload};
use crate::run::create::{NewRun, create};
use crate::run::status::RunStatus;
use crate::run::{self, EndReason, Run, upkeep, variables};
use crate::store::Store;

/// The budget refused a call, or the deadline or `runs stop` ended the run.
const CUT_SHORT: u8 = 124;
/// How long calls that the agent left open may take to report their usage.
const SETTLE_WITHIN: Duration = Duration::from_secs(30);

pub struct Launch {
    pub options: Options,
    pub owner: String,
    pub budget: Option<Money>,
    pub ttl: Option<Duration>,
    pub isolation: Isolation,
    pub env_files: Vec<PathBuf>,
    pub pass_env: Vec<String>,
    pub report: Option<PathBuf>,
    /// False where the terminal, if there is one, belongs to another program.
    pub may_use_terminal: bool,
    pub command: Vec<OsString>,
}

/// Returns the exit status.
pub async fn run(mut launch: Launch) -> Result<u8> {
    let source = launch.options.read()?;
    let env_files = EnvFiles::load(&mut launch.options, &source, &launch.env_files, launch.may_use_terminal)?;
    let options = &launch.options;
    ensure!(
        options.env.get(URL_VARIABLE).is_none(),
        "{URL_VARIABLE} is set, and `tollgate run` cannot use a gateway. Unset it to run behind a gate of its own, \
         or start the agent with the environment that `tollgate runs create` prints"
    );
    let config = Config::parse(&source, options)?;
    config.profile(options.profile())?;
    // Opened now, so that a wrong path fails before the agent has done any work.
    let open = |path: &PathBuf| {
        std::fs::File::create(path).with_context(|| format!("cannot write the report {}", path.display()))
    };
    let report = launch.report.as_ref().map(open).transpose()?;

    let store = open_store(options, &config).await?;
    let control = Control::Local(store.clone());
    let relay = if launch.may_use_terminal { Relay::open() } else { Ok(None) };
    let mut relay = relay.context("cannot make a terminal for the command")?;
    let place = Place::prepare(launch.isolation, relay.as_mut())?;
    let (gate, links, notifier) = open_gate(&store, config, options, relay.is_some()).await?;
    let run = start_run(&gate, &launch, &place).await?;
    // Anything but a terminal may be a file or a pipe that the agent reads.
    if launch.may_use_terminal && std::io::stderr().is_terminal() {
        tracing::info!("console: {}", links.sign_in(&launch.owner, None).await?);
    }
    let outcome = async {
        let (agent, pipes) = start_agent(&gate, &run, &launch, (source, env_files), place, relay.as_mut())?;
        let code = supervise(&gate, &links, &run, &launch, agent, relay).await;
        pipes.finish().await;
        code
    };
    let outcome = outcome.await;

    gate.close().await;
    logins::clean_up(&run);
    let id = run.id.clone();
    store.write(move |tx| run::end(tx, &id, EndReason::Exited, None)).await?;
    upkeep::tidy(&store).await?;
    notifier.finish().await;
    store.close().await?;
    let status = control.run(&run.id).await?;
    if let Some(mut report) = report {
        writeln!(report, "{}", serde_json::to_string_pretty(&status)?).context("cannot write the report")?;
    }
    let code = outcome?;
    summary::print(&control, &status).await?;
    Ok(if was_cut_short(&status) { CUT_SHORT } else { code })
}

async fn open_gate(
    store: &Store,
    config: Config,
    options: &Options,
    is_watched: bool,
) -> Result<(Arc<Gate>, Links, Arc<Notifier>)> {
    let bind =
        async || TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen on loopback");
    let (socket, admin_socket) = (bind().await?, bind().await?);
    let (local, admin_local) = (socket.local_addr()?, admin_socket.local_addr()?);
    let gate = Gate::open(Setup {
        config,
        store: store.clone(),
        keyring: Keyring::new(options.env.clone()),
        address: Target { host: local.ip().into(), port: local.port(), tls: false },
        listeners: vec![local, admin_local],
        attached: true,
        is_watched,
    })
    .await?;
    listener::start(&gate, socket);
    let admin = Admin::open(&gate, admin_local, true).await?;
    let notifier = Notifier::start(&gate, &admin.links)?;
    admin.serve(admin_socket, notifier.routes());
    Ok((gate, admin.links.clone(), notifier))
}

async fn start_run(gate: &Gate, launch: &Launch, place: &Place) -> Result<Arc<Run>> {
    let settings = gate.settings();
    let profile = settings.config.profile(launch.options.profile())?;
    let mut stand_ins = stand_in::for_profile(profile, &gate.keyring);
    for (credential, key) in profile.credentials.iter().zip(gate.broker.learn(&profile.credentials).await) {
        match key {
            Ok(Some(key)) => {
                drop(stand_ins.insert(credential.name.clone(), stand_in::like(&key, credential)))
            }
            // Frameworks choose a provider by which variables are set, so a missing key must stay missing.
            Err(_) if credential.is_from_preset => drop(stand_ins.remove(&credential.name)),
            _ => {}
        }
    }
    // Only the program's name: arguments may hold secrets that Tollgate does not know.
    let command = launch.command.first().map(|program| shorten(&program.to_string_lossy(), 200).into_owned());
    let usual = NewRun::under(profile, launch.owner.clone(), None);
    let (budget, ttl) = (launch.budget.or(usual.budget), launch.ttl.or(usual.ttl));
    let isolation = Some(place.why_open().map_or(Ok(()), |why| Err(why.to_owned())));
    let new = NewRun { isolation, command, budget, ttl, stand_ins, attached: true, ..usual };
    let token = gate.store.write(move |tx| create(tx, new)).await??.keys.token;
    gate.runs.identify(&token).await?.context("the new run was not found")
}

fn start_agent(
    gate: &Arc<Gate>,
    run: &Arc<Run>,
    launch: &Launch,
    (source, env_files): (Source, EnvFiles),
    place: Place,
    relay: Option<&mut Relay>,
) -> Result<(Agent, Pipes)> {
    let (settings, options, command) = (gate.settings(), &launch.options, &launch.command);
    let config = &settings.config;
    let trust = match place {
        Place::Isolated(..) => view::trust_files(),
        Place::Open(_) => gate.authority.publish(&Options::state_directory()?)?,
    };
    let profile = config.profile(run.profile())?;
    let mut own = variables::of_run(run, profile, &gate.address);
    own.extend(trust.variables());
    let secrets = Secrets::new(config, &gate.keyring, &launch.pass_env);
    let mut prepared = environment::prepare(&options.env, own, secrets)?;
    prepared.variables.extend(logins::variables(run, profile));
    summary::announce(&run.id, &prepared, place.why_open());
    let started = match place {
        Place::Open(_) => {
            reload::follow(gate, options.clone(), source, false)?;
            prepared.variables.extend(logins::redirect(run, profile)?);
            (Agent::start(command, prepared.variables, relay)?, Pipes::default())
        }
        Place::Isolated(sandbox, pipes) => {
            let (mut overlays, certificate) = (env_files.overlays(&prepared), &gate.authority.certificate());
            overlays.extend(logins::overlays(run, profile));
            let (variables, isolation) = (prepared.variables, launch.isolation);
            let view =
                view::build(Scene { options, config, isolation, command, variables, certificate, overlays })?;
            reload::follow(gate, options.clone(), source, view.config_is_in_reach)?;
            local_exit::join(gate, run, sandbox.network())?;
            (Agent::start_isolated(sandbox, &view.plan)?, pipes)
        }
    };
    // Only now, since the command should start with the limit that it was given.
    crate::base::files::raise_open_file_limit();
    Ok(started)
}

/// Waits until the command exits or the run ends, and returns its exit status.
async fn supervise(
    gate: &Gate,
    links: &Links,
    run: &Run,
    launch: &Launch,
    mut agent: Agent,
    relay: Option<Relay>,
) -> Result<u8> {
    let (stops, done) = (agent.stops(), CancellationToken::new());
    let relaying = async {
        let asking = Asking { store: &gate.store, run: &run.id, owner: &launch.owner, links };
        if let Some(relay) = relay { relay.run(asking, stops, &done).await } else { Ok(()) }
    };
    let waiting = async {
        let _done = done.drop_guard_ref();
        agent.wait(run.ended()).await
    };
    let (Ending { code, was_interrupted }, relayed) = tokio::join!(waiting, relaying);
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
        _ = tokio::time::timeout(patience, gate.drain()) => {}
        () = notice => {}
    }
    Ok(code)
}

/// Some frameworks swallow a 402 and exit 0, so the command's own status cannot be relied on for this.
fn was_cut_short(status: &RunStatus) -> bool {
    status.end_reason != Some(EndReason::Exited)
        || status.refusals.contains_key(Reason::BudgetExhausted.code())
}
