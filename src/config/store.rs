//! `[store]`.

use std::fmt;

use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::credential::SecretSource;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Store {
    /// Left out for SQLite.
    pub url: Option<DatabaseUrl>,
    pub key: Option<SecretSource>,
    /// What `tollgate store rotate-key` makes the key.
    pub next_key: Option<SecretSource>,
}

impl Store {
    pub fn secrets(&self) -> impl Iterator<Item = &SecretSource> {
        let url = if let Some(DatabaseUrl::Secret(source)) = &self.url { Some(source) } else { None };
        self.key.iter().chain(&self.next_key).chain(url)
    }

    pub(super) fn secrets_mut(&mut self) -> impl Iterator<Item = &mut SecretSource> {
        let url = if let Some(DatabaseUrl::Secret(source)) = &mut self.url { Some(source) } else { None };
        self.key.iter_mut().chain(&mut self.next_key).chain(url)
    }

    pub(super) fn checked<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Self::deserialize(deserializer)? {
            Self { url: Some(_), key: None, .. } => Err(de::Error::custom(
                "`store.url` needs `store.key`, which every replica shares; make one with: openssl rand -hex 32",
            )),
            Self { next_key: Some(_), key: None, .. } => Err(de::Error::custom(
                "`store.next_key` needs `store.key`; with neither, `tollgate store rotate-key` makes the new key itself",
            )),
            store => Ok(store),
        }
    }
}

/// It may hold a password, so it is never shown.
#[derive(Clone, PartialEq)]
pub enum DatabaseUrl {
    Written(String),
    Secret(SecretSource),
}

impl fmt::Debug for DatabaseUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("postgres://..")
    }
}

impl<'de> Deserialize<'de> for DatabaseUrl {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(TextOrSource)
    }
}

struct TextOrSource;

impl<'de> Visitor<'de> for TextOrSource {
    type Value = DatabaseUrl;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a postgres:// URL, or a source such as { env = \"DATABASE_URL\" }")
    }
    fn visit_str<E: de::Error>(self, text: &str) -> Result<DatabaseUrl, E> {
        Ok(DatabaseUrl::Written(text.trim().to_owned()))
    }
    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<DatabaseUrl, A::Error> {
        SecretSource::deserialize(MapAccessDeserializer::new(map)).map(DatabaseUrl::Secret)
    }
}
