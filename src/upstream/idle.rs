//! A socket that gives up once nothing has moved on it for a while. No total limit applies to a transfer.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep};

/// How the error begins. HTTP/2 passes on only the text of a socket's error, not its kind.
pub const STALLED: &str = "nothing moved for";

pub struct IdleLimited {
    socket: TcpStream,
    limit: Duration,
    limits_reads: bool,
    last_moved: Instant,
    /// Reset only when it fires, which keeps the timer wheel off the hot path.
    timer: Pin<Box<Sleep>>,
}

impl IdleLimited {
    /// For a server: times out when there is neither reading nor writing.
    pub fn both_ways(socket: TcpStream, limit: Duration) -> Self {
        socket.set_nodelay(true).ok();
        Self {
            socket,
            limit,
            limits_reads: true,
            last_moved: Instant::now(),
            timer: Box::pin(tokio::time::sleep(limit)),
        }
    }

    /// For a client: only a stalled write times out, since it may be silent while its call is held.
    pub fn for_writes(socket: TcpStream, limit: Duration) -> Self {
        Self { limits_reads: false, ..Self::both_ways(socket, limit) }
    }

    fn watch<T>(&mut self, cx: &mut Context<'_>, progress: Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        if progress.is_ready() {
            self.last_moved = Instant::now();
            return progress;
        }
        let deadline = self.last_moved + self.limit;
        loop {
            ready!(self.timer.as_mut().poll(cx));
            if self.timer.deadline() >= deadline {
                let message = format!("{STALLED} {}", humantime::format_duration(self.limit));
                return Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, message)));
            }
            self.timer.as_mut().reset(deadline);
        }
    }
}

impl AsyncRead for IdleLimited {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let progress = Pin::new(&mut self.socket).poll_read(cx, buf);
        if self.limits_reads { self.watch(cx, progress) } else { progress }
    }
}

impl AsyncWrite for IdleLimited {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let progress = match bufs {
            // `send` is cheaper than `writev`, which passes through the kernel's checks for files.
            [only] => Pin::new(&mut self.socket).poll_write(cx, only),
            _ => Pin::new(&mut self.socket).poll_write_vectored(cx, bufs),
        };
        self.watch(cx, progress)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn the_limit_counts_from_the_last_write_and_not_from_the_next_read() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let socket = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let limit = Duration::from_millis(50);
        let mut socket = IdleLimited::both_ways(socket, limit);

        socket.write_all(b"request").await.unwrap();
        tokio::time::sleep(2 * limit).await;

        let read = socket.read_u8().now_or_never().map(|read| read.map_err(|error| error.kind()));
        assert_eq!(read, Some(Err(io::ErrorKind::TimedOut)));
    }
}
