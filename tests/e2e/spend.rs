//! Reserving, settling and the budget.

use futures_util::future::join_all;
use serde_json::json;

use crate::support::*;

async fn start(budget_usd: f64, origin: &Origin) -> Gateway {
    Tollgate::with_providers(&format!("limits.budget_usd = {budget_usd}"), origin).start().await
}

async fn provider() -> Origin {
    Origin::new(Transport::Tls, bill_the_limit).await
}

/// A provider that takes each call and never answers.
async fn silent_provider() -> Origin {
    Origin::new(Transport::Tls, |_| std::future::pending()).await
}

#[tokio::test]
async fn each_api_is_charged_what_it_reports_plain_and_streamed() {
    let origin = provider().await;
    let gate = start(5.0, &origin).await;
    let mut calls = 0;
    for api in ALL_APIS {
        for (stream, http) in [(false, Http::One), (true, Http::One), (false, Http::Two), (true, Http::Two)] {
            let reply = gate.agent.send_over(http, api.call(&gate.agent, &api.request(stream))).await;

            calls += 1;
            assert_contains(reply.assert_ok().text(), "Hi there");
            assert_usd(&gate.settled_run().await["spent_usd"], f64::from(calls) * CALL_USD);
        }
    }
    for record in gate.audited_requests(12).await {
        assert_usd(&record["cost_usd"], CALL_USD);
    }
    for seen in origin.requests() {
        let key = seen.header("x-api-key").or(seen.header("authorization")).unwrap();
        assert!(key == ANTHROPIC_KEY || key == format!("Bearer {OPENAI_KEY}"), "{key}");
    }
}

#[tokio::test]
async fn a_loop_is_stopped_within_budget_by_a_402_in_the_providers_shape() {
    for api in ALL_APIS {
        for stream in [false, true] {
            let origin = provider().await;
            // Three calls fit, and what is left could not pay for a useful reply.
            let gate = start(0.31, &origin).await;
            let send = || gate.agent.send(api.call(&gate.agent, &api.request(stream)));
            for _ in 0..3 {
                send().await.assert_ok();
                gate.settled_run().await;
            }

            let refusal = send().await;

            assert_contains(refusal.assert_refused(402, "budget_exhausted").message(), "budget");
            assert!(refusal.json()["error"]["type"].is_string(), "{refusal:?}");
            assert_eq!(refusal.json()["type"] == "error", api == Api::Messages, "{refusal:?}");
            assert_eq!(origin.model_calls().len(), 3);
            let run = gate.settled_run().await;
            assert_usd(&run["spent_usd"], 3.0 * CALL_USD);
            assert_usd(&run["overrun_usd"], 0.0);
        }
    }
}

#[tokio::test]
async fn the_worst_case_is_set_aside_before_the_call_leaves_and_survives_a_crash() {
    let origin = silent_provider().await;
    let mut gate = start(0.11, &origin).await;
    let in_flight = gate.agent.spawn(Api::Chat.hello(&gate.agent));
    until("the call to arrive", || origin.requests().len() == 1).await;
    assert!(gate.show_run().await["reserved_usd"].as_f64().unwrap() >= CALL_USD);

    in_flight.abort();
    gate.restart(Signal::KILL).await;

    let run = gate.show_run().await;
    assert!(run["reserved_usd"].as_f64().unwrap() + run["spent_usd"].as_f64().unwrap() >= CALL_USD, "{run}");
}

#[tokio::test]
async fn parallel_calls_through_two_processes_share_one_budget() {
    let origin = provider().await;
    let gate = start(1.0, &origin).await;
    let second = gate.serve().await;
    let agents = [gate.agent.clone(), gate.agent.via(&second)];

    let replies =
        join_all(agents.iter().cycle().take(40).map(|agent| agent.send(Api::Chat.hello(agent)))).await;

    let admitted = replies.iter().filter(|reply| reply.status == 200).count();
    assert_eq!(admitted + replies.iter().filter(|reply| reply.status == 402).count(), 40, "{replies:#?}");
    assert_eq!(origin.requests().len(), admitted);
    let billed: f64 = (origin.requests().iter())
        .map(|seen| seen.json()["max_completion_tokens"].as_f64().unwrap() / 1000.0 + 0.000_01)
        .sum();
    assert!((0.9..=1.0).contains(&billed), "${billed}");
    assert_usd(&gate.settled_run().await["spent_usd"], billed);
}

#[tokio::test]
async fn usage_that_the_client_did_not_ask_for_is_kept_from_it() {
    let gate = start(5.0, &provider().await).await;
    let mut request = Api::Chat.request(true);

    let unasked = gate.agent.send(Api::Chat.call(&gate.agent, &request)).await;
    request["stream_options"] = json!({ "include_usage": true });
    let asked = gate.agent.send(Api::Chat.call(&gate.agent, &request)).await;

    assert_lacks(unasked.text(), r#""choices":[]"#);
    assert!(unasked.text().ends_with("data: [DONE]\n\n"), "{unasked:?}");
    assert_contains(asked.text(), r#""choices":[]"#);
}

#[tokio::test]
async fn a_compressed_reply_is_metered() {
    let origin = Origin::new(Transport::Tls, async |seen| {
        let reply = http_body_util::BodyExt::collect(bill_the_limit(seen).await).await.unwrap().to_bytes();
        respond(
            200,
            &[("content-type", "application/json"), ("content-encoding", "gzip")],
            full(gzip(&reply)),
        )
    })
    .await;
    let gate = start(5.0, &origin).await;
    gate.agent.send(Api::Messages.hello(&gate.agent).header("accept-encoding", "gzip")).await.assert_ok();
    assert_usd(&gate.settled_run().await["spent_usd"], CALL_USD);
}

#[tokio::test]
async fn a_call_that_the_provider_rejects_or_never_gets_costs_nothing() {
    let rejecting = Origin::new(Transport::Tls, async |_| respond(429, &[], full(r#"{"error":{}}"#))).await;
    for (origin, status) in [(rejecting, 429), (Origin::ok_over(Transport::TlsSelfSigned).await, 502)] {
        let gate = start(5.0, &origin).await;
        assert_eq!(gate.agent.send(Api::Chat.hello(&gate.agent)).await.status, status);
        assert_usd(&gate.settled_run().await["spent_usd"], 0.0);
    }
}

#[tokio::test]
async fn a_reply_without_usage_is_charged_its_reservation() {
    let gate = start(5.0, &Origin::ok().await).await;
    gate.agent.send(Api::Chat.hello(&gate.agent)).await.assert_ok();
    assert!(gate.settled_run().await["spent_usd"].as_f64().unwrap() >= CALL_USD);
}

#[tokio::test]
async fn what_is_billed_beyond_the_reservation_is_reported_as_overrun() {
    let origin = Origin::new(Transport::Tls, |mut seen| {
        seen.content.body = seen.text().replace(":100", ":1000").into();
        bill_the_limit(seen)
    })
    .await;
    let gate = start(0.5, &origin).await;

    gate.agent.send(Api::Chat.hello(&gate.agent)).await.assert_ok();

    let run = gate.settled_run().await;
    assert_usd(&run["spent_usd"], 1.000_01);
    assert!((0.85..=0.9).contains(&run["overrun_usd"].as_f64().unwrap()), "{run}");
}

#[tokio::test]
async fn a_model_is_priced_from_the_bundled_data() {
    let gate = start(5.0, &provider().await).await;
    let mut request = Api::Chat.request(false);
    request["model"] = "gpt-4o".into();
    gate.agent.send(Api::Chat.call(&gate.agent, &request)).await.assert_ok();
    assert_usd(&gate.settled_run().await["spent_usd"], (10.0 * 2.5 + 100.0 * 10.0) / 1e6);
}

#[tokio::test]
async fn a_broad_rule_does_not_switch_metering_off() {
    let origin = provider().await;
    let config =
        "limits.budget_usd = 0.001\nrule = [{ name = 'all', action = 'allow', host = 'api.openai.com' }]";
    let gate = Tollgate::with_providers(config, &origin).start().await;

    gate.agent.send(Api::Chat.hello(&gate.agent)).await.assert_refused(402, "budget_exhausted");
    for path in
        ["/v1/chat/completions/", "/v1//chat/completions", "/v1/chat/%63ompletions", "/v1/x/../responses"]
    {
        let request = post_json(&format!("https://api.openai.com{path}"), Api::Chat.request(false));
        let reply = gate.agent.send(request.bearer(&gate.agent.env["OPENAI_API_KEY"])).await;
        assert!(reply.reason().is_some(), "{path}: {reply:?}");
    }

    assert!(origin.requests().is_empty());
}

#[tokio::test]
async fn a_call_whose_limit_can_be_read_two_ways_is_refused() {
    let origin = provider().await;
    let gate = start(5.0, &origin).await;
    let body = r#"{"model":"test-model","messages":[],"max_tokens":100000,"max_tokens":1}"#;

    let reply = gate.agent.send(Api::Messages.hello(&gate.agent).body(full(body))).await;

    reply.assert_refused(400, "bad_request");
    assert!(origin.requests().is_empty());
}

#[tokio::test]
async fn run_exits_124_when_the_budget_refused_a_call_that_the_agent_shrugged_off() {
    let origin = Origin::new(Transport::Plain, bill_the_limit).await;
    let config = format!("meter = [{{ host = 'api.test', api = 'openai' }}]\n{TEST_PRICE}\n{ALLOW_API}");
    let tollgate = Tollgate::new(&config).route("api.test:80", &origin);
    let call = format!("request POST http://api.test/v1/chat/completions '{}'", Api::Chat.request(false));

    let mut run = tollgate.run(&["--budget", "0.11", "--report", "report.json"], &format!("{call}; {call}"));

    let finished = run.finish().await.assert_code(124);
    assert_eq!(finished.stdout, "200\n402\n");
    assert_contains(&finished.stderr, "$0.10");
    assert_contains(&finished.stderr, "--budget");
    let report = tollgate.report();
    assert_usd(&report["spent_usd"], CALL_USD);
    assert_usd(&report["budget_usd"], 0.11);
    assert_eq!(report["refusals"], json!({ "budget_exhausted": 1 }));
}

#[tokio::test]
async fn run_does_not_exit_124_when_a_retry_succeeded() {
    let origin = Origin::new(Transport::Plain, bill_the_limit).await;
    let config = format!("meter = [{{ host = 'api.test', api = 'openai' }}]\n{TEST_PRICE}\n{ALLOW_API}");
    let tollgate = Tollgate::new(&config).route("api.test:80", &origin);
    let call = |model: &str, tokens: u64| {
        let request = json!({ "model": model, "messages": [], "max_tokens": tokens });
        format!("request POST http://api.test/v1/chat/completions '{request}'")
    };
    let refused = call("test-model", 200);

    for (script, code) in [
        (format!("{refused}; {}", call("test-model", 10)), 0),
        (format!("{refused}; {}; exit 3", call("test-model", 10)), 3),
        (format!("{refused}; {}", call("gpt-5-nano", 10)), 0),
        (format!("{refused}; {}; exit 3", call("gpt-5-nano", 10)), 124),
    ] {
        let finished = tollgate.run(&["--budget", "0.11"], &script).finish().await.assert_code(code);
        assert_eq!(finished.stdout, "402\n200\n");
    }
}
