//! Codex CLI on its default model: denials, long holds, web search, a Business login and a budget.

use super::*;

const EXEC: [&str; 6] = ["codex", "exec", "--skip-git-repo-check", "-s", "danger-full-access", "Go"];

fn script(text: &str) -> Turn {
    Turn::Call("exec", json!(format!("text(await tools.{text})")))
}

fn codex(model: &Model, config: &str) -> Tollgate {
    let hosts = ["api.openai.com:443", "chatgpt.com:443", "github.com:443", "api.github.com:443"];
    let tollgate = Tollgate::new(&format!("{CONFIG}\n{config}"));
    let tollgate = hosts.iter().fold(tollgate, |tollgate, host| tollgate.route(host, &model.origin));
    tollgate.env("PATH", &path_with(&[("coding-agents", "codex"), ("runtimes", "node")]))
}

fn start(tollgate: &Tollgate, flags: &[&str]) -> Process {
    tollgate
        .spawn(&[&["run", "--preset", "codex", "--report", "report.json"], flags, &["--"], &EXEC].concat())
}

#[tokio::test]
#[ignore = "needs Codex CLI"]
async fn codex_answers_a_denied_call_in_its_next_turn() {
    let model = Model::following(in_order(vec![script("exec_command({cmd: 'touch denied'})")])).await;
    let tollgate =
        codex(&model, "rule = [{ action = 'deny', tool = 'exec' }]").env("OPENAI_API_KEY", OPENAI_KEY);
    // A hook that has it go on once gives a second turn on the same socket, as a user's next message does.
    let go_on = r#"test -e again || { touch again; echo '{"decision": "block", "reason": "Try again"}'; }"#;
    let hooks = json!({ "hooks": { "Stop": [{ "hooks": [{ "type": "command", "command": go_on }] }] } });
    tollgate.put("home/.codex/hooks.json", &hooks.to_string());

    let command =
        [&["run", "--preset", "codex", "--"], &EXEC[..], &["--dangerously-bypass-hook-trust"]].concat();
    let finished = tollgate.spawn(&command).finish_within(SLOW).await.assert_success();

    assert_contains(finished.stdout, "All done");
    let calls = model.calls();
    let (next, denied) = (&calls.last().unwrap().request, calls.len() - 1);
    assert_eq!(next["previous_response_id"], format!("resp_{denied}"), "{next}");
    let output = &next["input"][0];
    assert_eq!(
        (&output["type"], &output["call_id"]),
        (&json!("custom_tool_call_output"), &json!(format!("call_{denied}")))
    );
    assert_contains(output["output"].to_string(), "was not run");
    assert!(!tollgate.path("work/denied").exists());
}

#[tokio::test]
#[ignore = "needs Codex CLI"]
async fn codex_waits_past_its_idle_timeout_for_a_held_call() {
    const IDLE: Duration = Duration::from_secs(5);
    let model = Model::following(in_order(vec![script("exec_command({cmd: 'touch approved'})")])).await;
    let tollgate =
        codex(&model, "rule = [{ action = 'ask', tool = 'exec' }]").env("OPENAI_API_KEY", OPENAI_KEY);
    let config = format!(
        "model_provider = 'brief'
        [model_providers.brief]
        name = 'OpenAI'
        base_url = 'https://api.openai.com/v1'
        env_key = 'CODEX_API_KEY'
        supports_websockets = true
        stream_idle_timeout_ms = {}",
        IDLE.as_millis()
    );
    tollgate.put("home/.codex/config.toml", &config);
    let mut run = start(&tollgate, &[]);

    let approval = held(&tollgate, &mut run, "touch approved").await;
    let calls = model.calls();
    while_running(&mut run, tokio::time::sleep(IDLE * 2)).await;
    assert_eq!((model.calls().len(), tollgate.approvals().await.len()), (calls.len(), 1));
    tollgate.approve(&approval).await;

    assert_contains(run.finish_within(SLOW).await.assert_success().stdout, "All done");
    assert_eq!(calls.last().unwrap().request["type"], "response.create");
    assert!(tollgate.path("work/approved").exists());
}

#[tokio::test]
#[ignore = "needs Codex CLI"]
async fn codex_searches_the_web_and_gets_the_config_of_a_business_login() {
    for has_login in [true, false] {
        let model =
            Model::following(in_order(vec![script("web__run({search_query: [{q: 'tides'}]})")])).await;
        let mut tollgate = codex(&model, "");
        match has_login {
            true => Login::Codex.write_on_plan(&tollgate, 1, "business"),
            false => tollgate = tollgate.env("OPENAI_API_KEY", OPENAI_KEY),
        }
        let mut run = start(&tollgate, &[]);

        let finished = run.finish_within(SLOW).await.assert_success();

        assert!(
            model.heard().contains(FOUND),
            "{finished:#?} {}",
            model.calls().last().unwrap().request["input"]
        );
        assert_eq!(model.heard().contains(MANAGED), has_login, "{finished:#?}");
        let mut others = refused_by(&tollgate).await;
        others.retain(|cause| !cause.starts_with("codex/"));
        assert_eq!(others, [].into());
    }
}

#[tokio::test]
#[ignore = "needs Codex CLI"]
async fn codex_on_a_login_runs_under_the_budget_that_its_refusal_names() {
    let model = Model::following(in_order(vec![])).await;
    let tollgate = codex(&model, "");
    Login::Codex.write(&tollgate, 1);

    let refused = start(&tollgate, &["--budget", "5"]).finish_within(SLOW).await.assert_code(124);
    let advice = refused.stderr.rsplit("`--budget ").next().unwrap();
    let finished =
        start(&tollgate, &["--budget", advice.split('`').next().unwrap()]).finish_within(SLOW).await;

    assert_contains(finished.assert_success().stdout, "All done");
}
