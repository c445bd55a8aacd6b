//! JSON that means the same to every parser.
//!
//! Parsers disagree on which of two equal keys wins, Go's also matches keys in any letter case, and C ones
//! stop at a NUL. A rule could then judge one value while the server acts on another.

use std::cell::Cell;
use std::collections::HashSet;
use std::fmt;

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

/// Each value costs far more memory than its text, so their number is limited apart from the size.
const MAX_VALUES: usize = 250_000;
/// For what a server sends, which may be a reply with the probabilities of every token.
const MAX_LENIENT_VALUES: usize = 1_000_000;
/// About what one value takes once it is parsed, and copied for a condition.
const BYTES_PER_VALUE: usize = 512;

#[derive(Debug, thiserror::Error)]
pub enum JsonError {
    #[error("it is not JSON ({0})")]
    NotJson(serde_json::Error),
    /// It is JSON, but cannot be judged safely.
    #[error("{0}")]
    Refused(serde_json::Error),
}

pub fn parse_unambiguous(text: &[u8]) -> Result<Value, JsonError> {
    parse(text, Bounded { count: &Cell::new(0), most: MAX_VALUES, is_strict: true })
}

/// For duplicate keys the last wins. So forward the parsed value, never `text`, which others may read differently.
pub fn parse_lenient(text: &[u8]) -> Result<Value, JsonError> {
    parse(text, Bounded { count: &Cell::new(0), most: MAX_LENIENT_VALUES, is_strict: false })
}

fn parse(text: &[u8], reader: Bounded<'_>) -> Result<Value, JsonError> {
    let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
    let mut parser = serde_json::Deserializer::from_slice(text);
    let parsed = reader.deserialize(&mut parser).and_then(|value| parser.end().map(|()| value));
    parsed
        .map_err(|error| if error.is_data() { JsonError::Refused(error) } else { JsonError::NotJson(error) })
}

/// An upper estimate of the memory that parsing this takes.
pub fn parsed_size(text: &[u8]) -> usize {
    text.len() + memchr::memchr3_iter(b',', b'{', b'[', text).take(MAX_VALUES).count() * BYTES_PER_VALUE
}

/// As [`parsed_size`], for a value that is already parsed.
pub fn size_in_memory(value: &Value) -> usize {
    BYTES_PER_VALUE
        + match value {
            Value::String(text) => text.len(),
            Value::Array(items) => items.iter().map(size_in_memory).sum(),
            Value::Object(members) => {
                members.iter().map(|(key, value)| key.len() + size_in_memory(value)).sum()
            }
            _ => 0,
        }
}

/// The key as a case-insensitive parser compares it. Converting to upper case first maps `ſ` to `s`.
pub fn folded(key: &str) -> String {
    key.split('\0').next().unwrap_or_default().to_uppercase().to_lowercase()
}

/// A field of an object, under any key that a lenient parser would take for `name`.
pub fn field<'a>(object: &'a Value, name: &str) -> Option<&'a Value> {
    let fields = object.as_object()?;
    fields
        .get(name)
        .or_else(|| fields.iter().find(|(key, _)| folded(key) == folded(name)).map(|(_, value)| value))
}

/// One step of a JSON pointer, as a lenient parser would take it.
pub fn member<'a>(value: &'a Value, key: &str) -> Option<&'a Value> {
    match value {
        Value::Array(items) => items.get(key.parse::<usize>().ok()?),
        _ => field(value, key),
    }
}

/// The keys of a JSON pointer.
pub fn steps(pointer: &str) -> impl Iterator<Item = String> {
    pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~"))
}

/// The items of a list. Anything else has none.
pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// The items of a list, or else the value itself.
pub fn one_or_many(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// The same value with the keys of every object in order.
pub fn sorted(value: &Value) -> Value {
    let mut value = value.clone();
    value.sort_all_objects();
    value
}

/// One text for all the ways of writing a value.
pub fn canonical(value: &Value) -> String {
    sorted(value).to_string()
}

/// An object's entries with their values unparsed, repeated keys included.
pub struct Entries<'a>(Vec<(String, &'a RawValue)>);

impl<'a> Entries<'a> {
    /// The JSON text under each key that a lenient parser would take for `name`.
    pub fn all(&self, name: &str) -> impl Iterator<Item = &'a str> {
        let name = folded(name);
        self.0.iter().filter(move |(key, _)| *key == name).map(|(_, value)| value.get())
    }
}

impl<'de> serde::Deserialize<'de> for Entries<'de> {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Entries<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }
    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = entries.next_entry::<String, _>()? {
            if self.0.len() >= MAX_VALUES {
                return Err(de::Error::custom("it has too many keys"));
            }
            self.0.push((folded(&key), value));
        }
        Ok(self)
    }
}

#[derive(Clone, Copy)]
struct Bounded<'a> {
    count: &'a Cell<usize>,
    most: usize,
    /// Whether keys that some parser would merge are refused.
    is_strict: bool,
}

impl<'de> DeserializeSeed<'de> for Bounded<'_> {
    type Value = Value;
    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        if self.count.replace(self.count.get() + 1) >= self.most {
            return Err(de::Error::custom(format!("it holds more than {} JSON values", self.most)));
        }
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Bounded<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }
    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }
    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(value.into())
    }
    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(value.into())
    }
    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(value.into())
    }
    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(value.into())
    }
    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(value.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element_seed(self)? {
            list.push(item);
        }
        Ok(list.into())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let (mut map, mut seen) = (Map::new(), HashSet::new());
        while let Some(key) = entries.next_key::<String>()? {
            let key_text = || super::text::shorten(&key, 60).into_owned();
            if self.is_strict && key.contains('\0') {
                return Err(de::Error::custom(format!("the JSON key {:?} holds a NUL", key_text())));
            }
            if self.is_strict && !seen.insert(folded(&key)) {
                return Err(de::Error::custom(format!(
                    "the JSON key {:?} collides with another",
                    key_text()
                )));
            }
            map.insert(key, entries.next_value_seed(self)?);
        }
        Ok(map.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refuses_keys_that_some_parser_would_merge() {
        for text in [
            r#"{"a":1,"a":2}"#,
            r#"{"a":1,"\u0061":2}"#,
            r#"{"x":[{"name":1,"Name":2}]}"#,
            r#"{"params":1,"paramſ":2}"#,
            r#"{"kind":1,"\u212aind":2}"#,
            r#"{"a\u0000b":2}"#,
        ] {
            assert!(matches!(parse_unambiguous(text.as_bytes()), Err(JsonError::Refused(_))), "{text}");
        }
    }

    #[test]
    fn reads_ordinary_json_and_tells_other_text_apart() {
        let text = r#"{"a":[1,-2,0.5,null,true,"é"],"b":{"a":{}}}"#;
        assert_eq!(parse_unambiguous(text.as_bytes()).unwrap().to_string(), text);
        for text in ["a=1", "{} {}", &"[".repeat(100_000)] {
            assert!(matches!(parse_unambiguous(text.as_bytes()), Err(JsonError::NotJson(_))));
        }
    }
}
