//! Rules that can never match.

use crate::config::rule::{Rule, RuleProtocol};
use crate::config::values::{List, Verdict};
use crate::matcher::pattern::{HostPattern, NamePattern, PathPattern};
use crate::matcher::scope::MethodName;
use crate::matcher::scope::PathReadings;

/// HTTP's, WebDAV's, and that of caches. CONNECT is accepted unjudged.
const METHODS: &str = "* GET HEAD POST PUT PATCH DELETE OPTIONS TRACE QUERY PURGE LINK UNLINK PROPFIND PROPPATCH MKCOL \
    MKCALENDAR COPY MOVE LOCK UNLOCK REPORT SEARCH MERGE ACL";

pub fn problem<'a>(rule: &Rule, mut earlier: impl Iterator<Item = &'a Rule>) -> Option<String> {
    if let Some(key) = empty_filter(rule) {
        return Some(format!(
            "can never match: its `{key}` is an empty list. Leave the key out to match everything"
        ));
    }
    let mut methods = rule.method.iter().flat_map(|all| all.iter()).map(|method| method.0.as_str());
    if let Some(odd) = methods.find(|method| !METHODS.split(' ').any(|known| known == *method)) {
        return Some(format!(
            "names the method {odd}, which no usual request has. Leave `method` out to match all"
        ));
    }
    let mut paths = rule.path.iter().flat_map(|all| all.iter()).map(PathPattern::text);
    if let Some((path, what)) = paths.find_map(|path| Some((path, PathReadings::of(path).ambiguity?))) {
        return Some(format!("can never match {path:?}: a request whose path has {what} is refused"));
    }
    // These take effect wherever the rule stands.
    if rule.always || rule.pin || !rule.marks.is_empty() {
        return None;
    }
    let first = earlier.find(|first| shadows(first, rule))?;
    Some(format!(
        "can never match: the rule {:?} comes first and matches all that it does. Move it above that one, or remove it",
        first.name
    ))
}

fn empty_filter(rule: &Rule) -> Option<&'static str> {
    let lengths = [
        ("host", rule.host.as_deref().map(<[_]>::len)),
        ("method", rule.method.as_deref().map(<[_]>::len)),
        ("path", rule.path.as_deref().map(<[_]>::len)),
        ("tool", rule.tool.as_deref().map(<[_]>::len)),
    ];
    lengths.into_iter().find(|(_, length)| *length == Some(0)).map(|(key, _)| key)
}

fn shadows(first: &Rule, later: &Rule) -> bool {
    let same_method = |wide: &MethodName, narrow: &MethodName| wide == narrow || wide.0 == "*";
    let covers_protocol = match (first.protocol, later.protocol) {
        (None, Some(RuleProtocol::Tcp)) => first.action == Verdict::Deny,
        (None, _) => true,
        (own, other) => own == other,
    };
    !first.always
        && covers_protocol
        && first.when.is_none()
        && first.tool.is_some() == later.tool.is_some()
        && covers(&first.method, &later.method, "*", same_method)
        && covers_hosts(first, later)
        && covers(&first.path, &later.path, "/**", PathPattern::covers)
        && covers(&first.tool, &later.tool, "*", NamePattern::covers)
}

fn covers_hosts(first: &Rule, later: &Rule) -> bool {
    let left_out =
        |rule: &Rule| if rule.action == Verdict::Allow && rule.tool.is_none() { "*" } else { "*:*" };
    let implied = |rule: &Rule| Some(List(left_out(rule).parse().into_iter().collect()));
    match &first.host {
        Some(_) => covers(&first.host, &later.host, left_out(later), HostPattern::covers),
        None => covers(&implied(first), &later.host, left_out(later), HostPattern::covers),
    }
}

/// `everything` is the pattern that `narrow` stands for if it is left out.
fn covers<T: std::str::FromStr>(
    wide: &Option<List<T>>,
    narrow: &Option<List<T>>,
    everything: &str,
    one_covers: impl Fn(&T, &T) -> bool,
) -> bool {
    let Some(wide) = wide else { return true };
    let is_covered = |pattern: &T| wide.iter().any(|wide| one_covers(wide, pattern));
    match narrow {
        Some(patterns) => patterns.iter().all(is_covered),
        None => everything.parse().is_ok_and(|pattern| is_covered(&pattern)),
    }
}
