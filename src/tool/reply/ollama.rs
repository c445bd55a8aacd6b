//! Ollama's own API. A call is always whole within one event.

use serde_json::Value;

use super::framing::Event;
use super::open::Open;
use super::review::{Call, Review};
use super::{ReplyFormat, Unreadable, remove, set, string_mut};

/// For `/api/chat` and `/api/generate`: the object that has the text and the calls, and the key of the text.
const HOLDERS: [(&str, &str); 2] = [("/message", "content"), ("", "response")];

pub struct Ollama;

impl ReplyFormat for Ollama {
    fn watch(&self, event: &mut Value, open: &mut Open) {
        for (index, (holder, key)) in (0..).zip(HOLDERS) {
            text_of(event, holder, key).into_iter().for_each(|text| open.add_text(index, text));
        }
        if event["done"] == true {
            open.end_all();
        }
    }

    fn rewrite(&self, span: &mut Vec<Event>, review: &mut Review<'_>) -> Result<(), Unreadable> {
        for (holder, key) in HOLDERS {
            let texts = span.iter_mut().filter_map(|event| text_of(&mut event.json, holder, key));
            review.text(0, key, texts.collect());
            for holder in span.iter_mut().filter_map(|event| event.json.pointer_mut(holder)) {
                rewrite_calls(holder, key, review)?;
            }
        }
        Ok(())
    }
}

fn text_of<'a>(event: &'a mut Value, holder: &str, key: &str) -> Option<&'a mut String> {
    string_mut(event.pointer_mut(holder)?.get_mut(key))
}

fn rewrite_calls(holder: &mut Value, text_key: &str, review: &mut Review<'_>) -> Result<(), Unreadable> {
    let calls = match &holder["tool_calls"] {
        Value::Null => return Ok(()),
        calls => calls.as_array().ok_or("`tool_calls` is not a list")?,
    };
    let (mut kept, mut text) = (Vec::new(), holder[text_key].as_str().unwrap_or_default().to_owned());
    for call in calls {
        let function = &call["function"];
        let name = function["name"].as_str().unwrap_or_default();
        match review.next_call(0, Call::new(name, &function["arguments"]))? {
            Some(notice) => text.push_str(&notice),
            None => kept.push(call.clone()),
        }
    }
    if kept.len() == calls.len() {
        return Ok(());
    }
    set(holder, text_key, text);
    if kept.is_empty() {
        remove(holder, "tool_calls");
    } else {
        set(holder, "tool_calls", kept);
    }
    Ok(())
}
