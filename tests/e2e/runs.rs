//! Runs under `serve`, and the store that many processes share.

use futures_util::future::join_all;
use serde_json::json;

use crate::support::*;

#[tokio::test]
async fn a_new_run_is_active_with_the_budget_that_it_was_given() {
    let gate = Tollgate::new("limits.budget_usd = 3").start().await;
    let (id, _) = gate.create_run(&gate.server, &["--budget", "0.25"]).await;

    let run = gate.json(&["runs", "show", &id]).await;

    assert_eq!(
        (&run["id"], &run["state"], run.get("end_reason")),
        (&json!(id), &json!("active"), Some(&json!(null)))
    );
    for (field, usd) in
        [("budget_usd", 0.25), ("spent_usd", 0.0), ("reserved_usd", 0.0), ("overrun_usd", 0.0)]
    {
        assert_usd(&run[field], usd);
    }
    assert_eq!(run["refusals"], json!({}));
    assert_usd(&gate.show_run().await["budget_usd"], 3.0);
    let listed = gate.cli(&["runs", "list"]).await.assert_success().stdout;
    assert!(listed.contains(&id) && listed.contains(&gate.run), "{listed}");
}

#[tokio::test]
async fn a_run_is_handed_the_public_url() {
    let tollgate = Tollgate::new("proxy.public_url = 'http://gateway.test:3128'");
    let created = tollgate.json(&["runs", "create"]).await;
    assert_contains(created["env"]["HTTPS_PROXY"].as_str().unwrap(), "@gateway.test:3128");
}

/// Sends plain requests until the server has noticed that the run is over.
async fn until_ended(agent: &Agent) {
    eventually("the run to end", async || {
        (agent.send(get("http://api.test/")).await.reason() == Some("run_ended")).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_stopped_run_is_refused_and_other_runs_go_on() {
    let gate = Gateway::to(&Origin::ok_over(Transport::Plain).await).await;
    let (_, other) = gate.create_run(&gate.server, &[]).await;
    gate.agent.send(get("http://api.test/")).await.assert_ok();

    gate.cli(&["runs", "stop", &gate.run]).await.assert_success();

    until_ended(&gate.agent).await;
    other.send(get("http://api.test/")).await.assert_ok();
    let run = gate.show_run().await;
    assert_eq!([&run["state"], &run["end_reason"]], ["ended", "stopped"]);
}

#[tokio::test]
async fn a_run_ends_at_its_deadline() {
    let gate = Gateway::to(&Origin::ok_over(Transport::Plain).await).await;
    let (id, agent) = gate.create_run(&gate.server, &["--ttl", "1s"]).await;

    until_ended(&agent).await;

    assert_eq!(gate.json(&["runs", "show", &id]).await["end_reason"], "deadline");
}

#[tokio::test]
async fn a_run_keeps_its_token_stand_ins_and_spend_across_a_crash() {
    let origin = Origin::new(Transport::Tls, bill_the_limit).await;
    let mut gate = Tollgate::with_providers("", &origin).start().await;
    gate.agent.send(Api::Chat.hello(&gate.agent)).await.assert_ok();
    gate.settled_run().await;

    gate.restart(Signal::KILL).await;

    gate.agent.send(Api::Chat.hello(&gate.agent)).await.assert_ok();
    assert_usd(&gate.settled_run().await["spent_usd"], 2.0 * CALL_USD);
    gate.assert_audit_verifies().await;
}

#[tokio::test]
async fn many_processes_can_start_on_one_empty_store_at_once() {
    const PROCESSES: usize = 8;
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new(ALLOW_API).route("api.test:80", &origin);
    let script = r#"for n in 1 2 3 4 5; do request GET http://api.test/$n; done; cksum < "$SSL_CERT_FILE""#;
    let mut runs: Vec<_> = (0..PROCESSES).map(|_| tollgate.run(&[], script)).collect();

    let finished = join_all(runs.iter_mut().map(Process::finish)).await;

    let outputs: Vec<_> = finished.into_iter().map(|run| run.assert_success().stdout).collect();
    assert!(outputs[0].starts_with(&"200\n".repeat(5)), "{outputs:?}");
    assert!(outputs.iter().all(|output| *output == outputs[0]), "all share one CA: {outputs:?}");
    assert_eq!(tollgate.audited_requests(0).await.len(), 5 * PROCESSES);
    tollgate.assert_audit_verifies().await;
}
