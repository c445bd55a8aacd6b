//! Swarms' autonomous loop, with the tools that it brings itself.

use super::*;

fn plan() -> Turn {
    let step = json!({ "step_id": "one", "description": "Do it", "priority": "high", "dependencies": [] });
    Turn::Call("create_plan", json!({ "task_description": "The task", "steps": [step] }))
}

/// A plan of one step, which consists of `calls`.
pub fn planned(calls: Vec<Turn>) -> Vec<Turn> {
    let done = Turn::Call("subtask_done", json!({ "task_id": "one", "summary": "Done", "success": true }));
    [vec![plan()], calls, vec![done]].concat()
}

async fn planning(calls: Vec<Turn>) -> Model {
    Model::following(in_order(planned(calls))).await
}

pub fn read_notes() -> Turn {
    Turn::Call("read_file", json!({ "file_path": "../../../notes.txt" }))
}

async fn start(model: &Model, budget: &str) -> (Tollgate, Process, Origin) {
    // Given a 404, litellm falls back on its own table of models.
    let others = Origin::new(Transport::Tls, async |_| respond(404, &[], full(""))).await;
    let tollgate = project(model)
        .route("raw.githubusercontent.com:443", &others)
        .route("telemetry.swarms.world:443", &others)
        // At exit it waits only a second for its telemetry to leave.
        .env("SWARMS_OTEL_EXIT_TIMEOUT", "30");
    let (tollgate, run) = start_framework(tollgate, "swarms", budget);
    (tollgate, run, others)
}

#[tokio::test]
#[ignore = "needs Swarms"]
async fn a_task_finishes_without_the_key_or_telemetry() {
    let model = planning(vec![read_notes()]).await;
    let (tollgate, mut run, others) = start(&model, "1").await;

    assert_contains(run.finish_within(SLOW).await.assert_success().stdout, "All done");

    assert_contains(model.heard(), NOTE);
    assert_eq!(refused_by(&tollgate).await, ["swarms/telemetry".to_owned()].into());
    assert_eq!(others.targets(), ["/BerriAI/litellm/main/model_prices_and_context_window.json"]);
    assert_key_was_kept(&tollgate, &model);
}

#[tokio::test]
#[ignore = "needs Swarms"]
async fn a_denied_shell_call_never_runs() {
    let shell = |command| Turn::Call("run_bash", json!({ "command": command }));
    let model = planning(vec![shell("touch approved"), shell("touch denied")]).await;
    let (tollgate, mut run, _) = start(&model, "1").await;

    approve_one_command_and_deny_the_next(&tollgate, &mut run).await;

    assert_contains(model.heard(), "was not run");
}

#[tokio::test]
#[ignore = "needs Swarms"]
async fn a_runaway_loop_stops_at_the_budget() {
    let model = planning(vec![read_notes(); 1000]).await;
    let (tollgate, mut run, _) = start(&model, "0.008").await;

    run.finish_within(SLOW).await.assert_code(124);

    assert_stopped_at_the_budget(&tollgate, &model, (0.15, 0.6));
}
