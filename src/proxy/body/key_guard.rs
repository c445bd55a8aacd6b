//! A request body that breaks off before a real key.

use std::time::Duration;

use bytes::Bytes;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};

use super::buffer::drain;
use super::framing::Framing;
use super::guard::with_length;
use super::keys::in_headers;
use super::scanner::{ScanError, StreamScanner};
use crate::base::body::{Body, BodyError};
use crate::proxy::exchange::Alarm;

/// A client that sends nothing for this long may be waiting for the server.
pub const PAUSE: Duration = Duration::from_millis(250);

struct Guard {
    body: Body,
    scanner: StreamScanner,
    framing: Option<Framing>,
    alarm: Alarm,
    /// What may be the start of a key.
    held: Bytes,
    /// What comes after the held bytes: trailers, or the end.
    last: Option<Option<Frame<Bytes>>>,
}

pub(super) fn guarded(body: Body, scanner: StreamScanner, framing: Option<Framing>, alarm: Alarm) -> Body {
    let left = body.size_hint().exact();
    let guard = Guard { body, scanner, framing, alarm, held: Bytes::new(), last: None };
    let frames = futures_util::stream::try_unfold(Box::new(guard), |mut guard| async move {
        Ok(guard.next().await?.map(|frame| (frame, guard)))
    });
    with_length(StreamBody::new(frames).boxed_unsync(), left)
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
        let frame = if self.held.is_empty() || !self.scanner.may_let_go() {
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
                if let Some(leak) = trailers.and_then(|trailers| in_headers(&self.scanner.scrubber, trailers))
                {
                    return Err(self.break_off(ScanError::Key(leak), "a trailer"));
                }
                self.last = Some(last);
                return Ok(std::mem::take(&mut self.held));
            }
        };
        if let Err(stop) = self.scanner.push(&data).await {
            return Err(self.break_off(stop, "its body"));
        }
        let ends_message = self.framing.as_mut().is_some_and(|framing| framing.ends_a_message(&data));
        let mut unsent = if self.held.is_empty() { data } else { [&self.held[..], &data].concat().into() };
        let held =
            if ends_message || self.body.is_end_stream() { 0 } else { self.scanner.to_hold(unsent.len()) };
        self.held = unsent.split_off(unsent.len() - held);
        Ok(unsent)
    }

    fn break_off(&mut self, stop: ScanError, place: &str) -> BodyError {
        self.alarm.raise(stop.into_refusal(&self.alarm.state, place));
        drain(std::mem::take(&mut self.body));
        BodyError::other("the search for real keys stopped it")
    }
}
