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

#[tokio::test]
async fn a_reload_withdraws_a_question_whose_client_has_left_unless_it_still_asks_the_same() {
    let origin = Origin::ok().await;
    let mut gate = Gateway::with(ASK_ALL, &origin).await;
    let mut ids = Vec::new();
    for (path, body) in
        [("/same", 1), ("/denied", 1), ("/allowed", 1), ("/edited", 1), ("/body", 1), ("/body", 2)]
    {
        let request = at("PUT", path).body(full(json!({"n": body}).to_string()));
        let held = gate.agent.spawn(request);
        let is_new = async || gate.approvals().await.get(ids.len()).map(|question| question["id"].clone());
        ids.push(eventually("a question", is_new).await);
        held.abort();
    }
    gate.audited_requests(ids.len()).await;

    let first = "rule = [
        { name = 'no', action = 'deny', path = '/denied' },
        { name = 'yes', action = 'allow', path = '/allowed' },
        { name = 'other', action = 'ask', path = '/edited' },
        { name = 'one', action = 'allow', path = '/body', when = 'request.json.n == 1' },";
    gate.reconfigure(&ASK_ALL.replace("rule = [", first)).await;

    let left =
        eventually("the withdrawals", async || Some(gate.approvals().await).filter(|all| all.len() <= 2))
            .await;
    assert_eq!(Vec::from_iter(left.iter().map(|question| &question["id"])), [&ids[0], &ids[5]]);
    gate.cli(&["approvals", "approve", ids[1].as_str().unwrap()])
        .await
        .assert_failure(&["the policy changed"]);
    assert!(origin.requests().is_empty());
    gate.agent.send(at("PUT", "/allowed")).await.assert_ok();

    gate.reconfigure("").await;
    eventually("an empty queue", async || gate.approvals().await.is_empty().then_some(())).await;
}
