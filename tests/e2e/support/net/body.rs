//! Bodies that are whole, or fed piece by piece.

use std::io::{self, Write};

use bytes::Bytes;
use flate2::Compression;
use flate2::write::GzEncoder;
use http::HeaderMap;
use http_body::Frame;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Incoming;
use tokio::sync::mpsc;

use super::patiently;

pub type Body = BoxBody<Bytes, io::Error>;

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Passes on a body as it arrives, trailers included.
pub fn relayed(body: Incoming) -> Body {
    body.map_err(io::Error::other).boxed()
}

/// A body of unknown length, which ends when the feed is dropped.
pub fn fed() -> (Feed, Body) {
    let (sender, mut receiver) = mpsc::channel(1);
    let frames = futures_util::stream::poll_fn(move |context| receiver.poll_recv(context));
    (Feed(sender), StreamBody::new(frames).boxed())
}

/// A body that `script` feeds in the background.
pub fn scripted<F: Future<Output = ()> + Send + 'static>(script: impl FnOnce(Feed) -> F) -> Body {
    let (feed, body) = fed();
    tokio::spawn(script(feed));
    body
}

pub struct Feed(mpsc::Sender<io::Result<Frame<Bytes>>>);

impl Feed {
    /// Returns whether anybody is still reading.
    pub async fn send(&self, data: impl Into<Bytes>) -> bool {
        self.0.send(Ok(Frame::data(data.into()))).await.is_ok()
    }

    pub async fn finish_with(self, trailers: HeaderMap) {
        self.0.send(Ok(Frame::trailers(trailers))).await.unwrap();
    }

    /// Breaks the connection in the middle of the body.
    pub async fn abort(self) {
        self.0.send(Err(io::ErrorKind::ConnectionAborted.into())).await.unwrap();
    }

    /// Sends nothing more, and returns once the reader has gone.
    pub async fn stall(self) {
        self.0.closed().await;
    }
}

/// Reads until as much as `expected` has arrived, without waiting for the end of the body.
pub async fn expect_data(body: &mut Incoming, expected: &str) {
    let mut received = Vec::new();
    while received.len() < expected.len() {
        let frame = patiently(expected, body.frame()).await.expect("the body ended early").unwrap();
        received.extend(frame.into_data().unwrap());
    }
    assert_eq!(String::from_utf8_lossy(&received), expected);
}

/// Reads to the end without keeping anything, and returns the length.
pub async fn drain(mut body: Incoming) -> hyper::Result<usize> {
    let mut length = 0;
    while let Some(frame) = patiently("more of the body", body.frame()).await {
        length += frame?.data_ref().map_or(0, Bytes::len);
    }
    Ok(length)
}
