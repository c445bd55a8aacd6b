//! A client that hangs up at a bad moment.

use http_body_util::BodyExt;
use tollgate::approval::decide;
use tollgate::approval::delivery::DeliveryState;
use tollgate::base::money::Money;
use tollgate::proxy::outbound::meter::DRAIN_AFTER_DISCONNECT;
use tollgate::proxy::protocol::http::handle;

use super::*;
use crate::model_tools::replies::call_tools;

#[tokio::test]
async fn at_whichever_wait_after_an_approval_it_leaves_its_resend_gets_the_tool_call_once() {
    const QUESTIONS: &str = "SELECT COUNT(*) FROM approvals WHERE run = ?1";
    let origin = Origin::new(Transport::Tls, call_tools).await;
    let rules = "rule = [{ action = 'ask', tool = 'deploy' }, { action = 'allow', host = 'api.openai.com' }]";
    let proxy = InProcess::start(rules, &origin).await;
    for wait in 0.. {
        let (run, agent) = proxy.new_run().await;
        let send = || {
            let request = Api::Chat.hello(&agent).header("x-calls", "deploy").0.map(BodyExt::boxed_unsync);
            Box::pin(handle(proxy.state.clone(), run.clone(), None, request, None))
        };
        let mut first = send();
        let question = tokio::select! {
            _ = &mut first => panic!("it was not held"),
            question = proxy.pending_approval() => question,
        };
        answer(&proxy.state.store, question.id.clone(), true).await;
        let reply = run_until_wait(first.as_mut(), wait).await;
        // What it has handed to the store takes effect.
        proxy.state.store.flush().await.unwrap();
        let approval =
            proxy.state.store.read(move |tx| decide::find(tx, &question.id)).await.unwrap().unwrap();
        // From the handover on, the client may have the call.
        if reply.is_some() || approval.delivery.is_some_and(|it| it.state == DeliveryState::Sent) {
            assert!(wait > 1, "it had no wait between taking its approval and the handover");
            break;
        }
        drop(first);

        let reply = tokio::select! {
            reply = send() => reply,
            _ = proxy.pending_approval() => panic!("it was asked about again after leaving at wait {wait}"),
        };

        let body = reply.into_body().collect().await.unwrap().to_bytes();
        assert_contains(String::from_utf8_lossy(&body), "\"name\": \"deploy\"");
        assert_eq!((proxy.count(QUESTIONS, &run), origin.model_calls().len()), (1, 2 * wait + 1));
        let mut third = send();
        let second = tokio::select! {
            _ = &mut third => panic!("one approval released two calls"),
            question = proxy.pending_approval() => question,
        };
        answer(&proxy.state.store, second.id, false).await;
        third.await;
    }
}

#[tokio::test]
async fn the_first_call_to_an_alias_is_read_to_its_end_long_after_its_client_has_left() {
    let may_answer = std::sync::Arc::new(tokio::sync::Notify::new());
    let waiting = may_answer.clone();
    let origin = Origin::new(Transport::Plain, move |_| {
        let waiting = waiting.clone();
        async move {
            waiting.notified().await;
            let reply = r#"{"model": "gpt-4o", "usage": {"prompt_tokens": 0, "completion_tokens": 1000}}"#;
            respond(200, &[("content-type", "application/json")], full(reply))
        }
    });
    let origin = origin.await;
    let rules = format!("rule = [{{ action = 'allow', host = '{}', internal = true }}]", origin.address);
    let proxy = InProcess::start(&rules, &origin).await;
    let (run, _) = proxy.new_run().await;
    let body = r#"{"model": "prod", "messages": [{"role": "user", "content": "Hi"}]}"#;
    let request = post_json(&format!("http://{}/v1/chat/completions", origin.address), body).0;
    tokio::select! {
        _ = handle(proxy.state.clone(), run.clone(), None, request.map(BodyExt::boxed_unsync), None) => panic!("it was answered"),
        _ = proxy.until("the call", async || origin.requests().pop()) => {}
    }

    proxy.skip(2 * DRAIN_AFTER_DISCONNECT.as_secs()).await;
    may_answer.notify_one();

    let settled = async || Some(proxy.status(&run).await).filter(|run| run.reserved_usd == Money::ZERO);
    assert_eq!(proxy.until("its cost", settled).await.spent_usd, Money::from_usd(0.01));
}
