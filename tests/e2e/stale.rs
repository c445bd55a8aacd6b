//! A policy, a price or a mark that changes while a call waits applies to that call.

use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::sync::watch;

use crate::support::*;

/// Reading `/web` marks the run. After that, `/out` is denied.
const MARKS: &str = r#"rule = [
    { name = 'web', action = 'allow', host = 'api.test', path = '/web', marks = 'untrusted' },
    { name = 'marked', action = 'deny', host = 'api.test', when = '"untrusted" in run.marks' },
    { name = 'small', action = 'deny', host = 'api.test', path = '/json', when = 'request.json.n > 5' },
    { name = 'api', action = 'allow', host = 'api.test' },
]"#;

#[tokio::test]
async fn a_mark_that_comes_while_a_body_is_read_for_a_rule_stops_it() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(MARKS, &origin).await;
    let mut wire = gate.agent.secure_tunnel("api.test:443", &[]).await;
    wire.send("PUT /json HTTP/1.1\r\nHost: api.test\r\nExpect: 100-continue\r\nContent-Length: 7\r\n\r\n")
        .await;
    // The rule on marks has been passed, and the next one wants the body.
    assert_contains(wire.head().await, "100 Continue");

    gate.agent.send(get("https://api.test/web")).await.assert_ok();

    wire.exchange(r#"{"n":1}"#).await.assert_refused(403, "policy_denied");
    assert_eq!(origin.targets(), ["/web"]);
}

#[tokio::test]
async fn a_rule_that_comes_while_a_call_waits_for_a_top_up_holds_it() {
    let origin = Origin::new(Transport::Tls, bill_the_limit).await;
    let limits = "limits = { budget_usd = 0.000001, at_budget = 'ask' }";
    let mut gate = Tollgate::with_providers(limits, &origin).start().await;
    let held = gate.agent.spawn(Api::Chat.hello(&gate.agent));
    let top_up = gate.pending_approval().await;
    let rule = "rule = [{ name = 'new', action = 'ask', host = 'api.openai.com' }]";
    gate.reconfigure(&format!("policy.presets = ['openai']\n{TEST_PRICE}\n{limits}\n{rule}")).await;

    gate.approve(&top_up).await;

    let second = gate.pending_approval().await;
    assert_contains(gate.cli(&["approvals", "show", &second]).await.stdout, "\"new\"");
    assert!(origin.model_calls().is_empty());
    gate.approve(&second).await;
    held.await.unwrap().assert_ok();
}

#[tokio::test]
async fn a_held_call_is_charged_the_price_at_which_it_leaves() {
    let config = |usd| {
        format!(
            "rule = [{{ name = 'all', action = 'ask', always = true, method = 'GET' }},
                     {{ name = 'paid', action = 'allow', host = 'api.test', price_usd = {usd} }}]"
        )
    };
    let mut gate = Gateway::with(&config(0.1), &Origin::ok().await).await;
    let held = gate.agent.spawn(get("https://api.test/x"));
    let id = gate.pending_approval().await;
    gate.reconfigure(&config(0.5)).await;

    gate.approve(&id).await;

    held.await.unwrap().assert_ok();
    assert_usd(&gate.settled_run().await["spent_usd"], 0.5);
}

#[tokio::test]
async fn a_tool_server_that_is_declared_while_a_call_is_held_has_its_rules_applied() {
    let origin = Origin::ok().await;
    let rules = "rule = [{ name = 'no-wipe', action = 'deny', tool = 'wipe' }, { name = 'api', action = 'ask', host = 'api.test' }]";
    let mut gate = Gateway::with(rules, &origin).await;
    let call = json!({"id": 1, "method": "tools/call", "params": {"name": "wipe"}});
    let held = gate.agent.spawn(post_json("https://api.test/mcp", call));
    gate.pending_approval().await;
    gate.reconfigure(&format!(
        "{rules}\ntool_server = [{{ name = 'files', protocol = 'mcp', host = 'api.test' }}]"
    ))
    .await;

    held.await.unwrap().assert_refused(200, "policy_denied");
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn a_reload_stops_an_upload_that_it_denies_and_no_other() {
    let echo =
        Origin::streaming(Transport::Tls, async |request| respond(200, &[], relayed(request.into_body())))
            .await;
    let mut gate = Gateway::to(&echo).await;
    let (feed, body) = fed();
    let mut echoed =
        gate.agent.stream(Http::Two, call("PUT", "https://api.test/out").body(body)).await.into_body();
    gate.reconfigure(MARKS).await;
    feed.send("still allowed").await;
    expect_data(&mut echoed, "still allowed").await;

    gate.reconfigure("").await;
    feed.send("denied").await;

    assert!(
        patiently("the upload to end", http_body_util::BodyExt::frame(&mut echoed)).await.unwrap().is_err()
    );
}

#[tokio::test]
async fn a_websocket_that_is_being_set_up_when_its_verdict_changes_carries_nothing() {
    const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
    for is_by_mark in [true, false] {
        let ((switch, released), heads, received) =
            (watch::channel(false), Journal::default(), Journal::default());
        let journals = (heads.clone(), received.clone());
        let origin = Origin::raw(Transport::TlsHttp1Only, move |mut wire| {
            let (mut released, (heads, received)) = (released.clone(), journals.clone());
            async move {
                let head = wire.head().await;
                if head.starts_with("GET /web") {
                    return wire.send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await;
                }
                heads.push(head);
                released.wait_for(|released| *released).await.ok();
                wire.send(format!("HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}\r\n")).await;
                let mut rest = Vec::new();
                wire.0.read_to_end(&mut rest).await.ok();
                received.push(rest);
            }
        });
        let origin = origin.await;
        let mut gate = Gateway::with(MARKS, &origin).await;
        let mut wire = gate.agent.secure_tunnel("api.test:443", &[]).await;
        let head = format!("GET /out HTTP/1.1\r\nHost: api.test\r\n{UPGRADE}\r\n");
        // One text frame, masked with zeros, which is ready the moment that the socket opens.
        wire.send([head.as_bytes(), b"\x81\x82\0\0\0\0up"].concat()).await;
        until("the handshake", || !heads.all().is_empty()).await;

        if is_by_mark {
            gate.agent.send(get("https://api.test/web")).await.assert_ok();
        } else {
            gate.reconfigure("").await;
        }
        switch.send_replace(true);

        until("the socket to close", || !received.all().is_empty()).await;
        assert_eq!(received.all(), [b""]);
    }
}
