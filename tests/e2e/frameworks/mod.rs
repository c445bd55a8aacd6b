//! Real frameworks, coding agents and package managers, unmodified, under their presets and isolated.

mod agent_homes;
mod agentflow;
mod agents_sdk;
mod agentverse;
mod codex;
mod coding_agents;
mod first_session;
mod github;
mod learning;
mod logins;
mod long_task;
mod model;
mod overnight;
mod praisonai;
mod registries;
mod start_up;
mod swarms;
mod toolchains;
mod trust;
mod unproxied;

use std::collections::BTreeSet;
use std::fs;
use std::time::Duration;

use serde_json::{Value, json};

use self::model::*;
use crate::support::*;

/// The first import of a framework compiles thousands of files.
const SLOW: Duration = Duration::from_secs(300);
/// What `notes.txt` says. The model can know it only from a tool.
const NOTE: &str = "The launch is on Thursday";
/// A host that the preset forgot is refused rather than held, and so shows in `refused_by`.
const CONFIG: &str = "policy.default = 'deny'\napprovals.unattended = 'wait'";
const ISOLATED: [&str; 2] = ["--isolation", "required"];

/// A project with `notes.txt`, and with the providers' keys nowhere but in its `.env`.
fn project(model: &Model) -> Tollgate {
    let tollgate = Tollgate::new(CONFIG)
        .route("api.openai.com:443", &model.origin)
        .route("api.anthropic.com:443", &model.origin);
    let keys = format!("OPENAI_API_KEY={OPENAI_KEY}\nANTHROPIC_API_KEY={ANTHROPIC_KEY}\n");
    fs::write(tollgate.path("work/.env"), keys).unwrap();
    fs::write(tollgate.path("work/notes.txt"), NOTE).unwrap();
    tollgate
}

/// `PATH`, with the programs of these sets of tools first.
fn path_with(tools: &[(&str, &str)]) -> String {
    let directory = |&(set, program): &(&str, &str)| tool(set, program).trim_end_matches(program).to_owned();
    Vec::from_iter(tools.iter().map(directory).chain(std::env::var("PATH"))).join(":")
}

fn flags<'a>(preset: &'a str, budget: &'a str) -> Vec<&'a str> {
    let rest = ["--preset", preset, "--budget", budget, "--env-file", ".env", "--report", "report.json"];
    [&ISOLATED[..], &rest].concat()
}

/// Starts the framework that has this preset, set of tools and function in `framework_agent.py`.
fn start_framework(tollgate: Tollgate, name: &str, budget: &str) -> (Tollgate, Process) {
    let tollgate = tollgate.env("FRAMEWORK", name);
    let run = tollgate.run_client(&flags(name, budget), &tool(name, "python"), "framework_agent.py");
    (tollgate, run)
}

/// Awaits `step`, and fails with the agent's output if the agent ends first.
async fn while_running<T>(run: &mut Process, step: impl Future<Output = T>) -> T {
    tokio::select! {
        finished = run.finish_within(SLOW) => panic!("the agent ended early:\n{}{}", finished.stdout, finished.stderr),
        value = step => value,
    }
}

/// Waits for one call to be held, whose summary has `part`, and returns the id of its approval.
async fn held(tollgate: &Tollgate, run: &mut Process, part: &str) -> String {
    let pending = while_running(run, async {
        loop {
            match tollgate.approvals().await {
                pending if pending.is_empty() => tokio::time::sleep(Duration::from_millis(500)).await,
                pending => break pending,
            }
        }
    });
    let [approval] = <[Value; 1]>::try_from(pending.await).unwrap();
    assert_contains(approval["summary"].as_str().unwrap(), part);
    approval["id"].as_str().unwrap().to_owned()
}

/// For a model that calls `touch approved` and then `touch denied`. The first shows that the shell works.
async fn approve_one_command_and_deny_the_next(tollgate: &Tollgate, run: &mut Process) -> Finished {
    let has_run = |name: &str| tollgate.path("work").join(name).exists();
    let first = held(tollgate, run, "touch approved").await;
    assert!(!has_run("approved"));
    tollgate.approve(&first).await;
    let second = held(tollgate, run, "touch denied").await;
    tollgate.cli(&["approvals", "deny", &second]).await.assert_success();
    let finished = run.finish_within(SLOW).await.assert_success();
    assert!(has_run("approved") && !has_run("denied"), "{finished:#?}");
    finished
}

/// A line for all that is in the user's real home directory, which differs after any write.
async fn state_of_home(tollgate: &Tollgate) -> BTreeSet<String> {
    let listing = tollgate.outside(r"find ~ -printf '%P %y %m %s %T@ %l\n'").await;
    listing.lines().map(str::to_owned).collect()
}

async fn assert_home_is_as(tollgate: &Tollgate, before: &BTreeSet<String>) {
    let now = state_of_home(tollgate).await;
    assert!(now == *before, "{:#?}", Vec::from_iter(now.symmetric_difference(before)));
}

/// The rules that refused something, or else what was refused.
async fn refused_by(tollgate: &Tollgate) -> BTreeSet<String> {
    let cause = |record: &Value| match record["rule"].as_str() {
        Some(rule) if rule.contains('/') && record["reason"] == "policy_denied" => rule.to_owned(),
        _ => format!("{} {}", record["reason"], record["action"]),
    };
    // A program that exits may drop a connection that it has just begun.
    let is_dropped = |record: &Value| {
        record["message"]
            .as_str()
            .is_some_and(|text| text.contains("handshake for") && !text.contains("alert"))
    };
    let records = tollgate.audit().await;
    records.iter().filter(|record| record["reason"].is_string() && !is_dropped(record)).map(cause).collect()
}

/// The model got the real key, and the agent saw it in neither its environment nor `.env`.
fn assert_key_was_kept(tollgate: &Tollgate, model: &Model) {
    model.assert_paid_with(OPENAI_KEY);
    assert_contains(fs::read_to_string(tollgate.path("work/.env")).unwrap(), OPENAI_KEY);
    for seen in ["work/seen-environment", "work/seen-dotenv"] {
        let seen = fs::read_to_string(tollgate.path(seen)).unwrap();
        assert_contains(&seen, "OPENAI_API_KEY=sk-");
        assert_lacks(&seen, OPENAI_KEY);
        assert_lacks(&seen, ANTHROPIC_KEY);
    }
}

/// `per_mtok` is the model's published price for reading and for writing.
fn assert_stopped_at_the_budget(tollgate: &Tollgate, model: &Model, per_mtok: (f64, f64)) {
    let cost = |call: &Billed| (TOKENS_READ as f64 * per_mtok.0 + call.written as f64 * per_mtok.1) / 1e6;
    let (report, billed) = (tollgate.report(), model.calls().iter().map(cost).sum::<f64>());
    let budget = report["budget_usd"].as_f64().unwrap();
    assert_usd(&report["spent_usd"], billed);
    assert!((budget / 2.0..=budget).contains(&billed), "{report}");
    assert!(
        report["refusals"]["budget_exhausted"].is_u64() && report["end_reason"] != "deadline",
        "{report}"
    );
}
