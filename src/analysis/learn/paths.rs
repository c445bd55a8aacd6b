//! From the paths that an agent sent to patterns. Every `*` in one is Tollgate's, and stays within a segment.

use std::collections::{BTreeMap, BTreeSet};

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::matcher::scope::PathReadings;

/// Well under the longest pattern.
const MAX_PATH: usize = 500;
/// With more paths than this in one directory, a pattern for the directory takes their place.
const MAX_SIBLINGS: usize = 8;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~')
    .remove(b'@')
    .remove(b':')
    .remove(b'+')
    .remove(b',')
    .remove(b'=');

/// The patterns that match this path and no other: one for each way to read it. None if no pattern can.
pub fn exactly(path: &str) -> Option<Vec<String>> {
    let readings = PathReadings::of(path);
    let literal = |reading: &str| {
        let pattern = utf8_percent_encode(reading, ESCAPED).to_string().replace("%252F", "%2F");
        (reading.starts_with('/') && !reading.contains('*') && pattern.len() <= MAX_PATH).then_some(pattern)
    };
    readings
        .ambiguity
        .is_none()
        .then(|| [readings.first()].into_iter().chain(readings.second()).map(literal).collect())?
}

/// Puts a `*` for each id. The first segment stays, or one request could open a whole site.
pub fn without_ids(pattern: &str) -> String {
    let segments = pattern.split('/').enumerate();
    let general = segments
        .map(|(index, segment)| (index > 1).then(|| any_id(segment)).flatten().unwrap_or(segment.into()));
    general.collect::<Vec<_>>().join("/")
}

/// Keeps what stands around the id, as in `resp_*` or `*.json`.
fn any_id(segment: &str) -> Option<String> {
    let is_word =
        |text: &str| !text.is_empty() && text.len() <= 10 && text.bytes().all(|b| b.is_ascii_alphabetic());
    let stem =
        segment.rsplit_once('.').filter(|(_, ending)| is_word(ending)).map_or(segment, |(stem, _)| stem);
    let ending = segment.strip_prefix(stem)?;
    // The first group of a UUID can be all letters.
    let is_prefix =
        |text: &str| is_word(text) && !(text.len() == 8 && text.bytes().all(|b| b.is_ascii_hexdigit()));
    let after_prefix = stem
        .split_once(['_', '-'])
        .filter(|(prefix, rest)| is_prefix(prefix) && rest.len() >= 3 && is_id(rest));
    let id = after_prefix.map(|(_, id)| id).or(Some(stem).filter(|stem| is_id(stem)))?;
    Some(format!("{}*{ending}", stem.strip_suffix(id)?))
}

/// A number, a UUID or digest, or a long run of letters in which digits are mixed.
fn is_id(text: &str) -> bool {
    let all = |test: fn(&u8) -> bool| !text.is_empty() && text.as_bytes().iter().all(test);
    let changes = text
        .as_bytes()
        .windows(2)
        .filter(|pair| matches!(pair, [a, b] if a.is_ascii_digit() != b.is_ascii_digit()));
    all(u8::is_ascii_digit)
        || (text.len() >= 7
            && all(|b| b.is_ascii_hexdigit() || *b == b'-')
            && text.bytes().any(|b| b.is_ascii_digit()))
        || (text.len() >= 12 && all(u8::is_ascii_alphanumeric) && changes.count() >= 3)
}

/// Replaces many patterns in one directory, other than the root, by one.
pub fn merge_siblings(patterns: &BTreeSet<String>) -> BTreeSet<String> {
    let mut directories = BTreeMap::<&str, Vec<&String>>::new();
    for pattern in patterns {
        directories
            .entry(pattern.rsplit_once('/').map_or("", |(directory, _)| directory))
            .or_default()
            .push(pattern);
    }
    let merged = directories.into_iter().flat_map(|(directory, inside)| {
        if inside.len() > MAX_SIBLINGS && !directory.is_empty() {
            vec![format!("{directory}/*")]
        } else {
            inside.into_iter().cloned().collect()
        }
    });
    merged.collect()
}
