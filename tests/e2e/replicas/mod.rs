//! Replicas on one real PostgreSQL, and what happens when either fails.

mod connecting;
mod failures;
mod hosted;
mod ledger;
mod line;
mod model;
mod sharing;
mod side_by_side;

use std::collections::HashSet;

use serde_json::Value;
use tokio::sync::watch;

use crate::support::*;

/// Three replicas and a run. The first is the gateway's own server.
struct Team {
    gate: Gateway,
    others: [Server; 2],
    postgres: Postgres,
}

impl Team {
    /// `origin` is `api.test` and the model providers.
    async fn start(config: &str, origin: &Origin) -> Self {
        let postgres = Postgres::new().await;
        let gate = installation(config, origin, &postgres.url()).start().await;
        let others = [replica(&gate, &postgres.url()).await, replica(&gate, &postgres.url()).await];
        Self { gate, others, postgres }
    }

    /// The run, at each replica.
    fn agents(&self) -> [Agent; 3] {
        [&self.gate.server, &self.others[0], &self.others[1]].map(|server| self.gate.agent.via(server))
    }
}

fn installation(config: &str, origin: &Origin, url: &str) -> Tollgate {
    let config = format!("store.url = {{ env = 'DATABASE' }}\n{config}");
    Tollgate::with_providers(&config, origin)
        .route("api.test:443", origin)
        .on_postgres(url)
        .env("DATABASE", url)
}

/// It has no state directory, and could not make one.
async fn replica(tollgate: &Tollgate, url: &str) -> Server {
    let mut command = tollgate.command(&["serve"]);
    command.env("DATABASE", url).env("TOLLGATE_STATE_DIR", "/dev/null/none").env_remove("HOME");
    Server::start(command).await
}

async fn admin_of(server: &mut Server, tollgate: &Tollgate) -> Admin {
    let address = server.process.stderr.wait_for("admin listening on http://").await;
    Admin { address, token: tollgate.cli(&["token"]).await.assert_success().stdout.trim().to_owned() }
}

async fn until_readiness(admin: &Admin, status: u16) {
    eventually("/readyz", async || (admin.get("/readyz").await.status == status).then_some(())).await;
}

/// Answers `api.test` at once, and model calls while the switch is set.
async fn servers(is_answering: bool) -> (Origin, watch::Sender<bool>) {
    let (switch, released) = watch::channel(is_answering);
    let origin = Origin::new(Transport::Tls, move |seen: Seen| {
        let mut released = released.clone();
        async move {
            if seen.target != CHAT {
                return ok(r#"{"input_tokens":10}"#);
            }
            released.wait_for(|released| *released).await.ok();
            bill_the_limit(seen).await
        }
    });
    (origin.await, switch)
}

const CHAT: &str = "/v1/chat/completions";

fn arrived(origin: &Origin, target: &str) -> usize {
    origin.targets().iter().filter(|seen| *seen == target).count()
}

fn of_kind<'a>(records: &'a [Value], kind: &str) -> Vec<&'a Value> {
    records.iter().filter(|record| record["kind"] == kind).collect()
}

/// The chain verifies, no request is closed twice, and the costs in the log add up to what the run has spent.
async fn assert_books_agree(gate: &Gateway) -> Vec<Value> {
    let (run, records) = (gate.settled_run().await, gate.audit().await);
    let requests = of_kind(&records, "request");
    let ids: HashSet<_> = requests.iter().map(|record| record["request"].to_string()).collect();
    assert_eq!(ids.len(), requests.len(), "a request was closed twice");
    assert_usd(&run["spent_usd"], records.iter().filter_map(|record| record["cost_usd"].as_f64()).sum());
    gate.assert_audit_verifies().await;
    records
}
