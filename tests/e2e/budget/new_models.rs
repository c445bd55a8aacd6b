//! Models that no price list has yet, and fetching newer lists.

use serde_json::json;

use super::*;

fn for_model(model: &str) -> Value {
    with(Api::Messages.request(false), json!({ "model": model }))
}

#[tokio::test]
async fn an_unlisted_model_works_at_its_familys_price_which_the_summary_names() {
    let origin = Origin::new(Transport::Plain, bill_the_limit).await;
    let tollgate = Tollgate::with_providers("", &origin).route("api.anthropic.com:80", &origin);
    let call = format!("request POST http://api.anthropic.com/v1/messages '{}'", for_model("claude-opus-9"));

    let finished = tollgate.run(&["--report", "report.json"], &call).finish().await.assert_success();

    assert_contains(finished.stderr, "assumed for claude-opus-9: $5 per million input tokens and $25 per");
    assert_eq!(tollgate.report()["flagged"], json!({ "provisional": 1 }));
    assert_usd(&tollgate.report()["spent_usd"], (10.0 * 5.0 + 100.0 * 25.0) / 1e6);
}

#[tokio::test]
async fn refusing_is_a_setting_and_suggests_no_price() {
    let origin = provider().await;
    let gate = start("spend.unlisted_models = 'refuse'", &origin).await;

    let reply = gate.agent.send(Api::Messages.call(&gate.agent, &for_model("claude-ballad"))).await;

    let message = reply.assert_refused(402, "unpriced_model").message();
    assert_contains(&message, r#"[[price]] with model = "claude-ballad""#);
    assert_lacks(&message, "_mtok =");
    assert!(origin.requests().is_empty());
}

#[tokio::test]
async fn fetched_prices_are_used_and_a_bad_download_changes_nothing() {
    let model = json!({ "id": "next", "match": { "equals": "next" }, "prices": { "input_mtok": 100, "output_mtok": 200 } });
    let file = json!([{ "id": "anthropic", "name": "A", "api_pattern": "a", "models": [model] }]);
    let feed = Origin::new(Transport::Tls, move |seen: Seen| {
        std::future::ready(match seen.target.as_str() {
            "/empty" => ok("[]"),
            "/page" => ok("<html>"),
            _ => json_reply(&file),
        })
    });
    let (feed, origin) = (feed.await, provider().await);
    let tollgate = Tollgate::with_providers("", &origin).route("prices.test:443", &feed);
    let update = async |url| tollgate.cli(&["prices", "update", "--url", url]).await;

    assert_contains(
        update("https://prices.test/data.json").await.assert_success().stdout,
        "Saved the prices",
    );
    update("https://prices.test/empty").await.assert_failure(&["unchanged"]);
    update("https://prices.test/page").await.assert_failure(&["unchanged"]);
    update("http://prices.test/data.json").await.assert_failure(&["https://"]);

    let gate = tollgate.start().await;
    gate.agent.send(Api::Messages.call(&gate.agent, &for_model("next"))).await.assert_ok();
    assert_usd(&gate.settled_run().await["spent_usd"], 0.021);
    assert_eq!(feed.requests().len(), 3);
}
