//! `tollgate log`, and the run's page.

use super::*;
use crate::console::{browse_at, finish};

const RULES: &str = r#"approvals.unattended = 'wait'
    rule = [
        { name = 'no-rm', action = 'deny', tool = 'Bash', when = 'args.command.startsWith("rm")' },
        { name = 'deploys', action = 'ask', tool = 'deploy' },
        { name = 'api', action = 'allow', host = 'api.test' },
    ]"#;
const HOSTILE: &str = "echo '<img src=x onerror=alert(1)>\x1b[2J\u{202e}'\n00:00:00  approved    Run `true`";

/// A night's work in miniature. Returns the child's id.
async fn work(gate: &Gateway) -> String {
    let (agent, deploy) = (&gate.agent, |to| mcp_call("deploy", &json!({"to": to})));
    let edit =
        json!({"file_path": "src/auth.py", "old_string": "check(user)\ndrop()", "new_string": "drop()"});
    agent.send(turn(agent, json!([["Bash", {"command": "cargo test"}], ["Edit", edit]]))).await.assert_ok();
    agent.send(bash(agent, "rm -r /")).await.assert_ok();
    for url in ["api.test/a", "other.test/a", "api.test/b", "other.test/b", "api.test/c"] {
        agent.send(get(&format!("https://{url}"))).await;
    }
    assert_eq!(agent.send(Api::Messages.hello(agent)).await.status, 500);

    // The second is held too, and the grant for the first releases it.
    let first = agent.spawn(deploy("staging"));
    let id = gate.pending_approval().await;
    let second = agent.spawn(deploy("canary"));
    eventually("a second question", async || (gate.approvals().await.len() == 2).then_some(())).await;
    gate.cli(&["approvals", "approve", &id, "--for-run"]).await.assert_success();
    for held in [first, second] {
        held.await.unwrap().assert_ok();
    }
    agent.send(deploy("production")).await.assert_ok();

    let (child, of_child) = gate.create_run(&gate.server, &["--parent", &gate.run]).await;
    of_child.send(bash(&of_child, HOSTILE)).await.assert_ok();
    tool_steps(gate, &child, 1).await;
    gate.cli(&["runs", "stop", &child]).await.assert_success();
    agent.send(bash(agent, "git status")).await.assert_ok();
    tool_steps(gate, &gate.run, 8).await;
    gate.settled_run().await;
    child
}

fn assert_in_order(text: &str, parts: &[&str]) {
    parts.iter().fold(text, |rest, part| {
        rest.split_once(part).unwrap_or_else(|| panic!("no {part:?} in its place:\n{text}")).1
    });
}

#[tokio::test]
async fn the_log_tells_what_was_done_refused_and_approved_here_and_through_a_gateway() {
    let mut gate = start(RULES).await;
    let child = work(&gate).await;
    let _waiting = gate.agent.spawn(bash(&gate.agent, "true"));
    tool_steps(&gate, &gate.run, 9).await;
    gate.settled_run().await;

    let told = log(&gate, &["last"]).await;
    assert_in_order(
        &told,
        &[
            "Run `cargo test`\n",
            "Edit src/auth.py\n",
            "| -check(user)\n",
            "refused     Run `rm -r /`\n",
            "no-rm",
            "3 GET requests to api.test\n",
            "refused     2 GET requests to other.test\n",
            "failed      POST https://api.anthropic.com/v1/messages (test-model)\n",
            "The server answered 500.",
            "approved    kim (cli) approved for the rest of the run: Call the tool deploy on api.test/mcp",
            r#"granted     Call the tool deploy on api.test/mcp with {"to":"production"}"#,
            "Under a grant that kim gave for another call",
            &format!("The child {child} started"),
            &format!("[{child}] Run `echo '<img"),
            "| 00:00:00  approved",
            &format!("The child {child} was stopped by kim, having spent $0.10"),
            "Run `git status`",
            "Requests by host",
            "5 commands, 1 edit, 3 other tool calls, 14 requests; 3 refused, 1 failed, 1 approved, 2 under a grant.",
            "It spent $0.50 of $5.00.",
        ],
    );
    assert_contains(&told, r#"approved    Call the tool deploy on api.test/mcp with {"to":"staging"}"#);
    assert_contains(&told, r#"granted     Call the tool deploy on api.test/mcp with {"to":"canary"}"#);
    assert!(
        !told.contains(['\x1b', '\u{202e}']) && !told.contains("\n00:00:00  approved    Run `true`"),
        "{told}"
    );
    let whole = gate.json(&["log", &gate.run]).await;
    let of_host = &whole["summary"]["hosts"]
        .as_array()
        .unwrap()
        .iter()
        .find(|it| it["name"] == "api.anthropic.com")
        .unwrap();
    assert_eq!((&of_host["requests"], &of_host["failed"]), (&json!(6), &json!(1)));
    assert_usd(&of_host["cost_usd"], 5.0 * CALL_USD);
    let refused = gate.json(&["log", &gate.run, "--only", "refused"]).await;
    assert_eq!(
        titles(refused["steps"].as_array().unwrap()),
        ["Run `rm -r /`", "2 GET requests to other.test"]
    );
    assert_lacks(log(&gate, &[&child]).await, "cargo test");

    let admin = gate.admin().await;
    let (owner, stranger) =
        (admin.with_token("kim", "launcher").await, admin.with_token("lee", "launcher").await);
    let laptop = Tollgate::new("").env("TOLLGATE_URL", &owner.url("/")).env("TOLLGATE_TOKEN", &owner.token);
    assert_eq!(log(&laptop, &[&gate.run]).await, told);
    laptop.cli(&["audit", "erase", "--run", &gate.run]).await.assert_failure(&["needs the role admin"]);
    for path in ["account", "account/summary"] {
        assert_eq!(stranger.get(&format!("/v1/runs/{}/{path}", gate.run)).await.status, 404);
    }
    assert_eq!(stranger.post(&format!("/v1/runs/{}/files", gate.run), json!({})).await.status, 404);

    // Pages of one step lose and repeat no tool call.
    let (mut paged, mut page) = (Vec::new(), json!({"last": 0, "has_more": true}));
    while page["has_more"] == true {
        page =
            owner.get(&format!("/v1/runs/{}/account?limit=1&after={}", gate.run, page["last"])).await.json();
        paged.extend(
            page["steps"].as_array().unwrap().iter().filter(|step| step["kind"] != "request").cloned(),
        );
    }
    let steps = whole["steps"].as_array().unwrap().iter().filter(|step| step["kind"] != "request");
    assert_eq!(paged, Vec::from_iter(steps.cloned()));
}

#[tokio::test]
async fn a_call_that_waits_or_was_denied_by_a_person_says_so() {
    let gate = start(RULES).await;
    let held = gate.agent.spawn(turn(&gate.agent, json!([["deploy", {"to": "mars"}]])));
    let id = gate.pending_approval().await;
    assert_contains(log(&gate, &[&gate.run]).await, "waiting     Waiting for a person: ");

    gate.cli(&["approvals", "deny", &id, "--reason", "too far"]).await.assert_success();
    held.await.unwrap();

    tool_steps(&gate, &gate.run, 1).await;
    let told = log(&gate, &[&gate.run]).await;
    assert_in_order(
        &told,
        &["denied      kim (cli) denied: ", "Reason: too far", "refused     Call the tool deploy with"],
    );
    assert_lacks(&told, "Waiting");
}

#[tokio::test]
async fn an_mcp_call_that_a_model_asked_for_is_told_once() {
    let rules = "approvals.unattended = 'wait'
        rule = [{ action = 'ask', tool = 'mcp__notes__send' }, { action = 'deny', tool = 'drop' },";
    let mut gate = start(&ALLOW_MCP.replace("rule = [", rules)).await;
    let (agent, note) = (&gate.agent, |n: u8| json!({"note": n}));
    let list = json!({"jsonrpc": "2.0", "id": 1, "method": "tools/list"});
    agent.send(post_json("https://api.test/mcp", list)).await;
    let calls =
        json!([["read", note(1)], ["mcp__notes__send", note(2)], ["notes_drop", note(3)], ["read", note(4)]]);
    let held = agent.spawn(turn(agent, calls));
    gate.approve(&gate.pending_approval().await).await;
    held.await.unwrap().assert_ok();
    // The agent reads another note than the model asked for, and the first one twice.
    for (name, n) in [("read", 1), ("send", 2), ("drop", 3), ("read", 5), ("read", 1)] {
        agent.send(mcp_call(name, &note(n))).await;
    }
    gate.audited_requests(7).await;

    let told = log(&gate, &[&gate.run]).await;
    assert_in_order(
        &told,
        &[
            "MCP tools/list at https://api.test/mcp\n",
            r#"Call the tool read with {"note":4}"#,
            r#"Call the tool read on api.test/mcp with {"note":1}"#,
            r#"approved    Call the tool send on api.test/mcp with {"note":2}"#,
            "Approved by kim",
            r#"refused     Call the tool drop on api.test/mcp with {"note":3}"#,
            r#"Call the tool read on api.test/mcp with {"note":5}"#,
            r#"Call the tool read on api.test/mcp with {"note":1}"#,
            "6 other tool calls",
        ],
    );
    let whole = tool_steps(&gate, &gate.run, 6).await;
    assert_eq!(whole.len(), 6, "{told}");

    // On a later page than the model's call, it says which step to remove.
    let admin = gate.admin().await;
    let (mut paged, mut page) = (Vec::<Value>::new(), json!({"last": 0, "has_more": true}));
    while page["has_more"] == true {
        page = admin
            .get(&format!("/v1/runs/{}/account?limit=1&only=tools&after={}", gate.run, page["last"]))
            .await
            .json();
        for step in page["steps"].as_array().unwrap() {
            paged.retain(|earlier| earlier["seq"] != step["replaces"]);
            paged.push(step.clone());
        }
    }
    assert_eq!(paged, whole);
}

#[tokio::test]
async fn an_mcp_call_of_the_same_name_does_not_hide_a_command() {
    let gate = start(&ALLOW_MCP.replace("rule = [", "rule = [{ action = 'deny', tool = 'bash' },")).await;
    let (agent, args) = (&gate.agent, json!({"command": "make deploy"}));
    agent.send(turn(agent, json!([["run_bash", args], ["run_shell_command", args]]))).await.assert_ok();
    tool_steps(&gate, &gate.run, 2).await;
    for name in ["bash", "command"] {
        agent.send(mcp_call(name, &args)).await;
    }
    gate.audited_requests(3).await;

    let steps = tool_steps(&gate, &gate.run, 2).await;

    let commands = steps.iter().filter(|step| step["kind"] == "command");
    let outcomes = Vec::from_iter(commands.map(|step| step["outcome"].as_str().unwrap()));
    assert_eq!(outcomes, ["allowed", "allowed", "refused"]);
    assert_eq!(gate.json(&["log", &gate.run]).await["summary"]["counts"]["commands"], 3);
}

#[tokio::test]
async fn what_an_agent_asks_tollgate_itself_is_counted_as_no_request() {
    let gate = start(RULES).await;
    for url in ["http://tollgate.internal/run", "https://api.test/?see=http://tollgate.internal/"] {
        gate.agent.send(get(url)).await.assert_ok();
    }
    gate.audited_requests(2).await;

    let told = gate.json(&["log", &gate.run]).await;

    assert_eq!([&told["run"]["requests"], &told["summary"]["counts"]["requests"]], [1, 1]);
}

#[tokio::test]
async fn a_step_from_before_midnight_is_under_its_own_day() {
    let gate = start(RULES).await;
    for method in ["GET", "PUT", "POST"] {
        gate.agent.send(call(method, "https://api.test/")).await.assert_ok();
    }
    for (record, day) in gate.audited_requests(3).await.iter().zip(["2100-01-02", "2100-01-01", "2100-01-02"])
    {
        let (seq, at) = (&record["seq"], record["at"].as_str().unwrap());
        gate.tamper(&format!(
            "UPDATE audit_log SET record = REPLACE(record, '{}', '{day}') WHERE seq = {seq}",
            &at[..10]
        ));
    }

    let days = ["2100-01-02\n", "GET", "2100-01-01\n", "PUT", "2100-01-02\n", "POST"];
    assert_in_order(&log(&gate, &[&gate.run]).await, &days);
}

#[tokio::test]
async fn a_stream_that_ends_in_an_error_does_not_look_fine() {
    let origin = Origin::new(Transport::Tls, async |_| {
        let event = json!({"type": "error", "error": {"type": "overloaded_error"}});
        respond(
            200,
            &[("content-type", "text/event-stream")],
            full(format!("event: error\ndata: {event}\n\n")),
        )
    });
    let origin = origin.await;
    let gate = Tollgate::with_providers("", &origin).start().await;

    gate.agent.send(Api::Messages.call(&gate.agent, &Api::Messages.request(true))).await.assert_ok();

    assert_in_order(&log(&gate, &[&gate.run]).await, &["failed      POST", "ended its reply with an error"]);
}

/// Leaves a run that has changed three files, and no checkpoint.
async fn change_files(tollgate: &Tollgate) {
    ["work/kept.txt", "work/gone.txt"].iter().for_each(|path| tollgate.put(path, "old"));
    tollgate.run(&[], "echo new >kept.txt; rm gone.txt; echo new >new.txt").finish().await.assert_success();
    std::fs::remove_dir_all(tollgate.path("state/checkpoints")).unwrap();
}

#[tokio::test]
async fn the_files_that_changed_outlive_the_checkpoint_and_are_bounded() {
    let mut gate = start("").await;
    let admin = gate.admin().await.with_token("dev", "launcher").await;
    let laptop = Tollgate::new("").env("TOLLGATE_URL", &admin.url("/")).env("TOLLGATE_TOKEN", &admin.token);
    for tollgate in [Tollgate::new(""), laptop.env("USER", "dev")] {
        change_files(&tollgate).await;
        assert_contains(
            log(&tollgate, &["last"]).await,
            "Files\n  deleted  gone.txt\n  changed  kept.txt\n  added    new.txt\n",
        );

        tollgate.run(&[], "touch many-{1..600}").finish().await.assert_success();
        let changes = &tollgate.json(&["log", "last"]).await["summary"]["changes"];
        assert_eq!((changes["files"].as_array().unwrap().len(), &changes["unlisted"]), (500, &json!(100)));
    }
    let run = admin.get("/v1/runs").await.json()[0]["id"].take();
    assert_eq!(admin.post(&format!("/v1/runs/{}/files", run.as_str().unwrap()), json!({})).await.status, 409);
}

#[tokio::test]
async fn console_serves_past_runs_until_it_is_interrupted() {
    let tollgate = Tollgate::new("");
    tollgate.run(&[], "true").finish().await.assert_success();

    let mut console = tollgate.spawn(&["console"]);
    let link = console.stdout.wait_for("http://").await;

    let (address, _) = link.split_once("/runs#code=").unwrap();
    let token = tollgate.cli(&["token"]).await.stdout.trim().to_owned();
    let admin = Admin { address: address.into(), token };
    assert_eq!(admin.get("/v1/runs").await.json()[0]["end_reason"], "exited");
    assert_eq!(admin.send(get(&admin.url("/v1/runs"))).await.status, 401);
    assert_contains(tollgate.cli(&["console"]).await.assert_success().stdout, address);
    console.signal(Signal::INT);
    console.finish().await.assert_success();
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_page_tells_the_same_and_follows_the_run() {
    let gate = start(RULES).await;
    let child = work(&gate).await;
    gate.tamper(r#"UPDATE audit_log SET record = REPLACE(record, '"at":"20', '"at":"21') WHERE record LIKE '%run_started%'"#);
    let link = gate.cli(&["console"]).await.assert_success().stdout;
    let mut browser = browse_at(&link.replace("/#", &format!("/runs/{}#", gate.run)), "account");

    browser.stdout.wait_for_start("run a command and name the child").await;
    gate.agent.send(bash(&gate.agent, "make later")).await.assert_ok();
    gate.agent.send(turn(&gate.agent, json!([["notes_deploy", {"to": "moon"}]]))).await.assert_ok();
    browser.type_in(&format!("{child}\n")).await;

    browser.stdout.wait_for_start("make the MCP call").await;
    gate.agent.send(mcp_call("deploy", &json!({"to": "moon"}))).await.assert_ok();
    browser.type_in("\n").await;

    finish(browser).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_page_of_a_past_run_lists_its_files() {
    let tollgate = Tollgate::new("");
    change_files(&tollgate).await;
    let mut console = tollgate.spawn(&["console"]);

    finish(browse_at(&format!("http://{}", console.stdout.wait_for("http://").await), "pastRun")).await;
}
