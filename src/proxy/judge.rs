//! Asking the policy about a call, and fetching whatever its rules turn out to need.

use std::sync::Arc;

use http::Method;

use super::call::Call;
use super::exchange::Exchange;
use super::gate::Gate;
use super::settings::Settings;
use crate::base::json::{JsonError, parse_unambiguous};
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::config::profile::Profile;
use crate::config::values::Verdict;
use crate::policy::action::{Action, Progress, Request, RunFacts};
use crate::policy::{self, Decision, Undecided};
use crate::run::{Run, marks};
use crate::store::sql::params;
use crate::upstream::route::Router;

/// Many web frameworks act on these in place of the request's own method.
const METHOD_OVERRIDES: [&str; 3] = ["x-http-method-override", "x-http-method", "x-method-override"];

/// A call that the policy does not deny, with the config that said so.
pub struct Judged {
    pub decision: Decision,
    pub settings: Arc<Settings>,
    pub profiles: Vec<Arc<Profile>>,
}

pub async fn judge(exchange: &mut Exchange, call: &mut Call) -> Result<Judged, Refusal> {
    let (gate, run) = (exchange.gate.clone(), exchange.run.clone());
    run.check_active()?;
    let settings = gate.settings();
    let profiles = settings.profiles_of(&run)?;
    let decision = decide(&gate, &run, &profiles, call).await?;
    exchange.record.rule = decision.rule_name().map(str::to_owned);
    if let Err(refusal) = check(&decision, &settings.upstream.router, &call.head.method, &call.target) {
        // Nothing is read by a refused call, so only the rule that refused it can mark the run.
        let own_marks = decision
            .rule
            .iter()
            .filter(|rule| rule.action == Verdict::Deny)
            .flat_map(|rule| rule.marks.iter().cloned());
        add_marks(exchange, &own_marks.collect::<Vec<_>>()).await?;
        exchange.record.verdict = Some(Verdict::Deny.as_str().to_owned());
        return Err(refusal);
    }
    exchange.record.verdict = Some(decision.verdict.as_str().to_owned());
    Ok(Judged { decision, settings, profiles })
}

pub async fn decide(
    gate: &Gate,
    run: &Arc<Run>,
    profiles: &[Arc<Profile>],
    call: &mut Call,
) -> Result<Decision, Refusal> {
    let mut progress = None;
    loop {
        match under_each_method(run, profiles, call, progress.as_ref()) {
            Ok(decision) => return Ok(decision),
            Err(Undecided::NeedsProgress) => progress = Some(read_progress(gate, run).await?),
            Err(Undecided::NeedsBody) => {
                call.json = Some(as_json(&call.content(&gate.memory, run, "for a rule").await?)?)
            }
            Err(Undecided::Ambiguous(why)) => return Err(ambiguous(&why)),
        }
    }
}

pub fn ambiguous(why: &str) -> Refusal {
    Reason::BadRequest.because(format!(
        "Servers would read this request in different ways: {why}. Send it in a plain form."
    ))
}

fn under_each_method(
    run: &Run,
    profiles: &[Arc<Profile>],
    call: &Call,
    progress: Option<&Progress>,
) -> Result<Decision, Undecided> {
    let Call { head, target, json, .. } = call;
    let under = |method: &Method| {
        let (path, query) = (head.uri.path(), head.uri.query());
        let request = Request { method, target, path, query, headers: &head.headers, json: json.as_ref() };
        policy::judge(profiles, &Action { request, tool: None, run: facts(run, progress) })
    };
    let overrides = METHOD_OVERRIDES.iter().flat_map(|name| head.headers.get_all(*name));
    let mut overrides =
        overrides.filter_map(|value| Method::from_bytes(&value.as_bytes().to_ascii_uppercase()).ok());
    overrides.try_fold(under(&head.method)?, |so_far, method| Ok(so_far.and(under(&method)?)))
}

pub fn facts<'a>(run: &'a Run, progress: Option<&'a Progress>) -> RunFacts<'a> {
    RunFacts { profile: run.profile(), owner: &run.owner, progress }
}

pub fn as_json(content: &[u8]) -> Result<Result<serde_json::Value, String>, Refusal> {
    match parse_unambiguous(content) {
        _ if content.is_empty() => Ok(Ok(serde_json::Value::Null)),
        Ok(json) => Ok(Ok(json)),
        Err(error @ JsonError::NotJson(_)) => Ok(Err(error.to_string())),
        Err(error @ JsonError::Refused(_)) => {
            Err(Reason::BadRequest.because(format!("A rule depends on this body, and {error}.")))
        }
    }
}

pub async fn read_progress(gate: &Gate, run: &Arc<Run>) -> Result<Progress, Refusal> {
    let run = run.clone();
    let progress = gate.store.read(move |tx| {
        let spent =
            tx.value("SELECT spent FROM runs WHERE id = ?1", params![run.root()])?.unwrap_or_default();
        Ok(Progress { marks: marks::read(tx, run.root())?.into_keys().collect(), spent })
    });
    Ok(progress.await?)
}

pub async fn add_marks(exchange: &Exchange, new: &[String]) -> Result<(), Refusal> {
    let cause = exchange.record.action.as_deref().unwrap_or_default();
    Ok(marks::add(&exchange.gate.store, &exchange.run, new, cause).await?)
}

/// Refuses what is denied, and what the guard would refuse anyway, so that no person is asked in vain.
pub fn check(decision: &Decision, router: &Router, method: &Method, target: &Target) -> Result<(), Refusal> {
    let (is_denied, name) = (decision.verdict == Verdict::Deny, target.authority());
    if !is_denied || decision.rule.is_none() {
        router.check_offline(target, |ip| decision.opens(ip))?;
    }
    if is_denied {
        let message = format!("This {method} request to {name} is denied by {}.", decision.author());
        return Err(Reason::PolicyDenied.because(message).remedy(remedy(decision, target)));
    }
    Ok(())
}

/// What would let a call through that is denied or held.
pub fn remedy(decision: &Decision, target: &Target) -> String {
    match &decision.rule {
        None => {
            format!("To allow it, pass `--allow {}` or add a [[rule]] for that host.", target.authority())
        }
        Some(rule) if rule.always => {
            format!("To allow it, change that rule or add {:?} to `policy.disable`.", rule.name)
        }
        Some(rule) => format!("To allow it, put a [[rule]] that allows it before {:?}.", rule.name),
    }
}

/// Tells a long-lived connection when it must be judged again.
pub struct Changes {
    reloads: tokio::sync::watch::Receiver<()>,
    marks: crate::store::signals::Subscription,
}

impl Changes {
    pub fn watch(gate: &Gate, run: &Run) -> Self {
        Self { reloads: gate.reloads(), marks: gate.store.subscribe(run.root()) }
    }

    pub async fn next(&mut self) {
        tokio::select! {
            Ok(()) = self.reloads.changed() => {}
            () = self.marks.changed() => {}
        }
    }
}
