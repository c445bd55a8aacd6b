//! The operator: starts the agent under `tollgate run`, approves its one risky call, and checks the log.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use serde_json::Value;
use tokio::process::Command;

use crate::net::{eventually, origin_ca};

#[tokio::main(flavor = "current_thread")]
pub async fn main() {
    let home = tempfile::tempdir().unwrap();
    let home = home.path();
    std::fs::create_dir(home.join("project")).unwrap();
    write_config(home).await;

    println!("$ tollgate run -- agent        (the policy is examples/demo/policy.toml)");
    // The demo's agent is harmless, so it may do without isolation on a system that has none.
    let trial = tollgate(home, "run --")
        .arg(std::env::current_exe().unwrap())
        .arg("--version")
        .env("TOLLGATE_STATE_DIR", home.join("trial"))
        .output()
        .await;
    let mut run =
        tollgate(home, if trial.unwrap().status.success() { "run --" } else { "run --isolation off --" })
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
        .current_dir(home.join("project"))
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
    let mocks = crate::mocks::start().await.address;
    let upstream = format!(
        "[upstream]
         ca_files = ['mock-ca.pem']
         connect_to = {{ 'api.github.com:443' = '{mocks}', 'api.openai.com:443' = '{mocks}' }}"
    );
    fs::write(home.join("mock-ca.pem"), origin_ca()).unwrap();
    fs::write(home.join("tollgate.toml"), include_str!("policy.toml").to_owned() + &upstream).unwrap();
}
