//! What genai-prices lacks: output limits, some tiers and rates, some models. The data is LiteLLM's,
//! cut down by `scripts/model_limits.py`.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::card::{Card, Factors, Rates};

/// One row a line, each starting with its id, so that a row is found without decoding the others.
const TABLE: &str = include_str!("../../../config/model-limits.jsonl");

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Row {
    id: String,
    context: Option<u64>,
    max_output: Option<u64>,
    bands: Vec<Rates>,
    tiers: BTreeMap<String, Factors>,
    regional: Option<f64>,
    search: Option<f64>,
    reasons_past_limit: bool,
}

/// `model` is in lower case.
pub fn row(provider: &str, model: &str) -> Option<Row> {
    let vendors: &[&str] = match provider {
        "azure" => &["openai", "anthropic"],
        "google" => &["anthropic"],
        _ => &[],
    };
    [provider].iter().chain(vendors).find_map(|provider| {
        let id = format!("{provider}/{model}");
        let start = memchr::memmem::find(TABLE.as_bytes(), format!(r#"{{"id":"{id}""#).as_bytes())?;
        let row: Row = serde_json::from_str(TABLE.get(start..)?.lines().next()?).ok()?;
        (row.id == id).then_some(row)
    })
}

impl Row {
    pub fn into_card(self) -> Option<Card> {
        let base = *self.bands.first()?;
        let bands = self.bands.iter().map(|band| filled_from(*band, &base)).collect();
        Some(self.complete(Card::new(bands)))
    }

    pub fn costs_more_than(&self, card: &Card, ratio: f64) -> bool {
        let theirs = card.rates(0);
        self.bands
            .first()
            .is_some_and(|ours| ours.input > theirs.input * ratio || ours.output > theirs.output * ratio)
    }

    /// Fills in what the card lacks.
    pub fn complete(mut self, mut card: Card) -> Card {
        if let Some(base) = self.bands.first() {
            // genai-prices leaves out audio rates only for models that also speak. For the others
            // its rate is the newer one, even where it equals the rate for text.
            let base = Rates { audio_input: base.audio_output.and(base.audio_input), ..*base };
            card.bands.iter_mut().for_each(|band| *band = filled_from(*band, &base));
        }
        self.tiers.append(&mut card.tiers);
        Card {
            tiers: self.tiers,
            regional: self.regional.unwrap_or(1.0),
            web_search_usd: card.web_search_usd.or(self.search),
            context: card.context.max(self.context),
            max_output: self.max_output,
            reasons_past_limit: self.reasons_past_limit,
            ..card
        }
    }
}

/// Takes missing surcharges from `base`, in proportion to the plain rates. A missing discount stays missing.
fn filled_from(band: Rates, base: &Rates) -> Rates {
    let scaled = |rate: Option<f64>, base_plain: f64, plain: f64| {
        rate.filter(|rate| *rate > base_plain && base_plain > 0.0).map(|rate| rate / base_plain * plain)
    };
    let input = |rate| scaled(rate, base.input, band.input);
    let output = |rate| scaled(rate, base.output, band.output);
    Rates {
        output: if band.output > 0.0 { band.output } else { base.output },
        cache_write: band.cache_write.or(input(base.cache_write)),
        cache_write_long: band.cache_write_long.or(input(base.cache_write_long)),
        audio_input: band.audio_input.or(input(base.audio_input)),
        audio_output: band.audio_output.or(output(base.audio_output)),
        image_output: band.image_output.or(output(base.image_output)),
        ..band
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_decodes_and_is_found_by_its_id() {
        for line in TABLE.lines() {
            let id = serde_json::from_str::<Row>(line).unwrap().id;
            let (provider, model) = id.split_once('/').unwrap();
            assert_eq!(row(provider, model).unwrap().id, id);
        }
    }
}
