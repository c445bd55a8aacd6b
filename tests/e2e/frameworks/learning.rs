//! From no policy to a tight one: a framework is observed, and then runs under what was learned from it.

use super::*;

const FLAGS: [&str; 4] = ["--env-file", ".env", "--report", "report.json"];

/// Does the task with a model that takes these turns. Nobody is there to approve anything.
async fn task(tollgate: Tollgate, name: &str, turns: &[Turn], flags: &[&str]) -> Tollgate {
    let model = Model::following(in_order(turns.to_vec())).await;
    let tollgate = tollgate.route("api.openai.com:443", &model.origin);
    let flags = [&ISOLATED[..], &FLAGS, flags].concat();
    let mut run = tollgate.run_client(&flags, &tool(name, "python"), "framework_agent.py");
    assert_contains(run.finish_within(SLOW).await.assert_success().stdout, "All done");
    assert_contains(model.heard(), NOTE);
    assert_key_was_kept(&tollgate, &model);
    tollgate
}

/// Returns with the learned policy in force, after the second run.
async fn observe_learn_and_repeat(name: &str, turns: &[Turn], others: &Origin) -> Tollgate {
    let mut tollgate = project(&Model::following(in_order(Vec::new())).await)
        .route("raw.githubusercontent.com:443", others)
        .route("telemetry.swarms.world:443", others)
        .env("SWARMS_OTEL_EXIT_TIMEOUT", "30")
        .env("FRAMEWORK", name)
        .env("MODEL", "gpt-4o-mini");
    tollgate.configure("");
    tollgate = task(tollgate, name, turns, &["--observe"]).await;
    let observed = tollgate.report();
    assert!(observed["flagged"]["observed"].is_u64() && observed["refusals"] == json!({}), "{observed}");

    let run = observed["id"].as_str().unwrap();
    let policy = tollgate.cli(&["learn", run]).await.assert_success().stdout;
    println!("{policy}");
    // The second run's model listens on another port.
    let mut policy: toml::Table = policy.parse().unwrap();
    policy.remove("upstream");
    tollgate.configure(&policy.to_string());
    tollgate.cli(&["check"]).await.assert_success();
    assert_eq!(tollgate.json(&["replay", run]).await["unjudged"], json!([]));

    task(tollgate, name, turns, &[]).await
}

async fn not_found() -> Origin {
    Origin::new(Transport::Tls, async |_| respond(404, &[], full(""))).await
}

#[tokio::test]
#[ignore = "needs PraisonAI"]
async fn a_learned_policy_lets_the_run_repeat_and_refuses_a_new_host() {
    let turns = [Turn::Call("read_file", json!({ "filepath": "notes.txt" }))];

    let tollgate = observe_learn_and_repeat("praisonai", &turns, &not_found().await).await;

    assert_eq!(refused_by(&tollgate).await, [].into());
    let shell = ["explain", "POST", "https://api.openai.com/v1/responses", "--tool", "execute_command"];
    assert_eq!(tollgate.json(&shell).await["verdict"], "ask");

    let new_host = Origin::ok_over(Transport::Plain).await;
    let tollgate = tollgate.route("new.test:80", &new_host);
    let refused = tollgate.run(&FLAGS, "request GET http://new.test/").finish().await;
    assert_eq!((refused.stdout.trim(), new_host.connections()), ("403", 0));
    assert_eq!(tollgate.report()["refusals"], json!({"policy_denied": 1}));
}

#[tokio::test]
#[ignore = "needs Swarms"]
async fn a_framework_is_recognised_and_its_telemetry_is_not_learned() {
    let turns = swarms::planned(vec![swarms::read_notes()]);

    let tollgate = observe_learn_and_repeat("swarms", &turns, &not_found().await).await;

    assert_eq!(refused_by(&tollgate).await, ["swarms/telemetry".to_owned()].into());
}
