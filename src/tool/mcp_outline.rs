//! The outline of JSON-RPC messages that cannot be parsed, such as one with `NaN` or one that is cut off. It says
//! who waits for an answer. Nothing is ever passed on because of it.

use std::ops::Range;

use serde_json::Value;

use super::mcp_server::MAX_BATCH;

/// Of a key, an id or a method. A longer one is not recognised.
const MAX_TOKEN: usize = 1024;

#[derive(Debug, Default, PartialEq)]
pub struct Outline {
    pub id: Option<Value>,
    pub method: Option<String>,
    /// Whether it has `result` or `error`.
    pub is_answer: bool,
    /// Where the value of `params.arguments` is in the text.
    pub arguments: Option<Range<usize>>,
}

pub fn of(text: &[u8]) -> Vec<Outline> {
    let mut outliner = Outliner::default();
    outliner.push(text);
    outliner.finish()
}

/// Follows only strings and brackets, so it needs no memory for what it skips.
#[derive(Default)]
pub struct Outliner {
    at: usize,
    depth: usize,
    is_batch: bool,
    is_in_string: bool,
    is_escaped: bool,
    /// The text since the last punctuation.
    token: Vec<u8>,
    /// That of the message's member which is being read.
    key: String,
    arguments_start: Option<usize>,
    message: Outline,
    found: Vec<Outline>,
}

impl Outliner {
    pub fn push(&mut self, text: &[u8]) {
        for &byte in text {
            self.at += 1;
            if self.is_in_string {
                self.is_in_string = self.is_escaped || byte != b'"';
                self.is_escaped = !self.is_escaped && byte == b'\\';
            } else if b"{}[]:,".contains(&byte) {
                self.punctuate(byte);
                self.token.clear();
                continue;
            } else {
                self.is_in_string = byte == b'"';
            }
            if self.token.len() < MAX_TOKEN {
                self.token.push(byte);
            }
        }
    }

    pub fn finish(mut self) -> Vec<Outline> {
        // The last member is not ended: an id that has lost digits would be another call's.
        self.end_message();
        self.found
    }

    fn punctuate(&mut self, byte: u8) {
        // 1 is directly inside a message.
        let level = self.depth.saturating_sub(usize::from(self.is_batch));
        match (byte, level) {
            (b'{' | b'[', _) => {
                self.is_batch |= self.depth == 0 && byte == b'[';
                self.depth += 1;
            }
            (b':', 1) => {
                self.key = self.string().unwrap_or_default();
                self.message.is_answer |= matches!(self.key.as_str(), "result" | "error");
            }
            (b':', 2) if self.key == "params" && self.string().is_some_and(|key| key == "arguments") => {
                self.arguments_start = Some(self.at);
            }
            (b':', _) => {}
            (_, 1) => self.end_member(),
            (_, 2) if let Some(start) = self.arguments_start.take() => {
                self.message.arguments = Some(start..self.at - 1)
            }
            _ => {}
        }
        if matches!(byte, b'}' | b']') {
            self.depth = self.depth.saturating_sub(1);
            if level == 1 {
                self.end_message();
            }
        }
    }

    fn string(&self) -> Option<String> {
        serde_json::from_slice(&self.token).ok()
    }

    fn end_member(&mut self) {
        match std::mem::take(&mut self.key).as_str() {
            "id" => self.message.id = serde_json::from_slice(&self.token).ok(),
            "method" => self.message.method = self.string(),
            _ => {}
        }
    }

    fn end_message(&mut self) {
        let message = std::mem::take(&mut self.message);
        if (message.is_answer || message.method.is_some()) && self.found.len() < MAX_BATCH {
            self.found.push(message);
        }
    }
}
