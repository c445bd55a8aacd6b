//! `secret = { github_app = {..} }`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::{Endpoint, SecretSource};
use crate::config::values::List;

/// Neither list may be empty: GitHub would take that as all that the app has.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GithubApp {
    pub app_id: AppId,
    pub private_key: SecretSource,
    pub repositories: Repositories,
    #[serde(deserialize_with = "at_least_one")]
    pub permissions: BTreeMap<String, Access>,
    /// For GitHub Enterprise.
    pub api_url: Option<Endpoint>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected the app's number or its client id")]
pub enum AppId {
    Number(u64),
    Client(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum Access {
    Read,
    Write,
    Admin,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "List<String>")]
pub struct Repositories {
    pub owner: String,
    pub names: Vec<String>,
}

impl TryFrom<List<String>> for Repositories {
    type Error = &'static str;

    fn try_from(given: List<String>) -> Result<Self, Self::Error> {
        let is_name = |name: &str| {
            !name.trim_matches('.').is_empty()
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let read = || {
            let (owner, _) = given.first()?.split_once('/').filter(|(owner, _)| is_name(owner))?;
            let name_in = |full: &String| {
                let (its_owner, name) = full.split_once('/')?;
                (its_owner.eq_ignore_ascii_case(owner) && is_name(name)).then(|| name.to_owned())
            };
            Some(Self { owner: owner.to_owned(), names: given.iter().map(name_in).collect::<Option<_>>()? })
        };
        read().ok_or("`repositories` must list one owner's repositories by name, as in [\"acme/site\"]")
    }
}

fn at_least_one<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, Access>, D::Error> {
    Some(BTreeMap::deserialize(deserializer)?).filter(|permissions| !permissions.is_empty()).ok_or_else(
        || de::Error::custom("`permissions` must name at least one, as in { contents = \"read\" }"),
    )
}
