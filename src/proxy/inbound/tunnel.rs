//! A CONNECT tunnel. It is accepted unjudged and TLS is ended here, so that each request in it is judged
//! and a refusal is a reply that the client can read. Only a tunnel that a rule opens as TCP is judged first.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use tokio::time::Instant;
use tokio_rustls::TlsAcceptor;

use super::client::Client;
use super::connection;
use super::http1_sniffer::Http1Sniffer;
use super::replay::Replay;
use super::sniff::{self, HANDSHAKE_WITHIN, Sniffed};
use super::tcp::{NO_ROUTE_HEADER, Opening};
use crate::base::batching::Batched;
use crate::base::body::{self, Body};
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::proxy::admit::judge;
use crate::proxy::exchange::Exchange;
use crate::proxy::exchange::error_format::{self, ErrorFormat};
use crate::proxy::protocol::{self, tcp};
use crate::proxy::state::ProxyState;
use crate::quota::slots::ConnectionSlot;
use crate::run::Run;
use crate::upstream::dial::Duplex;

/// A client that is silent for this long is waiting for the server to speak, which none does in HTTP.
const WAITS_FOR_GREETING: Duration = Duration::from_secs(2);

pub async fn accept(state: Arc<ProxyState>, run: Arc<Run>, mut request: Request<Body>) -> Response<Body> {
    let authority = request.uri().authority().map_or("", |authority| authority.as_str());
    // RFC 9110, section 9.3.6: CONNECT has no default port.
    let parsed = Target::parse(authority, true)
        .and_then(|target| request.uri().port().map(|_| target).ok_or_else(|| "the port is missing".into()));
    let target = match parsed {
        Ok(target) => target,
        Err(why) => {
            let mut exchange = Exchange::open(state, run);
            exchange.describe(&Method::CONNECT, request.uri().host().unwrap_or_default());
            return exchange.refuse(Reason::BadRequest.because(format!("No tunnel was opened: {why}.")));
        }
    };
    if request.headers().contains_key(NO_ROUTE_HEADER) {
        return error_format::reply(&tcp::record_no_route(&state, &run, &target), ErrorFormat::Json);
    }
    let mut opening = None;
    if judge::tcp::applies(&state, &run, &target) {
        match Opening::begin(&state, &run, target.clone()).await {
            Ok(begun) => opening = Some(begun),
            Err(refusal) => return error_format::reply(&refusal, ErrorFormat::Json),
        }
    }
    let upgrade = hyper::upgrade::on(&mut request);
    state.clone().spawn(async move {
        // Taking the socket back out of hyper frees the buffers of the outer connection.
        let Ok(Ok(parts)) =
            upgrade.await.map(|upgraded| upgraded.downcast::<TokioIo<Http1Sniffer<Batched<Client>>>>())
        else {
            return;
        };
        let (socket, early) = (parts.io.into_inner().stream.stream, parts.read_buf.to_vec());
        drop(parts.read_buf);
        let slot = socket.slot.clone();
        let serving = async {
            match opening {
                Some(opening) => Box::pin(opening.relay(socket, early)).await,
                None => serve(&state, &run, target, socket, early, Instant::now()).await,
            }
        };
        connection::until_cut_off(&run, &slot, pin!(serving)).await;
    });
    Response::new(body::whole(""))
}

/// `early` holds what the client has sent since it connected, at `since`.
pub async fn serve(
    state: &Arc<ProxyState>,
    run: &Arc<Run>,
    mut target: Target,
    mut socket: Client,
    mut early: Vec<u8>,
    since: Instant,
) {
    let sniffed =
        tokio::time::timeout_at(since + HANDSHAKE_WITHIN, Box::pin(sniff::read(&mut socket, &mut early)));
    let Some(Ok(Some(sniffed))) = state.draining.child_token().run_until_cancelled(sniffed).await else {
        // A client that only tests whether an allowed port is open leaves at once.
        if early.is_empty()
            && !target.has_web_port()
            && (since.elapsed() >= WAITS_FOR_GREETING || !is_reachable(state, run, &target))
        {
            tcp::record_no_route(state, run, &target);
        }
        return;
    };
    let is_chromium = sniff::is_chromium(&early);
    let (slot, stream) = (socket.slot.clone(), Replay::new(early, socket));
    let Sniffed::Tls { server_name: named } = sniffed else {
        target.tls = false;
        let is_h2 = matches!(sniffed, Sniffed::Http2);
        return serve_requests(state, run, target, None, stream, &slot, is_h2).await;
    };
    // An isolated client that looks a name up itself, to check the address, and then asks the proxy for that.
    if let Some(named) = named.as_ref().filter(|_| target.host.ip().is_some_and(sniff::stands_for_a_name)) {
        target.host = named.clone();
    }
    let mut fault = named.as_ref().filter(|named| **named != target.host).map(|named| {
        Reason::BadRequest.because(format!(
            "The tunnel goes to {} but its TLS handshake names {named}. They must agree.",
            target.host
        ))
    });
    if fault.is_none() {
        match Box::pin(tcp::connect_tls(state, run, &target)).await {
            Ok(Some(passthrough)) => return Box::pin(passthrough.relay(stream)).await,
            Ok(None) => {}
            Err(refusal) => fault = Some(refusal),
        }
    }
    let handshake = async {
        let acceptor = TlsAcceptor::from(state.authority.server_for(named.as_ref().unwrap_or(&target.host))?);
        anyhow::Ok(Box::new(tokio::time::timeout(HANDSHAKE_WITHIN, acceptor.accept(stream)).await??))
    };
    match Box::pin(handshake).await {
        Ok(stream) => {
            let is_h2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            serve_requests(state, run, target, fault, stream, &slot, is_h2).await;
        }
        // Chromium opens connections ahead of need and drops them. When it rejects a certificate, it says so.
        Err(error) if is_chromium && fault.is_none() && !error.to_string().contains("alert") => {}
        Err(error) => {
            let reason = if has_left(&error) { Reason::ClientClosed } else { Reason::BadRequest };
            let refusal = reason
                .because(format!("The client's TLS handshake for {} failed: {error:#}.", target.host))
                .remedy(crate::tls::IF_UNTRUSTED);
            record_failure(state, run, &target, fault.unwrap_or(refusal));
        }
    }
}

/// Whether a handshake failed because the client closed the connection without an alert, as one does that is cancelled.
fn has_left(error: &anyhow::Error) -> bool {
    use std::io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    let kind = error.downcast_ref().map(std::io::Error::kind);
    matches!(kind, Some(UnexpectedEof | ConnectionReset | ConnectionAborted | BrokenPipe))
}

/// With a `fault`, every request in the tunnel gets that refusal.
async fn serve_requests(
    state: &Arc<ProxyState>,
    run: &Arc<Run>,
    target: Target,
    fault: Option<Refusal>,
    stream: impl Duplex + 'static,
    slot: &ConnectionSlot,
    is_h2: bool,
) {
    let shared = (state.clone(), run.clone(), target.clone());
    let answer = move |request, framing: Option<Refusal>| {
        let (state, run, target) = shared.clone();
        protocol::http::handle(state, run, Some(target), request, framing.or_else(|| fault.clone()))
    };
    let failure = if is_h2 {
        let buffers = state.memory.buffers_of(run.root());
        Box::pin(connection::serve_http2(state, stream, slot, buffers, move |request| answer(request, None)))
            .await
    } else {
        Box::pin(connection::serve_http1(state, stream, slot, answer)).await
    };
    let Some(mut refusal) = failure else { return };
    // It may be another protocol, such as SSH.
    if refusal.reason == Reason::BadRequest && !(target.tls && target.has_web_port()) {
        refusal.remedy = tcp::no_route(state, &target).remedy;
    }
    record_failure(state, run, &target, refusal);
}

fn is_reachable(state: &ProxyState, run: &Run, target: &Target) -> bool {
    let settings = state.settings();
    let profile = settings.config.profile(run.profile());
    profile.is_ok_and(|profile| profile.reachable_hosts().any(|host| host.matches(target)))
}

fn record_failure(state: &Arc<ProxyState>, run: &Arc<Run>, target: &Target, refusal: Refusal) {
    let mut exchange = Exchange::open(state.clone(), run.clone());
    exchange.describe(&Method::CONNECT, &target.to_string());
    exchange.note(refusal);
}
