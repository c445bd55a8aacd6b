//! Top-ups and waiting, where a run has children.

use serde_json::json;

use super::fitting::until_queued;
use super::limits::{own_run, start_child};
use super::*;

const ASK: &str = "limits = { budget_usd = 0.11, at_budget = 'ask' }";

#[tokio::test]
async fn a_top_up_reaches_the_children_that_have_no_budget_of_their_own() {
    let mut gate = start("limits.budget_usd = 0.11", &provider().await).await;
    let child = start_child(&gate.agent, json!({})).await;
    let grandchild = start_child(&child, json!({})).await;
    let capped = start_child(&gate.agent, json!({ "budget_usd": 0.05 })).await;
    grandchild.send(Api::Chat.hello(&grandchild)).await.assert_ok();

    let path = format!("/v1/runs/{}/top-up", gate.run);
    gate.admin().await.post(&path, json!({ "amount_usd": 1 })).await.assert_ok();

    grandchild.send(Api::Chat.hello(&grandchild)).await.assert_ok();
    assert_usd(&own_run(&grandchild).await["budget_usd"], 1.11);
    capped.send(Api::Chat.hello(&capped)).await.assert_refused(402, "budget_exhausted");
}

#[tokio::test]
async fn one_answer_tops_up_once_however_many_children_ask() {
    let gate = start(&ASK.replace("0.11", "0.21"), &provider().await).await;
    let children = [start_child(&gate.agent, json!({})).await, start_child(&gate.agent, json!({})).await];
    for _ in 0..2 {
        children[0].send(Api::Chat.hello(&children[0])).await.assert_ok();
    }
    let held = children.each_ref().map(|child| child.spawn(Api::Chat.hello(child)));
    eventually("both to ask", async || (gate.approvals().await.len() == 2).then_some(())).await;

    gate.approve(&gate.pending_approval().await).await;

    assert!(gate.approvals().await.is_empty());
    for call in held {
        call.await.unwrap().assert_ok();
    }
    assert_usd(&gate.settled_run().await["budget_usd"], 0.42);
}

#[tokio::test]
async fn a_top_up_from_the_runs_page_releases_the_call_that_asked_for_one() {
    let mut gate = start(ASK, &provider().await).await;
    gate.agent.send(Api::Chat.hello(&gate.agent)).await.assert_ok();
    let held = gate.agent.spawn(Api::Chat.hello(&gate.agent));
    gate.pending_approval().await;

    let path = format!("/v1/runs/{}/top-up", gate.run);
    gate.admin().await.post(&path, json!({ "amount_usd": 1 })).await.assert_ok();

    assert!(gate.approvals().await.is_empty());
    held.await.unwrap().assert_ok();
    assert_usd(&gate.settled_run().await["budget_usd"], 1.11);
}

#[tokio::test]
async fn a_child_that_waits_for_its_own_budget_holds_up_no_other() {
    let (origin, switch) = held_provider().await;
    let gate = start("", &origin).await;
    let small = start_child(&gate.agent, json!({ "budget_usd": 0.15 })).await;
    let first = small.spawn(Api::Chat.hello(&small));
    until("the first call", || origin.model_calls().len() == 1).await;
    let second = small.spawn(Api::Chat.hello(&small));
    until_queued(&gate, 1).await;

    let of_parent = gate.agent.spawn(Api::Chat.hello(&gate.agent));

    until("the parent's call", || origin.model_calls().len() == 2).await;
    switch.send_replace(true);
    first.await.unwrap().assert_ok();
    of_parent.await.unwrap().assert_ok();
    second.await.unwrap().assert_refused(402, "budget_exhausted");
}
