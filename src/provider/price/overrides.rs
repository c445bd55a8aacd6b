//! Laying the user's own prices over a model's card.

use super::card::{Card, Rates};
use crate::config::price::PriceOverride;

/// Anthropic's hour-long cache costs 1.6 times its short one, and OpenAI's 12-hour one twice.
const LONG_CACHE_FACTOR: f64 = 2.0;

impl PriceOverride {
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
