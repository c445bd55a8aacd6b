//! Outputs for the tool calls that were denied in a conversation that the provider stores.
//!
//! The client saw a notice in place of such a call, so it sends no output. The provider still has the call, and
//! rejects a next turn that leaves it unanswered.

use std::collections::VecDeque;

use parking_lot::Mutex;
use serde_json::{Value, json};

use super::call::ModelCall;
use super::format::Format;
use super::json::{Object, Parsed, each_item};
use super::pieces::{self, each_piece};
use crate::base::crypto::{Hash, hash};
use crate::base::text::shorten;

/// For each run. Past it the oldest is forgotten.
const MAX_CALLS: usize = 2048;
const MAX_NAME_BYTES: usize = 256;
const MAX_NOTICE_CHARS: usize = 512;
/// One pixel. The output of a computer call must be a screenshot.
const BLANK_IMAGE: &str = "data:image/png;base64,\
    iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg==";
/// What Interactions takes in a list of content, as opposed to a list of steps.
const CONTENT_TYPES: &[&str] = &["text", "image", "audio", "video", "document"];

#[derive(Clone, Debug, PartialEq)]
pub struct DeniedCall {
    /// The type of its item or block.
    pub kind: String,
    pub id: String,
    pub name: String,
    pub notice: String,
}

/// The denied calls of one reply.
#[derive(Debug, Default, PartialEq)]
pub struct Denied {
    /// The ids by which a later request can continue the reply: its own, and its conversation's.
    pub stored_as: Vec<String>,
    pub calls: Vec<DeniedCall>,
}

#[derive(Default)]
pub struct Denials(Mutex<VecDeque<(Hash, DeniedCall)>>);

impl Denials {
    pub fn record(&self, host: &str, denied: Denied) {
        let is_usable = |call: &&DeniedCall| {
            !call.id.is_empty()
                && [&call.kind, &call.id, &call.name].iter().all(|name| name.len() <= MAX_NAME_BYTES)
        };
        for call in denied.calls.iter().filter(is_usable) {
            let mut kept = self.0.lock();
            for key in denied.stored_as.iter().map(|id| key(host, id)) {
                if !kept.iter().any(|(other, earlier)| *other == key && earlier.id == call.id) {
                    let notice = shorten(&call.notice, MAX_NOTICE_CHARS).into_owned();
                    kept.truncate(MAX_CALLS - 1);
                    kept.push_front((key, DeniedCall { notice, ..call.clone() }));
                }
            }
        }
    }

    /// Adds the missing outputs to `call`. A response can be continued many times, but a conversation takes each
    /// output once, so for that it returns the key to [`Self::forget`] when the call has succeeded.
    pub(super) fn supply(&self, host: &str, call: &mut ModelCall) -> Option<Hash> {
        let key = key(host, call.demand.continues.as_ref().or(call.demand.conversation.as_ref())?);
        let of_this = |(other, denied): &(Hash, DeniedCall)| (*other == key).then(|| denied.clone());
        let mut denied: Vec<_> = self.0.lock().iter().rev().filter_map(of_this).collect();
        if denied.is_empty() {
            return None;
        }
        let body = with_outputs(call.route.format(), &call.original, &mut denied).ok()?;
        call.original = body.into();
        let screenshots = denied.iter().filter(|denied| denied.kind == "computer_call").count();
        call.demand.extras.inline_images += screenshots as u64;
        call.demand.continues.is_none().then_some(key)
    }

    pub(super) fn forget(&self, conversation: &Hash) {
        self.0.lock().retain(|(key, _)| key != conversation);
    }
}

fn key(host: &str, id: &str) -> Hash {
    hash([host, id].map(str::as_bytes))
}

/// Drops from `denied` the calls that the client has answered itself.
fn with_outputs(format: Format, original: &[u8], denied: &mut Vec<DeniedCall>) -> Parsed<Vec<u8>> {
    let body = Object::parse(original)?;
    each_piece(format, &body, |piece| {
        for (_, id) in piece.members.iter().filter(|(key, _)| matches!(*key, "call_id" | "tool_use_id")) {
            denied.retain(|call| id.trim_matches('"') != call.id);
        }
    })?;
    if denied.is_empty() {
        return Ok(original.to_vec());
    }
    let (field, _) = pieces::fields(format).ok_or("the format has no conversation")?;
    let outputs: Vec<_> = denied.iter().map(output).collect();
    let mut items = match format {
        // Anthropic joins this with the client's own message.
        Format::Messages => vec![json!({ "role": "user", "content": outputs }).to_string()],
        _ => outputs.iter().map(Value::to_string).collect(),
    };
    if let Some(given) = body.get(field)? {
        each_item(given, |item| {
            let kind = Object::of(item).unwrap_or_default().text("type").unwrap_or_default();
            let step = |content: &str| format!(r#"{{"type":"user_input","content":[{content}]}}"#);
            items.push(match (format, item.get()) {
                (Format::Interactions, text) if text.starts_with('"') => {
                    step(&format!(r#"{{"type":"text","text":{text}}}"#))
                }
                (Format::Interactions, content) if CONTENT_TYPES.contains(&kind.as_str()) => step(content),
                (_, text) if text.starts_with('"') => format!(r#"{{"role":"user","content":{text}}}"#),
                (_, item) => item.to_owned(),
            });
            Ok(())
        })?;
    }
    body.with(&[field], &format!("[{}]", items.join(","))).map(String::into_bytes)
}

fn output(DeniedCall { kind, id, name, notice }: &DeniedCall) -> Value {
    let output_kind = format!("{kind}_output");
    match kind.as_str() {
        "tool_use" => {
            json!({ "type": "tool_result", "tool_use_id": id, "content": notice, "is_error": true })
        }
        "function_step" => {
            json!({ "type": "function_result", "call_id": id, "name": name, "result": notice, "is_error": true })
        }
        "shell_call" => {
            let result =
                json!({ "stdout": "", "stderr": notice, "outcome": { "type": "exit", "exit_code": 1 } });
            json!({ "type": output_kind, "call_id": id, "output": [result] })
        }
        "apply_patch_call" => {
            json!({ "type": output_kind, "call_id": id, "status": "failed", "output": notice })
        }
        "computer_call" => {
            let screenshot = json!({ "type": "computer_screenshot", "image_url": BLANK_IMAGE });
            json!({ "type": output_kind, "call_id": id, "output": screenshot })
        }
        "tool_search_call" => {
            json!({ "type": "tool_search_output", "call_id": id, "execution": "client", "tools": [] })
        }
        _ => json!({ "type": output_kind, "call_id": id, "output": notice }),
    }
}
