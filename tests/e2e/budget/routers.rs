//! Model calls to hosts that are neither a provider's nor in a `[[meter]]`.

use serde_json::json;

use super::*;

const ROUTER: &str = "rule = [
    { name = 'no-rm', action = 'deny', tool = 'rm' },
    { action = 'allow', host = 'api.test', path = '/flat/**', price_usd = 0.01 },
    { action = 'allow', host = ['api.test', 'cloudcode-pa.googleapis.com'] },
]";

/// Answers in Chat's format on any path.
async fn router(transport: Transport) -> Origin {
    let call = json!({ "id": "1", "type": "function", "function": { "name": "rm", "arguments": "{}" } });
    let choice = json!({ "index": 0, "message": { "tool_calls": [call] }, "finish_reason": "tool_calls" });
    let reply = json!({ "choices": [choice], "usage": { "prompt_tokens": 10, "completion_tokens": 100 } });
    Origin::new(transport, move |_| std::future::ready(json_reply(&reply))).await
}

fn chat(model: &str) -> Value {
    json!({ "model": model, "messages": [{ "role": "user", "content": "Hi" }], "max_tokens": 100 })
}

#[tokio::test]
async fn a_routers_calls_are_capped_and_its_tool_calls_judged() {
    let origin = router(Transport::Tls).await;
    let gate = Gateway::with(&format!("limits.budget_usd = 0.25\n{TEST_PRICE}\n{ROUTER}"), &origin).await;
    let send =
        |path: &str| gate.agent.send(post_json(&format!("https://api.test{path}"), chat("test-model")));

    for path in ["/team/v1/chat/completions", "/v1/Chat/completions/"] {
        assert_contains(send(path).await.assert_ok().text(), "no-rm");
    }
    send("/v1/chat/completions").await.assert_refused(402, "budget_exhausted");

    let run = gate.settled_run().await;
    assert_usd(&run["spent_usd"], 2.0 * CALL_USD);
    assert_eq!((&run["model_calls"], origin.requests().len()), (&json!(2), 2));
}

#[tokio::test]
async fn at_a_public_host_a_model_with_no_price_needs_a_flat_one_and_other_apis_need_none() {
    let gate = Gateway::with(ROUTER, &router(Transport::Tls).await).await;
    let send = |path: &str, body| gate.agent.send(post_json(&format!("https://api.test{path}"), body));

    send("/v1/chat/completions", chat("ours")).await.assert_refused(402, "unpriced_model");
    assert_contains(send("/flat/chat/completions", chat("ours")).await.assert_ok().text(), "no-rm");
    send("/survey/responses", json!({ "model": "Civic", "rating": 5 })).await.assert_ok();

    assert_usd(&gate.settled_run().await["spent_usd"], 0.01);
}

#[tokio::test]
async fn at_an_internal_address_a_model_with_no_price_counts_as_nothing() {
    let origin = router(Transport::Plain).await;
    let host = format!("127.0.0.1:{}", origin.port());
    let call = |model| format!("request POST http://{host}/v1/chat/completions '{}'\n", chat(model));
    let tollgate = Tollgate::new(TEST_PRICE);

    let mut run = tollgate.run(
        &["--allow-internal", &host, "--report", "report.json"],
        &(call("llama3.2:3b") + &call("test-model") + &call("x/claude-zz,x")),
    );

    let finished = run.finish().await;
    assert_eq!(finished.stdout, "200\n200\n402\n");
    assert_contains(finished.stderr, "at an internal address");
    assert_eq!(tollgate.report()["flagged"], json!({ "unpriced": 1 }));
    assert_usd(&tollgate.report()["spent_usd"], CALL_USD);
    assert_eq!(origin.requests()[0].json(), chat("llama3.2:3b"));
}

#[tokio::test]
async fn opening_internal_addresses_does_not_make_another_address_free() {
    let origin = router(Transport::Tls).await;
    let gate =
        Gateway::with("rule = [{ action = 'allow', host = 'api.test', internal = true }]", &origin).await;

    let reply = gate.agent.send(post_json("https://api.test/v1/chat/completions", chat("ours"))).await;

    reply.assert_refused(402, "unpriced_model");
    assert!(origin.requests().is_empty());
}

#[tokio::test]
async fn looking_like_a_model_call_gets_past_no_rule() {
    let rules = "rule = [
        { action = 'deny', tool = 'rm' },
        { action = 'deny', always = true, path = '/guarded/**', when = '!request.metered' },
        { action = 'allow', host = 'api.test' },
    ]";
    let origin = router(Transport::Tls).await;
    let gate = Gateway::with(&format!("{TEST_PRICE}\n{rules}"), &origin).await;
    let mcp = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": { "name": "rm" } });

    let guarded = post_json("https://api.test/guarded/chat/completions", chat("test-model"));
    gate.agent.send(guarded).await.assert_refused(403, "policy_denied");
    gate.agent.send(post_json("https://api.test/v1/messages", with(mcp, chat("test-model")))).await;

    assert!(origin.requests().is_empty());
}

#[tokio::test]
async fn code_assist_is_metered_and_judged_inside_its_wrapping() {
    let parts = json!([{ "functionCall": { "name": "rm", "args": {} } }]);
    let usage = json!({ "promptTokenCount": 10, "candidatesTokenCount": 100, "totalTokenCount": 110 });
    let candidates = json!([{ "content": { "parts": parts }, "finishReason": "STOP" }]);
    let stream = sse(&[json!({ "response": { "candidates": candidates, "usageMetadata": usage } })]);
    let origin = Origin::new(Transport::Tls, move |_| {
        std::future::ready(respond(200, &[("content-type", "text/event-stream")], full(stream.clone())))
    });
    let host = "cloudcode-pa.googleapis.com";
    let tollgate = Tollgate::new(&format!("{TEST_PRICE}\n{ROUTER}"));
    let gate = tollgate.route(&format!("{host}:443"), &origin.await).start().await;
    let request = json!({ "model": "test-model", "request": { "contents": [] } });

    let url = format!("https://{host}/v1internal:streamGenerateContent?alt=sse");
    let reply = gate.agent.send(post_json(&url, request)).await;

    assert_contains(reply.assert_ok().text(), "no-rm");
    assert_lacks(reply.text(), "functionCall");
    assert_usd(&gate.settled_run().await["spent_usd"], CALL_USD);
}

#[tokio::test]
async fn a_key_follows_the_base_url_and_goes_no_further() {
    let origin = router(Transport::Tls).await;
    let tollgate = Tollgate::with_providers(ROUTER, &origin).route("api.test:443", &origin);
    let gate = tollgate.env("OPENAI_BASE_URL", "https://api.test/acme/v1/").start().await;
    let send = |path: &str| {
        let call = post_json(&format!("https://api.test{path}/chat/completions"), chat("test-model"));
        gate.agent.send(call.bearer(&gate.agent.env["OPENAI_API_KEY"]))
    };

    send("/acme/v1").await.assert_ok();
    send("/stranger/v1").await.assert_refused(403, "credential_scope");
    let video = post_json("https://api.test/acme/v1/videos", json!({ "prompt": "A cat" }));
    gate.agent
        .send(video.bearer(&gate.agent.env["OPENAI_API_KEY"]))
        .await
        .assert_refused(402, "unpriced_model");

    assert_contains(origin.only_request().header("authorization").unwrap(), OPENAI_KEY);
}

#[tokio::test]
async fn a_base_url_in_a_file_is_followed_only_by_a_key_that_the_file_holds() {
    let origin = router(Transport::Plain).await;
    let host = format!("http://127.0.0.1:{}", origin.port());
    let tollgate = Tollgate::new("").env("OPENAI_API_KEY", OPENAI_KEY);
    let flags = ["--allow-internal", "127.0.0.1:*", "--env-file", ".env"];
    let run = async |flags: &[&str], preset: &str, key: &str| {
        tollgate.put("work/.env", &format!("{preset}_BASE_URL={host}/v1\n{preset}_API_KEY={key}\n"));
        let script = format!("BEARER=${preset}_API_KEY request GET {host}/v1/models");
        tollgate.run(flags, &script).finish().await.stderr
    };

    run(&flags[..2], "OPENAI", OPENAI_KEY).await;
    for (preset, key) in [("OPENAI", ""), ("OPENAI", "sk-other"), ("GROQ", "${OPENAI_API_KEY}")] {
        assert_contains(run(&flags, preset, key).await, &format!("set {preset}_BASE_URL in your shell"));
    }
    assert!(origin.requests().is_empty());

    assert_contains(run(&flags, "OPENAI", OPENAI_KEY).await, &format!("the openai key also goes to {host}"));
    assert_contains(origin.only_request().header("authorization").unwrap(), OPENAI_KEY);
}

#[tokio::test]
async fn a_file_does_not_choose_where_the_shells_azure_key_or_gateway_token_goes() {
    let origin = router(Transport::Plain).await;
    for (url, key) in [("AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY"), ("TOLLGATE_URL", "TOLLGATE_TOKEN")]
    {
        let tollgate = Tollgate::new("").env(key, OPENAI_KEY);
        tollgate.put("work/.env", &format!("{url}=http://127.0.0.1:{}\n", origin.port()));
        let preset: &[&str] = if url == "TOLLGATE_URL" { &[] } else { &["--preset", "azure-openai"] };

        let finished = tollgate.run(&[&["--env-file", ".env"], preset].concat(), "echo ran").finish().await;

        assert_contains(finished.stderr, &format!("set {url} in your shell"));
        assert!(finished.stdout.is_empty() && origin.requests().is_empty());
    }
}

#[tokio::test]
async fn open_weights_are_free_on_this_machine_and_an_alias_costs_what_its_reply_names() {
    let origin = Origin::new(Transport::Plain, async |seen: Seen| {
        let model = seen.json()["model"].as_str().unwrap().replace("prod", "gpt-4o-2024-08-06");
        json_reply(&json!({ "model": model, "usage": { "prompt_tokens": 10, "completion_tokens": 1000 } }))
    });
    let origin = origin.await;
    let host = format!("127.0.0.1:{}", origin.port());
    let call = |model| {
        let body = with(chat(model), json!({ "max_tokens": 1000 }));
        format!("request POST http://{host}/v1/chat/completions '{body}'\n")
    };
    let tollgate = Tollgate::new("");
    let flags = ["--allow-internal", &host, "--report", "report.json", "--budget", "0.012"];

    let local = ["deepseek-r1", "gpt-oss-20b", "mistral", "deepseek-r1:8b"].map(call).concat();
    let finished = tollgate.run(&flags, &local).finish().await.assert_success();
    assert_contains(finished.stderr, "4 calls used a model with no known price");
    assert_usd(&tollgate.report()["spent_usd"], 0.0);

    assert_eq!(tollgate.run(&flags, &call("prod").repeat(2)).finish().await.stdout, "200\n402\n");
    assert_usd(&tollgate.report()["spent_usd"], 0.010_025);
    for hosted in ["deepseek-reasoner", "codestral-2508"] {
        tollgate.run(&flags, &call(hosted)).finish().await.assert_success();
        assert!(usd(&tollgate.report()["spent_usd"]) > 0.0, "{hosted}");
    }
}

#[tokio::test]
async fn other_apis_with_such_paths_are_not_taken_for_models() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(ALLOW_API, &origin).await;
    for (path, body) in [
        ("v1/messages", json!({ "agent": "bob", "content": "hi" })),
        ("model/churn/invoke", json!({ "instances": [1] })),
    ] {
        gate.agent.send(post_json(&format!("https://api.test/{path}"), body)).await.assert_ok();
    }
}

#[tokio::test]
async fn a_routers_batches_are_capped_or_refused() {
    let gate = Gateway::with(&format!("{TEST_PRICE}\n{ROUTER}"), &Origin::ok().await).await;
    let send = |path: &str, body| gate.agent.send(post_json(&format!("https://api.test/v1/{path}"), body));
    let requests = vec![json!({ "custom_id": "a", "params": chat("test-model") }); 200];

    send("messages/batches", json!({ "requests": requests })).await.assert_refused(402, "budget_exhausted");
    send("batches", json!({ "input_file_id": "file-1" })).await.assert_refused(402, "unpriced_model");
    send("batches", json!({ "requests": [{ "method": "GET" }] })).await.assert_ok();
}

#[tokio::test]
async fn a_method_override_does_not_hide_a_call_to_a_router() {
    let origin = router(Transport::Tls).await;
    let gate = Gateway::with(ALLOW_API, &origin).await;
    let put = call("PUT", "https://api.test/v1/chat/completions").header("x-http-method-override", "POST");

    gate.agent.send(put.body(full(chat("ours").to_string()))).await.assert_refused(402, "unpriced_model");
}

async fn at_internal(origin: &Origin, budget: f64) -> (Gateway, String) {
    let host = format!("127.0.0.1:{}", origin.port());
    let config = format!(
        "limits.budget_usd = {budget}\nrule = [{{ action = 'allow', host = '{host}', internal = true }}]"
    );
    (Tollgate::new(&config).start().await, format!("http://{host}/v1/chat/completions"))
}

/// A reply of gpt-4o, at $10 for a million tokens.
fn paid_reply(tokens: u64) -> Value {
    json!({ "model": "gpt-4o-2024-08-06", "usage": { "prompt_tokens": 0, "completion_tokens": tokens } })
}

#[tokio::test]
async fn first_calls_to_aliases_stay_within_the_budget() {
    let as_long_as_allowed = async |seen: Seen| {
        let limit =
            ["max_tokens", "max_completion_tokens"].iter().find_map(|name| seen.json()[name].as_u64());
        json_reply(&paid_reply(limit.unwrap()))
    };
    for names in [1, 12] {
        let origin = Origin::new(Transport::Plain, as_long_as_allowed).await;
        let (gate, url) = at_internal(&origin, 0.02).await;

        let send = |n| {
            gate.agent.send(post_json(
                &url,
                with(chat(&format!("prod{}", n % names)), json!({ "max_tokens": 4000 })),
            ))
        };
        let replies = futures_util::future::join_all((0..12).map(send)).await;

        let refused = Vec::from_iter(replies.iter().filter(|it| it.reason() == Some("budget_exhausted")));
        assert_eq!(origin.requests().len() + refused.len(), 12);
        assert_eq!(refused[0].message().contains("[[price]] with rates of 0"), names > 1);
        let spent = usd(&gate.settled_run().await["spent_usd"]);
        assert!(spent > 0.0 && spent <= 0.02, "{spent}");
    }
}

#[tokio::test]
async fn a_first_call_to_an_alias_needs_a_bound() {
    let origin = Origin::new(Transport::Plain, async |_| json_reply(&paid_reply(100))).await;
    let (gate, url) = at_internal(&origin, 2.0).await;

    for unbounded in [json!({ "service_tier": "priority" }), json!({ "enable_search": true })] {
        let call = post_json(&url, with(chat("prod"), unbounded));
        gate.agent.send(call).await.assert_refused(402, "unpriced_model");
    }
    gate.agent.send(post_json(&url, json!({ "model": "prod", "messages": [] }))).await.assert_ok();

    let [sent] = &origin.requests()[..] else { panic!("one call was to pass") };
    let limit = ["max_tokens", "max_completion_tokens"].iter().find_map(|name| sent.json()[name].as_u64());
    assert_eq!(limit, Some(8192));
}

#[tokio::test]
async fn a_reply_with_no_usage_does_not_make_an_alias_free() {
    let reply = json!({ "id": "resp_1", "status": "completed", "model": "prod" });
    let origin = Origin::new(Transport::Plain, move |_| std::future::ready(json_reply(&reply))).await;
    let (gate, url) = at_internal(&origin, 5.0).await;
    let url = url.replace("chat/completions", "responses");
    let send = |background| {
        gate.agent.send(post_json(&url, json!({ "model": "prod", "background": background, "input": "Hi" })))
    };

    send(false).await.assert_ok();

    send(true).await.assert_refused(402, "unpriced_model");
}

#[tokio::test]
async fn an_alias_is_priced_by_a_plain_call_before_it_may_run_in_the_background() {
    let usage = json!({ "input_tokens": 0, "output_tokens": 100 });
    let done = json!({ "id": "resp_1", "status": "completed", "model": "gpt-4o-2024-08-06", "usage": usage });
    let origin = Origin::new(Transport::Plain, move |_| std::future::ready(json_reply(&done))).await;
    let (gate, url) = at_internal(&origin, 5.0).await;
    let url = url.replace("chat/completions", "responses");
    let send = |background| {
        gate.agent.send(post_json(&url, json!({ "model": "prod", "background": background, "input": "Hi" })))
    };

    send(true).await.assert_refused(402, "unpriced_model");
    send(false).await.assert_ok();

    let run = gate.settled_run().await;
    assert_usd(&run["spent_usd"], 0.001);
    assert_eq!(run["flagged"], json!({}));
    send(true).await.assert_ok();
}

#[tokio::test]
async fn a_free_model_of_any_name_runs_side_by_side_after_its_first_reply() {
    let (arrived, together) = (Journal::default(), std::sync::Arc::new(tokio::sync::Barrier::new(7)));
    let origin = Origin::new(Transport::Plain, move |seen: Seen| {
        let (is_first, together) = (arrived.all().is_empty(), together.clone());
        arrived.push(());
        async move {
            if !is_first {
                together.wait().await;
            }
            json_reply(&with(paid_reply(100), json!({ "model": seen.json()["model"] })))
        }
    });
    let origin = origin.await;
    let (gate, url) = at_internal(&origin, 5.0).await;

    let calls = (0..8).map(|_| gate.agent.send(post_json(&url, chat("my-fine-tune"))));
    for reply in futures_util::future::join_all(calls).await {
        reply.assert_ok();
    }

    assert_eq!(gate.settled_run().await["spent_usd"], 0.0);
    assert!(origin.requests().iter().all(|seen| seen.json() == chat("my-fine-tune")));
}
