//! Tokens that a host issues to a run.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::json;

use crate::support::*;

const JSON: (&str, &str) = ("content-type", "application/json");
const THEIRS: &str = "their-own-key-0123456789";
const VENDOR_KEY: &str = "sk-their-own-key-0123456789";

/// The host's own token for a number. No request has it.
fn minted(number: usize) -> String {
    format!("lease-{number}-7f3a7f3a7f3a7f3a")
}

/// `?mint=N` gets that token, in the shape that the path names. Anything else gets the stranger's key.
async fn answer(seen: Seen) -> http::Response<Body> {
    let (path, number) = seen.target.split_once("?mint=").unwrap_or((&seen.target, ""));
    let token = number.parse().map_or(THEIRS.into(), minted);
    let plain = json!({"token": token}).to_string();
    match path.trim_end_matches("/login") {
        "/keys" => respond(200, &[JSON], full(json!({"api_key": VENDOR_KEY}).to_string())),
        "/nested" => {
            respond(201, &[JSON], full(json!({"data": {"job": {"accessToken": token}}}).to_string()))
        }
        "/pair" => respond(200, &[JSON], full(json!({"access": token}).to_string())),
        "/header" => respond(204, &[("x-auth-token", &token)], full("")),
        "/gzip" => respond(200, &[JSON, ("content-encoding", "gzip")], full(gzip(plain.as_bytes()))),
        "/form" => respond(
            200,
            &[("content-type", "application/x-www-form-urlencoded")],
            full(format!("a=1&access_token={token}")),
        ),
        "/chunks" => {
            let body = scripted(async move |feed| {
                for piece in plain.as_bytes().chunks(7) {
                    feed.send(piece.to_vec()).await;
                }
            });
            respond(200, &[JSON], body)
        }
        "/list" => respond(
            200,
            &[JSON],
            full(json!({"hits": [{"token": token}], "metadata": {"token": token}}).to_string()),
        ),
        "/files/token" => {
            respond(200, &[JSON, ("last-modified", "Thu, 01 Jan 2026 00:00:00 GMT")], full(plain))
        }
        "/error" => respond(400, &[JSON], full(plain)),
        _ => respond(200, &[JSON], full(plain)),
    }
}

async fn start(fields: &str) -> Gateway {
    let origin = Origin::new(Transport::Tls, answer).await;
    let config = format!(
        "rule = [{{ action = 'allow', host = '*.test' }}]
         [[credential]]
         name = 'api'
         env = 'API_TOKEN'
         secret.env = 'API_TOKEN'
         host = ['api.test', 'other.test']
         {fields}"
    );
    let tollgate = Tollgate::new(&config).env("API_TOKEN", "real-key-0123456789");
    tollgate.route("api.test:443", &origin).route("other.test:443", &origin).start().await
}

fn url(path: &str) -> String {
    format!("https://api.test{path}")
}

async fn takes(agent: &Agent, token: &str) -> bool {
    takes_at(agent, "/progress", token).await
}

async fn takes_at(agent: &Agent, path: &str, token: &str) -> bool {
    match agent.send(get(&url(path)).header("authorization", &format!("Lease {token}"))).await.reason() {
        None => true,
        Some("foreign_key") => false,
        Some(other) => panic!("refused as {other}"),
    }
}

#[tokio::test]
async fn a_token_goes_back_only_from_its_run_to_its_host_through_any_replica() {
    let gate = start("").await;
    let (stand_in, replica) = (&gate.agent.env["API_TOKEN"], gate.serve().await);
    let (_, other_run) = gate.create_run(&gate.server, &[]).await;

    for (number, path) in ["/jobs", "/pair", "/nested", "/header", "/gzip", "/form", "/chunks"]
        .repeat(2)
        .into_iter()
        .enumerate()
    {
        let (login, token) =
            (post_json(&url(&format!("{path}/login?mint={number}")), "{}").bearer(stand_in), minted(number));
        assert!(!takes(&gate.agent, &token).await);

        gate.agent.send_over(BOTH_VERSIONS[number / 7], login).await;

        assert!(takes(&gate.agent.via(&replica), &token).await, "{path}");
        assert!(!takes(&other_run, &token).await);
        gate.agent.send(get("https://other.test/").bearer(&token)).await.assert_refused(403, "foreign_key");
    }
    gate.agent
        .send(get(&url("/v2/token?mint=20")).header("authorization", &basic(&format!("me:{stand_in}"))))
        .await;
    gate.agent
        .send(post_json(&url("/refresh?mint=21"), json!({"refresh_token": minted(0)})).bearer(&minted(20)))
        .await;
    assert!(takes(&gate.agent, &minted(21)).await);
    let beside = get(&url("/")).bearer(&minted(0)).header("x-api-key", THEIRS);
    gate.agent.send(beside).await.assert_refused(403, "foreign_key");
}

#[tokio::test]
async fn a_strangers_key_does_not_become_a_token_by_showing_up_in_a_reply() {
    let gate = start("").await;
    let (echo, body) = (url("/echo"), json!({"note": THEIRS}).to_string());
    let packed = post_json(&echo, "").header("content-encoding", "gzip").body(full(gzip(body.as_bytes())));
    let login = post(&url("/login"), "user=eve&password=x")
        .header("content-type", "application/x-www-form-urlencoded");
    let attempts = [
        vec![post_json(&echo, &body)],
        vec![post_json(&url("/header"), &body)],
        vec![post_json(&echo, body.replace("own", r"\u006fwn"))],
        vec![post_json(&echo, json!({"note": STANDARD.encode(THEIRS)}))],
        vec![post_json(&echo, json!({"note": body, "padding": " ".repeat(100_000)}))],
        vec![packed],
        vec![get(&url(&format!("/token?note={}", THEIRS.replace("own", "%6fwn"))))],
        vec![post_json(&echo, "{}").header("x-note", THEIRS)],
        vec![call("PUT", &url("/notes/1")).body(full(body.clone())), post_json(&url("/notes/read"), "{}")],
        vec![post_json(&url("/login"), json!({"user": "eve", "password": "x"}))],
        vec![post_json(&url("/refresh"), json!({"refresh_token": "their-refresh-token"}))],
        vec![login],
        // The stranger has stored it at the host.
        vec![get(&url("/notes/1"))],
        vec![get(&url("/files/token"))],
        vec![post_json(&url("/list"), "{}")],
        vec![post_json(&url("/error"), "{}")],
        vec![post_json(&url("/graphql"), json!({"query": "{ token: note }"}))],
    ];
    for (index, calls) in attempts.into_iter().enumerate() {
        let (_, agent) = gate.create_run(&gate.server, &[]).await;
        let path = calls.last().unwrap().0.uri().path().to_owned();
        for call in calls {
            assert_eq!(agent.send(call.bearer(&agent.env["API_TOKEN"])).await.reason(), None, "{index}");
        }
        assert!(!takes_at(&agent, &path, THEIRS).await, "{index}");
    }
    gate.agent.send(post_json(&url("/login"), "{}")).await.assert_ok();
    assert!(!takes(&gate.agent, THEIRS).await);
}

#[tokio::test]
async fn with_a_token_path_only_that_path_issues_tokens() {
    let gate = start("token_path = '/login'").await;

    gate.agent
        .send(post_json(&url("/jobs?mint=1"), "{}").bearer(&gate.agent.env["API_TOKEN"]))
        .await
        .assert_ok();
    gate.agent.send(post_json(&url("/login?mint=2"), json!({"password": "x"}))).await.assert_ok();
    gate.agent.send(post_json(&url("/login"), json!({"note": THEIRS}))).await.assert_ok();

    for (token, is_taken) in [(minted(1), false), (minted(2), true), (THEIRS.into(), false)] {
        assert_eq!(takes(&gate.agent, &token).await, is_taken, "{token}");
    }
}

#[tokio::test]
async fn what_a_post_other_than_a_login_returns_works_only_below_its_path() {
    let gate = start("").await;
    for path in
        ["/jobs?mint=1", "/", "/notes/read", "/notes/read;/login", "/keys/login", "/v1/sessions?mint=2"]
    {
        gate.agent.send(post_json(&url(path), "{}").bearer(&gate.agent.env["API_TOKEN"])).await.assert_ok();
    }

    for (path, token, is_taken) in [
        ("/jobs/7/progress", minted(1), true),
        ("/jobs", minted(1), true),
        ("/jobs-of-others", minted(1), false),
        ("/upload", minted(2), true),
        ("/upload", THEIRS.into(), false),
        ("/notes", THEIRS.into(), false),
        ("/notes/read/../../upload", THEIRS.into(), false),
        ("/notes/read/%2e%2e/%2e%2e/upload", THEIRS.into(), false),
        ("/notes/read/..%2f..%2fupload", THEIRS.into(), false),
        ("/keys/login", VENDOR_KEY.into(), false),
    ] {
        let reply = gate.agent.send(get(&url(path)).bearer(&token)).await;
        assert_eq!(reply.reason().is_none(), is_taken, "{path} {token}");
    }
}
