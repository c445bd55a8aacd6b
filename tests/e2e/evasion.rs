//! What was judged is what is sent: requests that a rule and a server could read differently.

use crate::support::*;

#[tokio::test]
async fn no_spelling_of_a_host_slips_past_its_rule() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let config = "rule = [
        { name = 'blocked', action = 'deny', host = 'blocked.test' },
        { name = 'rest', action = 'allow', host = '*.test' },
    ]";
    let gate =
        Tollgate::new(config).route("blocked.test:80", &origin).route("api.test:80", &origin).start().await;
    let send = async |host| gate.agent.send_raw("GET", &format!("http://{host}/"), host).await;

    for host in ["BLOCKED.test", "blocked.test.", "Blocked.Test.:80"] {
        assert_contains(send(host).await.assert_refused(403, "policy_denied").message(), "blocked");
    }
    for host in ["[blocked.test]", "blocked.test..", "blocked%2etest", "api.test@blocked.test"] {
        assert_eq!(send(host).await.status, 400, "{host}");
    }
    assert_eq!(origin.connections(), 0);

    send("API.Test.").await.assert_ok();
    assert_eq!(gate.dns.queries(), [""; 0]);
}

#[tokio::test]
async fn a_host_may_hold_only_the_characters_of_a_name() {
    let gate = Tollgate::new("rule = [{ name = 'all', action = 'allow', host = '*.test' }]").start().await;
    for host in
        ["a\0.api.test", "a%00.api.test", "a%0d%0a.api.test", "a\r.api.test", "a;b.api.test", "ä.api.test"]
    {
        let target = format!("{host}:443");
        assert_eq!(gate.agent.send_raw("CONNECT", &target, &target).await.status, 400, "{host:?}");
        assert_eq!(
            gate.agent.send_raw("GET", &format!("http://{host}/"), host).await.status,
            400,
            "{host:?}"
        );
    }
    assert_eq!(gate.dns.queries(), [""; 0]);
}

/// Both hosts are allowed, so only their disagreement can be the reason for a refusal.
async fn two_allowed_hosts(origin: &Origin) -> Gateway {
    Tollgate::new("rule = [{ name = 'both', action = 'allow', host = ['api.test', 'other.test'] }]")
        .route("api.test:443", origin)
        .route("other.test:443", origin)
        .start()
        .await
}

#[tokio::test]
async fn every_request_in_a_tunnel_must_name_the_tunnels_host() {
    let origin = Origin::ok().await;
    let gate = two_allowed_hosts(&origin).await;
    for http in BOTH_VERSIONS {
        for request in [
            get("https://other.test/fronted"),
            get("https://api.test:8443/fronted"),
            get("https://api.test/fronted").header("host", "other.test"),
            get("https://api.test/fronted").header("host", "api.test").header("host", "other.test"),
        ] {
            let mut connection = gate.agent.open("api.test:443", http).await;
            connection.send(get("https://api.test/fine")).await.assert_ok();
            connection.send(request).await.assert_refused(400, "bad_request");
        }
    }
    let mut wire = gate.agent.secure_tunnel("api.test:443", &[]).await;
    let absolute = "GET https://other.test/fronted HTTP/1.1\r\nHost: api.test\r\n\r\n";
    wire.exchange(absolute).await.assert_refused(400, "bad_request");

    assert_eq!(origin.targets(), ["/fine"; 8]);
}

#[tokio::test]
async fn the_server_name_must_be_the_tunnels_host() {
    let origin = Origin::ok().await;
    let gate = two_allowed_hosts(&origin).await;
    for host in ["api.test", "other.test"] {
        let tunnel = gate.agent.tunnel("api.test:443").await;
        // Failing the handshake is a refusal too.
        if let Ok(tls) = gate.agent.trust.handshake(tunnel, "other.test", &[]).await {
            let request = format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n");
            Wire::new(tls).exchange(request).await.assert_refused(400, "bad_request");
        }
    }
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn the_host_header_of_a_plain_request_cannot_differ_from_its_url() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let gate = Gateway::to(&origin).await;
    gate.agent.send_raw("GET", "http://api.test/", "other.test").await.assert_refused(400, "bad_request");
    assert_eq!(origin.connections(), 0);
}

const ALL_BUT_ADMIN: &str = "rule = [
    { name = 'admin', action = 'deny', host = 'api.test', path = '/admin/**' },
    { name = 'rest', action = 'allow', host = 'api.test' },
]";

const ONLY_PUBLIC: &str =
    "rule = [{ name = 'public', action = 'allow', host = 'api.test', path = ['/public/**', '/files/*'] }]";

/// Asserts that none of `paths` gets through, and that `harmless` arrives exactly as it was written.
async fn assert_paths_refused(config: &str, paths: &[&str], harmless: &str) {
    let origin = Origin::ok().await;
    let gate = Gateway::with(config, &origin).await;
    for path in paths {
        let reply = gate.agent.send(get(&format!("https://api.test{path}"))).await;
        assert!(matches!(reply.reason(), Some("bad_request" | "policy_denied")), "{path}: {reply:?}");
    }
    gate.agent.send(get(&format!("https://api.test{harmless}"))).await.assert_ok();
    assert_eq!(origin.targets(), [harmless]);
}

#[tokio::test]
async fn an_ambiguous_path_cannot_dodge_a_denial() {
    let paths = [
        "/admin/users",
        "/x/../admin/users",
        "/./admin/users",
        "/x/%2e%2E/admin/users",
        "//admin/users",
        "/admin;x=1/users",
        "/x/..;/admin/users",
        "/%61dmin/users",
        "/x/..%5cadmin/users",
    ];
    assert_paths_refused(ALL_BUT_ADMIN, &paths, "/administrators/a..b?next=../admin//x").await;
}

#[tokio::test]
async fn an_ambiguous_path_cannot_leave_what_was_allowed() {
    let paths = ["/public/../admin", "/public/%2e%2e/admin", "/public/..;/admin", "/public/..%2fadmin"];
    assert_paths_refused(ONLY_PUBLIC, &paths, "/public/.well-known/%7Euser").await;
}

#[tokio::test]
async fn an_encoded_slash_passes_only_if_both_readings_are_allowed() {
    assert_paths_refused(ALL_BUT_ADMIN, &["/admin%2Fusers", "/admin%2fusers"], "/@scope%2Fname").await;
    assert_paths_refused(ONLY_PUBLIC, &["/files/a%2Fb", "/public%2Fa"], "/public/a%2Fb").await;
}

#[tokio::test]
async fn an_ambiguous_path_passes_where_no_rule_depends_on_it() {
    let origin = Origin::ok().await;
    let gate = Gateway::to(&origin).await;
    gate.agent.send(get("https://api.test/bucket//key;v=1")).await.assert_ok();
    assert_eq!(origin.targets(), ["/bucket//key;v=1"]);
}

const ONLY_LIST_TASKS: &str = r#"rule = [
    { name = 'list', action = 'allow', host = 'api.test', when = 'request.json.task == "list"' },
]"#;

const COLLIDING_KEYS: [&str; 8] = [
    r#"{"task":"list","task":"drop"}"#,
    r#"{"task":"drop","task":"list"}"#,
    r#"{"task":"list","TASK":"drop"}"#,
    r#"{"task":"list","\u0074ask":"drop"}"#,
    r#"{"task":"list","task\u0000":"drop"}"#,
    // The long s and the Kelvin sign fold to ASCII letters.
    r#"{"task":"list","ta\u017fk":"drop"}"#,
    r#"{"task":"list","tas\u212a":"drop"}"#,
    r#"{"task":"list","nested":[{"a":1,"A":2}]}"#,
];

#[tokio::test]
async fn colliding_json_keys_are_refused_where_a_rule_reads_the_body() {
    let origin = Origin::ok().await;
    let gate = Gateway::with(ONLY_LIST_TASKS, &origin).await;
    for body in COLLIDING_KEYS {
        gate.agent.send(post_json("https://api.test/", body)).await.assert_refused(400, "bad_request");
    }
    let spaced = r#"{ "task" : "list", "n": 1.0 }"#;
    gate.agent.send(post_json("https://api.test/", spaced)).await.assert_ok();
    assert_eq!(origin.only_request().text(), spaced);
}

#[tokio::test]
async fn colliding_json_keys_pass_where_no_rule_reads_the_body() {
    let origin = Origin::ok().await;
    let gate = Gateway::to(&origin).await;
    gate.agent.send(post_json("https://api.test/", COLLIDING_KEYS[2])).await.assert_ok();
    assert_eq!(origin.only_request().text(), COLLIDING_KEYS[2]);
}

#[tokio::test]
async fn a_body_cannot_be_hidden_from_a_rule_that_denies() {
    let origin = Origin::ok().await;
    let config = r#"rule = [
        { name = 'drops', action = 'deny', host = 'api.test', when = 'request.json.task == "drop"' },
        { name = 'rest', action = 'allow', host = 'api.test' },
    ]"#;
    let gate = Gateway::with(config, &origin).await;
    let (url, body) = ("https://api.test/", r#"{"task":"drop"}"#);
    for request in [
        post(url, body).header("content-type", "text/plain"),
        post(url, gzip(body.as_bytes())).header("content-encoding", "gzip"),
        post_json(url, format!("\u{feff}{body}")),
        post_json(url, format!(r#"{{"task":"list"}}{body}"#)),
    ] {
        let reply = gate.agent.send(request).await;
        assert!(matches!(reply.reason(), Some("bad_request" | "policy_denied")), "{reply:?}");
    }
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn an_upgrade_to_h2c_is_refused() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let gate = Gateway::to(&origin).await;
    for protocols in ["h2c", "websocket, h2c"] {
        let request = get("http://api.test/")
            .header("connection", "Upgrade, HTTP2-Settings")
            .header("upgrade", protocols)
            .header("http2-settings", "AAMAAABk");
        // Declining the upgrade and staying in HTTP/1.1 is a refusal too, and one that Java's client survives.
        let reply = gate.agent.send(request).await;
        assert!(matches!(reply.status, 200 | 400), "{reply:?}");
    }
    for seen in origin.requests() {
        assert_lacks(seen.header("upgrade").unwrap_or_default(), "h2c");
    }
}

#[tokio::test]
async fn a_server_cannot_switch_protocols_unasked() {
    let origin = Origin::raw(Transport::Plain, async |mut wire| {
        wire.head().await;
        wire.send("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n").await;
    })
    .await;
    let gate = Gateway::to(&origin).await;
    gate.agent.send(get("http://api.test/")).await.assert_refused(502, "upstream_failed");
}

#[tokio::test]
async fn conflicting_lengths_are_refused() {
    let origin = Origin::ok().await;
    let gate = Gateway::to(&origin).await;
    for lengths in [
        "Content-Length: 5\r\nContent-Length: 6",
        "Content-Length: 5, 6",
        "Content-Length: +5",
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\r\nContent-Length: 5",
        "Transfer-Encoding: chunked, identity",
    ] {
        let mut wire = gate.agent.secure_tunnel("api.test:443", &[]).await;
        let reply =
            wire.exchange(format!("POST / HTTP/1.1\r\nHost: api.test\r\n{lengths}\r\n\r\n0\r\n\r\n")).await;
        assert_eq!(reply.status, 400, "{lengths:?}");
    }
    assert_eq!(origin.connections(), 0);
}
