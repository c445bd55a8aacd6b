//! A request body that breaks off before a real key.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::{BodyExt, StreamBody};

use super::lookout::{Lookout, Stop};
use super::{Alarm, PAUSE, in_headers};
use crate::base::body::{Body, BodyError};
use crate::proxy::call::drain;
use crate::proxy::framing::Framing;

pub struct Guarded {
    frames: Body,
    /// What is still to come, if the client has said.
    left: Option<u64>,
}

struct Guard {
    body: Body,
    lookout: Lookout,
    framing: Option<Framing>,
    alarm: Alarm,
    held: Bytes,
    /// What comes after the held bytes: trailers, or the end.
    last: Option<Option<Frame<Bytes>>>,
}

impl Guarded {
    pub fn new(body: Body, lookout: Lookout, framing: Option<Framing>, alarm: Alarm) -> Self {
        let left = body.size_hint().exact();
        let guard = Guard { body, lookout, framing, alarm, held: Bytes::new(), last: None };
        let frames = futures_util::stream::try_unfold(Box::new(guard), |mut guard| async move {
            Ok(guard.next().await?.map(|frame| (frame, guard)))
        });
        Self { frames: StreamBody::new(frames).boxed_unsync(), left }
    }
}

impl Guard {
    async fn next(&mut self) -> Result<Option<Frame<Bytes>>, BodyError> {
        loop {
            if let Some(last) = &mut self.last {
                return Ok(last.take());
            }
            let clean = self.advance().await?;
            if !clean.is_empty() {
                return Ok(Some(Frame::data(clean)));
            }
        }
    }

    /// Takes in one frame, and returns the bytes that may go on.
    async fn advance(&mut self) -> Result<Bytes, BodyError> {
        let frame = if self.held.is_empty() || !self.lookout.may_let_go() {
            self.body.frame().await
        } else {
            match tokio::time::timeout(PAUSE, self.body.frame()).await {
                Ok(frame) => frame,
                Err(_) => return Ok(std::mem::take(&mut self.held)),
            }
        };
        let data = match frame.transpose()?.map(Frame::into_data) {
            Some(Ok(data)) => data,
            other => {
                let last = other.and_then(Result::err);
                let trailers = last.as_ref().and_then(Frame::trailers_ref);
                if let Some(leak) = trailers.and_then(|trailers| in_headers(&self.lookout.scrubber, trailers))
                {
                    return Err(self.break_off(Stop::Key(leak), "a trailer"));
                }
                self.last = Some(last);
                return Ok(std::mem::take(&mut self.held));
            }
        };
        if let Err(stop) = self.lookout.push(&data).await {
            return Err(self.break_off(stop, "its body"));
        }
        let ends_message = self.framing.as_mut().is_some_and(|framing| framing.ends_a_message(&data));
        let mut unsent = if self.held.is_empty() { data } else { [&self.held[..], &data].concat().into() };
        let held =
            if ends_message || self.body.is_end_stream() { 0 } else { self.lookout.to_hold(unsent.len()) };
        self.held = unsent.split_off(unsent.len() - held);
        Ok(unsent)
    }

    fn break_off(&mut self, stop: Stop, place: &str) -> BodyError {
        self.alarm.raise(stop, place);
        drain(std::mem::take(&mut self.body));
        BodyError::other("the search for real keys stopped it")
    }
}

impl http_body::Body for Guarded {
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
