//! MCP: rules, approvals and pins over Streamable HTTP, legacy SSE and stdio.

mod calls;
pub mod fake;
mod holding;
mod legacy;
mod memory;
mod official;
mod pins;
mod quirks;
pub mod stdio;
mod tasks;

use serde_json::{Value, json};

use self::fake::Fake;
use crate::support::*;

const URL: &str = "https://api.test/mcp";

/// `read` is allowed outside /etc, `wipe` is denied, `send` asks, and so does any tool that is not named.
const POLICY: &str = r#"
    approvals.unattended = 'wait'
    rule = [
        { name = 'no-etc', action = 'deny', tool = 'read', when = 'has(args.path) && args.path.startsWith("/etc")' },
        { name = 'reads', action = 'allow', tool = ['read', 'extra', 'sample'] },
        { name = 'no-wipe', action = 'deny', tool = 'wipe' },
        { name = 'sends', action = 'ask', tool = 'send' },
        { name = 'no-samples', action = 'deny', tool = 'mcp.sampling', when = 'args.maxTokens > 100' },
        { name = 'small-samples', action = 'allow', tool = 'mcp.sampling', when = 'args.maxTokens < 10' },
        { name = 'api', action = 'allow', host = 'api.test' },
    ]
"#;

/// `more` is added to [`POLICY`].
async fn start(more: &str) -> (Gateway, Fake) {
    let server = Fake::start().await;
    (Gateway::with(&format!("{POLICY}\n{more}"), &server.origin).await, server)
}

fn request(id: u32, method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
}

fn tool_call(id: u32, name: &str, arguments: Value) -> Value {
    request(id, "tools/call", json!({"name": name, "arguments": arguments}))
}

fn cancellation(id: u32) -> Value {
    json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}})
}

fn definition(name: &str, description: &str) -> Value {
    json!({"name": name, "description": description, "inputSchema": {"type": "object"}})
}

fn names_in(list: &Value) -> Vec<&str> {
    let tools = list["result"]["tools"].as_array().unwrap_or_else(|| panic!("no list in {list}"));
    tools.iter().map(|tool| tool["name"].as_str().unwrap()).collect()
}

async fn rpc(gate: &Gateway, message: Value) -> Reply {
    gate.agent.send(post_json(URL, message)).await
}

async fn list(gate: &Gateway) -> Value {
    rpc(gate, request(1, "tools/list", json!({}))).await.assert_ok().json()
}

#[track_caller]
fn assert_done(answer: &Value, id: u32, tool: &str) {
    assert_eq!(
        (&answer["id"], &answer["result"]["content"][0]["text"]),
        (&json!(id), &json!(format!("did {tool}")))
    );
}

/// A refusal that the model gets to read.
#[track_caller]
fn assert_is_error(answer: &Value, id: u32, part: &str) {
    assert_eq!((&answer["id"], &answer["result"]["isError"]), (&json!(id), &json!(true)), "{answer}");
    assert_contains(answer["result"]["content"][0]["text"].as_str().unwrap(), part);
}
