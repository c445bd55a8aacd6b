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

#[tokio::test]
async fn a_socket_is_kept_alive_while_a_tool_call_waits_for_a_person() {
    let (gate, mut agent, mut server) = connect(RULES).await;
    agent.tell(&mut server, create(json!({}))).await;
    for event in replies::responses(&["deploy"], &json!({})).events() {
        server.send(event.clone()).await;
    }
    let id = gate.pending_approval().await;

    while agent.next_of_any_kind().await["type"] != "keepalive" {}

    gate.approve(&id).await;
    assert_contains(response(&mut agent).await, r#""name":"deploy""#);
}

#[tokio::test]
async fn the_next_turn_on_a_socket_carries_the_denial_as_the_calls_output() {
    let (_gate, mut agent, mut server) = connect(RULES).await;
    agent.tell(&mut server, create(json!({}))).await;
    let call = json!({ "type": "custom_tool_call", "call_id": "call_9", "name": "rm", "input": "-r /" });
    let usage = json!({ "input_tokens": 10, "output_tokens": 1 });
    server.tell(&mut agent, crate::budget::socket::created()).await;
    server.send(json!({ "type": "response.output_item.done", "output_index": 0, "item": call })).await;
    let done = json!({ "id": "resp_1", "status": "completed", "output": [call], "usage": usage });
    server.send(json!({ "type": "response.completed", "response": done })).await;
    response(&mut agent).await;

    let sent = agent.tell(&mut server, create(json!({ "previous_response_id": "resp_1" }))).await;

    let [output, message] = &sent["input"].as_array().unwrap()[..] else { panic!("{sent}") };
    assert_eq!((&output["type"], &output["call_id"]), (&json!("custom_tool_call_output"), &json!("call_9")));
    assert_contains(output["output"].to_string(), "was not run");
    assert_eq!(*message, json!({ "role": "user", "content": "Hi" }));
}
