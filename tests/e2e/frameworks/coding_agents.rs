//! Claude Code and Codex CLI with an API key, and with their own questions switched off. They are not isolated, so
//! their shells ask.

use super::*;

async fn start(model: &Model, preset: &str, command: &[&str]) -> (Tollgate, Process) {
    let tollgate =
        project(model).env("PATH", &path_with(&[("coding-agents", command[0]), ("runtimes", "node")]));
    let empty = Origin::new(Transport::Tls, async |_| respond(404, &[], full(""))).await;
    let downloads = ["github.com:443", "api.github.com:443", "chatgpt.com:443"];
    let tollgate = downloads.iter().fold(tollgate, |tollgate, host| tollgate.route(host, &empty));
    // Codex's own sandbox cannot start for a root that has no capabilities.
    let mut as_user = tollgate.other_command("unshare", &["--map-user=1000", "--map-group=1000"]);
    as_user
        .arg(&tollgate.binary)
        .arg("run")
        .args(["--isolation", "off"])
        .args(&flags(preset, "5")[ISOLATED.len()..])
        .arg("--")
        .args(command);
    (tollgate, Process::spawn(as_user))
}

/// Each call was priced from the usage that it reported, and only the preset's own denials were met.
async fn assert_metered_and_covered(tollgate: &Tollgate, model: &Model, preset: &str) {
    let mut priced = tollgate.audit().await;
    priced.retain(|record| record["usage"].is_object() && record["cost_usd"].as_f64() > Some(0.0));
    assert_eq!(priced.len(), model.calls().len(), "{priced:#?}");
    let mut others = refused_by(tollgate).await;
    others.retain(|cause| !cause.starts_with(preset) && !cause.contains("approval_denied"));
    assert_eq!(others, [].into());
}

#[tokio::test]
#[ignore = "needs Claude Code"]
async fn claude_code_reads_runs_what_is_approved_and_not_what_is_denied() {
    let shell = |command| Turn::Call("Bash", json!({ "command": command }));
    let read = Turn::Call("Read", json!({ "file_path": "notes.txt" }));
    let model = Model::following(in_order(vec![read, shell("touch approved"), shell("touch denied")])).await;
    let (tollgate, mut run) = start(
        &model,
        "claude-code",
        &["claude", "-p", "Do it", "--model", "claude-opus-5-5", "--allowedTools", "Bash"],
    )
    .await;

    let finished = approve_one_command_and_deny_the_next(&tollgate, &mut run).await;

    assert_contains(finished.stdout, "was not run");
    assert_contains(model.heard(), NOTE);
    model.assert_paid_with(ANTHROPIC_KEY);
    assert_metered_and_covered(&tollgate, &model, "claude-code").await;
}

#[tokio::test]
#[ignore = "needs Codex CLI"]
async fn codex_runs_what_is_approved_and_not_what_is_denied() {
    let shell =
        |command| Turn::Call("exec", json!(format!("text(await tools.exec_command({{cmd: '{command}'}}))")));
    let model =
        Model::following(in_order(vec![shell("touch approved; cat notes.txt"), shell("touch denied")])).await;
    let command = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "workspace-write", "Do it"];
    let (tollgate, mut run) = start(&model, "codex", &command).await;

    let finished = approve_one_command_and_deny_the_next(&tollgate, &mut run).await;

    assert_contains(finished.stdout, "was not run");
    assert_contains(model.heard(), NOTE);
    model.assert_paid_with(OPENAI_KEY);
    assert_metered_and_covered(&tollgate, &model, "codex").await;
}
