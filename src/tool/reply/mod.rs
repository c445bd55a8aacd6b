//! The tool calls in a model's reply: finds them, keeps each back until it has a verdict, and puts a notice
//! in the place of a denied one.
//!
//! A reply is a series of events, and a plain reply is a series of one. Events are released in spans. A span
//! ends at the first event after which no call is half written, so most spans are a single piece of text.

mod blocks;
mod chat;
mod converse;
mod framing;
mod gemini;
mod interactions;
mod invoke;
mod messages;
mod ollama;
mod open;
mod responses;
mod review;
mod search;
#[cfg(test)]
mod tests;
mod text;

use std::sync::Arc;

use bytes::Bytes;
use serde_json::Value;

use self::framing::{Event, Framing};
use self::open::Open;
pub use self::review::{CallKey, CallOutcome, Found};
use self::review::{CallOutcomes, Review, Tallies};
pub use self::search::{CallSearch, Searched, may_have_call};
use crate::base::json::{items, size_in_memory};
use crate::base::text::byte_size;
use crate::config::tool_server::ReplyTool;
use crate::provider::{Denied, Format};

/// For all of a reply, which may carry images.
const MAX_REPLY_BYTES: usize = 64 << 20;
/// For the parsed events of a span, which can take hundreds of times their bytes. About two million JSON values.
const MAX_SPAN_MEMORY: usize = 1 << 30;

/// Completes "Tollgate cannot judge the tool calls in the reply: …".
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct Unreadable(pub String);

impl From<&str> for Unreadable {
    fn from(why: &str) -> Self {
        Self(why.to_owned())
    }
}

/// Where a reply or its first event has an id by which the provider may store it.
const STORED_IDS: [&str; 6] = [
    "/id",
    "/conversation/id",
    "/response/id",
    "/response/conversation/id",
    "/message/id",
    "/interaction/id",
];

const UNFINISHED: &str = "it ends in the middle of a tool call";

/// One API's way of writing calls and text.
trait ReplyFormat: Sync {
    /// Notes what this event of a stream begins and ends. The event is `mut` only to share accessors.
    fn watch(&self, event: &mut Value, open: &mut Open);

    /// Shows each call in the span to `review`, and replaces those that it denies. One function does both,
    /// so that nothing can be released that was not found.
    fn rewrite(&self, span: &mut Vec<Event>, review: &mut Review<'_>) -> Result<(), Unreadable>;
}

/// What to do next with a reply.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// Push more of it, or end it.
    Read,
    /// Decide each of these.
    Judge(Vec<Found>),
    /// Pass these on. On a WebSocket, each is a message.
    Send(Vec<Bytes>),
    Done,
}

pub struct ReplyFilter {
    format: Format,
    wire: &'static dyn ReplyFormat,
    framing: Framing,
    open: Open,
    span: Vec<Event>,
    span_memory: usize,
    span_is_whole: bool,
    size: usize,
    /// What `size` was when something was last passed on.
    passed: usize,
    has_ended: bool,
    verdicts: CallOutcomes,
    tallies: Tallies,
    /// The first value at each of [`STORED_IDS`].
    stored_as: [Option<String>; STORED_IDS.len()],
}

impl ReplyFilter {
    /// For a decompressed body, which may be pushed in pieces of any size.
    pub fn of_body(format: Format, content_type: &str, tools: Vec<Arc<ReplyTool>>) -> Self {
        Self::new(format, Framing::of_body(format, content_type), tools)
    }

    /// For one response on a WebSocket, pushed a message at a time.
    pub fn of_messages(format: Format, tools: Vec<Arc<ReplyTool>>) -> Self {
        Self::new(format, Framing::Messages(Default::default()), tools)
    }

    fn new(format: Format, framing: Framing, tools: Vec<Arc<ReplyTool>>) -> Self {
        let wire: &dyn ReplyFormat = match format {
            Format::Chat | Format::Completions | Format::Embeddings | Format::Task(_) => &chat::Chat,
            Format::Responses => &responses::Responses,
            Format::Messages => &messages::Messages,
            Format::GenerateContent | Format::EmbedContent => &gemini::GenerateContent,
            Format::Interactions => &interactions::Interactions,
            Format::Converse => &converse::Converse,
            Format::Invoke => &invoke::Invoke,
            Format::Ollama => &ollama::Ollama,
        };
        Self {
            format,
            wire,
            framing,
            open: Open::new(tools),
            span: Vec::new(),
            span_memory: 0,
            span_is_whole: false,
            size: 0,
            passed: 0,
            has_ended: false,
            verdicts: CallOutcomes::new(),
            tallies: Tallies::default(),
            stored_as: Default::default(),
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        self.size = self.size.saturating_add(bytes.len());
        self.framing.push(bytes);
    }

    /// About how many bytes the next step may read.
    pub fn backlog(&self) -> usize {
        self.size - self.passed
    }

    pub fn end(&mut self) {
        self.has_ended = true;
    }

    pub fn decide(&mut self, call: CallKey, verdict: CallOutcome) {
        self.verdicts.insert(call, verdict);
    }

    /// After an error, nothing more of the reply may be passed on.
    pub fn step(&mut self) -> Result<Step, Unreadable> {
        check_size(self.size)?;
        while !self.span_is_whole {
            match self.framing.next_event(self.has_ended)? {
                Some(mut event) => {
                    self.span_memory += size_in_memory(&event.json);
                    if self.span_memory > MAX_SPAN_MEMORY {
                        return Err("a tool call in it is spread over too many JSON values".into());
                    }
                    let needs_id = self.stored_as.iter().all(Option::is_none);
                    for (pointer, id) in STORED_IDS.iter().zip(&mut self.stored_as).filter(|_| needs_id) {
                        *id = event.json.pointer(pointer).and_then(word).map(str::to_owned);
                    }
                    self.wire.watch(&mut event.json, &mut self.open);
                    self.span.push(event);
                    self.span_is_whole = !self.open.has_call() && !self.open.has_text();
                }
                None if !self.has_ended => return Ok(Step::Read),
                None if self.open.has_call() => return Err(UNFINISHED.into()),
                None if self.span.is_empty() => return Ok(Step::Done),
                None => self.span_is_whole = true,
            }
        }
        // On copies, since the result stands only if every call already has its verdict.
        let mut span = self.span.clone();
        let mut review = Review::new(&self.verdicts, self.open.tools(), self.tallies.clone());
        self.wire.rewrite(&mut span, &mut review)?;
        let (undecided, tallies) = review.finish()?;
        if !undecided.is_empty() {
            return Ok(Step::Judge(undecided));
        }
        (self.tallies, self.span_is_whole, self.passed) = (tallies, false, self.size);
        self.span.clear();
        self.span_memory = 0;
        span.iter().map(|event| self.framing.write(event)).collect::<Result<_, _>>().map(Step::Send)
    }

    /// The calls that were denied in what has been sent since this was last called.
    pub fn take_denied(&mut self) -> Option<Denied> {
        let calls = Some(std::mem::take(&mut self.tallies.denied)).filter(|calls| !calls.is_empty())?;
        Some(Denied { stored_as: self.stored_as.iter().flatten().cloned().collect(), calls })
    }

    /// Bytes that clients ignore between two events. A plain reply has none.
    pub fn keep_alive(&self) -> Option<Bytes> {
        self.framing.keep_alive(self.format)
    }

    /// An event that reports `error` to the client of a stream.
    pub fn error_event(&self, error: &Value) -> Option<Bytes> {
        self.framing.error_event(self.format, error)
    }
}

pub fn check_size(bytes: usize) -> Result<(), Unreadable> {
    if bytes > MAX_REPLY_BYTES {
        return Err(Unreadable(format!("it is over {}", byte_size(MAX_REPLY_BYTES))));
    }
    Ok(())
}

fn items_mut(list: Option<&mut Value>) -> impl Iterator<Item = &mut Value> {
    list.and_then(Value::as_array_mut).into_iter().flatten()
}

/// A string that is not empty.
fn word(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

fn string_mut(value: Option<&mut Value>) -> Option<&mut String> {
    if let Some(Value::String(text)) = value { Some(text) } else { None }
}

/// Assigning through an index would panic on anything but an object.
fn set(object: &mut Value, key: &str, value: impl Into<Value>) {
    if let Some(members) = object.as_object_mut() {
        members.insert(key.to_owned(), value.into());
    }
}

fn remove(object: &mut Value, key: &str) -> Option<Value> {
    object.as_object_mut()?.shift_remove(key)
}
