//! Reloads and `kill -9` at whatever moment they come, while calls keep flowing.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use tokio::task::JoinSet;

use super::*;

const RICH: &str = "limits.budget_usd = 100000";
const WORKERS: usize = 4;

/// Workers that each make model calls on one connection, plain and streamed, until a call fails.
struct Load {
    workers: JoinSet<()>,
    answered: Arc<AtomicUsize>,
    is_over: Arc<AtomicBool>,
}

impl Load {
    fn start(agent: &Agent) -> Self {
        let mut load = Self { workers: JoinSet::new(), answered: Arc::default(), is_over: Arc::default() };
        for http in BOTH_VERSIONS.into_iter().cycle().take(WORKERS) {
            let (agent, answered, is_over) = (agent.clone(), load.answered.clone(), load.is_over.clone());
            load.workers.spawn(async move {
                let mut connection = agent.open("api.openai.com:443", http).await;
                for turn in (0..20_000).take_while(|_| !is_over.load(SeqCst)) {
                    let call = Api::Chat.call(&agent, &Api::Chat.request(turn % 2 == 0));
                    connection.send(call).await.assert_ok();
                    answered.fetch_add(1, SeqCst);
                }
            });
        }
        load
    }

    async fn goes_on(&self) {
        let before = self.answered.load(SeqCst);
        until("more calls", || self.answered.load(SeqCst) >= before + 5 * WORKERS).await;
    }

    /// Returns how many calls were answered, and how many failed.
    async fn stop(mut self) -> (usize, usize) {
        self.is_over.store(true, SeqCst);
        let mut failed = 0;
        while let Some(ended) = self.workers.join_next().await {
            failed += usize::from(ended.is_err());
        }
        (self.answered.load(SeqCst), failed)
    }
}

#[tokio::test]
async fn reloads_good_and_bad_fail_no_call_and_cut_no_stream() {
    let mut scene = Scene::new(RICH).await;
    let agent = scene.gate.agent.clone();
    let open = scene.stream(&agent, Http::Two, "wait").await;
    let held = agent.spawn(call("DELETE", "https://api.test/"));
    let (approval, config) = (scene.gate.pending_approval().await, scene.gate.config_text());
    let load = Load::start(&scene.other);

    for round in 0..3 {
        scene.gate.write_config(format!("{config}\n[[half a tab"));
        scene.gate.server.process.stderr.wait_for("keeping the old policy").await;
        load.goes_on().await;
        let rule = format!("[[rule]]\nname = 'round-{round}'\naction = 'deny'\nhost = 'new.test'\n");
        scene.gate.write_config(format!("{config}\n{rule}"));
        scene.gate.server.process.stderr.wait_for("policy reloaded").await;
        let refused = agent.send(get("https://new.test/")).await;
        assert_contains(refused.assert_refused(403, "policy_denied").message(), &format!("round-{round}"));
        load.goes_on().await;
    }

    let (answered, failed) = load.stop().await;
    assert_eq!(failed, 0);
    scene.provider.cue.send_replace(true);
    drain(open).await.unwrap();
    scene.gate.approve(&approval).await;
    held.await.unwrap().assert_ok();
    scene.assert_charged(answered + 1, 0).await;
}

#[tokio::test]
async fn killing_a_process_again_and_again_loses_no_charge_or_record_and_disturbs_no_other() {
    const KILLS: usize = 4;
    let scene = Scene::new(RICH).await;
    let (bystander, mut answered, mut logs) = (Load::start(&scene.other), 0, Vec::new());

    for _ in 0..KILLS {
        let mut doomed = scene.gate.serve().await;
        let load = Load::start(&scene.gate.agent.via(&doomed));
        load.goes_on().await;
        logs.push(scene.gate.audit().await);
        doomed.process.signal(Signal::KILL);
        doomed.process.finish().await;
        answered += load.stop().await.0;
        bystander.goes_on().await;
    }

    let (answered_beside, failed_beside) = bystander.stop().await;
    assert_eq!(failed_beside, 0);
    let books = Books::balanced(&scene.gate).await;
    assert!(logs.iter().all(|earlier| books.records.starts_with(earlier)), "a committed record is gone");
    // Each worker had at most one call open at each kill.
    let (answered, billed) = (answered + answered_beside, scene.provider.billed.load(SeqCst));
    let charged = books.exact + books.estimated;
    assert!(answered <= books.exact, "{answered} answered, {} charged their usage", books.exact);
    assert!((billed..=answered + KILLS * WORKERS).contains(&charged), "{billed} billed, {charged} charged");
}
