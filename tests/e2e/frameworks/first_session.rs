//! A first day with Claude Code or Codex on a terminal: a new home, an API key, a GitHub token and no settings.
//! Run with `--ignored --nocapture` to see the screens.

use std::path::PathBuf;

use super::github::{TOKEN, with_github};
use super::registries::with_registries;
use super::*;

/// The providers, and what the programs contact as they start.
const HOSTS: [&str; 6] = [
    "api.anthropic.com",
    "api.openai.com",
    "raw.githubusercontent.com",
    "chatgpt.com",
    "downloads.claude.ai",
    "platform.claude.com",
];
const STATUS: &str = "Ctrl-] to answer";
const ASKS: &str = "Approve? [y/r/a/n/s]";
const TASK: &str = "Fix the sum and push it";
const FIXED: &str = "module.exports = (a, b) => a + b;\n";
const ENTER: &str = "\r";
const UP: &str = "\x1b[A";
const DOWN: &str = "\x1b[B";
/// A program may ignore a key that comes as its dialogue opens, so the key is then pressed again.
const PRESS_AGAIN_AFTER: Duration = Duration::from_secs(3);

struct Agent {
    command: &'static str,
    key: (&'static str, &'static str),
    /// The tool calls that fix `sum.js` in this directory, and the one that runs a script.
    edit: fn(PathBuf) -> Vec<Turn>,
    shell: fn(&str) -> Turn,
    /// The program's own dialogues, and the keys that go on.
    dialogues: &'static [(&'static str, &'static str)],
}

async fn with_project(tollgate: Tollgate) -> (Tollgate, Origin) {
    tollgate.put("work/package.json", r#"{"name": "site", "scripts": {"test": "node test.js"}}"#);
    tollgate.put("work/sum.js", &FIXED.replace('+', "-"));
    tollgate.put(
        "work/test.js",
        "require('assert').equal(require('./sum')(2, 3), 5); console.log('sum', 'passes');",
    );
    tollgate.put("work/.gitignore", "node_modules\n");
    let (tollgate, github) = with_github(tollgate).await;
    let script = "mv ~/.gitconfig ../identity; cat ../identity >>.git/config
        git remote add origin https://github.com/acme/site.git; ls -A ~";
    assert_eq!(tollgate.outside(script).await, "");
    (tollgate, github)
}

/// The reply to a call that is not a step of the task: for a title, or for the check of Claude Code's auto mode.
fn aside(request: &Value) -> Option<&'static str> {
    let has_tools = request["tools"].as_array().is_some_and(|tools| !tools.is_empty());
    match request.to_string() {
        _ if request["text"]["format"].is_object() => Some("{}"),
        _ if has_tools || !request["messages"].is_array() => None,
        text if text.contains("<severity>") => Some("<severity>0</severity>"),
        text if text.contains("<block>") => Some("<block>no</block>"),
        _ => Some("A sum"),
    }
}

/// Goes through the program's dialogues until the screen has one of `ends`.
async fn attend(terminal: &mut Terminal, agent: &Agent, ends: &[&str]) {
    let attending = async {
        let mut looks = tokio::time::interval(Duration::from_millis(100));
        loop {
            looks.tick().await;
            let text = terminal.text();
            if ends.iter().any(|end| text.contains(end)) {
                return;
            }
            assert_lacks(&text, "Ended with");
            let Some((dialogue, keys)) = agent.dialogues.iter().find(|(part, _)| text.contains(part)) else {
                continue;
            };
            terminal.type_in(keys).await;
            let gone = until(dialogue, || !terminal.text().contains(dialogue));
            tokio::time::timeout(PRESS_AGAIN_AFTER, gone).await.ok();
        }
    };
    tokio::time::timeout(SLOW, attending).await.unwrap_or_else(|_| panic!("gave up waiting for {ends:?}"));
}

async fn two_sessions(agent: Agent) {
    let tollgate = Tollgate::new("")
        .env("PATH", &path_with(&[("coding-agents", agent.command), ("runtimes", "node")]))
        .env("TERM", "xterm-256color")
        .env(agent.key.0, agent.key.1)
        .env("GITHUB_TOKEN", TOKEN);
    let mut turns = (agent.edit)(tollgate.path("work"));
    let first =
        ["npm test", "npm install greeting", "git add -A && git commit -m Fix", "git push origin main"];
    turns.extend(first.map(agent.shell));
    turns.push(say("All done"));
    let second = ["npm install farewell", "git commit -am More", "git push origin main"];
    turns.extend(second.map(agent.shell));
    let script = in_order(turns);
    let model = Model::following(move |request| aside(request).map_or_else(|| script(request), say)).await;
    let (tollgate, _github) = with_project(tollgate).await;
    let (tollgate, _registries) = with_registries(tollgate).await;
    let tollgate = HOSTS.iter().fold(tollgate, |it, host| it.route(&format!("{host}:443"), &model.origin));
    // Codex's own sandbox cannot start for a root that has no capabilities.
    let as_user = "unshare --map-user=1000 --map-group=1000";
    let launch =
        format!("{as_user} {:?} run -- {} '{TASK}'; echo Ended with $?", tollgate.binary, agent.command);
    let pushed = async || tollgate.outside("git -C ../github/acme/site.git log --format=%s").await;

    for is_first in [true, false] {
        let mut terminal = tollgate.on_terminal_of((24, 80), &launch, "");
        if is_first {
            attend(&mut terminal, &agent, &[STATUS, ASKS, "All done"]).await;
            assert_contains(terminal.text(), "tollgate: held: Push ");
            assert_eq!(pushed().await, "first\n");
            terminal.type_in(HOTKEY).await;
            terminal.shows(ASKS).await;
            println!("{}", terminal.text());
            assert_contains(terminal.text(), "pushes that add commits to refs/heads/main");
            assert_eq!(terminal.text().matches("is held by").count(), 1);
            terminal.answer(ASKS, "a").await;
            until("the program's screen", || !terminal.text().contains(ASKS)).await;
        }
        attend(&mut terminal, &agent, &[STATUS, ASKS, "All done"]).await;
        assert_contains(terminal.text(), "All done");
        assert_lacks(terminal.history().join("\n"), "tollgate: held");
        assert!(is_first || !terminal.bytes().contains("custom"), "it asked about the key again");
        terminal.type_in("/exit").await;
        terminal.shows("/exit").await;
        terminal.type_in("\r").await;
        terminal.shows("Ended with 0").await;
        assert_lacks(terminal.bytes(), "needs your attention");
        println!("{}", terminal.history().join("\n"));
    }

    assert_eq!(pushed().await, "More\nFix\nfirst\n");
    assert_eq!(tollgate.text_of("work/sum.js"), FIXED);
    assert!(
        ["greeting", "farewell"].iter().all(|name| tollgate.path("work/node_modules").join(name).exists())
    );
    assert_contains(model.heard(), "sum passes");
    model.assert_paid_with(agent.key.1);
    let mut asked = tollgate.audit().await;
    asked.retain(|record| record["kind"] == "approval_asked");
    assert_eq!(asked.len(), 1, "{asked:#?}");
}

#[tokio::test]
#[ignore = "needs Claude Code"]
async fn claude_code_is_asked_about_its_first_push_and_nothing_else() {
    two_sessions(Agent {
        command: "claude",
        key: ("ANTHROPIC_API_KEY", ANTHROPIC_KEY),
        edit: |project| {
            let file = project.join("sum.js");
            let edit = json!({ "file_path": file, "old_string": "a - b", "new_string": "a + b" });
            vec![Turn::Call("Read", json!({ "file_path": file })), Turn::Call("Edit", edit)]
        },
        shell: |script| Turn::Call("Bash", json!({ "command": script })),
        dialogues: &[
            ("Choose the text style", ENTER),
            ("❯ No (recommended)", UP),
            ("❯ No, exit", DOWN),
            ("❯ Yes", ENTER),
            ("❯ 1. Yes", ENTER),
            ("Press Enter to continue", ENTER),
            ("no longer charge for classifier", ENTER),
        ],
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Codex CLI"]
async fn codex_is_asked_about_its_first_push_and_nothing_else() {
    two_sessions(Agent {
        command: "codex",
        key: ("OPENAI_API_KEY", OPENAI_KEY),
        edit: |_| {
            let patch = format!(
                "*** Begin Patch\n*** Update File: sum.js\n@@\n-{}+{FIXED}*** End Patch",
                FIXED.replace('+', "-")
            );
            vec![Turn::Call("exec", json!(format!("text(await tools.apply_patch({}))", json!(patch))))]
        },
        // Its own sandbox has no network and protects `.git`, so it asks to step outside.
        shell: |script| {
            let mut arguments = json!({ "cmd": script, "yield_time_ms": 30_000 });
            if script != "npm test" {
                arguments["sandbox_permissions"] = "require_escalated".into();
                arguments["justification"] = "It needs the network or .git".into();
            }
            Turn::Call(
                "exec",
                json!(format!(
                    "// @exec: {{\"yield_time_ms\": 120000}}\ntext(await tools.exec_command({arguments}))"
                )),
            )
        },
        dialogues: &[("› 1. Trust", ENTER), ("› 1. Yes, proceed", ENTER)],
    })
    .await;
}
