//! The certificate authority that agents trust.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use crate::support::*;

#[tokio::test]
async fn the_ca_is_made_once_and_signs_what_agents_see() {
    let mut gate = Gateway::to(&Origin::ok().await).await;
    let ca = gate.cli(&["ca"]).await.assert_success().stdout;
    assert_lacks(&ca, "PRIVATE KEY");
    assert_contains(fs::read_to_string(&gate.agent.env["SSL_CERT_FILE"]).unwrap(), ca.trim());

    gate.restart(Signal::TERM).await;

    assert_eq!(gate.cli(&["ca"]).await.stdout, ca);
    let agent = Agent { trust: Trust::pem(&ca), ..gate.agent.clone() };
    agent.send(get("https://api.test/")).await.assert_ok();
    assert_ne!(Tollgate::new("").cli(&["ca"]).await.assert_success().stdout, ca);
}

#[tokio::test]
async fn the_store_and_its_key_are_private_and_the_ca_key_is_sealed() {
    let gate = Tollgate::on_sqlite("").start().await;
    for file in ["state/store.key", "state/tollgate.db"] {
        assert_eq!(fs::metadata(gate.path(file)).unwrap().permissions().mode() & 0o777, 0o600, "{file}");
    }
    assert!(!gate.stored_text().contains("PRIVATE KEY"));
}

#[tokio::test]
async fn the_bundle_keeps_the_system_roots() {
    let tollgate = Tollgate::new("");
    let roots = tollgate.path("origin-ca.pem");
    let gate = tollgate.env("SSL_CERT_FILE", roots.to_str().unwrap()).start().await;
    let unwrapped = |pem: String| pem.split_whitespace().collect::<String>();

    let bundle = fs::read_to_string(&gate.agent.env["SSL_CERT_FILE"]).unwrap();

    assert_contains(unwrapped(bundle), &unwrapped(origin_ca()));
}

#[tokio::test]
async fn a_tunnel_to_an_address_gets_a_certificate_for_that_address() {
    let origin = Origin::ok().await;
    let rule =
        format!("rule = [{{ name = 'ip', action = 'allow', host = '{}', internal = true }}]", origin.address);
    let gate = Tollgate::new(&rule).start().await;
    gate.agent.send(get(&format!("https://{}/", origin.address))).await.assert_ok();
}

#[tokio::test]
async fn nothing_is_served_or_started_when_the_ca_cannot_be_unsealed() {
    let tollgate = Tollgate::on_sqlite(ALLOW_API);
    tollgate.cli(&["ca"]).await.assert_success();
    fs::write(tollgate.path("state/store.key"), "not the key that sealed the CA, but long enough").unwrap();

    let serve =
        tollgate.cli(&["serve"]).await.assert_failure(&["store key", "state/store.key is not the one"]);
    let run = tollgate.run(&[], "echo started").finish().await.assert_code(125);

    assert_lacks(serve.stderr, "listening");
    assert_eq!(run.stdout, "");
}
