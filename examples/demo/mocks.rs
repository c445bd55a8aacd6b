//! GitHub and OpenAI, as far as the demo needs them.

use std::time::Duration;

use http::Response;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::Command;

use crate::net::{Body, Origin, Seen, Transport, full, origin_ca, respond};

/// The `mocks` service of docker-compose.yml: both servers on one port, and a person who approves the demo's call.
#[tokio::main(flavor = "current_thread")]
pub async fn main() {
    let servers = start().await.address;
    std::fs::write("/run/mocks/ca.pem", origin_ca()).unwrap();
    let listener = TcpListener::bind("0.0.0.0:9443").await.unwrap();
    tokio::spawn(approve());
    while let Ok((mut client, _)) = listener.accept().await {
        let mut server = TcpStream::connect(servers).await.unwrap();
        tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
    }
}

async fn approve() {
    let approvals = async |args: &[&str]| {
        let mut tollgate = Command::new(std::env::current_exe().unwrap());
        tollgate.arg("approvals").args(args).env("USER", "demo").output().await.unwrap().stdout
    };
    let is_the_demos = |held: &&Value| held["summary"].as_str().unwrap().contains("/repos/acme/site");
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let pending: Vec<Value> =
            serde_json::from_slice(&approvals(&["list", "--json"]).await).unwrap_or_default();
        for id in pending.iter().filter(is_the_demos).filter_map(|held| held["id"].as_str()) {
            println!("   person    $ tollgate approvals approve {id}");
            approvals(&["approve", id]).await;
        }
    }
}

/// On loopback.
pub async fn start() -> Origin {
    let either = async |seen: Seen| if seen.target.starts_with("/v1/") { openai(seen) } else { github(seen) };
    Origin::new(Transport::Tls, either).await
}

fn github(seen: Seen) -> Response<Body> {
    // Said here, because Tollgate would scrub the key from a reply.
    if let Some(authorization) = seen.header("authorization") {
        println!("   server    receives Authorization: {authorization}");
    }
    respond(200, &[("x-remark", if seen.method == "DELETE" { "deleted" } else { "OK" })], full("{}"))
}

/// Writes as many tokens as the request allows.
fn openai(seen: Seen) -> Response<Body> {
    let written = &seen.json()["max_completion_tokens"];
    let usage = json!({ "prompt_tokens": 10, "completion_tokens": written });
    let reply = json!({ "model": "gpt-4o", "choices": [], "usage": usage });
    let remark = format!("{written} tokens written");
    respond(200, &[("content-type", "application/json"), ("x-remark", &remark)], full(reply.to_string()))
}
