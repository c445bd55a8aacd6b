//! An agent's side of the proxy.

use std::collections::BTreeMap;
use std::net::{SocketAddr, ToSocketAddrs};

use http::{Response, Uri};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio::task::JoinHandle;

use super::{Body, Call, Reply, Trust, Wire, basic, patiently};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Http {
    One,
    Two,
}

pub const BOTH_VERSIONS: [Http; 2] = [Http::One, Http::Two];

/// A client that knows only what a run's environment tells it.
#[derive(Clone)]
pub struct Agent {
    pub env: BTreeMap<String, String>,
    pub proxy: SocketAddr,
    /// `user:token`, from the proxy URL.
    pub login: String,
    pub trust: Trust,
}

impl Agent {
    pub fn from_env(env: BTreeMap<String, String>) -> Self {
        let ca = std::fs::read_to_string(&env["SSL_CERT_FILE"]).unwrap();
        Self::trusting(&ca, env)
    }

    pub fn trusting(ca: &str, env: BTreeMap<String, String>) -> Self {
        let url: Uri = env["HTTPS_PROXY"].parse().unwrap();
        let (login, proxy) = url.authority().unwrap().as_str().rsplit_once('@').unwrap();
        let trust = Trust::pem(ca);
        Self { proxy: proxy.to_socket_addrs().unwrap().next().unwrap(), login: login.to_owned(), trust, env }
    }

    /// Sends one request on a new connection: through a tunnel for `https`, in absolute form for `http`.
    pub async fn send(&self, call: Call) -> Reply {
        self.send_over(Http::One, call).await
    }

    pub async fn send_over(&self, http: Http, call: Call) -> Reply {
        Reply::collect(self.stream(http, call).await).await
    }

    /// Sends in the background, for a call that will be held.
    pub fn spawn(&self, call: Call) -> JoinHandle<Reply> {
        let agent = self.clone();
        tokio::spawn(async move { agent.send(call).await })
    }

    /// Returns as soon as the head of the reply is in.
    pub async fn stream(&self, http: Http, call: Call) -> Response<Incoming> {
        let url = call.0.uri();
        if url.scheme_str() == Some("http") {
            let mut connection = Connection::over(self.dial().await, Http::One).await;
            return connection.dispatch(call.header("proxy-authorization", &basic(&self.login))).await;
        }
        let target = format!("{}:{}", url.host().unwrap(), url.port_u16().unwrap_or(443));
        self.open(&target, http).await.stream(call).await
    }

    /// A connection to `host:port` that can carry many requests.
    pub async fn open(&self, target: &str, http: Http) -> Connection {
        let alpn = if http == Http::Two { "h2" } else { "http/1.1" };
        Connection::over(self.secure_tunnel(target, &[alpn]).await, http).await
    }

    /// A tunnel to `host:port`, after the TLS handshake.
    pub async fn secure_tunnel(&self, target: &str, alpn: &[&str]) -> Wire {
        let (host, _) = target.rsplit_once(':').unwrap();
        Wire::new(self.trust.handshake(self.tunnel(target).await, host, alpn).await.unwrap())
    }

    /// A tunnel to `host:port`, before anything has been sent through it.
    pub async fn tunnel(&self, target: &str) -> Wire {
        let mut wire = self.dial().await;
        wire.send(self.head("CONNECT", target, target)).await;
        wire.reply_head().await.assert_ok();
        wire
    }

    /// Sends a request to the proxy itself, with a target and a host that may be malformed.
    pub async fn send_raw(&self, method: &str, target: &str, host: &str) -> Reply {
        self.dial().await.exchange(self.head(method, target, host)).await
    }

    /// The head of a request to the proxy itself, signed in.
    pub fn head(&self, method: &str, target: &str, host: &str) -> String {
        let login = basic(&self.login);
        format!("{method} {target} HTTP/1.1\r\nHost: {host}\r\nProxy-Authorization: {login}\r\n\r\n")
    }

    pub async fn dial(&self) -> Wire {
        let tcp = TcpStream::connect(self.proxy).await.unwrap();
        tcp.set_nodelay(true).unwrap();
        Wire::new(tcp)
    }
}

pub enum Connection {
    One(http1::SendRequest<Body>),
    Two(http2::SendRequest<Body>),
}

impl Connection {
    pub async fn over(wire: Wire, http: Http) -> Self {
        let io = TokioIo::new(wire.0);
        if http == Http::One {
            let (sender, driver) = http1::handshake(io).await.unwrap();
            tokio::spawn(driver.with_upgrades());
            Self::One(sender)
        } else {
            let (sender, driver) = http2::handshake(TokioExecutor::new(), io).await.unwrap();
            tokio::spawn(driver);
            Self::Two(sender)
        }
    }

    pub async fn send(&mut self, call: Call) -> Reply {
        Reply::collect(self.stream(call).await).await
    }

    pub async fn stream(&mut self, mut call: Call) -> Response<Incoming> {
        if let Self::One(_) = self {
            call = with_host(call);
            *call.0.uri_mut() = call.0.uri().path_and_query().unwrap().clone().into();
        }
        self.dispatch(call).await
    }

    /// Sends the URL in the form that it has.
    async fn dispatch(&mut self, call: Call) -> Response<Incoming> {
        let response = async {
            match self {
                Self::One(sender) => {
                    sender.ready().await?;
                    sender.send_request(with_host(call).0).await
                }
                Self::Two(sender) => sender.send_request(call.0).await,
            }
        };
        patiently("a reply", response).await.unwrap()
    }
}

fn with_host(call: Call) -> Call {
    if call.0.headers().contains_key("host") {
        return call;
    }
    let host = call.0.uri().authority().unwrap().to_string();
    call.header("host", &host)
}
