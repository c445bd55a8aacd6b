//! What makes two requests the same call.

use std::collections::BTreeMap;

use http::{HeaderMap, Method};
use serde_json::value::RawValue;

use crate::base::crypto::{Hash, hash};

/// Headers that clients change when they resend, and that do not change what a call does.
#[rustfmt::skip]
pub const IGNORED_HEADERS: &[&str] = &[
    // Framing: the body itself is compared.
    "connection", "content-length", "expect", "keep-alive", "te", "transfer-encoding",
    // Retry counters and timeouts.
    "amz-sdk-invocation-id", "amz-sdk-request", "grpc-previous-rpc-attempts", "grpc-timeout",
    "x-stainless-read-timeout", "x-stainless-retry-count", "x-stainless-timeout",
    // Request and trace ids.
    "b3", "baggage", "request-id", "sentry-trace", "traceparent", "tracestate", "x-amzn-trace-id",
    "x-b3-parentspanid", "x-b3-sampled", "x-b3-spanid", "x-b3-traceid", "x-client-request-id",
    "x-cloud-trace-context", "x-correlation-id", "x-datadog-parent-id", "x-datadog-trace-id",
    "x-ms-client-request-id", "x-request-id",
    // Signatures, nonces and the times that they cover.
    "date", "dpop", "sec-websocket-key", "signature", "signature-input", "x-amz-date",
];

/// Ignored headers can differ in a resend, unseen by the approver. Above this size they count in the fingerprint.
const MAX_IGNORED_BYTES: usize = 1024;
/// Finding JSON-RPC ids takes memory for each message. In a larger body, ids count in the fingerprint.
const MAX_SEARCHED_FOR_IDS: usize = 256 << 10;

pub fn of_request(method: &Method, url: &str, headers: &HeaderMap, body: &[u8]) -> Hash {
    let is_ignored = |name: &http::HeaderName| IGNORED_HEADERS.contains(&name.as_str());
    let ignored_bytes: usize =
        headers.iter().filter(|(name, _)| is_ignored(name)).map(|(_, value)| value.len()).sum();
    let mut kept: Vec<(&str, &[u8])> = (headers.iter())
        .filter(|(name, _)| !is_ignored(name) || ignored_bytes > MAX_IGNORED_BYTES)
        .map(|(name, value)| (name.as_str(), without_aws_signature(name, value.as_bytes())))
        .collect();
    // Stable, so that the values of one header keep their order.
    kept.sort_by_key(|(name, _)| *name);
    let head = hash(kept.into_iter().flat_map(|(name, value)| [name.as_bytes(), value]));
    hash([method.as_str().as_bytes(), url.as_bytes(), &head, &hash(around_rpc_ids(body))])
}

/// Keeps the access key, which says who is calling, and drops the date and signature that follow it.
fn without_aws_signature<'a>(name: &http::HeaderName, value: &'a [u8]) -> &'a [u8] {
    let is_signed = name == http::header::AUTHORIZATION && value.starts_with(b"AWS4-");
    value.split(|&byte| is_signed && byte == b'/').next().unwrap_or(value)
}

/// The body's bytes, split around the ids and progress tokens of JSON-RPC requests. Every other byte counts.
fn around_rpc_ids(body: &[u8]) -> Vec<&[u8]> {
    type Object<'a> = BTreeMap<String, &'a RawValue>;
    fn field<'a>(value: &'a RawValue, name: &str) -> Option<&'a RawValue> {
        serde_json::from_str::<Object<'a>>(value.get()).ok()?.remove(name)
    }
    if body.len() > MAX_SEARCHED_FOR_IDS {
        return vec![body];
    }
    let messages: Vec<Object<'_>> = (serde_json::from_slice(body).map(|one| vec![one]))
        .or_else(|_| serde_json::from_slice(body))
        .unwrap_or_default();
    let mut ids = Vec::new();
    for message in messages {
        if message.get("jsonrpc").is_some_and(|version| version.get() == "\"2.0\"")
            && message.contains_key("method")
        {
            // The MCP SDKs copy the id into the progress token.
            let token =
                message.get("params").and_then(|params| field(field(params, "_meta")?, "progressToken"));
            ids.extend(message.get("id").copied().into_iter().chain(token).map(RawValue::get));
        }
    }
    // Only what can be an id: a longer value could smuggle something past the approver.
    ids.retain(|id| id.len() <= 128 && !id.starts_with(['{', '[']));
    let mut spans: Vec<_> =
        ids.iter().map(|id| (id.as_ptr().addr() - body.as_ptr().addr(), id.len())).collect();
    spans.sort_unstable();
    let (mut parts, mut from) = (Vec::new(), 0);
    for (start, length) in spans {
        parts.push(&body[from..start]);
        from = start + length;
    }
    parts.push(&body[from..]);
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(headers: &[(&'static str, &str)], body: &str) -> Hash {
        let headers =
            headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        of_request(&Method::POST, "https://a.test/x", &headers, body.as_bytes())
    }

    #[test]
    fn a_resend_is_the_same_call() {
        let rpc = |id| {
            format!(
                r#"{{"jsonrpc":"2.0","id":{id},"method":"m","params":{{"_meta":{{"progressToken":{id}}}}}}}"#
            )
        };
        let first = of(&[("a", "1"), ("b", "2"), ("x-stainless-retry-count", "0")], &rpc("1"));
        assert_eq!(first, of(&[("b", "2"), ("a", "1"), ("x-stainless-retry-count", "2")], &rpc("\"other\"")));
        assert_eq!(of(&[], &format!("[{}]", rpc("1"))), of(&[], &format!("[{}]", rpc("22"))));
    }

    #[test]
    fn anything_else_is_another_call() {
        assert_ne!(of(&[], r#"{"id":1,"method":"m"}"#), of(&[], r#"{"id":2,"method":"m"}"#));
        let rpc = |params| format!(r#"{{"jsonrpc":"2.0","id":1,"method":"m","params":{params}}}"#);
        assert_ne!(of(&[], &rpc(r#"{"id":1}"#)), of(&[], &rpc(r#"{"id":2}"#)));
        assert_ne!(of(&[("baggage", "a")], ""), of(&[("baggage", &"b".repeat(2000))], ""));
        assert_ne!(of(&[], ""), of(&[("x-http-method-override", "DELETE")], ""));
        assert_ne!(of(&[("authorization", "Bearer a/1")], ""), of(&[("authorization", "Bearer a/2")], ""));
    }
}
