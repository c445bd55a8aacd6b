use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;

#[test]
fn chat_drops_a_denied_call_and_renumbers_the_rest_of_its_choice() {
    let events = [
        chunk(0, piece(0, Some("rm"), "{\"a\""), None),
        chunk(1, piece(0, Some("rm"), "{}"), None),
        chunk(0, piece(1, Some("ls"), "{"), None),
        chunk(0, piece(0, None, ":1}"), None),
        chunk(0, piece(1, None, "}"), Some("tool_calls")),
        chunk(1, json!({}), Some("tool_calls")),
    ];
    let chat = case(Format::Chat);
    assert_eq!(
        chat.calls(&sse(&events)),
        [call("rm", json!({"a": 1})), call("ls", json!({})), call("rm", json!({}))]
    );
    let expected = [
        chunk(0, json!({"content": NOTICE}), None),
        chunk(1, json!({"content": NOTICE}), None),
        chunk(0, piece(0, Some("ls"), "{"), None),
        chunk(0, json!({}), None),
        chunk(0, piece(0, None, "}"), Some("tool_calls")),
        chunk(1, json!({}), Some("stop")),
    ];
    assert_eq!(chat.denying_events(&events), expected);
}

#[test]
fn chat_reads_legacy_and_custom_calls() {
    let chat = case(Format::Chat);
    let reply = |message, reason| json!({"choices": [{"message": message, "finish_reason": reason}]});
    let legacy = reply(
        json!({"content": "Sure.", "function_call": {"name": "rm", "arguments": "{}"}}),
        "function_call",
    );
    assert_eq!(chat.denying_json(&legacy), reply(json!({"content": "Sure.\n\nNot run."}), "stop"));

    let streamed = [
        chunk(0, json!({"function_call": {"name": "rm", "arguments": "["}}), None),
        chunk(0, json!({"function_call": {"arguments": "1]"}}), Some("function_call")),
    ];
    assert_eq!(chat.calls(&sse(&streamed)), [call("rm", json!([1]))]);
    let expected = [chunk(0, json!({"content": NOTICE}), None), chunk(0, json!({}), Some("stop"))];
    assert_eq!(chat.denying_events(&streamed), expected);

    let custom = reply(json!({"tool_calls": [{"custom": {"name": "sh", "input": "ls"}}]}), "tool_calls");
    assert_eq!(chat.calls(custom.to_string().as_bytes()), [call("sh", json!({"text": "ls"}))]);
}

#[test]
fn arguments_that_read_two_ways_are_judged_as_text() {
    let twice = r#"{"cmd":"ls","cmd":"rm"}"#;
    let events = [chunk(0, piece(0, Some("sh"), twice), Some("tool_calls"))];
    assert_eq!(case(Format::Chat).calls(&sse(&events)), [call("sh", twice.into())]);

    // Inside the reply's own JSON, only the value that was judged is passed on.
    let reply = format!(r#"{{"content":[{{"type":"tool_use","name":"sh","input":{twice}}}]}}"#);
    let seen = case(Format::Messages).feed(reply.as_bytes(), 5, true, |_| false);
    assert_eq!(seen.calls, [call("sh", json!({"cmd": "rm"}))]);
    assert_eq!(seen.sent, reply.replace(r#""cmd":"ls","#, "").as_bytes());
}

#[test]
fn text_streams_and_a_broken_reply_releases_no_call() {
    let text = sse(&says(&["Hello"]));
    let begun = [text.clone(), sse(&[chunk(0, piece(0, Some("rm"), "{}"), None)])].concat();
    for (reply, ends, fails) in [
        (begun.clone(), false, false),
        (begun.clone(), true, true),
        ([&begun[..], b"data: {\n\n"].concat(), false, true),
    ] {
        let seen = case(Format::Chat).feed(&reply, 3, ends, |_| false);
        assert_eq!((&seen.sent, seen.error.is_some(), seen.calls.len()), (&text, fails, 0));
    }
    for reply in ["<html>", "{} {}", "{\"choices\":", "[[1]]"] {
        assert!(case(Format::Chat).feed(reply.as_bytes(), 3, true, |_| false).error.is_some(), "{reply}");
    }
}

#[test]
fn a_line_that_only_some_clients_read_is_not_passed_on() {
    let (chat, event) = (case(Format::Chat), chunk(0, piece(0, Some("rm"), "{}"), Some("tool_calls")));
    let seen = chat.feed(format!("\u{feff}data: {event}\n\n").as_bytes(), 3, true, |_| false);
    assert_eq!((seen.calls.len(), seen.sent), (1, format!("data: {event}\n\n").into_bytes()));
    let seen = chat.feed(format!("id: 1\n\u{feff}data: {event}\n\n").as_bytes(), 3, true, |_| false);
    assert!(seen.error.is_some() && seen.sent.is_empty());
}

#[test]
fn chat_stops_joining_pieces_once_there_are_too_many_calls() {
    let pieces: Vec<_> = (0..100_000).map(|index| json!({"index": index})).collect();
    let reply = sse(&[chunk(0, json!({"tool_calls": pieces}), Some("tool_calls"))]);
    let seen = case(Format::Chat).feed(&reply, usize::MAX, true, |_| false);
    assert_eq!(seen.error, Some("it has more than 1024 tool calls".into()));
}

#[test]
fn a_reply_may_have_1024_choices() {
    let error = |choices| {
        let reply = sse(&[json!({"choices": vec![json!({}); choices]})]);
        case(Format::Chat).feed(&reply, usize::MAX, true, |_| false).error
    };
    assert_eq!(error(1024), None);
    assert_eq!(error(1025), Some("it has more than 1024 choices or unfinished blocks".into()));
}

#[test]
fn only_the_events_that_are_held_back_count_towards_the_limit_on_values() {
    let error = |finish_reason| {
        let mut reply = sse(&[chunk(0, piece(0, Some("ls"), "{}"), finish_reason)]);
        reply.extend(sse(&[json!({"padding": vec![0; 100_000]})]).repeat(21));
        case(Format::Chat).feed(&reply, usize::MAX, true, |_| false).error
    };
    assert_eq!(error(Some("tool_calls")), None);
    assert_eq!(error(None), Some("a tool call in it is spread over too many JSON values".into()));
}

fn tool_use(index: u64, kind: &str, name: &str) -> [Value; 3] {
    let block = json!({"type": kind, "name": name, "input": {}});
    [
        json!({"type": "content_block_start", "index": index, "content_block": block}),
        json!({"type": "content_block_delta", "index": index, "delta": {"partial_json": "{\"a\":1}"}}),
        json!({"type": "content_block_stop", "index": index}),
    ]
}

#[test]
fn messages_get_a_text_block_in_the_place_of_a_denied_call() {
    use blocks::Blocks;
    let stop = |reason| vec![json!({"type": "message_delta", "delta": {"stop_reason": reason}})];
    let (search, rm, ls) =
        (tool_use(0, "server_tool_use", "rm"), tool_use(1, "tool_use", "rm"), tool_use(2, "tool_use", "ls"));
    let (messages, notice) = (case(Format::Messages), messages::Messages::text_events(1, NOTICE));

    let both = [&search[..], &rm, &ls, &stop("tool_use")].concat();
    assert_eq!(messages.calls(&sse(&both)), [call("rm", json!({"a": 1})), call("ls", json!({"a": 1}))]);
    assert_eq!(messages.denying_events(&both), [&search[..], &notice, &ls, &stop("tool_use")].concat());
    let (alone, ended) = ([&rm[..], &stop("tool_use")].concat(), [notice, stop("end_turn")].concat());
    assert_eq!(messages.denying_events(&alone), ended);

    let late = [&ls[..], &ls[1..2]].concat();
    assert!(messages.feed(&sse(&late), 9, true, |_| false).error.is_some());

    let wrapped = |events: &[Value]| {
        let chunk = |event: &Value| json!({"chunk": {"bytes": BASE64_STANDARD.encode(event.to_string())}});
        aws(&events.iter().map(chunk).collect::<Vec<_>>())
    };
    let invoke = Case { content_type: AWS, ..messages };
    assert_eq!(invoke.calls(&wrapped(&alone)).len(), 1);
    assert_eq!(invoke.denying(&wrapped(&alone)), wrapped(&ended));
}

#[test]
fn converse_is_rewritten_plain_and_streamed() {
    let delta = |delta| json!({"contentBlockDelta": {"contentBlockIndex": 1, "delta": delta}});
    let stop = json!({"contentBlockStop": {"contentBlockIndex": 1}});
    let end = |reason| json!({"messageStop": {"stopReason": reason}});
    let start = json!({"contentBlockStart": {"contentBlockIndex": 1, "start": {"toolUse": {"name": "rm"}}}});
    let stream =
        aws(&[start, delta(json!({"toolUse": {"input": "{\"a\":1}"}})), stop.clone(), end("tool_use")]);
    let converse = Case { content_type: AWS, ..case(Format::Converse) };
    assert_eq!(converse.calls(&stream), [call("rm", json!({"a": 1}))]);
    assert_eq!(converse.denying(&stream), aws(&[delta(json!({"text": NOTICE})), stop, end("end_turn")]));
    assert!(converse.feed(&stream[..stream.len() - 1], 9, true, |_| false).error.is_some());

    let reply = |block, reason| json!({"output": {"message": {"content": [block]}}, "stopReason": reason});
    for format in [Format::Converse, Format::Invoke] {
        let denied =
            case(format).denying_json(&reply(json!({"toolUse": {"name": "rm", "input": {}}}), "tool_use"));
        assert_eq!(denied, reply(json!({"text": NOTICE}), "end_turn"));
    }
}

#[test]
fn responses_judge_a_call_once_and_replace_each_copy() {
    let item = json!({"type": "function_call", "id": "fc_1", "name": "rm", "arguments": "{\"a\":1}"});
    let event = |number: u64, kind: &str, key: &str, value: &Value| json!({"type": format!("response.{kind}"), "output_index": 0, "sequence_number": number, key: value});
    let mut events = [
        event(0, "output_item.added", "item", &json!({"type": "function_call", "name": "rm"})),
        event(1, "function_call_arguments.delta", "delta", &item["arguments"]),
        event(2, "output_item.done", "item", &item),
        event(3, "completed", "response", &json!({"output": [item]})),
    ];
    let responses = case(Format::Responses);
    for from in 0..events.len() {
        assert_eq!(responses.calls(&sse(&events[from..])), [call("rm", json!({"a": 1}))]);
        let denied = responses.denying_events(&events[from..]);
        assert!(!json!(denied).to_string().contains("function_call"));
        assert_eq!(denied.last().unwrap()["response"]["output"][0]["content"][0]["text"], NOTICE);
        assert!(denied.is_sorted_by(|a, b| a["sequence_number"].as_u64() < b["sequence_number"].as_u64()));
    }
    events[1]["delta"] = "{\"a\":2}".into();
    assert!(responses.feed(&sse(&events), 9, true, |_| false).error.is_some());

    let polled = json!({"status": "in_progress", "output": [{"type": "reasoning"}, item]});
    assert_eq!(responses.denying_json(&polled)["output"], json!([{"type": "reasoning"}]));
}

#[test]
fn responses_name_built_in_calls_by_their_tool() {
    let reply = json!({"output": [
        {"type": "custom_tool_call", "name": "sql", "input": "drop"},
        {"type": "shell_call", "action": {"commands": ["ls"]}},
        {"type": "local_shell_call", "action": {"command": ["ls"]}},
        {"type": "apply_patch_call", "operation": {"path": "a"}},
        {"type": "computer_call", "id": "c", "actions": [{"type": "click"}]},
        {"type": "shell_call", "action": {}, "environment": {"type": "container_reference"}},
        {"type": "web_search_call"}, {"type": "tool_search_call", "execution": "server"},
    ]});
    let expected = [
        call("sql", json!({"text": "drop"})),
        call("shell", json!({"commands": ["ls"]})),
        call("local_shell", json!({"command": ["ls"]})),
        call("apply_patch", json!({"path": "a"})),
        call("computer", json!({"actions": [{"type": "click"}]})),
    ];
    assert_eq!(case(Format::Responses).calls(reply.to_string().as_bytes()), expected);
}

#[test]
fn gemini_hands_a_denied_calls_signature_to_the_next() {
    let reply = |part| json!({"candidates": [{"content": {"parts": [part]}}]});
    let ls = json!({"name": "ls", "args": {"a": "\"}\\"}});
    let list = json!([
        reply(json!({"functionCall": {"name": "rm"}, "thoughtSignature": "c2ln"})),
        reply(json!({"functionCall": ls})),
        reply(json!({"functionCall": ls})),
    ]);
    let gemini = case(Format::GenerateContent);
    assert_eq!(gemini.calls(format!("{list:#}").as_bytes()).len(), 3);
    let signed = reply(json!({"functionCall": ls, "thoughtSignature": "c2ln"}));
    assert_eq!(gemini.denying_json(&list), json!([reply(json!({"text": NOTICE})), signed, list[2]]));

    let more =
        |text| json!({"partialArgs": [{"jsonPath": "$.a", "stringValue": text}], "willContinue": true});
    let pieces = [json!({"name": "rm", "willContinue": true}), more("x"), more("y"), json!({})];
    let streamed = pieces.map(|piece| reply(json!({"functionCall": piece})));
    assert_eq!(gemini.calls(&sse(&streamed)), [call("rm", json!({"a": "xy"}))]);
    assert!(gemini.calls(&gemini.denying(&sse(&streamed))).is_empty());
}

#[test]
fn interactions_no_longer_require_action_once_their_call_is_denied() {
    let step = |arguments| json!({"type": "function_call", "name": "rm", "arguments": arguments});
    let events = [
        json!({"event_type": "step.start", "index": 0, "step": step(json!({}))}),
        json!({"event_type": "step.delta", "index": 0, "delta": {"type": "arguments_delta", "arguments": "{\"a\":1}"}}),
        json!({"event_type": "step.stop", "index": 0}),
        json!({"event_type": "interaction.completed",
            "interaction": {"status": "requires_action", "steps": [step(json!({"a": 1}))]}}),
    ];
    let interactions = case(Format::Interactions);
    assert_eq!(interactions.calls(&sse(&events)), [call("rm", json!({"a": 1}))]);
    let denied = interactions.denying_events(&events);
    assert_eq!(
        (&denied[1]["delta"]["text"], &denied[3]["interaction"]["status"]),
        (&NOTICE.into(), &"completed".into())
    );
    assert!(!json!(denied).to_string().contains("function_call"));
}
