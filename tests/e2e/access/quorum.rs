//! Rules that name their approvers, need two of them, or exclude the run's owner.

use super::*;

const ASKS: &str = "Approve? [y/r/n/s]";

fn demanding(keys: &str) -> String {
    ASK_TO_DELETE.replace("method = 'DELETE'", &format!("method = 'DELETE', {keys}"))
}

async fn approvers<const N: usize>(admin: &Admin, names: [&str; N]) -> [Admin; N] {
    let mut all = Vec::new();
    for name in names {
        all.push(admin.with_token(name, "approver").await);
    }
    all.try_into().ok().unwrap()
}

#[tokio::test]
async fn only_a_named_person_approves_and_a_stated_name_is_no_proof() {
    let origin = Origin::ok().await;
    let (gate, admin) = start(&demanding("approvers = ['kim', 'operator', 'claimed']"), &origin).await;
    let ([kim, lee], boss) =
        (approvers(&admin, ["kim", "lee"]).await, admin.with_token("boss", "admin").await);
    let held = delete(&gate.agent, "/one");
    let id = gate.pending_approval().await;

    assert_problem(approve(&lee, &id, "once").await, 403, "one person among kim, operator, claimed");
    assert_problem(approve(&boss, &id, "run").await, 403, "boss cannot approve");
    assert_problem(approve(&admin, &id, "once").await, 403, "not proved");
    gate.cli(&["approvals", "approve", &id]).await.assert_failure(&["not proved"]);
    let console = Session::from(sign_in(&admin, json!({"token": admin.token, "by": "kim"})).await);
    let path = format!("/v1/approvals/{id}/decision");
    assert_problem(console.post(&admin, &path, json!({"answer": "approve"})).await, 403, "not proved");
    assert_eq!(origin.connections(), 0);
    approve(&kim, &id, "once").await.assert_ok();
    held.await.unwrap().assert_ok();

    let held = delete(&gate.agent, "/two");
    laptop(&lee).json(&["approvals", "deny", &gate.pending_approval().await]).await;
    held.await.unwrap().assert_refused(403, "approval_denied");
}

#[tokio::test]
async fn two_people_are_two_names_and_neither_is_the_owner() {
    let origin = Origin::ok().await;
    let (gate, admin) = start(&demanding("min_approvers = 2, exclude_owner = true"), &origin).await;
    let [owner, kim, kim_again, lee] = approvers(&admin, ["owner", "kim", "kim", "lee"]).await;
    let (run, _) = laptop(&admin.with_token("owner", "launcher").await).create_run(&gate.server, &[]).await;
    let (_, child) = gate.create_run(&gate.server, &["--parent", &run]).await;
    let held = delete(&child, "/");
    let id = gate.pending_approval().await;

    assert_problem(approve(&owner, &id, "once").await, 403, "two people, other than the run's owner");
    let first = laptop(&kim).cli(&["approvals", "approve", &id]).await.assert_success();
    assert_contains(first.stdout, "kim said yes, and it is waiting for somebody else");
    assert_problem(approve(&kim_again, &id, "once").await, 403, "already approved");
    assert_eq!((gate.approvals().await.len(), origin.connections()), (1, 0));
    assert_eq!(approve(&lee, &id, "once").await.json()["state"], "approved");

    held.await.unwrap().assert_ok();
    assert_eq!(gate.audited_requests(1).await[0]["approver"], "kim and lee");
    let mut votes = gate.audit().await;
    votes.retain(|record| record["kind"] == "approval_voted");
    assert_eq!(column(&json!(votes), "via"), ["cli", "api"]);
}

#[tokio::test]
async fn a_grant_for_the_run_needs_as_many_people_as_one_call() {
    let origin = Origin::ok().await;
    let (gate, admin) = start(&demanding("min_approvers = 2"), &origin).await;
    let [kim, lee] = approvers(&admin, ["kim", "lee"]).await;
    for (first, second, agreed) in [("run", "once", "once"), ("once", "run", "once"), ("run", "run", "run")] {
        let held = delete(&gate.agent, "/");
        let id = gate.pending_approval().await;
        assert_eq!(approve(&kim, &id, first).await.json()["state"], "pending");
        assert_eq!(approve(&lee, &id, second).await.json()["decision"]["scope"], agreed);
        held.await.unwrap().assert_ok();
    }
    delete(&gate.agent, "/").await.unwrap().assert_ok();
}

#[tokio::test]
async fn every_rule_that_holds_a_call_must_get_its_own_people() {
    let config = "rule = [
        { name = 'legal', action = 'ask', always = true, approvers = '*@legal.test' },
        { name = 'deletes', action = 'ask', host = 'api.test', approvers = 'kim' },
    ]";
    let (gate, admin) = start(config, &Origin::ok().await).await;
    let [kim, one, two] = approvers(&admin, ["kim", "one@legal.test", "two@legal.test"]).await;
    let held = delete(&gate.agent, "/");
    let id = gate.pending_approval().await;
    for (caller, state) in [(one, "pending"), (two, "pending"), (kim, "approved")] {
        assert_eq!(approve(&caller, &id, "once").await.json()["state"], state);
    }
    held.await.unwrap().assert_ok();
}

#[tokio::test]
async fn an_approval_or_grant_from_before_a_rule_was_tightened_releases_nothing() {
    let origin = Origin::ok().await;
    let (mut gate, admin) = start(ASK_TO_DELETE, &origin).await;
    let abandoned = delete(&gate.agent, "/");
    let old = gate.pending_approval().await;
    abandoned.abort();
    gate.reconfigure(&demanding("min_approvers = 2")).await;
    let _resent = delete(&gate.agent, "/");
    eventually("a second question", async || (gate.approvals().await.len() == 2).then_some(())).await;

    approve(&admin, &old, "run").await.assert_ok();

    assert_eq!(gate.approvals().await[0]["concerns"][0]["quorum"]["min_approvers"], 2);
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn slack_counts_a_member_as_the_person_whom_the_config_names() {
    let (slack, origin) = (Slack::start().await, Origin::ok().await);
    let config = demanding("min_approvers = 2")
        + "[approvals.slack]
           token = { env = 'BOT' }
           signing_secret = { env = 'SIGNING' }
           channel = 'C1'
           approvers = ['U1', 'U2']
           names = { U1 = 'kim' }";
    let tollgate = Tollgate::new(&config.replace("approvals.unattended = 'wait'", ""));
    let mut gate = slack.serve(tollgate).route("api.test:443", &origin).start().await;
    let admin = gate.admin().await;
    let [kim, lee] = approvers(&admin, ["kim", "lee"]).await;
    let held = delete(&gate.agent, "/");
    let (message, id) = (slack.call("chat.postMessage", 0).await, gate.pending_approval().await);
    assert_contains(message.to_string(), "two people");

    for (index, (member, told)) in
        [("U2", "not proved"), ("U1", "kim said yes"), ("U1", "already")].iter().enumerate()
    {
        let click = click(&message, "Approve once", member, None);
        admin
            .send(signed_click(&admin.url("/slack/interactions"), &click, SIGNING_SECRET, 0))
            .await
            .assert_ok();
        assert_contains(slack.call("chat.postEphemeral", index).await.to_string(), told);
    }

    assert_problem(approve(&kim, &id, "once").await, 403, "already approved");
    approve(&lee, &id, "once").await.assert_ok();
    held.await.unwrap().assert_ok();
}

#[tokio::test]
async fn a_terminal_is_held_to_the_rule_and_is_not_asked_twice() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let mut gate = Tollgate::new(&demanding("min_approvers = 2")).route("api.test:80", &origin).start().await;
    let [kim, lee] = approvers(&gate.admin().await, ["kim", "lee"]).await;
    let mut local = gate.on_terminal("agent", "echo status $(request DELETE http://api.test/doc)");
    local.answer(ASKS, "y").await;
    local.shows("not proved").await;

    let far = laptop(&kim);
    let mut watching = far.on_terminal("tollgate approvals watch", "");
    watching.answer(ASKS, "y").await;
    watching.shows("kim said yes").await;
    assert_eq!(origin.connections(), 0);
    approve(&lee, &gate.pending_approval().await, "once").await.assert_ok();

    local.shows("status 200").await;
    assert_eq!(local.text().matches(ASKS).count(), 1);
}

#[tokio::test]
async fn a_demand_that_can_do_nothing_is_an_error() {
    for (config, named) in [
        ("rule = [{ action = 'allow', min_approvers = 2 }]", "only with `action = \"ask\"`"),
        ("rule = [{ action = 'ask', min_approvers = 2, approvers = 'kim' }]", "fewer people"),
        ("rule = [{ action = 'ask', approvers = [] }]", "fewer people"),
        ("rule = [{ action = 'ask', approvers = '*' }]", "group:sre"),
        ("access.launcher = [{ members = 'kim', profiles = 'defualt' }]", "no profile"),
        ("access.oidc = { issuer = 'http://login.test', client_id = 'x' }", "https://"),
    ] {
        Tollgate::new(config).cli(&["check"]).await.assert_failure(&[named]);
    }
}
