//! Bounding the streamed bodies that a run leaves unread. Each keeps the buffers on both sides full, up to
//! about 1 MiB, where one that flows holds next to nothing.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;

use crate::base::body::{Body, BodyError};

const MAX_WAITING: usize = 1024;
/// A body counts only once it has carried this much, so a burst of small ones never does.
const BULK: u64 = 64 << 10;

/// How many bodies of one family of runs wait for their reader.
#[derive(Clone, Default)]
pub struct Backlog(Arc<AtomicUsize>);

impl Backlog {
    /// The body breaks off if it would be one too many.
    pub fn watch(&self, body: Body) -> Body {
        if body.size_hint().upper().is_some_and(|size| size <= BULK) {
            return body;
        }
        Watched { body, backlog: self.clone(), carried: 0, is_waiting: false }.boxed_unsync()
    }
}

struct Watched {
    body: Body,
    backlog: Backlog,
    carried: u64,
    /// From handing over a frame until the reader, having room again, asks for the next.
    is_waiting: bool,
}

impl Watched {
    fn stop_waiting(&mut self) {
        if std::mem::take(&mut self.is_waiting) {
            self.backlog.0.fetch_sub(1, Relaxed);
        }
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.stop_waiting();
    }
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        self.stop_waiting();
        let next = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let Some(data) = next.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) else {
            return Poll::Ready(next);
        };
        self.carried += data.len() as u64;
        self.is_waiting = self.carried > BULK && !self.body.is_end_stream();
        if self.is_waiting && self.backlog.0.fetch_add(1, Relaxed) >= MAX_WAITING {
            let why = format!("{MAX_WAITING} streams of this run already wait for their reader");
            return Poll::Ready(Some(Err(BodyError::other(why))));
        }
        Poll::Ready(next)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    /// An endless body whose first frame has been read, and whether that went well.
    fn begun(backlog: &Backlog, frame: &'static [u8]) -> (Body, bool) {
        let frames = futures_util::stream::repeat_with(move || Ok(Frame::data(Bytes::from_static(frame))));
        let mut body = backlog.watch(http_body_util::StreamBody::new(frames).boxed_unsync());
        let went_well = flows(&mut body);
        (body, went_well)
    }

    fn flows(body: &mut Body) -> bool {
        matches!(body.frame().now_or_never(), Some(Some(Ok(_))))
    }

    #[test]
    fn only_the_large_body_past_the_limit_breaks_off() {
        static LARGE: [u8; 100_000] = [0; 100_000];
        let backlog = Backlog::default();
        let mut unread: Vec<_> = (0..MAX_WAITING).map(|_| begun(&backlog, &LARGE)).collect();
        assert!(unread.iter().all(|(_, went_well)| *went_well));

        assert!(!begun(&backlog, &LARGE).1);
        assert!(begun(&backlog, b"small").1 && begun(&Backlog::default(), &LARGE).1);
        assert!(flows(&mut unread[0].0));
        unread.pop();
        assert!(begun(&backlog, &LARGE).1);
    }
}
