//! Replicas that die or are cut off, a database that crashes, and commits whose answer is lost.

use std::cell::Cell;

use futures_util::future::join_all;

use super::line::{Fault, Line};
use super::*;

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_killed_replica_loses_no_approval_and_its_reservations_are_charged() {
    let (origin, switch) = servers(false).await;
    let team = Team::start(&format!("limits.budget_usd = 100\n{ASK_TO_DELETE}"), &origin).await;
    let [first, second, doomed] = team.agents();
    let delete = || call("DELETE", "https://api.test/once");
    let mut lost = vec![doomed.spawn(delete())];
    let id = team.gate.pending_approval().await;
    lost.extend((0..10).map(|_| doomed.spawn(Api::Chat.hello(&doomed))));
    let kept: Vec<_> =
        (0..20).map(|index| [&first, &second][index % 2].spawn(Api::Chat.hello(&first))).collect();
    until("the calls to arrive", || arrived(&origin, CHAT) == 30).await;
    let committed = team.gate.audit().await;

    team.others[1].process.signal(Signal::KILL);
    lost.iter().for_each(|call| call.abort());
    switch.send_replace(true);

    for reply in join_all(kept).await {
        reply.unwrap().assert_ok();
    }
    team.gate.approve(&id).await;
    second.send(delete()).await.assert_ok();
    let records = assert_books_agree(&team.gate).await;
    assert!(records.starts_with(&committed));
    let settled = of_kind(&records, "settled");
    assert_eq!((settled.len(), arrived(&origin, "/once")), (10, 1));
    for record in settled {
        assert_eq!(
            (&record["flags"][0], &record["cost_usd"]),
            (&"estimated".into(), &record["reserved_usd"])
        );
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_crash_of_the_database_under_load_refuses_calls_and_loses_nothing() {
    let (origin, _) = servers(true).await;
    let mut team = Team::start(&format!("limits.budget_usd = 1000\n{ASK_TO_DELETE}"), &origin).await;
    let (admin, agents) = (team.gate.admin().await, team.agents());
    let held = agents[1].spawn(call("DELETE", "https://api.test/once"));
    let id = team.gate.pending_approval().await;
    let (replies, is_over) = (Journal::default(), Cell::new(false));
    let answered = || replies.all().iter().filter(|status| **status == 200).count();

    let load = join_all(agents.iter().cycle().take(9).map(async |agent| {
        let mut connection = agent.open("api.openai.com:443", Http::One).await;
        for _ in (0..5000).take_while(|_| !is_over.get()) {
            replies.push(connection.send(Api::Chat.hello(agent)).await.status);
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    }));
    let outage = async {
        until("load", || answered() > 50).await;
        let committed = team.gate.audit().await;
        team.postgres.crash().await;
        until_readiness(&admin, 503).await;
        let refusal = agents[0].send(get("https://api.test/down")).await;
        assert_lacks(refusal.assert_refused(503, "unavailable").text(), DATABASE_PASSWORD);
        admin.get("/healthz").await.assert_ok();
        team.postgres.start().await;
        until_readiness(&admin, 200).await;
        let before = answered();
        until("load", || answered() > before + 50).await;
        is_over.set(true);
        committed
    };
    let (_, committed) = tokio::join!(load, outage);

    team.gate.approve(&id).await;
    patiently("the held call", held).await.unwrap().assert_ok();
    assert!(replies.all().iter().all(|status| [200, 503].contains(status)));
    assert_eq!([CHAT, "/once", "/down"].map(|target| arrived(&origin, target)), [answered(), 1, 0]);
    let expected = replies.all().len() + 2;
    assert_eq!(team.gate.audited_requests(expected).await.len(), expected);
    assert!(assert_books_agree(&team.gate).await.starts_with(&committed));
    assert_usd(&team.gate.show_run().await["spent_usd"], answered() as f64 * CALL_USD);
    assert_lacks(team.gate.server.process.stderr.text(), DATABASE_PASSWORD);
}

/// A gateway, and a second replica that reaches the database over a line.
async fn over_a_line(config: &str, origin: &Origin) -> (Postgres, Gateway, Line, Server) {
    let postgres = Postgres::new().await;
    let gate = installation(config, origin, &postgres.url()).start().await;
    let line = Line::to(&postgres).await;
    let far = replica(&gate, &line.url).await;
    (postgres, gate, line, far)
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_commit_whose_answer_is_lost_counts_once_and_fails_no_call() {
    let (origin, _) = servers(true).await;
    let (_postgres, gate, line, far) = over_a_line(ASK_TO_DELETE, &origin).await;
    let agent = gate.agent.via(&far);
    line.set(Fault::LosesAnswers);

    for _ in 0..4 {
        let held = agent.spawn(call("DELETE", "https://api.test/approved"));
        agent.send(Api::Chat.hello(&agent)).await.assert_ok();
        agent.send(get("https://api.test/")).await.assert_ok();
        gate.approve(&gate.pending_approval().await).await;
        held.await.unwrap().assert_ok();
    }

    assert!(line.losses() >= 8, "{} answers were lost", line.losses());
    assert_eq!(gate.audited_requests(12).await.len(), 12);
    let records = assert_books_agree(&gate).await;
    assert_eq!((of_kind(&records, "approval_used").len(), arrived(&origin, "/approved")), (4, 4));
    assert_usd(&gate.show_run().await["spent_usd"], 4.0 * CALL_USD);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_commit_that_never_arrives_releases_no_call_and_loses_no_record() {
    let (origin, _) = servers(true).await;
    let (_postgres, gate, line, far) = over_a_line("", &origin).await;
    let agent = gate.agent.via(&far);
    line.set(Fault::LosesCommits);

    let mut statuses = Vec::new();
    while line.losses() < 8 && statuses.len() < 5000 {
        statuses.push(agent.send(Api::Chat.hello(&agent)).await.status);
    }
    line.set(Fault::None);

    let with_status = |wanted| statuses.iter().filter(|status| **status == wanted).count();
    assert!(line.losses() >= 8 && with_status(200) + with_status(503) == statuses.len(), "{statuses:?}");
    assert_eq!(arrived(&origin, CHAT), with_status(200));
    assert_eq!(gate.audited_requests(statuses.len()).await.len(), statuses.len());
    assert_books_agree(&gate).await;
    assert_usd(&gate.show_run().await["spent_usd"], with_status(200) as f64 * CALL_USD);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_replica_that_is_cut_off_is_charged_once_and_cannot_pass_the_budget() {
    let (origin, switch) = servers(false).await;
    let config = format!("limits.budget_usd = 0.25\n{ALLOW_API}");
    let (_postgres, gate, line, mut far) = over_a_line(&config, &origin).await;
    let (agent, admin) = (gate.agent.via(&far), admin_of(&mut far, &gate).await);
    let calls = [(); 2].map(|()| agent.spawn(Api::Chat.hello(&agent)));
    until("the calls to arrive", || arrived(&origin, CHAT) == 2).await;
    let reserved = gate.show_run().await["reserved_usd"].clone();

    line.set(Fault::Silent);

    until_readiness(&admin, 503).await;
    agent.send(get("https://api.test/cut-off")).await.assert_refused(503, "unavailable");
    assert_eq!(gate.settled_run().await["spent_usd"], reserved);
    gate.agent.send(Api::Chat.hello(&agent)).await.assert_refused(402, "budget_exhausted");

    line.set(Fault::None);
    switch.send_replace(true);

    for reply in join_all(calls).await {
        reply.unwrap().assert_ok();
    }
    until_readiness(&admin, 200).await;
    agent.send(Api::Chat.hello(&agent)).await.assert_refused(402, "budget_exhausted");
    gate.audited_requests(5).await;
    assert_books_agree(&gate).await;
    assert_eq!(gate.show_run().await["spent_usd"], reserved);
    assert_eq!([CHAT, "/cut-off"].map(|target| arrived(&origin, target)), [2, 0]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_replica_that_sleeps_through_a_rotation_of_the_key_writes_nothing_under_the_old_one() {
    let ((origin, switch), postgres) = (servers(false).await, Postgres::new().await);
    let mut gate = installation("", &origin, &postgres.url()).start().await;
    let mut sleeper = replica(&gate, &postgres.url()).await;
    let _open = gate.agent.via(&sleeper).spawn(Api::Chat.hello(&gate.agent));
    until("the call to arrive", || arrived(&origin, CHAT) == 1).await;
    sleeper.process.signal(Signal::STOP);
    switch.send_replace(true);
    std::fs::write(gate.path("next.key"), "the next key, which is at least 32 bytes long").unwrap();
    gate.tollgate.always("store.next_key.file = 'next.key'");
    gate.restart(Signal::TERM).await;
    // Its reservation is charged once it counts as dead.
    gate.settled_run().await;
    gate.cli(&["store", "rotate-key"]).await.assert_success();
    std::fs::copy(gate.path("next.key"), gate.path("shared.key")).unwrap();
    gate.restart(Signal::TERM).await;

    sleeper.process.signal(Signal::CONT);

    sleeper.process.finish().await.assert_failure(&["lacks the new one"]);
    assert_books_agree(&gate).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_call_that_waits_for_money_at_a_paused_replica_joins_the_queue_again() {
    let ((origin, switch), postgres) = (servers(false).await, Postgres::new().await);
    let gate = installation("limits.budget_usd = 0.15", &origin, &postgres.url()).start().await;
    let sleeper = replica(&gate, &postgres.url()).await;
    let _open = gate.agent.spawn(Api::Chat.hello(&gate.agent));
    until("the call to arrive", || arrived(&origin, CHAT) == 1).await;
    let waiter = gate.agent.via(&sleeper).spawn(Api::Chat.hello(&gate.agent));
    until("the next to wait", || gate.rows_in("spend_queue") == 1).await;

    sleeper.process.signal(Signal::STOP);
    until("the replica to count as dead", || gate.rows_in("spend_queue") == 0).await;
    let signalled = "SELECT COUNT(*) FROM signals WHERE topic LIKE 'rsv%'";
    assert_eq!(psql(&postgres.url(), signalled).trim(), "1");
    sleeper.process.signal(Signal::CONT);

    until("the call to wait again", || gate.rows_in("spend_queue") == 1).await;
    gate.cli(&["runs", "top-up", &gate.run, "1"]).await.assert_success();
    switch.send_replace(true);
    waiter.await.unwrap().assert_ok();
}
