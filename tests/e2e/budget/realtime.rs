//! Realtime sessions. Each test plays both the agent and the provider.

use serde_json::json;

use super::socket::connect_to;
use super::*;

const SESSION: &str = "wss://api.openai.com/v1/realtime?model=gpt-realtime";

#[tokio::test]
async fn a_realtime_session_is_charged_its_usage_and_closed_when_its_reservation_is_spent() {
    let rule =
        "rule = [{ action = 'allow', host = 'api.openai.com', path = '/v1/realtime', reserve_usd = 0.1 }]";
    let usage = json!({
        "input_tokens": 1100, "input_token_details": { "audio_tokens": 1000 },
        "output_tokens": 500, "output_token_details": { "audio_tokens": 500 },
    });
    let each = (100.0 * 4.0 + 1000.0 * 32.0 + 500.0 * 64.0) / 1e6;
    let (created, done) = (
        json!({ "type": "response.created" }),
        json!({ "type": "response.done", "response": { "usage": usage } }),
    );
    for (events, spent) in [(1, 0.1), (2, each), (3, 2.0 * each), (4, 2.0 * each)] {
        let (gate, mut agent, mut provider) = connect_to(SESSION, rule).await;
        for event in [&created, &done].into_iter().cycle().take(events) {
            assert_eq!(&provider.tell(&mut agent, event.clone()).await, event);
        }

        // The last session is left for Tollgate to close.
        let _open = (events == 4).then_some(agent);

        let run = gate.settled_run().await;
        assert_usd(&run["spent_usd"], spent);
        assert_eq!(run["refusals"]["budget_exhausted"].is_u64(), events == 4, "{run}");
    }
}

#[tokio::test]
async fn a_realtime_response_that_was_asked_for_is_charged_although_the_agent_hangs_up() {
    let rule =
        "rule = [{ action = 'allow', host = 'api.openai.com', path = '/v1/realtime', reserve_usd = 0.1 }]";
    let (gate, mut agent, mut provider) = connect_to(SESSION, rule).await;

    agent.tell(&mut provider, json!({ "type": "response.create" })).await;
    drop(agent);

    assert_usd(&gate.settled_run().await["spent_usd"], 0.1);
}

fn events_of_a_call(name: &str, arguments: &str) -> Vec<Value> {
    let item = |arguments| json!({ "type": "function_call", "id": name, "call_id": name, "name": name, "arguments": arguments });
    vec![
        json!({ "type": "response.output_item.added", "item": item("") }),
        json!({ "type": "conversation.item.added", "item": item("") }),
        json!({ "type": "response.function_call_arguments.delta", "call_id": name, "delta": arguments }),
        json!({ "type": "response.function_call_arguments.done", "call_id": name, "name": name, "arguments": arguments }),
        json!({ "type": "conversation.item.done", "item": item(arguments) }),
        json!({ "type": "response.output_item.done", "item": item(arguments) }),
        json!({ "type": "response.done", "response": { "output": [item(arguments)] } }),
    ]
}

#[tokio::test]
async fn the_tools_of_a_realtime_session_are_judged_however_it_is_paid_for() {
    for amount in ["reserve_usd", "price_usd"] {
        let rules = format!(
            "rule = [
                {{ name = 'no-rm', action = 'deny', tool = ['rm', 'mcp'] }},
                {{ action = 'ask', tool = 'pay', when = 'args.amount > 5' }},
                {{ action = 'allow', host = 'api.openai.com', path = '/v1/realtime', {amount} = 0.1 }},
            ]"
        );
        let (gate, mut agent, mut provider) = connect_to(SESSION, &rules).await;

        for event in events_of_a_call("rm", "{}") {
            provider.send(event).await;
        }
        for _ in 0..3 {
            let event = agent.next().await.to_string();
            assert_contains(&event, "no-rm");
            assert_lacks(&event, "function_call");
        }

        let held = events_of_a_call("pay", r#"{"amount": 9}"#);
        for event in &held {
            provider.send(event.clone()).await;
        }
        gate.approve(&gate.pending_approval().await).await;
        for event in held {
            assert_eq!(agent.next().await, event);
        }

        let update = |tool| json!({ "type": "session.update", "session": { "tools": [tool] } });
        agent.send(update(json!({ "type": "mcp", "server_url": "https://elsewhere.test/" }))).await;
        assert_eq!(agent.next().await["error"]["code"], "policy_denied");
        let own_tool = update(json!({ "type": "function", "name": "pay" }));
        assert_eq!(agent.tell(&mut provider, own_tool.clone()).await, own_tool);
    }
}

#[tokio::test]
async fn by_default_a_realtime_session_waits_for_an_approval_that_says_it_has_no_bound() {
    let origin = Origin::ok().await;
    let gate = start("", &origin).await;
    let wire = gate.agent.secure_tunnel("api.openai.com:443", &["http/1.1"]).await;

    tokio::select! {
        _ = tokio_tungstenite::client_async(SESSION, wire.0) => panic!("it was not held"),
        _ = gate.pending_approval() => {}
    }

    assert_contains(gate.approvals().await[0].to_string(), "no upper bound");
    assert!(origin.requests().is_empty());
}
