//! What one replica decides holds at all of them.

use futures_util::future::join_all;
use serde_json::json;

use super::*;

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn three_hundred_calls_at_three_replicas_fill_one_budget_and_do_not_pass_it() {
    let (origin, _) = servers(true).await;
    let team = Team::start("limits.budget_usd = 10.05", &origin).await;
    let agents = team.agents();

    let replies =
        join_all(agents.iter().cycle().take(300).map(|agent| agent.send(Api::Chat.hello(agent)))).await;

    let with_status = |status| replies.iter().filter(|reply| reply.status == status).count();
    assert_eq!((with_status(200), with_status(402), arrived(&origin, CHAT)), (100, 200, 100));
    team.gate.audited_requests(300).await;
    assert_usd(&team.gate.settled_run().await["spent_usd"], 100.0 * CALL_USD);
    assert_books_agree(&team.gate).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_decision_at_one_replica_releases_one_of_the_copies_held_at_the_others() {
    let origin = Origin::ok().await;
    let mut team = Team::start(ASK_TO_DELETE, &origin).await;
    let admin = team.gate.admin().await;
    let agents = &team.agents()[1..];
    let copies: Vec<_> =
        agents.iter().cycle().take(6).map(|agent| agent.spawn(call("DELETE", "https://api.test/"))).collect();
    let id = team.gate.pending_approval().await;
    eventually("every copy", async || (team.gate.approvals().await[0]["copies"] == 6).then_some(())).await;

    admin.post(&format!("/v1/approvals/{id}/decision"), json!({"answer": "approve"})).await.assert_ok();

    let replies: Vec<_> = join_all(copies).await.into_iter().map(Result::unwrap).collect();
    let superseded = replies.iter().filter(|reply| reply.reason() == Some("superseded")).count();
    assert_eq!((superseded, origin.requests().len()), (5, 1));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_stop_at_one_replica_ends_the_calls_at_all() {
    let (origin, _switch) = servers(false).await;
    let mut team = Team::start(ALLOW_API, &origin).await;
    let admin = team.gate.admin().await;
    let calls = team.agents().map(|agent| agent.spawn(Api::Chat.hello(&agent)));
    until("the calls to arrive", || arrived(&origin, CHAT) == 3).await;

    let mut stop = team.gate.command(&["runs", "stop", &team.gate.run]);
    stop.env("TOLLGATE_URL", admin.url("")).env("TOLLGATE_TOKEN", &admin.token);
    Process::spawn(stop).finish().await.assert_success();

    for (agent, call) in team.agents().iter().zip(calls) {
        patiently("a call to end", call).await.unwrap().assert_refused(403, "run_ended");
        agent.send_raw("GET", "http://api.test/", "api.test").await.assert_refused(403, "run_ended");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn marks_counts_and_sign_ins_are_shared() {
    let config = r#"
        limits.max_requests = 3
        rule = [
            { action = 'deny', host = 'api.test', method = 'POST', when = '"untrusted" in run.marks' },
            { action = 'allow', host = 'api.test', path = '/inbox', marks = 'untrusted' },
            { action = 'allow', host = 'api.test' },
        ]"#;
    let origin = Origin::ok().await;
    let mut team = Team::start(config, &origin).await;
    let [first, second, third] = team.agents();

    first.send(post("https://api.test/", "")).await.assert_ok();
    second.send(get("https://api.test/inbox")).await.assert_ok();
    first.send(post("https://api.test/", "")).await.assert_refused(403, "policy_denied");
    third.send(get("https://api.test/")).await.assert_ok();
    first.send(get("https://api.test/")).await.assert_refused(403, "limit_reached");

    let (here, there) = (team.gate.admin().await, admin_of(&mut team.others[0], &team.gate).await);
    let link = here.post("/v1/sign-in-links", json!({})).await.json();
    let code = json!({"code": link["url"].as_str().unwrap().split_once("#code=").unwrap().1});
    let sign_in = async |admin: &Admin| {
        admin.send(post_json(&admin.url("/v1/sign-in"), &code).header("origin", &admin.url(""))).await.status
    };
    assert_eq!((sign_in(&there).await, sign_in(&here).await), (200, 401));
}
