//! Rotating the store key and the audit key, ending a person's access, and the record of a change of policy.

use serde_json::{Value, json};

use crate::support::*;

const OLD: &str = "the first key, which is at least 32 bytes long";
const NEW: &str = "the second key, which is at least 32 bytes long";

async fn of_kind(gate: &Tollgate, kind: &str) -> Vec<Value> {
    gate.audit().await.into_iter().filter(|record| record["kind"] == kind).collect()
}

#[tokio::test]
async fn the_store_key_is_rotated_under_a_running_gateway_and_the_old_one_then_opens_nothing() {
    let origin = Origin::ok().await;
    let mut tollgate = Tollgate::new(ASK_TO_DELETE).route("api.test:443", &origin);
    let file = |name: &str, key: &str| std::fs::write(tollgate.path(name), key).unwrap();
    file("shared.key", OLD);
    file("next.key", NEW);
    tollgate.always("store.key.file = 'shared.key'");
    let mut gate = tollgate.start().await;
    let (ca, token) = (gate.cli(&["ca"]).await.stdout, gate.cli(&["token"]).await.stdout);
    gate.cli(&["store", "rotate-key"]).await.assert_failure(&["store.next_key"]);
    let without_next = gate.config_text();
    gate.tollgate.always("store.next_key.file = 'next.key'");
    gate.cli(&["store", "rotate-key"]).await.assert_failure(&["not been started with the next key"]);
    gate.restart(Signal::TERM).await;
    let held = gate.agent.spawn(call("DELETE", "https://api.test/held"));
    let id = gate.pending_approval().await;

    assert!(gate.json(&["store", "rotate-key"]).await["resealed"].as_u64().unwrap() >= 4);

    // The gateway goes on, and seals this with the new key.
    let _later = gate.agent.spawn(call("DELETE", "https://api.test/later"));
    eventually("a second question", async || (gate.approvals().await.len() == 2).then_some(())).await;
    assert_eq!(gate.json(&["store", "rotate-key"]).await["resealed"], 0);
    gate.write_config(&without_next);
    gate.cli(&["runs", "list"]).await.assert_failure(&["is not the one that this store"]);
    std::fs::write(gate.path("shared.key"), NEW).unwrap();
    for (approval, path) in gate.approvals().await.iter().zip(["/held", "/later"]) {
        let shown = gate.json(&["approvals", "show", approval["id"].as_str().unwrap()]).await;
        assert_contains(shown["request"]["url"].to_string(), path);
    }
    gate.approve(&id).await;
    held.await.unwrap().assert_ok();
    gate.restart(Signal::TERM).await;
    gate.agent.send(get("https://api.test/")).await.assert_ok();
    assert_eq!((gate.cli(&["ca"]).await.stdout, gate.cli(&["token"]).await.stdout), (ca, token));
    assert_eq!(of_kind(&gate, "store_key_rotated").await.len(), 1);
    gate.assert_audit_verifies().await;
}

#[tokio::test]
async fn a_key_file_of_the_state_directory_is_replaced_by_one_command() {
    let tollgate = Tollgate::on_sqlite("");
    let (ca, old) = (tollgate.cli(&["ca"]).await.stdout, tollgate.text_of("state/store.key"));

    let said = tollgate.cli(&["store", "rotate-key"]).await.assert_success().stdout;

    let kept = said.split("the old one in ").nth(1).unwrap().split(". ").next().unwrap();
    assert_eq!(std::fs::read_to_string(kept).unwrap(), old);
    assert_eq!(tollgate.cli(&["ca"]).await.stdout, ca);
    assert!(!tollgate.path("state/store.key.next").exists());
    tollgate.put("state/store.key", &old);
    tollgate.cli(&["ca"]).await.assert_failure(&["is not the one that this store"]);
}

#[tokio::test]
async fn a_new_audit_key_signs_the_whole_log_and_hides_no_forgery() {
    let gate = Gateway::to(&Origin::ok().await).await;
    let request = async |count| {
        gate.agent.send(get("https://api.test/")).await.assert_ok();
        gate.audited_requests(count).await;
    };
    request(1).await;
    gate.tamper("CREATE TABLE old_head AS SELECT * FROM audit_head; UPDATE runs SET spent = spent");

    gate.cli(&["audit", "rotate-key"]).await.assert_success();

    request(2).await;
    gate.assert_audit_verifies().await;
    assert_eq!(of_kind(&gate, "audit_key_rotated").await.len(), 1);
    // Under the old key, this would pass for a whole log.
    gate.tamper(
        "DELETE FROM audit_log WHERE seq > (SELECT seq FROM old_head);
         DELETE FROM audit_head; INSERT INTO audit_head SELECT * FROM old_head",
    );
    assert_contains(gate.cli(&["audit", "verify"]).await.assert_code(1).stdout, "is not genuine");
    gate.cli(&["audit", "rotate-key"]).await.assert_success();
    gate.cli(&["audit", "verify"]).await.assert_code(1);
}

#[tokio::test]
async fn one_command_ends_a_persons_tokens_sessions_and_runs_and_nobody_elses() {
    let mut gate = Gateway::to(&Origin::ok().await).await;
    let admin = gate.admin().await;
    let (mut people, mut agents) = (Vec::new(), Vec::new());
    for name in ["kim@example.com", "lee@example.com"] {
        let person = admin.with_token(name, "launcher").await;
        agents.push(person.create_run(json!({"profile": "default"})).await.1);
        people.push(person);
    }
    let link = admin.post("/v1/sign-in-links", json!({"by": "kim@example.com"})).await.json();
    let code = link["url"].as_str().unwrap().split_once("#code=").unwrap().1;

    let ended = gate.json(&["offboard", "Kim@Example.com"]).await;

    let count = |what: &str| ended[what].as_array().unwrap().len();
    assert_eq!((count("tokens"), count("runs"), &ended["sessions"]), (1, 1, &json!(1)));
    assert_eq!(people[0].get("/v1/runs").await.status, 401);
    assert_eq!(admin.post("/v1/sign-in", json!({"code": code})).await.status, 401);
    let run = gate.json(&["runs", "show", ended["runs"][0].as_str().unwrap()]).await;
    assert_eq!((&run["owner"], &run["end_reason"]), (&json!("kim@example.com"), &json!("stopped")));
    people[1].get("/v1/runs").await.assert_ok();
    agents[1].send(get("https://api.test/")).await.assert_ok();
    assert_contains(
        of_kind(&gate, "offboarded").await[0]["message"].to_string(),
        "1 token, 1 session, 1 run",
    );
    assert_contains(gate.cli(&["offboard", "kim"]).await.stdout, "has no token");
}

#[tokio::test]
async fn a_change_of_policy_is_recorded_once_whether_by_reload_or_by_restart() {
    let rule = |name: &str, action: &str| {
        format!("[[rule]]\nname = '{name}'\naction = '{action}'\nhost = 'api.test'\n")
    };
    let mut gate = Gateway::with(&(rule("kept", "allow") + &rule("gone", "deny")), &Origin::ok().await).await;
    let mut second = gate.serve().await;
    let changes = async |gate: &Gateway, count| {
        let look = async || Some(of_kind(gate, "policy_changed").await).filter(|all| all.len() >= count);
        eventually("the record", look).await
    };

    gate.reconfigure(&(rule("kept", "ask") + &rule("new", "deny"))).await;

    second.process.stderr.wait_for("policy reloaded").await;
    second.process.signal(Signal::TERM);
    second.process.finish().await.assert_success();
    let first = changes(&gate, 1).await.remove(0);
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, gate.config_text().as_bytes());
    let expected = "; rules added: default:new; rules removed: default:gone; rules edited: default:kept";
    assert!(first["message"].as_str().unwrap().ends_with(expected) && first["via"] == "reload", "{first}");
    // With a database's URL in it, the file is hashed without that.
    assert_eq!(first["message"].to_string().contains(&hex::encode(digest)), gate.postgres.is_none());

    gate.server.process.signal(Signal::TERM);
    gate.server.process.finish().await.assert_success();
    gate.tollgate.configure(&rule("kept", "ask"));
    gate.server = gate.serve().await;
    let all = changes(&gate, 2).await;
    assert_eq!((all.len(), &all[1]["via"]), (2, &json!("start")));
}

#[tokio::test]
async fn a_gateway_goes_on_across_an_additive_migration_and_stops_itself_at_any_other() {
    let mut gate = Gateway::to(&Origin::ok().await).await;

    gate.tamper(
        "ALTER TABLE runs ADD COLUMN later TEXT; ALTER TABLE approvals ADD COLUMN later TEXT;
         INSERT INTO schema_additive VALUES (3); INSERT INTO schema_versions VALUES (3)",
    );

    let replacement = gate.serve().await;
    for server in [&gate.server, &replacement] {
        gate.create_run(server, &[]).await.1.send(get("https://api.test/")).await.assert_ok();
    }
    gate.audited_requests(2).await;

    gate.tamper("INSERT INTO schema_versions VALUES (4)");

    gate.server
        .process
        .finish()
        .await
        .assert_failure(&["a newer Tollgate has migrated it", "upgrade Tollgate"]);
    gate.cli(&["serve"]).await.assert_failure(&["schema version 4"]);
}
