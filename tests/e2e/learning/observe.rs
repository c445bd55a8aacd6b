use super::*;
use crate::mcp::fake::Fake;

const RULES: &str = "rule = [
    { name = 'reads', action = 'allow', host = 'api.test', path = '/read' },
    { name = 'deletes', action = 'ask', method = 'DELETE' },
    { name = 'never', action = 'deny', path = '/never', always = true },
    { name = 'no-wipe', action = 'deny', tool = 'wipe' },
]";

#[tokio::test]
async fn what_would_be_denied_or_held_passes_and_keeps_its_verdict_in_the_record() {
    let origin = Origin::ok().await;
    let gate = observing(RULES, &origin).await;

    for (done, request) in ["GET /read", "DELETE /thing", "GET /never", "GET /other"].into_iter().enumerate()
    {
        send(&gate.agent, request).await.assert_ok();
        gate.audited_requests(done + 1).await;
    }

    assert_eq!(origin.targets(), ["/read", "/thing", "/never", "/other"]);
    let outcome = |record: &Value| json!([record["verdict"], record["rule"], record["flags"]]);
    assert_eq!(
        Value::from_iter(gate.audited_requests(4).await.iter().map(outcome)),
        json!([
            ["allow", "reads", null],
            ["ask", "deletes", ["observed"]],
            ["deny", "never", ["observed"]],
            ["deny", null, ["observed"]],
        ])
    );
    let run = gate.show_run().await;
    assert_eq!(json!([run["observed"], run["flagged"], run["refusals"]]), json!([true, {"observed": 3}, {}]));
    assert_eq!(gate.audit().await[0]["observed"], true);
    assert_contains(gate.cli(&["runs", "show", &gate.run]).await.stdout, "the policy is not enforced");
}

#[tokio::test]
async fn tool_calls_pass_and_a_denied_tool_stays_in_the_list() {
    let server = Fake::start().await;
    let gate = observing(RULES, &server.origin).await;

    let list = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/list"});
    assert_contains(gate.agent.send(post_json("https://api.test/mcp", list)).await.text(), "wipe");
    for name in ["wipe", "send"] {
        assert_contains(call_tool(&gate.agent, name).await.to_string(), &format!("did {name}"));
    }

    let records = gate.audited_requests(3).await;
    let verdict = |name: &str| {
        &records.iter().find(|one| one["tools"][0]["name"] == name).unwrap()["tools"][0]["verdict"]
    };
    assert_eq!([verdict("wipe"), verdict("send")], ["deny", "ask"]);
}

#[tokio::test]
async fn the_guard_the_keys_and_the_budget_stay_on() {
    let (origin, inside) = (Origin::new(Transport::Tls, bill_the_limit).await, Origin::ok().await);
    let config = format!(
        "{MAY_OBSERVE}\nlimits.budget_usd = 0
         rule = [{{ action = 'deny', host = '127.0.0.1:*', path = '/denied', internal = true }}]"
    );
    let gate =
        start_observed(Tollgate::with_providers(&config, &origin).route("api.test:443", &origin)).await;
    gate.dns.answer("inside.test", &["127.0.0.1"]);

    for place in ["127.0.0.1:PORT/", "127.0.0.1:PORT/denied", "inside.test:PORT/"] {
        let url = format!("https://{}", place.replace("PORT", &inside.port().to_string()));
        gate.agent.send(get(&url)).await.assert_refused(403, "internal_address");
    }
    let elsewhere = get("https://api.test/").bearer(&gate.agent.env["OPENAI_API_KEY"]);
    gate.agent.send(elsewhere).await.assert_refused(403, "credential_scope");
    gate.agent
        .send(get(&format!("https://api.test/?q={OPENAI_KEY}")))
        .await
        .assert_refused(403, "secret_leak");
    gate.agent.send(Api::Chat.hello(&gate.agent)).await.assert_refused(402, "budget_exhausted");

    assert_eq!((origin.model_calls().len(), inside.connections()), (0, 0));
}

#[tokio::test]
async fn a_gateway_observes_only_under_a_profile_that_permits_it() {
    let mut gate = Gateway::with("profile.trial.policy.allow_observe = true", &Origin::ok().await).await;
    let admin = gate.admin().await;

    gate.cli(&["runs", "create", "--observe"]).await.assert_failure(&["policy.allow_observe"]);
    assert_eq!(admin.post("/v1/runs", json!({"observe": true})).await.status, 400);
    assert_eq!(admin.post("/v1/runs", json!({"observe": true, "profile": "trial"})).await.status, 201);
    let as_child = ["runs", "create", "--observe", "--profile", "trial", "--parent", &gate.run];
    gate.cli(&as_child).await.assert_failure(&["is not observed"]);

    let far =
        Tollgate::on_sqlite("").env("TOLLGATE_URL", &admin.url("/")).env("TOLLGATE_TOKEN", &admin.token);
    far.cli(&["run", "--observe", "--", "true"])
        .await
        .assert_code(125)
        .assert_failure(&["policy.allow_observe"]);

    let (_, unasked) = gate.create_run(&gate.server, &["--profile", "trial"]).await;
    send(&unasked, "GET /").await.assert_refused(403, "policy_denied");
}

#[tokio::test]
async fn an_agent_cannot_get_it_for_a_child() {
    let gate = observing("", &Origin::ok().await).await;
    let start_child = |order: Value| gate.agent.send(post_json("http://tollgate.internal/runs", order));

    start_child(json!({"observe": true})).await.assert_refused(400, "bad_request");
    let mut env = gate.agent.env.clone();
    env.extend(
        serde_json::from_value::<std::collections::BTreeMap<_, _>>(
            start_child(json!({})).await.json()["env"].take(),
        )
        .unwrap(),
    );
    send(&Agent::from_env(env).via(&gate.server), "GET /").await.assert_refused(403, "policy_denied");

    for args in [&["runs", "create", "--observe"][..], &["run", "--observe", "--", "true"]] {
        let mut inside = gate.command(args);
        inside.env("TOLLGATE_RUN", &gate.run);
        Process::spawn(inside).finish().await.assert_failure(&["an agent cannot"]);
    }
}

#[tokio::test]
async fn run_says_that_it_observes_and_points_to_learn() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new("").route("api.test:80", &origin);

    let flags = ["--observe", "--report", "report.json"];
    let finished = tollgate.run(&flags, "request GET http://api.test/").finish().await.assert_success();

    let run = tollgate.report()["id"].as_str().unwrap().to_owned();
    assert_eq!(finished.stdout.trim(), "200");
    assert_contains(&finished.stderr, "the policy is not enforced");
    assert_contains(&finished.stderr, "1 call would have been denied or held");
    assert_contains(&finished.stderr, &format!("tollgate learn {run}"));
    // As under `run`, the default asks.
    assert_eq!(tollgate.json(&["replay", &run]).await["unchanged"], 1);
}
