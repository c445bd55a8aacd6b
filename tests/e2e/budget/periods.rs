//! Daily and monthly budgets, which runs share.

use std::time::{Duration, SystemTime};

use futures_util::future::join_all;

use crate::support::*;

/// Each call costs a dollar.
fn config(budgets: &str) -> String {
    format!(
        "limits.at_budget = 'ask'
         rule = [{{ action = 'allow', host = 'api.test', price_usd = 1 }}]
         profile.ci.rule = [{{ action = 'allow', host = 'api.test', price_usd = 1 }}]
         budget = [{budgets}]"
    )
}

async fn stay_clear_of_midnight() {
    let left = 86_400 - SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() % 86_400;
    if left < 60 {
        tokio::time::sleep(Duration::from_secs(left)).await;
    }
}

async fn spend(agent: &Agent) -> Reply {
    agent.send(get("https://api.test/")).await
}

#[tokio::test]
async fn new_runs_and_a_second_process_are_no_way_round_an_owners_daily_budget() {
    stay_clear_of_midnight().await;
    let origin = Origin::ok().await;
    let tollgate = Tollgate::new(&config("{ owner = '*', daily_usd = 7 }")).env("USER", "kim");
    let gate = tollgate.route("api.test:443", &origin).start().await;
    let (second, mut agents) = (gate.serve().await, Vec::new());
    for server in [&gate.server, &second].repeat(2) {
        agents.push(gate.create_run(server, &["--budget", "100"]).await.1);
    }

    let replies = join_all(agents.iter().cycle().take(24).map(spend)).await;

    assert_eq!((replies.iter().filter(|reply| reply.status == 200).count(), origin.requests().len()), (7, 7));
    let refusal = spend(&gate.agent).await.assert_refused(402, "budget_exhausted").message();
    assert_contains(refusal, "The owner kim has $0.00 left of a daily budget of $7.00");
    assert_usd(&gate.agent.send(get("http://tollgate.internal/run")).await.json()["remaining_usd"], 0.0);
    let Gateway { tollgate, server, .. } = gate;
    spend(&tollgate.env("USER", "lee").create_run(&server, &[]).await.1).await.assert_ok();
}

#[tokio::test]
async fn a_profiles_monthly_budget_counts_what_was_spent_before_it_was_set() {
    stay_clear_of_midnight().await;
    let origin = Origin::ok().await;
    let mut gate = Gateway::with(&config(""), &origin).await;
    let (run, agent) = gate.create_run(&gate.server, &["--profile", "ci"]).await;
    let (_, child) = gate.create_run(&gate.server, &["--parent", &run, "--profile", "default"]).await;
    spend(&agent).await.assert_ok();

    gate.reconfigure(&config("{ profile = 'ci', monthly_usd = 2 }")).await;

    spend(&child).await.assert_ok();
    for agent in [&agent, &child] {
        assert_contains(spend(agent).await.assert_refused(402, "budget_exhausted").message(), "profile ci");
    }
    spend(&gate.agent).await.assert_ok();
}

#[tokio::test]
async fn a_budget_that_would_bind_nobody_is_an_error() {
    for (budget, named) in [
        ("{ daily_usd = 1 }", "either"),
        ("{ owner = 'kim', profile = 'ci', daily_usd = 1 }", "either"),
        ("{ profile = 'cj', daily_usd = 1 }", "does not have"),
        ("{ owner = 'group:sre', daily_usd = 1 }", "not their groups"),
    ] {
        Tollgate::new(&config(budget)).cli(&["check"]).await.assert_failure(&[named]);
    }
}
