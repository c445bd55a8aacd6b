//! Judging a TCP connection. Only a rule with `protocol = "tcp"` can open one. A rule that names no protocol can still
//! deny it, hold it or mark the run, so that TCP is no way round a safeguard.

use std::sync::Arc;

use super::action::Action;
use super::{Decision, Match, Undecided, judge_under, matches_host, when, with_condition};
use crate::base::target::Target;
use crate::config::profile::Profile;
use crate::config::rule::{Rule, RuleProtocol, is_known_unread};
use crate::config::values::Verdict;

/// Whether every profile has a rule that could open TCP to the target.
pub fn is_offered(profiles: &[Arc<Profile>], target: &Target) -> bool {
    let opens = |rule: &Arc<Rule>| rule.is_tcp() && rule.can_admit() && matches_host(rule, target);
    profiles.iter().all(|profile| profile.rules_near(&target.host, None, false).any(opens))
}

/// `policy.default` has no say: without a matching TCP rule in every profile, the connection is denied.
pub fn judge(profiles: &[Arc<Profile>], action: &Action<'_>) -> Result<Decision, Undecided> {
    let under = |profile: &Arc<Profile>| {
        let decision = judge_under(profile, action, None, |rule| matches(rule, action))?;
        let stands = decision.verdict == Verdict::Deny || decision.matched.iter().all(Option::is_some);
        Ok(if stands { decision } else { Decision::nothing_allowed() })
    };
    let decisions: Result<Vec<_>, Undecided> = profiles.iter().map(under).collect();
    Ok(decisions?.into_iter().reduce(Decision::and).unwrap_or_else(Decision::nothing_allowed))
}

pub(super) fn matches(rule: &Rule, action: &Action<'_>) -> Result<Match, Undecided> {
    let target = action.request.target;
    let is_harmless = rule.action == Verdict::Allow && rule.marks.is_empty();
    // A rule such as "ask before any DELETE" is about web servers, and not about every database.
    let is_about_the_web =
        rule.reads_request() && rule.host.is_none() && !rule.always && !target.has_web_port();
    match rule.protocol {
        Some(RuleProtocol::Http) => Ok(Match::No("protocol")),
        None if is_harmless || is_about_the_web => Ok(Match::No("protocol")),
        _ if !matches_host(rule, target) => Ok(Match::No("host")),
        Some(RuleProtocol::Tcp) => with_condition(rule, action, "", Match::Yes),
        None if rule.reads_request() => matches_blindly(rule, action),
        None => with_condition(rule, action, "", Match::Tightens),
    }
}

/// The connection could carry the very request that the rule is about, unless what is known rules that out.
fn matches_blindly(rule: &Rule, action: &Action<'_>) -> Result<Match, Undecided> {
    if let Some(condition) = &rule.when {
        if condition.reads_progress() && action.run.progress.is_none() {
            return Err(Undecided::NeedsProgress);
        }
        if when::evaluate_partial(condition, action, "", is_known_unread) == Ok(false) {
            return Ok(Match::No("when"));
        }
    }
    Ok(Match::Uncertain("it needs to see each request; `protocol = \"http\"` would keep it to HTTP".into()))
}
