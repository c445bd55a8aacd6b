//! State that a released version wrote keeps working. `scripts/make_state_fixture.py` makes the fixtures.

use std::fs;
use std::os::unix::fs::DirBuilderExt;

use serde::Deserialize;
use serde_json::json;

use crate::support::*;

/// What the release gave out while it wrote the state.
#[derive(Deserialize)]
struct Facts {
    run: String,
    login: String,
    stopped_run: String,
    grant: String,
    pending: String,
    token: String,
    revoked_token: String,
    admin_token: String,
    ca: String,
}

/// Makes the state hold on any day: what expires does so in 2100, and no server is still being seen for the first
/// time. Nothing else in a dump is changed.
const MOVE_DEADLINES: &str = "
    UPDATE pinned_servers SET first_sight_until = 0;
    UPDATE runs SET deadline = 4102444800000 WHERE ended_at IS NULL;
    UPDATE approvals SET created_at = created_at + 4102444800000 - expires_at, expires_at = 4102444800000
        WHERE state = 'pending';
    UPDATE tokens SET expires_at = 4102444800000";

const FIRST: &str = "0.1.0";
const RELEASES: [&str; 2] = [FIRST, "0.2.0"];

fn fixture(release: &str, name: &str) -> String {
    fs::read_to_string(checkout().join("tests/fixtures").join(release).join(name)).unwrap()
}

fn restored(release: &str, postgres: Option<&Postgres>) -> (Tollgate, Facts) {
    let fixture = |name: &str| fixture(release, name);
    let mut tollgate = Tollgate::on_sqlite(&fixture("config.toml"));
    let (store, key) = if let Some(postgres) = postgres {
        tollgate = tollgate.on_postgres(&postgres.url());
        ("postgres", "shared.key")
    } else {
        fs::DirBuilder::new().mode(0o700).create(tollgate.path("state")).unwrap();
        ("sqlite", "state/store.key")
    };
    fs::write(tollgate.path(key), fixture("store.key")).unwrap();
    tollgate.tamper(&fixture(&format!("{store}.sql")));
    tollgate.tamper(MOVE_DEADLINES);
    (tollgate, serde_json::from_str(&fixture(&format!("{store}.json"))).unwrap())
}

/// The release pinned both documents and both tools when they said "first".
async fn origin_with_changes(seen: Seen) -> http::Response<Body> {
    let answer = match seen.target.as_str() {
        "/mcp" => json!({"jsonrpc": "2.0", "id": 1, "result": {"tools": [
            {"name": "same", "description": "first"},
            {"name": "changed", "description": "second"},
        ]}}),
        "/same.json" => json!("first"),
        _ => json!("second"),
    };
    respond(200, &[("content-type", "application/json")], full(answer.to_string()))
}

async fn assert_state_works(release: &str, postgres: Option<&Postgres>) {
    let (tollgate, facts) = restored(release, postgres);
    let (plain, secure) = (Origin::new(Transport::Plain, origin_with_changes).await, Origin::ok().await);
    let tollgate = tollgate.route("api.test:80", &plain).route("api.test:443", &secure);
    let stored_records = tollgate.rows_in("audit_log");
    let stored_requests = tollgate.audited_requests(1).await.len();
    tollgate.assert_audit_verifies().await;
    let server = tollgate.serve().await;
    let agent = Agent {
        env: Default::default(),
        proxy: server.address,
        login: facts.login,
        trust: Trust::pem(&facts.ca),
    };
    let mut gate = Gateway { server, run: facts.run, agent, tollgate };

    // Runs and spend: 75 cents of a dollar are gone. The CA is the one that the agent already trusts.
    assert_eq!(gate.json(&["runs", "show", &facts.stopped_run]).await["end_reason"], "stopped");
    assert_eq!(gate.show_run().await["spent_usd"], 0.75);
    gate.agent.send(get("https://api.test/paid")).await.assert_ok();
    gate.agent.send(get("https://api.test/paid")).await.assert_refused(402, "budget_exhausted");

    let by = ["owner", "profile", "provider", "model", "run"];
    let spent = json!([["kim", "default", "api.test", null, gate.run, 4, 1.0]]);
    assert_eq!(crate::spend_report::spend(&gate, &by).await, spent);

    // Pins, of documents and of MCP tools.
    gate.agent.send(get("http://api.test/same.json")).await.assert_ok();
    gate.agent.send(get("http://api.test/changed.json")).await.assert_refused(403, "tool_changed");
    let listing =
        post_json("http://api.test/mcp", json!({"jsonrpc": "2.0", "id": 1, "method": "tools/list"}));
    let listed = gate.agent.send(listing).await.assert_ok().json();
    assert_eq!(listed["result"]["tools"], json!([{"name": "same", "description": "first"}]));

    // The grant covers a call that nobody has seen.
    gate.agent.send(call("DELETE", "http://api.test/Items/2")).await.assert_ok();

    // Tokens, and the pending approval with its sealed request.
    let admin = gate.admin().await;
    assert_eq!(admin.token, facts.admin_token);
    let approval = format!("/v1/approvals/{}", facts.pending);
    assert_eq!(Admin { token: facts.revoked_token, ..admin.clone() }.get(&approval).await.status, 401);
    let lee = Admin { token: facts.token, ..admin };
    assert_eq!(lee.get(&approval).await.assert_ok().json()["request"]["url"], "http://api.test/settings");
    let card = gate.cli(&["approvals", "show", &facts.pending]).await.assert_success().stdout;
    assert_contains(card, "\n  | PUT http://api.test/settings\n");
    lee.post(&format!("{approval}/decision"), json!({"answer": "approve"})).await.assert_ok();
    gate.agent.send(call("PUT", "http://api.test/settings")).await.assert_ok();

    let requests = gate.audited_requests(stored_requests + 7).await;
    let approval_of = |rule: &str| {
        let last = requests.iter().rfind(|record| record["rule"] == rule).unwrap();
        assert!(last["seq"].as_i64().unwrap() > stored_records);
        last["approval"].as_str().unwrap()
    };
    assert_eq!([approval_of("deletes"), approval_of("changes")], [&facts.grant, &facts.pending]);
    gate.assert_audit_verifies().await;

    // The grant is still for that rule as it was written, and no other.
    gate.reconfigure(&fixture(release, "config.toml").replace("/Items/**", "/**")).await;
    let _held = gate.agent.spawn(call("DELETE", "http://api.test/Items/3"));
    assert_ne!(gate.pending_approval().await, facts.pending);
}

#[tokio::test]
async fn state_of_each_release_works_in_sqlite() {
    for release in RELEASES {
        assert_state_works(release, None).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn state_of_each_release_works_in_postgres() {
    for release in RELEASES {
        assert_state_works(release, Some(&Postgres::new().await)).await;
    }
}

/// As if the release's retention had removed the records of one earlier day and of one call. It booked another call
/// on the day after its record's.
async fn assert_spend_outlasts_its_records(postgres: Option<&Postgres>) {
    let (tollgate, facts) = restored(FIRST, postgres);
    tollgate.tamper(
        "DELETE FROM audit_log WHERE seq <= 2;
         UPDATE period_spend SET spent = 500000000 WHERE period = '2026-12-30';
         INSERT INTO period_spend VALUES ('owner kim', '2026-12-31', 250000000),
             ('profile default', '2026-12-31', 250000000),
             ('owner lee', '2026-11-02', 2000000001), ('profile ci', '2026-11-02', 2000000001)",
    );
    let spend = async |by| crate::spend_report::spend(&tollgate, by).await;

    assert_eq!(spend(&["owner"]).await, json!([["lee", 0, 2.000000001], ["kim", 2, 0.75]]));
    assert_eq!(spend(&["profile"]).await, json!([["ci", 0, 2.000000001], ["default", 2, 0.75]]));
    assert_eq!(spend(&["run"]).await, json!([[null, 0, 2.250000001], [facts.run, 2, 0.5]]));
    let days = json!([["2026-11-02", 0, 2.000000001], ["2026-12-30", 2, 0.5], ["2026-12-31", 0, 0.25]]);
    assert_eq!(spend(&["day"]).await, days);
}

#[tokio::test]
async fn spend_whose_records_the_first_release_removed_is_reported_in_sqlite() {
    assert_spend_outlasts_its_records(None).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn spend_whose_records_the_first_release_removed_is_reported_in_postgres() {
    assert_spend_outlasts_its_records(Some(&Postgres::new().await)).await;
}

#[tokio::test]
async fn a_store_that_another_build_migrated_is_refused() {
    for tollgate in [Tollgate::new(""), restored(FIRST, None).0] {
        tollgate.cli(&["runs", "list"]).await.assert_success();
        tollgate.tamper("UPDATE schema_checksums SET checksum = 'another' WHERE version = 1");
        tollgate.cli(&["serve"]).await.assert_failure(&["migration 1 has another checksum"]);
    }
}

/// The fixture has only the call that was approved, so two that passed under its grant are added as the release wrote
/// them: one that came later, and one that was waiting too.
#[tokio::test]
async fn calls_under_a_grant_of_the_first_release_are_not_told_as_approved() {
    let (tollgate, facts) = restored(FIRST, None);
    let sent = |item: u8, at: &str, approval: &str| {
        json!({"v": 1, "at": at, "kind": "request", "run": facts.run, "action": format!("DELETE http://api.test/Items/{item}"),
               "rule": "deletes", "verdict": "ask", "status": 200, "approval": approval, "approver": "kim"})
    };
    let covered = json!({"v": 1, "at": "2026-12-30T02:37:18.216Z", "kind": "approval_decided", "run": facts.run,
        "verdict": "approved", "message": format!("covered by {}", facts.grant), "approval": "apr_other", "approver": "kim"});
    let added = [
        sent(2, "2026-12-30T02:37:19Z", &facts.grant),
        covered,
        sent(3, "2026-12-30T02:37:18.130Z", "apr_other"),
    ];
    for (seq, record) in (2..).zip(added) {
        tollgate.tamper(&format!("UPDATE audit_log SET record = '{record}' WHERE seq = {seq}"));
    }

    let told = tollgate.cli(&["log", &facts.run]).await.assert_success().stdout;

    for (label, item) in [("approved", 1), ("granted ", 2), ("granted ", 3)] {
        assert_contains(&told, &format!("{label}    DELETE http://api.test/Items/{item}"));
    }
    assert_contains(told, "1 approved, 2 under a grant.");
}
