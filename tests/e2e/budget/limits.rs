//! The number and rate of requests, and child runs.

use futures_util::future::join_all;
use serde_json::json;

use super::*;

pub async fn start_child(parent: &Agent, request: Value) -> Agent {
    let reply = parent.send(post_json("http://tollgate.internal/runs", request)).await;
    assert_eq!(reply.status, 201, "{reply:?}");
    child_of(parent, &reply)
}

/// A child's variables are laid over those that it inherits.
fn child_of(parent: &Agent, created: &Reply) -> Agent {
    let mut env = parent.env.clone();
    env.append(&mut serde_json::from_value(created.json()["env"].clone()).unwrap());
    Agent::from_env(env)
}

pub async fn own_run(agent: &Agent) -> Value {
    agent.send(get("http://tollgate.internal/run")).await.assert_ok().json()
}

#[tokio::test]
async fn the_request_count_holds_across_processes_and_children() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(&format!("limits.max_requests = 7\n{ALLOW_API}"), &origin).await;
    let second = gate.serve().await;
    let (_, child) = gate.create_run(&second, &["--parent", &gate.run]).await;

    let calls =
        [&gate.agent, &child].into_iter().cycle().take(20).map(|agent| agent.send(get("https://api.test/")));
    let replies = join_all(calls).await;

    assert_eq!(replies.iter().filter(|reply| reply.reason() == Some("limit_reached")).count(), 13);
    assert_eq!(origin.requests().len(), 7);
}

#[tokio::test]
async fn the_rate_limit_says_when_to_retry_and_binds_children_but_not_other_runs() {
    let gate =
        Gateway::with(&format!("limits.requests_per_minute = 2\n{ALLOW_API}"), &Origin::ok().await).await;
    let child = start_child(&gate.agent, json!({})).await;
    let (_, other) = gate.create_run(&gate.server, &[]).await;
    for _ in 0..2 {
        gate.agent.send(get("https://api.test/")).await.assert_ok();
    }

    for agent in [&gate.agent, &child] {
        let reply = agent.send(get("https://api.test/")).await;
        let wait = reply.assert_refused(429, "rate_limited").header("retry-after").unwrap();
        assert!((1..=30).contains(&wait.parse::<u32>().unwrap()), "{wait}");
    }
    other.send(get("https://api.test/")).await.assert_ok();
}

#[tokio::test]
async fn children_spend_the_parents_budget_whatever_their_own() {
    let gate = start("limits.budget_usd = 0.31", &provider().await).await;
    let small = start_child(&gate.agent, json!({ "budget_usd": 0.11 })).await;
    let greedy = start_child(&gate.agent, json!({ "budget_usd": 100, "ttl": "100h" })).await;

    for (child, calls) in [(&small, 1), (&greedy, 2)] {
        for _ in 0..calls {
            child.send(Api::Chat.hello(child)).await.assert_ok();
        }
        child.send(Api::Chat.hello(child)).await.assert_refused(402, "budget_exhausted");
    }

    let (parent, child) = (own_run(&gate.agent).await, own_run(&greedy).await);
    assert_usd(&parent["spent_usd"], 3.0 * CALL_USD);
    assert_usd(&child["spent_usd"], 2.0 * CALL_USD);
    assert_usd(&child["remaining_usd"], 0.31 - 3.0 * CALL_USD);
    assert_eq!(child["deadline"], parent["deadline"]);
}

#[tokio::test]
async fn a_child_gains_nothing_by_naming_a_wider_profile() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(&format!("profile.wide.{ALLOW_API}"), &origin).await;

    let child = start_child(&gate.agent, json!({ "profile": "wide" })).await;

    child.send(get("https://api.test/")).await.assert_refused(403, "policy_denied");
    let (_, wide) = gate.create_run(&gate.server, &["--profile", "wide"]).await;
    wide.send(get("https://api.test/")).await.assert_ok();
}

#[tokio::test]
async fn a_bad_request_for_a_child_is_refused_and_so_is_an_endless_line_of_them() {
    let gate = Tollgate::new("").start().await;
    let bad = [
        r#"{"budget_usd":-1}"#,
        r#"{"budget_usd":1e300}"#,
        r#"{"ttl":"soon"}"#,
        r#"{"profile":"x"}"#,
        r#"{"owner":"x"}"#,
        "[",
    ];
    for body in bad {
        gate.agent.send(post("http://tollgate.internal/runs", body)).await.assert_refused(400, "bad_request");
    }

    let mut agent = gate.agent.clone();
    for _ in 0..20 {
        let reply = agent.send(post("http://tollgate.internal/runs", "")).await;
        if reply.status != 201 {
            reply.assert_refused(403, "limit_reached");
            return;
        }
        agent = child_of(&agent, &reply);
    }
    panic!("runs nest without limit");
}
