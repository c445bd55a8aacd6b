//! Ordinary requests and replies pass unchanged.

use http::Version;

use crate::support::*;

#[tokio::test]
async fn every_pairing_of_http_versions_carries_a_request_and_its_reply() {
    for (server, client, upstream) in [
        (Transport::Tls, Http::One, Version::HTTP_11),
        (Transport::Tls, Http::Two, Version::HTTP_2),
        (Transport::TlsHttp1Only, Http::One, Version::HTTP_11),
        (Transport::TlsHttp1Only, Http::Two, Version::HTTP_11),
    ] {
        let origin = Origin::new(server, async |_| respond(201, &[("x-made", "yes")], full("made"))).await;
        let gate = Gateway::to(&origin).await;
        let request = post("https://api.test/things?a=1&b=%20", "thing").header("x-mine", "kept");

        let reply = gate.agent.send_over(client, request).await;

        assert_eq!((reply.status, reply.header("x-made"), &*reply.text()), (201, Some("yes"), "made"));
        let seen = origin.only_request();
        assert_eq!((&*seen.method, &*seen.target, seen.version), ("POST", "/things?a=1&b=%20", upstream));
        assert_eq!((seen.header("x-mine"), &*seen.text()), (Some("kept"), "thing"));
    }
}

#[tokio::test]
async fn plain_http_is_forwarded_in_origin_form() {
    let origin = Origin::raw(Transport::Plain, async |mut wire| {
        let head = wire.head().await;
        wire.send(format!("HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{head}")).await;
    })
    .await;
    let gate = Gateway::to(&origin).await;
    let request = gate.agent.head("GET", "http://api.test/a?b", "api.test");

    let reply = gate.agent.dial().await.exchange(request.replace("Host:", "X-odd-CASE: 1\r\nHost:")).await;

    assert!(reply.assert_ok().text().starts_with("GET /a?b HTTP/1.1\r\n"), "{reply:?}");
    assert_contains(reply.text(), "X-odd-CASE: 1\r\n");
    assert_lacks(reply.text().to_lowercase(), "proxy-authorization");
}

#[tokio::test]
async fn percent_encoding_is_preserved() {
    let origin = Origin::ok().await;
    let gate = Gateway::to(&origin).await;
    for http in BOTH_VERSIONS {
        gate.agent.send_over(http, get("https://api.test/@scope%2Fname/%7e%2f?q=a%2Fb+c")).await.assert_ok();
    }
    assert_eq!(origin.targets(), ["/@scope%2Fname/%7e%2f?q=a%2Fb+c"; 2]);
}

#[tokio::test]
async fn content_encoding_is_kept_both_ways() {
    let origin = Origin::new(Transport::Tls, async |seen| {
        respond(200, &[("content-encoding", "gzip")], full(seen.body.clone()))
    })
    .await;
    let gate = Gateway::to(&origin).await;
    let packed = gzip(b"want 1234");
    let request = post("https://api.test/git-upload-pack", packed.clone())
        .header("content-encoding", "gzip")
        .header("accept-encoding", "deflate, gzip");

    let reply = gate.agent.send(request).await;

    let seen = origin.only_request();
    assert_eq!(seen.header("accept-encoding"), Some("deflate, gzip"));
    for content in [&seen.content, &reply.content] {
        assert_eq!((content.header("content-encoding"), &*content.body), (Some("gzip"), &*packed));
    }
}

#[tokio::test]
async fn only_hop_by_hop_headers_are_stripped() {
    const HEADERS: [(&str, &str); 4] =
        [("connection", "x-hop"), ("x-hop", "1"), ("keep-alive", "timeout=5"), ("x-end-to-end", "1")];
    let origin = Origin::new(Transport::Tls, async |_| respond(200, &HEADERS, full("ok"))).await;
    let gate = Gateway::to(&origin).await;
    let request = get("https://api.test/")
        .header("proxy-connection", "keep-alive")
        .header("proxy-authorization", &basic(&gate.agent.login));

    let reply = gate.agent.send(HEADERS.iter().fold(request, |call, (k, v)| call.header(k, v))).await;

    for content in [&origin.only_request().content, &reply.content] {
        assert_eq!(content.header("x-end-to-end"), Some("1"));
        for name in ["x-hop", "keep-alive", "proxy-connection", "proxy-authorization"] {
            assert_eq!(content.header(name), None, "{name}");
        }
    }
}

#[tokio::test]
async fn the_default_port_is_not_added_to_the_host_header() {
    let origin = Origin::ok_over(Transport::TlsHttp1Only).await;
    let gate = Gateway::to(&origin).await;
    for http in BOTH_VERSIONS {
        gate.agent.send_over(http, get("https://api.test/signed")).await.assert_ok();
    }
    let hosts: Vec<_> = origin.requests().iter().map(|seen| seen.headers["host"].clone()).collect();
    assert_eq!(hosts, ["api.test"; 2]);
}

#[tokio::test]
async fn content_length_is_kept_on_uploads_downloads_and_head() {
    let origin = Origin::new(Transport::TlsHttp1Only, async |_| {
        respond(200, &[("content-length", "5")], full("layer"))
    })
    .await;
    let gate = Gateway::to(&origin).await;
    for http in BOTH_VERSIONS {
        for (method, body) in [("GET", "layer"), ("HEAD", "")] {
            let reply = gate.agent.send_over(http, call(method, "https://api.test/blob")).await;
            assert_eq!(
                (reply.header("content-length"), &*reply.text()),
                (Some("5"), body),
                "{method} {http:?}"
            );
            assert_eq!(origin.requests().pop().unwrap().header("transfer-encoding"), None);
        }
        for (length, body) in [("3", "abc"), ("0", "")] {
            let upload = post("https://api.test/blob", body).header("content-length", length);
            gate.agent.send_over(http, upload).await.assert_ok();
            assert_eq!(origin.requests().pop().unwrap().header("content-length"), Some(length));
        }
    }
}

#[tokio::test]
async fn replies_without_a_body_leave_the_connection_clean() {
    let origin = Origin::raw(Transport::TlsHttp1Only, async |mut wire| {
        while let Some(path) = wire.head().await.split(' ').nth(1) {
            wire.send(match path {
                "/200" => "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n",
                "/204" => "HTTP/1.1 204 No Content\r\n\r\n",
                "/304" => "HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n",
                _ => "HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nlast",
            })
            .await;
        }
    })
    .await;
    let gate = Gateway::to(&origin).await;
    let mut wire = gate.agent.secure_tunnel("api.test:443", &[]).await;

    for (method, status) in [("HEAD", 200), ("GET", 204), ("GET", 304)] {
        wire.send(format!("{method} /{status} HTTP/1.1\r\nHost: api.test\r\n\r\n")).await;
        assert_eq!(wire.reply_head().await.status, status);
    }
    assert_eq!(wire.exchange("GET /last HTTP/1.1\r\nHost: api.test\r\n\r\n").await.text(), "last");
}

#[tokio::test]
async fn an_interim_100_is_not_taken_for_the_final_status() {
    let origin = Origin::raw(Transport::TlsHttp1Only, async |mut wire| {
        wire.head().await;
        wire.send("HTTP/1.1 100 Continue\r\n\r\n").await;
        let body = wire.exactly(6).await;
        wire.send([b"HTTP/1.1 201 Created\r\nContent-Length: 6\r\n\r\n", &*body].concat()).await;
    })
    .await;
    let gate = Gateway::to(&origin).await;
    let mut wire = gate.agent.secure_tunnel("api.test:443", &[]).await;

    wire.send("PUT /key HTTP/1.1\r\nHost: api.test\r\nExpect: 100-continue\r\nContent-Length: 6\r\n\r\n")
        .await;
    assert_eq!(wire.reply_head().await.status, 100);
    let reply = wire.exchange("object").await;

    assert_eq!((reply.status, &*reply.text()), (201, "object"));
}

#[tokio::test]
async fn cookies_split_by_http2_are_joined_for_http1() {
    let origin = Origin::new(Transport::TlsHttp1Only, async |_| {
        respond(200, &[("set-cookie", "c=3"), ("set-cookie", "d=4")], full(""))
    })
    .await;
    let gate = Gateway::to(&origin).await;
    let request = get("https://api.test/").header("cookie", "a=1").header("cookie", "b=2");

    let reply = gate.agent.send_over(Http::Two, request).await;

    assert_eq!(Vec::from_iter(origin.only_request().headers.get_all("cookie")), ["a=1; b=2"]);
    assert_eq!(Vec::from_iter(reply.headers.get_all("set-cookie")), ["c=3", "d=4"]);
}

#[tokio::test]
async fn long_hosts_and_hosts_with_underscores_work() {
    let origin = Origin::ok().await;
    let long = format!("{0}.{0}.api.test", "x".repeat(60));
    let gate = Tollgate::new("rule = [{ name = 'all', action = 'allow', host = '*.api.test' }]")
        .route(&format!("{long}:443"), &origin)
        .route("my_bucket.api.test:443", &origin)
        .start()
        .await;
    for host in [&long, "my_bucket.api.test"] {
        gate.agent.send(get(&format!("https://{host}/"))).await.assert_ok();
    }
}

#[tokio::test]
async fn a_redirect_is_returned_and_the_next_hop_is_judged_anew() {
    let elsewhere = Origin::ok().await;
    let origin =
        Origin::new(Transport::Tls, async |_| respond(302, &[("location", "https://other.test/")], full("")))
            .await;
    let gate = Tollgate::new(ALLOW_API)
        .route("api.test:443", &origin)
        .route("other.test:443", &elsewhere)
        .start()
        .await;

    let reply = gate.agent.send(get("https://api.test/")).await;

    assert_eq!((reply.status, reply.header("location")), (302, Some("https://other.test/")));
    gate.agent.send(get("https://other.test/")).await.assert_refused(403, "policy_denied");
    assert_eq!(elsewhere.connections(), 0);
}
