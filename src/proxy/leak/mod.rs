//! A real key on its way out: the agent found it somewhere. The request is stopped, unless it goes to a model.
//! There the key is replaced, since it would stay in the chat history and stop every later call.

mod lookout;
pub mod socket;
mod stream;

use std::borrow::Cow;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use bytes::Bytes;
use http::header::EXPECT;
use http::{HeaderMap, HeaderValue};
use http_body_util::BodyExt;
use percent_encoding::percent_decode_str;

pub use self::lookout::Stop;
use super::buffer::MAX_BODY;
use super::call::Call;
use super::codec;
use super::exchange::Exchange;
use super::framing::Framing;
use super::gate::Gate;
use crate::audit::Flag;
use crate::base::body;
use crate::base::refusal::{Reason, Refusal};
use crate::base::text::byte_size;
use crate::credential::leak::{self, Leak};
use crate::credential::scrub::Scrubber;
use crate::provider::{Endpoint, Service};
use crate::run::Run;

/// A body of a known size up to this is searched before the server hears of the request.
const READ_FIRST_UP_TO: u64 = 1 << 20;
/// A client that sends nothing for this long may be waiting for the server.
const PAUSE: Duration = Duration::from_millis(250);

/// Puts stand-ins in the place of real keys, if this is a model request. Counting tokens takes the same history.
pub async fn replace_for_model(
    exchange: &mut Exchange,
    call: &mut Call,
    service: Option<&Service>,
) -> Result<(), Refusal> {
    match service.map(|service| call.endpoint(service)) {
        Some(Endpoint::Model(_) | Endpoint::Free | Endpoint::Socket(_)) => {}
        _ => return Ok(()),
    }
    let mut was_found = false;
    for value in call.head.headers.values_mut() {
        let clean = replaced(exchange, value.as_bytes());
        if let Some(clean) = clean.and_then(|clean| HeaderValue::from_bytes(&clean).ok()) {
            (*value, was_found) = (clean, true);
        }
    }
    // Not in the path, which has been read for the endpoint and the model.
    if let Some(query) = call.head.uri.query().and_then(|query| replaced(exchange, query.as_bytes())) {
        let mut url = call.head.uri.clone().into_parts();
        url.path_and_query = [call.head.uri.path().as_bytes(), b"?", &query].concat().try_into().ok();
        if let Ok(url) = url.try_into() {
            (call.head.uri, was_found) = (url, true);
        }
    }
    if let Some(handshake) = call.websocket.as_mut().filter(|_| was_found) {
        handshake.head = call.head.clone();
    }
    if call.has_body() {
        let content = call.content(&exchange.gate.memory, &exchange.run, "to bound its cost").await?;
        if let Some(clean) = exchange.turn(content.len()).await.run(|| replaced(exchange, &content)) {
            if clean.len() > MAX_BODY {
                let message = format!("With its keys replaced, this body is over {}.", byte_size(MAX_BODY));
                return Err(Reason::TooLarge.because(message));
            }
            let allowance = exchange.gate.memory.bodies_of(exchange.run.root()).take(clean.len())?;
            call.rewrite(body::paid_for(clean, allowance));
            was_found = true;
        }
    }
    if was_found {
        exchange.flag(Flag::SecretLeak);
    }
    Ok(())
}

/// `text` with the run's stand-ins for the real keys in it, if it has any.
pub fn replaced(Exchange { gate, run, .. }: &Exchange, text: &[u8]) -> Option<Bytes> {
    let stand_in = |key| {
        let owners = gate.keyring.owners_of(key);
        owners.iter().find_map(|name| run.keys.stand_ins.get(name)).map(String::as_str)
    };
    leak::replace(&gate.keyring.scrubber(), text, stand_in).map(Bytes::from)
}

/// Refuses a call that carries a real key. A body that is still to come is searched as it passes.
pub async fn stop(exchange: &mut Exchange, call: &mut Call) -> Result<(), Refusal> {
    let (gate, run) = (exchange.gate.clone(), exchange.run.clone());
    let scrubber = gate.keyring.scrubber();
    if scrubber.is_empty() {
        return Ok(());
    }
    let url = call.url();
    let decoded = percent_decode_str(&url).decode_utf8_lossy();
    if let Some(leak) = scrubber.leaks(url.as_bytes()).next() {
        return Err(refusal(&gate, &leak, "its URL"));
    }
    if let Cow::Owned(decoded) = decoded
        && let Some(leak) = scrubber.leaks(decoded.as_bytes()).next()
    {
        // The record masks only the usual spellings.
        exchange.describe(&call.head.method, &decoded);
        return Err(refusal(&gate, &leak, "its URL"));
    }
    let in_trailers = || in_headers(&scrubber, call.trailers()?);
    if let Some(leak) = in_headers(&scrubber, &call.head.headers).or_else(in_trailers) {
        return Err(refusal(&gate, &leak, "a header"));
    }
    let in_body = async |body: Bytes| {
        let leak = gate.memory.turn(run.root(), body.len()).await.run(|| scrubber.leaks(&body).next());
        leak.map_or(Ok(()), |leak| Err(refusal(&gate, &leak, "its body")))
    };
    if let Some(content) = call.content_if_read() {
        return in_body(content).await;
    }
    let encodings = codec::encodings(&call.head.headers).unwrap_or_default();
    let is_small =
        (1..=READ_FIRST_UP_TO).contains(&call.least_size()) && !call.head.headers.contains_key(EXPECT);
    let is_enough = |start: &[u8]| start.len() as u64 > READ_FIRST_UP_TO;
    let mut pause = PAUSE;
    // Nearly always it is plain and all there, and then it needs no guard.
    if is_small && encodings.is_empty() {
        let (start, _) = call.peek(&gate.memory, &run, |_| PAUSE, is_enough).await?;
        if call.is_all_seen() {
            return in_body(start).await;
        }
        pause = Duration::ZERO;
    }
    let framing = Framing::of(&call.head.headers);
    call.map_stream(|body| {
        let lookout = lookout::Lookout::new(scrubber.clone(), encodings, &exchange.buffers());
        stream::Guarded::new(body, lookout, framing, Alarm::of(exchange)).boxed_unsync()
    });
    if is_small {
        Box::pin(call.peek(&gate.memory, &run, |_| pause, is_enough)).await?;
    }
    exchange.leak.get().cloned().map_or(Ok(()), Err)
}

fn in_headers(scrubber: &Scrubber, headers: &HeaderMap) -> Option<Leak> {
    let mut texts = headers.iter().flat_map(|(name, value)| [name.as_str().as_bytes(), value.as_bytes()]);
    texts.find_map(|text| scrubber.leaks(text).next())
}

fn refusal(gate: &Gate, leak: &Leak, place: &str) -> Refusal {
    let what = match gate.keyring.owners_of(leak.key).first() {
        Some(name) => format!("the real key of the credential {name:?}"),
        None => "a real secret that Tollgate guards".into(),
    };
    Reason::SecretLeak.because(format!("This request was stopped: it has {what} in {place}.")).remedy(
        "Send it without the key, or with the run's stand-in. The agent has read that key somewhere: \
         move it out of the agent's reach, and consider replacing it.",
    )
}

/// Tells an exchange that the search has stopped its request, after that was let through.
pub struct Alarm {
    gate: Arc<Gate>,
    run: Arc<Run>,
    action: Option<String>,
    exchange: Weak<OnceLock<Refusal>>,
}

impl Alarm {
    pub fn of(exchange: &Exchange) -> Self {
        Self {
            gate: exchange.gate.clone(),
            run: exchange.run.clone(),
            action: exchange.record.action.clone(),
            exchange: Arc::downgrade(&exchange.leak),
        }
    }

    pub fn raise(&self, stop: Stop, place: &str) {
        let refusal = match stop {
            Stop::Key(leak) => refusal(&self.gate, &leak, place),
            Stop::NoRoom(refusal) => refusal,
        };
        match self.exchange.upgrade() {
            Some(slot) => drop(slot.set(refusal)),
            // An upload can outlast its reply.
            None => {
                let mut late = Exchange::open(self.gate.clone(), self.run.clone());
                late.record.action.clone_from(&self.action);
                late.note(refusal);
            }
        }
    }
}
