//! Gemini's `generateContent`. A call is one part, unless Vertex was asked to stream its arguments.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::chat::index_of;
use super::framing::Event;
use super::open::Open;
use super::review::{Call, Review};
use super::{ReplyFormat, UNFINISHED, Unreadable, items, items_mut, remove, set, string_mut, word};

const SIGNATURE: &str = "thoughtSignature";

pub struct GenerateContent;

impl ReplyFormat for GenerateContent {
    fn watch(&self, event: &mut Value, open: &mut Open) {
        for (position, candidate) in items_mut(candidates_of(event)).enumerate() {
            let index = index_of(candidate, position);
            for part in items_mut(candidate.pointer_mut("/content/parts")) {
                match call_of(part) {
                    Some(call) if call["willContinue"] == true => open.begin_call(index),
                    Some(_) => open.end_call(index),
                    None => text_of(part).into_iter().for_each(|text| open.add_text(index, text)),
                }
            }
            if word(&candidate["finishReason"]).is_some() {
                open.end_text(index);
            }
        }
    }

    fn rewrite(&self, span: &mut Vec<Event>, review: &mut Review<'_>) -> Result<(), Unreadable> {
        let mut candidates = BTreeMap::<u64, Vec<&mut Value>>::new();
        for event in span {
            for (position, candidate) in items_mut(candidates_of(&mut event.json)).enumerate() {
                let parts = candidates.entry(index_of(candidate, position)).or_default();
                parts.extend(items_mut(candidate.pointer_mut("/content/parts")));
            }
        }
        for (index, mut parts) in candidates {
            review.text(index, "", parts.iter_mut().filter_map(|part| text_of(part)).collect());
            parts.retain(|part| call_of(part).is_some());
            let is_last = |part: &&mut Value| call_of(part).is_some_and(|call| call["willContinue"] != true);
            if !parts.last().is_none_or(is_last) {
                return Err(UNFINISHED.into());
            }
            for pieces in parts.split_inclusive_mut(is_last) {
                rewrite_call(index, pieces, review)?;
            }
        }
        Ok(())
    }
}

/// Code Assist wraps each reply.
fn candidates_of(event: &mut Value) -> Option<&mut Value> {
    let is_wrapped = event.get("response").is_some();
    event.pointer_mut(if is_wrapped { "/response/candidates" } else { "/candidates" })
}

fn call_of(part: &Value) -> Option<&Value> {
    ["functionCall", "function_call"].iter().filter_map(|key| part.get(key)).find(|call| call.is_object())
}

fn text_of(part: &mut Value) -> Option<&mut String> {
    if part["thought"] == true { None } else { string_mut(part.get_mut("text")) }
}

fn rewrite_call(index: u64, parts: &mut [&mut Value], review: &mut Review<'_>) -> Result<(), Unreadable> {
    let call = assemble(&parts.iter().filter_map(|part| call_of(part)).collect::<Vec<_>>());
    let notice = review.next_call(index, call)?;
    // Only a turn's first call is signed, and Gemini refuses a history whose first call is not.
    let tally = review.tally(index);
    let Some(mut notice) = notice else {
        if let (Some(signature), [first, ..]) = (tally.signature.take(), parts)
            && first.get(SIGNATURE).is_none()
        {
            set(first, SIGNATURE, signature);
        }
        return Ok(());
    };
    for part in parts {
        tally.signature = tally.signature.take().or(remove(part, SIGNATURE));
        **part = json!({ "text": std::mem::take(&mut notice) });
    }
    Ok(())
}

fn assemble(pieces: &[&Value]) -> Call {
    let name: String = pieces.iter().filter_map(|piece| piece["name"].as_str()).collect();
    let whole: Vec<_> = pieces.iter().map(|piece| &piece["args"]).filter(|args| !args.is_null()).collect();
    let partial: Vec<_> = pieces.iter().flat_map(|piece| items(&piece["partialArgs"])).collect();
    match (whole.as_slice(), join(&partial)) {
        ([args], _) if partial.is_empty() => Call::new(&name, args),
        ([], Some(args)) => Call::new(&name, &args),
        _ => Call::with_args(&name, json!(pieces).to_string().into()),
    }
}

/// None if a piece is for anything but a plain top-level key.
fn join(partial: &[&Value]) -> Option<Value> {
    let mut args = Map::new();
    for piece in partial {
        let key = piece["jsonPath"].as_str()?.strip_prefix("$.").filter(|key| !key.contains(['.', '[']))?;
        let slot = args.entry(key).or_insert(Value::Null);
        match (slot, &piece["stringValue"]) {
            (Value::String(text), more) => text.push_str(more.as_str().unwrap_or_default()),
            (slot, _) => {
                let given =
                    ["stringValue", "numberValue", "boolValue"].iter().find_map(|kind| piece.get(kind));
                given.into_iter().for_each(|value| slot.clone_from(value));
            }
        }
    }
    Some(args.into())
}
