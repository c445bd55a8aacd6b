//! Reading a request's body into memory, within limits. Only rules, approvals and metering need that.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;

use crate::base::body::{Body, BodyError};
use crate::base::refusal::{Reason, Refusal};
use crate::base::text::{byte_size, with_causes};
use crate::quota::memory::Allowance;

/// Above the largest request that a model API takes (Anthropic 32 MB, OpenAI 50 MB).
pub const MAX_BODY: usize = 64 << 20;
const MAX_PAUSE: Duration = Duration::from_secs(60);
/// How long the rest of a refused upload is read, so that the client gets to read the refusal.
const DRAIN_FOR: Duration = Duration::from_secs(10);

/// Closing on unread bytes resets the connection, and the client would see that instead of the refusal.
pub fn drain(body: Body) {
    if !body.is_end_stream() {
        tokio::spawn(discard(body, DRAIN_FOR));
    }
}

/// Reads to the end and keeps nothing.
pub async fn discard(mut body: Body, patience: Duration) {
    tokio::time::timeout(patience, async { while let Some(Ok(_)) = body.frame().await {} }).await.ok();
}

/// Reads to the end. `why` completes "Tollgate must read this body…".
pub async fn read(
    body: &mut Body,
    allowance: &mut Allowance,
    why: &str,
) -> Result<(Bytes, Option<HeaderMap>), Refusal> {
    let too_large = || {
        Reason::TooLarge.because(format!(
            "Tollgate must read this body {why}, and reads at most {}.",
            byte_size(MAX_BODY)
        ))
    };
    if body.size_hint().lower() > MAX_BODY as u64 {
        return Err(too_large());
    }
    allowance.check_could_grow(body.size_hint().lower() as usize)?;
    let unreadable = |cause: String| {
        Reason::BadRequest.because(format!("Tollgate must read this body {why}, but {cause}."))
    };
    let (mut bytes, mut trailers) = (BytesMut::new(), None);
    while !body.is_end_stream() {
        let frame = tokio::time::timeout(MAX_PAUSE, body.frame()).await;
        let Some(frame) =
            frame.map_err(|_| unreadable(format!("none of it came for {} s", MAX_PAUSE.as_secs())))?
        else {
            break;
        };
        match frame
            .map_err(|error| Refusal::behind(&error).unwrap_or_else(|| unreadable(with_causes(&error))))?
            .into_data()
        {
            Ok(data) if bytes.len() + data.len() > MAX_BODY => return Err(too_large()),
            Ok(data) => {
                allowance.grow(data.len())?;
                bytes.extend_from_slice(&data);
            }
            Err(frame) => trailers = frame.into_trailers().ok(),
        }
    }
    Ok((bytes.freeze(), trailers))
}

pub struct Peek {
    pub start: Bytes,
    pub is_whole: bool,
    pub has_trailers: bool,
}

/// Reads the start of a body and puts it back.
pub async fn peek(
    body: &mut Body,
    mut allowance: Allowance,
    longest_pause: impl Fn(&[u8]) -> Duration,
    mut is_enough: impl FnMut(&[u8]) -> bool,
) -> Result<Peek, Refusal> {
    let (mut start, mut only_frame, mut after) = (BytesMut::new(), None, None);
    while after.is_none() && !body.is_end_stream() && !is_enough(&start) {
        match tokio::time::timeout(longest_pause(&start), body.frame()).await {
            Ok(Some(Ok(frame))) if frame.is_data() => {
                let data = frame.into_data().unwrap_or_default();
                allowance.grow(data.len())?;
                match start.is_empty() && body.is_end_stream() {
                    true => only_frame = Some(data),
                    false => start.extend_from_slice(&data),
                }
            }
            Ok(other) => after = Some(other),
            Err(_) => break,
        }
    }
    let (start, is_whole) = (
        only_frame.unwrap_or_else(|| start.freeze()),
        body.is_end_stream() || after.as_ref().is_some_and(|after| !matches!(after, Some(Err(_)))),
    );
    let (rest, has_trailers) = (std::mem::take(body), matches!(after, Some(Some(Ok(_)))));
    *body = Resumed { start: start.clone(), after, rest, allowance: Some(allowance) }.boxed_unsync();
    Ok(Peek { start, is_whole, has_trailers })
}

struct Resumed {
    start: Bytes,
    /// What ended the peek, if it was trailers, an error or the end.
    after: Option<Option<Result<Frame<Bytes>, BodyError>>>,
    rest: Body,
    allowance: Option<Allowance>,
}

impl http_body::Body for Resumed {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        self.allowance = None;
        if !self.start.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.start)))));
        }
        match &mut self.after {
            Some(after) => Poll::Ready(after.take()),
            None => Pin::new(&mut self.rest).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.start.is_empty() && self.after.as_ref().map_or(self.rest.is_end_stream(), Option::is_none)
    }

    fn size_hint(&self) -> SizeHint {
        self.rest.size_hint() + SizeHint::with_exact(self.start.len() as u64)
    }
}
