//! Approving on a terminal: under `run`, and with `approvals watch`.

use crate::support::*;

const ASKS: &str = "Approve? [y/r/a/n/s]";
const DELETE: &str = "echo status $(request DELETE http://api.test/doc)";

/// Without `unattended = 'wait'`: the terminal alone must make the run attended.
async fn setup() -> (Tollgate, Origin) {
    let origin = Origin::ok_over(Transport::Plain).await;
    let config = ASK_TO_DELETE.replace("approvals.unattended = 'wait'", "");
    (Tollgate::new(&config).route("api.test:80", &origin), origin)
}

fn file(tollgate: &Tollgate, name: &str) -> String {
    std::fs::read_to_string(tollgate.path("work").join(name)).unwrap_or_default()
}

#[tokio::test]
async fn run_asks_right_there_and_the_agent_does_not_get_the_answer() {
    let (tollgate, origin) = setup().await;
    let agent = format!("{DELETE}; read -r line </dev/tty; echo \"read [$line]\"; exit 7");
    let mut terminal =
        tollgate.on_terminal("stty -g >before; agent; s=$?; stty -g >after; echo exit $s", &agent);

    terminal.answer(ASKS, "y").await;
    terminal.answer("status 200", "for the agent").await;

    terminal.shows("exit 7").await;
    assert_contains(terminal.text(), "\nread [for the agent]\n");
    assert_contains(terminal.text(), "\n  | DELETE http://api.test/doc\n");
    assert_contains(terminal.text(), "\ntollgate: run_");
    assert_eq!(origin.targets(), ["/doc"]);
    assert!(tollgate.audit().await.iter().any(|record| record["via"] == "terminal"));
    assert_eq!(file(&tollgate, "before"), file(&tollgate, "after"));
}

#[tokio::test]
async fn run_offers_to_deny_to_skip_and_to_approve_for_the_run() {
    let (tollgate, origin) = setup().await;
    let mut terminal = tollgate.on_terminal("agent", &format!("for i in 1 2 3 4; do {DELETE} $i; done"));

    terminal.answer(ASKS, "n").await;
    terminal.answer("(optional):", "nox\x7ft today").await;
    terminal.shows("status 403 1").await;
    terminal.answer(ASKS, "s").await;
    terminal.shows("skipped").await;
    tollgate.approve(&tollgate.pending_approval().await).await;
    terminal.shows("status 200 2").await;
    terminal.answer(ASKS, "r").await;

    terminal.shows("status 200 4").await;
    terminal.shows("Their reason: not today").await;
    assert_eq!((origin.requests().len(), terminal.text().matches(ASKS).count()), (3, 3));
}

#[tokio::test]
async fn neither_the_agent_nor_the_terminals_reports_nor_early_keys_answer() {
    let (tollgate, origin) = setup().await;
    let agent = format!(
        "read; ({DELETE}) & until [ -e go ]; do sleep 0.05; done
         printf 'y\\r\\n' >/dev/tty; printf 'y\\r\\n' >&0; tty >agent.tty; wait"
    );
    let mut terminal = tollgate.on_terminal("tty >own.tty; agent", &agent);
    terminal.shows(" started").await;

    terminal.type_in("\ry\ry\r").await;
    terminal.shows(ASKS).await;
    std::fs::write(tollgate.path("work/go"), "").unwrap();
    until("the agent's try", || !file(&tollgate, "agent.tty").is_empty()).await;
    // What a terminal types when asked for its cursor, a mode, its title and a setting.
    terminal.type_in("\x1b[5;1R\x1b[?1;2$y\x1b]ly\r\x1b\\\x1bP1$ry\r\x1b\\\r").await;
    terminal.shows("Type one of the letters").await;

    assert_eq!((tollgate.approvals().await.len(), origin.connections()), (1, 0));
    assert_ne!(file(&tollgate, "agent.tty"), file(&tollgate, "own.tty"));
}

#[tokio::test]
async fn neither_the_end_of_a_line_for_the_agent_nor_pasted_lines_approve() {
    let (tollgate, origin) = setup().await;
    let mut terminal = tollgate.on_terminal("agent", &format!("read; {DELETE}"));
    terminal.shows(" started").await;

    terminal.type_in("\rtry the other serve").await;
    terminal.shows("You were typing").await;
    for (done, text) in ["r", "is it ready?\ry", "y\rand z", " ", ""].into_iter().enumerate() {
        terminal.answer(ASKS, text).await;
        until("the advice", || terminal.text().matches("Type one of the letters").count() > done).await;
    }

    assert_eq!((tollgate.approvals().await.len(), origin.connections()), (1, 0));
    terminal.answer(ASKS, "y").await;
    terminal.shows("status 200").await;
}

#[tokio::test]
async fn a_denial_typed_straight_after_another_goes_to_the_next_question_and_not_to_the_agent() {
    let (tollgate, origin) = setup().await;
    let agent = "for i in 1 2; do request DELETE http://api.test/$i & done; wait; echo done; read -r line; echo \"read [$line]\"";
    let mut terminal = tollgate.on_terminal("agent", agent);
    eventually("both calls", async || (tollgate.approvals().await.len() == 2).then_some(())).await;

    terminal.answer(ASKS, "n").await;
    terminal.answer("(optional):", "wrong server").await;
    terminal.type_in("n\rwrong again\r").await;

    terminal.answer("done", "for the agent").await;
    terminal.shows("read [for the agent]").await;
    terminal.shows("Their reason: wrong again").await;
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn a_reason_loses_no_letters_to_the_next_question_or_to_a_decision_made_elsewhere() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(ASK_TO_DELETE, &origin).await;
    let (mut held, mut ids) = (Vec::new(), Vec::new());
    for at in 0..4 {
        held.push(gate.agent.spawn(call("DELETE", &format!("https://api.test/{at}"))));
        ids.push(
            eventually("the call", async || gate.approvals().await.get(at).map(|one| one["id"].clone()))
                .await,
        );
    }
    let mut terminal = gate.on_terminal("tollgate approvals watch", "");

    terminal.answer(ASKS, "n").await;
    terminal.answer("(optional):", "wrong server").await;
    terminal.shows("DELETE https://api.test/1").await;
    terminal.type_in("n\rwrong server\r").await;
    for call in held.drain(..2) {
        assert_contains(call.await.unwrap().message(), "Their reason: wrong server");
    }

    // The rest of the reason comes at once, and then only after the next question has appeared.
    for (at, waits_for) in [(2, "was not sent: wrong serve"), (3, "You were typing")] {
        terminal.answer(ASKS, "n").await;
        terminal.type_in("wrong serve").await;
        until("the echo", || terminal.text().trim_end().ends_with("(optional): wrong serve")).await;
        held.push(gate.agent.spawn(call("DELETE", &format!("https://api.test/after-{at}"))));
        gate.cli(&["approvals", "deny", ids[at].as_str().unwrap()]).await.assert_success();
        terminal.shows(waits_for).await;
        terminal.type_in("r\r").await;
    }

    terminal.shows("Type one of the letters").await;
    assert_contains(terminal.text(), "Your reason was not sent: wrong server\n");
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn the_agent_cannot_hide_or_overwrite_the_question_even_through_a_pipeline() {
    for script in ["agent", "agent 2>&1 | cat"] {
        let (tollgate, _origin) = setup().await;
        let agent = "printf '\\e[8;30;40m\\e[?25l\\e]0;open'
             request DELETE http://api.test/doc $'\\e[2J<b>\\rsafe' & until [ -e go ]; do sleep 0.05; done
             echo forged; echo done >wrote; wait";
        let mut terminal = tollgate.on_terminal(script, agent);
        terminal.shows(ASKS).await;

        std::fs::write(tollgate.path("work/go"), "").unwrap();
        until("the agent's output", || !file(&tollgate, "wrote").is_empty()).await;
        terminal.answer(ASKS, "what").await;
        terminal.shows("Type one of the letters").await;

        let (screen, text) = (terminal.screen(), terminal.text());
        assert_lacks(&text, "forged");
        assert_contains(&text, r"  | \u{1b}[2J<b>\rsafe");
        let row = text.lines().position(|line| line.starts_with("  | DELETE")).unwrap();
        assert_eq!(screen.cell(row as u16, 4).unwrap().fgcolor(), vt100::Color::Default);
        assert!(!screen.hide_cursor());
        terminal.answer(ASKS, "y").await;
        terminal.shows("forged").await;
    }
}

#[tokio::test]
async fn a_full_screen_or_raw_program_keeps_its_keys_and_the_question_follows_when_it_lets_go() {
    for (enter, leave) in [("printf '\\e[?1049h'", "printf '\\e[?1049l'"), ("stty -icanon", "stty icanon")] {
        let (tollgate, _origin) = setup().await;
        let agent = format!("{enter}; ({DELETE}) & read -r key; echo got $key >keys; {leave}; wait");
        let mut terminal = tollgate.on_terminal("agent", &agent);

        terminal.shows("Ctrl-] to answer").await;
        assert_lacks(terminal.bytes(), "approve once");
        terminal.type_in("y\r").await;

        terminal.answer(ASKS, "y").await;
        terminal.shows("status 200").await;
        assert_lacks(terminal.text(), "Ctrl-]");
        assert_eq!(file(&tollgate, "keys"), "got y\n");
    }
}

#[tokio::test]
async fn redirected_streams_stay_redirected_and_the_question_is_still_asked() {
    let (tollgate, _origin) = setup().await;
    let agent = format!("cat; {DELETE}; [ -t 0 -o -t 1 ] || echo redirected >&2");
    let mut terminal = tollgate.on_terminal("echo piped | agent >out; echo exit $?", &agent);

    terminal.answer(ASKS, "y").await;

    terminal.shows("exit 0").await;
    assert_contains(terminal.text(), "redirected");
    assert_eq!(file(&tollgate, "out"), "piped\nstatus 200\n");
}

#[tokio::test]
async fn a_pipeline_that_stops_reading_ends_the_command() {
    let (tollgate, _origin) = setup().await;

    let terminal = tollgate.on_terminal("agent | head -1; echo exit ${PIPESTATUS[0]}", "exec yes");

    terminal.shows("exit 141").await;
}

#[tokio::test]
async fn a_run_that_is_stopped_at_the_question_gives_the_terminal_back() {
    let (tollgate, _origin) = setup().await;
    let script = "stty -g >before; agent; s=$?; stty -g >after; echo exit $s";
    let terminal = tollgate.on_terminal(script, &format!("{DELETE}; read"));
    terminal.shows(ASKS).await;

    let run = tollgate.approvals().await[0]["run"].as_str().unwrap().to_owned();
    tollgate.cli(&["runs", "stop", &run]).await.assert_success();

    terminal.shows("exit 124").await;
    assert_eq!(file(&tollgate, "before"), file(&tollgate, "after"));
}

#[tokio::test]
async fn with_input_from_dev_null_nobody_is_asked() {
    let (tollgate, _origin) = setup().await;

    tollgate.on_terminal("agent </dev/null", DELETE).shows("status 403").await;
}

#[tokio::test]
async fn resizing_eof_suspending_and_interrupting_work_as_usual() {
    let (tollgate, _origin) = setup().await;
    let agent = "stty size; cat; until [ \"$(stty size)\" = '90 110' ]; do sleep 0.05; done; echo resized; exec cat -n";
    let script =
        "stty -g >before; agent; stty -g >stopped; echo suspended; read; fg >/dev/null; echo exit $?";
    let mut terminal = tollgate.on_terminal(script, agent);

    terminal.shows("100 120").await;
    terminal.resize(90, 110);
    terminal.type_in("\x04").await;
    terminal.answer("resized", "one").await;
    until("cat", || terminal.bytes().contains("1\tone")).await;
    terminal.type_in("\x1a").await;
    terminal.answer("suspended", "").await;
    assert_eq!(file(&tollgate, "before"), file(&tollgate, "stopped"));
    terminal.type_in("two\r").await;
    until("cat to go on", || terminal.bytes().contains("2\ttwo")).await;
    terminal.type_in("\x03").await;

    terminal.shows("exit 130").await;
}

#[tokio::test]
async fn ctrl_c_at_the_question_interrupts_the_agent_and_sends_nothing() {
    let (tollgate, origin) = setup().await;
    let mut terminal = tollgate.on_terminal("agent; echo exit $?", DELETE);
    terminal.shows(ASKS).await;

    terminal.type_in("\x03").await;

    terminal.shows("exit 130").await;
    assert_eq!((tollgate.approvals().await.len(), origin.connections()), (0, 0));
}

#[tokio::test]
async fn ctrl_z_at_the_question_suspends_and_it_is_asked_again_afterwards() {
    let (tollgate, _origin) = setup().await;
    let mut terminal = tollgate.on_terminal("agent; echo suspended; read; fg >/dev/null", DELETE);
    terminal.shows(ASKS).await;

    terminal.type_in("\x1a").await;

    terminal.answer("suspended", "").await;
    terminal.answer(ASKS, "y").await;
    terminal.shows("status 200").await;
}

#[tokio::test]
async fn a_missing_command_and_the_last_of_much_output_are_reported() {
    let (tollgate, _origin) = setup().await;
    let script = "agent; tollgate run -- no-such-program; echo exit $?";

    let terminal = tollgate.on_terminal(script, "seq 20000");

    terminal.shows("exit 125").await;
    assert_contains(terminal.text(), "\n19999\n20000\ntollgate: run_");
    assert_contains(terminal.text(), "command not found: no-such-program");
}

#[tokio::test]
async fn watch_asks_about_each_call_and_notices_a_decision_made_elsewhere() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(ASK_TO_DELETE, &origin).await;
    let mut terminal = gate.on_terminal("tollgate approvals watch; echo exit $?", "");

    let body = format!("{}Approve? no", " ".repeat(116));
    let first = gate.agent.spawn(call("DELETE", "https://api.test/first").body(full(body)));
    terminal.shows(ASKS).await;
    assert_contains(terminal.text(), "\n  : Approve? no\n");
    gate.cli(&["approvals", "deny", &gate.pending_approval().await]).await.assert_success();
    terminal.shows("denied by").await;
    first.await.unwrap().assert_refused(403, "approval_denied");
    let second = gate.agent.spawn(call("DELETE", "https://api.test/second"));
    terminal.answer(ASKS, "y").await;
    second.await.unwrap().assert_ok();
    let _third = gate.agent.spawn(call("DELETE", "https://api.test/third"));
    terminal.shows("DELETE https://api.test/third").await;
    terminal.type_in("\x03").await;

    terminal.shows("exit 0").await;
    assert_eq!(origin.targets(), ["/second"]);
}

#[tokio::test]
async fn a_question_ends_when_its_approval_expires() {
    let (mut tollgate, _origin) = setup().await;
    tollgate.configure(&format!("approvals.expire = '4s'\n{ASK_TO_DELETE}"));

    let terminal = tollgate.on_terminal("agent", &format!("{DELETE}; read"));

    terminal.shows("status 403").await;
    assert_contains(terminal.text(), ": it expired");
}

#[tokio::test]
async fn watch_off_a_terminal_prints_each_call_once() {
    let gate = Gateway::with(ASK_TO_DELETE, &Origin::ok().await).await;
    let (mut plain, mut json) =
        (gate.spawn(&["approvals", "watch"]), gate.spawn(&["approvals", "watch", "--json"]));

    let mut held = Vec::new();
    for url in ["https://api.test/one", "https://api.test/two"] {
        held.push(gate.agent.spawn(call("DELETE", url).body(full("\x1b[2J\u{9b}"))));
        plain.stdout.wait_for(&format!("| DELETE {url}")).await;
        json.stdout.wait_for(url).await;
    }

    json.signal(Signal::INT);
    let printed = json.finish().await.assert_success().stdout;
    let lines: Vec<serde_json::Value> = printed.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!((lines.len(), &lines[1]["request"]["body"]), (2, &"\x1b[2J\u{9b}".into()));
    assert!(!(printed + &plain.stdout.text()).contains(['\x1b', '\u{9b}']));
}

#[tokio::test]
async fn an_answer_of_always_holds_in_the_next_run() {
    let (tollgate, origin) = setup().await;
    let mut terminal = tollgate.on_terminal("agent; agent; echo exit $?", DELETE);

    terminal.answer(ASKS, "a").await;

    terminal.shows("exit 0").await;
    assert_eq!((origin.requests().len(), terminal.text().matches(ASKS).count()), (2, 1));
}
