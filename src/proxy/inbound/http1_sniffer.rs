//! A client's HTTP/1 connection, watched for two things that hyper's API does not expose.
//!
//! hyper drops a Content-Length that stands beside Transfer-Encoding before the service sees the request. That pair is
//! how requests are smuggled, so Tollgate refuses it, and has to see the raw head for that.
//!
//! hyper also answers a malformed request by itself, with an empty 4xx. It has no hook or setting for that reply, and
//! returns the error only after writing it. Every refusal must say why and carry `tollgate-reason`, so that reply is
//! recognised by its bytes and replaced. Parsing each head twice would avoid this, at a cost to every request. Should
//! hyper change the bytes, clients get its empty reply again, and `tests/e2e/bad_input.rs` fails.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// Shared between a connection and the service that answers on it.
#[derive(Default)]
pub struct Seen {
    /// Whether the head that was read last had a Content-Length line.
    pub length_header: AtomicBool,
    /// Whether the service has a reply that is not written yet, so that the next write is not hyper's own.
    pub answering: AtomicBool,
}

pub struct Http1Sniffer<S> {
    pub stream: S,
    pub seen: Arc<Seen>,
    /// hyper's own error reply was kept back, and the connection left open for a better one.
    pub owes_error: bool,
    /// The start of the current line, while a head is being read. A head is what follows a write.
    line: Option<Vec<u8>>,
    /// Empty lines before the request line are skipped, and do not end the head.
    has_request_line: bool,
}

impl<S> Http1Sniffer<S> {
    pub fn new(stream: S) -> Self {
        Self {
            stream,
            seen: Arc::default(),
            owes_error: false,
            line: Some(Vec::new()),
            has_request_line: false,
        }
    }

    fn scan(&mut self, mut bytes: &[u8]) {
        const NAME: &[u8] = b"content-length:";
        while let Some(line) = self.line.as_mut().filter(|_| !bytes.is_empty()) {
            let (piece, rest) =
                bytes.split_at(memchr::memchr(b'\n', bytes).map_or(bytes.len(), |end| end + 1));
            line.extend_from_slice(&piece[..piece.len().min(NAME.len() - line.len())]);
            if line.eq_ignore_ascii_case(NAME) {
                self.seen.length_header.store(true, Relaxed);
            }
            match line.as_slice() {
                b"\n" | b"\r\n" if self.has_request_line => self.line = None,
                b"\n" | b"\r\n" => line.clear(),
                _ if piece.ends_with(b"\n") => {
                    self.has_request_line = true;
                    line.clear();
                }
                _ => {}
            }
            bytes = rest;
        }
    }
}

fn is_hypers_error(bytes: &[u8]) -> bool {
    bytes.len() < 128
        && bytes.starts_with(b"HTTP/1.")
        && bytes.get(9) == Some(&b'4')
        && bytes.ends_with(b"content-length: 0\r\n\r\n")
}

impl<S: AsyncRead + Unpin> AsyncRead for Http1Sniffer<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(Pin::new(&mut self.stream).poll_read(cx, buf))?;
        self.scan(&buf.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Http1Sniffer<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let [only] = bufs
            && !self.seen.answering.load(Relaxed)
            && is_hypers_error(only)
        {
            self.owes_error = true;
            return Poll::Ready(Ok(only.len()));
        }
        let written = ready!(Pin::new(&mut self.stream).poll_write_vectored(cx, bufs));
        self.line.get_or_insert_default().clear();
        self.has_request_line = false;
        self.seen.length_header.store(false, Relaxed);
        self.seen.answering.store(false, Relaxed);
        Poll::Ready(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.owes_error { Poll::Ready(Ok(())) } else { Pin::new(&mut self.stream).poll_shutdown(cx) }
    }
}
