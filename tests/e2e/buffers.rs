//! A run that fills every buffer it can reach stays within its share of a small machine, and others are served.

use std::time::Duration;

use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;

use crate::support::*;

const CAP_MIB: usize = 256;
const CONFIG: &str = r#"
    credential = [{ name = "any", env = "ANY_KEY", secret = { env = "ANY_KEY" }, host = "api.test" }]
    rule = [
        { action = "allow", host = "*.test", path = "/parsed", when = "has(request.json.text)" },
        { action = "allow", host = "*.test" },
    ]"#;

async fn capped(target: &Origin) -> Gateway {
    tollgate::base::files::raise_open_file_limit();
    let healthy = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new(CONFIG).route("api.test:80", target).route("api.test:443", target);
    let tollgate = tollgate.route("other.test:80", &healthy).env("ANY_KEY", "sk-any-9fK2mQ7xW4zR8tB1nV6cY3");
    tollgate.start_under(&format!("ulimit -d {}", CAP_MIB << 10)).await
}

async fn capped_with_providers(config: &str, origin: &Origin) -> Gateway {
    let tollgate = Tollgate::with_providers(config, origin).route("api.test:443", origin);
    tollgate.start_under(&format!("ulimit -d {}", CAP_MIB << 10)).await
}

/// Sends the bytes down `count` tunnels, as far as Tollgate takes them, and reads nothing.
async fn flood(gate: &Gateway, count: usize, bytes: &[u8]) -> Vec<Wire> {
    let one = async |_| {
        let mut wire = gate.agent.dial().await;
        wire.send(gate.agent.head("CONNECT", "api.test:80", "api.test:80")).await;
        let is_open = wire.reply_head().await.status == 200;
        if is_open {
            tokio::time::timeout(Duration::from_secs(20), wire.0.write_all(bytes)).await.ok();
        }
        is_open.then_some(wire)
    };
    futures_util::stream::iter(0..count).then(one).filter_map(std::future::ready).collect().await
}

async fn assert_contained(gate: &Gateway, flood: Vec<Wire>) {
    let was_refused = async || {
        let records = gate.cli(&["audit", "list", "--run", &gate.run, "--json"]).await.stdout;
        records.contains("This run's connections already hold 64 MiB").then_some(())
    };
    eventually("the run to reach its share", was_refused).await;
    let (_, other) = gate.create_run(&gate.server, &[]).await;
    other.send(post("http://other.test/", vec![b'x'; 1 << 20])).await.assert_ok();

    drop(flood);
    let is_served = async || gate.agent.send(get("http://other.test/")).await.status == 200;
    eventually("the memory to be given back", async || is_served().await.then_some(())).await;
}

async fn silent() -> Origin {
    Origin::raw(Transport::Plain, async |_wire| std::future::pending().await).await
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// The start of an HTTP/2 connection that takes no bytes of any reply.
fn http2_preface() -> Vec<u8> {
    [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &frame(4, 0, 0, &[0, 4, 0, 0, 0, 0]), &frame(4, 1, 0, &[])]
        .concat()
}

/// `GET http://api.test/`, in HPACK.
fn http2_get(stream: u32) -> Vec<u8> {
    frame(1, 5, stream, &[&[0x82, 0x86, 0x84, 1, 8][..], b"api.test"].concat())
}

/// The head of `POST https://api.test/`. A silent server never finishes its handshake, so the body waits.
fn http2_post(stream: u32) -> Vec<u8> {
    frame(1, 4, stream, &[&[0x83, 0x87, 0x84, 1, 8][..], b"api.test"].concat())
}

/// Sends a ping and waits for its answer, which comes once all before it has been taken in.
async fn assert_alive(wire: &mut Wire) {
    wire.send(frame(6, 0, 0, &[0; 8])).await;
    wait_for_frame(wire, 6).await;
}

/// An HTTP/2 connection whose window has been opened.
async fn http2_connection(gate: &Gateway) -> Wire {
    let mut wire = gate.agent.secure_tunnel("api.test:443", &["h2"]).await;
    wire.send(http2_preface()).await;
    wait_for_frame(&mut wire, 8).await;
    wire
}

async fn wait_for_frame(wire: &mut Wire, kind: u8) {
    loop {
        let head = wire.exactly(9).await;
        wire.exactly(u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize).await;
        assert_ne!(head[3], 7, "the connection is being closed");
        if head[3] == kind {
            return;
        }
    }
}

#[tokio::test]
async fn heads_that_never_end() {
    let gate = capped(&silent().await).await;
    let head = format!("GET / HTTP/1.1\r\nHost: api.test\r\nX-Long: {}", "x".repeat(63 << 10));
    let wires = flood(&gate, 600, head.as_bytes()).await;
    assert!((350..450).contains(&wires.len()), "{}", wires.len());
    assert_contained(&gate, wires).await;
}

#[tokio::test]
async fn heads_without_a_token_are_cut_off_and_take_nothing_from_a_run() {
    let gate = capped(&silent().await).await;
    let (head, mut wires) = (format!("GET http://api.test/{}", "x".repeat(63 << 10)), Vec::new());
    for _ in 0..100 {
        let mut wire = gate.agent.dial().await;
        wire.0.write_all(head.as_bytes()).await.ok();
        wires.push(wire);
    }
    futures_util::future::select_all(wires.iter_mut().map(|wire| Box::pin(wire.rest()))).await;
    gate.agent.send(post("http://other.test/", vec![b'x'; 1 << 20])).await.assert_ok();
}

#[tokio::test]
async fn replies_behind_a_closed_window() {
    let origin = Origin::new(Transport::Plain, async |_| {
        let endless = async |feed: Feed| while feed.send(&[b'x'; 16 << 10][..]).await {};
        respond(200, &[], scripted(endless))
    });
    let gate = capped(&origin.await).await;
    let requests = (0..100).flat_map(|stream| http2_get(2 * stream + 1));
    let wires = flood(&gate, 8, &[http2_preface(), requests.collect()].concat()).await;
    assert_contained(&gate, wires).await;
}

#[tokio::test]
async fn frames_of_one_byte_that_each_keep_a_buffer() {
    let gate = capped(&silent().await).await;
    // A byte beside each frame of an unknown kind.
    let splinters = [frame(0, 0, 1, b"x"), frame(0x20, 0, 0, &[0; 16_000])].concat().repeat(2000);
    let (bytes, mut wires) = ([http2_preface(), http2_post(1), splinters].concat(), Vec::new());
    for _ in 0..2 {
        let mut wire = gate.agent.secure_tunnel("api.test:443", &["h2"]).await;
        wire.0.write_all(&bytes).await.ok();
        wires.push(wire);
    }
    assert_contained(&gate, wires).await;
}

#[tokio::test]
async fn bodies_that_were_read_whole_and_that_the_server_does_not_take() {
    let gate = capped(&silent().await).await;
    let json = format!(r#"{{"text": "{}"}}"#, "x".repeat(12 << 20));
    let request =
        format!("POST /parsed HTTP/1.1\r\nHost: api.test\r\nContent-Length: {}\r\n\r\n{json}", json.len());
    let mut wires = Vec::new();
    for sent in 1..=24 {
        wires.extend(flood(&gate, 1, request.as_bytes()).await);
        // One at a time, or the limit on bodies that are being read would answer first.
        eventually("the call to be sent or refused", async || {
            let records = gate.cli(&["audit", "list", "--run", &gate.run, "--json"]).await.stdout;
            (records.matches("req_").count() >= sent).then_some(())
        })
        .await;
    }
    assert_contained(&gate, wires).await;
}

#[tokio::test]
async fn compressed_replies_that_fill_their_decoders() {
    let zeros = vec![0; 8 << 20];
    let start = compressed_in_pieces("zstd", [&zeros[..], b"end"]).await.remove(0);
    let origin = Origin::new(Transport::Plain, move |_| {
        let start = start.clone();
        let begun = async move |feed: Feed| {
            feed.send(start).await;
            feed.stall().await;
        };
        async { respond(200, &[("content-encoding", "zstd")], scripted(begun)) }
    });
    let gate = capped(&origin.await).await;
    let request = "GET / HTTP/1.1\r\nHost: api.test\r\n\r\n";
    let wires = flood(&gate, 60, request.as_bytes()).await;
    assert_contained(&gate, wires).await;
}

#[tokio::test]
async fn an_upload_whose_decoder_finds_no_room_is_refused_and_not_passed_unsearched() {
    let start = compressed_in_pieces("zstd", [&vec![0; 8 << 20][..], b"end"]).await.remove(0);
    let origin = silent().await;
    let gate = capped(&origin).await;
    let head =
        "PUT / HTTP/1.1\r\nHost: api.test\r\nContent-Encoding: zstd\r\nTransfer-Encoding: chunked\r\n\r\n";
    // All are let in before the first needs its decoder.
    let mut wires = flood(&gate, 9, head.as_bytes()).await;
    until("the uploads to begin", || origin.connections() == 9).await;

    for wire in &mut wires {
        wire.send([format!("{:x}\r\n", start.len()).as_bytes(), &start, b"\r\n"].concat()).await;
    }

    let first = futures_util::future::select_all(wires.iter_mut().map(|wire| Box::pin(wire.reply()))).await.0;
    first.assert_refused(429, "limit_reached");
    assert_contained(&gate, wires).await;
}

#[tokio::test]
async fn brotli_that_asks_for_its_largest_window_at_once() {
    let gate = capped(&silent().await).await;
    let head = "PUT / HTTP/1.1\r\nHost: api.test\r\nContent-Encoding: br\r\nContent-Length: 9000000\r\n\r\n";
    // A window of 16 MiB, and the start of an uncompressed block that fills it (RFC 7932, section 9).
    let request = [head.as_bytes(), &[0xcf, 0xff, 0xff, 0xff, b'x']].concat();
    let wires = flood(&gate, 40, &request).await;
    assert_contained(&gate, wires).await;
}

#[tokio::test]
async fn an_upload_in_small_frames_may_wait_for_its_server() {
    let gate = capped(&silent().await).await;
    let lines = frame(0, 0, 1, &[b'x'; 49]).repeat(10_000);
    let mut wire = http2_connection(&gate).await;

    wire.send([http2_post(1), lines].concat()).await;

    assert_alive(&mut wire).await;
}

#[tokio::test]
async fn cancelled_uploads_give_their_memory_back_beside_one_that_stays_open() {
    let gate = capped(&silent().await).await;
    let mut wire = http2_connection(&gate).await;
    wire.send(http2_post(1)).await;

    // Together they are twice the run's share.
    for stream in (3..).step_by(2).take(210) {
        wire.send([http2_post(stream), frame(0, 0, stream, &[b'x'; 16 << 10]).repeat(31)].concat()).await;
        assert_alive(&mut wire).await;
        wire.send(frame(3, 0, stream, &8u32.to_be_bytes())).await;
    }

    assert_alive(&mut wire).await;
}

#[tokio::test]
async fn an_upload_that_outlasts_its_reply_keeps_its_seat_and_ends_with_its_run() {
    let origin = Origin::raw(Transport::Plain, async |mut wire| {
        wire.head().await;
        wire.send("HTTP/1.1 413 Content Too Large\r\nContent-Length: 0\r\n\r\n").await;
        std::future::pending().await
    });
    let gate = capped(&origin.await).await;
    let json = format!(r#"{{"text": "{}"}}"#, "x".repeat(12 << 20));
    gate.agent.send(get("http://other.test/")).await.assert_ok();
    let sockets = || gate.server.process.descriptors();
    let before = sockets();

    for _ in 0..4 {
        assert_eq!(gate.agent.send(post_json("http://api.test/parsed", &json)).await.status, 413);
    }
    assert!(sockets() >= before + 3);
    gate.cli(&["runs", "stop", &gate.run]).await.assert_success();

    until("the sockets to be closed", || sockets() <= before).await;
}

#[tokio::test]
async fn what_is_built_from_a_body_counts_toward_the_runs_bodies() {
    let origin = Origin::ok().await;
    let gate = capped_with_providers(ASK_TO_DELETE, &origin).await;
    let command = format!("0080{} {} refs/heads/{}", "a".repeat(40), "b".repeat(40), "c".repeat(31));
    let mut with_tool = Api::Chat.request(false);
    with_tool["web_search_options"] = serde_json::json!({ "list": vec![0; 100_000] });
    let query = serde_json::json!({ "query": format!("{{{}}}", "a ".repeat(200_000)) });

    for small_but_costly in [
        post("https://api.test/site.git/git-receive-pack", command.repeat(20_000) + "0000"),
        Api::Chat.call(&gate.agent, &with_tool),
        post_json("https://api.test/graphql", query),
    ] {
        let refused = gate.agent.send(small_but_costly).await;
        assert_contains(refused.assert_refused(403, "limit_reached").message(), "This call alone");
        assert_eq!(refused.header("retry-after"), None);
    }

    gate.agent.send(post("https://api.test/", vec![1; 2 << 20])).await.assert_ok();
}

#[tokio::test]
async fn a_body_that_is_kept_for_its_reply_counts_until_then() {
    let config = r#"
        limits.budget_usd = 100
        tool_server = [{ name = "tools", protocol = "mcp", host = "api.test" }]
        rule = [{ action = "allow", host = "api.test" }]"#;
    let mut chat = Api::Chat.request(false);
    chat["user"] = "x".repeat(12 << 20).into();
    let ping = serde_json::json!({"jsonrpc": "2.0", "id": 1, "method": "ping", "params": {"x": "x".repeat(6 << 20)}});
    let mut with_key = Api::Chat.request(false);
    with_key["user"] = format!("{OPENAI_KEY} {}", "x".repeat(9 << 20)).into();
    for (is_mcp, body) in [(false, &chat), (false, &with_key), (true, &ping)] {
        let origin = Origin::new(Transport::Tls, async |_| std::future::pending().await).await;
        let gate = capped_with_providers(config, &origin).await;
        let request = || match is_mcp {
            true => post_json("https://api.test/mcp", body),
            false => Api::Chat.call(&gate.agent, body),
        };
        let mut open = Vec::new();
        for sent in 1..=2 {
            open.push(gate.agent.spawn(request()));
            until("the server to have the call", || origin.requests().len() == sent).await;
        }

        let refused = gate.agent.send(request()).await;

        assert_contains(refused.text(), "open requests already hold 32 MiB");
    }
}

#[tokio::test]
async fn a_call_is_held_if_it_can_be_kept_and_is_too_large_otherwise() {
    let gate = capped_with_providers(ASK_TO_DELETE, &Origin::ok().await).await;
    let zeros = |size| call("DELETE", "https://api.test/").body(full(vec![0; size]));

    let stored = |size| {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::none());
        std::io::Write::write_all(&mut gzip, &vec![0; size]).unwrap();
        gzip.finish().unwrap()
    };

    let refused = gate.agent.send(zeros(5 << 20)).await;
    assert_contains(refused.assert_refused(413, "too_large").message(), "the 32 MiB of memory");

    let compressed = zeros(0).header("content-encoding", "gzip").body(full(stored(4 << 20)));
    gate.agent.send(compressed).await.assert_refused(413, "too_large");

    let held = gate.agent.spawn(zeros(4 << 20));
    gate.approve(&gate.pending_approval().await).await;
    held.await.unwrap().assert_ok();
}

#[tokio::test]
async fn the_copies_of_a_held_call_count_toward_the_runs_bodies() {
    let origin = Origin::new(Transport::Tls, async |_| std::future::pending().await).await;
    let gate = capped_with_providers(&format!("limits.budget_usd = 100\n{ASK_TO_DELETE}"), &origin).await;
    let mut chat = Api::Chat.request(false);
    chat["user"] = "x".repeat(12 << 20).into();
    let _open = gate.agent.spawn(Api::Chat.call(&gate.agent, &chat));
    until("the server to have the call", || origin.requests().len() == 1).await;

    let refused = gate.agent.send(call("DELETE", "https://api.test/").body(full(vec![0; 4 << 20]))).await;

    assert_contains(refused.assert_refused(429, "limit_reached").message(), "open requests");
    assert_eq!(refused.header("retry-after"), Some("2"));
}

#[tokio::test]
async fn a_body_and_what_is_built_from_it_are_not_retried_if_together_they_can_never_fit() {
    let gate = capped_with_providers("limits.budget_usd = 100", &Origin::ok().await).await;
    let mut chat = Api::Chat.request(false);
    chat["user"] = "x".repeat(12 << 20).into();
    chat["web_search_options"] = serde_json::json!({ "list": vec![0; 45_000] });

    let refused = gate.agent.send(Api::Chat.call(&gate.agent, &chat)).await;

    assert_contains(refused.assert_refused(403, "limit_reached").message(), "This call alone");
    assert_eq!(refused.header("x-should-retry"), Some("false"));
}

#[tokio::test]
async fn a_top_up_is_asked_for_without_a_body_that_is_too_large_to_keep() {
    let gate =
        capped_with_providers("limits = { budget_usd = 0.0001, at_budget = 'ask' }", &Origin::ok().await)
            .await;
    let mut chat = Api::Chat.request(false);
    chat["user"] = "x".repeat(8 << 20).into();

    let _held = gate.agent.spawn(Api::Chat.call(&gate.agent, &chat));

    let shown = gate.cli(&["approvals", "show", &gate.pending_approval().await]).await.assert_success();
    assert_contains(&shown.stdout, "too large to be shown");
}
