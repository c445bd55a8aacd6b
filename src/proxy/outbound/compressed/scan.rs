//! Searching a compressed stream for keys, and working out how many of its bytes are safe to pass on as they are.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;

use crate::base::body::BodyError;
use crate::credential::scrub::{Scrubber, StreamScrubber};
use crate::proxy::body::codec::{Encoding, PushDecoder};
use crate::quota::memory::Pool;

/// A zstd frame can end in an empty block and a checksum, seven bytes in all, after its last byte of content.
const ZSTD_TAIL: usize = 8;

#[derive(Debug, thiserror::Error)]
#[error("it is compressed and holds a real key. Sent again, the request gets it with the key overwritten")]
pub struct KeyFound;

impl KeyFound {
    pub fn caused(error: &BodyError) -> bool {
        error.get_ref().is_some_and(|cause| cause.is::<Self>())
    }
}

/// The first `input` bytes are known to decode to no more than the first `output` bytes.
#[derive(Clone, Copy)]
struct Mark {
    input: u64,
    output: u64,
}

pub struct Scanner {
    /// Gone once the compressed stream has ended.
    decoder: Option<PushDecoder>,
    layers: usize,
    zstd_layers: usize,
    decoded: StreamScrubber,
    /// For what decodes to nothing, such as a file name in gzip's header or bytes after the stream's end.
    raw: StreamScrubber,
    input: u64,
    output: u64,
    /// Where the last piece of input that gave output ended.
    last_output_at: u64,
    /// Where the latest pieces of input that gave output began, one for each layer of zstd.
    productive: VecDeque<u64>,
    marks: VecDeque<Mark>,
    safe: u64,
}

impl Scanner {
    pub fn new(scrubber: Arc<Scrubber>, encodings: Vec<Encoding>, buffers: &Arc<Pool>) -> Self {
        Self {
            layers: encodings.len(),
            zstd_layers: encodings.iter().filter(|&&encoding| encoding == Encoding::Zstd).count(),
            decoder: Some(PushDecoder::new(encodings, buffers)),
            decoded: StreamScrubber::new(scrubber.clone()),
            raw: StreamScrubber::new(scrubber),
            input: 0,
            output: 0,
            last_output_at: 0,
            productive: VecDeque::new(),
            marks: VecDeque::new(),
            safe: 0,
        }
    }

    /// How many bytes from the start have been decoded, and hold neither a key nor what may be the start of one.
    pub fn safe(&self) -> u64 {
        self.safe
    }

    pub async fn push(&mut self, mut chunk: Bytes, scrubber: Arc<Scrubber>) -> Result<(), BodyError> {
        self.decoded.update(scrubber.clone());
        self.raw.update(scrubber);
        search(&mut self.raw, chunk.clone(), false)?;
        // Byte by byte, the end shows whether the sender flushed here. Its event must then not wait for the next.
        let tail = self.raw.held_bytes().max(if self.is_only_zstd() { ZSTD_TAIL } else { 0 });
        let tail = chunk.split_off(chunk.len().saturating_sub(tail));
        for piece in [chunk].into_iter().chain((0..tail.len()).map(|at| tail.slice(at..=at))) {
            self.decode(piece).await?;
        }
        let searched = self.output - self.decoded.held_bytes() as u64;
        // What may be the start of a key as it stands is held only if no output waits for it.
        let raw_searched = self.last_output_at.max(self.input - self.raw.held_bytes() as u64);
        let is_safe = |mark: &mut Mark| mark.output <= searched && mark.input <= raw_searched;
        while let Some(mark) = self.marks.pop_front_if(is_safe) {
            self.safe = self.safe.max(mark.input);
        }
        Ok(())
    }

    /// `is_cut` says that the bytes are a range which may stop before the compressed stream does.
    pub async fn finish(&mut self, is_cut: bool) -> Result<(), BodyError> {
        if let Some(decoder) = self.decoder.as_mut().filter(|_| !is_cut) {
            decoder.end();
            self.drain().await?;
        }
        search(&mut self.decoded, Bytes::new(), true)?;
        search(&mut self.raw, Bytes::new(), true)?;
        self.safe = self.input;
        Ok(())
    }

    fn is_only_zstd(&self) -> bool {
        (self.layers, self.zstd_layers) == (1, 1)
    }

    async fn decode(&mut self, piece: Bytes) -> Result<(), BodyError> {
        let (start, output_before, size) = (self.input, self.output, piece.len());
        self.input += size as u64;
        if let Some(decoder) = self.decoder.as_mut().filter(|_| size > 0) {
            decoder.push(piece);
            self.drain().await?;
        }
        if self.output > output_before {
            self.last_output_at = self.input;
        }
        // The other formats decode all that they are given. zstd keeps a block to itself until that is whole, and a
        // key can be read from half a block. So only output proves that the input before this piece was decoded.
        let input = if self.zstd_layers == 0 || self.decoder.is_none() {
            Some(self.input)
        } else if self.output == output_before {
            None
        } else if self.is_only_zstd() {
            Some(if size == 1 { self.input } else { start })
        } else {
            self.productive.push_back(start);
            (self.productive.len() == self.zstd_layers).then(|| self.productive.pop_front()).flatten()
        };
        self.marks.extend(input.map(|input| Mark { input, output: self.output }));
        Ok(())
    }

    async fn drain(&mut self) -> Result<(), BodyError> {
        while let Some(Poll::Ready(next)) = self.decoder.as_mut().map(PushDecoder::pull) {
            let Some(plain) = next.transpose()? else {
                self.decoder = None;
                return search(&mut self.decoded, Bytes::new(), true);
            };
            self.output += plain.len() as u64;
            search(&mut self.decoded, plain, false)?;
            tokio::task::consume_budget().await;
        }
        Ok(())
    }
}

fn search(stream: &mut StreamScrubber, chunk: Bytes, is_last: bool) -> Result<(), BodyError> {
    stream.push(chunk, is_last);
    if stream.found { Err(BodyError::other(KeyFound)) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use async_compression::Level;
    use async_compression::tokio::write::{BrotliEncoder, GzipEncoder, ZlibEncoder, ZstdEncoder};
    use tokio::io::AsyncWriteExt;

    use super::*;
    use crate::quota::memory::Memory;

    const KEY: &str = "sk-live-9fK2mQ7xW4zR8tB1nV6cY3";

    /// The start of a stream that goes on.
    async fn flushed(encoding: Encoding, content: &[u8]) -> Bytes {
        macro_rules! with {
            ($encoder:ident) => {{
                let mut encoder = $encoder::with_quality(Vec::new(), Level::Precise(2));
                encoder.write_all(content).await.unwrap();
                encoder.flush().await.unwrap();
                encoder.into_inner().into()
            }};
        }
        match encoding {
            Encoding::Gzip => with!(GzipEncoder),
            Encoding::Deflate => with!(ZlibEncoder),
            Encoding::Brotli => with!(BrotliEncoder),
            Encoding::Zstd => with!(ZstdEncoder),
        }
    }

    /// Were output left inside a decoder, the bytes that it came from would pass for searched.
    #[tokio::test]
    async fn a_key_behind_more_output_than_a_decoder_gives_at_once_is_found_without_further_input() {
        let scrubber = Arc::new(Scrubber::new([KEY].into_iter()).unwrap());
        let buffers = Memory::within(4 << 30).buffers_of("run");
        for encoding in [Encoding::Gzip, Encoding::Deflate, Encoding::Brotli, Encoding::Zstd] {
            for size in [0, 16_370, 16_384, 20_000, 32_760, 40_000, 65_536, 131_060, 200_000] {
                let bytes = flushed(encoding, (" ".repeat(size) + KEY + " ").as_bytes()).await;
                let mut scanner = Scanner::new(scrubber.clone(), vec![encoding], &buffers);
                // Only the search of the output may find it.
                scanner.decode(bytes).await.expect_err(&format!("{encoding:?} {size}"));
                assert!(scanner.decoded.found);
            }
        }
    }
}
