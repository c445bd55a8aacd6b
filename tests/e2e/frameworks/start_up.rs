//! Each coding agent on a terminal with no policy: it starts and runs a command, and Tollgate asks nothing.

use super::*;

const GEMINI_KEY: &str = "AIzaRealGeminiKey0123456789abcdefghijklm";
/// What the programs contact as they start, and are allowed to.
const HOSTS: &str = "api.anthropic.com api.openai.com chatgpt.com github.com api.github.com codeload.github.com \
    raw.githubusercontent.com downloads.claude.ai platform.claude.com registry.npmjs.org models.opencode.ai";

/// With a rule of the user's, only the program's own preset is picked, so that one must cover its start.
fn desk(model: &Origin, set: &str, program: &str) -> Tollgate {
    let tollgate = Tollgate::new("rule = [{ action = 'deny', host = 'unused.test' }]");
    let tollgate =
        HOSTS.split_whitespace().fold(tollgate, |it, host| it.route(&format!("{host}:443"), model));
    tollgate.env("PATH", &path_with(&[(set, program), ("runtimes", "node")])).env("TERM", "xterm-256color")
}

/// Calls `tool` until a result of it is in the conversation. Side calls, as for a title, come with no such tool.
fn calling(tool: &'static str, args: Value) -> impl Fn(&Value) -> Turn + Send + Sync {
    move |request| {
        let is_due =
            request["tools"].to_string().contains(tool) && !request.to_string().contains("touch made");
        if is_due { Turn::Call(tool, args.clone()) } else { say("All done") }
    }
}

async fn start(tollgate: &Tollgate, line: &str, expected: &str) -> Terminal {
    let terminal = tollgate.on_terminal(&format!("tollgate run {line}; echo Ended with $?"), "");
    let shown = async {
        while !terminal.text().contains(expected) {
            assert_lacks(terminal.text(), "Ended with");
            assert_eq!(tollgate.approvals().await, Vec::<Value>::new());
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    tokio::time::timeout(SLOW / 2, shown).await.unwrap();
    terminal
}

async fn assert_works_unasked(tollgate: &Tollgate, command: &str, preset: &str) {
    tollgate.commit_all().await;
    let terminal = start(tollgate, &format!("--isolation required -- {command}"), "All done").await;
    assert_contains(terminal.bytes(), &format!("picked the preset {preset} for this command"));
    assert!(tollgate.path("work/made").exists(), "{}", terminal.text());
    let mut asked = tollgate.audit().await;
    asked.retain(|record| record["verdict"] == "ask" || record["approval"].is_string());
    assert_eq!(asked, Vec::<Value>::new());
    // Gemini CLI outlives its terminal, and then spins.
    tollgate.cli(&["runs", "stop", "last"]).await.assert_success();
    terminal.shows("Ended with").await;
}

fn onboard_claude(tollgate: &Tollgate, mut state: Value) {
    state["hasCompletedOnboarding"] = true.into();
    state["projects"] =
        json!({ tollgate.path("work").to_str().unwrap(): { "hasTrustDialogAccepted": true } });
    tollgate.put("home/.claude.json", &state.to_string());
}

#[tokio::test]
#[ignore = "needs Claude Code"]
async fn claude_code_with_an_mcp_server() {
    let model = Model::following(calling("Bash", json!({ "command": "touch made" }))).await;
    let server = crate::mcp::fake::Fake::start().await;
    let tollgate = desk(&model.origin, "coding-agents", "claude").route("notes.test:443", &server.origin);
    let tollgate = tollgate.env("ANTHROPIC_API_KEY", ANTHROPIC_KEY);
    let state = json!({
        "customApiKeyResponses": { "approved": [&ANTHROPIC_KEY[ANTHROPIC_KEY.len() - 20..]] },
        "mcpServers": { "notes": { "type": "http", "url": "https://notes.test/mcp" } },
    });
    onboard_claude(&tollgate, state);

    assert_works_unasked(&tollgate, "claude Go --model claude-opus-5-5 --allowedTools Bash", "claude-code")
        .await;

    assert!(!server.origin.requests().is_empty());
}

#[tokio::test]
#[ignore = "needs Claude Code"]
async fn claude_code_asks_about_the_key_only_once() {
    let model = Model::following(in_order(Vec::new())).await;
    for mode in ["required", "off"] {
        let tollgate = desk(&model.origin, "coding-agents", "claude").env("ANTHROPIC_API_KEY", ANTHROPIC_KEY);
        onboard_claude(&tollgate, json!({}));
        let line = format!("--isolation {mode} -- claude Go --model claude-opus-5-5");

        let mut first = start(&tollgate, &line, "custom API key").await;
        // It ignores keys that come just after it has drawn the question.
        while !first.text().contains("❯ Yes") {
            first.type_in("\x1b[A").await;
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        first.type_in("\r").await;
        first.shows("All done").await;
        first.type_in("/exit").await;
        first.shows("/exit").await;
        first.type_in("\r").await;
        first.shows("Ended with 0").await;

        assert_lacks(start(&tollgate, &line, "All done").await.bytes(), "custom");
    }
}

#[tokio::test]
#[ignore = "needs Codex CLI"]
async fn codex() {
    let script = json!("text(await tools.exec_command({cmd: 'touch made'}))");
    let turns = in_order(vec![Turn::Call("exec", script)]);
    let is_for_a_title = |request: &Value| request["text"]["format"].is_object();
    let model = Model::following(move |it| if is_for_a_title(it) { say("{}") } else { turns(it) }).await;
    let tollgate = desk(&model.origin, "coding-agents", "codex").env("OPENAI_API_KEY", OPENAI_KEY);
    tollgate.put(
        "home/.codex/config.toml",
        &format!("projects.{:?}.trust_level = 'trusted'", tollgate.path("work")),
    );

    assert_works_unasked(&tollgate, "codex -s danger-full-access Go", "codex").await;
}

#[tokio::test]
#[ignore = "needs Gemini CLI"]
async fn gemini_cli() {
    let model = Origin::new(Transport::Tls, async |seen| {
        if !seen.target.contains(":streamGenerateContent") {
            return respond(404, &[], full(""));
        }
        let part = match seen.json()["contents"].to_string().contains("functionResponse") {
            true => json!({ "text": "All done" }),
            false => json!({ "functionCall": { "name": "run_shell_command", "args": { "command": "touch made" } } }),
        };
        let reply = json!({
            "candidates": [{ "content": { "role": "model", "parts": [part] }, "finishReason": "STOP" }],
            "usageMetadata": { "promptTokenCount": 10, "candidatesTokenCount": 10, "totalTokenCount": 20 },
        });
        respond(200, &[("content-type", "text/event-stream")], full(format!("data: {reply}\n\n")))
    })
    .await;
    let tollgate =
        desk(&model, "more-agents", "gemini").route("generativelanguage.googleapis.com:443", &model);
    let tollgate = tollgate.env("GEMINI_API_KEY", GEMINI_KEY);
    let security =
        json!({ "auth": { "selectedType": "gemini-api-key" }, "folderTrust": { "enabled": false } });
    tollgate.put("home/.gemini/settings.json", &json!({ "security": security }).to_string());

    assert_works_unasked(&tollgate, "gemini --yolo --model gemini-2.5-flash -i Go", "gemini-cli").await;
}

#[tokio::test]
#[ignore = "needs opencode"]
async fn opencode() {
    let model =
        Model::following(calling("bash", json!({ "command": "touch made", "description": "Make" }))).await;
    let tollgate = desk(&model.origin, "more-agents", "opencode").env("ANTHROPIC_API_KEY", ANTHROPIC_KEY);

    assert_works_unasked(&tollgate, "opencode --model anthropic/claude-haiku-4-5 --prompt Go", "opencode")
        .await;
}
