//! What a launcher can start and see.

use super::*;

const PROFILES: &str = "
    profile.small.limits = { budget_usd = 1, ttl = '1h' }
    profile.large.limits = { budget_usd = 50 }
    profile.secret = {}
";

async fn launch(caller: &Admin, order: Value) -> Value {
    let created = caller.post("/v1/runs", order).await;
    assert_eq!(created.status, 201, "{}", created.text());
    caller.get(&format!("/v1/runs/{}", created.json()["id"].as_str().unwrap())).await.json()
}

#[tokio::test]
async fn a_launcher_can_narrow_a_profile_and_cannot_widen_it() {
    let (gate, admin) = start(PROFILES, &Origin::ok().await).await;
    let flags = ["--role", "launcher", "--profile", "small", "--profile", "large", "--max-budget", "3"];
    let made = gate.json(&[&["tokens", "create", "ci"][..], &flags].concat()).await;
    let ci = Admin { token: made["token"].as_str().unwrap().to_owned(), ..admin.clone() };

    let own = launch(&ci, json!({"profile": "large", "by": "operator"})).await;
    assert_eq!((&own["owner"], &own["budget_usd"]), (&json!("ci"), &json!(3.0)));
    assert_eq!(launch(&ci, json!({"profile": "small"})).await["budget_usd"], 1.0);
    assert_eq!(
        launch(&ci, json!({"profile": "small", "budget_usd": 0.5, "ttl": "1h"})).await["budget_usd"],
        0.5
    );
    assert_eq!(launch(&ci, json!({"parent": own["id"]})).await["budget_usd"], 3.0);
    let given = launch(&admin, json!({"profile": "large", "budget_usd": 99, "by": "ci"})).await;
    assert_eq!(launch(&ci, json!({"parent": given["id"]})).await["budget_usd"], 3.0);

    for (order, status, named) in [
        (json!({}), 403, "small, large"),
        (json!({"profile": "secret"}), 403, "small, large"),
        (json!({"profile": "secret", "parent": own["id"]}), 403, "small, large"),
        (json!({"profile": "large", "budget_usd": 3.01}), 403, "$3.00"),
        (json!({"profile": "small", "budget_usd": 1.01}), 403, "$1.00"),
        (json!({"profile": "small", "ttl": "61m"}), 403, "1h"),
        (json!({"profile": "small", "parent": gate.run}), 404, "no run"),
    ] {
        assert_problem(ci.post("/v1/runs", order).await, status, named);
    }
    assert_eq!(admin.get("/v1/runs").await.json().as_array().unwrap().len(), 7);
}

#[tokio::test]
async fn a_launcher_sees_and_stops_only_its_own_runs() {
    let (gate, admin) = start(ASK_TO_DELETE, &Origin::ok().await).await;
    let ci = admin.with_token("ci", "launcher").await;
    let far = laptop(&ci);
    let (run, agent) = far.create_run(&gate.server, &[]).await;
    let empty = ci.get("/v1/approvals").await.header("etag").unwrap().to_owned();
    let since = |path| ci.send(get(&ci.url(path)).bearer(&ci.token).header("if-none-match", &empty));
    let _foreign = delete(&gate.agent, "/foreign");
    let (foreign, other) = (gate.pending_approval().await, &gate.run);
    assert_eq!(since("/v1/approvals").await.status, 304);

    let _own = delete(&agent, "/own");

    let pending = since("/v1/approvals?wait=25").await.json();
    assert_eq!(column(&pending, "run"), [&run]);
    assert_contains(far.cli(&["approvals", "show", column(&pending, "id")[0]]).await.stdout, "/own");
    assert_eq!(column(&far.json(&["runs", "list", "--limit", "5"]).await, "id"), [&run]);
    assert_eq!(column(&far.json(&["audit", "list"]).await, "run"), [&run, &run]);
    assert_eq!(ci.get(&format!("/v1/audit?run={other}")).await.json(), json!([]));
    for path in [
        format!("/v1/runs/{other}"),
        format!("/v1/runs/{other}/spend"),
        format!("/v1/runs/{other}/held"),
        format!("/v1/approvals/{foreign}"),
    ] {
        assert_problem(ci.get(&path).await, 404, "there is no");
    }
    far.cli(&["runs", "stop", other]).await.assert_failure(&["there is no run"]);
    assert_eq!(ci.post(&format!("/v1/runs/{other}/stop"), json!({"exited": true})).await.status, 404);
    assert_eq!(gate.show_run().await["state"], "active");

    // The owner is the name, so a replacement for the token has the same runs.
    let next = laptop(&admin.with_token("ci", "launcher").await);
    assert_eq!(next.json(&["runs", "stop", &run]).await["end_reason"], "stopped");
}
