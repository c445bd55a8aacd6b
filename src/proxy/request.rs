//! The request path. Each step hands the next a value that only it can make.

use std::pin::pin;
use std::sync::Arc;

use http::{Request, Response};

use super::approve::{self, Permit};
use super::billing::Billing;
use super::call::Call;
use super::exchange::Exchange;
use super::gate::Gate;
use super::mcp::{self, Screen};
use super::refusal::Shape;
use super::reply_tools::ModelRequest;
use super::{carried, headers, judge, leak, pinned, reserve, self_service, send, upload};
use crate::base::body::{self, Body};
use crate::base::refusal::Refusal;
use crate::base::target::Target;
use crate::base::tasks::give_way;
use crate::credential::swap;
use crate::provider::Service;
use crate::run::{Run, limits};
use crate::upstream::route::Vetted;

/// A call that has passed every check and carries its real key.
pub struct Cleared {
    pub permit: Permit,
    pub vetted: Vetted,
    pub billing: Billing,
    pub screen: Option<Box<Screen>>,
    pub pinned: Option<pinned::Document>,
}

/// `fault` is set if the connection that the request came on rules it out.
pub async fn handle(
    gate: Arc<Gate>,
    run: Arc<Run>,
    tunnel: Option<Target>,
    request: Request<Body>,
    fault: Option<Refusal>,
) -> Response<Body> {
    let mut exchange = Exchange::open(gate.clone(), run);
    let mut call = match admit(&mut exchange, tunnel.as_ref(), request, fault) {
        Ok(call) => call,
        Err(refusal) => return exchange.refuse(refusal),
    };
    if self_service::is_for_us(&call.target) {
        return Box::pin(self_service::answer(exchange, call)).await;
    }
    let (service, buffers) = (gate.settings().service(&call.target), exchange.buffers());
    exchange.shape = Shape::for_caller(service.as_ref().map(|service| service.api), &call.head.headers);
    call.is_metered = service.is_some();
    if let Err(refusal) = read(&mut exchange, &mut call, service.as_ref()).await {
        return Box::pin(call.refuse(exchange, refusal)).await;
    }
    let response = match exchange.shape.clone() {
        Shape::Mcp(messages, Some(session)) => {
            mcp::accept_early(&gate, session, Box::pin(pass(exchange, call, service)), messages).await
        }
        _ => pass(exchange, call, service).await,
    };
    give_way().await;
    response.map(|content| body::charged(content, &buffers))
}

/// Seats the request and puts it in its normal form. Either way, the record says what was asked for.
fn admit(
    exchange: &mut Exchange,
    tunnel: Option<&Target>,
    request: Request<Body>,
    fault: Option<Refusal>,
) -> Result<Call, Refusal> {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let size = headers::excess_bytes(request.headers())
        + 3 * uri.path_and_query().map_or(0, |path| path.as_str().len());
    let seated = fault.map_or_else(|| exchange.gate.seats.take(exchange.run.root(), size), Err);
    let call =
        seated.map(|seat| exchange.seat = Some(seat.into())).and_then(|()| Call::normalise(request, tunnel));
    let url = call.as_ref().map(Call::url).unwrap_or_else(|_| {
        tunnel.map_or_else(|| uri.host().unwrap_or_default().to_owned(), Target::to_string) + uri.path()
    });
    exchange.describe(&method, &url);
    call
}

/// What follows sees no real key that the agent has sent, so none is shown to an approver or kept with a held call.
async fn read(exchange: &mut Exchange, call: &mut Call, service: Option<&Service>) -> Result<(), Refusal> {
    leak::replace_for_model(exchange, call, service).await?;
    carried::find(exchange, call, service).await?;
    leak::stop(exchange, call).await
}

async fn pass(mut exchange: Exchange, mut call: Call, service: Option<Service>) -> Response<Body> {
    let model_request = match ModelRequest::of(&exchange, &call, service.as_ref()) {
        Some(resent) if let Some(held) = resent.held_reply() => {
            return Box::pin(resent.join(exchange, call, held)).await;
        }
        other => other,
    };
    let cancellation = exchange.gate.mcp.watch(&exchange.run, &call);
    let cleared = mcp::unless_cancelled(cancellation, pin!(clear(&mut exchange, &mut call, service))).await;
    let response = match cleared {
        Ok(cleared) => send::deliver(exchange, call, cleared).await,
        Err(refusal) => return Box::pin(call.refuse(exchange, refusal)).await,
    };
    match model_request {
        Some(request) => request.screen(response).await,
        None => response,
    }
}

/// Nothing is resolved or dialled before the call is permitted: a DNS query alone can carry data out.
async fn clear(
    exchange: &mut Exchange,
    call: &mut Call,
    service: Option<Service>,
) -> Result<Cleared, Refusal> {
    let (gate, run) = (exchange.gate.clone(), exchange.run.clone());
    gate.store.ready().await?;

    let judged = judge::judge(exchange, call).await?;
    // A call that its key or its price would stop is refused before anybody is asked about it.
    let swaps = swap::claim(&run, &judged.profiles, &call.target, &call.head)?;
    if swaps.need_body(&call.head) {
        call.content(&gate.memory, &run, "to sign it").await?;
    }
    exchange.is_notional = swaps.are_logins();
    let mut billing = Billing::of(exchange, call, &judged, service).await?;
    limits::count_request(&gate.store, &run).await?;

    let worry = billing.worry(call);
    let permit = approve::permit(exchange, call, judged, &swaps, worry).await?;
    let judge::Judged { decision, settings, profiles, .. } = permit.judged();
    let swaps =
        if permit.is_approved() { swap::claim(&run, profiles, &call.target, &call.head)? } else { swaps };
    exchange.record.credential = swaps.credential().map(str::to_owned);

    let vetted = settings.upstream.router.vet(&call.target, |ip| decision.opens(ip)).await?;
    reserve::reserve(exchange, call, &permit, &vetted, &swaps, &mut billing).await?;
    judge::add_marks(exchange, &decision.marks).await?;
    upload::watch(exchange, call, permit.judged());
    let screen = Screen::for_reply_to(exchange, call).map(Box::new);
    let pinned = decision.pins.then(|| pinned::Document::fetched_by(exchange, call)).flatten();
    let body = call.raw_if_read();
    swaps.apply(&gate.broker, &run, &call.target, &mut call.head, body.as_deref()).await?;
    Ok(Cleared { permit, vetted, billing, screen, pinned })
}
