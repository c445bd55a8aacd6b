//! Telling, without parsing, whether a reply may have a tool call. Most have none, and cost only this search.

use std::sync::LazyLock;

use aho_corasick::AhoCorasick;
use aho_corasick::packed::Searcher;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};

/// In every format, the event that begins a call has one of these, before a quote.
const MARKERS: [&str; 5] = ["tool_use", "toolUse", "tool_calls", "_call", "functionCall"];
/// Longer than any marker, which may lie across two pieces.
const OVERLAP: usize = 32;

/// Whether one whole event or reply may have a call.
pub fn may_have_call(text: &[u8]) -> bool {
    // Left to choose, aho-corasick would stop at each quote.
    static PLAIN: LazyLock<Option<Searcher>> =
        LazyLock::new(|| Searcher::new(MARKERS.map(|marker| format!("{marker}\""))));
    // Some servers write `"tool_calls": null` into every event.
    let is_unset = |rest: &[u8]| {
        let value = rest.strip_prefix(b":").unwrap_or_default().trim_ascii_start();
        value.starts_with(b"null") || value.starts_with(b"[]")
    };
    PLAIN.as_ref().is_none_or(|markers| markers.find_iter(text).any(|found| !is_unset(&text[found.end()..])))
}

/// Bedrock wraps a vendor's events in base64, where a marker has three spellings.
fn may_have_encoded_call(frames: &[u8]) -> bool {
    static ENCODED: LazyLock<Option<AhoCorasick>> = LazyLock::new(|| {
        let spelling = |marker: &str, offset: usize| {
            let bytes = format!("{}{marker}\"", " ".repeat(offset));
            // Only the letters that no neighbouring byte has a part in.
            BASE64_STANDARD_NO_PAD.encode(&bytes)[(offset * 8).div_ceil(6)..bytes.len() * 8 / 6].to_owned()
        };
        AhoCorasick::new(MARKERS.iter().flat_map(|marker| [0, 1, 2].map(|offset| spelling(marker, offset))))
            .ok()
    });
    ENCODED.as_ref().is_none_or(|markers| markers.is_match(frames))
}

/// How an event ends.
#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// Some servers stream under any content type, so the first bytes decide.
    Unknown,
    BlankLine,
    Line,
    /// After the length that its frame starts with.
    Frame,
    /// The reply is one event.
    Never,
}

/// Searches a reply as it comes, and keeps only its unfinished event.
pub struct CallSearch {
    ending: Ending,
    is_aws: bool,
    kept: Vec<u8>,
    has_forgotten: bool,
}

pub enum Searched {
    Nothing,
    /// The reply from the start of an event that is no later than its first call.
    Found(Vec<u8>),
    /// There may be a call, in an event whose start was forgotten.
    Missed,
}

impl CallSearch {
    pub fn new(content_type: &str) -> Self {
        let kind = content_type.split(';').next().unwrap_or_default().trim();
        let known = [
            ("text/event-stream", Ending::BlankLine),
            ("application/x-ndjson", Ending::Line),
            ("application/vnd.amazon.eventstream", Ending::Frame),
        ];
        let ending = known.iter().find(|(name, _)| kind.eq_ignore_ascii_case(name));
        let ending = ending.map_or(Ending::Unknown, |(_, ending)| *ending);
        Self { ending, is_aws: ending == Ending::Frame, kept: Vec::new(), has_forgotten: false }
    }

    pub fn push(&mut self, piece: &[u8]) -> Searched {
        if self.ending == Ending::Unknown
            && let Some(first) = piece.iter().find(|byte| !byte.is_ascii_whitespace())
        {
            self.ending = if b"deir:".contains(first) { Ending::BlankLine } else { Ending::Never };
        }
        // A piece is mostly whole events, and then nothing is copied.
        let (mut kept, new) = (std::mem::take(&mut self.kept), piece.len());
        if !kept.is_empty() {
            kept.extend_from_slice(piece);
        }
        let text = if kept.is_empty() { piece } else { &kept };
        let from = (text.len() - new).saturating_sub(OVERLAP);
        if may_have_call(&text[from..]) || (self.is_aws && may_have_encoded_call(&text[from..])) {
            return if self.has_forgotten { Searched::Missed } else { Searched::Found(text.to_vec()) };
        }
        let done = self.whole_events(text, from);
        self.kept = if done == 0 && !kept.is_empty() { kept } else { text[done..].to_vec() };
        Searched::Nothing
    }

    /// The length of the events that have ended. None ends before `from`.
    fn whole_events(&self, text: &[u8], from: usize) -> usize {
        let mut line_ends = memchr::memrchr_iter(b'\n', &text[from..]).map(|at| from + at + 1);
        match self.ending {
            _ if self.has_forgotten => text.len().saturating_sub(OVERLAP),
            Ending::Unknown | Ending::Never => 0,
            Ending::Line => line_ends.next().unwrap_or(0),
            Ending::BlankLine => {
                let is_blank =
                    |end: &usize| text[..*end].ends_with(b"\n\n") || text[..*end].ends_with(b"\n\r\n");
                line_ends.find(is_blank).unwrap_or(0)
            }
            Ending::Frame => {
                let next = |start: &usize| {
                    let length = u32::from_be_bytes(*text[*start..].first_chunk()?) as usize;
                    start.checked_add(length).filter(|end| length > 0 && *end <= text.len())
                };
                std::iter::successors(Some(0), next).last().unwrap_or(0)
            }
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.kept.len()
    }

    /// From now on it only searches.
    pub fn forget(&mut self) {
        self.kept = self.kept[self.kept.len().saturating_sub(OVERLAP)..].to_vec();
        self.has_forgotten = true;
    }
}
