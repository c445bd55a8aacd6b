//! Timeouts of ten seconds and more, in no time.

use futures_util::FutureExt;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::sync::watch;
use tollgate::approval::{Decider, decide};
use tollgate::base::money::Money;

use super::*;
use crate::budget::settling::{open_stream, streaming_provider};

const MODELS: &str = "rule = [{ action = 'allow', host = 'api.openai.com' }]";

#[tokio::test]
async fn a_slow_top_up_does_not_cost_a_call_its_turn_to_wait() {
    let (switch, released) = watch::channel(false);
    let origin = Origin::new(Transport::Tls, move |seen| {
        let mut released = released.clone();
        async move {
            released.wait_for(|released| *released).await.ok();
            bill_the_limit(seen).await
        }
    });
    let config = format!("{MODELS}\nlimits = {{ budget_usd = 0.01, at_budget = 'ask' }}");
    let proxy = InProcess::start(&config, &origin.await).await;
    let ((run, agent), store) = (proxy.new_run().await, &proxy.state.store);
    let mut request = Api::Chat.request(false);
    request["max_completion_tokens"] = json!(600);
    let calls = [(); 2].map(|()| agent.spawn(Api::Chat.call(&agent, &request)));
    proxy
        .until("both calls to ask", async || (proxy.pending_approval().await.copies == 2).then_some(()))
        .await;
    // For ten seconds a call would rather wait than be lowered.
    proxy.skip(11).await;

    let (id, by) = (run.id.clone(), Decider { by: "test".into(), via: "api".into() });
    store.write(run.lock(), move |tx| decide::top_up(tx, &id, Money::from_usd(1.0), &by)).await.unwrap();

    // The earlier copy of a question stands back for a moment.
    let is_queued = async || {
        tokio::time::advance(std::time::Duration::from_millis(5)).await;
        (proxy.count(QUEUED, &run) == 1).then_some(())
    };
    proxy.until("one call to wait for the other", is_queued).await;
    switch.send_replace(true);
    for call in calls {
        call.await.unwrap().assert_ok();
    }
}

#[tokio::test]
async fn an_approval_that_nobody_came_back_for_lapses() {
    let origin = Origin::ok().await;
    let config = "approvals.expire = '15s'\nrule = [{ action = 'ask', host = 'api.test' }]";
    let proxy = InProcess::start(config, &origin).await;
    let (run, agent) = proxy.new_run().await;
    let send = async || {
        let mut wire = agent.secure_tunnel("api.test:443", &["http/1.1"]).await;
        wire.send("DELETE /doc HTTP/1.1\r\nHost: api.test\r\n\r\n").await;
        (wire, proxy.pending_approval().await.id)
    };
    let (wire, id) = send().await;
    drop(wire);
    proxy
        .until("the client to be gone", async || (proxy.status(&run).await.requests == 1).then_some(()))
        .await;
    answer(&proxy.state.store, id.clone(), true).await;

    proxy.skip(15).await;

    assert_ne!(send().await.1, id);
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn a_reply_that_nobody_reads_and_that_never_ends_is_given_up() {
    let (origin, mut feeds) = streaming_provider().await;
    let proxy = InProcess::start(MODELS, &origin).await;
    let (run, agent) = proxy.new_run().await;
    drop(open_stream(&agent, Http::One).await);
    let _feed = feeds.recv().await.unwrap();

    proxy.skip(29).await;
    assert!(proxy.status(&run).await.reserved_usd > Money::ZERO);
    proxy.skip(31).await;

    let status = proxy.status(&run).await;
    assert_eq!((status.reserved_usd, status.flagged["estimated"]), (Money::ZERO, 1));
}

#[tokio::test]
async fn a_client_that_falls_silent_at_any_point_is_given_up() {
    let origin = Origin::new(Transport::Tls, bill_the_limit).await;
    let proxy = InProcess::start(MODELS, &origin).await;
    let ((run, agent), (_, other), target) =
        (proxy.new_run().await, proxy.new_run().await, "api.openai.com:443");
    let (key, body) = (&agent.env["OPENAI_API_KEY"], Api::Chat.request(false).to_string());
    let call = format!(
        "POST /v1/chat/completions HTTP/1.1\r\nHost: api.openai.com\r\nAuthorization: Bearer {key}\r\n\
         Content-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let mut silences = [
        (agent.dial().await, "CONNECT api.", ""),
        (agent.tunnel(target).await, "", ""),
        (agent.tunnel(target).await, "\x16\x03\x01", ""),
        (agent.secure_tunnel(target, &["h2"]).await, "PRI * HTTP/2.0", ""),
        (agent.secure_tunnel(target, &["h2"]).await, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", ""),
        (agent.secure_tunnel(target, &[]).await, &call[..50], ""),
        (agent.secure_tunnel(target, &[]).await, call.trim_end_matches('}'), "none of it came for 60 s"),
    ];
    for (wire, start, _) in &mut silences {
        wire.send(*start).await;
    }
    other.send(Api::Chat.hello(&other)).await.assert_ok();

    proxy.skip(180).await;

    for (mut wire, start, last_words) in silences {
        let mut answer = Vec::new();
        let has_closed = async || wire.0.read_to_end(&mut answer).now_or_never();
        proxy.until(&format!("the end of the connection after {start:?}"), has_closed).await.ok();
        assert_contains(String::from_utf8_lossy(&answer), last_words);
    }
    let status = proxy.status(&run).await;
    assert_eq!(
        (origin.model_calls().len(), status.spent_usd, status.reserved_usd),
        (1, Money::ZERO, Money::ZERO)
    );
}
