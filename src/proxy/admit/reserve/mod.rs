//! Reserving: committing a call's worst case against the budget, in one transaction of the store.
//!
//! A call that does not fit has its input counted, gets a lower output limit, or waits for those in flight. Only
//! then is it refused, or a person asked for more money. The reservation stays with the exchange, which settles it.

mod count_input;
mod top_up;

use std::borrow::Cow;
use std::sync::Arc;

use tokio::time::Instant;

use super::Stop;
use super::price::{Billing, Bound, Metered, Priced};
use super::vet::Vetted;
use crate::audit::{Flag, Record};
use crate::base::money::Money;
use crate::spend::period;
use crate::spend::reservation::{self, Admission, Reservation};
use crate::store::ledger::Cap;
use crate::store::ledger::share::Need;
use crate::upstream::route::Addresses;

/// Proof that the call is free, or that what its [`Bound`] asks for is set aside.
pub(super) struct Reserved<'a> {
    pub priced: Priced<'a>,
    pub addresses: Option<Addresses>,
    _proof: (),
}

/// A call's claim on the budget, which lasts from one round to the next.
#[derive(Default)]
pub(super) struct Claim {
    /// When it began to wait for money.
    since: Option<Instant>,
    /// The latest count of its input.
    input_tokens: Option<u64>,
    is_tokenized: bool,
    has_asked_provider: bool,
    /// What its latest reservation was made for.
    terms: Option<(Need, Arc<[Cap]>)>,
    /// That reservation, between rounds. If the terms stay the same, the call need not queue again.
    kept: Option<Reservation>,
}

enum Counter {
    Tokenizer,
    Provider,
}

impl Claim {
    pub fn keep(&mut self, reservation: Option<Reservation>) {
        self.kept = reservation;
    }

    /// How the input can still be counted. The tokenizer comes first, since it sends nothing.
    fn next_count(&self, Metered { call, bound, .. }: &Metered) -> Option<Counter> {
        match bound {
            Bound::NoBudget | Bound::Unknown(_) | Bound::ByRule(_) | Bound::ByApproval(_) => None,
            _ if !self.is_tokenized && call.has_tokenizer() => Some(Counter::Tokenizer),
            _ if !self.has_asked_provider && call.is_countable() => Some(Counter::Provider),
            _ => None,
        }
    }
}

pub(super) async fn reserve(Vetted { mut priced, addresses, .. }: Vetted<'_>) -> Result<Reserved<'_>, Stop> {
    if let Billing::Model(metered) = &priced.billing
        && matches!(metered.bound, Bound::Unknown(_))
    {
        // The call that goes first may need the money that an earlier round reserved.
        priced.judged.round.history.claim.keep(None);
        let exchange = &mut *priced.judged.round.exchange;
        let first_call = Box::pin(exchange.state.first_calls.wait(&exchange.run)).await?;
        if exchange.run.history.learned.knows_model_of(&metered.call) {
            return Err(Stop::Stale);
        }
        exchange.first_call = Some(first_call);
    }
    if need_of(&mut priced).is_some() {
        Box::pin(fit_into_budget(&mut priced, addresses.as_ref())).await?;
    }
    Ok(Reserved { priced, addresses, _proof: () })
}

async fn fit_into_budget(priced: &mut Priced<'_>, addresses: Option<&Addresses>) -> Result<(), Stop> {
    while let Some(need) = need_of(priced) {
        let round = &mut priced.judged.round;
        let (exchange, claim) = (&mut *round.exchange, &mut round.history.claim);
        let caps: Arc<[Cap]> = period::caps(&round.snapshot.settings.config.budgets, &exchange.run).into();
        // Only a call that is made counts as unbounded, so the flag goes on a copy.
        let mut record = Cow::Borrowed(&*exchange.record);
        if matches!(&priced.billing, Billing::Model(metered) if matches!(metered.bound, Bound::ByRule(_) | Bound::ByApproval(_)))
        {
            record.to_mut().flags.push(Flag::Unbounded);
        }
        let terms = Some((need, caps.clone()));
        let kept = claim.kept.take().filter(|_| claim.terms == terms);
        let admission = match kept {
            Some(kept) => Admission::Reserved(kept),
            None => {
                let since = *claim.since.get_or_insert_with(Instant::now);
                reservation::reserve(&exchange.state.store, &exchange.run, caps, need, since, &record).await?
            }
        };
        match admission {
            Admission::Reserved(reservation) => {
                if let Cow::Owned(flagged) = record {
                    *exchange.record = flagged;
                }
                exchange.record.reserved_usd = Some(reservation.amount);
                if let Billing::Model(metered) = &priced.billing {
                    limit_output(metered, reservation.amount, &mut exchange.record);
                }
                (exchange.reservation, claim.terms) = (Some(reservation), terms);
                break;
            }
            Admission::Count => Box::pin(count(priced, addresses)).await?,
            Admission::Refused(tightest) => {
                // The time that a person takes must not use up the call's wait for those in flight.
                claim.since = None;
                let takes_no_limit =
                    matches!(&priced.billing, Billing::Model(metered) if !metered.quote.takes_limit());
                Box::pin(top_up::ask(&mut priced.judged, &tightest, need, takes_no_limit)).await?;
            }
        }
    }
    Ok(())
}

async fn count(priced: &mut Priced<'_>, addresses: Option<&Addresses>) -> Result<(), Stop> {
    let (Billing::Model(metered), round) = (&priced.billing, &mut priced.judged.round) else { return Ok(()) };
    let tokens = match round.history.claim.next_count(metered) {
        Some(Counter::Tokenizer) => {
            round.history.claim.is_tokenized = true;
            // Slow even for a small body, since the tokenizer may have to be loaded.
            round.exchange.compute(usize::MAX, || metered.call.tokenize()).await
        }
        _ => {
            let tokens = count_input::count(priced, addresses).await?;
            priced.judged.round.history.claim.has_asked_provider = true;
            tokens
        }
    };
    let claim = &mut priced.judged.round.history.claim;
    claim.input_tokens = tokens.or(claim.input_tokens);
    Ok(())
}

/// None if the call costs nothing, or no budget applies to it.
fn need_of(Priced { judged, billing, .. }: &mut Priced<'_>) -> Option<Need> {
    let claim = &judged.round.history.claim;
    match billing {
        Billing::Flat(price) => Some(Need::exactly(*price)),
        Billing::Model(metered) if !matches!(metered.bound, Bound::NoBudget) => {
            if let Some(tokens) = claim.input_tokens {
                metered.quote = metered.quote.with_input_tokens(tokens);
            }
            Some(need(metered, claim.next_count(metered).is_some()))
        }
        _ => None,
    }
}

fn need(metered: &Metered, may_count: bool) -> Need {
    let quote = metered.bounding_quote();
    let most = match metered.bound {
        // At least a nanodollar: a reservation of zero would fit even a budget that is already overspent.
        Bound::ByRule(amount) => return Need::exactly(amount.max(Money::from_nanos(1))),
        Bound::ByApproval(amount) => amount,
        Bound::ProvenOrByRule(for_output) => {
            let full = quote.worst_case(quote.output_tokens());
            let least = full.min(quote.worst_case(0) + for_output);
            return Need {
                least,
                comfortable: full,
                full,
                count_saves: may_count.then(|| quote.unmeasured_cost()),
            };
        }
        Bound::Proven | Bound::NoBudget | Bound::Unknown(_) => Money::MAX,
    };
    let (least, asked) = (quote.least_output_tokens(), quote.output_tokens());
    let at = |tokens| quote.worst_case(tokens).min(most);
    Need {
        least: at(least),
        comfortable: at(quote.ordinary_output_tokens()),
        full: at(asked),
        count_saves: may_count.then(|| quote.unmeasured_cost()),
    }
}

/// Records the output limit that `amount` pays for. It is written into the call once that is admitted.
fn limit_output(metered: &Metered, amount: Money, record: &mut Record) {
    let quote = metered.bounding_quote();
    let asked = quote.output_tokens();
    let affordable = || quote.affordable_output(amount).unwrap_or(quote.least_output_tokens());
    let limit = match metered.bound {
        Bound::ByRule(_) => asked,
        Bound::ProvenOrByRule(_) => {
            record.flags.extend((amount < quote.worst_case(asked)).then_some(Flag::Unbounded));
            asked
        }
        Bound::ByApproval(most) if amount == most => asked,
        // A local server rejects a limit that is beyond its context window.
        Bound::Unknown(_) if amount < quote.worst_case(asked) => {
            affordable().min(quote.ordinary_output_tokens())
        }
        _ => affordable(),
    };
    record.input_bound = Some(quote.input_tokens());
    record.flags.extend((limit < asked).then_some(Flag::Lowered));
    record.output_limit = (limit < asked || quote.needs_limit()).then_some(limit);
}
