//! Laying the user's own prices over a model's card.

use super::card::{Card, Rates};
use crate::config::price::PriceOverride;

/// Anthropic's hour-long cache costs 1.6 times its short one, and OpenAI's 12-hour one twice.
const LONG_CACHE_FACTOR: f64 = 2.0;

impl PriceOverride {
    /// Keeps whatever the entry leaves out. None if neither gives the plain rates.
    pub(super) fn applied_to(&self, known: Option<Card>) -> Option<Card> {
        let is_whole = self.has_plain_rates();
        let known = known.or_else(|| is_whole.then(|| Card::new(vec![Rates::default()])))?;
        let limited = Card {
            context: self.context_tokens.or(known.context),
            max_output: self.max_output_tokens.or(known.max_output),
            ..known
        };
        if self.rates().iter().all(Option::is_none) {
            return Some(limited);
        }
        let first = limited.rates(0);
        let bands: Vec<_> = limited.bands.iter().map(|band| self.applied_to_band(band, &first)).collect();
        let is_free = self.input_per_mtok == Some(0.0) && self.output_per_mtok == Some(0.0);
        let unit = |usd| if is_free { 0.0 } else { usd };
        Some(Card {
            bands,
            headroom: 1.0,
            character_usd: unit(limited.character_usd),
            second_usd: unit(limited.second_usd),
            image_prices: if is_free { &[] } else { limited.image_prices },
            overridden: true,
            is_provisional: limited.is_provisional && !is_whole,
            ..limited
        })
    }

    /// The entry's rates are for the `first` band. Every other rate keeps its ratio to those.
    fn applied_to_band(&self, band: &Rates, first: &Rates) -> Rates {
        let ratio = |rate: f64, base: f64| (base > 0.0).then(|| rate / base);
        let (input_step, output_step) =
            (ratio(band.input, first.input).unwrap_or(1.0), ratio(band.output, first.output).unwrap_or(1.0));
        let input = self.input_per_mtok.map_or(band.input, |rate| rate * input_step);
        let output = self.output_per_mtok.map_or(band.output, |rate| rate * output_step);
        let of_input = |rate: Option<f64>| Some(ratio(rate?, band.input)? * input);
        let of_output = |rate: Option<f64>| match self.output_per_mtok {
            Some(_) => Some(ratio(rate?, band.output)? * output),
            None => rate,
        };
        let own_write = self.cache_write_per_mtok.map(|rate| rate * input_step);
        let long_factor =
            band.cache_write_long.zip(band.cache_write).and_then(|(long, short)| ratio(long, short));
        Rates {
            above: band.above,
            input,
            output,
            cache_read: self.cache_read_per_mtok.map(|rate| rate * input_step).or(of_input(band.cache_read)),
            cache_write: own_write.or(of_input(band.cache_write)),
            cache_write_long: (own_write.map(|rate| rate * long_factor.unwrap_or(LONG_CACHE_FACTOR)))
                .or(of_input(band.cache_write_long)),
            audio_input: of_input(band.audio_input),
            audio_cache_read: of_input(band.audio_cache_read),
            image_input: of_input(band.image_input),
            audio_output: of_output(band.audio_output),
            image_output: of_output(band.image_output),
        }
    }
}
