//! Bedrock's Converse API.

use serde_json::{Value, json};

use super::blocks::{Blocks, Part};
use super::string_mut;

pub struct Converse;

impl Blocks for Converse {
    const LISTS: &[&str] = &["/output/message/content"];
    const STOP_REASON: (&[&str], &str, &str) =
        (&["/stopReason", "/messageStop/stopReason"], "tool_use", "end_turn");

    fn part(event: &Value) -> Part<'_> {
        let index = |payload: &Value| payload["contentBlockIndex"].as_u64().unwrap_or_default();
        if let Some(start) = event.get("contentBlockStart") {
            Part::Start(index(start), &start["start"])
        } else if let Some(delta) = event.get("contentBlockDelta") {
            let piece = delta.pointer("/delta/toolUse/input");
            piece.map_or(Part::Delta(index(delta)), |piece| Part::Arguments(index(delta), piece))
        } else if let Some(stop) = event.get("contentBlockStop") {
            Part::Stop(index(stop))
        } else {
            event.get("messageStop").map_or(Part::Other, |_| Part::End)
        }
    }

    fn streamed_text(event: &mut Value) -> Vec<&mut String> {
        event.pointer_mut("/contentBlockDelta/delta").map(Self::block_text).unwrap_or_default()
    }

    fn block_text(block: &mut Value) -> Vec<&mut String> {
        string_mut(block.get_mut("text")).into_iter().collect()
    }

    fn call(block: &Value) -> Option<(&Value, &Value)> {
        let call =
            block.get("toolUse").filter(|call| call.is_object() && call["type"] != "server_tool_use")?;
        Some((&call["name"], &call["input"]))
    }

    fn text_block(text: &str) -> Value {
        json!({ "text": text })
    }

    /// A text block has no start event.
    fn text_events(index: u64, text: &str) -> Vec<Value> {
        vec![
            json!({ "contentBlockDelta": { "contentBlockIndex": index, "delta": { "text": text } } }),
            json!({ "contentBlockStop": { "contentBlockIndex": index } }),
        ]
    }
}
