//! What genai-prices lacks: output limits, some tiers and rates, some models. The data is LiteLLM's,
//! cut down by `scripts/model_limits.py`.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

use super::card::{Card, Factors, Rates};

/// One row a line, each starting with its id, so that a row is found without decoding the others.
const TABLE: &str = include_str!("../../../config/model-limits.jsonl");

/// What a model makes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Text,
    Embedding,
    Image,
    Speech,
    Transcription,
    Realtime,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Row {
    id: String,
    pub mode: Mode,
    /// Its provider has announced a last day for it.
    pub deprecated: bool,
    /// US dollars for each.
    character: f64,
    second: f64,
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
    [provider].iter().chain(resold_by(provider)).find_map(|provider| {
        let id = format!("{provider}/{model}");
        let start = memchr::memmem::find(TABLE.as_bytes(), format!(r#"{{"id":"{id}""#).as_bytes())?;
        let row: Row = serde_json::from_str(TABLE.get(start..)?.lines().next()?).ok()?;
        (row.id == id).then_some(row)
    })
}

/// The provider's own rows, and those of the vendors whose models it sells.
pub fn rows_of(provider: &str) -> impl Iterator<Item = &'static Row> {
    static ROWS: LazyLock<Vec<Row>> =
        LazyLock::new(|| TABLE.lines().filter_map(|line| serde_json::from_str(line).ok()).collect());
    ROWS.iter().filter(move |row| {
        row.id.split_once('/').is_some_and(|(own, _)| own == provider || resold_by(provider).contains(&own))
    })
}

fn resold_by(provider: &str) -> &'static [&'static str] {
    match provider {
        "azure" => &["openai", "anthropic"],
        "google" => &["anthropic"],
        _ => &[],
    }
}

impl Row {
    pub fn model(&self) -> &str {
        self.id.split_once('/').map_or(&self.id, |(_, model)| model)
    }

    pub fn has_price(&self) -> bool {
        !self.bands.is_empty() || self.character + self.second > 0.0
    }

    pub fn into_card(self) -> Option<Card> {
        let base = self.has_price().then(|| self.bands.first().copied().unwrap_or_default())?;
        let bands = self.bands.iter().skip(1).map(|band| filled_from(*band, &base));
        let card = Card::new([base].into_iter().chain(bands).collect());
        let (character_usd, second_usd) = (self.character, self.second);
        Some(self.complete(Card { character_usd, second_usd, ..card }))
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
        image_input: band.image_input.or(input(base.image_input)),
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
