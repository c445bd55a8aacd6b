//! Calls that end badly, or late.

use serde_json::json;

use super::*;

const FIRST: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"Hi\"}}]}\n\n";

/// Starts each stream, and leaves the rest of it to the test.
pub async fn streaming_provider() -> (Origin, tokio::sync::mpsc::UnboundedReceiver<Feed>) {
    let (sender, feeds) = tokio::sync::mpsc::unbounded_channel();
    let origin = Origin::new(Transport::Tls, move |_| {
        let sender = sender.clone();
        async move {
            let (feed, body) = fed();
            feed.send(FIRST).await;
            sender.send(feed).unwrap();
            respond(200, &[("content-type", "text/event-stream")], body)
        }
    });
    (origin.await, feeds)
}

pub async fn open_stream(agent: &Agent, http: Http) -> hyper::body::Incoming {
    let mut body = agent.stream(http, Api::Chat.call(agent, &Api::Chat.request(true))).await.into_body();
    expect_data(&mut body, FIRST).await;
    body
}

#[tokio::test]
async fn usage_is_still_read_after_the_client_hangs_up() {
    for http in BOTH_VERSIONS {
        let (origin, mut feeds) = streaming_provider().await;
        let gate = start("", &origin).await;
        drop(open_stream(&gate.agent, http).await);

        let feed = feeds.recv().await.unwrap();
        // Enough writes, with a command's run between them, for the proxy to find that the client has gone.
        for _ in 0..3 {
            assert!(usd(&gate.show_run().await["reserved_usd"]) >= CALL_USD);
            assert!(feed.send(FIRST).await);
        }
        feed.send(sse(&[json!({ "choices": [], "usage": { "prompt_tokens": 10, "completion_tokens": 7 } })]))
            .await;
        drop(feed);

        assert_usd(&gate.settled_run().await["spent_usd"], 0.007_01);
    }
}

#[tokio::test]
async fn a_broken_stream_and_a_gateway_timeout_are_charged_as_estimates() {
    let (origin, mut feeds) = streaming_provider().await;
    let broken = start("", &origin).await;
    let body = open_stream(&broken.agent, Http::One).await;
    feeds.recv().await.unwrap().abort().await;
    assert!(drain(body).await.is_err());

    let late = start("", &Origin::new(Transport::Tls, async |_| respond(504, &[], full(""))).await).await;
    assert_eq!(late.agent.send(Api::Chat.hello(&late.agent)).await.status, 504);

    for gate in [broken, late] {
        let record = gate.audited_requests(1).await.remove(0);
        assert!(has_flag(&record, "estimated"), "{record}");
        assert_usd(&gate.settled_run().await["spent_usd"], usd(&record["reserved_usd"]));
    }
}

pub async fn with_a_job_started() -> Gateway {
    let origin = Origin::new(Transport::Tls, async |seen: Seen| {
        let job = json!({ "id": "resp_1", "object": "response", "status": "queued", "usage": null });
        let done = json!({ "status": "completed", "usage": { "input_tokens": 10, "output_tokens": 30 } });
        json_reply(&if seen.target.ends_with("?done") { with(job, done) } else { job })
    });
    let origin = origin.await;
    let config = format!("meter = [{{ host = 'api.test', api = 'openai' }}]\n{ALLOW_API}");
    let gate = Tollgate::with_providers(&config, &origin).route("api.test:443", &origin).start().await;
    let request = with(Api::Responses.request(false), json!({ "background": true }));
    gate.agent.send(Api::Responses.call(&gate.agent, &request)).await.assert_ok();
    gate
}

#[tokio::test]
async fn a_background_response_stays_reserved_through_a_crash_and_is_charged_once() {
    let mut gate = with_a_job_started().await;
    gate.restart(Signal::KILL).await;
    let look = |query: &str| {
        let url = format!("https://api.openai.com/v1/responses/resp_1{query}");
        gate.agent.send(get(&url).bearer(&gate.agent.env["OPENAI_API_KEY"]))
    };

    look("").await.assert_ok();
    let run = gate.show_run().await;
    assert!(usd(&run["reserved_usd"]) >= CALL_USD && usd(&run["spent_usd"]) == 0.0, "{run}");

    for _ in 0..2 {
        look("?done").await.assert_ok();
        assert_usd(&gate.settled_run().await["spent_usd"], 0.030_01);
    }
}

#[tokio::test]
async fn a_background_response_that_is_never_fetched_is_estimated_when_the_run_ends() {
    let gate = with_a_job_started().await;

    gate.cli(&["runs", "stop", &gate.run]).await.assert_success();

    let run = gate.settled_run().await;
    assert!(usd(&run["spent_usd"]) >= CALL_USD && run["flagged"]["estimated"] == 1, "{run}");
}

#[tokio::test]
async fn another_host_cannot_settle_a_background_response() {
    let gate = with_a_job_started().await;

    gate.agent.send(get("https://api.test/v1/responses/resp_1?done")).await.assert_ok();

    assert!(usd(&gate.show_run().await["reserved_usd"]) >= CALL_USD);
}

pub fn failed(code: &str) -> Value {
    let response = json!({ "id": "resp_1", "status": "failed", "error": { "code": code }, "usage": null });
    json!({ "type": "response.failed", "response": response })
}

#[tokio::test]
async fn a_stream_that_only_turns_the_call_away_costs_nothing() {
    let origin = Origin::new(Transport::Tls, async |seen: Seen| {
        let events = sse(seen.json()["metadata"].as_array().unwrap());
        respond(200, &[("content-type", "text/event-stream")], full(events))
    });
    let gate = start("", &origin.await).await;
    let (created, text) =
        (super::socket::created(), json!({ "type": "response.output_text.delta", "delta": "Hi" }));
    let overloaded = json!({ "type": "error", "error": { "type": "overloaded_error" } });
    let no_quota = json!({ "type": "error", "code": "insufficient_quota" });
    let cases = [
        (Api::Responses, json!([created, failed("rate_limit_exceeded")]), true),
        (Api::Responses, json!([created, no_quota, failed("insufficient_quota")]), true),
        (Api::Messages, json!([{ "type": "ping" }, overloaded]), true),
        (Api::Chat, json!([{ "error": { "code": "context_length_exceeded" } }]), true),
        (Api::Responses, json!([created, text, failed("rate_limit_exceeded")]), false),
        (Api::Responses, json!([created, no_quota, text]), false),
        (Api::Responses, json!([created, failed("server_error")]), false),
        (Api::Responses, json!([created]), false),
        (Api::Messages, json!([{ "type": "message_start", "message": {} }, overloaded]), true),
    ];

    for (api, events, _) in &cases {
        let request = with(api.request(true), json!({ "metadata": events }));
        gate.agent.send(api.call(&gate.agent, &request)).await.assert_ok();
    }

    for ((_, events, is_free), record) in cases.iter().zip(gate.audited_requests(cases.len()).await) {
        assert_eq!(
            (usd(&record["cost_usd"]) == 0.0, has_flag(&record, "estimated")),
            (*is_free, !is_free),
            "{events}"
        );
    }
}

#[tokio::test]
async fn an_error_in_a_stream_is_charged_the_usage_so_far_and_output_only_if_it_had_begun() {
    let origin = Origin::new(Transport::Tls, async |seen: Seen| {
        let events = sse(seen.json()["metadata"].as_array().unwrap());
        respond(200, &[("content-type", "text/event-stream")], full(events))
    });
    let gate = start("", &origin.await).await;
    let usage = json!({ "input_tokens": 100, "cache_read_input_tokens": 50_000, "output_tokens": 1 });
    let begin = json!({ "type": "message_start", "message": { "usage": usage } });
    let block = |kind| json!({ "type": "content_block_start", "content_block": { "type": kind } });
    let error = json!({ "type": "error", "error": { "type": "overloaded_error" } });
    // Each token of output costs $0.000025.
    let (input, text) = (0.025_525, block("text").to_string().len() as f64 * 25e-6);
    let cases = [
        (json!([begin, error]), input),
        (json!([begin, block("text"), error]), input + text),
        (json!([begin, block("thinking"), error]), input + 0.8),
    ];

    for (events, _) in &cases {
        let changes = json!({ "model": "claude-opus-4-5", "max_tokens": 32_000, "metadata": events, "system": "word".repeat(50_000) });
        gate.agent
            .send(Api::Messages.call(&gate.agent, &with(Api::Messages.request(true), changes)))
            .await
            .assert_ok();
    }

    for ((_, cost), record) in cases.iter().zip(gate.audited_requests(cases.len()).await) {
        assert_usd(&record["cost_usd"], *cost);
        assert_eq!(has_flag(&record, "estimated"), *cost > input);
    }
}
