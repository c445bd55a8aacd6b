//! The calls that are measured. Each checks its reply.

use anyhow::{Context, Result, ensure};
use bytes::{Bytes, BytesMut};
use futures_util::{FutureExt, StreamExt, stream};
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{Request, Response, request};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::Value;

use crate::client::{Connection, Route};
use crate::payload::{self, EVENTS, MIB, RECEIVED, whole};

#[derive(Clone)]
pub enum Call {
    /// A 4 KB POST with a 1 KB reply.
    Item,
    /// A chat completion with this body.
    Chat(Bytes),
    /// The least that makes an audit record.
    Ping,
    Download {
        mib: usize,
        text: bool,
    },
    Upload {
        mib: usize,
    },
}

impl Call {
    pub fn small_chat() -> Self {
        Self::Chat(payload::chat(4000))
    }

    pub async fn connect(&self, route: &Route) -> Result<Connection> {
        route.connect(if matches!(self, Self::Chat(_)) { &route.model } else { &route.api }).await
    }

    /// Makes the call on a new connection, which stays open.
    pub async fn first(&self, route: &Route) -> Result<Connection> {
        let mut connection = self.connect(route).await?;
        self.make(&mut connection).await?;
        Ok(connection)
    }

    pub async fn make(&self, connection: &mut Connection) -> Result<()> {
        match self {
            Self::Item => {
                let reply = connection.send(post("/v1/items"), whole(payload::ITEM.clone())).await?;
                expect_item(reply, payload::ITEM.len()).await
            }
            Self::Chat(body) => {
                let reply = connection.send(post("/v1/chat/completions"), whole(body.clone())).await?;
                expect_completion(reply, body.len()).await
            }
            Self::Ping => {
                ensure!(get(connection, "/v1/ping").await? == "{}", "wrong reply to a ping");
                Ok(())
            }
            &Self::Download { mib, text } => {
                let (name, block) =
                    if text { ("text", &payload::TEXT) } else { ("binary", &payload::BINARY) };
                let head = Request::get(format!("/v1/files/{name}?mib={mib}"));
                expect_file(connection.send(head, whole("")).await?.into_body(), block, mib).await
            }
            &Self::Upload { mib } => {
                let head = Request::post("/v1/items")
                    .header(CONTENT_TYPE, "application/octet-stream")
                    .header(CONTENT_LENGTH, mib * MIB);
                expect_item(connection.send(head, payload::repeated(&payload::BINARY, mib)).await?, mib * MIB)
                    .await
            }
        }
    }
}

/// A chat completion whose last byte is sent only after `pause`.
pub async fn paused_chat(
    connection: &mut Connection,
    mut body: Bytes,
    pause: impl Future<Output = ()> + Send + 'static,
) -> Result<()> {
    let length = body.len();
    let last = body.split_off(length - 1);
    let body = payload::streamed(stream::iter([body]).chain(stream::once(pause.map(|()| last))));
    let head = post("/v1/chat/completions").header(CONTENT_LENGTH, length);
    expect_completion(connection.send(head, body).await?, length).await
}

pub async fn get(connection: &mut Connection, path: &str) -> Result<Bytes> {
    Ok(connection.send(Request::get(path), whole("")).await?.collect().await?.to_bytes())
}

fn post(path: &str) -> request::Builder {
    Request::post(path).header(CONTENT_TYPE, "application/json")
}

fn received(reply: &Response<Incoming>) -> Option<usize> {
    reply.headers().get(RECEIVED)?.to_str().ok()?.parse().ok()
}

async fn expect_item(reply: Response<Incoming>, sent: usize) -> Result<()> {
    ensure!(received(&reply) == Some(sent), "the origin read {:?} of {sent} bytes", received(&reply));
    let body = reply.collect().await?.to_bytes();
    ensure!(body == *payload::ITEM_REPLY, "wrong reply: {body:?}");
    Ok(())
}

async fn expect_completion(reply: Response<Incoming>, sent: usize) -> Result<()> {
    let received = received(&reply);
    let body = reply.collect().await?.to_bytes();
    if let Some(received) = received {
        ensure!(received == sent, "the origin read {received} of {sent} bytes");
        ensure!(body == *payload::COMPLETION, "wrong completion: {body:?}");
    } else {
        // LiteLLM writes a reply of its own.
        let reply: Value = serde_json::from_slice(&body)?;
        ensure!(reply["choices"][0]["message"]["content"] == *payload::ANSWER, "wrong completion: {reply}");
    }
    Ok(())
}

async fn expect_file(mut body: Incoming, block: &[u8], mib: usize) -> Result<()> {
    let mut offset = 0;
    while let Some(frame) = body.frame().await {
        let mut data = frame?.into_data().unwrap_or_default();
        while !data.is_empty() {
            let expected = &block[offset % MIB..];
            let piece = data.split_to(data.len().min(expected.len()));
            ensure!(expected.starts_with(&piece), "the download is wrong after byte {offset}");
            offset += piece.len();
        }
    }
    ensure!(offset == mib * MIB, "the download ended after {offset} bytes");
    Ok(())
}

/// A streamed chat completion.
pub struct EventStream {
    body: Incoming,
    unread: BytesMut,
    arrived_ns: i128,
    _connection: Connection,
}

impl EventStream {
    pub async fn open(route: &Route, request: Bytes, events: &str) -> Result<Self> {
        let mut connection = route.connect(&route.model).await?;
        let reply =
            connection.send(post("/v1/chat/completions").header(EVENTS, events), whole(request)).await?;
        Ok(Self { body: reply.into_body(), unread: BytesMut::new(), arrived_ns: 0, _connection: connection })
    }

    /// The microseconds that the next event took from the origin to here.
    pub async fn next_delay(&mut self) -> Result<f64> {
        let end = loop {
            if let Some(end) = memchr::memmem::find(&self.unread, b"\n\n") {
                break end + 2;
            }
            let frame = self.body.frame().await.context("the stream ended early")??;
            self.arrived_ns = payload::now_ns();
            self.unread.extend_from_slice(&frame.into_data().unwrap_or_default());
        };
        let event = self.unread.split_to(end);
        let event: Value = serde_json::from_slice(event.strip_prefix(b"data: ").context("not an event")?)?;
        let stamp = event["choices"][0]["delta"]["content"].as_str();
        let made_ns: i128 = stamp.with_context(|| format!("wrong event: {event}"))?.parse()?;
        Ok((self.arrived_ns - made_ns) as f64 / 1e3)
    }

    pub async fn finish(mut self) -> Result<()> {
        self.unread.extend_from_slice(&self.body.collect().await?.to_bytes());
        ensure!(self.unread == payload::closing_events(), "wrong end of a stream: {:?}", self.unread);
        Ok(())
    }
}
