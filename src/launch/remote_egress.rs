//! Joining an agent to a gateway's proxy. It gets a plain proxy on loopback, since few clients can speak TLS to one.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::BoxFuture;
use http::StatusCode;
use tokio::io::{AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use super::agent_network::AgentNetwork;
use super::capture::{Capture, Exit, Routes};
use super::publish::Mapping;
use super::run_proxy::RunProxy;
use crate::base::target::Target;
use crate::config::Config;
use crate::config::file::Url;
use crate::matcher::pattern::HostPattern;
use crate::proxy::inbound::listener::accept_each;
use crate::proxy::inbound::sniff;
use crate::run::variables::{PROXY, Variables};
use crate::sandbox::Network;
use crate::upstream::dial::{Duplex, TunnelRefused};

const CONNECT_WITHIN: Duration = Duration::from_secs(15);

pub struct Gateway {
    proxy: RunProxy,
    is_failing: AtomicBool,
    /// Of the gateway's TCP rules.
    tcp_hosts: Vec<HostPattern>,
}

impl Gateway {
    /// Takes the gateway's proxy out of the run's variables, and puts `relay` in its place.
    pub fn behind(
        relay: SocketAddr,
        url: Url,
        variables: &mut Variables,
        config: &Config,
        tcp_hosts: &[String],
    ) -> Result<Arc<Self>> {
        let login = url.login.context("the gateway gave no token")?;
        for (name, value) in variables {
            if PROXY.iter().any(|proxy| proxy.eq_ignore_ascii_case(name)) {
                *value = format!("http://{login}@{relay}");
            } else if name.eq_ignore_ascii_case("no_proxy") {
                // To the gateway, these would mean its own machine.
                *value = "localhost,127.0.0.1,::1".into();
            }
        }
        let proxy = RunProxy::new(url.target, login, &config.upstream.ca_files)?;
        let tcp_hosts = tcp_hosts.iter().filter_map(|host| host.parse().ok()).collect();
        Ok(Arc::new(Self { proxy, is_failing: false.into(), tcp_hosts }))
    }

    /// Listens on `relay`, or at the same address in an isolated agent's network. `hosts` are those of the rules.
    pub fn serve(
        self: Arc<Self>,
        relay: TcpListener,
        network: Option<Arc<Network>>,
        hosts: &[String],
    ) -> Result<Option<Arc<Capture>>> {
        // The variables of a child run name the gateway itself.
        let own = format!("{}:{}", self.proxy.target.host, self.proxy.target.port);
        let Some(network) = network else {
            tokio::spawn(accept_each(relay, move |socket| self.proxy(socket)));
            return Ok(None);
        };
        let http = hosts.iter().chain([&own]).filter_map(|host| host.parse().ok()).collect();
        let routes = Routes { http, tcp: self.tcp_hosts.clone() };
        let capture = Capture::open(AgentNetwork::new(network), Arc::new(self), relay.local_addr()?)?;
        capture.set_routes(routes);
        Ok(Some(capture))
    }

    /// `early` is what the client has sent so far.
    async fn relay(
        &self,
        mut client: TcpStream,
        early: &[u8],
        opening: impl Future<Output = Result<Box<dyn Duplex>>>,
    ) {
        let opened =
            tokio::time::timeout(CONNECT_WITHIN, opening).await.unwrap_or_else(|late| Err(late.into()));
        // The gateway has refused a TCP connection and recorded why. A 407 is for a token that it does not know.
        let status = opened.as_ref().err().and_then(|error| error.downcast_ref::<TunnelRefused>());
        if status.is_some_and(|refused| refused.0 != StatusCode::PROXY_AUTHENTICATION_REQUIRED) {
            return;
        }
        let was_failing = self.is_failing.swap(opened.is_err(), Relaxed);
        match opened {
            Ok(mut gateway) => {
                client.set_nodelay(true).ok();
                if gateway.write_all(early).await.is_ok() && gateway.flush().await.is_ok() {
                    copy_bidirectional(&mut client, &mut gateway).await.ok();
                }
            }
            Err(error) if !was_failing => {
                tracing::error!("cannot use the gateway's proxy at {}: {error:#}", self.proxy.target)
            }
            Err(_) => {}
        }
    }
}

impl Exit for Arc<Gateway> {
    fn proxy(&self, socket: TcpStream) {
        let gateway = self.clone();
        tokio::spawn(async move { gateway.relay(socket, &[], gateway.proxy.dial()).await });
    }

    fn captured(&self, mut target: Target, mut socket: TcpStream) {
        let gateway = self.clone();
        tokio::spawn(async move {
            let (proxy, mut early) = (&gateway.proxy.target, Vec::new());
            // A client of a plain proxy names the server beyond it. Over TLS it names the proxy, like any other host.
            let is_for_proxy = !proxy.tls && target.port == proxy.port && ![80, 443].contains(&target.port);
            target.host = match is_for_proxy {
                // Its client may be waiting for the server to speak.
                _ if gateway.tcp_hosts.iter().any(|host| host.matches(&target)) => target.host,
                true => proxy.host.clone(),
                false => sniff::named_host(&mut socket, &mut early).await.unwrap_or(target.host),
            };
            gateway.relay(socket, &early, gateway.proxy.tunnel(&target)).await;
        });
    }

    fn no_route(&self, target: Target) -> BoxFuture<'_, ()> {
        Box::pin(async move {
            drop(tokio::time::timeout(CONNECT_WITHIN, self.proxy.report_no_route(&target)).await)
        })
    }

    /// A gateway is not told: the port is on the launcher's machine, and no part of its policy.
    fn published(&self, _: Mapping) {}

    fn is_local(&self) -> bool {
        false
    }
}
