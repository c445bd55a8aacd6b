//! The image, the Compose file, the chart and every example config. No container engine or cluster is used.

mod image;
mod kubernetes;
mod stack;

use std::fs;
use std::path::{Path, PathBuf};

use self::stack::Stack;
use crate::support::*;

fn files_in(directory: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let found = paths.flat_map(|path| if path.is_dir() { files_in(&path, extension) } else { vec![path] });
    found.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

#[tokio::test]
async fn every_example_config_passes_check() {
    let mut configs = ["config", "examples"].map(|top| files_in(&checkout().join(top), "toml")).concat();
    configs.retain(|path| !path.parent().unwrap().ends_with("presets") && !path.ends_with("pyproject.toml"));
    assert!(configs.len() >= 5, "{configs:?}");

    let (tollgate, (certificate, key)) = (Tollgate::new(""), certificate_for("tollgate.example.com"));
    fs::write(tollgate.path("tls.crt"), certificate).unwrap();
    fs::write(tollgate.path("tls.key"), key).unwrap();
    for config in configs {
        tollgate
            .write_config(fs::read_to_string(&config).unwrap().replace("/run/mocks/ca.pem", "origin-ca.pem"));
        let checked = tollgate.cli(&["check"]).await;
        assert_eq!(checked.code, Some(0), "{}: {checked:#?}", config.display());
    }
}

#[tokio::test]
#[ignore = "needs the image, docker-compose, bubblewrap and network namespaces"]
async fn the_demo_runs_and_the_agent_reaches_only_the_proxy() {
    let stack = Stack::build(&[]).await;
    assert_eq!(stack.services(), ["agent", "mocks", "tollgate"]);
    let mut mocks = stack.up("mocks").await;
    let _tollgate = stack.up("tollgate").await;

    let demo = stack.up("agent").await.finish().await.assert_success().stdout;
    for part in
        ["policy_denied", "credential_scope", "200 deleted", "3200 tokens written", "budget_exhausted"]
    {
        assert_contains(&demo, part);
    }
    mocks.stdout.wait_for("receives Authorization: Bearer ghp_TheRealGitHubToken").await;

    let connects = async |from: &str, host: &str, port: u16| {
        stack.exec(from, &["bash", "-c", &format!("</dev/tcp/{host}/{port}")]).await.code == Some(0)
    };
    let (near, far) = (stack.address("tollgate", "agent"), stack.address("tollgate", "outside"));
    let servers = stack.address("mocks", "outside");
    assert!(connects("agent", &near, 8899).await && connects("tollgate", &servers, 9443).await);
    assert!(connects("tollgate", "127.0.0.1", 8900).await);
    for (host, port) in [(&*near, 8900), (&far, 8900), ("127.0.0.1", 8900), (&servers, 9443)] {
        assert!(!connects("agent", host, port).await, "the agent reached {host}:{port}");
    }

    let look =
        "env; grep -rs . /run /etc/tollgate; find /var /run -type f; touch /run/tollgate/env && echo wrote";
    let (inside, beside) = (["sh", "-c", look], ["TheReal", "store.key", "tollgate.db", "[proxy]", "wrote"]);
    let (agent, tollgate) = (stack.exec("agent", &inside).await, stack.exec("tollgate", &inside).await);
    assert_contains(&agent.stdout, "HTTPS_PROXY=");
    for private in beside {
        assert_contains(&tollgate.stdout, private);
        assert_lacks(&agent.stdout, private);
    }
}

#[tokio::test]
#[ignore = "needs the image, docker-compose, bubblewrap, PostgreSQL and network namespaces"]
async fn the_replicas_of_the_team_profile_share_their_runs() {
    let stack = Stack::build(&["--profile", "team"]).await;
    let _postgres = stack.up_postgres().await;
    let _replicas = tokio::join!(stack.up("gateway-1"), stack.up("gateway-2"));

    let token = stack.exec("gateway-1", &["tollgate", "token"]).await.assert_success().stdout;
    let ask = async |replica: &str, words: &str| {
        let url = format!("http://{}:8900", stack.address(replica, "team"));
        let line = format!("TOLLGATE_URL={url} TOLLGATE_TOKEN={} tollgate {words} --json", token.trim());
        stack.exec("gateway-1", &["sh", "-c", &line]).await.assert_success().json()
    };
    let created = ask("gateway-1", "runs create").await;
    assert_eq!(ask("gateway-2", "runs list").await[0]["id"], created["id"].as_str().unwrap());

    let services = stack.compose["services"].as_object().unwrap().values();
    let ports = services.filter_map(|service| service["ports"].as_array()).flatten();
    assert_eq!(ports.map(|port| &port["host_ip"]).collect::<Vec<_>>(), ["127.0.0.1"; 4]);
}
