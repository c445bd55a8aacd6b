//! Lanes of traffic that run side by side, each one step at a time and at a fixed rate. Every outcome is checked.

use std::cell::Cell;
use std::time::Duration;

use hyper::body::Incoming;
use serde_json::json;
use tokio::time::{Instant, MissedTickBehavior};

use crate::cable::Cable;
use crate::provider::{FIRST, Provider, scripted_call};
use crate::support::*;

const CONFIG: &str = "limits.budget_usd = 1000000\nupstream.idle_timeout = '3s'";

pub struct Traffic {
    pub gate: Gateway,
    pub provider: Provider,
    /// What the log and the ledger must show in the end.
    pub requests: Cell<usize>,
    pub exact: Cell<usize>,
    pub estimated: Cell<usize>,
    admin: Admin,
    /// Only the lane that resets it calls Anthropic.
    to_anthropic: Cable,
    ends_at: Instant,
}

fn version(turn: usize) -> Http {
    BOTH_VERSIONS[turn % 2]
}

impl Traffic {
    pub async fn start(length: Duration) -> Self {
        let provider = Provider::start().await;
        let to_anthropic = Cable::to(provider.origin.address).await;
        let mut tollgate =
            provider.behind_tollgate(CONFIG).route_to("api.anthropic.com:443", to_anthropic.address);
        tollgate.binary = std::env::var_os("TOLLGATE_BIN").expect("start this with scripts/soak").into();
        let mut gate = tollgate.start().await;
        let (admin, ends_at) = (gate.admin().await, Instant::now() + length);
        let [requests, exact, estimated] = Default::default();
        Self { gate, provider, requests, exact, estimated, admin, to_anthropic, ends_at }
    }

    pub async fn flow(&self) {
        tokio::join!(
            self.on_lasting_connections(Http::One),
            self.on_lasting_connections(Http::Two),
            self.every(250, async |turn| self.transfer(turn).await),
            self.every(500, async |turn| self.be_refused(turn).await),
            self.every(1000, async |turn| self.ask(turn).await),
            self.every(1000, async |turn| self.live_a_short_run(turn).await),
            self.every(1000, async |turn| self.be_reset(turn).await),
            self.every(1000, async |turn| self.reset(turn).await),
            self.every(4000, async |_| self.be_stalled().await),
            self.reload(),
        );
    }

    async fn every(&self, millis: u64, mut step: impl AsyncFnMut(usize)) {
        let mut ticks = tokio::time::interval(Duration::from_millis(millis));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        for turn in 0.. {
            ticks.tick().await;
            if Instant::now() >= self.ends_at {
                return;
            }
            step(turn).await;
        }
    }

    fn count(&self, requests: usize, exact: usize, estimated: usize) {
        for (counter, more) in
            [(&self.requests, requests), (&self.exact, exact), (&self.estimated, estimated)]
        {
            counter.update(|so_far| so_far + more);
        }
    }

    /// Plain, metered and streamed calls.
    async fn on_lasting_connections(&self, http: Http) {
        let agent = &self.gate.agent;
        let (mut plain, mut metered) =
            (agent.open("api.test:443", http).await, agent.open("api.openai.com:443", http).await);
        self.every(100, async |turn| {
            let (api, is_streamed) = ([Api::Chat, Api::Responses][turn % 2], turn % 4 < 2);
            metered.send(api.call(agent, &api.request(is_streamed))).await.assert_ok();
            let text = format!("{turn:4096}");
            assert_eq!(
                plain.send(post(&format!("https://api.test/{turn}"), text.clone())).await.text(),
                text
            );
            self.count(2, 1, 0);
        })
        .await;
    }

    async fn transfer(&self, turn: usize) {
        let content = vec![b'x'; 1 << (10 + turn % 11)];
        let echo =
            self.gate.agent.send_over(version(turn), post("https://api.test/echo", content.clone())).await;
        assert!(echo.assert_ok().body == content);
        self.count(1, 0, 0);
    }

    async fn be_refused(&self, turn: usize) {
        let (call, reason) = match turn % 3 {
            0 => (get("https://other.test/"), "policy_denied"),
            1 => (get("https://api.openai.com/v1/models").bearer("sk-somebody-elses-key"), "foreign_key"),
            _ => (post("https://api.test/", OPENAI_KEY), "secret_leak"),
        };
        self.gate.agent.send_over(version(turn), call).await.assert_refused(403, reason);
        self.count(1, 0, 0);
    }

    async fn ask(&self, turn: usize) {
        let (answer, reason) = match turn % 3 {
            0 => (json!({"answer": "deny"}), Some("approval_denied")),
            _ => (json!({"answer": "approve", "scope": "once"}), None),
        };
        let deciding = async {
            let first =
                async || self.admin.get("/v1/approvals").await.json()[0]["id"].as_str().map(str::to_owned);
            let id = eventually("a pending approval", first).await;
            self.admin.post(&format!("/v1/approvals/{id}/decision"), answer).await.assert_ok();
        };
        let held =
            self.gate.agent.send_over(version(turn), call("DELETE", &format!("https://api.test/{turn}")));
        let (reply, ()) = tokio::join!(held, deciding);
        assert_eq!(reply.reason(), reason, "{reply:?}");
        self.count(1, 0, 0);
    }

    /// It is stopped with a stream open.
    async fn live_a_short_run(&self, turn: usize) {
        let (run, mut agent) = (self.admin.post("/v1/runs", json!({})).await.json(), self.gate.agent.clone());
        agent.env = serde_json::from_value(run["env"].clone()).unwrap();
        agent.login = agent.env["HTTPS_PROXY"].split(['/', '@']).nth(2).unwrap().to_owned();
        agent.send_over(version(turn), Api::Chat.hello(&agent)).await.assert_ok();
        let open = begin(&agent, version(turn), scripted_call(&agent, "stall")).await;

        self.admin
            .post(&format!("/v1/runs/{}/stop", run["id"].as_str().unwrap()), json!({}))
            .await
            .assert_ok();

        assert!(drain(open).await.is_err());
        agent.send(get("https://api.test/")).await.assert_refused(403, "run_ended");
        self.count(3, 1, 1);
    }

    async fn be_reset(&self, turn: usize) {
        let agent = &self.gate.agent;
        let call = Api::Messages.call(agent, &Api::Messages.request(true)).header("x-script", "stall");
        let open = begin(agent, version(turn), call).await;
        self.to_anthropic.reset();
        assert!(drain(open).await.is_err());
        self.count(1, 0, 1);
    }

    /// In the middle of a download that it has stopped reading.
    async fn reset(&self, turn: usize) {
        let cable = Cable::to(self.gate.server.address).await;
        let agent = Agent { proxy: cable.address, ..self.gate.agent.clone() };
        let script = if turn % 10 < 2 { "flood" } else { "stall" };
        let open = agent.stream(version(turn), get("https://api.test/").header("x-script", script)).await;
        tokio::time::sleep(Duration::from_millis(200)).await;
        cable.reset();
        assert!(drain(open.into_body()).await.is_err());
        self.count(1, 0, 0);
    }

    async fn be_stalled(&self) {
        let agent = &self.gate.agent;
        let open = begin(agent, Http::One, scripted_call(agent, "stall")).await;
        agent.send(scripted_call(agent, "say nothing")).await.assert_refused(504, "upstream_timeout");
        assert!(drain(open).await.is_err());
        self.count(2, 0, 2);
    }

    /// Every third file is broken.
    async fn reload(&self) {
        let (config, log) = (self.gate.config_text(), &self.gate.server.process.stderr);
        self.every(3000, async |turn| {
            let rule = format!("[[rule]]\naction = 'deny'\nhost = 'host{turn}.test'");
            let (more, sign) =
                if turn % 3 == 2 { ("[[", "keeping the old policy") } else { (&*rule, "policy reloaded") };
            let before = log.text().matches(sign).count();
            self.gate.write_config(format!("{config}\n{more}"));
            until(sign, || log.text().matches(sign).count() > before).await;
        })
        .await;
    }
}

async fn begin(agent: &Agent, http: Http, call: Call) -> Incoming {
    let mut body = agent.stream(http, call).await.into_body();
    expect_data(&mut body, FIRST).await;
    body
}
