//! Gemini's Interactions API, whose blocks are called steps.

use serde_json::{Value, json};

use super::blocks::{Blocks, Part};
use super::{items_mut, string_mut};

pub struct Interactions;

impl Blocks for Interactions {
    const LISTS: &[&str] = &["/steps", "/interaction/steps", "/outputs", "/interaction/outputs"];
    const STOP_REASON: (&[&str], &str, &str) =
        (&["/status", "/interaction/status"], "requires_action", "completed");
    const CALL_KIND: &str = "function_step";

    fn part(event: &Value) -> Part<'_> {
        let (index, delta) = (event["index"].as_u64().unwrap_or_default(), &event["delta"]);
        match event["event_type"].as_str().unwrap_or_default() {
            "step.start" => Part::Start(index, &event["step"]),
            // An earlier revision of the API sent whole calls as deltas. They belong to no step, and are refused.
            _ if delta["type"] == "arguments_delta" || delta["type"] == "function_call" => {
                Part::Arguments(index, &delta["arguments"])
            }
            "step.delta" => Part::Delta(index),
            "step.stop" => Part::Stop(index),
            "interaction.completed" => Part::End,
            _ => Part::Other,
        }
    }

    fn streamed_text(event: &mut Value) -> Vec<&mut String> {
        let key = if event["event_type"] == "step.start" { "step" } else { "delta" };
        event.get_mut(key).map(Self::block_text).unwrap_or_default()
    }

    fn block_text(step: &mut Value) -> Vec<&mut String> {
        match step["type"].as_str() {
            Some("model_output") => items_mut(step.get_mut("content")).flat_map(Self::block_text).collect(),
            Some("text") => string_mut(step.get_mut("text")).into_iter().collect(),
            _ => Vec::new(),
        }
    }

    fn call(step: &Value) -> Option<(&Value, &Value)> {
        (step["type"] == "function_call").then(|| (&step["name"], &step["arguments"]))
    }

    fn text_block(text: &str) -> Value {
        json!({ "type": "model_output", "content": [{ "type": "text", "text": text }] })
    }

    fn text_events(index: u64, text: &str) -> Vec<Value> {
        vec![
            json!({ "event_type": "step.start", "index": index, "step": { "type": "model_output" } }),
            json!({ "event_type": "step.delta", "index": index, "delta": { "type": "text", "text": text } }),
            json!({ "event_type": "step.stop", "index": index }),
        ]
    }

    fn is_unfinished(reply: &Value) -> bool {
        matches!(reply.get("interaction").unwrap_or(reply)["status"].as_str(), Some("queued" | "in_progress"))
    }
}
