//! A provider whose model follows a script, in replies complete enough for real agents to accept.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use futures_util::{SinkExt, StreamExt};
use http::{HeaderMap, Request, Response};
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Message, Role};

use crate::support::*;

pub const TOKENS_READ: u64 = 10;
/// What a web search finds, and what a workspace's managed config tells Codex.
pub const FOUND: &str = "The tide is high at noon";
pub const MANAGED: &str = "Acme writes in British English";
/// Each reply is billed as this long, unless the request allows less.
const TOKENS_WRITTEN: u64 = 2000;

#[derive(Clone)]
pub enum Turn {
    Say(String),
    /// Arguments that are a string make it a call to a custom tool.
    Call(&'static str, Value),
    /// The answer to a `compaction_trigger`, in Responses only.
    Compact(String),
}

pub fn say(text: impl ToString) -> Turn {
    Turn::Say(text.to_string())
}

/// A script that takes `turns` one by one, and then says "All done".
pub fn in_order(turns: Vec<Turn>) -> impl Fn(&Value) -> Turn + Send + Sync {
    let next = AtomicUsize::new(0);
    move |_| turns.get(next.fetch_add(1, Ordering::SeqCst)).cloned().unwrap_or(say("All done"))
}

#[derive(Clone)]
pub struct Billed {
    pub key: String,
    pub request: Value,
    pub written: u64,
}

/// What a call is billed for.
#[derive(Clone, Copy)]
pub struct Tokens {
    pub input: u64,
    pub cache_read: u64,
    pub cache_write: u64,
    pub output: u64,
}

/// Works out the usage that the provider reports.
pub trait Meter: Send + Sync + 'static {
    /// For a call that is given the response id `id`, if its limit allows all of the reply.
    fn bill(&self, _request: &Value, _id: &str) -> Tokens {
        Tokens { input: TOKENS_READ, cache_read: 0, cache_write: 0, output: TOKENS_WRITTEN }
    }

    /// The answer of the endpoint that counts tokens, if there is one.
    fn count(&self, _request: &Value) -> Option<u64> {
        None
    }
}

struct Flat;

impl Meter for Flat {}

#[derive(Clone)]
struct Script {
    meter: Arc<dyn Meter>,
    next: Arc<dyn Fn(&Value) -> Turn + Send + Sync>,
    billed: Journal<Billed>,
}

pub struct Model {
    pub origin: Origin,
    billed: Journal<Billed>,
}

impl Model {
    pub async fn following(script: impl Fn(&Value) -> Turn + Send + Sync + 'static) -> Self {
        Self::over(Transport::Tls, script).await
    }

    pub async fn over(transport: Transport, script: impl Fn(&Value) -> Turn + Send + Sync + 'static) -> Self {
        Self::metered(transport, Flat, script).await
    }

    pub async fn metered(
        transport: Transport,
        meter: impl Meter,
        script: impl Fn(&Value) -> Turn + Send + Sync + 'static,
    ) -> Self {
        let billed = Journal::default();
        let script = Script { meter: Arc::new(meter), next: Arc::new(script), billed: billed.clone() };
        let origin = Origin::streaming(transport, move |request| script.clone().answer(request)).await;
        Self { origin, billed }
    }

    pub fn calls(&self) -> Vec<Billed> {
        self.billed.all()
    }

    /// Everything that the model was sent.
    pub fn heard(&self) -> String {
        self.calls().iter().map(|call| call.request.to_string()).collect()
    }

    #[track_caller]
    pub fn assert_paid_with(&self, key: &str) {
        let keys: Vec<_> = self.calls().into_iter().map(|call| call.key).collect();
        assert!(!keys.is_empty() && keys.iter().all(|sent| sent == key), "{keys:?}");
    }
}

impl Script {
    async fn answer(self, request: Request<Incoming>) -> Response<Body> {
        if request.headers().contains_key("sec-websocket-key") {
            return self.accept_socket(request);
        }
        let format = match request.uri().path() {
            "/v1/chat/completions" => chat,
            "/v1/responses" => responses,
            "/v1/messages" => messages,
            "/v1/messages/count_tokens" | "/v1/responses/input_tokens" => {
                let (head, body) = request.into_parts();
                return match self.meter.count(&Content::collect(head.headers, body).await.unwrap().json()) {
                    Some(tokens) => ok(json!({ "input_tokens": tokens }).to_string()),
                    None => respond(404, &[], full("")),
                };
            }
            "/backend-api/wham/accounts/check" => {
                let account = json!({
                    "id": "acme", "plan_type": "plus", "workspace_backend_origin": "https://chatgpt.com",
                    "account_routing_override": "NO_CONSTRAINT",
                });
                return ok(json!({ "accounts": [account], "default_account_id": "acme" }).to_string());
            }
            "/backend-api/wham/config/bundle" => {
                let settings = json!({ "id": "1", "name": "Acme", "contents": format!("developer_instructions = '{MANAGED}'") });
                return ok(json!({ "config_toml": { "enterprise_managed": [settings] } }).to_string());
            }
            "/v1/alpha/search" | "/backend-api/codex/alpha/search" => {
                return ok(json!({ "output": FOUND }).to_string());
            }
            "/api/hello" | "/v1/oauth/hello" => return ok("{}"),
            _ => return respond(404, &[], full("")),
        };
        let (head, body) = request.into_parts();
        let content = Content::collect(head.headers, body).await.unwrap();
        let request = content.json();
        let (whole, events) = format(&self.reply(&content.headers, &request), &request);
        if request["stream"] != true {
            return respond(200, &[("content-type", "application/json")], full(whole.to_string()));
        }
        let frame = |event: &Value| {
            let name = event["type"].as_str().map(|name| format!("event: {name}\n")).unwrap_or_default();
            format!("{name}data: {}\n\n", event.as_str().map_or_else(|| event.to_string(), str::to_owned))
        };
        respond(
            200,
            &[("content-type", "text/event-stream")],
            full(String::from_iter(events.iter().map(frame))),
        )
    }

    fn accept_socket(self, request: Request<Incoming>) -> Response<Body> {
        let headers = request.headers().clone();
        let accept = derive_accept_key(headers["sec-websocket-key"].as_bytes());
        tokio::spawn(async move {
            let io = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
            let mut socket = WebSocketStream::from_raw_socket(io, Role::Server, None).await;
            while let Some(Ok(message)) = socket.next().await {
                let Message::Text(text) = message else { continue };
                let request = serde_json::from_str(&text).unwrap();
                for event in responses(&self.reply(&headers, &request), &request).1 {
                    socket.send(Message::text(event.to_string())).await.ok();
                }
            }
        });
        let headers =
            [("connection", "upgrade"), ("upgrade", "websocket"), ("sec-websocket-accept", &accept)];
        respond(101, &headers, full(""))
    }

    fn reply(&self, headers: &HeaderMap, request: &Value) -> Answer {
        let limits = ["max_completion_tokens", "max_output_tokens", "max_tokens"];
        let id = self.billed.all().len() + 1;
        let tokens = self.meter.bill(request, &format!("resp_{id}"));
        let written = limits.iter().filter_map(|limit| request[limit].as_u64()).fold(tokens.output, u64::min);
        let key = headers.get("x-api-key").or(headers.get("authorization")).unwrap().to_str().unwrap();
        let key = key.trim_start_matches("Bearer ").to_owned();
        self.billed.push(Billed { key, request: request.clone(), written });
        // A request that only warms the cache takes no turn.
        let turn = if request["generate"] == false { say("") } else { (self.next)(request) };
        Answer { turn, id: self.billed.all().len(), written, tokens }
    }
}

struct Answer {
    turn: Turn,
    id: usize,
    written: u64,
    tokens: Tokens,
}

/// Like the other formats, gives the whole reply and its events.
fn chat(Answer { turn, id, written, .. }: &Answer, request: &Value) -> (Value, Vec<Value>) {
    let mut message = json!({ "role": "assistant", "content": null });
    let (field, value, end) = match turn {
        Turn::Say(text) | Turn::Compact(text) => ("content", json!(text), "stop"),
        Turn::Call(name, args) => {
            let function = json!({ "name": name, "arguments": args.to_string() });
            if request["functions"].is_array() {
                ("function_call", function, "function_call")
            } else {
                let call = json!({ "index": 0, "id": format!("call_{id}"), "type": "function", "function": function });
                ("tool_calls", json!([call]), "tool_calls")
            }
        }
    };
    message[field] = value;
    let usage = json!({ "prompt_tokens": TOKENS_READ, "completion_tokens": written, "total_tokens": TOKENS_READ + written });
    let reply = |object, choices, usage: &Value| json!({ "id": format!("chat_{id}"), "object": object, "created": 1, "model": request["model"], "choices": choices, "usage": usage });
    let chunk = |choices, usage| reply("chat.completion.chunk", choices, usage);
    let events = vec![
        chunk(json!([{ "index": 0, "delta": message }]), &Value::Null),
        chunk(json!([{ "index": 0, "delta": {}, "finish_reason": end }]), &Value::Null),
        chunk(json!([]), &usage),
        "[DONE]".into(),
    ];
    (
        reply("chat.completion", json!([{ "index": 0, "message": message, "finish_reason": end }]), &usage),
        events,
    )
}

fn responses(Answer { turn, id, written, tokens }: &Answer, request: &Value) -> (Value, Vec<Value>) {
    let call_id = format!("call_{id}");
    let mut item = match turn {
        Turn::Say(text) => {
            let part = json!({ "type": "output_text", "text": text, "annotations": [] });
            json!({ "type": "message", "role": "assistant", "content": [part] })
        }
        Turn::Compact(summary) => json!({ "type": "compaction", "encrypted_content": summary }),
        Turn::Call(name, Value::String(input)) => {
            json!({ "type": "custom_tool_call", "call_id": call_id, "name": name, "input": input })
        }
        Turn::Call(name, args) => {
            json!({ "type": "function_call", "call_id": call_id, "name": name, "arguments": args.to_string() })
        }
    };
    (item["id"], item["status"]) = (format!("item_{id}").into(), "completed".into());
    let response = |status, output, usage| {
        json!({
            "id": format!("resp_{id}"), "object": "response", "created_at": 1, "model": request["model"],
            "status": status, "output": output, "usage": usage,
        })
    };
    let read = tokens.input + tokens.cache_read + tokens.cache_write;
    let usage = json!({
        "input_tokens": read, "output_tokens": written, "total_tokens": read + written,
        "input_tokens_details": { "cached_tokens": tokens.cache_read, "cache_write_tokens": tokens.cache_write },
    });
    let whole = response("completed", json!([item]), usage);
    let events = vec![
        json!({ "type": "response.created", "response": response("in_progress", json!([]), Value::Null) }),
        json!({ "type": "response.output_item.added", "output_index": 0, "item": item }),
        json!({ "type": "response.output_item.done", "output_index": 0, "item": item }),
        json!({ "type": "response.completed", "response": whole }),
    ];
    (whole, events)
}

fn messages(Answer { turn, id, written, tokens }: &Answer, request: &Value) -> (Value, Vec<Value>) {
    let (empty, delta, block, end) = match turn {
        Turn::Say(text) | Turn::Compact(text) => {
            let block = |text: &str| json!({ "type": "text", "text": text });
            (block(""), json!({ "type": "text_delta", "text": text }), block(text), "end_turn")
        }
        Turn::Call(name, args) => {
            let block = |input| json!({ "type": "tool_use", "id": format!("toolu_{id}"), "name": name, "input": input });
            let delta = json!({ "type": "input_json_delta", "partial_json": args.to_string() });
            (block(json!({})), delta, block(args.clone()), "tool_use")
        }
    };
    let message = |content, end, written: u64| {
        json!({
            "id": format!("msg_{id}"), "type": "message", "role": "assistant", "model": request["model"],
            "content": content, "stop_reason": end,
            "usage": {
                "input_tokens": tokens.input, "output_tokens": written,
                "cache_read_input_tokens": tokens.cache_read, "cache_creation_input_tokens": tokens.cache_write,
            },
        })
    };
    let events = vec![
        json!({ "type": "message_start", "message": message(json!([]), None, 1) }),
        json!({ "type": "content_block_start", "index": 0, "content_block": empty }),
        json!({ "type": "content_block_delta", "index": 0, "delta": delta }),
        json!({ "type": "content_block_stop", "index": 0 }),
        json!({ "type": "message_delta", "delta": { "stop_reason": end }, "usage": { "output_tokens": written } }),
        json!({ "type": "message_stop" }),
    ];
    (message(json!([block]), Some(end), *written), events)
}
