//! Bedrock's Invoke with a vendor's own body. Those that call tools copy either Chat or Converse.

use serde_json::Value;

use super::chat::Chat;
use super::converse::Converse;
use super::framing::Event;
use super::open::Open;
use super::review::Review;
use super::{ReplyFormat, Unreadable, items};

pub struct Invoke;

impl ReplyFormat for Invoke {
    fn watch(&self, event: &mut Value, open: &mut Open) {
        Chat.watch(event, open);
        Converse.watch(event, open);
    }

    fn rewrite(&self, span: &mut Vec<Event>, review: &mut Review<'_>) -> Result<(), Unreadable> {
        // Cohere's own format.
        let has_calls = |holder: &Value| items(&holder["tool_calls"]).next().is_some();
        if span.iter().any(|event| has_calls(&event.json) || event.json["tool_call_delta"].is_object()) {
            return Err("this vendor's tool calls can be read only through the Converse API".into());
        }
        Chat.rewrite(span, review)?;
        Converse.rewrite(span, review)
    }
}
