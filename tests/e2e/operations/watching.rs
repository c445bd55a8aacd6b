//! Metrics and logs.

use serde_json::Value;

use crate::support::*;

async fn metrics(admin: &Admin) -> String {
    admin.send(get("http://scraper.test/metrics")).await.assert_ok().text()
}

#[track_caller]
fn value(metrics: &str, series: &str) -> f64 {
    let found = metrics.lines().find_map(|line| line.strip_prefix(&format!("tollgate_{series} ")));
    found.unwrap_or_else(|| panic!("{series} is missing from:\n{metrics}")).parse().unwrap()
}

#[tokio::test]
async fn metrics_count_what_happened_and_name_nothing_that_an_agent_chose() {
    let origin = Origin::new(Transport::Tls, bill_the_limit).await;
    let mut gate = Tollgate::with_providers(ASK_TO_DELETE, &origin).start().await;
    let admin = gate.admin().await;
    let _held = gate.agent.spawn(call("DELETE", "https://api.test/"));
    gate.pending_approval().await;
    gate.agent.send(Api::Chat.hello(&gate.agent)).await.assert_ok();
    for host in ["one.test", "two.test"] {
        gate.agent.send(get(&format!("https://{host}/"))).await.assert_refused(403, "policy_denied");
    }
    let stranger = Agent { login: "run:wrong".into(), ..gate.agent.clone() };
    stranger.send(get("http://api.test/")).await.assert_refused(407, "unknown_run");
    gate.write_config("not a config");
    gate.server.process.stderr.wait_for("keeping the old policy").await;

    let text = metrics(&admin).await;

    for (series, expected) in [
        ("requests_total", 3.0),
        ("requests_open", 1.0),
        ("request_duration_seconds_count", 3.0),
        (r#"refusals_total{reason="policy_denied"}"#, 2.0),
        (r#"refusals_total{reason="unknown_run"}"#, 1.0),
        ("spent_usd_total", CALL_USD),
        ("runs_active", 1.0),
        ("approvals_pending", 1.0),
        ("config_stale", 1.0),
        ("store_up", 1.0),
    ] {
        assert_eq!(value(&text, series), expected, "{series}");
    }
    assert!(value(&text, "store_commit_duration_seconds_count") > 0.0);
    assert!(!text.contains(".test") && !text.contains(&gate.run), "{text}");
    gate.reconfigure(ASK_TO_DELETE).await;
    assert_eq!(value(&metrics(&admin).await, "config_stale"), 0.0);
}

#[tokio::test]
async fn each_line_of_a_json_log_is_one_object() {
    let tollgate = Tollgate::new("").env("TOLLGATE_LOG_FORMAT", "json");
    let mut serve = tollgate.spawn(&["serve"]);
    serve.stderr.wait_for("admin listening").await;
    tollgate.write_config("\"two\\nlines\" = 1");
    serve.stderr.wait_for("keeping the old policy").await;

    let lines: Vec<Value> =
        serve.stderr.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect();

    let (first, last) = (&lines[0], lines.last().unwrap());
    assert_eq!([&first["level"], &last["level"]], ["info", "error"]);
    assert_contains(last["message"].as_str().unwrap(), "unknown key");
    humantime::parse_rfc3339(first["at"].as_str().unwrap()).unwrap();
    Tollgate::new("")
        .env("TOLLGATE_LOG_FORMAT", "xml")
        .cli(&["check"])
        .await
        .assert_failure(&["text or json"]);
}
