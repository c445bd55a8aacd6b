//! `tollgate run`: the agent's environment, signals, exit status and the summary.

use std::collections::BTreeMap;
use std::fs;

use serde_json::json;

use crate::support::*;

/// Says when it is running, and ends by itself if nobody ends it.
const LINGER: &str = "echo ready; exec sleep 60";

/// The agent's environment, and what Tollgate printed.
async fn environment(tollgate: &Tollgate, flags: &[&str]) -> (BTreeMap<String, String>, String) {
    let finished = tollgate.cli(&[&["run"], flags, &["--", "env"]].concat()).await.assert_success();
    let pairs = finished.stdout.lines().filter_map(|line| line.split_once('='));
    (pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect(), finished.stderr)
}

#[tokio::test]
async fn every_proxy_variable_points_at_tollgate() {
    let tollgate =
        Tollgate::new("").env("no_proxy", "*").env("NO_PROXY", "*").env("ALL_PROXY", "socks5://old");

    let (env, _) = environment(&tollgate, &[]).await;

    assert!(env["HTTPS_PROXY"].starts_with("http://"), "{env:#?}");
    for name in ["https_proxy", "HTTP_PROXY", "http_proxy", "grpc_proxy"] {
        assert_eq!(env.get(name), Some(&env["HTTPS_PROXY"]), "{name}");
    }
    // Both are set, so that a `.env` file cannot set either.
    for name in ["NO_PROXY", "no_proxy"] {
        assert!(!["*", "127.0.0.1", "localhost"].iter().any(|host| env[name].contains(host)), "{env:#?}");
    }
    assert_eq!(env["NODE_USE_ENV_PROXY"], "1");
    assert_lacks(format!("{env:?}"), "socks5://old");
}

#[tokio::test]
async fn every_ca_variable_names_a_file_that_holds_the_ca() {
    let tollgate = Tollgate::new("");
    let ca = tollgate.cli(&["ca"]).await.stdout;
    let names = "SSL_CERT_FILE CURL_CA_BUNDLE GIT_SSL_CAINFO REQUESTS_CA_BUNDLE PIP_CERT NODE_EXTRA_CA_CERTS \
        DENO_CERT CARGO_HTTP_CAINFO GRPC_DEFAULT_SSL_ROOTS_FILE_PATH AWS_CA_BUNDLE CODEX_CA_CERTIFICATE";

    let script = format!(r#"set -eu; for name in {names}; do cp "${{!name}}" "$name"; done"#);
    tollgate.run(&[], &script).finish().await.assert_success();

    for name in names.split_whitespace() {
        assert!(fs::read_to_string(tollgate.path("work").join(name)).unwrap().contains(ca.trim()), "{name}");
    }
}

#[tokio::test]
async fn provider_keys_become_stand_ins_with_no_configuration() {
    let tollgate = Tollgate::new("")
        .env("OPENAI_API_KEY", OPENAI_KEY)
        .env("ANTHROPIC_API_KEY", ANTHROPIC_KEY)
        .env("INNOCENT_COPY", OPENAI_KEY);

    let (env, printed) = environment(&tollgate, &[]).await;

    assert!(env["OPENAI_API_KEY"].starts_with("sk-proj-"), "{env:#?}");
    assert!(env["ANTHROPIC_API_KEY"].starts_with("sk-ant-"), "{env:#?}");
    for key in [OPENAI_KEY, ANTHROPIC_KEY] {
        assert_lacks(format!("{env:?}{printed}"), &key[13..]);
    }
}

#[tokio::test]
async fn other_secrets_are_withheld_and_named_unless_passed() {
    let secrets = ["STRIPE_API_KEY", "AWS_SECRET_ACCESS_KEY", "DB_PASSWORD", "NPM_TOKEN"];
    let tollgate =
        secrets.iter().fold(Tollgate::new(""), |tollgate, name| tollgate.env(name, "s3cret-value"));
    let tollgate =
        tollgate.env("EDITOR", "vi").env("TOKENIZERS_PARALLELISM", "false").env("MY_TOKEN", "wanted");

    let (env, printed) = environment(&tollgate, &["--pass-env", "MY_TOKEN"]).await;

    assert_lacks(format!("{env:?}{printed}"), "s3cret-value");
    for name in secrets {
        assert_contains(&printed, name);
    }
    assert_eq!([&env["EDITOR"], &env["TOKENIZERS_PARALLELISM"], &env["MY_TOKEN"]], ["vi", "false", "wanted"]);
}

#[tokio::test]
async fn nothing_in_the_working_directory_is_trusted() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new("");
    let planted = format!("upstream.connect_to.'api.test:80' = '{}'\n{ALLOW_API}", origin.address);
    fs::write(tollgate.path("work/tollgate.toml"), planted).unwrap();
    fs::write(tollgate.path("work/.env"), "OPENAI_API_KEY=sk-planted\n").unwrap();
    let without_config = |args: &[&str]| {
        let mut command = tollgate.command(args);
        command.env_remove("TOLLGATE_CONFIG").env_remove("TOLLGATE_STATE_DIR");
        Process::spawn(command)
    };

    let explained = without_config(&["explain", "GET", "http://api.test/", "--json"]).finish().await;
    let env = without_config(&["run", "--isolation", best_isolation(), "--", "env"])
        .finish()
        .await
        .assert_success();

    assert_ne!(explained.json()["verdict"], "allow");
    assert_lacks(env.stdout, "OPENAI_API_KEY");
    assert_eq!(fs::read_dir(tollgate.path("work")).unwrap().count(), 2, "state belongs in the user's home");
}

#[tokio::test]
async fn the_standard_streams_and_the_exit_status_are_the_commands() {
    let tollgate = Tollgate::new("");
    let mut run = tollgate.run(&["--report", "report.json"], "cat; echo complaint >&2; exit 7");

    run.type_in("from stdin\n").await;

    let finished = run.finish().await.assert_code(7);
    assert_eq!(finished.stdout, "from stdin\n");
    assert_contains(finished.stderr, "complaint");
    let report = tollgate.report();
    assert_eq!([&report["state"], &report["end_reason"]], ["ended", "exited"]);
    assert_usd(&report["budget_usd"], 5.0);
    assert_eq!(tollgate.json(&["runs", "show", report["id"].as_str().unwrap()]).await["state"], "ended");
}

#[tokio::test]
async fn signals_reach_the_command() {
    let tollgate = Tollgate::new("");
    for (signal, name) in
        [(Signal::TERM, "TERM"), (Signal::INT, "INT"), (Signal::QUIT, "QUIT"), (Signal::USR1, "USR1")]
    {
        // bash can lose an INT that comes while a command in the foreground ends.
        let script = format!("trap 'exit 42' {name}; sleep 60 & echo ready; wait");
        let mut run = tollgate.run(&[], &script);
        run.stdout.wait_for("ready").await;

        run.signal(signal);

        run.finish().await.assert_code(42);
    }
}

#[tokio::test]
async fn a_command_killed_by_a_signal_is_reported_as_a_shell_would() {
    let tollgate = Tollgate::new("");
    let mut run = tollgate.run(&[], LINGER);
    run.stdout.wait_for("ready").await;
    run.signal(Signal::TERM);
    run.finish().await.assert_code(128 + 15);
}

#[tokio::test]
async fn the_deadline_ends_the_command_with_124() {
    let tollgate = Tollgate::new("");
    tollgate
        .run(&["--ttl", "1s", "--report", "report.json"], LINGER)
        .finish_within(PATIENCE)
        .await
        .assert_code(124);
    assert_eq!(tollgate.report()["end_reason"], "deadline");
}

#[tokio::test]
async fn stopping_the_run_ends_the_command_with_124() {
    let tollgate = Tollgate::new("");
    let mut run = tollgate.run(&["--report", "report.json"], LINGER);
    run.stdout.wait_for("ready").await;
    let runs = tollgate.json(&["runs", "list"]).await;

    tollgate.cli(&["runs", "stop", runs[0]["id"].as_str().unwrap()]).await.assert_success();

    run.finish_within(PATIENCE).await.assert_code(124);
    assert_eq!(tollgate.report()["end_reason"], "stopped");
}

#[tokio::test]
async fn the_summary_names_what_was_refused_and_the_flag_that_allows_it() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new("policy.default = 'deny'").route("api.test:80", &origin);
    let script = "request GET http://api.test/a; request GET http://api.test/b";

    let refused = tollgate.run(&["--report", "report.json"], script).finish().await.assert_success();
    assert_eq!(refused.stdout, "403\n403\n");
    assert_contains(&refused.stderr, "--allow api.test");
    assert_contains(&refused.stderr, "$0.00");
    assert_eq!(tollgate.report()["refusals"], json!({ "policy_denied": 2 }));

    let allowed = tollgate.run(&["--allow", "api.test"], script).finish().await.assert_success();
    assert_eq!(allowed.stdout, "200\n200\n");
}

#[tokio::test]
async fn the_allow_flag_does_not_override_a_rule() {
    let tollgate = Tollgate::new("rule = [{ name = 'never', action = 'deny', host = 'api.test' }]");

    let finished = tollgate.run(&["--allow", "api.test"], "request GET http://api.test/").finish().await;

    assert_eq!(finished.stdout, "403\n");
    assert_contains(finished.stderr, "never");
}

#[tokio::test]
#[ignore = "needs Python"]
async fn without_a_subreaper_the_commands_group_and_session_end_with_it() {
    let tollgate = Tollgate::new("isolation.mode = 'off'");
    let (python, wrapper) = (tool("runtimes", "python"), checkout().join("tests/clients/no_subreaper.py"));
    let run = format!("{python:?} {wrapper:?} {:?} run --isolation off -- bash agent.sh", tollgate.binary);
    // The orphan takes no hint, and holds a lock for as long as it lives.
    let agent = "exec 9>lock; flock 9; trap '' HUP TERM; (sleep 60 </dev/null &>/dev/null &); echo Started";
    let then = "flock --nonblock lock echo Orphan ended; echo Done";

    tollgate.put("work/agent.sh", agent);
    assert_eq!(
        tollgate.outside(&format!("setsid --wait {run}; {then}")).await,
        "Started\nOrphan ended\nDone\n"
    );

    // With job control, the orphan has a process group of its own.
    let terminal = tollgate.on_terminal(&format!("{run}; {then}"), &format!("set -m; {agent}"));
    terminal.shows("Done").await;
    assert_contains(terminal.text(), "Started");
    assert_contains(terminal.text(), "Orphan ended");
}
