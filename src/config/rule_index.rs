//! Finding the few rules that could apply to a host, so that a long policy costs no more than a short one.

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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::base::target::Target;
    use crate::config::rule::Opened;
    use crate::policy::matches_host;

    proptest! {
        #![proptest_config(crate::seeded(300))]
        #[test]
        fn no_matching_rule_is_left_out(
            patterns in prop::collection::vec(r"([ab1*]{1,2}\.){0,3}[ab*]{1,2}", 1..30),
            host in r"([ab1]{1,2}\.){0,3}[ab]{1,2}",
        ) {
            let allowing = |host: &String| Arc::new(Rule::allowing(host.parse().unwrap(), Opened::Nothing));
            let (rules, target) = (Vec::from_iter(patterns.iter().map(allowing)), Target::parse(&host, true).unwrap());
            let matches = |place: &usize| matches_host(&rules[*place], &target);
            let found = RuleIndex::new(&rules, false).candidates(&target.host).into_iter().filter(matches);
            prop_assert!(found.eq((0..rules.len()).filter(matches)));
        }
    }
}
