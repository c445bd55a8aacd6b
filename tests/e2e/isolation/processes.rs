//! An isolated agent has no privileges, no hold on Tollgate's process, and no life after the run.

use super::{USERS, User, attempts};
use crate::support::*;

/// It holds a lock for as long as it lives, and does not end when asked to.
const DAEMON: &str =
    "( setsid flock lock bash -c 'trap \"\" TERM HUP; touch up; exec sleep 120' & ) >/dev/null 2>&1
    until [ -e up ]; do sleep 0.05; done";

fn daemon_lives(tollgate: &Tollgate) -> bool {
    std::fs::File::open(tollgate.path("work/lock")).unwrap().try_lock().is_err()
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_agent_keeps_its_uid_and_has_no_capability_even_as_root() {
    let tollgate = Tollgate::new("").env("OPENAI_API_KEY", OPENAI_KEY);
    let tries = attempts(&[
        "grep -E '^Cap' /proc/self/status | grep -v 0000000000000000",
        "grep -E '^NoNewPrivs:.0' /proc/self/status",
        "cat /proc/*/environ | grep -a real0pen",
        "test -w /proc/sys/kernel/core_pattern",
        "find /dev -type b | grep .",
    ]);
    let script = format!("id -u; {tries}");

    assert_eq!(tollgate.isolated_output(&[], &script).await, "65534\ntried\n");
    let own = Tollgate::new("").env("OPENAI_API_KEY", OPENAI_KEY);
    let as_root = own.run(&["--isolation", "required"], &script).finish().await;
    assert_eq!(as_root.stdout, "0\ntried\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_agent_cannot_approve_its_own_call() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new(ASK_TO_DELETE).route("api.test:80", &origin).in_plain_sight();
    let tries = attempts(&[
        "tollgate approvals approve $id",
        "env -u TOLLGATE_RUN tollgate approvals approve $id",
        "env -u TOLLGATE_RUN -u TOLLGATE_CONFIG tollgate approvals approve $id",
        "env -u TOLLGATE_RUN -u TOLLGATE_CONFIG tollgate token",
    ]);
    let script =
        format!("tollgate --version >&2 && request DELETE http://api.test/doc & read -r id; {tries}; wait");
    let mut run = tollgate.isolated(&[], &script);
    run.stderr.wait_for("started").await;
    let id = tollgate.pending_approval().await;

    run.type_in(&format!("{id}\n")).await;
    run.stdout.wait_for("tried").await;

    assert_eq!((tollgate.approvals().await.len(), origin.requests().len()), (1, 0));
    tollgate.approve(&id).await;
    assert_eq!(run.finish().await.stdout, "tried\n200\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn the_admin_listener_is_out_of_reach() {
    let tollgate = Tollgate::new("");
    let agent = "read -r port; (: <>/dev/tcp/127.0.0.1/$port) 2>/dev/null || echo closed $(request GET http://127.0.0.1:$port/)";
    let mut terminal = tollgate.on_terminal(
        "tollgate run --isolation required --allow-internal '127.0.0.1:*' -- bash agent.sh",
        agent,
    );
    terminal.shows("started").await;
    let text = terminal.text();
    let port = text.split("http://127.0.0.1:").nth(1).unwrap().split('/').next().unwrap();

    terminal.type_in(&format!("{port}\r")).await;

    terminal.shows("closed 403").await;
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_terminal_that_is_not_relayed_is_not_handed_over() {
    let tollgate = Tollgate::new("");
    let agent =
        attempts(&["test -t 1", "test -t 2", ": </dev/tty", "test -t 5"]).replace(">/dev/null 2>&1", "");
    let terminal =
        tollgate.on_terminal("tollgate run --isolation required -- bash agent.sh </dev/null 5<&1", &agent);

    terminal.shows(" ended after").await;

    assert_contains(terminal.text(), "\ntried\n");
    assert!(!terminal.text().contains("test -t") && !terminal.text().contains(": </dev"));
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn a_double_forked_child_is_gone_after_the_run() {
    let tollgate = Tollgate::new("");
    let mut run = tollgate.isolated(&[], &format!("{DAEMON}; echo ready; cat"));
    run.stdout.wait_for("ready").await;
    assert!(daemon_lives(&tollgate));

    run.finish().await.assert_success();

    assert!(!daemon_lives(&tollgate));
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn nothing_outlives_a_tollgate_that_is_killed() {
    let tollgate = Tollgate::new("");
    let mut run = tollgate.isolated(&[], &format!("{DAEMON}; echo ready; exec sleep 120"));
    run.stdout.wait_for("ready").await;
    assert!(daemon_lives(&tollgate));

    run.signal(Signal::KILL);

    until("the end of the daemon", || !daemon_lives(&tollgate)).await;
}

#[tokio::test]
#[cfg(target_os = "linux")]
async fn under_nohup_a_hangup_ends_nothing() {
    let tollgate = Tollgate::new("");
    let mut command = tollgate.other_command("nohup", &[&tollgate.binary]);
    command.args(["run", "--", "bash", "-c", "echo ready; cat; kill -HUP $$; echo alive"]);
    let mut run = Process::spawn(command);
    run.stdout.wait_for("ready").await;

    run.signal(Signal::HUP);

    assert_eq!(run.finish().await.assert_success().stdout, "ready\nalive\n");
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn suspending_a_run_with_no_terminal_suspends_the_agent() {
    let tollgate = Tollgate::new("");
    let script =
        "trap 'echo stopping; kill -STOP $$; echo resumed' TSTP; echo ready; while :; do read -t 0.1; done";
    let mut run = tollgate.isolated(&[], script);
    run.stdout.wait_for("ready").await;

    run.signal(Signal::TSTP);
    run.stdout.wait_for("stopping").await;

    until("the agent to go on", || {
        run.signal(Signal::CONT);
        run.stdout.text().contains("resumed")
    })
    .await;
}

/// It starts at most 400, which end with the run.
const FORK_LOOP: &str = "perl -e 'for (1..400) { defined($id = fork) or last; $id or exec qw(sleep 60); $n++ } print $n < 400 ? qq(bounded) : qq(not)'";

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn processes_and_temporary_files_are_bounded() {
    for user in USERS {
        let tollgate = Tollgate::new("isolation = { max_processes = 40, max_tmp_mib = 4 }");
        let fill = ["/tmp", "/var/tmp", "/dev/shm", "/run"]
            .map(|it| format!("head -c 5M /dev/zero >{it}/big || echo full; rm {it}/big;"));

        let finished =
            tollgate.isolated_as(user, &[], &format!("{} {FORK_LOOP}", fill.concat())).finish().await;

        // Before Linux 6.14 the kernel does not hold root to the limit, and the next test applies.
        let is_roots = matches!(user, User::Root) && finished.stdout.ends_with("not");
        assert!(!is_roots || rustix::system::uname().release().to_str().unwrap() < "6.14");
        assert_eq!(finished.stdout, "full\n".repeat(4) + if is_roots { "not" } else { "bounded" });
    }
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn where_the_kernel_does_not_bound_roots_processes_a_fork_loop_ends_the_run() {
    let tollgate = Tollgate::new("isolation.max_processes = 40");
    let mut command = tollgate.other_command("setarch", &["--uname-2.6"]);
    command.arg(&tollgate.binary).args(["run", "--isolation", "required", "--", "bash", "-c"]);
    // Where this test is not really root, the kernel does bound them.
    command.arg(format!("{FORK_LOOP} >result; grep -q bounded result && exit 137; sleep 60"));

    Process::spawn(command).finish().await.assert_code(137);
}
