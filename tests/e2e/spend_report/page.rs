//! The Spend page in Chromium. The person's side is in `tests/clients/browser_spend.mjs`.

use super::*;
use crate::console::{browse, finish};

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_page_has_the_worked_amounts_and_follows_new_calls() {
    let Books { mut gate, _origin, .. } = Books::new().await;
    let lee = gate.admin().await.with_token("lee", "launcher").await;
    let mut browser = browse(&gate, "spend").await;

    browser.stdout.wait_for("spend more").await;
    ask_on_subscription(&gate.agent, "=<img src=x onerror=alert(1)>").await;
    pay(&gate.agent).await;
    browser.type_in("\n").await;
    browser.stdout.wait_for("give a launcher's link").await;
    let link = lee.post("/v1/sign-in-links", json!({})).await.json();
    browser.type_in(&format!("{}\n", link["url"].as_str().unwrap())).await;

    finish(browser).await;
}
