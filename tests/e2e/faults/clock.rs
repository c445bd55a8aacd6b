//! A wall clock that is set forwards and back. libfaketime moves it for Tollgate alone, and leaves timers be.

use serde_json::json;

use super::*;

fn set_clock(tollgate: &Tollgate, offset: &str) {
    std::fs::write(tollgate.path("clock.new"), offset).unwrap();
    std::fs::rename(tollgate.path("clock.new"), tollgate.path("clock")).unwrap();
}

async fn scene_with(config: &str) -> Scene {
    let mut asking = tokio::process::Command::new(tool("faketime", "faketime"));
    asking.args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]);
    let library = Process::spawn(asking).finish().await.assert_success().stdout;
    let provider = Provider::start().await;
    let tollgate = provider.behind_tollgate(config);
    set_clock(&tollgate, "+0");
    std::fs::write(tollgate.path("key"), "the-first-key-0123456789").unwrap();
    let clock = tollgate.path("clock");
    let tollgate = tollgate
        .env("LD_PRELOAD", library.trim())
        .env("FAKETIME_TIMESTAMP_FILE", clock.to_str().unwrap())
        .env("FAKETIME_NO_CACHE", "1")
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    Scene::start(tollgate, provider).await
}

async fn until_served(agent: &Agent, call: impl Fn() -> Call) {
    eventually("a call to pass", async || (agent.send(call()).await.status == 200).then_some(())).await;
}

#[tokio::test]
#[ignore = "needs libfaketime"]
async fn a_jump_forwards_ends_what_is_due_for_good_and_takes_no_live_process_for_dead() {
    let scene = scene_with("").await;
    let (gate, agent) = (&scene.gate, &scene.gate.agent);
    let (short_run, short) = gate.create_run(&gate.server, &["--ttl", "1h"]).await;
    let cut = scene.stream(&short, Http::One, "stall").await;
    let lasting = scene.stream(agent, Http::Two, "wait").await;
    let held = agent.spawn(call("DELETE", "https://api.test/"));
    let approval = gate.pending_approval().await;

    set_clock(gate, "+2h");
    assert!(drain(cut).await.is_err());
    held.await.unwrap().assert_refused(403, "approval_expired");
    scene.assert_the_other_run_works().await;
    // A command first charges the reservations of every process that it takes for dead.
    assert!(gate.show_run().await["reserved_usd"].as_f64().unwrap() >= CALL_USD);

    set_clock(gate, "+0");
    short.send(get("https://api.test/")).await.assert_refused(403, "run_ended");
    assert_eq!(gate.json(&["runs", "show", &short_run]).await["end_reason"], "deadline");
    gate.cli(&["approvals", "approve", &approval]).await.assert_failure(&["expired"]);
    scene.provider.cue.send_replace(true);
    drain(lasting).await.unwrap();
    scene.assert_charged(2, 1).await;
}

#[tokio::test]
#[ignore = "needs libfaketime"]
async fn a_jump_back_does_not_lock_out_a_run_with_a_rate_limit() {
    let scene = scene_with("limits.requests_per_minute = 60").await;
    scene.gate.agent.send(get("https://api.test/")).await.assert_ok();

    set_clock(&scene.gate, "-1h");

    scene.assert_the_other_run_works().await;
    until_served(&scene.gate.agent, || get("https://api.test/")).await;
    scene.assert_charged(1, 0).await;
}

#[tokio::test]
#[ignore = "needs libfaketime"]
async fn a_jump_back_neither_keeps_an_old_key_in_use_nor_a_failed_source_at_rest() {
    let scene = scene_with(
        r#"credential = [{ name = 'api', env = 'API_TOKEN', host = 'api.test', refresh = '1s', secret.command = ['sh', '-c', 'cat "$HOME/../key"'] }]"#,
    )
    .await;
    let (gate, agent) = (&scene.gate, &scene.gate.agent);
    let keyed = || get("https://api.test/").bearer(&agent.env["API_TOKEN"]);
    agent.send(keyed()).await.assert_ok();

    set_clock(gate, "-1h");
    std::fs::remove_file(gate.path("key")).unwrap();
    let is_refused = async || (agent.send(keyed()).await.reason() == Some("unavailable")).then_some(());
    eventually("the old key to lapse", is_refused).await;

    set_clock(gate, "-2h");
    std::fs::write(gate.path("key"), "the-second-key-0123456789").unwrap();
    until_served(agent, keyed).await;
}

#[tokio::test]
#[ignore = "needs libfaketime"]
async fn a_jump_back_does_not_keep_an_mcp_client_waiting() {
    let scene = scene_with("approvals.mcp_wait = '3s'").await;
    let message = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "send"}});
    let held = scene.gate.agent.spawn(post_json("https://api.test/mcp", message));
    scene.gate.pending_approval().await;

    set_clock(&scene.gate, "-1h");

    held.await.unwrap().assert_refused(200, "approval_pending");
}

#[tokio::test]
#[ignore = "needs libfaketime"]
async fn a_day_that_comes_again_has_its_budget_as_it_left_it() {
    let scene = scene_with("limits.ttl = '7d'\nbudget = [{ owner = '*', daily_usd = 0.11 }]").await;
    let hello = async || scene.gate.agent.send(Api::Chat.hello(&scene.gate.agent)).await;
    // Noon, so that no real midnight comes between the calls.
    let to_noon = 43_200 - std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 % 86_400;
    let set_day = |day: i64| set_clock(&scene.gate, &format!("{:+}", to_noon + day * 86_400));

    for day in [0, -1] {
        set_day(day);
        hello().await.assert_ok();
    }
    for day in [0, -1] {
        set_day(day);
        assert_contains(hello().await.assert_refused(402, "budget_exhausted").message(), "daily");
    }
    scene.assert_charged(2, 0).await;
}

#[tokio::test]
#[ignore = "needs libfaketime"]
async fn a_jump_far_ahead_removes_no_record_and_leaves_no_certificate_from_the_future() {
    let mut scene = scene_with("limits.ttl = '365d'\naudit.retention = '30d'").await;
    scene.assert_the_other_run_works().await;
    let (before, agent) = (scene.gate.audit().await, scene.gate.agent.clone());

    set_clock(&scene.gate, "+100d");
    // Retention looks again after a reload, and this client still lives in the present.
    scene.gate.server.process.signal(Signal::HUP);
    scene.gate.server.process.stderr.wait_for("the clock has jumped").await;
    let shaken = agent.trust.handshake(agent.tunnel("api.openai.com:443").await, "api.openai.com", &[]).await;
    assert_contains(shaken.err().unwrap().to_string(), "not valid yet");

    set_clock(&scene.gate, "+0");
    scene.assert_the_other_run_works().await;
    assert!(scene.assert_charged(2, 0).await.records.starts_with(&before));
}

#[tokio::test]
#[ignore = "needs libfaketime"]
async fn a_held_call_has_the_time_of_its_answer_whichever_way_the_clock_jumps() {
    for (jump, answer) in [("+2h", "approve"), ("-2h", "approve"), ("+2h", "deny")] {
        let scene = scene_with("approvals.expire = '5h'\nlimits.ttl = '7d'").await;
        let held = scene.gate.agent.spawn(call("DELETE", "https://api.test/"));
        let id = scene.gate.pending_approval().await;

        set_clock(&scene.gate, jump);
        scene.gate.cli(&["approvals", answer, &id]).await.assert_success();
        held.await.unwrap();

        scene.gate.audited_requests(1).await;
        let steps = scene.gate.json(&["log", &scene.gate.run]).await["steps"].take();
        let time_of = |kind: &str| {
            let step = steps.as_array().unwrap().iter().find(|step| step["kind"] == kind).unwrap();
            humantime::parse_rfc3339(step["at"].as_str().unwrap()).unwrap()
        };
        let after_answer = time_of("request").duration_since(time_of("approval")).unwrap();
        assert!(after_answer.as_secs() < 600, "{jump}: {steps}");
    }
}
