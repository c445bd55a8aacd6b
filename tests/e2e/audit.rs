//! The audit log: what it holds, and which tampering `audit verify` finds.

use futures_util::future::join_all;

use crate::support::*;

#[tokio::test]
async fn each_request_leaves_one_record_of_what_was_decided() {
    let gate = Gateway::to(&Origin::ok().await).await;
    let (other_run, other) = gate.create_run(&gate.server, &[]).await;
    gate.agent.send(get("https://api.test/allowed")).await.assert_ok();
    gate.audited_requests(1).await;
    other.send(post("https://other.test/refused", "")).await.assert_refused(403, "policy_denied");

    let [allowed, refused] = &gate.audited_requests(2).await[..] else { panic!("too many records") };

    assert_eq!([&allowed["run"], &allowed["rule"], &allowed["verdict"]], [&*gate.run, "api", "allow"]);
    assert_eq!(allowed["status"], 200);
    assert_contains(allowed["action"].to_string(), "/allowed");
    assert!(allowed.get("at").is_some() && allowed.get("reason").is_none(), "{allowed}");
    assert_eq!(
        [&refused["run"], &refused["verdict"], &refused["reason"]],
        [&*other_run, "deny", "policy_denied"]
    );
    let filtered = gate.json(&["audit", "list", "--run", &other_run]).await;
    assert!(filtered.as_array().unwrap().contains(refused));
    assert!(filtered.as_array().unwrap().iter().all(|record| record["run"] == other_run), "{filtered}");
}

#[tokio::test]
async fn no_record_is_lost_under_load_or_at_shutdown() {
    let mut gate = Gateway::to(&Origin::ok().await).await;
    join_all((0..8).map(async |_| {
        let mut connection = gate.agent.open("api.test:443", Http::One).await;
        for _ in 0..50 {
            connection.send(get("https://api.test/")).await.assert_ok();
        }
    }))
    .await;

    gate.server.process.signal(Signal::TERM);

    gate.server.process.finish().await.assert_success();
    assert_eq!(gate.audited_requests(0).await.len(), 400);
    gate.assert_audit_verifies().await;
}

/// Asserts that a finished log verifies, and no longer does after `sql`.
async fn assert_found(sql: &str) {
    let tollgate = Tollgate::new("policy.default = 'deny'");
    let script = "for n in 1 2 3 4 5; do request GET http://api.test/$n; done";
    tollgate.run(&[], script).finish().await.assert_success();
    tollgate.assert_audit_verifies().await;

    tollgate.tamper(sql);

    let found = tollgate.cli(&["audit", "verify"]).await.assert_code(1);
    assert_contains(found.stdout + &found.stderr, "NOT intact");
}

#[tokio::test]
async fn verify_finds_an_edit() {
    assert_found("UPDATE audit_log SET record = replace(record, 'deny', 'allow') WHERE record LIKE '%/3%'")
        .await;
}

#[tokio::test]
async fn verify_finds_a_record_moved_to_another_run() {
    assert_found("UPDATE audit_log SET run = 'another' WHERE seq = 3").await;
}

#[tokio::test]
async fn verify_finds_a_deletion() {
    assert_found("DELETE FROM audit_log WHERE seq = 3").await;
    assert_found("DELETE FROM audit_log WHERE seq = (SELECT min(seq) FROM audit_log)").await;
}

#[tokio::test]
async fn verify_finds_a_cut_tail() {
    assert_found("DELETE FROM audit_log WHERE seq = (SELECT max(seq) FROM audit_log)").await;
}

#[tokio::test]
async fn verify_finds_a_cut_tail_whose_checkpoints_went_with_it() {
    assert_found("DELETE FROM audit_log WHERE seq > 3; DELETE FROM audit_checkpoints").await;
    assert_found(
        "DELETE FROM audit_log WHERE seq > 3; DELETE FROM audit_checkpoints; DELETE FROM audit_head",
    )
    .await;
}

#[tokio::test]
async fn verify_finds_an_emptied_log() {
    assert_found("DELETE FROM audit_log; DELETE FROM audit_checkpoints; DELETE FROM audit_head").await;
}
