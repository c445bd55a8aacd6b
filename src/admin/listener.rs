//! The admin listener: health checks, the API and the console.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::{ConnectInfo, DefaultBodyLimit, State};
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::get;
use http::{Request, StatusCode};
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};

use super::api::problem::Code;
use super::auth::admin_token::Token;
use super::auth::oidc::Provider;
use super::auth::rate_limit::FailedSignIns;
use super::connection_limits::{AdminConnection, ConnectionLimits};
use super::console::links::Links;
use super::{api, console, guard, metrics};
use crate::base::files::Descriptors;
use crate::base::target::Target;
use crate::control::Control;
use crate::proxy::state::ProxyState;
use crate::tls::listener::{Greeting, ListenerTls};
use crate::upstream::dial::Duplex;
use crate::upstream::idle::IdleLimited;

const MAX_HEAD: usize = 64 << 10;
const HEAD_WITHIN: Duration = Duration::from_secs(10);
const STALLED_READER: Duration = Duration::from_secs(60);
const AFTER_ACCEPT_ERROR: Duration = Duration::from_millis(100);

/// What all requests to the admin listener share.
pub struct Admin {
    pub links: Links,
    pub(super) gate: Arc<ProxyState>,
    pub(super) control: Control,
    pub(super) token: Token,
    pub(super) failures: FailedSignIns,
    pub(super) provider: Provider,
    pub(super) public_url: Option<Target>,
    pub(super) tls: Option<Arc<ListenerTls>>,
    /// Under `tollgate run`.
    pub(super) attached: bool,
}

impl Admin {
    /// `listen` must be among the gate's `Setup::listeners`, so that no agent reaches it through the proxy.
    pub async fn open(gate: &Arc<ProxyState>, listen: SocketAddr, attached: bool) -> Result<Arc<Self>> {
        let (store, config) = (&gate.store, &gate.settings().config.admin);
        if let Some(source) = gate.settings().config.access.secret().filter(|_| !attached) {
            gate.keyring.read(source).context("cannot use `access.oidc.client_secret`")?;
        }
        let tls = config.tls.as_ref().filter(|_| !attached);
        Ok(Arc::new(Self {
            tls: tls.map(|files| ListenerTls::open("admin.tls", files)).transpose()?,
            token: Token::open(config, store, &gate.keyring).await?,
            links: Links::announce(store, config, listen, attached).await?,
            gate: gate.clone(),
            control: Control::Local(store.clone()),
            failures: FailedSignIns::default(),
            provider: Provider::default(),
            public_url: config.public_url.as_ref().map(|url| url.target.clone()),
            attached,
        }))
    }

    /// Accepts until the gate closes. The routes in `self_authenticated` get the limits on size and time and no
    /// other check: each must verify a signature of its own.
    pub fn serve(self: &Arc<Self>, listener: TcpListener, self_authenticated: Router) {
        let routes = api::routes(self)
            .merge(console::routes())
            .layer(from_fn_with_state(self.clone(), guard::check_site))
            .route("/healthz", get("ok\n"))
            .route("/readyz", get(readiness))
            .route("/metrics", get(metrics::scrape))
            .with_state(self.clone())
            .merge(self_authenticated)
            .layer(DefaultBodyLimit::max(guard::MAX_BODY))
            .layer(from_fn(guard::read_body))
            .layer(from_fn(guard::harden));
        // Probes carry no secret, and know neither the certificate's name nor its issuer.
        let probes = Router::new()
            .route("/healthz", get("ok\n"))
            .route("/readyz", get(readiness))
            .fallback(async || Code::BadRequest.because("the admin listener speaks TLS; use https://"))
            .with_state(self.clone());
        let limits = ConnectionLimits::new(Descriptors::of_process().admin_connections);
        let (gate, tls) = (self.gate.clone(), self.tls.clone());
        self.gate.spawn_background(async move {
            loop {
                let Ok((socket, address)) = listener.accept().await else {
                    tokio::time::sleep(AFTER_ACCEPT_ERROR).await;
                    continue;
                };
                let peer = Peer { address, place: limits.take(address.ip()).await };
                let evicted = peer.place.evicted.clone();
                let (routes, probes, tls) = (routes.clone(), probes.clone(), tls.clone());
                gate.spawn_background(async move {
                    evicted.run_until_cancelled(greet(socket, tls, peer, routes, probes)).await;
                });
            }
        });
    }
}

struct Peer {
    address: SocketAddr,
    place: Arc<AdminConnection>,
}

async fn greet(socket: TcpStream, tls: Option<Arc<ListenerTls>>, peer: Peer, routes: Router, probes: Router) {
    let Some(tls) = tls else {
        return converse(IdleLimited::for_writes(socket, STALLED_READER), peer, routes).await;
    };
    match tls.greet(socket, |socket| IdleLimited::for_writes(socket, STALLED_READER)).await {
        Some(Greeting::Tls(stream)) => converse(stream, peer, routes).await,
        Some(Greeting::Plain(stream)) => converse(stream, peer, probes).await,
        None => {}
    }
}

async fn converse(stream: impl Duplex + 'static, peer: Peer, routes: Router) {
    let (routes, keep_alive_allowed) = (TowerToHyperService::new(routes), peer.place.keep_alive_allowed);
    let service = service_fn(move |mut request: Request<hyper::body::Incoming>| {
        request.extensions_mut().insert(ConnectInfo(peer.address));
        request.extensions_mut().insert(peer.place.clone());
        routes.call(request)
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_WITHIN).max_buf_size(MAX_HEAD);
    builder.keep_alive(keep_alive_allowed);
    // A client that hangs up or sends nonsense is nothing that the operator can act on.
    builder.serve_connection(TokioIo::new(stream), service).await.ok();
}

async fn readiness(State(admin): State<Arc<Admin>>) -> (StatusCode, &'static str) {
    if admin.gate.has_no_run.load(std::sync::atomic::Ordering::Relaxed) {
        return (StatusCode::SERVICE_UNAVAILABLE, "the run has ended\n");
    }
    if !admin.gate.is_draining() && admin.gate.store.is_keeping_up().unwrap_or(false) {
        (StatusCode::OK, "ok\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
    }
}
