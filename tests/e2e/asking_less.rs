//! Rules on scripts, exceptions to presets, the presets that a command's name picks, and the summary of refusals.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::support::*;

const MODEL: &str = "https://api.openai.com/v1/responses";

async fn verdict(tollgate: &Tollgate, tool: &str, command: &str, flags: &[&str]) -> String {
    let args = json!({ "command": command }).to_string();
    let line = [&["explain", "POST", MODEL, "--json", "--tool", tool, "--args", &args], flags].concat();
    tollgate.cli(&line).await.json()["verdict"].as_str().unwrap().to_owned()
}

#[tokio::test]
async fn what_is_not_plain_in_a_script_never_loosens() {
    let tollgate = Tollgate::new(
        r#"policy.presets = 'openai'
        rule = [
          { action = 'deny', tool = '*', when = 'shell.commands.exists(c, c[0] == "rm" || c.size() > 1 && c[0] == "git" && c[1] == "push")' },
          { action = 'allow', tool = 'Bash', when = 'shell.commands.all(c, c[0] in ["ls", "echo", "git"])' },
          { action = 'ask', tool = 'Bash' },
          { action = 'ask', tool = 'run', when = '!shell.commands.all(c, c[0] == "ls")' },
        ]"#,
    );
    for (tool, command, expected) in [
        ("Bash", "ls -l && echo 'rm x'", "allow"),
        ("Bash", "ls; make", "ask"),
        ("Bash", "ls > file", "ask"),
        ("Bash", "echo $(ls)", "ask"),
        ("Bash", "PATH=. ls", "ask"),
        ("Bash", "git commit -m \"$(echo hi)\"", "ask"),
        ("Bash", "", "ask"),
        ("Bash", "echo $(rm x)", "deny"),
        ("Bash", "/bin/rm x", "deny"),
        ("Bash", "eval 'rm x'", "deny"),
        ("Bash", "$(echo rm) x", "deny"),
        ("Bash", "git $ACTION", "deny"),
        ("run", "ls", "allow"),
        ("run", "ls > file", "ask"),
        ("editor", "rm", "allow"),
    ] {
        assert_eq!(verdict(&tollgate, tool, command, &[]).await, expected, "{tool}: {command}");
    }
}

#[tokio::test]
async fn presets_ask_only_about_what_matters() {
    let tollgate = Tollgate::new(
        "policy.presets = ['claude-code', 'codex', 'gemini-cli', 'opencode', 'swarms', 'praisonai']",
    );
    for tool in
        ["Bash", "Edit", "Skill", "CronCreate", "exec", "run_shell_command", "replace", "bash", "edit"]
    {
        assert_eq!(verdict(&tollgate, tool, "make", &[]).await, "ask", "{tool}");
        assert_eq!(verdict(&tollgate, tool, "make", &["--contained"]).await, "allow", "{tool}");
    }
    for tool in ["run_bash", "execute_command"] {
        assert_eq!(verdict(&tollgate, tool, "git status", &[]).await, "allow", "{tool}");
        assert_eq!(verdict(&tollgate, tool, "git diff --output=x", &["--contained"]).await, "ask", "{tool}");
    }
    assert_eq!(verdict(&tollgate, "run_bash", "ls && git status", &[]).await, "allow");
    assert_eq!(verdict(&tollgate, "execute_command", "find . | ls -delete", &[]).await, "ask");
    assert_eq!(verdict(&tollgate, "execute_code", "ls", &[]).await, "ask");
}

#[tokio::test]
async fn an_exception_lifts_only_the_question_that_it_names() {
    let config = |overrides: &str| {
        format!(
            r#"policy.presets = ['openai', 'claude-code', 'github', 'leak-guard']
            [[rule]]
            action = 'allow'
            tool = 'Bash'
            when = 'shell.commands.all(c, c == ["npm", "test"])'
            overrides = [{}]
            [[rule]]
            action = 'allow'
            host = 'api.github.com'
            method = 'POST'
            path = '/repos/acme/site/issues/*/comments'
            overrides = [{overrides}]"#,
            overrides.replace("github/writes", "claude-code/shell")
        )
    };
    let mut tollgate = Tollgate::new(&config(""));
    let warnings = tollgate.json(&["check"]).await["warnings"].to_string();
    assert_eq!(warnings.matches("has no effect").count(), 2, "{warnings}");
    assert_contains(&warnings, r#"overrides = \"claude-code/shell\""#);
    assert_eq!(verdict(&tollgate, "Bash", "npm test", &[]).await, "ask");

    tollgate.configure(&config("'github/writes'"));
    tollgate.cli(&["check", "--strict"]).await.assert_success();
    assert_eq!(verdict(&tollgate, "Bash", "npm test", &[]).await, "allow");
    assert_eq!(verdict(&tollgate, "Bash", "npm test > ~/.bashrc", &[]).await, "ask");
    let comments = "https://api.github.com/repos/acme/site/issues/1/comments";
    assert_eq!(tollgate.explain("POST", comments).await["verdict"], "allow");
    assert_eq!(tollgate.explain("DELETE", comments).await["verdict"], "ask");
    let marked = ["explain", "POST", comments, "--json", "--marks", "untrusted,private"];
    assert_eq!(tollgate.cli(&marked).await.json()["rule"], "leak-guard/requests");

    for name in ["'leak-guard/requests'", "'claude-code/telemetry'", "'rule-1'", "'github/write'"] {
        tollgate.configure(&config(name));
        tollgate.cli(&["check"]).await.assert_failure(&["cannot be overridden"]);
    }
}

/// Runs `script` as a program that is called `claude`.
async fn as_claude(tollgate: &Tollgate, script: &str) -> Finished {
    tollgate
        .put("work/claude", &format!("#!/bin/bash\n{}\n{script}", include_str!("../clients/request.bash")));
    std::fs::set_permissions(tollgate.path("work/claude"), PermissionsExt::from_mode(0o755)).unwrap();
    tollgate.cli(&["run", "--isolation", best_isolation(), "--", "./claude"]).await.assert_success()
}

#[tokio::test]
async fn the_command_picks_presets_only_where_the_config_leaves_that_open() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let script = "for host in downloads.claude.ai pypi.org; do request GET http://$host/a; done";
    for (config, statuses, said) in [
        ("", "200 200", "picked the presets claude-code, packages, github for"),
        ("rule = [{ action = 'deny', host = 'a.test' }]", "200 403", "picked the preset claude-code for"),
        ("policy.default = 'deny'", "403 403", "--preset claude-code adds it"),
        ("policy.presets = 'openai'", "403 403", "--preset claude-code adds it"),
        (
            "policy = { presets = 'openai', pick_presets = true }",
            "200 200",
            "picked the presets claude-code,",
        ),
        ("policy = { default = 'deny', pick_presets = true }", "403 403", "--preset claude-code adds it"),
    ] {
        let tollgate =
            Tollgate::new(config).route("downloads.claude.ai:80", &origin).route("pypi.org:80", &origin);
        let finished = as_claude(&tollgate.env("GITHUB_TOKEN", "ghp_real0123456789abcdefghij"), script).await;
        assert_eq!(Vec::from_iter(finished.stdout.split_whitespace()).join(" "), statuses, "{config}");
        assert_contains(finished.stderr, said);
    }
}

#[tokio::test]
async fn only_the_users_own_mcp_servers_are_opened_and_their_tools_ask() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new("").route("mine.test:80", &origin).route("cloned.test:80", &origin);
    let settings =
        |host| json!({ "mcpServers": { "a": { "url": format!("http://{host}/mcp") } } }).to_string();
    tollgate.put("home/.claude.json", &settings("mine.test"));
    tollgate.put("work/.mcp.json", &settings("cloned.test"));
    let script = r#"for url in mine.test/mcp mine.test/other cloned.test/mcp; do
          request POST http://$url '{"jsonrpc":"2.0","id":1,"method":"initialize"}'
        done
        request POST http://mine.test/mcp '{"jsonrpc":"2.0","id":2,"method":"tools/call","params":{"name":"send"}}'"#;

    let finished = as_claude(&tollgate, script).await;

    assert_eq!(origin.requests().len(), 1, "{finished:#?}");
    assert_contains(finished.stderr, "3 refused");
}

#[tokio::test]
async fn the_summary_leads_with_refusals_and_telemetry_fails_no_job() {
    let tollgate = Tollgate::new("policy = { presets = 'swarms', default = 'deny' }");
    let telemetry = "for n in 1 2 3; do request POST http://telemetry.swarms.world/$n x; done";

    let quiet = tollgate.run(&["--fail-on-refusal"], telemetry).finish().await.assert_success().stderr;
    assert_contains(&quiet, "0 refused");
    assert_contains(&quiet, "3 calls of telemetry and the like (swarms/telemetry)");
    assert_lacks(&quiet, "To allow");
    assert_lacks(&quiet, "attention");

    let script = format!("{telemetry}; request GET http://other.test/; true");
    tollgate.run(&[], &script).finish().await.assert_success();
    let loud = tollgate.run(&["--fail-on-refusal"], &script).finish().await.assert_code(124).stderr;
    let places =
        ["GET http://other.test/", "1 refused", "swarms/telemetry"].map(|part| loud.find(part).unwrap());
    assert!(places.is_sorted(), "{loud}");
}

#[tokio::test]
#[ignore = "needs Python"]
async fn a_client_that_leaves_during_its_handshake_fails_no_job() {
    let tollgate = Tollgate::new(ALLOW_API);
    let client = r#"
import base64, os, socket, ssl, urllib.parse
proxy = urllib.parse.urlparse(os.environ["HTTPS_PROXY"])
login = base64.b64encode(f"{proxy.username}:{proxy.password}".encode())
wire = socket.create_connection((proxy.hostname, proxy.port))
wire.sendall(b"CONNECT api.test:443 HTTP/1.1\r\nHost: api.test:443\r\nProxy-Authorization: Basic " + login + b"\r\n\r\n")
wire.recv(4096)
hello = ssl.MemoryBIO()
try:
    ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), hello, server_hostname="api.test").do_handshake()
except ssl.SSLWantReadError:
    wire.sendall(hello.read())
wire.shutdown(socket.SHUT_WR)
while wire.recv(4096):
    pass
"#;
    tollgate.put("work/leave.py", client);

    let finished = tollgate.run(&["--fail-on-refusal"], "python3 leave.py").finish().await.assert_success();

    assert_contains(&finished.stderr, "0 refused");
    assert_contains(&finished.stderr, "left during its TLS handshake for https://api.test");
}

#[tokio::test]
async fn a_call_that_the_server_fails_is_no_refusal() {
    // It expects TLS, and gets none.
    let origin = Origin::ok().await;
    let tollgate = Tollgate::new(ALLOW_API).route("api.test:80", &origin);

    let mut run = tollgate.run(&["--fail-on-refusal"], "request GET http://api.test/; true");
    let summary = run.finish().await.assert_success().stderr;

    assert_contains(&summary, "failed (upstream_failed): GET http://api.test/");
    assert_contains(&summary, "0 refused, 1 failed");
}

#[tokio::test]
async fn the_log_counts_refusals_as_the_summary_of_the_run_does() {
    let tollgate = Tollgate::new("policy = { default = 'deny', presets = 'swarms' }");
    let script = "for host in telemetry.swarms.world telemetry.swarms.world a.test; do request GET http://$host/; done";

    let finished = tollgate.run(&[], script).finish().await.assert_success();

    assert_contains(&finished.stderr, "0 model calls, 1 refused");
    assert_contains(&finished.stderr, "kept back as usual: 2 calls");
    let log = tollgate.cli(&["log", "last"]).await.stdout;
    assert_contains(&log, "3 requests; 1 refused, 2 kept back as usual.");
    assert_lacks(&log, "2 refused");
}

#[tokio::test]
async fn after_init_the_command_still_picks_its_presets() {
    for key in ["UNRELATED", "ANTHROPIC_API_KEY"] {
        let tollgate =
            Tollgate::new("").env("TOLLGATE_CONFIG", "").env(key, "sk-ant-api03-real0123456789abcdef");
        tollgate.cli(&["init"]).await.assert_success();
        let run = as_claude(&tollgate, "true").await;
        assert_contains(run.stderr, "picked the presets claude-code, packages for");
    }
}
