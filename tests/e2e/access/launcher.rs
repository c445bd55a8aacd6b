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

async fn with_one_profile(gate: &Gateway, admin: &Admin, profile: &str) -> Admin {
    let made = gate.json(&["tokens", "create", "ci", "--role", "launcher", "--profile", profile]).await;
    Admin { token: made["token"].as_str().unwrap().to_owned(), ..admin.clone() }
}

#[tokio::test]
async fn a_token_with_one_profile_need_not_name_it() {
    let (gate, admin) = start(PROFILES, &Origin::ok().await).await;
    let ci = with_one_profile(&gate, &admin, "small").await;

    laptop(&ci).run(&[], "true").finish().await.assert_success();

    assert_eq!(column(&ci.get("/v1/runs").await.json(), "profile"), ["small"]);
    assert_problem(ci.post("/v1/runs", json!({"profile": "default"})).await, 403, "one of: small");
}

#[tokio::test]
async fn explain_gives_the_gateways_verdict_and_other_commands_say_that_they_do_not() {
    let config = r#"profile.secret = {}
        profile.own.rule = [{ name = "mine", action = "allow", host = "api.test", when = "run.owner == 'ci'" }]"#;
    let (gate, admin) = start(config, &Origin::ok().await).await;
    let mut far = laptop(&with_one_profile(&gate, &admin, "own").await);
    far.configure("rule = [{ action = 'deny', host = 'api.test' }]");
    let ask = |more: &[&'static str]| [&["explain", "GET", "https://api.test/"][..], more].concat();

    let explained = far.json(&ask(&[])).await;

    assert_eq!([&explained["profile"], &explained["verdict"], &explained["rule"]], ["own", "allow", "mine"]);
    let said = far.cli(&ask(&["--profile", "own"])).await.assert_success();
    assert_contains(said.stdout, "Rules on the request:\n  mine");
    assert_contains(said.stderr, "the verdict of the gateway");
    far.cli(&ask(&["--profile", "secret"])).await.assert_failure(&["one of: own"]);
    far.cli(&ask(&["--allow", "api.test"])).await.assert_failure(&["cannot add to it"]);
    far.cli(&["explain", "GET", "not a url"]).await.assert_failure(&["is not a URL"]);
    let viewer = laptop(&admin.with_token("kim", "viewer").await);
    assert_eq!(viewer.json(&ask(&["--profile", "own"])).await["verdict"], "deny");
    assert_contains(far.cli(&["check"]).await.stderr, "not the gateway's");
}

#[tokio::test]
async fn last_is_the_newest_run_of_the_tokens_owner() {
    let (_gate, admin) = start("", &Origin::ok().await).await;
    let kim = admin.with_token("kim", "launcher").await;
    let lee = admin.with_token("lee", "admin").await;
    let mut runs = Vec::new();
    for caller in [&kim, &lee, &admin] {
        runs.push((caller, caller.create_run(json!({"by": "claimed"})).await.0));
    }

    for (caller, run) in runs {
        assert_eq!(laptop(caller).json(&["runs", "show", "last"]).await["id"], run);
    }
}
