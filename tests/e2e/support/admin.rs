//! Calling the admin listener directly, as an operator's tools and browser do.

use serde_json::{Value, json};
use tokio::net::TcpStream;

use super::{Agent, Call, Connection, Gateway, Http, Reply, Wire, get, post_json};

#[derive(Clone)]
pub struct Admin {
    /// `127.0.0.1:PORT`.
    pub address: String,
    pub token: String,
}

impl Gateway {
    pub async fn admin(&mut self) -> Admin {
        let address = self.server.process.stderr.wait_for("admin listening on http://").await;
        Admin { address, token: self.cli(&["token"]).await.assert_success().stdout.trim().to_owned() }
    }
}

impl Admin {
    pub fn url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// The same listener, called with a new token. A launcher gets the default profile.
    pub async fn with_token(&self, name: &str, role: &str) -> Self {
        let profiles = Vec::from_iter((role == "launcher").then_some("default"));
        let made = self.post("/v1/tokens", json!({"name": name, "role": role, "profiles": profiles})).await;
        Self { token: made.json()["token"].as_str().unwrap().to_owned(), ..self.clone() }
    }

    /// Returns the run's id, and an agent that belongs to it.
    pub async fn create_run(&self, request: Value) -> (String, Agent) {
        let (run, ca) = (self.post("/v1/runs", request).await.json(), self.get("/v1/ca").await.json());
        let env = serde_json::from_value(run["env"].clone()).unwrap();
        (run["id"].as_str().unwrap().to_owned(), Agent::trusting(ca["certificate"].as_str().unwrap(), env))
    }

    pub async fn dial(&self) -> Wire {
        Wire::new(TcpStream::connect(&self.address).await.unwrap())
    }

    /// Adds no credential. The call's URL sets only its Host header and its path.
    pub async fn send(&self, call: Call) -> Reply {
        Connection::over(self.dial().await, Http::One).await.send(call).await
    }

    pub async fn get(&self, path: &str) -> Reply {
        self.send(get(&self.url(path)).bearer(&self.token)).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Reply {
        self.send(post_json(&self.url(path), body).bearer(&self.token)).await
    }
}
