//! The sizes of a WebSocket's latest responses. Without them, each call that continues one would have to
//! reserve the model's whole context window.

use std::collections::VecDeque;

use crate::provider::{ModelCall, Outcome, Quote};

const MAX_REMEMBERED: usize = 64;

#[derive(Default)]
pub struct History(VecDeque<Response>);

struct Response {
    id: String,
    /// Another model may make more tokens of the same text.
    model: String,
    tokens: u64,
}

impl History {
    pub fn remember(&mut self, model: &str, quote: &Quote, outcome: &Outcome) {
        let tokens = outcome.usage.as_ref().and_then(|usage| quote.history_tokens(usage));
        if let Some((id, tokens)) = outcome.id.clone().zip(tokens) {
            self.0.push_front(Response { id, model: model.to_owned(), tokens });
            self.0.truncate(MAX_REMEMBERED);
        }
    }

    pub fn bound(&self, call: &mut ModelCall) {
        let is_continued = |old: &&Response| call.continues() == Some(&old.id) && call.model() == old.model;
        if let Some(response) = self.0.iter().find(is_continued) {
            call.bound_history(response.tokens);
        }
    }
}
