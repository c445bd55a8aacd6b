//! Tests of the module through its public interface.

mod bounds;
mod costs;
mod endpoints;
mod failures;
mod inputs;
mod prices;
mod properties;
mod recordings;
mod requests;
mod routers;
mod tasks;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use http::{HeaderMap, Method, Uri};
use serde_json::{Value, json};

use super::*;
use crate::base::money::Money;

const CHAT: &str = "https://api.openai.com/v1/chat/completions";
const RESPONSES: &str = "https://api.openai.com/v1/responses";
const MESSAGES: &str = "https://api.anthropic.com/v1/messages";
const GEMINI: &str =
    "https://generativelanguage.googleapis.com/v1beta/models/gemini-3-flash-preview:streamGenerateContent";
const INTERACTIONS: &str = "https://generativelanguage.googleapis.com/v1beta/interactions";
const BEDROCK_CLAUDE: &str = "https://bedrock-runtime.us-east-1.amazonaws.com/model/global.anthropic.claude-sonnet-4-5-20250929-v1%3A0";

const AWS_EVENTS: &str = "application/vnd.amazon.eventstream";
const JSON: &str = "application/json";
const SSE: &str = "text/event-stream";

/// Noon on 2026-12-25, the day on which the recordings were priced.
fn priced_on() -> SystemTime {
    UNIX_EPOCH + Duration::from_secs(1_798_200_000)
}

fn endpoint(method: Method, url: &str) -> Endpoint {
    let url: Uri = url.parse().unwrap();
    let host = url.host().unwrap();
    known_service(host).unwrap().endpoint(host, &method, url.path(), false)
}

fn route(url: &str) -> Route {
    match endpoint(Method::POST, url) {
        Endpoint::Model(route) => route,
        other => panic!("{url} is {other:?}"),
    }
}

fn parse(url: &str, body: &str) -> Result<ModelCall, String> {
    ModelCall::parse(&route(url), &HeaderMap::new(), body.to_owned().into())
}

fn call(url: &str, body: &Value) -> ModelCall {
    parse(url, &body.to_string()).unwrap()
}

fn quote(call: &ModelCall) -> Quote {
    Prices::new(Vec::new(), None).unwrap().quote_at(call, priced_on()).unwrap()
}

fn headers(pairs: &[(&'static str, &str)]) -> HeaderMap {
    pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

/// What is forwarded, and the outcome, when the reply arrives in pieces of `size` bytes.
fn read(call: &ModelCall, content_type: &str, reply: &[u8], size: usize) -> (Vec<u8>, Outcome) {
    let mut reader = call.reader(&headers(&[("content-type", content_type)]));
    let mut forwarded = Vec::new();
    for chunk in reply.chunks(size) {
        forwarded.extend(reader.feed(Bytes::copy_from_slice(chunk)));
    }
    let (tail, outcome) = reader.finish();
    forwarded.extend(tail);
    (forwarded, outcome)
}

/// A small request that the formats with a `messages` list accept, with `extra` added.
fn small(model: &str, extra: Value) -> Value {
    let mut body = json!({"model": model, "messages": [{"role": "user", "content": "hi"}]});
    body.as_object_mut().unwrap().extend(serde_json::from_value::<serde_json::Map<_, _>>(extra).unwrap());
    body
}

fn sse(events: &[Value]) -> Vec<u8> {
    events.iter().flat_map(|event| format!("data: {event}\n\n").into_bytes()).collect()
}

fn aws_events(events: &[(&str, Value)]) -> Vec<u8> {
    use aws_smithy_types::event_stream::{Header, HeaderValue, Message};
    let mut stream = Vec::new();
    for (name, payload) in events {
        let name = Header::new(":event-type", HeaderValue::String((*name).to_owned().into()));
        let message = Message::new(payload.to_string()).add_header(name);
        aws_smithy_eventstream::frame::write_message_to(&message, &mut stream).unwrap();
    }
    stream
}

/// A service of the user's own, with their prices.
fn local_quote(body: &Value, price: &str) -> Quote {
    let service = Service { api: Api::OpenAi, provider: None, models: Default::default() };
    let Endpoint::Model(route) = service.endpoint("localhost", &Method::POST, "/v1/chat/completions", false)
    else {
        panic!("not metered");
    };
    let call = ModelCall::parse(&route, &HeaderMap::new(), body.to_string().into()).unwrap();
    Prices::new(vec![toml::from_str(price).unwrap()], None).unwrap().quote(&call).unwrap()
}
