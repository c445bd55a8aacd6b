//! Reading and pricing usage. Expected costs are in millionths of a dollar: tokens times the listed rate.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;

#[track_caller]
fn assert_cost(call: &ModelCall, content_type: &str, reply: &[u8], micro_usd: f64) {
    let usage = read(call, content_type, reply, 7).1.usage.unwrap();
    assert_eq!(quote(call).cost(&usage), Money::from_usd(micro_usd / 1e6), "{usage:?}");
}

#[track_caller]
fn assert_json_cost(url: &str, request: &Value, reply: &Value, micro_usd: f64) {
    assert_cost(&call(url, request), JSON, reply.to_string().as_bytes(), micro_usd);
}

fn claude_events() -> [Value; 3] {
    let usage = json!({"input_tokens": 10, "output_tokens": 1, "cache_read_input_tokens": 1000,
        "cache_creation_input_tokens": 300,
        "cache_creation": {"ephemeral_5m_input_tokens": 100, "ephemeral_1h_input_tokens": 200}});
    [
        json!({"type": "message_start", "message": {"model": "claude-sonnet-4-5-20250929", "usage": usage}}),
        json!({"type": "message_delta", "usage": {"output_tokens": 20, "input_tokens": null}}),
        json!({"type": "message_delta", "usage": {"output_tokens": 50, "cache_creation_input_tokens": 300}}),
    ]
}
const CLAUDE_COST: f64 = 10.0 * 3.0 + 1000.0 * 0.3 + 100.0 * 3.75 + 200.0 * 6.0 + 50.0 * 15.0;

#[test]
fn usage_on_an_incomplete_response_is_kept() {
    let response = json!({"incomplete_details": {"reason": "max_output_tokens"}, "usage": {"input_tokens": 10, "output_tokens": 16}});
    let reply = sse(&[json!({"type": "response.incomplete", "response": response})]);
    let call = call(RESPONSES, &json!({"model": "gpt-4o"}));
    assert_cost(&call, SSE, &reply, 10.0 * 2.5 + 16.0 * 10.0);
    assert!(read(&call, SSE, &reply, 7).1.hit_limit);
}

#[test]
fn cumulative_counts_are_not_summed_and_a_broken_stream_has_no_usage() {
    let chat = |tokens: u64, reason: Value| json!({"choices": [{"finish_reason": reason}], "usage": {"prompt_tokens": 10, "completion_tokens": tokens}});
    let gemini = |tokens: u64, reason: Value| {
        let usage = json!({"promptTokenCount": 10, "candidatesTokenCount": tokens, "thoughtsTokenCount": 5, "totalTokenCount": tokens + 15});
        json!({"candidates": [{"finishReason": reason}], "usageMetadata": usage})
    };
    let gemini_events = vec![gemini(1, Value::Null), gemini(9, json!("STOP"))];
    assert_json_cost(GEMINI, &json!({}), &json!(gemini_events), 10.0 * 0.5 + 14.0 * 3.0);
    for (url, model, events, cost) in [
        (MESSAGES, "claude-sonnet-4-5", claude_events().to_vec(), CLAUDE_COST),
        (CHAT, "gpt-4o", vec![chat(1, Value::Null), chat(9, json!("stop"))], 10.0 * 2.5 + 9.0 * 10.0),
        (GEMINI, "", gemini_events, 10.0 * 0.5 + 14.0 * 3.0),
    ] {
        let call = call(url, &small(model, json!({})));
        assert_cost(&call, SSE, &sse(&events), cost);
        assert_eq!(read(&call, SSE, &sse(&events[..1]), 7).1.usage, None, "{url}");
    }
}

#[test]
fn the_served_tier_is_billed_not_the_requested_one() {
    for (asked, served, factor) in [
        ("priority", "default", 1.0),
        ("auto", "priority", 2.0),
        ("flex", "flex", 0.5),
        ("priority", "", 2.0),
    ] {
        let reply = json!({"service_tier": served, "usage": {"input_tokens": 100, "output_tokens": 100}});
        assert_json_cost(
            RESPONSES,
            &json!({"model": "gpt-5", "service_tier": asked}),
            &reply,
            1125.0 * factor,
        );
    }
}

#[test]
fn a_long_prompt_reprices_the_whole_call_cached_tokens_included() {
    let request = small("claude-sonnet-4-5", json!({}));
    let reply = |input: u64| json!({"usage": {"input_tokens": input, "cache_read_input_tokens": 199_990, "output_tokens": 10}});
    assert_json_cost(MESSAGES, &request, &reply(10), 10.0 * 3.0 + 199_990.0 * 0.3 + 10.0 * 15.0);
    assert_json_cost(MESSAGES, &request, &reply(11), 11.0 * 6.0 + 199_990.0 * 0.6 + 10.0 * 22.5);
}

#[test]
fn openai_cache_reads_and_both_kinds_of_write_are_priced() {
    let details = json!({"cached_tokens": 500, "cache_write_tokens": 300, "cache_write_tokens_details": {"ttl_12h_tokens": 100}});
    let reply = json!({"usage": {"input_tokens": 1000, "input_tokens_details": details, "output_tokens": 0}});
    assert_json_cost(
        RESPONSES,
        &json!({"model": "gpt-5.6"}),
        &reply,
        200.0 * 5.0 + 500.0 * 0.5 + 200.0 * 6.25 + 100.0 * 12.5,
    );
}

#[test]
fn searches_and_advisors_are_added() {
    let passes = json!([{"type": "message", "input_tokens": 10}, {"type": "advisor_message", "model": "claude-opus-4-8", "input_tokens": 100}]);
    let reply = json!({"usage": {"input_tokens": 10, "iterations": passes, "server_tool_use": {"web_search_requests": 2}}});
    assert_json_cost(MESSAGES, &small("claude-sonnet-4-5", json!({})), &reply, 30.0 + 500.0 + 20_000.0);
}

#[test]
fn only_a_provider_that_bills_by_its_own_figure_is_believed() {
    let usage = json!({"prompt_tokens": 100, "cost": 0.001, "is_byok": true, "cost_details": {"upstream_inference_cost": 0.02}});
    let reply = json!({"usage": usage});
    assert_json_cost(
        "https://openrouter.ai/api/v1/chat/completions",
        &small("openai/gpt-4o", json!({})),
        &reply,
        21_000.0,
    );
    assert_json_cost(CHAT, &small("gpt-4o", json!({})), &reply, 250.0);
}

#[test]
fn the_users_price_covers_the_dated_name_in_the_reply() {
    let quote =
        local_quote(&small("gpt-4o", json!({})), "model = 'GPT-4o'\ninput_per_mtok = 1\noutput_per_mtok = 4");
    let tokens = Tokens { input: 500_000, cache_read: 500_000, ..Tokens::default() };
    let usage = Usage { model: Some("gpt-4o-2024-08-06".to_owned()), tokens, ..Usage::default() };
    // gpt-4o reads its cache at half price.
    assert_eq!(quote.cost(&usage), Money::from_usd(0.75));
}

#[test]
fn a_websocket_call_is_reserved_and_settled() {
    let create = json!({"type": "response.create", "stream_id": "a", "model": "gpt-4o", "input": "hi"});
    let Ok(ClientFrame::Call { call, lane }) = client_frame(&route(RESPONSES), create.to_string().into())
    else {
        panic!()
    };
    let frame = |kind: &str| {
        let response = json!({"id": "r", "usage": {"input_tokens": 10, "output_tokens": 1}});
        server_frame(json!({"type": kind, "stream_id": "a", "response": response}).to_string().as_bytes())
    };
    assert_eq!(frame("response.created"), ServerFrame::Started { lane, id: "r".to_owned() });
    let ServerFrame::Finished { outcome, .. } = frame("response.completed") else { panic!() };
    assert_eq!(quote(&call).cost(&outcome.usage.unwrap()), Money::from_usd(35e-6));
}

#[test]
fn a_background_job_is_unfinished_until_it_is_read_with_usage() {
    let usage = json!({"input_tokens": 1, "total_input_tokens": 1, "total_tokens": 1});
    for url in [RESPONSES, INTERACTIONS] {
        let reply = |status: &str| json!({"id": "j", "status": status, "usage": usage}).to_string();
        let call = call(url, &json!({"model": "m", "background": true}));
        let started = read(&call, JSON, reply("in_progress").as_bytes(), 7).1;
        assert_eq!(started, Outcome { id: Some("j".to_owned()), unfinished: true, ..Outcome::default() });

        let Endpoint::Stored { route, .. } = endpoint(Method::GET, &format!("{url}/j")) else { panic!() };
        let mut reader = route.reader(&HeaderMap::new());
        reader.feed(reply("completed").into());
        let outcome = reader.finish().1;
        assert!(!outcome.unfinished && outcome.usage.unwrap().tokens.input == 1);
    }
}

#[test]
fn a_streamed_interaction_counts_thoughts() {
    let usage = json!({"total_input_tokens": 10, "total_output_tokens": 2, "total_thought_tokens": 5, "total_tokens": 17});
    let reply = sse(&[
        json!({"event_type": "interaction.completed", "interaction": {"status": "completed", "usage": usage}}),
    ]);
    assert_cost(&call(INTERACTIONS, &json!({"model": "gemini-3-flash-preview"})), SSE, &reply, 5.0 + 21.0);
}

#[test]
fn bedrock_streams_are_read_and_a_corrupt_one_has_no_usage() {
    let usage = json!({"inputTokens": 10, "outputTokens": 50, "cacheReadInputTokens": 1000,
        "cacheWriteInputTokens": 300, "cacheDetails": [{"ttl": "1h", "inputTokens": 200}]});
    let converse = aws_events(&[
        ("messageStop", json!({"stopReason": "end_turn"})),
        ("metadata", json!({"usage": usage})),
    ]);
    let invoke = aws_events(
        &claude_events().map(|event| ("chunk", json!({"bytes": BASE64_STANDARD.encode(event.to_string())}))),
    );
    for (operation, mut reply) in [("converse-stream", converse), ("invoke-with-response-stream", invoke)] {
        let call = call(&format!("{BEDROCK_CLAUDE}/{operation}"), &json!({}));
        assert_cost(&call, AWS_EVENTS, &reply, CLAUDE_COST);
        *reply.last_mut().unwrap() ^= 1;
        assert_eq!(read(&call, AWS_EVENTS, &reply, 7), (reply.clone(), Outcome::default()));
    }
}

#[test]
fn other_vendors_on_bedrock_are_counted_from_headers() {
    let call = call(
        "https://bedrock-runtime.us-east-1.amazonaws.com/model/meta.llama3/invoke",
        &json!({"prompt": "hi"}),
    );
    let counts =
        headers(&[("x-amzn-bedrock-input-token-count", "3"), ("x-amzn-bedrock-output-token-count", "4")]);
    assert_eq!(
        call.reader(&counts).finish().1.usage.unwrap().tokens,
        Tokens { input: 3, output: 4, ..Tokens::default() }
    );
}
