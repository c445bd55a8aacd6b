//! `intercept = false`: a TLS connection that is passed through unread, on the strength of its host alone.

use std::sync::Arc;

use http::{HeaderMap, Method};

use super::exchange::Exchange;
use super::gate::Gate;
use super::seats::RELAY_BYTES;
use super::settings::Settings;
use super::{judge, self_service};
use crate::base::refusal::Refusal;
use crate::base::target::Target;
use crate::policy::action::{Action, Request};
use crate::policy::{self, Decision, Undecided};
use crate::run::{Run, limits};
use crate::upstream::dial::Duplex;

pub struct Passage {
    exchange: Exchange,
    target: Target,
    server: Box<dyn Duplex>,
    changes: judge::Changes,
}

/// None if the connection is to be intercepted.
pub async fn connect(gate: &Arc<Gate>, run: &Arc<Run>, target: &Target) -> Result<Option<Passage>, Refusal> {
    let (changes, settings) = (judge::Changes::watch(gate, run), gate.settings());
    let Some(decision) = decide(gate, run, &settings, target).await? else { return Ok(None) };
    let seat = gate.seats.take(run.root(), RELAY_BYTES)?;
    gate.store.ready().await?;
    limits::count_request(&gate.store, run).await?;
    let vetted = settings.upstream.router.vet(target, |ip| decision.opens(ip)).await?;
    let server = settings.upstream.connect_raw(&vetted).await?;
    let mut exchange = Exchange::open(gate.clone(), run.clone());
    exchange.seat = Some(seat.into());
    exchange.describe(&Method::CONNECT, &target.to_string());
    exchange.record.rule = decision.rule_name().map(str::to_owned);
    exchange.record.verdict = Some(decision.verdict.as_str().to_owned());
    judge::add_marks(&exchange, &decision.marks).await?;
    exchange.record.status = Some(200);
    exchange.sending();
    Ok(Some(Passage { exchange, target: target.clone(), server, changes }))
}

async fn decide(
    gate: &Gate,
    run: &Arc<Run>,
    settings: &Settings,
    target: &Target,
) -> Result<Option<Decision>, Refusal> {
    // An unread connection could carry somebody else's key, or spend without a meter.
    if run.has_ended()
        || settings.gets_keys(target)
        || settings.service(target).is_some()
        || self_service::is_for_us(target)
    {
        return Ok(None);
    }
    let (profiles, headers) = (settings.profiles_of(run).unwrap_or_default(), HeaderMap::new());
    let request = Request {
        method: &Method::CONNECT,
        target,
        path: "",
        query: None,
        headers: &headers,
        json: None,
        is_metered: false,
    };
    let mut progress = None;
    loop {
        match policy::judge_unread(
            &profiles,
            &Action { request, tool: None, run: judge::facts(run, progress.as_ref()) },
        ) {
            Err(Undecided::NeedsProgress) => progress = Some(judge::read_progress(gate, run).await?),
            decided => return Ok(decided.ok().flatten()),
        }
    }
}

impl Passage {
    /// Ends when either side closes, or when a reload or a new mark takes the permission away.
    pub async fn relay(mut self, mut client: impl Duplex) {
        let Exchange { gate, run, .. } = &self.exchange;
        let withdrawn = async {
            loop {
                self.changes.next().await;
                if !matches!(decide(gate, run, &gate.settings(), &self.target).await, Ok(Some(_))) {
                    return;
                }
            }
        };
        tokio::select! {
            _ = tokio::io::copy_bidirectional(&mut client, &mut self.server) => {}
            () = withdrawn => {}
        }
    }
}
