//! The console in a real browser. The person's side of each test is in `tests/clients/browser.mjs`.

use std::path::Path;
use std::time::Duration;

use serde_json::json;
use tokio::process::Command;
use tokio::task::JoinHandle;

use crate::cards;
use crate::mcp::fake::Fake;
use crate::support::*;

async fn gateway(config: &str, origin: &Origin) -> Gateway {
    Tollgate::new(config).route("api.test:443", origin).env("USER", "operator").start().await
}

pub async fn browse(gate: &Gateway, scenario: &str) -> Process {
    browse_at(&gate.cli(&["console"]).await.assert_success().stdout, scenario)
}

pub fn browse_at(link: &str, scenario: &str) -> Process {
    let playwright = Path::new(&tool("browser", "playwright-core")).canonicalize().unwrap();
    let mut command = Command::new(tool("runtimes", "node"));
    command.arg(checkout().join("tests/clients/browser.mjs")).arg(playwright.parent().unwrap());
    command.args([&tool("chromium", "chromium"), scenario, link.trim()]);
    Process::spawn(command)
}

pub async fn finish(mut browser: Process) {
    browser.finish_within(Duration::from_secs(120)).await.assert_success();
}

/// Returns once the call is in the queue, with the id of its approval.
async fn hold(gate: &Gateway, path: &str) -> (JoinHandle<Reply>, String) {
    let held = gate.agent.spawn(call("DELETE", &format!("https://api.test{path}")));
    let is_it = |approval: &serde_json::Value| approval["summary"].as_str().unwrap().ends_with(path);
    let approval = eventually(path, async || gate.approvals().await.into_iter().find(is_it)).await;
    (held, approval["id"].as_str().unwrap().to_owned())
}

/// Asks the store, since typing at human speed can outlast the patience of the agent's client.
async fn assert_denied(gate: &Gateway, held: &[(JoinHandle<Reply>, String)], origin: &Origin) {
    for (_, id) in held {
        let approval = gate.json(&["approvals", "show", id]).await;
        assert!(
            approval["state"] == "denied" && approval["decision"]["reason"] == "wrong server",
            "{approval}"
        );
    }
    assert_eq!(origin.connections(), 0);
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
async fn denials_typed_as_the_cards_change_stay_denials_and_lose_no_letters() {
    let origin = Origin::ok().await;
    let gate = gateway(ASK_TO_DELETE, &origin).await;
    let mut held = Vec::new();
    for path in ["/1", "/2", "/3", "/4", "/5"] {
        held.push(hold(&gate, path).await);
    }

    finish(browse(&gate, "denials").await).await;

    assert_denied(&gate, &held, &origin).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_reason_outlasts_a_new_call_a_lost_focus_and_a_failed_denial() {
    let origin = Origin::ok().await;
    let gate = gateway(ASK_TO_DELETE, &origin).await;
    let mut held = vec![hold(&gate, "/5").await];
    let mut browser = browse(&gate, "arrivals").await;

    for paths in [&["/6"][..], &["/7"], &["/8", "/9"]] {
        browser.stdout.wait_for(&format!("hold {}", paths.join(" and "))).await;
        for path in paths {
            held.push(hold(&gate, path).await);
        }
        browser.type_in("\n").await;
    }
    finish(browser).await;

    assert_denied(&gate, &held, &origin).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_reason_outlasts_votes_a_failed_load_and_expiry() {
    let config = "rule = [{ action = 'ask', host = 'api.test', min_approvers = 2 }]";
    let origin = Origin::ok().await;
    let mut gate = gateway(config, &origin).await;
    let admin = gate.admin().await;
    let (kim, lee) = (admin.with_token("kim", "approver").await, admin.with_token("lee", "approver").await);
    let link = kim.post("/v1/sign-in-links", json!({})).await.json();
    let held = [hold(&gate, "/1").await, hold(&gate, "/2").await, hold(&gate, "/3").await];
    let mut browser = browse(&gate, "votes").await;

    browser.stdout.wait_for("give a link for kim").await;
    browser.type_in(&format!("{}\n", link["url"].as_str().unwrap())).await;
    browser.stdout.wait_for("say yes to /3").await;
    lee.post(&format!("/v1/approvals/{}/decision", held[2].1), json!({"answer": "approve"}))
        .await
        .assert_ok();
    browser.type_in("\n").await;
    browser.stdout.wait_for("hold one that expires").await;
    gate.reconfigure(&format!("{config}\napprovals.expire = '5s'")).await;
    let expiring = gate.agent.spawn(call("DELETE", "https://api.test/4"));
    browser.type_in("\n").await;
    finish(browser).await;

    expiring.await.unwrap().assert_refused(403, "approval_expired");
    assert_denied(&gate, &held, &origin).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_reason_outlasts_a_decision_elsewhere_the_end_of_a_run_and_the_back_button() {
    let origin = Origin::ok().await;
    let gate = gateway(ASK_TO_DELETE, &origin).await;
    let (_decided, id) = hold(&gate, "/decided").await;
    let (run, agent) = gate.create_run(&gate.server, &[]).await;
    let _ended = agent.spawn(call("DELETE", "https://api.test/ended"));
    let next = hold(&gate, "/next").await;
    let mut browser = browse(&gate, "interruptions").await;

    browser.stdout.wait_for("decide it elsewhere").await;
    gate.cli(&["approvals", "deny", &id]).await.assert_success();
    browser.type_in("\n").await;
    browser.stdout.wait_for("end its run").await;
    gate.cli(&["runs", "stop", &run]).await.assert_success();
    browser.type_in("\n").await;
    finish(browser).await;

    assert_denied(&gate, &[next], &origin).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn no_text_space_or_enter_approves() {
    let origin = Origin::ok().await;
    let gate = gateway(ASK_TO_DELETE, &origin).await;
    let (_held, id) = hold(&gate, "/held").await;
    let mut browser = browse(&gate, "strays").await;

    browser.stdout.wait_for_start("check that it waits").await;
    assert_eq!((gate.pending_approval().await, origin.connections()), (id, 0));
    browser.type_in("\n").await;
    finish(browser).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_run_shows_what_is_left_and_a_top_up_that_is_tried_again_adds_once() {
    let config = "rule = [{ action = 'allow', host = 'api.test', price_usd = 1 }]
                  budget = [{ owner = '*', monthly_usd = 4 }]";
    let origin = Origin::ok().await;
    let gate = gateway(config, &origin).await;
    gate.agent.send(get("https://api.test/")).await.assert_ok();

    finish(browse(&gate, "money").await).await;

    assert_usd(&gate.show_run().await["budget_usd"], 15.0);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn a_tab_shows_the_name_that_it_decides_under_and_admits_a_failed_sign_out() {
    let mut gate = gateway(ASK_TO_DELETE, &Origin::ok().await).await;
    let kim = gate.admin().await.with_token("kim", "approver").await;
    let link = kim.post("/v1/sign-in-links", json!({})).await.json();
    let (held, _) = hold(&gate, "/held").await;
    let mut browser = browse(&gate, "tabs").await;

    browser.stdout.wait_for("give another link").await;
    browser.type_in(&format!("{}\n", link["url"].as_str().unwrap())).await;
    finish(browser).await;

    assert_contains(held.await.unwrap().message(), "Their reason: wrong server");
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
async fn the_queue_shows_a_diff_tells_calls_apart_moves_on_and_says_how_each_ended() {
    let gate = gateway(cards::ASK_ABOUT_ALL, &Origin::ok().await).await;
    let edit = json!({"path": "src/auth.py", "edits": [{"oldText": "require_admin()\ndrop()", "newText": "drop()"}]});
    let first = gate.agent.spawn(cards::mcp_call("edit_file", &edit));
    gate.pending_approval().await;
    first.abort();
    let mut ids = Vec::new();
    for number in 0..20 {
        let path = format!("{}/db-{number}{}", "/projects".repeat(10), "/versions".repeat(10));
        let (held, id) = hold(&gate, &path).await;
        held.abort();
        ids.push(id);
    }
    let mut browser = browse(&gate, "queue").await;

    browser.stdout.wait_for_start("send the edit again").await;
    gate.agent.send(cards::mcp_call("edit_file", &edit)).await.assert_ok();
    browser.type_in("\n").await;
    browser.stdout.wait_for("deny the second").await;
    gate.cli(&["approvals", "deny", &ids[0]]).await.assert_success();
    browser.type_in("\n").await;

    finish(browser).await;
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn each_of_two_people_sees_whose_turn_it_is() {
    let config = "rule = [{ action = 'ask', host = 'api.test', min_approvers = 2 }]";
    let origin = Origin::ok().await;
    let mut gate = gateway(config, &origin).await;
    let (admin, id) = (gate.admin().await, cards::abandoned(&gate, "/1").await);
    let mut browser = browse(&gate, "turns").await;

    for name in ["kim", "lee"] {
        let link = admin.with_token(name, "approver").await.post("/v1/sign-in-links", json!({})).await.json();
        browser.stdout.wait_for_start(&format!("give a link for {name}")).await;
        browser.type_in(&format!("{}\n", link["url"].as_str().unwrap())).await;
    }
    finish(browser).await;

    assert_eq!(gate.json(&["approvals", "show", &id]).await["decision"]["by"], "kim and lee");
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
