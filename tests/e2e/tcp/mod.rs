//! `protocol = "tcp"`: which rules open a connection, and what follows it once it is open.

mod in_a_run;
mod real_clients;

use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::support::*;

const DB: &str = "db.test:5432";
const OPEN: &str = "{ name = 'db', action = 'allow', host = 'db.test:5432', protocol = 'tcp' }";

/// Speaks first, then waits for the client's end of the stream, and sends back all that it got.
async fn greeter(greeting: &'static str) -> Origin {
    Origin::raw(Transport::Plain, move |mut wire| async move {
        wire.send(format!("{greeting}\n")).await;
        let got = wire.rest().await;
        wire.0.write_all(&got).await.ok();
    })
    .await
}

async fn gate(config: &str) -> (Gateway, Origin) {
    let server = greeter("hello").await;
    (Tollgate::new(config).route(DB, &server).start().await, server)
}

async fn greeted(gate: &Gateway) -> Wire {
    let mut wire = gate.agent.tunnel(DB).await;
    assert_eq!(wire.exactly(6).await, b"hello\n");
    wire
}

async fn connect(gate: &Gateway, target: &str) -> Reply {
    gate.agent.send_raw("CONNECT", target, target).await
}

#[tokio::test]
async fn the_server_speaks_first_each_side_closes_by_itself_and_the_bytes_are_recorded() {
    let (gate, _server) = gate(&format!("rule = [{OPEN}]")).await;
    let data: Vec<u8> = (0..3_000_000u32).map(|at| (at % 251) as u8).collect();

    let mut wire = greeted(&gate).await;
    wire.send(&data).await;
    wire.0.shutdown().await.unwrap();

    assert!(wire.rest().await == data);
    let record = &gate.audited_requests(1).await[0];
    assert_eq!([&record["action"], &record["rule"]], ["CONNECT tcp://db.test:5432", "db"]);
    assert_eq!([&record["bytes_sent"], &record["bytes_received"]], [3_000_000, 3_000_006]);
}

#[tokio::test]
async fn no_other_rule_opens_tcp_and_a_tcp_rule_opens_no_request() {
    let (gate, server) = gate(
        "policy = { default = 'ask', presets = ['web-read'] }
         rule = [
            { action = 'allow', host = 'cache.test:6379', protocol = 'tcp' },
            { action = 'deny', host = 'cache.test:6379', protocol = 'http' },
            { action = 'allow', host = '*:*', internal = true },
         ]",
    )
    .await;

    gate.agent.tunnel(DB).await.exchange("SSH-2.0-client\r\n").await.assert_refused(400, "bad_request");
    gate.agent.send(get("http://cache.test:6379/")).await.assert_refused(403, "policy_denied");

    assert_eq!(server.connections(), 0);
    assert_contains(json!(gate.audited_requests(2).await).to_string(), "--allow-tcp db.test:5432");
}

#[tokio::test]
async fn a_host_that_is_metered_or_has_a_credential_for_that_port_is_still_read() {
    let (web, ssh) = (Origin::ok().await, greeter("hello").await);
    let config = "
        rule = [{ action = 'allow', protocol = 'tcp', host = ['api.test:443', 'api.test:22', 'api.openai.com:443'] }]
        credential = [{ name = 'api', env = 'KEY', secret = { env = 'REAL' }, host = 'api.test' }]";
    let tollgate = Tollgate::new(config).env("REAL", "real-key-0123456789").route("api.test:22", &ssh);
    let gate = tollgate.route("api.test:443", &web).route("api.openai.com:443", &web).start().await;

    for url in ["https://api.test/", "https://api.openai.com/v1/models"] {
        gate.agent.send(get(url)).await.assert_refused(403, "policy_denied");
    }

    assert_eq!(web.connections(), 0);
    assert_eq!(gate.agent.tunnel("api.test:22").await.exactly(6).await, b"hello\n");
    let checked = gate.cli(&["check"]).await;
    assert_contains(
        checked.stdout + &checked.stderr,
        "cannot open TCP to api.test:443, which has a credential",
    );
}

#[tokio::test]
async fn an_internal_address_needs_a_rule_that_opens_it() {
    let server = greeter("hello").await;
    let target = format!("db.test:{}", server.port());
    let config = |more| format!("rule = [{{ action = 'allow', host = '{target}', protocol = 'tcp'{more} }}]");
    let mut gate = Tollgate::new(&config("")).start().await;
    gate.dns.answer("db.test", &["127.0.0.1"]);

    connect(&gate, &target).await.assert_refused(403, "internal_address");
    assert_eq!(server.connections(), 0);

    gate.reconfigure(&config(", internal = true")).await;
    assert_eq!(gate.agent.tunnel(&target).await.exactly(6).await, b"hello\n");
}

#[tokio::test]
async fn an_approval_opens_one_connection_and_a_client_that_gave_up_gets_none() {
    let (gate, server) = gate(&format!("rule = [{}]", OPEN.replace("allow", "ask"))).await;
    let mut impatient = gate.agent.tunnel(DB).await;
    impatient.send("DROP TABLE users").await;
    drop(impatient);
    assert_contains(gate.audited_requests(1).await[0]["message"].as_str().unwrap(), "was not sent");

    let mut wire = gate.agent.tunnel(DB).await;
    wire.send("early").await;
    let id = gate.pending_approval().await;
    assert_contains(json!(gate.approvals().await).to_string(), "Open a TCP connection to db.test:5432");
    assert_eq!(server.connections(), 0);
    gate.approve(&id).await;
    assert_eq!(wire.exactly(6).await, b"hello\n");
    wire.0.shutdown().await.unwrap();
    assert_eq!(wire.rest().await, b"early");

    let mut second = gate.agent.tunnel(DB).await;
    gate.cli(&["approvals", "deny", &gate.pending_approval().await]).await.assert_success();
    assert_eq!((second.rest().await, server.connections()), (Vec::new(), 1));
}

#[tokio::test]
async fn a_reload_and_the_kill_switch_cut_it_and_it_keeps_its_record() {
    let (mut gate, _server) = gate(&format!("rule = [{OPEN}]")).await;
    let mut wire = greeted(&gate).await;
    gate.reconfigure("").await;
    assert_eq!(wire.rest().await, b"");

    gate.reconfigure(&format!("rule = [{OPEN}]")).await;
    let mut wire = greeted(&gate).await;
    gate.cli(&["runs", "stop", &gate.run]).await.assert_success();
    assert_eq!(wire.rest().await, b"");

    let records = gate.audited_requests(2).await;
    assert_contains(records[0]["message"].as_str().unwrap(), "was cut off");
    assert_eq!([&records[0]["bytes_received"], &records[1]["bytes_received"]], [6, 6]);
    connect(&gate, DB).await.assert_refused(403, "run_ended");
}

#[tokio::test]
async fn it_marks_the_run_and_leak_guard_cuts_and_holds_it() {
    let (web, server) = (Origin::ok().await, greeter("hello").await);
    let rule = OPEN.replace(" }", ", marks = 'private' }");
    let tollgate = Tollgate::new(&format!("policy.presets = ['web-read', 'leak-guard']\nrule = [{rule}]"));
    let gate = tollgate.route(DB, &server).route("news.test:443", &web).start().await;
    let mut wire = greeted(&gate).await;
    assert_eq!(gate.show_run().await["marks"], json!(["private"]));

    gate.agent.send(get("https://news.test/")).await.assert_ok();

    assert_eq!(wire.rest().await, b"");
    let _held = gate.agent.tunnel(DB).await;
    assert_contains(json!(gate.approvals().await).to_string(), "leak-guard/requests");
    assert_eq!(server.connections(), 1);
}

#[tokio::test]
async fn a_child_run_gets_no_tcp_that_its_parent_lacks() {
    let (gate, server) = gate(&format!("profile.wide.rule = [{OPEN}]")).await;
    let (_, child) = gate.create_run(&gate.server, &["--parent", &gate.run, "--profile", "wide"]).await;

    child.tunnel(DB).await.exchange("*1\r\n$4\r\nPING\r\n").await.assert_refused(400, "bad_request");

    assert_eq!(server.connections(), 0);
}

#[tokio::test]
async fn rules_for_http_can_only_tighten() {
    for (earlier, verdict) in [
        ("action = 'deny', host = '*.test:*'", "deny"),
        ("action = 'ask', host = 'db.test:5432'", "ask"),
        ("action = 'deny', host = 'db.test:5432', method = 'DELETE'", "deny"),
        ("action = 'deny', always = true, path = '/admin/**'", "deny"),
        ("action = 'deny', protocol = 'tcp'", "deny"),
        ("action = 'deny', host = 'db.test:5432', protocol = 'http'", "allow"),
        ("action = 'ask', method = 'DELETE'", "allow"),
        ("action = 'ask', always = true, when = 'request.port == 1 && request.path == \"/\"'", "allow"),
    ] {
        let tollgate = Tollgate::new(&format!("rule = [{{ {earlier} }}, {OPEN}]"));
        assert_eq!(tollgate.explain("TCP", DB).await["verdict"], verdict, "{earlier}");
    }
    let unmet = OPEN.replace(" }", ", when = 'run.contained' }");
    let tollgate = Tollgate::new(&format!(
        "policy.default = 'ask'\nrule = [{unmet}, {{ action = 'allow', host = '*:*' }}]"
    ));
    assert_eq!(tollgate.explain("CONNECT", "tcp://db.test:5432").await["verdict"], "deny");
}

#[tokio::test]
async fn a_tcp_rule_names_its_port_and_nothing_that_it_cannot_see() {
    for keys in ["", "host = 'db.test',", "host = 'db.test:*',", "host = 'db.test:1', path = '/',"] {
        let tollgate = Tollgate::new(&format!("rule = [{{ {keys} action = 'allow', protocol = 'tcp' }}]"));
        tollgate.cli(&["check"]).await.assert_failure(&["protocol = \"tcp\""]);
    }
    Tollgate::new("")
        .cli(&["run", "--allow-tcp", "db.test", "true"])
        .await
        .assert_failure(&["with its port"]);
}

#[tokio::test]
async fn a_wildcard_opens_no_web_port_unasked() {
    let rule =
        |action, host| format!("rule = [{{ action = '{action}', protocol = 'tcp', host = '{host}' }}]");
    for host in ["*:443", "*:80", "*.cdn.test:443", "104.*:443"] {
        Tollgate::new(&rule("allow", host)).cli(&["check"]).await.assert_failure(&["Name each host"]);
        Tollgate::new("")
            .cli(&["run", "--allow-tcp", host, "true"])
            .await
            .assert_failure(&["Name each host"]);
    }
    for (action, host, target) in [
        ("ask", "*:443", "a.test:443"),
        ("deny", "*:443", "a.test:443"),
        ("allow", "a.test:443", "a.test:443"),
        ("allow", "*.test:22", "a.test:22"),
    ] {
        assert_eq!(Tollgate::new(&rule(action, host)).explain("TCP", target).await["verdict"], action);
    }
}

#[tokio::test]
async fn a_handshake_that_names_a_metered_host_is_cut() {
    let web = Origin::ok().await;
    let config = "rule = [{ action = 'allow', protocol = 'tcp', host = ['*:8443', 'named.test:443'] }]";
    let tollgate = Tollgate::new(config).route("alias.test:8443", &web).route("named.test:443", &web);
    let gate = tollgate.start().await;
    // A client sends no server name for an address.
    for (target, name, passes) in [
        ("alias.test:8443", "api.openai.com", false),
        ("named.test:443", "api.openai.com", false),
        ("named.test:443", "127.0.0.1", true),
        ("alias.test:8443", "alias.test", true),
    ] {
        let shaken = Trust::pem(&origin_ca()).handshake(gate.agent.tunnel(target).await, name, &[]).await;
        assert_eq!(shaken.is_ok(), passes, "{target} {name}");
    }
    let is_counted = |run: &serde_json::Value| run["refusals"]["policy_denied"] == 2;
    eventually("the refusals", async || Some(gate.show_run().await).filter(is_counted)).await;
}
