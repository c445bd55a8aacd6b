use super::*;

const ROOT: &str = "root-token-0123456789abcdef";

/// A real Vault in its development mode, with KV version 2 at `secret/`.
struct Vault {
    _server: Process,
    home: tempfile::TempDir,
    url: String,
}

impl Vault {
    async fn start() -> Self {
        Self::start_with(&[]).await
    }

    async fn start_with(flags: &[&str]) -> Self {
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let home = tempfile::tempdir().unwrap();
        let mut command = tokio::process::Command::new(tool("vault", "vault"));
        command.args([
            "server",
            "-dev",
            "-dev-root-token-id",
            ROOT,
            "-dev-listen-address",
            &address.to_string(),
        ]);
        command.args(flags).env_clear().env("HOME", home.path());
        let mut server = Process::spawn(command);
        server.stdout.wait_for("Root Token:").await;
        Self { _server: server, home, url: format!("http://{address}") }
    }

    async fn cli(&self, line: &str) -> String {
        let mut command = tokio::process::Command::new(tool("vault", "vault"));
        command.args(line.split(' ')).current_dir(&self.home).env_clear();
        command.env("HOME", self.home.path()).env("VAULT_ADDR", &self.url);
        Process::spawn(command).finish().await.assert_success().stdout.trim().to_owned()
    }
}

#[tokio::test]
#[ignore = "needs Vault"]
async fn a_real_vault_gives_keys_from_both_engines() {
    let (vault, origin) = (Vault::start().await, Origin::ok().await);
    let policy = r#"path "secret/data/agents/*" { capabilities = ["read"] }
                    path "old/kv/*" { capabilities = ["read"] }"#;
    std::fs::write(vault.home.path().join("agents.hcl"), policy).unwrap();
    vault.cli("policy write agents agents.hcl").await;
    vault.cli("secrets enable -path=old/kv -version=1 kv").await;
    vault.cli("kv put old/kv/api key=version-one-0123456789").await;
    vault.cli("kv put secret/agents/api key=version-two-0123456789").await;
    vault.cli("kv put secret/other key=not-for-agents-0123456789").await;
    let token = vault.cli("token create -policy=agents -field=token").await;
    let start = async |path: &str, field: &str| {
        let lines = format!("secret.vault = {{ path = '{path}', field = '{field}' }}\nrefresh = '300ms'");
        with_source(&lines, &origin).env("VAULT_ADDR", &vault.url).env("VAULT_TOKEN", &token).start().await
    };

    assert_eq!(key_sent(&start("old/kv/api", "key").await.agent, &origin).await, "version-one-0123456789");
    let gate = start("secret/agents/api", "key").await;
    assert_eq!(key_sent(&gate.agent, &origin).await, "version-two-0123456789");
    vault.cli("kv put secret/agents/api key=rotated-key-0123456789").await;
    wait_for_key(&gate.agent, &origin, "rotated-key-0123456789").await;

    assert_unavailable(&start("secret/other", "key").await, "403", &token).await;
    assert_unavailable(&start("secret/agents/none", "key").await, "no such secret", &token).await;
    assert_unavailable(&start("secret/agents/api", "yek").await, "no field \"yek\"", "rotated-key").await;
}

#[tokio::test]
async fn it_is_reached_as_upstream_says_and_its_token_is_withheld() {
    let vault = Origin::new(Transport::Tls, async |seen: Seen| {
        assert_eq!(
            (seen.header("x-vault-token"), seen.header("x-vault-namespace")),
            (Some(ROOT), Some("team"))
        );
        match seen.target.as_str() {
            "/v1/sys/internal/ui/mounts/kv/my%20api" => {
                ok(r#"{"data": {"path": "kv/", "options": {"version": "2"}}}"#)
            }
            "/v1/kv/data/my%20api" => ok(r#"{"data": {"data": {"key": "sk-from-vault-0123456789"}}}"#),
            _ => respond(404, &[], full("")),
        }
    });
    let (vault, origin) = (vault.await, Origin::ok_over(Transport::Plain).await);
    let lines = "query = 'key'
        secret.vault = { url = 'https://vault.test', path = 'kv/my api', field = 'key', namespace = 'team', token.env = 'PLAIN' }";
    let tollgate = with_source(lines, &origin).route("vault.test:443", &vault).env("PLAIN", ROOT);

    let finished = tollgate.run(&[], "env; request GET http://api.test/?key=$API_TOKEN").finish().await;

    assert_eq!(origin.targets(), ["/?key=sk-from-vault-0123456789"]);
    assert_lacks(finished.stdout, ROOT);
}

#[tokio::test]
async fn its_token_is_not_sent_in_the_clear() {
    let lines = "secret.vault = { url = 'http://vault.test', path = 'kv/a', field = 'key' }";
    Tollgate::new(&config_with(lines)).cli(&["check"]).await.assert_failure(&["must start with https://"]);
}

const FROM_VAULT: &str = "sk-from-vault-0123456789";

/// A KV engine of version 1.
async fn active_node(transport: Transport) -> Origin {
    Origin::new(transport, async |_| ok(format!(r#"{{"data": {{"key": "{FROM_VAULT}"}}}}"#))).await
}

fn at_vault(vault: &Origin, origin: &Origin) -> Tollgate {
    let tollgate = with_source("secret.vault = { path = 'kv/api', field = 'key' }", origin);
    tollgate.route("vault.test:443", vault).env("VAULT_ADDR", "https://vault.test").env("VAULT_TOKEN", ROOT)
}

#[tokio::test]
async fn the_variables_of_its_own_client_apply_and_its_ca_counts_for_nothing_else() {
    let (vault, origin) = (active_node(Transport::Tls).await, Origin::ok_over(Transport::Plain).await);
    let untrusting = || {
        let mut tollgate = at_vault(&vault, &origin).route("api.test:443", &vault);
        tollgate.always("upstream.ca_files = []");
        tollgate.put("cas/vault.pem", &origin_ca());
        tollgate
    };
    for (variable, path) in
        [("VAULT_CACERT", "cas/vault.pem"), ("VAULT_CAPATH", "cas"), ("BAO_CACERT_BYTES", "")]
    {
        let tollgate = untrusting().env("VAULT_NAMESPACE", "admin/team");
        let value = if path.is_empty() { origin_ca() } else { tollgate.path(path).display().to_string() };
        let gate = tollgate.env(variable, &value).start().await;

        gate.agent.send(get("http://api.test/").bearer(&gate.agent.env["API_TOKEN"])).await.assert_ok();

        assert_eq!(bearer_of(&origin.requests().pop().unwrap()), FROM_VAULT);
        assert_eq!(vault.requests().pop().unwrap().header("x-vault-namespace"), Some("admin/team"));
        gate.agent.send(get("https://api.test/")).await.assert_refused(502, "upstream_failed");
    }
    let relative = untrusting().env("VAULT_CACERT", "../cas/vault.pem");
    assert_unavailable(&relative.start().await, "VAULT_CACERT, by an absolute path", ROOT).await;
}

#[tokio::test]
async fn its_certificate_can_be_for_another_name() {
    let (vault, origin) = (active_node(Transport::TlsWrongName).await, Origin::ok().await);
    assert_unavailable(&at_vault(&vault, &origin).start().await, "not valid for name", ROOT).await;
    let gate = at_vault(&vault, &origin).env("VAULT_TLS_SERVER_NAME", "somebody-else.test").start().await;
    assert_eq!(key_sent(&gate.agent, &origin).await, FROM_VAULT);
}

#[tokio::test]
async fn the_token_follows_a_standby_and_no_other_redirect() {
    let (active, plain) = (active_node(Transport::Tls).await, active_node(Transport::Plain).await);
    let origin = Origin::ok().await;
    let redirected = async |status: u16, location: String| {
        let standby = Origin::new(Transport::Tls, move |seen: Seen| {
            let location = location.replace("/PATH", &seen.target);
            async move { respond(status, &[("location", &location)], full("")) }
        });
        let tollgate = at_vault(&standby.await, &origin).route("active.test:8200", &active);
        tollgate.route("active.test:80", &plain).start().await
    };
    for (status, location, cause) in [
        (307, "http://active.test/PATH".to_owned(), "not https://"),
        (307, format!("http://{}/PATH", plain.address), "not https://"),
        (307, "https://active.test:8200/login?next=/PATH".into(), "another path"),
        (302, "https://active.test:8200/PATH".into(), "status 302"),
        (307, "https://vault.test/PATH".into(), "more than 3 times"),
    ] {
        assert_unavailable(&redirected(status, location).await, cause, ROOT).await;
    }
    assert_eq!((active.connections(), plain.connections()), (0, 0));

    let gate = redirected(307, "https://active.test:8200/PATH".into()).await;

    assert_eq!(key_sent(&gate.agent, &origin).await, FROM_VAULT);
    assert_eq!(active.requests()[0].header("x-vault-token"), Some(ROOT));
}

#[tokio::test]
#[ignore = "needs Vault"]
async fn a_real_vault_that_demands_a_client_certificate_gets_it() {
    let (origin, files) = (Origin::ok().await, Tollgate::new(""));
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let (certificate, key) = certificate_for("127.0.0.1");
    files.put("both.pem", &format!("{certificate}{key}"));
    let [both, ca] = ["both.pem", "origin-ca.pem"].map(|name| files.path(name).display().to_string());
    let listener = format!(
        r#"listener "tcp" {{
             address = "{address}"
             cluster_address = "127.0.0.1:0"
             tls_cert_file = {both:?}
             tls_key_file = {both:?}
             tls_client_ca_file = {ca:?}
             tls_require_and_verify_client_cert = true
           }}"#
    );
    files.put("vault.hcl", &listener);
    let vault = Vault::start_with(&["-config", files.path("vault.hcl").to_str().unwrap()]).await;
    vault.cli(&format!("kv put secret/api key={FROM_VAULT}")).await;
    let tollgate = || {
        let tollgate = with_source("secret.vault = { path = 'secret/api', field = 'key' }", &origin);
        tollgate.env("VAULT_ADDR", &format!("https://{address}")).env("VAULT_TOKEN", ROOT)
    };

    assert_unavailable(&tollgate().start().await, "from Vault", ROOT).await;
    let gate = tollgate().env("VAULT_CLIENT_CERT", &both).env("VAULT_CLIENT_KEY", &both).start().await;
    assert_eq!(key_sent(&gate.agent, &origin).await, FROM_VAULT);
}
