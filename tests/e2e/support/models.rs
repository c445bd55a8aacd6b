//! A model provider that speaks three wire formats and always writes as much as it may.

use http::Response;
use serde_json::{Value, json};

use super::{Agent, Body, Call, Origin, Seen, Tollgate, full, post_json, respond, scripted};

pub const OPENAI_KEY: &str = "sk-proj-real0penAIkey0123456789abcdefghijklmnopqrstuv";
pub const ANTHROPIC_KEY: &str = "sk-ant-api03-realAnthropicKey0123456789abcdefghijklmnop";

/// `test-model` costs a tenth of a cent for each token written, and next to nothing for each one read.
pub const TEST_PRICE: &str = "price = [
    { model = 'test-model', input_per_mtok = 1.0, output_per_mtok = 1000.0, max_output_tokens = 200 },
]";

/// What a call to `test-model` costs at [`bill_the_limit`]: 10 tokens read and 100 written.
pub const CALL_USD: f64 = 0.100_01;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Chat,
    Responses,
    Messages,
}

pub const ALL_APIS: [Api; 3] = [Api::Chat, Api::Responses, Api::Messages];

impl Tollgate {
    /// Both providers' presets and keys, with `origin` as both providers.
    pub fn with_providers(config: &str, origin: &Origin) -> Self {
        Self::new(&format!("policy.presets = ['openai', 'anthropic']\n{TEST_PRICE}\n{config}"))
            .route("api.openai.com:443", origin)
            .route("api.anthropic.com:443", origin)
            .env("OPENAI_API_KEY", OPENAI_KEY)
            .env("ANTHROPIC_API_KEY", ANTHROPIC_KEY)
    }
}

impl Api {
    /// A request to `test-model` for at most 100 tokens.
    pub fn request(self, stream: bool) -> Value {
        let messages = json!([{ "role": "user", "content": "Hello" }]);
        let (input, limit) = match self {
            Self::Chat => ("messages", "max_completion_tokens"),
            Self::Responses => ("input", "max_output_tokens"),
            Self::Messages => ("messages", "max_tokens"),
        };
        json!({ "model": "test-model", input: messages, limit: 100, "stream": stream })
    }

    /// Posts `request` with the agent's stand-in.
    pub fn call(self, agent: &Agent, request: &Value) -> Call {
        let openai = |path| {
            post_json(&format!("https://api.openai.com/v1/{path}"), request)
                .bearer(&agent.env["OPENAI_API_KEY"])
        };
        match self {
            Self::Chat => openai("chat/completions"),
            Self::Responses => openai("responses"),
            Self::Messages => post_json("https://api.anthropic.com/v1/messages", request)
                .header("x-api-key", &agent.env["ANTHROPIC_API_KEY"]),
        }
    }

    pub fn hello(self, agent: &Agent) -> Call {
        self.call(agent, &self.request(false))
    }
}

impl Seen {
    /// Whether this asks a provider to count tokens, which is free. Tollgate does so when money is short.
    pub fn is_token_count(&self) -> bool {
        ["/count_tokens", "/input_tokens"].iter().any(|path| self.target.contains(path))
    }
}

impl Origin {
    /// The requests that a provider would bill.
    pub fn model_calls(&self) -> Vec<Seen> {
        self.requests().into_iter().filter(|seen| !seen.is_token_count()).collect()
    }
}

/// An origin's handler: reports 10 tokens read, and as many written as the request allows.
pub async fn bill_the_limit(seen: Seen) -> Response<Body> {
    let request = seen.json();
    let limits = ["max_completion_tokens", "max_output_tokens", "max_tokens"];
    let written = limits.iter().find_map(|limit| request[limit].as_u64()).unwrap_or(200);
    let (whole, events) = match seen.target.as_str() {
        "/v1/chat/completions" => chat(&request, written),
        "/v1/responses" => responses(&request, written),
        "/v1/messages" => messages(&request, written),
        _ => return respond(404, &[], full("")),
    };
    if request["stream"] != true {
        return respond(200, &[("content-type", "application/json")], full(whole.to_string()));
    }
    let body = scripted(async move |feed| {
        for event in events {
            let name = event["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default();
            let data = event.as_str().map_or_else(|| event.to_string(), str::to_owned);
            feed.send(format!("{name}data: {data}\n\n")).await;
        }
    });
    respond(200, &[("content-type", "text/event-stream")], body)
}

fn chat(request: &Value, written: u64) -> (Value, Vec<Value>) {
    let usage = json!({ "prompt_tokens": 10, "completion_tokens": written, "total_tokens": 10 + written });
    let reply =
        |choices, usage| json!({ "id": "c", "model": request["model"], "choices": choices, "usage": usage });
    let message = json!({ "role": "assistant", "content": "Hi there" });
    let mut events =
        vec![reply(json!([{ "index": 0, "delta": message, "finish_reason": "stop" }]), &Value::Null)];
    if request["stream_options"]["include_usage"] == true {
        events.push(reply(json!([]), &usage));
    }
    events.push("[DONE]".into());
    (reply(json!([{ "index": 0, "message": message, "finish_reason": "stop" }]), &usage), events)
}

fn responses(request: &Value, written: u64) -> (Value, Vec<Value>) {
    let content = json!([{ "type": "output_text", "text": "Hi there" }]);
    let whole = json!({
        "id": "resp_1", "object": "response", "status": "completed", "model": request["model"],
        "output": [{ "type": "message", "role": "assistant", "content": content }],
        "usage": { "input_tokens": 10, "output_tokens": written, "total_tokens": 10 + written },
    });
    let events = vec![
        json!({ "type": "response.output_text.delta", "delta": "Hi there" }),
        json!({ "type": "response.completed", "response": whole }),
    ];
    (whole, events)
}

fn messages(request: &Value, written: u64) -> (Value, Vec<Value>) {
    let message = |content, written| {
        json!({
            "id": "msg_1", "type": "message", "role": "assistant", "model": request["model"],
            "content": content, "usage": { "input_tokens": 10, "output_tokens": written },
        })
    };
    let text = json!({ "type": "text", "text": "Hi there" });
    let stop = json!({ "stop_reason": "end_turn" });
    let events = vec![
        json!({ "type": "message_start", "message": message(json!([]), 1) }),
        json!({ "type": "content_block_start", "index": 0, "content_block": text }),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": stop, "usage": { "output_tokens": written } }),
        json!({ "type": "message_stop" }),
    ];
    (message(json!([text]), written), events)
}

/// Asserts that an amount in JSON is `expected`, to a millionth of a dollar.
#[track_caller]
pub fn assert_usd(amount: &Value, expected: f64) {
    assert!(amount.as_f64().is_some_and(|usd| (usd - expected).abs() < 1e-6), "${amount} is not ${expected}");
}
