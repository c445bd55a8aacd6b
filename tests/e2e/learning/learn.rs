use super::*;
use crate::mcp::fake::Fake;

/// Learns from the gateway's run, and has `check` pass the result.
async fn learn(gate: &Gateway, requests: usize) -> String {
    gate.audited_requests(requests).await;
    let policy = gate.cli(&["learn", &gate.run]).await.assert_success().stdout;
    let checked = gate.json(&["check", "--config", &write_policy(gate, &policy)]).await;
    assert!(checked["tests"].as_u64() > Some(1), "{checked}");
    policy
}

async fn assert_verdicts(tollgate: &Tollgate, cases: &[(&str, &str)]) {
    let path = tollgate.path("policy.toml").display().to_string();
    for (case, verdict) in cases {
        let args = Vec::from_iter(["explain", "--config", &path].into_iter().chain(case.split(' ')));
        assert_eq!(tollgate.json(&args).await["verdict"], *verdict, "{case}");
    }
}

#[tokio::test]
async fn reads_are_allowed_writes_ask_and_what_a_rule_denied_stays_denied() {
    let origin = Origin::ok().await;
    let gate = observing("rule = [{ name = 'boss', action = 'deny', path = '/users/1' }]", &origin).await;
    send_all(
        &gate.agent,
        &["GET /users/17?q=private", "HEAD /users/18", "GET /users/1", "POST /users/17/mail", "GET /a/*"],
    )
    .await;

    let policy = learn(&gate, 5).await;

    let rules = "# Saw 1 write. Change \"ask\" to \"allow\" if no person need agree.
[[rule]]
name = \"post-api.test\"
action = \"ask\"
host = \"api.test\"
method = \"POST\"
path = \"/users/*/mail\"

# Saw 2 reads.
[[rule]]
name = \"read-api.test\"
action = \"allow\"
host = \"api.test\"
method = [\"GET\", \"HEAD\"]
path = \"/users/*\"
";
    assert_contains(&policy, rules);
    assert_contains(&policy, "#   GET https://api.test/a/*\n");
    assert_lacks(&policy, "private");
    let cases = [
        ("GET api.test/users/99", "allow"),
        ("POST api.test/users/99/mail", "ask"),
        ("GET api.test/users/1", "deny"),
        ("GET api.test/users/17/keys", "deny"),
        ("DELETE api.test/users/17", "deny"),
        ("GET api.test/a/b", "deny"),
    ];
    assert_verdicts(&gate, &cases).await;
}

#[tokio::test]
async fn the_output_is_the_users_config_and_what_was_learned() {
    let origin = Origin::ok().await;
    let tollgate = Tollgate::new("").route("api.test:443", &origin);
    let own = r#"
# Agreed with finance. ⚠️
[limits]
budget_usd = 0.50   # a run

[policy]
allow_observe = true

[[rule]]
name = "never-met"
action = "deny"
path = "/users/0"

[[rule]]
name = "no-export"
action = "deny"
when = '"export" in request.query'

[[credential]]
name = "api"
env = "API_KEY"
secret = { file = "api.key" }
host = "api.test"

[[rule]]
name = "search"
action = "allow"
host = "api.test"
path = "/search"
price_usd = 0.01    # their list price
"#;
    std::fs::write(tollgate.path("api.key"), "real-key-0123456789abcdef").unwrap();
    let original = tollgate.config_text() + own;
    tollgate.write_config(&original);
    let gate = start_observed(tollgate).await;
    send_all(&gate.agent, &["GET /users/1", "GET /users/1?export=1", "GET /dump?export=1", "GET /search"])
        .await;

    let policy = learn(&gate, 4).await;

    let (kept, learned) = policy.split_once("# Learned from 4 calls").unwrap();
    let expected = original
        .replace("allow_observe = true\n", "allow_observe = true\ndefault = \"deny\"\n")
        .replace("\"api.key\"", &format!("{:?}", gate.path("api.key")))
        .replace("\"shared.key\"", &format!("{:?}", gate.path("shared.key")));
    assert_eq!(kept.trim(), expected.trim());
    assert_contains(learned, "# Saw 2 calls under no-export (deny).\n# Saw 1 call under search (allow).\n");
    assert_eq!(learned.matches("[[rule]]").count(), 1);
    let cases = [
        ("GET api.test/users/2", "allow"),
        ("GET api.test/users/0", "deny"),
        ("GET api.test/users/1?export=1", "deny"),
        ("GET api.test/dump", "deny"),
    ];
    assert_verdicts(&gate, &cases).await;
}

#[tokio::test]
async fn an_mcp_server_is_opened_and_its_tools_ask() {
    let server = Fake::start().await;
    let gate =
        observing("rule = [{ name = 'no-wipe', action = 'deny', tool = 'wipe' }]", &server.origin).await;
    for name in ["read", "wipe", "*\"\n[[rule]]"] {
        call_tool(&gate.agent, name).await;
    }

    assert_contains(learn(&gate, 3).await, "tool = \"read\"");

    let cases = [
        ("POST api.test/mcp", "allow"),
        ("POST api.test/mcp --tool read", "ask"),
        ("POST api.test/mcp --tool wipe", "deny"),
        ("POST api.test/mcp --tool other", "ask"),
    ];
    assert_verdicts(&gate, &cases).await;
}

#[tokio::test]
async fn children_count_and_a_refused_call_opens_nothing() {
    let gate = Gateway::with("rule = [{ action = 'allow', path = '/open/*' }]", &Origin::ok().await).await;
    let (child, _) = gate.create_run(&gate.server, &["--parent", &gate.run]).await;
    let (_, grandchild) = gate.create_run(&gate.server, &["--parent", &child]).await;
    let (other, stranger) = gate.create_run(&gate.server, &[]).await;
    gate.cli(&["learn", &other]).await.assert_failure(&["nothing to learn"]);
    gate.cli(&["learn", "run_none"]).await.assert_failure(&["there is no run"]);
    send_all(&grandchild, &["GET /open/family"]).await;
    send_all(&stranger, &["GET /open/stranger"]).await;
    send(&gate.agent, "GET /closed").await.assert_refused(403, "policy_denied");

    // Without its rule, what the family did must be learned anew.
    gate.write_config(gate.config_text().replace("/open/*", "/elsewhere"));

    assert_contains(learn(&gate, 3).await, "refused as policy_denied\n#   GET https://api.test/closed\n");

    let cases = [
        ("GET api.test/open/family", "allow"),
        ("GET api.test/open/stranger", "deny"),
        ("GET api.test/closed", "deny"),
    ];
    assert_verdicts(&gate, &cases).await;
}

#[tokio::test]
async fn a_log_of_several_pages_reads_the_same_through_a_gateway() {
    let mut gate = observing("", &Origin::ok().await).await;
    let admin = gate.admin().await;
    let far =
        Tollgate::on_sqlite("").env("TOLLGATE_URL", &admin.url("/")).env("TOLLGATE_TOKEN", &admin.token);
    let mut connection = gate.agent.open("api.test:443", Http::Two).await;
    for path in (0..1005).map(|id| format!("items/{id}")).chain(["last".into()]) {
        connection.send(get(&format!("https://api.test/{path}"))).await.assert_ok();
    }

    let policy = learn(&gate, 1006).await;

    assert_contains(&policy, "path = [\"/items/*\", \"/last\"]");
    let from_afar = far.json(&["learn", &gate.run]).await;
    assert_eq!((&from_afar["run"], &from_afar["left_out"]), (&json!(gate.run), &json!(0)));
    let learned = |text: &str| text.split_once("# Learned from").unwrap().1.to_owned();
    assert_eq!(learned(from_afar["policy"].as_str().unwrap()), learned(&policy));
    let replayed = far.json(&["replay", &gate.run, "--config", &write_policy(&far, &policy)]).await;
    assert_eq!(json!([replayed["calls"], replayed["unchanged"], replayed["unjudged"]]), json!([1006, 0, []]));
    assert!(replayed["changed"].as_array().unwrap().iter().all(|change| change["verdict"] == "allow"));
}

#[tokio::test]
async fn a_run_at_a_gateway_warns_that_local_rules_do_not_apply() {
    let mut gate = Gateway::with("", &Origin::ok().await).await;
    let admin = gate.admin().await;
    for (config, warns) in [("", false), (ALLOW_API, true)] {
        let laptop = Tollgate::on_sqlite(config)
            .env("TOLLGATE_URL", &admin.url("/"))
            .env("TOLLGATE_TOKEN", &admin.token);
        let ran = laptop.cli(&["run", "--isolation", "off", "--", "true"]).await.assert_success();
        assert_eq!(ran.stderr.contains("do not apply"), warns, "{}", ran.stderr);
    }
}

#[tokio::test]
async fn learn_adds_to_the_config_that_the_run_had() {
    let origin = Origin::ok_over(Transport::Plain).await;
    // Without the config, only SQLite's store is found.
    let tollgate = Tollgate::on_sqlite("limits.budget_usd = 0.5").route("api.test:80", &origin);
    tollgate.put("work/policy.toml", "");
    let summary = tollgate.run(&["--observe"], "request GET http://api.test/").finish().await.stderr;

    let mut learn = tollgate.command(&["learn", "last"]);
    learn.env_remove("TOLLGATE_CONFIG");
    let learned = Process::spawn(learn).finish().await.assert_success();

    assert_contains(learned.stdout, "budget_usd = 0.5");
    assert_lacks(summary, "> policy.toml");
}

#[tokio::test]
async fn a_tool_that_only_sends_a_request_is_asked_about_once_as_that_request() {
    let origin = Origin::new(Transport::Tls, async |seen| {
        if seen.target != "/v1/chat/completions" {
            return ok("{}");
        }
        let function = json!({ "name": seen.json()["messages"][0]["content"], "arguments": "{}" });
        let message = json!({ "role": "assistant", "tool_calls": [{ "id": "1", "type": "function", "function": function }] });
        let reply = json!({
            "model": "gpt-4o-mini", "choices": [{ "index": 0, "message": message, "finish_reason": "tool_calls" }],
            "usage": { "prompt_tokens": 1, "completion_tokens": 1 },
        });
        respond(200, &[("content-type", "application/json")], full(reply.to_string()))
    })
    .await;
    let tollgate =
        Tollgate::new(MAY_OBSERVE).route("api.test:443", &origin).route("api.openai.com:443", &origin);
    let gate = start_observed(tollgate).await;
    let mut requests = 0;
    for (tool, sends) in [("send_mail", true), ("wipe_disk", false), ("run_bash", true)] {
        let messages = json!([{ "role": "user", "content": tool }]);
        let body = json!({ "model": "gpt-4o-mini", "max_tokens": 10, "messages": messages });
        gate.agent.send(post_json("https://api.openai.com/v1/chat/completions", body)).await.assert_ok();
        if sends {
            send(&gate.agent, "POST /mail").await.assert_ok();
        }
        requests += 1 + usize::from(sends);
        gate.audited_requests(requests).await;
    }

    learn(&gate, requests).await;

    let cases = [
        ("POST api.openai.com/v1/chat/completions --tool send_mail", "allow"),
        ("POST api.test/mail", "ask"),
        ("POST api.openai.com/v1/chat/completions --tool wipe_disk", "ask"),
        ("POST api.openai.com/v1/chat/completions --tool run_bash", "ask"),
    ];
    assert_verdicts(&gate, &cases).await;
}
