//! The official SDKs read rewritten and held replies.

use std::time::Duration;

use super::*;

const HOSTS: [&str; 4] = [
    "api.openai.com",
    "api.anthropic.com",
    "generativelanguage.googleapis.com",
    "bedrock-runtime.us-east-1.amazonaws.com",
];
/// Six APIs, plain and streamed.
const WAYS: usize = 12;

#[tokio::test]
#[ignore = "needs Python and the openai, anthropic, google-genai and botocore SDKs"]
async fn the_official_sdks_accept_rewritten_and_held_replies() {
    let origin = Origin::new(Transport::Tls, call_tools).await;
    let rules = RULES.replace("[\n", &format!("[{{ action = 'allow', host = {HOSTS:?} }},\n"));
    let config = format!("approvals.unattended = 'wait'\nlimits.budget_usd = 100\n{TEST_PRICE}\n{rules}");
    let route = |tollgate: Tollgate, host: &&str| tollgate.route(&format!("{host}:443"), &origin);
    let tollgate = HOSTS.iter().fold(Tollgate::new(&config), route);

    let mut run = tollgate.run_client(&[], &tool("model-sdks", "python"), "tool_call_agent.py");
    for api in ["chat", "messages", "interactions", "converse"] {
        run.stderr.wait_for_start(&format!("agent: {api}-True was rewritten")).await;
    }
    let all_held = async || Some(tollgate.approvals().await).filter(|held| held.len() == WAYS + 1);
    let held = eventually("every call to be held", all_held).await;
    // Long enough for a keep-alive on each stream, and for the impatient client to resend.
    tokio::time::sleep(Duration::from_secs(4)).await;
    for approval in held {
        tollgate.approve(approval["id"].as_str().unwrap()).await;
    }
    let results = run.finish().await.assert_code(0).json();

    let results = results.as_array().unwrap();
    assert_eq!((results.len(), origin.model_calls().len()), (3 * WAYS + 1, 3 * WAYS + 1));
    for result in results {
        let (kept, is_denied) = match result["asked"].as_str().unwrap() {
            "rm" => (json!([]), true),
            "rm,ls" => (json!([["ls", { "n": result["n"] }]]), true),
            _ => (json!([["deploy", { "n": result["n"] }]]), false),
        };
        let text = result["text"].as_str().unwrap();
        assert!(text.starts_with("Sure.") && text.contains("no-rm") == is_denied, "{result}");
        assert_eq!(result["calls"], kept, "{result}");
        let stopped_for_a_tool =
            ["tool_calls", "tool_use", "requires_action"].map(Value::from).contains(&result["end"]);
        assert!(result["end"].is_null() || stopped_for_a_tool == (kept != json!([])), "{result}");
    }
}
