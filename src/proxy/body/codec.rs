//! Undoing `Content-Encoding`, as a stream.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker, ready};

use async_compression::tokio::bufread::{
    BrotliDecoder, DeflateDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder,
};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http::HeaderMap;
use http::header::CONTENT_ENCODING;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, ReadBuf};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::base::body::{Body, BodyError};
use crate::base::refusal::Refusal;
use crate::base::text::shorten;
use crate::quota::memory::{Allowance, Pool};

/// Output past the allowance and this many times the input is a decompression bomb.
const MAX_RATIO: u64 = 200;
const ALLOWANCE: u64 = 64 << 20;
const MAX_LAYERS: usize = 2;
const CHUNK: usize = 16 << 10;

type Packed = Pin<Box<dyn AsyncBufRead + Send>>;
type Reader = Pin<Box<dyn AsyncRead + Send>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Gzip,
    Deflate,
    Brotli,
    Zstd,
}

/// In the order in which they were applied.
pub fn encodings(headers: &HeaderMap) -> Result<Vec<Encoding>, String> {
    let mut found = Vec::new();
    for value in headers.get_all(CONTENT_ENCODING) {
        for name in String::from_utf8_lossy(value.as_bytes()).to_ascii_lowercase().split(',') {
            found.push(match name.trim() {
                // Labels that servers use for content that is not compressed.
                "" | "identity" | "none" | "binary" | "aws-chunked" | "utf-8" | "utf8" => continue,
                "gzip" | "x-gzip" => Encoding::Gzip,
                "deflate" => Encoding::Deflate,
                "br" => Encoding::Brotli,
                "zstd" => Encoding::Zstd,
                other => {
                    return Err(format!(
                        "its encoding {:?} is not gzip, deflate, br or zstd",
                        shorten(other, 40)
                    ));
                }
            });
        }
    }
    if found.len() > MAX_LAYERS {
        Err(format!("it is compressed more than {MAX_LAYERS} times over"))
    } else {
        Ok(found)
    }
}

impl Encoding {
    /// The most that the decoder of a stream with this first byte takes. A few bytes more can make it take all.
    fn decoder_size(self, first: u8) -> usize {
        match self {
            Self::Gzip | Self::Deflate => 96 << 10,
            // RFC 7932, section 9.1, has the window. The rest is for 768 Huffman tables.
            Self::Brotli if first & 1 == 0 => (3 << 20) + (1 << 16),
            Self::Brotli => (3 << 20) + (1 << (17 + (first >> 1 & 7))),
            // Any of its frames may ask for the largest window.
            Self::Zstd => (8 << 20) + (512 << 10),
        }
    }
}

/// `buffers` pays for the decoders.
pub fn decoded(body: Body, encodings: Vec<Encoding>, buffers: &Arc<Pool>) -> Body {
    if encodings.is_empty() {
        return body;
    }
    let (taken, buffers) = (Arc::new(AtomicU64::new(0)), buffers.clone());
    let counter = taken.clone();
    let input = body.into_data_stream().inspect_ok(move |chunk| {
        counter.fetch_add(chunk.len() as u64, Ordering::Relaxed);
    });
    let unwrap_all = async move {
        let mut output = input.boxed();
        for encoding in encodings.into_iter().rev() {
            let mut packed = Box::pin(StreamReader::new(output));
            let Some(&first) = packed.fill_buf().await?.first() else {
                output = stream::empty().boxed();
                break;
            };
            let allowance = buffers.take(encoding.decoder_size(first)).map_err(BodyError::other)?;
            output = bounded(unwrap(packed, encoding, first), taken.clone(), allowance).boxed();
        }
        io::Result::Ok(output.map_ok(Frame::data))
    };
    StreamBody::new(stream::once(unwrap_all).try_flatten()).boxed_unsync()
}

/// A decoder that is handed its input, for bytes that are searched and then passed on as they are.
pub struct PushDecoder {
    input: Arc<Mutex<Input>>,
    output: Body,
}

#[derive(Default)]
struct Input {
    chunk: Option<Bytes>,
    has_ended: bool,
}

impl PushDecoder {
    pub fn new(encodings: Vec<Encoding>, buffers: &Arc<Pool>) -> Self {
        let input = Arc::<Mutex<Input>>::default();
        let slot = input.clone();
        let frames = stream::poll_fn(move |_| {
            let mut input = slot.lock();
            match input.chunk.take() {
                None if !input.has_ended => Poll::Pending,
                chunk => Poll::Ready(chunk.map(|chunk| Ok(Frame::data(chunk)))),
            }
        });
        Self { input, output: decoded(StreamBody::new(frames).boxed_unsync(), encodings, buffers) }
    }

    /// The output of the last chunk must have been pulled.
    pub fn push(&mut self, chunk: Bytes) {
        self.input.lock().chunk = Some(chunk);
    }

    /// Shows `read` all that the chunk decodes to. Returns false once the compressed stream has ended or is broken.
    pub async fn feed<E: From<Refusal>>(
        &mut self,
        chunk: &Bytes,
        mut read: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<bool, E> {
        self.push(chunk.clone());
        loop {
            match self.pull() {
                Poll::Ready(Some(Ok(plain))) => read(&plain)?,
                Poll::Ready(Some(Err(error))) if let Some(refusal) = Refusal::behind(&error) => {
                    return Err(refusal.into());
                }
                Poll::Ready(_) => return Ok(false),
                Poll::Pending => return Ok(true),
            }
            tokio::task::consume_budget().await;
        }
    }

    pub fn end(&mut self) {
        self.input.lock().has_ended = true;
    }

    /// Pending means that it needs more input, so there is nothing to wake.
    pub fn pull(&mut self) -> Poll<Option<Result<Bytes, BodyError>>> {
        let frame = Pin::new(&mut self.output).poll_frame(&mut Context::from_waker(Waker::noop()));
        frame.map_ok(|frame| frame.into_data().unwrap_or_default())
    }
}

/// One layer's output. `taken` counts the bytes that went into the outermost.
fn bounded(
    reader: Reader,
    taken: Arc<AtomicU64>,
    allowance: Allowance,
) -> impl Stream<Item = io::Result<Bytes>> {
    let mut given = 0;
    ReaderStream::with_capacity(reader, CHUNK).map(move |chunk| {
        let (chunk, _kept) = (chunk?, &allowance);
        given += chunk.len() as u64;
        if given > ALLOWANCE + MAX_RATIO * taken.load(Ordering::Relaxed) {
            return Err(BodyError::other("it expands like a decompression bomb"));
        }
        Ok(chunk)
    })
}

fn unwrap(reader: Packed, encoding: Encoding, first: u8) -> Reader {
    match encoding {
        Encoding::Gzip => Box::pin(GzipMembers(GzipDecoder::new(reader))),
        Encoding::Zstd => {
            let mut decoder = ZstdDecoder::new_for_http(reader);
            decoder.multiple_members(true);
            Box::pin(decoder)
        }
        // "deflate" means zlib, but some servers send the bare stream.
        Encoding::Deflate if first & 0x8f == 0x08 => Box::pin(ZlibDecoder::new(reader)),
        Encoding::Deflate => Box::pin(DeflateDecoder::new(reader)),
        Encoding::Brotli => Box::pin(BrotliDecoder::new(reader)),
    }
}

/// Every member of a gzip stream. Zeros may pad one, and some clients read on behind them.
struct GzipMembers(GzipDecoder<Packed>);

impl AsyncRead for GzipMembers {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        output: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = output.remaining();
        loop {
            ready!(Pin::new(&mut self.0).poll_read(cx, output))?;
            if room == 0 || output.remaining() < room {
                return Poll::Ready(Ok(()));
            }
            let packed = self.0.get_mut();
            let rest = ready!(packed.as_mut().poll_fill_buf(cx))?;
            match rest.iter().take_while(|byte| **byte == 0).count() {
                0 if rest.is_empty() => return Poll::Ready(Ok(())),
                0 => self.0 = GzipDecoder::new(std::mem::replace(packed, Box::pin(tokio::io::empty()))),
                zeros => packed.as_mut().consume(zeros),
            }
        }
    }
}
