//! Requests with a second reading: it must not escape a rule, a key's scope, a grant or a price.

use crate::support::*;

fn overridden(method: &str, by: &str, url: &str) -> Call {
    call(method, url).header("x-http-method-override", by)
}

#[tokio::test]
async fn no_spelling_of_a_method_slips_past_its_rule() {
    let origin = Origin::ok().await;
    let config = "rule = [{ action = 'deny', method = 'DELETE' }, { action = 'allow', host = 'api.test' }]";
    let gate = Gateway::with(config, &origin).await;

    for call in [
        call("delete", "https://api.test/"),
        overridden("POST", "delete", "https://api.test/"),
        post("https://api.test/?_method=DELETE", ""),
    ] {
        gate.agent.send(call).await.assert_refused(403, "policy_denied");
    }
    gate.agent
        .send(overridden("POST", "DELETE, DELETE", "https://api.test/"))
        .await
        .assert_refused(400, "bad_request");
    gate.agent.send(call("patch", "https://api.test/")).await.assert_ok();

    assert_eq!(origin.only_request().method, "PATCH");
}

#[tokio::test]
async fn a_key_for_reading_is_not_swapped_into_an_overridden_request() {
    let credential = "{ name = 'api', env = 'KEY', secret.env = 'KEY', host = 'api.test', method = 'GET' }";
    let tollgate =
        Tollgate::new(&format!("credential = [{credential}]\n{ALLOW_API}")).env("KEY", "real-0123456789");
    let gate = tollgate.route("api.test:443", &Origin::ok().await).start().await;

    let call = overridden("GET", "DELETE", "https://api.test/").bearer(&gate.agent.env["KEY"]);

    gate.agent.send(call).await.assert_refused(403, "credential_scope");
}

#[tokio::test]
async fn a_body_that_a_server_could_read_otherwise_does_not_loosen() {
    let origin = Origin::ok().await;
    let config = "rule = [
        { action = 'deny', when = 'has(request.json.force) && request.json.force' },
        { action = 'allow', host = 'api.test', when = 'request.json.amount <= 50' },
    ]";
    let gate = Gateway::with(config, &origin).await;
    let form =
        |body| post("https://api.test/", body).header("content-type", "application/x-www-form-urlencoded");

    gate.agent.send(form(r#"{"amount":1}"#)).await.assert_ok();
    gate.agent.send(form(r#"{"amount":1,"x":"&amount=9999&"}"#)).await.assert_refused(403, "policy_denied");
    gate.agent
        .send(post_json("https://api.test/", r#"{"amount":1,"Force":true}"#))
        .await
        .assert_refused(403, "policy_denied");
    let many = format!("[{}1]", "1,".repeat(300_000));
    assert_contains(
        gate.agent
            .send(post_json("https://api.test/", many))
            .await
            .assert_refused(400, "bad_request")
            .message(),
        "250000",
    );

    assert_eq!(origin.requests().len(), 1);
}

#[tokio::test]
async fn a_flat_price_holds_under_every_reading_and_in_a_child() {
    let origin =
        Origin::new(Transport::Tls, async |_| respond(303, &[("location", "/done")], full(""))).await;
    let config = "
        limits.budget_usd = 1
        rule = [
            { action = 'allow', host = 'api.test', method = 'POST', path = '/paid', price_usd = 1 },
            { action = 'allow', host = 'api.test' },
        ]
        profile.free.rule = [{ action = 'allow', host = 'api.test' }]";
    let gate = Gateway::with(config, &origin).await;
    let (_, child) = gate.create_run(&gate.server, &["--parent", &gate.run, "--profile", "free"]).await;
    assert_eq!(gate.agent.send(post("https://api.test/paid", "")).await.status, 303);
    assert_usd(&gate.settled_run().await["spent_usd"], 1.0);

    for call in [overridden("POST", "GET", "https://api.test/paid"), post("https://api.test/Paid/", "")] {
        gate.agent.send(call).await.assert_refused(402, "budget_exhausted");
    }
    child.send(post("https://api.test/paid", "")).await.assert_refused(402, "budget_exhausted");
}

#[tokio::test]
async fn a_grant_for_one_rule_does_not_answer_another() {
    let origin = Origin::ok().await;
    let config = "rule = [
        { name = 'all', action = 'ask', always = true, path = '/g/*' },
        { name = 'production', action = 'ask', always = true, path = '/g/prod' },
        { action = 'allow', host = 'api.test' },
    ]";
    let gate = Gateway::with(config, &origin).await;
    let held = gate.agent.spawn(get("https://api.test/g/dev"));
    gate.cli(&["approvals", "approve", &gate.pending_approval().await, "--for-run"]).await.assert_success();
    held.await.unwrap().assert_ok();

    let _held = gate.agent.spawn(get("https://api.test/g/prod"));

    gate.pending_approval().await;
    assert_eq!(gate.approvals().await[0]["concerns"][0]["rule"], "production");
    assert_eq!(origin.targets(), ["/g/dev"]);
}

#[tokio::test]
async fn the_end_of_a_grpc_message_is_not_held_back_by_the_scrubber() {
    let echo = async |request: http::Request<_>| {
        respond(200, &[("content-type", "application/grpc")], relayed(request.into_body()))
    };
    let origin = Origin::streaming(Transport::Tls, echo).await;
    let credential = "{ name = 'api', env = 'KEY', secret.env = 'KEY', host = 'api.test' }";
    let tollgate =
        Tollgate::new(&format!("credential = [{credential}]\n{ALLOW_API}")).env("KEY", "real-0123456789");
    let gate = tollgate.route("api.test:443", &origin).start().await;
    let (feed, body) = fed();
    let request = call("POST", "https://api.test/").header("content-type", "application/grpc").body(body);
    let mut reply = gate.agent.stream(Http::Two, request).await.into_body();

    feed.send("\0\0\0\0\x04real").await;

    expect_data(&mut reply, "\0\0\0\0\x04real").await;
}

#[tokio::test]
async fn a_key_pasted_into_the_config_is_not_printed() {
    let tollgate =
        Tollgate::new("credential = [{ name = 'a', env = 'A', secret = 'ghp_pasted', host = 'api.test' }]");

    let failed = tollgate.cli(&["check"]).await.assert_failure(&["name its source"]);

    assert_lacks(failed.stderr, "ghp_pasted");
}
