//! What must not make one run wait for another, or for an operator.

use serde_json::json;
use tokio_postgres::{Client, NoTls};

use super::*;

/// A connection of the test's own, to hold locks with.
async fn connect(postgres: &Postgres) -> Client {
    let (client, connection) = tokio_postgres::connect(&postgres.url(), NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

async fn until_blocked(postgres: &Postgres, count: usize) {
    let sql = "SELECT COUNT(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'";
    until("statements to wait for a lock", || psql(&postgres.url(), sql).trim() == count.to_string()).await;
}

async fn gateway(config: &str, origin: &Origin) -> (Postgres, Gateway) {
    let postgres = Postgres::new().await;
    let gate = installation(config, origin, &postgres.url()).start().await;
    (postgres, gate)
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_locked_run_takes_one_connection_and_neither_it_nor_a_locked_log_holds_up_another_run() {
    let (origin, _) = servers(true).await;
    let (postgres, gate) = gateway("", &origin).await;
    let (other, client) = (gate.create_run(&gate.server, &[]).await.1, connect(&postgres).await);
    let lock = format!("BEGIN; SELECT 1 FROM runs WHERE id = '{}' FOR UPDATE", gate.run);
    client.batch_execute(&lock).await.unwrap();
    let stuck: Vec<_> = (0..30).map(|_| gate.agent.spawn(Api::Chat.hello(&gate.agent))).collect();
    until_blocked(&postgres, 1).await;
    client.batch_execute("LOCK TABLE audit_log, audit_head").await.unwrap();

    other.send(Api::Chat.hello(&other)).await.assert_ok();

    assert_eq!(arrived(&origin, CHAT), 1);
    client.batch_execute("ROLLBACK").await.unwrap();
    for call in stuck {
        call.await.unwrap().assert_ok();
    }
    gate.audited_requests(31).await;
    gate.assert_audit_verifies().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn operators_reads_that_hang_hold_up_no_agent_and_stop_when_their_clients_leave() {
    let (origin, _) = servers(true).await;
    let (postgres, mut gate) = gateway("", &origin).await;
    let (admin, client) = (gate.admin().await, connect(&postgres).await);
    let (_, unseen) = admin.create_run(json!({})).await;
    client.batch_execute("BEGIN; LOCK TABLE project_grants").await.unwrap();
    let mut readers = Vec::new();
    for _ in 0..12 {
        let mut wire = admin.dial().await;
        let (host, token) = (&admin.address, &admin.token);
        wire.send(format!(
            "GET /v1/grants HTTP/1.1\r\nhost: {host}\r\nauthorization: Bearer {token}\r\n\r\n"
        ))
        .await;
        readers.push(wire);
    }
    until_blocked(&postgres, 4).await;

    // Its token has to be looked up first.
    unseen.send(Api::Chat.hello(&unseen)).await.assert_ok();
    drop(readers);

    until_blocked(&postgres, 0).await;
    until("the server to say why", || postgres.log().contains("canceling statement due to user request"))
        .await;
    client.batch_execute("ROLLBACK").await.unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn one_replica_has_the_upkeep_until_it_ends() {
    let (origin, _) = servers(true).await;
    let (postgres, mut gate) = gateway("", &origin).await;
    let holder = || psql(&postgres.url(), "SELECT process FROM duties WHERE name = 'upkeep'");
    until("the duty to be taken", || !holder().is_empty()).await;
    let (first, _other) = (holder(), replica(&gate, &postgres.url()).await);
    let ends_a_run = async |gate: &Gateway| {
        let run = gate.json(&["runs", "create", "--ttl", "1s"]).await["id"].as_str().unwrap().to_owned();
        let sql = format!("SELECT end_reason FROM runs WHERE id = '{run}'");
        until("the run to be ended", || psql(&postgres.url(), &sql).trim() == "deadline").await;
    };

    ends_a_run(&gate).await;
    assert_eq!(holder(), first);
    gate.server.process.signal(Signal::TERM);
    gate.server.process.finish().await.assert_success();

    ends_a_run(&gate).await;
    assert_ne!(holder(), first);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_record_that_somebody_else_stages_is_not_signed_and_verify_reports_it() {
    let (origin, _) = servers(true).await;
    let (_postgres, gate) = gateway("", &origin).await;
    let forged = r#"[{"runs":[],"record":"{\"kind\":\"signed_in\"}","tallies":[]}]"#;

    gate.tamper(&format!("INSERT INTO audit_staged (sealed) VALUES (convert_to('{forged}', 'UTF8'))"));

    gate.agent.send(Api::Chat.hello(&gate.agent)).await.assert_ok();
    assert!(of_kind(&gate.audit().await, "signed_in").is_empty());
    assert_contains(gate.cli(&["audit", "verify"]).await.assert_code(1).stdout, "record 2 is missing");
}
