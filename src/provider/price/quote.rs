//! The most that one call can cost, and what it did cost.

use std::fmt;
use std::sync::Arc;

use super::card::{Card, Factors, Rates};
use super::{CardKey, Catalog, is_hosted_model, per_image};
use crate::base::money::Money;
use crate::provider::call::ModelCall;
use crate::provider::demand::{CacheWrite, Demand, shown};
use crate::provider::failure::Failure;
use crate::provider::format::{Format, Task};
use crate::provider::usage::Usage;

/// A reply shorter than this is seldom worth paying for.
const USEFUL_OUTPUT_TOKENS: u64 = 256;
/// Few replies are longer, reasoning included.
const ORDINARY_OUTPUT_TOKENS: u64 = 8192;
/// The limit given to a request that has none, for a model whose maximum is unknown.
const DEFAULT_OUTPUT_TOKENS: u64 = 8192;
/// Reserved for reasoning that no field limits. An allowance, not a proof.
const UNLIMITED_REASONING_TOKENS: u64 = 32_768;
/// What Anthropic's `context-1m` beta raises the window to.
const MILLION_TOKENS: u64 = 1_000_000;
/// OpenAI's fees, also used for a model whose own are not listed.
const WEB_SEARCH_USD: f64 = 0.01;
const FILE_SEARCH_USD: f64 = 0.0025;
const CONTAINER_USD: f64 = 0.03;
/// Tiers that cost no more than the standard one.
const CHEAP_TIERS: &[&str] = &["flex", "scale", "batch", "reserved"];
/// Providers whose own figure for a call's cost is what they bill.
const REPORTS_COST: &[&str] = &["openrouter", "x-ai"];

#[derive(Clone)]
pub struct Quote {
    catalog: Arc<Catalog>,
    key: CardKey,
    card: Arc<Card>,
    demand: Demand,
    context: Option<u64>,
    input_tokens: u64,
    /// The part of them that has been reported or counted.
    measured_tokens: u64,
    /// The call has media or stored context, and neither a count nor a context window to go by.
    input_is_unknown: bool,
    body_bytes: u64,
    output_tokens: u64,
    needs_limit: bool,
}

impl Quote {
    pub(super) fn new(call: &ModelCall, card: Arc<Card>, catalog: Arc<Catalog>, key: CardKey) -> Self {
        let (mut demand, bound) = (call.demand.clone(), call.input_bound());
        demand.opaque_input = bound.is_opaque;
        if demand.continues.is_some() && call.route.format() == Format::Messages {
            // The stored turns may carry cache marks of their own.
            demand.cache_write = CacheWrite::Long;
        }
        let context = card.context.max(demand.million_token_context.then_some(MILLION_TOKENS));

        let body_bytes = call.original.len() as u64;
        let window = context.or(card.widest_context).filter(|_| !demand.embedding);
        let input_tokens = match window {
            Some(window) if bound.is_opaque => window,
            Some(window) if bound.has_new_images => bound.tokens.min(window),
            _ => bound.tokens,
        };
        let input_is_unknown = demand.opaque_input && window.is_none() && !card.is_free();

        if let Format::Task(task @ (Task::Speech | Task::Transcription)) = call.route.format() {
            bound_audio_output(task, &card, &key.model, &mut demand);
        }
        let has_no_reply = demand.embedding || demand.most_usage.is_some();
        let known = if has_no_reply { Some(0) } else { demand.limit().or(card.max_output) };
        let needs_limit = known.is_none() && !card.is_free();
        if needs_limit && demand.limit_fields.is_empty() {
            demand.cannot_bound("the model", &key.model, "has no known `max_output_tokens`");
        }
        let output_tokens = known.unwrap_or_else(|| {
            context.map_or(DEFAULT_OUTPUT_TOKENS, |context| DEFAULT_OUTPUT_TOKENS.min(context / 2))
        });

        if let Some(tier) = demand.tier.clone()
            && card.tier(&tier).is_none()
            && !CHEAP_TIERS.contains(&tier.as_str())
            && !card.is_free()
        {
            demand.cannot_bound(
                "the service tier",
                &tier,
                &format!("has no known price for `{}`", shown(&key.model)),
            );
        }
        Self {
            catalog,
            key,
            card,
            measured_tokens: demand.covered.tokens,
            demand,
            context,
            input_tokens,
            input_is_unknown,
            body_bytes,
            output_tokens,
            needs_limit,
        }
    }

    /// Why no bound can be proved. [`Self::worst_case`] then covers only one pass of the model.
    pub fn unbounded(&self) -> Option<&str> {
        let unknown_input =
            "the call has media or stored context, and the model's `context_tokens` is not known";
        self.demand.unbounded.as_deref().or(self.input_is_unknown.then_some(unknown_input))
    }

    pub fn input_tokens(&self) -> u64 {
        self.input_tokens
    }

    /// The same call with the provider's own count of its input.
    pub fn with_input_tokens(&self, counted: u64) -> Self {
        Self { input_tokens: counted, measured_tokens: counted, input_is_unknown: false, ..self.clone() }
    }

    /// The most that counting the input could take off the worst case.
    pub fn unmeasured_cost(&self) -> Money {
        let measured = Self { input_tokens: self.measured_tokens.min(self.input_tokens), ..self.clone() };
        self.worst_case(0) - measured.worst_case(0)
    }

    pub(in crate::provider) fn demand(&self) -> &Demand {
        &self.demand
    }

    /// For each choice: the request's limit, else the model's maximum.
    pub fn output_tokens(&self) -> u64 {
        self.output_tokens
    }

    /// The bound holds only if the body is sent with a limit.
    pub fn needs_limit(&self) -> bool {
        self.needs_limit
    }

    /// The lowest that the limit may be set.
    pub fn least_output_tokens(&self) -> u64 {
        if self.demand.limit_fields.is_empty() {
            return self.output_tokens;
        }
        self.limit_that_leaves(USEFUL_OUTPUT_TOKENS)
    }

    /// A limit that cuts no reply of ordinary length.
    pub fn ordinary_output_tokens(&self) -> u64 {
        self.limit_that_leaves(ORDINARY_OUTPUT_TOKENS).max(self.least_output_tokens())
    }

    /// False if the call has a reply whose length cannot be limited.
    pub fn takes_limit(&self) -> bool {
        !self.demand.limit_fields.is_empty() || self.output_tokens == 0
    }

    fn limit_that_leaves(&self, reply_tokens: u64) -> u64 {
        let limit = self.demand.thinking_budget.unwrap_or(0).saturating_add(reply_tokens);
        limit.max(self.demand.least_limit).min(self.output_tokens)
    }

    /// The most that a call can have cost whose stream ended in an error, if it was sent with this limit.
    pub fn cost_of_failure(&self, failure: &Failure, limit: u64) -> Money {
        let output = failure.unreported_output.map_or(limit, |tokens| tokens.min(limit));
        match &failure.reported {
            _ if failure.was_rejected => Money::ZERO,
            Some(usage) => {
                let with_reported_input = self.with_input_tokens(usage.tokens.prompt());
                self.cost(usage)
                    + (with_reported_input.worst_case(output) - with_reported_input.worst_case(0))
            }
            None => self.worst_case(output),
        }
    }

    pub fn worst_case(&self, output_tokens: u64) -> Money {
        let (demand, card) = (&self.demand, &self.card);
        if let Some(most) = &demand.most_usage {
            return Money::from_nanos((self.usd(card, most) * card.headroom * 1e9).ceil() as i64);
        }
        let reasoning = if card.reasons_past_limit {
            demand.thinking_budget.unwrap_or(0).max(UNLIMITED_REASONING_TOKENS)
        } else {
            0
        };
        let per_choice = output_tokens.saturating_add(demand.predicted_tokens).saturating_add(reasoning);
        let mut output = per_choice as f64 * demand.choices.max(1) as f64;
        let (mut input, mut longest_prompt) = (self.input_tokens as f64, self.input_tokens);

        if let Some(search) = demand.tool_search {
            // Each pass reads the last one's prompt, its output and the definitions that it found.
            let repeats = search.passes.saturating_sub(1);
            let growth = per_choice.saturating_add(self.body_bytes).saturating_mul(repeats);
            let ceiling = self.context.unwrap_or(u64::MAX).max(self.input_tokens);
            longest_prompt = self.input_tokens.saturating_add(growth).min(ceiling);
            input = (input + growth as f64 / 2.0).min(ceiling as f64) * search.passes as f64;
            output *= if search.limit_is_per_pass { search.passes as f64 } else { 1.0 };
        }

        let Factors(input_factor, output_factor) =
            self.requested_tier().times(self.regional(card, false) * card.headroom);
        let in_band = |rates: &Rates| {
            input * self.highest_input_rate(rates) * input_factor
                + output * rates.highest_output_rate() * output_factor
        };
        let tokens_usd = card.bands_within(longest_prompt).map(in_band).fold(0.0, f64::max) / 1e6;
        let usd = tokens_usd + self.fees(card, &Usage::default());
        Money::from_nanos((usd * 1e9).ceil() as i64)
    }

    /// The largest limit, from the least to the one asked for, whose worst case fits.
    pub fn affordable_output(&self, money: Money) -> Option<u64> {
        let (mut fits, mut most) = (self.least_output_tokens(), self.output_tokens);
        if self.worst_case(most) <= money {
            return Some(most);
        } else if self.worst_case(fits) > money {
            return None;
        }
        while fits < most {
            let middle = fits + (most - fits).div_ceil(2);
            if self.worst_case(middle) <= money {
                fits = middle;
            } else {
                most = middle - 1;
            }
        }
        Some(fits)
    }

    pub fn cost(&self, usage: &Usage) -> Money {
        let reports_cost =
            self.key.provider.as_deref().is_some_and(|provider| REPORTS_COST.contains(&provider));
        if let Some(usd) = usage.reported_usd.filter(|_| reports_cost && !self.card.overridden) {
            return Money::from_usd(usd);
        }
        // The user's price for a name also covers the dated name that the reply gives. Bedrock's
        // replies give the vendor's name, which leaves out the region and its price.
        let is_own_price = self.card.overridden && self.revealed(usage).is_none();
        let keeps_card = is_own_price || self.key.provider.as_deref() == Some("aws");
        let served = self.card_of(usage.model.as_deref()).filter(|served| served.overridden || !keeps_card);
        Money::from_usd(self.usd(served.as_ref().unwrap_or(&self.card), usage))
    }

    pub(in crate::provider) fn is_unpriced(&self) -> bool {
        self.card.is_unpriced
    }

    /// The paid model that answered a call which was taken to be free, as behind a router's alias.
    pub(in crate::provider) fn revealed<'a>(&self, usage: &'a Usage) -> Option<&'a str> {
        let served =
            usage.model.as_deref().filter(|model| self.card.is_unpriced && is_hosted_model(model))?;
        // llama.cpp answers with this name if the request had none.
        self.card_of(Some(served)).map(|_| served).filter(|served| *served != "gpt-3.5-turbo")
    }

    /// The model, as a price list or a `[[price]]` spells it.
    pub fn listed_name(&self) -> Option<Arc<str>> {
        self.card.listed_name.clone()
    }

    /// Whether the rates are from a `[[price]]`.
    pub fn is_own_price(&self) -> bool {
        self.card.overridden
    }

    /// The cost of a call whose request shows all that it is billed for. Its reply has no usage.
    pub fn fixed_cost(&self) -> Option<Money> {
        let most = self.demand.most_usage.as_ref()?;
        let is_fixed = most.web_searches > 0
            || !self.card.image_prices.is_empty()
            || (most.characters > 0 && self.card.character_usd > 0.0);
        is_fixed.then(|| self.cost(most))
    }

    /// Whether the model is billed by the second, which only a transcript's usage reports.
    pub fn is_by_the_second(&self) -> bool {
        self.card.second_usd > 0.0
    }

    /// The rates that are assumed for a model that is not listed.
    pub fn provisional_price(&self) -> Option<String> {
        self.card.is_provisional.then(|| self.card.describe())
    }

    fn usd(&self, card: &Arc<Card>, usage: &Usage) -> f64 {
        let tier = match &usage.tier {
            Some(tier) => card.tier(tier).or(self.card.tier(tier)).unwrap_or(Factors::STANDARD),
            None => self.requested_tier(),
        };
        let factors = tier.times(self.regional(card, usage.regional));
        let passes = usage.extra_passes.iter().map(|pass| {
            self.card_of(pass.model.as_deref()).as_ref().unwrap_or(card).usd(&pass.tokens, factors)
        });
        card.usd_for_requests(&usage.tokens, usage.requests, factors)
            + passes.sum::<f64>()
            + self.fees(card, usage)
    }

    fn card_of(&self, model: Option<&str>) -> Option<Arc<Card>> {
        let card = self.catalog.card(&CardKey { model: model?.to_owned(), ..self.key.clone() });
        card.filter(|card| !card.is_provisional)
    }

    /// A cheap tier can be refused and the call served at the standard one.
    fn requested_tier(&self) -> Factors {
        let tier = self.demand.tier.as_deref().and_then(|tier| self.card.tier(tier));
        tier.map_or(Factors::STANDARD, Factors::at_least_standard)
    }

    fn regional(&self, card: &Card, served_in_region: bool) -> f64 {
        if self.demand.regional || served_in_region { card.regional } else { 1.0 }
    }

    fn highest_input_rate(&self, rates: &Rates) -> f64 {
        let possible = [
            rates.cache_read,
            rates.cache_write.filter(|_| self.demand.cache_write >= CacheWrite::Short),
            rates.cache_write_long.filter(|_| self.demand.cache_write == CacheWrite::Long),
            rates.audio_input.filter(|_| self.demand.opaque_input),
        ];
        possible.into_iter().flatten().fold(rates.input, f64::max)
    }

    fn fees(&self, card: &Card, usage: &Usage) -> f64 {
        let web_searches = usage.web_searches.max(self.demand.searches_once.into());
        card.request_usd
            + web_searches as f64 * card.web_search_usd.unwrap_or(WEB_SEARCH_USD)
            + usage.file_searches as f64 * card.file_search_usd.unwrap_or(FILE_SEARCH_USD)
            + usage.containers as f64 * CONTAINER_USD
            + usage.characters as f64 * card.character_usd
            + usage.seconds as f64 * card.second_usd
            + self.demand.images.as_ref().map_or(0.0, |order| per_image::usd(card.image_prices, order))
    }
}

/// A model that bills its speech or transcript by the token may repeat itself, and only its own output limit stops that.
fn bound_audio_output(task: Task, card: &Card, model: &str, demand: &mut Demand) {
    if card.rates(0).highest_output_rate() == 0.0 {
        return;
    }
    if demand.is_chunked {
        demand.cannot_bound("the field", "chunking_strategy", "has the model run any number of times");
    }
    match (card.max_output, &mut demand.most_usage) {
        (Some(limit), Some(most)) if task == Task::Speech => most.tokens.audio_output = limit,
        (Some(limit), Some(most)) => most.tokens.output = most.tokens.output.max(limit),
        _ => {
            demand.cannot_bound("the model", model, "bills by the token and has no known `max_output_tokens`")
        }
    }
}

/// Leaves out the catalog, which holds every cached card.
impl fmt::Debug for Quote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Quote")
            .field("model", &self.key.model)
            .field("input_tokens", &self.input_tokens)
            .field("output_tokens", &self.output_tokens)
            .field("unbounded", &self.unbounded())
            .finish_non_exhaustive()
    }
}
