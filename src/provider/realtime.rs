//! OpenAI's Realtime API over a WebSocket. The server starts responses by itself when it hears a pause, so there is
//! no request to reserve for. The whole session is one call with no bound, whose cost is added up as it is reported.

use bytes::Bytes;
use http::HeaderMap;
use serde_json::Value;

use super::call::ModelCall;
use super::endpoint::Route;
use super::json::Object;
use super::price::Quote;
use super::usage::{Tokens, Usage};
use crate::base::money::Money;

/// What a second of transcribed audio is counted as. The session's own model hears fewer.
const TOKENS_PER_SECOND: f64 = 20.0;

impl ModelCall {
    /// `query` is that of the handshake.
    pub fn of_session(route: &Route, query: &str) -> Result<Self, String> {
        let fields = form_urlencoded::parse(query.as_bytes());
        let mut models = fields.filter(|(name, _)| name == "model" || name == "deployment");
        let (Some((_, model)), None) = (models.next(), models.next()) else {
            return Err("the URL of a realtime session must name one `model`".into());
        };
        let named = serde_json::json!({ "model": model }).to_string();
        let mut call = Self::parse(route, &HeaderMap::new(), named.into())?;
        call.original = Bytes::new();
        Ok(call)
    }
}

/// What the server has reported so far.
#[derive(Debug, Default)]
pub struct Session {
    pub usage: Usage,
    pub cost: Money,
    /// Responses that have begun, and whose usage has not come.
    unreported: u64,
    /// Responses that the client has asked for, and that have not begun.
    requested: u64,
    dearest_response: Money,
}

impl Session {
    pub fn read(&mut self, quote: &Quote, event: &[u8]) {
        let Ok(event) = Object::parse(event) else { return };
        let usage = match event.text("type").as_deref() {
            Some("response.created") => {
                self.unreported = self.unreported.saturating_add(1);
                self.requested = self.requested.saturating_sub(1);
                return;
            }
            Some("response.done") => {
                let usage = event.object("response").unwrap_or_default().tree("usage");
                self.unreported = self.unreported.saturating_sub(usage.is_object().into());
                usage
            }
            Some("error") if event.tree("error")["code"] == "conversation_already_has_active_response" => {
                self.requested = self.requested.saturating_sub(1);
                return;
            }
            // Another model transcribes, at lower rates than the session's, which are used for it.
            Some("conversation.item.input_audio_transcription.completed") => event.tree("usage"),
            _ => return,
        };
        let tokens = tokens(&usage);
        let cost = quote.cost(&Usage { tokens, ..Usage::default() });
        (self.cost, self.dearest_response) = (self.cost + cost, self.dearest_response.max(cost));
        self.usage.tokens = self.usage.tokens.plus(tokens);
    }

    /// An event of the client's. One that cannot be read may ask for a response too.
    pub fn read_sent(&mut self, event: &[u8]) {
        let kind = Object::parse(event).ok().and_then(|event| event.text("type"));
        let asks = kind.is_none_or(|kind| kind.trim().eq_ignore_ascii_case("response.create"));
        self.requested = self.requested.saturating_add(asks.into());
    }

    pub fn is_fully_reported(&self) -> bool {
        self.unreported == 0 && self.requested == 0
    }

    /// With each response that is still open counted as the dearest so far.
    pub fn estimated_cost(&self) -> Money {
        let open = i64::try_from(self.unreported.saturating_add(self.requested)).unwrap_or(i64::MAX);
        self.cost + Money::from_nanos(self.dearest_response.nanos().saturating_mul(open))
    }
}

fn tokens(usage: &Value) -> Tokens {
    let count = |path| usage.pointer(path).and_then(Value::as_u64).unwrap_or(0);
    if let Some(seconds) = usage["seconds"].as_f64() {
        return Tokens { audio_input: (seconds * TOKENS_PER_SECOND).ceil() as u64, ..Tokens::default() };
    }
    let audio_cache_read = count("/input_token_details/cached_tokens_details/audio_tokens");
    let cached_images = count("/input_token_details/cached_tokens_details/image_tokens");
    let classes = Tokens {
        cache_read: count("/input_token_details/cached_tokens").saturating_sub(audio_cache_read),
        audio_cache_read,
        audio_input: count("/input_token_details/audio_tokens").saturating_sub(audio_cache_read),
        image_input: count("/input_token_details/image_tokens").saturating_sub(cached_images),
        audio_output: count("/output_token_details/audio_tokens"),
        ..Tokens::default()
    };
    classes.with_totals(count("/input_tokens"), count("/output_tokens"))
}
