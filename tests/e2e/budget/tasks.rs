//! Images, audio, searches and batches, and the free calls that SDKs make.

use serde_json::json;

use super::*;

const FORM: &str = "multipart/form-data; boundary=x";

fn form(model: &str) -> String {
    let part = "--x\r\nContent-Disposition: form-data; name=";
    format!("{part}\"model\"\r\n\r\n{model}\r\n{part}\"file\"; filename=\"a\"\r\n\r\nRIFF\r\n--x--\r\n")
}

async fn platform() -> Origin {
    Origin::new(Transport::Tls, async |seen: Seen| {
        let tokens = json!({ "input_tokens": 100, "output_tokens": 1000 });
        let message = json!({ "model": "claude-haiku-4-5", "usage": tokens });
        json_reply(&match seen.target.trim_start_matches("/v1/") {
            "images/generations" | "responses/compact" => json!({ "usage": tokens }),
            "responses/input_tokens" => json!({ "input_tokens": 120_000 }),
            "audio/transcriptions" => json!({ "usage": { "type": "duration", "seconds": 10 } }),
            "batches" | "messages/batches" => json!({ "id": "b1", "status": "validating" }),
            "batches/b1" => json!({ "id": "b1", "status": "completed", "model": "gpt-4o", "usage": tokens }),
            "messages/batches/b1/results" => json!({ "result": { "type": "succeeded", "message": message } }),
            _ => json!({}),
        })
    })
    .await
}

#[tokio::test]
async fn images_audio_and_compaction_are_priced() {
    let gate = start("", &platform().await).await;
    let audio = post("https://api.openai.com/v1/audio/transcriptions", form("whisper-1"));
    let (calls, costs): (Vec<_>, Vec<_>) = [
        (openai(&gate, "images/generations", json!({ "model": "gpt-image-2", "prompt": "A cat" })), 0.0305),
        (openai(&gate, "audio/speech", json!({ "model": "tts-1", "input": "a".repeat(1000) })), 0.015),
        (audio.header("content-type", FORM), 0.001),
        (openai(&gate, "responses/compact", json!({ "model": "gpt-4o", "input": "Hi" })), 0.010_25),
    ]
    .into_iter()
    .unzip();

    for call in calls {
        gate.agent.send(call).await.assert_ok();
    }

    for (record, cost) in gate.audited_requests(4).await.iter().zip(costs) {
        assert_usd(&record["cost_usd"], cost);
        assert!(record["flags"].is_null() && usd(&record["reserved_usd"]) >= cost, "{record}");
    }
    let many = json!({ "model": "gpt-image-2", "prompt": "Cats", "n": 10 });
    gate.agent.send(openai(&gate, "images/generations", many)).await.assert_refused(402, "budget_exhausted");
}

#[tokio::test]
async fn a_compaction_whose_longest_reply_does_not_fit_sets_aside_what_its_rule_says() {
    for (budget, is_bounded) in [(5, false), (50, true)] {
        let gate = start(&format!("limits.budget_usd = {budget}"), &platform().await).await;
        let compact = |input: &str| {
            openai(&gate, "responses/compact", json!({ "model": "gpt-6.3-astra", "input": input }))
        };

        gate.agent.send(compact("Hi")).await.assert_ok();

        // On the smaller budget its input is counted first.
        let record = &gate.audited_requests(if is_bounded { 1 } else { 2 }).await.pop().unwrap();
        assert_usd(&record["cost_usd"], (100.0 * 8.0 + 1000.0 * 40.0) / 1e6);
        assert_eq!(
            (usd(&record["reserved_usd"]) > 5.12, has_flag(record, "unbounded")),
            (is_bounded, !is_bounded)
        );
        // By its bytes this would cost $12, so it is counted.
        gate.agent.send(compact(&"word ".repeat(120_000))).await.assert_ok();
    }
    let gate = start("limits.budget_usd = 0.9", &platform().await).await;
    let compact = openai(&gate, "responses/compact", json!({ "model": "gpt-6.3-astra", "input": "Hi" }));
    gate.agent.send(compact).await.assert_refused(402, "budget_exhausted");
}

#[tokio::test]
async fn batches_stay_reserved_until_their_usage_is_fetched() {
    let rule =
        "rule = [{ action = 'allow', host = 'api.openai.com', path = '/v1/batches', reserve_usd = 2 }]";
    let gate = start(rule, &platform().await).await;
    let params =
        with(Api::Messages.request(false), json!({ "model": "claude-haiku-4-5", "max_tokens": 1000 }));
    let batch = |requests| json!({ "requests": vec![json!({ "params": params }); requests] });
    let url = "https://api.anthropic.com/v1/messages/batches";

    gate.agent.send(post_json(url, batch(2000))).await.assert_refused(402, "budget_exhausted");
    gate.agent.send(post_json(url, batch(2))).await.assert_ok();
    gate.agent.send(openai(&gate, "batches", json!({ "input_file_id": "file-1" }))).await.assert_ok();
    assert!((2.005..2.006).contains(&usd(&gate.show_run().await["reserved_usd"])));

    gate.agent.send(get(&format!("{url}/b1/results"))).await.assert_ok();
    gate.agent.send(get("https://api.openai.com/v1/batches/b1")).await.assert_ok();
    assert_usd(&gate.settled_run().await["spent_usd"], (0.0051 + 0.010_25) / 2.0);
}

#[tokio::test]
async fn files_and_conversations_are_free_and_traces_are_telemetry() {
    let origin = platform().await;
    let gate = start("", &origin).await;

    for host in ["api.openai.com", "api.anthropic.com"] {
        let upload = post(&format!("https://{host}/v1/files"), form("")).header("content-type", FORM);
        gate.agent.send(upload).await.assert_ok();
        gate.agent.send(get(&format!("https://{host}/v1/files/file-1/content"))).await.assert_ok();
    }
    gate.agent.send(openai(&gate, "conversations", json!({ "items": [] }))).await.assert_ok();
    let trace = gate.agent.send(openai(&gate, "traces/ingest", json!({ "data": [] }))).await;

    assert_contains(trace.assert_refused(403, "policy_denied").message(), "openai/telemetry");
    assert_eq!(origin.requests()[0].text(), form(""));
    assert_usd(&gate.settled_run().await["spent_usd"], 0.0);
}

#[tokio::test]
async fn what_the_provider_would_fetch_for_these_calls_is_judged() {
    let origin = platform().await;
    let rule = "rule = [{ action = 'deny', tool = ['fetch_url', 'web_fetch', 'mcp'] }]";
    let config = format!("policy.presets = ['codex', 'anthropic']\n{rule}");
    let mut tollgate = Tollgate::with_providers("", &origin);
    tollgate.configure(&config);
    let gate = tollgate.start().await;
    let image = json!({ "type": "input_image", "image_url": "https://elsewhere.test/" });
    let search = |commands| openai(&gate, "alpha/search", json!({ "model": "gpt-4o", "commands": commands }));
    let params =
        with(Api::Messages.request(false), json!({ "mcp_servers": [{ "url": "https://elsewhere.test/" }] }));

    for call in [
        search(json!({ "open": [{ "ref_id": "https://elsewhere.test/" }] })),
        openai(&gate, "images/edits", json!({ "model": "gpt-image-2", "images": [image] })),
        openai(&gate, "conversations", json!({ "items": [{ "content": [image] }] })),
        post_json(
            "https://api.anthropic.com/v1/messages/batches",
            json!({ "requests": [{ "params": params }] }),
        ),
    ] {
        gate.agent.send(call).await.assert_refused(403, "policy_denied");
    }
    let query = search(json!({ "search_query": [{ "q": "rust" }], "open": [{ "ref_id": "turn0search0" }] }));
    gate.agent.send(query).await.assert_ok();

    assert_eq!(origin.requests().len(), 1);
    assert_usd(&gate.settled_run().await["spent_usd"], 0.01);
}
