//! Reading a connection in few system calls, with no buffer kept while it is quiet.

use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

use crate::base::stream::write_through;
use crate::quota::socket_buffers::BufferAccount;

/// The largest TLS record, with room to spare.
pub const ONE_RECORD: usize = 17 << 10;
/// The read size for a fast download.
pub const BULK: usize = 4 * ONE_RECORD;
/// Reads of at least this size need no read-ahead. hyper's are larger; rustls reads 4 KiB for each system call.
const LARGE_READ: usize = 6 << 10;
/// Under 64 KiB, since hyper doubles a buffer that is filled, and keeps it.
const MAX_GATHERED: usize = 60 << 10;

/// Read-ahead on the socket, below TLS.
pub struct ReadAhead<S> {
    stream: S,
    ahead: Bytes,
    /// The size of the next read. It grows to `largest` only after a read that filled the buffer.
    size: usize,
    largest: usize,
    account: Arc<BufferAccount>,
}

impl<S> ReadAhead<S> {
    pub fn new(stream: S, largest: usize, account: Arc<BufferAccount>) -> Self {
        Self { stream, ahead: Bytes::new(), size: ONE_RECORD, largest, account }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for ReadAhead<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, ahead, size, largest, account } = &mut *self;
        if ahead.is_empty() {
            let read = if buf.remaining() >= LARGE_READ {
                let before = buf.filled().len();
                ready!(Pin::new(&mut stream.take(MAX_GATHERED.min(*size) as u64)).poll_read(cx, buf))?;
                buf.filled().len() - before
            } else if *size == ONE_RECORD {
                // Most reads find nothing, and allocate nothing.
                let mut room = [MaybeUninit::uninit(); ONE_RECORD];
                let mut room = ReadBuf::uninit(&mut room);
                ready!(Pin::new(stream).poll_read(cx, &mut room))?;
                let (now, later) = room.filled().split_at(room.filled().len().min(buf.remaining()));
                buf.put_slice(now);
                *ahead = Bytes::copy_from_slice(later);
                room.filled().len()
            } else {
                let mut room = Vec::with_capacity(*size);
                let read = ready!(tokio_util::io::poll_read_buf(Pin::new(stream), cx, &mut room))?;
                *ahead = room.into();
                read
            };
            *size = if read >= ONE_RECORD { *largest } else { ONE_RECORD };
            account.add(read).map_err(io::Error::other)?;
        }
        let taken = ahead.len().min(buf.remaining());
        buf.put_slice(&ahead[..taken]);
        match taken == ahead.len() {
            true => *ahead = Bytes::new(),
            false => bytes::Buf::advance(ahead, taken),
        }
        Poll::Ready(Ok(()))
    }
}

write_through!(ReadAhead.stream);

/// Sits above TLS, which returns one record for each read, and joins the records that have already arrived.
pub struct Coalescing<S> {
    stream: S,
    /// An error to return after the bytes that were read before it.
    error: Option<io::Error>,
}

impl<S> Coalescing<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, error: None }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Coalescing<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self { stream, error } = &mut *self;
        error.take().map_or(Ok(()), Err)?;
        let (mut stream, mut before) = (stream.take(MAX_GATHERED as u64), buf.filled().len());
        ready!(Pin::new(&mut stream).poll_read(cx, buf))?;
        while buf.filled().len() > before && buf.remaining() > 0 {
            before = buf.filled().len();
            if let Poll::Ready(Err(failure)) = Pin::new(&mut stream).poll_read(cx, buf) {
                *error = Some(failure);
            }
        }
        Poll::Ready(Ok(()))
    }
}

write_through!(Coalescing.stream);

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use proptest::prelude::*;
    use tokio_util::io::StreamReader;

    use super::*;
    use crate::quota::memory::Pool;

    proptest! {
        #![proptest_config(crate::seeded(100))]
        #[test]
        fn every_byte_arrives_in_order_before_the_error(
            arrivals in prop::collection::vec(1..100_000usize, 0..6),
            room in prop::sample::select(&[7, 4096, 8192, 1 << 18][..]),
        ) {
            let pieces: Vec<Bytes> = arrivals.iter().map(|&size| (0..size).map(|at| (at % 251) as u8).collect()).collect();
            let source = pieces.iter().cloned().map(Ok).chain([Err(io::Error::other("reset"))]);
            let account = BufferAccount::new(BULK, Pool::unlimited().empty());
            let socket = ReadAhead::new(StreamReader::new(futures_util::stream::iter(source)), BULK, account);
            let (mut stream, mut buffer, mut got) = (Coalescing::new(socket), vec![0; room], Vec::new());
            let error = loop {
                match stream.read(&mut buffer).now_or_never().unwrap() {
                    Ok(read) => {
                        prop_assert!((1..=MAX_GATHERED).contains(&read));
                        got.extend_from_slice(&buffer[..read]);
                    }
                    Err(error) => break error,
                }
            };
            prop_assert!(got == pieces.concat() && error.to_string() == "reset");
        }
    }
}
