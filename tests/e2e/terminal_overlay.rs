//! Approving over a program that owns the screen: the status line, the hotkey and the question.

use serde_json::json;

use crate::support::*;

const STATUS: &str = "Ctrl-] to answer";
const ASKS: &str = "Approve? [y/";
const ADVICE: &str = "Type one of the letters";
const ALTERNATE: &str = r"printf '\e[?1049h'";

/// A raw program that runs each script that the test gives it, and keeps the keys that it gets.
const PROGRAM: &str = r#"stty raw -echo opost; : >keys; cat </dev/tty >>keys &
    for step in $(seq 100); do until [ -e step$step ]; do sleep 0.02; done; . ./step$step; touch done$step; done"#;

struct Session {
    terminal: Terminal,
    tollgate: Tollgate,
    origin: Origin,
    steps: usize,
}

impl Session {
    async fn start(script: &str) -> Self {
        Self::with(ASK_TO_DELETE, Origin::ok_over(Transport::Plain).await, script).await
    }

    async fn with(config: &str, origin: Origin, script: &str) -> Self {
        let tollgate = Tollgate::new(config).route("api.test:80", &origin);
        let mut session =
            Self { terminal: tollgate.on_terminal_of((24, 80), script, PROGRAM), tollgate, origin, steps: 0 };
        session.run("").await;
        session
    }

    async fn run(&mut self, script: &str) {
        self.steps += 1;
        self.tollgate.put("work/next", script);
        let path = |name: &str| self.tollgate.path(&format!("work/{name}{}", self.steps));
        std::fs::rename(self.tollgate.path("work/next"), path("step")).unwrap();
        until(script, || path("done").exists()).await;
    }

    async fn hold(&mut self, path: &str) {
        self.run(&format!("request DELETE http://api.test/{path} >status-{path} &")).await;
        self.terminal.shows(&format!("api.test/{path}")).await;
    }

    async fn open(&mut self, key: &str) {
        self.terminal.shows(STATUS).await;
        self.terminal.type_in(key).await;
        self.terminal.shows(ASKS).await;
    }

    /// All that the program has been sent.
    async fn keys(&mut self) -> String {
        let marks = || self.tollgate.text_of("work/keys").matches('$').count();
        let before = marks();
        self.terminal.type_in("$").await;
        until("the last key", || marks() > before).await;
        self.tollgate.text_of("work/keys").replace('$', "")
    }

    async fn status_of(&self, path: &str) -> String {
        let status = || self.tollgate.text_of(&format!("work/status-{path}"));
        until("the reply", || !status().is_empty()).await;
        status().trim().to_owned()
    }

    /// The cells, the cursor, the modes and the scrollback.
    fn state(&self) -> (String, Vec<String>) {
        (self.terminal.screen().state_formatted(), self.terminal.history())
    }
}

#[tokio::test]
async fn the_hotkey_opens_the_question_and_the_screen_comes_back_exactly() {
    let box_at_the_bottom = r"printf '\e[1;32m> 入力\e[0m\n\e[44mfooter\e[K\e[0m\e[A\e[4G'";
    for (before, drawing) in [
        ("seq 40", box_at_the_bottom),
        ("true", box_at_the_bottom),
        ("seq 40", r"printf '\e[35mfirst\n>>> '"),
        (
            "seq 40",
            &format!(
                r"{ALTERNATE}; seq -f %090g 9; printf '\e[24H\e[7mfooter\e[3;9r\e[?1002h\e[?25l\e[5;7H'"
            ),
        ),
    ] {
        let mut session = Session::start(&format!("{before}; agent")).await;
        session.run(&format!(r"{drawing}; printf '\e[?2004h'")).await;
        until("the drawing", || session.terminal.screen().bracketed_paste()).await;
        let state = session.state();

        session.hold("doc").await;
        session.open(HOTKEY).await;
        assert_contains(session.terminal.text(), "\n  | DELETE http://api.test/doc\n");
        session.terminal.type_in("y\r").await;

        assert_eq!(session.status_of("doc").await, "200");
        until("the screen as it was", || session.state() == state).await;
        assert_eq!(session.keys().await, "");
    }
}

#[tokio::test]
async fn what_the_agent_draws_neither_hides_the_status_line_nor_takes_it_into_the_scrollback() {
    let mut session = Session::start("agent").await;
    session.hold("doc").await;

    for (at, drawing) in [
        r"seq 130; printf MARK",
        r"printf '\e[24H\e[2Kforged\e[2HMARK'",
        r"printf '\e[2J\e[3;9r\e[?6h\e[8;30;40mMARK\e[?2026h\e]0;open'",
        r"printf '\a\e[?1049hMARK'",
    ]
    .iter()
    .enumerate()
    {
        session.run(&drawing.replace("MARK", &format!("mark{at}"))).await;
        let is_whole = |text: String| text.contains(&format!("mark{at}")) && text.contains(STATUS);
        until("the drawing and the status line", || is_whole(session.terminal.text())).await;
        let history = session.terminal.history();
        assert_eq!(history.iter().filter(|row| row.contains("tollgate: held")).count(), 1, "{history:#?}");
        assert_lacks(session.terminal.text(), "forged");
        if at == 0 {
            assert_contains(history.join(" "), &String::from_iter((1..=100).map(|line| format!("{line} "))));
        }
    }

    session.open(HOTKEY).await;
    session.run(r"printf '\e[2J\e[Hlater'").await;
    session.terminal.type_in("what\r").await;
    session.terminal.shows(ADVICE).await;
    assert_lacks(session.terminal.text(), "later");
    session.terminal.type_in("\x1b").await;
    session.terminal.shows("later").await;
    session.terminal.shows(STATUS).await;
}

#[tokio::test]
async fn a_prompt_on_the_last_row_stays_in_view() {
    let mut session = Session::start("seq 40; agent").await;
    session.run("printf '>>> half a line'").await;

    session.hold("doc").await;

    assert_contains(session.terminal.text(), "\n>>> half a line\n tollgate: held");
}

#[tokio::test]
async fn a_cursor_that_the_program_saved_survives_the_status_line() {
    let mut session = Session::start("agent").await;
    session.run(r"printf '\e[10;5H\e7\e[15;1Haway'").await;
    session.hold("doc").await;

    session.run(r"printf '\e8back'").await;

    session.terminal.shows("back").await;
    assert_eq!(session.terminal.screen().rows(0, 80).nth(9).unwrap(), "    back");
}

#[tokio::test]
async fn keys_for_the_program_pasted_text_and_reports_decide_nothing() {
    let mut session = Session::start("agent").await;
    session.terminal.type_in(HOTKEY).await;
    assert_eq!(session.keys().await, HOTKEY);
    session.hold("doc").await;

    let for_program = "y\ra\r\x1b[200~\x1dy\r\x1b[201~\x1b]l\x1dy\r\x1b\\";
    session.terminal.type_in(for_program).await;
    assert_eq!(session.keys().await, format!("{HOTKEY}{for_program}"));
    // Typed ahead, pasted, among other lines, the terminal's own reports, and a click in column 89.
    for keys in ["\x1b[200~y\r\x1b[201~\r", "y\rand\r", "\x1b[?1;2$y\x1b]ly\r\x1b\\\r", "\x1b[M  y\r"] {
        session.open("\x1dy\r").await;
        session.terminal.type_in(keys).await;
        session.terminal.shows(ADVICE).await;
        session.terminal.type_in("\x03").await;
    }

    session.terminal.shows(STATUS).await;
    assert_eq!((session.tollgate.approvals().await.len(), session.origin.connections()), (1, 0));
    assert_eq!(session.keys().await, format!("{HOTKEY}{for_program}"));
}

#[tokio::test]
async fn the_keys_work_in_the_encodings_that_programs_ask_for() {
    let mut session = Session::start("agent").await;
    // Kitty's protocol, also with every key and its release reported, and xterm's `modifyOtherKeys`.
    for (path, hotkey, answer, status) in [
        ("kitty", "\x1b[93;5u", "y\r", "200"),
        ("all", "\x1b[93;133:1u\x1b[93;133:3u", "\x1b[121u\x1b[121;1:3u\x1b[13u", "200"),
        ("xterm", "\x1b[27;5;93~", "n\rnot today\r", "403"),
    ] {
        session.hold(path).await;
        session.open(hotkey).await;
        session.terminal.type_in(answer).await;
        assert_eq!(session.status_of(path).await, status);
    }

    assert_contains(session.tollgate.json(&["audit", "list"]).await.to_string(), "not today");
    assert_eq!(session.keys().await, "");
}

#[tokio::test]
async fn the_call_that_the_agent_waits_for_comes_first() {
    let mut session = Session::start("agent").await;
    session.hold("background").await;
    session.hold("wanted").await;
    session.hold("abandoned").await;

    session.run("kill $!").await;

    session.terminal.shows("3 held: Send DELETE to http://api.test/wanted").await;
    session.open(HOTKEY).await;
    for (path, answer) in [("wanted", "y\r"), ("background", "s\r"), ("abandoned", "n\r\r")] {
        let is_asked =
            |text: String| text.contains(&format!("| DELETE http://api.test/{path}")) && text.contains(ASKS);
        until(path, || is_asked(session.terminal.text())).await;
        session.terminal.type_in(answer).await;
    }
    session.terminal.shows("tollgate: held: Send DELETE to http://api.test/background").await;
    assert_eq!(session.status_of("wanted").await, "200");
}

#[tokio::test]
async fn a_tool_call_comes_before_a_later_request_and_its_edit_is_a_coloured_diff() {
    let edit = json!({ "file_path": "auth.py", "old_string": "check(user)\ngo()\n", "new_string": "go()\n" });
    let call = json!({ "id": "1", "type": "function", "function": { "name": "Edit", "arguments": edit.to_string() } });
    let reply = json!({
        "choices": [{ "index": 0, "message": { "role": "assistant", "tool_calls": [call] }, "finish_reason": "tool_calls" }],
        "usage": { "prompt_tokens": 1, "completion_tokens": 1 },
    });
    let answer = move |_| {
        std::future::ready(respond(200, &[("content-type", "application/json")], full(reply.to_string())))
    };
    let config = ASK_TO_DELETE.replace("rule = [", "rule = [{ action = 'ask', tool = 'Edit' },");
    let origin = Origin::new(Transport::Plain, answer).await;
    let mut session = Session::with(&format!("{TEST_PRICE}\n{config}"), origin, "agent").await;
    let request = Api::Chat.request(false);
    session.run(&format!("request POST http://api.test/v1/chat/completions '{request}' >/dev/null &")).await;
    session.terminal.shows(STATUS).await;

    session.run("request DELETE http://api.test/doc >/dev/null &").await;

    session.terminal.shows("2 held: Edit auth.py").await;
    session.open(HOTKEY).await;
    let screen = session.terminal.screen();
    let row = screen.rows(0, 80).position(|row| row == "  | - check(user)").unwrap();
    assert_eq!(screen.cell(row as u16, 6).unwrap().fgcolor(), vt100::Color::Idx(1));
    println!("{}", screen.contents());
}

#[tokio::test]
async fn an_answer_to_a_call_that_was_decided_elsewhere_does_not_reach_the_program() {
    let mut session = Session::start("agent").await;
    session.hold("doc").await;
    session.open(HOTKEY).await;
    session.terminal.type_in("n\rwrong ser").await;
    session.terminal.shows("> wrong ser").await;

    session.tollgate.approve(&session.tollgate.pending_approval().await).await;

    session.terminal.shows("No longer waiting: approved").await;
    session.terminal.type_in("ver\r").await;
    until("the program's screen", || !session.terminal.screen().alternate_screen()).await;
    assert_eq!(session.keys().await, "");
}

#[tokio::test]
async fn a_long_question_scrolls_and_follows_the_size_of_the_window() {
    let mut session = Session::start("agent").await;
    session.run(r#"request DELETE http://api.test/doc "$(seq -f 'line %g.' 60)" >/dev/null &"#).await;
    session.open(HOTKEY).await;
    assert_contains(session.terminal.text(), "more lines below");

    session.terminal.type_in("\t").await;
    session.terminal.shows("The request as it is sent").await;
    session.terminal.resize(16, 36);
    until("the narrow title", || !session.terminal.text().contains("Tab:")).await;
    session.terminal.type_in("\x1b[F").await;
    session.terminal.shows("  | line 60.").await;
    session.terminal.shows("  y  approve once").await;
    session.terminal.type_in("\x1b").await;

    session.terminal.shows("Ctrl-]").await;
    session.terminal.resize(30, 100);
    session.terminal.shows(STATUS).await;
    let rows = || session.terminal.history().iter().filter(|row| row.contains("Ctrl-]")).count();
    until("one status line", || rows() == 1).await;
    session.run(r#"until [ "$(stty size)" = '30 100' ]; do sleep 0.02; done"#).await;
}

#[tokio::test]
async fn the_status_line_leaves_with_a_suspended_job_and_comes_back_with_it() {
    let mut session = Session::start("agent; echo suspended; read; fg >/dev/null").await;
    session.hold("doc").await;
    session.run("stty isig").await;

    session.terminal.type_in("\x1a").await;

    session.terminal.shows("suspended").await;
    assert_lacks(session.terminal.history().join("\n"), STATUS);
    session.terminal.type_in("\r").await;
    session.open(HOTKEY).await;
    session.terminal.type_in("y\r").await;
    assert_eq!(session.status_of("doc").await, "200");
}

#[tokio::test]
async fn log_lines_wait_for_the_program_to_end_and_a_stopped_run_leaves_a_usable_terminal() {
    let mut session = Session::start("agent; echo exit $?").await;
    session.run(r"printf '\e[?2004h\e[?1002h\e[?25l> '").await;
    session.hold("doc").await;
    session.open(HOTKEY).await;
    session.terminal.type_in("n\r\r").await;
    assert_eq!(session.status_of("doc").await, "403");
    session.hold("next").await;
    assert_lacks(session.terminal.text(), "denied");
    session.open(HOTKEY).await;

    session.tollgate.cli(&["runs", "stop", "last"]).await.assert_success();

    session.terminal.shows("exit 124").await;
    assert_contains(session.terminal.text(), "A person denied");
    let screen = session.terminal.screen();
    assert!(!screen.alternate_screen() && !screen.bracketed_paste() && !screen.hide_cursor());
    assert_eq!(screen.mouse_protocol_mode(), vt100::MouseProtocolMode::None);
}

#[tokio::test]
async fn the_terminal_is_asked_to_notify_and_the_agents_text_stays_text() {
    for (variable, start) in [
        ("TERM=xterm", "\x1b]9;tollgate: approval needed: "),
        ("VTE_VERSION=8000", "\x1b]777;notify;tollgate: approval needed;"),
        ("TMUX=1", "\x1bPtmux;\x1b\x1b]9;tollgate: approval needed: "),
    ] {
        let mut session = Session::start(&format!("export {variable}; agent")).await;

        session.run(r"request DELETE $'http://api.test/a;b\xc2\x9c' >/dev/null &").await;

        session.terminal.shows(STATUS).await;
        let bytes = session.terminal.bytes();
        assert_contains(&bytes, &format!("{start}Send DELETE to http://api.test/a,b"));
        assert!(!bytes.contains('\u{9c}') && bytes.matches(start).count() == 1);
    }
}

#[tokio::test]
#[ignore = "needs vim and less"]
async fn vim_and_less_come_back_as_they_were() {
    for program in ["vim -u NONE -n", "less"] {
        let origin = Origin::ok_over(Transport::Plain).await;
        let tollgate =
            Tollgate::new(ASK_TO_DELETE).route("api.test:80", &origin).env("TERM", "xterm-256color");
        let agent = format!(
            "seq -f 'line %g' 99 >text; (until [ -e go ]; do sleep 0.02; done; request DELETE http://api.test/doc >status) &
             {program} text"
        );
        let mut terminal = tollgate.on_terminal_of((24, 80), "agent", &agent);
        terminal.shows("line 23\n").await;
        let text = terminal.text();

        tollgate.put("work/go", "");
        terminal.shows(STATUS).await;
        terminal.type_in(HOTKEY).await;
        terminal.shows(ASKS).await;
        terminal.type_in("y\r").await;

        until("the screen as it was", || terminal.text() == text).await;
        until("the call", || origin.targets() == ["/doc"]).await;
    }
}
