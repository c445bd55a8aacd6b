//! Cutting an input into the chunks in which a network might deliver it.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::pin::Pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};

use bytes::Bytes;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::runtime::{Builder, Runtime};

/// The input itself decides where, so that a saved one fails again.
pub fn chunks(mut input: &[u8]) -> Vec<&[u8]> {
    let mut random = DefaultHasher::new();
    input.hash(&mut random);
    let longest = [1, 4, 16, 200][random.finish() as usize % 4];
    let mut chunks = Vec::new();
    while !input.is_empty() {
        random.write_u8(0);
        let (chunk, rest) = input.split_at((1 + random.finish() as usize % longest).min(input.len()));
        chunks.push(chunk);
        input = rest;
    }
    chunks
}

/// A connection from which each read gets at most one chunk.
pub struct Arriving(VecDeque<Bytes>);

impl Arriving {
    pub fn of(chunks: &[&[u8]]) -> Self {
        Self(chunks.iter().map(|chunk| Bytes::copy_from_slice(chunk)).collect())
    }
}

impl AsyncRead for Arriving {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if let Some(first) = self.0.front_mut() {
            buf.put_slice(&first.split_to(first.len().min(buf.remaining())));
        }
        self.0.pop_front_if(|first| first.is_empty());
        Poll::Ready(Ok(()))
    }
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());
    RUNTIME.block_on(work)
}
