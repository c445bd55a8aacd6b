//! Seeded calls, top-ups, stops and approvals at three replicas at once, with faults, against a simple model.
//!
//! The model is what can be seen from outside: what reached the servers, and what the admin API confirmed.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use futures_util::future::join_all;
use serde_json::json;

use super::line::{Fault, Line};
use super::*;

const WORKERS: u64 = 12;
const STEPS: usize = 24;
const CALL_NANOS: i64 = 100_010_000;
const FIRST_BUDGET: i64 = 1_500_000_000;
const CHILD_BUDGET: i64 = 600_000_000;
const TOP_UP: i64 = 250_000_000;
const KIMS_MONTH: i64 = 3_000_000_000;

/// SplitMix64.
pub struct Dice(pub u64);

impl Dice {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }
}

/// Families of a root and its child, so run `n` is a root if `n` is even. The first three are Kim's.
struct World {
    runs: Vec<String>,
    /// By run, and then by replica.
    agents: Vec<Vec<Agent>>,
    admins: Vec<Admin>,
    gate: Gateway,
    top_ups: RefCell<Vec<usize>>,
    /// Whether the answer was yes, by the path that was asked about.
    decisions: RefCell<BTreeMap<String, bool>>,
    steps_done: Cell<usize>,
}

impl World {
    /// Until the store is there to answer. Each of these requests can be repeated.
    async fn post(&self, dice: &mut Dice, path: &str, body: Value, key: &str) -> Reply {
        let admin = &self.admins[dice.below(3)];
        let request =
            || post_json(&admin.url(path), &body).bearer(&admin.token).header("idempotency-key", key);
        eventually("the store", async || {
            Some(admin.send(request()).await).filter(|reply| reply.status != 503)
        })
        .await
    }

    async fn work(&self, seed: u64) {
        let mut dice = Dice(seed);
        for step in 0..STEPS {
            let (run, name) = (dice.below(8), format!("{seed}-{step}"));
            let (agent, root) = (&self.agents[run][dice.below(3)], &self.runs[run / 2 * 2]);
            match dice.below(20) {
                0..=1 => {
                    let amount = json!({"amount_usd": TOP_UP as f64 / 1e9});
                    if self.post(&mut dice, &format!("/v1/runs/{root}/top-up"), amount, &name).await.status
                        == 200
                    {
                        self.top_ups.borrow_mut().push(run / 2);
                    }
                }
                2..=4 => self.ask(&mut dice, run, &format!("/{name}")).await,
                5..=6 if step > STEPS * 2 / 3 && run >= 5 => {
                    let path = format!("/v1/runs/{}/stop", self.runs[run]);
                    self.post(&mut dice, &path, json!({}), &name).await.assert_ok();
                }
                _ => {
                    let mut request = Api::Chat.request(false);
                    request["user"] = run.to_string().into();
                    // A stop cuts its run's connections, which a plain client takes for a panic.
                    drop(agent.spawn(Api::Chat.call(agent, &request)).await);
                }
            }
            self.steps_done.set(self.steps_done.get() + 1);
        }
    }

    /// Two copies of a call are held, and two people answer at once.
    async fn ask(&self, dice: &mut Dice, run: usize, path: &str) {
        let send = |replica: usize| {
            self.agents[run][replica].spawn(call("DELETE", &format!("https://api.test{path}")))
        };
        let copies = [send(dice.below(3)), send(dice.below(3))];
        let mut dices = [Dice(dice.below(1000) as u64), Dice(dice.below(1000) as u64)];
        while !copies.iter().all(|copy| copy.is_finished()) {
            let listed = self.admins[dice.below(3)].get("/v1/approvals").await.json();
            let is_ours =
                |it: &&Value| it["summary"].to_string().split(['"', ' ']).any(|word| word.ends_with(path));
            let Some(id) = listed.as_array().into_iter().flatten().find(is_ours).map(|it| it["id"].clone())
            else {
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
                continue;
            };
            let id = id.as_str().unwrap();
            let answers = join_all(dices.iter_mut().map(async |dice| {
                let answer = if dice.below(4) > 0 { "approve" } else { "deny" };
                let reply = self
                    .post(dice, &format!("/v1/approvals/{id}/decision"), json!({"answer": answer}), id)
                    .await;
                (reply.status == 200).then_some(answer == "approve")
            }));
            for is_yes in answers.await.into_iter().flatten() {
                let earlier = self.decisions.borrow_mut().insert(format!("{path} {id}"), is_yes);
                assert_eq!(earlier, None, "{id} was decided twice");
            }
        }
    }

    async fn until_step(&self, share: f64) {
        let target = (WORKERS as f64 * STEPS as f64 * share) as usize;
        for step in self.steps_done.get()..target {
            until("a step", || self.steps_done.get() > step).await;
        }
    }
}

fn nanos(usd: &Value) -> i64 {
    (usd.as_f64().unwrap_or(0.0) * 1e9).round() as i64
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn concurrent_work_at_three_replicas_with_faults_agrees_with_a_model_and_meets_no_deadlock() {
    let seed = std::env::var("TOLLGATE_RACE_SEED").map_or(20, |seed| seed.parse().unwrap());
    let ((origin, _), mut postgres) = (servers(true).await, Postgres::new().await);
    let config = format!(
        "limits = {{ budget_usd = 1.5, requests_per_minute = 100000 }}
         budget = [{{ owner = 'kim', monthly_usd = 3 }}, {{ profile = 'default', monthly_usd = 1000 }}]\n{ASK_TO_DELETE}"
    );
    let mut gate = installation(&config, &origin, &postgres.url()).start().await;
    let lines = [Line::to(&postgres).await, Line::to(&postgres).await];
    let mut far = [replica(&gate, &lines[0].url).await, replica(&gate, &lines[1].url).await];
    let mut admins = vec![gate.admin().await];
    for server in &mut far {
        admins.push(admin_of(server, &gate).await);
    }
    let (mut runs, mut agents) = (Vec::<String>::new(), Vec::new());
    for index in 0..8 {
        let launcher = admins[0].with_token(if index < 6 { "kim" } else { "lee" }, "launcher").await;
        let mut new = json!({"profile": "default"});
        if index % 2 == 1 {
            (new["parent"], new["budget_usd"]) =
                (runs[index - 1].clone().into(), json!(CHILD_BUDGET as f64 / 1e9));
        }
        let (id, agent) = launcher.create_run(new).await;
        agents.push([&gate.server, &far[0], &far[1]].map(|server| agent.via(server)).into());
        runs.push(id);
    }
    let (top_ups, decisions, steps_done) = Default::default();
    let world = World { runs, agents, admins, gate, top_ups, decisions, steps_done };

    let mut log = String::new();
    let faults = async {
        world.until_step(0.1).await;
        lines[0].set(Fault::LosesAnswers);
        lines[1].set(Fault::LosesCommits);
        world.until_step(0.3).await;
        lines.iter().for_each(|line| line.set(Fault::None));
        world.until_step(0.45).await;
        log = postgres.log();
        postgres.crash().await;
        postgres.start().await;
    };
    tokio::join!(faults, join_all((0..WORKERS).map(|worker| world.work(seed * 100 + worker))));

    let World { runs, gate, top_ups, decisions, .. } = world;
    until("all to be settled", || gate.rows_in("reservations") + gate.rows_in("spend_queue") == 0).await;
    let (records, calls) = (gate.audit().await, origin.requests());
    let calls: Vec<usize> = calls
        .iter()
        .filter(|seen| seen.target == CHAT)
        .map(|seen| seen.json()["user"].as_str().unwrap().parse().unwrap())
        .collect();
    let mut kims = 0;
    for (index, id) in runs.iter().enumerate() {
        let (run, is_root) = (gate.json(&["runs", "show", id]).await, index % 2 == 0);
        let members = if is_root { index..index + 2 } else { index..index + 1 };
        let topped_up = top_ups.borrow().iter().filter(|family| **family == index / 2).count() as i64;
        let budget = if is_root { FIRST_BUDGET + topped_up * TOP_UP } else { CHILD_BUDGET };
        let (spent, what) = (nanos(&run["spent_usd"]), format!("run {index} with seed {seed}: {run}"));
        assert_eq!((nanos(&run["budget_usd"]), nanos(&run["reserved_usd"])), (budget, 0), "{what}");

        // Each call that arrived is charged once. One that a stop cut short is charged its reservation, arrived or not.
        let own =
            records.iter().filter(|record| runs[members.clone()].iter().any(|id| record["run"] == **id));
        let costs: Vec<_> = own
            .map(|record| (nanos(&record["cost_usd"]), record["flags"].to_string().contains("estimated")))
            .collect();
        let (exact, cut): (Vec<&(i64, bool)>, Vec<_>) =
            costs.iter().filter(|(cost, _)| *cost > 0).partition(|(_, is_cut)| !is_cut);
        let arrived = calls.iter().filter(|run| members.contains(run)).count();
        assert!(
            (exact.len()..=exact.len() + cut.len()).contains(&arrived),
            "{arrived} calls, {costs:?}: {what}"
        );
        assert!(cut.is_empty() || index >= 4, "{what}");
        assert_eq!(spent, costs.iter().map(|(cost, _)| cost).sum::<i64>(), "{what}");
        assert!(spent <= budget && exact.iter().all(|(cost, _)| *cost <= CALL_NANOS), "{what}");
        kims += if is_root && index < 6 { spent } else { 0 };
    }
    assert!((KIMS_MONTH - 3 * CALL_NANOS..=KIMS_MONTH).contains(&kims), "Kim has spent {kims}");
    let month = "SELECT SUM(spent) FROM period_spend WHERE account = 'owner kim' AND length(period) = 7";
    assert_eq!(psql(&postgres.url(), month).trim(), kims.to_string());

    let deleted: Vec<_> = origin.targets().into_iter().filter(|target| target != CHAT).collect();
    for path in &deleted {
        let yeses = decisions
            .borrow()
            .iter()
            .filter(|(of, yes)| **yes && of.starts_with(&format!("{path} ")))
            .count();
        assert!(arrived(&origin, path) <= yeses, "{path} went out more often than it was approved");
    }
    for (kind, field) in
        [("request", "request"), ("approval_decided", "approval"), ("approval_used", "approval")]
    {
        let ids: Vec<_> = of_kind(&records, kind).iter().map(|record| record[field].to_string()).collect();
        assert_eq!(
            HashSet::<_>::from_iter(&ids).len(),
            ids.len(),
            "a record of the kind {kind} is there twice"
        );
    }
    assert_eq!(of_kind(&records, "topped_up").len(), top_ups.borrow().len());
    assert!(deleted.len() >= 5 && lines.iter().all(|line| line.losses() >= 5), "too little happened");
    gate.assert_audit_verifies().await;
    assert_lacks(log + &postgres.log(), "deadlock");
}
