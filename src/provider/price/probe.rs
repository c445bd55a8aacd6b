//! Reads a model's rates out of genai-prices. The crate prices usage but does not show its rates,
//! which a worst case needs, so they are found by pricing one class of token at a time.

use std::time::SystemTime;

use genai_prices::{Calculator, PriceCalculation, PriceRequest, Usage};

use super::card::{Card, Factors, Rates};

/// Beyond any context window.
const LONGEST_PROMPT: u64 = 1 << 24;
const MAX_BANDS: usize = 8;
const TIERS: &[&str] = &["flex", "priority", "fast", "ultrafast"];

pub struct Probe<'a> {
    calculator: &'a Calculator,
    model: &'a str,
    time: SystemTime,
    pub provider_id: String,
    pub model_id: String,
}

impl<'a> Probe<'a> {
    pub fn find(
        calculator: &'a Calculator,
        provider: Option<&str>,
        model: &'a str,
        time: SystemTime,
    ) -> Option<Self> {
        let nothing = Usage::new();
        let mut request = PriceRequest::new(model, &nothing).with_timestamp(time);
        request.provider_id = provider;
        let PriceCalculation { provider_id, model_id, .. } = calculator.calculate(&request).ok()?;
        Some(Self { calculator, model, time, provider_id, model_id })
    }

    /// None for a model that is listed with no token prices, which does not make it free.
    pub fn card(&self) -> Option<Card> {
        let mut card = Card::new(self.bands()?);
        if card.is_free() && !self.model.ends_with(":free") {
            return None;
        }
        let standard = self.plain_rates(1, None)?;
        for tier in TIERS {
            let rates = self.plain_rates(1, Some(tier))?;
            if rates != standard && standard.0 > 0.0 && standard.1 > 0.0 {
                card.tiers.insert((*tier).to_owned(), Factors(rates.0 / standard.0, rates.1 / standard.1));
            }
        }
        card.request_usd = self.price(&[], None)?.total_price;
        let fee = |unit| {
            Some(self.price(&[(unit, 1)], None)?.total_price - card.request_usd).filter(|fee| *fee > 0.0)
        };
        (card.web_search_usd, card.file_search_usd) = (fee("web_searches"), fee("storage_searches"));
        card.context = self.context();
        card.widest_context = self.widest_context();
        Some(card)
    }

    /// Bisects for each prompt size at which the rates change.
    fn bands(&self) -> Option<Vec<Rates>> {
        let top = self.plain_rates(LONGEST_PROMPT, None)?;
        let (mut bands, mut above) = (Vec::new(), 0);
        while bands.len() < MAX_BANDS {
            let band = self.band(above)?;
            bands.push(band);
            if (band.input, band.output) == top {
                return Some(bands);
            }
            let mut changed = LONGEST_PROMPT;
            while changed - above > 1 {
                let middle = above.midpoint(changed);
                if self.plain_rates(middle, None)? == (band.input, band.output) {
                    above = middle;
                } else {
                    changed = middle;
                }
            }
        }
        None
    }

    fn band(&self, above: u64) -> Option<Rates> {
        let prompt = above + 1;
        let (input, output) = self.plain_rates(prompt, None)?;
        // Usage is nested: a token counts in its own class and in every class that contains it.
        let input_rate = |classes: &[&'static str]| {
            let usage: Vec<_> =
                ["input_tokens"].iter().chain(classes).map(|class| (*class, prompt)).collect();
            Some(per_million(self.price(&usage, None)?.input_price, prompt)).filter(|rate| *rate != input)
        };
        let output_rate = |class| {
            let price = self.price(&[("input_tokens", prompt), ("output_tokens", 1), (class, 1)], None)?;
            Some(per_million(price.output_price, 1)).filter(|rate| *rate != output)
        };
        let cache_write = input_rate(&["cache_write_tokens"]);
        Some(Rates {
            above,
            input,
            output,
            cache_read: input_rate(&["cache_read_tokens"]),
            // A rate under the input's is a storage fee, paid on top of it.
            cache_write: cache_write.map(|rate| if rate < input { rate + input } else { rate }),
            cache_write_long: input_rate(&["cache_write_tokens", "cache_write_1h_tokens"])
                .filter(|rate| Some(*rate) != cache_write),
            audio_input: input_rate(&["input_audio_tokens"]),
            audio_cache_read: input_rate(&[
                "input_audio_tokens",
                "cache_read_tokens",
                "cache_audio_read_tokens",
            ]),
            audio_output: output_rate("output_audio_tokens"),
            image_output: output_rate("output_image_tokens")
                .into_iter()
                .chain(output_rate("output_video_tokens"))
                .reduce(f64::max),
        })
    }

    fn plain_rates(&self, prompt: u64, tier: Option<&str>) -> Option<(f64, f64)> {
        let price = self.price(&[("input_tokens", prompt), ("output_tokens", 1)], tier)?;
        Some((per_million(price.input_price, prompt), per_million(price.output_price, 1)))
    }

    fn price(&self, usage: &[(&'static str, u64)], tier: Option<&str>) -> Option<PriceCalculation> {
        let usage: Usage = usage.iter().map(|(class, count)| (*class, *count as f64)).collect();
        let mut request = PriceRequest::new(self.model, &usage)
            .with_provider_id(&self.provider_id)
            .with_timestamp(self.time);
        request
            .price_context
            .extend(tier.into_iter().flat_map(|tier| [("service_tier", tier), ("speed", tier)]));
        self.calculator.calculate(&request).ok()
    }

    fn widest_context(&self) -> Option<u64> {
        let provider = self.calculator.providers().find(|provider| provider.id() == self.provider_id)?;
        provider.models().filter_map(|model| model.context_window()).max()
    }

    fn context(&self) -> Option<u64> {
        // A reseller's match may be one of the vendor's models.
        [self.provider_id.as_str(), "openai", "anthropic"].into_iter().find_map(|id| {
            let provider = self.calculator.providers().find(|provider| provider.id() == id)?;
            provider.models().find(|model| model.id() == self.model_id)?.context_window()
        })
    }
}

/// Rounded, so that equal rates compare equal whatever the count that they were found with.
fn per_million(usd: f64, tokens: u64) -> f64 {
    (usd / tokens as f64 * 1e15).round() / 1e9
}
