//! One of the tasks that AgentVerse ships, from recruiting to evaluation, with a stand-in for its tool server.

use super::*;

/// The executors take `turns` and then submit. Each other role says what its parser wants.
async fn team(turns: Vec<Turn>) -> Model {
    let submit = Turn::Call("submit_task", json!({ "status": "success", "conclusion": "All done" }));
    let executor = in_order([turns, vec![submit]].concat());
    Model::following(move |request| {
        let asks = |part| request["messages"].to_string().contains(part);
        if request["functions"].is_array() {
            executor(request)
        } else if asks("Status: (0 or 1") {
            say("Status: 1\nSpeak: All done")
        } else if asks("What experts will you recruit") {
            say("1. Alice - a reader\n2. Bob - a writer\n3. Carol - a critic")
        } else if asks("latest sub-task") {
            say("1. Alice - read the notes")
        } else {
            say("Alice reads the notes. [END]")
        }
    })
    .await
}

async fn start(model: &Model, budget: &str) -> (Tollgate, Process, Origin) {
    let server = Origin::new(Transport::Plain, async |_| ok(NOTE)).await;
    let (tollgate, run) =
        start_framework(project(model).route("127.0.0.1:8080", &server), "agentverse", budget);
    (tollgate, run, server)
}

fn executed(server: &Origin) -> Vec<Value> {
    let calls = server.requests().into_iter().filter(|seen| seen.target == "/execute_tool");
    calls.map(|seen| seen.json()["arguments"].clone()).collect()
}

fn search() -> Turn {
    Turn::Call("bing_search", json!({ "query": "launch" }))
}

#[tokio::test]
#[ignore = "needs AgentVerse"]
async fn a_task_finishes_without_the_key() {
    let model = team(vec![search()]).await;
    let (tollgate, mut run, _) = start(&model, "5").await;

    assert_contains(run.finish_within(SLOW).await.assert_success().stdout, "All done");

    assert_contains(model.heard(), NOTE);
    assert_eq!(refused_by(&tollgate).await, [].into());
    assert_key_was_kept(&tollgate, &model);
}

#[tokio::test]
#[ignore = "needs AgentVerse"]
async fn a_denied_shell_call_never_reaches_the_tool_server() {
    let shell = |command| Turn::Call("run_interpreter", json!({ "command": command }));
    let model = team(vec![shell("touch approved"), shell("touch denied")]).await;
    let (tollgate, mut run, server) = start(&model, "5").await;

    let first = held(&tollgate, &mut run, "touch approved").await;
    assert!(executed(&server).is_empty());
    tollgate.approve(&first).await;
    let second = held(&tollgate, &mut run, "touch denied").await;
    tollgate.cli(&["approvals", "deny", &second]).await.assert_success();
    run.finish_within(SLOW).await.assert_success();

    assert_eq!(executed(&server), [json!({ "command": "touch approved" })]);
    assert_contains(model.heard(), "approval_denied");
}

#[tokio::test]
#[ignore = "needs AgentVerse"]
async fn a_runaway_discussion_stops_spending_at_the_budget() {
    // Nobody ever says [END].
    let model =
        Model::following(|_| say("1. Alice - a reader\n2. Bob - a writer\n3. Carol - a critic")).await;
    let (tollgate, mut run, _) = start(&model, "1").await;

    // AgentVerse retries a refused call for hours, so it is Tollgate that ends it.
    let finished = run.finish_within(Duration::from_secs(600)).await.assert_code(124);
    assert_contains(finished.stderr, "the agent keeps trying, so the run is stopped");

    assert_stopped_at_the_budget(&tollgate, &model, (30.0, 60.0));
}
