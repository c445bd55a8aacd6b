//! Finding the few rules that could apply to a request, so that those for other hosts and paths are not tried.

use std::borrow::Cow;
use std::sync::Arc;

use super::rule::Rule;
use crate::base::FastMap;
use crate::base::target::Host;
use crate::matcher::pattern::{HostPattern, PathPattern};

/// Indexes into a list of rules.
#[derive(Debug, Default)]
pub struct RuleIndex {
    /// By a whole host, or by an ending such as `.example.com`.
    by_ending: FastMap<String, ByPath>,
    anywhere: ByPath,
}

#[derive(Debug, Default)]
struct ByPath {
    all: Vec<usize>,
    /// By a segment that the path must have.
    by_segment: FastMap<String, Vec<usize>>,
    any_path: Vec<usize>,
}

impl RuleIndex {
    /// Of the rules that judge tool actions, or of the others.
    pub fn new(rules: &[Arc<Rule>], for_tools: bool) -> Self {
        let mut uses = FastMap::<&str, usize>::default();
        for pattern in rules.iter().filter_map(|rule| rule.path.as_ref()).flat_map(|paths| paths.iter()) {
            pattern.fixed_segments().for_each(|segment| *uses.entry(segment).or_default() += 1);
        }
        let mut index = Self::default();
        for (place, rule) in rules.iter().enumerate().filter(|(_, rule)| rule.tool.is_some() == for_tools) {
            let segments: Option<Vec<_>> =
                rule.path.as_ref().and_then(|paths| paths.iter().map(|path| rarest(path, &uses)).collect());
            let endings: Option<Vec<_>> =
                rule.host.as_ref().and_then(|hosts| hosts.iter().map(HostPattern::fixed_ending).collect());
            if endings.is_none() {
                index.anywhere.add(place, segments.as_deref());
            }
            for ending in endings.into_iter().flatten() {
                index.by_ending.entry(ending.to_owned()).or_default().add(place, segments.as_deref());
            }
        }
        index
    }

    /// In order. Every rule that is left out fails on its `host`, or on its `path` in any letter case.
    pub fn candidates(&self, host: &Host, path: Option<&str>) -> Vec<usize> {
        // Outside ASCII, a letter's lower case can depend on its neighbours, or be an ASCII letter.
        let path = path.filter(|path| path.is_ascii()).map(lower_case);
        let (host, mut places) = (host.as_str(), Vec::new());
        let endings = host.match_indices('.').map(|(dot, _)| &host[dot..]).chain([host]);
        for rules in endings.filter_map(|ending| self.by_ending.get(ending)).chain([&self.anywhere]) {
            rules.find(path.as_deref(), &mut places);
        }
        sorted_set(places)
    }
}

impl ByPath {
    fn add(&mut self, place: usize, segments: Option<&[&str]>) {
        self.all.push(place);
        self.any_path.extend(segments.is_none().then_some(place));
        for segment in segments.into_iter().flatten() {
            self.by_segment.entry((*segment).to_owned()).or_default().push(place);
        }
    }

    fn find(&self, path: Option<&str>, places: &mut Vec<usize>) {
        let Some(path) = path else { return places.extend(&self.all) };
        places.extend(&self.any_path);
        if !self.by_segment.is_empty() {
            // A segment that the path repeats counts once.
            let found = path.split('/').filter(|segment| self.by_segment.contains_key(*segment));
            let segments = sorted_set(found.collect());
            places.extend(segments.iter().filter_map(|segment| self.by_segment.get(*segment)).flatten());
        }
    }
}

fn lower_case(path: &str) -> Cow<'_, str> {
    if path.bytes().any(|byte| byte.is_ascii_uppercase()) {
        path.to_ascii_lowercase().into()
    } else {
        path.into()
    }
}

fn rarest<'a>(pattern: &'a PathPattern, uses: &FastMap<&str, usize>) -> Option<&'a str> {
    pattern.fixed_segments().min_by_key(|segment| uses.get(segment))
}

fn sorted_set<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items.dedup();
    items
}
