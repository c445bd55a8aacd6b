//! A request body that breaks off at the first frame that fails a check.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::{BodyExt, StreamBody};

use super::buffer::drain;
use crate::base::body::{Body, BodyError};
use crate::base::refusal::Refusal;
use crate::proxy::exchange::Alarm;

pub trait Check: Send + 'static {
    /// Comes after a frame is read and before it is passed on. `data` is None for trailers, and for the end of a body
    /// of unknown length.
    fn check_frame(&mut self, data: Option<&Bytes>) -> impl Future<Output = Result<(), Refusal>> + Send;
}

pub fn checked(body: Body, check: impl Check, alarm: Alarm) -> Body {
    let length = body.size_hint().exact();
    let frames =
        futures_util::stream::try_unfold(Box::new((body, check, alarm)), move |mut guard| async move {
            let (body, check, alarm) = &mut *guard;
            let frame = body.frame().await.transpose()?;
            if (frame.is_some() || length.is_none())
                && let Err(refusal) = check.check_frame(frame.as_ref().and_then(Frame::data_ref)).await
            {
                alarm.raise(refusal.clone());
                drain(std::mem::take(body));
                return Err(BodyError::other(refusal));
            }
            Ok(frame.map(|frame| (frame, guard)))
        });
    with_length(StreamBody::new(frames).boxed_unsync(), length)
}

/// A body that was made from a stream does not know its length.
pub fn with_length(frames: Body, length: Option<u64>) -> Body {
    WithLength { frames, left: length }.boxed_unsync()
}

struct WithLength {
    frames: Body,
    /// What is still to come, if the client has said.
    left: Option<u64>,
}

impl http_body::Body for WithLength {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let frame = ready!(Pin::new(&mut self.frames).poll_frame(cx));
        if let (Some(left), Some(Ok(frame))) = (&mut self.left, &frame) {
            *left = left.saturating_sub(frame.data_ref().map_or(0, Bytes::len) as u64);
        }
        Poll::Ready(frame)
    }

    fn size_hint(&self) -> SizeHint {
        self.left.map_or_else(SizeHint::default, SizeHint::with_exact)
    }
}
