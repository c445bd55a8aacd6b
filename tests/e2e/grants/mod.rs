//! Wider approvals, reloads that decide a held call, and more time or money.

mod always;
mod kinds;
mod more;
mod pushes;
mod reloads;

use serde_json::{Value, json};

use crate::support::*;

const ASK_ALL: &str = "rule = [{ name = 'all', action = 'ask', host = 'api.test' }]";

fn at(method: &str, path: &str) -> Call {
    call(method, &format!("https://api.test{path}"))
}

/// None if the call goes through unasked. Otherwise its question, which gets this answer.
async fn answering(tollgate: &Tollgate, agent: &Agent, call: Call, answer: &[&str]) -> Option<Value> {
    let mut sent = agent.spawn(call);
    let question = tokio::select! {
        reply = &mut sent => {
            reply.unwrap().assert_ok();
            return None;
        }
        question = eventually("a question", async || tollgate.approvals().await.pop()) => question,
    };
    let id = question["id"].as_str().unwrap();
    tollgate.cli(&[&["approvals"], answer, &[id]].concat()).await.assert_success();
    sent.await.unwrap();
    Some(question)
}

async fn is_asked(gate: &Gateway, call: Call) -> bool {
    answering(gate, &gate.agent, call, &["deny"]).await.is_some()
}

/// What a wider approval of this call would cover.
async fn offered(gate: &Gateway, call: Call) -> Value {
    answering(gate, &gate.agent, call, &["deny"]).await.unwrap()["covers"].take()
}

/// Approves it for the run, and returns what that covers.
async fn for_run(gate: &Gateway, call: Call) -> Value {
    answering(gate, &gate.agent, call, &["approve", "--for-run"]).await.unwrap()["covers"].take()
}
