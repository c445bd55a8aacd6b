//! Finds a model's prices: in the user's config, else in genai-prices, else in the table from LiteLLM, else from
//! its listed relatives.

pub mod bundled;
mod card;
mod list;
mod names;
mod overrides;
mod per_image;
mod provisional;
mod quote;
mod table;

use std::collections::HashMap;
use std::fmt::{self, Write};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use parking_lot::RwLock;

use super::call::ModelCall;
use super::format::{Format, Task};
use super::service::Dialect;
use crate::config::price::PriceOverride;
use card::Card;
use list::PriceList;
pub use names::{has_local_tag, is_hosted_model, is_open_weights};
use provisional::Kinship;
pub use quote::Quote;
use table::Mode;

/// The data of genai-prices' Python release, which is months newer than the copy in its crate.
const DATA: &[u8] = include_bytes!("genai-prices.json");
static BUNDLED: LazyLock<Option<PriceList>> = LazyLock::new(|| PriceList::parse(DATA).ok());

/// The agent chooses model names, so the cache is emptied when it has this many.
const MAX_CACHED_CARDS: usize = 512;
/// Prices that depend on the date or the time of day change on the half hour.
const PRICE_PERIOD_SECONDS: u64 = 30 * 60;
/// genai-prices matches names loosely. Where the table knows the exact name at more than this many
/// times the price, the loose match is a cheaper relative of the model.
const LOOSE_MATCH_RATIO: f64 = 2.0;
/// OpenRouter's price is that of its cheapest host. A vendor's own models vary only by region and fee.
const VENDOR_HOSTED_HEADROOM: f64 = 1.1;
const MANY_HOSTS_HEADROOM: f64 = 3.0;

#[derive(Clone, Debug)]
pub struct Prices(Arc<Catalog>);

#[derive(Debug)]
struct Catalog {
    overrides: Vec<PriceOverride>,
    newer: Option<PriceList>,
    cards: RwLock<HashMap<CardKey, Option<Arc<Card>>>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct CardKey {
    provider: Option<String>,
    model: String,
    mode: Mode,
    period: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unpriced {
    pub model: String,
}

impl Prices {
    /// `newer_file` is a genai-prices data file, used in place of the bundled one.
    pub fn new(overrides: Vec<PriceOverride>, newer_file: Option<&[u8]>) -> Result<Self, String> {
        overrides.iter().try_for_each(PriceOverride::check)?;
        let newer = newer_file.map(PriceList::checked).transpose();
        let newer = newer.map_err(|error| format!("not a genai-prices data file: {error}"))?;
        Ok(Self(Arc::new(Catalog { overrides, newer, cards: RwLock::default() })))
    }

    /// How many models a genai-prices data file lists. An error says why it cannot be used.
    pub fn count_models(file: &[u8]) -> Result<usize, String> {
        let models = Self::new(Vec::new(), Some(file))?.0.newer.as_ref().map_or(0, PriceList::count_models);
        if models == 0 { Err("a list with no models".into()) } else { Ok(models) }
    }

    pub fn quote(&self, call: &ModelCall) -> Result<Quote, Unpriced> {
        self.quote_at(call, SystemTime::now())
    }

    /// The quote keeps the prices of this moment, so a call is settled at the rates it reserved.
    pub fn quote_at(&self, call: &ModelCall, time: SystemTime) -> Result<Quote, Unpriced> {
        let period = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() / PRICE_PERIOD_SECONDS;
        let (provider, model) = (call.route.service.provider.clone(), call.model().to_owned());
        let key = CardKey { provider, model, mode: mode_of(call.route.format()), period };
        let card = self.0.card(&key).ok_or_else(|| Unpriced { model: key.model.clone() })?;
        Ok(Quote::new(call, card, Arc::clone(&self.0), key))
    }

    /// For a model with no price, where no budget needs one.
    pub fn quote_as_free(&self, call: &ModelCall) -> Quote {
        let key = CardKey { provider: None, model: call.model().to_owned(), mode: Mode::Text, period: 0 };
        let card = Card { overridden: true, is_unpriced: true, ..Card::new(vec![card::Rates::default()]) };
        Quote::new(call, card.into(), Arc::clone(&self.0), key)
    }

    /// For a name that may be an alias: the rates of a flagship model, to bound the call whose reply will tell.
    pub fn quote_as_dear(&self, call: &ModelCall) -> Quote {
        let mode = mode_of(call.route.format());
        let (input, output) = match mode {
            Mode::Text => (5.0, 30.0),
            Mode::Embedding => (0.2, 0.0),
            _ => (0.0, 0.0),
        };
        let card = Card {
            max_output: Some(128_000),
            widest_context: Some(200_000),
            // A reservation of zero would fit even a budget that is already overspent.
            request_usd: 1e-9,
            ..Card::new(vec![card::Rates { input, output, ..card::Rates::default() }])
        };
        let key = CardKey { provider: None, model: call.model().to_owned(), mode, period: 0 };
        Quote::new(call, card.into(), Arc::clone(&self.0), key)
    }
}

fn mode_of(format: Format) -> Mode {
    match format {
        Format::Task(Task::Images) => Mode::Image,
        Format::Task(Task::Realtime) => Mode::Realtime,
        Format::Task(Task::Speech) => Mode::Speech,
        Format::Task(Task::Transcription) => Mode::Transcription,
        Format::Task(Task::TextEmbedding) | Format::Embeddings | Format::EmbedContent => Mode::Embedding,
        _ => Mode::Text,
    }
}

impl Catalog {
    fn list(&self) -> Option<&PriceList> {
        self.newer.as_ref().or_else(|| BUNDLED.as_ref())
    }

    fn card(&self, key: &CardKey) -> Option<Arc<Card>> {
        if let Some(card) = self.cards.read().get(key) {
            return card.clone();
        }
        let card = self.find(key).map(|card| Arc::new(Card { listed_name: self.listed_name(key), ..card }));
        let mut cards = self.cards.write();
        if cards.len() >= MAX_CACHED_CARDS {
            cards.clear();
        }
        cards.insert(key.clone(), card.clone());
        card
    }

    /// Names match loosely, so the one that was asked for may have any text of the agent's in it. This one has none.
    fn listed_name(&self, key: &CardKey) -> Option<Arc<str>> {
        let (model, provider) = (key.model.to_ascii_lowercase(), key.provider.as_deref());
        let own = |name: &str| self.overrides.iter().find(|price| price.model.eq_ignore_ascii_case(name));
        let listed = |provider, name| Some(Arc::from(self.list()?.find(provider, name)?.model_id()));
        (own(&model).map(|price| Arc::from(price.model.as_str())))
            .or_else(|| listed(provider, &model))
            .or_else(|| Some(table::row(provider?, &model)?.model().into()))
            .or_else(|| listed(None, model.rsplit('/').next()?))
            .or_else(|| Some(own(names::without_suffix(&model)?)?.model.as_str().into()))
    }

    fn find(&self, key: &CardKey) -> Option<Card> {
        let model = key.model.to_ascii_lowercase();
        let own = |name: &str| self.overrides.iter().find(|price| price.model.eq_ignore_ascii_case(name));
        let time = UNIX_EPOCH + Duration::from_secs(key.period * PRICE_PERIOD_SECONDS);
        let listed_as = |name: &str| self.listed(key.provider.as_deref(), name, time);
        let plain = names::without_suffix(&model);
        let listed = (names::of_fine_tune(&model).and_then(|name| listed_as(&name)))
            .or_else(|| per_image::card(key.provider.as_deref(), &model).filter(|_| key.mode == Mode::Image))
            .or_else(|| listed_as(&model))
            .or_else(|| listed_as(plain?));
        let own = own(&model).or_else(|| own(plain.filter(|_| listed.is_none())?));

        let relatives = |farthest: Kinship| {
            let provider = key.provider.as_deref()?.trim_end_matches("-vertex");
            let name = plain.unwrap_or(&model).trim_start_matches("models/").trim_start_matches("google/");
            let (card, _) =
                provisional::card(provider, name, key.mode).filter(|(_, kin)| *kin <= farthest)?;
            Some(Card { is_provisional: true, ..card })
        };
        let known = match listed {
            // genai-prices has a new model before LiteLLM does, and has no output limits.
            Some(card) if card.max_output.is_none() && key.mode == Mode::Text => {
                Some(Card { max_output: relatives(Kinship::Family).and_then(|kin| kin.max_output), ..card })
            }
            Some(card) => Some(card),
            // A name that is like no other says nothing of the ratios between the rates that the user gave.
            None if own.is_some_and(PriceOverride::has_plain_rates) => relatives(Kinship::Line),
            None => relatives(Kinship::Vendor),
        };
        match own {
            Some(price) => price.applied_to(known),
            None => known,
        }
    }

    fn listed(&self, provider: Option<&str>, model: &str, time: SystemTime) -> Option<Card> {
        match provider {
            None => self.on_router(model, time),
            Some("openrouter") => self.on_openrouter(model, time),
            Some("google") => self.at_provider(Some("google"), model.trim_start_matches("models/"), time),
            Some("google-vertex") => self.on_vertex(model.trim_start_matches("google/"), time),
            provider if Dialect::of(provider).fills_context => {
                self.at_provider(provider, model, time).map(Card::filling_its_context)
            }
            provider => self.at_provider(provider, model, time),
        }
    }

    /// With no provider to go by, the name must show whose model it is.
    fn on_router(&self, model: &str, time: SystemTime) -> Option<Card> {
        if names::has_local_tag(model) {
            return None;
        }
        let prefixed = names::split_provider(model).and_then(|(provider, name)| {
            let name = if provider == "anthropic" { &name.replace('.', "-") } else { name };
            self.listed(Some(provider), name, time)
        });
        prefixed
            .or_else(|| self.at_provider(None, model, time))
            .or_else(|| self.at_provider(Some(names::maker(model)?), model, time))
    }

    fn at_provider(&self, provider: Option<&str>, model: &str, time: SystemTime) -> Option<Card> {
        let Some(listing) = self.list()?.find(provider, model) else {
            return table::row(provider?, model)?.into_card();
        };
        let exact = table::row(listing.provider_id(), model);
        let Some(card) = listing.card(time) else { return exact?.into_card() };
        let is_loose = !listing.model_id().eq_ignore_ascii_case(model);
        match exact {
            Some(row) if is_loose && row.costs_more_than(&card, LOOSE_MATCH_RATIO) => row.into_card(),
            Some(row) => Some(row.complete(card)),
            None => Some(match table::row(listing.provider_id(), &listing.model_id().to_ascii_lowercase()) {
                Some(row) => row.complete(card),
                None => card,
            }),
        }
    }

    /// genai-prices has one list for Google, in which old models have the price of the cheaper ones
    /// that the Gemini API serves in their place. Vertex still serves and bills the old ones.
    fn on_vertex(&self, model: &str, time: SystemTime) -> Option<Card> {
        let card = self.at_provider(Some("google"), model, time)?;
        let costlier = table::row("google", model).filter(|row| row.costs_more_than(&card, 1.0));
        costlier.and_then(table::Row::into_card).or(Some(card))
    }

    /// OpenRouter lists no limits or tiers, so they come from the vendor where it is the only maker.
    fn on_openrouter(&self, model: &str, time: SystemTime) -> Option<Card> {
        let plain = [":online", ":nitro", ":floor", ":exacto"]
            .iter()
            .fold(model, |name, routing| name.trim_end_matches(routing));
        let at_vendor = match plain.split_once('/') {
            Some(("anthropic", name)) => self.at_provider(Some("anthropic"), &name.replace('.', "-"), time),
            Some((vendor @ "openai", name)) if !name.contains("oss") => {
                self.at_provider(Some(vendor), name, time)
            }
            Some((vendor @ "google", name)) if name.contains("gemini") => {
                self.at_provider(Some(vendor), name, time)
            }
            _ => None,
        };
        let listed = self.at_provider(Some("openrouter"), plain, time);
        let Some(vendor) = at_vendor else {
            return Some(Card { headroom: MANY_HOSTS_HEADROOM, ..listed?.filling_its_context() });
        };
        let costlier = listed.filter(|listed| listed.rates(0).output > vendor.rates(0).output);
        let bands = costlier.map_or_else(|| vendor.bands.clone(), |listed| listed.bands);
        Some(Card { bands, headroom: VENDOR_HOSTED_HEADROOM, ..vendor })
    }
}

impl fmt::Display for Unpriced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The agent chose the name, and a person may paste it into their config.
        let mut name = String::new();
        for letter in self.model.chars() {
            match letter {
                '"' | '\\' => write!(name, "\\{letter}")?,
                ' '..='~' => name.push(letter),
                _ => write!(name, "\\U{:08X}", u32::from(letter))?,
            }
        }
        write!(
            f,
            "no price is known for the model \"{name}\", so its cost cannot be capped. Run `tollgate prices update`, \
             or add a [[price]] with model = \"{name}\" and its provider's `input_per_mtok` and `output_per_mtok`, \
             in US dollars per million tokens."
        )
    }
}

impl std::error::Error for Unpriced {}
