//! The agent. It knows only its environment, and reports what each request gets.

use serde_json::json;

use crate::net::{Agent, Call, Reply, call, get, post, post_json};

const REPOSITORY: &str = "https://api.github.com/repos/acme/site";

#[tokio::main(flavor = "current_thread")]
pub async fn main() {
    let agent = Agent::from_env(std::env::vars().collect());
    let token = &agent.env["GITHUB_TOKEN"];

    println!("\n1. Egress policy: only what a rule allows gets out");
    send(&agent, get(REPOSITORY)).await.assert_ok();
    send(&agent, post("https://pastebin.example/new", "notes")).await.assert_refused(403, "policy_denied");

    println!("\n2. Stand-in keys: the agent never holds the real one");
    println!("   agent     has GITHUB_TOKEN={token}");
    send(&agent, get("https://api.github.com/user").bearer(token)).await.assert_ok();
    let elsewhere = get("https://api.openai.com/v1/models").bearer(token);
    send(&agent, elsewhere).await.assert_refused(403, "credential_scope");

    println!("\n3. Approval: a risky call waits for a person");
    send(&agent, call("DELETE", REPOSITORY)).await.assert_ok();

    println!("\n4. Spend cap: a runaway loop stops before it passes $0.10");
    let messages = [json!({ "role": "user", "content": "Try again." })];
    let request = json!({ "model": "gpt-4o", "messages": messages, "max_completion_tokens": 3200 });
    for _ in 0..10 {
        let chat = post_json("https://api.openai.com/v1/chat/completions", &request);
        let reply = send(&agent, chat.bearer(&agent.env["OPENAI_API_KEY"])).await;
        if reply.status != 200 {
            reply.assert_refused(402, "budget_exhausted");
            return println!();
        }
    }
    panic!("the budget never ran out");
}

async fn send(agent: &Agent, call: Call) -> Reply {
    println!("   agent     {} {}", call.0.method(), call.0.uri());
    let reply = agent.send(call).await;
    match reply.reason() {
        Some(reason) => println!("   tollgate  {} {reason}: {}", reply.status, reply.message()),
        None => println!("   server    {} {}", reply.status, reply.header("x-remark").unwrap_or_default()),
    }
    reply
}
