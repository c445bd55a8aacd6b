//! The database as teams really have it: behind PgBouncer, and with a standby that takes over.

use std::fs;

use futures_util::future::join_all;
use tempfile::TempDir;

use super::*;

/// In transaction mode, with fewer connections to the server than its clients have.
async fn pgbouncer(postgres: &Postgres) -> (Process, TempDir, String) {
    let (root, server) = (TempDir::new().unwrap(), postgres.address);
    let address = std::net::TcpListener::bind((server.ip(), 0)).unwrap().local_addr().unwrap();
    let config = format!(
        "[databases]\npostgres = host={ip} port={}\n[pgbouncer]\nlisten_addr = {ip}\nlisten_port = {}\n\
         unix_socket_dir =\nauth_type = plain\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 6\n\
         max_client_conn = 500\nserver_round_robin = 1\nlog_connections = 0\nlog_disconnections = 0\n",
        server.port(),
        address.port(),
        ip = server.ip()
    );
    fs::write(root.path().join("pgbouncer.ini"), config).unwrap();
    fs::write(root.path().join("users"), format!("\"tollgate\" \"{DATABASE_PASSWORD}\"\n")).unwrap();
    let prefix = std::env::var("TOLLGATE_TEST_TOOLS").unwrap() + "/pgbouncer/usr";
    let mut command = tokio::process::Command::new("unshare");
    command.args([
        "--map-user=65534",
        "--map-group=65534",
        &format!("{prefix}/sbin/pgbouncer"),
        "pgbouncer.ini",
    ]);
    command.env("LD_LIBRARY_PATH", format!("{prefix}/lib/{}-linux-gnu", std::env::consts::ARCH));
    command.current_dir(root.path());
    let mut process = Process::spawn(command);
    process.stderr.wait_for("process up").await;
    (process, root, Postgres::url_at(address))
}

#[tokio::test]
#[ignore = "needs PostgreSQL and PgBouncer"]
async fn replicas_work_through_pgbouncer_in_transaction_mode_and_leave_nothing_in_its_connections() {
    let ((origin, _), postgres) = (servers(true).await, Postgres::new().await);
    let (_pgbouncer, _root, url) = pgbouncer(&postgres).await;
    let config = format!("limits = {{ budget_usd = 2.05, requests_per_minute = 1000 }}\n{ASK_TO_DELETE}");
    let gate = installation(&config, &origin, &url).start().await;
    let other = replica(&gate, &url).await;
    let agents = [gate.agent.via(&gate.server), gate.agent.via(&other)];
    let held = agents[1].spawn(call("DELETE", "https://api.test/once"));

    let replies =
        join_all(agents.iter().cycle().take(40).map(|agent| agent.send(Api::Chat.hello(agent)))).await;
    gate.approve(&gate.pending_approval().await).await;

    held.await.unwrap().assert_ok();
    let with_status = |status| replies.iter().filter(|reply| reply.status == status).count();
    assert_eq!((with_status(200), with_status(402)), (20, 20));
    gate.audited_requests(41).await;
    assert_books_agree(&gate).await;
    let left = "SELECT current_setting('statement_timeout'), (SELECT COUNT(*) FROM pg_prepared_statements)";
    (0..6).for_each(|_| assert_eq!(psql(&url, left).trim(), "0|0"));
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_first_host_that_accepts_and_says_nothing_is_passed_over() {
    let (silent, postgres) = (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), Postgres::new().await);
    let url = postgres.url().replace('@', &format!("@{},", silent.local_addr().unwrap()));
    let (origin, _) = servers(true).await;

    let gate = installation("", &origin, &url).start().await;

    gate.agent.send(Api::Chat.hello(&gate.agent)).await.assert_ok();
    assert_usd(&gate.settled_run().await["spent_usd"], CALL_USD);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn a_failover_to_a_synchronous_standby_loses_no_charge_approval_or_record() {
    let ((origin, switch), mut primary) = (servers(true).await, Postgres::new().await);
    let standby = primary.synchronous_standby().await;
    // The standby comes first, and is passed over while it takes no writes.
    let url = primary.url().replace('@', &format!("@{},", standby.address));
    let mut gate = installation(ASK_TO_DELETE, &origin, &url).start().await;
    let (admin, chat) = (gate.admin().await, || gate.agent.spawn(Api::Chat.hello(&gate.agent)));
    chat().await.unwrap().assert_ok();
    switch.send_replace(false);
    let (in_flight, held) = (chat(), gate.agent.spawn(call("DELETE", "https://api.test/once")));
    let id = gate.pending_approval().await;
    until("the call to arrive", || arrived(&origin, CHAT) == 2).await;
    let committed = gate.audit().await;

    primary.crash().await;
    until_readiness(&admin, 503).await;
    switch.send_replace(true);
    assert_eq!(psql(&standby.url(), "SELECT pg_promote()").trim(), "t");

    until_readiness(&admin, 200).await;
    gate.approve(&id).await;
    for call in [in_flight, held, chat()] {
        call.await.unwrap().assert_ok();
    }
    gate.audited_requests(4).await;
    assert!(assert_books_agree(&gate).await.starts_with(&committed));
    assert_usd(&gate.show_run().await["spent_usd"], 3.0 * CALL_USD);
    assert_eq!(arrived(&origin, "/once"), 1);
}
