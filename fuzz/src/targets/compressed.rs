//! What the search of a compressed reply clears never decompresses to any byte of a key, and one with no key passes.
//!
//! The first byte picks the encodings. If the second is `=`, the rest is the compressed stream. Otherwise it is the
//! content, in which `@` stands for the key and `|` for a flush.

use std::sync::{Arc, LazyLock};

use async_compression::Level;
use async_compression::brotli::EncoderParams;
use async_compression::tokio::{bufread, write};
use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tollgate::credential::scrub::Scrubber;
use tollgate::proxy::body::codec::Encoding::{self, Brotli, Deflate, Gzip, Zstd};
use tollgate::proxy::outbound::compressed::{KeyFound, Scanner};
use tollgate::quota::memory::Pool;

use super::cuts::{block_on, chunks};
use super::models::pick;

const KEY: &str = "sk-live-9fK2mQ7xW4zR8tB1nV6cY3";
/// A stream that expands to more only slows the fuzzer down.
const MAX_DECODED: usize = 100_000;
/// In the order in which they are applied.
const LAYERS: [&[Encoding]; 8] = [
    &[Gzip],
    &[Deflate],
    &[Brotli],
    &[Zstd],
    &[Zstd, Gzip],
    &[Gzip, Zstd],
    &[Zstd, Zstd],
    &[Brotli, Deflate],
];

static SCRUBBER: LazyLock<Arc<Scrubber>> = LazyLock::new(|| Scrubber::new([KEY].into_iter()).unwrap().into());

pub fn check(input: &[u8]) {
    let [layers, mode, rest @ ..] = input else { return };
    let layers = *pick(&LAYERS, *layers);
    block_on(async {
        if *mode == b'=' {
            let Some(content) = decoded(layers, rest).await else { return };
            scan(layers, rest, &content).await.ok();
            return;
        }
        let with_keys = |part: &[u8]| Vec::from_iter(part.split(|byte| *byte == b'@')).join(KEY.as_bytes());
        let mut parts = Vec::from_iter(rest.splitn(16, |byte| *byte == b'|').map(with_keys));
        let content = parts.concat();
        for layer in layers {
            parts = encoded(*layer, &parts).await;
        }
        let stream = parts.concat();
        let has_key = |bytes: &[u8]| *SCRUBBER.scrub(bytes) != *bytes;
        match scan(layers, &stream, &content).await {
            Ok(()) => assert!(!has_key(&content)),
            Err(is_key) => return assert!(is_key && (has_key(&content) || has_key(&stream))),
        }

        // An event that the server has flushed does not wait for the next.
        if layers.len() == 1 && content.ends_with(b"\n") {
            let mut scanner = Scanner::new(SCRUBBER.clone(), layers.to_vec(), &Pool::unlimited());
            scanner.push(parts[..parts.len() - 1].concat().into(), SCRUBBER.clone()).await.unwrap();
            assert_eq!(decoded(layers, &stream[..scanner.safe() as usize]).await, Some(content));
        }
    });
}

/// An error says whether it was for a key.
async fn scan(layers: &[Encoding], stream: &[u8], content: &[u8]) -> Result<(), bool> {
    let mut scanner = Scanner::new(SCRUBBER.clone(), layers.to_vec(), &Pool::unlimited());
    let scanning = async {
        let mut given = 0;
        for chunk in chunks(stream) {
            let before = scanner.safe();
            scanner.push(Bytes::copy_from_slice(chunk), SCRUBBER.clone()).await?;
            given += chunk.len() as u64;
            assert!((before..=given).contains(&scanner.safe()));
        }
        scanner.finish(false).await.inspect(|()| assert_eq!(scanner.safe(), given))
    };
    let result = scanning.await.map_err(|error| KeyFound::caused(&error));

    let key_in = |bytes: &[u8]| bytes.windows(KEY.len()).position(|it| it == KEY.as_bytes());
    let cleared = &stream[..scanner.safe() as usize];
    // A key may also stand where it decodes to nothing, as in a file name or behind the stream's end.
    if let Some(start) = key_in(stream) {
        // zstd gives nothing until its block is whole.
        let end = if layers.contains(&Zstd) { stream.len() } else { start + KEY.len() };
        let is_silent = decoded(layers, &stream[..start]).await == decoded(layers, &stream[..end]).await;
        assert!(!is_silent || cleared.len() <= start);
    }
    if let Some(start) = key_in(content) {
        let read = decoded(layers, cleared).await.unwrap();
        assert!(read.len() <= start, "{}", read.escape_ascii());
    }
    result
}

/// The output of each flush, and then that of the end.
async fn encoded(encoding: Encoding, parts: &[Vec<u8>]) -> Vec<Vec<u8>> {
    macro_rules! with {
        ($encoder:expr) => {{
            let (mut encoder, mut output) = ($encoder, Vec::new());
            for part in parts {
                encoder.write_all(part).await.unwrap();
                encoder.flush().await.unwrap();
                output.push(std::mem::take(encoder.get_mut()));
            }
            encoder.shutdown().await.unwrap();
            output.push(encoder.into_inner());
            output
        }};
    }
    let (sink, level) = (Vec::<u8>::new(), Level::Precise(1));
    match encoding {
        Gzip => with!(write::GzipEncoder::with_quality(sink, level)),
        Deflate => with!(write::ZlibEncoder::with_quality(sink, level)),
        Brotli => with!(write::BrotliEncoder::with_params(sink, EncoderParams::default().quality(level))),
        Zstd => with!(write::ZstdEncoder::with_quality(sink, level)),
    }
}

/// All that a client could read before the stream ends or breaks. None if that is too much.
async fn decoded(layers: &[Encoding], stream: &[u8]) -> Option<Vec<u8>> {
    let mut bytes = stream.to_vec();
    for layer in layers.iter().rev() {
        // A byte at a time, or a fault would take with it the output that is due before it.
        let packed = || BufReader::with_capacity(1, &bytes[..]);
        bytes = match layer {
            Gzip => {
                let mut decoder = bufread::GzipDecoder::new(packed());
                decoder.multiple_members(true);
                read(decoder).await?
            }
            // Some servers leave out the zlib header.
            Deflate => match read(bufread::ZlibDecoder::new(packed())).await? {
                nothing if nothing.is_empty() && bytes.first().is_some_and(|it| it & 0x0f != 8) => {
                    read(bufread::DeflateDecoder::new(packed())).await?
                }
                content => content,
            },
            Brotli => read(bufread::BrotliDecoder::new(packed())).await?,
            Zstd => {
                let mut decoder = bufread::ZstdDecoder::new(packed());
                decoder.multiple_members(true);
                read(decoder).await?
            }
        };
    }
    Some(bytes)
}

async fn read(decoder: impl AsyncRead + Unpin) -> Option<Vec<u8>> {
    let mut content = Vec::new();
    decoder.take(MAX_DECODED as u64).read_to_end(&mut content).await.ok();
    Some(content).filter(|content| content.len() < MAX_DECODED)
}
