//! Calls over Streamable HTTP that wait for a person.

use super::*;

fn send(id: u32) -> Value {
    let mut call = tool_call(id, "send", json!({"to": "list@example.com"}));
    call["params"]["_meta"] = json!({"progressToken": id});
    call
}

#[tokio::test]
async fn a_held_call_is_shown_and_then_sent_or_denied() {
    let (gate, server) = start("").await;

    let held = gate.agent.spawn(post_json(URL, send(1)));
    let id = gate.pending_approval().await;
    let shown = gate.cli(&["approvals", "show", &id]).await.stdout;
    assert!(server.called().is_empty());
    gate.approve(&id).await;
    assert_done(&held.await.unwrap().json(), 1, "send");

    let held = gate.agent.spawn(post_json(URL, tool_call(2, "unknown", json!({}))));
    gate.cli(&["approvals", "deny", &gate.pending_approval().await, "--reason", "not today"])
        .await
        .assert_success();
    assert_is_error(&held.await.unwrap().json(), 2, "not today");

    ["send", "api.test/mcp", "list@example.com"].into_iter().for_each(|part| assert_contains(&shown, part));
    assert_eq!(server.called(), [1]);
}

#[tokio::test]
async fn a_call_is_answered_as_pending_and_its_approval_releases_one_resend() {
    let (gate, server) = start("approvals.mcp_wait = '1s'").await;

    let first = rpc(&gate, send(1)).await;
    assert_is_error(&first.assert_refused(200, "approval_pending").json(), 1, "Call again");
    rpc(&gate, send(2)).await.assert_refused(200, "approval_pending");
    assert_eq!(gate.approvals().await.len(), 1);
    gate.approve(&gate.pending_approval().await).await;

    rpc(&gate, tool_call(3, "send", json!({"to": "other"}))).await.assert_refused(200, "approval_pending");
    assert_done(&rpc(&gate, send(4)).await.json(), 4, "send");
    rpc(&gate, send(5)).await.assert_refused(200, "approval_pending");
    assert_eq!(server.called(), [4]);
}

#[tokio::test]
async fn a_cancelled_call_is_never_sent() {
    let (gate, server) = start("").await;
    let in_session = |session, message| post_json(URL, message).header("mcp-session-id", session);
    let held = gate.agent.spawn(in_session("a", send(1)));
    let id = gate.pending_approval().await;

    gate.agent.send(in_session("b", cancellation(1))).await;
    gate.agent.send(in_session("a", cancellation(2))).await;
    assert!(!held.is_finished(), "those name other calls");
    assert_eq!(gate.agent.send(in_session("a", cancellation(1))).await.status, 202);
    assert_is_error(&held.await.unwrap().json(), 1, "cancelled");
    gate.approve(&id).await;

    rpc(&gate, tool_call(2, "read", json!({}))).await.assert_ok();
    assert_eq!(server.called(), [2]);
}

#[tokio::test]
async fn a_call_whose_client_has_hung_up_is_never_sent() {
    let (gate, server) = start("").await;
    let held = gate.agent.spawn(post_json(URL, send(1)));
    let id = gate.pending_approval().await;

    held.abort();
    assert_contains(gate.audited_requests(1).await[0]["message"].as_str().unwrap(), "was not sent");
    gate.approve(&id).await;

    rpc(&gate, tool_call(2, "read", json!({}))).await.assert_ok();
    assert_eq!(server.called(), [2]);
}

#[tokio::test]
async fn one_approval_covers_the_request_that_continues_the_call() {
    let (gate, server) = start("approvals.mcp_wait = '1s'").await;
    let opening = |id| tool_call(id, "send", json!({"needs": {"method": "elicitation/create"}}));
    let continuing = |id, state: &str| {
        let mut call = opening(id);
        call["params"]["requestState"] = state.into();
        call["params"]["inputResponses"] = json!({"one": {"action": "accept"}});
        call
    };
    rpc(&gate, opening(1)).await.assert_refused(200, "approval_pending");
    gate.approve(&gate.pending_approval().await).await;
    assert_eq!(rpc(&gate, opening(2)).await.json()["result"]["requestState"], "step 1");

    rpc(&gate, continuing(3, "made up")).await.assert_refused(200, "approval_pending");
    assert_done(&rpc(&gate, continuing(4, "step 1")).await.json(), 4, "send");
    rpc(&gate, continuing(5, "step 1")).await.assert_refused(200, "approval_pending");

    assert_eq!(server.called(), [2, 4]);
}
