//! Judging an action from its record, which lacks some of what a `when` can read.

use std::cell::RefCell;
use std::sync::Arc;

use super::action::Action;
use super::{Decision, Match, Undecided, judge_with, matches, matches_scope, when};
use crate::config::profile::Profile;
use crate::config::rule::Rule;
use crate::config::values::Verdict;
use crate::matcher::scope::PathReadings;

/// A rule that may or may not match.
#[derive(Clone)]
pub struct Gap {
    pub rule: String,
    /// The fields that it reads and that are not known.
    pub fields: Vec<&'static str>,
    pub marks: Vec<String>,
}

/// The most lenient and the strictest possible decision. If their verdicts agree, the gaps do not matter.
pub struct Range {
    pub mildest: Decision,
    pub strictest: Decision,
    pub gaps: Vec<Gap>,
}

impl Range {
    /// Combines the lenient ends with each other, and the strict ends with each other.
    pub fn and(mut self, other: Self, combine: fn(Decision, Decision) -> Decision) -> Self {
        self.gaps.extend(other.gaps);
        Self {
            mildest: combine(self.mildest, other.mildest),
            strictest: combine(self.strictest, other.strictest),
            gaps: self.gaps,
        }
    }
}

/// The first match decides and the others can only tighten, so each end is reached with at most one gap matching.
pub fn judge(profile: &Arc<Profile>, action: &Action<'_>, unknown: &[&str]) -> Result<Range, Undecided> {
    let gaps = RefCell::new(Vec::<Gap>::new());
    let assuming = |matching: Option<&str>| {
        judge_with(std::slice::from_ref(profile), action, |rule, path, ambiguity| {
            if let Some(found) = matches_partial(rule, action, path, ambiguity, unknown)? {
                return Ok(found);
            }
            let mut gaps = gaps.borrow_mut();
            if !gaps.iter().any(|gap| gap.rule == rule.name) {
                let fields = unknown_to(rule, unknown);
                gaps.push(Gap { rule: rule.name.clone(), fields, marks: rule.marks.to_vec() });
            }
            Ok(if matching == Some(&rule.name) { Match::Yes } else { Match::No("when") })
        })
    };
    let without_any = assuming(None)?;
    let reached = gaps.borrow().clone();
    let (mut mildest, mut strictest) = (without_any.clone(), without_any);
    for gap in &reached {
        let decision = assuming(Some(&gap.rule))?;
        if decision.verdict < mildest.verdict {
            mildest = decision;
        } else if decision.verdict > strictest.verdict {
            strictest = decision;
        }
    }
    Ok(Range { mildest, strictest, gaps: reached })
}

/// The rules that match, or that might match depending on the unknown fields.
pub fn could_match<'a>(profile: &'a Profile, action: &Action<'_>, unknown: &[&str]) -> Vec<&'a Arc<Rule>> {
    let path = PathReadings::of(action.request.path);
    let could = |rule: &&Arc<Rule>| {
        let mut readings = [path.first()].into_iter().chain(path.second());
        readings
            .any(|path| !matches!(matches_partial(rule, action, path, None, unknown), Ok(Some(Match::No(_)))))
    };
    profile.rules_near(&action.request.target.host, None, action.tool.is_some()).filter(could).collect()
}

/// The rule that denies the action or overrides the default, assuming that no rule with unknown fields matches.
pub fn sure_rule(profile: &Arc<Profile>, action: &Action<'_>, unknown: &[&str]) -> Option<Arc<Rule>> {
    let decided = judge_with(std::slice::from_ref(profile), action, |rule, path, ambiguity| {
        Ok(matches_partial(rule, action, path, ambiguity, unknown)?.unwrap_or(Match::No("when")))
    });
    let Decision { rule, matched, .. } = decided.ok()?;
    // No tool call is denied by default, so a safeguard's verdict on one stands.
    let stands = |rule: &Arc<Rule>| rule.action == Verdict::Deny || action.tool.is_some();
    rule.filter(stands).or_else(|| matched.into_iter().next()?)
}

fn unknown_to(rule: &Rule, unknown: &[&str]) -> Vec<&'static str> {
    rule.when.iter().flat_map(|when| when.fields()).copied().filter(|field| unknown.contains(field)).collect()
}

/// None if it depends on what is unknown.
fn matches_partial(
    rule: &Rule,
    action: &Action<'_>,
    path: &str,
    ambiguity: Option<&str>,
    unknown: &[&str],
) -> Result<Option<Match>, Undecided> {
    let Some(condition) = rule.when.as_ref().filter(|_| !unknown_to(rule, unknown).is_empty()) else {
        return matches(rule, action, path, ambiguity).map(Some);
    };
    Ok(match matches_scope(rule, action, path, ambiguity)? {
        no @ Match::No(_) => Some(no),
        found => when::evaluate_partial(condition, action, path, |field| !unknown.contains(&field))
            .ok()
            .map(|holds| if holds { found } else { Match::No("when") }),
    })
}
