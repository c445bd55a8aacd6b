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
