//! Undoing `Content-Encoding`, as a stream.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use async_compression::tokio::bufread::{
    BrotliDecoder, DeflateDecoder, GzipDecoder, ZlibDecoder, ZstdDecoder,
};
use futures_util::{TryStreamExt, stream};
use http::HeaderMap;
use http::header::CONTENT_ENCODING;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, BufReader};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::base::body::{Body, BodyError};
use crate::base::text::shorten;

/// Output past the allowance and this many times the input is a decompression bomb.
const MAX_RATIO: u64 = 200;
const ALLOWANCE: u64 = 64 << 20;
const MAX_LAYERS: usize = 2;
const CHUNK: usize = 16 << 10;

type Reader = Pin<Box<dyn AsyncBufRead + Send>>;

#[derive(Clone, Copy)]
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

pub fn decoded(body: Body, encodings: Vec<Encoding>) -> Body {
    if encodings.is_empty() {
        return body;
    }
    let taken = Arc::new(AtomicU64::new(0));
    let counter = taken.clone();
    let input = body.into_data_stream().inspect_ok(move |chunk| {
        counter.fetch_add(chunk.len() as u64, Ordering::Relaxed);
    });
    let unwrap_all = async move {
        let mut reader: Reader = Box::pin(StreamReader::new(input));
        for encoding in encodings.into_iter().rev() {
            reader = unwrap(reader, encoding).await?;
        }
        io::Result::Ok(ReaderStream::with_capacity(reader, CHUNK))
    };
    let mut given = 0;
    let frames = stream::once(unwrap_all).try_flatten().and_then(move |chunk| {
        given += chunk.len() as u64;
        let is_bomb = given > ALLOWANCE + MAX_RATIO * taken.load(Ordering::Relaxed);
        std::future::ready(if is_bomb {
            Err(BodyError::other("it expands like a decompression bomb"))
        } else {
            Ok(Frame::data(chunk))
        })
    });
    StreamBody::new(frames).boxed_unsync()
}

async fn unwrap(mut reader: Reader, encoding: Encoding) -> io::Result<Reader> {
    let Some(&first) = reader.fill_buf().await?.first() else { return Ok(reader) };
    Ok(match encoding {
        Encoding::Gzip => {
            let mut decoder = GzipDecoder::new(reader);
            decoder.multiple_members(true);
            Box::pin(BufReader::new(decoder))
        }
        Encoding::Zstd => {
            let mut decoder = ZstdDecoder::new(reader);
            decoder.multiple_members(true);
            Box::pin(BufReader::new(decoder))
        }
        // "deflate" means zlib, but some servers send the bare stream.
        Encoding::Deflate if first & 0x8f == 0x08 => Box::pin(BufReader::new(ZlibDecoder::new(reader))),
        Encoding::Deflate => Box::pin(BufReader::new(DeflateDecoder::new(reader))),
        Encoding::Brotli => Box::pin(BufReader::new(BrotliDecoder::new(reader))),
    })
}
