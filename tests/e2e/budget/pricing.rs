//! What a reply costs, including the mistakes that other gateways have made, and where prices come from.

use serde_json::json;

use super::*;

/// What the run is charged for one call that is answered with `events`.
async fn charge(api: Api, changes: Value, events: &[Value]) -> Value {
    let stream = sse(events);
    let origin = Origin::new(Transport::Tls, move |_| {
        std::future::ready(respond(200, &[("content-type", "text/event-stream")], full(stream.clone())))
    });
    let gate = start("limits.budget_usd = 50", &origin.await).await;
    gate.agent.send(api.call(&gate.agent, &with(api.request(true), changes))).await.assert_ok();
    let run = gate.settled_run().await;
    assert!(run["flagged"]["estimated"].is_null(), "{run}");
    run["spent_usd"].clone()
}

pub fn claude(start: Value, ends: &[u64]) -> Vec<Value> {
    let mut events = vec![json!({ "type": "message_start", "message": { "usage": start } })];
    events.extend(ends.iter().map(|written| {
        json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" }, "usage": { "output_tokens": written } })
    }));
    events.push(json!({ "type": "message_stop" }));
    events
}

#[tokio::test]
async fn usage_on_an_incomplete_response_is_charged() {
    let response = json!({ "status": "incomplete", "usage": { "input_tokens": 10, "output_tokens": 40 } });
    let events = [json!({ "type": "response.incomplete", "response": response })];
    assert_usd(&charge(Api::Responses, json!({}), &events).await, 0.040_01);
}

#[tokio::test]
async fn running_totals_in_a_stream_are_not_added_up() {
    let events = claude(json!({ "input_tokens": 10, "output_tokens": 1 }), &[20, 30]);
    assert_usd(&charge(Api::Messages, json!({}), &events).await, 0.030_01);

    let events = [(10, json!(null)), (20, json!(null)), (30, json!("stop"))].map(|(written, ending)| {
        json!({ "choices": [{ "finish_reason": ending }], "usage": { "prompt_tokens": 10, "completion_tokens": written } })
    });
    assert_usd(&charge(Api::Chat, json!({}), &events).await, 0.030_01);
}

#[tokio::test]
async fn the_tier_that_was_served_is_charged_and_not_the_one_asked_for() {
    let standard = (1000.0 * 1.25 + 100.0 * 10.0) / 1e6;
    for (asked, served, factor) in
        [("priority", "default", 1.0), ("auto", "priority", 2.0), ("flex", "flex", 0.5)]
    {
        let usage = json!({ "prompt_tokens": 1000, "completion_tokens": 100 });
        let events = [json!({ "service_tier": served, "choices": [], "usage": usage })];
        let request = json!({ "model": "gpt-5", "service_tier": asked });
        assert_usd(&charge(Api::Chat, request, &events).await, standard * factor);
    }
}

#[tokio::test]
async fn a_long_prompt_reprices_the_whole_call() {
    for (read, rates) in [(272_000, (2.5, 15.0)), (272_001, (5.0, 22.5))] {
        let events = [json!({ "choices": [], "usage": { "prompt_tokens": read, "completion_tokens": 100 } })];
        let expected = (f64::from(read) * rates.0 + 100.0 * rates.1) / 1e6;
        assert_usd(&charge(Api::Chat, json!({ "model": "gpt-5.4" }), &events).await, expected);
    }
}

#[tokio::test]
async fn cache_reads_and_both_kinds_of_write_are_priced() {
    let usage = json!({
        "input_tokens": 10, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": 500,
        "cache_creation": { "ephemeral_5m_input_tokens": 200, "ephemeral_1h_input_tokens": 300 },
    });
    let spent = charge(Api::Messages, json!({ "model": "claude-sonnet-4-5" }), &claude(usage, &[20])).await;
    assert_usd(&spent, (10.0 * 3.0 + 1000.0 * 0.3 + 200.0 * 3.75 + 300.0 * 6.0 + 20.0 * 15.0) / 1e6);
}

#[tokio::test]
async fn a_newer_price_file_is_loaded_and_a_bad_one_is_named() {
    let tollgate = Tollgate::with_providers("spend.price_file = 'prices.json'", &provider().await);
    std::fs::write(tollgate.path("prices.json"), "{").unwrap();
    tollgate.cli(&["serve"]).await.assert_failure(&["not a genai-prices data file"]);

    let prices = json!({ "input_mtok": 100, "output_mtok": 200 });
    let models = json!([{ "id": "gpt-next", "match": { "equals": "gpt-next" }, "prices": prices }]);
    let file = json!([{ "id": "openai", "name": "OpenAI", "api_pattern": "openai", "models": models }]);
    std::fs::write(tollgate.path("prices.json"), file.to_string()).unwrap();
    let gate = tollgate.start().await;

    let request = with(Api::Chat.request(false), json!({ "model": "gpt-next" }));
    gate.agent.send(Api::Chat.call(&gate.agent, &request)).await.assert_ok();
    assert_usd(&gate.settled_run().await["spent_usd"], 0.021);
}

#[tokio::test]
async fn an_endpoint_that_cannot_be_metered_needs_a_flat_price() {
    let origin = Origin::new(Transport::Tls, async |seen: Seen| {
        respond(if seen.text() == "bad" { 400 } else { 200 }, &[], full(""))
    });
    let config = "limits.budget_usd = 0.4
        rule = [
            { action = 'allow', host = 'api.openai.com', path = '/v1/images/*', price_usd = 0.17 },
            { action = 'allow', host = 'api.openai.com' },
        ]";
    let gate = start(config, &origin.await).await;
    let send = |path: &str, body: &'static str| {
        gate.agent.send(post(&format!("https://api.openai.com/v1/{path}"), body))
    };

    assert_contains(send("videos", "").await.assert_refused(402, "unpriced_model").message(), "price_usd");
    assert_eq!(send("images/generations", "bad").await.status, 400);
    send("images/generations", "").await.assert_ok();
    send("images/generations", "").await.assert_ok();
    send("images/generations", "").await.assert_refused(402, "budget_exhausted");

    assert_usd(&gate.settled_run().await["spent_usd"], 0.34);
}

#[tokio::test]
async fn every_choice_of_every_prompt_is_reserved_for() {
    let usage = json!({ "usage": { "prompt_tokens": 10, "completion_tokens": 600 } });
    let origin = Origin::new(Transport::Tls, move |_| std::future::ready(json_reply(&usage))).await;
    let gate = start("rule = [{ action = 'allow', host = 'api.openai.com' }]", &origin).await;
    let legacy = json!({ "model": "test-model", "prompt": ["a", "b", "c"], "n": 2, "max_tokens": 100 });

    gate.agent.send(post_json("https://api.openai.com/v1/completions", legacy)).await.assert_ok();
    let six = with(Api::Chat.request(false), json!({ "n": 6 }));
    gate.agent.send(Api::Chat.call(&gate.agent, &six)).await.assert_ok();

    for record in gate.audited_requests(2).await {
        assert_usd(&record["cost_usd"], 0.600_01);
        assert!((0.600_01..0.601).contains(&usd(&record["reserved_usd"])), "{record}");
    }
}

#[tokio::test]
async fn a_list_of_prompts_is_not_taken_to_fit_one_context_window() {
    let gate = start("rule = [{ action = 'allow', host = 'api.openai.com' }]", &provider().await).await;
    let request =
        json!({ "model": "gpt-4o-mini", "prompt": ["a", "b"], "max_tokens": 1, "extra_body": { "a": 1 } });

    let _held = gate.agent.spawn(post_json("https://api.openai.com/v1/completions", request));

    let shown = gate.cli(&["approvals", "show", &gate.pending_approval().await]).await;
    assert_contains(shown.stdout, "each prompt may fill the context");
}

#[tokio::test]
async fn gemini_embeddings_are_charged_their_usage_or_else_their_size() {
    let origin = Origin::new(Transport::Tls, async |seen: Seen| {
        let usage = json!({ "usageMetadata": { "promptTokenCount": 1000 } });
        json_reply(&if seen.target.contains("batch") { usage } else { json!({ "embedding": {} }) })
    });
    let host = "generativelanguage.googleapis.com";
    let config = format!("rule = [{{ action = 'allow', host = '{host}' }}]");
    let gate = Tollgate::new(&config).route(&format!("{host}:443"), &origin.await).start().await;
    let one = json!({ "content": { "parts": [{ "text": "word ".repeat(1000) }] } });

    for (verb, body) in [("batchEmbedContents", json!({ "requests": [one] })), ("embedContent", one)] {
        let url = format!("https://{host}/v1beta/models/gemini-embedding-001:{verb}");
        gate.agent.send(post_json(&url, body)).await.assert_ok();
    }

    let records = gate.audited_requests(2).await;
    assert_usd(&records[0]["cost_usd"], 0.000_15);
    assert!(has_flag(&records[1], "estimated") && usd(&records[1]["cost_usd"]) > 0.000_75, "{}", records[1]);
}
