//! Taking the requests that are ready through each stage together: reading, admitting and writing. A stage's code then
//! stays in the cache, and writes that follow each other wake a peer on this machine only once. Under load that saves
//! nearly a third of a request's CPU. A lone request waits for nothing.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::task::AbortOnDropHandle;

/// Lets the tasks that are ready go first. Unlike `yield_now`, it waits for no poll of the sockets.
pub async fn give_way() {
    let mut is_due = true;
    std::future::poll_fn(|cx| poll_give_way(&mut is_due, cx)).await;
}

fn poll_give_way(is_due: &mut bool, cx: &Context<'_>) -> Poll<()> {
    if std::mem::take(is_due) {
        cx.waker().wake_by_ref();
        return Poll::Pending;
    }
    Poll::Ready(())
}

/// A task that is handed work by another. Left alone, tokio would run it next, ahead of all that are ready.
pub struct BatchedTask<T> {
    pub handle: AbortOnDropHandle<T>,
    is_due: Arc<AtomicBool>,
}

impl<T: Send + 'static> BatchedTask<T> {
    pub fn spawn(mut task: impl Future<Output = T> + Send + Unpin + 'static) -> Self {
        let is_due = Arc::<AtomicBool>::default();
        let shared = is_due.clone();
        let handle = tokio::spawn(std::future::poll_fn(move |cx| {
            ready!(poll_give_way(&mut shared.swap(false, Relaxed), cx));
            Pin::new(&mut task).poll(cx)
        }));
        Self { handle: AbortOnDropHandle::new(handle), is_due }
    }

    /// Makes it give way when it is next woken.
    pub fn give_way(&self) {
        self.is_due.store(true, Relaxed);
    }
}

/// A client's connection, which gives way before its first write after a read: the start of a reply.
pub struct Batched<S> {
    pub stream: S,
    has_read: bool,
}

impl<S> Batched<S> {
    pub fn new(stream: S) -> Self {
        Self { stream, has_read: false }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Batched<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = ready!(Pin::new(&mut self.stream).poll_read(cx, buf));
        self.has_read = true;
        Poll::Ready(read)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Batched<S> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(poll_give_way(&mut self.has_read, cx));
        Pin::new(&mut self.stream).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
