//! Tool calls that are written in a reply's text: a fenced block, or a field of a JSON object.
//!
//! Frameworks find these with loose patterns, so a block counts wherever it stands, even inside another.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde_json::{Value, json};

use super::review::{Call, MAX_CALLS, json_text};
use crate::base::json::{member, parse_unambiguous, steps};
use crate::config::tool_server::ReplyTool;

const FENCE_MARKS: [char; 2] = ['`', '~'];
const MIN_FENCE: usize = 3;
/// Past this, an opening fence whose language has not ended is taken for a match.
const MAX_OPENER_BYTES: usize = 256;
/// Blocks that overlap each get a copy of the text that they share. This is the room for those copies.
const MAX_REPEATED_BYTES: usize = 1 << 20;

type Block = (Range<usize>, Call);

/// Scans streamed text for the start of a block.
pub enum TextScanner {
    /// The end of the text so far, which may turn into an opening fence.
    Unsure(String),
    /// Frameworks disagree on where a block ends, so the rest of the text is kept back.
    Begun,
}

impl Default for TextScanner {
    fn default() -> Self {
        Self::Unsure(String::new())
    }
}

impl TextScanner {
    /// None if no block can have begun.
    pub fn after(self, piece: &str, tools: &[Arc<ReplyTool>]) -> Option<Self> {
        let Self::Unsure(text) = self else { return Some(self) };
        if piece.contains('{') && tools.iter().any(|tool| tool.json_field.is_some()) {
            return Some(Self::Begun);
        }
        tools.iter().find(|tool| tool.fence.is_some())?;
        let text = text + piece;
        let mut unsure = text.trim_end_matches(FENCE_MARKS).len();
        for opener in openers(&text) {
            if opener.end == text.len() {
                unsure = unsure.min(opener.start);
            } else if tools.iter().any(|tool| code_start(tool, &opener).is_some()) {
                return Some(Self::Begun);
            }
        }
        match &text[unsure..] {
            "" => None,
            tail if tail.len() > MAX_OPENER_BYTES => Some(Self::Begun),
            tail => Some(Self::Unsure(tail.to_owned())),
        }
    }
}

/// In the order in which they begin. Each search stops once it has more than a reply may hold.
pub fn blocks(tools: &[Arc<ReplyTool>], text: &str) -> Vec<Block> {
    let mut blocks = Vec::new();
    for tool in tools {
        blocks.extend(fenced(tool, text));
        blocks.extend(tool.json_field.iter().flat_map(|field| fields(&tool.name, field, text)));
    }
    blocks.sort_by_key(|(range, _)| range.start);
    blocks
}

struct Opener<'a> {
    start: usize,
    fence: &'a str,
    language: &'a str,
    end: usize,
}

fn openers(text: &str) -> impl Iterator<Item = Opener<'_>> {
    let mut from = 0;
    std::iter::from_fn(move || {
        loop {
            let start = from + text[from..].find(FENCE_MARKS)?;
            let mark = text[start..].chars().next()?;
            let rest = text[start..].trim_start_matches(mark);
            from = text.len() - rest.len();
            if from - start >= MIN_FENCE {
                let named = rest.trim_start_matches([' ', '\t']);
                let after =
                    named.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || "+#-_".contains(c));
                let language = &named[..named.len() - after.len()];
                let (fence, end) = (&text[start..from], text.len() - after.len());
                return Some(Opener { start, fence, language, end });
            }
        }
    })
}

/// Where the code begins, if the block is in one of the tool's languages. To a loose pattern, "pythonimport os"
/// is Python, so a language need only begin with a declared one.
fn code_start(tool: &ReplyTool, Opener { language, end, .. }: &Opener<'_>) -> Option<usize> {
    let starts =
        tool.fence.iter().flat_map(|languages| languages.iter()).filter_map(|wanted| match wanted.as_str() {
            "*" => Some(*end),
            "" => language.is_empty().then_some(*end),
            _ => language
                .get(..wanted.len())?
                .eq_ignore_ascii_case(wanted)
                .then(|| end - language.len() + wanted.len()),
        });
    starts.max()
}

fn fenced(tool: &ReplyTool, text: &str) -> Vec<Block> {
    let (mut blocks, mut closers) = (Vec::new(), BTreeMap::new());
    let mut room = text.len() + MAX_REPEATED_BYTES;
    for opener in openers(text) {
        let Some(start) = code_start(tool, &opener) else { continue };
        if closers.range(..=opener.start).next_back().is_some_and(|(_, end)| opener.start < *end) {
            continue;
        }
        let closer = closing_line(text, &opener);
        let Some(left) = room.checked_sub(closer.start - start) else {
            blocks.push(as_text(&tool.name, text, opener.start..text.len()));
            break;
        };
        room = left;
        let code = text[start..closer.start].trim_start_matches([' ', '\t', '\r']);
        let code = code.strip_prefix('\n').unwrap_or(code).trim_end_matches(['\r', '\n']);
        if !code.trim().is_empty() {
            let args = json!({ "text": code, "language": opener.language.to_ascii_lowercase() });
            blocks.push((opener.start..closer.end, Call::with_args(&tool.name, args)));
        }
        closers.insert(closer.start, closer.end);
        if blocks.len() > MAX_CALLS {
            break;
        }
    }
    blocks
}

/// The first line that is only a fence as long as the opening one, or else the end of the text.
fn closing_line(text: &str, opener: &Opener<'_>) -> Range<usize> {
    let mut start = opener.end;
    for line in text[opener.end..].split_inclusive('\n') {
        let rest = line.trim().strip_prefix(opener.fence);
        if start > opener.end && rest.is_some_and(|rest| rest.trim_matches(FENCE_MARKS).is_empty()) {
            return start..start + line.trim_end().len();
        }
        start += line.len();
    }
    text.len()..text.len()
}

/// A call whose arguments are one string, on which a rule's `args.text` cannot be evaluated.
fn as_text(name: &str, text: &str, range: Range<usize>) -> Block {
    (range.clone(), Call::with_args(name, text[range].into()))
}

fn fields(name: &str, field: &str, text: &str) -> Vec<Block> {
    let path = if field.starts_with('/') { steps(field).collect() } else { vec![field.to_owned()] };
    let (mut blocks, mut from, mut looked_for_key) = (Vec::new(), 0, false);
    while let Some(start) = text[from..].find('{').map(|at| from + at).filter(|_| blocks.len() <= MAX_CALLS) {
        let mut values = serde_json::Deserializer::from_str(&text[start..]).into_iter::<Value>();
        if !matches!(values.next(), Some(Ok(_))) {
            // A framework may repair what is not quite JSON. Then there is no telling what it would run.
            if !looked_for_key && looks_like_object(&text[start..]) {
                looked_for_key = true;
                blocks
                    .extend(names_key(&text[start..], &path).then(|| as_text(name, text, start..text.len())));
            }
            from = start + 1;
            continue;
        }
        from = start + values.byte_offset();
        match parse_unambiguous(&text.as_bytes()[start..from]) {
            Ok(object) => {
                let code = path.iter().try_fold(&object, |value, key| member(value, key)).map(json_text);
                let call = code.filter(|code| !code.is_empty()).map(|code| Call::with_text(name, &code));
                blocks.extend(call.map(|call| (start..from, call)));
            }
            Err(_) => blocks.push(as_text(name, text, start..from)),
        }
    }
    blocks
}

/// A brace that a key or a comment follows, unlike the one in `{name}`.
fn looks_like_object(text: &str) -> bool {
    let inside = text.strip_prefix('{').unwrap_or(text).trim_start();
    let after_word = inside.trim_start_matches(|c: char| c.is_alphanumeric() || c == '_').trim_start();
    inside.starts_with(['"', '\'', '/', '#']) || after_word.starts_with(':')
}

/// Whether the path's last key stands before a colon, in quotes or not. An escape could spell it too.
fn names_key(text: &str, path: &[String]) -> bool {
    let Some(key) = path.iter().rfind(|key| key.parse::<usize>().is_err()) else { return true };
    let (text, key) = (text.to_lowercase(), key.to_lowercase());
    let mut after_key = text.split(&key).skip(1);
    text.contains("\\u00")
        || after_key.any(|rest| rest.trim_start_matches(['"', '\'']).trim_start().starts_with(':'))
}

/// A notice repeats names and reasons, and must not itself be taken for a block.
pub fn inert(notice: &str) -> String {
    notice.replace('`', "'").replace('~', "-").replace('{', "(").replace('}', ")")
}

/// Applies edits, whose ranges are in order and count through all the pieces. Each new text goes into the
/// piece where its range begins.
pub fn replace(pieces: &mut [&mut String], edits: Vec<(Range<usize>, String)>) {
    let mut edits = edits.into_iter().peekable();
    let (mut start, mut cut_until) = (0, 0);
    for piece in pieces {
        let end = start + piece.len();
        let kept =
            |from: usize, to: usize| piece.get(from.max(start) - start..to - start).unwrap_or_default();
        let mut edited = String::new();
        while let Some((range, notice)) = edits.next_if(|(range, _)| range.start < end) {
            if range.start >= cut_until {
                edited.extend([kept(cut_until, range.start), &notice]);
            }
            cut_until = cut_until.max(range.end);
        }
        edited += kept(cut_until, end);
        (**piece, start) = (edited, end);
    }
}
