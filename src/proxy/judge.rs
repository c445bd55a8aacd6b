//! Asking the policy about a call, and fetching whatever its rules turn out to need.

use std::sync::Arc;

use http::Method;

use super::call::Call;
use super::exchange::Exchange;
use super::gate::Gate;
use super::settings::Settings;
use super::{carried, mcp};
use crate::audit::{Flag, ToolRecord, name_of};
use crate::base::json::{JsonError, parse_unambiguous};
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::base::text::shorten;
use crate::config::profile::Profile;
use crate::config::rule::Rule;
use crate::config::values::Verdict;
use crate::matcher::scope::methods_of;
use crate::policy::action::{Action, Progress, Request, RunFacts, ToolCall};
use crate::policy::{self, Decision, Undecided};
use crate::run::{Run, marks};
use crate::store::sql::params;
use crate::upstream::route::Router;

/// A call that the policy does not deny, with the config that said so.
pub struct Judged {
    /// On the request and its tool calls together.
    pub decision: Decision,
    pub settings: Arc<Settings>,
    pub profiles: Vec<Arc<Profile>>,
    /// The run's marks and spend, if a rule read them.
    pub progress: Option<Progress>,
    of_request: Option<Decision>,
    of_tools: Vec<Decision>,
}

impl Judged {
    /// Each action's own decision: the request's, then its tool calls'.
    pub fn parts<'a>(&'a self, call: &'a Call) -> impl Iterator<Item = (Option<&'a ToolCall>, &'a Decision)> {
        let of_tools = call.carried.tools.iter().map(Some).zip(&self.of_tools);
        self.of_request.iter().map(|decision| (None, decision)).chain(of_tools)
    }
}

pub async fn judge(exchange: &mut Exchange, call: &mut Call) -> Result<Judged, Refusal> {
    exchange.run.check_active()?;
    let judged = decide(&exchange.gate, &exchange.run, call).await?;
    let tool_record = |(tool, decision): (&ToolCall, &Decision)| ToolRecord {
        name: shorten(&exchange.mask(&tool.name), 200).into_owned(),
        toolset: tool.toolset.as_ref().map(|name| shorten(&exchange.mask(name), 200).into_owned()),
        source: name_of(&tool.source),
        server: shorten(&exchange.mask(&tool.server), 200).into_owned(),
        rule: decision.rule_name().map(str::to_owned),
        verdict: decision.verdict_on_record().as_str().to_owned(),
    };
    exchange.record.tools = call.carried.tools.iter().zip(&judged.of_tools).map(tool_record).collect();
    exchange.record.rule = judged.decision.rule_name().map(str::to_owned);
    let router = &judged.settings.upstream.router;
    let checked = judged
        .parts(call)
        .try_for_each(|(tool, decision)| check(decision, router, &call.head.method, &call.target, tool));
    if let Err(refusal) = checked {
        // Nothing is read by a refused call, so only the rule that refused it can mark the run.
        let denying = judged.decision.rule.iter().filter(|rule| rule.action == Verdict::Deny);
        add_marks(exchange, &denying.flat_map(|rule| rule.marks.iter().cloned()).collect::<Vec<_>>()).await?;
        exchange.record.verdict = Some(Verdict::Deny.as_str().to_owned());
        return Err(refusal);
    }
    mcp::check_pins(exchange, call).await?;
    exchange.record.verdict = Some(judged.decision.verdict_on_record().as_str().to_owned());
    if judged.decision.waived.is_some() {
        exchange.flag(Flag::Observed);
    }
    Ok(judged)
}

/// The decisions alone: nothing is recorded or refused for them.
pub async fn decide(gate: &Gate, run: &Arc<Run>, call: &mut Call) -> Result<Judged, Refusal> {
    let (settings, mut progress) = (gate.settings(), None);
    let profiles = settings.profiles_of(run)?;
    // A tool call in a reply was not built from the request's body.
    let arguments = carried::size_of_arguments(&call.carried.tools);
    loop {
        let size = call.parsed_size().max(arguments);
        match gate
            .memory
            .turn(run.root(), size)
            .await
            .run(|| each_action(run, &profiles, call, progress.as_ref()))
        {
            Ok((mut of_request, mut of_tools)) => {
                let mut all = of_request.iter().chain(&of_tools).cloned();
                let mut decision = all
                    .next()
                    .map_or_else(Decision::nothing_allowed, |first| all.fold(first, Decision::with_tool));
                if run.is_observed {
                    of_request
                        .iter_mut()
                        .chain(&mut of_tools)
                        .chain([&mut decision])
                        .for_each(Decision::waive);
                }
                return Ok(Judged { decision, settings, profiles, progress, of_request, of_tools });
            }
            Err(Undecided::NeedsProgress) => progress = Some(read_progress(gate, run).await?),
            Err(Undecided::NeedsBody) => {
                let content = call.content_to_parse(&gate.memory, run, "for a rule").await?;
                call.json = Some(if call.may_be_form(&content) {
                    Err("it is sent as a form".into())
                } else {
                    gate.memory.turn(run.root(), call.parsed_size()).await.run(|| as_json(&content))?
                });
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

fn each_action(
    run: &Run,
    profiles: &[Arc<Profile>],
    call: &Call,
    progress: Option<&Progress>,
) -> Result<(Option<Decision>, Vec<Decision>), Undecided> {
    let Call { head, target, json, carried, is_metered, .. } = call;
    let under = |method: &Method, tool: Option<&ToolCall>| {
        let (path, query) = (head.uri.path(), head.uri.query());
        let request = Request {
            method,
            target,
            path,
            query,
            headers: &head.headers,
            json: json.as_ref(),
            is_metered: *is_metered,
        };
        policy::judge(profiles, &Action { request, tool, run: facts(run, progress) })
    };
    let under_each_method = || {
        let mut overrides = methods_of(head).map_err(Undecided::Ambiguous)?.into_iter().skip(1);
        overrides.try_fold(under(&head.method, None)?, |so_far, method| Ok(so_far.and(under(&method, None)?)))
    };
    let of_request = carried.is_sent_over_http().then(under_each_method).transpose()?;
    Ok((
        of_request,
        carried.tools.iter().map(|tool| under(&head.method, Some(tool))).collect::<Result<_, _>>()?,
    ))
}

pub fn facts<'a>(run: &'a Run, progress: Option<&'a Progress>) -> RunFacts<'a> {
    RunFacts { profile: run.profile(), owner: &run.owner, is_contained: run.is_contained, progress }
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
        Ok(Progress { marks: marks::read(tx, run.root())?, spent })
    });
    Ok(progress.await?)
}

pub async fn add_marks(exchange: &Exchange, new: &[String]) -> Result<(), Refusal> {
    if new.is_empty() {
        return Ok(());
    }
    let cause = match exchange.record.tools.as_slice() {
        [tool] => format!("the tool {} on {}", tool.name, tool.server),
        _ => shorten(exchange.record.action.as_deref().unwrap_or_default(), 300).into_owned(),
    };
    Ok(marks::add(&exchange.gate.store, &exchange.run, new, &cause).await?)
}

/// Refuses what is denied, and what the guard would refuse anyway, so that no person is asked in vain.
pub fn check(
    decision: &Decision,
    router: &Router,
    method: &Method,
    target: &Target,
    tool: Option<&ToolCall>,
) -> Result<(), Refusal> {
    let is_denied = decision.verdict == Verdict::Deny;
    if tool.is_none() && (!is_denied || decision.rule.is_none()) {
        router.check_offline(target, |ip| decision.opens(ip))?;
    }
    if !is_denied {
        return Ok(());
    }
    let what = match tool {
        Some(tool) => format!("This call of the tool {:?}", shorten(&tool.full_name(), 200)),
        None => format!("This {method} request to {}", target.authority()),
    };
    let refusal = Reason::PolicyDenied.because(format!("{what} is denied by {}.", decision.author()));
    Err(refusal.remedy(remedy(decision.rule.as_deref(), target, tool)))
}

/// What would let a call through that this rule, or the default, denies or holds.
pub fn remedy(rule: Option<&Rule>, target: &Target, tool: Option<&ToolCall>) -> String {
    match rule {
        None if let Some(tool) = tool => {
            format!("To allow it, add a [[rule]] with tool = {:?}.", shorten(&tool.name, 200))
        }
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
