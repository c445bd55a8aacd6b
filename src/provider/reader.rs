//! Finds the usage in a reply as it passes through.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::HeaderMap;
use http::header::{CONTENT_RANGE, CONTENT_TYPE};
use serde_json::value::RawValue;

use super::format::{Format, Progress, Task, invoke};
use super::json::{Object, each_item};
use super::usage::Outcome;
use super::{eventstream, sse};

/// For a whole JSON reply or one event, either of which may carry images. Past it the reply still
/// passes, but its usage is not read.
const MAX_HELD_BYTES: usize = 64 << 20;

/// Takes a decompressed reply, split anywhere.
#[derive(Debug)]
pub struct ReplyReader {
    framing: Framing,
    events: Events,
    background: bool,
}

#[derive(Debug)]
enum Framing {
    Whole(Vec<u8>),
    Sse(sse::Splitter),
    Aws(eventstream::Splitter),
    Unreadable,
}

#[derive(Debug)]
struct Events {
    format: Format,
    progress: Progress,
    hide_usage: bool,
}

impl ReplyReader {
    pub(super) fn new(format: Format, headers: &HeaderMap) -> Self {
        let content_type =
            headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let essence = content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase();
        let framing = match essence.as_str() {
            // Part of a batch's results would show only part of its usage.
            _ if headers.contains_key(CONTENT_RANGE) || essence == "multipart/byteranges" => {
                Framing::Unreadable
            }
            "text/event-stream" => Framing::Sse(sse::Splitter::new(MAX_HELD_BYTES)),
            "application/vnd.amazon.eventstream" => Framing::Aws(eventstream::Splitter::new(MAX_HELD_BYTES)),
            _ => Framing::Whole(Vec::new()),
        };
        let mut progress = Progress::default();
        invoke::read_headers(format, headers, &mut progress);
        Self { framing, events: Events { format, progress, hide_usage: false }, background: false }
    }

    pub(super) fn of_background_job(self, background: bool) -> Self {
        Self { background, ..self }
    }

    pub(super) fn hiding_usage(mut self, hide: bool) -> Self {
        self.events.hide_usage = hide && matches!(self.framing, Framing::Sse(_));
        self
    }

    /// Whether the output may differ from the input.
    pub fn edits(&self) -> bool {
        self.events.hide_usage
    }

    /// The number of reply bytes that are buffered.
    pub fn held(&self) -> usize {
        match &self.framing {
            Framing::Whole(body) => body.len(),
            Framing::Sse(splitter) => splitter.buffered(),
            Framing::Aws(splitter) => splitter.buffered(),
            Framing::Unreadable => 0,
        }
    }

    /// How many buffered bytes the next chunk may cause to be parsed.
    pub fn unfinished_event(&self) -> usize {
        if matches!(self.framing, Framing::Whole(_)) { 0 } else { self.held() }
    }

    /// Returns what to forward now: the same bytes, less a usage chunk that the client did not ask for.
    pub fn feed(&mut self, chunk: Bytes) -> Bytes {
        match &mut self.framing {
            Framing::Whole(body) if body.len().saturating_add(chunk.len()) <= MAX_HELD_BYTES => {
                body.extend_from_slice(&chunk);
            }
            Framing::Whole(_) | Framing::Unreadable => self.framing = Framing::Unreadable,
            Framing::Sse(splitter) => {
                splitter.push(&chunk);
                let mut shown = Vec::new();
                if self.events.read_sse(splitter, &mut shown).is_err() {
                    shown.extend_from_slice(&splitter.take_rest().raw);
                    self.framing = Framing::Unreadable;
                }
                if self.edits() {
                    return shown.into();
                }
            }
            Framing::Aws(splitter) => {
                splitter.push(&chunk);
                if self.events.read_aws(splitter).is_err() {
                    self.framing = Framing::Unreadable;
                }
            }
        }
        chunk
    }

    /// Returns the bytes that were held back, and what the reply said.
    pub fn finish(mut self) -> (Bytes, Outcome) {
        let mut tail = Vec::new();
        match self.framing {
            Framing::Whole(body) => self.events.read_whole(&body),
            Framing::Sse(mut splitter) => self.events.read_event(&splitter.take_rest(), &mut tail),
            Framing::Aws(_) => {}
            // What could not be read may have raised the counts.
            Framing::Unreadable => {
                self.events.progress.is_final = false;
                self.events.progress.watch.read_unknown();
            }
        }
        (tail.into(), self.events.progress.into_outcome(self.background))
    }
}

impl Events {
    fn read_sse(&mut self, splitter: &mut sse::Splitter, shown: &mut Vec<u8>) -> Result<(), sse::TooLarge> {
        while let Some(event) = splitter.next_event()? {
            self.read_event(&event, shown);
        }
        Ok(())
    }

    fn read_event(&mut self, event: &sse::Event, shown: &mut Vec<u8>) {
        let data = event.data();
        self.progress.only_usage = false;
        match data.trim_ascii() {
            b"[DONE]" => self.progress.is_final |= self.format == Format::Chat,
            // Gemini ends a stream that fails with bare JSON.
            b"" if event.raw.starts_with(b"{") => self.progress.watch.read(&event.raw),
            b"" => {}
            json => self.read_json(json),
        }
        if self.hide_usage && !self.progress.only_usage {
            shown.extend_from_slice(&event.raw);
        }
    }

    fn read_aws(&mut self, splitter: &mut eventstream::Splitter) -> Result<(), eventstream::BadFrame> {
        #[derive(serde::Deserialize)]
        struct Chunk {
            bytes: String,
        }
        while let Some(frame) = splitter.next_frame()? {
            if let Some(exception) = &frame.exception {
                self.progress.watch.read_exception(exception);
            } else if frame.name.as_deref() == Some("messageStart") {
                // It only names the role.
            } else if frame.name.as_deref() != Some("chunk") {
                self.read_json(&frame.payload);
            } else if let Ok(Chunk { bytes }) = serde_json::from_slice(&frame.payload)
                && let Ok(vendor_event) = BASE64_STANDARD.decode(bytes)
            {
                self.read_json(&vendor_event);
            }
        }
        Ok(())
    }

    fn read_whole(&mut self, body: &[u8]) {
        if let Ok(object) = Object::parse(body) {
            self.format.read_reply(&object, &mut self.progress);
            self.progress.is_final = true;
            return;
        }
        if self.format == Format::Task(Task::MessageBatch) {
            // One result a line.
            let mut results = serde_json::Deserializer::from_slice(body).into_iter::<Object<'_>>();
            self.progress.is_final = results
                .all(|result| result.map(|one| self.format.read_reply(&one, &mut self.progress)).is_ok());
            return;
        }
        if self.format == Format::Ollama {
            let lines = body.split(|byte| *byte == b'\n').filter(|line| !line.trim_ascii().is_empty());
            return lines.for_each(|line| self.read_json(line));
        }
        let Ok(json) = serde_json::from_slice::<&RawValue>(body) else {
            // Some servers send events under another content type.
            let mut splitter = sse::Splitter::new(MAX_HELD_BYTES);
            splitter.push(body);
            if self.read_sse(&mut splitter, &mut Vec::new()).is_ok() {
                self.read_event(&splitter.take_rest(), &mut Vec::new());
            }
            return;
        };
        // Without `alt=sse`, Gemini streams a list of replies.
        let is_list = json.get().starts_with('[');
        let read = each_item(json, |item| {
            self.read_json(item.get().as_bytes());
            Ok(())
        });
        self.progress.is_final |= read.is_ok() && !is_list;
    }

    fn read_json(&mut self, json: &[u8]) {
        let Ok(object) = Object::parse(json) else { return self.progress.watch.read_unknown() };
        self.progress.watch.read_object(&object, json.len());
        self.format.read_reply(&object, &mut self.progress);
    }
}
