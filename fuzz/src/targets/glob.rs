//! Globs match what a plain matcher says that they match. The input is a pattern, a space, and a text.

use tollgate::base::target::Host;
use tollgate::matcher::pattern::{HostPattern, NamePattern, PathPattern};

pub fn check(input: &[u8]) {
    let Some((given, text)) = str::from_utf8(input).ok().and_then(|input| input.split_once(' ')) else {
        return;
    };
    if let Ok(pattern) = given.parse::<PathPattern>() {
        assert_eq!(pattern.matches(text), matches(pattern.text(), text, Some(b'/')));
    } else if let Ok(pattern) = given.parse::<HostPattern>() {
        assert_eq!(pattern.to_string().parse().as_ref(), Ok(&pattern));
        let Ok(host) = text.parse::<Host>() else { return };
        let shown = pattern.to_string();
        let labels = shown.split(':').next().unwrap().split('.');
        let glob = labels.map(|label| if label == "*" { "**" } else { label }).collect::<Vec<_>>().join(".");
        let expected = match pattern.host() {
            Some(only) => only == host,
            None if pattern.is_for_addresses() && host.ip().is_none() => false,
            None => matches(&glob, host.as_str(), Some(b'.')),
        };
        assert_eq!(pattern.matches_host(&host), expected);
    } else if let Ok(pattern) = given.parse::<NamePattern>() {
        assert_eq!(pattern.matches(text), matches(given, text, None));
    }
}

/// Only a run of several stars crosses `separator`.
fn matches(pattern: &str, text: &str, separator: Option<u8>) -> bool {
    // Whether the pattern so far matches the text up to each place.
    let mut reaches: Vec<_> = (0..=text.len()).map(|end| end == 0).collect();
    for part in pattern.as_bytes().chunk_by(|a, b| [*a, *b] == *b"**") {
        let before = reaches.clone();
        reaches[0] &= part[0] == b'*';
        for (at, byte) in text.bytes().enumerate() {
            reaches[at + 1] = match part {
                [b'*'] if Some(byte) == separator => before[at + 1],
                [b'*', ..] => before[at + 1] || reaches[at],
                literal => before[at] && literal == [byte],
            };
        }
    }
    reaches[text.len()]
}
