//! The budget is never passed, and is not left unused.

use futures_util::future::join_all;
use serde_json::json;

use super::*;

/// Sends 200 calls at once through two processes. A call whose process dies has no reply.
fn flood(gate: &Gateway, second: &Server) -> Vec<tokio::task::JoinHandle<Reply>> {
    let agents = [gate.agent.clone(), gate.agent.via(second)];
    agents.iter().cycle().take(200).map(|agent| agent.spawn(Api::Chat.hello(agent))).collect()
}

fn billed(origin: &Origin) -> f64 {
    origin.model_calls().iter().map(|seen| chat_limit(seen) as f64 / 1000.0 + 0.000_01).sum()
}

#[tokio::test]
async fn two_hundred_calls_through_two_processes_fill_the_budget_and_do_not_pass_it() {
    let origin = provider().await;
    let gate = start("limits.budget_usd = 5.05", &origin).await;
    let second = gate.serve().await;

    let replies = join_all(flood(&gate, &second)).await;

    let with_status =
        |status| replies.iter().filter(|reply| reply.as_ref().unwrap().status == status).count();
    assert_eq!((with_status(200), with_status(402)), (50, 150));
    assert_eq!(origin.model_calls().len(), 50);
    let run = gate.settled_run().await;
    assert_usd(&run["spent_usd"], billed(&origin));
    assert_usd(&run["overrun_usd"], 0.0);
    gate.assert_audit_verifies().await;
}

#[tokio::test]
async fn the_budget_holds_when_one_of_the_two_is_killed_midway() {
    let (origin, switch) = held_provider().await;
    let gate = start("limits.budget_usd = 5.05", &origin).await;
    let mut doomed = gate.serve().await;
    let first = gate.agent.via(&doomed).spawn(Api::Chat.hello(&gate.agent));
    until("a call through the doomed process", || origin.model_calls().len() == 1).await;
    let calls = flood(&gate, &doomed);
    until("the budget to be reserved", || origin.model_calls().len() == 50).await;

    doomed.process.signal(Signal::KILL);
    doomed.process.finish().await;
    switch.send_replace(true);
    first.abort();
    join_all(calls).await;
    let successor = gate.serve().await;
    for reply in join_all(flood(&gate, &successor)).await {
        reply.unwrap().assert_refused(402, "budget_exhausted");
    }

    let spent = usd(&gate.settled_run().await["spent_usd"]);
    assert!(billed(&origin) <= spent && spent <= 5.05, "billed {}, entered {spent}", billed(&origin));
    assert!(gate.audit().await.iter().any(|record| has_flag(record, "estimated")));
    gate.assert_audit_verifies().await;
}

#[tokio::test]
async fn small_calls_that_each_ask_for_128_000_tokens_use_nearly_all_of_a_dollar() {
    let usage = json!({ "prompt_tokens": 10, "completion_tokens": 250 });
    let reply = json!({ "choices": [{ "finish_reason": "stop" }], "usage": usage });
    let origin = Origin::new(Transport::Tls, move |_| std::future::ready(json_reply(&reply))).await;
    for model in ["gpt-5", "gpt-5.5"] {
        let gate = start("limits.budget_usd = 1", &origin).await;
        let request =
            with(Api::Chat.request(false), json!({ "model": model, "max_completion_tokens": 128_000 }));
        let mut connection = gate.agent.open("api.openai.com:443", Http::One).await;

        let mut refusal = None;
        for _ in 0..1000 {
            let reply = connection.send(Api::Chat.call(&gate.agent, &request)).await;
            if reply.status != 200 {
                refusal = Some(reply);
                break;
            }
        }

        refusal.unwrap().assert_refused(402, "budget_exhausted");
        let spent = usd(&gate.settled_run().await["spent_usd"]);
        println!("{model}: ${spent} of $1");
        assert!((0.95..=1.0).contains(&spent), "{model}: ${spent}");
    }
    assert!(origin.requests().iter().all(|seen| chat_limit(seen) >= 256));
}
