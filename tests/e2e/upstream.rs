//! Reaching servers: certificates, pooling, failures and corporate proxies.

use tokio::net::{TcpSocket, TcpStream};

use crate::support::*;

#[tokio::test]
async fn a_server_with_a_bad_certificate_gets_no_request() {
    for transport in [Transport::TlsSelfSigned, Transport::TlsWrongName] {
        let origin = Origin::ok_over(transport).await;
        let gate = Gateway::to(&origin).await;

        let reply = gate.agent.send(get("https://api.test/")).await;

        assert_contains(reply.assert_refused(502, "upstream_failed").message(), "certificate");
        assert!(origin.requests().is_empty());
    }
}

#[tokio::test]
async fn a_private_ca_is_trusted_only_when_listed() {
    let gate = Gateway::with(&format!("upstream.ca_files = []\n{ALLOW_API}"), &Origin::ok().await).await;
    gate.agent.send(get("https://api.test/")).await.assert_refused(502, "upstream_failed");
}

#[tokio::test]
async fn a_dead_server_is_named_along_with_the_cause() {
    // Bound but not listening, so that no other test can be given the port.
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let gate = Tollgate::new(ALLOW_API).route_to("api.test:443", socket.local_addr().unwrap()).start().await;

    let message =
        gate.agent.send(get("https://api.test/")).await.assert_refused(502, "upstream_failed").message();

    assert_contains(&message, "api.test");
    assert_contains(&message, "refused");
}

#[tokio::test]
async fn a_server_that_never_answers_times_out() {
    // Over plain TCP it is silent in the handshake; over TLS, after the request.
    for (transport, limit) in
        [(Transport::Plain, "connect_timeout"), (Transport::TlsHttp1Only, "idle_timeout")]
    {
        let origin = Origin::raw(transport, async |mut wire| drop(wire.rest().await)).await;
        let gate = Gateway::with(&format!("upstream.{limit} = '300ms'\n{ALLOW_API}"), &origin).await;
        gate.agent.send(get("https://api.test/")).await.assert_refused(504, "upstream_timeout");
    }
}

#[tokio::test]
async fn nothing_is_dialled_before_a_request_and_connections_are_reused_after() {
    for http in BOTH_VERSIONS {
        let origin = Origin::ok().await;
        let gate = Gateway::to(&origin).await;
        let mut connection = gate.agent.open("api.test:443", http).await;
        connection.send(get("https://other.test/")).await.assert_refused(400, "bad_request");
        assert_eq!(origin.connections(), 0);

        for _ in 0..20 {
            gate.agent.send_over(http, get("https://api.test/")).await.assert_ok();
        }
        // A request may come just before the last one's connection is back in the pool.
        assert!(origin.connections() <= 3, "{} connections over {http:?}", origin.connections());
    }
}

#[tokio::test]
async fn a_get_that_meets_a_dying_connection_is_sent_again() {
    let gate = Gateway::to(&Origin::forgetful(&Journal::default()).await).await;
    for _ in 0..4 {
        gate.agent.send(get("https://api.test/")).await.assert_ok();
    }
}

#[tokio::test]
async fn a_post_that_was_written_is_never_sent_again() {
    let heads = Journal::default();
    let gate = Gateway::to(&Origin::forgetful(&heads).await).await;
    let mut statuses = Vec::new();

    for _ in 0..6 {
        statuses.push(gate.agent.send(post("https://api.test/charge", "")).await.status);
    }

    assert!(statuses.contains(&502), "{statuses:?}");
    assert_eq!(heads.all().iter().filter(|head| head.starts_with("POST")).count(), 6);
}

#[tokio::test]
async fn a_pooled_connection_that_the_server_has_closed_is_not_used() {
    let origin = Origin::raw(Transport::TlsHttp1Only, async |mut wire| {
        wire.head().await;
        wire.send("HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await;
    })
    .await;
    let gate = Gateway::to(&origin).await;
    for sent in 1..=3 {
        gate.agent.send(post("https://api.test/", "")).await.assert_ok();
        gate.audited_requests(sent).await;
    }
}

/// A corporate proxy that notes each CONNECT, and leads to one origin whatever was asked for.
struct Corporate {
    url: String,
    heads: Journal<String>,
}

impl Corporate {
    async fn before(origin: &Origin) -> Self {
        let (heads, destination) = (Journal::default(), origin.address);
        let journal = heads.clone();
        let proxy = Origin::raw(Transport::Plain, move |mut wire| {
            let journal = journal.clone();
            async move {
                let head = wire.head().await;
                journal.push(head.clone());
                if !head.contains(&basic("corp:p@ss")) {
                    return wire.send("HTTP/1.1 407 Who Are You\r\nContent-Length: 0\r\n\r\n").await;
                }
                wire.send("HTTP/1.1 200 Connection established\r\n\r\n").await;
                let mut server = TcpStream::connect(destination).await.unwrap();
                tokio::io::copy_bidirectional(&mut wire.0, &mut server).await.ok();
            }
        });
        Self { url: format!("http://corp:p%40ss@{}", proxy.await.address), heads }
    }

    fn targets(&self) -> Vec<String> {
        self.heads.all().iter().map(|head| head.split(' ').nth(1).unwrap().to_owned()).collect()
    }
}

/// Allows `api.test` at the origin's own port, so that the name has to be resolved.
async fn start_chained(origin: &Origin, upstream: &str) -> (Gateway, Call) {
    let host = format!("api.test:{}", origin.port());
    let tollgate = Tollgate::new(&format!(
        "upstream = {{ {upstream} }}
         rule = [{{ name = 'api', action = 'allow', host = '{host}', internal = true }}]"
    ));
    tollgate.dns.answer("api.test", &["127.0.0.1"]);
    (tollgate.start().await, get(&format!("https://{host}/")))
}

#[tokio::test]
async fn a_corporate_proxy_is_asked_for_the_vetted_address() {
    let origin = Origin::ok().await;
    let corporate = Corporate::before(&origin).await;
    let (gate, request) = start_chained(&origin, &format!("proxy = '{}'", corporate.url)).await;

    gate.agent.send(request).await.assert_ok();

    assert_eq!(corporate.targets(), [origin.address.to_string()]);
    assert_eq!(origin.only_request().header("proxy-authorization"), None);
}

#[tokio::test]
async fn a_corporate_proxy_is_asked_by_name_only_on_request() {
    let origin = Origin::ok().await;
    let corporate = Corporate::before(&origin).await;
    let upstream = format!("proxy = '{}', proxy_by_name = true", corporate.url);
    let (gate, request) = start_chained(&origin, &upstream).await;

    gate.agent.send(request).await.assert_ok();

    assert_eq!(corporate.targets(), [format!("api.test:{}", origin.port())]);
}

#[tokio::test]
async fn hosts_in_no_proxy_are_dialled_directly() {
    let origin = Origin::ok().await;
    let corporate = Corporate::before(&origin).await;
    let config = format!(
        "upstream = {{ proxy = '{}', no_proxy = ['*.near.test'] }}
         rule = [{{ name = 'all', action = 'allow', host = '*.test' }}]",
        corporate.url
    );
    let gate =
        Tollgate::new(&config).route("a.near.test:443", &origin).route("far.test:443", &origin).start().await;

    gate.agent.send(get("https://a.near.test/")).await.assert_ok();
    assert!(corporate.targets().is_empty());
    gate.agent.send(get("https://far.test/")).await.assert_ok();
    assert_eq!(corporate.targets(), [origin.address.to_string()]);
}

#[tokio::test]
async fn a_corporate_proxys_refusal_is_reported_without_the_password() {
    let origin = Origin::ok().await;
    let url = Corporate::before(&origin).await.url.replace("p%40ss", "hunter2");
    let (gate, request) = start_chained(&origin, &format!("proxy = '{url}'")).await;

    let message = gate.agent.send(request).await.assert_refused(502, "upstream_failed").message();

    assert_contains(&message, "407");
    assert_lacks(message + &gate.server.process.stderr.text(), "hunter2");
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn proxy_variables_are_not_inherited() {
    let origin = Origin::ok().await;
    let corporate = Corporate::before(&origin).await;
    let tollgate = ["HTTPS_PROXY", "https_proxy", "ALL_PROXY"]
        .iter()
        .fold(Tollgate::new(ALLOW_API), |tollgate, name| tollgate.env(name, &corporate.url));
    let gate = tollgate.route("api.test:443", &origin).start().await;

    gate.agent.send(get("https://api.test/")).await.assert_ok();

    assert!(corporate.targets().is_empty());
}

#[tokio::test]
async fn a_name_in_another_script_is_resolved_in_its_ascii_form() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let host = format!("xn--bcher-kva.test:{}", origin.port());
    let tollgate =
        Tollgate::new(&format!("rule = [{{ action = 'allow', host = '{host}', internal = true }}]"));
    tollgate.dns.answer("xn--bcher-kva.test", &["127.0.0.1"]);
    let gate = tollgate.start().await;

    gate.agent.send(get(&format!("http://{host}/"))).await.assert_ok();
}
