//! The account of a run, and the arguments that it is told from.

mod arguments;
mod recording;
mod telling;

use http::Response;
use serde_json::{Value, json};

use crate::cards::mcp_call;
use crate::support::*;

const ALLOW_MCP: &str = "rule = [{ action = 'allow', host = 'api.test' }, { action = 'allow', tool = '*' }]";

/// Anthropic's API, calling the tools in the request's `metadata.calls`. Any other request gets the status that its path ends in.
async fn provider(seen: Seen) -> Response<Body> {
    if !seen.target.starts_with("/v1/messages") {
        return respond(seen.target.rsplit('/').next().unwrap().parse().unwrap_or(200), &[], full("{}"));
    }
    let request = seen.json();
    let Some(calls) = request["metadata"]["calls"].as_array() else { return respond(500, &[], full("{}")) };
    let block = |call: &Value| json!({"type": "tool_use", "id": "t", "name": call[0], "input": call[1]});
    let usage = json!({"input_tokens": 10, "output_tokens": 100});
    let reply = json!({"id": "m", "content": Value::from_iter(calls.iter().map(block)), "usage": usage});
    respond(200, &[("content-type", "application/json")], full(reply.to_string()))
}

async fn start(config: &str) -> Gateway {
    let origin = Origin::new(Transport::Tls, provider).await;
    let tollgate = Tollgate::with_providers(config, &origin).route("api.test:443", &origin);
    let gate = tollgate.env("USER", "kim").start().await;
    // It serves for as long as the test's runtime lasts.
    tokio::spawn(async move {
        let _origin = origin;
        std::future::pending::<()>().await
    });
    gate
}

/// A request whose reply has these calls, each a name and its arguments.
fn turn(agent: &Agent, calls: Value) -> Call {
    let mut request = Api::Messages.request(false);
    request["metadata"] = json!({"calls": calls});
    Api::Messages.call(agent, &request)
}

fn bash(agent: &Agent, command: &str) -> Call {
    turn(agent, json!([["Bash", {"command": command}]]))
}

/// Waits until the run has this many tool calls on record, and returns their steps.
async fn tool_steps(tollgate: &Tollgate, run: &str, count: usize) -> Vec<Value> {
    eventually("tool calls in the account", async || {
        let mut steps: Vec<Value> =
            serde_json::from_value(tollgate.json(&["log", run]).await["steps"].take()).unwrap();
        steps.retain(|step| ["command", "edit", "tool"].iter().any(|kind| step["kind"] == *kind));
        (steps.len() >= count).then_some(steps)
    })
    .await
}

fn titles(steps: &[Value]) -> Vec<&str> {
    steps.iter().map(|step| step["title"].as_str().unwrap()).collect()
}

async fn log(tollgate: &Tollgate, args: &[&str]) -> String {
    tollgate.cli(&[&["log"], args].concat()).await.assert_success().stdout
}
