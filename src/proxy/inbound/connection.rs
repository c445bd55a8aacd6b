//! Serving HTTP on a client's connection, and ending it when its run ends.

use std::convert::Infallible;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use http::header::{CONNECTION, HeaderValue, TRANSFER_ENCODING};
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::h2_buffers::{H2Buffers, PREFACE};
use super::http1_sniffer::Http1Sniffer;
use super::replay::Replay;
use crate::base::batching::Batched;
use crate::base::body::{self, Body};
use crate::base::refusal::{Reason, Refusal};
use crate::base::tasks::until;
use crate::proxy::admit::cut_off;
use crate::proxy::exchange::{error_format, headers};
use crate::proxy::state::ProxyState;
use crate::quota::memory::Pool;
use crate::quota::slots::{ConnectionSlot, MAX_HEAD};
use crate::run::Run;
use crate::upstream::dial::Duplex;
use crate::upstream::{CONNECTION_WINDOW, STREAM_WINDOW};

pub const MAX_HEADERS: usize = 200;
const MAX_STREAMS: u32 = 128;
/// What HTTP/2 takes beyond a slot: for a connection, and for the task of each stream.
const HTTP2_BYTES: usize = 48 << 10;
const STREAM_BYTES: usize = 8 << 10;
/// For the head of a request, and so also how long an unused connection stays. Longer than clients keep theirs.
const HEAD_WITHIN: Duration = Duration::from_secs(120);

/// Serves a connection until its run ends or its slot is needed.
pub async fn until_cut_off(run: &Run, slot: &ConnectionSlot, serving: Pin<&mut impl Future<Output = ()>>) {
    let must_close = async {
        tokio::select! {
            () = cut_off(run) => {}
            () = slot.evicted() => {}
        }
    };
    until(must_close, serving).await;
}

/// `answer` gets each request, and a refusal with it if its framing is not to be trusted. A request that
/// cannot be parsed at all is answered here, and its refusal returned for the record. So is that of a connection
/// which was cut for its memory.
pub async fn serve_http1<F>(
    state: &ProxyState,
    stream: impl Duplex + 'static,
    slot: &ConnectionSlot,
    answer: impl Fn(Request<Body>, Option<Refusal>) -> F + Send,
) -> Option<Refusal>
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let sniffer = Http1Sniffer::new(Batched::new(stream));
    let (seen, account) = (sniffer.seen.clone(), slot.account.clone());
    let service = service_fn(move |request: Request<Incoming>| {
        let conflicts = request.headers().contains_key(TRANSFER_ENCODING) && seen.length_header.load(Relaxed);
        let fault = conflicts.then(|| {
            Reason::BadRequest.because("The request has both Content-Length and Transfer-Encoding. Send one.")
        });
        let (request, seen) =
            (request.map(|incoming| account.body(body::incoming(incoming), ())), seen.clone());
        Box::pin(answer(request, fault)).map(move |mut response| {
            seen.answering.store(true, Relaxed);
            // The buffer of a huge head is freed only with its connection.
            let is_huge = headers::excess_bytes(response.headers()) > MAX_HEAD;
            if conflicts || (is_huge && response.status() != StatusCode::SWITCHING_PROTOCOLS) {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        })
    });
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_WITHIN)
        .auto_date_header(false)
        .preserve_header_case(true);
    builder.max_header_size(MAX_HEAD).max_buf_size(2 * MAX_HEAD).max_headers(MAX_HEADERS);
    let mut connection = builder.serve_connection(TokioIo::new(sniffer), service).with_upgrades();
    let error = match until(state.draining.child_token().cancelled_owned(), &mut connection).await {
        Some(ended) => ended.err()?,
        None => {
            Pin::new(&mut connection).graceful_shutdown();
            (&mut connection).await.err()?
        }
    };
    if let Some(refusal) = Refusal::behind(&error).filter(|_| !error.is_user()) {
        return Some(refusal);
    }
    let mut sniffer = Some(connection.into_parts()?.io.into_inner()).filter(|sniffer| sniffer.owes_error)?;
    let refusal = if error.is_parse_too_large() {
        Reason::HeadTooLarge.because(format!(
            "The head of a request may have {} KiB and {MAX_HEADERS} headers.",
            MAX_HEAD >> 10
        ))
    } else {
        Reason::BadRequest.because(format!("This is not a valid HTTP/1 request: {error}."))
    };
    refuse_connection(&mut sniffer.stream, &refusal).await;
    Some(refusal)
}

/// Answers a connection that no request can be read from.
pub async fn refuse_connection(stream: &mut impl Duplex, refusal: &Refusal) {
    tokio::time::timeout(Duration::from_secs(2), write_last(stream, refusal)).await.ok();
}

/// Then takes in what the client still sends: closing on unread bytes would reset the connection.
async fn write_last(stream: &mut impl Duplex, refusal: &Refusal) -> std::io::Result<u64> {
    let (content_type, text, reason) = ("application/json", error_format::as_json(refusal), refusal.reason);
    let (status, code, length) = (reason.status(), reason.code(), text.len());
    let head = format!(
        "HTTP/1.1 {status}\r\ntollgate-reason: {code}\r\ncontent-type: {content_type}\r\ncontent-length: {length}\r\n"
    );
    stream.write_all(format!("{head}connection: close\r\n\r\n{text}").as_bytes()).await?;
    stream.shutdown().await?;
    tokio::io::copy(stream, &mut tokio::io::sink()).await
}

/// Returns the refusal for the record, if the connection was cut for its memory.
pub async fn serve_http2<F>(
    state: &Arc<ProxyState>,
    mut stream: impl Duplex + 'static,
    slot: &ConnectionSlot,
    buffers: Arc<Pool>,
    answer: impl Fn(Request<Body>) -> F + Send,
) -> Option<Refusal>
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let _allowance = match buffers.take(HTTP2_BYTES) {
        Ok(allowance) => allowance,
        Err(refusal) => return Some(refusal),
    };
    // hyper would wait for this without end.
    let mut preface = vec![0; PREFACE];
    let reading = pin!(tokio::time::timeout(HEAD_WITHIN, stream.read_exact(&mut preface)));
    until(state.draining.child_token().cancelled_owned(), reading).await?.ok()?.ok()?;
    let (h2_buffers, stream) = H2Buffers::of(Replay::new(preface, stream), buffers.empty());
    let (account, frames) = (slot.account.clone(), h2_buffers.clone());
    let service = service_fn(move |request: Request<Incoming>| {
        let request = request.map(|incoming| account.body(frames.body(incoming), ()));
        Box::pin(answer(request)).map(Ok::<_, Infallible>)
    });
    let mut builder = http2::Builder::new(Spawner { state: state.clone(), buffers });
    builder.timer(TokioTimer::new()).keep_alive_interval(HEAD_WITHIN).auto_date_header(false);
    builder.max_concurrent_streams(MAX_STREAMS).max_header_list_size(MAX_HEAD as u32);
    builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(Batched::new(stream)), service));
    if until(state.draining.child_token().cancelled_owned(), &mut connection).await.is_none() {
        connection.as_mut().graceful_shutdown();
        connection.await.ok();
    }
    h2_buffers.refusal()
}

/// Makes each HTTP/2 stream a task that the proxy waits for and can cut. One that its run cannot pay for is reset.
#[derive(Clone)]
struct Spawner {
    state: Arc<ProxyState>,
    buffers: Arc<Pool>,
}

impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Spawner {
    fn execute(&self, stream: F) {
        if let Ok(allowance) = self.buffers.take(STREAM_BYTES) {
            self.state.spawn(stream.map(|()| drop(allowance)));
        }
    }
}
