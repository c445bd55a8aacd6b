//! What a run did, with similar calls counted together.

use std::collections::{BTreeMap, BTreeSet};

use super::effects::Effects;
use super::seen::{Seen, SeenRequest, SeenTool};
use crate::audit::name_of;
use crate::base::refusal::Reason;
use crate::config::values::Verdict;
use crate::policy::action::{ToolCall, ToolSource};
use crate::upstream::guard::{Class, address_of, classify};

/// Different requests, and different tools.
const MAX_DISTINCT: usize = 20_000;
const MAX_EXAMPLES: usize = 10;

/// A call that failed for one of these reasons had passed the policy and every guard.
const HARMLESS: [Reason; 6] = [
    Reason::UpstreamFailed,
    Reason::UpstreamTimeout,
    Reason::Unavailable,
    Reason::BudgetExhausted,
    Reason::RateLimited,
    Reason::LimitReached,
];

#[derive(Default)]
pub struct Survey {
    pub profile: String,
    pub calls: u64,
    pub requests: BTreeMap<String, Requests>,
    /// By source, name and server.
    pub tools: BTreeMap<[String; 3], Tools>,
    /// The names of the rules that decided something under the run's profile, and of the credentials that were used.
    pub rules: BTreeSet<String>,
    pub credentials: BTreeSet<String>,
    pub effects: Effects,
    pub left_out: LeftOut,
}

/// The requests with one method and URL, whatever the query.
pub struct Requests {
    pub place: SeenRequest,
    pub tally: Tally,
    pub is_model_call: bool,
    pub is_websocket: bool,
    pub carries_mcp: bool,
    /// Whether the operator's own policy allowed one of them.
    pub was_allowed: bool,
    /// Whether one of them got a reply that was no error.
    pub was_served: bool,
    /// Whether it reached an internal address, which the operator must have opened.
    pub is_internal: bool,
}

pub struct Tools {
    /// The first one, and where it was seen.
    pub call: ToolCall,
    pub place: SeenRequest,
    pub tally: Tally,
}

/// How many calls got each verdict from each rule.
#[derive(Default)]
pub struct Tally(pub BTreeMap<Met, u64>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Met {
    pub verdict: Verdict,
    pub rule: Option<String>,
    /// The record of a request names one rule, which may be that of a tool call in it.
    pub is_rule_hidden: bool,
}

impl Tally {
    fn add(&mut self, verdict: Verdict, rule: Option<&String>, is_rule_hidden: bool) {
        *self.0.entry(Met { verdict, rule: rule.cloned(), is_rule_hidden }).or_default() += 1;
    }
}

/// By the reason: how many calls, and the first few.
#[derive(Clone, Default)]
pub struct LeftOut(pub BTreeMap<String, (u64, BTreeSet<String>)>);

impl LeftOut {
    pub fn add(&mut self, why: &str, what: String, calls: u64) {
        let (total, examples) = self.0.entry(why.to_owned()).or_default();
        *total += calls;
        examples.extend((examples.len() < MAX_EXAMPLES).then_some(what));
    }

    pub fn calls(&self) -> u64 {
        self.0.values().map(|(calls, _)| calls).sum()
    }
}

impl Survey {
    pub fn add(&mut self, seen: Seen) {
        self.calls += 1;
        if seen.profiles.first().is_none_or(|profile| *profile == self.profile) {
            self.rules.extend(seen.rule.iter().chain(seen.tools.iter().flat_map(|tool| &tool.rule)).cloned());
        }
        self.credentials.extend(seen.credential.clone());
        let refusal =
            seen.reason.as_deref().filter(|code| !HARMLESS.iter().any(|reason| reason.code() == *code));
        // A refused call opens nothing, but one that a rule denied is to stay denied.
        let is_kept = |verdict, rule: Option<&String>| {
            refusal.is_none_or(|code| {
                code == Reason::PolicyDenied.code() && verdict == Verdict::Deny && rule.is_some()
            })
        };
        // The record names the strictest rule, which may be a tool's.
        let rule = seen.rule.as_ref().filter(|_| !seen.tools.iter().any(|tool| tool.rule == seen.rule));
        if let Some(code) = refusal.filter(|_| !is_kept(seen.verdict, seen.rule.as_ref())) {
            return self.left_out.add(&format!("refused as {code}"), seen.describe(), 1);
        } else if self.requests.len().max(self.tools.len()) >= MAX_DISTINCT {
            return self.left_out.add(&format!("after {MAX_DISTINCT} different calls"), seen.describe(), 1);
        }
        self.effects.add(&seen);
        if seen.is_request && is_kept(seen.verdict, rule) {
            self.add_request(&seen, rule);
        }
        for SeenTool { call, verdict, rule } in
            seen.tools.iter().filter(|tool| is_kept(tool.verdict, tool.rule.as_ref()))
        {
            let first = || Tools { call: call.clone(), place: seen.place.clone(), tally: Tally::default() };
            let like = self
                .tools
                .entry([name_of(&call.source), call.full_name(), call.server.clone()])
                .or_insert_with(first);
            like.tally.add(*verdict, rule.as_ref(), false);
        }
    }

    fn add_request(&mut self, seen: &Seen, rule: Option<&String>) {
        let like = self.requests.entry(seen.place.to_string()).or_insert_with(|| Requests {
            place: SeenRequest { query: None, knows_query: false, ..seen.place.clone() },
            tally: Tally::default(),
            is_model_call: false,
            is_websocket: false,
            carries_mcp: false,
            was_allowed: false,
            was_served: false,
            is_internal: false,
        });
        like.tally.add(seen.verdict, rule, rule.is_none() && !seen.tools.is_empty());
        like.is_model_call |= seen.is_model_call;
        like.was_allowed |= seen.verdict == Verdict::Allow;
        like.was_served |= !seen.has_failed;
        like.is_websocket |= seen.is_websocket;
        like.carries_mcp |= seen.tools.iter().any(|tool| tool.call.source == ToolSource::Mcp);
        like.is_internal |= rule.is_some_and(|rule| rule.starts_with("--allow-internal "))
            || address_of(&seen.place.target.host).is_some_and(|ip| classify(ip) == Class::Internal);
    }
}
