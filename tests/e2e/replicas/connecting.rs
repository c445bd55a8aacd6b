//! Reaching the database: TLS, the password, and the first start.

use futures_util::future::join_all;

use super::*;

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn replicas_that_start_together_on_an_empty_database_make_one_schema_and_one_ca() {
    let (postgres, origin) = (Postgres::new().await, Origin::ok().await);
    let url = postgres.url();
    let tollgate = installation(ALLOW_API, &origin, &url);

    let servers = join_all((0..6).map(|_| replica(&tollgate, &url))).await;

    let (_, agent) = tollgate.create_run(&servers[0], &[]).await;
    for server in &servers {
        agent.via(server).send(get("https://api.test/")).await.assert_ok();
    }
    tollgate.audited_requests(6).await;
    tollgate.assert_audit_verifies().await;
    assert!(!tollgate.path("state/tollgate.db").exists());
    let stranger = Tollgate::new("").on_postgres(&url);
    std::fs::write(stranger.path("shared.key"), "not the key that the others have, but long enough").unwrap();
    stranger.cli(&["serve"]).await.assert_failure(&["store key", "shared.key"]);
    tollgate.tamper("INSERT INTO schema_versions VALUES (99)");
    tollgate.cli(&["serve"]).await.assert_failure(&["upgrade Tollgate"]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn tls_checks_the_certificate_and_no_error_shows_the_password() {
    let (postgres, tollgate) = (Postgres::new().await, Tollgate::new(""));
    let (url, ca) = (postgres.url(), tollgate.path("origin-ca.pem"));
    let verified = format!("{url}?sslmode=verify-full&sslrootcert={}", ca.display());
    let list = async |url: &str| Tollgate::new("").on_postgres(url).cli(&["runs", "list"]).await;

    list(&verified).await.assert_success();

    let ip = postgres.address.ip().to_string();
    for (url, cause) in [
        (format!("{url}?sslmode=require"), "UnknownIssuer"),
        (format!("{}&hostaddr={ip}", verified.replace(&ip, "localhost")), "not valid for name"),
        (url.replace(DATABASE_PASSWORD, &format!("{DATABASE_PASSWORD}x")), "password authentication failed"),
        (format!("{url}_missing"), "does not exist"),
        (format!("{url}?nonsense=1"), "unknown"),
    ] {
        assert_lacks(list(&url).await.assert_failure(&["store.url", cause]).stderr, DATABASE_PASSWORD);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn an_agent_does_not_get_the_variable_that_holds_the_url() {
    let (postgres, origin) = (Postgres::new().await, Origin::ok().await);
    let tollgate = installation("", &origin, &postgres.url());

    let seen = tollgate.run(&[], "env").finish().await.assert_success();

    assert_contains(&seen.stdout, "TOLLGATE_RUN=");
    assert_lacks(seen.stdout + &seen.stderr, DATABASE_PASSWORD);
    tollgate.run(&["--pass-env", "DATABASE"], "env").finish().await.assert_code(125);
}

#[tokio::test]
async fn a_url_needs_a_key_that_replicas_can_share() {
    let tollgate = Tollgate::new("");
    tollgate.write_config("[store]\nurl = 'postgres://tollgate:hunter2@localhost/tollgate'");
    assert_lacks(
        tollgate.cli(&["check"]).await.assert_failure(&["tollgate.toml:1", "store.key"]).stderr,
        "hunter2",
    );
}

#[tokio::test]
async fn a_server_that_never_answers_is_given_up() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let tollgate = Tollgate::new("").on_postgres(&Postgres::url_at(silent.local_addr().unwrap()));
    tollgate.cli(&["serve"]).await.assert_failure(&["PostgreSQL at 127.0.0.1", "did not answer"]);
}
