//! Sampling requests inside the tasks of revision 2026-07-28.

use super::fake::messages_in;
use super::stdio::Client;
use super::*;

/// Under [`POLICY`], 5 tokens are allowed, 50 ask and 500 are denied.
fn requests(tokens: u32) -> Value {
    json!({
        "name": {"method": "elicitation/create", "params": {"message": "Who?"}},
        "poem": {"method": "sampling/createMessage", "params": {"maxTokens": tokens}},
    })
}

fn task(tokens: u32) -> Value {
    json!({"taskId": "t1", "status": "input_required", "ttlMs": null, "pollIntervalMs": 5, "inputRequests": requests(tokens)})
}

fn polled(mut task: Value) -> Value {
    task["resultType"] = "complete".into();
    json!({"jsonrpc": "2.0", "id": 1, "result": task})
}

fn notified(task: Value) -> Value {
    json!({"jsonrpc": "2.0", "method": "notifications/tasks", "params": task})
}

/// Each way for a task to hold a request, with the key that the task stands under.
fn carriers(tokens: u32) -> [(Value, &'static str); 4] {
    let mut ended = task(tokens);
    ended["result"] = json!({"resultType": "input_required", "inputRequests": ended["inputRequests"].take()});
    ended["status"] = "completed".into();
    let mut doubled = task(5);
    doubled["InputRequests"] = requests(tokens);
    [
        (polled(task(tokens)), "result"),
        (notified(task(tokens)), "params"),
        (polled(ended), "result"),
        (polled(doubled), "result"),
    ]
}

#[track_caller]
fn assert_failed(got: &Value, sent: &Value, key: &str) {
    assert_eq!((&got["id"], &got["method"]), (&sent["id"], &sent["method"]));
    for kept in ["taskId", "resultType", "ttlMs", "pollIntervalMs"] {
        assert_eq!(got[key].get(kept), sent[key].get(kept));
    }
    assert_eq!(got[key]["status"], "failed", "{got}");
    assert_contains(got[key]["error"]["message"].as_str().unwrap(), "no-samples");
    assert_lacks(got.to_string(), "createMessage");
}

/// A server that answers with the request's `params.reply`, in JSON or at `/events` as a stream.
async fn echoing(more: &str) -> Gateway {
    let origin = Origin::new(Transport::Tls, async |seen: Seen| {
        let reply = seen.json()["params"]["reply"].as_str().unwrap().to_owned();
        match seen.target.as_str() {
            "/events" => {
                respond(200, &[("content-type", "text/event-stream")], full(format!("data: {reply}\n\n")))
            }
            _ => respond(200, &[("content-type", "application/json")], full(reply)),
        }
    });
    Gateway::with(&format!("{POLICY}\n{more}"), &origin.await).await
}

async fn poll(gate: &Gateway, reply: &Value) -> Value {
    rpc(gate, request(1, "tasks/get", json!({"taskId": "t1", "reply": reply.to_string()}))).await.json()
}

#[tokio::test]
async fn a_denied_request_fails_its_task_over_http() {
    let gate = echoing("").await;
    let listen = async |reply: &Value| {
        let listen = request(1, "subscriptions/listen", json!({"reply": reply.to_string()}));
        messages_in(&gate.agent.send(post_json("https://api.test/events", listen)).await.text()).remove(0)
    };
    for (message, key) in carriers(500) {
        assert_failed(&poll(&gate, &message).await, &message, key);
        assert_failed(&listen(&message).await, &message, key);
    }
    for (message, _) in carriers(5) {
        assert_eq!((&poll(&gate, &message).await, &listen(&message).await), (&message, &message));
    }
}

#[tokio::test]
async fn a_denied_request_fails_its_task_over_stdio() {
    let (gate, _) = start("").await;
    let mut client = Client::of(&gate, "cat");
    // The last has two keys alike, and would be refused on its way to `cat`.
    for (message, key) in carriers(500).into_iter().take(3) {
        assert_failed(&client.ask(&message).await, &message, key);
    }
    for (message, _) in carriers(5).into_iter().take(3) {
        client.assert_passes(message).await;
    }
}

#[tokio::test]
async fn a_request_does_not_hide_in_another_kind_of_result() {
    let gate = echoing("").await;
    let beside_a_list = polled(json!({"tools": [], "inputRequests": requests(500)}));
    assert_contains(
        poll(&gate, &beside_a_list).await["error"]["message"].as_str().unwrap(),
        "cannot be read",
    );
    assert_is_error(&poll(&gate, &polled(json!({"inputRequests": requests(500)}))).await, 1, "no-samples");
}

#[tokio::test]
async fn one_approval_covers_a_request_until_it_is_answered() {
    let mut gate = echoing("approvals.mcp_wait = '1s'").await;
    let (message, other) = (polled(task(50)), polled(task(51)));
    let is_working =
        |got: Value| got["result"]["status"] == "working" && !got.to_string().contains("createMessage");

    assert!(is_working(poll(&gate, &message).await));
    gate.approve(&gate.pending_approval().await).await;
    for again in [&message, &notified(task(50)), &message] {
        assert_eq!(poll(&gate, again).await, *again);
    }
    let answer =
        json!({"taskId": "t1", "inputResponses": {"poem": {}}, "reply": polled(json!({})).to_string()});
    rpc(&gate, request(1, "tasks/update", answer)).await.assert_ok();
    assert!(is_working(poll(&gate, &message).await));
    assert_eq!(gate.approvals().await.len(), 0);

    assert!(is_working(poll(&gate, &other).await));
    gate.approve(&gate.pending_approval().await).await;
    assert_eq!(poll(&gate, &other).await, other);
    gate.reconfigure(&POLICY.replace("> 100", "> 10")).await;
    assert_failed(&poll(&gate, &other).await, &other, "result");
}

#[tokio::test]
async fn an_approval_of_a_request_does_not_answer_a_rule_that_comes_later() {
    let wait = "approvals.mcp_wait = '1s'";
    let (mut gate, message) = (echoing(wait).await, polled(task(50)));
    poll(&gate, &message).await;
    gate.approve(&gate.pending_approval().await).await;
    assert_eq!(poll(&gate, &message).await, message);

    let later = "rule = [{ name = 'later', action = 'ask', tool = 'mcp.sampling' },";
    gate.reconfigure(&format!("{}\n{wait}", POLICY.replace("rule = [", later))).await;

    assert_eq!(poll(&gate, &message).await["result"]["status"], "working");
    gate.pending_approval().await;
}
