//! The operator: starts the agent under `tollgate run`, approves its one risky call, and checks the log.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use http::Response;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::net::{Body, Origin, Seen, Transport, eventually, full, origin_ca, respond};

#[tokio::main(flavor = "current_thread")]
pub async fn main() {
    let home = tempfile::tempdir().unwrap();
    let home = home.path();
    write_config(home).await;

    println!("$ tollgate run -- agent        (the policy is examples/demo/policy.toml)");
    let mut run = tollgate(home, "run --")
        .arg(std::env::current_exe().unwrap())
        .arg("agent")
        .env("GITHUB_TOKEN", "ghp_TheRealGitHubToken")
        .env("OPENAI_API_KEY", "sk-proj-TheRealOpenAIKey")
        .spawn()
        .unwrap();

    let id = eventually("the agent to ask", async || {
        let listed = tollgate(home, "approvals list --json").output().await.unwrap().stdout;
        serde_json::from_slice::<Value>(&listed).unwrap()[0]["id"].as_str().map(str::to_owned)
    })
    .await;
    println!("   person    $ tollgate approvals approve {id}");
    assert!(tollgate(home, "approvals approve").arg(id).output().await.unwrap().status.success());
    assert_eq!(run.wait().await.unwrap().code(), Some(124), "124 says that the budget refused a call");

    println!("\n$ tollgate audit verify");
    assert!(tollgate(home, "audit verify").status().await.unwrap().success());
}

/// This program as `tollgate`, kept apart from the user's own configuration, state and keys.
fn tollgate(home: &Path, args: &str) -> Command {
    let program = std::env::current_exe().unwrap();
    let mut command = Command::new(&program);
    command
        .args(args.split(' '))
        .current_dir(program.parent().unwrap())
        .env_clear()
        .env("HOME", home)
        .env("TOLLGATE_CONFIG", home.join("tollgate.toml"))
        .env("TOLLGATE_STATE_DIR", home.join("state"))
        .stdin(Stdio::null())
        .kill_on_drop(true);
    command
}

/// Starts the mock servers, and writes the policy with routes to them.
async fn write_config(home: &Path) {
    let github = Origin::new(Transport::Tls, github).await.address;
    let openai = Origin::new(Transport::Tls, openai).await.address;
    let upstream = format!(
        "[upstream]
         ca_files = ['mock-ca.pem']
         connect_to = {{ 'api.github.com:443' = '{github}', 'api.openai.com:443' = '{openai}' }}"
    );
    fs::write(home.join("mock-ca.pem"), origin_ca()).unwrap();
    fs::write(home.join("tollgate.toml"), include_str!("policy.toml").to_owned() + &upstream).unwrap();
}

async fn github(seen: Seen) -> Response<Body> {
    // Said here, because Tollgate would scrub the key from a reply.
    if let Some(authorization) = seen.header("authorization") {
        println!("   server    receives Authorization: {authorization}");
    }
    respond(200, &[("x-remark", if seen.method == "DELETE" { "deleted" } else { "OK" })], full("{}"))
}

/// Writes as many tokens as the request allows.
async fn openai(seen: Seen) -> Response<Body> {
    let written = &seen.json()["max_completion_tokens"];
    let usage = json!({ "prompt_tokens": 10, "completion_tokens": written });
    let reply = json!({ "model": "gpt-4o", "choices": [], "usage": usage });
    let remark = format!("{written} tokens written");
    respond(200, &[("content-type", "application/json"), ("x-remark", &remark)], full(reply.to_string()))
}
