//! `tollgate serve`, with a run to talk to it.

use std::net::SocketAddr;
use std::ops::Deref;

use serde_json::Value;

use super::{ALLOW_API, Agent, Origin, Process, Signal, Tollgate, eventually};

/// A `serve` process.
pub struct Server {
    pub process: Process,
    pub address: SocketAddr,
}

impl Server {
    pub async fn start(command: tokio::process::Command) -> Self {
        let mut process = Process::spawn(command);
        let address = process.stderr.wait_for("proxy listening on http://").await.parse().unwrap();
        Self { process, address }
    }
}

/// An installation that is being served, and one run. The commands of [`Tollgate`] work on it directly.
pub struct Gateway {
    pub server: Server,
    pub run: String,
    pub agent: Agent,
    pub tollgate: Tollgate,
}

impl Tollgate {
    /// Starts `serve` and creates a run.
    pub async fn start(self) -> Gateway {
        let server = self.serve().await;
        let (run, agent) = self.create_run(&server, &[]).await;
        Gateway { server, run, agent, tollgate: self }
    }

    /// As [`Self::start`], after a shell command such as `ulimit`.
    pub async fn start_under(self, limits: &str) -> Gateway {
        let mut command = self.other_command("sh", &["-c", &format!("{limits} && exec \"$0\" serve")]);
        command.arg(&self.binary);
        let server = Server::start(command).await;
        let (run, agent) = self.create_run(&server, &[]).await;
        Gateway { server, run, agent, tollgate: self }
    }

    pub async fn serve(&self) -> Server {
        Server::start(self.command(&["serve"])).await
    }

    /// Runs `runs create FLAGS`, and returns the run's id and an agent that belongs to it.
    pub async fn create_run(&self, server: &Server, flags: &[&str]) -> (String, Agent) {
        let created = self.json(&[&["runs", "create"], flags].concat()).await;
        let agent = Agent::from_env(serde_json::from_value(created["env"].clone()).unwrap());
        (created["id"].as_str().unwrap().to_owned(), agent.via(server))
    }
}

impl Agent {
    /// The same run, at another server.
    pub fn via(&self, server: &Server) -> Self {
        Self { proxy: server.address, ..self.clone() }
    }
}

impl Gateway {
    /// The usual start: `api.test` is allowed, and is `origin` on both default ports.
    pub async fn to(origin: &Origin) -> Self {
        Self::with(ALLOW_API, origin).await
    }

    /// As [`Gateway::to`], under another configuration.
    pub async fn with(config: &str, origin: &Origin) -> Self {
        Tollgate::new(config).route("api.test:443", origin).route("api.test:80", origin).start().await
    }

    /// Changes the configuration, and waits until the server has noticed.
    pub async fn reconfigure(&mut self, config: &str) {
        self.tollgate.configure(config);
        self.server.process.stderr.wait_for("policy reloaded").await;
    }

    /// Ends the server with `signal` and starts another. The run goes on.
    pub async fn restart(&mut self, signal: Signal) {
        self.server.process.signal(signal);
        self.server.process.finish().await;
        self.server = self.tollgate.serve().await;
        self.agent = self.agent.via(&self.server);
    }

    pub async fn show_run(&self) -> Value {
        self.json(&["runs", "show", &self.run]).await
    }

    /// The run, once no call has money set aside.
    pub async fn settled_run(&self) -> Value {
        let settled = |run: &Value| run["reserved_usd"].as_f64() == Some(0.0);
        eventually("every reservation to be settled", async || Some(self.show_run().await).filter(settled))
            .await
    }
}

impl Deref for Gateway {
    type Target = Tollgate;

    fn deref(&self) -> &Tollgate {
        &self.tollgate
    }
}
