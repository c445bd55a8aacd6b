//! The state directory on a small file system that fills up.

use std::sync::atomic::Ordering::SeqCst;

use super::namespace::{in_namespaces, shell};
use super::*;

/// Gives the test a scene whose disk still has room.
async fn on_small_disk(test: impl AsyncFnOnce(&mut Scene)) {
    in_namespaces(async {
        let provider = Provider::start().await;
        let tollgate = provider.behind_tollgate("");
        let state = tollgate.path("state");
        shell(&format!("mkdir {state:?}; mount -t tmpfs -o size=96m,mode=700 none {state:?}")).await;
        let mut scene = Scene::start(tollgate, provider).await;
        test(&mut scene).await;
        shell(&format!("umount --lazy {state:?}")).await;
    })
    .await;
}

fn fill(scene: &Scene) {
    let error = std::fs::write(scene.gate.path("state/filler"), vec![0; 96 << 20]).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::StorageFull);
}

async fn make_room(scene: &Scene) {
    std::fs::remove_file(scene.gate.path("state/filler")).unwrap();
    let works = async || (scene.other.send(get("https://api.test/again")).await.status == 200).then_some(());
    eventually("service to resume", works).await;
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_full_disk_stops_new_calls_and_all_is_entered_once_there_is_room() {
    on_small_disk(async |scene| {
        let (admin, agent) = (scene.gate.admin().await, scene.gate.agent.clone());
        let open = scene.stream(&agent, Http::One, "wait").await;
        let held = agent.spawn(call("DELETE", "https://api.test/"));
        let approval = scene.gate.pending_approval().await;

        fill(scene);
        let refused = agent.send(Api::Chat.hello(&agent)).await;
        assert_contains(refused.assert_refused(503, "unavailable").message(), "disk is full");
        scene.provider.cue.send_replace(true);
        drain(open).await.unwrap();
        agent.send(get("https://api.test/")).await.assert_refused(503, "unavailable");
        assert_eq!(admin.get("/readyz").await.status, 503);
        scene.gate.cli(&["approvals", "approve", &approval]).await.assert_failure(&["disk is full"]);
        assert_eq!(scene.provider.begun.load(SeqCst), 1);

        make_room(scene).await;
        scene.assert_the_other_run_works().await;
        scene.gate.approve(&approval).await;
        held.await.unwrap().assert_ok();
        assert_eq!(admin.get("/readyz").await.status, 200);
        scene.assert_charged(2, 0).await;
        let run = scene.gate.show_run().await;
        assert_eq!((&run["requests"], &run["refusals"]["unavailable"]), (&4.into(), &2.into()));
    })
    .await;
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn service_does_not_resume_while_the_disk_is_full_and_no_record_waits() {
    on_small_disk(async |scene| {
        let admin = scene.gate.admin().await;
        fill(scene);
        assert_eq!(admin.post("/v1/runs", serde_json::json!({})).await.status, 503);

        // The store is tried again four times a second.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;

        assert_eq!(admin.get("/readyz").await.status, 503);
        scene.gate.agent.send(get("https://api.test/")).await.assert_refused(503, "unavailable");
        make_room(scene).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_crash_on_a_full_disk_loses_no_reservation() {
    on_small_disk(async |scene| {
        let open = scene.stream(&scene.gate.agent, Http::One, "wait").await;
        fill(scene);
        scene.provider.cue.send_replace(true);
        drain(open).await.unwrap();

        scene.gate.server.process.signal(Signal::KILL);
        scene.gate.server.process.finish().await;
        scene.gate.cli(&["serve"]).await.assert_failure(&["disk is full"]);
        std::fs::remove_file(scene.gate.path("state/filler")).unwrap();

        scene.gate.server = scene.gate.serve().await;
        scene.other = scene.other.via(&scene.gate.server);
        scene.assert_the_other_run_works().await;
        scene.assert_charged(1, 1).await;
    })
    .await;
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn an_agent_that_keeps_trying_cannot_pile_up_records_in_memory() {
    on_small_disk(async |scene| {
        fill(scene);
        let agent = &scene.gate.agent;
        agent.send(Api::Chat.hello(agent)).await.assert_refused(503, "unavailable");
        let mut connection = agent.open("api.test:443", Http::One).await;
        for _ in 0..25_000 {
            connection.send(get("https://api.test/")).await.assert_refused(503, "unavailable");
        }

        make_room(scene).await;

        let recorded = scene.gate.show_run().await["refusals"]["unavailable"].as_u64().unwrap();
        assert!((20_000..20_100).contains(&recorded), "{recorded} were kept");
        scene.gate.server.process.stderr.wait_for("refusals were not recorded").await;
        scene.gate.assert_audit_verifies().await;
    })
    .await;
}
