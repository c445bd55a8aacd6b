//! What can be said about a tool call before it is made. Each answer errs to the safe side.

use super::action::Action;
use super::{matches_host, when};
use crate::config::profile::Profile;
use crate::config::rule::Rule;
use crate::config::values::Verdict;

/// The fields that are the same for every call of one tool on one server.
const FIXED_FIELDS: [&str; 7] =
    ["tool.name", "tool.source", "tool.server", "request.host", "request.port", "run.profile", "run.owner"];

/// Whether the rule matches every such call, or none; None if that depends on the call. An empty name is any name.
fn matches_all(rule: &Rule, action: &Action<'_>) -> Option<bool> {
    let (Some(names), Some(tool)) = (&rule.tool, action.tool) else { return Some(false) };
    if !matches_host(rule, action.request.target)
        || !(tool.name.is_empty() || names.iter().any(|name| name.matches(&tool.name)))
    {
        return Some(false);
    }
    let is_settled =
        |field: &str| FIXED_FIELDS.contains(&field) && (field != "tool.name" || !tool.name.is_empty());
    let holds = match &rule.when {
        Some(condition) => when::evaluate_partial(condition, action, "", is_settled).ok()?,
        None => true,
    };
    (!holds || (rule.method.is_none() && rule.path.is_none())).then_some(holds)
}

pub fn could_restrict(profile: &Profile, action: &Action<'_>) -> bool {
    let restricts = |rule: &Rule| rule.action != Verdict::Allow || !rule.marks.is_empty();
    let mut rules = profile.rules_near(&action.request.target.host, None, true);
    rules.any(|rule| restricts(rule) && matches_all(rule, action) != Some(false))
}

pub fn always_denies(profile: &Profile, action: &Action<'_>) -> bool {
    let surely_denies = |rule: &Rule| rule.action == Verdict::Deny && matches_all(rule, action) == Some(true);
    let could_let_through =
        |rule: &Rule| rule.action != Verdict::Deny && matches_all(rule, action) != Some(false);
    let rules = profile.rules_near(&action.request.target.host, None, true);
    let first =
        rules.clone().filter(|rule| !rule.always).find(|rule| surely_denies(rule) || could_let_through(rule));
    first.into_iter().chain(rules.filter(|rule| rule.always)).any(|rule| surely_denies(rule))
}
