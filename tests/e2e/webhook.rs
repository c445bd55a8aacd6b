//! Signed events about approvals.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::support::*;

const KEY: &[u8] = b"thirty-two bytes for the webhook";

fn with_webhook(receiver: &Origin) -> Tollgate {
    let webhook = "approvals.webhook = { url = 'https://hooks.test/in?private', secret = { env = 'HOOK' } }
        admin.public_url = 'https://gate.test'";
    Tollgate::new(&ASK_TO_DELETE.replace("approvals.unattended = 'wait'", webhook))
        .route("hooks.test:443", receiver)
        .env("HOOK", &format!("whsec_{}", BASE64_STANDARD.encode(KEY)))
}

fn assert_signed(event: &Seen) {
    let (id, at) = (event.header("webhook-id").unwrap(), event.header("webhook-timestamp").unwrap());
    let signature = BASE64_STANDARD.encode(hmac_sha256(KEY, &format!("{id}.{at}.{}", event.text())));
    assert_eq!(event.header("webhook-signature").unwrap(), format!("v1,{signature}"));
    assert!(std::time::UNIX_EPOCH.elapsed().unwrap().as_secs().abs_diff(at.parse().unwrap()) < 300);
}

#[tokio::test]
async fn a_run_is_attended_and_each_event_is_signed_and_sent_once_before_it_exits() {
    let receiver = Origin::ok().await;
    let tollgate = with_webhook(&receiver);
    let _beside_it = tollgate.serve().await;
    let mut run = tollgate.run(&[], "env; request DELETE http://api.test/doc private-body");
    let id = tollgate.pending_approval().await;

    tollgate.cli(&["approvals", "deny", &id, "--reason", "no"]).await.assert_success();

    assert_lacks(format!("{:?}", run.finish().await), &BASE64_STANDARD.encode(KEY));
    until("both events", || receiver.requests().len() >= 2).await;
    let [asked, decided] = &receiver.requests()[..] else { panic!("{:?}", receiver.requests()) };
    for (event, kind, state) in
        [(asked, "approval.asked", "pending"), (decided, "approval.decided", "denied")]
    {
        assert_signed(event);
        let body = event.json();
        assert!(body["type"] == kind && body["data"]["state"] == state && body["data"]["id"] == id, "{body}");
        assert_eq!(body["data"]["url"], format!("https://gate.test/approvals/{id}"));
        assert_lacks(event.text(), "private-body");
    }
    assert_eq!(
        (&*asked.target, &decided.json()["data"]["decision"]["reason"]),
        ("/in?private", &"no".into())
    );
}

#[tokio::test]
async fn an_event_is_retried_under_one_id_in_order_and_across_a_restart() {
    let (is_up, taken) = (Arc::new(AtomicBool::new(false)), Journal::default());
    let (switch, journal) = (is_up.clone(), taken.clone());
    let receiver = Origin::new(Transport::Tls, move |seen| {
        let status = switch.load(Ordering::SeqCst).then(|| journal.push(seen)).map_or(503, |()| 204);
        std::future::ready(respond(status, &[], full("")))
    })
    .await;
    let mut gate = with_webhook(&receiver).start().await;
    let held = gate.agent.spawn(call("DELETE", "https://api.test/"));
    gate.server.process.stderr.wait_for("status 503; trying again in 1s").await;
    gate.cli(&["approvals", "deny", &gate.pending_approval().await]).await.assert_success();
    held.await.unwrap();
    assert_lacks(gate.server.process.stderr.text(), "private");

    gate.restart(Signal::TERM).await;
    is_up.store(true, Ordering::SeqCst);

    until("both events", || taken.all().len() == 2).await;
    let (first, taken) = (receiver.requests().remove(0), taken.all());
    assert_eq!(
        taken.iter().map(|event| event.json()["type"].clone()).collect::<Vec<_>>(),
        ["approval.asked", "approval.decided"]
    );
    assert_eq!((first.header("webhook-id"), first.text()), (taken[0].header("webhook-id"), taken[0].text()));
    assert_ne!(taken[0].header("webhook-id"), taken[1].header("webhook-id"));
    taken.iter().for_each(assert_signed);
}

#[tokio::test]
async fn a_receiver_can_ask_for_a_longer_wait() {
    let receiver =
        Origin::new(Transport::Tls, async |_| respond(429, &[("retry-after", "120")], full(""))).await;
    let mut gate = with_webhook(&receiver).start().await;

    let _held = gate.agent.spawn(call("DELETE", "https://api.test/"));

    assert_eq!(gate.server.process.stderr.wait_for("status 429; trying again in").await, "2m");
}

#[tokio::test]
async fn a_secret_in_the_wrong_form_is_refused_at_start() {
    let tollgate = with_webhook(&Origin::ok().await).env("HOOK", "hunter2");

    assert_lacks(tollgate.cli(&["serve"]).await.assert_failure(&["whsec_"]).stderr, "hunter2");
}
