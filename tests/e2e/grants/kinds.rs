//! What "for the run" covers, and what it does not.

use super::*;

#[tokio::test]
async fn a_comment_covers_comments_in_that_repository_and_nothing_else() {
    let gate = Gateway::with(ASK_ALL, &Origin::ok().await).await;
    const PATH: &str = "/repos/acme/2024/issues/8/comments";
    let form =
        |body| at("POST", PATH).header("content-type", "application/x-www-form-urlencoded").body(full(body));

    let covers = for_run(&gate, at("POST", "/repos/acme/2024/issues/7/comments")).await;

    assert_eq!(covers, json!(["POST /repos/acme/2024/issues/*/comments on api.test"]));
    assert!(!is_asked(&gate, at("POST", PATH)).await && !is_asked(&gate, form("body=hi")).await);
    for other in [
        at("DELETE", "/repos/acme/2024"),
        at("DELETE", PATH),
        at("POST", "/repos/acme/2025/issues/8/comments"),
        at("POST", "/repos/acme/2024/issues/*/comments"),
        at("POST", &format!("{PATH}?action=wipe")),
        at("POST", PATH).header("x-http-method-override", "DELETE"),
        at("POST", PATH).header("x-amz-target", "DeleteTable"),
        call("POST", &format!("http://api.test{PATH}")),
        form("%5Fmethod=DELETE"),
    ] {
        let what = format!("{} {}", other.0.method(), other.0.uri());
        assert!(is_asked(&gate, other).await, "{what}");
    }
    assert_eq!(offered(&gate, at("POST", "/repos/acme/2024/issues/8;/../../x/comments")).await, json!([]));
    let notes = offered(&gate, at("POST", "/api/v4/projects/12/issues/3/notes")).await;
    assert_eq!(notes, json!(["POST /api/v4/projects/12/issues/*/notes on api.test"]));
}

#[tokio::test]
async fn a_read_covers_the_reads_on_its_host() {
    let gate = Gateway::with(ASK_ALL, &Origin::ok().await).await;

    assert_eq!(for_run(&gate, at("GET", "/a")).await, json!(["reads (GET and HEAD) on api.test"]));

    assert!(!is_asked(&gate, at("HEAD", "/b/c?d=1")).await);
    for other in [at("POST", "/a"), at("GET", "/a?_method=DELETE"), at("GET", "/a").body(full("data"))] {
        assert!(is_asked(&gate, other).await);
    }
}

#[tokio::test]
async fn a_mutation_covers_its_fields_also_where_only_the_request_is_held() {
    let held_as_request = "rule = [{ action = 'allow', tool = '*' }, { action = 'ask', host = 'api.test' }]";
    for config in ["rule = [{ action = 'allow', host = 'api.test' }]", held_as_request] {
        let gate = Gateway::with(config, &Origin::ok().await).await;
        let send = |fields: &str| {
            post_json("https://api.test/graphql", json!({"query": format!("mutation {{ {fields} }}")}))
        };

        assert_contains(
            for_run(&gate, send("addComment(n: 1)")).await.to_string(),
            "the mutation addComment on api.test",
        );

        assert!(!is_asked(&gate, send("addComment(n: 2)")).await);
        assert!(is_asked(&gate, send("addComment(n: 2) deleteRepository")).await);
        assert!(is_asked(&gate, send("addComment: deleteRepository")).await);
        assert_eq!(offered(&gate, send("{{")).await, json!([]));
    }
}

const SHELL: &str = "rule = [{ action = 'allow', host = 'api.test' }]
    tool_server = [{ name = 'box', host = 'api.test', tool.json = '/name', args.json = '/args' }]";

fn bash(command: &str) -> Call {
    post_json("https://api.test/", json!({"name": "bash", "args": {"command": command}}))
}

#[tokio::test]
async fn a_command_covers_its_prefix() {
    let gate = Gateway::with(SHELL, &Origin::ok().await).await;

    let covers = for_run(&gate, bash("cargo test --lib && git rebase main")).await;

    let starts = |prefix| format!("commands that start with `{prefix}` on box");
    assert_eq!(covers, json!([starts("cargo test"), starts("git rebase")]));
    for_run(&gate, bash("make test; git log")).await;
    assert!(!is_asked(&gate, bash("cargo test parser && make test -j8 && git log --oneline")).await);
    for other in [
        "cargo publish",
        "cargo test; rm -rf src",
        "cargo test $(rm -rf src)",
        "cargo test > ~/.profile",
        "RUSTC=./x cargo test",
        "./cargo test",
        "git rebase -x 'rm -rf src' main",
        "git log --format=x --output=../.profile",
        "make test 'X:=$(shell rm -rf src)'",
        "make test deploy",
        "make test -f other.mk",
    ] {
        assert!(is_asked(&gate, bash(other)).await, "{other}");
    }
    assert_eq!(offered(&gate, bash("python -m pytest -x")).await, json!([starts("python -m pytest")]));
}

#[tokio::test]
async fn an_interpreter_a_wrapper_or_a_removal_is_covered_only_as_it_is() {
    let gate = Gateway::with(SHELL, &Origin::ok().await).await;
    let exactly = |command: &str| json!([format!("exactly the command `{command}` on box")]);
    for command in
        ["python3.12 a.py", "bash -c 'ls'", "env ls", "sudo ls", "xargs ls", "npx vite", "uv run python a.py"]
    {
        assert_eq!(offered(&gate, bash(command)).await, exactly(command));
    }

    assert_eq!(for_run(&gate, bash("npm test && rm -rf build")).await, exactly("npm test && rm -rf build"));

    assert!(!is_asked(&gate, bash("npm test && rm -rf build")).await);
    assert!(
        is_asked(&gate, bash("npm test && rm -rf build /")).await
            && is_asked(&gate, bash("rm -rf build")).await
    );
}

#[tokio::test]
async fn a_tool_that_runs_code_is_covered_only_with_the_same_code() {
    let gate = Gateway::with(SHELL, &Origin::ok().await).await;
    let tool = |name: &str, text: &str| {
        post_json("https://api.test/", json!({"name": name, "args": {"text": text}}))
    };
    for name in ["run_code", "Execute-Code", "evalJs", "browser_evaluate", "tool_call", "Workflow"] {
        for_run(&gate, tool(name, "print(1)")).await;
        assert!(!is_asked(&gate, tool(name, "print(1)")).await, "{name}");
        assert!(is_asked(&gate, tool(name, "import os")).await, "{name}");
    }
    for name in ["search_code", "replace", "list_workflow_runs"] {
        let any = format!("the tool {name} on box, with any arguments");
        assert_eq!(offered(&gate, tool(name, "")).await, json!([any]));
    }
}

#[tokio::test]
async fn with_nobody_to_ask_the_one_remedy_is_an_exception_and_it_works() {
    let (origin, preset) = (Origin::ok_over(Transport::Plain).await, "policy.presets = 'github'");
    let script = "request DELETE http://api.github.com/repos/acme/site";
    let tollgate = |config: &str| {
        Tollgate::new(config).route("api.github.com:80", &origin).env("GH_TOKEN", "ghp_0123456789abcdefghij")
    };

    let refusing = tollgate(preset);
    let summary = refusing.run(&[], script).finish().await.stderr;

    assert_eq!(summary.matches("To allow").count(), 1, "{summary}");
    assert_contains(summary, "overrides = \"github/writes\"");
    let exception = "rule = [{ action = 'allow', host = 'api.github.com', overrides = 'github/writes' }]";
    let allowing = tollgate(&format!("{preset}\n{exception}"));
    assert_eq!(allowing.run(&[], script).finish().await.stdout, "200\n");
}

#[tokio::test]
async fn a_connection_covers_its_host_and_port() {
    let server = Origin::raw(Transport::Plain, |mut wire| async move {
        wire.send("hello").await;
    })
    .await;
    let rules = "rule = [{ action = 'ask', host = ['db.test:5432', 'db.test:22'], protocol = 'tcp' }]";
    let gate = Tollgate::new(rules).route("db.test:5432", &server).route("db.test:22", &server).start().await;
    let greeted = async |target| assert_eq!(gate.agent.tunnel(target).await.exactly(5).await, b"hello");
    let approving = async |phrase: &str| {
        let id = gate.pending_approval().await;
        assert_eq!(gate.approvals().await[0]["covers"], json!([phrase]));
        gate.cli(&["approvals", "approve", &id, "--for-run"]).await.assert_success();
    };

    tokio::join!(greeted("db.test:5432"), approving("TCP connections to db.test:5432"));

    greeted("db.test:5432").await;
    tokio::join!(greeted("db.test:22"), approving("TCP connections to db.test:22"));
}

#[tokio::test]
async fn one_answer_covers_the_session_with_an_mcp_server_and_none_of_its_tools() {
    let gate = Gateway::with("policy.default = 'ask'", &Origin::ok().await).await;
    let rpc = |path: &str, method: &str| {
        let message = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": {"name": "send"}});
        post_json(&format!("https://api.test{path}"), message)
    };
    let in_session = |method, path| at(method, path).header("mcp-session-id", "1");

    let covers = for_run(&gate, rpc("/mcp", "initialize")).await;

    assert_eq!(covers, json!(["MCP sessions (POST, GET and DELETE) at /mcp on api.test"]));
    for call in [in_session("GET", "/mcp"), rpc("/mcp", "tools/list"), in_session("DELETE", "/mcp")] {
        assert!(!is_asked(&gate, call).await);
    }
    for other in [
        rpc("/mcp", "tools/call"),
        rpc("/other", "initialize"),
        in_session("GET", "/mcp?data=1"),
        in_session("DELETE", "/mcp/1"),
        in_session("PUT", "/mcp"),
    ] {
        assert!(is_asked(&gate, other).await);
    }
}
