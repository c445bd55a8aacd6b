//! Running a gateway: metrics, logs, draining, rotating the CA, and exporting and trimming the audit log.

mod archive;
mod edges;
mod rotation;
mod watching;

use crate::support::*;

#[tokio::test]
async fn sigterm_fails_readiness_and_lets_a_stream_finish() {
    let (switch, released) = tokio::sync::watch::channel(false);
    let origin = Origin::new(Transport::Tls, move |_| {
        let mut released = released.clone();
        let body = scripted(async move |feed| {
            feed.send("first").await;
            released.wait_for(|released| *released).await.ok();
            feed.send("last").await;
        });
        std::future::ready(respond(200, &[], body))
    });
    let mut gate = Gateway::to(&origin.await).await;
    let admin = gate.admin().await;
    let stream = gate.agent.stream(Http::Two, get("https://api.test/")).await;

    gate.server.process.signal(Signal::TERM);

    eventually("/readyz to fail", async || (admin.get("/readyz").await.status == 503).then_some(())).await;
    admin.get("/healthz").await.assert_ok();
    switch.send_replace(true);
    assert_eq!(Reply::collect(stream).await.text(), "firstlast");
    gate.server.process.finish().await.assert_success();
    assert_eq!(gate.audited_requests(1).await[0]["status"], 200);
}

#[tokio::test]
async fn a_new_ca_is_trusted_before_it_signs_and_the_old_one_retires() {
    let gate = Gateway::to(&Origin::ok().await).await;
    let certificates = async || gate.cli(&["ca"]).await.stdout.matches("BEGIN CERTIFICATE").count();
    let is_trusted_by = async |agent: &Agent| {
        agent.trust.handshake(agent.tunnel("api.test:443").await, "api.test", &[]).await.is_ok()
    };
    assert!(is_trusted_by(&gate.agent).await);

    let rotation = gate.json(&["ca", "rotate"]).await;

    assert_eq!((&rotation["runs_affected"], certificates().await), (&serde_json::json!([]), 2));
    let (_, during) = gate.create_run(&gate.server, &[]).await;
    assert!(is_trusted_by(&gate.agent).await && is_trusted_by(&during).await);

    let hurried = gate.cli(&["ca", "rotate", "--overlap", "1s"]).await.assert_success();

    assert_contains(hurried.stdout, &gate.run);
    let (_, during) = gate.create_run(&gate.server, &[]).await;
    eventually("the old CA to retire", async || (!is_trusted_by(&gate.agent).await).then_some(())).await;
    during.send(get("https://api.test/")).await.assert_ok();
    assert_eq!(certificates().await, 1);
    assert_eq!(gate.audit().await.iter().filter(|record| record["kind"] == "ca_rotated").count(), 2);
}
