//! `[[price]]`: the user's own prices for a model.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

/// Rates are in US dollars per million tokens. What is left out comes from the listed model, or from its relatives.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PriceOverride {
    /// The whole name, in any letter case.
    pub model: String,
    #[serde(default, deserialize_with = "optional_rate")]
    pub input_per_mtok: Option<f64>,
    #[serde(default, deserialize_with = "optional_rate")]
    pub output_per_mtok: Option<f64>,
    pub max_output_tokens: Option<u64>,
    #[serde(default, deserialize_with = "optional_rate")]
    pub cache_read_per_mtok: Option<f64>,
    #[serde(default, deserialize_with = "optional_rate")]
    pub cache_write_per_mtok: Option<f64>,
    pub context_tokens: Option<u64>,
}

/// What to do with a call to a model that no price list has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum UnlistedModels {
    /// Assume its relatives' price at its vendor, and no price at an internal address.
    #[default]
    Assume,
    Refuse,
}

impl PriceOverride {
    pub fn check(&self) -> Result<(), String> {
        let named = |why: &str| format!("the price of {:?}: {why}", self.model);
        let limits = [self.max_output_tokens, self.context_tokens];
        if self.model.is_empty() || limits.contains(&Some(0)) {
            return Err(named("`model` must not be empty, and token limits must be above zero"));
        } else if limits == [None; 2] && self.rates() == [None; 4] {
            return Err(named("it gives neither a rate nor a limit"));
        }
        self.rates()
            .into_iter()
            .flatten()
            .try_for_each(|rate| checked(rate).map(drop))
            .map_err(|why| named(&why))
    }

    pub fn rates(&self) -> [Option<f64>; 4] {
        [self.input_per_mtok, self.output_per_mtok, self.cache_read_per_mtok, self.cache_write_per_mtok]
    }

    pub fn has_plain_rates(&self) -> bool {
        self.input_per_mtok.is_some() && self.output_per_mtok.is_some()
    }
}

fn checked(rate: f64) -> Result<f64, String> {
    if rate.is_finite() && rate >= 0.0 {
        Ok(rate)
    } else {
        Err(format!("{rate} is not a price; give US dollars per million tokens, 0 or more"))
    }
}

fn optional_rate<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    Option::deserialize(deserializer)?.map(checked).transpose().map_err(de::Error::custom)
}
