//! A genai-prices data file. The crate of that name matches model names, but hides the rates that a worst case
//! needs. So the rates are read from the data here, and the crate is given only the names.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{SystemTime, UNIX_EPOCH};

use genai_prices::{Calculator, PriceRequest, Usage};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::card::{Card, Factors, Rates};

const SERVICE_TIERS: &[&str] = &["flex", "priority", "fast", "ultrafast"];
const SECONDS_PER_DAY: i64 = 86_400;

#[derive(Debug)]
pub struct PriceList {
    providers: Vec<Provider>,
    matcher: Calculator,
}

/// Serialises to what the matcher needs.
#[derive(Debug, Deserialize, Serialize)]
struct Provider {
    id: String,
    name: String,
    api_pattern: String,
    model_match: Option<Box<RawValue>>,
    provider_match: Option<Box<RawValue>>,
    fallback_model_providers: Option<Vec<String>>,
    #[serde(default)]
    models: Vec<Model>,
}

/// Prices stay as text until they are needed, since a process uses few of the thousands of models.
#[derive(Debug, Deserialize, Serialize)]
struct Model {
    #[serde(skip_serializing)]
    id: String,
    /// The id that the matcher knows. It includes the provider, because a reseller falls back on a vendor's
    /// models, and both may list one id at different prices.
    #[serde(rename(serialize = "id"), skip_deserializing)]
    unique_id: String,
    r#match: Box<RawValue>,
    #[serde(skip_serializing)]
    context_window: Option<u64>,
    #[serde(skip_serializing)]
    prices: Option<Box<RawValue>>,
    #[serde(skip_serializing)]
    price_variants: Option<Box<RawValue>>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Schedule {
    Fixed(PriceSet),
    /// The last one in force applies.
    Changing(Vec<Conditional>),
}

#[derive(Deserialize)]
struct Conditional {
    constraint: Option<Constraint>,
    /// In a variant: the request options, such as a service tier, that select it.
    #[serde(default)]
    when: BTreeMap<String, String>,
    prices: PriceSet,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Constraint {
    Since { start_date: String },
    Daily { start_time: String, end_time: String },
}

/// By unit, such as `input_mtok`.
#[derive(Default, Deserialize)]
struct PriceSet(BTreeMap<String, Option<Price>>);

#[derive(Deserialize)]
#[serde(untagged)]
enum Price {
    Flat(f64),
    ByPromptSize { base: f64, tiers: Vec<Step> },
}

/// The price for prompts of more than `start` tokens.
#[derive(Deserialize)]
struct Step {
    start: u64,
    price: f64,
}

/// The entry that a model name matched.
pub struct Listing<'a> {
    list: &'a PriceList,
    provider: &'a Provider,
    model: &'a Model,
    /// The model is a vendor's, and `provider` only falls back on it.
    is_resold: bool,
    is_named_free: bool,
}

impl PriceList {
    /// For a file that the user names. The crate checks all of it, so that a bad price is reported at once.
    pub fn checked(data: &[u8]) -> anyhow::Result<Self> {
        Calculator::from_json(data)?;
        Self::parse(data)
    }

    pub fn parse(data: &[u8]) -> anyhow::Result<Self> {
        let mut providers: Vec<Provider> = serde_json::from_slice(data)?;
        for (index, provider) in providers.iter_mut().enumerate() {
            provider.models.iter_mut().for_each(|model| model.unique_id = format!("{index}/{}", model.id));
        }
        let matcher = Calculator::from_json(serde_json::to_vec(&providers)?)?;
        Ok(Self { providers, matcher })
    }

    /// With no provider, the model's name selects one.
    pub fn find(&self, provider: Option<&str>, name: &str) -> Option<Listing<'_>> {
        let usage = Usage::new();
        let mut request = PriceRequest::new(name, &usage);
        request.provider_id = provider;
        let matched = self.matcher.calculate(&request).ok()?;
        let (owner, model) = self.providers.iter().find_map(|owner| {
            Some((owner, owner.models.iter().find(|model| model.unique_id == matched.model_id)?))
        })?;
        let provider = self.provider(&matched.provider_id)?;
        let (is_resold, is_named_free) = (owner.id != provider.id, name.ends_with(":free"));
        Some(Listing { list: self, provider, model, is_resold, is_named_free })
    }

    pub fn count_models(&self) -> usize {
        self.providers.iter().map(|provider| provider.models.len()).sum()
    }

    fn provider(&self, id: &str) -> Option<&Provider> {
        self.providers.iter().find(|provider| provider.id == id)
    }
}

impl Listing<'_> {
    pub fn provider_id(&self) -> &str {
        &self.provider.id
    }

    pub fn model_id(&self) -> &str {
        &self.model.id
    }

    /// None for a model that is listed with no token prices, which does not make it free.
    pub fn card(&self, time: SystemTime) -> Option<Card> {
        let prices = match decode(self.model.prices.as_deref())? {
            None => PriceSet::default(),
            Some(Schedule::Fixed(prices)) => prices,
            Some(Schedule::Changing(all)) => all.into_iter().rfind(|one| one.is_in_force(time))?.prices,
        };
        let fee = |unit| prices.rate(unit, 0).map(|per_thousand| per_thousand / 1e3).filter(|usd| *usd > 0.0);
        let card = Card {
            tiers: self.service_tiers(&prices, time)?,
            request_usd: fee("requests_kcount").unwrap_or(0.0),
            web_search_usd: fee("web_searches_kcount"),
            file_search_usd: fee("storage_searches_kcount"),
            context: self.context(),
            widest_context: self.provider.models.iter().filter_map(|model| model.context_window).max(),
            ..Card::new(prices.bands())
        };
        (!card.is_free() || self.is_named_free).then_some(card)
    }

    /// What each tier multiplies the standard rates by. A vendor's tiers do not apply at a reseller.
    fn service_tiers(&self, standard: &PriceSet, time: SystemTime) -> Option<BTreeMap<String, Factors>> {
        let variants = self.model.price_variants.as_deref().filter(|_| !self.is_resold);
        let variants: Vec<Conditional> = decode(variants)?.unwrap_or_default();
        let factors_of = |tier: &str| {
            let factor = |unit| {
                let standard = standard.rate(unit, 0).filter(|rate| *rate > 0.0)?;
                let mut selected = variants.iter().filter(|one| one.is_for(tier) && one.is_in_force(time));
                Some(selected.find_map(|one| one.prices.rate(unit, 0)).unwrap_or(standard) / standard)
            };
            let factors = Factors(factor("input_mtok")?, factor("output_mtok")?);
            (factors != Factors::STANDARD).then(|| (tier.to_owned(), factors))
        };
        Some(SERVICE_TIERS.iter().copied().filter_map(factors_of).collect())
    }

    /// Resellers often leave out the context window, which the vendor lists under the same id.
    fn context(&self) -> Option<u64> {
        [self.provider_id(), "openai", "anthropic"].into_iter().find_map(|id| {
            self.list.provider(id)?.models.iter().find(|model| model.id == self.model.id)?.context_window
        })
    }
}

/// None if the field is malformed, and `Some(None)` if it is absent.
fn decode<T: DeserializeOwned>(field: Option<&RawValue>) -> Option<Option<T>> {
    serde_json::from_str(field.map_or("null", RawValue::get)).ok()
}

impl PriceSet {
    /// The price of `unit` in prompts of just over `above` tokens.
    fn rate(&self, unit: &str, above: u64) -> Option<f64> {
        let rate = match self.0.get(unit)?.as_ref()? {
            Price::Flat(rate) => *rate,
            Price::ByPromptSize { base, tiers } => {
                let reached = tiers.iter().filter(|step| step.start <= above);
                reached.max_by_key(|step| step.start).map_or(*base, |step| step.price)
            }
        };
        // The data has rounding noise, as in 0.30000000000000004.
        Some((rate * 1e9).round() / 1e9)
    }

    /// One band for each prompt size at which a price changes.
    fn bands(&self) -> Vec<Rates> {
        let steps = self.0.values().flat_map(|price| match price {
            Some(Price::ByPromptSize { tiers, .. }) => tiers.as_slice(),
            _ => &[],
        });
        let starts: BTreeSet<u64> = steps.map(|step| step.start).chain([0]).collect();
        let mut bands: Vec<_> = starts.into_iter().map(|above| self.band(above)).collect();
        bands.dedup_by_key(|band| Rates { above: 0, ..*band });
        bands
    }

    /// A rate that equals the plain one is left out.
    fn band(&self, above: u64) -> Rates {
        let rate = |unit: &str| self.rate(unit, above);
        let (input, output) = (rate("input_mtok").unwrap_or(0.0), rate("output_mtok").unwrap_or(0.0));
        let input_rate = |units: &[&str]| units.iter().copied().find_map(rate).filter(|rate| *rate != input);
        let output_rate = |unit| rate(unit).filter(|rate| *rate != output);
        let cache_write = input_rate(&["cache_write_mtok"]);
        Rates {
            above,
            input,
            output,
            cache_read: input_rate(&["cache_read_mtok"]),
            // A rate under the input's is a storage fee, paid on top of it.
            cache_write: cache_write.map(|rate| if rate < input { rate + input } else { rate }),
            cache_write_long: input_rate(&["cache_write_1h_mtok"]).filter(|rate| Some(*rate) != cache_write),
            audio_input: input_rate(&["input_audio_mtok"]),
            audio_cache_read: input_rate(&["cache_audio_read_mtok", "input_audio_mtok", "cache_read_mtok"]),
            image_input: input_rate(&["input_image_mtok"]),
            audio_output: output_rate("output_audio_mtok"),
            image_output: ["output_image_mtok", "output_video_mtok"]
                .into_iter()
                .filter_map(output_rate)
                .reduce(f64::max),
        }
    }
}

impl Conditional {
    /// OpenAI calls the option `service_tier`, and Anthropic `speed`.
    fn is_for(&self, tier: &str) -> bool {
        self.when
            .iter()
            .all(|(option, value)| matches!(option.as_str(), "service_tier" | "speed") && value == tier)
    }

    fn is_in_force(&self, time: SystemTime) -> bool {
        match &self.constraint {
            None => true,
            // Of the dates that the crate accepts, only those before 1970 fail to parse.
            Some(Constraint::Since { start_date }) => {
                humantime::parse_rfc3339(&format!("{start_date}T00:00:00Z")).unwrap_or(UNIX_EPOCH) <= time
            }
            Some(Constraint::Daily { start_time, end_time }) => {
                let now = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64;
                // Counting from the start also handles a window that spans midnight.
                let (start, end) = (utc_seconds(start_time), utc_seconds(end_time));
                (now - start).rem_euclid(SECONDS_PER_DAY) < (end - start).rem_euclid(SECONDS_PER_DAY)
            }
        }
    }
}

/// Seconds from midnight UTC to a time such as `16:30:00Z` or `00:30:00+08:00`. The crate has checked its form.
fn utc_seconds(time: &str) -> i64 {
    let seconds = |clock: &str| -> i64 {
        let parts = clock.split([':', '.', 'Z']).zip([3600, 60, 1]);
        parts.map(|(part, unit)| part.parse::<u8>().map_or(0, i64::from) * unit).sum()
    };
    match (time.split_once('+'), time.split_once('-')) {
        (Some((clock, offset)), _) => seconds(clock) - seconds(offset),
        (_, Some((clock, offset))) => seconds(clock) + seconds(offset),
        _ => seconds(time),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::provider::price::DATA;
    use crate::provider::usage::Tokens;

    fn at(time: &str) -> SystemTime {
        humantime::parse_rfc3339(time).unwrap()
    }

    #[test]
    fn listed_models_cost_what_the_crate_calculates() {
        let (list, calculator) = (PriceList::parse(DATA).unwrap(), Calculator::from_json(DATA).unwrap());
        let all = list.providers.iter().flat_map(|one| one.models.iter().map(|model| (&*one.id, &*model.id)));
        // Both ids are in the reseller's own list too, but these names match only the vendor's entry.
        let resold = [("azure", "text-ada-001"), ("google", "claude-4-5-haiku")];
        let mut compared = 0;
        for (provider, name) in all.chain(resold) {
            let Some(listing) = list.find(Some(provider), name) else { continue };
            for (time, prompt) in [(at("2026-06-01T02:00:00Z"), 1000), (at("2027-02-01T20:00:00Z"), 900_000)]
            {
                let Some(card) = listing.card(time) else { continue };
                let counts =
                    [("input_tokens", prompt + 100), ("cache_read_tokens", 100), ("output_tokens", 500)];
                let usage: Usage = counts.into_iter().map(|(unit, count)| (unit, count as f64)).collect();
                let request = PriceRequest::new(name, &usage).with_provider_id(provider).with_timestamp(time);
                let expected = calculator.calculate(&request).unwrap().total_price;
                let tokens = Tokens { input: prompt, cache_read: 100, output: 500, ..Tokens::default() };
                let cost = card.usd(&tokens, Factors::STANDARD) + card.request_usd;
                assert!((cost - expected).abs() < 1e-8, "{provider} {name}: {cost}, not {expected}");
                compared += 1;
            }
        }
        assert!(compared > 4000, "{compared}");
    }

    #[test]
    fn a_daily_price_may_have_a_time_zone_and_span_midnight() {
        let data = br#"[{"id": "p", "name": "P", "api_pattern": "p", "models": [{"id": "m", "match": {"equals": "m"},
            "prices": [{"prices": {"input_mtok": 2}}, {"prices": {"input_mtok": 1},
                "constraint": {"start_time": "06:00:00+08:00", "end_time": "01:00:00-01:00"}}]}]}]"#;
        let list = PriceList::checked(data).unwrap();
        for (clock, rate) in [("21:30", 2.0), ("22:00", 1.0), ("01:30", 1.0), ("02:00", 2.0)] {
            let card = list.find(Some("p"), "m").unwrap().card(at(&format!("2026-06-01T{clock}:00Z")));
            assert_eq!(card.unwrap().rates(0).input, rate, "{clock}");
        }
    }
}
