//! Splits a request's conversation into pieces that stay the same from one turn to the next.
//!
//! A message is one piece, followed by one for each block of its content. Agents move their cache marks and
//! switch between a string and a lone text block as they go, so neither changes a piece.

use serde_json::value::RawValue;

use super::format::Format;
use super::json::{Object, Parsed, each_item};
use crate::base::crypto::{Hash, hash};

/// Beyond this a conversation is bounded by its bytes alone.
const MAX_PIECES: usize = 50_000;
const CACHE_MARKS: &[&str] = &["cache_control", "prompt_cache_breakpoint"];
const REASONING_TYPES: &[&str] = &["\"thinking\"", "\"redacted_thinking\"", "\"reasoning\"", "\"thought\""];
#[rustfmt::skip]
const REASONING_KEYS: &[&str] = &[
    "reasoning", "reasoning_content", "reasoning_details", "reasoningContent",
    "thought", "thoughtSignature", "thought_signature",
];

pub struct Piece<'a> {
    /// Keys and their JSON values.
    pub members: Vec<(&'a str, &'a str)>,
    /// How much of the body it takes up.
    pub bytes: u64,
    is_block: bool,
}

impl<'a> Piece<'a> {
    /// Identifies this piece and, through `before`, all that precedes it.
    pub fn hash(&self, before: &Hash) -> Hash {
        let members = self.members.iter().flat_map(|(key, value)| [key.as_bytes(), value.as_bytes()]);
        hash([before.as_slice(), &[u8::from(self.is_block)]].into_iter().chain(members))
    }

    pub fn is_text(&self) -> bool {
        matches!(self.members[..], [("type", "\"text\""), ("text", _)])
    }

    pub fn is_reasoning(&self) -> bool {
        let shows = |(key, value): &(&str, &str)| {
            REASONING_KEYS.contains(key) || (*key == "type" && REASONING_TYPES.contains(value))
        };
        self.members.iter().any(shows)
    }

    pub fn is_message(&self) -> bool {
        !self.is_block
    }

    fn of_object(object: &'a Object<'_>, bytes: usize, content_key: Option<&str>) -> Self {
        let members =
            object.members().filter(|(key, _)| !CACHE_MARKS.contains(key) && Some(*key) != content_key);
        let members = members.map(|(key, value)| (key, value.get())).collect();
        Self { members, bytes: bytes as u64, is_block: content_key.is_none() }
    }

    fn of_value(value: &'a RawValue, is_block: bool) -> Self {
        let members = vec![("type", "\"text\""), ("text", value.get())];
        Self { members, bytes: value.get().len() as u64, is_block }
    }
}

/// The field that holds the conversation, and the one that holds each message's content.
pub fn fields(format: Format) -> Option<(&'static str, &'static str)> {
    match format {
        Format::Chat | Format::Messages | Format::Converse => Some(("messages", "content")),
        Format::Responses | Format::Interactions | Format::Embeddings => Some(("input", "content")),
        Format::GenerateContent => Some(("contents", "parts")),
        _ => None,
    }
}

pub fn each_piece(format: Format, body: &Object<'_>, mut visit: impl FnMut(&Piece<'_>)) -> Parsed<()> {
    let (list, content_key) = fields(format).ok_or("the format has no conversation")?;
    let Some(list) = body.get(list)? else { return Ok(()) };
    let mut count = 0;
    let mut visit = |piece: &Piece<'_>| {
        count += 1;
        visit(piece);
        if count > MAX_PIECES { Err("the conversation has too many pieces".to_owned()) } else { Ok(()) }
    };
    each_item(list, |raw| {
        if !raw.get().starts_with('{') {
            return visit(&Piece::of_value(raw, false));
        }
        let message = Object::of(raw)?;
        let content = message.get(content_key)?;
        let bytes = raw.get().len() - content.map_or(0, |content| content.get().len());
        visit(&Piece::of_object(&message, bytes, Some(content_key)))?;
        content.map_or(Ok(()), |content| each_block(content, &mut visit))
    })
}

pub fn each_block(content: &RawValue, mut visit: impl FnMut(&Piece<'_>) -> Parsed<()>) -> Parsed<()> {
    each_item(content, |raw| match raw.get().starts_with('{') {
        true => visit(&Piece::of_object(&Object::of(raw)?, raw.get().len(), None)),
        false => visit(&Piece::of_value(raw, true)),
    })
}
