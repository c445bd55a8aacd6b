//! What an MCP client sends, in every revision from 2024-11-05 to 2026-07-28, and the refusals that it understands.

use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, MatchKind};
use base64::Engine;
use http::HeaderMap;
use serde_json::{Value, json};

use super::call::{ToolCall, ToolSource};
use super::mcp_outline;
use super::mcp_scan::{Finding, Scanner};
use crate::base::clock::Timestamp;
use crate::base::json::{canonical, field, parse_unambiguous};

/// The TypeScript SDK's own limit.
const MAX_BATCH: usize = 100;
const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";
/// Outside the range that JSON-RPC keeps for itself.
pub(super) const REFUSED: i64 = -31000;
/// How every refusal begins, and so the id of every [`failed_task`].
const OWN_TASK: &str = "Tollgate: ";
const HEADER_MISMATCH: i64 = -32020;
pub const HEADERS: [&str; 4] = ["mcp-session-id", "mcp-protocol-version", "mcp-method", "mcp-name"];
pub(super) const METHODS: [&str; 9] = [
    "initialize",
    "server/discover",
    "tools/",
    "resources/",
    "prompts/",
    "tasks/",
    "subscriptions/listen",
    "notifications/initialized",
    "notifications/cancelled",
];

/// One message or a batch.
#[derive(Debug)]
pub struct Messages {
    all: Vec<Value>,
    is_batch: bool,
}

/// Whether some parser could find an MCP method in this body, or in this start of one. It is lenient, so that a body which is
/// ambiguous on purpose is recognised and then refused.
pub fn is_recognised_in(body: &[u8]) -> bool {
    static SIGNS: LazyLock<Option<AhoCorasick>> = LazyLock::new(|| {
        let spellings = METHODS.iter().flat_map(|&method| [method.to_owned(), method.replace('/', "\\/")]);
        AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostFirst)
            .build(spellings.chain(["\\u00".into()]))
            .ok()
    });
    // UTF-16 has zero bytes. As one of the signs, a single byte would cost the search its SIMD.
    if SIGNS.as_ref().is_some_and(|signs| !signs.is_match(body)) && memchr::memchr(0, body).is_none() {
        return false;
    }
    let mut scanner = Scanner::for_any_method();
    scanner.push(body);
    scanner.finding() == Finding::Mcp
}

fn method(message: &Value) -> Option<&str> {
    field(message, "method")?.as_str()
}

fn param<'a>(message: &'a Value, name: &str) -> Option<&'a Value> {
    field(field(message, "params")?, name).filter(|value| !value.is_null())
}

fn is_call(message: &Value) -> bool {
    method(message).is_some_and(|method| method.trim().eq_ignore_ascii_case("tools/call"))
}

impl Messages {
    pub fn new(json: Value) -> Result<Self, String> {
        let (all, is_batch) = match json {
            Value::Array(all) => (all, true),
            one => (vec![one], false),
        };
        if all.len() > MAX_BATCH {
            return Err(format!("a batch may hold {MAX_BATCH} messages"));
        }
        for message in &all {
            let is_answer = field(message, "result").or(field(message, "error")).is_some();
            if field(message, "method").map_or(!is_answer, |method| !method.is_string()) {
                return Err("it is not a JSON-RPC message".into());
            }
            if is_call(message) && !param(message, "name").is_some_and(Value::is_string) {
                return Err("a `tools/call` in it names no tool".into());
            }
        }
        Ok(Self { all, is_batch })
    }

    /// For answering tool calls whose arguments cannot be read. None if anything else is wrong with the text.
    pub fn without_arguments(text: &[u8]) -> Option<Self> {
        let (mut rest, mut from) = (Vec::new(), 0);
        for place in mcp_outline::of(text).into_iter().filter_map(|message| message.arguments) {
            rest.extend_from_slice(text.get(from..place.start)?);
            rest.extend_from_slice(b"{}");
            from = place.end;
        }
        rest.extend_from_slice(text.get(from..)?);
        Self::new(parse_unambiguous(&rest).ok()?).ok().filter(Self::has_call_to_answer)
    }

    pub fn tool_calls(&self, server: &str) -> Vec<ToolCall> {
        let call = |message: &Value| ToolCall {
            name: param(message, "name").and_then(Value::as_str).unwrap_or_default().to_owned(),
            toolset: None,
            source: ToolSource::Mcp,
            server: server.to_owned(),
            args: param(message, "arguments").cloned().unwrap_or(json!({})),
        };
        self.all.iter().filter(|message| is_call(message)).map(call).collect()
    }

    /// The first few, separated by commas. One that is too long to be real is left out.
    pub fn methods(&self) -> String {
        const MAX_METHODS: usize = 8;
        const MAX_LENGTH: usize = 64;
        let methods = self.all.iter().filter_map(method).filter(|method| method.len() <= MAX_LENGTH);
        methods.take(MAX_METHODS).collect::<Vec<_>>().join(", ")
    }

    fn requests(&self) -> impl Iterator<Item = (&Value, &Value)> {
        self.all
            .iter()
            .filter(|message| method(message).is_some())
            .filter_map(|message| Some((field(message, "id")?, message)))
    }

    pub fn ids(&self) -> impl Iterator<Item = &Value> {
        self.requests().map(|(id, _)| id)
    }

    pub fn request_ids(&self) -> Vec<String> {
        self.ids().map(Value::to_string).collect()
    }

    pub fn cancelled_ids(&self) -> Vec<String> {
        let cancellations =
            self.all.iter().filter(|message| method(message) == Some("notifications/cancelled"));
        cancellations.filter_map(|message| Some(param(message, "requestId")?.to_string())).collect()
    }

    /// The task and the key of each input request that a `tasks/update` answers.
    pub fn task_answers(&self) -> impl Iterator<Item = (&str, &str)> {
        let updates = self.all.iter().filter(|message| method(message) == Some("tasks/update"));
        let answers = updates.filter_map(|update| {
            let (task, responses) =
                (param(update, "taskId")?.as_str()?, param(update, "inputResponses")?.as_object()?);
            Some(responses.keys().map(move |key| (task, key.as_str())))
        });
        answers.flatten()
    }

    /// The `requestState` that a single call returns to a server that asked for more input. Null if there is none.
    pub fn continued_state(&self) -> Option<&Value> {
        let [call] = self.all.as_slice() else { return None };
        param(call, "requestState").or(param(call, "inputResponses").map(|_| &Value::Null))
    }

    /// What the messages do, without what a client changes when it calls again: ids, `_meta` and the order of keys.
    pub fn identity(&self) -> String {
        let mut all = self.all.clone();
        for message in
            all.iter_mut().filter_map(Value::as_object_mut).filter(|message| message.contains_key("method"))
        {
            message.remove("id");
            message.get_mut("params").and_then(Value::as_object_mut).map(|params| params.remove("_meta"));
        }
        canonical(&all.into())
    }

    /// A server or a gateway in front of it may route by the headers, while the rules judge the body.
    pub fn check_headers(&self, headers: &HeaderMap) -> Result<(), String> {
        for (name, value) in headers {
            let agrees = |message: &Value, given: &str| match name.as_str() {
                "mcp-method" => method(message) == Some(given),
                "mcp-name" => ["name", "uri", "taskId"]
                    .iter()
                    .find_map(|key| param(message, key))
                    .is_some_and(|named| named == given),
                "mcp-protocol-version" => version(message).is_none_or(|version| version == given),
                _ => param(message, "arguments").is_some_and(|arguments| holds(arguments, given)),
            };
            let is_mirror = HEADERS[1..].contains(&name.as_str()) || name.as_str().starts_with("mcp-param-");
            if is_mirror
                && !unwrapped(value.as_bytes())
                    .is_some_and(|given| self.all.iter().all(|message| agrees(message, &given)))
            {
                return Err(format!("its header `{name}` disagrees with its body"));
            }
        }
        Ok(())
    }

    pub fn has_call_to_answer(&self) -> bool {
        self.requests().any(|(_, message)| is_call(message))
    }

    /// An answer to each request: for a tool call a result, which the model gets to read, and otherwise an error.
    pub fn refusal(&self, text: &str, is_malformed: bool) -> Option<Value> {
        let answer = |(id, message): (&Value, &Value)| {
            if is_call(message) && !is_malformed {
                let mut result = error_result(text, version(message).is_some());
                if version(message).is_none() && param(message, "task").is_some() {
                    result["task"] = failed_task(text);
                }
                return json!({"jsonrpc": "2.0", "id": id, "result": result});
            }
            error_answer(id, text)
        };
        let mut answers: Vec<Value> = self.requests().map(answer).collect();
        if self.is_batch && !answers.is_empty() { Some(answers.into()) } else { answers.pop() }
    }

    /// The answer to a request about a [`failed_task`], of which the server has never heard.
    pub fn answer_about_own_task(&self) -> Option<Value> {
        let [request] = self.all.as_slice() else { return None };
        let text = param(request, "taskId")?.as_str().filter(|task| task.starts_with(OWN_TASK))?;
        let id = field(request, "id").filter(|_| !self.is_batch)?;
        let result = match method(request)? {
            "tasks/get" | "tasks/cancel" => failed_task(text),
            "tasks/result" => {
                let mut result = error_result(text, false);
                result["_meta"] = json!({"io.modelcontextprotocol/related-task": {"taskId": text}});
                result
            }
            _ => return None,
        };
        Some(json!({"jsonrpc": "2.0", "id": id, "result": result}))
    }
}

/// Under 2025-11-25 a call with `task` must be answered with one. Its id is the refusal itself: the TypeScript SDK's
/// error names only the id, and any process can then answer for the task.
fn failed_task(refusal: &str) -> Value {
    let now = Timestamp::now();
    json!({
        "taskId": refusal, "status": "failed", "statusMessage": refusal,
        "createdAt": now, "lastUpdatedAt": now, "ttl": null,
    })
}

/// Whether the refusal is one that the protocol wants as an error, and not as a tool's result.
pub fn is_header_mismatch(refusal: &str) -> bool {
    refusal.contains("disagrees with its body")
}

/// From 2026-07-28 on, each request names its revision and each result its type.
fn version(message: &Value) -> Option<&str> {
    param(message, "_meta")?.get(VERSION_KEY)?.as_str()
}

pub fn error_answer(id: &Value, text: &str) -> Value {
    let code = if is_header_mismatch(text) { HEADER_MISMATCH } else { REFUSED };
    json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": text}})
}

pub fn error_result(text: &str, is_typed: bool) -> Value {
    let mut result = json!({"content": [{"type": "text", "text": text}], "isError": true});
    if is_typed {
        result["resultType"] = "complete".into();
    }
    result
}

fn unwrapped(value: &[u8]) -> Option<String> {
    let wrapped = value.strip_prefix(b"=?base64?").and_then(|rest| rest.strip_suffix(b"?="));
    let bytes =
        wrapped.map_or(Ok(value.to_vec()), |text| base64::engine::general_purpose::STANDARD.decode(text));
    String::from_utf8(bytes.ok()?).ok()
}

/// Only the tool's schema says which argument a header mirrors, so it must at least be one of them.
fn holds(value: &Value, given: &str) -> bool {
    match value {
        Value::Object(fields) => fields.values().any(|value| holds(value, given)),
        Value::String(text) => text == given,
        Value::Number(number) => number.as_f64() == given.parse().ok(),
        Value::Bool(flag) => given.parse() == Ok(*flag),
        Value::Array(_) | Value::Null => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_recognised_however_it_is_spelt_and_not_in_other_json() {
        for body in [
            r#"{"jsonrpc":"2.0","method":"tools/call"}"#,
            r#"[{"jsonrpc":"2.0","\u006dethod":"\u0074ools\/call"}]"#,
            r#"{"jsonrpc":"2.0","Method":"tools/call","method":"ping"}"#,
        ] {
            assert!(is_recognised_in(body.as_bytes()), "{body}");
        }
        for body in [
            r#"{"jsonrpc":"2.0","method":"eth_call"}"#,
            r#"{"log":{"jsonrpc":"2.0","method":"tools/call"}}"#,
            "tools/call",
        ] {
            assert!(!is_recognised_in(body.as_bytes()), "{body}");
        }
    }

    #[test]
    fn keys_in_another_letter_case_hide_no_call() {
        let messages =
            Messages::new(json!({"METHOD": "tools/call", "Paramſ": {"Name": "rm", "ARGUMENTS": {"a": 1}}}))
                .unwrap();
        let calls = messages.tool_calls("s");
        assert_eq!((calls[0].name.as_str(), &calls[0].args), ("rm", &json!({"a": 1})));
    }
}
