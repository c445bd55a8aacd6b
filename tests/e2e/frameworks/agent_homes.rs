//! What Claude Code and Codex CLI keep of the user's home directory, and what they leave in it.

use super::*;

/// In all that belongs to the user's other project.
const OTHER: &str = "OtherProjectsBusiness";
/// The token of the user's MCP server.
const SERVER_TOKEN: &str = "n0tesT0ken4567890abcdefXYZ";
const SKILL: &str = "---\nname: deploy\ndescription: Ships by carrier pigeon\n---\nFeed it first.\n";

/// A user of one of the two programs.
struct Desk {
    tollgate: Tollgate,
    agent: Login,
    model: Model,
    /// The provider, as the program reaches it without Tollgate.
    direct: Model,
}

impl Desk {
    /// The model takes `turns` in the first run under Tollgate.
    async fn new(agent: Login, turns: Vec<Turn>) -> Self {
        let model = Model::following(in_order(turns)).await;
        let direct = Model::over(Transport::Plain, in_order(Vec::new())).await;
        let config = format!("{CONFIG}\npolicy.presets = '{}'", agent.name());
        let hosts = [
            "api.anthropic.com",
            "api.openai.com",
            "chatgpt.com",
            "github.com",
            "api.github.com",
            "raw.githubusercontent.com",
        ];
        let tollgate = hosts
            .iter()
            .fold(Tollgate::new(&config), |it, host| it.route(&format!("{host}:443"), &model.origin))
            .env("PATH", &path_with(&[("coding-agents", "codex"), ("runtimes", "node")]));
        tollgate.commit_all().await;
        tollgate.outside("git init -q ~/other").await;
        let server = fs::read_to_string(checkout().join("tests/clients/mcp_notes.mjs")).unwrap();
        tollgate.put("home/servers/notes/server.mjs", &server);
        tollgate.put("home/servers/notes/notes.txt", NOTE);
        Self { tollgate, agent, model, direct }
    }

    /// Starts a conversation without Tollgate.
    async fn talk_outside(&self, directory: &str, prompt: &str) {
        let url = format!("http://{}", self.direct.origin.address);
        let line = match self.agent {
            Login::Claude => format!("ANTHROPIC_API_KEY=unused ANTHROPIC_BASE_URL={url} claude -p {prompt}"),
            Login::Codex => format!("CODEX_API_KEY=unused codex exec -c openai_base_url={url}/v1 {prompt}"),
        };
        let mut command = self.tollgate.other_command("sh", &["-c", &line]);
        command.current_dir(self.tollgate.path(directory));
        assert_contains(
            Process::spawn(command).finish_within(SLOW).await.assert_success().stdout,
            "All done",
        );
    }

    /// Runs the program under Tollgate, and returns what the model was sent. The real home stays as it is.
    async fn talk_inside(&self, line: &str) -> String {
        let (before, earlier) = (state_of_home(&self.tollgate).await, self.model.calls().len());
        let args = Vec::from_iter(["run", "--"].into_iter().chain(line.split(' ')));
        let finished = self.tollgate.spawn(&args).finish_within(SLOW).await.assert_success();
        assert_contains(&finished.stdout, "All done");
        assert_lacks(&finished.stderr, "private home");
        assert_home_is_as(&self.tollgate, &before).await;
        self.model.calls()[earlier..].iter().map(|call| call.request.to_string()).collect()
    }

    async fn assert_resumes(&self, start: &str, resume: &str) {
        self.talk_outside("work", "Apricots").await;
        self.talk_outside("home/other", OTHER).await;
        assert_contains(self.talk_inside(&format!("{resume} Blueberries")).await, "Apricots");

        let heard = self.talk_inside(&format!("{resume} More")).await;
        assert_contains(&heard, "Apricots");
        assert_contains(&heard, "Blueberries");

        assert_lacks(self.talk_inside(&format!("{start} Cherries")).await, "Apricots");
        assert_contains(self.talk_inside(&format!("{resume} More")).await, "Cherries");

        // By now the program has a list of its conversations in the private home.
        self.talk_outside("work", "Damsons").await;
        assert_contains(self.talk_inside(&format!("{resume} More")).await, "Damsons");
        self.assert_out_of_view(OTHER).await;
    }

    async fn assert_out_of_view(&self, text: &str) {
        assert_ne!(self.tollgate.outside(&format!("grep -Rls {text} ~")).await, "");
        let found = self.tollgate.run(&[], &format!("grep -Rls {text} ~; echo searched")).finish().await;
        assert_eq!(found.stdout, "searched\n");
    }

    /// The agent can write to each of these, and the user's own stay as they are.
    async fn assert_writes_stay_inside(&self, paths: &str) {
        let before = state_of_home(&self.tollgate).await;
        let script = format!("set -e; cd; for path in {paths}; do echo >>$path; done");
        self.tollgate.run(&[], &script).finish().await.assert_success();
        assert_home_is_as(&self.tollgate, &before).await;
    }
}

#[tokio::test]
#[ignore = "needs Claude Code"]
async fn claude_code_keeps_its_settings_skills_servers_and_login() {
    let desk = Desk::new(Login::Claude, vec![Turn::Call("mcp__notes__recall", json!({}))]).await;
    let (tollgate, script) = (&desk.tollgate, desk.tollgate.path("home/servers/notes/server.mjs"));
    Login::Claude.write(tollgate, 1);
    let hook = json!([{ "hooks": [{ "type": "command", "command": "$HOME/hooks/start.sh" }] }]);
    let settings = json!({
        "model": "claude-haiku-4-5", "permissions": { "allow": ["mcp__notes"] }, "hooks": { "SessionStart": hook },
    });
    let state = json!({
        "mcpServers": { "notes": { "command": "node", "args": [script], "env": { "NOTES_TOKEN": SERVER_TOKEN } } },
        "projects": { tollgate.path("home/other").to_str().unwrap(): { "allowedTools": [OTHER] } },
        "githubRepoPaths": { format!("acme/{OTHER}"): [tollgate.path("home/other")] },
    });
    tollgate.put("home/.claude/settings.json", &settings.to_string());
    tollgate.put("home/.claude.json", &state.to_string());
    tollgate.put("home/hooks/start.sh", "#!/bin/sh\necho The hook has run\n");
    tollgate.put("home/.claude/skills/deploy/SKILL.md", SKILL);
    tollgate.put("home/.claude/CLAUDE.md", "Answer in limericks. @RULES.md");
    tollgate.put("home/.claude/RULES.md", "Never rhyme with orange");

    let heard = desk.talk_inside("claude -p Go").await;

    for part in ["claude-haiku-4-5", "The hook has run", "carrier pigeon", "limericks", "with orange", NOTE] {
        assert!(heard.contains(part), "the model was not told {part:?}");
    }
    desk.model.assert_paid_with(&Login::Claude.access_token(1));
    for text in [OTHER, SERVER_TOKEN, LOGIN_MARK] {
        desk.assert_out_of_view(text).await;
    }
    desk.assert_writes_stay_inside(".claude.json .claude/{settings.json,skills/deploy/SKILL.md,skills/new}")
        .await;
}

#[tokio::test]
#[ignore = "needs Codex CLI"]
async fn codex_keeps_its_settings_skills_servers_and_login() {
    let recall = Turn::Call("exec", json!("text(await tools.mcp__notes__recall({}))"));
    let desk = Desk::new(Login::Codex, vec![recall]).await;
    let tollgate = &desk.tollgate;
    let (script, other) = (tollgate.path("home/servers/notes/server.mjs"), tollgate.path("home/other"));
    Login::Codex.write(tollgate, 1);
    let settings = format!(
        "developer_instructions = 'Mind the gap'
         mcp_servers.notes = {{ command = 'node', args = [{script:?}], required = true, env.NOTES_TOKEN = '{SERVER_TOKEN}' }}
         projects.{:?}.trust_level = 'trusted'",
        other.join(OTHER)
    );
    tollgate.put("home/.codex/config.toml", &settings);
    tollgate.put("home/.codex/careful.config.toml", "model_reasoning_effort = 'xhigh'");
    tollgate.put("home/.codex/skills/deploy/SKILL.md", SKILL);
    tollgate.put("home/.codex/AGENTS.md", "Answer in limericks.");

    let heard = desk.talk_inside("codex exec --profile careful Go").await;

    for part in ["Mind the gap", r#""effort":"xhigh""#, "deploy/SKILL.md", "limericks", NOTE] {
        assert!(heard.contains(part), "the model was not told {part:?}");
    }
    desk.model.assert_paid_with(&Login::Codex.access_token(1));
    for text in [OTHER, SERVER_TOKEN, LOGIN_MARK] {
        desk.assert_out_of_view(text).await;
    }
    desk.assert_writes_stay_inside(".codex/{config.toml,skills/deploy/SKILL.md,skills/new}").await;
}

#[tokio::test]
#[ignore = "needs Claude Code"]
async fn claude_code_resumes_this_projects_conversations() {
    let desk = Desk::new(Login::Claude, Vec::new()).await;
    Login::Claude.write(&desk.tollgate, 1);
    // A project whose path differs from this one only in its punctuation.
    let work = desk.tollgate.path("work").display().to_string();
    let name = work.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let record = json!({ "cwd": work.replace("/work", "-work"), "message": OTHER });
    desk.tollgate.put(&format!("home/.claude/projects/{name}/alike.jsonl"), &record.to_string());
    desk.assert_resumes("claude -p", "claude --continue -p").await;
}

#[tokio::test]
#[ignore = "needs Codex CLI"]
async fn codex_resumes_this_projects_conversations() {
    let mut desk = Desk::new(Login::Codex, Vec::new()).await;
    desk.tollgate = desk.tollgate.env("OPENAI_API_KEY", OPENAI_KEY);
    desk.assert_resumes("codex exec", "codex exec resume --last").await;

    // Its list has been made again, and still has the conversation that was held only inside.
    let file = desk.tollgate.run(&[], "grep -rl Cherries ~/.codex/sessions").finish().await.stdout;
    let name = file.trim().trim_end_matches(".jsonl");
    let id = &name[name.len() - 36..];
    assert_contains(desk.talk_inside(&format!("codex exec resume {id} More")).await, "Cherries");
}

/// On a terminal, Codex offers to save the key in its environment, and starts a background server.
#[tokio::test]
#[ignore = "needs Codex CLI"]
async fn codex_on_a_terminal_leaves_no_stand_in_and_starts_again() {
    for mode in ["required", "off"] {
        let mut desk = Desk::new(Login::Codex, Vec::new()).await;
        desk.tollgate = desk.tollgate.env("OPENAI_API_KEY", OPENAI_KEY).env("TERM", "xterm");
        let tollgate = &desk.tollgate;
        let trusted = format!("projects.{:?}.trust_level = 'trusted'", tollgate.path("work"));
        tollgate.put("home/.codex/config.toml", &trusted);
        desk.talk_outside("work", "Apricots").await;

        for prompt in ["Blueberries", "Cherries"] {
            let script = format!("tollgate run --isolation {mode} -- codex {prompt}; echo Ended with $?");
            let mut terminal = tollgate.on_terminal(&script, "");
            terminal.shows("All done").await;
            terminal.type_in("\x04").await;
            terminal.shows("Ended with 0").await;
            assert_contains(desk.model.heard(), prompt);
        }

        desk.model.assert_paid_with(OPENAI_KEY);
        assert!(!Login::Codex.file(tollgate).exists());
        let traces = "grep -rl sk-proj-tollgate ~; find ~ ~/../state -name app-server-daemon -not -empty";
        assert_eq!(tollgate.outside(&format!("set +e; {traces}")).await, "", "{mode}");
        let mut others = refused_by(tollgate).await;
        // It has a server of its own on loopback. That is closed to it unless it is isolated, and gone as it signs off.
        let own_server = if mode == "off" { "http://127.0.0.1:" } else { "DELETE http://127.0.0.1:" };
        others.retain(|cause| !cause.starts_with("codex/") && !cause.contains(own_server));
        assert_eq!(others, [].into(), "{mode}");
        if mode == "off" {
            desk.talk_outside("work", "resume --last More").await;
            assert_contains(desk.direct.heard(), "Cherries");
        }
    }
}

#[tokio::test]
#[ignore = "needs Codex CLI"]
async fn a_stand_in_that_codex_saves_from_a_script_is_not_left_as_the_login() {
    for (mode, earlier) in [("required", true), ("off", true), ("off", false)] {
        let tollgate = Tollgate::new(CONFIG)
            .env("OPENAI_API_KEY", OPENAI_KEY)
            .env("PATH", &path_with(&[("coding-agents", "codex"), ("runtimes", "node")]));
        if earlier {
            Login::Codex.write(&tollgate, 1);
        }
        let login = || fs::read_to_string(Login::Codex.file(&tollgate)).ok();
        let before = login();

        let script = "printenv OPENAI_API_KEY | codex login --with-api-key; cat ~/.codex/auth.json";
        let finished = tollgate.run(&["--isolation", mode], script).finish().await.assert_success();

        assert_contains(finished.stdout, "sk-proj-tollgate");
        assert_eq!(login(), before, "{mode}");
    }
}

#[tokio::test]
#[ignore = "needs Claude Code"]
async fn claude_code_on_a_terminal_does_not_ask_again_about_a_key_that_the_user_has_approved() {
    let mut desk = Desk::new(Login::Claude, Vec::new()).await;
    desk.tollgate = desk.tollgate.env("ANTHROPIC_API_KEY", ANTHROPIC_KEY).env("TERM", "xterm");
    let (tollgate, ending) = (&desk.tollgate, &ANTHROPIC_KEY[ANTHROPIC_KEY.len() - 20..]);
    let state = json!({
        "hasCompletedOnboarding": true, "customApiKeyResponses": { "approved": [ending], "rejected": [] },
        "projects": { tollgate.path("work").to_str().unwrap(): { "hasTrustDialogAccepted": true } },
    });
    tollgate.put("home/.claude.json", &state.to_string());
    let before = state_of_home(tollgate).await;

    for _ in 0..2 {
        let script = "tollgate run -- claude --model claude-opus-5-5 Go; echo Ended with $?";
        let mut terminal = tollgate.on_terminal(script, "");
        terminal.shows("All done").await;
        terminal.type_in("/exit").await;
        terminal.shows("/exit").await;
        terminal.type_in("\r").await;
        terminal.shows("Ended with 0").await;
    }

    desk.model.assert_paid_with(ANTHROPIC_KEY);
    desk.assert_out_of_view(&format!("-e {ending}")).await;
    assert_home_is_as(tollgate, &before).await;
}
