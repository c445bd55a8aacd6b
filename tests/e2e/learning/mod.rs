//! From no policy to a tested one: `--observe`, `learn`, `replay` and the reasons that `explain` gives.

mod explain;
mod learn;
mod observe;
mod replay;

use serde_json::{Value, json};

use crate::support::*;

const MAY_OBSERVE: &str = "policy.allow_observe = true";

/// A gateway to `api.test` whose run is observed.
async fn observing(config: &str, origin: &Origin) -> Gateway {
    let tollgate = Tollgate::new(&format!("{MAY_OBSERVE}\n{config}"));
    start_observed(tollgate.route("api.test:443", origin)).await
}

async fn start_observed(tollgate: Tollgate) -> Gateway {
    let server = tollgate.serve().await;
    let (run, agent) = tollgate.create_run(&server, &["--observe"]).await;
    Gateway { server, run, agent, tollgate }
}

/// `request` is a method and a path at `api.test`.
async fn send(agent: &Agent, request: &str) -> Reply {
    let (method, path) = request.split_once(' ').unwrap();
    agent.send(call(method, &format!("https://api.test{path}"))).await
}

async fn send_all(agent: &Agent, requests: &[&str]) {
    for request in requests {
        send(agent, request).await.assert_ok();
    }
}

async fn call_tool(agent: &Agent, name: &str) -> Value {
    let params = json!({"name": name, "arguments": {}});
    let message = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params});
    agent.send(post_json("https://api.test/mcp", message)).await.assert_ok().json()
}

/// Writes a config beside the installation's own, and returns its path.
fn write_policy(tollgate: &Tollgate, text: &str) -> String {
    let path = tollgate.path("policy.toml");
    std::fs::write(&path, text).unwrap();
    path.display().to_string()
}
