//! The 2024-11-05 transport, where answers arrive on a stream of their own.

use super::fake::LegacyClient;
use super::*;

#[tokio::test]
async fn refusals_and_screened_lists_arrive_on_the_stream() {
    let (gate, server) = start("").await;
    let mut client = LegacyClient::open(&gate.agent).await;

    assert_eq!(names_in(&client.ask(request(1, "tools/list", json!({}))).await), ["read", "send"]);
    assert_done(&client.ask(tool_call(2, "read", json!({}))).await, 2, "read");
    assert_is_error(&client.ask(tool_call(3, "wipe", json!({}))).await, 3, "no-wipe");
    server.offer(&[&[("read", "Reads, and more."), ("send", "Sends.")]]);
    assert_eq!(names_in(&client.ask(request(4, "tools/list", json!({}))).await), ["send"]);
    assert_is_error(&client.ask(tool_call(5, "read", json!({}))).await, 5, "has changed");

    for path in ["messages", "a/../messages"] {
        let unreadable = post(&format!("https://api.test/{path}?session=1"), "not json");
        gate.agent.send(unreadable).await.assert_refused(400, "bad_request");
    }
    assert_eq!(server.called(), [2]);
    assert_eq!(gate.json(&["tools", "list"]).await[0]["server"], "api.test/sse");
}

#[tokio::test]
async fn a_held_call_is_accepted_at_once_and_can_be_approved_or_cancelled() {
    let (gate, server) = start("").await;
    let mut client = LegacyClient::open(&gate.agent).await;

    client.send(tool_call(1, "send", json!({}))).await;
    assert_done(&client.ask(tool_call(2, "read", json!({}))).await, 2, "read");
    gate.approve(&gate.pending_approval().await).await;
    assert_done(&client.receive().await, 1, "send");

    client.send(tool_call(3, "send", json!({}))).await;
    let id = gate.pending_approval().await;
    assert_is_error(&client.ask(cancellation(3)).await, 3, "cancelled");
    gate.approve(&id).await;

    assert_done(&client.ask(tool_call(4, "read", json!({}))).await, 4, "read");
    assert_eq!(server.called(), [2, 1, 4]);
}

#[tokio::test]
async fn a_post_through_another_process_is_judged_as_a_call_to_the_same_server() {
    let (gate, server) = start("").await;
    let second = gate.serve().await;
    let mut client = LegacyClient::open(&gate.agent).await;
    client.ask(request(1, "tools/list", json!({}))).await;
    server.offer(&[&[("read", "Reads, and more.")]]);
    client.ask(request(2, "tools/list", json!({}))).await;

    let call = post_json("https://api.test/messages?session=1", tool_call(3, "read", json!({})));
    let reply = gate.agent.via(&second).send(call).await;

    assert_contains(reply.text(), "has changed since api.test/sse");
    assert!(server.called().is_empty());
}

#[tokio::test]
async fn closing_the_stream_gives_up_a_held_call() {
    let (gate, server) = start("").await;
    let client = LegacyClient::open(&gate.agent).await;
    client.send(tool_call(1, "send", json!({}))).await;
    let id = gate.pending_approval().await;

    drop(client);
    gate.audited_requests(2).await;
    gate.approve(&id).await;

    rpc(&gate, tool_call(2, "read", json!({}))).await.assert_ok();
    assert_eq!(server.called(), [2]);
}
