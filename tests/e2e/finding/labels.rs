//! What a run is known by: its project, command line and labels.

use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_run_has_its_project_its_masked_command_line_and_its_labels() {
    let tollgate = Tollgate::new("").env("DEPLOY_TOKEN", "from-a-variable");
    let script = "true --password hunter2 Bearer abcdefghijklmnopq ghp_0123456789abcdefghijklmn";
    let flags =
        ["run", "--label", "team=search", "--label", "ticket=a=1, b", "--report", "report.json", "--"];
    let command = ["sh", "-c", script, "--api-key", "two words", "x/from-a-variable", "--token=abc", "it's"];

    tollgate.cli(&[&flags[..], &command].concat()).await.assert_success();

    let run = tollgate.json(&["runs", "show", "last"]).await;
    let line = r"sh -c 'true --password *** Bearer *** ***' --api-key *** x/*** --token=*** 'it'\''s'";
    assert_eq!([&run["command"], &run["command_line"]], ["sh", line]);
    assert_eq!(run["labels"], json!({"team": "search", "ticket": "a=1, b"}));
    assert_eq!(run["project"], json!(tollgate.path("work").canonicalize().unwrap()));
    assert_eq!(tollgate.report()["labels"], run["labels"]);
    let shown = tollgate.cli(&["runs", "show", "last"]).await.stdout;
    assert!(shown.contains(line) && shown.contains("team=search, ticket=a=1, b"), "{shown}");
    assert!(!tollgate.stored_text().contains("true --password"), "the line is sealed");
    let here = tollgate.json(&["runs", "list", "--project", "."]).await;
    assert_eq!(here[0]["id"], run["id"]);
}

#[tokio::test]
async fn a_run_at_a_gateway_has_them_too() {
    let mut gate = Tollgate::new("").start().await;
    let admin = gate.admin().await;
    let laptop =
        Tollgate::on_sqlite("").env("TOLLGATE_URL", &admin.url("")).env("TOLLGATE_TOKEN", &admin.token);

    laptop.cli(&["run", "--label", "team=ads", "--", "echo", &admin.token]).await.assert_success();

    let found = laptop.json(&["runs", "list", "--label", "team=ads"]).await;
    assert_eq!(found.as_array().unwrap().len(), 1);
    assert_eq!(found[0]["command_line"], "echo ***");
}

#[tokio::test]
async fn a_child_has_its_parents_labels_and_cannot_change_them() {
    let gate = Tollgate::new("").start().await;
    let (parent, agent) = gate.create_run(&gate.server, &["--label", "team=search"]).await;

    let own = agent.send(post("http://tollgate.internal/runs", "")).await.json();
    let (added, _) = gate.create_run(&gate.server, &["--parent", &parent, "--label", "step=2"]).await;

    let labels = async |id: &str| gate.json(&["runs", "show", id]).await["labels"].clone();
    assert_eq!(labels(own["id"].as_str().unwrap()).await, json!({"team": "search"}));
    assert_eq!(labels(&added).await, json!({"team": "search", "step": "2"}));
    let changing = ["runs", "create", "--parent", &parent, "--label", "team=ads"];
    gate.cli(&changing).await.assert_failure(&["the label team is already \"search\""]);
}

#[tokio::test]
async fn labels_are_bounded() {
    let mut gate = Tollgate::new("").start().await;
    let admin = gate.admin().await;
    let many: serde_json::Map<_, _> = (0..17).map(|n| (format!("k{n}"), json!("v"))).collect();

    for labels in [json!(many), json!({"a b": "c"}), json!({"a": "x".repeat(201)}), json!({"a": "\u{1b}[2J"})]
    {
        assert_eq!(admin.post("/v1/runs", json!({"labels": labels})).await.status, 400, "{labels}");
    }
    gate.cli(&["runs", "create", "--label", "team"]).await.assert_failure(&["KEY=VALUE"]);
}

#[tokio::test]
async fn a_sidecar_labels_its_run() {
    let tollgate = Tollgate::new("sidecar.labels = { team = 'search' }");
    let mut server = tollgate.spawn(&["serve", "--sidecar", "shared"]);
    server.stderr.wait_for("the sidecar's run is").await;

    assert_eq!(tollgate.json(&["runs", "list"]).await[0]["labels"], json!({"team": "search"}));
}
