//! Which of a run's calls the config already decides. Only the others get a rule.

use std::sync::Arc;

use http::HeaderMap;

use super::seen::SeenRequest;
use super::survey::Tally;
use crate::config::Config;
use crate::config::profile::Profile;
use crate::config::rule::Rule;
use crate::config::values::Verdict;
use crate::policy::action::{Action, RunFacts, ToolCall};
use crate::policy::{from_record, matches_host};
use crate::proxy::state::settings::service_at;

#[derive(Default)]
pub struct Coverage {
    /// The config's rules that decide some of the calls, each with how many.
    pub by_config: Vec<(Arc<Rule>, u64)>,
    /// How many calls no rule of the config decides.
    pub open: u64,
    /// The strictest verdict that those calls got from a rule that is not in the config, and that rule's name.
    pub floor: Option<(Verdict, String)>,
}

impl Coverage {
    pub fn of(
        config: &Config,
        profile: &Arc<Profile>,
        place: &SeenRequest,
        tool: Option<&ToolCall>,
        tally: &Tally,
    ) -> Self {
        let (headers, mut unknown) = (HeaderMap::new(), place.unknown_fields());
        unknown.extend(["run.marks", "run.owner"]);
        let request = place.as_request(&headers, service_at(config, &place.target).is_some());
        let action = Action {
            request,
            tool,
            run: RunFacts { profile: &profile.name, owner: "", is_contained: false, progress: None },
        };
        let could_match = match place.is_tcp {
            true => {
                let restricts = |rule: &Rule| rule.action != Verdict::Allow;
                let near = profile.rules_near(&place.target.host, None, false);
                near.filter(|rule| (rule.is_tcp() || restricts(rule)) && matches_host(rule, &place.target))
                    .collect()
            }
            false => from_record::could_match(profile, &action, &unknown),
        };
        let mut coverage = Self::default();
        for (met, calls) in &tally.0 {
            let same = could_match.iter().find(|rule| match &met.rule {
                // Two configs may each have a `rule-1`.
                Some(name) => {
                    rule.name == *name && (met.verdict != Verdict::Deny || rule.action == Verdict::Deny)
                }
                None => met.is_rule_hidden && !rule.always && rule.action != Verdict::Deny,
            });
            match (same, &met.rule) {
                // A safeguard that asks stays in force, but lets nothing through by itself.
                (Some(rule), _)
                    if (rule.always || rule.is_tcp() != place.is_tcp) && rule.action != Verdict::Deny =>
                {
                    coverage.open += calls
                }
                (Some(rule), _) => coverage.by_config.push((Arc::clone(rule), *calls)),
                (None, name) => {
                    coverage.open += calls;
                    let floor = name
                        .clone()
                        .filter(|_| met.verdict != Verdict::Allow)
                        .map(|name| (met.verdict, name));
                    coverage.floor = coverage.floor.take().max(floor);
                }
            }
        }
        // Learned rules stand after the user's and before the presets', so only a preset's can be tightened.
        let least = coverage.floor.as_ref().map_or(Verdict::Allow, |(verdict, _)| *verdict);
        let suffices = |rule: &Arc<Rule>| rule.action >= least || !is_from_preset(profile, rule);
        let sure_rule = match place.is_tcp {
            true => {
                could_match.iter().find(|rule| rule.is_tcp() && !rule.always).map(|rule| Arc::clone(rule))
            }
            false => from_record::sure_rule(profile, &action, &unknown),
        };
        if let Some(rule) = sure_rule.filter(|rule| coverage.open > 0 && suffices(rule)) {
            coverage.by_config.push((rule, std::mem::take(&mut coverage.open)));
        }
        coverage
    }
}

pub fn is_from_preset(profile: &Profile, rule: &Rule) -> bool {
    rule.name.split_once('/').is_some_and(|(preset, _)| profile.presets.iter().any(|on| on == preset))
}
