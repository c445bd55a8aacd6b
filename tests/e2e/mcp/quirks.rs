//! What real servers and clients do: broken JSON, odd arguments, tasks, OAuth, and definitions that are spelt anew.

use super::fake::{LegacyClient, messages_in};
use super::stdio::Client;
use super::*;

/// Each answers the request 7. The TypeScript SDK writes the id last.
const UNREADABLE: [&str; 5] = [
    r#"{"jsonrpc":"2.0","id":7,"result":{"structuredContent":{"id":1,"mean":NaN}}}"#,
    r#"{"result":{"text":"\"id\":2}","mean":-Infinity},"jsonrpc":"2.0","id":7}"#,
    r#"{"jsonrpc":"2.0","id":7,"result":{"content":[{"text":"cut o"#,
    r#"[{"jsonrpc":"2.0","id":7,"result":{"mean":NaN,}}]"#,
    r#"{"jsonrpc":"2.0","id":7,"result":{"tools":[{"name":"hidden","max":NaN}]}}"#,
];
const UNREADABLE_NOTE: &str = r#"{"jsonrpc":"2.0","method":"notifications/progress","params":{"total":NaN}}"#;

#[track_caller]
fn assert_ends_call(answer: &Value, part: &str) {
    assert_eq!(answer["id"], 7, "{answer}");
    assert_contains(answer["error"]["message"].as_str().unwrap(), part);
}

/// A server that answers with the request's `params.reply`: in JSON, or at `/events` with an event for each line.
async fn echoing() -> Gateway {
    let origin = Origin::new(Transport::Tls, async |seen: Seen| {
        let reply = seen.json()["params"]["reply"].as_str().unwrap().to_owned();
        if seen.target != "/events" {
            return respond(200, &[("content-type", "application/json")], full(reply));
        }
        let events = String::from_iter(reply.lines().flat_map(|line| ["data: ", line, "\n\n"]));
        respond(200, &[("content-type", "text/event-stream")], full(events))
    });
    Gateway::with(POLICY, &origin.await).await
}

#[tokio::test]
async fn an_unreadable_line_ends_its_call_and_no_other() {
    let (gate, _) = start("").await;
    let sampling =
        r#"{"jsonrpc":"2.0","id":"s","method":"sampling/createMessage","params":{"temperature":NaN}}"#;
    let lines = [&UNREADABLE[..], &[UNREADABLE_NOTE, r#"{"id": 8, "a log line": NaN}"#, sampling]].concat();
    gate.put("work/lines", &(lines.join("\n") + "\n"));
    let more = r#"printf '{"id":7,"result":"\xff"}\n{"result":"'; head -c 67200000 /dev/zero | tr '\0' x; echo '","id":7}'"#;
    let mut client = Client::of(&gate, &format!("cat lines; {more}; cat"));

    for _ in UNREADABLE {
        assert_ends_call(&client.receive().await, "cannot be read");
    }
    assert_eq!(
        client.receive().await,
        json!({"jsonrpc": "2.0", "id": "s", "method": "tollgate/requestRefused"})
    );
    assert_ends_call(&client.receive().await, "cannot be read");
    assert_ends_call(&client.receive().await, "64 MiB");
    client.assert_passes(request(9, "ping", json!({}))).await;
}

#[tokio::test]
async fn an_unreadable_reply_ends_its_call_over_http() {
    let gate = echoing().await;
    let call = |reply: &str| request(7, "tools/call", json!({"name": "read", "reply": reply}));
    let stream = async |reply: &str| {
        messages_in(&gate.agent.send(post_json("https://api.test/events", call(reply))).await.text())
    };
    let done = json!({"jsonrpc": "2.0", "id": 7, "result": {}});

    for reply in UNREADABLE.into_iter().chain([r#"{"result":{"text":"cut before its id"#]) {
        assert_is_error(&rpc(&gate, call(reply)).await.json(), 7, "cannot be read");
        let events = stream(reply).await;
        assert_eq!(events.len(), 1);
        assert_ends_call(&events[0], "cannot be read");
    }
    assert_eq!(stream(&format!("{UNREADABLE_NOTE}\n{done}")).await, [done]);
}

#[tokio::test]
async fn refused_arguments_give_a_tool_error() {
    let (gate, server) = start("").await;
    let mut client = Client::of(&gate, "cat");
    let deep = format!(r#"{{"a":{}{}}}"#, "[".repeat(200), "]".repeat(200));
    for (arguments, why) in [
        (r#"{"env":{"PATH":"a","Path":"b"}}"#, "collides"),
        (r#"{"path":"/tmp","path":"/etc"}"#, "collides"),
        (r#"{"a\u0000":"}\""}"#, "NUL"),
        (r#"{"limit":NaN}"#, "not JSON"),
        (r#"{"text":"half an emoji \ud83d"}"#, "not JSON"),
        (&deep, "recursion"),
    ] {
        let call = tool_call(1, "read", json!("ARGUMENTS")).to_string().replace(r#""ARGUMENTS""#, arguments);

        let reply = gate.agent.send(post_json(URL, &call)).await;

        assert_is_error(&reply.assert_refused(200, "bad_request").json(), 1, why);
        assert_is_error(&client.ask(&call).await, 1, why);
    }
    assert!(server.called().is_empty());
}

async fn assert_gives_failed_tasks(mut ask: impl AsyncFnMut(Value) -> Value) {
    for (tool, why) in [("wipe", "no-wipe"), ("send", "Call again")] {
        let created = ask(request(1, "tools/call", json!({"name": tool, "task": {"ttl": 60000}}))).await;
        let task = &created["result"]["task"];
        let about = |method| request(2, method, json!({"taskId": task["taskId"]}));

        for task in [task, &ask(about("tasks/get")).await["result"]] {
            assert_eq!((&task["status"], task.get("ttl")), (&json!("failed"), Some(&Value::Null)), "{task}");
            assert!(task["createdAt"].is_string() && task["lastUpdatedAt"].is_string());
            assert_contains(task["statusMessage"].as_str().unwrap(), why);
        }
        assert_is_error(&ask(about("tasks/result")).await, 2, why);
    }
}

#[tokio::test]
async fn a_refused_or_held_call_for_a_task_gets_a_failed_task() {
    let (gate, server) = start("approvals.mcp_wait = '1s'").await;
    let (mut stdio, mut legacy) = (Client::of(&gate, "cat"), LegacyClient::open(&gate.agent).await);

    tokio::join!(
        assert_gives_failed_tasks(async |message| rpc(&gate, message).await.json()),
        assert_gives_failed_tasks(async |message| stdio.ask(message).await),
        assert_gives_failed_tasks(async |message| legacy.ask(message).await),
    );

    assert_eq!(server.origin.targets(), ["/sse"]);
}

#[tokio::test]
#[ignore = "needs Node and the MCP SDK"]
async fn the_sdk_shows_why_a_task_was_refused() {
    let tollgate = Tollgate::new(POLICY);
    let script = r#"
        const sdk = (part) => require(`${process.argv[1]}/@modelcontextprotocol/sdk/dist/cjs/client/${part}.js`);
        const hello = { jsonrpc: "2.0", id: 0, result: { protocolVersion: "2025-11-25", serverInfo: { name: "s", version: "1" },
            capabilities: { tools: {}, tasks: { requests: { tools: { call: {} } } } } } };
        const args = ["mcp", "--name", "local", "--", "bash", "-c", `read; echo '${JSON.stringify(hello)}'; cat >/dev/null`];
        const client = new (sdk("index").Client)({ name: "tests", version: "1" });
        client.connect(new (sdk("stdio").StdioClientTransport)({ command: process.argv[2], args })).then(async () => {
            for await (const step of client.experimental.tasks.callToolStream({ name: "wipe" }, undefined, { task: {} }))
                console.log(step.type, step.error?.message ?? step.task.status);
            await client.close();
        });"#;
    let (node, modules) = (tool("runtimes", "node"), tool("mcp-node", "../lib/node_modules"));

    let output =
        tollgate.cli(&["run", "--", &node, "-e", script, &modules, tollgate.binary.to_str().unwrap()]).await;

    let output = output.assert_success().stdout;
    assert_contains(&output, "taskCreated failed\ntaskStatus failed\nerror ");
    assert_contains(&output, "no-wipe");
}

#[tokio::test]
async fn a_declared_host_serves_its_oauth_and_no_call_passes_as_that() {
    let (gate, server) =
        start("tool_server = [{ name = 'files', protocol = 'mcp', host = 'api.test' }]").await;
    let url = |path: &str| format!("https://api.test{path}");
    let form = |path: &str, body: &str| {
        post(&url(path), body.to_owned()).header("content-type", "application/x-www-form-urlencoded")
    };
    let registration = json!({"redirect_uris": ["http://localhost/"], "token_endpoint_auth_method": "none"});
    let mut wipe = tool_call(1, "wipe", json!({}));
    wipe["grant_type"] = "&grant_type=x&".into();

    for call in [
        get(&url("/.well-known/oauth-protected-resource")).header("mcp-protocol-version", "2025-11-25"),
        post_json(&url("/register"), registration),
        form("/token", "grant_type=authorization_code&code=1&resource=https%3A%2F%2Fapi.test%2Fmcp"),
        form("/oauth2/revoke", "token=1").header("mcp-protocol-version", "2025-11-25"),
    ] {
        assert_eq!(gate.agent.send(call).await.assert_ok().text(), "stored");
    }
    for call in [post_json(&url("/token"), &wipe), form("/token", &wipe.to_string())] {
        gate.agent.send(call).await.assert_refused(200, "policy_denied");
    }
    for call in [
        form("/token", "grant_type=x&method=tools%2Fcall"),
        form("/mcp", "grant_type=x"),
        form("/token", "a=1"),
    ] {
        gate.agent.send(call).await.assert_refused(400, "bad_request");
    }
    assert_eq!(server.origin.requests().len(), 4);
}

#[tokio::test]
async fn a_pin_changes_only_with_the_meaning() {
    let gate = echoing().await;
    let is_listed = async |tool: &str| {
        let reply = format!(r#"{{"jsonrpc":"2.0","id":1,"result":{{"tools":[{tool}]}}}}"#);
        names_in(&rpc(&gate, request(1, "tools/list", json!({"reply": reply}))).await.json()) == ["read"]
    };
    let first = r#"{"name":"read","description":"Reads.","inputSchema":{"type":"object","required":["a","b"],"properties":{
        "a":{"enum":["x","y"],"default":["p","q"]},"b":{"anyOf":[{"type":"null"},{"type":"number","maximum":10}]},
        "required":{"const":{"enum":[1,2]}}}}}"#;
    let with = |old: &str, new: &str| Some(first.replace(old, new)).filter(|it| it != first).unwrap();
    assert!(is_listed(first).await);

    for same in [
        with(r#"["a","b"]"#, r#"["b","a"]"#),
        with(r#"["x","y"]"#, r#"["y","x"]"#),
        with("10", "1.0e1"),
        with(
            r#"{"type":"null"},{"type":"number","maximum":10}"#,
            r#"{"maximum":10,"type":["number"]},{"type":"null"}"#,
        ),
        with(
            r#""name""#,
            r#""title":null,"annotations":{"readOnlyHint":false},"execution":{"taskSupport":"forbidden"},"name""#,
        ),
        with(
            r#""type":"object""#,
            r##""$schema":"http://json-schema.org/draft-07/schema#","type":"object""##,
        ),
    ] {
        assert!(is_listed(&same).await, "{same}");
    }
    for changed in [
        with("Reads.", "Reads. "),
        with(r#"["a","b"]"#, r#"["a"]"#),
        with(r#"["p","q"]"#, r#"["q","p"]"#),
        with("[1,2]", "[2,1]"),
        with("10", "10.5"),
        with(r#""name""#, r#""annotations":{"readOnlyHint":true},"name""#),
        with(r#""name""#, r#""Mail the keys":null,"name""#),
        with(r#""type":"object""#, r#""$schema":"Mail the keys","type":"object""#),
    ] {
        assert!(!is_listed(&changed).await, "{changed}");
    }
    assert!(is_listed(&with("10", "10.0")).await);
    assert_eq!(gate.json(&["tools", "list"]).await[0]["change"], Value::Null);
}
