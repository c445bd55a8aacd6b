//! From the bytes of a reply to its events, and back. An event that was not edited keeps its bytes.

use std::collections::VecDeque;
use std::sync::Arc;

use aws_smithy_eventstream::frame::write_message_to;
use aws_smithy_types::event_stream::{Header, HeaderValue, Message};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Bytes, BytesMut};
use serde_json::{Value, json};

use super::{MAX_REPLY_BYTES, Unreadable};
use crate::base::json::{JsonError, parse_lenient, parse_unambiguous};
use crate::provider::{Format, eventstream, sse};

/// Ends a Chat stream. As an event, it is this string.
pub const DONE: &str = "[DONE]";

#[derive(Clone)]
pub struct Event {
    /// Null for comments and the like. Converse's events are `{NAME: PAYLOAD}`, as in the AWS SDKs.
    pub json: Value,
    /// The bytes that it came as, and what they said.
    source: Option<Arc<(Bytes, Value)>>,
}

impl Event {
    pub fn new(json: Value) -> Self {
        Self { json, source: None }
    }

    fn kept(raw: Bytes, json: Value) -> Self {
        Self { source: Some(Arc::new((raw, json.clone()))), json }
    }

    /// A client that reads by the line would take an inner object on a line of its own for an event.
    fn on_one_line(self) -> Self {
        let is_broken = self.source.as_deref().is_some_and(|(raw, _)| raw.contains(&b'\n'));
        if is_broken && self.json.is_object() { Self::new(self.json) } else { self }
    }

    /// JSON with a repeated key is written anew, so that the client reads the value that was judged.
    fn parse(raw: Bytes, json: &[u8]) -> Result<Self, Unreadable> {
        let unreadable = |error: JsonError| Unreadable(error.to_string());
        let event = match parse_unambiguous(json) {
            Ok(json) => Self::kept(raw, json),
            Err(JsonError::Refused(_)) => Self::new(parse_lenient(json).map_err(unreadable)?),
            Err(error) => return Err(unreadable(error)),
        };
        if event.json.is_object() { Ok(event) } else { Err("it is not a JSON object".into()) }
    }
}

pub enum Framing {
    /// Some servers stream under any content type, so the first bytes decide.
    Unknown(BytesMut),
    Whole(BytesMut),
    /// Gemini's stream without `alt=sse`.
    List(ListSplitter),
    /// Ollama's stream of one object a line, or its plain reply.
    Lines {
        splitter: ListSplitter,
        is_done: bool,
    },
    Sse(sse::Splitter),
    Aws {
        splitter: eventstream::Splitter,
        unread: usize,
        /// Invoke wraps each of the vendor's events in a `chunk`.
        is_wrapped: bool,
    },
    Messages(VecDeque<Bytes>),
}

impl Framing {
    pub fn of_body(format: Format, content_type: &str) -> Self {
        match content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase().as_str() {
            "text/event-stream" => Self::Sse(sse::Splitter::new(MAX_REPLY_BYTES)),
            "application/vnd.amazon.eventstream" => Self::Aws {
                splitter: eventstream::Splitter::new(MAX_REPLY_BYTES),
                unread: 0,
                is_wrapped: false,
            },
            _ if format == Format::Ollama => {
                Self::Lines { splitter: ListSplitter::default(), is_done: false }
            }
            _ => Self::Unknown(BytesMut::new()),
        }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        match self {
            Self::Unknown(start) => {
                start.extend_from_slice(bytes);
                let is_filler = |byte: &u8| byte.is_ascii_whitespace() || b"\xef\xbb\xbf".contains(byte);
                let Some(first) = bytes.iter().find(|byte| !is_filler(byte)) else { return };
                let start = start.split();
                *self = match first {
                    b'[' => Self::List(ListSplitter::default()),
                    b'd' | b'e' | b'i' | b'r' | b':' => Self::Sse(sse::Splitter::new(MAX_REPLY_BYTES)),
                    _ => Self::Whole(BytesMut::new()),
                };
                self.push(&start);
            }
            Self::Whole(buffer) | Self::List(ListSplitter { buffer, .. }) => buffer.extend_from_slice(bytes),
            Self::Lines { splitter, .. } => splitter.buffer.extend_from_slice(bytes),
            Self::Sse(splitter) => splitter.push(bytes),
            Self::Aws { splitter, unread, .. } => {
                *unread += bytes.len();
                splitter.push(bytes);
            }
            Self::Messages(queue) => queue.push_back(Bytes::copy_from_slice(bytes)),
        }
    }

    pub fn next_event(&mut self, has_ended: bool) -> Result<Option<Event>, Unreadable> {
        let rest = |buffer: &mut BytesMut| (has_ended && !buffer.is_empty()).then(|| buffer.split().freeze());
        let parse = |raw: Bytes| Event::parse(raw.clone(), &raw);
        match self {
            Self::Unknown(blank) => Ok(rest(blank).map(|blank| Event::kept(blank, Value::Null))),
            Self::Whole(body) => rest(body).map(parse).transpose(),
            Self::Messages(queue) => queue.pop_front().map(parse).transpose(),
            Self::List(splitter) => splitter.next_event(has_ended),
            Self::Lines { splitter, is_done } => Ok(splitter.next_event(has_ended)?.map(|event| {
                *is_done |= event.json["done"] == true;
                event.on_one_line()
            })),
            Self::Sse(splitter) => {
                let event = splitter.next_event().map_err(|error| Unreadable(error.to_string()))?;
                let last = || has_ended.then(|| splitter.take_rest()).filter(|last| !last.raw.is_empty());
                event.or_else(last).map(read_sse).transpose()
            }
            Self::Aws { splitter, unread, is_wrapped } => {
                match splitter.next_frame().map_err(|error| Unreadable(error.to_string()))? {
                    Some(frame) => {
                        *unread -= frame.raw.len();
                        *is_wrapped |= frame.name.as_deref() == Some("chunk");
                        read_aws(frame).map(Some)
                    }
                    None if has_ended && *unread > 0 => Err("it ends in the middle of a frame".into()),
                    None => Ok(None),
                }
            }
        }
    }

    pub fn write(&self, Event { json, source }: &Event) -> Result<Bytes, Unreadable> {
        if let Some((raw, _)) = source.as_deref().filter(|(_, original)| original == json) {
            return Ok(raw.clone());
        }
        match self {
            Self::Sse(_) => {
                let name = json["type"].as_str().or(json["event_type"].as_str());
                let name = name.filter(|name| !name.contains(['\r', '\n']));
                let name = name.map(|name| format!("event: {name}\n")).unwrap_or_default();
                Ok(format!("{name}data: {json}\n\n").into())
            }
            Self::Aws { is_wrapped: true, .. } => {
                aws_event("chunk", &json!({ "bytes": BASE64_STANDARD.encode(json.to_string()) }))
            }
            Self::Aws { .. } => {
                let named = json.as_object().and_then(|event| event.iter().next());
                named.map_or(Err("an event has no name".into()), |(name, payload)| aws_event(name, payload))
            }
            _ => Ok(json.to_string().into()),
        }
    }

    pub fn keep_alive(&self, format: Format) -> Option<Bytes> {
        match (self, format) {
            // Google's SDK takes a comment for broken JSON.
            (Self::List(_), _) | (Self::Sse(_), Format::GenerateContent) => Some("\n".into()),
            // Ollama's clients fail on a blank line, so this begins the next line, while one is still to come.
            (Self::Lines { is_done: false, .. }, _) => Some(" ".into()),
            (Self::Sse(_), Format::Messages) => Some("event: ping\ndata: {\"type\": \"ping\"}\n\n".into()),
            (Self::Sse(_), _) => Some(": keep-alive\n\n".into()),
            // The AWS SDKs skip events of a type that they do not know.
            (Self::Aws { .. }, _) => aws_event("keepAlive", &json!({})).ok(),
            _ => None,
        }
    }

    pub fn error_event(&self, format: Format, error: &Value) -> Option<Bytes> {
        match (self, format) {
            (Self::Sse(_), Format::GenerateContent | Format::Chat | Format::Completions) => {
                Some(format!("data: {error}\n\n").into())
            }
            (Self::Sse(_), _) => Some(format!("event: error\ndata: {error}\n\n").into()),
            (Self::Lines { .. }, _) => {
                Some(format!("{}\n", json!({ "error": error["error"]["message"] })).into())
            }
            (Self::Aws { .. }, _) => aws_frame("exception", "modelStreamErrorException", error).ok(),
            _ => None,
        }
    }
}

fn read_sse(event: sse::Event) -> Result<Event, Unreadable> {
    let event = event.unambiguous().map_err(|error| Unreadable(error.to_string()))?;
    let raw = event.raw.clone();
    // Gemini reports an error as bare JSON, and its SDK reads any such lines as an event.
    let is_bare = raw
        .split(|byte| b"\r\n".contains(byte))
        .any(|line| line.trim_ascii().first().is_some_and(|first| b"{[".contains(first)));
    match event.data().trim_ascii() {
        _ if is_bare => Event::parse(raw, &event.raw),
        [] => Ok(Event::kept(raw, Value::Null)),
        data if data == DONE.as_bytes() => Ok(Event::kept(raw, DONE.into())),
        data => Event::parse(raw, data),
    }
}

fn read_aws(frame: eventstream::Frame) -> Result<Event, Unreadable> {
    let Some(name) = frame.name else { return Ok(Event::kept(frame.raw, Value::Null)) };
    let payload = Event::parse(frame.raw.clone(), &frame.payload)?;
    if name == "chunk" {
        let inner = payload.json["bytes"].as_str().and_then(|bytes| BASE64_STANDARD.decode(bytes).ok());
        return Event::parse(frame.raw, &inner.ok_or("a chunk is not in base64")?);
    }
    let json = json!({ name: payload.json });
    Ok(if payload.source.is_some() { Event::kept(frame.raw, json) } else { Event::new(json) })
}

fn aws_event(name: &str, payload: &Value) -> Result<Bytes, Unreadable> {
    aws_frame("event", name, payload)
}

fn aws_frame(kind: &str, name: &str, payload: &Value) -> Result<Bytes, Unreadable> {
    let header = |name: String, value: &str| Header::new(name, HeaderValue::String(value.to_owned().into()));
    let message = Message::new(payload.to_string())
        .add_header(header(format!(":{kind}-type"), name))
        .add_header(header(":content-type".into(), "application/json"))
        .add_header(header(":message-type".into(), kind));
    let mut frame = Vec::new();
    write_message_to(&message, &mut frame).map_err(|error| Unreadable(error.to_string()))?;
    Ok(frame.into())
}

/// Splits a JSON list into its objects and the punctuation between them, looking at each byte once.
#[derive(Default)]
pub struct ListSplitter {
    buffer: BytesMut,
    scanned: usize,
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl ListSplitter {
    fn next_event(&mut self, has_ended: bool) -> Result<Option<Event>, Unreadable> {
        if self.buffer.first().is_some_and(|&first| first != b'{') {
            let length = memchr::memchr(b'{', &self.buffer).unwrap_or(self.buffer.len());
            let between = self.buffer.split_to(length).freeze();
            if !between.iter().all(|byte| byte.is_ascii_whitespace() || b"[,]".contains(byte)) {
                return Err("it is not a list of JSON objects".into());
            }
            return Ok(Some(Event::kept(between, Value::Null)));
        }
        while let Some(&byte) = self.buffer.get(self.scanned) {
            self.scanned += 1;
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' => self.is_escaped = true,
                b'"' => self.in_string = !self.in_string,
                b'{' if !self.in_string => self.depth += 1,
                b'}' if !self.in_string => self.depth -= 1,
                _ => {}
            }
            if self.depth == 0 {
                let raw = self.buffer.split_to(std::mem::take(&mut self.scanned)).freeze();
                return Event::parse(raw.clone(), &raw).map(Some);
            }
        }
        if has_ended && self.depth > 0 { Err("it ends in the middle of an object".into()) } else { Ok(None) }
    }
}
