//! Stand-ins: the agent never holds a real key, and cannot make Tollgate show it one.

use std::io::Read;

use crate::support::*;

const KEY: &str = "ghp_realKey0123456789abcdefghijklmnopqrs";

/// `api.test` and `other.test` are both `origin`, and both allowed. Only the first has a credential.
fn with_credential(fields: &str, origin: &Origin) -> Tollgate {
    let config = format!(
        "rule = [{{ name = 'all', action = 'allow', host = '*.test' }}]
         [[credential]]
         name = 'api'
         env = 'API_TOKEN'
         secret = {{ env = 'REAL_TOKEN' }}
         host = 'api.test'
         {fields}"
    );
    let routes = ["api.test:443", "api.test:80", "other.test:443"];
    routes
        .iter()
        .fold(Tollgate::new(&config), |tollgate, to| tollgate.route(to, origin))
        .env("REAL_TOKEN", KEY)
}

async fn start(fields: &str, origin: &Origin) -> (Gateway, String) {
    let gate = with_credential(fields, origin).start().await;
    let stand_in = gate.agent.env["API_TOKEN"].clone();
    (gate, stand_in)
}

#[tokio::test]
async fn a_stand_in_keeps_the_keys_prefix_and_nothing_else() {
    let (gate, stand_in) = start("", &Origin::ok().await).await;
    let (_, other_run) = gate.create_run(&gate.server, &[]).await;

    assert!(stand_in.starts_with("ghp_"), "{stand_in}");
    assert_ne!(stand_in, other_run.env["API_TOKEN"]);
    assert_lacks(format!("{:?}", gate.agent.env), "realKey");
}

#[tokio::test]
async fn the_key_is_swapped_in_each_form_of_authorization() {
    let origin = Origin::ok().await;
    let (gate, stand_in) = start("", &origin).await;
    let forms: [fn(&str) -> String; 4] = [
        |key| format!("Bearer {key}"),
        |key| format!("token {key}"),
        |key| basic(&format!("x-access-token:{key}")),
        |key| basic(&format!("{key}:")),
    ];
    for (form, http) in forms.into_iter().zip(BOTH_VERSIONS.into_iter().cycle()) {
        let request = get("https://api.test/").header("authorization", &form(&stand_in));
        gate.agent.send_over(http, request).await.assert_ok();
        assert_eq!(origin.requests().pop().unwrap().header("authorization"), Some(&*form(KEY)));
    }
}

#[tokio::test]
async fn the_key_is_swapped_in_a_named_header() {
    let origin = Origin::ok().await;
    let (gate, stand_in) = start("header = ['X-Api-Key', 'api-key']", &origin).await;
    for name in ["x-api-key", "api-key"] {
        gate.agent.send(get("https://api.test/").header(name, &stand_in)).await.assert_ok();
        assert_eq!(origin.requests().pop().unwrap().header(name), Some(KEY));
    }
}

#[tokio::test]
async fn the_key_is_swapped_in_a_query_field_and_the_rest_is_left_alone() {
    let origin = Origin::ok().await;
    let (gate, stand_in) = start("query = 'key'", &origin).await;
    gate.agent.send(get(&format!("https://api.test/v1?a=%2f+&key={stand_in}&z"))).await.assert_ok();
    assert_eq!(origin.targets(), [format!("/v1?a=%2f+&key={KEY}&z")]);
}

#[tokio::test]
async fn a_secret_can_come_from_a_file_that_ends_in_a_newline() {
    let origin = Origin::ok().await;
    let tollgate = with_credential("", &origin);
    std::fs::write(tollgate.path("token.txt"), "key-from-a-file-0123456789\r\n").unwrap();
    tollgate.write_config(tollgate.config_text().replace(r#"env = "REAL_TOKEN""#, r#"file = "token.txt""#));
    let gate = tollgate.start().await;

    gate.agent.send(get("https://api.test/").bearer(&gate.agent.env["API_TOKEN"])).await.assert_ok();

    assert_eq!(origin.only_request().header("authorization"), Some("Bearer key-from-a-file-0123456789"));
}

#[tokio::test]
async fn the_key_is_never_put_where_the_agent_could_publish_it() {
    let origin = Origin::ok().await;
    let (gate, stand_in) = start("", &origin).await;

    gate.agent.send(post("https://api.test/gists", stand_in.clone()).bearer(&stand_in)).await.assert_ok();
    assert_eq!(origin.only_request().text(), stand_in);
    for request in [
        get(&format!("https://api.test/{stand_in}")),
        get(&format!("https://api.test/?title={stand_in}")),
        get("https://api.test/").header("user-agent", &stand_in),
        get("https://api.test/"),
    ] {
        gate.agent.send(request).await;
    }

    assert_lacks(format!("{:?}", &origin.requests()[1..]), KEY);
}

#[tokio::test]
async fn a_stand_in_is_dead_outside_its_scope() {
    let origin = Origin::ok().await;
    let (gate, stand_in) = start("method = 'GET'\npath = '/repos/acme/**'", &origin).await;
    for request in [
        get("https://other.test/repos/acme/site"),
        get("https://api.test/repos/rival/site"),
        call("DELETE", "https://api.test/repos/acme/site"),
    ] {
        gate.agent.send(request.bearer(&stand_in)).await.assert_refused(403, "credential_scope");
    }
    for path in ["/repos/acme/../rival/site", "/repos/acme/..%2Frival/site", "/repos/acme/%2e%2e/rival"] {
        let reply = gate.agent.send(get(&format!("https://api.test{path}")).bearer(&stand_in)).await;
        assert!(matches!(reply.reason(), Some("credential_scope" | "bad_request")), "{path}: {reply:?}");
    }
    assert!(origin.requests().is_empty());

    gate.agent.send(get("https://api.test/repos/acme/site").bearer(&stand_in)).await.assert_ok();
}

#[tokio::test]
async fn a_scope_reads_hosts_exactly_as_a_rule_does() {
    let origin = Origin::ok().await;
    let (mut gate, stand_in) = start("", &origin).await;

    gate.agent.send_raw("GET", "https://API.test./", "API.test.").await.assert_ok();
    gate.agent.send(get("https://API.Test:443/").bearer(&stand_in)).await.assert_ok();
    gate.agent.send(get("https://API.Test/").bearer("theirs")).await.assert_refused(403, "foreign_key");
    gate.agent
        .send(get("https://sub.api.test/").bearer(&stand_in))
        .await
        .assert_refused(403, "credential_scope");

    // A credential opens nothing that the rules do not.
    gate.write_config(gate.config_text().replace("*.test", "other.test"));
    gate.server.process.stderr.wait_for("policy reloaded").await;
    gate.agent.send(get("https://api.test/").bearer(&stand_in)).await.assert_refused(403, "policy_denied");
}

#[tokio::test]
async fn somebody_elses_key_is_refused_at_a_credentials_host() {
    let origin = Origin::ok().await;
    let (gate, stand_in) = start("query = 'key'\nheader = 'authorization'", &origin).await;
    let (_, other_run) = gate.create_run(&gate.server, &[]).await;
    for request in [
        get("https://api.test/").bearer("ghp_attackersOwnKey"),
        get("https://api.test/").header("authorization", &basic("attacker:password")),
        get("https://api.test/").bearer(&other_run.env["API_TOKEN"]),
        get("https://api.test/").bearer(&stand_in).bearer("ghp_attackersOwnKey"),
        get("https://api.test/?key=ghp_attackersOwnKey").bearer(&stand_in),
        get("https://api.test/?%6bey=ghp_attackersOwnKey"),
    ] {
        gate.agent.send(request).await.assert_refused(403, "foreign_key");
    }
    assert!(origin.requests().is_empty());

    gate.agent.send(get("https://other.test/").bearer("its-own-key")).await.assert_ok();
    assert_eq!(origin.only_request().header("authorization"), Some("Bearer its-own-key"));
}

#[tokio::test]
async fn a_key_goes_over_plain_http_only_if_the_credential_says_so() {
    let origin = Origin::ok_over(Transport::Plain).await;
    let (gate, stand_in) = start("", &origin).await;
    gate.agent.send(get("http://api.test/").bearer(&stand_in)).await.assert_refused(403, "credential_scope");

    let (gate, stand_in) = start("allow_plaintext = true", &origin).await;
    gate.agent.send(get("http://api.test/").bearer(&stand_in)).await.assert_ok();
    assert_eq!(origin.only_request().header("authorization"), Some(&*format!("Bearer {KEY}")));
}

#[tokio::test]
async fn a_host_with_a_credential_cannot_go_unintercepted() {
    let tollgate = with_credential("", &Origin::ok().await);
    let rule = "host = \"api.test\"\nintercept = false";
    tollgate.write_config(tollgate.config_text().replace(r#"host = "*.test""#, rule));
    tollgate.cli(&["serve"]).await.assert_failure(&["intercept", "credential"]);
}

/// Echoes the request's key in a header, and in a body that is shaped as the path says.
async fn echo_key(seen: Seen) -> http::Response<Body> {
    let key = seen.header("authorization").unwrap();
    let text = format!("<{key}>");
    match &*seen.target {
        "/gzip" => {
            respond(200, &[("x-echo", key), ("content-encoding", "gzip")], full(gzip(text.as_bytes())))
        }
        "/split" => {
            let body = scripted(async move |feed| {
                for piece in text.as_bytes().chunks(5) {
                    feed.send(piece.to_vec()).await;
                    tokio::time::sleep(std::time::Duration::from_millis(5)).await;
                }
            });
            respond(200, &[("x-echo", key)], body)
        }
        _ => respond(200, &[("x-echo", key)], full(text)),
    }
}

fn decoded(reply: &Reply) -> String {
    if reply.header("content-encoding").is_none() {
        return reply.text();
    }
    let mut text = String::new();
    flate2::read::GzDecoder::new(&*reply.body).read_to_string(&mut text).unwrap();
    text
}

#[tokio::test]
async fn an_echoed_key_is_overwritten_across_chunks_and_encodings() {
    let (gate, stand_in) = start("", &Origin::new(Transport::Tls, echo_key).await).await;
    for http in BOTH_VERSIONS {
        for path in ["/whole", "/split", "/gzip"] {
            let request = get(&format!("https://api.test{path}")).header("accept-encoding", "gzip");

            let reply = gate.agent.send_over(http, request.bearer(&stand_in)).await;

            let text = decoded(reply.assert_ok());
            assert!(text.starts_with("<Bearer ") && text.ends_with('>'), "{path}: {text}");
            assert_eq!(text.len(), "<Bearer >".len() + KEY.len(), "{path}: {text}");
            assert_lacks(text + reply.header("x-echo").unwrap(), "realKey");
        }
    }
}

#[tokio::test]
async fn an_echoed_basic_login_is_overwritten_too() {
    let origin = Origin::new(Transport::Tls, echo_key).await;
    let (gate, stand_in) = start("", &origin).await;
    let request = get("https://api.test/").header("authorization", &basic(&format!("git:{stand_in}")));

    let reply = gate.agent.send(request).await;

    assert_lacks(format!("{:?}", reply.assert_ok()), &basic(&format!("git:{KEY}"))["Basic ".len()..]);
}

#[tokio::test]
async fn no_key_or_token_reaches_a_log_or_the_store() {
    let (gate, stand_in) = start("query = 'key'", &Origin::ok().await).await;
    gate.agent.send(get(&format!("https://api.test/?key={stand_in}"))).await.assert_ok();
    let refusal = gate.agent.send(get("https://api.test/?key=somebody-elses-key")).await;
    gate.audited_requests(2).await;

    let logs = format!("{:?}{}", gate.audit().await, gate.server.process.stderr.text());

    let (_, token) = gate.agent.login.split_once(':').unwrap();
    for secret in [KEY, token, &stand_in, "somebody-elses-key"] {
        assert_lacks(&logs, secret);
    }
    assert_lacks(refusal.text(), KEY);
    assert!(!gate.stored_text().contains(KEY) && !gate.stored_text().contains(token));
}
