//! Tool calls in a model's reply, and tools that the provider runs.

mod holding;
mod provider;
pub mod replies;
mod sdks;
mod socket;
mod stored;

use serde_json::{Value, json};

use self::replies::{call_tools, reply_to};
use crate::support::*;

/// `ls` has no rule, and so is allowed.
const RULES: &str = "rule = [
    { name = 'no-rm', action = 'deny', tool = 'rm' },
    { name = 'ask-first', action = 'ask', tool = ['deploy', 'mail'] },
]";

async fn start(config: &str) -> (Gateway, Origin) {
    let origin = Origin::new(Transport::Tls, call_tools).await;
    (Tollgate::with_providers(config, &origin).start().await, origin)
}

fn asking_for(calls: &str, api: Api, stream: bool, gate: &Gateway) -> Call {
    api.call(&gate.agent, &api.request(stream)).header("x-calls", calls)
}

fn every_api() -> impl Iterator<Item = (Api, bool)> {
    ALL_APIS.into_iter().flat_map(|api| [(api, false), (api, true)])
}

fn calls(reply: &Reply, name: &str) -> bool {
    reply.text().replace(": ", ":").contains(&format!(r#""name":"{name}""#))
}

#[tokio::test]
async fn a_denied_call_becomes_text_and_is_billed_and_recorded() {
    let (gate, origin) = start(RULES).await;
    for (api, stream) in every_api() {
        let allowed = gate.agent.send(asking_for("ls", api, stream, &gate)).await;
        assert_eq!(allowed.body, reply_to(origin.requests().last().unwrap()).1, "{api:?}");

        let reply = gate.agent.send(asking_for("rm,ls", api, stream, &gate)).await;
        assert!(calls(reply.assert_ok(), "ls") && !calls(&reply, "rm"), "{}", reply.text());
        assert_contains(reply.text(), "was not run");
        assert_contains(reply.text(), "no-rm");
    }
    let run = gate.settled_run().await;
    assert_usd(&run["spent_usd"], 12.0 * CALL_USD);
    assert_eq!(run["refusals"]["policy_denied"], 6);
}

#[tokio::test]
async fn a_name_in_another_letter_case_gets_past_no_rule_and_is_allowed_by_none() {
    let (mut gate, _origin) = start(RULES).await;
    let is_denied = async |gate: &Gateway, name| {
        let reply = gate.agent.send(asking_for(name, Api::Chat, false, gate)).await;
        !calls(reply.assert_ok(), name) && reply.text().contains("was not run")
    };
    assert!(is_denied(&gate, "RM").await);

    let rules = "rule = [{ action = 'allow', tool = 'ls' }, { action = 'deny', tool = '*' }]";
    gate.reconfigure(&format!("policy.presets = ['openai']\n{TEST_PRICE}\n{rules}")).await;
    assert!(is_denied(&gate, "LS").await && !is_denied(&gate, "ls").await);
}

#[tokio::test]
async fn a_member_of_a_toolset_goes_by_its_toolset_its_own_name_and_both() {
    let (gate, _origin) = start(
        "rule = [
            { action = 'allow', tool = ['computer.screenshot', 'read_*'] },
            { name = 'desk', action = 'deny', tool = ['computer', 'read_write'] },
            { action = 'deny', tool = 'javascript_exec' },
            { action = 'ask', tool = 'browser' },
        ]",
    )
    .await;
    for (api, stream) in
        [Api::Messages, Api::Responses].into_iter().flat_map(|api| [(api, false), (api, true)])
    {
        let asked =
            "computer/left_click,computer/screenshot,browser/javascript_exec,read_write/erase,navigate";
        let reply = gate.agent.send(asking_for(asked, api, stream, &gate)).await;
        let passed = ["left_click", "screenshot", "javascript_exec", "erase", "navigate"]
            .map(|name| calls(reply.assert_ok(), name));
        assert_eq!(passed, [false, true, false, false, true], "{}", reply.text());
        assert_contains(reply.text(), "computer.left_click");
    }

    let held = gate.agent.spawn(asking_for("browser/navigate", Api::Messages, false, &gate));
    let id = gate.pending_approval().await;
    assert_contains(gate.json(&["approvals", "show", &id]).await.to_string(), "browser.navigate");
    gate.approve(&id).await;
    assert!(calls(&patiently("the reply", held).await.unwrap(), "navigate"));

    let replayed = gate.json(&["replay", &gate.run]).await;
    assert_eq!((&replayed["changed"], &replayed["unjudged"]), (&json!([]), &json!([])));
    let explain =
        ["explain", "POST", "api.anthropic.com/v1/messages", "--tool", "key", "--toolset", "computer"];
    assert_eq!(gate.json(&explain).await["rule"], "desk");
}

#[tokio::test]
async fn a_compressed_reply_is_judged() {
    let origin = Origin::new(Transport::Tls, async |seen: Seen| {
        let (content_type, body) = reply_to(&seen);
        respond(200, &[("content-type", content_type), ("content-encoding", "gzip")], full(gzip(&body)))
    })
    .await;
    let gate = Tollgate::with_providers(RULES, &origin).start().await;
    for (api, stream) in every_api() {
        let reply =
            gate.agent.send(asking_for("rm,ls", api, stream, &gate).header("accept-encoding", "gzip")).await;
        assert!(calls(reply.assert_ok(), "ls") && !calls(&reply, "rm"), "{}", reply.text());
    }
}

#[tokio::test]
async fn a_stored_response_is_judged_when_it_is_fetched_again() {
    let (gate, _origin) = start(RULES).await;
    let fetch = get("https://api.openai.com/v1/responses/resp_1").bearer(&gate.agent.env["OPENAI_API_KEY"]);
    let reply = gate.agent.send(fetch.header("x-calls", "rm,ls")).await;
    assert!(calls(reply.assert_ok(), "ls") && !calls(&reply, "rm"), "{}", reply.text());
}

#[tokio::test]
async fn a_reply_that_cannot_be_judged_is_withheld_only_if_a_rule_could_apply() {
    let origin = Origin::new(Transport::Tls, async |seen: Seen| {
        let (content_type, body) = reply_to(&seen);
        let cut = String::from_utf8(body).unwrap().split_once(r#"\"n\""#).unwrap().0.to_owned();
        respond(200, &[("content-type", content_type)], full(cut))
    })
    .await;
    let mut gate = Tollgate::with_providers("", &origin).start().await;
    assert!(calls(gate.agent.send(asking_for("rm", Api::Chat, false, &gate)).await.assert_ok(), "rm"));

    gate.reconfigure(&format!("policy.presets = ['openai']\n{TEST_PRICE}\n{RULES}")).await;
    let plain = gate.agent.send(asking_for("rm", Api::Chat, false, &gate)).await;
    assert_contains(plain.assert_refused(502, "upstream_failed").message(), "cannot be judged");
    let mut body = gate.agent.stream(Http::One, asking_for("rm", Api::Chat, true, &gate)).await.into_body();
    let seen = read_until(&mut body, "cannot be judged").await;
    assert!(seen.contains("Sure.") && !seen.contains("tool_calls"), "{seen}");
    assert!(drain(body).await.is_err());
}

#[tokio::test]
async fn a_declared_block_in_the_text_is_a_tool_call() {
    let origin = Origin::new(Transport::Tls, async |_| {
        let message = json!({ "content": "First\n```sh\nls\n```\nthen\n```sh\nrm -r /\n```" });
        ok(json!({ "choices": [{ "message": message }] }).to_string())
    })
    .await;
    let config = r#"reply_tool = [{ name = 'shell', fence = 'sh' }]
        rule = [{ action = 'deny', tool = 'shell', when = 'args.text != "ls"' }]"#;
    let gate = Tollgate::with_providers(config, &origin).start().await;
    let reply = gate.agent.send(Api::Chat.hello(&gate.agent)).await.json();
    let text = reply["choices"][0]["message"]["content"].as_str().unwrap();
    assert!(text.starts_with("First\n```sh\nls\n```\nthen\n[Tollgate:") && !text.contains("rm -r"), "{text}");
}

async fn read_until(body: &mut hyper::body::Incoming, wanted: &str) -> String {
    let mut seen = String::new();
    while !seen.contains(wanted) {
        let frame = patiently(wanted, http_body_util::BodyExt::frame(body)).await;
        let data = frame.unwrap_or_else(|| panic!("no {wanted:?} in {seen}")).unwrap().into_data().unwrap();
        seen += std::str::from_utf8(&data).unwrap();
    }
    seen
}

#[tokio::test]
async fn an_observed_run_gets_every_call_and_each_can_be_replayed() {
    let (gate, _origin) = start(&format!("policy.allow_observe = true\n{RULES}")).await;
    let (run, agent) = gate.create_run(&gate.server, &["--observe"]).await;

    let reply = agent.send(Api::Chat.hello(&agent).header("x-calls", "rm,deploy,ls")).await;

    assert!(["rm", "deploy", "ls"].iter().all(|name| calls(reply.assert_ok(), name)), "{}", reply.text());
    gate.audited_requests(1).await;
    assert_eq!(gate.json(&["runs", "show", &run]).await["flagged"]["observed"], 2);
    let other = gate.path("other.toml");
    let policy = "policy.presets = 'openai'\nrule = [{ action = 'ask', tool = '*', path = '/v1/chat/*' }]";
    std::fs::write(&other, policy).unwrap();
    let replayed = gate.json(&["replay", &run, "--config", other.to_str().unwrap()]).await;
    let changes = replayed["changed"].as_array().unwrap().iter();
    assert_eq!(
        Value::from_iter(changes.map(|change| json!([change["action"], change["was"], change["verdict"]]))),
        json!([
            ["the tool rm on api.openai.com", "deny", "ask"],
            ["the tool ls on api.openai.com", "allow", "ask"]
        ])
    );
}
