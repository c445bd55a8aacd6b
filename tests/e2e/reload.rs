//! Changing the policy under a running server.

use crate::support::*;

#[tokio::test]
async fn a_changed_file_reaches_connections_that_are_already_open() {
    for http in BOTH_VERSIONS {
        let origin = Origin::ok().await;
        let mut gate = Gateway::to(&origin).await;
        let mut connection = gate.agent.open("api.test:443", http).await;
        connection.send(get("https://api.test/before")).await.assert_ok();

        gate.reconfigure("").await;
        connection.send(get("https://api.test/during")).await.assert_refused(403, "policy_denied");
        gate.reconfigure(ALLOW_API).await;
        connection.send(get("https://api.test/after")).await.assert_ok();

        assert_eq!(origin.targets(), ["/before", "/after"]);
    }
}

#[tokio::test]
async fn a_reload_closes_an_unintercepted_tunnel_that_is_no_longer_allowed() {
    let config = "rule = [{ name = 'pinned', action = 'allow', host = 'api.test', intercept = false }]";
    let mut gate = Gateway::with(config, &Origin::ok().await).await;
    let pinning = Agent { trust: Trust::pem(&origin_ca()), ..gate.agent.clone() };
    let mut wire = pinning.secure_tunnel("api.test:443", &[]).await;
    wire.exchange("GET / HTTP/1.1\r\nHost: api.test\r\n\r\n").await.assert_ok();

    gate.reconfigure("").await;

    assert_eq!(wire.rest().await, b"");
}

#[tokio::test]
async fn sighup_reloads_and_does_not_end_the_server() {
    let mut gate = Gateway::to(&Origin::ok().await).await;

    gate.server.process.signal(Signal::HUP);

    gate.server.process.stderr.wait_for("policy reloaded").await;
    gate.agent.send(get("https://api.test/")).await.assert_ok();
}

#[tokio::test]
async fn a_bad_or_missing_file_keeps_the_old_policy_until_a_good_one_comes() {
    let mut gate = Gateway::to(&Origin::ok().await).await;

    gate.tollgate.configure("policy.defualt = 'deny'");
    gate.server.process.stderr.wait_for("keeping the old policy").await;
    gate.agent.send(get("https://api.test/")).await.assert_ok();
    assert_contains(gate.server.process.stderr.text(), "defualt");

    std::fs::remove_file(gate.path("tollgate.toml")).unwrap();
    gate.server.process.signal(Signal::HUP);
    gate.server.process.stderr.wait_for("keeping the old policy").await;
    gate.agent.send(get("https://api.test/")).await.assert_ok();

    gate.reconfigure("").await;
    gate.agent.send(get("https://api.test/")).await.assert_refused(403, "policy_denied");
}
