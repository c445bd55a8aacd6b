//! Which rules an action met on its way to a verdict, and why each did or did not match.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::action::Action;
use super::{Match, Undecided, default_for, matches, tcp};
use crate::config::profile::Profile;
use crate::config::rule::Rule;
use crate::config::values::Verdict;
use crate::matcher::scope::PathReadings;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum About {
    Request,
    Tool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[schemars(rename = "TraceStep")]
pub struct Step {
    pub about: About,
    /// None for the default.
    pub rule: Option<String>,
    pub action: Verdict,
    /// None if it cannot be told.
    pub matched: Option<bool>,
    pub why: String,
}

/// The rules up to the first match, those after it that apply all the same, and the default if none matched.
pub fn of(profile: &Profile, action: &Action<'_>) -> Vec<Step> {
    let path = PathReadings::of(action.request.path);
    let matches = |rule: &Rule| matches(rule, action, path.first(), path.ambiguity);
    steps(profile, action, matches, default_for(profile, action))
}

/// As [`of`], for a TCP connection.
pub fn of_tcp(profile: &Profile, action: &Action<'_>) -> Vec<Step> {
    steps(profile, action, |rule| tcp::matches(rule, action), Verdict::Deny)
}

fn steps(
    profile: &Profile,
    action: &Action<'_>,
    matches: impl Fn(&Rule) -> Result<Match, Undecided>,
    default: Verdict,
) -> Vec<Step> {
    let path = PathReadings::of(action.request.path);
    let about = if action.tool.is_some() { About::Tool } else { About::Request };
    let (mut steps, mut first) = (Vec::new(), None::<&Rule>);
    for rule in profile.rules.iter().filter(|rule| rule.tool.is_some() == action.tool.is_some()) {
        let found = matches(rule);
        let (ends_here, decides) = (found.is_err(), matches!(found, Ok(Match::Yes)) && !rule.always);
        let (matched, why) = match found {
            Ok(Match::No(key)) => (Some(false), miss(rule, key, action, path.first())),
            Ok(_) if let Some(first) = first.filter(|first| first.is_exception_to(rule)) => {
                (Some(true), format!("matches, but the rule {:?} overrides it", first.name))
            }
            Ok(Match::Yes) if rule.always => (Some(true), "matches, and applies in any order".into()),
            Ok(Match::Yes) => (Some(true), "matches".into()),
            Ok(Match::Tightens) => (Some(true), "matches, and can only tighten".into()),
            Ok(Match::Uncertain(why)) => (None, format!("can only tighten: {why}")),
            Err(Undecided::Ambiguous(why)) => (None, format!("cannot judge the request: {why}")),
            Err(Undecided::NeedsBody | Undecided::NeedsForm | Undecided::NeedsProgress) => {
                (None, "needs more than was given".into())
            }
        };
        let applies_after = |first: &Rule| {
            (rule.always || rule.outranks(first, &action.request.target.host)) && matched != Some(false)
        };
        if !first.is_none_or(applies_after) {
            continue;
        }
        steps.push(Step { about, rule: Some(rule.name.clone()), action: rule.action, matched, why });
        if ends_here {
            return steps;
        }
        first = first.or(decides.then_some(&**rule));
    }
    if first.is_none() {
        let why = "applies, since no rule took its place".into();
        steps.push(Step { about, rule: None, action: default, matched: Some(true), why });
    }
    steps
}

fn miss(rule: &Rule, key: &str, action: &Action<'_>, path: &str) -> String {
    let Action { request, tool, .. } = action;
    let fits_but_for_port = || {
        rule.host
            .as_ref()
            .is_none_or(|hosts| hosts.iter().any(|host| host.matches_host(&request.target.host)))
    };
    let given = match key {
        "when" => return "no: `when` is false".into(),
        "protocol" => return format!("no: it is for {}", if rule.is_tcp() { "TCP" } else { "HTTP" }),
        "host" if fits_but_for_port() => format!("port {}", request.target.port),
        "host" => request.target.host.to_string(),
        "method" => request.method.to_string(),
        "path" => path.to_owned(),
        _ => tool.map(|tool| tool.full_name()).unwrap_or_default(),
    };
    format!("no: `{key}` does not cover {given}")
}
