//! Connections from an isolated agent's own network. They need no token, since nobody else can make one.

use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use http::{Method, Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::copy_bidirectional;
use tokio::net::TcpStream;
use tokio::time::Instant;

use super::client::Client;
use super::tcp::Opening;
use super::{closed_port, connection, listener, sniff, tunnel};
use crate::base::body::{self, Body};
use crate::base::refusal::Reason;
use crate::base::target::Target;
use crate::proxy::admit::judge;
use crate::proxy::exchange::error_format::{self, ErrorFormat};
use crate::proxy::state::ProxyState;
use crate::quota::body::charged;
use crate::quota::slots::{ConnectionSlot, MAX_HEAD, RELAY_BYTES, Slot};
use crate::run::Run;
use crate::upstream::guard::address_of;

pub struct SandboxListener {
    pub state: Arc<ProxyState>,
    pub run: Arc<Run>,
    /// Connects to a server that the agent itself runs, if there is one at the target.
    pub own_server: Box<dyn Fn(Target) -> BoxFuture<'static, LocalPort> + Send + Sync>,
}

/// What is at a port of the agent's loopback.
pub enum LocalPort {
    Own(TcpStream),
    /// Tollgate listens there.
    Captured,
    Closed,
}

impl SandboxListener {
    pub fn serve_proxy(self: &Arc<Self>, socket: TcpStream) {
        self.state.spawn(listener::serve(self.state.clone(), self.with_slot(socket), Some(self.clone())));
    }

    /// Over the run's connection limit, it counts as unauthenticated, so that its request can be told why it is refused.
    fn with_slot(&self, socket: TcpStream) -> Client {
        let slot = self.state.slots.arrive(Ipv4Addr::LOCALHOST.into());
        slot.claim(self.run.root()).ok();
        listener::plain(&self.state, socket, slot)
    }

    /// Unless a rule opens `target` as TCP, it is served as a tunnel to the host that the client names.
    pub fn serve_captured(&self, mut target: Target, socket: TcpStream) {
        let (state, run, mut socket) = (self.state.clone(), self.run.clone(), self.with_slot(socket));
        self.state.spawn(async move {
            let slot = socket.slot.clone();
            let serving = async {
                let (mut early, since) = (Vec::new(), Instant::now());
                if judge::tcp::applies(&state, &run, &target) {
                    if let Ok(opening) = Opening::begin(&state, &run, target).await {
                        Box::pin(opening.relay(socket, early)).await;
                    }
                    return;
                }
                let named = state.draining.run_until_cancelled(sniff::named_host(&mut socket, &mut early));
                target.host = named.await.flatten().unwrap_or(target.host);
                tunnel::serve(&state, &run, target, socket, early, since).await;
            };
            connection::until_cut_off(&run, &slot, pin!(serving)).await;
        });
    }

    /// Clients send even their calls to localhost to the proxy. One for the agent's own server goes back
    /// to it unjudged, as it leaves nothing. One that a rule may lead out of the run is returned.
    pub(super) async fn relay_to_agent(
        &self,
        slot: &ConnectionSlot,
        target: Target,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, Request<Body>> {
        let (slots, root) = (&self.state.slots, self.run.root());
        let Ok(held) = slot.claim(root).and_then(|()| slots.take(root, RELAY_BYTES)) else {
            return Err(request);
        };
        let mut server = match (self.own_server)(target.clone()).await {
            LocalPort::Own(server) => server,
            LocalPort::Closed => return closed_port::reply(&self.state, &self.run, &target).ok_or(request),
            LocalPort::Captured => return Err(request),
        };
        server.set_nodelay(true).ok();
        let client = hyper::upgrade::on(&mut request);
        if request.method() == Method::CONNECT {
            self.state.spawn_background(async move {
                if let Ok(client) = client.await {
                    copy_bidirectional(&mut TokioIo::new(client), &mut server).await.ok();
                }
                drop(held);
            });
            return Ok(Response::new(body::whole("")));
        }
        Ok(self.relay(request, client, server, held.into()).await.unwrap_or_else(|error| {
            let refusal = Reason::UpstreamFailed.because(format!("The agent's own server failed: {error}."));
            error_format::reply(&refusal, ErrorFormat::Json)
        }))
    }

    async fn relay(
        &self,
        mut request: Request<Body>,
        client: OnUpgrade,
        server: TcpStream,
        held: Arc<Slot>,
    ) -> hyper::Result<Response<Body>> {
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Into::into).unwrap_or_default();
        request.headers_mut().remove(http::header::PROXY_AUTHORIZATION);
        let mut builder = hyper::client::conn::http1::Builder::new();
        let handshake = builder.max_buf_size(MAX_HEAD).handshake(TokioIo::new(server));
        let (mut sender, connection) = handshake.await?;
        let (until_upgraded, buffers) = (held.clone(), held.allowance.pool().clone());
        self.state.spawn_background(async move { drop((connection.with_upgrades().await, until_upgraded)) });
        let mut response = sender.send_request(request).await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            let server = hyper::upgrade::on(&mut response);
            self.state.spawn_background(async move {
                if let Ok((client, server)) = tokio::try_join!(client, server) {
                    copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await.ok();
                }
                drop(held);
            });
        }
        Ok(response.map(|incoming| charged(body::incoming(incoming).boxed_unsync(), &buffers)))
    }
}

/// The request's target, if the agent could have a server of its own there.
pub(super) fn on_loopback(request: &Request<Body>) -> Option<Target> {
    let target = match request.uri().authority() {
        Some(authority) if request.method() == Method::CONNECT => {
            Target::parse(authority.as_str(), true).ok()
        }
        _ => Target::from_url(request.uri()).ok().filter(|target| !target.tls),
    };
    target.filter(|target| address_of(&target.host).is_some_and(|ip| ip.is_loopback() || ip.is_unspecified()))
}
