//! OpenAI's Responses API. A stream gives each item in pieces, then whole, then again in the last event.
//! A denied call becomes a message at the same index.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use super::blocks::splice;
use super::framing::Event;
use super::open::Open;
use super::review::{Call, Review};
use super::{ReplyFormat, UNFINISHED, Unreadable, items, items_mut, set, string_mut, word};

/// Calls that the provider has already run. Any other `*_call` item is taken to be for the client.
const HOSTED: &[&str] =
    &["web_search", "file_search", "code_interpreter", "image_generation", "mcp", "clock"];
/// Events that are part of a call. A resumed stream can begin with one.
const CALL_EVENTS: &[&str] = &[
    "response.function_call_arguments.",
    "response.custom_tool_call_input.",
    "response.shell_call_command.",
    "response.apply_patch_call",
];
const LAST_EVENTS: &[&str] =
    &["response.completed", "response.incomplete", "response.failed", "response.cancelled"];
/// Members of an item that say nothing about what it does.
const BOOKKEEPING: &[&str] = &["id", "call_id", "type", "status", "execution", "caller", "created_by"];

pub struct Responses;

impl ReplyFormat for Responses {
    fn watch(&self, event: &mut Value, open: &mut Open) {
        let index = output_index(event);
        match kind(event) {
            "response.output_item.done" => {
                open.end_call(index);
                open.end_text(index);
            }
            "response.output_text.delta" => open.add_text(index, event["delta"].as_str().unwrap_or_default()),
            kind if LAST_EVENTS.contains(&kind) => open.end_all(),
            _ if is_part_of_a_call(event) => open.begin_call(index),
            _ => {}
        }
    }

    fn rewrite(&self, span: &mut Vec<Event>, review: &mut Review<'_>) -> Result<(), Unreadable> {
        rewrite_streamed_text(span, review);
        rewrite_streamed_calls(span, review)?;
        for Event { json, .. } in span {
            // A notice may take more events than its call did.
            if let Some(number) = json["sequence_number"].as_u64() {
                let least = if review.tally(0).denied > 0 { review.tallies.sequence } else { 0 };
                set(json, "sequence_number", number.max(least));
                review.tallies.sequence = number.max(least).saturating_add(1);
            }
            rewrite_response(json, review)?;
            json.get_mut("response").map_or(Ok(()), |response| rewrite_response(response, review))?;
        }
        Ok(())
    }
}

fn kind(value: &Value) -> &str {
    value["type"].as_str().unwrap_or_default()
}

fn output_index(event: &Value) -> u64 {
    event["output_index"].as_u64().unwrap_or_default()
}

fn is_part_of_a_call(event: &Value) -> bool {
    call_of(&event["item"]).is_some() || CALL_EVENTS.iter().any(|start| kind(event).starts_with(start))
}

fn call_of(item: &Value) -> Option<Call> {
    let tool = kind(item).strip_suffix("_call")?;
    let name = item["name"].as_str().unwrap_or_default();
    let namespace = word(&item["namespace"]);
    let is_in_a_container = kind(&item["environment"]).starts_with("container");
    match tool {
        "function" => Some(Call::new(name, &item["arguments"]).in_toolset(namespace)),
        "custom_tool" => {
            Some(Call::with_text(name, item["input"].as_str().unwrap_or_default()).in_toolset(namespace))
        }
        _ if HOSTED.contains(&tool) || item["execution"] == "server" || is_in_a_container => None,
        _ => {
            let args = ["action", "operation", "arguments"]
                .iter()
                .map(|key| &item[key])
                .find(|args| !args.is_null());
            let mut rest = item.as_object()?.clone();
            rest.retain(|key, value| !BOOKKEEPING.contains(&key.as_str()) && !value.is_null());
            // A computer call has one `action` or a list of `actions`.
            Some(Call::new(tool, args.filter(|_| !rest.contains_key("actions")).unwrap_or(&rest.into())))
        }
    }
}

/// The notice for a denied call, the same for each copy of it. Clients show each message on its own.
fn notice(index: u64, item: &Value, review: &mut Review<'_>) -> Result<Option<String>, Unreadable> {
    let Some(call) = call_of(item) else { return Ok(None) };
    Ok(review
        .call(0, index, call.with_id(kind(item), &item["call_id"]))?
        .map(|notice| notice.trim_start().to_owned()))
}

fn rewrite_response(response: &mut Value, review: &mut Review<'_>) -> Result<(), Unreadable> {
    let is_unfinished = matches!(response["status"].as_str(), Some("queued" | "in_progress"));
    let Some(Value::Array(output)) = response.get_mut("output") else { return Ok(()) };
    if is_unfinished {
        // A call that may still grow cannot be judged, so it shows only in the finished response.
        let has_block = |part: &Value| review.has_block(part["text"].as_str().unwrap_or_default());
        let first =
            output.iter().position(|item| call_of(item).is_some() || items(&item["content"]).any(has_block));
        output.truncate(first.unwrap_or(output.len()));
        return Ok(());
    }
    for (index, item) in (0..).zip(output) {
        rewrite_message(index, item, review);
        if let Some(notice) = notice(index, item, review)? {
            *item = message(item, "completed", &[text_part(&notice)]);
        }
    }
    Ok(())
}

fn rewrite_message(index: u64, item: &mut Value, review: &mut Review<'_>) {
    if kind(item) == "message" {
        for (number, part) in (0..).zip(items_mut(item.get_mut("content"))) {
            review_text((index, number), string_mut(part.get_mut("text")).into_iter().collect(), review);
        }
    }
}

fn review_text((index, part): (u64, u64), pieces: Vec<&mut String>, review: &mut Review<'_>) {
    review.text(0, &format!("{index} {part}"), pieces);
}

fn rewrite_streamed_text(span: &mut [Event], review: &mut Review<'_>) {
    let mut deltas = BTreeMap::<_, Vec<_>>::new();
    for Event { json, .. } in span {
        let place = (output_index(json), json["content_index"].as_u64().unwrap_or_default());
        let copy = match kind(json) {
            "response.output_text.delta" => {
                deltas.entry(place).or_default().extend(string_mut(json.get_mut("delta")));
                continue;
            }
            "response.output_text.done" => "/text",
            _ if kind(&json["part"]) == "output_text" => "/part/text",
            _ => {
                json.get_mut("item").into_iter().for_each(|item| rewrite_message(place.0, item, review));
                continue;
            }
        };
        review_text(place, string_mut(json.pointer_mut(copy)).into_iter().collect(), review);
    }
    deltas.into_iter().for_each(|(place, pieces)| review_text(place, pieces, review));
}

fn rewrite_streamed_calls(span: &mut Vec<Event>, review: &mut Review<'_>) -> Result<(), Unreadable> {
    let mut calls = BTreeMap::<u64, Vec<(usize, &Value)>>::new();
    for (position, Event { json, .. }) in span.iter().enumerate() {
        let is_last_of_one =
            kind(json) == "response.output_item.done" && calls.contains_key(&output_index(json));
        if is_part_of_a_call(json) || is_last_of_one {
            calls.entry(output_index(json)).or_default().push((position, json));
        }
    }
    let mut replacements = HashMap::new();
    for (index, events) in calls {
        let (Some((_, first)), Some((_, last))) = (events.first(), events.last()) else { continue };
        let in_response = || span.last()?.json["response"]["output"].get(usize::try_from(index).ok()?);
        let is_done = kind(last) == "response.output_item.done";
        let item = if is_done { &last["item"] } else { in_response().ok_or(UNFINISHED)? };
        check_pieces(&events, item)?;
        let Some(notice) = notice(index, item, review)? else { continue };
        let mut text = message_events(first, item, &notice);
        replacements.extend(events.iter().map(|(position, _)| (*position, std::mem::take(&mut text))));
    }
    splice(span, replacements);
    Ok(())
}

/// The whole item is what is judged, but a client may build the call from the pieces.
fn check_pieces(events: &[(usize, &Value)], item: &Value) -> Result<(), Unreadable> {
    let whole = word(&item["arguments"]).or(word(&item["input"])).unwrap_or_default();
    let events = || events.iter().map(|(_, event)| *event);
    let agrees = if matches!(kind(item), "function_call" | "custom_tool_call") {
        let joined: String = events().filter_map(|event| event["delta"].as_str()).collect();
        let mut copies = events().filter_map(|event| word(&event["arguments"]).or(word(&event["input"])));
        let has_one =
            |key: &str| events().filter_map(|event| word(&event["item"][key])).all(|name| item[key] == name);
        // A resumed stream lacks the first pieces.
        whole.ends_with(&joined)
            && copies.all(|copy| copy == whole)
            && has_one("name")
            && has_one("namespace")
    } else {
        kind(item).ends_with("_call") && events().all(|event| !kind(event).contains("function_call"))
    };
    if agrees { Ok(()) } else { Err("the pieces of a tool call differ from the whole".into()) }
}

fn text_part(text: &str) -> Value {
    json!({ "type": "output_text", "text": text, "annotations": [], "logprobs": [] })
}

fn message(call: &Value, status: &str, content: &[Value]) -> Value {
    let id = word(&call["id"]).or(word(&call["call_id"])).unwrap_or_default();
    let id = format!("msg_{}", id.split_once('_').map_or(id, |(_kind, rest)| rest));
    json!({ "id": id, "type": "message", "role": "assistant", "status": status, "content": content })
}

/// `first` is the call's first event, whose place these take.
fn message_events(first: &Value, call: &Value, text: &str) -> Vec<Value> {
    let whole = message(call, "completed", &[text_part(text)]);
    let mut events = vec![
        json!({ "type": "response.output_item.added", "item": message(call, "in_progress", &[]) }),
        json!({ "type": "response.content_part.added", "part": text_part("") }),
        json!({ "type": "response.output_text.delta", "delta": text, "logprobs": [] }),
        json!({ "type": "response.output_text.done", "text": text, "logprobs": [] }),
        json!({ "type": "response.content_part.done", "part": text_part(text) }),
        json!({ "type": "response.output_item.done", "item": whole }),
    ];
    for event in &mut events {
        if event.get("item").is_none() {
            set(event, "item_id", whole["id"].clone());
            set(event, "content_index", 0);
        }
        for key in ["output_index", "sequence_number", "stream_id"] {
            first.get(key).into_iter().for_each(|value| set(event, key, value.clone()));
        }
    }
    events
}
