//! Export over OTLP, and retention.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;

use crate::support::*;

const OTLP: &str = "audit.otlp = { url = 'https://logs.test', headers.x-api-key.env = 'COLLECTOR' }";
const COLLECTOR_KEY: &str = "the-key-of-the-collector";

struct Collector {
    origin: Origin,
    is_up: Arc<AtomicBool>,
    accepted: Journal<Value>,
}

impl Collector {
    async fn start(is_up: bool) -> Self {
        let (is_up, accepted) = (Arc::new(AtomicBool::new(is_up)), Journal::default());
        let (switch, journal) = (is_up.clone(), accepted.clone());
        let origin = Origin::new(Transport::Tls, move |seen: Seen| {
            let is_up = switch.load(Ordering::Relaxed);
            let records = seen.json()["resourceLogs"][0]["scopeLogs"][0]["logRecords"].clone();
            records
                .as_array()
                .unwrap()
                .iter()
                .filter(|_| is_up)
                .for_each(|record| journal.push(record.clone()));
            std::future::ready(respond(if is_up { 200 } else { 503 }, &[], full("{}")))
        });
        Self { origin: origin.await, is_up, accepted }
    }

    fn for_gate(&self, config: &str) -> Tollgate {
        Tollgate::new(&format!("{OTLP}\n{config}"))
            .route("logs.test:443", &self.origin)
            .env("COLLECTOR", COLLECTOR_KEY)
    }

    fn bodies(&self) -> Vec<Value> {
        self.accepted.all().iter().map(|record| record["body"]["stringValue"].clone()).collect()
    }
}

async fn exported(tollgate: &Tollgate, flags: &[&str]) -> Vec<Value> {
    let lines = tollgate.cli(&[&["audit", "export"], flags].concat()).await.assert_success().stdout;
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

async fn be_refused(agent: &Agent, times: usize) {
    let mut connection = agent.open("other.test:443", Http::Two).await;
    for _ in 0..times {
        connection.send(get("https://other.test/")).await.assert_refused(403, "policy_denied");
    }
}

async fn until_removed(tollgate: &Tollgate, count: i64) {
    let is_done = async || tollgate.json(&["audit", "verify"]).await["removed"] == count;
    eventually("old records to go", async || is_done().await.then_some(())).await;
}

#[tokio::test]
async fn export_resumes_after_an_outage_and_a_restart_and_two_processes_send_each_record_once() {
    let collector = Collector::start(true).await;
    let mut gate = collector.for_gate("").start().await;
    let _second = gate.serve().await;
    until("the first record", || collector.bodies().len() == 1).await;
    collector.is_up.store(false, Ordering::Relaxed);
    be_refused(&gate.agent, 1100).await;
    until("a failed attempt", || collector.origin.requests().len() > 1).await;

    gate.restart(Signal::TERM).await;
    collector.is_up.store(true, Ordering::Relaxed);

    until("every record", || collector.bodies().len() >= 1101).await;
    let stored = exported(&gate, &[]).await;
    assert_eq!(collector.bodies(), stored.iter().map(|line| line["record"].clone()).collect::<Vec<_>>());
    let attributes = &collector.accepted.all()[1100]["attributes"];
    assert_eq!(attributes[0]["value"]["intValue"], "1101");
    assert_eq!(attributes[1]["value"]["stringValue"], stored[1100]["hash"]);
    let request = &collector.origin.requests()[0];
    assert_eq!((request.target.as_str(), request.header("x-api-key")), ("/v1/logs", Some(COLLECTOR_KEY)));
    assert_eq!(exported(&gate, &["--after", "1099"]).await, stored[1099..]);
}

#[tokio::test]
async fn a_run_exports_its_records_before_it_exits_and_its_agent_gets_no_header() {
    let collector = Collector::start(true).await;
    let seen = collector.for_gate("").run(&[], "env").finish().await.assert_success();
    assert_lacks(seen.stdout, COLLECTOR_KEY);
    assert_contains(collector.bodies().last().unwrap().to_string(), "run_ended");
}

#[tokio::test]
async fn retention_removes_old_records_and_ended_runs_and_the_rest_verifies() {
    let mut gate = Tollgate::new("").start().await;
    let (ended, _) = gate.create_run(&gate.server, &[]).await;
    gate.cli(&["runs", "stop", &ended]).await.assert_success();
    be_refused(&gate.agent, 1100).await;
    gate.audited_requests(1100).await;

    gate.reconfigure("audit.retention = '1s'").await;

    // The change of the config is a record too.
    until_removed(&gate, 1104).await;
    until("the ended run to go", || gate.rows_in("runs") == 1).await;
    let head = gate.json(&["audit", "verify"]).await["head"].clone();
    gate.server.process.signal(Signal::TERM);
    gate.server.process.finish().await;
    gate.tollgate.configure("audit.retention = '1h'");
    gate.server = gate.serve().await;
    let (change, agent) = (
        eventually("a record", async || exported(&gate, &[]).await.pop()).await,
        gate.agent.via(&gate.server),
    );
    let (previous, text) = (hex::decode(head.as_str().unwrap()).unwrap(), change["record"].as_str().unwrap());
    assert_eq!(change["hash"], hex::encode(::tollgate::store::chain::link(&previous, 1105, None, text)));
    be_refused(&agent, 2).await;
    assert_eq!(gate.audited_requests(2).await[0]["seq"], 1106);
    assert_contains(gate.cli(&["audit", "verify"]).await.assert_success().stdout, "3 records");

    gate.tamper(
        "UPDATE audit_start SET seq = 1105, hash = (SELECT hash FROM audit_log WHERE seq = 1105);
         DELETE FROM audit_log WHERE seq = 1105",
    );
    assert_contains(gate.cli(&["audit", "verify"]).await.assert_code(1).stdout, "start of the log");
}

#[tokio::test]
async fn retention_does_not_cover_up_a_record_that_was_made_to_look_old() {
    let mut gate = Tollgate::new("").start().await;
    gate.tamper(r#"UPDATE audit_log SET record = replace(record, '"at":"20', '"at":"19')"#);

    gate.reconfigure("audit.retention = '90d'").await;

    // It may come before the line that `reconfigure` waits for.
    until("the warning", || gate.server.process.stderr.text().contains("record 1 was changed")).await;
    assert_eq!(gate.rows_in("audit_log WHERE seq = 1"), 1);
}

#[tokio::test]
async fn retention_waits_for_the_export() {
    let collector = Collector::start(false).await;
    let gate = collector.for_gate("audit.retention = '1s'").start().await;
    until("three failed attempts", || collector.origin.requests().len() >= 3).await;
    assert_eq!(gate.rows_in("audit_log"), 1);

    collector.is_up.store(true, Ordering::Relaxed);

    until_removed(&gate, 1).await;
    assert_eq!(collector.bodies().len(), 1);
}

#[tokio::test]
async fn a_batch_is_sent_again_only_after_the_statuses_that_otlp_allows_and_retention_goes_on() {
    let statuses =
        [(400, false), (401, false), (413, false), (500, false), (429, true), (502, true), (504, true)];
    let check = async |(status, is_sent_again): (u16, bool)| {
        let is_first = Arc::new(AtomicBool::new(true));
        let collector = Origin::new(Transport::Tls, move |_| {
            let status = if is_first.swap(false, Ordering::Relaxed) { status } else { 200 };
            std::future::ready(respond(status, &[], full("{}")))
        })
        .await;
        let tollgate =
            Tollgate::new(&format!("{OTLP}\naudit.retention = '1s'")).env("COLLECTOR", COLLECTOR_KEY);
        let gate = tollgate.route("logs.test:443", &collector).start().await;
        until("the first batch", || !collector.requests().is_empty()).await;
        be_refused(&gate.agent, 1).await;

        until_removed(&gate, 2).await;

        let copies = collector.requests().iter().filter(|seen| seen.text().contains("run_started")).count();
        let is_logged = gate.server.process.stderr.text().contains("records 1 to 1 were not exported");
        assert_eq!((copies, is_logged), (1 + usize::from(is_sent_again), !is_sent_again), "{status}");
    };
    for status in statuses {
        check(status).await;
    }
}
