//! Tollgate's JSON readers agree with serde_json, and refuse keys that another parser would merge.

use std::collections::HashSet;

use serde_json::Value;
use tollgate::approval::card::formatted;
use tollgate::approval::present::{Content, arguments};
use tollgate::base::json::{Entries, JsonError, canonical, field, parse_unambiguous};
use tollgate::provider::json::Object;

pub fn check(input: &[u8]) {
    let Some((text, plain)) = read_plainly(input) else { return };
    let value = match parse_unambiguous(input) {
        Ok(value) => value,
        Err(JsonError::NotJson(_)) => return assert!(plain.is_none()),
        Err(JsonError::Refused(_)) => return,
    };
    assert_eq!(Some(&value), plain.as_ref());
    assert_eq!(count_keys(&value), outside_strings(text).filter(|byte| *byte == b':').count());

    // The approver sees the same tokens.
    let shown = formatted(text);
    assert_eq!(parse_unambiguous(shown.as_bytes()).unwrap(), value);
    assert!(outside_strings(&shown).eq(outside_strings(text)));
    assert_eq!(formatted(&shown), shown);
    laid_out(&value);

    // serde_json may read a fraction as the one next to it.
    if !has_fraction(&value) {
        assert_eq!(parse_unambiguous(canonical(&value).as_bytes()).unwrap(), value);
    }
    let Some(members) = value.as_object() else { return };
    let entries: Entries<'_> = serde_json::from_str(text).unwrap();
    let object = Object::parse(text.as_bytes());
    for (key, member) in members.iter().take(8) {
        assert_eq!(field(&value, &key.to_ascii_uppercase()), Some(member));
        let all: Vec<Value> = entries.all(key).map(|raw| serde_json::from_str(raw).unwrap()).collect();
        assert_eq!(all, std::slice::from_ref(member));
        let Some(object) = object.as_ref().ok().filter(|object| object.get(key).is_ok()) else { continue };
        assert_eq!(&object.tree(key), member);
        let mut edited = value.clone();
        edited[key] = 7.into();
        assert_eq!(serde_json::from_str::<Value>(&object.with(&[key], "7").unwrap()).unwrap(), edited);
    }
}

/// As the arguments of a tool call, no word of it is kept from the approver.
fn laid_out(value: &Value) {
    let shown = String::from_iter(arguments(value).into_iter().map(|part| match part.content {
        Content::Script { text } | Content::Diff { text } | Content::Text { text } => text,
        Content::Fields { fields } => fields.into_iter().map(|(_, value)| value).collect(),
    }));
    for text in texts(value) {
        assert!(text.split(|c: char| !c.is_alphanumeric()).all(|word| shown.contains(word)), "{text:?}");
    }
}

/// Every string that is not a key.
pub fn texts(value: &Value) -> Vec<&str> {
    match value {
        Value::Array(items) => items.iter().flat_map(texts).collect(),
        Value::Object(members) => members.values().flat_map(texts).collect(),
        other => Vec::from_iter(other.as_str()),
    }
}

/// The text, and what serde_json makes of it. None if it has the key to which serde_json gives a meaning of its own.
pub fn read_plainly(input: &[u8]) -> Option<(&str, Option<Value>)> {
    let text = str::from_utf8(input).ok().filter(|text| !text.contains("::private::"))?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    Some((text, serde_json::from_str(text).ok()))
}

/// Panics if two keys of an object differ only in case.
fn count_keys(value: &Value) -> usize {
    match value {
        Value::Array(items) => items.iter().map(count_keys).sum(),
        Value::Object(members) => {
            let fold = |key: &String| key.replace('ſ', "s").replace('\u{212a}', "k").to_ascii_lowercase();
            assert_eq!(members.keys().map(fold).collect::<HashSet<_>>().len(), members.len());
            assert!(members.keys().all(|key| !key.contains('\0')));
            members.len() + members.values().map(count_keys).sum::<usize>()
        }
        _ => 0,
    }
}

fn has_fraction(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_fraction),
        Value::Object(members) => members.values().any(has_fraction),
        other => other.is_f64(),
    }
}

/// All but strings and white space.
fn outside_strings(text: &str) -> impl Iterator<Item = u8> {
    let (mut is_inside, mut is_escaped) = (false, false);
    text.bytes().filter(move |&byte| {
        is_inside ^= byte == b'"' && !is_escaped;
        is_escaped = byte == b'\\' && !is_escaped;
        !is_inside && !byte.is_ascii_whitespace()
    })
}
