//! `runs stop` and the deadline.

use tokio::io::AsyncReadExt;

use super::settling::{open_stream, streaming_provider};
use super::*;

const CONFIG: &str = "approvals.unattended = 'wait'
    rule = [
        { action = 'ask', host = 'api.test' },
        { action = 'allow', host = 'pinned.test', intercept = false },
    ]";

/// A child run has two streams, a tunnel and a held call open at a second process when its parent ends.
async fn everything_is_cut(flags: &[&str], stop: bool) {
    let (origin, mut feeds) = streaming_provider().await;
    let tollgate = Tollgate::with_providers(CONFIG, &origin).route("pinned.test:443", &Origin::ok().await);
    let gate = tollgate.start().await;
    let second = gate.serve().await;
    let (parent, _) = gate.create_run(&gate.server, flags).await;
    let (_, child) = gate.create_run(&second, &["--parent", &parent]).await;
    let streams = [open_stream(&child, Http::One).await, open_stream(&child, Http::Two).await];
    let pinning = Agent { trust: Trust::pem(&origin_ca()), ..child.clone() };
    let mut tunnel = pinning.secure_tunnel("pinned.test:443", &["http/1.1"]).await;
    let held = child.spawn(get("https://api.test/"));
    let approval = gate.pending_approval().await;

    if stop {
        gate.cli(&["runs", "stop", &parent]).await.assert_success();
    }

    for stream in streams {
        assert!(drain(stream).await.is_err(), "a cut reply must not look whole");
        patiently("the provider's side to close", feeds.recv().await.unwrap().stall()).await;
    }
    assert_eq!(patiently("the tunnel to close", tunnel.0.read(&mut [0])).await.unwrap_or(0), 0);
    held.await.unwrap().assert_refused(403, "run_ended");
    assert!(gate.approvals().await.is_empty());
    assert_ne!(gate.cli(&["approvals", "approve", &approval]).await.code, Some(0));
    let stolen = gate.agent.send(Api::Chat.hello(&child)).await;
    assert!(stolen.status == 403 && origin.requests().len() == 2, "{stolen:?}");
    eventually("both streams to be estimated", async || {
        (gate.json(&["runs", "show", &parent]).await["flagged"]["estimated"] == 2).then_some(())
    })
    .await;
}

#[tokio::test]
async fn stopping_a_run_cuts_streams_and_tunnels_and_voids_approvals() {
    everything_is_cut(&[], true).await;
}

#[tokio::test]
async fn so_does_its_deadline() {
    everything_is_cut(&["--ttl", "12s"], false).await;
}

#[tokio::test]
async fn a_call_that_waits_for_money_is_refused_when_the_run_stops() {
    let (origin, _switch) = held_provider().await;
    let gate = start("limits.budget_usd = 0.15", &origin).await;
    let calls = [(); 2].map(|()| gate.agent.spawn(Api::Chat.hello(&gate.agent)));
    until("one call to be sent", || origin.requests().len() == 1).await;
    super::fitting::until_queued(&gate, 1).await;

    gate.cli(&["runs", "stop", &gate.run]).await.assert_success();

    for call in calls {
        call.await.unwrap().assert_refused(403, "run_ended");
    }
    assert_eq!(origin.requests().len(), 1);
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn stopping_ends_even_a_detached_process_that_ignores_sigterm() {
    let tollgate = Tollgate::new("");
    // The lock is held for as long as any of these processes lives.
    let script = r#"exec 9>lock; flock 9; trap '' TERM
        (setsid bash -c 'echo ready; exec sleep 100' &)
        sleep 100"#;
    let mut run = tollgate.run(&[], script);
    run.stdout.wait_for("ready").await;
    let lock = std::fs::File::open(tollgate.path("work/lock")).unwrap();
    assert!(lock.try_lock().is_err());

    let runs = tollgate.json(&["runs", "list"]).await;
    tollgate.cli(&["runs", "stop", runs[0]["id"].as_str().unwrap()]).await.assert_success();

    run.finish_within(PATIENCE).await.assert_code(124);
    until("every process to end", || lock.try_lock().is_ok()).await;
}
