//! Tool calls that no rule looks at.

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::BodyExt;

use super::*;
use crate::budget::socket::{connect, connect_to, create};
use crate::model_tools::replies::{aws_frame, reply_to, responses};

const OPEN: &str = "limits.budget_usd = 1000
    rule = [{ action = 'allow', host = ['*.googleapis.com', '*.amazonaws.com', 'api.openai.com', 'api.anthropic.com'] }]";
const GEMINI: &str = "generativelanguage.googleapis.com";
const BEDROCK: &str = "bedrock-runtime.us-east-1.amazonaws.com";

async fn open_to(origin: &Origin) -> Gateway {
    let tollgate = Tollgate::with_providers(OPEN, origin);
    tollgate.route(&format!("{GEMINI}:443"), origin).route(&format!("{BEDROCK}:443"), origin).start().await
}

fn in_pieces(content_type: &str, body: Vec<u8>, size: usize) -> Response<Body> {
    let pieces = scripted(async move |feed| {
        for piece in body.chunks(size) {
            feed.send(piece.to_vec()).await;
        }
    });
    respond(200, &[("content-type", content_type)], pieces)
}

#[tokio::test]
async fn a_call_in_any_format_is_recorded_and_its_reply_is_unchanged() {
    let origin = Origin::new(Transport::Tls, async |seen: Seen| {
        let (content_type, body) = reply_to(&seen);
        in_pieces(content_type, body, seen.header("x-size").unwrap().parse().unwrap())
    });
    let origin = origin.await;
    let gate = open_to(&origin).await;
    let gemini = |path: &str, body: &Value| post_json(&format!("https://{GEMINI}/v1beta/{path}"), body);
    let converse = |path: &str| {
        let url = format!("https://{BEDROCK}/model/amazon.nova-lite-v1:0/{path}");
        post_json(&url, json!({"messages": [], "inferenceConfig": {"maxTokens": 100}}))
    };
    let mut expected = Vec::new();
    for (size, stream) in [("7", false), ("7", true), ("100000", false), ("100000", true)] {
        let generate = if stream { "streamGenerateContent?alt=sse" } else { "generateContent" };
        let others = [
            gemini(&format!("models/gemini-2.5-pro:{generate}"), &json!({"contents": []})),
            gemini("interactions", &json!({"model": "gemini-2.5-pro", "input": "Hi", "stream": stream})),
            converse(if stream { "converse-stream" } else { "converse" }),
        ];
        for call in ALL_APIS.map(|api| api.call(&gate.agent, &api.request(stream))).into_iter().chain(others)
        {
            let n = format!("n{}", expected.len());
            let call = call.header("x-calls", "ls,cat").header("x-n", &n).header("x-size", size);
            let reply = gate.agent.send(call).await;
            assert_eq!(reply.assert_ok().body, reply_to(origin.requests().last().unwrap()).1);
            expected.extend(["ls", "cat"].map(|name| format!(r#"Call the tool {name} with {{"n":"{n}"}}"#)));
        }
    }

    let steps = tool_steps(&gate, &gate.run, expected.len()).await;
    let mut told = titles(&steps);
    told.sort_unstable();
    expected.sort_unstable();
    assert_eq!(told, expected);
    assert!(steps.iter().all(|step| step["outcome"] == "allowed"), "{steps:?}");
    gate.assert_audit_verifies().await;
    let replayed = gate.json(&["replay", &gate.run]).await;
    assert_eq!((&replayed["changed"], &replayed["unjudged"]), (&json!([]), &json!([])));
}

#[tokio::test]
async fn a_call_that_bedrock_wraps_in_base64_is_found_at_any_offset() {
    let origin = Origin::new(Transport::Tls, async |seen: Seen| {
        let pad = seen.header("x-pad").unwrap();
        let block = json!({"id": pad, "type": "tool_use", "name": "ls", "input": {"pad": pad}});
        let events = [
            json!({"type": "content_block_delta", "index": 0, "delta": {"text": "Sure."}}),
            json!({"type": "content_block_start", "index": 1, "content_block": block}),
            json!({"type": "content_block_stop", "index": 1}),
        ];
        let wrap = |event: &Value| {
            aws_frame(&json!({"chunk": {"bytes": BASE64_STANDARD.encode(event.to_string())}}))
        };
        in_pieces("application/vnd.amazon.eventstream", events.iter().flat_map(wrap).collect(), 50)
    });
    let origin = origin.await;
    let gate = open_to(&origin).await;
    let url = format!(
        "https://{BEDROCK}/model/anthropic.claude-3-5-haiku-20241022-v1:0/invoke-with-response-stream"
    );
    for pad in ["a", "aa", "aaa"] {
        let request = json!({"anthropic_version": "bedrock-2023-05-31", "max_tokens": 100, "messages": []});
        gate.agent.send(post_json(&url, request).header("x-pad", pad)).await.assert_ok();
    }
    let steps = tool_steps(&gate, &gate.run, 3).await;
    assert_eq!(
        titles(&steps),
        ["a", "aa", "aaa"].map(|pad| format!(r#"Call the tool ls with {{"pad":"{pad}"}}"#))
    );
}

#[tokio::test]
async fn half_a_call_reaches_the_agent_at_once_and_a_reply_that_cannot_be_read_passes_whole() {
    const START: &str = "data: {\"type\":\"content_block_start\",\"index\":0,\"content_block\":{\"type\":\"tool_use\",\"name\":\"Bash\"}}\n\n\
        data: {\"type\":\"content_block_delta\",\"index\":0,\"delta\":{\"partial_json\":\"{\\\"command\\\":\\\"ma\"}}\n\n";
    const REST: &str = "data: {\"type\":\"content_block_delta\",\"index\":0,\"delta\":{\"partial_json\":\"ke\\\"}\"}}\n\n\
        data: {\"type\":\"content_block_stop\",\"index\":0}\n\n";
    const NONSENSE: &str = "data: no JSON\n\ndata: {}\n\n";
    let go_on = std::sync::Arc::new(tokio::sync::Notify::new());
    let told = go_on.clone();
    let origin = Origin::new(Transport::Tls, move |_| {
        let told = told.clone();
        let body = scripted(async move |feed| {
            for piece in [START, REST, NONSENSE] {
                feed.send(piece).await;
                told.notified().await;
            }
        });
        async move { respond(200, &[("content-type", "text/event-stream")], body) }
    });
    let origin = origin.await;
    let gate = open_to(&origin).await;
    let call = Api::Messages.call(&gate.agent, &Api::Messages.request(true));
    let mut body = gate.agent.stream(Http::One, call).await.into_body();

    for (piece, recorded) in [(START, 0), (REST, 1), (NONSENSE, 2)] {
        let mut seen = Vec::new();
        while seen.len() < piece.len() {
            seen.extend(patiently("a piece", body.frame()).await.unwrap().unwrap().into_data().unwrap());
        }
        assert_eq!(seen, piece.as_bytes());
        assert_eq!(tool_steps(&gate, &gate.run, recorded).await.len(), recorded);
        go_on.notify_one();
    }

    assert!(drain(body).await.is_ok());
    let steps = tool_steps(&gate, &gate.run, 2).await;
    assert_eq!(steps[0]["title"], "Run `make`");
    assert_contains(steps[1]["notes"].to_string(), "may not be recorded");
    assert_eq!(gate.show_run().await["refusals"], json!({}));
}

#[tokio::test]
async fn calls_on_a_socket_and_in_a_realtime_session_are_recorded_once() {
    let (gate, mut agent, mut server) = connect("").await;
    for n in ["1", "2"] {
        agent.tell(&mut server, create(json!({}))).await;
        for event in responses(&["ls"], &json!({"n": n})).events() {
            assert_eq!(&server.tell(&mut agent, event.clone()).await, event);
        }
    }
    let steps = tool_steps(&gate, &gate.run, 2).await;
    assert_eq!(titles(&steps), [r#"Call the tool ls with {"n":"1"}"#, r#"Call the tool ls with {"n":"2"}"#]);

    let rule =
        "rule = [{ action = 'allow', host = 'api.openai.com', path = '/v1/realtime', reserve_usd = 0.1 }]";
    let (gate, mut agent, mut server) =
        connect_to("wss://api.openai.com/v1/realtime?model=gpt-realtime", rule).await;
    let item = |id| json!({"type": "function_call", "call_id": id, "name": "dial", "arguments": format!(r#"{{"to":"{id}"}}"#)});
    server.tell(&mut agent, json!({"type": "response.output_item.done", "item": item("a")})).await;
    server
        .tell(&mut agent, json!({"type": "response.done", "response": {"output": [item("a"), item("b")]}}))
        .await;
    let steps = tool_steps(&gate, &gate.run, 2).await;
    assert_eq!(
        titles(&steps),
        [r#"Call the tool dial with {"to":"a"}"#, r#"Call the tool dial with {"to":"b"}"#]
    );
}

#[tokio::test]
async fn calls_in_the_compressed_results_of_a_batch_are_recorded() {
    let line = |name| {
        let message = json!({"tool_calls": [{"function": {"name": name, "arguments": "{}"}}]});
        json!({"custom_id": name, "response": {"body": {"choices": [{"message": message}]}}})
    };
    let results = gzip(format!("{}\n{}", line("ls"), line("cat")).as_bytes());
    let origin = Origin::new(Transport::Tls, move |_| {
        std::future::ready(respond(200, &[("content-encoding", "gzip")], full(results.clone())))
    });
    let origin = origin.await;
    let gate = open_to(&origin).await;

    let fetch = get("https://api.openai.com/v1/files/file-1/content").header("accept-encoding", "gzip");
    gate.agent.send(fetch).await.assert_ok();

    assert_eq!(titles(&tool_steps(&gate, &gate.run, 2).await), ["Call the tool ls", "Call the tool cat"]);
}

#[tokio::test]
async fn a_call_that_is_written_as_text_and_mcp_on_http_and_stdio_are_recorded() {
    let origin = Origin::new(Transport::Tls, async |_| {
        ok(json!({"choices": [{"message": {"content": "So:\n```sh\nmake test\n```"}}]}).to_string())
    });
    let origin = origin.await;
    let config = format!("reply_tool = [{{ name = 'shell', fence = 'sh' }}]\n{ALLOW_MCP}");
    let gate = Tollgate::with_providers(&config, &origin).route("api.test:443", &origin).start().await;

    gate.agent.send(Api::Chat.hello(&gate.agent)).await.assert_ok();
    tool_steps(&gate, &gate.run, 1).await;
    gate.agent.send(mcp_call("search", &json!({"q": "tolls"}))).await.assert_ok();
    let params = json!({"name": "read", "arguments": {"note": 7}});
    let line = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
    crate::mcp::stdio::Client::of(&gate, "cat").assert_passes(line).await;

    assert_eq!(
        titles(&tool_steps(&gate, &gate.run, 3).await),
        [
            r#"Call the tool shell with {"text":"make test","language":"sh"}"#,
            r#"Call the tool search on api.test/mcp with {"q":"tolls"}"#,
            r#"Call the tool read on local with {"note":7}"#,
        ]
    );
}

#[tokio::test]
async fn a_compressed_reply_at_a_flat_price_stays_compressed_and_is_recorded() {
    let call = json!({"function": {"name": "ls", "arguments": "{}"}});
    let reply = gzip(json!({"choices": [{"message": {"tool_calls": [call]}}]}).to_string().as_bytes());
    let sent = reply.clone();
    let origin = Origin::new(Transport::Tls, move |_| {
        std::future::ready(respond(200, &[("content-encoding", "gzip")], full(sent.clone())))
    });
    let origin = origin.await;
    let gate =
        Gateway::with("rule = [{ action = 'allow', host = 'api.test', price_usd = 0.01 }]", &origin).await;

    let call = post_json("https://api.test/v1/chat/completions", Api::Chat.request(false));
    assert_eq!(gate.agent.send(call).await.assert_ok().body, reply);

    assert_eq!(titles(&tool_steps(&gate, &gate.run, 1).await), ["Call the tool ls"]);
}
