//! Approvals for always, and the owner's own answers at a gateway.

use super::*;

async fn always(gate: &Gateway, call: Call) {
    assert_eq!(
        answering(gate, &gate.agent, call, &["approve", "--always"]).await.unwrap()["offers_always"],
        true
    );
}

#[tokio::test]
async fn a_grant_serves_later_runs_of_its_project_until_it_is_revoked() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate =
        Tollgate::new(&format!("approvals.unattended = 'wait'\n{ASK_ALL}")).route("api.test:80", &origin);
    let mut first = tollgate.run(&[], "request POST http://api.test/issues/1");
    let id = tollgate.pending_approval().await;
    let approved = tollgate.cli(&["approvals", "approve", &id, "--always"]).await.assert_success();
    assert_contains(approved.stdout, "POST /issues/* on http://api.test");
    assert_eq!(first.finish().await.stdout, "200\n");

    assert_eq!(tollgate.run(&[], "request POST http://api.test/issues/2").finish().await.stdout, "200\n");

    let grants = tollgate.json(&["grants", "list"]).await;
    let grant = grants[0]["id"].as_str().unwrap();
    assert!(grants[0]["project"].as_str().unwrap().ends_with("/work") && grants[0]["used_at"].is_string());
    assert_contains(tollgate.cli(&["grants", "list"]).await.stdout, "POST /issues/*");
    tollgate.cli(&["grants", "revoke", grant]).await.assert_success();
    tollgate.cli(&["grants", "revoke", grant]).await.assert_failure(&["no grant"]);
    let _third = tollgate.run(&[], "request POST http://api.test/issues/3");
    tollgate.pending_approval().await;
    let mut records = tollgate.audit().await;
    records.retain(|record| record["grant"] == grant);
    records.sort_by_key(|record| record["seq"].as_u64());
    let kinds: Vec<_> = records.iter().map(|record| &record["kind"]).collect();
    assert_eq!(kinds, ["grant_created", "grant_used", "grant_revoked"]);
    assert_eq!(origin.targets(), ["/issues/1", "/issues/2"]);
}

#[tokio::test]
async fn a_grant_is_for_one_owner_one_project_and_the_rule_as_it_was() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let mut gate = Tollgate::new(ASK_ALL).route("api.test:80", &origin).env("USER", "kim").start().await;
    let admin = gate.admin().await;
    let (kim, lee) = (admin.with_token("kim", "launcher").await, admin.with_token("lee", "launcher").await);
    let put = || call("PUT", "http://api.test/doc");
    always(&gate, put()).await;
    let grant = kim.get("/v1/grants").await.json()[0].take();

    for (launcher, project, is_covered) in [
        (&kim, &grant["project"], true),
        (&lee, &grant["project"], false),
        (&kim, &json!("/elsewhere"), false),
        (&kim, &Value::Null, false),
    ] {
        let mut agent = gate.agent.clone();
        let created = launcher.post("/v1/runs", json!({"project": project, "by": "kim"})).await.json();
        let proxy = created["env"]["HTTP_PROXY"].as_str().unwrap();
        agent.login = proxy.trim_start_matches("http://").split('@').next().unwrap().into();
        let question = answering(&gate, &agent, put(), &["deny"]).await;
        assert_eq!(question.is_none(), is_covered, "{project}");
        assert!(question.is_none_or(|question| question["offers_always"] == project.is_string()));
    }
    assert_eq!(lee.get("/v1/grants").await.json(), json!([]));
    let revoke = format!("/v1/grants/{}/revoke", grant["id"].as_str().unwrap());
    assert_eq!(lee.post(&revoke, json!({})).await.status, 404);

    assert_eq!(grant["changed_rules"], json!([]));
    assert_lacks(gate.cli(&["grants", "list"]).await.stdout, "changed");

    gate.reconfigure(&ASK_ALL.replace("action", "method = 'PUT', action")).await;
    assert_eq!(kim.get("/v1/grants").await.json()[0]["changed_rules"], json!(["all"]));
    assert_contains(gate.cli(&["grants", "list"]).await.stdout, "all (changed)");
    assert!(is_asked(&gate, put()).await);
    kim.post(&revoke, json!({})).await.assert_ok();
}

#[tokio::test]
async fn always_lifts_no_deny_and_is_not_offered_for_marks_or_named_approvers() {
    let config = "policy.presets = 'leak-guard'
        rule = [
            { name = 'keep', action = 'deny', path = '/docs/13' },
            { name = 'both', action = 'allow', path = '/mail', marks = ['private', 'untrusted'] },
            { name = 'named', action = 'ask', path = '/prod', approvers = 'kim' },
            { name = 'all', action = 'ask', host = 'api.test' },
        ]";
    let gate = Gateway::with(config, &Origin::ok().await).await;
    always(&gate, at("PUT", "/docs/1")).await;
    gate.agent.send(at("PUT", "/docs/13")).await.assert_refused(403, "policy_denied");

    for path in ["/prod", "/docs/2"] {
        if path == "/docs/2" {
            gate.agent.send(at("GET", "/mail")).await.assert_ok();
        }
        let held = gate.agent.spawn(at("PUT", path));
        let id = gate.pending_approval().await;
        assert_eq!(gate.approvals().await[0]["offers_always"], false);
        gate.cli(&["approvals", "approve", &id, "--always"]).await.assert_failure(&["not offered"]);
        gate.cli(&["approvals", "deny", &id]).await.assert_success();
        held.await.unwrap().assert_refused(403, "approval_denied");
    }
}

#[tokio::test]
async fn a_command_inside_a_run_gives_nothing() {
    let tollgate = Tollgate::new("").env("TOLLGATE_RUN", "run_1");
    for command in [
        "approvals approve apr_1 --always",
        "grants revoke grant_1",
        "runs top-up run_1 5",
        "runs extend run_1 1h",
    ] {
        tollgate.cli(&Vec::from_iter(command.split(' '))).await.assert_failure(&["an agent cannot"]);
    }
}

const OWN: &str = "rule = [
    { name = 'also', action = 'ask', always = true, path = '/prod' },
    { name = 'own', action = 'ask', host = 'api.test', owner_may_approve = true },
]";

#[tokio::test]
async fn an_owner_answers_on_the_terminal_only_where_every_rule_says_so() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let mut gate = Tollgate::new(OWN).route("api.test:80", &origin).start().await;
    let admin = gate.admin().await;
    let (kim, lee) = (admin.with_token("kim", "launcher").await, admin.with_token("lee", "launcher").await);
    let laptop = Tollgate::new("").env("TOLLGATE_URL", &kim.url("")).env("TOLLGATE_TOKEN", &kim.token);
    let agent = "for path in doc prod; do echo $path $(request PUT http://api.test/$path); done";
    let decide = async |caller: &Admin| {
        let path = format!("/v1/approvals/{}/decision", gate.pending_approval().await);
        caller.post(&path, json!({"answer": "approve"})).await.status
    };
    let mut terminal = laptop.on_terminal("agent", agent);

    assert_eq!(decide(&lee).await, 404);
    terminal.answer("/n/s]", "y").await;
    terminal.shows("doc 200").await;
    assert_eq!(decide(&kim).await, 403);
    terminal.shows("a call waits for approval at").await;
    assert_eq!(decide(&admin).await, 200);

    terminal.shows("prod 200").await;
    assert_eq!(terminal.text().matches("Approve?").count(), 1);
    assert!(
        gate.audit().await.iter().any(|record| record["approver"] == "kim" && record["via"] == "terminal")
    );
}

#[tokio::test]
async fn a_grant_under_a_preset_that_only_the_run_named_is_not_marked_as_changed() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new("approvals.unattended = 'wait'").route("api.github.com:80", &origin);
    let tollgate = tollgate.env("GITHUB_TOKEN", "ghp_0123456789abcdefghijklmnopqrstuvwxyz");
    let mut run = tollgate.run(&["--preset", "github"], "request DELETE http://api.github.com/repos/a/b");
    tollgate
        .cli(&["approvals", "approve", &tollgate.pending_approval().await, "--always"])
        .await
        .assert_success();
    run.finish().await;

    let grant = tollgate.json(&["grants", "list"]).await[0].take();

    assert_contains(grant["rules"].to_string(), "github");
    assert_eq!(grant["changed_rules"], json!([]));
}
