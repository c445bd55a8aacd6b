//! Sending an admitted request, and passing on its reply: scrubbed of real keys, metered and settled.

pub mod compressed;
mod issued;
mod job;
pub mod meter;
pub mod pinned;
pub mod reply;

use http::{Request, Response, StatusCode};

use crate::base::body::Body;
use crate::base::money::Money;
use crate::base::refusal::{Reason, Refusal};
use crate::proxy::admit::{Billing, Permit};
use crate::proxy::exchange::{Exchange, headers};
use crate::spend::reservation::Charge;
use crate::upstream::Line;

/// Sends once and returns the head of the reply. On the way it keeps the exchange's charge up to date.
pub async fn send(
    exchange: &mut Exchange,
    request: Box<Request<Body>>,
    line: Line,
    permit: &Permit,
) -> Result<Response<Body>, Refusal> {
    let may_switch = request.headers().contains_key(http::header::UPGRADE);
    let is_read = request.method().is_safe();
    exchange.sending();
    let sent = {
        let (upstream, exchange) = (&permit.settings().upstream, &*exchange);
        let (may_repeat, owner) = (permit.may_repeat(exchange), exchange.memory_owner());
        let confirm_again = async { Box::pin(permit.confirm_again(exchange)).await };
        tokio::select! {
            biased;
            () = exchange.run.ended() => return Err(exchange.run.ended_refusal()),
            sent = upstream.send(line, permit.addresses(), request, may_repeat, owner, confirm_again) => sent,
        }
    };
    let response = sent.map_err(|failure| {
        if !failure.maybe_sent {
            exchange.charge = Charge::Exactly(Money::ZERO);
            exchange.delivery.iter_mut().for_each(|delivery| delivery.not_sent(&failure.refusal.message));
        }
        failure.refusal
    })?;
    exchange.has_taken_effect = !is_read;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS && !may_switch {
        return Err(Reason::UpstreamFailed.because("The server switched protocols without being asked to."));
    }
    exchange.hold(headers::excess_bytes(response.headers()))?;
    exchange.answered(response.status());
    if response.status() == StatusCode::UNAUTHORIZED
        && let Some(used) = exchange.record.credential.as_deref().and_then(|name| permit.credential(name))
    {
        exchange.state.broker.invalidate(used, &exchange.run);
    }
    match permit.billing {
        // A redirect is the usual sign that a POST has worked.
        Billing::Flat(price) if response.status().as_u16() < 400 => exchange.charge = Charge::Exactly(price),
        _ if was_rejected(response.status()) => exchange.charge = Charge::Exactly(Money::ZERO),
        _ => {}
    }
    Ok(response)
}

/// Answers with a refusal. A reservation is settled first, so that a client that tries again finds the money free.
pub async fn refuse(exchange: Exchange, refusal: Refusal) -> Response<Body> {
    let settling =
        exchange.reservation.is_some().then(|| (exchange.state.store.clone(), exchange.run.clone()));
    let response = exchange.refuse(refusal);
    if let Some((store, run)) = settling {
        // An ended run's connections are about to be cut, and its refusal must not wait for a slow disk.
        tokio::select! {
            () = run.ended() => {}
            _ = store.flush_under(run.lock()) => {}
        }
    }
    response
}

/// A gateway's timeout (504, or Cloudflare's 524) does not show that the work behind it was not done.
fn was_rejected(status: StatusCode) -> bool {
    status.as_u16() >= 300 && !matches!(status.as_u16(), 504 | 524)
}
