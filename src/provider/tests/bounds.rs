//! Worst cases: high enough, and no higher than they need be.

use super::*;

fn worst(url: &str, body: &Value) -> f64 {
    let quote = quote(&call(url, body));
    assert_eq!(quote.unbounded(), None);
    quote.worst_case(quote.output_tokens()).usd()
}

#[test]
fn a_small_call_reserves_little_more_than_its_output() {
    for (url, model, output_rate) in [(CHAT, "gpt-4o-mini", 0.6), (MESSAGES, "claude-sonnet-4-5", 15.0)] {
        let ratio = worst(url, &small(model, json!({"max_tokens": 1024}))) / (1024.0 * output_rate / 1e6);
        assert!((1.0..1.15).contains(&ratio), "{model}: {ratio}");
    }
}

#[test]
fn what_raises_the_price_raises_the_bound() {
    let long_cache =
        json!([{"type": "text", "text": "x", "cache_control": {"type": "ephemeral", "ttl": "1h"}}]);
    for (url, model, extra, least_ratio) in [
        (CHAT, "gpt-4o", json!({"n": 8}), 7.0),
        (CHAT, "gpt-5", json!({"service_tier": "priority"}), 2.0),
        (CHAT, "gpt-5", json!({"service_tier": "flex"}), 1.0),
        (CHAT, "gpt-5.6", json!({"prompt_cache_options": {"ttl": "12h"}}), 1.06),
        (CHAT, "gpt-4o", json!({"prediction": {"content": "x".repeat(2000)}}), 2.9),
        (MESSAGES, "claude-opus-5", json!({"speed": "fast"}), 2.0),
        (MESSAGES, "claude-opus-5", json!({"inference_geo": "us"}), 1.1),
        (MESSAGES, "claude-opus-5", json!({"system": long_cache}), 1.08),
    ] {
        let mut body = small(model, extra);
        body["max_tokens"] = json!(1000);
        let ratio = worst(url, &body) / worst(url, &small(model, json!({"max_tokens": 1000})));
        assert!(ratio >= least_ratio, "{ratio}: {body}");
    }
}

#[test]
fn media_and_stored_context_are_bounded_by_the_window_or_a_count() {
    let document = json!({"type": "document", "source": {"type": "url", "url": "https://example.org/a.pdf"}});
    let in_result = json!([{"role": "user", "content": [{"type": "tool_result", "content": [document]}]}]);
    let in_reply = json!({"function_response": {"parts": [{"file_data": {}}]}});
    for (url, body) in [
        (RESPONSES, json!({"model": "gpt-4o", "previous_response_id": "resp_1"})),
        (RESPONSES, json!({"model": "gpt-4o", "input": [{"id": "msg_1"}]})),
        (RESPONSES, json!({"model": "gpt-4o", "input": [{"type": "reasoning", "id": "rs_1"}]})),
        (RESPONSES, json!({"model": "gpt-4o", "input": [{"type": "not_yet_invented"}]})),
        (CHAT, json!({"model": "gpt-4o", "messages": [{"role": "assistant", "audio": {"id": "a"}}]})),
        (MESSAGES, json!({"model": "claude-sonnet-4-5", "messages": in_result})),
        (GEMINI, json!({"contents": {"parts": in_reply}})),
        (GEMINI, json!({"cached_content": "cachedContents/1"})),
    ] {
        let quote = quote(&call(url, &body));
        assert!(quote.unbounded().is_none() && quote.input_tokens() >= 128_000, "{body}");
        assert!(quote.with_input_tokens(500).worst_case(256).usd() < 0.01);
    }
}

#[test]
fn words_in_schemas_and_arguments_do_not_count_as_media() {
    let schema = json!({"type": "image", "image_url": "x", "tools": [{"type": "web_search"}]});
    let messages = json!([{"role": "assistant", "content": [{"type": "tool_use", "input": schema}]}]);
    let body =
        json!({"model": "claude-sonnet-4-5", "messages": messages, "tools": [{"input_schema": schema}]});
    let quote = quote(&call(MESSAGES, &body));
    assert!(quote.unbounded().is_none() && quote.input_tokens() < 2000);
}

#[test]
fn references_to_one_tool_each_count_its_definition() {
    let content = vec![json!({"type": "tool_reference", "tool_name": "t"}); 50];
    let extra = json!({"tools": [{"description": "x".repeat(1000)}], "messages": [{"role": "user", "content": content}]});
    assert!(quote(&call(MESSAGES, &small("claude-sonnet-4-5", extra))).input_tokens() > 50_000);
}

#[test]
fn work_that_the_provider_repeats_is_unbounded_wherever_it_is_declared() {
    let added = json!({"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"type": "web_fetch_20250910"}}});
    let openrouter = "https://openrouter.ai/api/v1/chat/completions";
    let converse = format!("{BEDROCK_CLAUDE}/converse");
    for (url, model, extra) in [
        (RESPONSES, "gpt-5", json!({"tools": [{"type": "web_search"}]})),
        (
            RESPONSES,
            "gpt-5",
            json!({"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}),
        ),
        (RESPONSES, "gpt-5", json!({"tools": [{"type": "namespace", "tools": [{"type": "mcp"}]}]})),
        (RESPONSES, "gpt-5", json!({"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}]})),
        (RESPONSES, "gpt-5", json!({"prompt": {"id": "p"}})),
        (RESPONSES, "gpt-5", json!({"service_tier": "not_yet_invented"})),
        (MESSAGES, "claude-opus-5", json!({"messages": [{"role": "system", "content": [added]}]})),
        (MESSAGES, "claude-opus-5", json!({"fallbacks": "default"})),
        (MESSAGES, "claude-opus-5", json!({"context_management": {"edits": [{"type": "compact_20260112"}]}})),
        (GEMINI, "", json!({"tools": {"google_search": {}}})),
        (openrouter, "openai/gpt-5:online", json!({})),
        (openrouter, "openai/gpt-5", json!({"models": ["openai/o1-pro"]})),
        (&converse, "", json!({"toolConfig": {"tools": [{"systemTool": {}}]}})),
        (&converse, "", json!({"additionalModelRequestFields": {"max_tokens": 64000}})),
    ] {
        let body = small(model, extra);
        assert!(quote(&call(url, &body)).unbounded().is_some(), "{body}");
    }
}

#[test]
fn the_affordable_limit_is_the_largest_that_fits_and_stays_above_a_thinking_budget() {
    let extra = json!({"max_tokens": 64_000, "thinking": {"type": "enabled", "budget_tokens": 2000}});
    let quote = quote(&call(MESSAGES, &small("claude-sonnet-4-5", extra)));
    let money = Money::from_usd(0.10);
    let limit = quote.affordable_output(money).unwrap();
    assert!(quote.worst_case(limit) <= money && quote.worst_case(limit + 1) > money);
    assert_eq!(quote.least_output_tokens(), 2256);
    assert_eq!(quote.affordable_output(Money::from_usd(0.02)), None);
    assert_eq!(quote.affordable_output(Money::MAX), Some(64_000));
}

#[test]
fn a_request_with_no_limit_gets_the_models_maximum_or_needs_one() {
    let listed = quote(&call(CHAT, &small("gpt-4o", json!({}))));
    assert_eq!((listed.output_tokens(), listed.needs_limit()), (16_384, false));
    let body = small("mine", json!({}));
    assert!(local_quote(&body, "model = 'mine'\ninput_per_mtok = 1\noutput_per_mtok = 4").needs_limit());
    assert!(!local_quote(&body, "model = 'mine'\ninput_per_mtok = 0\noutput_per_mtok = 0").needs_limit());
}

#[test]
fn every_provider_has_bounded_prices() {
    let vertex = "us-east5-aiplatform.googleapis.com/v1/projects/p/locations/l/publishers";
    for (url, model) in [
        ("r.openai.azure.com/openai/deployments/gpt-4o/chat/completions", ""),
        (&format!("{vertex}/google/models/gemini-2.5-pro:generateContent"), ""),
        (&format!("{vertex}/anthropic/models/claude-sonnet-4-5@20250929:rawPredict"), ""),
        ("bedrock-runtime.us-east-1.amazonaws.com/model/us.amazon.nova-pro-v1:0/converse", ""),
        ("bedrock-runtime.us-east-1.amazonaws.com/model/meta.llama3-1-70b-instruct-v1:0/invoke", ""),
        ("generativelanguage.googleapis.com/v1beta/openai/chat/completions", "models/gemini-2.5-flash"),
        ("api.x.ai/v1/chat/completions", "grok-4.3"),
        ("api.together.xyz/v1/chat/completions", "meta-llama/Llama-3.3-70B-Instruct-Turbo"),
        ("dashscope-intl.aliyuncs.com/compatible-mode/v1/chat/completions", "qwen3-max"),
        ("api.openai.com/v1/embeddings", "text-embedding-3-small"),
    ] {
        let usd = worst(&format!("https://{url}"), &small(model, json!({})));
        assert!(usd > 0.0 && usd < 5.0, "{url}: {usd}");
    }
}

#[test]
fn bad_prices_are_refused_and_a_newer_file_is_used() {
    for rate in ["-1", "nan", "inf"] {
        assert!(
            toml::from_str::<PriceOverride>(&format!(
                "model = 'm'\ninput_per_mtok = {rate}\noutput_per_mtok = 1"
            ))
            .is_err()
        );
    }
    assert!(Prices::new(Vec::new(), Some(b"{")).is_err());
    let model =
        json!({"id": "next", "match": {"equals": "next"}, "prices": {"input_mtok": 1, "output_mtok": 7}});
    let file = json!([{"id": "openai", "name": "OpenAI", "api_pattern": "x", "models": [model]}]).to_string();
    let quote =
        Prices::new(Vec::new(), Some(file.as_bytes())).unwrap().quote(&call(CHAT, &small("next", json!({}))));
    let usage = Usage { tokens: Tokens { output: 1_000_000, ..Tokens::default() }, ..Usage::default() };
    assert_eq!(quote.unwrap().cost(&usage), Money::from_usd(7.0));
}
