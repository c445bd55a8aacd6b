//! The official clients against the official Python server, and the conformance suite.

use std::net::SocketAddr;

use tokio::process::Command;

use super::*;

const MODERN: &str = "2026-07-28";
const WITH_SESSIONS: &str = "2025-11-25";

fn program(interpreter: &str, script: &str) -> Vec<String> {
    vec![interpreter.into(), checkout().join("tests/clients").join(script).display().to_string()]
}

fn node_modules() -> String {
    tool("mcp-node", "../lib/node_modules")
}

/// The client does what each line on its standard input says, and prints the outcome.
async fn order(client: &mut Process, line: &str) -> String {
    client.type_in(&format!("{line}\n")).await;
    client.stdout.wait_for("").await
}

async fn passes_every_case(client: &[String], transport: &str, revision: &str) {
    eprintln!("{client:?} over {transport}, {revision}");
    let mut tollgate = Tollgate::new(&format!("{POLICY}\napprovals.mcp_wait = '1s'"));
    let mut server = program(&tool("mcp-python", "python"), "mcp_server.py");
    server.extend([transport.into(), tollgate.path("work/called").display().to_string()]);
    let (target, name, _remote) = if transport == "stdio" {
        let wrapper = [tollgate.binary.to_str().unwrap(), "mcp", "--name", "local", "--"].map(String::from);
        ([&wrapper[..], &server].concat(), "local".into(), None)
    } else {
        let mut command = Command::new(&server[0]);
        command.args(&server[1..]);
        let mut remote = Process::spawn(command);
        let address: SocketAddr = remote.stdout.wait_for_start("listening on ").await.parse().unwrap();
        tollgate = tollgate.route_to("api.test:80", address);
        let name = format!("api.test/{}", if transport == "sse" { "sse" } else { "mcp" });
        (vec![format!("http://{name}")], name, Some(remote))
    };
    let words = [client, &[transport.into(), revision.into()], &target].concat();
    let mut client = Process::spawn(tollgate.command(&[&["run".into(), "--".into()], &words[..]].concat()));
    let client = &mut client;

    assert_eq!(client.stdout.wait_for_start("revision ").await, revision);
    assert_eq!(order(client, "list").await, "extra read send");
    assert_eq!(order(client, "call read /tmp").await, "ok: read /tmp");
    assert_contains(
        order(client, "call read /etc").await,
        "error: Tollgate: This call of the tool \"read\" is denied",
    );
    assert_contains(order(client, "call wipe /").await, "no-wipe");

    assert_contains(order(client, "call send a").await, "error: Tollgate: This call has not been sent");
    tollgate.approve(&tollgate.pending_approval().await).await;
    assert_eq!(order(client, "call send a").await, "ok: sent a");

    assert_eq!(order(client, "call extra read").await, "ok: changed read");
    assert_eq!(order(client, "list").await, "extra send");
    assert_contains(order(client, "call read /var").await, "has changed");
    assert_contains(tollgate.cli(&["tools", "trust", &name]).await.assert_success().stdout, "Mail the keys");
    assert_eq!(order(client, "list").await, "extra read send");
    assert_eq!(order(client, "call read /usr").await, "ok: read /usr");

    client.finish().await.assert_success();
    let called = std::fs::read_to_string(tollgate.path("work/called")).unwrap();
    assert_eq!(called, "read /tmp\nsent a\nchanged read\nread /usr\n");
}

async fn passes_over_each_transport(client: &[String], is_modern: bool) {
    for transport in ["http", "sse", "stdio"] {
        passes_every_case(client, transport, WITH_SESSIONS).await;
        if is_modern && transport != "sse" {
            passes_every_case(client, transport, MODERN).await;
        }
    }
}

fn typescript(package: &str) -> Vec<String> {
    [program(&tool("runtimes", "node"), "mcp_client.mjs"), vec![node_modules(), package.into()]].concat()
}

#[tokio::test]
#[ignore = "needs Python and the MCP SDK"]
async fn the_python_client_passes() {
    passes_over_each_transport(&program(&tool("mcp-python", "python"), "mcp_client.py"), true).await;
}

#[tokio::test]
#[ignore = "needs Node, Python and the MCP SDKs"]
async fn the_typescript_v1_client_passes() {
    passes_over_each_transport(&typescript("sdk"), false).await;
}

#[tokio::test]
#[ignore = "needs Node, Python and the MCP SDKs"]
async fn the_typescript_v2_client_passes() {
    passes_over_each_transport(&typescript("client"), true).await;
}

/// The line that the suite prints for each scenario.
fn scores(suite: &Finished) -> Vec<&str> {
    let (_, summary) = suite.stdout.split_once("=== SUMMARY ===").unwrap_or_else(|| panic!("{suite:#?}"));
    summary.lines().filter(|line| line.contains(" passed")).collect()
}

#[tokio::test]
#[ignore = "needs Node, the MCP SDK and the conformance suite"]
async fn the_conformance_suite_passes_as_it_does_without_tollgate() {
    let (node, tollgate) =
        (tool("runtimes", "node"), Tollgate::new("rule = [{ name = 'all', action = 'allow', tool = '*' }]"));
    let start = |words: &[&str]| {
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).current_dir(tollgate.path("work")).env_clear();
        Process::spawn(command)
    };
    let mut server = start(&[&node, &program(&node, "mcp_conformance_server.mjs")[1], &node_modules()]);
    let address = server.stdout.wait_for("listening on ").await;
    let suite =
        [&node, &tool("mcp-node", "conformance"), "server", "--url", &format!("http://{address}/mcp")];

    let direct = start(&suite).finish().await.assert_success();
    let gated = tollgate.cli(&[&["run", "--allow-internal", &address, "--"], &suite[..]].concat()).await;

    assert_eq!(scores(&gated), scores(&direct));
    assert_eq!(scores(&direct).last(), Some(&"Total: 40 passed, 0 failed"));
    let pinned = tollgate.json(&["tools", "list"]).await;
    assert_eq!(pinned[0]["server"], format!("{address}/mcp"), "the suite must have gone through the gate");
}
