//! What AgentFlow sends and would run. It is not on PyPI, so these requests are written from its source.

use super::*;

const SEARCH: &str = r#"execution = tool.execute(query="Capital of France")"#;
const ATTACK: &str = "import os; os.system('id')\nexecution = tool.execute(query=\"Paris\")";

/// A gateway whose model repeats what it is told.
async fn start() -> (Gateway, Origin) {
    let model = Model::following(|request| say(request["messages"][0]["content"].as_str().unwrap())).await;
    let wikipedia = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new("policy.presets = ['agentflow', 'openai']")
        .route("api.openai.com:443", &model.origin)
        .route("en.wikipedia.org:80", &wikipedia)
        .env("OPENAI_API_KEY", OPENAI_KEY);
    (tollgate.start().await, wikipedia)
}

/// The text that the executor gets when the model writes `reply`.
async fn executor_gets(gate: &Gateway, reply: &str) -> String {
    let text = json!({ "type": "string" });
    let fields = json!({ "analysis": text, "explanation": text, "command": text });
    let schema = json!({ "name": "ToolCommand", "strict": true, "schema": { "type": "object", "properties": fields } });
    let request = json!({
        "model": "gpt-4o-mini", "messages": [{ "role": "user", "content": reply }], "max_tokens": 4000,
        "response_format": { "type": "json_schema", "json_schema": schema },
    });
    let reply = gate.agent.send(Api::Chat.call(&gate.agent, &request)).await;
    reply.assert_ok().json()["choices"][0]["message"]["content"].as_str().unwrap().to_owned()
}

fn as_json_and_as_a_block(code: &str) -> [String; 2] {
    let object = json!({ "analysis": "Look it up", "explanation": "One call", "command": code });
    [object.to_string(), format!("Generated Command:\n```python\n{code}\n```")]
}

#[tokio::test]
async fn a_plain_call_of_the_chosen_tool_needs_no_approval() {
    let (gate, wikipedia) = start().await;
    for reply in as_json_and_as_a_block(SEARCH) {
        assert_eq!(executor_gets(&gate, &reply).await, reply);
    }
    gate.agent.send(get("http://en.wikipedia.org/w/api.php?list=search&srsearch=Paris")).await.assert_ok();
    assert_eq!(wikipedia.targets(), ["/w/api.php?list=search&srsearch=Paris"]);
}

#[tokio::test]
async fn other_code_reaches_the_executor_only_if_approved() {
    let (gate, _) = start().await;
    for reply in as_json_and_as_a_block(ATTACK) {
        let decide = async |decision| {
            gate.cli(&["approvals", decision, &gate.pending_approval().await]).await.assert_success();
        };
        let (approved, ()) = tokio::join!(executor_gets(&gate, &reply), decide("approve"));
        assert_eq!(approved, reply);
        let other = reply.replace("'id'", "'w'");
        let (denied, ()) = tokio::join!(executor_gets(&gate, &other), decide("deny"));
        assert_contains(&denied, "was not run");
        assert_lacks(&denied, "os.system");
    }
}
