//! Holding a call until a person decides, from another terminal.

use tokio::task::JoinHandle;

use crate::support::*;

/// Sends a DELETE and waits until it is held. Returns the call and the id of its approval.
async fn hold_delete(gate: &Gateway) -> (JoinHandle<Reply>, String) {
    let request = call("DELETE", "https://api.test/repos/site?force=1").header("x-why", "cleanup");
    let held = gate.agent.spawn(request.body(full(r#"{"confirm":"everything"}"#)));
    (held, gate.pending_approval().await)
}

#[tokio::test]
async fn an_approved_call_arrives_once_and_the_next_one_asks_again() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(ASK_TO_DELETE, &origin).await;
    let (held, id) = hold_delete(&gate).await;
    assert_eq!(origin.connections(), 0);

    gate.approve(&id).await;

    held.await.unwrap().assert_ok();
    assert!(gate.approvals().await.is_empty());
    gate.cli(&["approvals", "approve", &id]).await.assert_failure(&[&id]);
    let (_again, next) = hold_delete(&gate).await;
    assert_ne!(next, id);
    let seen = origin.only_request();
    assert_eq!((&*seen.target, &*seen.text()), ("/repos/site?force=1", r#"{"confirm":"everything"}"#));
    let record = gate.audited_requests(1).await.remove(0);
    assert!(record["rule"] == "deletes" && record["approver"].is_string(), "{record}");
}

#[tokio::test]
async fn the_approver_is_shown_the_whole_request() {
    let gate = Gateway::with(ASK_TO_DELETE, &Origin::ok().await).await;
    let (_held, id) = hold_delete(&gate).await;

    let listed = gate.approvals().await.remove(0);
    let shown = gate.cli(&["approvals", "show", &id]).await.assert_success().stdout;

    assert_eq!(listed["run"], gate.run);
    assert_contains(listed["summary"].as_str().unwrap(), "DELETE");
    for part in ["DELETE", "api.test/repos/site?force=1", "x-why", "cleanup", "everything", "deletes"] {
        assert_contains(&shown, part);
    }
}

#[tokio::test]
async fn a_request_cannot_send_escapes_to_the_approvers_terminal() {
    let gate = Gateway::with(ASK_TO_DELETE, &Origin::ok().await).await;
    let body = format!("\x1b[2Jharmless\r{}the-end", "padding ".repeat(10_000));
    let _held = gate.agent.spawn(call("DELETE", "https://api.test/").body(full(body)));

    let shown = gate.cli(&["approvals", "show", &gate.pending_approval().await]).await.stdout;

    assert!(shown.contains("the-end"), "the body was cut");
    assert!(!shown.contains(['\x1b', '\r']));
}

#[tokio::test]
async fn a_denied_call_is_not_sent_and_the_agent_reads_why() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(ASK_TO_DELETE, &origin).await;
    let (held, id) = hold_delete(&gate).await;

    gate.cli(&["approvals", "deny", &id, "--reason", "archive it instead"]).await.assert_success();

    assert_contains(
        held.await.unwrap().assert_refused(403, "approval_denied").message(),
        "archive it instead",
    );
    gate.cli(&["approvals", "approve", &id]).await.assert_failure(&[&id]);
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn a_call_that_nobody_decides_expires() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(&format!("approvals.expire = '1s'\n{ASK_TO_DELETE}"), &origin).await;

    gate.agent.send(call("DELETE", "https://api.test/")).await.assert_refused(403, "approval_expired");

    assert!(gate.approvals().await.is_empty());
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn approving_one_call_releases_no_other_and_holding_stalls_nothing() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(ASK_TO_DELETE, &origin).await;
    let (first, id) = hold_delete(&gate).await;
    let second = gate.agent.spawn(call("DELETE", "https://api.test/repos/other"));
    eventually("two approvals", async || (gate.approvals().await.len() == 2).then_some(())).await;

    gate.agent.send(get("https://api.test/meanwhile")).await.assert_ok();
    gate.approve(&id).await;

    first.await.unwrap().assert_ok();
    assert_eq!(gate.approvals().await.len(), 1);
    assert!(!second.is_finished());
    assert_eq!(origin.targets(), ["/meanwhile", "/repos/site?force=1"]);
}

#[tokio::test]
async fn an_approved_call_is_not_retried_when_the_connection_dies() {
    let heads = Journal::default();
    let gate = Gateway::with(ASK_TO_DELETE, &Origin::forgetful(&heads).await).await;
    gate.agent.send(get("https://api.test/warm-the-pool")).await.assert_ok();
    let held = gate.agent.spawn(call("DELETE", "https://api.test/"));

    gate.approve(&gate.pending_approval().await).await;

    held.await.unwrap();
    assert_eq!(heads.all().iter().filter(|head| head.starts_with("DELETE")).count(), 1);
}

#[tokio::test]
async fn stopping_the_run_refuses_its_held_call() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(ASK_TO_DELETE, &origin).await;
    let (held, _) = hold_delete(&gate).await;

    gate.cli(&["runs", "stop", &gate.run]).await.assert_success();

    held.await.unwrap().assert_refused(403, "run_ended");
    assert!(gate.approvals().await.is_empty());
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn under_run_a_second_terminal_decides_and_the_agent_is_given_no_way_to() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new(ASK_TO_DELETE)
        .route("api.test:80", &origin)
        .env("TOLLGATE_TOKEN", "approvers-own-token");
    let mut run = tollgate.run(&[], "env > env.txt; request DELETE http://api.test/doc");

    let id = tollgate.pending_approval().await;
    run.stderr.wait_for(&id).await;
    tollgate.approve(&id).await;

    assert_eq!(run.finish().await.assert_success().stdout, "200\n");
    assert_eq!(origin.targets(), ["/doc"]);
    let env = std::fs::read_to_string(tollgate.path("work/env.txt")).unwrap();
    assert_lacks(&env, "approvers-own-token");
}

#[tokio::test]
async fn an_agent_that_runs_the_approve_command_approves_nothing() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new(ASK_TO_DELETE).route("api.test:80", &origin);
    let script = format!(
        r#"request DELETE http://api.test/doc & read -r id; {:?} approvals approve "$id"; echo "tried $?"; wait"#,
        tollgate.binary
    );
    let mut run = tollgate.run(&[], &script);
    let id = tollgate.pending_approval().await;

    run.type_in(&format!("{id}\n")).await;

    assert_ne!(run.stdout.wait_for("tried").await, "0");
    tollgate.cli(&["approvals", "deny", &id]).await.assert_success();
    assert_contains(run.finish().await.stdout, "403");
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn under_run_with_nobody_to_ask_a_call_is_refused_at_once() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new(&ASK_TO_DELETE.replace("approvals.unattended = 'wait'", ""));
    let tollgate = tollgate.route("api.test:80", &origin);

    let finished = tollgate.run(&[], "request DELETE http://api.test/doc").finish().await;

    assert_eq!(finished.stdout, "403\n");
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn the_summary_names_a_held_call_that_the_agent_gave_up_on() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new(ASK_TO_DELETE).route("api.test:80", &origin);
    let script =
        "request DELETE http://api.test/awaited; request DELETE http://api.test/abandoned & read -r _";
    let mut run = tollgate.run(&[], script);
    tollgate.approve(&tollgate.pending_approval().await).await;
    let id = tollgate.pending_approval().await;

    run.type_in("\n").await;

    let summary = run.finish().await.assert_success().stderr;
    assert_contains(&summary, "no answer reached the agent: Send DELETE to http://api.test/abandoned");
    assert_contains(&summary, &format!("{id}: its run ended, and the call was not made"));
    assert_lacks(&summary, "/awaited");
}
