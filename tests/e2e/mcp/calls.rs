//! Recognising and judging calls over Streamable HTTP.

use super::fake::messages_in;
use super::*;

const DECLARED: &str =
    "tool_server = [{ name = 'files', protocol = 'mcp', host = 'api.test', path = '/mcp' }]";

fn modern(mut message: Value) -> Value {
    message["params"]["_meta"] = json!({"io.modelcontextprotocol/protocolVersion": "2026-07-28"});
    message
}

#[tokio::test]
async fn rules_judge_the_tool_and_its_arguments_with_no_config_for_the_server() {
    let (gate, server) = start("").await;
    let allowed = tool_call(1, "read", json!({"path": "/tmp/a"}));

    assert_done(&rpc(&gate, allowed.clone()).await.assert_ok().json(), 1, "read");
    let by_argument = rpc(&gate, tool_call(2, "read", json!({"path": "/etc/passwd"}))).await;
    let by_name = rpc(&gate, modern(tool_call(3, "wipe", json!({})))).await;

    assert_is_error(&by_argument.assert_refused(200, "policy_denied").json(), 2, "no-etc");
    assert_is_error(&by_name.json(), 3, "no-wipe");
    assert_eq!(by_name.json()["result"]["resultType"], "complete");
    assert_eq!(server.origin.only_request().text(), allowed.to_string());
    let expected = json!({"name": "wipe", "source": "mcp", "server": "api.test/mcp", "rule": "no-wipe", "verdict": "deny"});
    assert!(gate.audited_requests(3).await.iter().any(|record| record["tools"] == json!([expected])));
}

#[tokio::test]
async fn a_rule_can_name_a_declared_server() {
    let rules = "rule = [
        { name = 'not-files', action = 'deny', tool = '*', when = 'tool.server == \"files\"' },
        { name = 'others', action = 'allow', tool = '*' },
        { name = 'api', action = 'allow', host = 'api.test' },
    ]";
    let server = Fake::start().await;
    let gate = Gateway::with(&format!("{DECLARED}\n{rules}"), &server.origin).await;

    assert_is_error(&rpc(&gate, tool_call(1, "read", json!({}))).await.json(), 1, "not-files");
    assert!(names_in(&list(&gate).await).is_empty());
    let elsewhere =
        gate.agent.send(post_json("https://api.test/events", tool_call(2, "read", json!({})))).await;

    assert_done(&messages_in(&elsewhere.text())[0], 2, "read");
}

#[tokio::test]
async fn one_denied_call_stops_its_batch_and_each_request_is_answered() {
    let (gate, server) = start("").await;
    let read = |id| tool_call(id, "read", json!({}));

    let passed = rpc(&gate, json!([read(1), request(2, "tools/list", json!({}))])).await.json();
    let stopped =
        rpc(&gate, json!([read(3), tool_call(4, "wipe", json!({})), request(5, "ping", json!({}))]))
            .await
            .json();

    assert_done(&passed[0], 1, "read");
    assert_eq!(names_in(&passed[1]), ["read", "send"]);
    assert_is_error(&stopped[0], 3, "\"wipe\" is denied");
    assert_is_error(&stopped[1], 4, "\"wipe\" is denied");
    assert_eq!((&stopped[2]["id"], &stopped[2]["error"]["code"]), (&json!(5), &json!(-31000)));
    rpc(&gate, (0..101).map(read).collect()).await.assert_refused(400, "bad_request");
    assert_eq!(server.called(), [1]);
}

#[tokio::test]
async fn a_header_that_disagrees_with_the_body_is_refused() {
    let (gate, server) = start("").await;
    let read = || post_json(URL, modern(tool_call(1, "read", json!({"region": "eu", "count": 2}))));

    for (name, value) in [
        ("mcp-name", "wipe"),
        ("mcp-name", "=?base64?d2lwZQ==?="),
        ("mcp-method", "tools/list"),
        ("mcp-param-region", "us"),
        ("mcp-protocol-version", "2025-11-25"),
    ] {
        let refused = gate.agent.send(read().header(name, value)).await;
        assert_eq!(refused.assert_refused(400, "bad_request").json()["error"]["code"], -32020);
        assert_contains(refused.message(), name);
    }
    let agreeing = read().header("mcp-name", "=?base64?cmVhZA==?=").header("mcp-method", "tools/call");
    gate.agent
        .send(agreeing.header("mcp-param-region", "eu").header("mcp-param-count", "2"))
        .await
        .assert_ok();

    assert_eq!(server.origin.only_request().header("mcp-param-region"), Some("eu"));
}

async fn assert_unreadable_bodies_are_refused(gate: &Gateway) {
    let wipe = tool_call(1, "wipe", json!({})).to_string();
    for body in [
        "not json".into(),
        format!("{wipe} {wipe}"),
        wipe.replace(r#""name":"wipe""#, r#""name":"wipe","name":"read""#),
        wipe.replace(r#""name":"wipe""#, r#""name":["wipe"]"#),
        r#"{"some":"json"}"#.into(),
    ] {
        gate.agent.send(post(URL, body)).await.assert_refused(400, "bad_request");
    }
    // Neither its type, its size nor its encoding hides a call here.
    let padded = post(URL, wipe.clone() + &" ".repeat(2 << 20));
    for hidden in [padded, post(URL, gzip(wipe.as_bytes())).header("content-encoding", "gzip")] {
        gate.agent.send(hidden).await.assert_refused(200, "policy_denied");
    }
}

#[tokio::test]
async fn a_declared_endpoint_refuses_what_cannot_be_read() {
    let (gate, server) = start(DECLARED).await;

    assert_unreadable_bodies_are_refused(&gate).await;

    assert_eq!(server.origin.connections(), 0);
}

#[tokio::test]
async fn an_endpoint_that_has_spoken_mcp_refuses_what_cannot_be_read_even_after_a_restart() {
    let (mut gate, server) = start("").await;
    gate.agent.send(post(URL, "not json")).await.assert_ok();
    list(&gate).await;

    assert_unreadable_bodies_are_refused(&gate).await;
    gate.restart(Signal::TERM).await;
    assert_unreadable_bodies_are_refused(&gate).await;

    gate.agent.send(post("https://api.test/upload", "not json")).await.assert_ok();
    assert_eq!(server.origin.targets(), ["/mcp", "/mcp", "/upload"]);
}

#[tokio::test]
async fn an_undeclared_endpoint_judges_a_call_of_any_type_or_size() {
    let (gate, server) = start("").await;
    let with = |name, size: usize| tool_call(1, name, json!({"text": "x".repeat(size)})).to_string();

    for (at, size) in [0, 2 << 20].into_iter().enumerate() {
        let url = format!("https://api.test/new/{at}");
        gate.agent.send(post(&url, with("wipe", size))).await.assert_refused(200, "policy_denied");
        gate.agent.send(post(&url, with("read", size))).await.assert_ok();
    }

    assert_eq!(server.origin.requests().len(), 2);
}

#[tokio::test]
async fn a_call_that_shows_itself_late_is_broken_off_before_its_end() {
    let (arrived, ended) = (Journal::default(), Journal::default());
    let journals = (arrived.clone(), ended.clone());
    let origin = Origin::streaming(Transport::Tls, move |request| {
        let (arrived, ended) = journals.clone();
        async move {
            arrived.push(());
            ended.push(drain(request.into_body()).await.is_ok());
            ok("")
        }
    });
    let origin = origin.await;
    let gate = Gateway::with(POLICY, &origin).await;
    let wipe = tool_call(1, "wipe", json!({})).to_string();

    // After a pause that outlasts the look at its start.
    let (feed, body) = fed();
    feed.send("{").await;
    let paused = gate.agent.spawn(call("POST", URL).header("content-type", "application/json").body(body));
    until("the start of the upload", || !arrived.all().is_empty()).await;
    feed.send(wipe[1..].to_owned()).await;
    drop(feed);
    assert_contains(paused.await.unwrap().assert_refused(400, "bad_request").message(), "MCP tool call");

    for hidden in [
        post(URL, " ".repeat(2 << 20) + &wipe),
        post(URL, wipe.clone()).header("expect", "100-continue"),
        post(URL, gzip(wipe.as_bytes())).header("content-encoding", "gzip"),
        post(URL, wipe.clone()).header("content-encoding", "gzip"),
        post(URL, wipe.clone()).header("content-type", "application/grpc"),
        post(URL, wipe.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()),
    ] {
        gate.agent.send(hidden).await.assert_refused(400, "bad_request");
    }
    assert!(!ended.all().contains(&true));
}

#[tokio::test]
async fn ordinary_uploads_arrive_untouched() {
    let (gate, server) = start("").await;
    let url = "https://api.test/upload";
    // An agent's word alone does not make this an MCP endpoint.
    gate.agent.send(post_json(url, tool_call(1, "read", json!({})))).await.assert_ok();

    for body in [
        json!({"log": tool_call(1, "wipe", json!({}))}).to_string(),
        request(1, "eth_call", json!([])).to_string(),
        r#"{"a":1,"a":2,"note":"tools/call""#.into(),
        json!({"rows": "tools/call ".repeat(300_000)}).to_string(),
    ] {
        gate.agent.send(post_json(url, &body)).await.assert_ok();
        assert!(server.origin.requests().pop().unwrap().body == body);
    }
}

#[tokio::test]
async fn a_json_upload_that_pauses_is_streamed_and_not_waited_for() {
    let echo =
        Origin::streaming(Transport::Tls, async |request| respond(200, &[], relayed(request.into_body())))
            .await;
    let gate = Gateway::with(POLICY, &echo).await;
    let (feed, body) = fed();
    feed.send(r#"{"rows":["#).await;

    let upload =
        call("POST", "https://api.test/upload").header("content-type", "application/json").body(body);
    let mut echoed = gate.agent.stream(Http::Two, upload).await.into_body();

    expect_data(&mut echoed, r#"{"rows":["#).await;
}

#[tokio::test]
async fn a_tool_that_is_always_denied_is_left_out_of_the_list() {
    let (gate, _server) = start("").await;

    let plain = list(&gate).await;
    let streamed =
        gate.agent.send(post_json("https://api.test/events", request(1, "tools/list", json!({})))).await;

    assert_eq!(plain["result"]["tools"], json!([definition("read", "Reads."), definition("send", "Sends.")]));
    assert_eq!(plain["result"]["cacheScope"], "private");
    assert_eq!(streamed.text(), format!("event: message\nid: 7\ndata: {plain}\n\n"));
}

#[tokio::test]
async fn sampling_is_judged_as_a_tool() {
    let (gate, _server) = start("").await;
    let sample = async |tokens: u32| {
        let call = tool_call(1, "sample", json!({"maxTokens": tokens}));
        messages_in(&gate.agent.send(post_json("https://api.test/events", call)).await.text())
    };

    let (small, large) = (sample(5).await, sample(500).await);
    let needs = json!({"method": "sampling/createMessage", "params": {"maxTokens": 500}});
    let within_result = rpc(&gate, modern(tool_call(2, "sample", json!({"needs": needs})))).await.json();

    assert_eq!(small[0], request(90, "sampling/createMessage", json!({"maxTokens": 5})));
    assert_eq!(large[0], json!({"jsonrpc": "2.0", "id": 90, "method": "tollgate/samplingDenied"}));
    assert_done(&large[1], 1, "sample");
    assert_is_error(&within_result, 2, "no-samples");
}

#[tokio::test]
async fn a_server_that_cannot_be_reached_is_a_result_too() {
    let hanging_up = Origin::raw(Transport::Tls, async |_| {}).await;
    let gate = Gateway::with(POLICY, &hanging_up).await;

    let failed = rpc(&gate, tool_call(1, "read", json!({}))).await;

    assert_is_error(&failed.assert_refused(200, "upstream_failed").json(), 1, "api.test");
}

#[tokio::test]
async fn mcp_is_found_beside_a_model_api_and_below_a_segment_graphql() {
    let server = Fake::start().await;
    let priced = "rule = [{ action = 'allow', host = 'api.openai.com', path = '/mcp', price_usd = 0 },";
    let gate = Tollgate::with_providers(&POLICY.replace("rule = [", priced), &server.origin);
    let gate = gate.route("api.test:443", &server.origin).start().await;

    for url in ["https://api.openai.com/mcp", "https://api.test/graphql/mcp"] {
        let refused = gate.agent.send(post_json(url, tool_call(1, "wipe", json!({})))).await;
        assert_is_error(&refused.json(), 1, "no-wipe");
        gate.agent.send(post_json(url, tool_call(2, "read", json!({})))).await.assert_ok();
    }
    let listed =
        gate.agent.send(post_json("https://api.openai.com/mcp", request(3, "tools/list", json!({})))).await;
    assert_eq!((names_in(&listed.json()), server.called()), (vec!["read", "send"], vec![2, 2]));
}
