//! One pass over a span: looks up the verdict of each call, and lists the calls that have none yet.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use serde_json::{Value, json};

use super::{Unreadable, text};
use crate::base::crypto::{Hash, hash};
use crate::base::json::parse_unambiguous;
use crate::config::tool_server::ReplyTool;
use crate::provider::DeniedCall;

/// In one reply.
pub const MAX_CALLS: usize = 1024;
/// Choices and unfinished blocks in one reply. Their [`Tallies`] are copied for each span.
const MAX_CHOICES: usize = 1024;

pub fn check_count(calls: usize) -> Result<(), Unreadable> {
    if calls > MAX_CALLS {
        return Err(Unreadable(format!("it has more than {MAX_CALLS} tool calls")));
    }
    Ok(())
}

/// A call at its place in the reply. A copy of it in a later event has the same key, and a second call
/// with the same name and arguments has another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CallKey(Hash);

#[derive(Clone, Debug, PartialEq)]
pub struct Found {
    pub key: CallKey,
    pub name: String,
    pub toolset: Option<String>,
    pub args: Value,
}

#[derive(Clone, Debug, PartialEq)]
pub enum CallOutcome {
    Allow,
    /// With the text that takes the call's place.
    Deny(String),
}

pub type CallOutcomes = HashMap<CallKey, CallOutcome>;

/// What the earlier spans of a reply leave for the later ones.
#[derive(Clone, Default)]
pub struct Tallies {
    choices: BTreeMap<u64, Tally>,
    /// Blocks that have begun and are not calls for the client, though they may have arguments.
    pub other_blocks: BTreeSet<u64>,
    /// The least number that the next event may have.
    pub sequence: u64,
    /// The denied calls that have an id, until they are taken.
    pub denied: Vec<DeniedCall>,
}

#[derive(Clone, Default)]
pub struct Tally {
    pub kept: u64,
    pub denied: u64,
    pub has_text: bool,
    /// Gemini's signature on a denied call, which the next kept one must carry.
    pub signature: Option<Value>,
}

impl Tally {
    /// The reply must then not say that it stopped for a tool.
    pub fn lost_every_call(&self) -> bool {
        self.denied > 0 && self.kept == 0
    }
}

pub struct Review<'a> {
    verdicts: &'a CallOutcomes,
    tools: &'a [Arc<ReplyTool>],
    undecided: Vec<Found>,
    pub tallies: Tallies,
}

impl<'a> Review<'a> {
    pub fn new(verdicts: &'a CallOutcomes, tools: &'a [Arc<ReplyTool>], tallies: Tallies) -> Self {
        Self { verdicts, tools, undecided: Vec::new(), tallies }
    }

    pub fn finish(self) -> Result<(Vec<Found>, Tallies), Unreadable> {
        check_count(self.verdicts.len() + self.undecided.len())?;
        if self.tallies.choices.len() + self.tallies.other_blocks.len() > MAX_CHOICES {
            return Err(Unreadable(format!("it has more than {MAX_CHOICES} choices or unfinished blocks")));
        }
        Ok((self.undecided, self.tallies))
    }

    pub fn tally(&mut self, choice: u64) -> &mut Tally {
        self.tallies.choices.entry(choice).or_default()
    }

    /// The notice to put in its place, if this call is denied.
    pub fn call(&mut self, choice: u64, place: u64, call: Call) -> Result<Option<String>, Unreadable> {
        if call.name.is_empty() {
            return Err("a tool call has no name".into());
        }
        let (origin, name) = (call.origin.clone(), call.name.clone());
        let notice = self.notice(&format!("call {choice} {place}"), call);
        if let Some(((kind, id), notice)) = origin.zip(notice.clone()) {
            self.tallies.denied.push(DeniedCall { kind, id, name, notice });
        }
        let tally = self.tally(choice);
        if notice.is_none() {
            tally.kept += 1;
            return Ok(None);
        }
        tally.denied += 1;
        // Clients join the texts of a reply with nothing between them.
        let gap = if std::mem::replace(&mut tally.has_text, true) { "\n\n" } else { "" };
        Ok(notice.map(|notice| format!("{gap}{notice}")))
    }

    /// For formats that never repeat a call.
    pub fn next_call(&mut self, choice: u64, call: Call) -> Result<Option<String>, Unreadable> {
        let Tally { kept, denied, .. } = *self.tally(choice);
        self.call(choice, kept + denied, call)
    }

    /// Reads `pieces` as one text, and replaces the declared blocks in it that are denied.
    pub fn text(&mut self, choice: u64, place: &str, mut pieces: Vec<&mut String>) {
        self.tally(choice).has_text |= pieces.iter().any(|piece| !piece.is_empty());
        if self.tools.is_empty() {
            return;
        }
        let whole: String = pieces.iter().map(|piece| piece.as_str()).collect();
        let mut edits = Vec::new();
        for (number, (range, call)) in text::blocks(self.tools, &whole).into_iter().enumerate() {
            let notice = self.notice(&format!("text {choice} {place} {number}"), call);
            edits.extend(notice.map(|notice| (range, text::inert(&notice))));
        }
        text::replace(&mut pieces, edits);
    }

    pub fn has_block(&self, text: &str) -> bool {
        !text::blocks(self.tools, text).is_empty()
    }

    fn notice(&mut self, place: &str, Call { name, toolset, args, .. }: Call) -> Option<String> {
        let key = CallKey(hash(
            [place, &name, toolset.as_deref().unwrap_or_default(), &args.to_string()].map(str::as_bytes),
        ));
        match self.verdicts.get(&key) {
            Some(CallOutcome::Deny(notice)) => return Some(notice.clone()),
            Some(CallOutcome::Allow) => {}
            None if self.undecided.len() > MAX_CALLS => {}
            None if self.undecided.iter().any(|found| found.key == key) => {}
            None => self.undecided.push(Found { key, name, toolset, args }),
        }
        None
    }
}

#[derive(Debug, PartialEq)]
pub struct Call {
    pub name: String,
    pub toolset: Option<String>,
    pub args: Value,
    /// The type and id of its item or block, by which a later request answers it.
    origin: Option<(String, String)>,
}

impl Call {
    /// `args` is JSON or the text of JSON. What parsers could read in two ways stays text, on which a rule's
    /// `args.x` cannot be evaluated.
    pub fn new(name: &str, args: &Value) -> Self {
        let text = json_text(args);
        let args = match text.trim() {
            "" => json!({}),
            _ => parse_unambiguous(text.as_bytes()).unwrap_or(Value::String(text)),
        };
        Self::with_args(name, args)
    }

    pub fn with_args(name: &str, args: Value) -> Self {
        Self { name: name.to_owned(), toolset: None, args, origin: None }
    }

    /// For a tool that takes free text.
    pub fn with_text(name: &str, text: &str) -> Self {
        Self::with_args(name, json!({ "text": text }))
    }

    pub fn with_id(self, kind: &str, id: &Value) -> Self {
        Self { origin: id.as_str().map(|id| (kind.to_owned(), id.to_owned())), ..self }
    }

    pub fn in_toolset(self, toolset: Option<&str>) -> Self {
        Self { toolset: toolset.map(str::to_owned), ..self }
    }
}

/// Arguments, or a piece of them, as text.
pub fn json_text(args: &Value) -> String {
    match args {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}
