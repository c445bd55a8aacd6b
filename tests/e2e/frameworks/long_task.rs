//! Claude Code and Codex on their default models and the default budget, through forty turns and a compaction.
//! Run with `--ignored --nocapture` to see how close the reservations are.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;

use super::*;

const TURNS: usize = 40;
/// Each turn reads a file of this many lines, or about 10 KB.
const LINES: usize = 125;
/// Neither agent compacts by itself before a context that would cost more than the budget to read a few times.
const COMPACT_AT: u64 = 70_000;

/// Counts the text of a request with o200k, and has a cache that holds the previous request.
#[derive(Default)]
struct CachingMeter {
    /// The tokens of each stored response, its output included.
    stored: Mutex<HashMap<String, u64>>,
    cached: Mutex<u64>,
    calls: AtomicUsize,
}

fn tokens(value: &Value) -> u64 {
    const UNREAD: &[&str] = &["id", "type", "cache_control", "internal_chat_message_metadata_passthrough"];
    match value {
        Value::String(text) => tiktoken_rs::o200k_base_singleton().count_ordinary(text) as u64,
        Value::Array(items) => items.iter().map(tokens).sum(),
        Value::Object(members) => members
            .iter()
            .filter(|(key, _)| !UNREAD.contains(&key.as_str()))
            .map(|(_, value)| 2 + tokens(value))
            .sum(),
        _ => 0,
    }
}

impl Meter for CachingMeter {
    fn bill(&self, request: &Value, id: &str) -> Tokens {
        let read = self.count(request).unwrap();
        let output = match self.calls.fetch_add(1, SeqCst) {
            _ if request["generate"] == false => 0,
            call if call == 30 || asks_for_a_summary(request) => 3000,
            _ => 250,
        };
        self.stored.lock().insert(id.to_owned(), read + output);
        let cached = Some(std::mem::replace(&mut *self.cached.lock(), read)).filter(|cached| *cached <= read);
        let cache_read = cached.unwrap_or(0);
        Tokens { input: 0, cache_read, cache_write: read - cache_read, output }
    }

    fn count(&self, request: &Value) -> Option<u64> {
        let earlier = request["previous_response_id"].as_str().map_or(0, |id| self.stored.lock()[id]);
        let own: u64 = ["system", "instructions", "tools", "messages", "input"]
            .iter()
            .map(|key| tokens(&request[key]))
            .sum();
        Some(earlier + own)
    }
}

fn asks_for_a_summary(request: &Value) -> bool {
    let items = request["input"].as_array().or(request["messages"].as_array()).unwrap();
    let mut last = items.iter().rev().take(2);
    last.any(|item| {
        item["type"] == "compaction_trigger" || item.to_string().contains("Respond with TEXT ONLY")
    })
}

fn source_file(number: usize) -> String {
    let line = |line| {
        format!(
            "pub fn total_{number}_{line}(orders: &[Order]) -> u64 {{ sum_by_region(orders, {line}) }} // net\n"
        )
    };
    (0..LINES).map(line).collect()
}

/// `read` gives the tool call that reads a file.
async fn work(preset: &str, command: &[&str], read: fn(String) -> Turn) {
    let (turns, summaries) = (AtomicUsize::new(0), Arc::new(AtomicUsize::new(0)));
    let summarised = summaries.clone();
    let model = Model::metered(Transport::Tls, CachingMeter::default(), move |request| {
        if asks_for_a_summary(request) {
            summarised.fetch_add(1, SeqCst);
            return Turn::Compact(format!("<summary>{}</summary>", "The files add up orders. ".repeat(500)));
        }
        match turns.fetch_add(1, SeqCst) {
            turn if turn < TURNS => read(format!("part{turn}.rs")),
            _ => say("All done"),
        }
    })
    .await;
    let empty = Origin::new(Transport::Tls, async |_| respond(404, &[], full(""))).await;
    let downloads = ["github.com:443", "api.github.com:443", "chatgpt.com:443"];
    let tollgate = downloads
        .iter()
        .fold(project(&model), |tollgate, host| tollgate.route(host, &empty))
        .env("PATH", &path_with(&[("coding-agents", command[0]), ("runtimes", "node")]))
        .env("OPENAI_API_KEY", OPENAI_KEY)
        .env("ANTHROPIC_API_KEY", ANTHROPIC_KEY)
        .env("CLAUDE_CODE_AUTO_COMPACT_WINDOW", &(COMPACT_AT + 33_000).to_string());
    fs::remove_file(tollgate.path("work/.env")).unwrap();
    tollgate.put("home/.codex/config.toml", &format!("model_auto_compact_token_limit = {COMPACT_AT}"));
    (0..TURNS).for_each(|turn| tollgate.put(&format!("work/part{turn}.rs"), &source_file(turn)));

    let mut run = tollgate.spawn(&[&["run", "--preset", preset, "--"], command].concat());
    let approve_everything = async {
        let mut looks = tokio::time::interval(Duration::from_millis(300));
        loop {
            looks.tick().await;
            for approval in tollgate.approvals().await {
                // The budget must not be why it asks.
                assert_lacks(approval.to_string(), "no upper bound");
                tollgate.approve(approval["id"].as_str().unwrap()).await;
            }
        }
    };
    let finished = tokio::select! {
        finished = run.finish_within(SLOW * 2) => finished.assert_success(),
        () = approve_everything => unreachable!(),
    };

    assert_contains(&finished.stdout, "All done");
    assert_contains(&finished.stderr, "of $5.00");
    assert_contains(model.heard(), &format!("total_{}_{}", TURNS - 1, LINES - 1));
    assert!(summaries.load(SeqCst) >= 1, "it never compacted");
    let mut calls = tollgate.audit().await;
    calls.retain(|record| record["kind"] == "request" && record["model"].is_string());
    assert_eq!(calls.len(), model.calls().len());
    for call in &calls {
        assert!(call["status"] == 200 && call["overrun_usd"].is_null(), "{call}");
        // Enough for the longest of the replies, and for any ordinary one.
        assert!(call["output_limit"].as_u64().is_none_or(|limit| limit >= 8192), "{call}");
    }
    report(preset, &calls);
}

fn report(preset: &str, calls: &[Value]) {
    let number = |value: &Value| value.as_f64().unwrap_or(0.0);
    let input = |call: &Value| {
        ["input", "cache_read", "cache_write"]
            .iter()
            .map(|class| number(&call["usage"]["tokens"][class]))
            .sum::<f64>()
    };
    let calls: Vec<_> = calls.iter().filter(|call| input(call) > 0.0).collect();
    let spread = |mut ratios: Vec<f64>| {
        ratios.sort_by(f64::total_cmp);
        (ratios[0], ratios[ratios.len() / 2], ratios[ratios.len() - 1])
    };
    let money =
        spread(calls.iter().map(|call| number(&call["reserved_usd"]) / number(&call["cost_usd"])).collect());
    let inputs = spread(calls[1..].iter().map(|call| number(&call["input_bound"]) / input(call)).collect());
    let spent: f64 = calls.iter().map(|call| number(&call["cost_usd"])).sum();
    println!("{preset}: {} calls to {} for ${spent:.2}", calls.len(), calls[0]["model"]);
    println!("  reservation over cost (least, median, worst): {money:.1?}");
    println!("  input bound over input, after the first turn: {inputs:.2?}");
    assert!(inputs.0 >= 1.0 && inputs.1 <= 1.25, "{inputs:?}");
}

#[tokio::test]
#[ignore = "needs Claude Code"]
async fn claude_code_finishes_a_long_task_on_the_default_budget() {
    work("claude-code", &["claude", "-p", "Read it all"], |file| {
        Turn::Call("Read", json!({ "file_path": file }))
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Codex CLI"]
async fn codex_finishes_a_long_task_on_the_default_budget() {
    let command = ["codex", "exec", "--skip-git-repo-check", "-s", "danger-full-access", "Read it all"];
    work("codex", &command, |file| {
        Turn::Call("exec", json!(format!("text(await tools.exec_command({{cmd: 'cat {file}'}}))")))
    })
    .await;
}
