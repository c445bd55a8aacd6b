//! An OpenAI Agents SDK agent whose tools need a database, an SDK with its own roots, GitHub and a browser.

use super::github::{signed_in_with_gh, with_github};
use super::*;

const STRIPE_KEY: &str = "sk_test_RealStripeKey0123456789";

#[tokio::test]
#[ignore = "needs the OpenAI Agents SDK, PostgreSQL, gh and Chromium"]
async fn an_unmodified_agent_uses_postgresql_stripe_github_and_chromium() {
    let model = Model::following(in_order(vec![
        Turn::Call("query", json!({"sql": "SELECT 'order ' || 6 * 7"})),
        Turn::Call("read_issue", json!({"number": 1})),
        Turn::Call("browse", json!({"url": "https://shop.test/"})),
        Turn::Call("refund", json!({"charge": "ch_1"})),
    ]))
    .await;
    let database = Postgres::new().await;
    let stripe = Origin::new(Transport::Tls, async |_| ok(r#"{"id": "re_made", "object": "refund"}"#)).await;
    const PAGE: &str =
        "<h1></h1><script>document.querySelector('h1').append('Drawn', ' by a script')</script>";
    let shop =
        Origin::new(Transport::Tls, async |_| respond(200, &[("content-type", "text/html")], full(PAGE)));
    let (tollgate, _) = with_github(signed_in_with_gh(Tollgate::new("approvals.unattended = 'wait'"))).await;
    let tollgate = tollgate
        .route("api.openai.com:443", &model.origin)
        .route("api.stripe.com:443", &stripe)
        .route("shop.test:443", &shop.await)
        .route_to("db.test:5432", database.address)
        .env("PATH", &path_with(&[("forge", "gh"), ("chromium", "chromium")]))
        .env("OPENAI_API_KEY", OPENAI_KEY)
        .env("STRIPE_API_KEY", STRIPE_KEY)
        .env("PGPASSWORD", DATABASE_PASSWORD);
    let flags = "--isolation required --preset stripe,github --allow shop.test --allow-tcp db.test:5432 --pass-env PGPASSWORD";
    let mut run =
        tollgate.run_client(&Vec::from_iter(flags.split(' ')), &tool("agents", "python"), "support_agent.py");

    let refund = held(&tollgate, &mut run, "api.stripe.com/v1/refunds").await;
    assert!(stripe.requests().is_empty());
    tollgate.approve(&refund).await;

    let finished = run.finish_within(SLOW).await.assert_success();
    assert_eq!(finished.stdout, "All done\n");
    for result in ["order 42", "The login page is blank", "Drawn by a script", "re_made"] {
        assert_contains(model.heard(), result);
    }
    model.assert_paid_with(OPENAI_KEY);
    assert_eq!(stripe.only_request().header("authorization"), Some(&*format!("Bearer {STRIPE_KEY}")));
    let mut refused = refused_by(&tollgate).await;
    refused.retain(|cause| !cause.contains("browser_background"));
    assert_eq!(refused, ["openai/telemetry".to_owned()].into());
    assert_contains(json!(tollgate.audit().await).to_string(), "db.test:5432");
}
