//! A real key on its way out. The request is stopped, unless it goes to a model. There the key is replaced, since it
//! would stay in the chat history and stop every later call.

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;
use http::HeaderValue;
use http::header::EXPECT;
use percent_encoding::percent_decode_str;

use crate::audit::Flag;
use crate::base::refusal::Refusal;
use crate::provider::Endpoint;
use crate::proxy::admit::Call;
use crate::proxy::body::framing::Framing;
use crate::proxy::body::key_guard::PAUSE;
use crate::proxy::body::{codec, keys};
use crate::proxy::exchange::Exchange;

/// A body of a known size up to this is searched before the server hears of the request.
const READ_FIRST_UP_TO: u64 = 1 << 20;

/// Puts stand-ins in the place of real keys, if this is a model request. Counting tokens takes the same history.
pub async fn replace_for_model(exchange: &mut Exchange, call: &mut Call) -> Result<(), Refusal> {
    if !matches!(call.endpoint, Some(Endpoint::Model(_) | Endpoint::Free | Endpoint::Socket(_))) {
        return Ok(());
    }
    let mut was_found = false;
    for value in call.head.headers.values_mut() {
        let clean = keys::replaced(exchange, value.as_bytes());
        if let Some(clean) = clean.and_then(|clean| HeaderValue::from_bytes(&clean).ok()) {
            (*value, was_found) = (clean, true);
        }
    }
    // Not in the path, which has been read for the endpoint and the model.
    if let Some(query) = call.head.uri.query().and_then(|query| keys::replaced(exchange, query.as_bytes())) {
        let mut url = call.head.uri.clone().into_parts();
        url.path_and_query = [call.head.uri.path().as_bytes(), b"?", &query].concat().try_into().ok();
        if let Ok(url) = url.try_into() {
            (call.head.uri, was_found) = (url, true);
        }
    }
    if !call.body.is_empty() {
        let content = call.read_body("to bound its cost").await?;
        if let Some(clean) = exchange.compute(content.len(), || keys::replaced(exchange, &content)).await {
            call.body.rewrite_without_keys(&mut call.head.headers, clean)?;
            was_found = true;
        }
    }
    if was_found {
        exchange.flag(Flag::SecretLeak);
    }
    Ok(())
}

/// Refuses a call that carries a real key. A body that is still to come is searched as it passes.
pub async fn refuse(exchange: &mut Exchange, call: &mut Call) -> Result<(), Refusal> {
    let scrubber = exchange.state.keyring.scrubber();
    if scrubber.is_empty() {
        return Ok(());
    }
    let url = call.url();
    if let Some(leak) = scrubber.leaks(url.as_bytes()).next() {
        return Err(keys::refusal(&exchange.state, &leak, "its URL"));
    }
    if url.contains('%')
        && let Cow::Owned(decoded) = percent_decode_str(&url).decode_utf8_lossy()
        && let Some(leak) = scrubber.leaks(decoded.as_bytes()).next()
    {
        // The record masks only the usual spellings.
        exchange.describe(&call.head.method, &decoded);
        return Err(keys::refusal(&exchange.state, &leak, "its URL"));
    }
    let in_trailers = || keys::in_headers(&scrubber, call.body.trailers()?);
    if let Some(leak) = keys::in_headers(&scrubber, &call.head.headers).or_else(in_trailers) {
        return Err(keys::refusal(&exchange.state, &leak, "a header"));
    }
    let exchange = &*exchange;
    let in_body = async |body: Bytes| {
        let leak = exchange.compute(body.len(), || scrubber.leaks(&body).next()).await;
        leak.map_or(Ok(()), |leak| Err(keys::refusal(&exchange.state, &leak, "its body")))
    };
    if let Some(content) = call.body.content() {
        return in_body(content).await;
    }
    let (headers, body) = (&call.head.headers, &mut call.body);
    let encodings = codec::encodings(headers).unwrap_or_default();
    let is_small = body.size().is_some_and(|size| (1..=READ_FIRST_UP_TO).contains(&size))
        && !headers.contains_key(EXPECT);
    let is_enough = |start: &[u8]| start.len() as u64 > READ_FIRST_UP_TO;
    let mut pause = PAUSE;
    // Nearly always it is plain and all there, and then it needs no guard.
    if is_small && encodings.is_empty() {
        let (start, _) = body.peek(|_| PAUSE, is_enough).await?;
        if !body.is_still_arriving() {
            return in_body(start).await;
        }
        pause = Duration::ZERO;
    }
    body.guard_against_keys(exchange, encodings, Framing::of(headers));
    if is_small {
        Box::pin(body.peek(|_| pause, is_enough)).await?;
    }
    exchange.broken_off.get().cloned().map_or(Ok(()), Err)
}
