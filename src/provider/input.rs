//! The most input tokens that a request can be billed for.

use serde_json::value::RawValue;

use super::call::ModelCall;
use super::json::Object;
use super::pieces::{each_block, each_piece};
use super::tokenizer::Tokenizer;

/// More than fits in a context window. The rest of a request counts a token a byte.
const MAX_TOKENIZED_BYTES: usize = 8 << 20;
/// Members whose string the model reads as it is. Schemas and arguments are rewritten first, and keep their bytes.
const TEXT_KEYS: &[&str] = &["text", "output"];

/// The most that one image is billed, by the start of the model's name. The first match applies.
const IMAGE_TOKENS: &[(&str, u64)] = &[
    // Eight tiles are 48,169 tokens.
    ("gpt-4o-mini", 50_000),
    // Eight tiles are 1,445 tokens, and 1,536 patches at most 3,779.
    ("gpt-4", 4000),
    ("o1", 4000),
    ("o3", 4000),
    ("o4", 4000),
    // Above 30,000 patches of 1.2 tokens an image is rejected.
    ("gpt-", 36_000),
    // A larger image is scaled down to 4,784 tokens.
    ("claude", 5000),
    // From Gemini 3, the highest resolution is 2,240 tokens. Before, 25 tiles of 258 cover the largest image.
    ("gemini-3", 2500),
    ("gemini", 6500),
];

#[derive(Clone, Copy, Debug)]
pub(super) struct InputBound {
    pub tokens: u64,
    /// The call has media or stored context, which `tokens` leaves out.
    pub is_opaque: bool,
    pub has_new_images: bool,
}

impl ModelCall {
    pub(super) fn input_bound(&self) -> InputBound {
        let (demand, covered) = (&self.demand, &self.demand.covered);
        let new = demand.extras.beyond(covered.extras);
        // The image at an address can change, so it is never covered.
        let images = new.inline_images.saturating_add(demand.linked_images);
        let image_tokens = self.image_tokens();
        // Other servers fetch whatever is at the address, which may be a video.
        let checks_links = matches!(self.route.provider(), Some("openai" | "azure" | "anthropic"));
        let is_unknown =
            (images > 0 && image_tokens.is_none()) || (demand.linked_images > 0 && !checks_links);
        let parts = [
            covered.tokens,
            // No tokenizer makes more than one token of a byte.
            (self.original.len() as u64).saturating_sub(covered.bytes).saturating_sub(new.image_bytes),
            self.route.dialect().prompt_overhead,
            new.added_tokens(demand.largest_tool_bytes),
            if covered.has_settings { demand.deferred_tool_bytes } else { 0 },
            images.saturating_mul(image_tokens.unwrap_or(0)),
        ];
        InputBound {
            tokens: parts.into_iter().fold(0, u64::saturating_add),
            is_opaque: demand.opaque_input || demand.continues.is_some() || is_unknown,
            has_new_images: images > 0,
        }
    }

    pub(super) fn image_tokens(&self) -> Option<u64> {
        // Routers and Bedrock put the vendor before the name.
        let model = self.model().to_ascii_lowercase();
        let name = model.rsplit('/').next().unwrap_or_default().trim_start_matches("ft:");
        let name =
            name.split_once("anthropic.").or(name.split_once("openai.")).map_or(name, |(_, name)| name);
        let of_family = IMAGE_TOKENS.iter().find(|(family, _)| name.starts_with(family));
        // At OpenAI, a model of no known family is given the dearest image there is.
        let dearest = || IMAGE_TOKENS.iter().max_by_key(|(_, tokens)| tokens);
        let is_openais = matches!(self.route.provider(), Some("openai" | "azure"));
        of_family.or_else(|| dearest().filter(|_| is_openais)).map(|(_, tokens)| *tokens)
    }

    pub fn has_tokenizer(&self) -> bool {
        Tokenizer::of(self.model()).is_some() && !self.input_bound().is_opaque
    }

    /// The input bound with the new text counted by the model's tokenizer. Slow, and it may load that first.
    pub fn tokenize(&self) -> Option<u64> {
        let (bound, covered) = (self.input_bound(), &self.demand.covered);
        let tokenizer = Tokenizer::of(self.model()).filter(|_| !bound.is_opaque)?;
        let body = Object::parse(&self.original).ok()?;
        let mut counter = Counter { tokenizer, bytes: 0, tokens: 0 };
        if let Some(instructions) = body.get("instructions").ok()?.filter(|_| !covered.has_settings) {
            counter.add_string(instructions.get());
        }
        let mut pieces = 0;
        each_piece(self.route.format(), &body, |piece| {
            pieces += 1;
            if pieces > covered.pieces {
                piece.members.iter().for_each(|(key, value)| counter.add_member(key, value));
            }
        })
        .ok()?;
        let tokens = counter.tokens + counter.tokens / 20;
        Some(bound.tokens.saturating_sub((counter.bytes as u64).saturating_sub(tokens)))
    }
}

/// The tokens in those bytes of a body that it has been given.
struct Counter {
    tokenizer: Tokenizer,
    bytes: usize,
    tokens: u64,
}

impl Counter {
    fn add_member(&mut self, key: &str, json: &str) {
        if key == "output" && json.starts_with('[') {
            let Ok(blocks) = serde_json::from_str::<&RawValue>(json) else { return };
            let _unreadable = each_block(blocks, |block| {
                let texts = block.members.iter().filter(|(key, _)| *key == "text");
                texts.for_each(|(_, text)| self.add_string(text));
                Ok(())
            });
        } else if TEXT_KEYS.contains(&key) {
            self.add_string(json);
        }
    }

    fn add_string(&mut self, json: &str) {
        if self.bytes + json.len() <= MAX_TOKENIZED_BYTES
            && let Ok(text) = serde_json::from_str::<String>(json)
        {
            // The quotes are left to count as bytes, for the tokens that frame a text.
            self.bytes += json.len().saturating_sub(2);
            self.tokens += self.tokenizer.most_tokens(&text);
        }
    }
}
