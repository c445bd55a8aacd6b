//! What Messages, Converse and Interactions share: a reply is a list of blocks, each streamed as a start,
//! deltas and a stop. A denied call becomes a text block in the same place, so no index changes.

use std::collections::HashMap;

use serde_json::Value;

use super::framing::Event;
use super::open::Open;
use super::review::{Call, Review, json_text};
use super::{ReplyFormat, UNFINISHED, Unreadable};

/// An event's part in the block with that index.
pub enum Part<'a> {
    Start(u64, &'a Value),
    Arguments(u64, &'a Value),
    Delta(u64),
    Stop(u64),
    /// No more text follows.
    End,
    Other,
}

pub trait Blocks: Sync {
    /// JSON pointers to the lists of whole blocks in a reply or event.
    const LISTS: &[&str];
    /// JSON pointers to the stop reason; what it says when the client is to run a tool; what it says otherwise.
    const STOP_REASON: (&[&str], &str, &str);

    /// What the block of a call is known as in a [`crate::provider::DeniedCall`].
    const CALL_KIND: &str = "tool_use";

    fn part(event: &Value) -> Part<'_>;
    /// The text that an event of a stream adds.
    fn streamed_text(event: &mut Value) -> Vec<&mut String>;
    fn block_text(block: &mut Value) -> Vec<&mut String>;
    /// The name and arguments, if the client is to run this block.
    fn call(block: &Value) -> Option<(&Value, &Value)>;
    fn text_block(text: &str) -> Value;
    fn text_events(index: u64, text: &str) -> Vec<Value>;

    /// The toolset that a call's tool belongs to.
    fn toolset(_block: &Value) -> Option<&str> {
        None
    }

    /// Whether this is a snapshot of a reply that is still being generated.
    fn is_unfinished(_reply: &Value) -> bool {
        false
    }
}

impl<B: Blocks> ReplyFormat for B {
    fn watch(&self, event: &mut Value, open: &mut Open) {
        match B::part(event) {
            Part::Start(index, block) if B::call(block).is_some() => open.begin_call(index),
            Part::Stop(index) => open.end_call(index),
            Part::End => open.end_text(0),
            _ => {}
        }
        B::streamed_text(event).into_iter().for_each(|text| open.add_text(0, text));
    }

    fn rewrite(&self, span: &mut Vec<Event>, review: &mut Review<'_>) -> Result<(), Unreadable> {
        let texts = span.iter_mut().flat_map(|event| B::streamed_text(&mut event.json));
        review.text(0, "", texts.collect());
        rewrite_stream::<B>(span, review)?;
        let (reasons, for_a_tool, otherwise) = B::STOP_REASON;
        for Event { json, .. } in span {
            let is_unfinished = B::is_unfinished(json);
            for list in B::LISTS {
                if let Some(Value::Array(blocks)) = json.pointer_mut(list) {
                    rewrite_list::<B>(blocks, is_unfinished, review)?;
                }
            }
            for pointer in reasons.iter().filter(|_| review.tally(0).lost_every_call()) {
                if let Some(reason) = json.pointer_mut(pointer).filter(|reason| *reason == for_a_tool) {
                    *reason = otherwise.into();
                }
            }
        }
        Ok(())
    }
}

fn rewrite_list<B: Blocks>(
    blocks: &mut Vec<Value>,
    is_unfinished: bool,
    review: &mut Review<'_>,
) -> Result<(), Unreadable> {
    if is_unfinished {
        // A call that may still grow cannot be judged, so it shows only in the finished reply.
        let has_call = |block: &mut Value| {
            let text: String = B::block_text(block).into_iter().map(|piece| piece.as_str()).collect();
            review.has_block(&text) || B::call(block).is_some()
        };
        let first = blocks.iter_mut().position(has_call);
        blocks.truncate(first.unwrap_or(blocks.len()));
        return Ok(());
    }
    review.text(0, "", blocks.iter_mut().flat_map(B::block_text).collect());
    for (index, block) in blocks.iter_mut().enumerate() {
        let Some((name, args)) = B::call(block) else { continue };
        let call = Call::new(name.as_str().unwrap_or_default(), args).in_toolset(B::toolset(block));
        if let Some(notice) = review.call(0, index as u64, call.with_id(B::CALL_KIND, &block["id"]))? {
            *block = B::text_block(&notice);
        }
    }
    Ok(())
}

struct Draft<'a> {
    id: &'a Value,
    name: &'a Value,
    toolset: Option<&'a str>,
    given: &'a Value,
    streamed: String,
    /// Positions in the span.
    events: Vec<usize>,
}

impl Draft<'_> {
    fn call(&self) -> Call {
        let name = self.name.as_str().unwrap_or_default();
        let call = match json_text(self.given).as_str() {
            _ if self.streamed.is_empty() => Call::new(name, self.given),
            "" | "{}" => Call::new(name, &self.streamed.as_str().into()),
            // Clients differ on which of the two counts.
            given => Call::with_args(name, format!("{given}{}", self.streamed).into()),
        };
        call.in_toolset(self.toolset)
    }
}

fn rewrite_stream<B: Blocks>(span: &mut Vec<Event>, review: &mut Review<'_>) -> Result<(), Unreadable> {
    let mut drafts = HashMap::new();
    let mut replacements = HashMap::new();
    for (position, event) in span.iter().enumerate() {
        match B::part(&event.json) {
            Part::Start(index, _) if drafts.contains_key(&index) => return Err(UNFINISHED.into()),
            Part::Start(index, block) => match B::call(block) {
                Some((name, given)) => {
                    review.tallies.other_blocks.remove(&index);
                    let toolset = B::toolset(block);
                    drafts.insert(
                        index,
                        Draft {
                            id: &block["id"],
                            name,
                            toolset,
                            given,
                            streamed: String::new(),
                            events: vec![position],
                        },
                    );
                }
                None => drop(review.tallies.other_blocks.insert(index)),
            },
            Part::Arguments(index, piece) => match drafts.get_mut(&index) {
                Some(draft) => {
                    draft.streamed += &json_text(piece);
                    draft.events.push(position);
                }
                None if review.tallies.other_blocks.contains(&index) => {}
                None => return Err("it has arguments that belong to no tool call".into()),
            },
            Part::Delta(index) => {
                drafts.get_mut(&index).into_iter().for_each(|draft| draft.events.push(position))
            }
            Part::Stop(index) => {
                review.tallies.other_blocks.remove(&index);
                let Some(draft) = drafts.remove(&index) else { continue };
                let Some(notice) = review.call(0, index, draft.call().with_id(B::CALL_KIND, draft.id))?
                else {
                    continue;
                };
                let mut text = B::text_events(index, &notice);
                for position in draft.events.into_iter().chain([position]) {
                    replacements.insert(position, std::mem::take(&mut text));
                }
            }
            Part::End | Part::Other => {}
        }
    }
    if !drafts.is_empty() {
        return Err(UNFINISHED.into());
    }
    splice(span, replacements);
    Ok(())
}

/// Replaces the events at these positions.
pub fn splice(span: &mut Vec<Event>, mut replacements: HashMap<usize, Vec<Value>>) {
    for (position, event) in std::mem::take(span).into_iter().enumerate() {
        match replacements.remove(&position) {
            Some(events) => span.extend(events.into_iter().map(Event::new)),
            None => span.push(event),
        }
    }
}
