//! `[[budget]]`: what all the runs of an owner or of a profile may spend in a day or a month.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de};

use super::values::List;
use crate::base::money::Money;
use crate::matcher::pattern::NamePattern;

/// One with no amount exempts those whom it names from the later ones.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Budget {
    #[serde(default, deserialize_with = "in_lower_case")]
    #[schemars(with = "List<NamePattern>")]
    owner: Vec<NamePattern>,
    #[serde(default)]
    profile: List<NamePattern>,
    pub daily_usd: Option<Money>,
    pub monthly_usd: Option<Money>,
}

/// A capital letter in an email address must not free its owner of a budget.
fn in_lower_case<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<NamePattern>, D::Error> {
    let names = List::<String>::deserialize(deserializer)?;
    if names.iter().any(|name| name.starts_with("group:")) {
        return Err(de::Error::custom(
            "a run knows its owner's name and not their groups; use names, or a profile",
        ));
    }
    names.iter().map(|name| name.to_lowercase().parse().map_err(de::Error::custom)).collect()
}

impl Budget {
    pub fn is_for_owner(&self, owner: &str) -> bool {
        self.owner.iter().any(|pattern| pattern.matches(&owner.to_lowercase()))
    }

    /// Those whom it names without a `*`, in lower case.
    pub fn named_owners(&self) -> impl Iterator<Item = &str> {
        self.owner.iter().map(NamePattern::text).filter(|name| !name.contains('*'))
    }

    pub fn is_for_profile(&self, profile: &str) -> bool {
        self.profile.iter().any(|pattern| pattern.matches(profile))
    }

    pub(super) fn validate(&self, profiles: &[&String]) -> Result<(), &'static str> {
        if self.owner.is_empty() == self.profile.is_empty() {
            Err("a budget is for either an `owner` or a `profile`")
        } else if !self.profile.iter().all(|pattern| profiles.iter().any(|name| pattern.matches(name))) {
            Err("this budget names a profile that the config does not have")
        } else {
            Ok(())
        }
    }
}
