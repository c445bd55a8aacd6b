//! OpenAI's batches, whose requests are in a file, and the tool calls in the results of any batch.

use serde_json::json;

use super::*;

fn lines(lines: impl IntoIterator<Item = Value>) -> String {
    lines.into_iter().map(|line| format!("{line}\n")).collect()
}

/// An uploaded file gets its size as its id.
async fn platform() -> Origin {
    Origin::new(Transport::Tls, async |seen: Seen| {
        let usage = json!({ "input_tokens": 100, "output_tokens": 1000 });
        json_reply(&match seen.target.as_str() {
            "/v1/files" => json!({ "id": format!("file-{}", seen.text().len()), "status": "processed" }),
            "/v1/batches" => json!({ "id": "b1", "status": "validating" }),
            _ => json!({ "id": "b1", "status": "completed", "usage": usage }),
        })
    })
    .await
}

fn input_file(requests: usize, changes: Value) -> Call {
    let body = with(json!({ "model": "gpt-4o", "input": "Hi", "max_output_tokens": 1000 }), changes);
    let request = json!({ "custom_id": "a", "method": "POST", "url": "/v1/responses", "body": body });
    upload("files", &[("purpose", "batch")], lines(vec![request; requests]).as_bytes())
}

async fn batch_of(gate: &Gateway, file: Call) -> Call {
    let id = gate.agent.send(file).await.assert_ok().json()["id"].clone();
    openai(gate, "batches", json!({ "input_file_id": id, "model": "gpt-4o-mini" }))
}

#[tokio::test]
async fn a_batch_is_bounded_by_the_file_that_was_uploaded_for_it() {
    let gate = start("", &platform().await).await;

    let too_many = batch_of(&gate, input_file(1000, json!({}))).await;
    gate.agent.send(too_many).await.assert_refused(402, "budget_exhausted");
    gate.agent.send(batch_of(&gate, input_file(100, json!({}))).await).await.assert_ok();

    let reserved = usd(&gate.show_run().await["reserved_usd"]);
    assert!((0.5..0.56).contains(&reserved), "{reserved}");
    gate.agent.send(get("https://api.openai.com/v1/batches/b1")).await.assert_ok();
    let run = gate.settled_run().await;
    assert_usd(&run["spent_usd"], 0.010_25 / 2.0);
    assert_eq!(run["flagged"], json!({}));
}

#[tokio::test]
async fn a_batch_with_no_bound_asks_and_the_providers_tools_in_its_file_are_judged() {
    let origin = platform().await;
    let gate = start("rule = [{ action = 'deny', tool = 'web_search' }]", &origin).await;

    let searching = input_file(2, json!({ "tools": [{ "type": "web_search" }] }));
    gate.agent.send(searching).await.assert_refused(403, "policy_denied");
    let unbounded = batch_of(&gate, input_file(2, json!({ "reasoning": { "mode": "pro" } }))).await;
    let garbled = batch_of(&gate, upload("files", &[("purpose", "batch")], b"Hi")).await;
    let unseen = openai(&gate, "batches", json!({ "input_file_id": "file-0" }));

    for (batch, why) in
        [(unbounded, "request 1: the reasoning mode"), (garbled, "not a call"), (unseen, "has not seen")]
    {
        let deny = async {
            let id = gate.pending_approval().await;
            assert_contains(gate.approvals().await[0].to_string(), why);
            gate.cli(&["approvals", "deny", &id]).await.assert_success();
        };
        tokio::join!(gate.agent.send(batch), deny).0.assert_refused(403, "approval_denied");
    }
    assert_eq!(origin.requests().len(), 2);
}

#[tokio::test]
async fn the_tool_calls_in_a_batchs_results_are_judged() {
    fn results(name: &str) -> String {
        let call = json!({ "id": "1", "type": "function", "function": { "name": name, "arguments": "{}" } });
        let chat = json!({ "choices": [{ "index": 0, "message": { "tool_calls": [call] } }] });
        let output = json!({ "output": [{ "type": "function_call", "call_id": "1", "name": name, "arguments": "{}" }] });
        let message = json!({ "type": "message", "content": [{ "type": "tool_use", "id": "1", "name": name, "input": {} }] });
        lines([
            json!({ "custom_id": "a", "response": { "body": chat } }),
            json!({ "custom_id": "b", "response": { "body": output } }),
            json!({ "custom_id": "c", "result": { "type": "succeeded", "message": message } }),
        ])
    }
    let origin = Origin::new(Transport::Tls, async |seen: Seen| match seen.target.contains("pdf") {
        true => ok("%PDF\n{"),
        false => ok(results("ls") + results("rm").trim_end()),
    });
    let gate = start("rule = [{ name = 'no-rm', action = 'deny', tool = 'rm' }]", &origin.await).await;

    for path in ["openai.com/v1/files/file-1/content", "anthropic.com/v1/messages/batches/b1/results"] {
        let text = gate.agent.send(get(&format!("https://api.{path}"))).await.assert_ok().text();

        let denied = text.strip_prefix(&results("ls")).unwrap();
        assert_eq!(
            denied.lines().filter(|line| line.contains("no-rm") && line.contains("custom_id")).count(),
            3
        );
        assert_lacks(denied, r#""name":"rm""#);
    }
    assert_eq!(gate.agent.send(get("https://api.openai.com/v1/files/pdf/content")).await.text(), "%PDF\n{");
}
