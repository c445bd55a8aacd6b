//! When the worst case does not fit: wait, count, lower, and only then refuse or ask.

use serde_json::json;

use super::*;

fn asking_for(tokens: u64) -> Value {
    with(Api::Chat.request(false), json!({ "max_completion_tokens": tokens }))
}

/// Waits until `count` calls are in the queue, which no command shows.
pub async fn until_queued(gate: &Gateway, count: i64) {
    until("calls to queue", || gate.rows_in("spend_queue") == count).await;
}

#[tokio::test]
async fn calls_wait_for_those_in_flight_and_go_in_order_of_arrival() {
    let (switch, released) = watch::channel(false);
    let origin = Origin::new(Transport::Tls, move |_| {
        let mut released = released.clone();
        async move {
            released.wait_for(|released| *released).await.ok();
            json_reply(&json!({ "usage": { "prompt_tokens": 10, "completion_tokens": 1 } }))
        }
    })
    .await;
    let gate = start("limits.budget_usd = 0.25", &origin).await;
    let send = |tokens| gate.agent.spawn(Api::Chat.call(&gate.agent, &asking_for(tokens)));
    let first = send(150);
    until("the first call", || origin.requests().len() == 1).await;
    let large = send(200);
    until_queued(&gate, 1).await;
    // This one would fit now, but must not overtake.
    let small = send(60);
    until_queued(&gate, 2).await;

    switch.send_replace(true);

    for call in [first, large, small] {
        call.await.unwrap().assert_ok();
    }
    assert_eq!(origin.requests().iter().map(chat_limit).collect::<Vec<_>>(), [150, 200, 60]);
}

#[tokio::test]
async fn the_input_is_counted_before_the_limit_is_lowered() {
    let (origin, switch) = held_provider().await;
    switch.send_replace(true);
    let gate = start("limits.budget_usd = 0.1", &origin).await;
    let content = "word ".repeat(100_000);
    let messages = json!([{ "role": "user", "content": content }]);
    let claude = json!({ "model": "claude-sonnet-4-5", "max_tokens": 1000, "messages": messages });
    let gpt = json!({ "model": "gpt-5", "max_output_tokens": 1000, "previous_response_id": "resp_0", "input": "Go on" });

    for (api, request) in [(Api::Messages, &claude), (Api::Responses, &gpt)] {
        gate.agent.send(api.call(&gate.agent, request)).await.assert_ok();
        assert_eq!(origin.model_calls().last().unwrap().json(), *request);
    }

    let targets =
        ["/v1/messages/count_tokens", "/v1/messages", "/v1/responses/input_tokens", "/v1/responses"];
    assert_eq!(origin.targets(), targets);
    assert_eq!(origin.requests()[0].header("x-api-key"), Some(ANTHROPIC_KEY));
    assert_eq!(origin.requests()[2].json()["previous_response_id"], "resp_0");
}

#[tokio::test]
async fn lowered_calls_leave_room_for_each_other() {
    let (origin, switch) = held_provider().await;
    let gate = start("limits.budget_usd = 1", &origin).await;
    let request = with(asking_for(128_000), json!({ "model": "gpt-5" }));

    let calls: Vec<_> = (0..8).map(|_| gate.agent.spawn(Api::Chat.call(&gate.agent, &request))).collect();

    until("all to be in flight at once", || origin.requests().len() == 8).await;
    assert!(origin.requests().iter().all(|seen| (8192..128_000).contains(&chat_limit(seen))));
    switch.send_replace(true);
    for call in calls {
        call.await.unwrap().assert_ok();
    }
    assert!(usd(&gate.settled_run().await["spent_usd"]) <= 1.0);
    for record in gate.audited_requests(8).await {
        assert!(has_flag(&record, "lowered") && record["output_limit"].is_u64(), "{record}");
    }
}

#[tokio::test]
async fn a_call_that_fits_alone_does_not_hold_up_the_next_ones() {
    let (origin, switch) = held_provider().await;
    let gate = start("", &origin).await;
    // With no limit, each could cost a quarter of the budget.
    let request =
        json!({ "model": "gpt-5", "messages": [{ "role": "user", "content": "word ".repeat(20_000) }] });

    let calls = [(); 8].map(|()| gate.agent.spawn(Api::Chat.call(&gate.agent, &request)));

    until("all to be in flight at once", || origin.requests().len() == 8).await;
    assert!(origin.requests()[1..].iter().any(|seen| seen.json()["max_completion_tokens"].is_u64()));
    switch.send_replace(true);
    for call in calls {
        call.await.unwrap().assert_ok();
    }
}

#[tokio::test]
async fn a_call_waits_rather_than_take_a_limit_that_would_cut_an_ordinary_reply() {
    let (origin, switch) = held_provider().await;
    let gate = start("limits.budget_usd = 0.3", &origin).await;
    let send = |tokens| {
        let request = with(asking_for(tokens), json!({ "model": "gpt-5" }));
        gate.agent.spawn(Api::Chat.call(&gate.agent, &request))
    };
    let first = send(25_000);
    until("the first call", || origin.requests().len() == 1).await;

    let second = send(128_000);

    until_queued(&gate, 1).await;
    assert_eq!(origin.requests().len(), 1);
    switch.send_replace(true);
    for call in [first, second] {
        call.await.unwrap().assert_ok();
    }
}

#[tokio::test]
async fn a_limit_is_never_lowered_into_the_thinking_budget() {
    let origin = provider().await;
    let gate = start("limits.budget_usd = 0.2", &origin).await;
    let thinking = |budget: u64| {
        let thinking = json!({ "type": "enabled", "budget_tokens": budget });
        let changes = json!({ "model": "claude-sonnet-4-5", "max_tokens": 64_000, "thinking": thinking });
        Api::Messages.call(&gate.agent, &with(Api::Messages.request(false), changes))
    };

    gate.agent.send(thinking(20_000)).await.assert_refused(402, "budget_exhausted");
    gate.agent.send(thinking(10_000)).await.assert_ok();

    let limit = origin.model_calls()[0].json()["max_tokens"].as_u64().unwrap();
    assert!((10_256..13_334).contains(&limit), "{limit}");
}

#[tokio::test]
async fn the_summary_says_that_a_reply_was_cut_by_a_lowered_limit() {
    let origin = Origin::new(Transport::Plain, async |seen: Seen| {
        let usage = json!({ "prompt_tokens": 10, "completion_tokens": 200 });
        json_reply(&json!({ "choices": [{ "finish_reason": seen.json()["user"] }], "usage": usage }))
    })
    .await;
    let config = format!("meter = [{{ host = 'api.test', api = 'openai' }}]\n{TEST_PRICE}\n{ALLOW_API}");
    let tollgate = Tollgate::new(&config).route("api.test:80", &origin);
    let script = [(9000, "length"), (9000, "stop"), (200, "length")].map(|(tokens, ending)| {
        let request = with(asking_for(tokens), json!({ "user": ending }));
        format!("request POST http://api.test/v1/chat/completions '{request}'")
    });

    let finished = tollgate.run(&["--budget", "2"], &script.join("\n")).finish().await.assert_success();

    assert_contains(&finished.stderr, "2 calls had the output limit lowered");
    assert_contains(&finished.stderr, "1 call had the reply cut");
}

const ASK: &str = "limits = { budget_usd = 0.11, at_budget = 'ask' }\napprovals.unattended = 'wait'";

#[tokio::test]
async fn a_person_can_top_up_the_budget_or_decline() {
    let origin = provider().await;
    let gate = start(ASK, &origin).await;
    gate.agent.send(Api::Chat.hello(&gate.agent)).await.assert_ok();

    let held = gate.agent.spawn(Api::Chat.hello(&gate.agent));
    let id = gate.pending_approval().await;
    assert_contains(gate.approvals().await[0]["summary"].as_str().unwrap(), "Raise the budget");
    assert_eq!(origin.model_calls().len(), 1);
    gate.approve(&id).await;
    held.await.unwrap().assert_ok();

    let held = gate.agent.spawn(Api::Chat.hello(&gate.agent));
    gate.cli(&["approvals", "deny", &gate.pending_approval().await]).await.assert_success();
    held.await.unwrap().assert_refused(402, "budget_exhausted");

    let run = gate.settled_run().await;
    assert_usd(&run["budget_usd"], 0.22);
    assert_usd(&run["spent_usd"], 2.0 * CALL_USD);
}

#[tokio::test]
async fn one_top_up_serves_all_the_calls_that_it_pays_for() {
    let origin = provider().await;
    let gate = start(&ASK.replace("0.11", "0.31"), &origin).await;

    let calls: Vec<_> = (0..6).map(|_| gate.agent.spawn(Api::Chat.hello(&gate.agent))).collect();
    gate.approve(&gate.pending_approval().await).await;

    for call in calls {
        call.await.unwrap().assert_ok();
    }
    assert_usd(&gate.settled_run().await["budget_usd"], 0.62);
    assert!(gate.approvals().await.is_empty());
}

fn searching(agent: &Agent) -> Call {
    Api::Responses
        .call(agent, &with(Api::Responses.request(false), json!({ "tools": [{ "type": "web_search" }] })))
}

const ALLOW_SEARCH: &str = "{ action = 'allow', tool = '*' }";

#[tokio::test]
async fn a_call_with_no_bound_needs_an_approval_that_says_so() {
    let origin = provider().await;
    let gate = start(&format!("approvals.unattended = 'wait'\nrule = [{ALLOW_SEARCH}]"), &origin).await;

    let held = gate.agent.spawn(searching(&gate.agent));

    let id = gate.pending_approval().await;
    assert_contains(gate.cli(&["approvals", "show", &id]).await.stdout, "no upper bound");
    assert!(origin.requests().is_empty());
    gate.approve(&id).await;
    held.await.unwrap().assert_ok();
    assert_eq!(gate.settled_run().await["flagged"]["unbounded"], 1);
}

#[tokio::test]
async fn or_a_rule_that_says_what_to_set_aside() {
    let (origin, switch) = held_provider().await;
    let rule = "{ action = 'allow', host = 'api.openai.com', path = '/v1/responses', reserve_usd = 0.5 }";
    let gate = start(&format!("limits.budget_usd = 0.55\nrule = [{ALLOW_SEARCH}, {rule}]"), &origin).await;

    let call = gate.agent.spawn(searching(&gate.agent));

    until("the call", || origin.requests().len() == 1).await;
    assert_usd(&gate.show_run().await["reserved_usd"], 0.5);
    switch.send_replace(true);
    call.await.unwrap().assert_ok();
    assert_usd(&gate.settled_run().await["spent_usd"], CALL_USD);
    assert!(has_flag(&gate.audited_requests(1).await[0], "unbounded"));
    gate.agent.send(searching(&gate.agent)).await.assert_refused(402, "budget_exhausted");
    gate.audited_requests(2).await;
    assert_eq!(gate.show_run().await["flagged"]["unbounded"], 1);
}

#[tokio::test]
async fn an_approved_call_with_no_bound_is_lowered_to_fit_a_small_budget() {
    let origin = provider().await;
    let gate = start(&format!("limits.budget_usd = 0.2\nrule = [{ALLOW_SEARCH}]"), &origin).await;
    let request = json!({ "model": "gpt-5", "input": "Hi", "tools": [{ "type": "web_search" }] });
    let held = gate.agent.spawn(Api::Responses.call(&gate.agent, &request));

    gate.approve(&gate.pending_approval().await).await;

    held.await.unwrap().assert_ok();
    let limit = origin.only_request().json()["max_output_tokens"].as_u64().unwrap();
    assert!((4096..20_000).contains(&limit), "{limit}");
}

#[tokio::test]
async fn an_image_on_chat_is_bounded_by_itself_and_other_media_by_the_window() {
    let gate = start("", &provider().await).await;
    let showing = |part: Value| {
        let changes = json!({ "model": "gpt-5.5", "messages": [{ "role": "user", "content": [part] }] });
        Api::Chat.call(&gate.agent, &with(Api::Chat.request(false), changes))
    };
    let source = json!({ "url": format!("data:image/png;base64,{}", "A".repeat(2_000_000)) });
    let image = json!({ "type": "image_url", "image_url": source });

    gate.agent.send(showing(image.clone())).await.assert_ok();

    // 36,000 tokens at $5 a million, and a little text.
    let reserved = usd(&gate.audited_requests(1).await[0]["reserved_usd"]);
    assert!((0.18..0.2).contains(&reserved), "{reserved}");
    let file = json!({ "file": { "file_id": "file-1" } });
    for part in [with(file.clone(), json!({ "type": "file" })), with(image, file)] {
        gate.agent.send(showing(part)).await.assert_refused(402, "budget_exhausted");
    }
}

#[tokio::test]
async fn setting_nothing_aside_does_not_outlast_the_budget() {
    let rule = "{ action = 'allow', host = 'api.openai.com', reserve_usd = 0 }";
    let gate =
        start(&format!("limits.budget_usd = 0.05\nrule = [{ALLOW_SEARCH}, {rule}]"), &provider().await).await;

    gate.agent.send(searching(&gate.agent)).await.assert_ok();

    gate.agent.send(searching(&gate.agent)).await.assert_refused(402, "budget_exhausted");
}
