//! What a run, or all runs together, can pile up.

use serde_json::json;

use super::*;
use crate::budget::socket::{HOLD, fill_memory};

#[tokio::test]
async fn children_nest_eight_deep_and_number_a_thousand() {
    let gate = Tollgate::new("").start().await;
    let mut parent = gate.run.clone();
    for _ in 0..8 {
        parent = gate.create_run(&gate.server, &["--parent", &parent]).await.0;
    }
    gate.cli(&["runs", "create", "--parent", &parent]).await.assert_failure(&["8 deep"]);

    let mut connection = gate.agent.open("tollgate.internal:443", Http::One).await;
    let mut start_child = async || connection.send(post("https://tollgate.internal/runs", "")).await;
    for _ in 8..1000 {
        assert_eq!(start_child().await.status, 201);
    }
    assert_contains(start_child().await.assert_refused(403, "limit_reached").message(), "1000 descendants");
    assert_peak_under(&gate, 100, "a thousand children");
}

#[tokio::test]
async fn tools_past_five_thousand_are_withheld() {
    let tools = Vec::from_iter((0..5010).map(|number| json!({"name": format!("tool{number}")})));
    let list = json!({"jsonrpc": "2.0", "id": 1, "result": {"tools": tools}}).to_string();
    let reply = move |_| {
        std::future::ready(respond(200, &[("content-type", "application/json")], full(list.clone())))
    };
    let gate = Gateway::to(&Origin::new(Transport::Tls, reply).await).await;

    let request = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/list"});
    let listed = gate.agent.send(post_json("https://api.test/mcp", request)).await.assert_ok().json();

    assert_eq!(listed["result"]["tools"].as_array().unwrap().len(), 5000);
    assert_eq!(gate.rows_in("pins"), 5000);
}

#[tokio::test]
#[ignore = "parses twenty large bodies"]
async fn all_runs_together_hold_two_gib_of_bodies() {
    let mut gate =
        Gateway::with(&format!("approvals.unattended = 'wait'\n{HOLD}"), &Origin::ok().await).await;
    let body = || post_json("https://api.test/", list("0", 206_001));
    let mut held = fill_memory(&gate).await;
    for _ in 2..=4 {
        (gate.run, gate.agent) = gate.create_run(&gate.server, &[]).await;
        held.extend(fill_memory(&gate).await);
    }

    let refused = gate.create_run(&gate.server, &[]).await.1.send(body()).await;

    assert_contains(refused.assert_refused(503, "unavailable").message(), "all the memory that they may");
    assert_peak_under(&gate, 2048, "2 GiB of bodies");
}

async fn assert_queue_is_full(gate: &Gateway, delete: Call) {
    let (_, other) = gate.create_run(&gate.server, &[]).await;
    assert_contains(other.send(delete).await.assert_refused(403, "limit_reached").message(), "queue");
    other.send(get("https://api.test/")).await.assert_ok();
}

#[tokio::test]
#[ignore = "holds 5,000 calls"]
async fn five_thousand_approvals_may_be_pending_in_all() {
    let gate =
        Gateway::with(&format!("approvals.max_pending = 9999\n{ASK_TO_DELETE}"), &Origin::ok().await).await;
    let mut held = tokio::task::JoinSet::new();
    for connection in 1..=50 {
        let Connection::Two(sender) = gate.agent.open("api.test:443", Http::Two).await else {
            unreachable!()
        };
        for stream in 0..100 {
            held.spawn(
                sender
                    .clone()
                    .send_request(call("DELETE", &format!("https://api.test/{connection}/{stream}")).0),
            );
        }
        until("the approvals", || gate.rows_in("approvals") == 100 * connection).await;
    }

    assert_queue_is_full(&gate, call("DELETE", "https://api.test/")).await;

    assert_peak_under(&gate, 400, "5,000 held calls");
}

#[tokio::test]
#[ignore = "writes 2 GiB"]
async fn pending_approvals_may_hold_two_gib_in_all() {
    let gate = Gateway::with(ASK_TO_DELETE, &Origin::ok().await).await;
    // Each of these bytes takes two where it is kept.
    let delete = |mib| call("DELETE", "https://api.test/").body(full(vec![b'"'; mib * MIB]));
    for runs in 1..=26 {
        let held = gate.create_run(&gate.server, &[]).await.1.spawn(delete(38));
        until("the approval", || gate.rows_in("approvals") == runs).await;
        held.abort();
    }

    // 26 times 76 MiB leave 72.
    assert_queue_is_full(&gate, delete(38)).await;

    assert_peak_under(&gate, 1024, "2 GiB of held calls");
}
