//! A reply on its way to the agent: unchanged, unless its host is one that gets real keys.

use std::borrow::Cow;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_RANGE, ETAG};
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, Version};
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;

use super::compressed::{self, Checked, Extent, KeyFound};
use crate::audit::Flag;
use crate::base::body::{Body, BodyError};
use crate::base::refusal::{Reason, Refusal};
use crate::base::text::with_causes;
use crate::credential::scrub::{Scrubber, StreamScrubber};
use crate::proxy::admit::Permit;
use crate::proxy::body::codec;
use crate::proxy::body::framing::Framing;
use crate::proxy::exchange::{Exchange, headers};
use crate::quota::memory::Pool;

/// Headers that describe the compressed bytes. So do all that begin with `x-amz-checksum-`.
#[rustfmt::skip]
const OF_COMPRESSED_BYTES: [&str; 10] = [
    "content-encoding", "content-length", "accept-ranges", "content-md5", "digest", "content-digest",
    "repr-digest", "x-goog-hash", "x-amz-crc32", "x-ms-blob-content-md5",
];

pub async fn pass_on(
    mut exchange: Exchange,
    response: Response<Body>,
    permit: &Permit,
    is_head: bool,
) -> Response<Body> {
    let (mut head, mut body) = response.into_parts();
    let mut scrubbing = prepare(&mut exchange, &mut head, permit);
    if let Some(login) = permit.login.clone() {
        body = super::issued::watched(login, &exchange, permit.target(), &head, body).await;
    }
    let is_encoded = !is_head && !body.is_end_stream() && head.headers.contains_key(CONTENT_ENCODING);
    let checked = match scrubbing.as_mut().filter(|_| is_encoded) {
        Some(scrubbing) => match Box::pin(compressed::check(&exchange, &head, body)).await {
            Ok(Checked::Searched(body)) => {
                scrubbing.is_data_searched = true;
                Ok(body)
            }
            Ok(Checked::Opaque(body)) => Ok(body),
            Ok(Checked::MustDecompress(body)) => decompressed(&mut head, body, &exchange.buffers()),
            Err(why) => Err(unreadable(why)),
        },
        None => Ok(body),
    };
    match checked {
        Ok(body) => Response::from_parts(head, Outgoing::new(body, scrubbing, exchange).boxed_unsync()),
        Err(refusal) => exchange.refuse(refusal),
    }
}

pub struct Scrubbing {
    stream: StreamScrubber,
    framing: Option<Framing>,
    /// The body has a search of its own, which leaves only the trailers to scrub.
    is_data_searched: bool,
}

/// Cleans the head, and returns a scrubber if the body needs one.
pub fn prepare(exchange: &mut Exchange, head: &mut Parts, permit: &Permit) -> Option<Scrubbing> {
    headers::strip_hop_by_hop(&mut head.headers);
    // Only Tollgate speaks in this header.
    head.headers.remove(headers::REASON);
    head.version = Version::HTTP_11;
    let scrubber = exchange.state.keyring.scrubber();
    if scrubber.is_empty() || !permit.settings().gets_keys(permit.target()) {
        return None;
    }
    head.extensions.remove::<hyper::ext::ReasonPhrase>();
    if scrub_headers(&scrubber, &mut head.headers) {
        exchange.flag(Flag::Scrubbed);
    }
    Some(Scrubbing {
        stream: StreamScrubber::new(scrubber),
        framing: Framing::of(&head.headers),
        is_data_searched: false,
    })
}

fn scrub_headers(scrubber: &Scrubber, headers: &mut HeaderMap) -> bool {
    let has_key = |name: &&HeaderName| matches!(scrubber.scrub(name.as_ref()), Cow::Owned(_));
    let named: Vec<_> = headers.keys().filter(has_key).cloned().collect();
    let mut found = !named.is_empty();
    named.iter().for_each(|name| drop(headers.remove(name)));
    for value in headers.values_mut() {
        if let Cow::Owned(clean) = scrubber.scrub(value.as_bytes()) {
            (*value, found) = (HeaderValue::from_bytes(&clean).unwrap_or(HeaderValue::from_static("")), true);
        }
    }
    found
}

/// Takes the compression off a reply, for good.
pub fn decompressed(head: &mut Parts, body: Body, buffers: &Arc<Pool>) -> Result<Body, Refusal> {
    let encodings = codec::encodings(&head.headers).map_err(unreadable)?;
    if !encodings.is_empty() {
        forget_compressed_bytes(&mut head.headers);
        // The range counted compressed bytes.
        if head.status == StatusCode::PARTIAL_CONTENT && Extent::of(head) == Extent::Whole {
            head.headers.remove(CONTENT_RANGE);
            head.status = StatusCode::OK;
        }
    }
    Ok(codec::decoded(body, encodings, buffers))
}

/// A client must not check what it gets against the server's bytes, nor resume it with a range of them.
fn forget_compressed_bytes(headers: &mut HeaderMap) {
    let is_stale = |name: &&HeaderName| {
        OF_COMPRESSED_BYTES.contains(&name.as_str()) || name.as_str().starts_with("x-amz-checksum-")
    };
    let stale: Vec<_> = headers.keys().filter(is_stale).cloned().collect();
    stale.iter().for_each(|name| drop(headers.remove(name)));
    if let Some(etag) = headers.get_mut(ETAG).filter(|etag| !etag.as_bytes().starts_with(b"W/"))
        && let Ok(weak) = HeaderValue::from_bytes(&[b"W/", etag.as_bytes()].concat())
    {
        *etag = weak;
    }
}

fn unreadable(why: String) -> Refusal {
    Reason::UpstreamFailed
        .because(format!("The server answered, but Tollgate must read the reply and cannot: {why}."))
}

/// The body as the agent gets it. The exchange travels with it, and closes when it is dropped.
pub struct Outgoing {
    body: Body,
    scrubbing: Option<Scrubbing>,
    /// What comes after the bytes that the scrubber held back: trailers, an error or the end.
    next: Option<Option<Result<Frame<Bytes>, BodyError>>>,
    pub exchange: Exchange,
}

impl Outgoing {
    pub fn new(body: Body, scrubbing: Option<Scrubbing>, exchange: Exchange) -> Self {
        Self { body, scrubbing, next: None, exchange }
    }
}

impl http_body::Body for Outgoing {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let Self { body, scrubbing, next, exchange } = &mut *self;
        loop {
            if let Some(next) = next.as_mut() {
                return Poll::Ready(next.take());
            }
            let mut frame = ready!(Pin::new(&mut *body).poll_frame(cx));
            if let Some(Err(error)) = &frame {
                // Passing the error on aborts the reply, so that the client cannot take it for a whole one.
                exchange.record.message = Some(format!("The reply broke off: {}.", with_causes(error)));
                exchange.record.failed = true;
                if KeyFound::caused(error) {
                    exchange.flag(Flag::Scrubbed);
                }
                return Poll::Ready(frame);
            }
            let Some(Scrubbing { stream: scrubbing, framing, is_data_searched }) = scrubbing else {
                return Poll::Ready(frame);
            };
            scrubbing.update(exchange.state.keyring.scrubber());
            let content = frame.as_mut().and_then(|frame| frame.as_mut().ok());
            let clean = match content {
                Some(frame) if frame.is_data() && *is_data_searched => {
                    frame.data_mut().map(std::mem::take).unwrap_or_default()
                }
                Some(frame) if frame.is_data() => {
                    let data = frame.data_mut().map(std::mem::take).unwrap_or_default();
                    let ends_message = framing.as_mut().is_some_and(|framing| framing.ends_a_message(&data));
                    scrubbing.push(data, ends_message || body.is_end_stream())
                }
                other => {
                    scrubbing.found |= other
                        .and_then(Frame::trailers_mut)
                        .is_some_and(|trailers| scrub_headers(scrubbing.scrubber(), trailers));
                    *next = Some(frame);
                    scrubbing.push(Bytes::new(), true)
                }
            };
            if scrubbing.found {
                exchange.flag(Flag::Scrubbed);
            }
            if !clean.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(clean))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.next.as_ref().map_or_else(|| self.body.is_end_stream(), Option::is_none)
    }

    /// Asked before the first frame, when the scrubber holds nothing; scrubbing keeps the length.
    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
