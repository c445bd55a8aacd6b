//! Mistakes get a message that names the cause, and harmless variations get none.

use crate::support::*;

const EXPLAIN: [&str; 3] = ["explain", "GET", "https://api.test/"];

#[tokio::test]
async fn an_unknown_key_is_shown_with_its_file_line_and_a_suggestion() {
    let tollgate = Tollgate::new("");
    tollgate.write_config("[limits]\nttl = '1h'\n\n\n\n\nbudget_uds = 1\n");

    tollgate.cli(&EXPLAIN).await.assert_failure(&["tollgate.toml:7", "budget_uds", "budget_usd"]);

    let run = tollgate.run(&[], "echo started").finish().await.assert_code(125);
    assert_eq!(run.stdout, "");
}

#[tokio::test]
async fn a_wrong_value_is_named() {
    let rule = |fields| format!("[[rule]]\nname = 'mine'\n{fields}");
    let allow = |field| rule(format!("action = 'allow'\nhost = 'api.test'\n{field}"));
    let tollgate = Tollgate::new("");
    for (config, cause) in [
        ("[limits".to_owned(), "tollgate.toml:1"),
        ("limits.budget_usd = -1".to_owned(), "-1"),
        ("limits.ttl = 'a while'".to_owned(), "a while"),
        ("proxy.listen = 'everywhere'".to_owned(), "everywhere"),
        ("policy.presets = ['opnai']".to_owned(), "openai"),
        (rule("host = 'api.test'".to_owned()), "action"),
        (rule("action = 'permit'\nhost = 'api.test'".to_owned()), "permit"),
        (rule("action = 'allow'\nhost = 'https://api.test/v1'".to_owned()), "https://api.test/v1"),
        (allow("when = 'request.method =='"), "request.method =="),
        (allow("internal = ['10.0.0.0/99']"), "10.0.0.0/99"),
    ] {
        tollgate.write_config(config);
        tollgate.cli(&EXPLAIN).await.assert_failure(&[cause]);
    }
}

#[tokio::test]
async fn a_file_that_is_not_there_is_named() {
    let tollgate = Tollgate::new("upstream.ca_files = 'absent.pem'");
    tollgate.cli(&["serve"]).await.assert_failure(&["absent.pem"]);
    tollgate.cli(&["serve", "--config", "absent.toml"]).await.assert_failure(&["absent.toml"]);
}

#[tokio::test]
async fn a_secret_that_is_not_there_is_named_and_its_calls_are_refused() {
    let origin = Origin::ok().await;
    let credential = "{ name = 'api', env = 'KEY', secret.env = 'UNSET_KEY', host = 'api.test' }";
    let gate = Gateway::with(&format!("credential = [{credential}]\n{ALLOW_API}"), &origin).await;

    let reply = gate.agent.send(get("https://api.test/").bearer(&gate.agent.env["KEY"])).await;

    reply.assert_refused(503, "unavailable");
    assert!(origin.requests().is_empty());
    assert_contains(gate.server.process.stderr.text(), "UNSET_KEY");
    assert_contains(gate.run(&[], "true").finish().await.stderr, "UNSET_KEY");
}

#[tokio::test]
async fn crlf_a_bom_and_letter_case_make_no_difference() {
    let origin = Origin::ok().await;
    let tollgate = Tollgate::new(
        "rule = [
            { name = 'deletes', action = 'deny', host = 'API.Test', method = 'delete' },
            { name = 'reads', action = 'allow', host = '*.TEST', method = ['Get', 'Delete'] },
        ]",
    )
    .route("Api.TEST:443", &origin);
    tollgate.write_config(format!("\u{feff}{}", tollgate.config_text().replace('\n', "\r\n")));
    let gate = tollgate.start().await;

    gate.agent.send(get("https://api.test/")).await.assert_ok();
    for method in ["DELETE", "delete"] {
        let reply = gate.agent.send(call(method, "https://api.test/")).await;
        assert!(matches!(reply.reason(), Some("policy_denied" | "bad_request")), "{reply:?}");
    }
    assert_eq!(gate.explain("delete", "https://API.test/").await["rule"], "deletes");
}

#[tokio::test]
async fn a_port_in_use_is_named_and_does_not_matter_to_run() {
    let taken = Origin::ok().await.address.to_string();
    let tollgate = Tollgate::new(&format!("proxy.listen = '{taken}'"));
    tollgate.cli(&["serve"]).await.assert_failure(&[&taken, "in use"]);
    tollgate.run(&[], "true").finish().await.assert_success();
}

#[tokio::test]
async fn a_command_that_is_not_found_is_named() {
    let finished = Tollgate::new("").cli(&["run", "--", "no-such-agent"]).await;
    finished.assert_code(125).assert_failure(&["no-such-agent", "not found"]);
}

#[tokio::test]
async fn a_wrong_argument_is_named() {
    let tollgate = Tollgate::new("");
    for command in [
        "runs show nonsense",
        "runs stop nonsense",
        "runs create --profile nonsense",
        "runs create --budget nonsense",
        "runs create --ttl nonsense",
        "approvals show nonsense",
        "approvals approve nonsense",
        "approvals deny nonsense",
        "explain GET nonsense://",
        "run --preset nonsense -- true",
    ] {
        tollgate.cli(&Vec::from_iter(command.split(' '))).await.assert_failure(&["nonsense"]);
    }
}

#[tokio::test]
async fn a_store_that_is_not_a_database_is_named() {
    let tollgate = Tollgate::on_sqlite("");
    std::fs::create_dir(tollgate.path("state")).unwrap();
    std::fs::write(tollgate.path("state/tollgate.db"), "not a database ".repeat(100)).unwrap();
    tollgate.cli(&["serve"]).await.assert_failure(&["tollgate.db"]);
}

#[tokio::test]
async fn a_malformed_request_is_refused_and_the_server_goes_on() {
    let gate = Gateway::to(&Origin::ok().await).await;

    for (method, target, cause) in [
        ("GET", "/not-a-proxy-request", "prox"),
        ("GET", "ftp://api.test/", "http:// or https://"),
        ("GET", "http://api.test:99999/", "port"),
        ("CONNECT", "api.test", "port"),
    ] {
        let reply = gate.agent.send_raw(method, target, "api.test").await;
        assert_contains(reply.assert_refused(400, "bad_request").message(), cause);
    }
    assert_eq!(gate.agent.dial().await.exchange("this is not HTTP\r\n\r\n").await.status, 400);
    let headers = "x: y\r\n".repeat(2000);
    assert_eq!(
        gate.agent.dial().await.exchange(format!("GET / HTTP/1.1\r\n{headers}\r\n")).await.status,
        431
    );

    gate.agent.send(get("https://api.test/")).await.assert_ok();
}

#[tokio::test]
async fn a_body_too_large_for_the_rule_that_must_read_it_is_refused() {
    let config = "rule = [{ name = 'reads', action = 'allow', host = 'api.test', when = 'request.json.ok' }]";
    let gate = Gateway::with(config, &Origin::ok().await).await;
    let mut wire = gate.agent.secure_tunnel("api.test:443", &[]).await;

    let reply =
        wire.exchange("POST / HTTP/1.1\r\nHost: api.test\r\nContent-Length: 9000000000\r\n\r\n{").await;

    reply.assert_refused(413, "too_large");
}
