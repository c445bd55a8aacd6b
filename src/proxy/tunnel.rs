//! A CONNECT tunnel. It is accepted unjudged and TLS is ended here, so that each request in it is judged
//! and a refusal is a reply that the client can read.

use std::pin::pin;
use std::sync::Arc;

use http::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use tokio_rustls::TlsAcceptor;

use super::client::Client;
use super::exchange::Exchange;
use super::gate::Gate;
use super::opening::{self, EVERY_NAME, HANDSHAKE_WITHIN, Opening};
use super::replay::Replay;
use super::seats::Seat;
use super::wire::Wire;
use super::{connection, passthrough, request};
use crate::base::body::{self, Body};
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::run::Run;
use crate::upstream::dial::Duplex;

pub fn accept(gate: Arc<Gate>, run: Arc<Run>, mut request: Request<Body>) -> Response<Body> {
    let authority = request.uri().authority().map_or("", |authority| authority.as_str());
    // RFC 9110, section 9.3.6: CONNECT has no default port.
    let parsed = Target::parse(authority, true)
        .and_then(|target| request.uri().port().map(|_| target).ok_or_else(|| "the port is missing".into()));
    let target = match parsed {
        Ok(target) => target,
        Err(why) => {
            let mut exchange = Exchange::open(gate, run);
            exchange.describe(&Method::CONNECT, request.uri().host().unwrap_or_default());
            return exchange.refuse(Reason::BadRequest.because(format!("No tunnel was opened: {why}.")));
        }
    };
    let upgrade = hyper::upgrade::on(&mut request);
    gate.clone().spawn(async move {
        // Taking the socket back out of hyper frees the buffers of the outer connection.
        let Ok(Ok(parts)) = upgrade.await.map(|upgraded| upgraded.downcast::<TokioIo<Wire<Client>>>()) else {
            return;
        };
        let (socket, early) = (parts.io.into_inner().stream, parts.read_buf.to_vec());
        drop(parts.read_buf);
        let seat = socket.seat.clone();
        connection::while_seated(&run, &seat, pin!(serve(&gate, &run, target, socket, early))).await;
    });
    Response::new(body::whole(""))
}

/// `early` holds what the client has sent so far.
pub async fn serve(
    gate: &Arc<Gate>,
    run: &Arc<Run>,
    mut target: Target,
    mut socket: Client,
    mut early: Vec<u8>,
) {
    let opening = tokio::time::timeout(HANDSHAKE_WITHIN, Box::pin(opening::read(&mut socket, &mut early)));
    let Some(Ok(Some(opening))) = gate.draining.child_token().run_until_cancelled(opening).await else {
        return;
    };
    let (seat, stream) = (socket.seat.clone(), Replay::new(early, socket));
    let Opening::Tls { server_name: named } = opening else {
        target.tls = false;
        let is_h2 = matches!(opening, Opening::Http2);
        return serve_requests(gate, run, target, None, stream, &seat, is_h2).await;
    };
    // An isolated client that looks a name up itself, to check the address, and then asks the proxy for that.
    if let Some(named) = named.as_ref().filter(|_| target.host.ip() == Some(EVERY_NAME.into())) {
        target.host = named.clone();
    }
    let mut fault = named.as_ref().filter(|named| **named != target.host).map(|named| {
        Reason::BadRequest.because(format!(
            "The tunnel goes to {} but its TLS handshake names {named}. They must agree.",
            target.host
        ))
    });
    if fault.is_none() {
        match Box::pin(passthrough::connect(gate, run, &target)).await {
            Ok(Some(passage)) => return Box::pin(passage.relay(stream)).await,
            Ok(None) => {}
            Err(refusal) => fault = Some(refusal),
        }
    }
    let handshake = async {
        let acceptor = TlsAcceptor::from(gate.authority.server_for(named.as_ref().unwrap_or(&target.host))?);
        anyhow::Ok(Box::new(tokio::time::timeout(HANDSHAKE_WITHIN, acceptor.accept(stream)).await??))
    };
    match Box::pin(handshake).await {
        Ok(stream) => {
            let is_h2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            serve_requests(gate, run, target, fault, stream, &seat, is_h2).await;
        }
        Err(error) => {
            let refusal = Reason::BadRequest
                .because(format!("The client's TLS handshake for {} failed: {error:#}.", target.host))
                .remedy("It may not trust Tollgate's CA (`tollgate ca`). If it pins certificates, give a rule for that host `intercept = false`.");
            record_failure(gate, run, &target, fault.unwrap_or(refusal));
        }
    }
}

/// With a `fault`, every request in the tunnel gets that refusal.
async fn serve_requests(
    gate: &Arc<Gate>,
    run: &Arc<Run>,
    target: Target,
    fault: Option<Refusal>,
    stream: impl Duplex + 'static,
    seat: &Seat,
    is_h2: bool,
) {
    let shared = (gate.clone(), run.clone(), target.clone());
    let answer = move |request, framing: Option<Refusal>| {
        let (gate, run, target) = shared.clone();
        request::handle(gate, run, Some(target), request, framing.or_else(|| fault.clone()))
    };
    let failure = if is_h2 {
        let buffers = gate.memory.buffers_of(run.root());
        Box::pin(connection::serve_http2(gate, stream, seat, buffers, move |request| answer(request, None)))
            .await
    } else {
        Box::pin(connection::serve_http1(gate, stream, seat, answer)).await
    };
    failure.into_iter().for_each(|refusal| record_failure(gate, run, &target, refusal));
}

fn record_failure(gate: &Arc<Gate>, run: &Arc<Run>, target: &Target, refusal: Refusal) {
    let mut exchange = Exchange::open(gate.clone(), run.clone());
    exchange.describe(&Method::CONNECT, &target.to_string());
    exchange.note(refusal);
}
