//! What a stream that ends in an error can have cost. It has status 200, and no final usage.

use super::json::Object;
use super::usage::Usage;

/// Errors that a provider gives instead of starting work.
#[rustfmt::skip]
const REJECTIONS: &[&str] = &[
    "context_length_exceeded", "insufficient_quota", "invalid_request_error", "overloaded_error",
    "rate_limit_error", "rate_limit_exceeded", "server_is_overloaded",
    // Google
    "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "UNAVAILABLE",
    // Bedrock
    "serviceUnavailableException", "throttlingException", "validationException",
];
/// Errors about output that was written and then withheld. An agent can bring these about.
const WITHHELD_OUTPUT: &[&str] = &["content_filter", "json_validate_failed", "tool_use_failed"];
/// Events that come before any output.
#[rustfmt::skip]
const IDLE_EVENTS: &[&str] = &[
    "ping", "keepalive", "message_start", "response.created", "response.queued", "response.in_progress",
    "codex.rate_limits", "interaction.created", "interaction.status_update",
];

#[derive(Clone, Debug, PartialEq)]
pub struct Failure {
    /// The provider turned the call away before it started work.
    pub was_rejected: bool,
    /// The usage that had been reported by then.
    pub reported: Option<Usage>,
    /// The most output tokens beyond that. None if there is no telling, short of the call's limit.
    pub unreported_output: Option<u64>,
}

impl Failure {
    pub(super) fn fully_reported(self) -> Self {
        Self { unreported_output: Some(0), ..self }
    }

    pub fn is_exact(&self) -> bool {
        self.was_rejected || (self.reported.is_some() && self.unreported_output == Some(0))
    }
}

/// Follows the events of one reply.
#[derive(Clone, Copy, Debug, Default)]
pub struct StreamWatch {
    /// Of the events that carried output, which holds no more tokens than that.
    output_bytes: u64,
    /// Some output may not have been sent, such as reasoning.
    has_unseen_output: bool,
    /// Anthropic sends all of a block's thinking or arguments only by the block's end.
    is_in_buffered_block: bool,
    /// Whether the last event was an error, and if so whether it is one of [`REJECTIONS`].
    error: Option<bool>,
}

impl StreamWatch {
    pub fn read(&mut self, event: &[u8]) {
        match Object::parse(event) {
            Ok(object) => self.read_object(&object, event.len()),
            Err(_) => self.read_unknown(),
        }
    }

    pub(super) fn read_object(&mut self, event: &Object<'_>, bytes: usize) {
        let kind = event.text("type").or_else(|| event.text("event_type"));
        let inner = |name| event.object(name).unwrap_or_default();
        let response = inner("response");
        self.has_unseen_output |= response.has("output") != Ok(false) && self.output_bytes == 0;
        match kind.as_deref() {
            Some(kind) if IDLE_EVENTS.contains(&kind) => return,
            Some("response.failed") => return self.read_error(&response.object("error").unwrap_or_default()),
            Some("error") | None if event.has("error") == Ok(true) => {
                return self.read_error(&inner("error"));
            }
            Some("error") => return self.read_error(event),
            None if is_empty_chunk(event) => return,
            Some("content_block_start") => {
                self.is_in_buffered_block = inner("content_block").text("type").as_deref() != Some("text");
            }
            Some("content_block_stop") => self.is_in_buffered_block = false,
            Some("response.output_item.added" | "response.output_item.done") => {
                self.has_unseen_output |= inner("item").text("type").as_deref() != Some("message");
            }
            Some("content_block_delta" | "response.content_part.added" | "response.output_text.delta") => {}
            _ => self.has_unseen_output = true,
        }
        (self.output_bytes, self.error) = (self.output_bytes.saturating_add(bytes as u64), None);
    }

    /// Any event that is not understood may stand for billed work.
    pub(super) fn read_unknown(&mut self) {
        (self.has_unseen_output, self.error) = (true, None);
    }

    pub(super) fn read_exception(&mut self, name: &str) {
        self.error = Some(REJECTIONS.contains(&name));
    }

    fn read_error(&mut self, error: &Object<'_>) {
        let is_one_of = |names: &[&str]| {
            ["code", "type", "status"]
                .iter()
                .filter_map(|key| error.text(key))
                .any(|name| names.contains(&name.as_str()))
        };
        self.has_unseen_output |= is_one_of(WITHHELD_OUTPUT);
        self.error = Some(is_one_of(REJECTIONS) || error.count("code") == Ok(Some(429)));
    }

    /// None unless the stream ended in an error.
    pub fn failure(&self, reported: Option<Usage>) -> Option<Failure> {
        let is_all_seen = !self.has_unseen_output && !self.is_in_buffered_block;
        let unreported_output = is_all_seen.then_some(self.output_bytes);
        let was_rejected = self.error? && reported.is_none() && unreported_output == Some(0);
        Some(Failure { was_rejected, reported, unreported_output })
    }
}

/// A Chat chunk that only names the role, or that has no choices.
fn is_empty_chunk(event: &Object<'_>) -> bool {
    let has_nothing = |choice: &Object<'_>| {
        let delta = choice.object("delta")?;
        let is_empty = delta.members().all(|(key, value)| key == "role" || value.get() == "\"\"");
        if is_empty && choice.has("delta")? && !choice.has("finish_reason")? {
            Ok(())
        } else {
            Err(String::new())
        }
    };
    event.get("choices").is_ok_and(|choices| choices.is_some()) && event.each("choices", has_nothing).is_ok()
}
