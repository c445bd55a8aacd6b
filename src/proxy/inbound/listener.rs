//! The proxy's listener: who is calling, and is it a tunnel or a plain request.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use http::header::PROXY_AUTHORIZATION;
use http::{HeaderMap, Method, Request, Response};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::client::{self, Client};
use super::sandbox::{self, SandboxListener};
use super::{closed_port, connection, tunnel};
use crate::base::body::Body;
use crate::base::metrics::METRICS;
use crate::base::refusal::{Reason, Refusal};
use crate::proxy::admit::cut_off;
use crate::proxy::exchange::Exchange;
use crate::proxy::exchange::error_format::{self, ErrorFormat};
use crate::proxy::protocol;
use crate::proxy::state::ProxyState;
use crate::quota::slots::ConnectionSlot;
use crate::run::Run;
use crate::tls::listener::{Greeting, ListenerTls};

/// Running out of descriptors fails at once and again, so the loop must not spin.
const AFTER_ACCEPT_ERROR: Duration = Duration::from_millis(100);

/// Accepts until the proxy drains.
pub fn start(state: &Arc<ProxyState>, listener: TcpListener) {
    let serving = state.clone();
    let accepting = async move {
        loop {
            let (socket, peer) = accept(&listener).await;
            let (state, slot) = (serving.clone(), serving.slots.arrive(peer.ip()));
            match serving.tls.clone() {
                None => serving.spawn(serve(state, plain(&serving, socket, slot), None)),
                Some(tls) => serving.spawn(serve_secured(state, tls, socket, slot)),
            }
            serving.slots.evicted_have_left().await;
        }
    };
    let until_drained = state.draining.child_token().run_until_cancelled_owned(accepting);
    state.spawn(async move { until_drained.await.unwrap_or_default() });
}

/// Never returns.
pub async fn accept_each(listener: TcpListener, serve: impl Fn(TcpStream)) {
    loop {
        let (socket, _) = accept(&listener).await;
        serve(socket);
    }
}

async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    let mut was_failing = false;
    loop {
        match listener.accept().await {
            Ok(accepted) => return accepted,
            Err(error) if !was_failing => tracing::error!("cannot accept connections: {error}"),
            Err(_) => {}
        }
        was_failing = true;
        tokio::time::sleep(AFTER_ACCEPT_ERROR).await;
    }
}

pub(super) fn plain(state: &ProxyState, socket: TcpStream, slot: Arc<ConnectionSlot>) -> Client {
    Client { stream: Greeting::Plain(client::socket(state, socket, &slot)), slot }
}

async fn serve_secured(
    state: Arc<ProxyState>,
    tls: Arc<ListenerTls>,
    socket: TcpStream,
    slot: Arc<ConnectionSlot>,
) {
    let securing = Box::pin(async {
        let mut socket = match tls.greet(socket, |socket| client::socket(&state, socket, &slot)).await? {
            Greeting::Plain(socket) => socket,
            secured => return Some(secured),
        };
        let why = "This proxy speaks only TLS, so its URL must start with https://.";
        connection::refuse_connection(&mut socket, &Reason::BadRequest.because(why)).await;
        None
    });
    let secured = tokio::select! {
        secured = securing => secured,
        () = slot.evicted() => None,
    };
    if let Some(stream) = secured {
        serve(state, Client { stream, slot }, None).await;
    }
}

pub(super) async fn serve(state: Arc<ProxyState>, client: Client, sandbox: Option<Arc<SandboxListener>>) {
    // Each plain request names its run. The connection belongs to the run of its latest.
    let (owner, mut owners) = watch::channel(None::<Arc<Run>>);
    let (answering, slot, shared_slot) = (state.clone(), client.slot.clone(), client.slot.clone());
    let serving = connection::serve_http1(&state, client, &slot, move |request, fault| {
        answer(answering.clone(), shared_slot.clone(), owner.clone(), sandbox.clone(), request, fault)
    });
    let owner_cut_off = async {
        loop {
            let run = owners.borrow_and_update().clone();
            tokio::select! {
                () = async { if let Some(run) = &run { cut_off(run).await } }, if run.is_some() => return,
                changed = owners.changed() => if changed.is_err() { std::future::pending::<()>().await },
            }
        }
    };
    tokio::select! {
        biased;
        _ = serving => {}
        () = owner_cut_off => {}
        () = slot.evicted() => {}
    }
}

async fn answer(
    state: Arc<ProxyState>,
    slot: Arc<ConnectionSlot>,
    owner: watch::Sender<Option<Arc<Run>>>,
    sandbox: Option<Arc<SandboxListener>>,
    mut request: Request<Body>,
    fault: Option<Refusal>,
) -> Response<Body> {
    if let Some(sandbox) = sandbox.as_ref().filter(|_| fault.is_none())
        && let Some(target) = sandbox::on_loopback(&request)
    {
        request = match Box::pin(sandbox.relay_to_agent(&slot, target, request)).await {
            Ok(response) => return response,
            Err(request) => request,
        };
    }
    let shares_loopback = state.is_attached && sandbox.is_none();
    let identified = match (token(request.headers()), sandbox) {
        (None, Some(sandbox)) => Ok(sandbox.run.clone()),
        (token, _) => identify(&state, token).await,
    };
    let run = match identified {
        Ok(run) => run,
        Err(refusal) => return error_format::reply(&refusal, ErrorFormat::Json),
    };
    // A run that has ended is only told so, and gets no share.
    if !run.has_ended()
        && let Err(refusal) = slot.claim(run.root())
    {
        let mut exchange = Exchange::open(state, run);
        exchange.describe(request.method(), request.uri().host().unwrap_or_default());
        return exchange.refuse(refusal);
    }
    owner.send_if_modified(|owner| owner.replace(run.clone()).is_none_or(|old| old.id != run.id));
    if shares_loopback
        && fault.is_none()
        && let Some(target) = sandbox::on_loopback(&request).filter(closed_port::is_closed_here)
        && let Some(reply) = closed_port::reply(&state, &run, &target)
    {
        return reply;
    }
    if request.method() == Method::CONNECT && fault.is_none() {
        return tunnel::accept(state, run, request).await;
    }
    Box::pin(protocol::http::handle(state, run, None, request, fault)).await
}

async fn identify(state: &ProxyState, token: Option<String>) -> Result<Arc<Run>, Refusal> {
    let advice = "Use the HTTPS_PROXY value from `tollgate run` or `tollgate runs create`.";
    // Clients such as git first try without, to be told how to log in. That is no decision to record.
    let token = token
        .ok_or_else(|| Reason::UnknownRun.because("The request carries no run token.").remedy(advice))?;
    state.runs.identify(&token).await?.ok_or_else(|| {
        let refusal =
            Reason::UnknownRun.because("The token is not that of a run at this Tollgate.").remedy(advice);
        METRICS.count_refusal(refusal.reason);
        state.bad_tokens.note(&state.store, &refusal);
        refusal
    })
}

fn token(headers: &HeaderMap) -> Option<String> {
    let (scheme, login) = headers.get(PROXY_AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    let login = base64::engine::general_purpose::STANDARD
        .decode(login.trim())
        .ok()
        .filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
    Some(String::from_utf8(login).ok()?.split_once(':')?.1.to_owned())
}
