//! Opening a connection to a vetted address: directly or through a corporate proxy, and with verified TLS.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context;
use futures_util::stream::{FuturesUnordered, StreamExt};
use hyper_util::rt::TokioIo;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ConfigBuilder, RootCertStore, WantsVerifier};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::dns::ChosenBy;
use super::idle::IdleLimited;
use super::reading::{BULK, Coalescing, ReadAhead};
use super::roots::SYSTEM_ROOTS;
use super::route::{Addresses, Router};
use crate::base::basic;
use crate::base::crypto::tls_provider;
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Host;
use crate::base::text::with_causes;
use crate::quota::socket_buffers::BufferAccount;

/// How long a connection attempt runs before the next address is tried in parallel (RFC 8305).
const STAGGER: Duration = Duration::from_millis(250);
/// Short enough for the NAT gateways of clouds, which forget a silent connection after a few minutes.
#[cfg(target_os = "linux")]
const KEEPALIVE_AFTER: Duration = Duration::from_secs(60);

pub trait Duplex: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Duplex for T {}

/// Whether `upstream.idle_timeout` ends a connection on which neither side sends.
#[derive(Clone, Copy)]
pub enum Idle {
    Limited,
    /// A server that has vanished is found by TCP's keepalive.
    Allowed,
}

/// A proxy's answer to CONNECT, other than a success.
#[derive(Debug, thiserror::Error)]
#[error("it answered {0}")]
pub struct TunnelRefused(pub http::StatusCode);

pub struct Link {
    pub stream: Box<dyn Duplex>,
    /// None where a corporate proxy chose it.
    pub address: Option<SocketAddr>,
    pub is_h2: bool,
    pub account: Arc<BufferAccount>,
}

/// The certificates in `upstream.ca_files`, and nothing else that those files hold.
pub fn read_roots(ca_files: &[PathBuf]) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let mut roots = Vec::new();
    for path in ca_files {
        let found = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let found = found.with_context(|| format!("cannot read {} (`upstream.ca_files`)", path.display()))?;
        let usable = RootCertStore::empty().add_parsable_certificates(found.iter().cloned()).0;
        anyhow::ensure!(usable > 0, "{} (`upstream.ca_files`) holds no PEM certificate", path.display());
        roots.extend(found);
    }
    Ok(roots)
}

/// TLS settings for the calls to one service.
#[derive(Clone, Default, PartialEq)]
pub struct ServiceTls {
    /// Trusted besides `upstream.ca_files`.
    pub roots: Vec<CertificateDer<'static>>,
    pub distrusts_system_roots: bool,
    /// What the certificate must name, in place of the host.
    pub server_name: Option<Host>,
}

pub struct Dialler {
    base: ConfigBuilder<ClientConfig, WantsVerifier>,
    extra_roots: Vec<CertificateDer<'static>>,
    service: ServiceTls,
    client_key: Option<Arc<CertifiedKey>>,
    /// For HTTP/1 only, and for either version. Made on first use: reading the system's roots takes a while.
    tls: OnceLock<[TlsConnector; 2]>,
}

impl Dialler {
    pub fn new(ca_files: &[PathBuf]) -> anyhow::Result<Self> {
        let extra_roots = read_roots(ca_files)?;
        let base =
            ClientConfig::builder_with_provider(tls_provider()).with_safe_default_protocol_versions()?;
        Ok(Self { base, extra_roots, service: ServiceTls::default(), client_key: None, tls: OnceLock::new() })
    }

    pub fn for_service(&self, service: ServiceTls, client_key: Option<Arc<CertifiedKey>>) -> Self {
        let (base, extra_roots) = (self.base.clone(), self.extra_roots.clone());
        Self { base, extra_roots, service, client_key, tls: OnceLock::new() }
    }

    /// Speaks TLS if the destination does.
    pub async fn connect(
        &self,
        router: &Router,
        vetted: &Addresses,
        offer_h2: bool,
    ) -> Result<Link, Refusal> {
        let target = &vetted.target;
        in_time(router, vetted, async {
            let link = self.reach(router, vetted, Idle::Limited).await?;
            if !target.tls {
                // A client that speaks HTTP/2 in the clear knows that the server does.
                return Ok(Link { is_h2: offer_h2, ..link });
            }
            let name = self.service.server_name.as_ref().unwrap_or(&target.host);
            let (stream, is_h2) = self.secure(link.stream, name, offer_h2).await?;
            Ok(Link { stream, is_h2, ..link })
        })
        .await
    }

    /// A bare connection, for a client that speaks to the server by itself.
    pub async fn connect_raw(
        &self,
        router: &Router,
        vetted: &Addresses,
        idle: Idle,
    ) -> Result<Link, Refusal> {
        in_time(router, vetted, self.reach(router, vetted, idle)).await
    }

    async fn reach(&self, router: &Router, vetted: &Addresses, idle: Idle) -> Result<Link, Refusal> {
        let Some(proxy) = router.config.proxy.as_ref().filter(|_| router.goes_through_proxy(&vetted.target))
        else {
            return first_to_answer(router, &vetted.addresses, idle).await.map_err(|why| {
                Reason::UpstreamFailed
                    .because(format!("Cannot connect to {}: {why}.", vetted.target.authority()))
            });
        };
        // IPv4 first, since there is no telling whether the proxy has IPv6.
        let address = vetted.addresses.iter().copied().min_by_key(SocketAddr::is_ipv6);
        let destination = address
            .map_or_else(|| format!("{}:{}", vetted.target.host, vetted.target.port), |a| a.to_string());
        let failed = |why: String| {
            let (proxy, target) = (proxy.target.authority(), vetted.target.authority());
            Reason::UpstreamFailed.because(format!("Cannot reach {target} through the proxy {proxy}: {why}."))
        };
        let ips = router.resolve(&proxy.target.host, ChosenBy::Operator).await?;
        let addresses: Vec<_> = ips.into_iter().map(|ip| SocketAddr::new(ip, proxy.target.port)).collect();
        let Link { mut stream, account, .. } =
            first_to_answer(router, &addresses, idle).await.map_err(failed)?;
        if proxy.target.tls {
            stream = self.secure(stream, &proxy.target.host, false).await?.0;
        }
        let stream = tunnel(stream, proxy.login.as_deref(), &destination)
            .await
            .map_err(|error| failed(format!("{error:#}")))?;
        Ok(Link { stream, address, is_h2: false, account })
    }

    pub async fn secure(
        &self,
        stream: Box<dyn Duplex>,
        host: &Host,
        offer_h2: bool,
    ) -> Result<(Box<dyn Duplex>, bool), Refusal> {
        let failed = |why: String| Reason::UpstreamFailed.because(format!("TLS with {host} failed: {why}."));
        let name =
            ServerName::try_from(host.as_str().to_owned()).map_err(|error| failed(error.to_string()))?;
        let connectors = self.tls.get_or_init(|| self.connectors());
        let stream = connectors[usize::from(offer_h2)].connect(name, stream).await.map_err(|error| {
            let refusal = failed(with_causes(&error));
            if refusal.message.contains("UnknownIssuer") {
                refusal.remedy("If its certificate comes from a private CA, add that to `upstream.ca_files`.")
            } else {
                refusal
            }
        })?;
        let is_h2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
        Ok((Box::new(Coalescing::new(stream)), is_h2))
    }

    fn connectors(&self) -> [TlsConnector; 2] {
        let mut roots = RootCertStore::empty();
        let system = if self.service.distrusts_system_roots { &[] } else { &SYSTEM_ROOTS[..] };
        roots.add_parsable_certificates(
            system.iter().chain(&self.extra_roots).chain(&self.service.roots).cloned(),
        );
        let base = self.base.clone().with_root_certificates(roots);
        let base = match self.client_key.clone() {
            Some(key) => base.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))),
            None => base.with_no_client_auth(),
        };
        [&["http/1.1"][..], &["h2", "http/1.1"]].map(|protocols| {
            let mut config = base.clone();
            config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
            TlsConnector::from(Arc::new(config))
        })
    }
}

async fn in_time(
    router: &Router,
    vetted: &Addresses,
    connecting: impl Future<Output = Result<Link, Refusal>>,
) -> Result<Link, Refusal> {
    let limit = router.config.connect_timeout.0;
    tokio::time::timeout(limit, connecting).await.unwrap_or_else(|_| {
        let (target, limit) = (vetted.target.authority(), humantime::format_duration(limit));
        Err(Reason::UpstreamTimeout.because(format!("Connecting to {target} timed out after {limit}.")))
    })
}

async fn first_to_answer(router: &Router, addresses: &[SocketAddr], idle: Idle) -> Result<Link, String> {
    let (mut waiting, mut attempts) = (addresses.iter().copied(), FuturesUnordered::new());
    let mut failure = None;
    loop {
        attempts.extend(
            waiting.next().map(|address| async move { (TcpStream::connect(address).await, address) }),
        );
        match tokio::time::timeout(STAGGER, attempts.next()).await {
            Ok(Some((Ok(socket), address))) => {
                let limit = router.config.idle_timeout.0;
                let socket = match idle {
                    Idle::Limited => IdleLimited::both_ways(socket, limit),
                    Idle::Allowed => IdleLimited::for_writes(kept_alive(socket), limit),
                };
                let account = BufferAccount::new(super::MAX_REPLY_HEAD, None);
                let stream = Box::new(ReadAhead::new(socket, BULK, account.clone()));
                return Ok(Link { stream, address: Some(address), is_h2: false, account });
            }
            Ok(Some((Err(error), _))) => failure = failure.or(Some(error.to_string())),
            Ok(None) => return Err(failure.unwrap_or_else(|| "it has no address".into())),
            Err(_) => {}
        }
    }
}

fn kept_alive(socket: TcpStream) -> TcpStream {
    rustix::net::sockopt::set_socket_keepalive(&socket, true).ok();
    #[cfg(target_os = "linux")]
    rustix::net::sockopt::set_tcp_keepidle(&socket, KEEPALIVE_AFTER).ok();
    socket
}

/// Asks the proxy at the other end of `stream` for a tunnel.
pub async fn tunnel(
    stream: Box<dyn Duplex>,
    login: Option<&str>,
    destination: &str,
) -> anyhow::Result<Box<dyn Duplex>> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection.with_upgrades());
    let mut request = http::Request::connect(destination).header(http::header::HOST, destination);
    if let Some(login) = login {
        request = request.header(http::header::PROXY_AUTHORIZATION, basic::header(login));
    }
    let response = sender.send_request(request.body(http_body_util::Empty::<bytes::Bytes>::new())?).await?;
    anyhow::ensure!(response.status().is_success(), TunnelRefused(response.status()));
    Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
}
