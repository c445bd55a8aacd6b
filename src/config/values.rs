//! Values as people type them in a config file.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Deref;
use std::str::FromStr;
use std::time::Duration;

use serde::de::{self, IntoDeserializer, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::matcher::condition::Condition;
use crate::matcher::pattern::{HostPattern, NamePattern, PathPattern};
use crate::matcher::scope::MethodName;

/// Reads a type from a TOML string through its `FromStr`, so that errors carry the line.
macro_rules! from_text {
    ($name:ty => $written:ty) => {
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.trim().parse().map_err(serde::de::Error::custom)
            }
        }
        $crate::config::schema::written_as!($name => $written);
    };
    ($($name:ty),*) => {$($crate::config::values::from_text!($name => String);)*};
}
pub(super) use from_text;

from_text!(Verdict => super::schema::VerdictWord);
from_text!(Listen, Header, MethodName, HostPattern, PathPattern, NamePattern, Condition);

/// A list, for which one string will do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Deref for List<T> {
    type Target = [T];
    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(OneOrMany(PhantomData))
    }
}

struct OneOrMany<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for OneOrMany<T> {
    type Value = List<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a string or a list of strings")
    }
    fn visit_str<E: de::Error>(self, text: &str) -> Result<List<T>, E> {
        T::deserialize(text.into_deserializer()).map(|one| List(vec![one]))
    }
    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<List<T>, A::Error> {
        Vec::deserialize(de::value::SeqAccessDeserializer::new(items)).map(List)
    }
}

/// Ordered from the most lenient to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Allow,
    Ask,
    Deny,
}

impl Verdict {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Ask => "ask",
            Self::Deny => "deny",
        }
    }
}

impl FromStr for Verdict {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let found =
            [Self::Allow, Self::Ask, Self::Deny].into_iter().find(|v| text.eq_ignore_ascii_case(v.as_str()));
        found.ok_or_else(|| format!("expected \"allow\", \"ask\" or \"deny\", not {text:?}"))
    }
}

/// A length of time such as `90s` or `1h30m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span(pub Duration);

impl Span {
    const LONGEST: Duration = Duration::from_secs(10 * 366 * 24 * 3600);

    pub const fn minutes(minutes: u64) -> Self {
        Self(Duration::from_secs(minutes * 60))
    }
}

impl Serialize for Span {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}ns", self.0.as_nanos()))
    }
}

/// A bare number gets the same advice as a text with no unit.
impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match serde_json::Value::deserialize(deserializer)? {
            serde_json::Value::String(text) => text,
            other => other.to_string(),
        };
        text.trim().parse().map_err(de::Error::custom)
    }
}

impl FromStr for Span {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        // In lower case, or `15M` would be read as fifteen months.
        match humantime::parse_duration(&text.to_lowercase()) {
            Ok(span) if span.is_zero() || span > Self::LONGEST => {
                Err(format!("{text:?} must be more than zero and at most ten years"))
            }
            Ok(span) => Ok(Self(span)),
            Err(_) => Err(format!("{text:?} is not a length of time; write it like 30s, 15m or 1h30m")),
        }
    }
}

/// An address and port to listen on or to dial.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listen(pub std::net::SocketAddr);

impl FromStr for Listen {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let address = text.to_lowercase().trim_start_matches("http://").replace("localhost:", "127.0.0.1:");
        let parsed = address.trim_end_matches('/').parse().map(Self);
        parsed.map_err(|_| format!("{text:?} is not an address and port, such as 127.0.0.1:8899"))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Header(pub http::HeaderName);

impl FromStr for Header {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self).map_err(|_| format!("{text:?} is not a header name"))
    }
}
