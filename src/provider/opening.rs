//! Tells a call that the provider rejected inside a stream from one that broke off midway. Both have status 200 and no
//! usage, but only the second may be billed.

use super::json::Object;

/// Errors that a provider gives instead of starting work.
const REJECTIONS: &[&str] = &[
    "context_length_exceeded",
    "insufficient_quota",
    "invalid_request_error",
    "overloaded_error",
    "rate_limit_error",
    "rate_limit_exceeded",
    "server_is_overloaded",
];

/// What the first events of a reply say about whether work has started.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Opening {
    #[default]
    Nothing,
    Rejected,
    /// Any event that is not known to be idle may stand for billed work, whatever error follows.
    Begun,
}

impl Opening {
    pub fn read(&mut self, event: &[u8]) {
        if *self == Self::Begun || matches!(event.trim_ascii(), b"" | b"[DONE]") {
            return;
        }
        let event = Object::parse(event).unwrap_or_default();
        let response = event.object("response").unwrap_or_default();
        if response.tree("output").as_array().is_some_and(|output| !output.is_empty()) {
            *self = Self::Begun;
            return;
        }
        let error = match event.text("type").as_deref() {
            Some("ping" | "response.created" | "response.queued" | "response.in_progress") => return,
            Some("response.failed") => response.object("error"),
            Some("error") if event.has("error") == Ok(false) => Ok(event),
            _ => event.object("error"),
        };
        let error = error.unwrap_or_default();
        let is_known = |field| error.text(field).is_some_and(|name| REJECTIONS.contains(&name.as_str()));
        *self = if is_known("code") || is_known("type") { Self::Rejected } else { Self::Begun };
    }
}
