//! Labels: the names and values by which a user groups runs.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::redact;
use super::text::{is_unseen, shorten};

pub const MAX_LABELS: usize = 16;
const MAX_KEY: usize = 63;
const MAX_VALUE: usize = 200;

/// One `KEY=VALUE`.
#[derive(Clone, Debug)]
pub struct Label {
    pub key: String,
    pub value: String,
}

impl Label {
    fn new(key: String, value: String) -> Result<Self, String> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-./".contains(c);
        if key.is_empty() || key.len() > MAX_KEY || !key.chars().all(is_plain) {
            let key = shorten(&key, MAX_KEY);
            return Err(format!(
                "a label's key has 1 to {MAX_KEY} letters, digits and `_-./`, unlike {key:?}"
            ));
        }
        if value.is_empty() || value.chars().count() > MAX_VALUE || value.contains(is_unseen) {
            return Err(format!(
                "the value of the label {key} must have 1 to {MAX_VALUE} visible characters"
            ));
        }
        Ok(Self { key, value })
    }
}

impl FromStr for Label {
    type Err = String;
    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = text.split_once('=').ok_or("a label is KEY=VALUE, such as team=search")?;
        Self::new(key.into(), value.into())
    }
}

/// Few enough, and each well formed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Labels(BTreeMap<String, String>);

impl Labels {
    /// A key may be repeated only with the same value.
    pub fn new(labels: impl IntoIterator<Item = Label>) -> Result<Self, String> {
        let mut all = BTreeMap::new();
        for Label { key, value } in labels {
            if let Some(first) = all.get(&key).filter(|first| **first != value) {
                return Err(format!("the label {key} is already {first:?}"));
            }
            all.insert(key, value);
        }
        if all.len() > MAX_LABELS {
            return Err(format!("a run can have at most {MAX_LABELS} labels"));
        }
        Ok(Self(all))
    }

    /// A child's labels. It may add to its parent's, and not change them.
    pub fn added_to(self, parents: BTreeMap<String, String>) -> Result<Self, String> {
        Self::new(parents.into_iter().chain(self.0).map(|(key, value)| Label { key, value }))
    }

    pub fn masked(&self) -> BTreeMap<String, String> {
        self.0.iter().map(|(key, value)| (key.clone(), redact::text(value).into_owned())).collect()
    }
}

impl TryFrom<BTreeMap<String, String>> for Labels {
    type Error = String;
    fn try_from(given: BTreeMap<String, String>) -> Result<Self, String> {
        let labels = given.into_iter().map(|(key, value)| Label::new(key, value));
        Self::new(labels.collect::<Result<Vec<_>, _>>()?)
    }
}

impl Deref for Labels {
    type Target = BTreeMap<String, String>;
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}
