//! Bodies flow as they come, in both directions, and a broken one is seen to be broken.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{SinkExt, StreamExt};
use http::HeaderMap;
use tokio::sync::Notify;
use tokio::time::sleep;
use tokio_tungstenite::tungstenite::Message;

use crate::support::*;

const MEGABYTE: usize = 1 << 20;
const EVENT_STREAM: [(&str, &str); 1] = [("content-type", "text/event-stream")];

/// A body of `count` megabytes that counts how many have been taken from it.
fn megabytes(count: usize, taken: Arc<AtomicUsize>) -> Body {
    scripted(async move |feed| {
        let block = Bytes::from(vec![7; MEGABYTE]);
        while taken.fetch_add(1, Ordering::SeqCst) < count && feed.send(block.clone()).await {}
    })
}

/// Waits until `counter` has started and then stands still, and returns where.
async fn plateau(counter: &AtomicUsize) -> usize {
    eventually("the sender to be held back", async || {
        let before = counter.load(Ordering::SeqCst);
        sleep(Duration::from_millis(400)).await;
        (before > 0 && before == counter.load(Ordering::SeqCst)).then_some(before)
    })
    .await
}

/// An origin that sends one event, and then does whatever `then` does.
async fn one_event_then<F>(then: impl Fn(Feed) -> F + Clone + Send + Sync + 'static) -> Origin
where
    F: Future<Output = ()> + Send + 'static,
{
    Origin::new(Transport::Tls, move |_| {
        let then = then.clone();
        let body = scripted(async move |feed| {
            feed.send("data: 1\n\n").await;
            then(feed).await;
        });
        async { respond(200, &EVENT_STREAM, body) }
    })
    .await
}

async fn read_one_event(gate: &Gateway, http: Http) -> hyper::body::Incoming {
    let mut body = gate.agent.stream(http, get("https://api.test/events")).await.into_body();
    expect_data(&mut body, "data: 1\n\n").await;
    body
}

#[tokio::test]
async fn each_event_arrives_before_the_next_is_sent() {
    let received = Arc::new(Notify::new());
    let cue = received.clone();
    let origin = one_event_then(move |feed| {
        let cue = cue.clone();
        async move {
            cue.notified().await;
            feed.send("data: 2\n\n").await;
        }
    })
    .await;
    let gate = Gateway::to(&origin).await;
    for http in BOTH_VERSIONS {
        let mut body = read_one_event(&gate, http).await;
        received.notify_one();
        expect_data(&mut body, "data: 2\n\n").await;
        assert_eq!(drain(body).await.unwrap(), 0);
    }
}

#[tokio::test]
async fn a_reply_can_be_read_while_the_request_is_still_being_sent() {
    let origin =
        Origin::streaming(Transport::Tls, async |request| respond(200, &[], relayed(request.into_body())))
            .await;
    let gate = Gateway::to(&origin).await;
    for http in BOTH_VERSIONS {
        let (feed, upload) = fed();
        feed.send("one").await;
        let request = call("POST", "https://api.test/git-upload-pack").body(upload);
        let mut echo = gate.agent.stream(http, request).await.into_body();
        expect_data(&mut echo, "one").await;
        feed.send("two").await;
        expect_data(&mut echo, "two").await;
        drop(feed);
        assert_eq!(drain(echo).await.unwrap(), 0);
    }
}

#[tokio::test]
async fn a_large_download_is_not_capped_and_goes_at_the_readers_pace() {
    let taken = Arc::new(AtomicUsize::new(0));
    let counter = taken.clone();
    let origin = Origin::new(Transport::Tls, move |_| {
        std::future::ready(respond(200, &[], megabytes(128, counter.clone())))
    })
    .await;
    let gate = Gateway::to(&origin).await;

    let response = gate.agent.stream(Http::One, get("https://api.test/pack")).await;

    assert!(plateau(&taken).await < 100, "the reply was buffered");
    assert_eq!(drain(response.into_body()).await.unwrap(), 128 * MEGABYTE);
}

#[tokio::test]
async fn a_large_upload_is_not_capped_and_goes_at_the_servers_pace() {
    let (taken, start_reading) = (Arc::new(AtomicUsize::new(0)), Arc::new(Notify::new()));
    let cue = start_reading.clone();
    let origin = Origin::streaming(Transport::Tls, move |request| {
        let cue = cue.clone();
        async move {
            cue.notified().await;
            ok(drain(request.into_body()).await.unwrap().to_string())
        }
    })
    .await;
    let gate = Gateway::to(&origin).await;

    let upload = gate.agent.spawn(call("PUT", "https://api.test/pack").body(megabytes(128, taken.clone())));

    assert!(plateau(&taken).await < 100, "the request was buffered");
    start_reading.notify_one();
    assert_eq!(upload.await.unwrap().text(), (128 * MEGABYTE).to_string());
}

#[tokio::test]
async fn a_stream_may_outlast_the_idle_limit_while_it_keeps_moving() {
    let origin = one_event_then(async |feed| {
        for _ in 0..30 {
            sleep(Duration::from_millis(100)).await;
            feed.send(".").await;
        }
    })
    .await;
    let gate = Gateway::with(&format!("upstream.idle_timeout = '2s'\n{ALLOW_API}"), &origin).await;
    assert_eq!(drain(read_one_event(&gate, Http::One).await).await.unwrap(), 30);
}

#[tokio::test]
async fn a_stalled_stream_ends_in_an_error() {
    let origin = one_event_then(Feed::stall).await;
    let gate = Gateway::with(&format!("upstream.idle_timeout = '1s'\n{ALLOW_API}"), &origin).await;
    for http in BOTH_VERSIONS {
        assert!(drain(read_one_event(&gate, http).await).await.is_err(), "{http:?} saw a clean end");
    }
}

#[tokio::test]
async fn a_reply_that_the_server_cuts_short_ends_in_an_error() {
    let feeds = Journal::default();
    let journal = feeds.clone();
    let origin = one_event_then(move |feed| {
        let cue = Arc::new(Notify::new());
        journal.push(cue.clone());
        async move {
            cue.notified().await;
            feed.abort().await;
        }
    })
    .await;
    let gate = Gateway::to(&origin).await;
    for http in BOTH_VERSIONS {
        let body = read_one_event(&gate, http).await;
        feeds.all().last().unwrap().notify_one();
        assert!(drain(body).await.is_err(), "{http:?} saw a clean end");
    }
}

#[tokio::test]
async fn a_client_that_hangs_up_frees_the_server_and_is_recorded_once() {
    let freed = Journal::default();
    let journal = freed.clone();
    let origin = one_event_then(move |feed| {
        let journal = journal.clone();
        async move {
            feed.stall().await;
            journal.push(());
        }
    })
    .await;
    let gate = Gateway::to(&origin).await;
    for http in BOTH_VERSIONS {
        drop(read_one_event(&gate, http).await);
    }
    until("both streams to be dropped", || freed.all().len() == 2).await;
    assert_eq!(gate.audited_requests(2).await.len(), 2);
}

#[tokio::test]
async fn trailers_pass_both_ways_as_grpc_needs() {
    let origin = Origin::new(Transport::Tls, async |seen| {
        let body = scripted(async move |feed| {
            feed.send(seen.body.clone()).await;
            feed.finish_with(seen.trailers.clone()).await;
        });
        respond(200, &[("content-type", "application/grpc")], body)
    })
    .await;
    let gate = Gateway::to(&origin).await;
    let upload = scripted(async |feed| {
        feed.send("\0\0\0\0\x02hi").await;
        feed.finish_with(HeaderMap::from_iter([("grpc-status".parse().unwrap(), 5.into())])).await;
    });
    let request = call("POST", "https://api.test/echo.Echo/Say").header("te", "trailers").body(upload);

    let reply = gate.agent.send_over(Http::Two, request).await;

    assert_eq!(origin.only_request().header("te"), Some("trailers"));
    assert_eq!(reply.text(), "\0\0\0\0\x02hi");
    assert_eq!(reply.trailers["grpc-status"], "5");
}

#[tokio::test]
async fn a_websocket_carries_messages_both_ways() {
    let origin = Origin::raw(Transport::TlsHttp1Only, async |wire| {
        let mut socket = tokio_tungstenite::accept_async(wire.0).await.unwrap();
        while let Some(Ok(message @ Message::Text(_))) = socket.next().await {
            socket.send(message).await.unwrap();
        }
    })
    .await;
    let gate = Gateway::to(&origin).await;
    let wire = gate.agent.secure_tunnel("api.test:443", &["http/1.1"]).await;
    let handshake = tokio_tungstenite::client_async("wss://api.test/chat", wire.0);
    let (mut socket, _) = patiently("the upgrade", handshake).await.unwrap();

    for text in ["hello".to_owned(), "x".repeat(MEGABYTE)] {
        socket.send(Message::text(&text)).await.unwrap();
        assert_eq!(patiently("the echo", socket.next()).await.unwrap().unwrap(), Message::text(text));
    }
}

#[tokio::test]
async fn frames_sent_along_with_a_websocket_handshake_are_not_lost() {
    const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\n";
    // One text frame each. The client's is masked with zeros.
    const FROM_CLIENT: &[u8] = b"\x81\x82\0\0\0\0up";
    const FROM_SERVER: &[u8] = b"\x81\x04down";
    let received = Journal::default();
    let journal = received.clone();
    let origin = Origin::raw(Transport::TlsHttp1Only, move |mut wire| {
        let journal = journal.clone();
        async move {
            wire.head().await;
            let head = format!("HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}\r\n");
            wire.send([head.as_bytes(), FROM_SERVER].concat()).await;
            journal.push(wire.exactly(FROM_CLIENT.len()).await);
        }
    })
    .await;
    let gate = Gateway::to(&origin).await;
    let mut wire = gate.agent.secure_tunnel("api.test:443", &[]).await;
    let key = "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n";
    let head = format!("GET /chat HTTP/1.1\r\nHost: api.test\r\n{UPGRADE}{key}\r\n");

    wire.send([head.as_bytes(), FROM_CLIENT].concat()).await;

    assert_eq!(wire.reply_head().await.status, 101);
    assert_eq!(wire.exactly(FROM_SERVER.len()).await, FROM_SERVER);
    assert_eq!(eventually("the client's frame", async || received.all().pop()).await, FROM_CLIENT);
}
