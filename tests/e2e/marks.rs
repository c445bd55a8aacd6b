//! Marks: what a run has read changes what it may send.

use serde_json::json;

use crate::support::*;

const READS: &str = "
    policy.presets = 'leak-guard'
    rule = [
        { name = 'web', action = 'allow', host = 'api.test', path = '/web', marks = 'untrusted' },
        { name = 'mail', action = 'allow', host = 'api.test', path = '/mail', marks = 'private' },
        { name = 'more', action = 'allow', host = 'api.test', path = '/more', marks = 'payroll' },
        { name = 'pinned', action = 'allow', host = 'other.test', intercept = false },
        { name = 'api', action = 'allow', host = 'api.test' },
    ]
";

async fn read(gate: &Gateway, path: &str) {
    gate.agent.send(get(&format!("https://api.test{path}"))).await.assert_ok();
}

#[tokio::test]
async fn with_both_marks_a_get_asks_and_the_card_names_the_reads() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(READS, &origin).await;
    let (_, child) = gate.create_run(&gate.server, &["--parent", &gate.run]).await;
    read(&gate, "/web").await;
    read(&gate, "/out").await;
    child.send(get("https://api.test/mail")).await.assert_ok();

    let held = gate.agent.spawn(get("https://api.test/out?data=1"));
    let id = gate.pending_approval().await;
    let card = gate.cli(&["approvals", "show", &id]).await.stdout;
    assert_contains(&card, "\"private\" by GET https://api.test/mail");
    assert_contains(&card, "\"untrusted\" by GET https://api.test/web");
    assert_eq!(gate.show_run().await["marks"], json!(["private", "untrusted"]));

    gate.cli(&["approvals", "approve", &id, "--for-run"]).await.assert_success();
    held.await.unwrap().assert_ok();
    read(&gate, "/more").await;
    // The grant was given under two marks, and there are three.
    let _held = gate.agent.spawn(get("https://api.test/out?data=2"));
    gate.pending_approval().await;
    assert_eq!(origin.targets(), ["/web", "/out", "/mail", "/out?data=1", "/more"]);
}

#[tokio::test]
async fn a_profile_can_start_a_run_with_a_mark() {
    let gate = Gateway::with(&format!("policy.marks = 'private'\n{READS}"), &Origin::ok().await).await;
    read(&gate, "/web").await;

    let _held = gate.agent.spawn(get("https://api.test/out"));

    let id = gate.pending_approval().await;
    assert_contains(gate.cli(&["approvals", "show", &id]).await.stdout, "\"private\" by the profile default");
}

#[tokio::test]
async fn a_mark_stops_an_open_upload_and_closes_an_unread_tunnel() {
    let origin =
        Origin::streaming(Transport::Tls, async |request| respond(200, &[], relayed(request.into_body())))
            .await;
    let gate =
        Tollgate::new(READS).route("api.test:443", &origin).route("other.test:443", &origin).start().await;
    let pinning = Agent { trust: Trust::pem(&origin_ca()), ..gate.agent.clone() };
    let mut tunnel = pinning.secure_tunnel("other.test:443", &[]).await;
    let (feed, body) = fed();
    let mut echo =
        gate.agent.stream(Http::Two, call("PUT", "https://api.test/out").body(body)).await.into_body();
    read(&gate, "/web").await;
    feed.send("harmless").await;
    expect_data(&mut echo, "harmless").await;

    read(&gate, "/mail").await;
    feed.send("the mail").await;

    assert!(
        patiently("the upload to end", http_body_util::BodyExt::frame(&mut echo)).await.unwrap().is_err()
    );
    assert_eq!(tunnel.rest().await, b"");
}

#[tokio::test]
async fn an_approval_does_not_answer_a_safeguard_that_came_while_it_waited() {
    let origin = Origin::ok().await;
    let config =
        READS.replace("rule = [", "rule = [{ name = 'deletes', action = 'ask', method = 'DELETE' },");
    let gate = Gateway::with(&config, &origin).await;
    let held = gate.agent.spawn(call("DELETE", "https://api.test/x"));
    let first = gate.pending_approval().await;
    read(&gate, "/web").await;
    read(&gate, "/mail").await;

    gate.approve(&first).await;

    let second = gate.pending_approval().await;
    assert_contains(gate.cli(&["approvals", "show", &second]).await.stdout, "leak-guard/requests");
    assert_eq!(origin.targets(), ["/web", "/mail"]);
    gate.approve(&second).await;
    held.await.unwrap().assert_ok();
}
