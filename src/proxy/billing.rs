//! What a call will be billed by. This goes by its host, whichever rule allowed it.

use super::approve::Worry;
use super::call::Call;
use super::exchange::Exchange;
use super::judge::Judged;
use crate::audit::Flag;
use crate::base::money::Money;
use crate::base::refusal::{Reason, Refusal};
use crate::base::text::shorten;
use crate::provider::{Endpoint, ModelCall, Quote, Route, Service};

/// The most that an approval of an unbounded call sets aside.
const APPROVED_RESERVE: Money = Money::from_nanos(1_000_000_000);

pub enum Billing {
    Free,
    Flat(Money),
    Model(Box<Metered>),
    /// A look at a background job, whose reply may settle it.
    Job {
        id: String,
        route: Route,
    },
    /// A WebSocket on which each call is metered.
    Socket(Route),
}

pub struct Metered {
    pub call: ModelCall,
    pub quote: Quote,
    pub bound: Bound,
}

pub enum Bound {
    Proven,
    /// No budget applies.
    Needless,
    /// There is none, and a rule says what to set aside.
    ByRule(Money),
    /// There is none, and a person must agree to that.
    ByApproval(Money),
}

impl Billing {
    pub async fn of(
        exchange: &mut Exchange,
        call: &mut Call,
        judged: &Judged,
        service: Option<Service>,
    ) -> Result<Self, Refusal> {
        let flat = judged.decision.price.map(Self::Flat);
        let Some(service) = service else { return Ok(flat.unwrap_or(Self::Free)) };
        let (host, path) = (call.target.host.as_str(), call.head.uri.path());
        match call.endpoint(&service) {
            Endpoint::Free => Ok(Self::Free),
            Endpoint::Socket(route) => Ok(Self::Socket(route)),
            Endpoint::Stored { id, route } => Ok(Self::Job { id, route }),
            // Every profile must agree to it, or a child could open an endpoint by pricing it at nothing.
            Endpoint::Unmetered => {
                flat.filter(|_| judged.decision.amount(|rule| rule.price_usd).is_some()).ok_or_else(|| {
                    let message = format!(
                        "{} {} on {host} may be billed, and Tollgate cannot meter it.",
                        call.head.method,
                        shorten(path, 200)
                    );
                    Reason::UnpricedModel.because(message).remedy(
                        "To allow it, give a rule for that path a flat `price_usd` (0 if it is free).",
                    )
                })
            }
            // Google's field masks can leave the usage out of a reply, or part of it.
            Endpoint::Model(_) if has_field_mask(&call.head) => {
                Err(unreadable("a `fields` mask could hide its usage".into()))
            }
            Endpoint::Model(route) => {
                let content = call.content(&exchange.gate.memory, &exchange.run, "to bound its cost").await?;
                let parsed = exchange
                    .turn(content.len())
                    .await
                    .run(|| ModelCall::parse(&route, &call.head.headers, content.clone()));
                Self::model(exchange, judged, parsed.map_err(unreadable)?)
            }
        }
    }

    pub fn model(exchange: &mut Exchange, judged: &Judged, call: ModelCall) -> Result<Self, Refusal> {
        exchange.record.model = Some(shorten(&exchange.mask(call.model()), 200).into_owned());
        let quote = match judged.settings.prices.quote(&call) {
            Err(_) if exchange.is_uncapped() => {
                exchange.flag(Flag::Unpriced);
                judged.settings.prices.quote_as_free(&call)
            }
            quoted => quoted.map_err(|unpriced| Reason::UnpricedModel.because(unpriced.to_string()))?,
        };
        let bound = match (quote.unbounded(), judged.decision.amount(|rule| rule.reserve_usd)) {
            _ if exchange.is_uncapped() => Bound::Needless,
            (None, _) => Bound::Proven,
            (Some(_), Some(amount)) => Bound::ByRule(amount),
            (Some(_), None) => {
                Bound::ByApproval(quote.worst_case(quote.output_tokens()).min(APPROVED_RESERVE))
            }
        };
        Ok(Self::Model(Box::new(Metered { call, quote, bound })))
    }

    /// Why a person must agree to this call even if the policy allows it.
    pub fn worry(&self, call: &Call) -> Option<Worry> {
        let Self::Model(metered) = self else { return None };
        let Bound::ByApproval(amount) = metered.bound else { return None };
        let note = format!(
            "Its cost has no upper bound ({}): up to {amount} is set aside, and it may cost more than that and pass the budget.",
            metered.quote.unbounded()?
        );
        let remedy = "To allow such calls, set `reserve_usd` on a rule that matches them.";
        Some(Worry::new("spend.unbounded", call, note, remedy.into()))
    }
}

fn has_field_mask(head: &http::request::Parts) -> bool {
    let mut fields = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    head.headers.contains_key("x-goog-fieldmask")
        || fields.any(|(name, _)| name.trim_start_matches('$') == "fields")
}

pub fn unreadable(why: String) -> Refusal {
    Reason::BadRequest
        .because(format!("The cost of this model call cannot be bounded: {}.", why.trim_end_matches('.')))
}
