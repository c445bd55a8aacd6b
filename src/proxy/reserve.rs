//! Fitting a call into the budget: wait, count its input, lower its output limit, and only then refuse or ask.

use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, EXPECT, HeaderValue};
use http_body_util::{BodyExt, Limited};

use super::approve::{self, Permit};
use super::billing::{Billing, Bound, Metered};
use super::call::Call;
use super::exchange::Exchange;
use super::question::shown;
use crate::approval::{Question, TopUp};
use crate::audit::Flag;
use crate::base::body;
use crate::base::crypto::hash;
use crate::base::money::Money;
use crate::base::refusal::{Reason, Refusal};
use crate::config::file::AtBudget;
use crate::credential::swap::Swaps;
use crate::provider::Quote;
use crate::spend::ledger::Tightest;
use crate::spend::period;
use crate::spend::reservation::{self, Admission};
use crate::spend::share::Need;
use crate::upstream::route::Vetted;

/// Few replies are longer. A lowered limit goes under this only when little is left.
const COMFORTABLE_OUTPUT: u64 = 4096;
const COUNT_WITHIN: Duration = Duration::from_secs(10);
const MAX_COUNT_REPLY: usize = 64 << 10;
const RAISE: &str = "To allow it, raise `--budget` or `limits.budget_usd`.";

/// Leaves the reservation with the exchange, and the body to send with the call.
pub async fn reserve(
    exchange: &mut Exchange,
    call: &mut Call,
    permit: &Permit,
    vetted: &Vetted,
    swaps: &Swaps,
    billing: &mut Billing,
) -> Result<(), Refusal> {
    let (mut since, mut may_count) = (Instant::now(), true);
    let amount = loop {
        let need = match billing {
            Billing::Flat(price) => Need::exactly(*price),
            Billing::Model(metered) if matches!(metered.bound, Bound::Needless) => {
                call.rewrite(metered.call.body(None));
                return Ok(());
            }
            Billing::Model(metered) => need(metered, may_count),
            _ => return Ok(()),
        };
        // Only a call that is made counts as unbounded.
        let mut record = exchange.record.clone();
        let is_unbounded =
            matches!(billing, Billing::Model(metered) if !matches!(metered.bound, Bound::Proven));
        record.flags.extend(is_unbounded.then_some(Flag::Unbounded));
        let caps = period::caps(&exchange.gate.settings().config.budgets, &exchange.run).into();
        match reservation::reserve(&exchange.gate.store, &exchange.run, caps, need, since, &record).await? {
            Admission::Reserved(reservation) => {
                exchange.record = record;
                break exchange.reservation.insert(reservation).amount;
            }
            Admission::Refused(tightest) => {
                Box::pin(top_up(exchange, call, permit, &tightest, need)).await?;
                // The time that the person took must not use up the call's patience with those in flight.
                since = Instant::now();
            }
            Admission::Count => {
                may_count = false;
                if let Billing::Model(metered) = billing {
                    let counting = count_input(exchange, call.head.clone(), permit, vetted, swaps, metered);
                    // Without a count the wider bound stands, which is safe.
                    if let Ok(Some(tokens)) = tokio::time::timeout(COUNT_WITHIN, Box::pin(counting)).await {
                        metered.quote = metered.quote.with_input_tokens(tokens);
                    }
                }
            }
        }
    };
    exchange.record.reserved_usd = Some(amount);
    if let Billing::Model(metered) = billing {
        let asked = metered.quote.output_tokens();
        let limit = match metered.bound {
            Bound::ByRule(_) => asked,
            Bound::ByApproval(most) if amount == most => asked,
            _ => metered.quote.affordable_output(amount).unwrap_or(metered.quote.least_output_tokens()),
        };
        exchange.record.flags.extend((limit < asked).then_some(Flag::Lowered));
        exchange.record.output_limit = (limit < asked || metered.quote.needs_limit()).then_some(limit);
        call.rewrite(metered.call.body(exchange.record.output_limit));
    }
    Ok(())
}

fn need(metered: &Metered, may_count: bool) -> Need {
    let quote: &Quote = &metered.quote;
    let most = match metered.bound {
        // Nothing would always fit, even in a budget that such calls have long passed.
        Bound::ByRule(amount) => return Need::exactly(amount.max(Money::from_nanos(1))),
        Bound::ByApproval(amount) => amount,
        Bound::Proven | Bound::Needless => Money::MAX,
    };
    let (least, asked) = (quote.least_output_tokens(), quote.output_tokens());
    let at = |tokens| quote.worst_case(tokens).min(most);
    Need {
        least: at(least),
        comfortable: at(COMFORTABLE_OUTPUT.max(least).min(asked)),
        full: at(asked),
        countable: may_count && matches!(metered.bound, Bound::Proven) && metered.call.is_countable(),
    }
}

/// Asks the provider's free endpoint, with the call's own key. That sends the same content to the same host.
async fn count_input(
    exchange: &Exchange,
    mut head: http::request::Parts,
    permit: &Permit,
    vetted: &Vetted,
    swaps: &Swaps,
    metered: &Metered,
) -> Option<u64> {
    let count = metered.call.count_request()?;
    // The query may hold the key, but `alt=sse` would ask for the count as a stream.
    let query = head
        .uri
        .query()
        .unwrap_or_default()
        .split('&')
        .filter(|field| !field.is_empty() && !field.starts_with("alt="));
    let query = query.collect::<Vec<_>>().join("&");
    head.uri = if query.is_empty() { count.path } else { format!("{}?{query}", count.path) }.parse().ok()?;
    for name in [CONTENT_ENCODING, ACCEPT_ENCODING, EXPECT] {
        head.headers.remove(name);
    }
    head.headers.insert(CONTENT_LENGTH, count.body.len().into());
    head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    if !swaps.cover(vetted.target(), &head) {
        return None;
    }
    let mut counting = Exchange::open(exchange.gate.clone(), exchange.run.clone());
    counting.describe(&head.method, &format!("{}{}", vetted.target(), head.uri));
    counting.record.message =
        Some("Tollgate counted the input of a call that did not fit the budget.".into());
    counting.record.verdict = Some("allow".into());
    swaps
        .apply(&counting.gate.broker, &counting.run, vetted.target(), &mut head, Some(&count.body))
        .await
        .ok()?;
    let line = permit.judged().settings.upstream.line(vetted, head.version).await.ok()?;
    counting.sending();
    let request = http::Request::from_parts(head, body::whole(count.body));
    let response = line.send(request, false, exchange.memory_owner()).await.ok()?;
    counting.record.status = Some(response.status().as_u16());
    let reply = Limited::new(response.status().is_success().then(|| response.into_body())?, MAX_COUNT_REPLY)
        .boxed_unsync();
    metered.call.read_count(&reply.collect().await.ok()?.to_bytes())
}

/// Returns once a person has raised the budget; otherwise it is the refusal.
async fn top_up(
    exchange: &mut Exchange,
    call: &mut Call,
    permit: &Permit,
    tightest: &Tightest,
    need: Need,
) -> Result<(), Refusal> {
    let Tightest { run, cap, budget, room, .. } = tightest;
    let in_flight = room.unspent - room.free;
    let held = if in_flight > Money::ZERO {
        format!(", and calls in flight hold {in_flight} of that")
    } else {
        String::new()
    };
    if let Some([adjective, renewal, key]) = cap.as_ref().map(period::Cap::words) {
        let message = format!(
            "The {run} has {} left of a {adjective} budget of {budget}{held}. This call could cost {}. All runs \
             of the {run} share that budget, and it starts again {renewal}.",
            room.unspent, need.least
        );
        return Err(Reason::BudgetExhausted
            .because(message)
            .remedy(format!("To allow it, raise `budget.{key}`.")));
    }
    let facts = format!(
        "The run {run} has {} left of its {budget} budget{held}. This call could cost {}.",
        room.unspent, need.least
    );
    let exhausted = |more: &str| Reason::BudgetExhausted.because(format!("{facts}{more}")).remedy(RAISE);

    let judged = permit.judged();
    let owner = exchange.run.lineage.iter().zip(&judged.profiles).find(|(id, _)| *id == run);
    if owner.is_none_or(|(_, profile)| profile.limits.at_budget == AtBudget::Deny)
        || !approve::is_attended(exchange, judged)
    {
        return Err(exhausted(""));
    }
    // As much again as the run began with, or more if this one call needs it.
    let amount_usd = tightest.first_budget.max(need.comfortable - room.free);
    let mut question = Question {
        summary: format!(
            "Raise the budget of {run} by {amount_usd}, from {budget} to {}",
            *budget + amount_usd
        ),
        notes: vec![facts.clone()],
        concerns: Vec::new(),
        top_up: Some(TopUp { run: run.clone(), amount_usd }),
    };
    // Every call that finds this budget used up joins the one question.
    let fingerprint = hash([b"top up", run.as_bytes(), &budget.nanos().to_be_bytes()]);
    let content = match exchange.record.model {
        Some(_) => call.content(&exchange.gate.memory, &exchange.run, "to show it to an approver").await?,
        None => Bytes::new(),
    };
    let with_body = exchange.turn(content.len()).await.run(|| shown(exchange, call, &content));
    // The question is about money, and can be answered without the call's body.
    let request = with_body.or_else(|_| {
        question.notes.push("The call's body is too large to be shown.".into());
        shown(exchange, call, &[])
    })?;
    let asking = approve::Asking { fingerprint, question, request, remedy: RAISE.into(), patience: None };
    match approve::ask(exchange, judged, asking).await {
        Ok(release) => {
            exchange.released_by(&release);
            super::judge::judge(exchange, call).await.map(drop)
        }
        Err(refusal) if matches!(refusal.reason, Reason::ApprovalDenied | Reason::ApprovalExpired) => {
            Err(exhausted(&format!(" No top-up was given. {}", refusal.message)))
        }
        Err(refusal) => Err(refusal),
    }
}
