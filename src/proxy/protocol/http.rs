//! HTTP requests.

use std::sync::Arc;
use std::time::Duration;

use http::header::EXPECT;
use http::{Method, Request, Response};

use super::mcp::{self, ServerFilter};
use super::reply_tools::batch::ResultsRequest;
use super::reply_tools::{self, ModelRequest};
use super::{self_service, websocket};
use crate::base::batching::give_way;
use crate::base::body::Body;
use crate::base::refusal::Refusal;
use crate::base::target::Target;
use crate::proxy::admit::{Admitted, Call, Candidate, Outbound, Refused, admit, judge_only};
use crate::proxy::body::buffer;
use crate::proxy::exchange::error_format::ErrorFormat;
use crate::proxy::exchange::{Exchange, headers};
use crate::proxy::outbound::pinned::Document;
use crate::proxy::outbound::{self, meter, reply};
use crate::proxy::state::ProxyState;
use crate::quota;
use crate::run::Run;

const DRAIN_PACK_FOR: Duration = Duration::from_secs(600);

/// `fault` is set if the connection that the request came on rules it out.
pub async fn handle(
    state: Arc<ProxyState>,
    run: Arc<Run>,
    tunnel: Option<Target>,
    request: Request<Body>,
    fault: Option<Refusal>,
) -> Response<Body> {
    let (buffers, inspecting) = match open(Exchange::open(state, run), tunnel.as_ref(), request, fault) {
        Ok((exchange, call)) if self_service::is_for_us(&call.target) => {
            return Box::pin(self_service::answer(exchange, call)).await;
        }
        Ok((exchange, call)) => (exchange.buffers(), Candidate::inspect(exchange, call)),
        Err(refused) => return *refused,
    };
    give_way().await;
    let candidate = match inspecting.await {
        Ok(candidate) => candidate,
        Err(refused) => return Box::pin(refuse(refused)).await,
    };
    let response = match candidate.exchange().error_format.clone() {
        ErrorFormat::Mcp(messages, session) if let Some(answer) = messages.answer_about_own_task() => {
            match Box::pin(judge_only(candidate)).await {
                Ok(exchange) => mcp::answer_locally(exchange, session, &answer),
                Err(refused) => Box::pin(refuse(refused)).await,
            }
        }
        ErrorFormat::Mcp(messages, Some(session)) => {
            let state = candidate.exchange().state.clone();
            mcp::accept_early(&state, session, Box::pin(pass(candidate)), messages).await
        }
        _ => pass(candidate).await,
    };
    response.map(|content| quota::body::charged(content, &buffers))
}

/// Takes a slot for the request and normalises it. Either way, the record says what was asked for.
fn open(
    mut exchange: Exchange,
    tunnel: Option<&Target>,
    request: Request<Body>,
    fault: Option<Refusal>,
) -> Result<(Exchange, Call), Box<Response<Body>>> {
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let size = headers::excess_bytes(request.headers())
        + 3 * uri.path_and_query().map_or(0, |path| path.as_str().len());
    let has_slot = fault.map_or_else(|| exchange.take_slot(size), Err);
    let call = has_slot.and_then(|()| Call::http(request, tunnel, exchange.account()));
    let url = call.as_ref().map(Call::url).unwrap_or_else(|_| {
        tunnel.map_or_else(|| uri.host().unwrap_or_default().to_owned(), Target::to_string) + uri.path()
    });
    exchange.describe(&method, &url);
    match call {
        Ok(call) => Ok((exchange, call)),
        Err(refusal) => Err(exchange.refuse(refusal).into()),
    }
}

async fn pass(candidate: Candidate) -> Response<Body> {
    if let Some((resent, held)) = reply_tools::held_reply_to(&candidate) {
        return Box::pin(resent.join(candidate, held)).await;
    }
    let admitted = match admit(candidate).await {
        Ok(admitted) => admitted,
        Err(refused) => return Box::pin(refuse(refused)).await,
    };
    if let Some(client) = admitted.call().upgrade.clone() {
        return Box::pin(websocket::open(admitted, client)).await;
    }
    let model_request = ModelRequest::of(admitted.exchange(), admitted.call());
    let results_request = ResultsRequest::of(admitted.exchange(), admitted.call());
    let response = deliver(admitted).await;
    match (model_request, results_request) {
        (Some(request), _) => request.filter(response).await,
        (None, Some(request)) => request.filter(response),
        (None, None) => response,
    }
}

async fn deliver(admitted: Admitted) -> Response<Body> {
    let (exchange, call) = (admitted.exchange(), admitted.call());
    let mcp_filter = ServerFilter::for_reply_to(exchange, call).map(Box::new);
    let pinned = admitted.pins_reply().then(|| Box::new(Document::fetched_by(exchange, call)));
    let meters_reply = admitted.meters_reply();
    let Outbound { mut exchange, request, line, permit } = match admitted.into_request() {
        Ok(outbound) if meters_reply => return Box::pin(meter::deliver(outbound)).await,
        Ok(outbound) => outbound,
        Err(refused) => return Box::pin(refuse(refused)).await,
    };
    let is_head = request.method() == Method::HEAD;
    let answered = async {
        let mut response = outbound::send(&mut exchange, request, line, &permit).await?;
        if let Some(document) = pinned {
            response = Box::pin(document.check(&mut exchange, response)).await?;
        }
        match mcp_filter {
            Some(filter) => Box::pin(mcp::filtered(*filter, response)).await,
            None => Ok(response),
        }
    };
    match answered.await {
        Ok(response) => reply::pass_on(exchange, response, &permit, is_head).await,
        Err(refusal) => exchange.refuse(refusal),
    }
}

/// Answers with the refusal, and reads what the client is still sending.
pub(super) async fn refuse(refused: Refused) -> Response<Body> {
    let (exchange, Call { head, body, .. }, refusal) = refused.into_parts();
    let (is_push, unread) = (matches!(exchange.error_format, ErrorFormat::Push(_)), body.into_unread());
    let response = outbound::refuse(exchange, refusal).await;
    if is_push {
        // git hangs if the report on a push comes before it has sent the whole pack.
        buffer::discard(unread, DRAIN_PACK_FOR).await;
    } else if !head.headers.contains_key(EXPECT) {
        buffer::drain(unread);
    }
    response
}
