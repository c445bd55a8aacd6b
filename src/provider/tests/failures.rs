//! Streams that end in an error.

use aws_smithy_types::event_stream::{Header, HeaderValue, Message};

use super::*;

fn failure(url: &str, content_type: &str, reply: &[u8]) -> Option<(bool, Option<u64>, Option<u64>)> {
    let failure = read(&call(url, &small("m", json!({}))), content_type, reply, 7).1.failure?;
    Some((
        failure.was_rejected,
        failure.reported.map(|usage| usage.tokens.prompt()),
        failure.unreported_output,
    ))
}

#[test]
fn each_format_tells_the_usage_so_far_and_whether_output_had_begun() {
    let start =
        json!({"type": "message_start", "message": {"usage": {"input_tokens": 70, "output_tokens": 1}}});
    let block = |kind| json!({"type": "content_block_start", "content_block": {"type": kind}});
    let overloaded = json!({"type": "error", "error": {"type": "overloaded_error"}});
    let delta = |delta| json!({"choices": [{"delta": delta}]});
    let error = |code| json!({"error": {"code": code, "type": "invalid_request_error"}});
    let (role, broken) =
        (delta(json!({"role": "assistant", "content": ""})), json!({"error": {"type": "server_error"}}));
    let counts = json!({"promptTokenCount": 70, "candidatesTokenCount": 5, "totalTokenCount": 75});
    let counted = json!({"candidates": [{}], "usageMetadata": counts});
    let unavailable = json!({"error": {"code": 503, "status": "UNAVAILABLE"}});
    let reasoning = json!({"type": "response.output_item.added", "item": {"type": "reasoning"}});
    let created = json!({"event_type": "interaction.created", "interaction": {}});
    let text_bytes = block("text").to_string().len() as u64;
    for (url, events, expected) in [
        (MESSAGES, json!([start, overloaded]), Some((false, Some(70), Some(0)))),
        (MESSAGES, json!([start, block("text"), overloaded]), Some((false, Some(70), Some(text_bytes)))),
        (MESSAGES, json!([start, block("thinking"), overloaded]), Some((false, Some(70), None))),
        (MESSAGES, json!([start, block("text")]), None),
        (CHAT, json!([role, broken, "[DONE]"]), Some((false, None, Some(0)))),
        (CHAT, json!([delta(json!({"content": "Hi"})), broken]), Some((false, None, None))),
        (CHAT, json!([error("too_long")]), Some((true, None, Some(0)))),
        (CHAT, json!([error("tool_use_failed")]), Some((false, None, None))),
        (RESPONSES, json!([reasoning, overloaded]), Some((false, None, None))),
        (GEMINI, json!([unavailable]), Some((true, None, Some(0)))),
        (GEMINI, json!([counted, unavailable]), Some((false, Some(70), Some(0)))),
        (INTERACTIONS, json!([created, {"event_type": "error", "error": {}}]), Some((false, None, Some(0)))),
    ] {
        let stream =
            String::from_utf8(sse(events.as_array().unwrap())).unwrap().replace("\"[DONE]\"", "[DONE]");
        assert_eq!(failure(url, SSE, stream.as_bytes()), expected, "{events}");
    }
    let bare = [sse(&[counted]), unavailable.to_string().into_bytes()].concat();
    assert_eq!(failure(GEMINI, SSE, &bare), Some((false, Some(70), Some(0))));
}

#[test]
fn so_does_an_exception_from_bedrock() {
    let start = ("messageStart", json!({"role": "assistant"}));
    let delta = ("contentBlockDelta", json!({"delta": {"text": "Hi"}}));
    for (events, exception, expected) in [
        (vec![start.clone()], "throttlingException", (true, None, Some(0))),
        (vec![start.clone()], "internalServerException", (false, None, Some(0))),
        (vec![start, delta], "throttlingException", (false, None, None)),
    ] {
        let mut stream = aws_events(&events);
        let message = Message::new("{}")
            .add_header(Header::new(":exception-type", HeaderValue::String(exception.into())));
        aws_smithy_eventstream::frame::write_message_to(&message, &mut stream).unwrap();
        assert_eq!(
            failure(&format!("{BEDROCK_CLAUDE}/converse-stream"), AWS_EVENTS, &stream),
            Some(expected)
        );
    }
}
