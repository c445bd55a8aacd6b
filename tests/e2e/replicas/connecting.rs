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
        (format!("{url}?sslmode=verify-full"), "`sslrootcert`"),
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

/// Connects to it as `db.test`, trusting its own CA, another of the same name, or the system's.
async fn assert_sslmodes(postgres: &Postgres, [ca, other]: [String; 2], has_name: bool) {
    let url = postgres.url().replace(&postgres.address.ip().to_string(), "db.test");
    for (mode, root, failure) in [
        ("verify-full", &*ca, (!has_name).then_some("not valid for name")),
        ("verify-ca", &ca, None),
        ("require", &ca, (!has_name).then_some("not valid for name")),
        ("require", "", Some("`sslrootcert`")),
        ("prefer", "", Some("must be verify-full")),
        ("verify-ca", &other, Some("`sslrootcert`")),
        ("require", &other, Some("`sslrootcert`")),
        ("verify-ca", "", Some("`sslrootcert`")),
    ] {
        let url = format!("{url}?hostaddr={}&sslmode={mode}{root}", postgres.address.ip());
        let listed = Tollgate::new("").on_postgres(&url).cli(&["runs", "list"]).await;
        match failure {
            Some(cause) => listed.assert_failure(&[cause]),
            None => listed.assert_success(),
        };
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL and OpenSSL"]
async fn verify_ca_checks_the_chain_alone_and_no_other_sslmode_checks_less_than_all() {
    let (mut postgres, files) = (Postgres::new().await, Tollgate::new(""));
    let new = "openssl req -new -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    let self_signed =
        |file: &str, name: &str| format!("{new} -x509 -subj /CN={name} -keyout {file}.key -out {file}.crt");
    files.outside(&[self_signed("ca", "CA"), self_signed("other", "CA")].join("; ")).await;
    let signed = |name: &str, flags: &str| {
        let sign = "openssl x509 -req -CA ca.crt -CAkey ca.key -set_serial 2 -out server.crt";
        format!("{new} -subj /CN={name} -keyout server.key | {sign} {flags}")
    };
    files.put("work/plain", "basicConstraints=CA:FALSE");
    files.put("work/named", "subjectAltName=DNS:other.test");
    for (script, root, has_name, protocol) in [
        // As Cloud SQL's.
        (signed("project:instance", "-extfile plain"), "ca", false, "TLSv1.3"),
        (signed("db.test", "-extfile named"), "ca", false, "TLSv1.3"),
        // As in PostgreSQL's manual. Before OpenSSL 3.2, the next two are of version 1.
        (signed("db.test", ""), "ca", true, "TLSv1.3"),
        (signed("db.test", ""), "ca", true, "TLSv1.2"),
        (self_signed("server", "db.test"), "server", true, "TLSv1.3"),
    ] {
        files.outside(&script).await;
        postgres
            .restart_with(&files.text_of("work/server.crt"), &files.text_of("work/server.key"), protocol)
            .await;
        let roots =
            [root, "other"].map(|name| format!("&sslrootcert={}/{name}.crt", files.path("work").display()));
        assert_sslmodes(&postgres, roots, has_name).await;
    }
}
