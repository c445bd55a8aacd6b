//! The one body type that requests and replies travel in.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};

use super::refusal::Refusal;

/// A concrete type: with a boxed error, the compiler cannot prove hyper's futures `Send`.
pub type BodyError = std::io::Error;
pub type Body = UnsyncBoxBody<Bytes, BodyError>;

pub trait AnyBody: http_body::Body<Data = Bytes, Error = BodyError> + Send + Unpin + 'static {}
impl<B: http_body::Body<Data = Bytes, Error = BodyError> + Send + Unpin + 'static> AnyBody for B {}

pub fn incoming(body: hyper::body::Incoming) -> impl AnyBody {
    body.map_err(BodyError::other)
}

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(BodyError::other).boxed_unsync()
}

/// A body that keeps `guard` alive for as long as it is.
pub fn holding(body: impl AnyBody, guard: impl Send + Unpin + 'static) -> Body {
    watched(body, move |_| {
        let _kept = &guard;
        Ok(())
    })
}

/// `watch` sees each piece of data, or None when the body was asked and had none. Its error breaks the body off.
pub fn watched(
    body: impl AnyBody,
    watch: impl FnMut(Option<&mut Bytes>) -> Result<(), Refusal> + Send + Unpin + 'static,
) -> Body {
    Watched { body, watch }.boxed_unsync()
}

struct Watched<B, F> {
    body: B,
    watch: F,
}

impl<B: AnyBody, F: FnMut(Option<&mut Bytes>) -> Result<(), Refusal> + Unpin> http_body::Body
    for Watched<B, F>
{
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let mut next = Pin::new(&mut self.body).poll_frame(cx);
        let data = if let Poll::Ready(Some(Ok(frame))) = &mut next { frame.data_mut() } else { None };
        (self.watch)(data).map_err(BodyError::other)?;
        next
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
