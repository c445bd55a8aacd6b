//! Chat Completions. The pieces of several calls may alternate, so none is whole until its choice finishes.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::framing::{DONE, Event};
use super::open::Open;
use super::review::{Call, Review, check_count, json_text};
use super::{ReplyFormat, Unreadable, items, items_mut, remove, set, string_mut, word};

pub struct Chat;

impl ReplyFormat for Chat {
    fn watch(&self, event: &mut Value, open: &mut Open) {
        if event == DONE {
            open.end_all();
        }
        for (position, choice) in items_mut(event.get_mut("choices")).enumerate() {
            let (index, delta) = (index_of(choice, position), &choice["delta"]);
            if items(&delta["tool_calls"]).next().is_some() || delta["function_call"].is_object() {
                open.begin_call(index);
            }
            choice.get_mut("delta").into_iter().flat_map(texts).for_each(|text| open.add_text(index, text));
            open.add_text(index, choice["text"].as_str().unwrap_or_default());
            if word(&choice["finish_reason"]).is_some() {
                open.end_call(index);
                open.end_text(index);
            }
        }
    }

    fn rewrite(&self, span: &mut Vec<Event>, review: &mut Review<'_>) -> Result<(), Unreadable> {
        let mut choices = BTreeMap::<u64, Vec<&mut Value>>::new();
        for event in span {
            for (position, choice) in items_mut(event.json.get_mut("choices")).enumerate() {
                choices.entry(index_of(choice, position)).or_default().push(choice);
            }
        }
        for (index, mut pieces) in choices {
            // The legacy Completions API has only this.
            review.text(
                index,
                "",
                pieces.iter_mut().filter_map(|piece| string_mut(piece.get_mut("text"))).collect(),
            );
            for key in ["delta", "message"] {
                let mut messages: Vec<_> = pieces.iter_mut().filter_map(|piece| piece.get_mut(key)).collect();
                review.text(index, key, messages.iter_mut().flat_map(|message| texts(message)).collect());
                rewrite_calls(index, &mut messages, key == "delta", review)?;
            }
            for piece in pieces.into_iter().filter(|_| review.tally(index).lost_every_call()) {
                if matches!(piece["finish_reason"].as_str(), Some("tool_calls" | "function_call")) {
                    set(piece, "finish_reason", "stop");
                }
            }
        }
        Ok(())
    }
}

pub fn index_of(choice: &Value, position: usize) -> u64 {
    choice["index"].as_u64().unwrap_or(position as u64)
}

/// Mistral's content may be a list of parts.
fn texts(message: &mut Value) -> Vec<&mut String> {
    match message.get_mut("content") {
        Some(Value::String(text)) => vec![text],
        parts => items_mut(parts).filter_map(|part| string_mut(part.get_mut("text"))).collect(),
    }
}

/// A call assembled from its streamed pieces.
#[derive(Default)]
struct Draft {
    is_legacy: bool,
    index: Option<u64>,
    id: Option<String>,
    name: String,
    arguments: String,
    /// The free text of a custom tool.
    input: Option<String>,
    /// The message that began it.
    first: usize,
}

impl Draft {
    /// Some servers leave out the index, or give every call the same one.
    fn continues_with(&self, piece: &Value) -> bool {
        let (index, id) = (piece["index"].as_u64(), word(&piece["id"]));
        let is_named = word(&piece["function"]["name"]).or(word(&piece["custom"]["name"])).is_some();
        let is_new =
            is_named && (id.is_some() && id != self.id.as_deref() || id.is_none() && index.is_none());
        !self.is_legacy && !is_new && (index.is_none() || index == self.index)
    }

    fn add(&mut self, function: &Value) {
        // Some servers repeat the name in every piece.
        self.name.extend(word(&function["name"]).filter(|name| *name != self.name));
        self.arguments += &json_text(&function["arguments"]);
        if let Some(input) = function["input"].as_str() {
            self.input.get_or_insert_default().push_str(input);
        }
    }

    fn call(&self) -> Call {
        match &self.input {
            Some(input) if self.arguments.is_empty() => Call::with_text(&self.name, input),
            _ => Call::new(&self.name, &self.arguments.as_str().into()),
        }
    }
}

/// The calls, and which of them each entry of each `tool_calls` list belongs to.
fn assemble(messages: &[&mut Value], are_pieces: bool) -> Result<(Vec<Draft>, Vec<usize>), Unreadable> {
    let (mut drafts, mut owners) = (Vec::<Draft>::new(), Vec::new());
    for (first, message) in messages.iter().enumerate() {
        if message["tool_calls"].is_object() {
            return Err("`tool_calls` is not a list".into());
        }
        for piece in items(&message["tool_calls"]) {
            let begun = drafts.iter().rposition(|draft| are_pieces && draft.continues_with(piece));
            let owner = begun.unwrap_or_else(|| {
                let (index, id) = (piece["index"].as_u64(), word(&piece["id"]).map(str::to_owned));
                drafts.push(Draft { index, id, first, ..Draft::default() });
                drafts.len() - 1
            });
            // Checked inside the loop, since each piece is compared with every call.
            check_count(drafts.len())?;
            drafts[owner].add(&piece["function"]);
            drafts[owner].add(&piece["custom"]);
            owners.push(owner);
        }
        if message["function_call"].is_object() {
            let owner = drafts.iter().position(|draft| draft.is_legacy).unwrap_or_else(|| {
                drafts.push(Draft { is_legacy: true, first, ..Draft::default() });
                drafts.len() - 1
            });
            drafts[owner].add(&message["function_call"]);
        }
    }
    Ok((drafts, owners))
}

fn rewrite_calls(
    choice: u64,
    messages: &mut [&mut Value],
    are_pieces: bool,
    review: &mut Review<'_>,
) -> Result<(), Unreadable> {
    let (drafts, owners) = assemble(messages, are_pieces)?;
    // The new index of each call that is kept: SDKs use it as a position in a list.
    let mut places = Vec::new();
    for draft in &drafts {
        let place = review.tally(choice).kept;
        let notice = review.next_call(choice, draft.call())?;
        places.push(notice.is_none().then_some(place));
        let Some(notice) = notice else { continue };
        add_text(messages[draft.first], notice);
        for message in messages.iter_mut().filter(|_| draft.is_legacy) {
            remove(message, "function_call");
        }
    }
    if review.tally(choice).denied == 0 {
        return Ok(());
    }
    let mut places = owners.into_iter().map(|owner| places[owner]);
    for message in messages {
        let Some(pieces) = message.get_mut("tool_calls").and_then(Value::as_array_mut) else { continue };
        pieces.retain_mut(|piece| {
            let Some(place) = places.next().flatten() else { return false };
            piece.get_mut("index").into_iter().for_each(|index| *index = place.into());
            true
        });
        if pieces.is_empty() {
            remove(message, "tool_calls");
        }
    }
    Ok(())
}

fn add_text(message: &mut Value, text: String) {
    match message.get_mut("content") {
        Some(Value::String(content)) => content.push_str(&text),
        Some(Value::Array(parts)) => parts.push(json!({ "type": "text", "text": text })),
        _ => set(message, "content", text),
    }
}
