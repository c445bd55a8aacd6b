//! All four controls at once, around the official Python SDKs and replies that the providers really sent.

use std::sync::Arc;

use serde_json::{Value, json};

use crate::support::*;

/// One plain and one streamed call to each API.
const RECORDED: [&str; 6] = [
    "test_openai/test_extra_headers#0",
    "test_dbos/test_dbos_agent_run_stream#0",
    "test_openai_responses/test_openai_responses_system_prompt#0",
    "test_openai/test_openai_instructions_with_responses_logprobs_streaming#0",
    "test_cache_prefix_stability/test_anthropic_thinking_agui_0_1_10_drops_prefix#0",
    "test_anthropic/test_anthropic_model_thinking_part_stream#0",
];

const BUDGET_USD: f64 = 0.25;

/// Answers with the recording that the `x-recording` header names.
async fn replaying(recordings: Vec<Recording>) -> Origin {
    let recordings = Arc::new(recordings);
    Origin::new(Transport::Tls, move |seen| {
        if seen.is_token_count() {
            return std::future::ready(respond(404, &[], full("")));
        }
        let found =
            recordings.iter().find(|recording| seen.header("x-recording") == Some(&recording.id)).unwrap();
        std::future::ready(respond(200, &[("content-type", &found.content_type)], full(found.reply.clone())))
    })
    .await
}

#[tokio::test]
#[ignore = "needs Python, the openai and anthropic SDKs, and ../shared/recordings"]
async fn the_official_sdks_run_unmodified_under_all_four_controls() {
    let all = recordings();
    let calls = RECORDED.map(|id| all.iter().find(|recording| recording.id == id).unwrap().clone());
    let provider = replaying(calls.to_vec()).await;
    let (api, closed) = (Origin::ok().await, Origin::ok_over(Transport::Plain).await);
    // No preset is named: the keys in the environment choose them.
    let tollgate = Tollgate::new(&format!("policy.default = 'deny'\n{ASK_TO_DELETE}"))
        .route("api.openai.com:443", &provider)
        .route("api.anthropic.com:443", &provider)
        .route("api.test:443", &api)
        .env("OPENAI_API_KEY", OPENAI_KEY)
        .env("ANTHROPIC_API_KEY", ANTHROPIC_KEY);
    let plan = json!({
        "calls": calls.each_ref().map(|call| json!({ "id": call.id, "api": call.api, "request": call.request })),
        "closed_url": format!("http://{}/", closed.address),
    });
    std::fs::write(tollgate.path("work/plan.json"), plan.to_string()).unwrap();

    let flags = ["--budget", &BUDGET_USD.to_string(), "--report", "report.json"];
    let mut run = tollgate.run_client(&flags, &tool("sdks", "python"), "sdk_agent.py");
    run.stderr.wait_for("agent: deleting").await;
    let approval = tollgate.pending_approval().await;
    assert!(api.requests().is_empty());
    tollgate.approve(&approval).await;
    let agent = run.finish().await.assert_code(124).json();

    for key in [OPENAI_KEY, ANTHROPIC_KEY] {
        assert_lacks(agent["environment"].to_string(), key);
    }
    let mut billed = 0.0;
    for seen in provider.model_calls() {
        let key = if seen.header("host") == Some("api.openai.com") { OPENAI_KEY } else { ANTHROPIC_KEY };
        assert_contains(seen.header("x-api-key").or(seen.header("authorization")).unwrap(), key);
        billed +=
            calls.iter().find(|call| seen.header("x-recording") == Some(&call.id)).unwrap().usd.unwrap();
    }
    let answers = agent["answers"].as_array().unwrap();
    assert_eq!(answers.len(), 6);
    for (answer, expected) in
        answers.iter().zip(["Hello", "Mexico City", "Paris", "Belo Horizonte", "391", "street"])
    {
        assert_contains(answer.as_str().unwrap(), expected);
    }

    // To an isolated agent, a port of the user's is a closed port of its own.
    assert_eq!((&agent["closed_status"], closed.connections()), (&Value::from(502), 0));
    assert_eq!((&agent["delete_status"], &*api.only_request().method), (&Value::from(200), "DELETE"));

    assert_eq!(agent["loop"]["status"], 402, "{agent}");
    assert_contains(agent["loop"]["message"].as_str().unwrap(), "budget");
    let report = tollgate.report();
    assert_eq!(report["refusals"]["budget_exhausted"], 1, "the SDK must not retry: {report}");
    assert_usd(&report["spent_usd"], billed);
    assert!((BUDGET_USD / 2.0..=BUDGET_USD).contains(&billed), "${billed}");
    tollgate.assert_audit_verifies().await;
}
