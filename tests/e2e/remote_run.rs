//! `tollgate run` with `TOLLGATE_URL`: the agent is here, and the keys and the policy are at a gateway.

use serde_json::json;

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

    for isolation in ["auto", "off"] {
        let mut run = laptop.run(&["--isolation", isolation, "--report", "report.json"], script);
        let finished = run.finish().await.assert_code(7);

        assert_eq!(finished.stdout, "200\n403\n");
        assert_contains(&finished.stderr, "with stand-ins in API_KEY");
        assert_contains(&finished.stderr, "refused (policy_denied): GET http://other.test/");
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
