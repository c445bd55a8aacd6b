//! Tests of the module through its public interface.

mod recordings;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use http::{HeaderMap, Method, Uri};
use serde_json::Value;

use super::*;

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
