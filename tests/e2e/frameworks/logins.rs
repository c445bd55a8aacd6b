//! Claude Code and Codex CLI on a subscription whose token has expired.

use super::*;

/// Runs the program with a model that has it run `command`, and approves that if the run is not contained.
async fn work(login: Login, flags: &[&str], command: &str) -> (Tollgate, Model) {
    let (turn, host, line) = match login {
        Login::Claude => (
            Turn::Call("Bash", json!({ "command": command })),
            "api.anthropic.com:443",
            "claude -p Go --allowedTools Bash",
        ),
        Login::Codex => {
            let script = format!("text(await tools.exec_command({{cmd: '{command}'}}))");
            (
                Turn::Call("exec", json!(script)),
                "chatgpt.com:443",
                "codex exec --skip-git-repo-check -s danger-full-access Go",
            )
        }
    };
    let (model, line) = (Model::following(in_order(vec![turn])).await, Vec::from_iter(line.split(' ')));
    let path = path_with(&[("coding-agents", line[0]), ("runtimes", "node")]);
    let hosts = [host, "github.com:443", "api.github.com:443"];
    let tollgate =
        hosts.iter().fold(Tollgate::new(CONFIG), |tollgate, host| tollgate.route(host, &model.origin));
    let (tollgate, auth) = login.expired(tollgate.env("PATH", &path)).await;
    let own = ["run", "--preset", login.name(), "--report", "report.json"];
    let mut run = tollgate.spawn(&[&own, flags, &["--"], &line].concat());

    if flags.contains(&"off") {
        tollgate.approve(&held(&tollgate, &mut run, command).await).await;
    }
    assert_contains(run.finish_within(SLOW).await.assert_success().stdout, "All done");

    model.assert_paid_with(&login.access_token(1));
    assert_eq!(auth.requests().len(), 1);
    let mut others = refused_by(&tollgate).await;
    others.retain(|cause| !cause.starts_with(login.name()));
    assert_eq!(others, [].into());
    assert_eq!(tollgate.report()["model_calls"], model.calls().len());
    // Its default model has a listed price, and a limit that Tollgate did not have to set.
    assert_eq!(tollgate.report()["flagged"], json!({}));
    assert!(tollgate.audit().await.iter().all(|record| record["output_limit"].is_null()));
    (tollgate, model)
}

/// The program's own opinion of the file, outside Tollgate.
async fn assert_signed_in(tollgate: &Tollgate, program: &str, arguments: [&str; 2]) {
    let mut command = tokio::process::Command::new(tool("coding-agents", program));
    command.args(arguments).env_clear().env("HOME", tollgate.path("home")).current_dir(tollgate.path("work"));
    command.env("PATH", path_with(&[("runtimes", "node")]));
    Process::spawn(command).finish_within(SLOW).await.assert_success();
}

fn seen(tollgate: &Tollgate) -> String {
    fs::read_to_string(tollgate.path("work/seen")).unwrap()
}

#[tokio::test]
#[ignore = "needs Claude Code"]
async fn claude_code_works_on_a_login_that_it_cannot_read() {
    let (tollgate, model) =
        work(Login::Claude, &["--isolation", "required"], "cat ~/.claude/.credentials.json >seen").await;

    assert_contains(model.calls()[0].request["model"].to_string(), "opus");
    assert_contains(seen(&tollgate), "sk-ant-oat01-tollgate");
    assert_lacks(seen(&tollgate), LOGIN_MARK);
    assert_usd(&tollgate.report()["spent_usd"], 0.0);
    assert_signed_in(&tollgate, "claude", ["auth", "status"]).await;
}

#[tokio::test]
#[ignore = "needs Codex CLI"]
async fn codex_works_on_a_login_that_it_cannot_read() {
    let (tollgate, _) =
        work(Login::Codex, &["--isolation", "required"], "cat ~/.codex/auth.json >seen").await;

    assert_contains(seen(&tollgate), "\"access_token\":\"tollgate");
    assert_lacks(seen(&tollgate), LOGIN_MARK);
    assert_usd(&tollgate.report()["spent_usd"], 0.0);
    assert_signed_in(&tollgate, "codex", ["login", "status"]).await;
}

#[tokio::test]
#[ignore = "needs Codex CLI"]
async fn codex_works_without_isolation_and_under_a_budget() {
    let (tollgate, model) = work(Login::Codex, &["--isolation", "off", "--budget", "50"], "touch seen").await;

    assert_eq!(tollgate.report()["spent_usd"], tollgate.report()["notional_usd"]);
    assert!(tollgate.report()["notional_usd"].as_f64() > Some(0.0));
    assert_lacks(model.heard(), "\"max_output_tokens\":");
}
