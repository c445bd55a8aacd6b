//! Judging the tools of a realtime session: the calls that its model makes, and those that the provider is asked to run.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::Message;

use super::context::ReplyContext;
use super::tap::Tap;
use super::verdict;
use crate::base::crypto::{Hash, hash};
use crate::base::json::{items, parse_lenient, parse_unambiguous};
use crate::base::refusal::{Reason, Refusal};
use crate::base::target::Target;
use crate::proxy::state::held_replies::unreadable;
use crate::tool::call::{ToolCall, ToolSource};
use crate::tool::provider;
use crate::tool::reply::CallOutcome;

/// For one event with a call, and for all the pieces that wait for the end of their calls.
const MAX_BYTES: usize = 4 << 20;
/// A call is repeated in several events, and is judged once while it is among this many.
pub(super) const MAX_VERDICTS: usize = 1024;

/// Returns once the provider may have this event of the client's.
pub async fn admit(tools: &ReplyContext, event: &[u8]) -> Result<(), Refusal> {
    let found =
        tools.compute(event.len(), || provider::find_in_session(&tools.target.authority(), event)).await;
    let cannot_judge = |why| Reason::BadRequest.because(format!("This event cannot be judged: {why}."));
    for tool in found.map_err(|why| tools.note(cannot_judge(why)))? {
        tools.pass(tool).await?;
    }
    Ok(())
}

#[derive(Default)]
pub struct SessionReplies {
    /// The events of calls that are still being written, by `call_id`.
    pieces: HashMap<String, Vec<Message>>,
    held_bytes: usize,
    verdicts: VecDeque<(Hash, CallOutcome)>,
    /// For the calls that no rule looks at.
    tap: Option<Box<Tap>>,
}

impl SessionReplies {
    /// The messages that the client may have now. After an error the socket must close.
    pub async fn pass(&mut self, tools: &ReplyContext, message: Message) -> Result<Vec<Message>, Refusal> {
        let data = message.clone().into_data();
        if memchr::memmem::find(&data, b"function_call").is_none() {
            return Ok(vec![message]);
        } else if !tools.watches_replies() {
            if let Some(request) = tools.for_tap() {
                self.tap.get_or_insert_with(|| Tap::for_realtime(request).into()).push(&data);
            }
            return Ok(vec![message]);
        }
        if self.held_bytes + data.len() > MAX_BYTES {
            return Err(tools.note(unreadable(&"its tool calls are too large".into())));
        }
        let parsed = tools.compute(data.len(), || parse_lenient(&data)).await;
        let mut event = parsed.map_err(|_| tools.note(unreadable(&"an event is not JSON".into())))?;
        let kind = text(&event, "type").to_owned();
        let is_arguments = kind.starts_with("response.function_call_arguments.");

        let call = if is_arguments { &event } else { &event["item"] };
        let is_whole = match is_arguments {
            true => kind.ends_with(".done") && call["name"].is_string(),
            false => kind.ends_with(".done") || !text(call, "arguments").is_empty(),
        };
        if (is_arguments || is_call(call)) && !is_whole {
            self.held_bytes += data.len();
            self.pieces.entry(text(call, "call_id").to_owned()).or_default().push(message);
            return Ok(Vec::new());
        }
        let (mut passed, mut is_changed) = (Vec::new(), false);
        if is_arguments {
            let is_allowed = self.decide(tools, &event, &mut passed).await?.is_none();
            passed.extend(is_allowed.then_some(message));
            return Ok(passed);
        }
        let items = match event.get("item").is_some() {
            true => event.get_mut("item").map(std::slice::from_mut),
            false => {
                event.pointer_mut("/response/output").and_then(Value::as_array_mut).map(Vec::as_mut_slice)
            }
        };
        for item in items.unwrap_or_default() {
            if is_call(item)
                && let Some(notice) = self.decide(tools, item, &mut passed).await?
            {
                (*item, is_changed) = (in_place_of(item, &notice), true);
            }
        }
        passed.push(if is_changed { Message::text(event.to_string()) } else { message });
        Ok(passed)
    }

    /// The notice if the call is denied. Otherwise its pieces are added to `passed`.
    async fn decide(
        &mut self,
        tools: &ReplyContext,
        call: &Value,
        passed: &mut Vec<Message>,
    ) -> Result<Option<String>, Refusal> {
        let (id, key) = (text(call, "call_id"), key_of(call));
        let known = self.verdicts.iter().find(|(other, _)| *other == key).map(|(_, known)| known.clone());
        let outcome = match known {
            Some(outcome) => outcome,
            None => {
                let (outcome, _) = verdict(tools, as_tool_call(call, &tools.target), || false).await?;
                self.verdicts.truncate(MAX_VERDICTS - 1);
                self.verdicts.push_front((key, outcome.clone()));
                outcome
            }
        };
        let pieces = self.pieces.remove(id).unwrap_or_default();
        self.held_bytes -= pieces.iter().map(Message::len).sum::<usize>();
        match outcome {
            CallOutcome::Allow => passed.extend(pieces),
            CallOutcome::Deny(notice) => return Ok(Some(notice)),
        }
        Ok(None)
    }
}

/// The calls that a server's event has whole, each with what tells a copy of it in another event.
pub(super) fn whole_calls(event: &[u8], server: &Target) -> Vec<(Hash, ToolCall)> {
    let event = parse_lenient(event).unwrap_or_default();
    let calls = match text(&event, "type") {
        "response.function_call_arguments.done" if event["name"].is_string() => vec![&event],
        "response.output_item.done" => {
            Vec::from_iter([&event["item"]].into_iter().filter(|item| is_call(item)))
        }
        "response.done" => items(&event["response"]["output"]).filter(|item| is_call(item)).collect(),
        _ => Vec::new(),
    };
    calls.into_iter().take(MAX_VERDICTS).map(|call| (key_of(call), as_tool_call(call, server))).collect()
}

fn key_of(call: &Value) -> Hash {
    hash(["call_id", "name", "arguments"].map(|key| text(call, key).as_bytes()))
}

fn as_tool_call(call: &Value, server: &Target) -> ToolCall {
    let arguments = text(call, "arguments");
    let args = match arguments.trim() {
        "" => json!({}),
        written => parse_unambiguous(written.as_bytes()).unwrap_or_else(|_| arguments.into()),
    };
    ToolCall::new(text(call, "name"), ToolSource::Model, server.authority(), args)
}

fn text<'a>(object: &'a Value, key: &str) -> &'a str {
    object[key].as_str().unwrap_or_default()
}

fn is_call(item: &Value) -> bool {
    item["type"] == "function_call"
}

fn in_place_of(call: &Value, notice: &str) -> Value {
    json!({
        "id": call["id"], "object": "realtime.item", "type": "message", "role": "assistant", "status": "completed",
        "content": [{ "type": "output_text", "text": notice }],
    })
}
