//! Connections to servers: the address guard, DNS, and a pool with verified certificates.

pub mod dial;
mod dns;
pub mod guard;
pub mod idle;
mod lease;
mod own;
mod pool;
pub mod reading;
pub mod roots;
pub mod route;

use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::{FutureExt, TryFutureExt};
use http::header::{COOKIE, HOST, HeaderValue, TRANSFER_ENCODING};
use http::{Request, Response, Uri, Version};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};

use self::dial::{Dialler, Duplex, Idle};
use self::lease::Lease;
pub use self::lease::MemoryOwner;
use self::pool::{Connection, Pool, Sender, Streams};
use self::route::{Addresses, Router};
use crate::base::batching::BatchedTask;
use crate::base::body::{self, Body};
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::base::text::with_causes;
use crate::config::file;
use crate::quota::body::charged;
use crate::quota::memory;

/// A connection's window is larger than a stream's, or one slow reader would stall the streams beside it.
pub const STREAM_WINDOW: u32 = 512 << 10;
pub const CONNECTION_WINDOW: u32 = 128 * STREAM_WINDOW;
const MAX_REPLY_HEAD: usize = 256 << 10;
const MAX_REPLY_HEADERS: usize = 200;

pub struct Upstream {
    pub router: Router,
    dialler: Dialler,
    pool: Arc<Pool>,
}

/// A connection that is ready for one request. Nothing of the request is written before `send`.
pub struct Line {
    connection: Connection,
    is_reused: bool,
}

pub struct Failure {
    pub refusal: Refusal,
    /// Whether the server may have got the request.
    pub maybe_sent: bool,
}

impl Upstream {
    pub fn new(config: &file::Upstream, listeners: Vec<SocketAddr>) -> anyhow::Result<Self> {
        Ok(Self {
            dialler: Dialler::new(&config.ca_files)?,
            router: Router::new(config.clone(), listeners),
            pool: Pool::start(),
        })
    }

    pub async fn connect_raw(&self, vetted: &Addresses, idle: Idle) -> Result<Box<dyn Duplex>, Refusal> {
        Ok(self.dialler.connect_raw(&self.router, vetted, idle).await?.stream)
    }

    /// With TLS if the target has it, for a protocol that starts as HTTP/1.
    pub async fn connect_secured(&self, vetted: &Addresses) -> Result<Box<dyn Duplex>, Refusal> {
        Ok(self.dialler.connect(&self.router, vetted, false).await?.stream)
    }

    /// `version` is the client's. An HTTP/1 client stays on HTTP/1, which keeps its request as it wrote it.
    pub async fn line(&self, vetted: &Addresses, version: Version) -> Result<Line, Refusal> {
        let wants_h2 = version == Version::HTTP_2;
        let (connection, is_reused) = match self.pool.take(vetted, wants_h2) {
            Some(connection) => (connection, true),
            None => (Box::pin(self.dial(vetted, wants_h2)).await?, false),
        };
        Ok(Line { connection, is_reused })
    }

    async fn dial(&self, vetted: &Addresses, offer_h2: bool) -> Result<Connection, Refusal> {
        let link = self.dialler.connect(&self.router, vetted, offer_h2).await?;
        let (stream, failed) = (TokioIo::new(link.stream), |error| describe(&vetted.target, &error));
        let sender = if link.is_h2 {
            let mut builder = http2::Builder::new(TokioExecutor::new());
            builder.timer(TokioTimer::new()).max_header_list_size(MAX_REPLY_HEAD as u32);
            // The connection is not shared until the server has said how many streams it takes.
            builder
                .initial_max_send_streams(1)
                .initial_stream_window_size(STREAM_WINDOW)
                .initial_connection_window_size(CONNECTION_WINDOW);
            let (sender, connection) = builder.handshake(stream).await.map_err(failed)?;
            Sender::H2(sender, Streams::spawn(connection))
        } else {
            let mut builder = http1::Builder::new();
            builder.preserve_header_case(true).max_buf_size(MAX_REPLY_HEAD).max_headers(MAX_REPLY_HEADERS);
            let (sender, connection) = builder.handshake(stream).await.map_err(failed)?;
            Sender::H1(sender, link.account, BatchedTask::spawn(connection.with_upgrades()))
        };
        let connection = Connection { sender, address: link.address, offered_h2: offer_h2 };
        if let Some(shared) = connection.share() {
            self.pool.put(vetted.target.clone(), shared);
        }
        Ok(connection)
    }

    /// A pooled connection may turn out to be dead. The request then goes out on a new one if none of it was
    /// written, or if `may_repeat` and it is a plain read. `confirm_again` is awaited once that has been dialled.
    pub async fn send(
        &self,
        mut line: Line,
        vetted: &Addresses,
        mut request: Box<Request<Body>>,
        may_repeat: bool,
        memory_owner: MemoryOwner,
        confirm_again: impl Future<Output = Result<(), Refusal>>,
    ) -> Result<Response<Body>, Failure> {
        let (target, buffers) = (&vetted.target, &memory_owner.buffers.clone());
        let is_plain_read = request.method().is_safe() && request.body().is_end_stream();
        let spare = (line.is_reused && may_repeat && is_plain_read).then(|| without_body(&mut request));
        if let Sender::H2(_, stream) = &line.connection.sender
            && !request.body().is_end_stream()
        {
            // A task of hyper's sends it, and may outlast the reply.
            let kept = (memory_owner.slot.clone(), stream.clone());
            *request = request.map(|content| body::holding(content, kept));
        }
        *request = request.map(|content| charged(content, buffers));
        let unsent = |refusal| Failure { refusal, maybe_sent: false };
        line.connection.charge_to(Some(buffers)).map_err(unsent)?;
        let mut outcome = attempt(&mut line.connection, target, *request).await;
        if let Err((error, returned)) = &mut outcome
            && line.is_reused
            && let Some(request) = returned.take().or(spare.filter(|_| !timed_out(error)))
        {
            let dialled = Box::pin(self.dial(vetted, line.connection.offered_h2)).await;
            line.connection = dialled.map_err(unsent)?;
            confirm_again.await.map_err(unsent)?;
            line.connection.charge_to(Some(buffers)).map_err(unsent)?;
            outcome = attempt(&mut line.connection, target, *request).await;
        }
        let response = outcome.map_err(|(error, returned)| Failure {
            refusal: describe(target, &error),
            maybe_sent: returned.is_none(),
        })?;
        let account = line.connection.account().cloned();
        let lease = Lease::new(self.pool.clone(), target.clone(), line.connection, memory_owner);
        let (head, incoming) = response.into_parts();
        let content = match account {
            Some(account) => account.body(body::incoming(incoming), lease),
            None => behind_window(incoming, lease, buffers)
                .map_err(|refusal| if is_plain_read { refusal } else { refusal.without_retry() })
                .map_err(|refusal| Failure { refusal, maybe_sent: true })?,
        };
        Ok(Response::from_parts(head, content))
    }
}

/// An HTTP/2 server can fill a stream's window while nobody reads the body, so the window is charged during that time.
fn behind_window(incoming: Incoming, lease: Lease, buffers: &Arc<memory::Pool>) -> Result<Body, Refusal> {
    let window = incoming.size_hint().upper().unwrap_or(u64::MAX).min(STREAM_WINDOW.into()) as usize;
    let mut allowance = buffers.take(window)?;
    Ok(body::watched(body::incoming(incoming), move |data| {
        let _kept = &lease;
        allowance.resize(data.map_or(0, |_| window))
    }))
}

fn without_body(request: &mut Request<Body>) -> Box<Request<Body>> {
    let (head, content) = std::mem::take(request).into_parts();
    *request = Request::from_parts(head.clone(), content);
    Request::from_parts(head, body::whole("")).into()
}

/// An error, with the request if none of it was written.
type Failed = (hyper::Error, Option<Box<Request<Body>>>);

fn attempt(
    connection: &mut Connection,
    target: &Target,
    mut request: Request<Body>,
) -> impl Future<Output = Result<Response<Incoming>, Failed>> {
    let sending = match &mut connection.sender {
        Sender::H1(sender, _, task) => {
            for_http1(&mut request, target);
            task.give_way();
            sender.try_send_request(request).left_future()
        }
        Sender::H2(sender, _) => {
            for_http2(&mut request, target);
            sender.try_send_request(request).right_future()
        }
    };
    sending.map_err(|mut error| {
        let unsent = error.take_message().map(Box::new);
        (error.into_error(), unsent)
    })
}

fn for_http1(request: &mut Request<Body>, target: &Target) {
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    let was_h2 = std::mem::replace(request.version_mut(), Version::HTTP_11) == Version::HTTP_2;
    // hyper would send a GET of unknown length with no body at all.
    let is_unsized = !request.body().is_end_stream() && request.body().size_hint().exact().is_none();
    let headers = request.headers_mut();
    if is_unsized && !headers.contains_key(http::header::CONTENT_LENGTH) {
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if !headers.contains_key(HOST) {
        headers.extend(HeaderValue::try_from(target.authority()).map(|host| (HOST, host)));
    }
    // HTTP/2 splits cookies over several headers, and HTTP/1 servers read only one.
    if was_h2 && headers.get_all(COOKIE).iter().nth(1).is_some() {
        let joined =
            headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect::<Vec<_>>().join(&b"; "[..]);
        headers.extend(HeaderValue::from_bytes(&joined).map(|cookie| (Some(COOKIE), cookie)));
    }
}

fn for_http2(request: &mut Request<Body>, target: &Target) {
    let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
    // Both halves have been parsed before; were this to fail, hyper would refuse the relative URL.
    *request.uri_mut() = format!("{target}{path}").parse().unwrap_or_default();
    *request.version_mut() = Version::HTTP_2;
    request.headers_mut().remove(HOST);
}

fn timed_out(error: &(dyn Error + 'static)) -> bool {
    with_causes(error).contains(idle::STALLED)
}

pub fn describe(target: &Target, error: &(dyn Error + 'static)) -> Refusal {
    if let Some(refusal) = Refusal::behind(error) {
        return refusal;
    }
    let message = format!("The request to {} failed: {}.", target.authority(), with_causes(error));
    if timed_out(error) {
        Reason::UpstreamTimeout.because(message).remedy("To wait longer, raise `upstream.idle_timeout`.")
    } else {
        Reason::UpstreamFailed.because(message)
    }
}
