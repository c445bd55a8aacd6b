//! Sending a cleared call, and starting its reply on the way back.

use http::{Method, Response, StatusCode};

use super::billing::Billing;
use super::call::Call;
use super::exchange::Exchange;
use super::refusal::Shape;
use super::request::Cleared;
use super::{headers, mcp, meter, reply, websocket};
use crate::base::body::Body;
use crate::base::money::Money;
use crate::base::refusal::{Reason, Refusal};
use crate::base::tasks::give_way;
use crate::spend::reservation::Charge;

pub async fn deliver(mut exchange: Exchange, mut call: Call, mut cleared: Cleared) -> Response<Body> {
    exchange.shape.note_cleared();
    if matches!(exchange.shape, Shape::Mcp(..)) {
        exchange.shape_charge = call.take_parsed_charge();
    }
    if let Some(handshake) = call.websocket.take() {
        return Box::pin(websocket::open(exchange, call, *handshake, cleared)).await;
    }
    if matches!(cleared.billing, Billing::Model(_) | Billing::Job { .. }) {
        return meter::deliver(exchange, call, cleared).await;
    }
    let is_head = call.head.method == Method::HEAD;
    let answered = async {
        let mut response = send(&mut exchange, call, &cleared).await?;
        if let Some(document) = cleared.pinned.take() {
            response = Box::pin(document.check(&mut exchange, response)).await?;
        }
        match cleared.screen.take() {
            Some(screen) => Box::pin(mcp::screened(*screen, response)).await,
            None => Ok(response),
        }
    };
    match answered.await {
        Ok(response) => reply::pass_on(exchange, response, &cleared, is_head).await,
        Err(refusal) => exchange.refuse(refusal),
    }
}

/// Sends once and returns the head of the reply. On the way it keeps the exchange's charge up to date.
pub async fn send(exchange: &mut Exchange, call: Call, cleared: &Cleared) -> Result<Response<Body>, Refusal> {
    let (run, upstream) = (exchange.run.clone(), &cleared.permit.judged().settings.upstream);
    let may_repeat = !cleared.permit.is_approved() && exchange.reservation.is_none();
    let may_switch = call.head.headers.contains_key(http::header::UPGRADE);
    let sending = async {
        give_way().await;
        let line = upstream.line(&cleared.vetted, call.head.version).await?;
        exchange.sending();
        line.send(call.into_request(), may_repeat, exchange.memory_owner()).await.map_err(|failure| {
            if !failure.maybe_sent {
                exchange.charge = Charge::Exactly(Money::ZERO);
            }
            failure.refusal
        })
    };
    let response = tokio::select! {
        biased;
        () = run.ended() => Err(run.ended_refusal()),
        response = sending => response,
    }?;
    if response.status() == StatusCode::SWITCHING_PROTOCOLS && !may_switch {
        return Err(Reason::UpstreamFailed.because("The server switched protocols without being asked to."));
    }
    exchange.hold(headers::excess_bytes(response.headers()))?;
    exchange.record.status = Some(response.status().as_u16());
    if response.status() == StatusCode::UNAUTHORIZED {
        let mut credentials =
            cleared.permit.judged().profiles.iter().flat_map(|profile| &profile.credentials);
        if let Some(used) = credentials.find(|own| Some(&own.name) == exchange.record.credential.as_ref()) {
            exchange.gate.broker.invalidate(used, &run);
        }
    }
    match cleared.billing {
        // A redirect is the usual sign that a POST has worked.
        Billing::Flat(price) if response.status().as_u16() < 400 => exchange.charge = Charge::Exactly(price),
        _ if was_rejected(response.status()) => exchange.charge = Charge::Exactly(Money::ZERO),
        _ => {}
    }
    Ok(response)
}

/// A gateway's timeout (504, or Cloudflare's 524) does not show that the work behind it was not done.
fn was_rejected(status: StatusCode) -> bool {
    status.as_u16() >= 300 && !matches!(status.as_u16(), 504 | 524)
}
