//! A denied call in a conversation that the provider stores still needs an output.

use super::*;

const GEMINI: &str = "https://generativelanguage.googleapis.com/v1beta/interactions";

/// Answers each call with the JSON in its `x-reply` header.
async fn start() -> (Gateway, Origin) {
    let origin =
        Origin::new(Transport::Tls, async |seen: Seen| ok(seen.header("x-reply").unwrap_or("{}").to_owned()))
            .await;
    let rules = "limits.budget_usd = 1000\nrule = [
        { action = 'deny', tool = ['rm', 'shell'] }, { action = 'allow', host = '*.googleapis.com' },
    ]";
    let tollgate =
        Tollgate::with_providers(rules, &origin).route("generativelanguage.googleapis.com:443", &origin);
    (tollgate.start().await, origin)
}

#[tokio::test]
async fn a_call_that_continues_a_stored_reply_gets_the_denial_as_an_output() {
    let (gate, origin) = start().await;
    let responses = |body: &Value| Api::Responses.call(&gate.agent, body);
    let messages = |body: &Value| Api::Messages.call(&gate.agent, body);
    let interactions = |body: &Value| post_json(GEMINI, body);
    let function = |name| json!({ "type": "function_call", "id": name, "call_id": name, "name": name, "arguments": "{}" });
    let shell = json!({ "type": "shell_call", "call_id": "rm", "action": { "commands": ["rm"] } });
    let tool_use = json!({ "type": "tool_use", "id": "rm", "name": "rm", "input": {} });
    let thread = json!({ "type": "continue", "previous_message_id": "c" });
    type Build<'a> = &'a dyn Fn(&Value) -> Call;
    let cases: [(Build<'_>, _, _, _, _); 4] = [
        (
            &responses,
            json!({ "id": "a", "output": [function("ls"), function("rm")] }),
            json!({ "model": "gpt-5", "previous_response_id": "a", "input": "Go on" }),
            "/input/0",
            "function_call_output",
        ),
        (
            &responses,
            json!({ "id": "b", "output": [shell] }),
            json!({ "model": "gpt-5", "previous_response_id": "b" }),
            "/input/0",
            "shell_call_output",
        ),
        (
            &messages,
            json!({ "id": "c", "content": [tool_use] }),
            json!({ "model": "claude-opus-5", "thread": thread, "messages": [{ "role": "user", "content": "Go on" }] }),
            "/messages/0/content/0",
            "tool_result",
        ),
        (
            &interactions,
            json!({ "id": "d", "steps": [function("rm")] }),
            json!({ "model": "gemini-2.5-pro", "previous_interaction_id": "d", "input": "Go on" }),
            "/input/0",
            "function_result",
        ),
    ];

    for (call, reply, next, place, kind) in cases {
        let first = call(&json!({ "model": next["model"] })).header("x-reply", &reply.to_string());
        assert_contains(gate.agent.send(first).await.assert_ok().text(), "was not run");
        gate.agent.send(call(&next)).await.assert_ok();

        let sent = origin.model_calls().last().unwrap().json();
        let output = sent.pointer(place).unwrap_or_else(|| panic!("{sent}"));
        assert_eq!(output["type"], kind);
        assert!(output["call_id"] == "rm" || output["tool_use_id"] == "rm", "{sent}");
        assert_eq!(sent.to_string().matches("was not run").count(), 1, "{sent}");
        assert_eq!(sent.to_string().contains("Go on"), next.to_string().contains("Go on"));
    }
}

#[tokio::test]
async fn a_conversation_gets_the_output_once_and_a_client_that_gives_its_own_gets_none() {
    let (gate, origin) = start().await;
    let usage = json!({ "input_tokens": 1, "output_tokens": 1 });
    let send = async |mut body: Value, output: Value| {
        body["model"] = "gpt-5".into();
        let reply =
            json!({ "id": "resp_1", "conversation": { "id": "conv_1" }, "output": output, "usage": usage });
        gate.agent
            .send(Api::Responses.call(&gate.agent, &body).header("x-reply", &reply.to_string()))
            .await
            .assert_ok();
        origin.model_calls().last().unwrap().json().to_string().contains("was not run")
    };
    let turn = json!({ "conversation": "conv_1", "input": "Go on" });
    send(turn.clone(), json!([{ "type": "function_call", "call_id": "c", "name": "rm" }])).await;

    let own = json!([{ "type": "function_call_output", "call_id": "c", "output": "Skipped" }]);
    assert!(!send(json!({ "previous_response_id": "resp_1", "input": own }), json!([])).await);
    assert!(send(turn.clone(), json!([])).await);
    assert!(!send(turn, json!([])).await);
}
