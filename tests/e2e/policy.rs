//! Rules, presets and `explain`.

use crate::support::*;

/// Each case is `METHOD URL`, the verdict, and the rule that should give it, if any.
async fn assert_verdicts(tollgate: &Tollgate, cases: &[(&str, &str, Option<&str>)]) {
    for &(request, verdict, rule) in cases {
        let (method, url) = request.split_once(' ').unwrap();
        let explained = tollgate.explain(method, url).await;
        assert_eq!(explained["verdict"], verdict, "{request}: {explained}");
        assert!(rule.is_none_or(|rule| explained["rule"] == rule), "{request}: {explained}");
        assert!(explained.get("reason").is_some(), "{explained}");
    }
}

#[tokio::test]
async fn an_empty_policy_denies() {
    let origin = Origin::ok().await;
    for config in ["", "rule = []\npolicy.presets = []"] {
        let gate = Gateway::with(config, &origin).await;
        gate.agent.send(get("https://api.test/")).await.assert_refused(403, "policy_denied");
    }
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn an_empty_list_of_hosts_does_not_mean_every_host() {
    let tollgate =
        Tollgate::new("policy.default = 'deny'\nrule = [{ name = 'none', action = 'allow', host = [] }]");
    let explained = tollgate.cli(&["explain", "GET", "https://api.test/", "--json"]).await;
    if explained.stdout.is_empty() {
        explained.assert_failure(&["host"]);
    } else {
        assert_eq!(explained.json()["verdict"], "deny");
    }
}

#[tokio::test]
async fn a_refusal_says_what_was_refused_and_by_which_rule() {
    let config = "rule = [{ name = 'no-writes', action = 'deny', host = 'api.test', method = 'PUT' }]";
    let gate = Tollgate::new(config).start().await;
    for http in BOTH_VERSIONS {
        let reply = gate.agent.send_over(http, call("PUT", "https://api.test/doc")).await;

        assert_eq!(reply.assert_refused(403, "policy_denied").json()["error"]["code"], "policy_denied");
        for part in ["PUT", "api.test", "no-writes"] {
            assert_contains(reply.message(), part);
        }
    }
}

#[tokio::test]
async fn the_first_match_wins_and_globs_keep_to_their_bounds() {
    let tollgate = Tollgate::new(
        "policy.default = 'deny'
         rule = [
            { name = 'secrets', action = 'deny', host = 'api.test', path = '/repos/*/secrets' },
            { name = 'reads', action = 'allow', host = 'api.test', method = ['GET', 'HEAD'], path = '/repos/**' },
            { name = 'writes', action = 'ask', host = 'api.test' },
            { name = 'cdn', action = 'allow', host = ['*.cdn.test', 'odd.test:8443'] },
         ]",
    );
    let cases = [
        ("GET https://api.test/repos/a/secrets", "deny", Some("secrets")),
        ("GET https://api.test/repos/a/b/secrets", "allow", Some("reads")),
        ("HEAD https://api.test/repos/a?x=1", "allow", Some("reads")),
        ("POST https://api.test/repos/a", "ask", Some("writes")),
        ("GET https://api.test/repository", "ask", Some("writes")),
        ("GET https://api.test:8443/repos/a", "deny", None),
        ("GET https://a.cdn.test/", "allow", Some("cdn")),
        ("GET http://a.b.cdn.test/", "allow", Some("cdn")),
        ("GET https://cdn.test/", "deny", None),
        ("GET https://evilcdn.test/", "deny", None),
        ("GET https://a.cdn.test.evil.test/", "deny", None),
        ("GET https://odd.test:8443/", "allow", Some("cdn")),
        ("GET https://odd.test/", "deny", None),
    ];
    assert_verdicts(&tollgate, &cases).await;
}

#[tokio::test]
async fn an_always_rule_tightens_wherever_it_stands() {
    let tollgate = Tollgate::new(
        "rule = [
            { name = 'purge', action = 'deny', host = 'api.test', path = '/purge' },
            { name = 'broad', action = 'allow', host = 'api.test' },
            { name = 'deletes', action = 'ask', host = '*.test', method = 'DELETE', always = true },
         ]",
    );
    let cases = [
        ("GET https://api.test/a", "allow", Some("broad")),
        ("DELETE https://api.test/a", "ask", Some("deletes")),
        ("DELETE https://api.test/purge", "deny", Some("purge")),
    ];
    assert_verdicts(&tollgate, &cases).await;
}

#[tokio::test]
async fn the_provider_presets_allow_only_what_is_metered_or_free() {
    let tollgate = Tollgate::new("policy = { default = 'deny', presets = ['openai', 'anthropic'] }");
    let cases = [
        ("POST https://api.openai.com/v1/chat/completions", "allow", None),
        ("POST https://api.openai.com/v1/responses", "allow", None),
        ("GET https://api.openai.com/v1/models", "allow", None),
        ("POST https://api.anthropic.com/v1/messages?beta=true", "allow", None),
        ("POST https://api.anthropic.com/v1/messages/count_tokens", "allow", None),
        ("POST https://api.openai.com/v1/batches", "allow", None),
        ("POST https://api.openai.com/v1/fine_tuning/jobs", "deny", None),
        ("POST https://api.openai.com/v1/videos", "deny", None),
        ("POST https://api.openai.com/v1/images/generations", "allow", None),
        ("POST https://api.anthropic.com/v1/messages/batches", "allow", None),
    ];
    assert_verdicts(&tollgate, &cases).await;
}

#[tokio::test]
async fn the_users_rules_come_before_presets() {
    let tollgate = Tollgate::new(
        "policy.presets = 'openai'
         rule = [{ name = 'mine', action = 'ask', host = 'api.openai.com', path = '/v1/responses' }]",
    );
    assert_verdicts(&tollgate, &[("POST https://api.openai.com/v1/responses", "ask", Some("mine"))]).await;
}

#[tokio::test]
async fn explain_judges_a_tool_call_by_its_name_and_arguments() {
    let tollgate = Tollgate::new(
        r#"rule = [
            { name = 'api', action = 'allow', host = 'api.test' },
            { name = 'shell', action = 'ask', tool = 'shell_*', when = '!args.command.matches("^(ls|pwd)$")' },
            { name = 'tools', action = 'allow', tool = '*' },
        ]"#,
    );
    for (args, verdict) in [(r#"{"command":"ls"}"#, "allow"), (r#"{"command":"rm"}"#, "ask"), ("{}", "ask")] {
        let command =
            ["explain", "POST", "https://api.test/", "--tool", "shell_run", "--args", args, "--json"];
        assert_eq!(tollgate.cli(&command).await.json()["verdict"], verdict, "{args}");
    }
}

#[tokio::test]
async fn a_condition_sees_the_request_and_the_run() {
    let origin = Origin::ok().await;
    let config = r#"
        [[rule]]
        name = "refunds"
        action = "allow"
        host = "api.test"
        when = '''request.method == "POST" && request.host == "api.test" && request.port == 443
            && request.path == "/refund" && request.headers["x-team"] == "support"
            && request.json.cents <= 500 && run.spent_usd < 1.0'''
    "#;
    let gate = Gateway::with(config, &origin).await;
    let refund =
        |team, body| gate.agent.send(post_json("https://api.test/refund", body).header("x-team", team));

    refund("support", r#"{"cents":500}"#).await.assert_ok();
    refund("support", r#"{"cents":501}"#).await.assert_refused(403, "policy_denied");
    refund("sales", r#"{"cents":1}"#).await.assert_refused(403, "policy_denied");
    refund("support", r#"{"dollars":1}"#).await.assert_refused(403, "policy_denied");

    assert_eq!(origin.requests().len(), 1);
}

#[tokio::test]
async fn a_condition_that_cannot_be_evaluated_never_loosens() {
    for (first, then, verdict) in
        [("deny", "allow", "deny"), ("ask", "allow", "ask"), ("allow", "deny", "deny")]
    {
        let tollgate = Tollgate::new(&format!(
            r#"rule = [
                {{ name = 'broken', action = '{first}', host = 'api.test', when = 'request.headers["x"] == "1"' }},
                {{ name = 'next', action = '{then}', host = 'api.test' }},
            ]"#
        ));
        assert_verdicts(&tollgate, &[("GET https://api.test/", verdict, None)]).await;
    }
}

#[tokio::test]
async fn a_mark_changes_what_the_run_may_do_next() {
    let config = r#"rule = [
        { name = 'inbox', action = 'allow', host = 'api.test', path = '/inbox', marks = 'untrusted' },
        { name = 'tainted', action = 'deny', host = 'api.test', when = '"untrusted" in run.marks' },
        { name = 'rest', action = 'allow', host = 'api.test' },
    ]"#;
    let gate = Gateway::with(config, &Origin::ok().await).await;
    let (_, other_run) = gate.create_run(&gate.server, &[]).await;

    gate.agent.send(get("https://api.test/send")).await.assert_ok();
    gate.agent.send(get("https://api.test/inbox")).await.assert_ok();

    gate.agent.send(get("https://api.test/send")).await.assert_refused(403, "policy_denied");
    other_run.send(get("https://api.test/send")).await.assert_ok();
}

#[tokio::test]
async fn a_profile_inherits_only_the_always_rules() {
    let config = "
        rule = [
            { name = 'no-deletes', action = 'deny', host = 'api.test', method = 'DELETE', always = true },
            { name = 'top', action = 'allow', host = 'api.test', path = '/top' },
        ]
        [profile.ci]
        limits.budget_usd = 2
        rule = [{ name = 'ci', action = 'allow', host = 'api.test', path = '/ci' }]
    ";
    let gate = Gateway::with(config, &Origin::ok().await).await;
    let (run, agent) = gate.create_run(&gate.server, &["--profile", "ci"]).await;

    agent.send(get("https://api.test/ci")).await.assert_ok();
    agent.send(get("https://api.test/top")).await.assert_refused(403, "policy_denied");
    agent.send(call("DELETE", "https://api.test/ci")).await.assert_refused(403, "policy_denied");
    gate.agent.send(get("https://api.test/ci")).await.assert_refused(403, "policy_denied");
    assert_usd(&gate.json(&["runs", "show", &run]).await["budget_usd"], 2.0);
}

#[tokio::test]
async fn a_gateway_says_that_flags_do_not_reach_it_only_where_the_remedy_names_one() {
    let config = "rule = [{ name = 'no --allow', action = 'deny', host = 'denied.test' }]";
    let gate = Tollgate::new(config).start().await;
    for (host, times) in [("other.test", 1), ("denied.test", 0)] {
        let reply = gate.agent.send(get(&format!("http://{host}/"))).await;
        let message = reply.assert_refused(403, "policy_denied").message();
        assert_eq!(message.matches("No flag adds").count(), times, "{message}");
    }
}
