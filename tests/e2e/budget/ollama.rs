//! Ollama's own API, whose streams have one JSON object a line.

use serde_json::json;

use super::*;

const RULES: &str = "reply_tool = [{ name = 'rm', fence = 'sh' }]
rule = [
    { name = 'no-rm', action = 'deny', tool = 'rm' },
    { action = 'ask', tool = 'push' },
    { action = 'allow', host = 'api.test' },
]";

fn ndjson(events: &[Value]) -> String {
    events.iter().map(|event| format!("{event}\n")).collect()
}

fn says(text: &str, tools: &[&str]) -> Value {
    let call = |name: &&str| json!({ "function": { "name": name, "arguments": { "path": "/" } } });
    let message =
        json!({ "role": "assistant", "content": text, "tool_calls": Vec::from_iter(tools.iter().map(call)) });
    json!({ "message": message, "done": false })
}

fn done() -> Value {
    json!({ "done": true, "done_reason": "stop", "prompt_eval_count": 10, "eval_count": 100 })
}

fn chat(model: &str) -> Value {
    let tool = json!({ "type": "function", "function": { "name": "ls", "parameters": {} } });
    let messages = json!([{ "role": "user", "content": "Hi" }]);
    json!({ "model": model, "messages": messages, "tools": [tool], "options": { "num_predict": 100 } })
}

async fn server(transport: Transport, content_type: &'static str, body: String) -> Origin {
    Origin::new(transport, move |_| {
        std::future::ready(respond(200, &[("content-type", content_type)], full(body.clone())))
    })
    .await
}

async fn gateway(config: &str, content_type: &'static str, body: String) -> (Gateway, Origin) {
    let origin = server(Transport::Tls, content_type, body).await;
    (Gateway::with(&format!("{TEST_PRICE}\n{config}"), &origin).await, origin)
}

fn to(path: &str, body: Value) -> Call {
    post_json(&format!("https://api.test/api/{path}"), body)
}

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[tokio::test]
async fn a_stream_is_metered_and_loses_only_its_denied_calls() {
    let events = [says("Hi", &[]), says("", &["rm", "ls"]), says("", &["rm"]), done()];
    let declared = format!("meter = [{{ host = 'api.test', api = 'openai' }}]\n{RULES}");
    for (config, content_type) in [(RULES, "application/x-ndjson"), (&*declared, "application/json")] {
        let (gate, _origin) = gateway(config, content_type, ndjson(&events)).await;

        let got = lines(&gate.agent.send(to("chat", chat("test-model"))).await.assert_ok().text());

        assert_eq!((got.len(), &got[0], &got[3]), (4, &events[0], &events[3]));
        assert_eq!(got[1]["message"]["tool_calls"], says("", &["ls"])["message"]["tool_calls"]);
        assert!(got[2]["message"]["tool_calls"].is_null());
        assert_contains(got[2]["message"]["content"].as_str().unwrap(), "no-rm");
        assert_usd(&gate.settled_run().await["spent_usd"], CALL_USD);
    }
}

#[tokio::test]
async fn a_plain_reply_and_a_block_in_generated_text_are_judged() {
    let plain = format!("{:#}", with(says("", &["rm"]), done()));
    let pieces = [json!({ "response": "Run ``" }), json!({ "response": "`sh\nwipe\n```" }), done()];
    let generate =
        json!({ "model": "test-model", "prompt": "Hi", "template": "", "options": { "num_predict": 100 } });
    for (call, content_type, body, denied) in [
        (to("chat", chat("test-model")), "application/json", plain, "tool_calls"),
        (to("generate", generate), "application/x-ndjson", ndjson(&pieces), "wipe"),
    ] {
        let (gate, _origin) = gateway(RULES, content_type, body).await;

        let reply = gate.agent.send(call).await;

        assert_contains(reply.assert_ok().text(), "no-rm");
        assert_lacks(reply.text(), denied);
        assert_eq!(lines(&reply.text()).last().unwrap()["done"], true);
        assert_usd(&gate.settled_run().await["spent_usd"], CALL_USD);
    }
}

#[tokio::test]
async fn a_call_that_needs_approval_is_held_and_an_unreadable_one_is_refused() {
    let (gate, _origin) =
        gateway(RULES, "application/x-ndjson", ndjson(&[says("", &["push"]), done()])).await;
    tokio::select! {
        _ = gate.agent.send(to("chat", chat("test-model"))) => panic!("it was not held"),
        _ = gate.pending_approval() => {}
    }

    let cut = says("", &["rm"]).to_string().trim_end_matches('}').to_owned();
    let (gate, _origin) = gateway(RULES, "application/json", cut).await;
    gate.agent.send(to("chat", chat("test-model"))).await.assert_refused(502, "upstream_failed");
}

#[tokio::test]
async fn a_priced_model_gets_a_limit_that_fits_and_other_apis_with_these_paths_pass() {
    let origin = server(Transport::Tls, "application/x-ndjson", ndjson(&[done()])).await;
    let price = TEST_PRICE.replace("max_output_tokens = 200", "max_output_tokens = 20000");
    let gate = Gateway::with(&format!("limits.budget_usd = 1\n{price}\n{ALLOW_API}"), &origin).await;
    let endless = with(chat("test-model"), json!({ "options": { "num_predict": -1, "seed": 1 } }));

    gate.agent.send(to("chat", endless)).await.assert_ok();
    gate.agent.send(to("chat", chat("ours"))).await.assert_refused(402, "unpriced_model");
    gate.agent.send(to("chat", json!({ "messages": ["hi"] }))).await.assert_ok();
    gate.agent.send(to("generate", json!({ "model": "Civic", "report": 7 }))).await.assert_ok();

    let options = origin.requests()[0].json()["options"].clone();
    assert!(
        (256..1000).contains(&options["num_predict"].as_i64().unwrap()) && options["seed"] == 1,
        "{options}"
    );
    assert_eq!(gate.settled_run().await["model_calls"], 1);
}

#[tokio::test]
async fn local_models_are_counted_as_nothing_and_sent_unchanged() {
    let origin = server(Transport::Plain, "application/x-ndjson", ndjson(&[done()])).await;
    let host = format!("127.0.0.1:{}", origin.port());
    let message = json!({ "role": "user", "content": "Hi", "images": ["AAAA"] });
    let calls = [
        ("chat", json!({ "model": "llama3.2", "messages": [message], "tools": [] })),
        (
            "generate",
            json!({ "model": "gpt-oss:20b", "prompt": "Hi", "images": ["AAAA"], "context": [1, 2] }),
        ),
        ("embed", json!({ "model": "nomic-embed-text", "input": ["Hi"] })),
    ];
    let script = calls.iter().map(|(path, body)| format!("request POST http://{host}/api/{path} '{body}'\n"));
    let tollgate = Tollgate::new("");
    let flags = ["--allow-internal", &host, "--report", "report.json"];

    let finished = tollgate.run(&flags, &script.collect::<String>()).finish().await.assert_success();

    assert_contains(finished.stderr, "3 calls used a model with no known price");
    assert_eq!(tollgate.report()["flagged"], json!({ "unpriced": 3 }));
    assert_usd(&tollgate.report()["spent_usd"], 0.0);
    assert_eq!(Vec::from_iter(origin.requests().iter().map(|seen| seen.json())), calls.map(|(_, body)| body));
}
