//! The servers that an agent wants to reach.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::TcpListener;

use super::{Body, Content, Journal, Seen, Transport, Wire, full};

/// A server on loopback. It lives until the test ends.
#[derive(Clone)]
pub struct Origin {
    pub address: SocketAddr,
    connections: Arc<AtomicUsize>,
    requests: Journal<Seen>,
}

pub fn ok(body: impl Into<Bytes>) -> Response<Body> {
    respond(200, &[], full(body))
}

pub fn respond(status: u16, headers: &[(&str, &str)], body: Body) -> Response<Body> {
    let head = Response::builder().status(status);
    headers.iter().fold(head, |head, &(name, value)| head.header(name, value)).body(body).unwrap()
}

impl Origin {
    /// Answers `ok` to everything, over TLS.
    pub async fn ok() -> Self {
        Self::ok_over(Transport::Tls).await
    }

    pub async fn ok_over(transport: Transport) -> Self {
        Self::new(transport, async |_| ok("ok")).await
    }

    /// Answers the first request on each connection, and hangs up on reading the second.
    pub async fn forgetful(heads: &Journal<String>) -> Self {
        let heads = heads.clone();
        Self::raw(Transport::TlsHttp1Only, move |mut wire| {
            let heads = heads.clone();
            async move {
                heads.push(wire.head().await);
                wire.send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await;
                heads.push(wire.head().await);
            }
        })
        .await
    }

    /// Reads and records each whole request, then answers it with `handler`.
    pub async fn new<H, F>(transport: Transport, handler: H) -> Self
    where
        H: Fn(Seen) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let requests = Journal::default();
        let journal = requests.clone();
        let origin = Self::streaming(transport, move |request| {
            let (journal, handler) = (journal.clone(), handler.clone());
            async move {
                let (head, body) = request.into_parts();
                // A request that is cut short has arrived all the same.
                let content = Content::collect(head.headers, body).await.unwrap_or_default();
                let target = head.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
                let seen = Seen { method: head.method.to_string(), target, version: head.version, content };
                journal.push(seen.clone());
                handler(seen).await
            }
        });
        Self { requests, ..origin.await }
    }

    /// Hands each request to `handler` as soon as its head is in, and does not record it.
    pub async fn streaming<H, F>(transport: Transport, handler: H) -> Self
    where
        H: Fn(Request<Incoming>) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        Self::raw(transport, move |wire| {
            let handler = handler.clone();
            let service = service_fn(move |request| {
                let response = handler(request);
                async { Ok::<_, Infallible>(response.await) }
            });
            async {
                let server = auto::Builder::new(TokioExecutor::new());
                server.serve_connection_with_upgrades(TokioIo::new(wire.0), service).await.ok();
            }
        })
        .await
    }

    /// Hands each connection to `script`, and records no requests.
    pub async fn raw<S, F>(transport: Transport, script: S) -> Self
    where
        S: Fn(Wire) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = ()> + Send + 'static,
    {
        Self::raw_at(([127, 0, 0, 1], 0).into(), transport, script).await
    }

    pub async fn raw_at<S, F>(address: SocketAddr, transport: Transport, script: S) -> Self
    where
        S: Fn(Wire) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = ()> + Send + 'static,
    {
        let listener = TcpListener::bind(address).await.unwrap();
        let address = listener.local_addr().unwrap();
        let connections = Arc::new(AtomicUsize::new(0));
        let count = connections.clone();
        tokio::spawn(async move {
            while let Ok((tcp, _)) = listener.accept().await {
                count.fetch_add(1, Ordering::SeqCst);
                tcp.set_nodelay(true).ok();
                let script = script.clone();
                tokio::spawn(async move {
                    if let Ok(wire) = transport.accept(tcp).await {
                        script(wire).await;
                    }
                });
            }
        });
        Self { address, connections, requests: Journal::default() }
    }

    pub fn port(&self) -> u16 {
        self.address.port()
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Ordering::SeqCst)
    }

    pub fn requests(&self) -> Vec<Seen> {
        self.requests.all()
    }

    pub fn targets(&self) -> Vec<String> {
        self.requests().into_iter().map(|seen| seen.target).collect()
    }

    /// The request that arrived, when exactly one should have.
    #[track_caller]
    pub fn only_request(&self) -> Seen {
        let mut requests = self.requests();
        assert_eq!(requests.len(), 1, "{requests:#?}");
        requests.remove(0)
    }
}
