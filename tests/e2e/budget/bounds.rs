//! Input bounds that are close to the real input, and the fields that Tollgate adds to a request.

use serde_json::json;

use super::*;

fn user(content: &str) -> Value {
    json!({ "role": "user", "content": content })
}

/// Reports a token for every four bytes, and counts no tokens.
async fn reading_provider() -> Origin {
    Origin::new(Transport::Tls, async |seen: Seen| {
        let tokens = seen.json().to_string().len() / 4;
        let usage = json!({ "prompt_tokens": tokens, "completion_tokens": 9, "input_tokens": tokens, "output_tokens": 9 });
        if seen.is_token_count() { respond(404, &[], full("")) } else { json_reply(&json!({ "usage": usage })) }
    })
    .await
}

#[tokio::test]
async fn text_that_is_too_long_by_its_bytes_fits_once_it_is_tokenized() {
    let gate = start("limits.budget_usd = 0.1", &reading_provider().await).await;
    let saying = |text: String| {
        let request = json!({ "model": "gpt-4o", "max_tokens": 100, "messages": [user(&text)] });
        Api::Chat.call(&gate.agent, &request)
    };

    // Each of these bytes really is a token.
    gate.agent.send(saying("1 ".repeat(40_000))).await.assert_refused(402, "budget_exhausted");
    gate.agent.send(saying("abc ".repeat(20_000))).await.assert_ok();

    let bound = gate.audited_requests(2).await[1]["input_bound"].as_u64().unwrap();
    assert!((20_000..21_600).contains(&bound), "{bound}");
}

#[tokio::test]
async fn a_later_turn_is_bounded_by_the_usage_of_the_earlier_one_but_only_in_its_own_run() {
    let gate = start("", &reading_provider().await).await;
    let (_, other) = gate.create_run(&gate.server, &[]).await;
    let (first, second) = (user(&"word ".repeat(20_000)), user(&"more ".repeat(200)));

    for (agent, messages) in [
        (&gate.agent, json!([first])),
        (&gate.agent, json!([first, second])),
        (&other, json!([first, second])),
    ] {
        let request = json!({ "model": "claude-opus-4-5", "max_tokens": 100, "messages": messages });
        agent.send(Api::Messages.call(agent, &request)).await.assert_ok();
    }

    let thousands = |record: &Value| record["input_bound"].as_u64().unwrap() / 1000;
    assert_eq!(Vec::from_iter(gate.audited_requests(3).await.iter().map(thousands)), [100, 26, 101]);
}

#[tokio::test]
async fn azure_gets_only_the_fields_that_the_model_and_the_api_version_take() {
    let origin = reading_provider().await;
    let config = "limits.budget_usd = 0.02\nrule = [{ action = 'allow', host = '*.azure.com' }]
        price = [{ model = 'mistral-x', input_per_mtok = 1, output_per_mtok = 10 }]";
    let gate = Tollgate::new(config).route("acme.openai.azure.com:443", &origin).start().await;

    for (model, version, added) in [
        ("gpt-4o", "2024-02-01", vec!["max_tokens"]),
        ("gpt-4o", "2024-10-21", vec!["stream_options", "max_tokens"]),
        ("gpt-5", "2025-04-01-preview", vec!["stream_options", "max_completion_tokens"]),
        ("mistral-x", "2024-10-21", vec!["max_tokens"]),
    ] {
        let url = format!(
            "https://acme.openai.azure.com/openai/deployments/{model}/chat/completions?api-version={version}"
        );
        gate.agent.send(post_json(&url, json!({ "stream": true }))).await.assert_ok();

        let sent = origin.requests().last().unwrap().json();
        assert_eq!(Vec::from_iter(sent.as_object().unwrap().keys().skip(1)), added, "{model} {version}");
    }
}

#[tokio::test]
async fn a_deployment_keeps_its_model_in_any_letter_case() {
    let origin = reading_provider().await;
    let config = "limits.budget_usd = 0.02\nrule = [{ action = 'allow', host = '*.azure.com' }]
        meter = [{ host = 'acme.openai.azure.com', api = 'azure', models = { gpt-4o-mini = 'dear' } }]
        price = [{ model = 'dear', input_per_mtok = 1000000, output_per_mtok = 1000000 }]";
    let gate = Tollgate::new(config).route("acme.openai.azure.com:443", &origin).start().await;

    for name in ["gpt-4o-mini", "GPT-4o-mini"] {
        let url = format!("https://acme.openai.azure.com/openai/deployments/{name}/chat/completions");
        gate.agent.send(post_json(&url, json!({}))).await.assert_refused(402, "budget_exhausted");
    }
}

#[tokio::test]
async fn a_server_that_takes_no_limit_is_refused_with_the_budget_that_would_do() {
    let origin = reading_provider().await;
    let config = "rule = [{ action = 'allow', host = 'chatgpt.com' }]
        price = [{ model = 'm', input_per_mtok = 1, output_per_mtok = 50, max_output_tokens = 128000 }]";
    let gate = Tollgate::new(config).route("chatgpt.com:443", &origin).start().await;
    let call = || {
        post_json("https://chatgpt.com/backend-api/codex/responses", json!({ "model": "m", "input": "Hi" }))
    };

    let refusal = gate.agent.send(call()).await;

    assert_contains(refusal.assert_refused(402, "budget_exhausted").text(), "takes no output limit");
    assert_contains(refusal.text(), "`--budget 12`");
    let (_, agent) = gate.create_run(&gate.server, &["--budget", "12"]).await;
    agent.send(call()).await.assert_ok();
}
