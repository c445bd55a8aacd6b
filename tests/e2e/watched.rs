//! What happens to a call after its last confirmation, and to whatever stays open.

use std::convert::Infallible;

use futures_util::{SinkExt, StreamExt};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;

use crate::support::*;

const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
/// A text message, masked with zeros.
const FRAME: &[u8] = b"\x81\x82\0\0\0\0up";
const EMPTY_REPLY: &str = "HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n";
const PAID: &str = "{ name = 'paid', action = 'allow', host = 'api.test', path = '/paid', price_usd = 0.1 }";
const UNTIL_SPENT: &str =
    "{ name = 'spent', action = 'deny', host = 'api.test', when = 'run.spent_usd > 0.05' },
    { name = 'api', action = 'allow', host = 'api.test' }";

/// Echoes the bytes of a WebSocket, and answers one other request on each connection.
async fn echo() -> Origin {
    Origin::raw(Transport::TlsHttp1Only, async |mut wire: Wire| {
        if !wire.head().await.starts_with("GET /socket") {
            return wire.send("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 0\r\n\r\n").await;
        }
        wire.send(format!("HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}\r\n")).await;
        let mut frame = [0; FRAME.len()];
        while wire.0.read_exact(&mut frame).await.is_ok() {
            wire.send(frame).await;
        }
    })
    .await
}

async fn request_socket(gate: &Gateway) -> Wire {
    let mut wire = gate.agent.secure_tunnel("api.test:443", &[]).await;
    wire.send(format!("GET /socket HTTP/1.1\r\nHost: api.test\r\n{UPGRADE}\r\n")).await;
    wire
}

async fn assert_opens(wire: &mut Wire) {
    assert_contains(wire.head().await, "101");
    assert!(carries(wire).await);
}

async fn carries(wire: &mut Wire) -> bool {
    wire.0.write_all(FRAME).await.ok();
    wire.0.flush().await.ok();
    patiently("the echo or the end", wire.0.read_exact(&mut [0; FRAME.len()])).await.is_ok()
}

#[tokio::test]
async fn a_request_does_not_queue_behind_a_servers_limit_on_streams() {
    let origin = Origin::raw(Transport::Tls, async |wire: Wire| {
        let service = service_fn(async |request: http::Request<hyper::body::Incoming>| {
            let is_slow = request.uri().path() == "/slow";
            let body = if is_slow { scripted(Feed::stall) } else { full("ok") };
            Ok::<_, Infallible>(respond(200, &[], body))
        });
        let mut server = http2::Builder::new(TokioExecutor::new());
        let serving = server.max_concurrent_streams(1).serve_connection(TokioIo::new(wire.0), service);
        serving.await.ok();
    })
    .await;
    let gate = Gateway::to(&origin).await;
    let _slow = gate.agent.stream(Http::Two, get("https://api.test/slow")).await;

    gate.agent.send_over(Http::Two, call("DELETE", "https://api.test/x")).await.assert_ok();

    assert_eq!(origin.connections(), 2);
}

#[tokio::test]
async fn a_websocket_is_judged_under_its_own_marks() {
    let config = "policy = { presets = ['leak-guard'], marks = 'private' }
        rule = [{ name = 'web', action = 'allow', host = 'api.test', marks = 'untrusted' }]";
    let origin = echo().await;
    let gate = Gateway::with(config, &origin).await;

    let mut wire = request_socket(&gate).await;

    let id = gate.pending_approval().await;
    assert_contains(gate.cli(&["approvals", "show", &id]).await.stdout, "untrusted");
    assert_eq!(origin.connections(), 0);
    gate.approve(&id).await;
    assert_opens(&mut wire).await;
}

#[tokio::test]
async fn a_models_websocket_is_not_stopped_by_its_own_marks() {
    use crate::budget::socket::{connect, create};
    let rules = r#"rule = [
        { name = 'opening', action = 'deny', host = 'api.openai.com', method = 'GET', when = '"seen" in run.marks' },
        { name = 'model', action = 'allow', host = 'api.openai.com', marks = 'seen' },
    ]"#;
    let (_gate, mut agent, mut server) = connect(rules).await;

    agent.tell(&mut server, create(json!({}))).await;
}

#[tokio::test]
async fn an_approval_of_a_websocket_does_not_answer_another_rule_of_the_same_name() {
    let ask = "{ action = 'ask', host = 'api.test' }";
    let mut gate = Gateway::with(&format!("rule = [{ask}]"), &echo().await).await;
    let mut wire = request_socket(&gate).await;
    gate.approve(&gate.pending_approval().await).await;
    assert_opens(&mut wire).await;
    gate.reconfigure(&format!("rule = [{ask}, {{ action = 'deny', host = 'other.test' }}]")).await;
    assert!(carries(&mut wire).await);

    gate.reconfigure(&format!("rule = [{{ action = 'ask', host = 'api.test', path = '/socket' }}, {ask}]"))
        .await;

    assert!(!carries(&mut wire).await);
}

#[tokio::test]
async fn a_reload_that_gives_a_websockets_rule_a_mark_marks_the_run() {
    let mut gate = Gateway::to(&echo().await).await;
    let mut wire = request_socket(&gate).await;
    assert_opens(&mut wire).await;

    gate.reconfigure(
        r#"rule = [
            { name = 'web', action = 'allow', host = 'api.test', path = '/socket', marks = 'untrusted' },
            { name = 'clean', action = 'allow', host = 'api.test', when = '!("untrusted" in run.marks)' },
        ]"#,
    )
    .await;

    assert!(carries(&mut wire).await);
    gate.agent.send(get("https://api.test/out")).await.assert_refused(403, "policy_denied");
}

#[tokio::test]
async fn spend_that_changes_its_verdict_closes_a_websocket() {
    let gate = Gateway::with(&format!("rule = [{PAID}, {UNTIL_SPENT}]"), &echo().await).await;
    let mut wire = request_socket(&gate).await;
    assert_opens(&mut wire).await;

    gate.agent.send(get("https://api.test/paid")).await.assert_ok();
    gate.settled_run().await;

    assert!(!carries(&mut wire).await);
}

#[tokio::test]
async fn spend_during_a_lost_connection_stops_the_second_attempt() {
    let ((switch, released), heads) = (watch::channel(false), Journal::<String>::default());
    let journal = heads.clone();
    let origin = Origin::raw(Transport::TlsHttp1Only, move |mut wire| {
        let (mut released, heads) = (released.clone(), journal.clone());
        async move {
            let first = wire.head().await;
            heads.push(first.clone());
            wire.send(EMPTY_REPLY).await;
            if first.starts_with("GET /warm") {
                heads.push(wire.head().await);
                released.wait_for(|released| *released).await.ok();
            }
        }
    });
    let gate = Gateway::with(&format!("rule = [{PAID}, {UNTIL_SPENT}]"), &origin.await).await;
    gate.agent.send(get("https://api.test/warm")).await.assert_ok();
    gate.audited_requests(1).await;
    let lost = gate.agent.spawn(get("https://api.test/out"));
    until("the first attempt", || heads.all().len() == 2).await;
    gate.agent.send(get("https://api.test/paid")).await.assert_ok();
    gate.settled_run().await;

    switch.send_replace(true);

    lost.await.unwrap().assert_refused(502, "upstream_failed");
    assert_eq!(heads.all().iter().filter(|head| head.starts_with("GET /out")).count(), 1);
}

#[tokio::test]
async fn an_upload_is_cut_when_a_tool_server_is_declared_for_it() {
    let echo =
        Origin::streaming(Transport::Tls, async |request| respond(200, &[], relayed(request.into_body())))
            .await;
    let config = |path: &str| {
        format!(
            "{ALLOW_API}\ntool_server = [{{ name = 'box', host = 'api.test', path = '{path}', tool.json = '/name' }}]"
        )
    };
    let mut gate = Gateway::to(&echo).await;
    let (feed, body) = fed();
    let mut echoed =
        gate.agent.stream(Http::Two, call("PUT", "https://api.test/exec").body(body)).await.into_body();
    gate.reconfigure(&config("/other")).await;
    feed.send("{").await;
    expect_data(&mut echoed, "{").await;

    gate.reconfigure(&config("/exec")).await;
    feed.send(r#""name":"wipe"}"#).await;

    let next = patiently("the upload to end", http_body_util::BodyExt::frame(&mut echoed)).await;
    assert!(next.unwrap().is_err());
}

#[tokio::test]
async fn a_top_up_leaves_the_calls_own_approval_in_its_record() {
    let origin = Origin::new(Transport::Tls, bill_the_limit).await;
    let config = "limits = { budget_usd = 0.000001, at_budget = 'ask' }
        rule = [{ name = 'model', action = 'ask', host = 'api.openai.com' }]";
    let gate = Tollgate::with_providers(config, &origin).start().await;
    let held = gate.agent.spawn(Api::Chat.hello(&gate.agent));
    let own = gate.pending_approval().await;
    gate.approve(&own).await;

    gate.approve(&gate.pending_approval().await).await;

    held.await.unwrap().assert_ok();
    gate.settled_run().await;
    let records = gate.audit().await;
    let closing = records.iter().rfind(|record| record["kind"] == "request" && record["rule"] == "model");
    assert_eq!(closing.unwrap()["approval"], own.as_str());
}

#[tokio::test]
async fn an_approval_of_a_websocket_ends_with_a_mark_that_it_did_not_show() {
    let rules = r#"rule = [
        { name = 'a', action = 'allow', host = 'api.test', path = '/a', marks = 'a' },
        { name = 'b', action = 'allow', host = 'api.test', path = '/b', marks = 'b' },
        { name = 'marked', action = 'ask', host = 'api.test', when = '"a" in run.marks' },
    ]"#;
    let gate = Gateway::with(rules, &echo().await).await;
    gate.agent.send(get("https://api.test/a")).await.assert_ok();
    let mut wire = request_socket(&gate).await;
    gate.approve(&gate.pending_approval().await).await;
    assert_opens(&mut wire).await;

    gate.agent.send(get("https://api.test/b")).await.assert_ok();

    assert!(!carries(&mut wire).await);
}

#[tokio::test]
async fn a_higher_price_closes_a_websocket() {
    let rule = |usd| format!("rule = [{{ action = 'allow', host = 'api.test', price_usd = {usd} }}]");
    let mut gate = Gateway::with(&rule(0.2), &echo().await).await;
    let mut wire = request_socket(&gate).await;
    assert_opens(&mut wire).await;
    gate.reconfigure(&rule(0.1)).await;
    assert!(carries(&mut wire).await);

    gate.reconfigure(&rule(0.3)).await;

    assert!(!carries(&mut wire).await);
}

#[tokio::test]
async fn a_models_websocket_is_metered_whatever_flat_price_its_rule_has_and_ends_with_its_meter() {
    use crate::budget::socket::create;
    let (sender, mut accepted) = tokio::sync::mpsc::unbounded_channel();
    let origin = Origin::raw(Transport::TlsHttp1Only, move |wire| {
        let sender = sender.clone();
        async move { drop(sender.send(tokio_tungstenite::accept_async(wire.0).await.unwrap())) }
    });
    let origin = origin.await;
    let config = |meter: &str| {
        format!(
            "{TEST_PRICE}\n{meter}\nrule = [{{ action = 'allow', host = 'api.test', price_usd = 0.0001 }}]"
        )
    };
    let meter =
        |model| format!("meter = [{{ host = 'api.test', api = 'openai', models = {{ a = '{model}' }} }}]");
    for (before, after) in [(String::new(), meter("test-model")), (meter("test-model"), meter("gpt-4o"))] {
        let mut gate = Gateway::with(&config(&before), &origin).await;
        let wire = gate.agent.secure_tunnel("api.test:443", &["http/1.1"]).await;
        let (mut agent, _) =
            tokio_tungstenite::client_async("wss://api.test/v1/responses", wire.0).await.unwrap();
        let mut server = accepted.recv().await.unwrap();

        agent.send(create(json!({})).to_string().into()).await.unwrap();
        patiently("the call", server.next()).await.unwrap().unwrap();
        assert!(gate.show_run().await["reserved_usd"].as_f64().unwrap() > 0.1);

        gate.reconfigure(&config(&after)).await;
        assert!(!patiently("the end", agent.next()).await.is_some_and(|it| it.is_ok_and(|it| it.is_text())));
    }
}
