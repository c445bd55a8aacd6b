//! A night's work of the OpenAI Agents SDK at a gateway, and the morning's two questions: what did it do, and what did it cost?
//! The console's answers are checked in `tests/clients/browser_overnight.mjs`.

use std::time::SystemTime;

use super::*;
use crate::console::{browse_at, finish};
use crate::spend_report::{spend, stay_clear_of_midnight};

/// Under [`Cached`], a call costs $0.1028 at `planner`, $0.0214 at `coder` and 3,007 nano-dollars at `reviewer`.
const POLICY: &str = r#"
    price = [
        { model = 'planner', input_per_mtok = 10, cache_read_per_mtok = 1, output_per_mtok = 100, max_output_tokens = 1000 },
        { model = 'coder', input_per_mtok = 5, cache_read_per_mtok = 0.5, output_per_mtok = 20, max_output_tokens = 1000 },
        { model = 'reviewer', input_per_mtok = 0.001, cache_read_per_mtok = 0.001, output_per_mtok = 0.002007, max_output_tokens = 1000 },
    ]
    budget = [{ owner = 'kim', daily_usd = 0.8 }, { owner = 'lee', monthly_usd = 10 }]
    rule = [
        { name = 'no-rm', action = 'deny', tool = 'shell', when = 'args.command.startsWith("rm")' },
        { name = 'sending', action = 'ask', tool = 'send', when = 'tool.source != "model"' },
        { name = 'reading', action = 'allow', tool = 'read' },
        { name = 'mcp', action = 'allow', host = 'api.test' },
    ]
    policy = { presets = ['openai'], default = 'deny' }
    limits.ttl = '3d'
    approvals = { expire = '2d', mcp_wait = '5m' }
"#;
const PASSWORD: &str = "hunter2-of-the-database";

struct Cached;

impl Meter for Cached {
    fn bill(&self, _: &Value, _: &str) -> Tokens {
        Tokens { input: 200, cache_read: 800, cache_write: 0, output: 1000 }
    }
}

fn script() -> Vec<Turn> {
    let shell = |command: &str| Turn::Call("shell", json!({ "command": command }));
    vec![
        // Kim's evening: six calls of the planner, and two of each child.
        Turn::Call("read", json!({"path": "tickets/7"})),
        shell(&format!("DB_PASSWORD={PASSWORD} wc -w notes.txt")),
        Turn::Call("delegate", json!({"model": "coder", "task": "Fix it"})),
        Turn::Call("write_file", json!({"path": "fix.py", "content": "print('<b>fixed</b>')\n"})),
        say("Fixed"),
        Turn::Call("delegate", json!({"model": "reviewer", "task": "Check it"})),
        shell("cat fix.py"),
        say("Fine"),
        shell("rm notes.txt"),
        Turn::Call("send", json!({"path": "fix.py"})),
        // The morning: one more call of kim's planner, and two of lee's coder.
        say("Sent"),
        Turn::Call("fetch", json!({"url": "https://other.test/docs"})),
        say("No luck"),
    ]
}

/// A machine with only the gateway's address and a token.
async fn member(gateway: &Tollgate, url: &str, flags: &[&str]) -> Tollgate {
    let made = gateway.json(&[&["tokens", "create"], flags].concat()).await;
    Tollgate::new("").env("TOLLGATE_URL", url).env("TOLLGATE_TOKEN", made["token"].as_str().unwrap())
}

fn launch(laptop: &Tollgate, label: &str, words: &[&str]) -> Process {
    laptop.put("work/notes.txt", NOTE);
    fs::copy(checkout().join("tests/clients/night_agent.py"), laptop.path("work/agent.py")).unwrap();
    let command = ["--label", label, "--report", "report.json", "--", &tool("agents", "python"), "agent.py"];
    laptop.spawn(&[&["run"], &ISOLATED[..], &command, words].concat())
}

struct Night {
    gateway: Tollgate,
    /// An admin, and the two launchers.
    ada: Tollgate,
    kim: Tollgate,
    lee: Tollgate,
    /// Kim's, its two children, and lee's.
    runs: [String; 4],
    /// Yesterday and today.
    days: [String; 2],
    _server: Server,
}

async fn night(gateway: Tollgate) -> Night {
    stay_clear_of_midnight().await;
    let model = Model::metered(Transport::Tls, Cached, in_order(script())).await;
    let mut mcp =
        gateway.other_command(tool("agents", "python"), &[checkout().join("tests/clients/mcp_server.py")]);
    mcp.args(["http", "called"]);
    let mut mcp = Process::spawn(mcp);
    let faketime =
        gateway.other_command(tool("faketime", "faketime"), &["-m", "-f", "+0", "printenv", "LD_PRELOAD"]);
    let library = Process::spawn(faketime).finish().await.assert_success().stdout;
    let clock = gateway.path("clock");
    fs::write(&clock, "-1d").unwrap();
    let gateway = gateway
        .route("api.openai.com:443", &model.origin)
        .route_to("api.test:80", mcp.stdout.wait_for_start("listening on").await.parse().unwrap())
        .env("OPENAI_API_KEY", OPENAI_KEY)
        .env("LD_PRELOAD", library.trim())
        .env("FAKETIME_TIMESTAMP_FILE", clock.to_str().unwrap())
        .env("FAKETIME_NO_CACHE", "1")
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    let mut server = gateway.serve().await;
    let url = format!("http://{}", server.process.stderr.wait_for("admin listening on http://").await);
    let ada = member(&gateway, &url, &["ada", "--role", "admin"]).await;
    let kim = member(&gateway, &url, &["kim", "--role", "launcher", "--profile", "default"]).await;
    let lee = member(&gateway, &url, &["lee", "--role", "launcher", "--profile", "default"]).await;

    let mut run = launch(&kim, "team=red", &["planner", "Fix ticket 7", "Send the fix"]);
    let question = held(&ada, &mut run, "send").await;
    let warning = run.stderr.wait_for("the daily budget of owner kim has passed 80%").await;
    assert_contains(warning, "$0.6596 of $0.80");
    assert_eq!(gateway.text_of("work/called"), "read tickets/7\n");

    fs::write(clock.with_extension("new"), "+0d").unwrap();
    fs::rename(clock.with_extension("new"), clock).unwrap();
    ada.approve(&question).await;
    let finished = run.finish_within(SLOW).await.assert_success();
    assert!(finished.stdout.ends_with("Sent\n"), "{finished:#?}");
    assert_eq!(finished.stderr.matches("has passed 80%").count(), 1);
    assert_eq!(gateway.text_of("work/called"), "read tickets/7\nsent fix.py\n");
    launch(&lee, "team=blue", &["coder", "Read the docs"]).finish_within(SLOW).await.assert_success();
    // The record is masked, and the reply is not.
    assert_contains(model.heard(), PASSWORD);
    model.assert_paid_with(OPENAI_KEY);

    let runs = ids(&ada, "--sort oldest").await.try_into().unwrap();
    let day = |ago: u64| {
        humantime::format_rfc3339(SystemTime::now() - Duration::from_secs(ago * 86_400)).to_string()[..10]
            .to_owned()
    };
    Night { gateway, ada, kim, lee, runs, days: [day(1), day(0)], _server: server }
}

/// One field of each row that a command lists.
async fn column(tollgate: &Tollgate, command: &str, field: &str) -> Vec<String> {
    let rows = tollgate.json(&Vec::from_iter(command.split_whitespace())).await;
    rows.as_array().unwrap().iter().map(|row| row[field].as_str().unwrap().to_owned()).collect()
}

async fn ids(tollgate: &Tollgate, filters: &str) -> Vec<String> {
    column(tollgate, &format!("runs list {filters}"), "id").await
}

async fn assert_what_it_did(Night { gateway, kim, lee, runs, days, .. }: &Night) {
    let [planner, coder, reviewer, _] = runs;
    let told = kim.cli(&["log", "last"]).await.assert_success().stdout;
    assert_eq!(gateway.cli(&["log", planner]).await.stdout, told);
    assert_lacks(&told, PASSWORD);
    let told = Vec::from_iter(told.split_whitespace()).join(" ");
    let expected = [
        &format!("owner kim) started on {}", days[0]),
        "agent.py planner 'Fix ticket 7' 'Send the fix' project ",
        "/work labels team=red",
        r#"Call the tool read on api.test/mcp with {"path":"tickets/7"}"#,
        "Run `DB_PASSWORD=*** wc -w notes.txt`",
        &format!("The child {coder} started"),
        &format!("[{coder}] Write fix.py"),
        "print('<b>fixed</b>')",
        &format!("[{reviewer}] Run `cat fix.py`"),
        "refused Run `rm notes.txt`",
        "no-rm",
        &days[1],
        "approved ada (cli) approved",
        r#"approved Call the tool send on api.test/mcp with {"path":"fix.py"}"#,
        "api.openai.com 11 requests $0.7624",
        "Models planner 7 calls $0.7196 coder 2 calls $0.0428 reviewer 2 calls",
        &format!("Child runs {coder} profile default $0.0428 {reviewer}"),
        "Files added fix.py",
        "3 commands, 1 edit,",
        "1 refused, 1 approved. It spent $0.7624 of $5.00.",
    ];
    expected.iter().fold(&*told, |rest, part| {
        rest.split_once(part).unwrap_or_else(|| panic!("no {part:?} in its place:\n{told}")).1
    });
    let refused = lee.cli(&["log", "last", "--only", "refused"]).await.assert_success().stdout;
    assert_contains(refused, "GET https://other.test/docs");
    lee.cli(&["log", planner]).await.assert_failure(&["there is no run"]);
}

async fn assert_things_are_found(Night { ada, kim, lee, runs, days, .. }: &Night) {
    let [planner, coder, reviewer, lees] = runs.each_ref().map(String::as_str);
    for (filters, found) in [
        (format!("--id {coder}"), vec![coder]),
        ("--owner lee --state ended".into(), vec![lees]),
        ("--label team=red --sort spent".into(), vec![planner, coder, reviewer]),
        (format!("--project {} --sort oldest --limit 1 --offset 1", kim.path("work").display()), vec![coder]),
        (format!("--since {}", days[1]), vec![lees]),
        ("--state active".into(), vec![]),
    ] {
        assert_eq!(ids(ada, &filters).await, found, "{filters}");
    }
    let command = column(ada, &format!("runs list --id {lees}"), "command_line").await;
    assert_contains(&command[0], "agent.py coder 'Read the docs'");
    for (filters, found) in [
        ("--host other.test --reason policy_denied".into(), vec![lees]),
        ("--tool shell".into(), vec![planner, reviewer, planner]),
        ("--tool shell --verdict deny".into(), vec![planner]),
        ("--tool send --approver ada --kind request".into(), vec![planner]),
        (format!("--reason any --until {}", days[1]), vec![planner]),
        (format!("--run {coder} --tool write_file"), vec![coder]),
        ("--reason any --limit 1".into(), vec![lees]),
    ] {
        assert_eq!(column(ada, &format!("audit list {filters}"), "run").await, found, "{filters}");
    }
    let listed = ada.cli(&["audit", "list"]).await.assert_success().stdout;
    assert_contains(&listed, "policy_denied     shell from api.openai.com");
    assert_contains(&listed, "POST http://api.test/mcp  tool=send  -> 200  rule=sending  by=ada");
    assert_eq!(ids(lee, "").await, [lees]);
    assert!(column(lee, "audit list --tool shell", "run").await.is_empty());
}

async fn assert_what_it_cost(night: &Night) {
    let Night { ada, kim, lee, runs: [planner, coder, reviewer, lees], days: [yesterday, today], .. } = night;
    // Kim: 7 × 0.1028 + 2 × 0.0214 + 2 × 0.000003007. Lee: 2 × 0.0214.
    let (kims, total) = (0.762_406_014, 0.805_206_014);
    assert_eq!(ada.json(&["runs", "show", planner]).await["spent_usd"], kims);
    for (by, expected) in [
        ("owner", json!([["kim", 11, kims], ["lee", 2, 0.0428]])),
        ("model", json!([["planner", 7, 0.7196], ["coder", 4, 0.0856], ["reviewer", 2, 0.000_006_014]])),
        ("provider", json!([["openai", 13, total]])),
        ("project", json!([[kim.path("work"), 11, kims], [lee.path("work"), 2, 0.0428]])),
        ("profile", json!([["default", 13, total]])),
        ("label:team", json!([["red", 11, kims], ["blue", 2, 0.0428]])),
        ("root", json!([[planner, 11, kims], [lees, 2, 0.0428]])),
        ("day", json!([[yesterday, 10, 0.659_606_014], [today, 3, 0.1456]])),
    ] {
        assert_eq!(spend(ada, &[by]).await, expected, "{by}");
    }
    let by_run = json!([[planner, 7, 0.7196], [coder, 2, 0.0428], [reviewer, 2, 0.000_006_014]]);
    assert_eq!(spend(kim, &["run"]).await, by_run);
    let all = ada.json(&["spend"]).await[0].take();
    let tokens = ["input_tokens", "cache_read_tokens", "output_tokens", "cache_share"].map(|name| &all[name]);
    assert_eq!(json!(tokens), json!([13_000, 10_400, 13_000, 0.8]));
    let budgets = ada.json(&["spend", "--budgets"]).await;
    let left =
        budgets.as_array().unwrap().iter().map(|it| json!([it["of"], it["kind"], it["remaining_usd"]]));
    assert_eq!(
        left.collect::<Value>(),
        json!([["owner kim", "daily", 0.6972], ["owner lee", "monthly", 9.9572]])
    );
}

async fn answers_both_questions(gateway: Tollgate) {
    let night = night(gateway).await;
    assert_what_it_did(&night).await;
    assert_things_are_found(&night).await;
    assert_what_it_cost(&night).await;

    let link = async |member: &Tollgate| member.cli(&["console"]).await.assert_success().stdout;
    let mut browser = browse_at(&link(&night.ada).await, "overnight");
    browser.stdout.wait_for_start("describe the night").await;
    let facts = json!({"runs": night.runs, "days": night.days, "lee": link(&night.lee).await.trim()});
    browser.type_in(&format!("{facts}\n")).await;
    finish(browser).await;

    night.ada.cli(&["audit", "erase", "--run", &night.runs[0]]).await.assert_success();
    let told = night.kim.cli(&["log", "last"]).await.assert_success().stdout;
    assert_contains(&told, "Its arguments have been erased.");
    assert_lacks(&told, "cat fix.py");
    night.gateway.assert_audit_verifies().await;
}

#[tokio::test]
#[ignore = "needs the OpenAI Agents SDK, libfaketime and Chromium"]
async fn the_morning_after_says_what_it_did_and_cost_on_sqlite() {
    answers_both_questions(Tollgate::on_sqlite(POLICY)).await;
}

#[tokio::test]
#[ignore = "needs the OpenAI Agents SDK, libfaketime, Chromium and PostgreSQL"]
async fn the_morning_after_says_what_it_did_and_cost_on_postgresql() {
    let postgres = Postgres::new().await;
    answers_both_questions(Tollgate::on_sqlite(POLICY).on_postgres(&postgres.url())).await;
}
