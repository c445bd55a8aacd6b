//! The server behind every proxy. It is this program, started again.

use std::env;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE};
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Notify;
use tokio_rustls::TlsAcceptor;

use crate::payload::{self, API_KEY, Body, EVENTS, HELD, MIB, MODEL_KEY, RECEIVED, whole};
use crate::tls;

/// The variables that make this program the origin: where its certificate is, and where it listens.
pub const DIRECTORY: &str = "TOLLGATE_BENCH_ORIGIN_DIRECTORY";
pub const ADDRESS: &str = "TOLLGATE_BENCH_ORIGIN_ADDRESS";

/// Long enough for the slowest proxy to pass one event on before the next.
const EVENT_GAP: Duration = Duration::from_millis(2);

static RELEASE: LazyLock<Notify> = LazyLock::new(Notify::new);

pub async fn serve(directory: &Path) -> Result<()> {
    let acceptor = TlsAcceptor::from(tls::server(directory)?);
    let socket = TcpSocket::new_v4()?;
    socket.bind(env::var(ADDRESS)?.parse()?)?;
    let listener = socket.listen(4096)?;
    loop {
        let (tcp, _) = listener.accept().await?;
        // A connection that fails does so at the client too, which reports it.
        tokio::spawn(converse(acceptor.clone(), tcp));
    }
}

async fn converse(acceptor: TlsAcceptor, tcp: TcpStream) -> Result<()> {
    tcp.set_nodelay(true)?;
    let tls = TokioIo::new(acceptor.accept(tcp).await?);
    Ok(http1::Builder::new().serve_connection(tls, service_fn(answer)).await?)
}

async fn answer(request: Request<Incoming>) -> Result<Response<Body>> {
    let (head, mut body) = request.into_parts();
    let mut received = 0;
    while let Some(frame) = body.frame().await {
        received += frame?.data_ref().map_or(0, Bytes::len);
    }
    let reply = Response::builder().header(RECEIVED, received);

    let path = head.uri.path();
    let real_key = if path == "/v1/chat/completions" { MODEL_KEY } else { API_KEY };
    let key = head.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    if key != Some(real_key) {
        return Ok(reply
            .status(StatusCode::UNAUTHORIZED)
            .body(whole("the origin did not get the real key"))?);
    }

    let json = "application/json";
    let (reply, content_type, body) = match (path, head.headers.get(EVENTS)) {
        ("/v1/items", _) => (reply, json, whole(payload::ITEM_REPLY.clone())),
        ("/v1/chat/completions", None) => (reply, json, whole(payload::COMPLETION.clone())),
        ("/v1/chat/completions", Some(count)) => {
            (reply.header("x-accel-buffering", "no"), "text/event-stream", events(count.to_str()?)?)
        }
        ("/v1/files/binary" | "/v1/files/text", _) => {
            let mib: usize =
                head.uri.query().and_then(|q| q.strip_prefix("mib=")).context("no size")?.parse()?;
            let (content_type, block) = match path {
                "/v1/files/text" => ("text/plain", &payload::TEXT),
                _ => ("application/octet-stream", &payload::BINARY),
            };
            (reply.header(CONTENT_LENGTH, mib * MIB), content_type, payload::repeated(block, mib))
        }
        ("/v1/echo", _) => (reply, "text/plain", whole(real_key)),
        ("/v1/ping", _) => (reply, json, whole("{}")),
        ("/v1/release", _) => {
            RELEASE.notify_waiters();
            (reply, json, whole("{}"))
        }
        _ => bail!("no such path"),
    };
    Ok(reply.header(CONTENT_TYPE, content_type).body(body)?)
}

fn events(count: &str) -> Result<Body> {
    let (count, release) = if count == HELD { (1, Some(RELEASE.notified())) } else { (count.parse()?, None) };
    let stamped = stream::iter(0..count).then(|_: usize| async {
        tokio::time::sleep(EVENT_GAP).await;
        payload::stamped_event()
    });
    let closing = stream::once(async {
        match release {
            Some(release) => release.await,
            None => tokio::time::sleep(EVENT_GAP).await,
        }
        payload::closing_events()
    });
    Ok(payload::streamed(stamped.chain(closing)))
}
