//! A run with a gate of its own, in this process, for as long as its agent lives.

use std::io::IsTerminal;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::net::TcpListener;

use super::setup::{AgentInputs, LaunchSetup, Running, SandboxHandles};
use super::terminal::asking::Asking;
use super::{Ended, Launch, local_egress, logins};
use crate::admin::console::links::Links;
use crate::admin::listener::Admin;
use crate::approval::extension;
use crate::base::target::Target;
use crate::config::source::Source;
use crate::config::{Config, Options};
use crate::control::{Control, open_store};
use crate::credential::keyring::Keyring;
use crate::credential::stand_in;
use crate::lifecycle::upkeep;
use crate::notify::Notifier;
use crate::proxy::inbound::listener;
use crate::proxy::state::{ProxyState, Setup, reload};
use crate::run::create::{NewRun, create};
use crate::run::description::Description;
use crate::run::{EndReason, Run, git, variables};
use crate::store::{Lock, Store};

pub async fn run(launch: &Launch, source: Source, config: Config, setup: LaunchSetup) -> Result<Ended> {
    config.profile(launch.options.profile())?;
    let store = open_store(&launch.options, &config).await?;
    let (gate, links, notifier) = open_gate(&store, config, &launch.options, setup.is_watched()).await?;
    let run = start_run(&gate, launch, &setup).await?;
    // Anything but a terminal may be a file or a pipe that the agent reads.
    if launch.may_use_terminal && std::io::stderr().is_terminal() {
        tracing::info!("console: {}", links.sign_in(&launch.owner, None).await?);
    }
    if setup.is_watched() {
        gate.spawn_background(extension::offer(store.clone(), run.clone()));
    }
    let control = Control::Local(store.clone());
    let fetched = Default::default();
    let asking = Asking {
        control: &control,
        run: &run.id,
        owner: &launch.owner,
        links: Some(&links),
        fetched: &fetched,
    };
    let exit = match start_agent(&gate, &run, launch, source, setup) {
        Ok(running) => running.wait((&control, &run.id), Some(asking), run.ended(), gate.drain()).await,
        Err(error) => Err(error),
    };

    gate.close().await;
    if let Ok(exit) = &exit {
        super::changes::record(&exit.changes, &control, &run.id).await;
    }
    let id = run.id.clone();
    // Its last calls come before its end in the log.
    store.flush().await?;
    store.write(Lock::run(&id), move |tx| crate::lifecycle::end(tx, &id, EndReason::Exited, None)).await?;
    upkeep::tidy(&store).await?;
    // That charges its background jobs.
    gate.spenders.note(&run);
    notifier.finish().await;
    store.close().await?;
    Ok(Ended { status: control.run(&run.id).await?, control, exit })
}

async fn open_gate(
    store: &Store,
    config: Config,
    options: &Options,
    is_watched: bool,
) -> Result<(Arc<ProxyState>, Links, Arc<Notifier>)> {
    let bind =
        async || TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen on loopback");
    let (socket, admin_socket) = (bind().await?, bind().await?);
    let (local, admin_local) = (socket.local_addr()?, admin_socket.local_addr()?);
    let gate = ProxyState::open(Setup {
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
    let notifier = Notifier::start(&gate, admin.links.base())?;
    admin.serve(admin_socket, notifier.routes());
    Ok((gate, admin.links.clone(), notifier))
}

async fn start_run(gate: &ProxyState, launch: &Launch, setup: &LaunchSetup) -> Result<Arc<Run>> {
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
    let usual = NewRun::under(profile, launch.owner.clone(), None);
    let (budget, ttl) = (launch.budget.or(usual.budget), launch.ttl.or(usual.ttl));
    let isolation = Some(setup.isolation_state.why_open().map_or(Ok(()), |why| Err(why.to_owned())));
    let new = NewRun {
        isolation,
        contained: setup.workspace.is_contained(),
        config: launch
            .options
            .path
            .as_ref()
            .and_then(|path| std::path::absolute(path).ok()?.into_os_string().into_string().ok()),
        command: launch.program(),
        description: Description { labels: launch.labels.clone(), command_line: launch.command_line() },
        project: setup.workspace.project.name(),
        budget,
        ttl,
        stand_ins,
        observe: launch.observe,
        attached: true,
        ..usual
    };
    let token = gate.store.write(new.lock(), move |tx| create(tx, new)).await??.keys.token;
    gate.runs.identify(&token).await?.context("the new run was not found")
}

fn start_agent(
    gate: &Arc<ProxyState>,
    run: &Arc<Run>,
    launch: &Launch,
    source: Source,
    setup: LaunchSetup,
) -> Result<Running> {
    let settings = gate.settings();
    let profile = settings.config.profile(run.profile())?;
    let certificate = gate.authority.certificate();
    let inputs = AgentInputs {
        run: &run.id,
        variables: variables::of_run(run, profile, &gate.address),
        trust: (&certificate, Options::state_directory()?),
        stand_ins: run.keys.stand_ins.clone(),
        logins: logins::files(run, profile),
        git_hosts: git::hosts(run, profile),
        settings: logins::variables(run, profile),
    };
    setup.start(
        launch,
        (&settings.config, &gate.keyring),
        inputs,
        |sandbox_handles: Option<SandboxHandles>| {
            let enclosed = sandbox_handles
                .as_ref()
                .map(|it| reload::Enclosed { config_is_in_reach: it.config_is_in_reach });
            reload::follow(gate, launch.options.clone(), source, enclosed)?;
            sandbox_handles.map(|handles| local_egress::join(gate, run, handles.network)).transpose()
        },
    )
}
