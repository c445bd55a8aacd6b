//! `[[price]]`: the user's own prices for a model.

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};

use super::card::{Card, Rates};

/// Anthropic's hour-long cache costs 1.6 times its short one, and OpenAI's 12-hour one twice.
const LONG_CACHE_FACTOR: f64 = 2.0;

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
    pub(super) fn check(&self) -> Result<(), String> {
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

    /// Replaces the token rates, and keeps the limits, tiers and fees of a model that is listed.
    pub(super) fn applied_to(&self, listed: Option<Card>) -> Card {
        let listed = listed.unwrap_or_else(|| Card::new(Vec::new()));
        let rates = Rates {
            input: self.input_per_mtok,
            output: self.output_per_mtok,
            cache_read: self.cache_read_per_mtok,
            cache_write: self.cache_write_per_mtok,
            cache_write_long: self.cache_write_per_mtok.map(|rate| rate * LONG_CACHE_FACTOR),
            ..Rates::default()
        };
        Card {
            bands: vec![rates],
            headroom: 1.0,
            context: self.context_tokens.or(listed.context),
            max_output: self.max_output_tokens.or(listed.max_output),
            overridden: true,
            ..listed
        }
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
