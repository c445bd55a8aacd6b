//! The one body type that requests and replies travel in.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};

/// A concrete type: with a boxed error, the compiler cannot prove hyper's futures `Send`.
pub type BodyError = std::io::Error;
pub type Body = UnsyncBoxBody<Bytes, BodyError>;

pub fn incoming(
    body: hyper::body::Incoming,
) -> impl http_body::Body<Data = Bytes, Error = BodyError> + Unpin {
    body.map_err(BodyError::other)
}

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(BodyError::other).boxed_unsync()
}

/// A body that keeps `guard` alive for as long as it is.
pub fn holding<B, G>(body: B, guard: G) -> Body
where
    B: http_body::Body<Data = Bytes, Error = BodyError> + Send + Unpin + 'static,
    G: Send + Unpin + 'static,
{
    Holding { body, _guard: guard }.boxed_unsync()
}

struct Holding<B, G> {
    body: B,
    _guard: G,
}

impl<B: http_body::Body<Data = Bytes, Error = BodyError> + Unpin, G: Unpin> http_body::Body
    for Holding<B, G>
{
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
