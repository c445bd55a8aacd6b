//! Roles, tokens, signing in with OIDC, and rules that say who approves.

mod hosted;
mod launcher;
mod oidc;
mod provider;
mod quorum;
mod roles;
mod tokens;

use serde_json::{Value, json};

use crate::support::*;

/// A gateway whose operator is called `operator`.
async fn start(config: &str, origin: &Origin) -> (Gateway, Admin) {
    let mut gate = Tollgate::new(config).route("api.test:443", origin).env("USER", "operator").start().await;
    let admin = gate.admin().await;
    (gate, admin)
}

/// A machine that has only the gateway's address and a token.
fn laptop(caller: &Admin) -> Tollgate {
    Tollgate::new("")
        .env("TOLLGATE_URL", &caller.url(""))
        .env("TOLLGATE_TOKEN", &caller.token)
        .env("USER", "claimed")
}

fn delete(agent: &Agent, path: &str) -> tokio::task::JoinHandle<Reply> {
    agent.spawn(call("DELETE", &format!("https://api.test{path}")))
}

async fn approve(caller: &Admin, id: &str, scope: &str) -> Reply {
    let answer = json!({"answer": "approve", "scope": scope, "by": "claimed"});
    caller.post(&format!("/v1/approvals/{id}/decision"), answer).await
}

#[track_caller]
fn assert_problem(reply: Reply, status: u16, part: &str) {
    assert_eq!(reply.status, status, "{}", reply.text());
    assert_contains(reply.json()["message"].as_str().unwrap(), part);
}

fn column<'a>(list: &'a Value, field: &str) -> Vec<&'a str> {
    list.as_array().unwrap().iter().map(|item| item[field].as_str().unwrap_or_default()).collect()
}

/// A browser that has signed in.
struct Session {
    cookie: String,
    about: Value,
}

impl Session {
    fn from(reply: Reply) -> Self {
        let cookie = reply.assert_ok().header("set-cookie").unwrap().split(';').next().unwrap().to_owned();
        Self { cookie, about: reply.json() }
    }

    async fn send(&self, at: &Admin, call: Call) -> Reply {
        let call = call.header("cookie", &self.cookie).header("origin", &at.url(""));
        at.send(call.header("tollgate-session", self.about["key"].as_str().unwrap())).await
    }

    async fn get(&self, at: &Admin, path: &str) -> Reply {
        self.send(at, get(&at.url(path))).await
    }

    async fn post(&self, at: &Admin, path: &str, body: Value) -> Reply {
        self.send(at, post_json(&at.url(path), body)).await
    }
}

async fn sign_in(at: &Admin, credential: Value) -> Reply {
    at.send(post_json(&at.url("/v1/sign-in"), credential)).await
}
