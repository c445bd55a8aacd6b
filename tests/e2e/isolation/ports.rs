//! The agent's own ports: closed ones, and those that are published.

use std::net::TcpListener;
use std::sync::atomic::{AtomicU16, Ordering};

use futures_util::StreamExt;
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;

use crate::support::*;

/// Below the range from which the system gives ports to other tests.
fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(21000);
    let mut ports = std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed));
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

async fn fetch(port: u16, path: &str) -> Reply {
    let mut wire = Wire::new(TcpStream::connect(("127.0.0.1", port)).await.unwrap());
    wire.exchange(format!("GET {path} HTTP/1.1\r\nHost: localhost:{port}\r\n\r\n")).await
}

/// Serves the project on each `ADDRESS PORT` until its input ends.
async fn serving(tollgate: &Tollgate, flags: &[&str], servers: &[&str]) -> Process {
    tollgate.put("work/page", "own");
    let python = tool("runtimes", "python");
    let start = |server: &&str| {
        let path = server.replace(' ', "/");
        format!(
            "{python} -m http.server -b {server} 2>/dev/null >&2 &
             until (: <>/dev/tcp/{path}) 2>/dev/null; do sleep 0.1; done\n"
        )
    };
    let script = servers.iter().map(start).collect::<String>() + "echo ready $TOLLGATE_RUN; read; true";
    let runtimes = python.replace("/bin/python", "");
    let mut run = tollgate.run(&[&["--isolation", "required", "--read", &runtimes], flags].concat(), &script);
    run.stdout.wait_for_start("ready").await;
    run
}

#[tokio::test]
#[ignore = "needs user namespaces and Python"]
async fn only_what_is_published_is_reached_only_on_loopback_and_the_summary_names_the_rest() {
    let (tollgate, [outer, later, hidden]) = (Tollgate::new(""), [(); 3].map(|()| free_port()));
    let servers = ["127.0.0.1 3000", "::1 3001", &format!("127.0.0.1 {hidden}")];
    let mut run = serving(&tollgate, &["--publish", &format!("{outer}:3000")], &servers).await;

    assert_eq!(fetch(outer, "/page").await.content.body, "own");
    for closed in [("127.0.0.2", outer), ("127.0.0.1", later), ("127.0.0.1", hidden)] {
        assert!(TcpStream::connect(closed).await.is_err(), "{closed:?}");
    }
    tollgate.cli(&["runs", "publish", "last", &format!("{later}:3001")]).await.assert_success();
    assert_eq!(fetch(later, "/page").await.content.body, "own");
    tollgate.cli(&["runs", "publish", "last", &format!("{outer}:3002")]).await.assert_failure(&["in use"]);

    let summary = run.finish().await.assert_success().stderr;
    assert_contains(&summary, &format!("listened on ports 3000 (published), 3001 (published), {hidden}; "));
    assert_contains(&summary, &format!("`--publish {hidden}`"));
    assert_contains(&summary, "0 refused");
    assert_eq!(tollgate.audit().await.iter().filter(|record| record["kind"] == "port_published").count(), 2);
    tollgate.cli(&["runs", "publish", "last", "3000"]).await.assert_failure(&["has ended"]);
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn neither_the_proxy_nor_a_port_that_leads_out_can_be_published_and_the_agent_publishes_nothing() {
    let (tollgate, port) = (Tollgate::new(""), free_port());
    let script = format!(
        "echo proxy ${{HTTPS_PROXY##*:}}; read
         {} runs publish $TOLLGATE_RUN {port}:3000 2>&1; true",
        tollgate.binary.display()
    );
    let mut run = tollgate.run(&["--isolation", "required", "--allow-tcp", "localhost:5432"], &script);
    let proxy = run.stdout.wait_for("proxy").await;

    for inner in [&proxy, "5432"] {
        let refused = tollgate.cli(&["runs", "publish", "last", &format!("{port}:{inner}")]).await;
        refused.assert_failure(&["leads to Tollgate"]);
    }

    assert_contains(run.finish().await.stdout, "an agent cannot publish");
    tollgate.cli(&["run", "--publish", "0.0.0.0:80:80", "true"]).await.assert_failure(&["only on loopback"]);
}

#[tokio::test]
#[ignore = "needs user namespaces and curl"]
async fn a_closed_port_looks_closed_and_gets_no_advice() {
    let tollgate = Tollgate::new("rule = [{ action = 'allow', host = '*:*' }]");
    let script =
        "for url in http://{localhost,127.0.0.1,[::1],0.0.0.0,app.localhost}:4321 https://localhost:4321; do
        curl -gs -o /dev/null -w '%{http_code} ' $url; done; true";

    let finished = tollgate.isolated(&[], script).finish().await;

    assert_eq!(finished.stdout, "502 502 502 502 502 000 ");
    assert_contains(&finished.stderr, "0 refused");
    assert_lacks(&finished.stderr, "--allow");
}

#[tokio::test]
#[ignore = "needs user namespaces and Vite"]
async fn a_vite_dev_server_is_opened_from_outside_and_reloads() {
    let (tollgate, port) = (Tollgate::new(""), free_port());
    tollgate.put("work/index.html", "<script type='module' src='/main.js'></script>");
    tollgate.put("work/main.js", "console.log('first'); import.meta.hot.accept()");
    let (node, vite, port_text) = (tool("runtimes", "node"), tool("vite", "vite"), port.to_string());
    let flags =
        ["--isolation", "required", "--publish", &port_text, "--read", &vite.replace("/bin/vite", "")];
    let mut run =
        tollgate.spawn(&[&["run"], &flags[..], &["--", &node, &vite, "--port", &port_text]].concat());
    run.stdout.wait_for_start("Local").await;
    let text = async |path| String::from_utf8(fetch(port, path).await.content.body.to_vec()).unwrap();

    assert_contains(text("/").await, "/@vite/client");
    assert_contains(text("/main.js").await, "first");
    let mut request = format!("ws://localhost:{port}/").into_client_request().unwrap();
    request.headers_mut().insert("sec-websocket-protocol", "vite-hmr".parse().unwrap());
    let socket = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    let (mut socket, _) = tokio_tungstenite::client_async(request, socket).await.unwrap();
    let mut next = async || patiently("Vite's message", socket.next()).await.unwrap().unwrap().to_string();
    assert_contains(next().await, "connected");

    std::fs::write(tollgate.path("work/main.js"), "console.log('second'); import.meta.hot.accept()").unwrap();

    assert_contains(next().await, "js-update");
    assert_contains(text("/main.js").await, "second");
    run.signal(Signal::TERM);
    assert_contains(run.finish().await.stderr, &format!("listened on port {port} (published)"));
}

#[tokio::test]
async fn without_isolation_a_closed_port_looks_closed_and_an_open_one_is_refused() {
    let (origin, tollgate) = (Origin::ok_over(Transport::Plain).await, Tollgate::new(""));
    let script =
        [free_port(), origin.port()].map(|port| format!("request GET http://localhost:{port}/\n")).concat();

    let finished = tollgate.run(&["--isolation", "off"], &script).finish().await;

    assert_eq!((finished.stdout.as_str(), origin.connections()), ("502\n403\n", 0));
}
