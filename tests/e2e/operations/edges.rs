//! Where the two stores could differ.

use serde_json::json;
use tokio::sync::watch;

use crate::support::*;

/// Two model calls in flight, which report `written` tokens once the switch is set.
async fn two_calls(written: u64) -> (Gateway, watch::Sender<bool>, Origin) {
    let (switch, released) = watch::channel(false);
    let origin = Origin::new(Transport::Tls, move |_| {
        let mut released = released.clone();
        async move {
            released.wait_for(|released| *released).await.ok();
            let reply = json!({ "usage": { "prompt_tokens": 0, "completion_tokens": written } });
            respond(200, &[("content-type", "application/json")], full(reply.to_string()))
        }
    })
    .await;
    let gate = Tollgate::with_providers("", &origin).start().await;
    (0..2).for_each(|_| drop(gate.agent.spawn(Api::Chat.hello(&gate.agent))));
    until("the calls to arrive", || origin.model_calls().len() == 2).await;
    (gate, switch, origin)
}

#[tokio::test]
async fn an_overrun_is_entered_even_if_the_reservation_was_given_up_for_dead() {
    let (gate, switch, _origin) = two_calls(300).await;
    gate.tamper("UPDATE reservations SET process = 'gone'");
    let charged = gate.settled_run().await["spent_usd"].as_f64().unwrap();

    switch.send_replace(true);

    gate.audited_requests(2).await;
    let run = gate.show_run().await;
    assert_usd(&run["spent_usd"], 0.6);
    assert_usd(&run["overrun_usd"], 0.6 - charged);
}

#[tokio::test]
async fn usage_too_large_to_add_up_ends_the_budget_and_not_the_store() {
    let (gate, switch, _origin) = two_calls(9_000_000_000_000).await;

    switch.send_replace(true);

    assert!(gate.settled_run().await["spent_usd"].as_f64().unwrap() > 9e9);
    gate.agent.send(Api::Chat.hello(&gate.agent)).await.assert_refused(402, "budget_exhausted");
}

#[tokio::test]
async fn a_zero_byte_is_text_like_any_other() {
    let mut gate = Tollgate::new("").start().await;
    let admin = gate.admin().await;
    assert_eq!(admin.get(&format!("/v1/runs/{}%00", gate.run)).await.status, 404);
    admin.get("/v1/audit?search=%00x").await.assert_ok();
}
