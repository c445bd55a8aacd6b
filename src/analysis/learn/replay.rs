//! Judging a run's recorded calls again, under another config. Nothing is sent.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use http::HeaderMap;
use serde::Serialize;

use super::history::History;
use super::seen::Seen;
use crate::base::refusal::Reason;
use crate::config::Config;
use crate::config::profile::Profile;
use crate::config::values::Verdict;
use crate::policy::action::{Action, Progress, RunFacts};
use crate::policy::from_record::{self, Gap, Range};
use crate::policy::{self, Decision, Undecided};
use crate::proxy::admit::judge::tcp;
use crate::proxy::state::settings::service_at;
use crate::upstream::route::Router;

/// Calls that differ, in each list. Further ones are only counted.
const MAX_LISTED: usize = 10_000;

#[derive(Default, Serialize)]
pub struct Report {
    pub run: String,
    pub calls: u64,
    pub unchanged: u64,
    pub changed: Vec<Finding>,
    pub unjudged: Vec<Finding>,
    /// Calls that changed or could not be judged, beyond those that are listed.
    pub unlisted: u64,
}

/// A group of similar calls with the same outcome.
#[derive(Serialize)]
pub struct Finding {
    /// The first one's audit record.
    pub seq: i64,
    pub count: u64,
    pub action: String,
    pub was: Verdict,
    #[serde(flatten)]
    pub outcome: Outcome,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Outcome {
    Judged {
        verdict: Verdict,
        rule: Option<String>,
        /// The reason code, if it would be refused.
        reason: Option<&'static str>,
    },
    Unjudged {
        why: String,
    },
}

/// `profile` takes the place of those that the runs had.
pub async fn replay(mut history: History<'_>, config: &Config, profile: Option<&str>) -> Result<Report> {
    let mut judge = Judge {
        config,
        router: Router::new(config.upstream.clone(), vec![config.proxy.listen.0, config.admin.listen.0]),
        owner: history.run().owner.clone(),
        is_contained: history.run().contained,
        progress: Progress::default(),
        doubtful_marks: Vec::new(),
    };
    let (mut report, mut places) =
        (Report { run: history.run().id.clone(), ..Report::default() }, HashMap::new());
    while let Some(seen) = history.next().await? {
        let named = |name: &String| match profile {
            Some(chosen) => config.profile(chosen).cloned(),
            None => {
                config.profile(name).cloned().map_err(|error| anyhow!("{error} Choose one with --profile."))
            }
        };
        let outcome = judge.call(&seen, &seen.profiles.iter().map(named).collect::<Result<Vec<_>>>()?);
        report.calls += 1;
        let list = match outcome {
            Outcome::Judged { verdict, .. } if verdict == seen.verdict => {
                report.unchanged += 1;
                continue;
            }
            Outcome::Judged { .. } => &mut report.changed,
            Outcome::Unjudged { .. } => &mut report.unjudged,
        };
        let finding =
            Finding { seq: seen.seq, count: 1, action: seen.describe(), was: seen.verdict, outcome };
        let likeness = format!("{} {:?} {:?}", finding.action, finding.was, finding.outcome);
        if let Some(earlier) = places.get(&likeness).and_then(|place: &usize| list.get_mut(*place)) {
            earlier.count += 1;
        } else if list.len() < MAX_LISTED {
            places.insert(likeness, list.len());
            list.push(finding);
        } else {
            report.unlisted += 1;
        }
    }
    Ok(report)
}

struct Judge<'a> {
    config: &'a Config,
    router: Router,
    owner: String,
    is_contained: bool,
    /// The marks that the run would have by now, under this config.
    progress: Progress,
    /// Further marks that the run may have, which the records cannot confirm.
    doubtful_marks: Vec<String>,
}

impl Judge<'_> {
    fn call(&mut self, seen: &Seen, profiles: &[Arc<Profile>]) -> Outcome {
        self.mark(profiles.iter().flat_map(|profile| &profile.marks));
        let unjudged = |why: &str| Outcome::Unjudged { why: why.to_owned() };
        let refused = |reason: Reason, rule| Outcome::Judged {
            verdict: Verdict::Deny,
            rule,
            reason: Some(reason.code()),
        };
        let reads_path = |profile: &Arc<Profile>| {
            let mut rules =
                profile.rules.iter().filter(|rule| policy::matches_host(rule, &seen.place.target));
            rules.any(|rule| {
                rule.path.is_some() || rule.when.as_ref().is_some_and(|when| when.reads("request.path"))
            })
        };
        if !seen.place.knows_path && profiles.iter().any(reads_path) {
            return unjudged("its path was masked or cut short in the record");
        } else if !seen.tools.iter().all(|tool| tool.knows_name()) {
            return unjudged("the tool's name was cut short in the record");
        }
        let Range { mildest, strictest, gaps } = match self.range(seen, profiles) {
            Ok(Some(range)) => range,
            Ok(None) => return unjudged("the connection was passed through unread, and would now be read"),
            Err(_) => return refused(Reason::BadRequest, None),
        };
        if mildest.verdict != strictest.verdict {
            self.doubtful_marks.extend(mildest.marks.into_iter().chain(strictest.marks));
            self.doubt(&gaps);
            return Outcome::Unjudged { why: why_unjudged(&gaps) };
        }
        let rule = mildest.rule_name().map(str::to_owned);
        if mildest.verdict == Verdict::Deny {
            self.mark(mildest.rule.iter().flat_map(|rule| rule.marks.iter()));
            return refused(Reason::PolicyDenied, rule);
        }
        if seen.is_request && self.router.check_offline(&seen.place.target, |ip| mildest.opens(ip)).is_err() {
            return refused(Reason::InternalAddress, rule);
        }
        self.mark(mildest.marks.iter());
        self.doubt(&gaps);
        Outcome::Judged { verdict: mildest.verdict, rule, reason: None }
    }

    /// None for an unread connection that this config would not pass through.
    fn range(&self, seen: &Seen, profiles: &[Arc<Profile>]) -> Result<Option<Range>, Undecided> {
        let (headers, mut unknown) = (HeaderMap::new(), seen.place.unknown_fields());
        unknown.extend((!self.doubtful_marks.is_empty()).then_some("run.marks"));
        let request = seen.place.as_request(&headers, service_at(self.config, &seen.place.target).is_some());
        let profile = profiles.first().map_or("", |profile| &profile.name);
        let run = RunFacts {
            profile,
            owner: &self.owner,
            is_contained: self.is_contained,
            progress: Some(&self.progress),
        };
        if seen.place.is_unread() {
            let decision = match seen.place.is_tcp {
                true => Some(tcp::decide(self.config, profiles, &seen.place.target, run)?),
                false => policy::judge_unread(profiles, &Action { request, tool: None, run })?,
            };
            return Ok(decision.map(|one| Range { mildest: one.clone(), strictest: one, gaps: Vec::new() }));
        }
        let mut parts = Vec::new();
        for tool in
            seen.is_request.then_some(None).into_iter().chain(seen.tools.iter().map(|tool| Some(&tool.call)))
        {
            let under = |profile| from_record::judge(profile, &Action { request, tool, run }, &unknown);
            let ranges = profiles.iter().map(under).collect::<Result<Vec<_>, _>>()?;
            parts.extend(ranges.into_iter().reduce(|all, next| all.and(next, Decision::and)));
        }
        Ok(parts.into_iter().reduce(|all, next| all.and(next, Decision::with_tool)))
    }

    fn mark<'m>(&mut self, marks: impl Iterator<Item = &'m String>) {
        self.progress.marks.extend(marks.map(|mark| (mark.clone(), String::new())));
        self.doubt(&[]);
    }

    fn doubt(&mut self, gaps: &[Gap]) {
        self.doubtful_marks.extend(gaps.iter().flat_map(|gap| gap.marks.iter().cloned()));
        self.doubtful_marks.retain(|mark| !self.progress.marks.contains_key(mark));
        self.doubtful_marks.sort();
        self.doubtful_marks.dedup();
    }
}

fn why_unjudged(gaps: &[Gap]) -> String {
    let missing = |field: &&str| match *field {
        "request.json" | "request.form" => "the body, which was not kept",
        "request.headers" => "the headers, which were not kept",
        "request.query" => "the query, which was not kept whole",
        "args" | "shell.commands" | "shell.plain" | "shell.read_only" => {
            "the tool's arguments, which were not kept"
        }
        "run.marks" => "marks that depend on a call that cannot be judged",
        _ => "the spend at that moment, which was not kept",
    };
    let reads = |gap: &Gap| {
        let mut unknown = Vec::from_iter(gap.fields.iter().map(missing));
        unknown.dedup();
        format!("the rule {:?} reads {}", gap.rule, unknown.join(", and "))
    };
    let mut reasons = Vec::from_iter(gaps.iter().map(reads));
    reasons.dedup();
    reasons.join("; ")
}
