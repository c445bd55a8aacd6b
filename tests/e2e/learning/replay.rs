use super::*;
use crate::mcp::fake::Fake;

/// A run that made these requests in this order, all of them allowed.
async fn after(requests: &[&str]) -> Gateway {
    let origin = Origin::ok().await;
    let gate = Gateway::to(&origin).await;
    for (done, request) in requests.iter().enumerate() {
        send(&gate.agent, request).await.assert_ok();
        gate.audited_requests(done + 1).await;
    }
    gate
}

/// Each finding's action, count, and new verdict or why there is none.
async fn replay(gate: &Gateway, policy: &str) -> Value {
    let report = gate.json(&["replay", &gate.run, "--config", &write_policy(gate, policy)]).await;
    let findings = ["changed", "unjudged"].into_iter().flat_map(|list| report[list].as_array().unwrap());
    findings
        .map(|one| json!([one["action"], one["count"], one.get("verdict").unwrap_or(&one["why"])]))
        .collect()
}

#[tokio::test]
async fn changed_verdicts_are_listed_with_like_calls_together() {
    let gate = after(&["GET /a", "DELETE /b", "DELETE /b", "GET /c?all=1"]).await;
    gate.agent.send(get("http://tollgate.internal/run")).await.assert_ok();
    send(&gate.agent, "GET /a").await.assert_ok();
    gate.audited_requests(6).await;
    assert_eq!(replay(&gate, ALLOW_API).await, json!([]));

    let tighter = r#"rule = [
        { name = 'deletes', action = 'ask', method = 'DELETE' },
        { action = 'allow', method = 'GET', when = '!("all" in request.query)' },
    ]"#;

    assert_eq!(
        replay(&gate, tighter).await,
        json!([["DELETE https://api.test/b", 2, "ask"], ["GET https://api.test/c", 1, "deny"]])
    );
    let text = gate.cli(&["replay", &gate.run, "--config", &write_policy(&gate, tighter)]).await.stdout;
    assert_contains(&text, "allow -> ask   2x  DELETE https://api.test/b  by the rule \"deletes\"");
    assert_contains(
        &text,
        &format!("5 calls of {}: 2 unchanged, 3 would change, 0 cannot be judged.", gate.run),
    );
}

#[tokio::test]
async fn a_call_is_unjudged_only_where_what_was_not_kept_could_decide() {
    let gate = after(&["POST /refunds", "POST /notes", "GET /refunds", "GET /find?token=abc"]).await;

    let policy = r#"rule = [
        { name = 'large', action = 'ask', path = '/refunds', when = 'request.method == "POST" && request.json.amount > 50' },
        { name = 'short', action = 'allow', path = '/notes', when = 'size(request.json.text) < 50' },
        { name = 'token', action = 'deny', path = '/find', when = 'request.query.token == "abc"' },
        { action = 'allow' },
    ]"#;

    assert_eq!(
        replay(&gate, policy).await,
        json!([
            ["POST https://api.test/refunds", 1, "the rule \"large\" reads the body, which was not kept"],
            ["GET https://api.test/find", 1, "the rule \"token\" reads the query, which was not kept whole"],
        ])
    );
}

#[tokio::test]
async fn marks_are_worked_out_under_the_new_config() {
    let gate = after(&["POST /before", "GET /mail", "POST /after"]).await;
    let policy = r#"rule = [
        { name = 'mail', action = 'allow', path = '/mail', marks = 'private' },
        { name = 'leak', action = 'deny', method = 'POST', when = '"private" in run.marks' },
        { action = 'allow' },
    ]"#;
    assert_eq!(replay(&gate, policy).await, json!([["POST https://api.test/after", 1, "deny"]]));

    let unsure = policy.replace("marks = 'private'", "marks = 'private', when = '\"x\" in request.headers'");
    let why = "the rule \"leak\" reads marks that depend on a call that cannot be judged";
    assert_eq!(replay(&gate, &unsure).await, json!([["POST https://api.test/after", 1, why]]));
}

#[tokio::test]
async fn tool_calls_are_judged_by_name_and_not_by_their_arguments() {
    let server = Fake::start().await;
    let rules =
        |more: &str| format!("rule = [{more} {{ action = 'allow', tool = '*' }}, {{ action = 'allow' }}]");
    let gate = Gateway::with(&rules(""), &server.origin).await;
    for name in ["read", "send", "wipe"] {
        call_tool(&gate.agent, name).await;
    }
    gate.audited_requests(3).await;

    let more = "{ action = 'deny', tool = 'wipe' }, { name = 'to', action = 'ask', tool = 'send', when = 'has(args.to)' },";

    let action = |name| format!("POST https://api.test/mcp, the tool {name} on api.test/mcp");
    let why = "the rule \"to\" reads the tool's arguments, which were not kept";
    assert_eq!(
        replay(&gate, &rules(more)).await,
        json!([[action("wipe"), 1, "deny"], [action("send"), 1, why]])
    );
}

#[tokio::test]
async fn a_profile_that_the_new_config_lacks_can_be_replaced() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(&format!("profile.ci.{ALLOW_API}"), &origin).await;
    let (run, agent) = gate.create_run(&gate.server, &["--profile", "ci"]).await;
    send_all(&agent, &["GET /"]).await;
    gate.audited_requests(1).await;
    let args = ["replay", &run, "--config", &write_policy(&gate, ALLOW_API)];
    assert_eq!(gate.json(&args).await["unchanged"], 1);

    write_policy(&gate, &format!("profile.other.policy.default = 'deny'\n{ALLOW_API}"));
    gate.cli(&args).await.assert_failure(&["no profile \"ci\"", "--profile"]);
    assert_eq!(gate.json(&[&args[..], &["--profile", "default"]].concat()).await["unchanged"], 1);
}
