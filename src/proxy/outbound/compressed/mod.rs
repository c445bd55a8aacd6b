//! A compressed reply from a host that gets real keys. If it holds none it keeps its bytes, so that its ETag,
//! ranges and checksums stay true.
//!
//! A key cannot be overwritten inside compressed bytes. If one is found before the agent has the head, the reply
//! is decompressed and scrubbed. If one is found later, the reply breaks off, and the object is remembered so that
//! the next attempt is decompressed from its start.

mod relay;
mod scan;

use std::time::Duration;

use http::header::{CONTENT_RANGE, CONTENT_TYPE, ETAG};
use http::response::Parts;
use http::{HeaderMap, StatusCode};
use http_body::Body as _;
use tokio::time::Instant;

use self::relay::{READ_AHEAD, Relay};
pub use self::scan::{KeyFound, Scanner};
use crate::base::body::Body;
use crate::base::crypto::{Hash, hash};
use crate::base::text::with_causes;
use crate::proxy::body::codec;
use crate::proxy::exchange::Exchange;

/// How long the head waits for a body that is not known to be small.
const READ_AHEAD_FOR: Duration = Duration::from_millis(500);

const KEY_IN_RANGE: &str =
    "it is a range of a compressed object that holds a real key. Download the object anew, without `Range`";

pub enum Checked {
    /// Only bytes that the search has cleared come out of it.
    Searched(Body),
    /// To be scrubbed as it is.
    Opaque(Body),
    /// To be decompressed and then scrubbed.
    MustDecompress(Body),
}

/// Which part of its object a reply has.
#[derive(PartialEq)]
pub enum Extent {
    Whole,
    Start,
    /// It cannot be decompressed without what comes before it.
    Later,
}

impl Extent {
    pub fn of(head: &Parts) -> Self {
        if head.status != StatusCode::PARTIAL_CONTENT {
            return Self::Whole;
        }
        let range = head.headers.get(CONTENT_RANGE).and_then(|range| range.to_str().ok());
        let Some((last, size)) = range.and_then(|range| range.strip_prefix("bytes 0-")?.split_once('/'))
        else {
            return Self::Later;
        };
        let end = last.parse::<u64>().ok().and_then(|last| last.checked_add(1));
        if end.is_some() && end == size.parse().ok() { Self::Whole } else { Self::Start }
    }
}

/// An error says why the reply cannot be passed on.
pub async fn check(exchange: &Exchange, head: &Parts, body: Body) -> Result<Checked, String> {
    let (state, extent, object) = (&exchange.state, Extent::of(head), object_id(exchange, &head.headers));
    let had_key = async || {
        state.store.read(move |tx| tx.is_object_with_key(&object)).await.map_err(|it| it.to_string())
    };
    if extent == Extent::Later {
        return if had_key().await? { Err(KEY_IN_RANGE.into()) } else { Ok(Checked::Opaque(body)) };
    }
    let (encodings, size) = (codec::encodings(&head.headers)?, body.size_hint().exact());
    if encodings.is_empty() {
        return Ok(Checked::Opaque(body));
    }
    // Live events have no stored bytes to keep, and their stream should go on after a key.
    if extent == Extent::Whole && size.is_none() && is_event_stream(&head.headers) {
        return Ok(Checked::MustDecompress(body));
    }
    let buffers = exchange.buffers();
    let scanner = Scanner::new(state.keyring.scrubber(), encodings, &buffers);
    let mut relay =
        Relay::new(state.clone(), object, body, scanner, extent == Extent::Start, buffers.empty());
    let deadline = size.is_none_or(|size| size > READ_AHEAD).then(|| Instant::now() + READ_AHEAD_FOR);
    match relay.read_ahead(deadline).await {
        Ok(is_all_searched) if is_all_searched || !had_key().await? => {
            Ok(Checked::Searched(relay.into_body()))
        }
        Err(error) if !KeyFound::caused(&error) => Err(with_causes(&error)),
        _ if extent == Extent::Whole => Ok(Checked::MustDecompress(relay.rewind())),
        _ => Err(KEY_IN_RANGE.into()),
    }
}

/// With an ETag the query is left out, since a signed URL changes from one request to the next.
fn object_id(exchange: &Exchange, headers: &HeaderMap) -> Hash {
    let action = exchange.record.action.as_deref().unwrap_or_default();
    match headers.get(ETAG) {
        Some(etag) => hash([action.split('?').next().unwrap_or(action).as_bytes(), etag.as_bytes()]),
        None => hash([action.as_bytes()]),
    }
}

fn is_event_stream(headers: &HeaderMap) -> bool {
    headers
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().to_ascii_lowercase().starts_with(b"text/event-stream"))
}
