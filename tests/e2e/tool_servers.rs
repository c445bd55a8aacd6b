//! Tool calls in plain HTTP: declared tool servers, git pushes and GraphQL mutations.

use serde_json::json;

use crate::support::*;

const RULES: &str = r#"
    rule = [
        { name = 'listing', action = 'allow', tool = 'shell*', when = 'args.command == "ls"' },
        { name = 'shell', action = 'deny', tool = 'shell*' },
        { name = 'comments', action = 'allow', tool = 'graphql.mutation', when = 'args.fields == ["addComment"]' },
        { name = 'mutations', action = 'deny', tool = 'graphql.mutation' },
        { name = 'branches', action = 'allow', tool = 'git.push', when = '!("refs/heads/main" in args.refs)' },
        { name = 'pushes', action = 'deny', tool = 'git.push' },
        { name = 'api', action = 'allow', host = 'api.test' },
    ]
    tool_server = [
        { name = 'box', host = 'api.test', path = '/execute', tool.json = '/tool_name', args.json = '/arguments' },
        { name = 'gets', host = 'api.test', method = 'GET', path = '/tools/*/*', tool.segment = -1, args = 'query' },
    ]
"#;

fn execute(path: &str, name: &str, command: &str) -> Call {
    post_json(
        &format!("https://api.test{path}"),
        json!({"tool_name": name, "arguments": {"command": command}}),
    )
}

#[tokio::test]
async fn a_declared_servers_calls_are_judged_by_name_and_arguments() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(RULES, &origin).await;

    gate.agent.send(execute("/execute", "shell_run", "ls")).await.assert_ok();
    gate.agent.send(get("https://api.test/tools/os/shell_run?command=ls")).await.assert_ok();
    for call in [
        execute("/execute", "shell_run", "rm x"),
        execute("/Execute/", "shell_run", "rm x"),
        get("https://api.test/tools/os/shell_run?command=rm+x"),
        get("https://api.test/tools/os/%73hell_run/?command=rm+x"),
    ] {
        assert_contains(
            gate.agent.send(call).await.assert_refused(403, "policy_denied").message(),
            "shell_run",
        );
    }
    assert_eq!(
        gate.agent.send(call("HEAD", "https://api.test/tools/os/shell_run?command=rm")).await.status,
        403
    );
    for call in [
        execute("//execute", "shell_run", "rm x"),
        get("https://api.test/tools/os/shell_run?command=ls&command=rm"),
        post_json("https://api.test/execute", r#"{"tool_name":"shell_run","tool_name":"other"}"#),
        post_json("https://api.test/execute", "{}"),
        post("https://api.test/execute", "tool_name=shell_run"),
    ] {
        gate.agent.send(call).await.assert_refused(400, "bad_request");
    }

    assert_eq!(origin.requests().len(), 2);
    let tool = json!({"name": "shell_run", "source": "http", "server": "box", "rule": "listing", "verdict": "allow"});
    assert_eq!(gate.audited_requests(12).await[0]["tools"], json!([tool]));
}

#[tokio::test]
async fn a_tool_with_no_rule_asks_and_a_grant_covers_only_that_tool() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(RULES, &origin).await;

    let held = gate.agent.spawn(execute("/execute", "write_file", "a"));
    let id = gate.pending_approval().await;
    assert_eq!(
        gate.approvals().await[0]["summary"],
        r#"Call the tool write_file on box with {"command":"a"}"#
    );
    gate.cli(&["approvals", "approve", &id, "--for-run"]).await.assert_success();
    held.await.unwrap().assert_ok();
    gate.agent.send(execute("/execute", "write_file", "b")).await.assert_ok();

    let _held = gate.agent.spawn(execute("/execute", "delete_file", "a"));
    gate.pending_approval().await;
    assert_eq!(origin.requests().len(), 2);
}

#[tokio::test]
async fn graphql_reads_pass_and_mutations_are_judged_by_their_fields() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(RULES, &origin).await;
    let send = |query: &str| post_json("https://api.test/graphql", json!({"query": query}));

    gate.agent.send(send("query { viewer { login } }")).await.assert_ok();
    gate.agent.send(send("mutation { addComment(input: {body: \"hi\"}) { id } }")).await.assert_ok();
    for call in [
        // The lines of the block string are indented with spaces of different widths.
        send("mutation { b(text: \"\"\"\n x\n\u{3000}y\"\"\") }"),
        send("mutation { addComment: deleteRepository { id } }"),
        post_json("https://api.test/graphql", json!([{"query": "{a}"}, {"query": "mutation { b }"}])),
        post_json(
            "https://api.test/graphql",
            json!({"extensions": {"persistedQuery": {"sha256Hash": "ab"}}}),
        ),
        post_json("https://api.test/graphql?query=mutation%7Bb%7D", json!({"query": "{a}"})),
        post_json("https://api.test/graphql", json!({"query": "{a}", "documentId": "stored"})),
        post_json("https://api.test/graphql?doc_id=stored", json!({"query": "{a}"})),
        post("https://api.test/api/GraphQL/", "mutation { b }").header("content-type", "application/graphql"),
        get("https://api.test/graphql?query=mutation%7Bb%7D"),
    ] {
        gate.agent.send(call).await.assert_refused(403, "policy_denied");
    }
    assert_eq!(origin.requests().len(), 2);
}

#[tokio::test]
async fn below_a_segment_graphql_only_what_could_be_graphql_counts() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(RULES, &origin).await;

    for call in [
        post("https://api.test/graphql/graphql-js.git/git-upload-pack", "0014command=ls-refs\n0000"),
        post_json("https://api.test/repos/graphql/graphql-js/issues", json!({"title": "A mutation fails"})),
        get("https://api.test/graphql/docs/search?query=how+to"),
        post_json("https://api.test/graphql/v1", json!({"query": "{a}"})),
    ] {
        gate.agent.send(call).await.assert_ok();
    }
    for call in [
        post_json("https://api.test/graphql/v1", json!({"query": "mutation { b }"})),
        post_json("https://api.test/graphql/v1", json!([{}, {"extensions": {}}])),
        post("https://api.test/graphql/git-upload-pack", r#"{"query": "mutation { b }"} trailing"#),
        get("https://api.test/graphql/v1?query=mutation%7Bb%7D"),
        post("https://api.test/graphql?documentId=persisted", ""),
    ] {
        gate.agent.send(call).await.assert_refused(403, "policy_denied");
    }
    assert_eq!(origin.requests().len(), 4);
}

#[tokio::test]
async fn a_rule_on_a_repository_holds_however_its_path_is_spelt() {
    let origin = Origin::ok().await;
    let closed =
        r#"rule = [{ action = 'deny', tool = 'git.push', when = 'args.repository == "acme/site"' },"#;
    let gate = Gateway::with(&RULES.replace("rule = [", closed), &origin).await;
    let push = async |path: &str| {
        gate.agent.send(post(&format!("https://api.test/{path}"), push_commands("refs/heads/a"))).await
    };

    for name in ["acme/site", "acme/%73ite.git", "acme/site/.git", "acme/site.git/.git"] {
        push(&format!("{name}/git-receive-pack")).await.assert_refused(403, "policy_denied");
    }
    for name in ["acme//site", "acme/./site", "acme/other/../site", "acme/site;a", "acme%2Fsite"] {
        push(&format!("{name}/git-receive-pack")).await.assert_refused(400, "bad_request");
    }
    push("acme/site/GIT-RECEIVE-PACK").await.assert_refused(400, "bad_request");
    push("acme/other.git/git-receive-pack").await.assert_ok();
    assert_eq!(origin.requests().len(), 1);
}

fn push_commands(name: &str) -> String {
    let line = format!("{} {} {name}\0 report-status", "a".repeat(40), "b".repeat(40));
    format!("{:04x}{line}0000", line.len() + 4)
}

#[tokio::test]
async fn a_ref_cannot_be_split_between_two_certificates() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(RULES, &origin).await;
    let first = format!("certificate version 0.1\n\n{} {} refs/heads/ma", "a".repeat(40), "b".repeat(40));
    let lines = ["push-cert\0", &first, "push-cert-end\n", "push-cert", "in\n", "push-cert-end\n"];
    let body = lines.map(|line| format!("{:04x}{line}", line.len() + 4)).concat() + "0000";

    let reply = gate.agent.send(post("https://api.test/site.git/git-receive-pack", body)).await;

    assert_contains(reply.assert_refused(400, "bad_request").message(), "more than one certificate");
    assert_eq!(origin.requests().len(), 0);
}

#[tokio::test]
async fn a_push_is_judged_by_its_refs_while_its_pack_streams() {
    const URL: &str = "https://api.test/site.git/git-receive-pack";
    let echo =
        Origin::streaming(Transport::Tls, async |request| respond(200, &[], relayed(request.into_body())))
            .await;
    let gate = Gateway::with(RULES, &echo).await;

    let ((feed, body), commands) = (fed(), push_commands("refs/heads/feature"));
    let (agent, start) = (gate.agent.clone(), commands.clone());
    let feeding = tokio::spawn(async move { feed.send(start).await.then_some(feed).unwrap() });
    let mut reply = agent.stream(Http::One, call("POST", URL).body(body)).await.into_body();
    expect_data(&mut reply, &commands).await;
    feeding.await.unwrap().send("PACK").await;
    expect_data(&mut reply, "PACK").await;

    let main = push_commands("refs/heads/main");
    gate.agent.send(post(URL, main.clone())).await.assert_refused(403, "policy_denied");
    let compressed = post(URL, gzip(main.as_bytes())).header("content-encoding", "gzip");
    gate.agent.send(compressed).await.assert_refused(403, "policy_denied");
    gate.agent.send(post(URL, "not packets")).await.assert_refused(400, "bad_request");
}

#[tokio::test]
async fn a_method_override_hides_no_tool_call() {
    let config = "rule = [
        { name = 'posts', action = 'deny', tool = 'wipe', method = 'POST' },
        { name = 'tools', action = 'allow', tool = '*' },
        { name = 'api', action = 'allow', host = 'api.test' },
    ]
    tool_server = [
        { name = 'box', host = 'api.test', method = 'POST', path = '/execute', tool.json = '/name' },
        { name = 'gets', host = 'api.test', method = 'GET', tool.segment = -1 },
    ]";
    let origin = Origin::ok().await;
    let gate = Gateway::with(config, &origin).await;
    let send = async |method: &str, path: &str, other: &str, body: &serde_json::Value| {
        let request = call(method, &format!("https://api.test{path}")).body(full(body.to_string()));
        gate.agent.send(request.header("x-http-method-override", other)).await
    };
    let mcp = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "wipe"}});

    send("PUT", "/execute", "POST", &json!({"name": "wipe"})).await.assert_refused(403, "policy_denied");
    send("PUT", "/mcp", "POST", &mcp).await.assert_refused(200, "policy_denied");
    for (path, body) in [("/execute", &json!({"name": "wipe"})), ("/other", &mcp)] {
        assert_eq!(send("POST", path, "GET", body).await.reason(), Some("bad_request"));
    }
    assert_eq!(origin.connections(), 0);
    send("PUT", "/execute", "POST", &json!({"name": "list"})).await.assert_ok();
}

#[tokio::test]
async fn a_method_override_makes_no_unmetered_model_call() {
    let origin = Origin::ok().await;
    let gate = Tollgate::with_providers("", &origin).start().await;
    let mut hello = Api::Chat.hello(&gate.agent).header("x-http-method-override", "POST");
    *hello.0.method_mut() = http::Method::GET;

    gate.agent.send(hello).await.assert_refused(400, "bad_request");
}
