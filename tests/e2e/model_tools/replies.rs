//! A provider that says "Sure." and then calls the tools that the `x-calls` header lists, in any API's format.

use aws_smithy_types::event_stream::{Header, HeaderValue, Message};
use http::Response;
use serde_json::{Value, json};

use crate::support::*;

pub struct Written {
    whole: Value,
    events: Vec<Value>,
}

/// Each call's only argument is `{"n": N}`, from the `x-n` header.
pub async fn call_tools(seen: Seen) -> Response<Body> {
    let (content_type, body) = reply_to(&seen);
    respond(200, &[("content-type", content_type)], full(body))
}

pub fn reply_to(seen: &Seen) -> (&'static str, Vec<u8>) {
    let names: Vec<_> = seen.header("x-calls").into_iter().flat_map(|names| names.split(',')).collect();
    let args = json!({ "n": seen.header("x-n").unwrap_or("0") });
    let has = |part| seen.target.contains(part);
    let Written { whole, events } = match () {
        () if has("/chat/") => chat(&names, &args),
        () if has("/responses") => responses(&names, &args),
        () if has("/messages") => messages(&names, &args),
        () if has("/interactions") => interactions(&names, &args),
        () if has("/converse") => converse(&names, &args),
        () => gemini(&names, &args),
    };
    if has("/converse-stream") {
        ("application/vnd.amazon.eventstream", events.iter().flat_map(aws_frame).collect())
    } else if has("alt=sse") || (!seen.body.is_empty() && seen.json()["stream"] == true) {
        ("text/event-stream", events.iter().map(sse).collect::<String>().into())
    } else {
        ("application/json", format!("{whole:#}").into())
    }
}

/// `TOOLSET/NAME` is a member of a toolset or a namespace.
fn member(name: &str) -> (Option<&str>, &str) {
    name.split_once('/').map_or((None, name), |(toolset, name)| (Some(toolset), name))
}

fn sse(event: &Value) -> String {
    let name = event["type"].as_str().or(event["event_type"].as_str());
    let name = name.map(|name| format!("event: {name}\n")).unwrap_or_default();
    format!("{name}data: {}\n\n", event.as_str().map_or_else(|| event.to_string(), str::to_owned))
}

pub fn aws_frame(event: &Value) -> Vec<u8> {
    let (name, payload) = event.as_object().unwrap().iter().next().unwrap();
    let header = |name, value: &str| Header::new(name, HeaderValue::String(value.to_owned().into()));
    let message = Message::new(payload.to_string())
        .add_header(header(":event-type", name))
        .add_header(header(":message-type", "event"));
    let mut frame = Vec::new();
    aws_smithy_eventstream::frame::write_message_to(&message, &mut frame).unwrap();
    frame
}

fn chat(names: &[&str], args: &Value) -> Written {
    let usage = json!({ "prompt_tokens": 10, "completion_tokens": 100, "total_tokens": 110 });
    let reply = |object, choice| json!({ "id": "c", "object": object, "created": 1, "model": "test-model", "choices": [choice] });
    let chunk = |delta, reason: Option<&str>| {
        reply("chat.completion.chunk", json!({ "index": 0, "delta": delta, "finish_reason": reason }))
    };
    let call = |name, args: &str| json!({ "id": format!("call_{name}"), "type": "function", "function": { "name": name, "arguments": args } });
    let mut events = vec![chunk(json!({ "role": "assistant", "content": "Sure." }), None)];
    for (index, name) in names.iter().enumerate() {
        let mut first = call(name, "");
        first["index"] = index.into();
        let rest = json!({ "index": index, "function": { "arguments": args.to_string() } });
        events.extend([first, rest].map(|piece| chunk(json!({ "tool_calls": [piece] }), None)));
    }
    let calls: Vec<_> = names.iter().map(|name| call(name, &args.to_string())).collect();
    let message = json!({ "role": "assistant", "content": "Sure.", "tool_calls": calls });
    let mut whole =
        reply("chat.completion", json!({ "index": 0, "message": message, "finish_reason": "tool_calls" }));
    let mut last = chunk(json!({}), Some("tool_calls"));
    (whole["usage"], last["usage"]) = (usage.clone(), usage);
    events.extend([last, "[DONE]".into()]);
    Written { whole, events }
}

pub fn responses(names: &[&str], args: &Value) -> Written {
    let part = |text| json!({ "type": "output_text", "text": text, "annotations": [] });
    let message = |content| json!({ "id": "msg_0", "type": "message", "role": "assistant", "status": "completed", "content": content });
    let item = |kind, index: usize, item: &Value| json!({ "type": format!("response.output_item.{kind}"), "output_index": index, "item": item });
    let in_text = |kind, key: &str, value: Value| json!({ "type": kind, "output_index": 0, "content_index": 0, "item_id": "msg_0", key: value });
    let mut output = vec![message(json!([part("Sure.")]))];
    let mut events = vec![
        json!({ "type": "response.created", "response": { "id": "resp_1", "status": "in_progress", "output": [] } }),
        item("added", 0, &message(json!([]))),
        in_text("response.content_part.added", "part", part("")),
        in_text("response.output_text.delta", "delta", "Sure.".into()),
        item("done", 0, &output[0]),
    ];
    for (index, name) in (1..).zip(names) {
        let (id, (namespace, name)) = (format!("fc_{index}"), member(name));
        let call = |args: String| json!({ "id": id, "type": "function_call", "call_id": name, "name": name, "namespace": namespace, "arguments": args });
        let delta = json!({ "type": "response.function_call_arguments.delta", "output_index": index, "item_id": id, "delta": args.to_string() });
        output.push(call(args.to_string()));
        events.extend([
            item("added", index, &call(String::new())),
            delta,
            item("done", index, &output[index]),
        ]);
    }
    let usage = json!({ "input_tokens": 10, "output_tokens": 100 });
    let whole = json!({ "id": "resp_1", "object": "response", "status": "completed", "output": output, "usage": usage });
    events.push(json!({ "type": "response.completed", "response": whole }));
    events.iter_mut().zip(0..).for_each(|(event, number)| event["sequence_number"] = number.into());
    Written { whole, events }
}

impl Written {
    pub fn events(&self) -> &[Value] {
        &self.events
    }
}

fn messages(names: &[&str], args: &Value) -> Written {
    let usage = json!({ "input_tokens": 10, "output_tokens": 100 });
    let message = |content, reason: Option<&str>| json!({ "id": "msg_1", "type": "message", "role": "assistant", "model": "test-model", "content": content, "stop_reason": reason, "usage": usage });
    let block = |index: usize, start, delta| {
        [
            json!({ "type": "content_block_start", "index": index, "content_block": start }),
            json!({ "type": "content_block_delta", "index": index, "delta": delta }),
            json!({ "type": "content_block_stop", "index": index }),
        ]
    };
    let mut content = vec![json!({ "type": "text", "text": "Sure." })];
    let mut events = vec![json!({ "type": "message_start", "message": message(json!([]), None) })];
    events.extend(block(
        0,
        json!({ "type": "text", "text": "" }),
        json!({ "type": "text_delta", "text": "Sure." }),
    ));
    for (index, name) in (1..).zip(names) {
        let (toolset, name) = member(name);
        let call = |input| json!({ "type": "tool_use", "id": name, "name": name, "toolset_name": toolset, "input": input });
        events.extend(block(
            index,
            call(json!({})),
            json!({ "type": "input_json_delta", "partial_json": args.to_string() }),
        ));
        content.push(call(args.clone()));
    }
    events.push(json!({ "type": "message_delta", "delta": { "stop_reason": "tool_use" }, "usage": usage }));
    events.push(json!({ "type": "message_stop" }));
    Written { whole: message(content.into(), Some("tool_use")), events }
}

fn gemini(names: &[&str], args: &Value) -> Written {
    let reply = |parts: &[Value], reason: Option<&str>| {
        let usage = json!({ "promptTokenCount": 10, "candidatesTokenCount": 100, "totalTokenCount": 110 });
        json!({ "candidates": [{ "content": { "role": "model", "parts": parts }, "finishReason": reason }], "usageMetadata": usage })
    };
    let mut parts = vec![json!({ "text": "Sure." })];
    parts.extend(names.iter().map(|name| json!({ "functionCall": { "name": name, "args": args } })));
    let events = vec![reply(&parts[..1], None), reply(&parts[1..], Some("STOP"))];
    Written { whole: reply(&parts, Some("STOP")), events }
}

fn interactions(names: &[&str], args: &Value) -> Written {
    let step = |index: usize, start, delta| {
        [
            json!({ "event_type": "step.start", "index": index, "step": start }),
            json!({ "event_type": "step.delta", "index": index, "delta": delta }),
            json!({ "event_type": "step.stop", "index": index }),
        ]
    };
    let text = json!({ "type": "text", "text": "Sure." });
    let mut steps = vec![json!({ "type": "model_output", "content": [text] })];
    let mut events = step(0, json!({ "type": "model_output" }), text).to_vec();
    for (index, name) in (1..).zip(names) {
        let call = |args| json!({ "type": "function_call", "id": name, "name": name, "arguments": args });
        events.extend(step(
            index,
            call(json!({})),
            json!({ "type": "arguments_delta", "arguments": args.to_string() }),
        ));
        steps.push(call(args.clone()));
    }
    let usage = json!({ "total_input_tokens": 10, "total_output_tokens": 100, "total_tokens": 110 });
    let mut whole = json!({ "id": "i", "status": "requires_action", "usage": usage });
    events.push(json!({ "event_type": "interaction.completed", "interaction": whole }));
    whole["steps"] = steps.into();
    Written { whole, events }
}

fn converse(names: &[&str], args: &Value) -> Written {
    let rest = |index: usize, delta| {
        [
            json!({ "contentBlockDelta": { "contentBlockIndex": index, "delta": delta } }),
            json!({ "contentBlockStop": { "contentBlockIndex": index } }),
        ]
    };
    let mut content = vec![json!({ "text": "Sure." })];
    let mut events = vec![json!({ "messageStart": { "role": "assistant" } })];
    events.extend(rest(0, content[0].clone()));
    for (index, name) in (1..).zip(names) {
        let start = json!({ "toolUse": { "toolUseId": name, "name": name } });
        events.push(json!({ "contentBlockStart": { "contentBlockIndex": index, "start": start } }));
        events.extend(rest(index, json!({ "toolUse": { "input": args.to_string() } })));
        content.push(json!({ "toolUse": { "toolUseId": name, "name": name, "input": args } }));
    }
    let usage = json!({ "inputTokens": 10, "outputTokens": 100, "totalTokens": 110 });
    events.extend([
        json!({ "messageStop": { "stopReason": "tool_use" } }),
        json!({ "metadata": { "usage": usage } }),
    ]);
    let output = json!({ "message": { "role": "assistant", "content": content } });
    Written { whole: json!({ "output": output, "stopReason": "tool_use", "usage": usage }), events }
}
