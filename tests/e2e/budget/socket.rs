//! Responses over a WebSocket. Each test plays both the agent and the provider.

use futures_util::{SinkExt, StreamExt};
use serde_json::json;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;

use super::*;

pub struct End(WebSocketStream<BufReader<Box<dyn Io>>>);

impl End {
    /// Sends an event, and returns it as `other` receives it.
    pub async fn tell(&mut self, other: &mut Self, event: Value) -> Value {
        self.send(event).await;
        other.next().await
    }

    pub async fn send(&mut self, event: Value) {
        self.0.send(Message::text(event.to_string())).await.unwrap();
    }

    /// The next event but for keep-alives.
    pub async fn next(&mut self) -> Value {
        loop {
            match self.next_of_any_kind().await {
                event if event["type"] == "keepalive" => {}
                event => return event,
            }
        }
    }

    pub async fn next_of_any_kind(&mut self) -> Value {
        serde_json::from_slice(&patiently("an event", self.0.next()).await.unwrap().unwrap().into_data())
            .unwrap()
    }
}

/// The gateway, the agent's end and the provider's end.
pub async fn connect(config: &str) -> (Gateway, End, End) {
    connect_to("wss://api.openai.com/v1/responses", config).await
}

pub async fn connect_to(url: &str, config: &str) -> (Gateway, End, End) {
    let (sender, mut accepted) = tokio::sync::mpsc::unbounded_channel();
    let origin = Origin::raw(Transport::TlsHttp1Only, move |wire| {
        let sender = sender.clone();
        async move { drop(sender.send(tokio_tungstenite::accept_async(wire.0).await.unwrap())) }
    });
    let gate = start(config, &origin.await).await;
    let wire = gate.agent.secure_tunnel("api.openai.com:443", &["http/1.1"]).await;
    let handshake = tokio_tungstenite::client_async(url, wire.0);
    let (agent, _) = patiently("the upgrade", handshake).await.unwrap();
    (gate, End(agent), End(accepted.recv().await.unwrap()))
}

pub fn create(changes: Value) -> Value {
    with(
        json!({ "type": "response.create", "model": "test-model", "input": "Hi", "max_output_tokens": 100 }),
        changes,
    )
}

pub fn created() -> Value {
    json!({ "type": "response.created", "response": { "id": "resp_1", "status": "in_progress" } })
}

fn completed() -> Value {
    let usage = json!({ "input_tokens": 10, "output_tokens": 100 });
    json!({ "type": "response.completed", "response": { "id": "resp_1", "status": "completed", "usage": usage } })
}

fn error() -> Value {
    json!({ "type": "error", "status": 400, "error": { "code": "invalid_request" } })
}

#[tokio::test]
async fn each_call_is_charged_and_the_one_that_does_not_fit_gets_an_error_event() {
    let (gate, mut agent, mut server) = connect("limits.budget_usd = 0.25").await;
    for calls in [1.0, 2.0] {
        assert_eq!(agent.tell(&mut server, create(json!({}))).await, create(json!({})));
        server.tell(&mut agent, created()).await;
        server.tell(&mut agent, completed()).await;
        assert_usd(&gate.show_run().await["spent_usd"], calls * CALL_USD);
    }

    agent.send(create(json!({}))).await;

    let refusal = agent.next().await;
    assert_eq!((&refusal["status"], &refusal["error"]["code"]), (&json!(402), &json!("budget_exhausted")));
    let small = create(json!({ "max_output_tokens": 20 }));
    assert_eq!(agent.tell(&mut server, small.clone()).await, small);
}

#[tokio::test]
async fn a_call_that_continues_one_on_its_socket_reserves_that_history_and_not_the_window() {
    // gpt-4's window is 8,192 tokens, which cost $0.25 to read.
    let (gate, mut agent, mut server) = connect("").await;
    let reserved = async || usd(&gate.show_run().await["reserved_usd"]);
    let after = |id: &str, model: &str| create(json!({ "model": model, "previous_response_id": id }));
    agent.tell(&mut server, create(json!({ "model": "gpt-4", "input": "x".repeat(2000) }))).await;
    server.tell(&mut agent, completed()).await;

    for (id, model, range) in
        [("resp_1", "gpt-4", 0.02..0.03), ("resp_0", "gpt-4", 0.25..0.26), ("resp_1", "gpt-4o", 0.32..0.33)]
    {
        agent.tell(&mut server, after(id, model)).await;
        let amount = reserved().await;
        assert!(range.contains(&amount), "{id} {model}: ${amount}");
        server.tell(&mut agent, error()).await;
    }
}

#[tokio::test]
async fn a_rejected_call_is_free_and_one_that_is_cut_off_is_estimated() {
    let (gate, mut agent, mut server) = connect("").await;
    agent.tell(&mut server, create(json!({}))).await;
    server.tell(&mut agent, error()).await;
    assert_usd(&gate.settled_run().await["spent_usd"], 0.0);

    agent.tell(&mut server, create(json!({}))).await;
    drop(server);

    assert_eq!(gate.settled_run().await["flagged"]["estimated"], 1);
}

#[tokio::test]
async fn an_error_that_ends_the_only_open_call_settles_it_without_output() {
    let (gate, mut agent, mut server) = connect("").await;
    agent.tell(&mut server, create(json!({}))).await;
    server.tell(&mut agent, created()).await;

    server.tell(&mut agent, json!({ "type": "error", "error": { "type": "server_error" } })).await;

    let spent = usd(&gate.settled_run().await["spent_usd"]);
    assert!(spent > 0.0 && spent < 0.001, "{spent}");
}

#[tokio::test]
async fn a_call_is_charged_its_usage_after_the_agent_has_gone() {
    let (gate, mut agent, mut server) = connect("").await;
    agent.tell(&mut server, create(json!({ "max_output_tokens": 200 }))).await;
    agent.0.close(None).await.unwrap();
    drop(agent);
    assert!(usd(&gate.show_run().await["reserved_usd"]) > 0.2);

    server.send(created()).await;
    server.send(completed()).await;

    assert_usd(&gate.settled_run().await["spent_usd"], CALL_USD);
}

#[tokio::test]
async fn the_error_for_a_cheap_event_neither_frees_nor_reprices_a_costly_call() {
    let cheap = |changes| create(with(json!({ "model": "gpt-5-nano", "max_output_tokens": 1 }), changes));
    let mistakes =
        [json!({ "type": "response.cancel" }), cheap(json!({})), cheap(json!({ "stream_id": "bad lane" }))];
    for mistake in mistakes {
        let (gate, mut agent, mut server) = connect("").await;
        agent.tell(&mut server, mistake.clone()).await;
        agent.tell(&mut server, create(json!({}))).await;

        server.tell(&mut agent, error()).await;

        assert!(usd(&gate.show_run().await["reserved_usd"]) >= CALL_USD, "{mistake}");
        server.tell(&mut agent, created()).await;
        server.tell(&mut agent, completed()).await;
        assert_usd(&gate.show_run().await["spent_usd"], CALL_USD);
    }
}

#[tokio::test]
async fn a_socket_has_at_most_64_calls_open_and_no_events_of_unknown_cost() {
    let (_gate, mut agent, mut server) = connect("limits.budget_usd = 50").await;
    for _ in 0..64 {
        agent.tell(&mut server, create(json!({}))).await;
    }

    for (event, code) in
        [(create(json!({})), "limit_reached"), (json!({ "type": "response.steer" }), "unpriced_model")]
    {
        agent.send(event).await;
        assert_eq!(agent.next().await["error"]["code"], code);
    }

    server.tell(&mut agent, completed()).await;
    let next = create(json!({ "input": "next" }));
    assert_eq!(agent.tell(&mut server, next.clone()).await, next);
}

#[tokio::test]
async fn stopping_the_run_closes_the_socket_and_estimates_its_open_call() {
    let (gate, mut agent, mut server) = connect("").await;
    agent.tell(&mut server, create(json!({}))).await;

    gate.cli(&["runs", "stop", &gate.run]).await.assert_success();

    for mut end in [agent, server] {
        assert!(!matches!(patiently("the end", end.0.next()).await, Some(Ok(Message::Text(_)))));
    }
    assert_eq!(gate.settled_run().await["flagged"]["estimated"], 1);
}

#[tokio::test]
async fn a_response_that_fails_on_a_rate_limit_is_free_unless_it_had_begun() {
    let (gate, mut agent, mut server) = connect("").await;
    for (event, is_free) in [("response.in_progress", true), ("response.output_item.added", false)] {
        agent.tell(&mut server, create(json!({}))).await;
        for event in [created(), json!({ "type": event }), super::settling::failed("rate_limit_exceeded")] {
            server.tell(&mut agent, event).await;
        }
        assert_eq!(usd(&gate.settled_run().await["spent_usd"]) == 0.0, is_free);
    }
}

pub const HOLD: &str = "rule = [{ action = 'ask', host = 'api.test', when = 'size(request.json) > 0' }]";

/// Under [`HOLD`], leaves the run about 4 MiB of its 512, with held calls whose JSON counts for far more than its size.
pub async fn fill_memory(gate: &Gateway) -> Vec<tokio::task::JoinHandle<Reply>> {
    let (body, mut held) = (format!("[{}0]", "0,".repeat(206_000)), Vec::new());
    // One at a time, since each takes more while it is being stored.
    for copies in 1..=5 {
        held.push(gate.agent.spawn(post_json("https://api.test/", &body)));
        let is_held = |approval: &Value| approval["run"] == gate.run && approval["copies"] == copies;
        eventually("the held call", async || gate.approvals().await.iter().any(is_held).then_some(())).await;
    }
    held
}

#[tokio::test]
async fn messages_count_against_the_runs_memory_from_their_first_byte() {
    for from_agent in [true, false] {
        let (gate, mut agent, mut server) = connect(HOLD).await;
        let _held = fill_memory(&gate).await;
        // What has been passed on is not counted again.
        for _ in 0..20 {
            let padding = "x".repeat(256 << 10);
            server.tell(&mut agent, json!({ "type": "note", "padding": padding })).await;
            agent.tell(&mut server, json!({ "type": "response.cancel", "padding": padding })).await;
        }

        // A third of a frame of 48 MiB. The client's is masked with zeros.
        let (end, mask) = if from_agent { (&mut agent, 0x80) } else { (&mut server, 0) };
        let start = [&[0x82, mask | 127][..], &(48_u64 << 20).to_be_bytes(), &vec![0; 16 << 20]].concat();
        patiently("the write", end.0.get_mut().write_all(&start)).await.ok();

        let is_refused = |run: &Value| run["refusals"]["limit_reached"] == 1;
        eventually("the refusal", async || Some(gate.show_run().await).filter(is_refused)).await;
    }
}

#[tokio::test]
async fn a_message_over_64_mib_closes_the_socket_and_says_why() {
    let (gate, mut agent, _server) = connect("").await;

    let head = [&[0x82, 0xff][..], &(65_u64 << 20).to_be_bytes(), &[0; 4]].concat();
    agent.0.get_mut().write_all(&head).await.unwrap();
    agent.0.get_mut().flush().await.unwrap();

    let end = patiently("the end", agent.0.next()).await;
    let Some(Ok(Message::Close(Some(close)))) = end else { panic!("{end:?}") };
    assert_eq!((u16::from(close.code), close.reason.as_str()), (1009, "Tollgate: too_large"));
    assert_eq!(gate.audited_requests(1).await[0]["reason"], "too_large");
}
