//! HTTP/1.1 connections to the origin, by whichever way a proxy offers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail, ensure};
use http::header::{ACCEPT, AUTHORIZATION, HOST, PROXY_AUTHORIZATION, USER_AGENT};
use http::{HeaderValue, Request, Response, request};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::payload::{API_KEY, Body, MODEL_KEY, whole};
use crate::tls;

#[derive(Clone)]
pub struct Route {
    pub address: SocketAddr,
    pub entry: Entry,
    pub tls: Arc<ClientConfig>,
    pub api: Service,
    pub model: Service,
}

#[derive(Clone)]
pub enum Entry {
    /// TLS at once.
    Server,
    /// CONNECT first, with this `Proxy-Authorization`.
    Tunnel(Option<String>),
}

/// A host as the client names it, and the key that it sends there.
#[derive(Clone)]
pub struct Service {
    name: String,
    port: u16,
    host: HeaderValue,
    authorization: HeaderValue,
    /// Shared by clones.
    answered: Arc<AtomicU64>,
}

pub struct Connection {
    sender: SendRequest<Body>,
    service: Service,
}

impl Route {
    pub fn to_server(address: SocketAddr, ca: &str) -> Result<Self> {
        Self::with_real_keys(address, Entry::Server, address.port(), ca)
    }

    pub fn with_real_keys(address: SocketAddr, entry: Entry, port: u16, ca: &str) -> Result<Self> {
        let api = Service::new("localhost", port, API_KEY)?;
        let model = Service::new("localhost", port, MODEL_KEY)?;
        Ok(Self { address, entry, tls: tls::client(ca)?, api, model })
    }

    pub async fn connect(&self, service: &Service) -> Result<Connection> {
        let tcp = TcpStream::connect(self.address).await?;
        tcp.set_nodelay(true)?;
        let tcp = match &self.entry {
            Entry::Server => tcp,
            Entry::Tunnel(login) => tunnel(tcp, service, login.as_deref()).await.context("CONNECT")?,
        };
        let name = ServerName::try_from(service.name.clone())?;
        let tls = TlsConnector::from(self.tls.clone()).connect(name, tcp).await.context("TLS")?;
        Ok(Connection { sender: speak_http(tls).await?, service: service.clone() })
    }
}

impl Service {
    pub fn new(name: &str, port: u16, key: &str) -> Result<Self> {
        let host = if port == 443 { name.to_owned() } else { format!("{name}:{port}") };
        let (host, authorization) = (host.try_into()?, format!("Bearer {key}").try_into()?);
        Ok(Self { name: name.to_owned(), port, host, authorization, answered: Arc::default() })
    }

    /// How many requests have had a successful reply.
    pub fn answered(&self) -> u64 {
        self.answered.load(Ordering::Relaxed)
    }
}

impl Connection {
    /// Anything but a success is an error.
    pub async fn send(&mut self, head: request::Builder, body: Body) -> Result<Response<Incoming>> {
        let request = head
            .header(HOST, &self.service.host)
            .header(AUTHORIZATION, &self.service.authorization)
            .header(USER_AGENT, "tollgate-bench/1.0")
            .header(ACCEPT, "*/*");
        self.sender.ready().await?;
        let reply = successful(self.sender.send_request(request.body(body)?).await?).await?;
        self.service.answered.fetch_add(1, Ordering::Relaxed);
        Ok(reply)
    }

    pub fn is_open(&self) -> bool {
        !self.sender.is_closed()
    }
}

pub async fn speak_http(
    io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
) -> Result<SendRequest<Body>> {
    let (sender, driver) = http1::handshake(TokioIo::new(io)).await?;
    tokio::spawn(driver.with_upgrades());
    Ok(sender)
}

pub async fn successful(reply: Response<Incoming>) -> Result<Response<Incoming>> {
    let status = reply.status();
    if !status.is_success() {
        bail!("{status}: {}", String::from_utf8_lossy(&reply.collect().await?.to_bytes()));
    }
    Ok(reply)
}

async fn tunnel(tcp: TcpStream, service: &Service, login: Option<&str>) -> Result<TcpStream> {
    let target = format!("{}:{}", service.name, service.port);
    let mut request = Request::connect(&target).header(HOST, &target);
    if let Some(login) = login {
        request = request.header(PROXY_AUTHORIZATION, login);
    }
    let reply = successful(speak_http(tcp).await?.send_request(request.body(whole(""))?).await?).await?;
    let parts = hyper::upgrade::on(reply).await?.downcast::<TokioIo<TcpStream>>().ok().context("not TCP")?;
    ensure!(parts.read_buf.is_empty(), "the proxy spoke before the TLS handshake");
    Ok(parts.io.into_inner())
}
