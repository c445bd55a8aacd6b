//! Rules that allow what an `always` rule holds or denies all the same.

use std::sync::Arc;

use http::{HeaderMap, Method};
use serde_json::Value;

use super::named_targets;
use crate::base::target::Target;
use crate::config::profile::Profile;
use crate::config::rule::{Opened, Rule};
use crate::config::values::Verdict;
use crate::policy::action::{Action, Request, RunFacts, ToolCall, ToolSource};
use crate::policy::from_record;

/// Of the calls that are tried for one rule.
const MAX_EXAMPLES: usize = 256;
#[rustfmt::skip]
const UNKNOWN: [&str; 14] = [
    "request.json", "request.form", "request.headers", "request.query", "request.metered", "args", "shell.commands",
    "shell.plain", "shell.read_only", "tool.source", "tool.server", "run.marks", "run.spent_usd", "run.owner",
];

/// Tries a call for each host, method, path and tool that the rule names, with a word in place of each wildcard.
pub fn problem(rule: &Rule, profile: &Arc<Profile>) -> Option<String> {
    let does_more = rule.pin
        || !rule.marks.is_empty()
        || rule.internal != Opened::Nothing
        || rule.price_usd.or(rule.reserve_usd).is_some();
    let reads_containment = rule.when.as_ref().is_some_and(|when| when.reads("run.contained"));
    if rule.action != Verdict::Allow || does_more || reads_containment {
        return None;
    }
    let targets: Vec<_> = match &rule.host {
        Some(hosts) => {
            Some(named_targets(rule).collect::<Vec<_>>()).filter(|all| all.len() == hosts.len())?
        }
        None => vec![Target::parse("example.com", true).ok()?],
    };
    let methods: Vec<_> = match &rule.method {
        Some(methods) => methods.iter().map(|method| method.0.clone()).collect(),
        None if rule.tool.is_some() => vec![Method::POST],
        None => vec![Method::GET, Method::POST],
    };
    let paths: Vec<_> = match &rule.path {
        Some(paths) => paths.iter().map(|path| path.text().replace('*', "x")).collect(),
        None => vec!["/x".into()],
    };
    let call = |name: &str| ToolCall::new(name.replace('*', "x"), ToolSource::Model, "", Value::Null);
    let tools: Vec<_> = match &rule.tool {
        Some(names) => names.iter().map(|name| Some(call(name.text()))).collect(),
        None => vec![None],
    };
    if [targets.len(), methods.len(), paths.len(), tools.len()].into_iter().fold(1, usize::saturating_mul)
        > MAX_EXAMPLES
    {
        return None;
    }

    let (headers, mut winner) = (&HeaderMap::new(), None);
    let run = RunFacts { profile: &profile.name, owner: "", is_contained: false, progress: None };
    for (target, method) in targets.iter().flat_map(|target| methods.iter().map(move |it| (target, it))) {
        for (path, tool) in paths.iter().flat_map(|path| tools.iter().map(move |it| (path, it))) {
            let request = Request {
                method,
                target,
                path,
                query: None,
                headers,
                json: None,
                form: None,
                is_metered: false,
            };
            winner = Some(overruling(rule, profile, &Action { request, tool: tool.as_ref(), run })?);
        }
    }
    let winner = winner?;
    let name = &winner.name;
    let does = if winner.action == Verdict::Deny { "denies" } else { "asks about" };
    let advice = match winner.can_be_overridden() {
        true => format!("To make an exception, add overrides = {name:?}"),
        false => "Remove it, or change that rule".into(),
    };
    Some(format!("has no effect: the rule {name:?} {does} the same calls, wherever it stands. {advice}"))
}

/// The `always` rule that gives the action the verdict which it would also have without `rule`.
fn overruling(rule: &Rule, profile: &Arc<Profile>, action: &Action<'_>) -> Option<Arc<Rule>> {
    let mildest = from_record::judge(profile, action, &UNKNOWN).ok()?.mildest;
    let winner = mildest.rule.filter(|winner| winner.always)?;
    let others = from_record::could_match(profile, action, &UNKNOWN);
    let mut others = others.iter().filter(|other| !other.always && other.name != rule.name).peekable();
    let is_denied_by_default =
        action.tool.is_none() && profile.default == Verdict::Deny && others.peek().is_none();
    // An `allow` that turns a denial into a question has its use.
    let lifts_denial = is_denied_by_default || others.any(|other| other.action == Verdict::Deny);
    let is_exception = rule.is_exception_to(&winner);
    (winner.action == Verdict::Deny || !(lifts_denial || is_exception)).then_some(winner)
}
