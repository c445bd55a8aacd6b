//! A run at the gateway that `TOLLGATE_URL` names. Its policy, keys and records are there, and only the agent is here.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::net::TcpListener;

use super::remote_exit::Gateway;
use super::stage::{Outfit, Stage};
use super::{Ended, Launch};
use crate::admin::control::Control;
use crate::admin::issue::{Issued, Order};
use crate::admin::remote::{self, Remote, URL_VARIABLE};
use crate::base::clock::Timestamp;
use crate::base::money::Money;
use crate::config::values::Span;
use crate::config::{Config, Options};
use crate::credential::keyring::Keyring;
use crate::run::status::State;

const LOOK_EVERY: Duration = Duration::from_millis(500);
/// Each replica commits its records within 50 ms, and the summary counts them.
const LAST_RECORDS: Duration = Duration::from_millis(100);

pub fn check_flags(options: &Options) -> Result<()> {
    ensure!(
        options.presets.is_empty() && options.allow.is_empty() && options.allow_internal.is_empty(),
        "{URL_VARIABLE} is set, so the policy is the gateway's, and --preset, --allow and --allow-internal cannot \
         add to it. Choose one of its profiles with --profile"
    );
    Ok(())
}

pub async fn run(launch: &Launch, config: &Config, stage: Stage, api: Arc<Remote>) -> Result<Ended> {
    let control = Control::Remote(api.clone());
    let certificate = control.ca().await?.certificate;
    let order = Order {
        profile: launch.options.profile.clone(),
        budget_usd: launch.budget,
        ttl: launch.ttl.map(Span),
        observe: launch.observe,
        by: Some(launch.owner.clone()),
        command: launch.program(),
        isolated: Some(stage.place.why_open().is_none()),
        ..Order::default()
    };
    let issued: Issued = api.post("/runs", &order).await?;
    let id = issued.id.clone();
    let code = supervise(launch, config, stage, &api, (issued, &certificate)).await;

    let finished = api.finish(&id).await;
    finished.with_context(|| format!("{id} is still active; end it with `tollgate runs stop {id}`"))?;
    tokio::time::sleep(LAST_RECORDS).await;
    Ok(Ended { status: control.run(&id).await?, control, code })
}

async fn supervise(
    launch: &Launch,
    config: &Config,
    stage: Stage,
    api: &Arc<Remote>,
    (Issued { id, mut env, hosts }, certificate): (Issued, &str),
) -> Result<u8> {
    let control = Control::Remote(api.clone());
    let deadline = control.run(&id).await?.deadline;
    let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen on loopback")?;
    let gateway = Gateway::behind(socket.local_addr()?, &mut env, config)?;
    let trust = (certificate, remote::trust_directory(certificate)?);
    let outfit =
        Outfit { run: &id, variables: env, trust, overlays: Vec::new(), settings: Default::default() };
    // So that the token is found in any variable or file, under whatever name.
    let keyring = Keyring::new(launch.options.env.clone());
    keyring.remember(api.token())?;
    let wire = |enclosure: Option<super::stage::Enclosure>| {
        gateway.serve(socket, enclosure.map(|it| it.network), &hosts)
    };
    let running = stage.start(launch, (config, &keyring), outfit, wire)?;

    let ended = async {
        tokio::select! {
            () = until(&control, &id, |state, _| state == State::Ended) => {}
            () = announce_held(api, &id) => {}
            // For when the gateway cannot be asked. Its own clock decides, and this one may be ahead.
            () = Timestamp::after(deadline, Duration::from_secs(60)).reached() => {}
        }
    };
    running
        .wait((&control, &id), None, ended, until(&control, &id, |_, reserved| reserved == Money::ZERO))
        .await
}

/// A gateway that does not answer refuses the agent's calls too, and may come back.
async fn until(control: &Control, id: &str, holds: impl Fn(State, Money) -> bool) {
    while !control.run(id).await.is_ok_and(|run| holds(run.state, run.reserved_usd)) {
        tokio::time::sleep(LOOK_EVERY).await;
    }
}

/// Never returns. Who may decide is up to the gateway, so nobody is asked here.
async fn announce_held(api: &Arc<Remote>, id: &str) {
    let (control, mut announced) = (Control::Remote(api.clone()), HashSet::new());
    loop {
        tokio::time::sleep(2 * LOOK_EVERY).await;
        let Ok(mut pending) = control.pending().await else { continue };
        pending.retain(|approval| approval.run == id);
        for approval in pending.iter().filter(|approval| !announced.contains(&approval.id)) {
            let (link, summary) = (api.approval_link(&approval.id), &approval.question.summary);
            tracing::info!("a call waits for approval at {link}: {summary}");
        }
        announced = pending.into_iter().map(|approval| approval.id).collect();
    }
}
