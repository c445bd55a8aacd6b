//! Calls that wait for a person.

use super::*;

async fn approval_of(gate: &Gateway, tool: &str) -> String {
    eventually(tool, async || {
        let is_it = |approval: &Value| approval["summary"].as_str().unwrap().contains(tool);
        Some(gate.approvals().await.into_iter().find(is_it)?["id"].as_str()?.to_owned())
    })
    .await
}

async fn until_joined(gate: &Gateway) {
    let is_join = |record: &Value| record["message"].as_str().is_some_and(|text| text.contains("joined"));
    eventually("the resend", async || gate.audit().await.into_iter().find(is_join)).await;
}

#[tokio::test]
async fn text_streams_and_the_reply_is_settled_while_its_call_waits() {
    let (gate, _origin) = start(RULES).await;
    for (api, keep_alive) in [(Api::Chat, ": keep-alive"), (Api::Messages, "event: ping")] {
        let mut body = gate.agent.stream(Http::Two, asking_for("deploy", api, true, &gate)).await.into_body();
        let id = approval_of(&gate, "deploy").await;
        let before = read_until(&mut body, keep_alive).await;
        assert!(before.contains("Sure.") && !before.contains("deploy"), "{before}");
        gate.settled_run().await;

        gate.approve(&id).await;
        read_until(&mut body, "deploy").await;
        drain(body).await.unwrap();
    }
    assert_usd(&gate.show_run().await["spent_usd"], 2.0 * CALL_USD);
}

#[tokio::test]
async fn the_model_is_told_why_a_person_said_no() {
    let (gate, _origin) = start(RULES).await;
    let held = gate.agent.spawn(asking_for("deploy", Api::Messages, false, &gate));
    let id = gate.pending_approval().await;
    gate.cli(&["approvals", "deny", &id, "--reason", "not on a Friday"]).await.assert_code(0);
    let reply = held.await.unwrap().json();
    assert_contains(reply["content"][1]["text"].as_str().unwrap(), "not on a Friday");
    assert_eq!(reply["stop_reason"], "end_turn");
}

#[tokio::test]
async fn a_client_that_gives_up_and_resends_gets_the_same_reply() {
    for stream in [false, true] {
        // Only one call fits, so a second reservation would be refused.
        let (gate, origin) = start(&format!("limits.budget_usd = 0.1015\n{RULES}")).await;
        let request = || asking_for("deploy,mail", Api::Chat, stream, &gate);
        let first = gate.agent.spawn(request());
        gate.approve(&approval_of(&gate, "deploy").await).await;
        let id = approval_of(&gate, "mail").await;
        first.abort();

        let again = gate.agent.spawn(request().header("x-stainless-retry-count", "1"));
        until_joined(&gate).await;
        gate.approve(&id).await;

        let reply = patiently("the reply", again).await.unwrap();
        assert!(calls(reply.assert_ok(), "deploy") && calls(&reply, "mail"));
        assert_eq!(origin.model_calls().len(), 1);
        assert_usd(&gate.settled_run().await["spent_usd"], CALL_USD);
        gate.agent.send(request()).await.assert_refused(402, "budget_exhausted");
    }
}

#[tokio::test]
async fn one_approval_releases_a_call_to_one_client() {
    let (gate, origin) = start(RULES).await;
    let request = || asking_for("deploy", Api::Responses, false, &gate);
    let first = gate.agent.spawn(request());
    let id = gate.pending_approval().await;
    let second = gate.agent.spawn(request());
    eventually("two copies", async || (gate.approvals().await[0]["copies"] == 2).then_some(())).await;
    gate.approve(&id).await;

    let mut replies = [first.await.unwrap(), second.await.unwrap()];
    replies.sort_by_key(|reply| reply.status);
    assert!(calls(replies[0].assert_ok(), "deploy"));
    replies[1].assert_refused(403, "superseded");
    assert_eq!(origin.model_calls().len(), 1);
}

#[tokio::test]
async fn the_same_call_in_two_replies_needs_two_approvals() {
    let (gate, _origin) = start(RULES).await;
    let held =
        [Api::Chat, Api::Responses].map(|api| gate.agent.spawn(asking_for("deploy", api, false, &gate)));
    let has_both = async || gate.approvals().await.first().filter(|first| first["copies"] == 2).cloned();
    let first = eventually("two copies", has_both).await;
    gate.approve(first["id"].as_str().unwrap()).await;
    let second = gate.pending_approval().await;
    until("one reply", || held.iter().filter(|reply| reply.is_finished()).count() == 1).await;
    gate.approve(&second).await;
    for reply in held {
        assert!(calls(reply.await.unwrap().assert_ok(), "deploy"));
    }
}

#[tokio::test]
async fn another_run_does_not_get_a_held_reply() {
    let (gate, origin) = start(RULES).await;
    let (_, other) = gate.create_run(&gate.server, &[]).await;
    let request = || post_json("https://api.openai.com/v1/chat/completions", Api::Chat.request(false));
    let _held = gate.agent.spawn(request().header("x-calls", "deploy"));
    gate.pending_approval().await;
    let _also_held = other.spawn(request().header("x-calls", "deploy"));
    until("a second call", || origin.model_calls().len() == 2).await;
}

#[tokio::test]
async fn one_approval_covers_the_call_in_the_reply_and_the_mcp_call_that_follows() {
    let (provider, server) = (Origin::new(Transport::Tls, call_tools).await, Origin::ok().await);
    let rules = RULES.replace("[\n", "[{ action = 'allow', host = 'api.test' },\n");
    let gate = Tollgate::with_providers(&rules, &provider).route("api.test:443", &server).start().await;
    let held = gate.agent.spawn(asking_for("deploy", Api::Chat, true, &gate));
    gate.approve(&gate.pending_approval().await).await;
    assert!(calls(&held.await.unwrap(), "deploy"));

    let params = json!({ "name": "deploy", "arguments": { "n": "0" } });
    let message = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
    gate.agent.send(post_json("https://api.test/mcp", &message)).await.assert_ok();
    let _repeated = gate.agent.spawn(post_json("https://api.test/mcp", &message));
    gate.pending_approval().await;
    assert_eq!(server.requests().len(), 1);
}

#[tokio::test]
async fn an_approval_in_a_reply_does_not_answer_a_safeguard_that_it_did_not_show() {
    let (provider, server) = (Origin::new(Transport::Tls, call_tools).await, Origin::ok().await);
    let rules = r#"policy.marks = 'private'
        rule = [
            { action = 'allow', host = 'api.test' },
            { name = 'ask-first', action = 'ask', tool = 'deploy' },
            { name = 'leaks', action = 'ask', always = true, tool = '*', when = 'tool.source == "mcp" && "private" in run.marks' },
        ]"#;
    let gate = Tollgate::with_providers(rules, &provider).route("api.test:443", &server).start().await;
    let held = gate.agent.spawn(asking_for("deploy", Api::Chat, false, &gate));
    gate.approve(&gate.pending_approval().await).await;
    held.await.unwrap().assert_ok();

    let params = json!({ "name": "deploy", "arguments": { "n": "0" } });
    let message = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
    let held = gate.agent.spawn(post_json("https://api.test/mcp", &message));

    let id = gate.pending_approval().await;
    assert_contains(gate.cli(&["approvals", "show", &id]).await.stdout, "marked \"private\"");
    assert!(server.requests().is_empty());
    gate.approve(&id).await;
    held.await.unwrap().assert_ok();
}

#[tokio::test]
async fn one_persons_approval_does_not_cover_an_mcp_call_that_needs_two() {
    let (provider, server) = (Origin::new(Transport::Tls, call_tools).await, Origin::ok().await);
    let more = r#"[{ action = 'allow', host = 'api.test' },
        { action = 'ask', tool = 'deploy', when = 'tool.source == "mcp"', min_approvers = 2 },
    "#;
    let rules = RULES.replace("[\n", more);
    let gate = Tollgate::with_providers(&rules, &provider).route("api.test:443", &server).start().await;
    let held = gate.agent.spawn(asking_for("deploy", Api::Chat, true, &gate));
    gate.approve(&gate.pending_approval().await).await;
    assert!(calls(&held.await.unwrap(), "deploy"));

    let params = json!({ "name": "deploy", "arguments": { "n": "0" } });
    let message = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params });
    let _held = gate.agent.spawn(post_json("https://api.test/mcp", &message));

    gate.pending_approval().await;
    assert_eq!(server.connections(), 0);
}

#[tokio::test]
async fn a_call_that_waits_for_another_in_its_reply_is_judged_by_the_rules_at_its_release() {
    let (mut gate, _origin) = start(RULES).await;
    let held = gate.agent.spawn(asking_for("ls,deploy", Api::Chat, false, &gate));
    let id = approval_of(&gate, "deploy").await;
    let stricter = RULES.replace("tool = 'rm'", "tool = ['rm', 'ls']");
    gate.reconfigure(&format!("policy.presets = ['openai']\n{TEST_PRICE}\n{stricter}")).await;

    gate.approve(&id).await;

    let reply = held.await.unwrap();
    assert!(calls(&reply, "deploy") && !calls(&reply, "ls"), "{}", reply.text());
}
