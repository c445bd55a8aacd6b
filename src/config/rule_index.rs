//! Finding the few rules that could apply to a host, so that those for other hosts are not tried.

use std::collections::HashMap;
use std::sync::Arc;

use super::pattern::HostPattern;
use super::rule::Rule;
use crate::base::target::Host;

/// Places in a list of rules.
#[derive(Debug, Default)]
pub struct RuleIndex {
    /// By a whole host, or by an ending such as `.example.com`.
    by_ending: HashMap<String, Vec<usize>>,
    anywhere: Vec<usize>,
}

impl RuleIndex {
    /// Of the rules that judge tool actions, or of the others.
    pub fn new(rules: &[Arc<Rule>], for_tools: bool) -> Self {
        let mut index = Self::default();
        for (place, rule) in rules.iter().enumerate().filter(|(_, rule)| rule.tool.is_some() == for_tools) {
            let endings: Option<Vec<_>> =
                rule.host.as_ref().and_then(|hosts| hosts.iter().map(HostPattern::fixed_ending).collect());
            index.anywhere.extend(endings.is_none().then_some(place));
            for ending in endings.into_iter().flatten() {
                index.by_ending.entry(ending.to_owned()).or_default().push(place);
            }
        }
        index
    }

    /// In order. Every rule that is left out fails on its `host`.
    pub fn candidates(&self, host: &Host) -> Vec<usize> {
        let (host, mut places) = (host.as_str(), self.anywhere.clone());
        let endings = host.match_indices('.').map(|(dot, _)| &host[dot..]).chain([host]);
        endings.filter_map(|ending| self.by_ending.get(ending)).for_each(|more| places.extend(more));
        places.sort();
        places.dedup();
        places
    }
}
