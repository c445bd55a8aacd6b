//! Reads JSON one level at a time, without building a tree, and refuses keys that two parsers could
//! read differently.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::base::json::parse_lenient;

/// For the objects that make up an API's own structure. Schemas and arguments are never opened.
const MAX_MEMBERS: usize = 256;
/// For model names, ids, types and tiers, which end up in messages, records and cache keys.
const MAX_NAME_BYTES: usize = 2048;

pub type Parsed<T> = Result<T, String>;

#[derive(serde::Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// An object whose values are still text. A null reads as absent.
#[derive(Debug, Default)]
pub struct Object<'a> {
    members: Vec<(Cow<'a, str>, &'a RawValue)>,
    /// The [`initial`] of each key. Most names that are asked for are absent, and this shows it at once.
    initials: u32,
    /// Google's APIs take `max_output_tokens` for `maxOutputTokens`, and the reverse.
    either_case: bool,
}

impl<'a> Object<'a> {
    pub fn parse(json: &'a [u8]) -> Parsed<Self> {
        serde_json::from_slice(json).map_err(|error| format!("expected a JSON object: {error}"))
    }

    pub fn of(raw: &'a RawValue) -> Parsed<Self> {
        serde_json::from_str(raw.get()).map_err(|error| format!("expected a JSON object: {error}"))
    }

    pub fn in_either_case(self, either_case: bool) -> Self {
        Self { either_case, ..self }
    }

    pub fn members(&self) -> impl Iterator<Item = (&str, &'a RawValue)> {
        self.members
            .iter()
            .map(|(key, value)| (key.as_ref(), *value))
            .filter(|(_, value)| value.get() != "null")
    }

    pub fn get(&self, name: &str) -> Parsed<Option<&'a RawValue>> {
        if self.initials & initial(name) == 0 {
            return Ok(None);
        }
        let mut alike = self.members.iter().filter(|(key, _)| looks_like(key, name));
        let Some((key, value)) = alike.next() else { return Ok(None) };
        if alike.next().is_some() {
            return Err(format!("`{name}` is given more than once"));
        }
        if key != name && !(self.either_case && snake_case(key) == snake_case(name)) {
            return Err(format!("`{name}` is spelt in a way that only some servers would read"));
        }
        Ok(Some(*value).filter(|value| value.get() != "null"))
    }

    /// Present, and not just `false` or an empty list.
    pub fn has(&self, name: &str) -> Parsed<bool> {
        Ok(self.get(name)?.is_some_and(|value| !matches!(value.get(), "false" | "[]")))
    }

    /// The first of `names` that the object has.
    pub fn first_of<'n>(&self, names: &[&'n str]) -> Parsed<Option<&'n str>> {
        for name in names {
            if self.has(name)? {
                return Ok(Some(name));
            }
        }
        Ok(None)
    }

    /// An absent object reads as an empty one.
    pub fn object(&self, name: &str) -> Parsed<Self> {
        let object = self.get(name)?.map(Self::of).transpose().map_err(|why| format!("`{name}`: {why}"))?;
        Ok(object.unwrap_or_default().in_either_case(self.either_case))
    }

    pub fn name(&self, name: &str) -> Parsed<Option<Cow<'a, str>>> {
        let Some(raw) = self.get(name)? else { return Ok(None) };
        match serde_json::from_str(raw.get()) {
            Ok(Text(text)) if text.len() <= MAX_NAME_BYTES => Ok(Some(text)),
            _ => Err(format!("`{name}` must be a string of at most {MAX_NAME_BYTES} bytes")),
        }
    }

    pub fn flag(&self, name: &str) -> Parsed<bool> {
        match self.get(name)?.map(RawValue::get) {
            Some("true") => Ok(true),
            Some("false") | None => Ok(false),
            Some(_) => Err(format!("`{name}` must be true or false")),
        }
    }

    /// A negative number, which servers take for "no limit", reads as absent.
    pub fn count(&self, name: &str) -> Parsed<Option<u64>> {
        let Some(raw) = self.get(name)? else { return Ok(None) };
        match raw.get().parse::<f64>() {
            // A server might overflow on a number beyond 32 bits.
            Ok(number) if number.fract() == 0.0 && number.abs() <= f64::from(i32::MAX) => {
                Ok((number >= 0.0).then_some(number as u64))
            }
            _ => Err(format!("`{name}` must be a whole number no greater than {}", i32::MAX)),
        }
    }

    /// Visits each object of a list, or a lone object. Other values are plain text or numbers.
    pub fn each(&self, name: &str, mut visit: impl FnMut(&Self) -> Parsed<()>) -> Parsed<()> {
        let Some(raw) = self.get(name)? else { return Ok(()) };
        each_item(raw, |item| match item.get().as_bytes().first() {
            Some(b'{') => visit(&Self::of(item)?.in_either_case(self.either_case)),
            Some(b'[') => Err(format!("`{name}` must not hold a list within a list")),
            _ => Ok(()),
        })
    }

    /// Lenient, for replies: an unreadable value counts as absent.
    pub fn text(&self, name: &str) -> Option<String> {
        self.name(name).ok().flatten().filter(|text| !text.is_empty()).map(Cow::into_owned)
    }

    /// For the small parts of replies. Null if absent.
    pub fn tree(&self, name: &str) -> Value {
        self.get(name)
            .ok()
            .flatten()
            .and_then(|raw| parse_lenient(raw.get().as_bytes()).ok())
            .unwrap_or_default()
    }

    /// This object with `value`, which is JSON, at `path`. Other values keep their bytes.
    pub fn with(&self, path: &[&str], value: &str) -> Parsed<String> {
        let Some((name, deeper)) = path.split_first() else { return Ok(value.to_owned()) };
        let value =
            if deeper.is_empty() { value.to_owned() } else { self.object(name)?.with(deeper, value)? };
        let kept = self
            .members
            .iter()
            .map(|(key, raw)| (key.as_ref(), if looks_like(key, name) { value.as_str() } else { raw.get() }));
        let is_new = !self.members.iter().any(|(key, _)| looks_like(key, name));
        Ok(write_object(kept.chain(is_new.then_some((*name, value.as_str())))))
    }

    /// An object of just these members.
    pub fn only(&self, names: &[&str]) -> String {
        let wanted = self.members().filter(|(key, _)| names.iter().any(|name| looks_like(key, name)));
        write_object(wanted.map(|(key, raw)| (key, raw.get())))
    }
}

/// Visits the items of a list without collecting them, or else the value itself.
pub fn each_item<'a>(raw: &'a RawValue, mut visit: impl FnMut(&'a RawValue) -> Parsed<()>) -> Parsed<()> {
    if !raw.get().starts_with('[') {
        return visit(raw);
    }
    let mut refusal = None;
    let items = Items(|item| visit(item).map_err(|why| refusal = Some(why)).is_ok());
    let read = serde_json::Deserializer::from_str(raw.get()).deserialize_seq(items);
    refusal.map_or_else(|| read.map_err(|error| error.to_string()), Err)
}

/// Equal but for case, `_` and `-`. Go's decoder also folds the Kelvin sign and the long s.
pub fn looks_like(key: &str, name: &str) -> bool {
    fn fold(text: &str) -> impl Iterator<Item = char> {
        text.chars().filter(|letter| !matches!(letter, '_' | '-')).map(|letter| match letter {
            '\u{212a}' => 'k',
            '\u{17f}' => 's',
            other => other.to_ascii_lowercase(),
        })
    }
    // Nearly all keys differ in their first or last letter.
    let differ = |own: Option<u8>, wanted: Option<u8>| letter_bit(own) & letter_bit(wanted) == 0;
    if differ(key.bytes().next(), name.bytes().next()) || differ(key.bytes().last(), name.bytes().last()) {
        return false;
    }
    key == name || fold(key).eq(fold(name))
}

fn initial(key: &str) -> u32 {
    letter_bit(key.bytes().next())
}

/// A bit for each letter, in either case. Anything else may stand for any letter.
fn letter_bit(byte: Option<u8>) -> u32 {
    byte.filter(u8::is_ascii_alphabetic).map_or(u32::MAX, |letter| 1 << (letter & 31))
}

fn snake_case(name: &str) -> String {
    let letters = name.chars().map(|c| [c.is_ascii_uppercase().then_some('_'), Some(c.to_ascii_lowercase())]);
    letters.flatten().flatten().collect()
}

fn write_object<'a>(members: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let mut json = String::from("{");
    for (key, value) in members {
        let comma = if json.len() > 1 { "," } else { "" };
        json.extend([comma, &Value::from(key).to_string(), ":", value]);
    }
    json + "}"
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // Asking for a map would make serde quote a stray string, however long, in its error.
        deserializer.deserialize_any(Members)
    }
}

struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Object<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_str<E: de::Error>(self, _: &str) -> Result<Self::Value, E> {
        Err(E::custom("found a string"))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::with_capacity(8);
        while let Some((Text(key), value)) = map.next_entry()? {
            if members.len() == MAX_MEMBERS || key.len() > MAX_NAME_BYTES {
                return Err(de::Error::custom("too many keys, or too long a key"));
            }
            members.push((key, value));
        }
        let initials = members.iter().fold(0, |all, (key, _)| all | initial(key));
        Ok(Object { members, initials, either_case: false })
    }
}

/// Calls its function on each item until that returns false.
struct Items<F>(F);

impl<'de, F: FnMut(&'de RawValue) -> bool> Visitor<'de> for Items<F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<(), A::Error> {
        while list.next_element()?.is_some_and(&mut self.0) {}
        Ok(())
    }
}
