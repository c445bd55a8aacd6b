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
        command.env_clear().env("HOME", home.path());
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
