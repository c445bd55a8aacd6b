//! Pricing: whose key a call uses, and what it can cost. This comes before approval, so that nobody is asked about
//! a call that its key or its price would stop.

use std::sync::Arc;

use percent_encoding::percent_decode_str;

use super::call::Carrier;
use super::candidate::Round;
use super::judge::Judged;
use super::{Call, Protocol};
use crate::audit::Flag;
use crate::base::money::Money;
use crate::base::refusal::{Reason, Refusal};
use crate::base::text::shorten;
use crate::config::price::UnlistedModels;
use crate::credential::swap::{self, Foreign, Swaps};
use crate::provider::{
    BatchFile, Endpoint, Format, ModelCall, Prices, Quote, Route, Task, Unpriced, is_hosted_model,
    is_open_weights,
};
use crate::proxy::exchange::Exchange;

/// Proof that each key in the call is a stand-in of this run within its scope, and that the call has a price.
pub(super) struct Priced<'a> {
    pub judged: Judged<'a>,
    pub swaps: Swaps,
    pub billing: Billing,
    _proof: (),
}

/// The most that an approval of an unbounded call sets aside.
const APPROVED_RESERVE: Money = Money::from_nanos(1_000_000_000);
const OLLAMA_PORT: u16 = 11_434;

pub enum Billing {
    Free,
    Flat(Money),
    Model(Box<Metered>),
    /// A look at a background job, whose reply may settle it.
    Job {
        id: String,
        route: Route,
    },
    /// The upload of a batch's requests, whose reply has the id by which a batch will name them.
    BatchFile(Arc<BatchFile>, Route),
    /// A WebSocket on which each call is metered.
    Socket(Route),
}

pub struct Metered {
    pub call: ModelCall,
    pub quote: Quote,
    pub bound: Bound,
    /// Set if its model has no price. It is then free at an internal address, and refused in this way at any other.
    pub refusal_if_public: Option<Refusal>,
}

impl Metered {
    /// What its reservation and its output limit go by.
    pub fn bounding_quote(&self) -> &Quote {
        if let Bound::Unknown(assumed) = &self.bound { assumed } else { &self.quote }
    }
}

/// What limits the cost of a model call.
pub enum Bound {
    Proven,
    /// No budget applies.
    NoBudget,
    /// Its model has no price, and only the reply will show whether it is free or a router's alias for a paid one.
    /// Until then it is bounded by this quote.
    Unknown(Box<Quote>),
    /// There is none, and a rule says what to set aside.
    ByRule(Money),
    /// There is one, but the call takes no output limit. If the budget cannot hold it, a rule says what to set aside
    /// for the output.
    ProvenOrByRule(Money),
    /// There is none, and a person must agree to that.
    ByApproval(Money),
}

pub(super) async fn price(mut judged: Judged<'_>) -> Result<Priced<'_>, Refusal> {
    let Round { call, snapshot, exchange, .. } = &mut judged.round;
    let checks = call.protocol.checks();
    let swaps = match checks.credentials {
        true => {
            let claim = swap::claim(&exchange.run, &snapshot.profiles, &call.target, &call.head)?;
            let confirmed =
                claim.confirm(&exchange.state.store, &exchange.run, &call.target, call.head.uri.path()).await;
            confirmed.map_err(|foreign| refuse_foreign(exchange, call, *foreign))?
        }
        false => Swaps::default(),
    };
    // In a model call, Tollgate itself may have put a stand-in where the agent had a real key.
    if call.protocol == Protocol::Http && !exchange.record.flags.contains(&Flag::SecretLeak) {
        swaps.refuse_stray(&call.target, &call.head)?;
    }
    if swaps.need_body(&call.head) {
        call.read_body("to sign it").await?;
    }
    exchange.is_notional = swaps.are_logins();
    let billing = if checks.budget { billing(&mut judged, &swaps).await? } else { Billing::Free };
    Ok(Priced { judged, swaps, billing, _proof: () })
}

fn refuse_foreign(exchange: &mut Exchange, call: &Call, foreign: Foreign) -> Refusal {
    if let Some(key) = foreign.key_in_path {
        let path = percent_decode_str(call.head.uri.path()).decode_utf8_lossy().replace(&key, "***");
        exchange.describe(
            &call.head.method,
            &format!("{}://{}{path}", call.target.scheme(), call.target.authority()),
        );
    }
    foreign.refusal
}

/// A call to a model API is metered whichever rule allowed it.
async fn billing(judged: &mut Judged<'_>, swaps: &Swaps) -> Result<Billing, Refusal> {
    let (call, decision) = (&mut judged.round.call, &judged.ruling.decision);
    // Every profile must give a price, or a child could open an endpoint by pricing it at nothing.
    let agreed = decision.price.filter(|_| decision.amount(|rule| rule.price_usd).is_some());
    let mut model_call = match (&call.endpoint, &call.carrier) {
        (_, Carrier::Socket(message)) => message.model_call.clone(),
        // A router that gets a provider's key may not be sent what cannot be metered, as the provider may not.
        (None, _)
            if agreed.is_none()
                && swaps.follow_base_url(&call.target)
                && !is_free_at_a_router(&call.head) =>
        {
            return Err(unmetered(call));
        }
        (None, _) => return Ok(decision.price.map_or(Billing::Free, Billing::Flat)),
        (Some(endpoint), _) if let Some(price) = agreed.filter(|_| endpoint.takes_flat_price()) => {
            return Ok(Billing::Flat(price));
        }
        (Some(Endpoint::Free | Endpoint::Storage), _) => return Ok(Billing::Free),
        (Some(Endpoint::Upload(route)), _) => {
            // `inspect` has read it, unless it is too large.
            let (upload, prices) =
                (call.body.content().unwrap_or_default(), &judged.round.snapshot.settings.prices);
            let read =
                || Some(BatchFile::read(route, prices, &BatchFile::content_in(&call.head.headers, &upload)?));
            let file = judged.round.exchange.compute(upload.len(), read).await;
            return Ok(file.map_or(Billing::Free, |file| Billing::BatchFile(file.into(), route.clone())));
        }
        (Some(Endpoint::Socket(route)), _) => return Ok(Billing::Socket(route.clone())),
        (Some(Endpoint::Stored { id, route }), _) => {
            return Ok(Billing::Job { id: id.clone(), route: route.clone() });
        }
        (Some(Endpoint::Unmetered), _) => return Err(unmetered(call)),
        // Its file was not read, and not even the provider is known.
        (Some(Endpoint::Model(route)), _)
            if route.is_at_undeclared_host && route.format() == Format::Task(Task::FileBatch) =>
        {
            return Err(unmetered(call));
        }
        (Some(Endpoint::Realtime(route)), _) => {
            let query = call.head.uri.query().unwrap_or_default();
            let (session, refusal) =
                (ModelCall::of_session(route, query).map_err(unbounded)?, unmetered(call));
            let metered = quote(judged, session)?;
            return if metered.quote.is_by_the_second() {
                Err(refusal)
            } else {
                Ok(Billing::Model(Box::new(metered)))
            };
        }
        // Google's field masks can leave the usage out of a reply, or part of it.
        (Some(Endpoint::Model(_)), _) if has_field_mask(&call.head) => {
            return Err(unbounded("a `fields` mask could hide its usage".into()));
        }
        (Some(Endpoint::Model(route)), _) => {
            // `inspect` has read it, to find the tools that it asks the provider to run.
            let content = call.body.content().unwrap_or_default();
            let parse = || ModelCall::parse(route, &call.head.headers, content.clone());
            judged.round.exchange.compute(content.len(), parse).await.map_err(unbounded)?
        }
    };
    let (exchange, uri) = (&judged.round.exchange, &call.head.uri);
    model_call.read_query(uri.query().unwrap_or_default());
    let bytes = call.body.content().map_or(0, |content| content.len());
    exchange
        .compute(bytes, || exchange.run.history.recall(&call.target.authority(), uri.path(), &mut model_call))
        .await;
    let metered = quote(judged, model_call)?;
    Ok(match metered.quote.fixed_cost().filter(|_| metered.refusal_if_public.is_none()) {
        Some(_) if judged.round.exchange.is_uncapped() => Billing::Free,
        Some(cost) => Billing::Flat(cost),
        None => Billing::Model(Box::new(metered)),
    })
}

fn quote(judged: &mut Judged<'_>, call: ModelCall) -> Result<Metered, Refusal> {
    let target = &judged.round.call.target;
    let is_ollama = target.port == OLLAMA_PORT;
    let is_local_server = target.is_loopback() || is_ollama;
    let (exchange, settings) = (&mut *judged.round.exchange, &judged.round.snapshot.settings);
    exchange.record.model = Some(shorten(&exchange.mask(call.model()), 200).into_owned());
    exchange.record.provider = call.route().provider().map(str::to_owned);
    let (decision, may_assume) =
        (&judged.ruling.decision, settings.config.spend.unlisted_models == UnlistedModels::Assume);
    let may_be_free = || {
        may_assume && !call.route().has_provider() && decision.opens_any() && !is_hosted_model(call.model())
    };
    let runs_locally = is_local_server && is_open_weights(call.model()) && may_be_free();
    let quoted = settings.prices.quote(&call).ok().filter(|quote| !runs_locally || quote.is_own_price());
    let Some(quote) = quoted.filter(|quote| may_assume || quote.provisional_price().is_none()) else {
        let refusal = Reason::UnpricedModel.because(Unpriced { model: call.model().to_owned() }.to_string());
        let is_unknown = may_be_free() && call.may_be_new_alias() && !is_ollama;
        let (bound, refusal_if_public) = match () {
            () if exchange.is_uncapped() => (Bound::NoBudget, None),
            () if is_unknown => match assumed_quote(&settings.prices, &call) {
                Some(assumed) => (Bound::Unknown(assumed.into()), Some(refusal)),
                None => return Err(refusal),
            },
            () if may_be_free() => (Bound::Proven, Some(refusal)),
            () => return Err(refusal),
        };
        exchange.flag(Flag::Unpriced);
        return Ok(Metered { quote: settings.prices.quote_as_free(&call), call, bound, refusal_if_public });
    };
    exchange.listed_model = quote.listed_name();
    exchange.record.provisional_price = quote.provisional_price();
    if exchange.record.provisional_price.is_some() {
        exchange.flag(Flag::Provisional);
    }
    let bound = match (quote.unbounded(), decision.amount(|rule| rule.reserve_usd)) {
        _ if exchange.is_uncapped() => Bound::NoBudget,
        (None, Some(amount)) if call.route().is_compaction => Bound::ProvenOrByRule(amount),
        (None, _) => Bound::Proven,
        (Some(_), Some(amount)) => Bound::ByRule(amount),
        (Some(_), None) => Bound::ByApproval(quote.worst_case(quote.output_tokens()).min(APPROVED_RESERVE)),
    };
    Ok(Metered { call, quote, bound, refusal_if_public: None })
}

/// For the first call to an alias. None if its reply would not show the price, or its text has no bound.
fn assumed_quote(prices: &Prices, call: &ModelCall) -> Option<Quote> {
    let quote = prices.quote_as_dear(call);
    let is_unbounded = quote.unbounded().is_some() && !matches!(call.route().format(), Format::Task(_));
    (!call.is_background() && !is_unbounded).then_some(quote)
}

fn is_free_at_a_router(head: &http::request::Parts) -> bool {
    const FREE: [&str; 5] = ["/count_tokens", "/input_tokens", ":countTokens", "/files", "/conversations"];
    let is_read = head.method.is_safe() && !head.headers.contains_key(http::header::UPGRADE);
    is_read || head.method == http::Method::DELETE || FREE.iter().any(|end| head.uri.path().ends_with(end))
}

fn unmetered(call: &Call) -> Refusal {
    let (method, path, host) =
        (&call.head.method, shorten(call.head.uri.path(), 200), call.target.host.as_str());
    Reason::UnpricedModel
        .because(format!("{method} {path} on {host} may be billed, and Tollgate cannot meter it."))
        .remedy("To allow it, give a rule for that path a flat `price_usd` (0 if it is free).")
}

fn has_field_mask(head: &http::request::Parts) -> bool {
    let mut fields = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    head.headers.contains_key("x-goog-fieldmask")
        || fields.any(|(name, _)| name.trim_start_matches('$') == "fields")
}

pub fn unbounded(why: String) -> Refusal {
    Reason::BadRequest
        .because(format!("The cost of this model call cannot be bounded: {}.", why.trim_end_matches('.')))
}
