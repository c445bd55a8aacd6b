//! Responses over a WebSocket.

use super::*;
use crate::budget::socket::{End, connect, create};

async fn response(agent: &mut End) -> String {
    let mut events = String::new();
    while !events.contains("response.completed") {
        events += &agent.next().await.to_string();
    }
    events
}

#[tokio::test]
async fn calls_on_a_socket_are_judged_and_settled_while_they_wait() {
    let (gate, mut agent, mut server) = connect(RULES).await;
    for turn in [1.0, 2.0] {
        agent.tell(&mut server, create(json!({}))).await;
        for event in replies::responses(&["rm", "deploy"], &json!({})).events() {
            server.send(event.clone()).await;
        }
        let id = gate.pending_approval().await;
        assert_usd(&gate.settled_run().await["spent_usd"], turn * CALL_USD);
        gate.approve(&id).await;

        let events = response(&mut agent).await;
        assert_lacks(&events, r#""name":"rm""#);
        assert_contains(&events, "was not run");
        assert_contains(&events, r#""name":"deploy""#);
    }
}

#[tokio::test]
async fn a_provider_tool_on_a_socket_is_judged() {
    let (_gate, mut agent, mut server) =
        connect("limits.budget_usd = 50\nrule = [{ action = 'deny', tool = 'web_search' }]").await;
    let (search, update) = (json!([{ "type": "web_search" }]), super::provider::update);
    for fields in [
        json!({ "tools": search }),
        json!({ "input": update(json!({ "add": search })) }),
        json!({ "input": update(json!({ "replace": search })) }),
    ] {
        agent.send(create(fields)).await;
        assert_eq!(agent.next().await["error"]["code"], "policy_denied");
    }
    let input = update(json!({ "add": [{ "type": "function", "name": "ls" }] }));
    agent.tell(&mut server, create(json!({ "input": input }))).await;
}
