//! A run at the gateway that `TOLLGATE_URL` names. Its policy, keys and records are there, and only the agent is here.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tokio::net::TcpListener;

use super::budget_warnings::BudgetWarnings;
use super::remote_egress::Gateway;
use super::setup::{AgentInputs, Exit, LaunchSetup};
use super::terminal::asking::Asking;
use super::{Ended, Launch};
use crate::approval;
use crate::base::clock::{Timestamp, roughly};
use crate::base::money::Money;
use crate::config::file::File;
use crate::config::source::Source;
use crate::config::values::Span;
use crate::config::{Config, Options};
use crate::control::Control;
use crate::control::create_run::{Issued, RunRequest};
use crate::control::remote::{self, Remote, TokenRejected, URL_VARIABLE};
use crate::credential::keyring::Keyring;
use crate::run::status::State;
use crate::tls;

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// Longer than a replica takes to give up on its database.
const ANSWER_WITHIN: Duration = Duration::from_secs(35);
/// Each replica commits its records within 50 ms, and the summary counts them.
const LAST_RECORDS: Duration = Duration::from_millis(100);

pub fn check_flags(options: &Options) -> Result<()> {
    ensure!(
        options.presets.is_empty()
            && [&options.allow, &options.allow_internal, &options.allow_tcp].iter().all(|it| it.is_empty()),
        "{URL_VARIABLE} is set, so the policy is the gateway's, and --preset, --allow, --allow-internal and --allow-tcp \
         cannot add to it. Choose one of its profiles with --profile"
    );
    Ok(())
}

pub fn warn_of_local_rules(source: &Source) -> Result<()> {
    let file: File = source.parse()?;
    if !file.rule.is_empty() {
        tracing::warn!(
            "{URL_VARIABLE} is set, so the policy is the gateway's, and the rules in {} do not apply",
            source.name
        );
    }
    Ok(())
}

pub(super) async fn run(launch: &Launch, config: &Config, setup: LaunchSetup, api: Remote) -> Result<Ended> {
    let api = Arc::new(api.with_timeout(config, ANSWER_WITHIN)?);
    let control = Control::Remote(api.clone());
    let certificate = control.ca().await?.certificate;
    let order = RunRequest {
        profile: launch.options.profile.clone(),
        budget_usd: launch.budget,
        ttl: launch.ttl.map(Span),
        observe: launch.observe,
        by: Some(launch.owner.clone()),
        command: launch.program(),
        command_line: launch.command_line(),
        labels: launch.labels.clone(),
        project: setup.workspace.project.name(),
        isolated: Some(setup.isolation_state.why_open().is_none()),
        contained: setup.workspace.is_contained(),
        ..RunRequest::default()
    };
    let issued: Issued = api.post("/runs", &order).await?;
    let id = issued.id.clone();
    let mut warnings = BudgetWarnings::default();
    let exit = tokio::select! {
        exit = supervise(launch, config, setup, &api, (issued, certificate)) => exit,
        never = warnings.follow(&api, &id) => never,
    };

    let status = async {
        let finished = api.finish(&id).await;
        finished.with_context(|| format!("{id} is still active; end it with `tollgate runs stop {id}`"))?;
        if let Ok(exit) = &exit {
            super::changes::record(&exit.changes, &control, &id).await;
        }
        tokio::time::sleep(LAST_RECORDS).await;
        warnings.show_new(&api, &id).await;
        control.run(&id).await
    };
    // What happened to the files is known without the gateway.
    let status = status
        .await
        .inspect_err(|_| exit.iter().for_each(|exit| super::changes::print(&exit.changes, &id)))?;
    Ok(Ended { status, control, exit })
}

async fn supervise(
    launch: &Launch,
    config: &Config,
    setup: LaunchSetup,
    api: &Arc<Remote>,
    (issued, certificate): (Issued, String),
) -> Result<Exit> {
    let (proxy, Issued { id, mut env, hosts, tcp_hosts, git_hosts }) = (issued.proxy()?, issued);
    // The variables of a child run name the gateway itself.
    let certificates = certificate + &tls::proxy_issuers(proxy.target.tls, &config.upstream)?;
    let control = Control::Remote(api.clone());
    let deadline = control.run(&id).await?.deadline;
    let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen on loopback")?;
    let gateway = Gateway::behind(socket.local_addr()?, proxy, &mut env, config, &tcp_hosts)?;
    let trust = (&*certificates, remote::trust_directory(&certificates)?);
    let (stand_ins, logins, settings) = Default::default();
    let inputs = AgentInputs { run: &id, variables: env, trust, stand_ins, logins, git_hosts, settings };
    // So that the token is found in any variable or file, under whatever name.
    let keyring = Keyring::new(launch.options.env.clone());
    keyring.remember(api.token())?;
    let wire = |sandbox_handles: Option<super::setup::SandboxHandles>| {
        gateway.serve(socket, sandbox_handles.map(|it| it.network), &hosts)
    };
    let (is_watched, fetched) = (setup.is_watched(), Mutex::default());
    let running = setup.start(launch, (config, &keyring), inputs, wire)?;

    let ended = async {
        tokio::select! {
            () = until_ended(&control, &id) => {}
            () = async { announce_held(api, &id, is_watched.then_some(&fetched)).await; std::future::pending().await } => {}
            () = until_overdue(&control, &id, deadline) => {}
        }
    };
    let settled =
        async { until(&control, &id, |_, reserved| reserved == Money::ZERO).await.unwrap_or_default() };
    let asking = Asking { control: &control, run: &id, owner: &launch.owner, links: None, fetched: &fetched };
    running.wait((&control, &id), Some(asking), ended, settled).await
}

/// A gateway that does not answer refuses the agent's calls too, and may come back. A token that has expired or
/// was revoked will not, and is the only error.
async fn until(control: &Control, id: &str, holds: impl Fn(State, Money) -> bool) -> Result<()> {
    loop {
        match control.run(id).await {
            Ok(run) if holds(run.state, run.reserved_usd) => return Ok(()),
            Err(error) if error.is::<TokenRejected>() => return Err(error),
            _ => tokio::time::sleep(LOOK_EVERY).await,
        }
    }
}

/// For when the gateway cannot be asked. Its own clock decides, and this one may be ahead. Warns before each deadline.
async fn until_overdue(control: &Control, id: &str, mut deadline: Timestamp) {
    let (notice, mut warned_of) = (approval::extension::notice(deadline.remaining()), None);
    while !deadline.after(Duration::from_secs(60)).has_passed() {
        tokio::time::sleep(4 * LOOK_EVERY).await;
        deadline = control.run(id).await.map_or(deadline, |run| run.deadline);
        if deadline.remaining() <= notice && warned_of.replace(deadline) != Some(deadline) {
            let left = roughly(deadline.remaining());
            tracing::warn!(
                "the run ends in {left}; an admin can add time with `tollgate runs extend {id} 1h`"
            );
        }
    }
}

async fn until_ended(control: &Control, id: &str) {
    if let Err(error) = until(control, id, |state, _| state == State::Ended).await {
        tracing::warn!(
            "{error}. The run goes on, but a stop will only cut its calls, and there will be no summary"
        );
        std::future::pending().await
    }
}

/// Returns only when the token is no longer accepted. What the gateway would let this token approve is left in
/// `for_terminal`, if there is one, and the rest is announced.
async fn announce_held(api: &Arc<Remote>, id: &str, for_terminal: Option<&Mutex<Vec<String>>>) {
    let (control, mut announced) = (Control::Remote(api.clone()), HashSet::new());
    loop {
        tokio::time::sleep(2 * LOOK_EVERY).await;
        let mut pending = match control.held(id).await {
            Ok(held) => held,
            Err(error) if error.is::<TokenRejected>() => return,
            Err(_) => continue,
        };
        pending.retain(|approval| approval.state == approval::State::Pending);
        if let Some(for_terminal) = for_terminal {
            let Ok(own) = (if pending.is_empty() { Ok(Vec::new()) } else { api.answerable(id).await }) else {
                continue;
            };
            let own: Vec<_> = own.into_iter().map(|approval| approval.id).collect();
            pending.retain(|approval| !own.contains(&approval.id));
            *for_terminal.lock() = own;
        }
        for approval in pending.iter().filter(|approval| !announced.contains(&approval.id)) {
            let (link, summary) = (api.approval_link(&approval.id), &approval.question.summary);
            tracing::info!("a call waits for approval at {link}: {summary}");
        }
        announced = pending.into_iter().map(|approval| approval.id).collect();
    }
}
