//! The request path. Each step hands the next a value that only it can make.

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
use super::{carried, judge, leak, pinned, reserve, self_service, send, upload};
use crate::base::body::Body;
use crate::base::refusal::Refusal;
use crate::base::target::Target;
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
    let seat = fault.map_or_else(|| gate.seats.take(run.root()), Err);
    let mut exchange = Exchange::open(gate, run);
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let seated = seat.and_then(|seat| {
        let backlog = exchange.seat.insert(seat).backlog.clone();
        Ok((Call::normalise(request.map(|body| backlog.watch(body)), tunnel.as_ref())?, backlog))
    });
    let (mut call, backlog) = match seated {
        Ok(seated) => seated,
        Err(refusal) => {
            let place =
                tunnel.map_or_else(|| uri.host().unwrap_or_default().to_owned(), |tunnel| tunnel.to_string());
            exchange.describe(&method, &format!("{}{}", place, uri.path()));
            return exchange.refuse(refusal);
        }
    };
    exchange.describe(&method, &call.url());
    if self_service::is_for_us(&call.target) {
        return Box::pin(self_service::answer(exchange, call)).await;
    }
    let gate = exchange.gate.clone();
    let service = gate.settings().service(&call.target);
    exchange.shape = Shape::for_caller(service.as_ref().map(|service| service.api), &call.head.headers);
    call.is_metered = service.is_some();
    if let Err(refusal) = read(&mut exchange, &mut call, service.as_ref()).await {
        call.discard();
        return exchange.refuse(refusal);
    }
    let response = match exchange.shape.clone() {
        Shape::Mcp(messages, Some(session)) => {
            mcp::accept_early(&gate, session, pass(exchange, call, service), messages).await
        }
        _ => pass(exchange, call, service).await,
    };
    response.map(|body| backlog.watch(body))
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
    match mcp::unless_cancelled(cancellation, clear(&mut exchange, &mut call, service)).await {
        Ok(cleared) => {
            if matches!(exchange.shape, Shape::Push(_)) {
                // A failure from here on may come in the middle of the pack, where git heeds only an error status.
                exchange.shape = Shape::Git;
            }
            let response = send::deliver(exchange, call, cleared).await;
            match model_request {
                Some(request) => request.screen(response).await,
                None => response,
            }
        }
        Err(refusal) if matches!(exchange.shape, Shape::Push(_)) => {
            let rejection = exchange.refuse(refusal);
            call.discard_pack().await;
            rejection
        }
        Err(refusal) => {
            call.discard();
            exchange.refuse(refusal)
        }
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
