//! No run, and no caller without one, can use up the connections of the others.

use futures_util::StreamExt;

use crate::support::*;

/// Small enough that a test can reach it with the descriptors that any machine gives it.
const FEW: usize = 256;

async fn with_descriptors(tollgate: Tollgate, limit: usize) -> Gateway {
    tollgate.start_under(&format!("ulimit -n {limit}")).await
}

/// Its reply to `/stream` begins and never ends.
async fn streaming_origin(transport: Transport) -> Origin {
    Origin::new(transport, async |seen: Seen| {
        let endless = async |feed: Feed| {
            feed.send("begun").await;
            feed.stall().await;
        };
        if seen.target == "/stream" { respond(200, &[], scripted(endless)) } else { ok("ok") }
    })
    .await
}

async fn start(limit: usize) -> Gateway {
    let origin = streaming_origin(Transport::TlsHttp1Only).await;
    with_descriptors(Tollgate::new(ALLOW_API).route("api.test:443", &origin), limit).await
}

async fn assert_another_run_is_served(gate: &Gateway) {
    let (_, other) = gate.create_run(&gate.server, &[]).await;
    let mut streams = Vec::new();
    for _ in 0..5 {
        streams.push(other.stream(Http::One, get("https://api.test/stream")).await);
    }
    assert!(streams.iter().all(|stream| stream.status() == 200));
    assert_lacks(gate.server.process.stderr.text(), "cannot accept");
}

#[tokio::test]
async fn idle_tunnels_of_a_run_and_its_child_leave_room() {
    let gate = start(FEW).await;
    let (_, child) = gate.create_run(&gate.server, &["--parent", &gate.run]).await;
    let (mut wires, mut refused) = (Vec::new(), 0);
    for agent in [&gate.agent, &child].into_iter().cycle().take(FEW + 50) {
        let mut wire = agent.dial().await;
        wire.send(agent.head("CONNECT", "api.test:443", "api.test:443")).await;
        refused += usize::from(wire.reply_head().await.reason() == Some("limit_reached"));
        wires.push(wire);
    }
    assert_eq!(wires.len() - refused, 142);
    assert_another_run_is_served(&gate).await;

    drop(wires);
    let is_served =
        async || gate.agent.send_raw("GET", "http://tollgate.internal/", "tollgate.internal").await;
    eventually("the seats to be given back", async || (is_served().await.status == 200).then_some(())).await;
}

#[tokio::test]
async fn http2_streams_count_for_the_connections_that_they_take_upstream() {
    let gate = start(FEW).await;
    let mut connections = Vec::new();
    for _ in 0..3 {
        connections.push(gate.agent.open("api.test:443", Http::Two).await);
    }
    let mut replies = Vec::new();
    for turn in 0..FEW {
        replies.push(connections[turn % 3].stream(get("https://api.test/stream")).await);
    }
    assert_eq!(replies.iter().filter(|reply| reply.status() == 200).count(), 142 - 3);
    let last = Reply::collect(replies.pop().unwrap()).await;
    assert_contains(last.assert_refused(403, "limit_reached").message(), "its whole share");
    assert_another_run_is_served(&gate).await;
}

#[tokio::test]
async fn callers_with_no_token_give_way() {
    let gate = start(FEW).await;
    let mut open = gate.agent.open("api.test:443", Http::One).await;
    let stranger = Agent { login: "run:wrong".into(), ..gate.agent.clone() };
    let mut wires = Vec::new();
    for turn in 0..FEW + 50 {
        let mut wire = stranger.dial().await;
        if turn % 2 == 0 {
            let head = stranger.head("GET", "http://api.test/", "api.test");
            wire.exchange(head).await.assert_refused(407, "unknown_run");
        }
        wires.push(wire);
    }
    assert!(wires[0].rest().await.is_empty());
    open.send(get("https://api.test/")).await.assert_ok();
    assert_another_run_is_served(&gate).await;
}

#[tokio::test]
async fn callers_with_no_credential_give_way_at_the_admin_listener() {
    const PLACES: usize = FEW / 16;
    let mut gate = start(FEW).await;
    let admin = gate.admin().await;
    let listing = |token: &str| {
        format!("GET /v1/runs HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {token}\r\n\r\n")
    };
    let (mut operator, mut guesser) = (admin.dial().await, admin.dial().await);
    operator.exchange(listing(&admin.token)).await.assert_ok();
    assert_eq!(guesser.exchange(listing("wrong")).await.status, 401);
    let mut idle = Vec::new();
    for _ in 0..2 * PLACES {
        idle.push(admin.dial().await);
    }

    admin.send(get(&admin.url("/readyz"))).await.assert_ok();
    // By the time-out that would free places too, this connection would have been closed as well.
    operator.exchange(listing(&admin.token)).await.assert_ok();
    assert!(guesser.rest().await.is_empty() && idle[0].rest().await.is_empty());
    idle.last_mut().unwrap().exchange(listing(&admin.token)).await.assert_ok();
}

#[tokio::test]
async fn idle_connections_to_many_hosts_leave_room() {
    let origin = streaming_origin(Transport::Plain).await;
    let tollgate = Tollgate::new("rule = [{ action = 'allow', host = '*.test:*', internal = true }]");
    let gate = with_descriptors(tollgate, FEW).await;
    for host in (0..FEW).map(|number| format!("host{number}.test")) {
        gate.dns.answer(&host, &["127.0.0.1"]);
        gate.agent.send(get(&format!("http://{host}:{}/", origin.port()))).await.assert_ok();
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn an_isolated_agent_is_held_to_its_share() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new(ALLOW_API).route("api.test:80", &origin);
    // The agent has the same limit as Tollgate, which needs some descriptors of its own.
    let script = r"for _ in {1..220}; do exec {fd}<>/dev/tcp/api.test/80; done
        printf 'GET / HTTP/1.1\r\nHost: api.test\r\nConnection: close\r\n\r\n' >&$fd; cat <&$fd";
    let limited = format!("ulimit -n {FEW} && exec \"$0\" run --isolation required -- bash -c \"$1\"");
    let command = tollgate.other_command("sh", &["-c", &limited, tollgate.binary.to_str().unwrap(), script]);

    assert_contains(Process::spawn(command).finish().await.stdout, "its whole share");
}

#[tokio::test]
#[ignore = "needs 13,000 descriptors"]
async fn one_run_has_five_thousand_streams() {
    tollgate::base::files::raise_open_file_limit();
    let origin = streaming_origin(Transport::Plain).await;
    let gate = with_descriptors(Tollgate::new(ALLOW_API).route("api.test:80", &origin), 13_000).await;
    let opening = futures_util::stream::iter(0..5000).map(async |_| {
        let mut reply = gate.agent.stream(Http::One, get("http://api.test/stream")).await;
        expect_data(reply.body_mut(), "begun").await;
        reply
    });
    let streams: Vec<_> = opening.buffer_unordered(50).collect().await;

    assert_eq!(origin.connections(), streams.len());
    let (_, other) = gate.create_run(&gate.server, &[]).await;
    other.send(get("http://api.test/")).await.assert_ok();
}
