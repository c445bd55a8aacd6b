use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::*;

const KEY: &str = "ghp_fromCommand0123456789abcdefghijklmn";

/// Written by another process: a file that this one holds open during a fork cannot be run.
fn write_script(path: &Path, script: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let write = ["-c", "printf '#!/bin/sh\\n%s\\n' \"$1\" >\"$2\"", "sh", script];
    assert!(std::process::Command::new("sh").args(write).arg(path).status().unwrap().success());
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

fn with_script(script: &str, lines: &str, origin: &Origin) -> Tollgate {
    let tollgate = with_source(&format!("secret.command = ['./get-key', '$HOME; *']\n{lines}"), origin);
    write_script(&tollgate.path("get-key"), script);
    tollgate
}

#[tokio::test]
async fn it_runs_once_for_many_calls_with_its_arguments_as_written() {
    let origin = Origin::ok().await;
    let tollgate = with_script(&format!("echo \"$1 in $(pwd)\" >>~/calls; echo {KEY}"), "", &origin);
    let gate = tollgate.start().await;

    burst(&gate.agent).await;

    assert_eq!(key_sent(&gate.agent, &origin).await, KEY);
    assert_eq!(fs::read_to_string(gate.path("home/calls")).unwrap(), "$HOME; * in /\n");
}

#[tokio::test]
async fn a_rotated_key_is_picked_up() {
    let origin = Origin::ok().await;
    let script = format!("cat ~/rotated || echo {KEY}");
    let gate = with_script(&script, "refresh = '200ms'", &origin).start().await;
    assert_eq!(key_sent(&gate.agent, &origin).await, KEY);

    fs::write(gate.path("home/new"), "the-rotated-key-0123456789").unwrap();
    fs::rename(gate.path("home/new"), gate.path("home/rotated")).unwrap();

    wait_for_key(&gate.agent, &origin, "the-rotated-key-0123456789").await;
}

#[tokio::test]
async fn a_failure_names_the_credential_and_sends_nothing() {
    let origin = Origin::ok().await;
    for (script, cause) in [
        (format!("echo {KEY}; echo {KEY} >&2; exit 3"), "exit status: 3"),
        (format!("yes {KEY}"), "more than 64 KiB"),
        (format!("echo {KEY}; echo {KEY}"), "one line"),
        ("true".to_owned(), "printed nothing"),
    ] {
        assert_unavailable(&with_script(&script, "", &origin).start().await, cause, KEY).await;
    }
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn no_program_of_the_working_directory_is_found() {
    let origin = Origin::ok().await;
    let tollgate = with_source("secret.command = 'get-key'", &origin);
    for planted in ["get-key", ".venv/bin/get-key", ".venv/bin/inner"] {
        write_script(&tollgate.path("work").join(planted), "echo planted-key-0123456789");
    }
    write_script(&tollgate.path("bin/get-key"), "inner");
    write_script(&tollgate.path("bin/inner"), &format!("echo {KEY}"));
    std::os::unix::fs::symlink(tollgate.path("work"), tollgate.path("link")).unwrap();
    let entries = ["work/.venv/bin", "link", "bin"].map(|entry| tollgate.path(entry).display().to_string());
    let gate = tollgate.env("PATH", &format!(".::.venv/bin:{}", entries.join(":"))).start().await;

    assert_eq!(key_sent(&gate.agent, &origin).await, KEY);
}

#[tokio::test]
async fn under_run_it_keeps_its_exit_status() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate = with_script(&format!("echo {KEY}"), "refresh = '1ms'\nquery = 'key'", &origin);

    let script =
        "echo $API_TOKEN; for _ in $(seq 20); do (true &); request GET http://api.test/?key=$API_TOKEN; done";
    let finished = tollgate.run(&[], script).finish().await.assert_success();

    assert!(finished.stdout.starts_with("ghp_tollgate"), "{}", finished.stdout);
    assert_eq!(origin.targets(), vec![format!("/?key={KEY}"); 20], "{}", finished.stdout);
}

#[tokio::test]
async fn a_shell_line_is_a_config_error() {
    let tollgate = Tollgate::new(&config_with("secret.command = 'gh auth token'"));
    tollgate.cli(&["check"]).await.assert_failure(&["no shell reads `command`"]);
}

#[tokio::test]
async fn a_key_that_is_newer_than_a_stream_is_overwritten_in_it() {
    const NEW: &str = "the-rotated-key-0123456789";
    let (feed, body) = fed();
    let stream = std::sync::Arc::new(parking_lot::Mutex::new(Some(body)));
    let origin = Origin::new(Transport::Tls, move |_| {
        std::future::ready(respond(200, &[], stream.lock().take().unwrap_or_else(|| full(""))))
    });
    let origin = origin.await;
    let script = format!("test -e ~/rotated && echo {NEW} || echo {KEY}");
    let gate = with_script(&script, "refresh = '200ms'", &origin).start().await;
    let mut events = gate.agent.stream(Http::One, keyed_call(&gate.agent)).await.into_body();

    fs::write(gate.path("home/rotated"), "").unwrap();
    wait_for_key(&gate.agent, &origin, NEW).await;
    feed.send(format!("{NEW}\n")).await;

    expect_data(&mut events, &format!("{}\n", "x".repeat(NEW.len()))).await;
}
