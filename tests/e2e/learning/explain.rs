use super::*;

const RULES: &str = "rule = [
    { name = 'elsewhere', action = 'allow', host = 'other.test' },
    { name = 'port', action = 'allow', host = 'api.test:8443' },
    { name = 'reads', action = 'allow', method = 'GET' },
    { name = 'docs', action = 'allow', path = '/docs/**' },
    { name = 'small', action = 'allow', when = 'request.json.amount < 5' },
    { name = 'unsure', action = 'allow', when = 'request.json.missing' },
    { name = 'api', action = 'allow', host = 'api.test' },
    { name = 'never-reached', action = 'deny' },
    { name = 'safeguard', action = 'ask', method = 'POST', always = true },
    { name = 'shell', action = 'deny', tool = 'bash' },
]";

#[tokio::test]
async fn each_rule_before_the_match_says_why_it_did_not_fit() {
    let tollgate = Tollgate::new(RULES);
    let args = ["explain", "POST", "https://api.test/pay", "--body", r#"{"amount": 9}"#, "--tool", "pay"];

    let explained = tollgate.json(&args).await;

    let mut steps = Vec::from_iter(
        explained["trace"]
            .as_array()
            .unwrap()
            .iter()
            .map(|step| json!([step["rule"], step["matched"], step["why"]])),
    );
    let unsure = steps.remove(5);
    assert_eq!((&unsure[0], &unsure[1]), (&json!("unsure"), &Value::Null));
    assert_contains(unsure[2].as_str().unwrap(), "could not be evaluated");
    assert_eq!(
        Value::from(steps),
        json!([
            ["elsewhere", false, "no: `host` does not cover api.test"],
            ["port", false, "no: `host` does not cover port 443"],
            ["reads", false, "no: `method` does not cover POST"],
            ["docs", false, "no: `path` does not cover /pay"],
            ["small", false, "no: `when` is false"],
            ["api", true, "matches"],
            ["safeguard", true, "matches, and applies in any order"],
            ["shell", false, "no: `tool` does not cover pay"],
            [null, true, "applies, since no rule took its place"],
        ])
    );
    assert_eq!(
        json!([explained["verdict"], explained["rule"], explained["reason"]]),
        json!(["ask", "safeguard", null])
    );
    assert_contains(
        tollgate.cli(&args).await.stdout,
        "Rules on the tool call:\n  shell      deny  no: `tool`",
    );
}

#[tokio::test]
async fn explain_says_where_run_would_differ() {
    let gate = Gateway::with("", &Origin::ok().await).await;
    for (policy, differs) in [("", true), ("policy.default = 'deny'", false)] {
        let path = write_policy(&gate, policy);
        let said =
            gate.cli(&["explain", "GET", "https://new.test/", "--config", &path]).await.assert_success();
        assert!(said.stdout.starts_with("deny"), "{}", said.stdout);
        assert_eq!(said.stderr.contains("and gives: ask"), differs, "{}", said.stderr);
    }
}
