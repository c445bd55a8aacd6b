//! What the targets for model APIs share: a route of each format, and the framings of a reply.

use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Method, Uri};
use serde_json::json;
use tollgate::provider::{Endpoint, ModelCall, Prices, Quote, Route, known_service};

use super::eventstream;

/// The first byte of an input picks one: `0` the first, and `:` the last.
const URLS: [&str; 11] = [
    "https://api.openai.com/v1/chat/completions",
    "https://api.openai.com/v1/responses",
    "https://api.anthropic.com/v1/messages",
    "https://generativelanguage.googleapis.com/v1beta/models/gemini-2.5-flash:generateContent",
    "https://generativelanguage.googleapis.com/v1beta/interactions",
    "https://bedrock-runtime.us-east-1.amazonaws.com/model/amazon.nova-pro-v1%3A0/converse",
    "https://bedrock-runtime.us-east-1.amazonaws.com/model/amazon.nova-pro-v1%3A0/invoke",
    "https://api.openai.com/v1/completions",
    "https://api.openai.com/v1/embeddings",
    "https://generativelanguage.googleapis.com/v1beta/models/gemini-embedding-001:embedContent",
    "https://api.mistral.ai/v1/chat/completions",
];

pub static PRICES: LazyLock<Prices> = LazyLock::new(|| Prices::new(Vec::new(), None).unwrap());

pub fn pick<T>(choices: &[T], digit: u8) -> &T {
    &choices[usize::from(digit.wrapping_sub(b'0')) % choices.len()]
}

pub fn route(digit: u8) -> Route {
    let url = Uri::from_static(pick::<&str>(&URLS, digit));
    let host = url.host().unwrap();
    match known_service(host).unwrap().endpoint(host, &Method::POST, url.path(), false) {
        Endpoint::Model(route) => route,
        other => panic!("{url} is {other:?}"),
    }
}

pub fn quote(call: &ModelCall) -> Quote {
    let fixed_day = UNIX_EPOCH + Duration::from_secs(1_798_200_000);
    PRICES.quote_at(call, fixed_day).unwrap_or_else(|_| PRICES.quote_as_free(call))
}

/// A content type and a body. `0` and `1` leave `text` as it is. The others make an event of each line: `2` in SSE,
/// `3` in an AWS frame, from `NAME PAYLOAD`, and `4` in an AWS `chunk`.
pub fn reply(digit: u8, text: &[u8]) -> (&'static str, Vec<u8>) {
    const AWS: &str = "application/vnd.amazon.eventstream";
    let each = |event: fn(&[u8]) -> Vec<u8>| text.split(|byte| *byte == b'\n').flat_map(event).collect();
    let named = |line: &[u8]| match line.iter().position(|byte| *byte == b' ') {
        Some(at) => eventstream::event(&String::from_utf8_lossy(&line[..at]), &line[at..]),
        None => Vec::new(),
    };
    let chunk = |line: &[u8]| match line {
        [] => Vec::new(),
        _ => {
            eventstream::event("chunk", json!({"bytes": BASE64_STANDARD.encode(line)}).to_string().as_bytes())
        }
    };
    match pick(&[0, 1, 2, 3, 4], digit) {
        0 => ("application/json", text.to_vec()),
        1 => ("text/event-stream", text.to_vec()),
        2 => ("text/event-stream", each(|line| [b"data: ", line, b"\n\n"].concat())),
        3 => (AWS, each(named)),
        _ => (AWS, each(chunk)),
    }
}
