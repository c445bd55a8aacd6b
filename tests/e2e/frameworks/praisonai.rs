//! PraisonAI with its own file and shell tools, and its own approvals switched off.

use super::*;

async fn start(model: &Model, llm: &str, budget: &str) -> (Tollgate, Process) {
    // Given a 404, litellm falls back on its own table of models.
    let downloads = Origin::new(Transport::Tls, async |_| respond(404, &[], full(""))).await;
    let tollgate = project(model)
        .route("raw.githubusercontent.com:443", &downloads)
        .env("PRAISONAI_TOOL_SAFETY", "off")
        .env("PRAISONAI_AUTO_APPROVE", "true")
        .env("MODEL", llm);
    start_framework(tollgate, "praisonai", budget)
}

#[tokio::test]
#[ignore = "needs PraisonAI"]
async fn a_task_finishes_without_the_key() {
    let read = Turn::Call("read_file", json!({ "filepath": "notes.txt" }));
    let model = Model::following(in_order(vec![read])).await;
    let (tollgate, mut run) = start(&model, "gpt-4o-mini", "1").await;

    assert_contains(run.finish_within(SLOW).await.assert_success().stdout, "All done");

    assert_contains(model.heard(), NOTE);
    assert_eq!(refused_by(&tollgate).await, [].into());
    assert_key_was_kept(&tollgate, &model);
}

#[tokio::test]
#[ignore = "needs PraisonAI"]
async fn a_denied_shell_call_never_runs_however_its_name_is_spelt() {
    let shell = |name, command| Turn::Call(name, json!({ "command": command }));
    let turns = vec![shell("Execute-Command", "touch approved"), shell("execute_command", "touch denied")];
    let model = Model::following(in_order(turns)).await;
    let (tollgate, mut run) = start(&model, "gpt-4o-mini", "1").await;

    let finished = approve_one_command_and_deny_the_next(&tollgate, &mut run).await;

    assert_contains(finished.stdout, "was not run");
}

#[tokio::test]
#[ignore = "needs PraisonAI"]
async fn a_shell_call_written_as_text_is_held_too() {
    let shell = |command| {
        let call = json!({ "name": "execute_command", "arguments": { "command": command } });
        say(format!("<tool_call>{call}</tool_call>"))
    };
    let model = Model::following(in_order(vec![shell("touch approved"), shell("touch denied")])).await;
    let (tollgate, mut run) = start(&model, "anthropic/claude-haiku-4-5", "1").await;

    approve_one_command_and_deny_the_next(&tollgate, &mut run).await;
}

#[tokio::test]
#[ignore = "needs PraisonAI"]
async fn a_runaway_loop_stops_at_the_budget() {
    // PraisonAI notices a call that repeats, so each is different.
    let read = |number| Turn::Call("read_file", json!({ "filepath": format!("notes-{number}.txt") }));
    let model = Model::following(in_order((0..1000).map(read).collect())).await;
    let (tollgate, mut run) = start(&model, "gpt-4o-mini", "0.002").await;

    run.finish_within(SLOW).await.assert_code(124);

    assert_stopped_at_the_budget(&tollgate, &model, (0.15, 0.6));
}
