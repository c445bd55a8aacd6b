//! Anthropic's Messages API.

use serde_json::{Value, json};

use super::blocks::{Blocks, Part};
use super::{string_mut, word};

pub struct Messages;

impl Blocks for Messages {
    const LISTS: &[&str] = &["/content", "/message/content"];
    const STOP_REASON: (&[&str], &str, &str) =
        (&["/stop_reason", "/delta/stop_reason", "/message/stop_reason"], "tool_use", "end_turn");

    fn part(event: &Value) -> Part<'_> {
        let index = event["index"].as_u64().unwrap_or_default();
        match event["type"].as_str().unwrap_or_default() {
            "content_block_start" => Part::Start(index, &event["content_block"]),
            "content_block_delta" => match event["delta"].get("partial_json") {
                Some(piece) => Part::Arguments(index, piece),
                None => Part::Delta(index),
            },
            "content_block_stop" => Part::Stop(index),
            "message_delta" | "message_stop" => Part::End,
            _ => Part::Other,
        }
    }

    fn streamed_text(event: &mut Value) -> Vec<&mut String> {
        let key = if event["type"] == "content_block_start" { "content_block" } else { "delta" };
        event.get_mut(key).map(Self::block_text).unwrap_or_default()
    }

    fn block_text(block: &mut Value) -> Vec<&mut String> {
        string_mut(block.get_mut("text")).into_iter().collect()
    }

    fn call(block: &Value) -> Option<(&Value, &Value)> {
        (block["type"] == "tool_use").then(|| (&block["name"], &block["input"]))
    }

    fn toolset(block: &Value) -> Option<&str> {
        word(&block["toolset_name"])
    }

    fn text_block(text: &str) -> Value {
        json!({ "type": "text", "text": text })
    }

    fn text_events(index: u64, text: &str) -> Vec<Value> {
        let delta = json!({ "type": "text_delta", "text": text });
        vec![
            json!({ "type": "content_block_start", "index": index, "content_block": Self::text_block("") }),
            json!({ "type": "content_block_delta", "index": index, "delta": delta }),
            json!({ "type": "content_block_stop", "index": index }),
        ]
    }
}
