//! A rate card: one model's rates and limits, from whichever source.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;

use super::per_image::ImagePrices;
use crate::provider::usage::Tokens;

/// US dollars per million tokens, for prompts of more than `above` tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rates {
    pub above: u64,
    pub input: f64,
    pub output: f64,
    // Where one of these is absent, its tokens cost what plain ones do.
    pub cache_read: Option<f64>,
    pub cache_write: Option<f64>,
    pub cache_write_long: Option<f64>,
    pub audio_input: Option<f64>,
    pub audio_cache_read: Option<f64>,
    pub image_input: Option<f64>,
    pub audio_output: Option<f64>,
    pub image_output: Option<f64>,
}

/// What a service tier multiplies the input and the output rates by.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct Factors(pub f64, pub f64);

impl Factors {
    pub const STANDARD: Self = Self(1.0, 1.0);

    pub fn at_least_standard(self) -> Self {
        Self(self.0.max(1.0), self.1.max(1.0))
    }

    pub fn times(self, factor: f64) -> Self {
        Self(self.0 * factor, self.1 * factor)
    }
}

#[derive(Clone, Debug)]
pub struct Card {
    /// In rising order of `above`.
    pub bands: Vec<Rates>,
    pub tiers: BTreeMap<String, Factors>,
    pub regional: f64,
    /// Multiplies the worst case where the listed price is not the only one.
    pub headroom: f64,
    pub request_usd: f64,
    /// For speech and transcription models that do not bill by the token.
    pub character_usd: f64,
    pub second_usd: f64,
    /// Empty unless the model bills by the image.
    pub image_prices: ImagePrices,
    pub web_search_usd: Option<f64>,
    pub file_search_usd: Option<f64>,
    pub context: Option<u64>,
    /// Of all the provider's models: stands in for a context window that is not listed.
    pub widest_context: Option<u64>,
    pub max_output: Option<u64>,
    /// The output limit leaves out the model's reasoning.
    pub reasons_past_limit: bool,
    pub overridden: bool,
    /// The model is not listed, and these are the rates of its relatives.
    pub is_provisional: bool,
    /// The model has no price, and counts as nothing.
    pub is_unpriced: bool,
    /// What a price list or a `[[price]]` calls the model.
    pub listed_name: Option<Arc<str>>,
}

/// For a model too new to be in the table: every listed regional surcharge is 10%.
const USUAL_REGIONAL_FACTOR: f64 = 1.1;
/// OpenAI and Anthropic both halve their rates for a batch.
const BATCH_FACTORS: Factors = Factors(0.5, 0.5);

impl Card {
    pub fn new(bands: Vec<Rates>) -> Self {
        Self {
            bands,
            tiers: BTreeMap::new(),
            regional: USUAL_REGIONAL_FACTOR,
            headroom: 1.0,
            request_usd: 0.0,
            character_usd: 0.0,
            second_usd: 0.0,
            image_prices: &[],
            web_search_usd: None,
            file_search_usd: None,
            context: None,
            widest_context: None,
            max_output: None,
            reasons_past_limit: false,
            overridden: false,
            is_provisional: false,
            is_unpriced: false,
            listed_name: None,
        }
    }

    /// For hosts where a listed output limit is only a default.
    pub fn filling_its_context(self) -> Self {
        Self { max_output: self.max_output.max(self.context), ..self }
    }

    /// Every band that a prompt of at most this size can fall in.
    pub fn bands_within(&self, prompt: u64) -> impl Iterator<Item = &Rates> {
        self.bands.iter().filter(move |band| band.above < prompt.max(1))
    }

    /// A long prompt reprices the whole call.
    pub fn rates(&self, prompt: u64) -> Rates {
        self.bands_within(prompt).last().or(self.bands.first()).copied().unwrap_or_default()
    }

    pub fn is_free(&self) -> bool {
        self.character_usd + self.second_usd == 0.0
            && self.image_prices.is_empty()
            && self.bands.iter().all(|band| band.input == 0.0 && band.highest_output_rate() == 0.0)
    }

    pub fn tier(&self, name: &str) -> Option<Factors> {
        self.tiers.get(name).copied().or(match name {
            // OpenAI takes either name for one tier.
            "fast" => self.tiers.get("priority").copied(),
            "batch" => Some(BATCH_FACTORS),
            _ => None,
        })
    }

    pub fn usd(&self, tokens: &Tokens, factors: Factors) -> f64 {
        self.usd_for_requests(tokens, 1, factors)
    }

    /// Where `tokens` is a total, the mean prompt chooses the band.
    pub fn usd_for_requests(&self, tokens: &Tokens, requests: u64, factors: Factors) -> f64 {
        let (rates, Factors(input_factor, output_factor)) =
            (self.rates(tokens.prompt() / requests.max(1)), factors);
        let total = |classes: &[(u64, Option<f64>)], plain: f64| -> f64 {
            classes.iter().map(|(count, rate)| *count as f64 * rate.unwrap_or(plain)).sum()
        };
        let input = [
            (tokens.input, None),
            (tokens.cache_read, rates.cache_read),
            (tokens.cache_write, rates.cache_write),
            (tokens.cache_write_long, rates.cache_write_long.or(rates.cache_write)),
            (tokens.audio_input, rates.audio_input),
            (tokens.audio_cache_read, rates.audio_cache_read.or(rates.cache_read)),
            (tokens.image_input, rates.image_input),
        ];
        let output = [
            (tokens.output, None),
            (tokens.audio_output, rates.audio_output),
            (tokens.image_output, rates.image_output),
        ];
        (total(&input, rates.input) * input_factor + total(&output, rates.output) * output_factor) / 1e6
    }

    /// The plain rates, for a person.
    pub fn describe(&self) -> String {
        let Rates { input, output, image_output, .. } = self.rates(0);
        if input > 0.0 {
            let output = if output > 0.0 { output } else { image_output.unwrap_or(0.0) };
            format!("${input} per million input tokens and ${output} per million output tokens")
        } else if self.character_usd > 0.0 {
            format!("${:.2} per million characters", self.character_usd * 1e6)
        } else {
            format!("${:.4} a minute", self.second_usd * 60.0)
        }
    }
}

impl Rates {
    pub fn highest_output_rate(&self) -> f64 {
        [self.audio_output, self.image_output].into_iter().flatten().fold(self.output, f64::max)
    }
}
