//! Prices and limits for a model that is too new to be listed, taken from its listed relatives.

use std::collections::{BTreeMap, BTreeSet};

use super::card::{Card, Factors, Rates};
use super::table::{self, Mode, Row};

/// They sell only their own models, so any name that they accept is priced much like the others.
const VENDORS: &[&str] = &["openai", "anthropic", "google", "mistral", "deepseek", "x-ai", "dashscope"];
/// They also sell other makers' models, some under names of the customer's choosing.
const CLOUDS: &[&str] = &["azure", "aws"];
/// Words that say nothing of a model's class.
const FILLER: &[&str] = &["latest", "preview", "exp", "beta", "v"];
/// A higher number in a name is a size or a date.
const HIGHEST_VERSION: u32 = 20;

/// How closely the models that lend their prices are related, from the closest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kinship {
    /// The names differ only in their versions, as `claude-opus-5` and `claude-opus-6-1` do.
    Family,
    /// The names begin with the same word, and have a second word in common.
    Class,
    /// The names begin with the same word.
    Line,
    Vendor,
}

/// The highest rates and limits among the model's closest recent relatives. `model` is in lower case.
pub fn card(provider: &str, model: &str, mode: Mode) -> Option<(Card, Kinship)> {
    let farthest = match provider {
        _ if VENDORS.contains(&provider) => Kinship::Vendor,
        _ if CLOUDS.contains(&provider) => Kinship::Class,
        _ => return None,
    };
    let name = Name::of(model);
    let candidates: Vec<_> = table::rows_of(provider)
        .filter(|row| row.mode == mode && !row.deprecated && row.has_price())
        .map(|row| (Name::of(row.model()), row))
        .collect();
    let kinship = candidates.iter().map(|(other, _)| name.kinship(other)).min()?;
    let relatives: Vec<_> = candidates.iter().filter(|(other, _)| name.kinship(other) == kinship).collect();
    let cards = recent(&relatives).filter_map(|row| row.clone().into_card());
    Some((cards.reduce(highest).filter(|_| kinship <= farthest)?, kinship))
}

/// Those of the newest major version in each line, and aliases that name no version.
fn recent<'a>(relatives: &'a [&(Name<'a>, &'a Row)]) -> impl Iterator<Item = &'a Row> {
    let mut newest = BTreeMap::new();
    for (name, _) in relatives {
        let version = newest.entry(name.words.first()).or_insert(None);
        *version = name.version.max(*version);
    }
    let is_recent = move |name: &Name<'_>| {
        name.version.is_none() || newest.get(&name.words.first()) == Some(&name.version)
    };
    relatives.iter().filter(move |(name, _)| is_recent(name)).map(|(_, row)| *row)
}

struct Name<'a> {
    words: Vec<&'a str>,
    version: Option<u32>,
}

impl<'a> Name<'a> {
    fn of(model: &'a str) -> Self {
        // Bedrock puts a region and a maker first, as in `us.anthropic.claude-opus-5`.
        let is_prefix = |part: &&str| part.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'-');
        let prefixes = model.split('.').take(model.matches('.').count()).take_while(is_prefix);
        let model = model.get(prefixes.map(|part| part.len() + 1).sum()..).unwrap_or(model);

        let words = model.split(|c: char| !c.is_ascii_alphabetic());
        let first_number = model.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty());
        Self {
            words: words.filter(|word| !word.is_empty() && !FILLER.contains(word)).collect(),
            version: first_number.and_then(|digits| digits.parse().ok()).filter(|n| *n <= HIGHEST_VERSION),
        }
    }

    fn kinship(&self, other: &Self) -> Kinship {
        match (self.words.split_first(), other.words.split_first()) {
            (Some((line, class)), Some((other_line, other_class))) if line == other_line => {
                // A bare name, such as `gpt-7`, may be of any class.
                if !class.is_empty() && class == other_class {
                    Kinship::Family
                } else if class.iter().any(|word| other_class.contains(word)) {
                    Kinship::Class
                } else {
                    Kinship::Line
                }
            }
            _ => Kinship::Vendor,
        }
    }
}

fn highest(one: Card, other: Card) -> Card {
    let starts: BTreeSet<u64> = one.bands.iter().chain(&other.bands).map(|band| band.above).collect();
    let band = |above| Rates { above, ..highest_rates(one.rates(above + 1), other.rates(above + 1)) };
    let mut tiers = one.tiers.clone();
    for (name, Factors(input, output)) in other.tiers.clone() {
        let known = tiers.entry(name).or_insert(Factors(input, output));
        *known = Factors(known.0.max(input), known.1.max(output));
    }
    Card {
        bands: starts.into_iter().map(band).collect(),
        tiers,
        regional: one.regional.max(other.regional),
        character_usd: one.character_usd.max(other.character_usd),
        second_usd: one.second_usd.max(other.second_usd),
        web_search_usd: one.web_search_usd.into_iter().chain(other.web_search_usd).reduce(f64::max),
        context: one.context.max(other.context),
        max_output: one.max_output.max(other.max_output),
        reasons_past_limit: one.reasons_past_limit || other.reasons_past_limit,
        ..one
    }
}

fn highest_rates(one: Rates, other: Rates) -> Rates {
    let higher = |class: fn(&Rates) -> Option<f64>, plain: fn(&Rates) -> f64| {
        let rate = |rates: &Rates| class(rates).unwrap_or(plain(rates));
        class(&one).or(class(&other)).map(|_| rate(&one).max(rate(&other)))
    };
    let (input, output) = (|class| higher(class, |r| r.input), |class| higher(class, |r| r.output));
    Rates {
        above: 0,
        input: one.input.max(other.input),
        output: one.output.max(other.output),
        cache_read: input(|r| r.cache_read),
        cache_write: input(|r| r.cache_write),
        cache_write_long: input(|r| r.cache_write_long.or(r.cache_write)),
        audio_input: input(|r| r.audio_input),
        audio_cache_read: input(|r| r.audio_cache_read.or(r.cache_read)),
        image_input: input(|r| r.image_input),
        audio_output: output(|r| r.audio_output),
        image_output: output(|r| r.image_output),
    }
}
