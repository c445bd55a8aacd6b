//! The sources of real keys.

mod command;
mod github_app;
mod issued;
mod login;
mod oauth;
mod services;
mod signer;
mod url;
mod vault;

use crate::support::*;

/// `api.test` is `origin`, and has the credential `api`. `lines` hold its `secret`.
fn with_source(lines: &str, origin: &Origin) -> Tollgate {
    Tollgate::new(&config_with(lines)).route("api.test:443", origin).route("api.test:80", origin)
}

fn config_with(lines: &str) -> String {
    format!(
        "{ALLOW_API}
         [[credential]]
         name = 'api'
         env = 'API_TOKEN'
         host = 'api.test'
         allow_plaintext = true
         {lines}"
    )
}

fn keyed_call(agent: &Agent) -> Call {
    get("https://api.test/").bearer(&agent.env["API_TOKEN"])
}

async fn call_api(agent: &Agent) -> Reply {
    agent.send(keyed_call(agent)).await
}

/// Makes a call, and returns the key that arrived with it.
async fn key_sent(agent: &Agent, origin: &Origin) -> String {
    call_api(agent).await.assert_ok();
    bearer_of(&origin.requests().pop().unwrap()).to_owned()
}

fn bearer_of(seen: &Seen) -> &str {
    seen.header("authorization").and_then(|value| value.strip_prefix("Bearer ")).unwrap_or_default()
}

async fn wait_for_key(agent: &Agent, origin: &Origin, key: &str) {
    eventually(key, async || (key_sent(agent, origin).await == key).then_some(())).await;
}

/// Sends twenty calls at once.
async fn burst(agent: &Agent) {
    let calls: Vec<_> = (0..20).map(|_| agent.spawn(keyed_call(agent))).collect();
    for call in calls {
        call.await.unwrap().assert_ok();
    }
}

/// Expects a 503 that names the credential and the cause. Neither it, the log nor the store may hold `secret`.
async fn assert_unavailable(gate: &Gateway, cause: &str, secret: &str) {
    let message = call_api(&gate.agent).await.assert_refused(503, "unavailable").message();
    assert_contains(&message, "the credential \"api\"");
    assert_contains(&message, cause);
    gate.audited_requests(1).await;
    assert_lacks([message, gate.server.process.stderr.text(), gate.stored_text()].concat(), secret);
}
