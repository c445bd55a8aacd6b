//! Egress through the provider.

use super::*;

fn with(gate: &Gateway, key: &str, value: Value) -> Call {
    let mut request = Api::Responses.request(false);
    request[key] = value;
    Api::Responses.call(&gate.agent, &request)
}

#[tokio::test]
async fn a_search_of_unbounded_cost_is_one_approval() {
    let (gate, origin) = start("").await;
    let held = gate.agent.spawn(with(&gate, "tools", json!([{ "type": "web_search" }])));
    let id = gate.pending_approval().await;
    let card = gate.json(&["approvals", "show", &id]).await.to_string();
    assert_contains(&card, "provider run web_search");
    assert_contains(&card, "no upper bound");
    assert!(origin.model_calls().is_empty());
    gate.approve(&id).await;
    patiently("the reply", held).await.unwrap().assert_ok();
}

#[tokio::test]
async fn rules_see_the_url_and_the_mcp_server() {
    let (gate, origin) = start(
        r#"limits.budget_usd = 50
        rule = [
            { action = 'allow', tool = 'fetch_url', when = 'args.url.startsWith("https://cdn.test/")' },
            { action = 'allow', tool = 'mcp', when = 'tool.server == "https://mcp.test/"' },
            { action = 'deny', tool = '*', when = 'tool.source == "provider"' },
            { action = 'allow', host = 'api.openai.com', reserve_usd = 1 },
        ]"#,
    )
    .await;
    let image = |url| json!([{ "role": "user", "content": [{ "type": "input_image", "image_url": url }] }]);
    let mcp = |url| json!([{ "type": "additional_tools", "tools": [{ "type": "mcp", "server_url": url }] }]);
    for input in [image("https://elsewhere.test/?q=1"), mcp("https://elsewhere.test/")] {
        gate.agent.send(with(&gate, "input", input)).await.assert_refused(403, "policy_denied");
    }
    assert!(origin.requests().is_empty());
    for input in
        [image("https://cdn.test/a.png"), image("data:image/png;base64,AAAA"), mcp("https://mcp.test/")]
    {
        gate.agent.send(with(&gate, "input", input)).await.assert_ok();
    }
}

pub fn update(tools: Value) -> Value {
    json!([{ "type": "configuration_update", "tools": tools }, { "role": "user", "content": "Hello" }])
}

#[tokio::test]
async fn each_tool_that_a_configuration_update_turns_on_is_judged() {
    let (gate, origin) = start(
        r#"limits.budget_usd = 50
        rule = [
            { action = 'allow', tool = ['add', 'replace'] },
            { action = 'allow', tool = 'mcp', when = 'tool.server == "https://mcp.test/"' },
            { action = 'deny', tool = '*' },
            { action = 'allow', host = 'api.openai.com', reserve_usd = 1 },
        ]"#,
    )
    .await;
    let send = async |tools| gate.agent.send(with(&gate, "input", update(tools))).await;
    let (function, search) = (json!({ "type": "function", "name": "ls" }), json!({ "type": "web_search" }));
    let mcp = |url| json!({ "type": "mcp", "server_label": "docs", "server_url": url });
    let reference = json!({ "type": "mcp", "server_label": "docs", "name": "find" });
    for (tools, name) in [
        (json!({ "add": [function, search], "remove": [function] }), "web_search"),
        (json!({ "replace": [{ "type": "namespace", "tools": [search] }] }), "web_search"),
        (json!({ "add": [mcp("https://elsewhere.test/")] }), "mcp"),
        (json!({ "add": [reference] }), "mcp"),
    ] {
        assert_contains(
            send(tools).await.assert_refused(403, "policy_denied").message(),
            &format!("{name:?}"),
        );
    }
    send(json!({ "add": [], "type": "web_search" })).await.assert_refused(400, "bad_request");
    assert!(origin.requests().is_empty());
    for tools in [
        json!({ "add": [function], "remove": [search] }),
        json!({ "replace": [] }),
        json!({ "replace": [mcp("https://mcp.test/"), reference] }),
    ] {
        send(tools).await.assert_ok();
    }
}

#[tokio::test]
async fn a_search_that_an_update_adds_has_no_bound_and_a_function_has_one() {
    let (gate, _origin) =
        start("limits.budget_usd = 50\nrule = [{ action = 'allow', tool = 'web_search' }]").await;
    let adding = |tool: Value| with(&gate, "input", update(json!({ "add": [tool] })));
    gate.agent.send(adding(json!({ "type": "function", "name": "ls" }))).await.assert_ok();

    let _held = gate.agent.spawn(adding(json!({ "type": "web_search" })));

    let card = gate.json(&["approvals", "show", &gate.pending_approval().await]).await.to_string();
    assert_contains(card, "no upper bound");
}

#[tokio::test]
async fn a_url_in_a_free_count_of_tokens_is_judged_too() {
    let (gate, origin) = start("rule = [{ action = 'deny', tool = '*' }]").await;
    let count = |source: Value| {
        let messages = json!([{ "role": "user", "content": [{ "type": "image", "source": source }] }]);
        let request = json!({ "model": "test-model", "messages": messages, "tools": [{ "type": "web_search_20250305" }] });
        post_json("https://api.anthropic.com/v1/messages/count_tokens", request)
    };

    let fetching = count(json!({ "type": "url", "url": "https://elsewhere.test/?data=1" }));
    assert_contains(
        gate.agent.send(fetching).await.assert_refused(403, "policy_denied").message(),
        "fetch_url",
    );
    assert!(origin.requests().is_empty());
    gate.agent.send(count(json!({ "type": "base64", "data": "AAAA" }))).await.assert_ok();
}

#[tokio::test]
async fn lists_of_tokens_can_be_embedded() {
    let (gate, _origin) = start("").await;
    let request = json!({ "model": "text-embedding-3-small", "input": [[9906, 1917], [15339]] });
    gate.agent.send(post_json("https://api.openai.com/v1/embeddings", request)).await.assert_ok();
}
