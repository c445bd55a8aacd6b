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
use super::exchange::Exchange;
use super::gate::Gate;
use super::inside::{self, Inside};
use super::listener_tls::{Greeting, ListenerTls};
use super::refusal::{self, Shape};
use super::seats::Seat;
use super::{connection, request, tunnel};
use crate::audit::{Kind, Record};
use crate::base::body::Body;
use crate::base::metrics::METRICS;
use crate::base::refusal::{Reason, Refusal};
use crate::run::Run;

/// Running out of descriptors fails at once and again, so the loop must not spin.
const AFTER_ACCEPT_ERROR: Duration = Duration::from_millis(100);

/// Accepts until the gate drains.
pub fn start(gate: &Arc<Gate>, listener: TcpListener) {
    let serving = gate.clone();
    let accepting = async move {
        loop {
            let (socket, peer) = accept(&listener).await;
            let (gate, seat) = (serving.clone(), serving.seats.arrive(peer.ip()));
            match serving.tls.clone() {
                None => serving.spawn(serve(gate, plain(&serving, socket, seat), None)),
                Some(tls) => serving.spawn(serve_secured(gate, tls, socket, seat)),
            }
            serving.seats.evicted_have_left().await;
        }
    };
    let until_drained = gate.draining.child_token().run_until_cancelled_owned(accepting);
    gate.spawn(async move { until_drained.await.unwrap_or_default() });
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

pub(super) fn plain(gate: &Gate, socket: TcpStream, seat: Arc<Seat>) -> Client {
    Client { stream: Greeting::Plain(client::socket(gate, socket, &seat)), seat }
}

async fn serve_secured(gate: Arc<Gate>, tls: Arc<ListenerTls>, socket: TcpStream, seat: Arc<Seat>) {
    let securing = Box::pin(async {
        let mut socket = match tls.greet(socket, |socket| client::socket(&gate, socket, &seat)).await? {
            Greeting::Plain(socket) => socket,
            secured => return Some(secured),
        };
        let why = "This proxy speaks only TLS, so its URL must start with https://.";
        connection::turn_away(&mut socket, &Reason::BadRequest.because(why)).await;
        None
    });
    let secured = tokio::select! {
        secured = securing => secured,
        () = seat.evicted() => None,
    };
    if let Some(stream) = secured {
        serve(gate, Client { stream, seat }, None).await;
    }
}

pub(super) async fn serve(gate: Arc<Gate>, client: Client, inside: Option<Arc<Inside>>) {
    // Each plain request names its run. The connection belongs to the run of its latest.
    let (owner, mut owners) = watch::channel(None::<Arc<Run>>);
    let (answering, seat, shared_seat) = (gate.clone(), client.seat.clone(), client.seat.clone());
    let serving = connection::serve_http1(&gate, client, &seat, move |request, fault| {
        answer(answering.clone(), shared_seat.clone(), owner.clone(), inside.clone(), request, fault)
    });
    let owner_cut_off = async {
        loop {
            let run = owners.borrow_and_update().clone();
            tokio::select! {
                () = async { if let Some(run) = &run { connection::cut_off(run).await } }, if run.is_some() => return,
                changed = owners.changed() => if changed.is_err() { std::future::pending::<()>().await },
            }
        }
    };
    tokio::select! {
        biased;
        _ = serving => {}
        () = owner_cut_off => {}
        () = seat.evicted() => {}
    }
}

async fn answer(
    gate: Arc<Gate>,
    seat: Arc<Seat>,
    owner: watch::Sender<Option<Arc<Run>>>,
    inside: Option<Arc<Inside>>,
    mut request: Request<Body>,
    fault: Option<Refusal>,
) -> Response<Body> {
    if let Some(inside) = inside.as_ref().filter(|_| fault.is_none())
        && let Some(target) = inside::on_loopback(&request)
    {
        request = match Box::pin(inside.turn_back(&seat, target, request)).await {
            Ok(response) => return response,
            Err(request) => request,
        };
    }
    let identified = match (token(request.headers()), inside) {
        (None, Some(inside)) => Ok(inside.run.clone()),
        (token, _) => identify(&gate, token).await,
    };
    let run = match identified {
        Ok(run) => run,
        Err(refusal) => return refusal::reply(&refusal, Shape::Json),
    };
    // A run that has ended is only told so, and gets no share.
    if !run.has_ended()
        && let Err(refusal) = seat.claim(run.root())
    {
        let mut exchange = Exchange::open(gate, run);
        exchange.describe(request.method(), request.uri().host().unwrap_or_default());
        return exchange.refuse(refusal);
    }
    owner.send_if_modified(|owner| owner.replace(run.clone()).is_none_or(|old| old.id != run.id));
    if request.method() == Method::CONNECT && fault.is_none() {
        return tunnel::accept(gate, run, request);
    }
    Box::pin(request::handle(gate, run, None, request, fault)).await
}

async fn identify(gate: &Gate, token: Option<String>) -> Result<Arc<Run>, Refusal> {
    let advice = "Use the HTTPS_PROXY value from `tollgate run` or `tollgate runs create`.";
    // Clients such as git first try without, to be told how to log in. That is no decision to record.
    let token = token
        .ok_or_else(|| Reason::UnknownRun.because("The request carries no run token.").remedy(advice))?;
    gate.runs.identify(&token).await?.ok_or_else(|| {
        let refusal =
            Reason::UnknownRun.because("The token is not that of a run at this Tollgate.").remedy(advice);
        METRICS.count_refusal(refusal.reason);
        gate.strangers.note(&gate.store, &refusal);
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

/// Records callers with a wrong token, at most once a second: they belong to no run, and could fill the disk.
#[derive(Default)]
pub struct Strangers(parking_lot::Mutex<(Option<std::time::Instant>, u64)>);

impl Strangers {
    fn note(&self, store: &crate::store::Store, refusal: &Refusal) {
        let (last, unrecorded) = &mut *self.0.lock();
        *unrecorded += 1;
        if last.is_none_or(|last| last.elapsed() >= Duration::from_secs(1)) {
            let message = format!(
                "{} with a wrong token since the last such record.",
                crate::base::text::count(*unrecorded, "request")
            );
            let (verdict, reason) = (Some("deny".into()), Some(refusal.reason.code().into()));
            let status = Some(refusal.reason.status().as_u16());
            let record =
                Record { verdict, reason, status, message: Some(message), ..Record::new(Kind::Request) };
            store.log(move || Some(record.entry(Arc::default())));
            (*last, *unrecorded) = (Some(std::time::Instant::now()), 0);
        }
    }
}
