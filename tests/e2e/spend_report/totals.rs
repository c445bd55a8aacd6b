//! The command and the API, against amounts that are worked out by hand and against the ledger.

use super::*;
use crate::budget::settling::{open_stream, streaming_provider, with_a_job_started};

const TOTAL: f64 = 0.507_021_207;

fn laptop(admin: &Admin) -> Tollgate {
    Tollgate::new("").env("TOLLGATE_URL", &admin.url("/")).env("TOLLGATE_TOKEN", &admin.token)
}

#[tokio::test]
async fn every_split_has_the_worked_amounts_here_and_through_a_gateway() {
    let Books { mut gate, parent, child, other, _origin } = Books::new().await;
    let remote = laptop(&gate.admin().await);
    let (kim, lee, today) = (0.254_681_207, 0.252_34, &now()[..10]);
    assert_eq!(gate.json(&["runs", "show", &parent]).await["spent_usd"], kim);
    assert_eq!(gate.json(&["runs", "show", &other]).await["spent_usd"], lee);

    for tollgate in [&*gate, &remote] {
        let all = json!([{
            "calls": 7, "spent_usd": TOTAL, "estimated_usd": 0.25, "notional_usd": 0.00234,
            "notional_spent_usd": 0.0, "input_tokens": 5000, "cache_read_tokens": 4000, "cache_write_tokens": 0,
            "output_tokens": 500, "cache_share": 0.8,
        }]);
        assert_eq!(tollgate.json(&["spend"]).await, all);
        for (by, expected) in [
            ("owner", json!([["kim", 5, kim], ["lee", 2, lee]])),
            ("model", json!([[null, 2, 0.5], ["big", 4, 0.00702], ["small", 1, 0.000_001_207]])),
            (
                "provider",
                json!([["api.test", 2, 0.5], ["anthropic", 3, 0.00468], ["openai", 2, 0.002_341_207]]),
            ),
            ("project", json!([[gate.path("work"), 7, TOTAL]])),
            ("profile", json!([["default", 5, kim], ["ci", 2, lee]])),
            ("label", json!([["job=1, team=red", 5, kim], ["team=blue", 2, lee]])),
            ("label:team", json!([["red", 5, kim], ["blue", 2, lee]])),
            ("label:job", json!([["1", 5, kim], [null, 2, lee]])),
            ("run", json!([[other, 2, lee], [child, 2, 0.250_001_207], [parent, 3, 0.00468]])),
            ("root", json!([[parent, 5, kim], [other, 2, lee]])),
            ("day", json!([[today, 7, TOTAL]])),
            ("month", json!([[today[..7], 7, TOTAL]])),
        ] {
            assert_eq!(spend(tollgate, &[by]).await, expected, "{by}");
        }
        let combined = json!([
            [null, "blue", null, 1, 0.25],
            ["1", "red", null, 1, 0.25],
            ["1", "red", "big", 3, 0.00468],
            [null, "blue", "big", 1, 0.00234],
            ["1", "red", "small", 1, 0.000_001_207],
        ]);
        assert_eq!(spend(tollgate, &["label:job", "label:team", "model"]).await, combined);

        let csv = tollgate.cli(&["spend", "--by", "label", "--csv"]).await.assert_success().stdout;
        assert_eq!(
            csv.lines().collect::<Vec<_>>(),
            [
                "label,calls,spent_usd,estimated_usd,notional_usd,notional_spent_usd,input_tokens,\
                 cache_read_tokens,cache_write_tokens,output_tokens,cache_share",
                "\"job=1, team=red\",5,0.254681207,0.0,0.00234,0.0,4000,3200,0,400,0.8",
                "team=blue,2,0.25234,0.25,0.0,0.0,1000,800,0,100,0.8",
            ]
        );
        let table = tollgate.cli(&["spend", "--by", "owner"]).await.assert_success().stdout;
        let lines: Vec<_> =
            table.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect();
        for line in [
            "OWNER CALLS SPENT ESTIMATED NOTIONAL TOKENS IN CACHED TOKENS OUT".to_owned(),
            "kim 5 $0.2547 $0.00 $0.00234 4,000 80% 400".into(),
            "TOTAL 7 $0.507 $0.25 $0.00234 5,000 80% 500".into(),
            format!("owner lee daily ({today}) $2.00 $0.2523 $0.00 $1.7477"),
        ] {
            assert!(lines.contains(&line), "{line} is missing from:\n{table}");
        }
        let budgets = tollgate.json(&["spend", "--budgets"]).await;
        let left =
            budgets.as_array().unwrap().iter().map(|it| json!([it["of"], it["kind"], it["remaining_usd"]]));
        let expected = json!([
            ["owner kim", "daily", 1.745_318_793],
            ["owner lee", "daily", 1.747_66],
            ["profile ci", "monthly", 9.747_66],
        ]);
        assert_eq!(left.collect::<Value>(), expected);
    }
}

#[tokio::test]
async fn a_launcher_sees_only_its_own_and_a_limit_keeps_the_total() {
    let Books { mut gate, parent, other, _origin, .. } = Books::new().await;
    let admin = gate.admin().await;
    let lee = admin.with_token("lee", "launcher").await;

    assert_eq!(spend(&laptop(&lee), &["owner", "run"]).await, json!([["lee", other, 2, 0.252_34]]));
    assert_eq!(spend(&laptop(&admin.with_token("max", "launcher").await), &[]).await, json!([[0, 0.0]]));
    let budgets = lee.get("/v1/budgets").await.json();
    assert!(budgets.as_array().unwrap().len() == 1 && budgets[0]["of"] == "owner lee", "{budgets}");
    assert_lacks(lee.get("/v1/spend?by=owner&format=csv").await.assert_ok().text(), "kim");
    assert_eq!(lee.get(&format!("/v1/runs/{parent}/budget-warnings")).await.status, 404);

    let report = admin.get("/v1/spend?by=model&limit=1").await.assert_ok().json();
    let amounts = [&report["rows"][0], &report["rest"], &report["total"]].map(|row| &row["spent_usd"]);
    assert_eq!(amounts, [0.5, 0.007_021_207, TOTAL]);
    for query in ["by=colour", "by=label:", "since=soon", "limit=-1", "owner=kim", "since=1h&until=2h"] {
        assert_eq!(admin.get(&format!("/v1/spend?{query}")).await.status, 400, "{query}");
    }
    gate.cli(&["spend", "--by", "colour"]).await.assert_failure(&["use owner, model"]);
}

#[tokio::test]
async fn a_report_can_begin_or_end_between_two_calls() {
    stay_clear_of_midnight().await;
    let origin = Origin::new(Transport::Tls, provider).await;
    let gate = installation("", &origin).start().await;
    ask(&gate.agent, Api::Chat, "big").await;
    gate.audited_requests(1).await;
    let between = now();
    ask(&gate.agent, Api::Chat, "small").await;

    let (big, small) = (json!(["big", 1, 0.00234]), json!(["small", 1, 0.000_001_207]));
    for (flags, expected) in [
        (&["--since", &between][..], json!([small])),
        (&["--until", &between], json!([big])),
        (&["--since", "1h", "--until", &between], json!([big])),
        (&["--since", "3d"], json!([big, small])),
        (&["--since", &between[..10]], json!([big, small])),
        (&["--until", &between[..10]], json!([])),
    ] {
        assert_eq!(spend_with(&gate, &["model"], flags).await, expected, "{flags:?}");
    }
    let old = gate.cli(&["spend", "--since", "2020-02-03T04:05:06Z"]).await.assert_success();
    assert_contains(old.stderr, "--since is taken as 2020-02-03T00:00:00.000Z");
}

#[tokio::test]
async fn totals_outlast_the_records_and_the_runs() {
    let Books { mut gate, parent, other, _origin, .. } = Books::new().await;
    for run in [&parent, &other] {
        gate.cli(&["runs", "stop", run]).await.assert_success();
    }

    gate.reconfigure(&format!("audit.retention = '1s'\n{PRICES}")).await;
    until("retention", || gate.rows_in("audit_log") == 0 && gate.rows_in("runs") == 1).await;

    let kept = json!([
        ["kim", "default", "red", parent, 5, 0.254_681_207],
        ["lee", "ci", "blue", other, 2, 0.252_34]
    ]);
    assert_eq!(spend(&gate, &["owner", "profile", "label:team", "root"]).await, kept);
}

#[tokio::test]
async fn a_subscription_under_a_set_budget_is_in_the_total_and_marked() {
    let origin = Origin::new(Transport::Tls, provider).await;
    let gate = installation("limits.budget_usd = 1", &origin).start().await;
    ask_on_subscription(&gate.agent, "big").await;
    ask(&gate.agent, Api::Chat, "small").await;

    let total = gate.json(&["spend"]).await[0].take();

    assert_eq!(total["spent_usd"], gate.show_run().await["spent_usd"]);
    let amounts = ["spent_usd", "notional_usd", "notional_spent_usd"].map(|name| &total[name]);
    assert_eq!(amounts, [0.002_341_207, 0.00234, 0.00234]);
}

#[tokio::test]
async fn a_call_that_is_settled_after_a_crash_or_as_a_job_counts_once() {
    let (origin, mut feeds) = streaming_provider().await;
    let mut crashed = Tollgate::with_providers("", &origin).start().await;
    let _open = (open_stream(&crashed.agent, Http::One).await, feeds.recv().await);
    crashed.restart(Signal::KILL).await;
    let job = with_a_job_started().await;
    assert_eq!(spend(&job, &[]).await, json!([[0, 0.0]]));
    job.cli(&["runs", "stop", &job.run]).await.assert_success();

    for gate in [crashed, job] {
        let charged = gate.settled_run().await["spent_usd"].take();
        assert!(charged.as_f64().unwrap() >= CALL_USD);
        assert_eq!(spend(&gate, &["provider", "model"]).await, json!([["openai", "test-model", 1, charged]]));
        assert_eq!(gate.json(&["spend"]).await[0]["estimated_usd"], charged);
    }
}

#[tokio::test]
async fn absurd_usage_is_reported_as_the_ledger_has_it() {
    let usage = json!({"prompt_tokens": u64::MAX, "completion_tokens": u64::MAX});
    let reply = json!({"id": "1", "choices": [], "usage": usage}).to_string();
    let origin = Origin::new(Transport::Tls, move |_| {
        std::future::ready(respond(200, &[("content-type", "application/json")], full(reply.clone())))
    })
    .await;
    let mut gate = installation("", &origin).start().await;
    ask(&gate.agent, Api::Chat, "big").await;
    ask(&gate.create_run(&gate.server, &[]).await.1, Api::Chat, "big").await;

    let remote = laptop(&gate.admin().await);
    for tollgate in [&*gate, &remote] {
        let shown = tollgate.cli(&["spend", "--by", "model", "--json"]).await.assert_success().stdout;
        assert_contains(&shown, r#""spent_usd": 9223372036.854775807"#);
    }
}

#[tokio::test]
async fn an_agents_names_are_bounded_and_never_a_formula() {
    stay_clear_of_midnight().await;
    let origin = Origin::new(Transport::Tls, provider).await;
    let gate = installation("", &origin).start().await;
    for model in ["=1+1", " @SUM(A1)", "a;=2,\"-3", "\t+4\n"] {
        ask_on_subscription(&gate.agent, model).await;
    }
    gate.audited_requests(4).await;
    let csv = gate.cli(&["spend", "--by", "model", "--csv"]).await.assert_success().stdout;
    for start in ["\n'=1+1,1,", "\n '@SUM(A1),1,", "\n\"a;'=2,\"\"'-3\",1,", "\n\\t+4\\n,1,"] {
        assert_contains(&csv, start);
    }

    for number in 0..100 {
        ask(&gate.agent, Api::Chat, &format!("gpt-4o-mini-{number}")).await;
    }

    let rows = spend(&gate, &["model"]).await;
    let rows = rows.as_array().unwrap();
    assert_eq!((rows.len(), gate.rows_in("spend_days")), (101, 101));
    assert_eq!(rows.iter().find(|row| row[0] == "(other)").unwrap()[1], 4);
    assert_eq!(spend(&gate, &[]).await, json!([[104, gate.show_run().await["spent_usd"]]]));
}

#[tokio::test]
#[ignore = "needs libfaketime"]
async fn a_call_that_spans_midnight_is_on_the_day_that_the_ledger_gave_it() {
    stay_clear_of_midnight().await;
    let mut asking = tokio::process::Command::new(tool("faketime", "faketime"));
    asking.args(["-m", "-f", "+0", "printenv", "LD_PRELOAD"]);
    let library = Process::spawn(asking).finish().await.assert_success().stdout;
    let clock = tempfile::NamedTempFile::new().unwrap();
    let file = clock.path().to_owned();
    std::fs::write(&file, "+0d").unwrap();
    let origin = Origin::new(Transport::Tls, move |seen: Seen| {
        if seen.target == "/v1/messages" {
            std::fs::write(file.with_extension("new"), "+1d").unwrap();
            std::fs::rename(file.with_extension("new"), &file).unwrap();
        }
        provider(seen)
    })
    .await;
    let tollgate = installation(&format!("limits.ttl = '3d'\n{BUDGETS}"), &origin)
        .env("LD_PRELOAD", library.trim())
        .env("FAKETIME_TIMESTAMP_FILE", clock.path().to_str().unwrap())
        .env("FAKETIME_NO_CACHE", "1")
        .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    let gate = tollgate.start().await;

    ask(&gate.agent, Api::Chat, "small").await;
    ask(&gate.agent, Api::Messages, "big").await;

    let ledger = gate.json(&["spend", "--budgets"]).await[0].take();
    assert_eq!(ledger["spent_usd"], 0.00234);
    let days = json!([[now()[..10], 1, 0.000_001_207], [ledger["period"], 1, 0.00234]]);
    assert_eq!(spend(&gate, &["day"]).await, days);
}
