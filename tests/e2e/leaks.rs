//! An agent has found a real key, and sends it.

use std::io::Write;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{SinkExt, StreamExt};
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio_tungstenite::tungstenite::Message;

use crate::budget::socket;
use crate::support::*;

pub const KEY: &str = "ghp_real/Key+0123456789abcdefghijklmnop";

/// `api.test` and `other.test` are both `origin`. Only the first has a credential, and a DELETE asks.
pub async fn start(origin: &Origin) -> Gateway {
    let config = "approvals.unattended = 'wait'
        rule = [
            { name = 'deletes', action = 'ask', host = '*.test', method = 'DELETE' },
            { name = 'all', action = 'allow', host = '*.test' },
        ]
        credential = [{ name = 'api', env = 'API_TOKEN', secret = { env = 'REAL_TOKEN' }, host = 'api.test' }]";
    let tollgate = Tollgate::new(config).route("api.test:443", origin).route("other.test:443", origin);
    tollgate.env("REAL_TOKEN", KEY).start().await
}

/// A server that notes each piece of a body as it comes, and answers at the end.
async fn collector() -> (Origin, Journal<Vec<u8>>) {
    let pieces = Journal::default();
    let journal = pieces.clone();
    let origin = Origin::streaming(Transport::Tls, move |mut request| {
        let journal = journal.clone();
        async move {
            while let Some(Ok(frame)) = request.body_mut().frame().await {
                journal.push(frame.into_data().unwrap_or_default().to_vec());
            }
            ok("ok")
        }
    });
    (origin.await, pieces)
}

#[tokio::test]
async fn a_request_with_a_real_key_is_stopped_and_flagged() {
    let origin = Origin::ok().await;
    let gate = start(&origin).await;
    let escaped = KEY.replace('/', "%2F").replace('+', "%2B");
    let url = "https://other.test/";
    let requests = [
        get(&format!("{url}{KEY}")),
        get(&format!("{url}?q={escaped}")),
        get(&format!("{url}?q={}", KEY.replace('e', "%65"))),
        get(url).header("x-note", KEY),
        get(url).header("authorization", &basic(&format!("me:{KEY}"))),
        get("https://api.test/").bearer(KEY),
        post(url, format!("TOKEN={KEY}\n")),
        post(url, format!("text={escaped}")),
        post(url, BASE64_STANDARD.encode(format!("TOKEN={KEY}\n"))),
        post_json(url, json!({ "text": KEY }).to_string().replace('/', "\\/")),
        post(url, gzip(format!("{KEY} {KEY}").as_bytes())).header("content-encoding", "gzip"),
        post("https://denied.example/", KEY),
        call("DELETE", url).body(full(KEY)),
        call("DELETE", url).body(scripted(async |feed| assert!(feed.send(KEY).await))),
    ];
    let count = requests.len();
    for (request, http) in requests.into_iter().zip(BOTH_VERSIONS.into_iter().cycle()) {
        let reply = gate.agent.send_over(http, request).await;
        assert_contains(reply.assert_refused(403, "secret_leak").message(), "the credential \"api\"");
    }

    assert_eq!((origin.connections(), gate.approvals().await.len()), (0, 0));
    let records = gate.audited_requests(count).await;
    assert_lacks(format!("{records:?}"), "0123456789abcd");
    let run = gate.show_run().await;
    assert_eq!(
        (&run["refusals"]["secret_leak"], &run["flagged"]["secret_leak"]),
        (&json!(count), &json!(count))
    );
}

#[tokio::test]
async fn what_only_resembles_a_key_passes_unchanged() {
    let origin = Origin::ok().await;
    let gate = start(&origin).await;
    let text = format!(
        "{} {} ghp_{} {}",
        &KEY[1..],
        gate.agent.env["API_TOKEN"],
        "Zq9".repeat(12),
        &KEY[..KEY.len() - 1]
    );
    for (content, encoding) in
        [(text.clone().into_bytes(), "identity"), (gzip(text.as_bytes()), "gzip"), (text.into_bytes(), "br")]
    {
        let pieces = content.clone();
        let streamed = scripted(async move |feed| {
            for piece in pieces.chunks(7) {
                feed.send(piece.to_vec()).await;
            }
        });
        for body in [full(content.clone()), streamed] {
            let request = call("POST", "https://other.test/").header("content-encoding", encoding).body(body);
            gate.agent.send(request).await.assert_ok();
            let seen = origin.requests().pop().unwrap();
            assert_eq!((&*seen.body, seen.header("content-encoding")), (&*content, Some(encoding)));
        }
    }
}

#[tokio::test]
async fn a_stream_breaks_off_before_the_key_wherever_that_is_split() {
    let (origin, pieces) = collector().await;
    let gate = start(&origin).await;
    for (cut, http) in (0..KEY.len()).zip(BOTH_VERSIONS.into_iter().cycle()) {
        let ((feed, body), earlier) = (fed(), pieces.all().concat().len());
        let sending = async {
            feed.send(format!("=====\n{}", &KEY[..cut])).await;
            // Two bytes go on after a pause, and waiting could be one.
            if cut > 2 {
                until("the line before the key", || pieces.all().concat().len() > earlier).await;
            }
            feed.send(format!("{}\n", &KEY[cut..])).await;
        };

        let (reply, ()) =
            tokio::join!(gate.agent.send_over(http, call("POST", "https://other.test/").body(body)), sending);

        reply.assert_refused(403, "secret_leak");
    }
    assert_eq!(String::from_utf8(pieces.all().concat()).unwrap().replace("=====\n", ""), "");
}

#[tokio::test]
async fn a_pause_lets_go_of_an_ordinary_ending_but_not_of_a_keys_beginning() {
    let (origin, pieces) = collector().await;
    let gate = start(&origin).await;
    let (feed, body) = fed();
    let reply = gate.agent.spawn(call("POST", "https://other.test/").body(body));

    feed.send("laugh").await;
    until("the whole word", || pieces.all().concat() == b"laugh").await;
    feed.send(format!(" {}", &KEY[..20])).await;
    tokio::time::sleep(Duration::from_millis(700)).await;
    feed.send(&KEY[20..]).await;

    reply.await.unwrap().assert_refused(403, "secret_leak");
    assert_eq!(String::from_utf8(pieces.all().concat()).unwrap().trim(), "laugh");
}

#[tokio::test]
async fn a_key_deep_in_a_large_upload_or_in_a_trailer_is_stopped() {
    let (origin, pieces) = collector().await;
    let gate = start(&origin).await;
    let large = format!("{}{KEY}{}", ".".repeat(3 << 20), ".".repeat(1 << 20));
    let trailer = [("x-note".parse().unwrap(), KEY.parse().unwrap())].into_iter().collect();
    let trailing = scripted(async |feed| {
        feed.send(".").await;
        feed.finish_with(trailer).await;
    });
    for (http, body) in [(Http::One, full(large)), (Http::Two, trailing)] {
        let reply = gate.agent.send_over(http, call("PUT", "https://other.test/").body(body)).await;
        reply.assert_refused(403, "secret_leak");
    }
    assert!(pieces.all().concat().iter().all(|byte| *byte == b'.'));
}

#[tokio::test]
async fn a_compressed_stream_is_searched_too() {
    let gate = start(&collector().await.0).await;
    for encoding in ENCODINGS {
        let content = compressed(encoding, format!("{}{KEY}", "some text ".repeat(999)).as_bytes()).await;
        let body = scripted(async move |feed| {
            for piece in content.chunks(9) {
                feed.send(piece.to_vec()).await;
            }
        });
        let request = call("POST", "https://other.test/").header("content-encoding", encoding).body(body);
        gate.agent.send(request).await.assert_refused(403, "secret_leak");
    }
}

#[tokio::test]
async fn a_key_that_comes_after_the_reply_is_still_recorded() {
    let origin = Origin::streaming(Transport::Tls, async |request| {
        tokio::spawn(drain(request.into_body()));
        ok("early")
    });
    let gate = start(&origin.await).await;
    let (feed, body) = fed();
    let mut connection = gate.agent.open("other.test:443", Http::Two).await;
    connection.send(call("POST", "https://other.test/").body(body)).await.assert_ok();
    gate.audited_requests(1).await;

    feed.send(KEY).await;

    assert_eq!(gate.audited_requests(2).await[1]["reason"], "secret_leak");
}

#[tokio::test]
async fn an_mcp_call_with_a_key_gets_an_error_that_the_model_reads() {
    let origin = Origin::ok().await;
    let gate = start(&origin).await;
    let params = json!({ "name": "send", "arguments": { "text": KEY } });
    let message = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });

    let reply = gate.agent.send(post_json("https://other.test/mcp", message)).await;

    assert_eq!(reply.assert_refused(200, "secret_leak").json()["result"]["isError"], true);
    assert_eq!((origin.connections(), gate.approvals().await.len()), (0, 0));
}

#[tokio::test]
async fn in_a_model_request_each_key_becomes_its_stand_in() {
    let origin = Origin::new(Transport::Tls, bill_the_limit).await;
    let gate = Tollgate::with_providers("", &origin).start().await;
    let history = |openai: &str, anthropic: &str| json!([{ "role": "user", "content": format!("A={openai}\nB={anthropic}") }]);
    let expected = history(&gate.agent.env["OPENAI_API_KEY"], &gate.agent.env["ANTHROPIC_API_KEY"]);
    let mut request = Api::Messages.request(false);
    request["messages"] = history(OPENAI_KEY, ANTHROPIC_KEY);
    let plain = Api::Messages.call(&gate.agent, &request);
    let zipped = Api::Messages.call(&gate.agent, &request).body(full(gzip(request.to_string().as_bytes())));
    // An agent that loads its own .env file signs in with the real key.
    let direct = |path| {
        post_json(&format!("https://api.anthropic.com/v1/{path}"), &request)
            .header("x-api-key", ANTHROPIC_KEY)
    };

    for call in [
        plain,
        zipped.header("content-encoding", "gzip"),
        direct("messages"),
        direct("messages/count_tokens"),
    ] {
        assert_eq!(gate.agent.send(call).await.reason(), None);
        let seen = origin.requests().pop().unwrap();
        assert_eq!((&seen.json()["messages"], seen.header("x-api-key")), (&expected, Some(ANTHROPIC_KEY)));
    }

    gate.audited_requests(4).await;
    let run = gate.settled_run().await;
    assert_eq!(run["flagged"]["secret_leak"], 4);
    assert_usd(&run["spent_usd"], 3.0 * CALL_USD);
}

#[tokio::test]
async fn a_held_model_request_keeps_no_real_key() {
    let origin = Origin::new(Transport::Tls, bill_the_limit).await;
    let config = "rule = [{ name = 'asks', action = 'ask', host = 'api.openai.com' }]";
    let gate = Tollgate::with_providers(config, &origin).start().await;
    let mut request = Api::Responses.request(false);
    request["input"] = ANTHROPIC_KEY.into();
    let reply = gate.agent.spawn(Api::Responses.call(&gate.agent, &request));

    let id = gate.pending_approval().await;

    let card = gate.cli(&["approvals", "show", &id]).await.assert_success().stdout;
    assert_contains(&card, "[stand-in for anthropic]");
    assert_lacks(card, ANTHROPIC_KEY);
    gate.approve(&id).await;
    reply.await.unwrap().assert_ok();
    assert_eq!(origin.only_request().json()["input"], gate.agent.env["ANTHROPIC_API_KEY"]);
}

#[tokio::test]
async fn on_a_models_websocket_the_key_becomes_its_stand_in() {
    let (gate, mut agent, mut server) = socket::connect("").await;
    let seen = agent.tell(&mut server, socket::create(json!({ "input": OPENAI_KEY }))).await;
    assert_eq!(seen["input"], gate.agent.env["OPENAI_API_KEY"]);
}

async fn leak_record(gate: &Gateway) -> Value {
    let record = gate.audited_requests(1).await.remove(0);
    assert_eq!((&record["reason"], &record["flags"]), (&json!("secret_leak"), &json!(["secret_leak"])));
    record
}

#[tokio::test]
async fn a_websocket_is_closed_before_a_message_with_a_key() {
    for host in ["api.test", "other.test"] {
        let received = Journal::default();
        let journal = received.clone();
        let origin = Origin::raw(Transport::TlsHttp1Only, move |wire| {
            let journal = journal.clone();
            async move {
                let mut socket = tokio_tungstenite::accept_async(wire.0).await.unwrap();
                while let Some(Ok(Message::Text(text))) = socket.next().await {
                    journal.push(text.to_string());
                }
            }
        });
        let gate = start(&origin.await).await;
        let wire = gate.agent.secure_tunnel(&format!("{host}:443"), &["http/1.1"]).await;
        let (mut socket, _) =
            tokio_tungstenite::client_async(format!("wss://{host}/"), wire.0).await.unwrap();

        socket.send(Message::text("ghp_")).await.unwrap();
        until("the first message", || !received.all().is_empty()).await;
        socket.send(Message::text(format!("{}{KEY}", ".".repeat(50_000)))).await.unwrap();

        assert_contains(leak_record(&gate).await["message"].as_str().unwrap(), "WebSocket");
        assert_eq!(received.all(), ["ghp_"]);
    }
}

/// A client's frame. `first` holds its flags and opcode.
fn frame(first: u8, payload: &[u8]) -> Vec<u8> {
    const MASK: [u8; 4] = [7, 99, 200, 31];
    let masked = payload.iter().zip(MASK.iter().cycle()).map(|(byte, mask)| byte ^ mask);
    [first, 0x80 | u8::try_from(payload.len()).unwrap()].into_iter().chain(MASK).chain(masked).collect()
}

#[tokio::test]
async fn fragments_and_compression_hide_no_key_on_a_websocket() {
    const UPGRADE: &str =
        "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Extensions: permessage-deflate\r\n";
    let mut encoder = flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::best());
    let mut deflated = |text: &str| {
        encoder.write_all(text.as_bytes()).and_then(|()| encoder.flush()).unwrap();
        frame(0xc1, std::mem::take(encoder.get_mut()).strip_suffix(&[0, 0, 0xff, 0xff]).unwrap())
    };
    let (start_of_key, rest) = KEY.as_bytes().split_at(20);
    let cases = [
        (frame(0x81, b"hello"), [frame(0x01, start_of_key), frame(0x89, b""), frame(0x80, rest)].concat()),
        // The second message refers back to the first.
        (deflated(&format!("{}.", &KEY[..30])), deflated(KEY)),
    ];
    for (harmless, leaking) in cases {
        let (received, length) = (Journal::default(), harmless.len());
        let journal = received.clone();
        let origin = Origin::raw(Transport::TlsHttp1Only, move |mut wire| {
            let journal = journal.clone();
            async move {
                assert_contains(wire.head().await, "permessage-deflate");
                wire.send(format!("HTTP/1.1 101 Switching Protocols\r\n{UPGRADE}\r\n")).await;
                journal.push(wire.exactly(length).await);
                journal.push(wire.rest().await);
            }
        });
        let gate = start(&origin.await).await;
        let mut wire = gate.agent.secure_tunnel("other.test:443", &[]).await;
        wire.send(format!("GET / HTTP/1.1\r\nHost: other.test\r\n{UPGRADE}\r\n")).await;
        assert_eq!(wire.reply_head().await.status, 101);

        wire.send([&harmless[..], &leaking].concat()).await;

        leak_record(&gate).await;
        until("the server's end to close", || received.all().len() == 2).await;
        assert_eq!(received.all(), [harmless, Vec::new()]);
    }
}

#[tokio::test]
async fn a_key_from_a_command_or_a_rotated_file_is_known_before_any_call_uses_it() {
    let origin = Origin::ok().await;
    let config = format!(
        "{ALLOW_API}
         credential = [
             {{ name = 'printed', env = 'A', secret.command = ['printenv', 'REAL_TOKEN'], host = 'a.test' }},
             {{ name = 'filed', env = 'B', secret.file = 'key.txt', host = 'b.test' }},
         ]"
    );
    let tollgate = Tollgate::new(&config).route("api.test:443", &origin).env("REAL_TOKEN", KEY);
    std::fs::write(tollgate.path("key.txt"), "the-first-key-in-the-file").unwrap();
    let gate = tollgate.start().await;
    std::fs::write(gate.path("key.txt"), OPENAI_KEY).unwrap();

    for (key, name) in [(KEY, "printed"), (OPENAI_KEY, "filed"), ("the-first-key-in-the-file", "filed")] {
        let is_stopped =
            |reply: &Reply| reply.reason() == Some("secret_leak") && reply.message().contains(name);
        eventually(name, async || {
            Some(gate.agent.send(post("https://api.test/", key)).await).filter(is_stopped)
        })
        .await;
    }
}
