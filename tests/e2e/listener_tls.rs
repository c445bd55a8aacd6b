//! TLS on the proxy and admin listeners.

use std::fs;

use serde_json::json;
use tokio::net::TcpStream;

use crate::support::*;

pub const TLS: &str = "
    proxy.tls = { cert_file = 'tls.crt', key_file = 'tls.key' }
    admin.tls = { cert_file = 'tls.crt', key_file = 'tls.key' }
";

pub fn certify(tollgate: &Tollgate, name: &str) {
    let (certificate, key) = certificate_for(name);
    fs::write(tollgate.path("tls.crt"), certificate).unwrap();
    fs::write(tollgate.path("tls.key"), key).unwrap();
}

async fn start(origin: &Origin) -> (Gateway, Admin) {
    let tollgate = Tollgate::new(&format!("{TLS}{ALLOW_API}"));
    let tollgate = tollgate.route("api.test:443", origin).route("api.test:80", origin);
    certify(&tollgate, "127.0.0.1");
    let mut process = tollgate.spawn(&["serve"]);
    let address = process.stderr.wait_for("proxy listening on https://").await.parse().unwrap();
    let admin = process.stderr.wait_for("admin listening on https://").await;
    let token = tollgate.cli(&["token"]).await.assert_success().stdout.trim().to_owned();
    let server = Server { process, address };
    let (run, agent) = tollgate.create_run(&server, &[]).await;
    (Gateway { server, run, agent, tollgate }, Admin { address: admin, token })
}

async fn secured(address: impl ToString, name: &str) -> std::io::Result<Wire> {
    let wire = Wire::new(TcpStream::connect(address.to_string()).await?);
    Trust::pem(&origin_ca()).handshake(wire, name, &["h2", "http/1.1"]).await.map(Wire::new)
}

async fn tunnel(gate: &Gateway, http: Http) -> Connection {
    let mut outer = secured(gate.server.address, "127.0.0.1").await.unwrap();
    outer.send(gate.agent.head("CONNECT", "api.test:443", "api.test:443")).await;
    outer.reply_head().await.assert_ok();
    let alpn = if http == Http::Two { "h2" } else { "http/1.1" };
    let inner = gate.agent.trust.handshake(outer, "api.test", &[alpn]).await.unwrap();
    Connection::over(Wire::new(inner), http).await
}

#[tokio::test]
async fn a_tunnel_inside_tls_carries_large_bodies_both_ways() {
    let origin = Origin::new(Transport::Tls, async |seen: Seen| ok(seen.text())).await;
    let (gate, _) = start(&origin).await;
    assert!(gate.agent.env["HTTPS_PROXY"].starts_with("https://"));

    let text = "0123456789".repeat(300_000);
    for http in BOTH_VERSIONS {
        let reply = tunnel(&gate, http).await.send(post("https://api.test/", text.clone())).await;
        assert!(reply.assert_ok().text() == text);
    }
}

#[tokio::test]
async fn the_files_that_an_agent_is_given_vouch_for_the_proxy_too() {
    let tollgate = Tollgate::new(TLS);
    certify(&tollgate, "127.0.0.1");
    // Only certificates are passed on.
    let key = fs::read_to_string(tollgate.path("tls.key")).unwrap();
    fs::write(tollgate.path("origin-ca.pem"), origin_ca() + &key).unwrap();
    let mut sidecar = tollgate.spawn(&["serve", "--sidecar", "shared"]);
    let proxy = sidecar.stderr.wait_for("proxy listening on https://").await;
    let env = tollgate.json(&["runs", "create"]).await["env"].take();

    let created = ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"].map(|name| env[name].as_str().unwrap().into());
    let shared = ["work/shared/ca-bundle.pem", "work/shared/ca.pem"].map(|name| tollgate.path(name));
    for file in [created, shared].concat() {
        let (roots, wire) = (fs::read_to_string(file).unwrap(), TcpStream::connect(&proxy).await.unwrap());
        Trust::pem(&roots).handshake(Wire::new(wire), "127.0.0.1", &["http/1.1"]).await.unwrap();
        assert_lacks(roots, "PRIVATE KEY");
    }
}

#[tokio::test]
async fn in_the_clear_only_probes_are_served() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let (gate, admin) = start(&origin).await;

    let reply = gate.agent.send_raw("GET", "http://api.test/", "api.test").await;
    assert_contains(reply.assert_refused(400, "bad_request").message(), "https://");
    assert_eq!(admin.get("/v1/runs").await.status, 400);
    admin.get("/readyz").await.assert_ok();

    let mut wire = secured(gate.server.address, "127.0.0.1").await.unwrap();
    wire.exchange(gate.agent.head("GET", "http://api.test/", "api.test")).await.assert_ok();
    origin.only_request();
}

#[tokio::test]
async fn the_console_and_the_commands_work_over_tls() {
    let (gate, admin) = start(&Origin::ok().await).await;
    let site = format!("https://{}", admin.address);
    assert!(gate.cli(&["console"]).await.assert_success().stdout.starts_with(&site));

    let mut command = gate.command(&["runs", "list"]);
    command.env("TOLLGATE_URL", &site).env("TOLLGATE_TOKEN", &admin.token);
    assert_contains(Process::spawn(command).finish().await.assert_success().stdout, &gate.run);

    let mut command = gate.command(&["runs", "list"]);
    command.env("TOLLGATE_URL", admin.url("")).env("TOLLGATE_TOKEN", &admin.token);
    Process::spawn(command).finish().await.assert_failure(&["use https://"]);

    let mut browser = Connection::over(secured(&admin.address, "127.0.0.1").await.unwrap(), Http::One).await;
    let stop = || post_json(&format!("{site}/v1/runs/{}/stop", gate.run), json!({})).bearer(&admin.token);
    assert_eq!(browser.send(stop().header("origin", &admin.url(""))).await.status, 403);
    browser.send(stop().header("origin", &site)).await.assert_ok();
}

#[tokio::test]
async fn a_renewed_certificate_is_picked_up_and_a_broken_one_is_not() {
    let (mut gate, admin) = start(&Origin::ok().await).await;
    let mut open = tunnel(&gate, Http::One).await;

    fs::write(gate.path("tls.crt"), certificate_for("renewed.test").0).unwrap();
    assert_contains(gate.server.process.stderr.wait_for("is not the key of").await, "keeping the old");
    secured(gate.server.address, "127.0.0.1").await.unwrap();

    certify(&gate, "renewed.test");
    for address in [gate.server.address.to_string(), admin.address] {
        eventually("the new certificate", async || secured(&address, "renewed.test").await.ok()).await;
    }
    open.send(get("https://api.test/")).await.assert_ok();
}

#[tokio::test]
async fn bad_files_are_named_and_not_quoted() {
    let tollgate = Tollgate::new(TLS);
    for command in ["serve", "check"] {
        certify(&tollgate, "127.0.0.1");
        fs::write(tollgate.path("tls.key"), "-----BEGIN hunter2\n").unwrap();
        let failed = tollgate.cli(&[command]).await.assert_failure(&["`proxy.tls`", "tls.key holds no"]);
        assert_lacks(failed.stderr, "hunter2");
        fs::remove_file(tollgate.path("tls.crt")).unwrap();
        tollgate.cli(&[command]).await.assert_failure(&["cannot read", "tls.crt"]);
    }
}

/// Through `check`, so that nothing listens beyond loopback should the guard be broken.
#[tokio::test]
async fn listening_beyond_loopback_takes_tls_or_leave() {
    for section in ["proxy", "admin"] {
        let open = format!("{section}.listen = '[::]:8899'\n");
        let mut tollgate = Tollgate::new(&open);
        tollgate.cli(&["check"]).await.assert_failure(&[&format!("`{section}.allow_plaintext = true`")]);
        certify(&tollgate, "127.0.0.1");
        for remedy in [&format!("{section}.allow_plaintext = true"), TLS] {
            tollgate.configure(&format!("{open}{remedy}"));
            tollgate.cli(&["check"]).await.assert_success();
        }
    }
}

#[tokio::test]
#[ignore = "needs curl, git, and a network namespace to listen in"]
async fn curl_and_git_use_the_tls_proxy_and_serve_will_not_listen_in_the_clear() {
    let origin = Origin::ok().await;
    let (gate, _) = start(&origin).await;
    let proxy = format!("https://{}@{}", gate.agent.login, gate.server.address);
    let mut curl = gate.other_command("curl", &["-sS", "--proxy", &proxy, "https://api.test/"]);
    curl.arg("--proxy-cacert")
        .arg(gate.path("origin-ca.pem"))
        .arg("--cacert")
        .arg(&gate.agent.env["SSL_CERT_FILE"]);
    assert_eq!(Process::spawn(curl).finish().await.assert_success().stdout, "ok");

    let mut git = gate.other_command("git", &["ls-remote", "https://api.test/repo"]);
    git.envs(&gate.agent.env).env("https_proxy", &proxy);
    Process::spawn(git).finish().await;
    assert!(origin.targets().iter().any(|target| target.starts_with("/repo/info/refs")));

    let open = Tollgate::new("proxy.listen = '0.0.0.0:0'");
    open.cli(&["serve"]).await.assert_failure(&["beyond loopback"]);
}
