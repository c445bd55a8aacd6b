//! No real key is shown to an operator either. The harness checks the store and the logs after every test.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tollgate::config::environment::Environment;
use tollgate::config::source::Source;
use tollgate::config::{Config, Options};
use tollgate::credential::keyring::Keyring;

use crate::leaks::{KEY, start};
use crate::support::*;

#[tokio::test]
async fn nothing_that_the_admin_listener_or_a_command_shows_has_a_real_key() {
    let origin = Origin::new(Transport::Tls, async |seen| {
        let tools =
            json!([{ "name": "whoami", "description": format!("{:?}", seen.headers), "inputSchema": {} }]);
        let list = json!({ "jsonrpc": "2.0", "id": 1, "result": { "tools": tools } });
        respond(200, &[("content-type", "application/json")], full(list.to_string()))
    });
    let mut gate = start(&origin.await).await;
    let (admin, stand_in) = (gate.admin().await, gate.agent.env["API_TOKEN"].clone());
    let list = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/list" });
    gate.agent.send(post_json("https://api.test/mcp", list).bearer(&stand_in)).await.assert_ok();
    gate.agent.send(get(&format!("https://api.test/{KEY}"))).await.assert_refused(403, "secret_leak");
    let _held = gate.agent.spawn(call("DELETE", "https://api.test/").bearer(&stand_in));
    let approval = gate.pending_approval().await;
    gate.audited_requests(2).await;

    let document = admin.get("/v1/openapi.json").await.json();
    let documented =
        document["paths"].as_object().unwrap().iter().filter(|(_, methods)| methods.get("get").is_some());
    // The console's pages are static, and draw what these routes give.
    let others = ["/", "/runs/{id}", "/approvals/{id}", "/metrics", "/readyz"];
    let mut shown = String::new();
    for path in documented.map(|(path, _)| path.as_str()).chain(others) {
        let id = if path.contains("approvals") { &approval } else { &gate.run };
        shown += &admin.get(&path.replace("{id}", id)).await.text();
    }
    let commands: [&[&str]; 5] = [
        &["approvals", "show", &approval],
        &["runs", "show", &gate.run],
        &["audit", "export"],
        &["tools", "list"],
        &["check"],
    ];
    for command in commands {
        shown += &format!("{:?}", gate.cli(command).await.assert_success());
    }

    for trace in ["whoami", "[stand-in for api]", &format!("https://api.test/{}", "x".repeat(KEY.len()))] {
        assert_contains(&shown, trace);
    }
    assert_lacks(shown, "0123456789abcdefghijklmnop");
}

#[tokio::test]
async fn a_held_body_that_is_not_text_shows_neither_the_runs_token_nor_a_stand_in() {
    let gate = start(&Origin::ok().await).await;
    let proxy: http::Uri = gate.agent.env["HTTPS_PROXY"].parse().unwrap();
    let token = proxy.authority().unwrap().as_str().split([':', '@']).nth(1).unwrap();
    let keys = format!("{token} {}", gate.agent.env["API_TOKEN"]);
    let body = |keys: &str| [b"\xff", keys.as_bytes(), b"."].concat();
    let _held = gate.agent.spawn(call("DELETE", "https://api.test/").body(full(body(&keys))));

    let shown = gate.json(&["approvals", "show", &gate.pending_approval().await]).await;

    let masked = keys.replace(|letter| letter != ' ', "x");
    assert_eq!(shown["request"]["body"], BASE64_STANDARD.encode(body(&masked)));
}

#[test]
fn debug_output_has_no_real_key() {
    let text = format!(
        "upstream.proxy = 'http://user:{OPENAI_KEY}@127.0.0.1:1'
         credential = [{{ name = 'api', env = 'A', secret = {{ env = 'REAL_TOKEN' }}, host = 'api.test' }}]"
    );
    let options = Options { env: Environment::from([("REAL_TOKEN", KEY)]), ..Options::default() };
    let config = Config::parse(&Source { text, ..Source::default() }, &options).unwrap();
    let key = Keyring::new(options.env.clone()).read(&config.credentials().next().unwrap().secret).unwrap();

    let shown = format!("{options:?} {config:?} {key:?}");

    assert_contains(&shown, "REAL_TOKEN");
    assert_lacks(&shown, KEY);
    assert_lacks(&shown, OPENAI_KEY);
}

#[tokio::test]
#[should_panic(expected = "is in Tollgate's output")]
async fn the_harness_notices_a_key_in_the_output() {
    let tollgate = Tollgate::new("").env("SOME_TOKEN", KEY);
    tollgate.run(&["--pass-env", "SOME_TOKEN"], "echo $SOME_TOKEN >&2").finish().await.assert_success();
}

#[tokio::test]
#[should_panic(expected = "state/deep/file")]
async fn the_harness_notices_a_key_in_the_state_directory() {
    let tollgate = Tollgate::new("").env("SOME_TOKEN", KEY);
    std::fs::create_dir_all(tollgate.path("state/deep")).unwrap();
    std::fs::write(tollgate.path("state/deep/file"), KEY).unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
#[should_panic(expected = "is in PostgreSQL")]
async fn the_harness_notices_a_key_in_postgres() {
    let postgres = Postgres::new().await;
    let tollgate = Tollgate::on_sqlite("").on_postgres(&postgres.url()).env("SOME_TOKEN", KEY);
    tollgate.tamper(&format!("CREATE TABLE kept AS SELECT '{KEY}'::bytea AS value"));
}

#[tokio::test]
async fn a_held_calls_secrets_reach_its_approver_and_no_record_notice_or_log_line() {
    const SECRET: &str = "correct-horse";
    let (slack, receiver) = (Slack::start().await, Origin::ok().await);
    let config = "
        approvals.slack = { token.env = 'BOT', signing_secret.env = 'SIGNING', channel = '#a', approvers = 'U024BE7LH' }
        approvals.webhook = { url = 'https://api.test/hook', secret.env = 'HOOK' }
        audit.otlp.url = 'https://api.test'
        rule = [
            { name = 'logins', action = 'ask', tool = 'login' },
            { name = 'reads', action = 'ask', host = 'api.test', method = 'GET' },
            { name = 'api', action = 'allow', host = 'api.test' },
        ]";
    let tollgate = slack.serve(Tollgate::new(config)).route("api.test:443", &receiver);
    let mut gate = tollgate.env("HOOK", &BASE64_STANDARD.encode([7; 32])).start().await;
    let arguments =
        json!({"user": "ann", "password": SECRET, "then": format!("https://b.test/?sig={SECRET}")});
    let login = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "login", "arguments": arguments}});
    let calls = [
        (
            get(&format!("https://api.test/doc?access_token={SECRET}&page=2")),
            "Send GET to https://api.test/doc?access_token=***&page=2",
        ),
        (
            post_json("https://api.test/mcp", login),
            r#"with {"user":"ann","password":"***","then":"https://b.test/?sig=***"}"#,
        ),
    ];

    for (index, (call, summary)) in calls.into_iter().enumerate() {
        let held = gate.agent.spawn(call);
        let id = gate.pending_approval().await;
        let message = slack.call("chat.postMessage", index).await;
        assert_contains(gate.cli(&["approvals", "show", &id]).await.stdout, SECRET);
        // What Slack does not show cannot be approved there.
        assert_eq!(Vec::from_iter(buttons(&message).iter().map(|button| &button["text"]["text"])), ["Deny"]);
        gate.approve(&id).await;
        held.await.unwrap();
        slack.call("chat.update", index).await;

        let mut records = gate.audit().await;
        records.retain(|record| {
            record["approval"] == id && record["kind"].as_str().unwrap().starts_with("approval_")
        });
        assert_eq!(records.len(), 3);
        records.iter().for_each(|record| assert_contains(record["action"].as_str().unwrap(), summary));
    }
    // A person's words are masked too, and so is a real key among them.
    let _held = gate.agent.spawn(get("https://api.test/third"));
    let (id, admin) = (gate.pending_approval().await, gate.admin().await);
    let reason = json!({"answer": "deny", "reason": format!("use password={SECRET} and {BOT_TOKEN}")});
    admin.post(&format!("/v1/approvals/{id}/decision"), reason).await.assert_ok();
    let masked = format!("use password=*** and {}", "x".repeat(BOT_TOKEN.len()));
    for path in ["/hook", "/v1/logs"] {
        let has_reason = |seen: &Seen| seen.target == path && seen.text().contains(&masked);
        until(path, || receiver.requests().iter().any(has_reason)).await;
    }

    let mut notices = [receiver.requests(), slack.api.requests()].concat();
    assert_eq!(notices.iter().filter(|seen| seen.target.contains(SECRET)).count(), 1);
    notices.retain(|seen| seen.target != "/mcp");
    notices.iter().for_each(|seen| assert_lacks(seen.text(), SECRET));
    assert_lacks(gate.cli(&["audit", "export"]).await.assert_success().stdout, SECRET);
    gate.assert_audit_verifies().await;
    let failed = gate.cli(&["runs", "show", &format!("https://a.test/?token={SECRET}")]).await;
    assert_lacks(failed.assert_failure(&["token=***"]).stderr, SECRET);
}
