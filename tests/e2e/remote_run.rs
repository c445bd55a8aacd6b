//! `tollgate run` with `TOLLGATE_URL`: the agent is here, and the keys and the policy are at a gateway.

use serde_json::json;

use crate::listener_tls::{TLS, certify};
use crate::support::*;

const KEY: &str = "real-key-0123456789";
const POLICY: &str = "
    rule = [
        { name = 'deletes', action = 'ask', host = 'api.test', method = 'DELETE' },
        { name = 'paid', action = 'allow', host = 'api.test', path = '/paid', price_usd = 0.4 },
        { name = 'api', action = 'allow', host = ['api.test', 'api.test:8443'] },
    ]
    credential = [{ name = 'api', env = 'API_KEY', secret = { env = 'REAL' }, host = 'api.test', allow_plaintext = true }]
";

async fn gateway_and_laptop(origin: &Origin) -> (Gateway, Tollgate, Admin) {
    let tollgate = Tollgate::new(POLICY).env("REAL", KEY);
    let routed =
        ["80", "443", "8443"].iter().fold(tollgate, |it, port| it.route(&format!("api.test:{port}"), origin));
    let mut gateway = routed.start().await;
    let admin = gateway.admin().await.with_token("dev", "launcher").await;
    let laptop = Tollgate::new("").env("TOLLGATE_URL", &admin.url("/")).env("TOLLGATE_TOKEN", &admin.token);
    (gateway, laptop.env("COPY", &admin.token), admin)
}

#[tokio::test]
async fn the_agent_gets_stand_ins_and_the_usual_summary_and_nothing_is_stored_here() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let (gateway, laptop, admin) = gateway_and_laptop(&origin).await;
    let script =
        "env >seen; BEARER=$API_KEY request GET http://api.test/; request GET http://other.test/; exit 7";

    for isolation in [best_isolation(), "off"] {
        let mut run = laptop.run(&["--isolation", isolation, "--report", "report.json"], script);
        let finished = run.finish().await.assert_code(7);

        assert_eq!(finished.stdout, "200\n403\n");
        assert_contains(&finished.stderr, "with stand-ins in API_KEY");
        assert_contains(&finished.stderr, "refused (policy_denied): GET http://other.test/");
        assert_eq!(finished.stderr.matches("No flag adds to a gateway's policy").count(), 1);
        let (report, seen) = (laptop.report(), std::fs::read_to_string(laptop.path("work/seen")).unwrap());
        [KEY, &admin.token].iter().for_each(|secret| assert_lacks(&seen, secret));
        assert_eq!([&report["end_reason"], &report["command"]], ["exited", "bash"]);
        assert_eq!(report["refusals"], json!({ "policy_denied": 1 }));
        assert_eq!(gateway.json(&["runs", "show", report["id"].as_str().unwrap()]).await, report);
    }
    assert_eq!(origin.requests()[0].header("authorization"), Some(&*format!("Bearer {KEY}")));
    assert!(!laptop.path("state/tollgate.db").exists());
}

#[tokio::test]
async fn the_status_is_the_commands_even_if_it_leaves_a_process_behind() {
    let (_gateway, laptop, _) = gateway_and_laptop(&Origin::ok().await).await;
    laptop.run(&[], "trap '' TERM; sleep 60 & exit 7").finish().await.assert_code(7);
}

#[tokio::test]
async fn the_budget_and_a_stop_at_the_gateway_give_124() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let (gateway, laptop, _) = gateway_and_laptop(&origin).await;

    let mut spender =
        laptop.run(&["--budget", "1"], "for _ in 1 2 3; do request GET http://api.test/paid; done");
    assert_eq!(spender.finish().await.assert_code(124).stdout, "200\n200\n402\n");

    let mut idler = laptop.run(&["--report", "report.json"], "echo id $TOLLGATE_RUN; exec sleep 60");
    gateway.cli(&["runs", "stop", &idler.stdout.wait_for("id").await]).await.assert_success();
    idler.finish_within(PATIENCE).await.assert_code(124);
    assert_eq!(laptop.report()["end_reason"], "stopped");
}

#[tokio::test]
async fn a_held_call_is_announced_with_a_link() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let (gateway, laptop, admin) = gateway_and_laptop(&origin).await;
    let mut run = laptop.run(&[], "request DELETE http://api.test/doc");
    let id = gateway.pending_approval().await;

    run.stderr.wait_for(&admin.url(&format!("/approvals/{id}"))).await;
    gateway.approve(&id).await;

    assert_eq!(run.finish().await.assert_success().stdout, "200\n");
}

#[tokio::test]
async fn a_held_call_of_a_child_is_announced_and_named_in_the_summary_if_it_gets_no_answer() {
    let (gateway, laptop, admin) = gateway_and_laptop(&Origin::ok().await).await;
    let mut run = laptop.run(&[], "echo id $TOLLGATE_RUN; until [ -e done ]; do sleep 0.1; done");
    let parent = run.stdout.wait_for("id").await;
    let (_, child) = gateway.create_run(&gateway.server, &["--parent", &parent]).await;
    let held = child.spawn(call("DELETE", "https://api.test/doc"));
    let id = gateway.pending_approval().await;

    run.stderr.wait_for(&admin.url(&format!("/approvals/{id}"))).await;
    held.abort();
    gateway.audited_requests(1).await;
    std::fs::write(laptop.path("work/done"), "").unwrap();

    let finished = run.finish().await.assert_success();
    assert_contains(&finished.stderr, "held, and no answer reached the agent");
}

#[tokio::test]
async fn a_token_that_is_revoked_midway_is_reported_and_the_agent_goes_on() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let (gateway, laptop, _) = gateway_and_laptop(&origin).await;
    let script = "echo began; until [ -e done ]; do sleep 0.1; done; request GET http://api.test/";
    let mut run = laptop.run(&[], script);
    run.stdout.wait_for("began").await;

    let tokens = gateway.json(&["tokens", "list"]).await;
    gateway.cli(&["tokens", "revoke", tokens[0]["id"].as_str().unwrap()]).await.assert_success();
    run.stderr.wait_for("is revoked. The run goes on").await;
    std::fs::write(laptop.path("work/done"), "").unwrap();

    let finished = run.finish().await.assert_code(125);
    assert_eq!(finished.stdout, "began\n200\n");
    assert_contains(&finished.stderr, "is still active");
    assert_lacks(&finished.stderr, "waiting for open calls");
}

/// A gateway with TLS on both listeners, and the URL of its admin listener.
async fn secured(config: &str, origin: &Origin) -> (Tollgate, Process, String) {
    let gateway = Tollgate::new(&format!("{TLS}{config}")).env("REAL", KEY);
    let gateway = gateway.route("api.test:80", origin).route("api.test:8443", origin);
    certify(&gateway, "127.0.0.1");
    let mut server = gateway.spawn(&["serve"]);
    let url = format!("https://{}", server.stderr.wait_for("admin listening on https://").await);
    (gateway, server, url)
}

/// A machine with only the gateway's address, its issuer and a new token.
async fn member(gateway: &Tollgate, url: &str, flags: &[&str]) -> Tollgate {
    let made = gateway.json(&[&["tokens", "create"], flags].concat()).await;
    Tollgate::new("").env("TOLLGATE_URL", url).env("TOLLGATE_TOKEN", made["token"].as_str().unwrap())
}

const LAUNCHER: [&str; 7] = ["ann", "--role", "launcher", "--profile", "default", "--max-budget", "1"];

#[tokio::test]
async fn a_launcher_runs_over_tls_under_a_two_person_rule_and_a_daily_budget() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let policy = POLICY.replace("method = 'DELETE'", "method = 'DELETE', min_approvers = 2");
    let (gateway, _server, url) =
        secured(&format!("{policy}budget = [{{ owner = '*', daily_usd = 1 }}]"), &origin).await;
    let ann = member(&gateway, &url, &LAUNCHER).await;
    let pay_twice = "for _ in 1 2; do request GET http://api.test/paid; done";

    let script = format!("BEARER=$API_KEY request DELETE http://api.test/doc; {pay_twice}");
    let mut first = ann.run(&["--report", "report.json"], &script);
    let id = gateway.pending_approval().await;
    first.stderr.wait_for(&format!("{url}/approvals/{id}")).await;
    ann.cli(&["approvals", "approve", &id]).await.assert_failure(&["ann has launcher"]);
    for name in ["bob", "cy"] {
        assert!(origin.requests().is_empty());
        member(&gateway, &url, &[name, "--role", "approver"]).await.approve(&id).await;
    }
    assert_eq!(first.finish().await.assert_success().stdout, "200\n200\n200\n");
    assert_eq!(origin.requests()[0].header("authorization"), Some(&*format!("Bearer {KEY}")));
    assert_lacks(first.stderr.text(), "TOLLGATE_TOKEN");
    let report = ann.report();
    assert_eq!(json!([report["owner"], report["spent_usd"]]), json!(["ann", 0.8]));

    let second = ann.run(&[], pay_twice).finish().await.assert_code(124);
    assert_eq!(second.stdout, "402\n402\n");
    assert_contains(&second.stderr, "daily");
    ann.run(&["--budget", "2"], "true").finish().await.assert_code(125);

    let mut doubter = ann;
    doubter.configure("upstream.ca_files = []");
    assert_contains(doubter.run(&[], "true").finish().await.assert_code(125).stderr, "UnknownIssuer");
}

#[tokio::test]
#[ignore = "needs user namespaces and curl, and a network namespace to listen in"]
async fn over_tls_an_isolated_agent_reaches_a_host_on_the_proxys_port_and_its_child_the_proxy() {
    let origin = Origin::ok().await;
    let (gateway, _server, url) = secured(&format!("proxy.listen = '127.0.0.1:8443'{POLICY}"), &origin).await;
    let script = r#"
        env -i /usr/bin/curl -sS https://api.test:8443/direct
        child=$(curl -s -d '{}' http://tollgate.internal/runs | grep -o 'https://run_[^"]*' | head -1)
        curl -sS -x "$child" https://api.test:8443/child"#;

    let ann = member(&gateway, &url, &LAUNCHER).await;
    ann.run(&["--isolation", "required"], script).finish().await.assert_success();

    assert_eq!(origin.targets(), ["/direct", "/child"]);
}

#[tokio::test]
async fn flags_cannot_widen_the_policy_and_a_failed_start_leaves_no_run_active() {
    let (gateway, laptop, _) = gateway_and_laptop(&Origin::ok().await).await;

    let widened = laptop.run(&["--allow", "other.test"], "true").finish().await.assert_code(125);
    let missing = laptop.cli(&["run", "--", "no-such-command"]).await.assert_code(125);

    assert_contains(widened.stderr, "the policy is the gateway's");
    assert_contains(missing.stderr, "command not found");
    let runs = gateway.json(&["runs", "list"]).await;
    let active = runs.as_array().unwrap().iter().filter(|run| run["state"] == "active");
    assert_eq!(active.map(|run| &run["id"]).collect::<Vec<_>>(), [&gateway.run]);
}

#[tokio::test]
#[ignore = "needs user namespaces and curl"]
async fn an_isolated_agent_reaches_the_gateway_without_the_variables_and_nothing_else() {
    let origin = Origin::ok().await;
    let (gateway, laptop, admin) = gateway_and_laptop(&origin).await;
    let script = format!(
        "for url in https://api.test/a https://api.test:8443/b https://other.test/ {}; do
            env -i /usr/bin/curl -s -o /dev/null -w '%{{http_code}} ' $url
         done
         child=$(curl -s -d '{{}}' http://tollgate.internal/runs | grep -o 'http://run_[^\"]*' | head -1)
         curl -s -o /dev/null -w '%{{http_code}}' -x \"$child\" https://api.test/child",
        admin.url("/healthz")
    );

    let finished = laptop.run(&["--isolation", "required"], &script).finish().await.assert_success();

    assert_eq!(finished.stdout, "200 200 403 000 200");
    assert_eq!(origin.targets(), ["/a", "/b", "/child"]);
    assert!(gateway.audit().await.iter().any(|record| record["isolated"] == true));
}
