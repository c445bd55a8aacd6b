//! The ways in which clients address a proxy, and sign in to it.

use crate::support::*;

const GET_ROOT: &str = "GET / HTTP/1.1\r\nHost: api.test\r\n\r\n";

async fn get_root_over_tls(agent: &Agent, tunnel: Wire) -> Reply {
    Wire::new(agent.trust.handshake(tunnel, "api.test", &[]).await.unwrap()).exchange(GET_ROOT).await
}

#[tokio::test]
async fn connect_works_in_http_1_0_without_a_host_header_or_alpn() {
    let gate = Gateway::to(&Origin::ok().await).await;
    let mut wire = gate.agent.dial().await;
    let login = basic(&gate.agent.login);

    wire.send(format!("CONNECT api.test:443 HTTP/1.0\r\nProxy-Authorization: {login}\r\n\r\n")).await;

    wire.reply_head().await.assert_ok();
    get_root_over_tls(&gate.agent, wire).await.assert_ok();
}

#[tokio::test]
async fn a_client_without_a_login_is_challenged_and_can_answer_on_the_same_connection() {
    let gate = Gateway::to(&Origin::ok().await).await;
    let mut wire = gate.agent.dial().await;

    let challenge = wire.exchange("CONNECT api.test:443 HTTP/1.1\r\nHost: api.test:443\r\n\r\n").await;

    challenge.assert_refused(407, "unknown_run");
    assert!(challenge.header("proxy-authenticate").unwrap().starts_with("Basic "));
    wire.send(gate.agent.head("CONNECT", "api.test:443", "api.test:443")).await;
    wire.reply_head().await.assert_ok();
    get_root_over_tls(&gate.agent, wire).await.assert_ok();
}

#[tokio::test]
async fn a_token_works_only_where_it_was_issued() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let (here, elsewhere) = (Gateway::to(&origin).await, Gateway::to(&origin).await);

    for login in [elsewhere.agent.login.clone(), format!("{}x", here.agent.login), "nobody:".to_owned()] {
        let stranger = Agent { login, ..here.agent.clone() };
        stranger.send(get("http://api.test/")).await.assert_refused(407, "unknown_run");
        stranger.send_raw("CONNECT", "api.test:443", "api.test:443").await.assert_refused(407, "unknown_run");
    }
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn many_tunnels_in_a_row_are_not_rate_limited() {
    let gate = Gateway::to(&Origin::ok().await).await;
    for _ in 0..60 {
        gate.agent.send(get("https://api.test/")).await.assert_ok();
    }
}

#[tokio::test]
async fn a_tunnel_to_port_80_carries_plain_http_under_the_same_policy() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let config = "rule = [{ name = 'reads', action = 'allow', host = 'api.test', method = 'GET' }]";
    let gate = Gateway::with(config, &origin).await;
    let mut wire = gate.agent.tunnel("api.test:80").await;

    wire.exchange(GET_ROOT).await.assert_ok();
    wire.exchange(GET_ROOT.replace("GET", "DELETE")).await.assert_refused(403, "policy_denied");

    assert_eq!(origin.only_request().method, "GET");
}

#[tokio::test]
async fn bytes_sent_along_with_connect_are_not_lost() {
    let gate = Gateway::to(&Origin::ok_over(Transport::Plain).await).await;
    let mut wire = gate.agent.dial().await;

    wire.send(gate.agent.head("CONNECT", "api.test:80", "api.test:80") + GET_ROOT).await;

    wire.reply_head().await.assert_ok();
    assert_eq!(wire.reply().await.assert_ok().text(), "ok");
}

#[tokio::test]
async fn an_https_url_sent_in_clear_to_the_proxy_goes_upstream_over_tls() {
    let origin = Origin::ok().await;
    let gate = Gateway::to(&origin).await;
    gate.agent.send_raw("GET", "https://api.test/axios", "api.test").await.assert_ok();
    assert_eq!(origin.targets(), ["/axios"]);
}

#[tokio::test]
async fn a_tunnel_carries_no_protocol_but_http() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let gate = Gateway::to(&origin).await;
    let mut wire = gate.agent.tunnel("api.test:443").await;

    wire.send("SSH-2.0-OpenSSH_9.6\r\n\r\n").await;
    wire.rest().await;

    assert_eq!(origin.connections(), 0);
}

const PINNED: &str = "rule = [{ name = 'pinned', action = 'allow', host = 'api.test', intercept = false }]";

#[tokio::test]
async fn without_interception_the_client_sees_the_servers_own_certificate() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(PINNED, &origin).await;
    let pinning = Agent { trust: Trust::pem(&origin_ca()), ..gate.agent.clone() };

    pinning.send(get("https://api.test/")).await.assert_ok();

    gate.agent.send(get("https://other.test/")).await.assert_refused(403, "policy_denied");
    assert!(gate.audited_requests(2).await.iter().any(|record| record["rule"] == "pinned"));
}

#[tokio::test]
async fn without_interception_the_server_name_must_still_be_the_host_that_was_allowed() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(PINNED, &origin).await;
    let tunnel = gate.agent.tunnel("api.test:443").await;

    let fronted = Trust::pem(&origin_ca()).handshake(tunnel, "other.test", &[]).await;

    assert!(fronted.is_err(), "the handshake reached the server");
}

#[tokio::test]
async fn a_rule_without_interception_cannot_look_at_more_than_the_host() {
    for extra in ["path = '/safe/**'", "method = 'GET'"] {
        let config = PINNED.replace("intercept", &format!("{extra}, intercept"));
        Tollgate::new(&config).cli(&["serve"]).await.assert_failure(&["intercept"]);
    }
}

#[tokio::test]
async fn no_unread_wildcard_may_cover_a_metered_host() {
    let meter = "meter = [{ host = 'llm.corp.test:8443', api = 'openai' }]";
    for (how, host, covered) in [
        ("intercept = false", "*", Some("api.openai.com")),
        ("intercept = false", "*.googleapis.com", Some("generativelanguage.googleapis.com")),
        ("intercept = false", "*.us-east-1.amazonaws.com", Some("bedrock-runtime.us-east-1.amazonaws.com")),
        ("intercept = false", "*.corp.test:*", Some("llm.corp.test:8443")),
        ("protocol = 'tcp'", "*.corp.test:8443", Some("llm.corp.test:8443")),
        ("intercept = false", "*.s3.amazonaws.com", None),
        ("intercept = false", "storage.googleapis.com", None),
        ("protocol = 'tcp'", "*.corp.test:5432", None),
        ("intercept = true", "*.googleapis.com", None),
    ] {
        let config =
            format!("{meter}\nprofile.other.rule = [{{ action = 'allow', host = '{host}', {how} }}]");
        let checked = Tollgate::new(&config).cli(&["check"]).await;
        match covered {
            Some(covered) => checked.assert_failure(&[&format!("covers the metered host {covered},")]),
            None => checked.assert_success(),
        };
    }
    let flagged = Tollgate::new(meter).run(&["--allow-tcp", "*.test:8443"], "true").finish().await;
    flagged.assert_failure(&["covers the metered host llm.corp.test:8443"]);
}
