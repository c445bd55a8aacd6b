//! Approvals and clients that give up, resend or flood.

use futures_util::future::join_all;
use serde_json::Value;

use crate::support::*;

fn delete(attempt: u64) -> Call {
    call("DELETE", "https://api.test/doc").header("x-stainless-retry-count", &attempt.to_string())
}

async fn setup(config: &str) -> (Gateway, Origin) {
    let origin = Origin::ok().await;
    (Gateway::with(&format!("{config}\n{ASK_TO_DELETE}"), &origin).await, origin)
}

/// Waits until the one pending approval has been sent this often, and returns its id.
async fn sent_times(gate: &Gateway, copies: u64) -> String {
    let is_ready = |pending: &Vec<Value>| pending.len() == 1 && pending[0]["copies"] == copies;
    let pending = eventually("the copies", async || Some(gate.approvals().await).filter(is_ready)).await;
    pending[0]["id"].as_str().unwrap().to_owned()
}

/// Hangs up once the call is held, as a client does at its timeout.
async fn send_and_give_up(gate: &Gateway, attempt: u64) -> String {
    let mut wire = gate.agent.secure_tunnel("api.test:443", &["http/1.1"]).await;
    wire.send(format!(
        "DELETE /doc HTTP/1.1\r\nHost: api.test\r\nX-Stainless-Retry-Count: {attempt}\r\n\r\n"
    ))
    .await;
    let id = sent_times(gate, attempt).await;
    drop(wire);
    gate.audited_requests(attempt as usize).await;
    id
}

async fn records(gate: &Gateway, kind: &str) -> usize {
    gate.audit().await.iter().filter(|record| record["kind"] == kind).count()
}

#[tokio::test]
async fn a_client_that_times_out_and_resends_three_times_makes_one_approval_and_one_call() {
    let (gate, origin) = setup("").await;
    for attempt in 1..=3 {
        send_and_give_up(&gate, attempt).await;
    }
    let last = gate.agent.spawn(delete(4));

    gate.approve(&sent_times(&gate, 4).await).await;

    last.await.unwrap().assert_ok();
    assert_eq!(origin.only_request().header("x-stainless-retry-count"), Some("4"));
    assert_eq!(records(&gate, "approval_asked").await, 1);
}

#[tokio::test]
async fn an_approval_given_after_the_client_left_survives_a_crash_and_releases_one_call() {
    let (mut gate, origin) = setup("").await;
    let id = send_and_give_up(&gate, 1).await;

    gate.restart(Signal::KILL).await;
    gate.approve(&id).await;
    gate.restart(Signal::KILL).await;

    assert_eq!(origin.connections(), 0);
    gate.agent.send(delete(2)).await.assert_ok();
    assert_eq!(records(&gate, "approval_asked").await, 1);
    let _again = gate.agent.spawn(delete(3));
    assert_ne!(gate.pending_approval().await, id);
    origin.only_request();
}

#[tokio::test]
async fn of_the_copies_that_wait_at_two_servers_one_is_sent_and_the_rest_are_superseded() {
    let (gate, origin) = setup("").await;
    let second = gate.serve().await;
    let agents = [gate.agent.clone(), gate.agent.via(&second)];
    let copies: Vec<_> = (0..6).map(|n| agents[n % 2].spawn(delete(n as u64))).collect();

    gate.approve(&sent_times(&gate, 6).await).await;

    let replies: Vec<_> = join_all(copies).await.into_iter().map(Result::unwrap).collect();
    assert_eq!(replies.iter().filter(|reply| reply.status == 200).count(), 1);
    assert_eq!(replies.iter().filter(|reply| reply.reason() == Some("superseded")).count(), 5);
    origin.only_request();
}

#[tokio::test]
async fn approvers_who_race_give_one_decision() {
    let (gate, origin) = setup("").await;
    let held = gate.agent.spawn(delete(1));
    let id = gate.pending_approval().await;
    let verbs = ["approve", "deny", "deny", "approve"];

    let ended = join_all(verbs.map(async |verb| gate.cli(&["approvals", verb, &id]).await)).await;

    let (won, lost): (Vec<_>, Vec<_>) = verbs.iter().zip(ended).partition(|(_, ended)| ended.code == Some(0));
    assert_eq!(won.len(), 1);
    lost.into_iter().for_each(|(_, ended)| drop(ended.assert_failure(&["no longer pending"])));
    let expected = if *won[0].0 == "approve" { (200, 1) } else { (403, 0) };
    assert_eq!((held.await.unwrap().status, origin.requests().len()), expected);
    assert_eq!(records(&gate, "approval_decided").await, 1);
}

#[tokio::test]
async fn approving_for_the_run_covers_waiting_and_later_calls_but_no_other_run() {
    let (gate, origin) = setup("").await;
    let held = [1, 2].map(|id| gate.agent.spawn(call("DELETE", &format!("https://api.test/doc/{id}"))));
    eventually("two approvals", async || (gate.approvals().await.len() == 2).then_some(())).await;

    gate.cli(&["approvals", "approve", &gate.pending_approval().await, "--for-run"]).await.assert_success();

    for reply in join_all(held).await {
        reply.unwrap().assert_ok();
    }
    gate.agent.send(call("DELETE", "https://api.test/doc/3")).await.assert_ok();
    let (other_run, other) = gate.create_run(&gate.server, &[]).await;
    let _held = other.spawn(call("DELETE", "https://api.test/doc/3"));
    gate.pending_approval().await;
    assert_eq!((&gate.approvals().await[0]["run"], origin.requests().len()), (&other_run.into(), 3));
}

#[tokio::test]
async fn a_denial_waits_for_the_client_that_left() {
    let (gate, origin) = setup("").await;
    let id = send_and_give_up(&gate, 1).await;

    gate.cli(&["approvals", "deny", &id, "--reason", "archive it"]).await.assert_success();

    assert_contains(
        gate.agent.send(delete(2)).await.assert_refused(403, "approval_denied").message(),
        "archive it",
    );
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn the_budget_is_checked_after_the_wait() {
    let origin = Origin::new(Transport::Tls, bill_the_limit).await;
    let config = "limits.budget_usd = 0.11
        rule = [{ name = 'held', action = 'ask', host = 'api.openai.com', path = '/v1/responses' }]";
    let gate = Tollgate::with_providers(config, &origin).start().await;
    let held = gate.agent.spawn(Api::Responses.hello(&gate.agent));
    let id = gate.pending_approval().await;

    gate.agent.send(Api::Chat.hello(&gate.agent)).await.assert_ok();
    gate.approve(&id).await;

    held.await.unwrap().assert_refused(402, "budget_exhausted");
    assert_eq!(origin.model_calls().len(), 1);
}

#[tokio::test]
async fn a_run_that_has_too_many_calls_waiting_can_only_resend_them() {
    let (gate, _origin) = setup("approvals.max_pending = 1").await;
    let _first = gate.agent.spawn(delete(1));
    sent_times(&gate, 1).await;

    gate.agent.send(call("DELETE", "https://api.test/other")).await.assert_refused(403, "limit_reached");

    let _resent = gate.agent.spawn(delete(2));
    sent_times(&gate, 2).await;
    let _of_another_run = gate.create_run(&gate.server, &[]).await.1.spawn(delete(1));
    eventually("its approval", async || (gate.approvals().await.len() == 2).then_some(())).await;
}

#[tokio::test]
async fn the_bytes_that_a_run_has_waiting_are_bounded() {
    let (gate, origin) = setup("").await;
    // Each of these bytes takes two where it is kept, so that the 256 MiB are reached with less to send.
    let delete =
        |number| call("DELETE", &format!("http://api.test/{number}")).body(full(vec![b'"'; 43 << 20]));
    for number in 1..=2 {
        let held = gate.agent.spawn(delete(number));
        until("the approval", || gate.rows_in("approvals") == number).await;
        held.abort();
    }

    let refused = gate.agent.send(delete(3)).await;

    assert_contains(refused.assert_refused(403, "limit_reached").message(), "256 MiB");
    assert_eq!((gate.approvals().await.len(), origin.connections()), (2, 0));
}

#[tokio::test]
async fn a_thousand_held_calls_do_not_stall_other_traffic() {
    let (gate, origin) = setup("approvals.max_pending = 1000").await;
    let mut held = tokio::task::JoinSet::new();
    // Over HTTP/2, so that the test stays within the usual limit on descriptors.
    for connection in 0..20 {
        let Connection::Two(sender) = gate.agent.open("api.test:443", Http::Two).await else {
            unreachable!()
        };
        for stream in 0..50 {
            let url = format!("https://api.test/{connection}/{stream}");
            held.spawn(sender.clone().send_request(call("DELETE", &url).0));
        }
    }
    eventually("1,000 approvals", async || (gate.approvals().await.len() == 1000).then_some(())).await;

    for _ in 0..20 {
        gate.agent.send(get("https://api.test/meanwhile")).await.assert_ok();
    }

    assert!(held.try_join_next().is_none());
    gate.approve(&gate.pending_approval().await).await;
    assert_eq!(
        patiently("the released call", held.join_next()).await.unwrap().unwrap().unwrap().status(),
        200
    );
    assert_eq!((gate.approvals().await.len(), origin.requests().len()), (999, 21));
}

#[test]
fn the_manual_lists_every_header_that_a_resend_may_change() {
    for name in tollgate::approval::fingerprint::IGNORED_HEADERS {
        assert_contains(include_str!("../../docs/approvals.md"), &format!("`{name}`"));
    }
}

#[tokio::test]
async fn approving_for_the_run_clears_the_calls_that_nobody_waits_for_any_more() {
    let (gate, origin) = setup("").await;
    let left = send_and_give_up(&gate, 1).await;
    let held = gate.agent.spawn(delete(1).body(full("other")));
    let other = async || gate.approvals().await.into_iter().find(|approval| approval["id"] != left);
    let other = eventually("a second approval", other).await;

    gate.cli(&["approvals", "approve", other["id"].as_str().unwrap(), "--for-run"]).await.assert_success();

    held.await.unwrap().assert_ok();
    assert!(gate.approvals().await.is_empty());
    assert_eq!(origin.only_request().text(), "other");
}

#[tokio::test]
async fn a_grant_does_not_pass_to_another_rule_that_comes_to_have_its_name() {
    let rule = |method| format!("{{ action = 'ask', host = 'api.test', method = '{method}', path = '/d*' }}");
    let origin = Origin::ok().await;
    let mut gate = Gateway::with(&format!("rule = [{}]", rule("POST")), &origin).await;
    let held = gate.agent.spawn(post("https://api.test/doc", ""));
    gate.cli(&["approvals", "approve", &gate.pending_approval().await, "--for-run"]).await.assert_success();
    held.await.unwrap().assert_ok();
    gate.restart(Signal::TERM).await;
    gate.agent.send(post("https://api.test/doc", "draft")).await.assert_ok();

    gate.reconfigure(&format!("rule = [{}, {}]", rule("DELETE"), rule("POST"))).await;

    let _held = gate.agent.spawn(delete(1));
    gate.pending_approval().await;
    assert_eq!(origin.requests().len(), 2);
}

#[tokio::test]
async fn short_lived_children_cannot_ask_without_end() {
    let (gate, _origin) = setup("approvals.max_pending = 1").await;
    let (id, child) = gate.create_run(&gate.server, &["--parent", &gate.run]).await;
    let _held = child.spawn(delete(1));
    gate.pending_approval().await;
    gate.cli(&["runs", "stop", &id]).await.assert_success();

    let (_, next) = gate.create_run(&gate.server, &["--parent", &gate.run]).await;

    next.send(delete(1)).await.assert_refused(403, "limit_reached");
}
