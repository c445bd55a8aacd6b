//! `[[price]]`: the user's own prices for a model.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

/// Rates are in US dollars per million tokens.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PriceOverride {
    /// The whole name, in any letter case.
    pub model: String,
    #[serde(deserialize_with = "rate")]
    pub input_per_mtok: f64,
    #[serde(deserialize_with = "rate")]
    pub output_per_mtok: f64,
    pub max_output_tokens: Option<u64>,
    #[serde(default, deserialize_with = "optional_rate")]
    pub cache_read_per_mtok: Option<f64>,
    #[serde(default, deserialize_with = "optional_rate")]
    pub cache_write_per_mtok: Option<f64>,
    pub context_tokens: Option<u64>,
}

impl PriceOverride {
    pub fn check(&self) -> Result<(), String> {
        let named = |why: String| format!("the price of {:?}: {why}", self.model);
        if self.model.is_empty() || [self.max_output_tokens, self.context_tokens].contains(&Some(0)) {
            return Err(named("`model` must not be empty, and token limits must be above zero".to_owned()));
        }
        let rates = [
            Some(self.input_per_mtok),
            Some(self.output_per_mtok),
            self.cache_read_per_mtok,
            self.cache_write_per_mtok,
        ];
        rates.into_iter().flatten().try_for_each(|rate| checked(rate).map(drop)).map_err(named)
    }
}

fn checked(rate: f64) -> Result<f64, String> {
    if rate.is_finite() && rate >= 0.0 {
        Ok(rate)
    } else {
        Err(format!("{rate} is not a price; give US dollars per million tokens, 0 or more"))
    }
}

fn rate<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    checked(f64::deserialize(deserializer)?).map_err(de::Error::custom)
}

fn optional_rate<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<f64>, D::Error> {
    Option::deserialize(deserializer)?.map(checked).transpose().map_err(de::Error::custom)
}
