//! A reload decides a held call at once.

use super::*;

async fn copies(gate: &Gateway, count: u64) {
    let are_there = async || gate.approvals().await.pop().filter(|question| question["copies"] == count);
    eventually("the copies", are_there).await;
}

#[tokio::test]
async fn a_reload_that_allows_sends_one_copy_and_one_that_denies_sends_none() {
    for (action, state, statuses) in [("allow", "approved", [200, 403]), ("deny", "denied", [403, 403])] {
        let origin = Origin::ok().await;
        let mut gate = Gateway::with(ASK_ALL, &origin).await;
        let held = [(); 2].map(|()| gate.agent.spawn(at("DELETE", "/doc")));
        copies(&gate, 2).await;
        let id = gate.pending_approval().await;

        gate.reconfigure(&ASK_ALL.replace("ask", action)).await;

        let replies = futures_util::future::join_all(held).await;
        let mut got: Vec<_> = replies.into_iter().map(|reply| reply.unwrap().status).collect();
        got.sort_unstable();
        assert_eq!((got, origin.requests().len()), (statuses.to_vec(), usize::from(action == "allow")));
        let closed = gate.json(&["approvals", "show", &id]).await;
        assert_eq!([&closed["state"], &closed["decision"]["via"]], [state, "reload"]);
    }
}

#[tokio::test]
async fn a_question_outlasts_a_reload_unless_its_rule_is_edited() {
    let origin = Origin::ok().await;
    let mut gate = Gateway::with(ASK_ALL, &origin).await;
    let held = gate.agent.spawn(at("DELETE", "/one"));
    let id = gate.pending_approval().await;
    gate.reconfigure(&format!("approvals.max_pending = 9\n{ASK_ALL}")).await;
    assert_eq!(gate.json(&["approvals", "approve", &id]).await["copies"], 1);
    held.await.unwrap().assert_ok();

    let held = gate.agent.spawn(at("DELETE", "/two"));
    let old = gate.pending_approval().await;
    gate.reconfigure(&ASK_ALL.replace("action", "method = 'DELETE', action")).await;

    let new =
        eventually("a new question", async || Some(gate.pending_approval().await).filter(|id| *id != old))
            .await;
    gate.cli(&["approvals", "approve", &old]).await.assert_failure(&["the policy changed"]);
    gate.approve(&new).await;
    held.await.unwrap().assert_ok();
    assert_eq!(origin.targets(), ["/one", "/two"]);
}
