//! Which presets fit a run.

use std::collections::BTreeSet;
use std::sync::Arc;

use http::HeaderMap;

use super::config_file::ConfigFile;
use super::coverage::Coverage;
use super::seen::SeenRequest;
use super::survey::Survey;
use crate::config::environment::Environment;
use crate::config::preset::PRESETS;
use crate::config::profile::Profile;
use crate::config::rule::{Opened, Rule};
use crate::config::source::Source;
use crate::config::values::Verdict;
use crate::config::{Config, DEFAULT_PROFILE, Options};
use crate::policy::action::{Action, Progress, RunFacts, ToolCall};
use crate::policy::from_record;
use crate::provider::known_service;

/// A policy of this preset alone. None if it needs a variable that is not set.
fn profile_of(preset: &str, env: &Environment) -> Option<Arc<Profile>> {
    let options = Options { presets: vec![preset.to_owned()], env: env.clone(), ..Options::default() };
    Config::parse(&Source::default(), &options).ok()?.profiles.remove(DEFAULT_PROFILE)
}

/// The rule that decides the request, or the tool call. What was not recorded is taken in the agent's favour.
fn deciding_rule(profile: &Arc<Profile>, place: &SeenRequest, tool: Option<&ToolCall>) -> Option<Arc<Rule>> {
    let (headers, progress) = (HeaderMap::new(), Progress::default());
    let request = place.as_request(&headers, known_service(place.target.host.as_str()).is_some());
    let run = RunFacts { profile: &profile.name, owner: "", is_contained: false, progress: Some(&progress) };
    from_record::judge(profile, &Action { request, tool, run }, &place.unknown_fields()).ok()?.mildest.rule
}

/// The presets that were on during the run, through a flag or a key, judging by the rules that matched.
pub fn met(survey: &Survey, profile: &Profile) -> Vec<&'static str> {
    let others = survey.rules.iter().filter(|name| profile.rules.iter().all(|own| own.name != **name));
    let names: BTreeSet<_> = others.filter_map(|rule| Some(rule.split_once('/')?.0)).collect();
    PRESETS.iter().map(|(name, _)| *name).filter(|name| names.contains(name)).collect()
}

/// Picks presets greedily: each time, the one that covers the most requests that no rule has decided.
pub fn fitting(survey: &Survey, file: &ConfigFile, env: &Environment) -> Vec<String> {
    let undecided = survey.requests.iter().filter(|(_, like)| {
        let coverage = Coverage::of(&file.config, &file.profile, &like.place, None, &like.tally);
        coverage.open > 0 && coverage.floor.is_none()
    });
    let undecided: BTreeSet<_> = undecided.map(|(key, _)| key).collect();
    let all = PRESETS.iter().filter_map(|(name, _)| Candidate::new(name, survey, env));
    let (mut chosen, mut open) = (Vec::<Candidate<'_>>::new(), Vec::from_iter(all));
    open.retain(|preset| preset.is_safe_to_add(survey));
    // A coding agent's preset is no way to allow what a service's own does, such as reading npm's registry.
    let is_service = |preset: &Candidate<'_>| preset.profile.programs.is_empty();
    let of_services: BTreeSet<_> =
        open.iter().filter(|it| is_service(it)).flat_map(|it| it.requests.iter().copied()).collect();
    open.retain(|preset| is_service(preset) || !preset.requests.is_subset(&of_services));
    loop {
        for preset in &mut open {
            preset.requests.retain(|request| {
                undecided.contains(request) && chosen.iter().all(|other| !other.requests.contains(request))
            });
        }
        open.retain(|preset| !preset.requests.is_empty());
        open.sort_by_key(Candidate::weight);
        let Some(best) = open.pop() else { return chosen.into_iter().map(|preset| preset.name).collect() };
        // Frameworks share libraries, so if two presets fit equally well, the run does not show which was used.
        if open.iter().any(|other| other.weight() == best.weight() && other.requests == best.requests) {
            open.retain(|other| !other.requests.is_subset(&best.requests));
        } else {
            chosen.push(best);
        }
    }
}

struct Candidate<'a> {
    name: String,
    profile: Arc<Profile>,
    /// What its own rules decide.
    requests: BTreeSet<&'a String>,
    tools: usize,
}

impl<'a> Candidate<'a> {
    fn new(name: &str, survey: &'a Survey, env: &Environment) -> Option<Self> {
        let profile = profile_of(name, env)?;
        let mut preset = Self { name: name.to_owned(), profile, requests: BTreeSet::new(), tools: 0 };
        let decides = |place, tool| {
            deciding_rule(&preset.profile, place, tool).is_some_and(|rule| preset.owns(&rule.name))
        };
        let requests = survey
            .requests
            .iter()
            .filter(|(_, like)| decides(&like.place, None))
            .map(|(key, _)| key)
            .collect();
        let tools = survey.tools.values().filter(|like| decides(&like.place, Some(&like.call))).count();
        (preset.requests, preset.tools) = (requests, tools);
        Some(preset)
    }

    fn owns(&self, rule: &str) -> bool {
        rule.split_once('/').is_some_and(|(preset, _)| preset == self.name)
    }

    fn weight(&self) -> usize {
        self.requests.len() + self.tools
    }

    /// A request is no reason to open every host or an internal one, nor to hand out any key but a model's.
    fn is_safe_to_add(&self, survey: &Survey) -> bool {
        let is_wide = |rule: &Arc<Rule>| {
            let any_host =
                rule.host.as_ref().is_none_or(|hosts| hosts.iter().any(|host| host.to_string() == "*"));
            rule.internal != Opened::Nothing
                || (rule.action == Verdict::Allow && rule.tool.is_none() && any_host)
        };
        let keys = &self.profile.credentials;
        let with_its_key = || {
            survey.requests.values().filter(|like| keys.iter().any(|key| key.is_for_host(&like.place.target)))
        };
        !self.profile.rules.iter().any(is_wide)
            && (keys.is_empty() || with_its_key().any(|like| like.is_model_call))
            && !with_its_key().any(|like| like.place.is_unread())
    }
}
