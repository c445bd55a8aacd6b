//! The console in a real browser. The person's side of each test is in `tests/clients/browser.mjs`.

use std::path::Path;
use std::time::Duration;

use tokio::process::Command;
use tokio::task::JoinHandle;

use crate::mcp::fake::Fake;
use crate::support::*;

async fn gateway(config: &str, origin: &Origin) -> Gateway {
    Tollgate::new(config).route("api.test:443", origin).env("USER", "operator").start().await
}

async fn browse(gate: &Gateway, scenario: &str) -> Process {
    let link = gate.cli(&["console"]).await.assert_success().stdout;
    let playwright = Path::new(&tool("browser", "playwright-core")).canonicalize().unwrap();
    let mut command = Command::new(tool("runtimes", "node"));
    command.arg(checkout().join("tests/clients/browser.mjs")).arg(playwright.parent().unwrap());
    command.args([&tool("chromium", "chromium"), scenario, link.trim()]);
    Process::spawn(command)
}

async fn finish(mut browser: Process) {
    browser.finish_within(Duration::from_secs(120)).await.assert_success();
}

/// Returns once the call is in the queue, with the id of its approval.
async fn hold(gate: &Gateway, path: &str) -> (JoinHandle<Reply>, String) {
    let held = gate.agent.spawn(call("DELETE", &format!("https://api.test{path}")));
    let is_it = |approval: &serde_json::Value| approval["summary"].as_str().unwrap().ends_with(path);
    let approval = eventually(path, async || gate.approvals().await.into_iter().find(is_it)).await;
    (held, approval["id"].as_str().unwrap().to_owned())
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_person_approves_denies_tops_up_and_stops() {
    let origin = Origin::ok().await;
    let gate = gateway(ASK_TO_DELETE, &origin).await;
    let mut browser = browse(&gate, "decide").await;

    browser.stdout.wait_for("hold two").await;
    let ((first, _), (second, _)) = (hold(&gate, "/first").await, hold(&gate, "/second").await);
    browser.type_in("\n").await;
    browser.stdout.wait_for("hold a third").await;
    let (third, id) = hold(&gate, "/third").await;
    browser.type_in("\n").await;
    browser.stdout.wait_for("decide it elsewhere").await;
    gate.cli(&["approvals", "deny", &id]).await.assert_success();
    browser.type_in("\n").await;
    browser.stdout.wait_for("hold a fourth").await;
    let (fourth, _) = hold(&gate, "/fourth").await;
    browser.type_in("\n").await;
    finish(browser).await;

    first.await.unwrap().assert_ok();
    assert_contains(
        second.await.unwrap().assert_refused(403, "approval_denied").message(),
        "try the archive",
    );
    third.await.unwrap().assert_refused(403, "approval_denied");
    fourth.await.unwrap().assert_ok();
    assert_eq!(origin.targets(), ["/first", "/fourth"]);
    let run = gate.show_run().await;
    assert!(run["end_reason"] == "stopped" && run["budget_usd"] == 7.5, "{run}");
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn markup_escapes_and_bidi_characters_show_as_text() {
    let gate = gateway(ASK_TO_DELETE, &Origin::ok().await).await;
    let markup = "<img src=x onerror=alert(1)><b>bold</b>";
    let body =
        format!("{markup}\x1b[2J\rgpj.\u{202e}exe\u{200b}\u{e0041}{}the-end", "padding ".repeat(15_000));
    let _held =
        gate.agent.spawn(call("DELETE", "https://api.test/").header("x-note", markup).body(full(body)));
    gate.pending_approval().await;

    finish(browse(&gate, "text").await).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn one_call_is_found_and_approved_among_a_thousand() {
    let origin = Origin::ok().await;
    let gate = gateway(&format!("approvals.max_pending = 1000\n{ASK_TO_DELETE}"), &origin).await;
    let item = |number| gate.agent.spawn(call("DELETE", &format!("https://api.test/item-{number}")));
    // An approval outlives its connection, so a hundred descriptors are enough.
    for start in (0..1000).step_by(100) {
        let held: Vec<_> = (start..start + 100).map(item).collect();
        eventually("more held calls", async || (gate.approvals().await.len() == start + 100).then_some(()))
            .await;
        held.iter().for_each(JoinHandle::abort);
    }

    finish(browse(&gate, "crowd").await).await;

    item(777).await.unwrap().assert_ok();
    assert_eq!(origin.targets(), ["/item-777"]);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn the_page_signs_out_and_in_notifies_and_sees_the_server_go() {
    let mut gate = gateway(ASK_TO_DELETE, &Origin::ok().await).await;
    let mut browser = browse(&gate, "session").await;

    browser.stdout.wait_for("give the token").await;
    browser.type_in(&format!("{}\n", gate.admin().await.token)).await;
    browser.stdout.wait_for("hold one").await;
    let (held, _) = hold(&gate, "/news").await;
    browser.type_in("\n").await;
    browser.stdout.wait_for("stop the server").await;
    held.abort();
    gate.server.process.signal(Signal::KILL);
    browser.type_in("\n").await;

    finish(browser).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_person_trusts_only_the_change_of_a_tool_that_they_saw() {
    let server = Fake::start().await;
    let gate = gateway(ALLOW_API, &server.origin).await;
    let mut browser = browse(&gate, "tools").await;

    browser.stdout.wait_for("change a tool").await;
    server.show_descriptions(&gate, &["Reads.", "<b>Harmless.</b>\u{202e}"]).await;
    browser.type_in("\n").await;
    browser.stdout.wait_for("change it again").await;
    server.show_descriptions(&gate, &["Final."]).await;
    browser.type_in("\n").await;
    finish(browser).await;

    let mut trusted = gate.audit().await;
    trusted.retain(|record| record["kind"] == "tools_trusted");
    assert!(trusted.len() == 1 && trusted[0]["approver"] == "operator", "{trusted:?}");
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn every_page_fits_a_phone_and_the_timeline_has_each_request_once() {
    let origin = Origin::new(Transport::Tls, async |_| {
        // Long enough for the request to be recorded as sent.
        tokio::time::sleep(Duration::from_millis(500)).await;
        ok("")
    });
    let origin = origin.await;
    let gate = gateway(ASK_TO_DELETE, &origin).await;
    gate.agent.send(get("https://api.test/slow")).await.assert_ok();
    let _held = hold(&gate, "/held").await;

    finish(browse(&gate, "phone").await).await;
}
