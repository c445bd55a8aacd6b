//! What the client and the origin send each other.

use std::convert::Infallible;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;
use std::time::{SystemTime, UNIX_EPOCH};

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http_body::Frame;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use serde_json::{Value, json};

pub const API_HOST: &str = "api.bench.test";
pub const MODEL_HOST: &str = "api.openai.com";
/// The origin answers to no other keys.
pub const API_KEY: &str = "bk_7Qm2xVd9LpR4tZc8HwN3yFb6JsK1aGe5";
pub const MODEL_KEY: &str = "sk-proj-T4nW8cXq2ZrB6vLm9KdY3hPf7GsJ1uEa5NoC0iRt";

pub const MODEL: &str = "gpt-4o-mini";
pub const INPUT_TOKENS: u64 = 1000;
pub const OUTPUT_TOKENS: u64 = 200;

/// On a reply: how many bytes of the request's body the origin read.
pub const RECEIVED: &str = "x-received";
/// On a request for a stream: how many events it has, or [`HELD`].
pub const EVENTS: &str = "x-events";
/// One event, and the end only after a call to `/v1/release`.
pub const HELD: &str = "held";

pub const MIB: usize = 1 << 20;

pub static ITEM: LazyLock<Bytes> = LazyLock::new(|| encode(&json!({ "text": prose(4096 - 11) })));
pub static ITEM_REPLY: LazyLock<Bytes> = LazyLock::new(|| encode(&json!({ "text": prose(1024 - 11) })));
pub static ANSWER: LazyLock<String> = LazyLock::new(|| prose(720));
pub static COMPLETION: LazyLock<Bytes> = LazyLock::new(|| {
    let message = json!({ "role": "assistant", "content": *ANSWER });
    let choice = json!({ "index": 0, "message": message, "finish_reason": "stop" });
    encode(&completion("chat.completion", &[choice], &usage()))
});
/// Like a compressed package, this has no pattern that a search for keys could skip.
pub static BINARY: LazyLock<Bytes> =
    LazyLock::new(|| (0..MIB / 8).flat_map(|index| noise(index).to_le_bytes()).collect());
pub static TEXT: LazyLock<Bytes> = LazyLock::new(|| prose(MIB).into());

pub type Body = UnsyncBoxBody<Bytes, Infallible>;

pub fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).boxed_unsync()
}

pub fn streamed(chunks: impl Stream<Item = Bytes> + Send + 'static) -> Body {
    StreamBody::new(chunks.map(|chunk| Ok(Frame::data(chunk)))).boxed_unsync()
}

pub fn repeated(block: &Bytes, times: usize) -> Body {
    streamed(stream::repeat(block.clone()).take(times))
}

/// A conversation of about `bytes`, with a message for each 1,000.
pub fn chat(bytes: usize) -> Bytes {
    let text = prose(960);
    let roles = ["assistant", "user"].into_iter().cycle().take(bytes / 1000);
    let messages: Vec<_> = roles.map(|role| json!({ "role": role, "content": text })).collect();
    encode(&json!({ "model": MODEL, "max_completion_tokens": 256, "messages": messages }))
}

pub fn streamed_chat() -> Bytes {
    encode(&json!({
        "model": MODEL,
        "max_completion_tokens": 256,
        "stream": true,
        "stream_options": { "include_usage": true },
        "messages": [{ "role": "user", "content": prose(3900) }],
    }))
}

/// An event whose text is the time at which it was made.
pub fn stamped_event() -> Bytes {
    let choice = json!({ "index": 0, "delta": { "content": now_ns().to_string() }, "finish_reason": null });
    format!("data: {}\n\n", completion("chat.completion.chunk", &[choice], &Value::Null)).into()
}

pub fn closing_events() -> Bytes {
    let choice = json!({ "index": 0, "delta": {}, "finish_reason": "stop" });
    let stop = completion("chat.completion.chunk", &[choice], &Value::Null);
    let usage = completion("chat.completion.chunk", &[], &usage());
    format!("data: {stop}\n\ndata: {usage}\n\ndata: [DONE]\n\n").into()
}

/// By the one clock of the standard library that two processes share.
pub fn now_ns() -> i128 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().cast_signed()
}

fn completion(object: &str, choices: &[Value], usage: &Value) -> Value {
    json!({
        "id": "chatcmpl-B9MHDbslfkBeAs8l4bebGdFOJ6PeG",
        "object": object,
        "created": 1_750_000_000,
        "model": MODEL,
        "choices": choices,
        "usage": usage,
    })
}

fn usage() -> Value {
    json!({
        "prompt_tokens": INPUT_TOKENS,
        "completion_tokens": OUTPUT_TOKENS,
        "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
    })
}

fn encode(value: &Value) -> Bytes {
    value.to_string().into()
}

fn prose(bytes: usize) -> String {
    const WORDS: &str = "The agent read src/main.rs and found that 3 of its tests fail, so it asked for a \
        review before changing anything. Each request to https://example.com/v2/items?page=17 returns JSON \
        with an id, a name (UTF-8) and the time 2025-06-01T09:30:00Z; commit 9fceb02d0ae598e95dc970b7 is next.";
    let words: Vec<_> = WORDS.split_inclusive(' ').collect();
    (0..).flat_map(|index| words[noise(index) as usize % words.len()].chars()).take(bytes).collect()
}

/// The same in every process of one build.
fn noise(index: usize) -> u64 {
    let mut hasher = DefaultHasher::new();
    index.hash(&mut hasher);
    hasher.finish()
}
