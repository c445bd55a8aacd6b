//! What is refused, and what is sent.

use super::*;

fn sent(call: &ModelCall, limit: Option<u64>) -> Value {
    serde_json::from_slice(&call.body(limit)).unwrap()
}

#[test]
fn fields_that_could_be_read_in_two_ways_are_refused() {
    for (url, fields) in [
        (CHAT, r#""max_tokens":1,"max_tokens":9999"#),
        (CHAT, r#""max_tokens":1,"max\u005ftokens":9999"#),
        (CHAT, r#""max_tokens":1,"max_to\u212aens":9999"#),
        (CHAT, r#""MAX_TOKENS":1"#),
        (CHAT, r#""Model":"o1-pro""#),
        (CHAT, r#""n":"128""#),
        (CHAT, r#""n":1.5"#),
        (CHAT, r#""max_tokens":4294967297"#),
        (CHAT, r#""stream":"true""#),
        (CHAT, r#""stream":true,"stream_options":{"include_usage":true,"include_usage":false}"#),
        (MESSAGES, r#""tools":[{"type":"custom","type":"web_search_20250305"}]"#),
        (MESSAGES, r#""messages":[{"role":"user","content":[{"type":"text","Type":"image"}]}]"#),
        (GEMINI, r#""generationConfig":{"maxOutputTokens":1},"generation_config":{}"#),
        (GEMINI, r#""generationConfig":{"maxOutputTokens":1,"max_output_tokens":9999}"#),
    ] {
        assert!(parse(url, r#"{"model":"m"}"#).is_ok());
        assert!(parse(url, &format!(r#"{{"model":"m",{fields}}}"#)).is_err(), "{fields}");
    }
    assert!(parse(CHAT, r#"{"model":"m"} {"model":"o1-pro"}"#).is_err());
}

#[test]
fn endless_nesting_is_refused_in_content_and_ignored_in_schemas() {
    let nested = format!("{}1{}", r#"{"content":"#.repeat(100_000), "}".repeat(100_000));
    assert!(parse(CHAT, &format!(r#"{{"model":"m","messages":[{nested}]}}"#)).is_err());
    assert!(parse(MESSAGES, &format!(r#"{{"model":"m","tools":[{{"input_schema":{nested}}}]}}"#)).is_ok());
}

#[test]
fn a_body_that_needs_no_change_keeps_its_bytes() {
    let body = "{ \"model\": \"gpt-4o\",\n \"max_tokens\": 1e2 }";
    let call = parse(CHAT, body).unwrap();
    for limit in [None, Some(100), Some(5000)] {
        assert_eq!(call.body(limit), body);
    }
}

#[test]
fn the_limit_is_lowered_in_the_field_that_the_server_obeys() {
    let deepseek = "https://api.deepseek.com/chat/completions";
    let converse = format!("{BEDROCK_CLAUDE}/converse");
    for (url, given, expected) in [
        (CHAT, json!({}), json!({"max_completion_tokens": 300})),
        (CHAT, json!({"max_tokens": 900}), json!({"max_tokens": 300})),
        (
            CHAT,
            json!({"max_tokens": 5, "max_completion_tokens": 900}),
            json!({"max_tokens": 5, "max_completion_tokens": 300}),
        ),
        (CHAT, json!({"max_tokens": 5, "n_predict": -1}), json!({"max_tokens": 5, "n_predict": 5})),
        (deepseek, json!({}), json!({"max_tokens": 300})),
        (deepseek, json!({"max_completion_tokens": 5}), json!({"max_completion_tokens": 5, "max_tokens": 5})),
        (RESPONSES, json!({"max_output_tokens": null}), json!({"max_output_tokens": 300})),
        (MESSAGES, json!({"max_tokens": 900}), json!({"max_tokens": 300})),
        (GEMINI, json!({}), json!({"generationConfig": {"maxOutputTokens": 300}})),
        (
            GEMINI,
            json!({"generation_config": {"max_output_tokens": 900}}),
            json!({"generation_config": {"max_output_tokens": 300}}),
        ),
        (INTERACTIONS, json!({}), json!({"generation_config": {"max_output_tokens": 300}})),
        (
            &converse,
            json!({"inferenceConfig": {"topP": 1}}),
            json!({"inferenceConfig": {"topP": 1, "maxTokens": 300}}),
        ),
    ] {
        assert_eq!(sent(&call(url, &small("m", given)), Some(300)), small("m", expected), "{url}");
    }
}

#[test]
fn usage_is_asked_for_and_hidden_from_a_client_that_did_not_ask() {
    let filter = json!({"choices": [], "prompt_filter_results": []});
    let text = json!({"choices": [{"delta": {"content": "hi"}, "finish_reason": "length"}], "usage": null});
    let usage = json!({"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 4}});
    let done = b"data: [DONE]\n\n".to_vec();
    let reply = [sse(&[filter.clone(), text.clone(), usage]), done.clone()].concat();

    let unasked = call(CHAT, &small("gpt-4o", json!({"stream": true})));
    assert_eq!(sent(&unasked, None)["stream_options"], json!({"include_usage": true}));
    let (forwarded, outcome) = read(&unasked, SSE, &reply, 5);
    assert_eq!(forwarded, [sse(&[filter, text]), done].concat());
    assert!(outcome.hit_limit && outcome.usage.unwrap().tokens.output == 4);

    let asked =
        call(CHAT, &small("gpt-4o", json!({"stream": true, "stream_options": {"include_usage": true}})));
    assert_eq!(read(&asked, SSE, &reply, 5).0, reply);
    let mistral = call("https://api.mistral.ai/v1/chat/completions", &small("m", json!({"stream": true})));
    assert_eq!(sent(&mistral, None).get("stream_options"), None);
}

#[test]
fn counting_sends_only_what_the_count_endpoint_takes() {
    let claude = call(MESSAGES, &small("claude-sonnet-4-5", json!({"max_tokens": 9, "stream": true})));
    let count = claude.count_request().unwrap();
    assert_eq!(count.path, "/v1/messages/count_tokens");
    assert_eq!(count.body, small("claude-sonnet-4-5", json!({})).to_string());
    assert_eq!(claude.read_count(br#"{"input_tokens":1000}"#), Some(1082));
    assert_eq!(claude.read_count(br#"{"error":{}}"#), None);

    let count = call(GEMINI, &json!({"contents": []})).count_request().unwrap();
    assert_eq!(count.path, "/v1beta/models/gemini-3-flash-preview:countTokens");
    assert_eq!(
        count.body,
        r#"{"generateContentRequest":{"contents":[],"model":"models/gemini-3-flash-preview"}}"#
    );

    assert!(call(MESSAGES, &small("m", json!({"thread": {"type": "continue"}}))).count_request().is_none());
    assert!(call(CHAT, &small("gpt-4o", json!({}))).count_request().is_none());
}

#[test]
fn socket_frames_that_add_unreserved_work_are_unmeterable() {
    for kind in ["response.steer", "response.inject", "session.update"] {
        let frame = client_frame(&route(RESPONSES), json!({"type": kind}).to_string().into());
        assert!(matches!(frame, Ok(ClientFrame::Unmeterable(why)) if why.contains(kind)));
    }
    let two_types = r#"{"type":"response.cancel","type":"response.create"}"#;
    assert!(client_frame(&route(RESPONSES), two_types.into()).is_err());
}
