//! Who gets into the admin listener, and who does not.

use serde_json::{Value, json};

use crate::support::*;

/// What a browser holds once it has signed in.
struct Session {
    set_cookie: String,
    key: String,
}

impl Session {
    async fn open(admin: &Admin, credential: Value) -> Self {
        let reply = sign_in(admin, credential).await;
        let key = reply.assert_ok().json()["key"].as_str().unwrap().to_owned();
        Self { set_cookie: reply.header("set-cookie").unwrap().to_owned(), key }
    }

    fn with_cookie(&self, call: Call) -> Call {
        call.header("cookie", &format!("other=1; {}", self.set_cookie.split(';').next().unwrap()))
    }

    fn signed(&self, call: Call) -> Call {
        self.with_cookie(call).header("tollgate-session", &self.key)
    }
}

async fn sign_in(admin: &Admin, credential: Value) -> Reply {
    admin.send(post_json(&admin.url("/v1/sign-in"), credential)).await
}

/// The address and the code of the link that `tollgate console` prints.
async fn link(tollgate: &Tollgate) -> (String, Value) {
    let printed = tollgate.cli(&["console"]).await.assert_success().stdout;
    let (base, code) = printed.trim().split_once("/#code=").unwrap();
    (base.split_once("://").unwrap().1.to_owned(), json!({"code": code}))
}

async fn started(config: &str) -> (Gateway, Admin) {
    let mut gate = Tollgate::new(config).env("USER", "operator").start().await;
    let admin = gate.admin().await;
    (gate, admin)
}

#[tokio::test]
async fn every_operation_needs_a_credential_that_the_agent_lacks() {
    let (gate, admin) = started("").await;
    let document = admin.get("/v1/openapi.json").await.json();
    let run_token = gate.agent.login.split_once(':').unwrap().1;

    for (path, methods) in document["paths"]
        .as_object()
        .unwrap()
        .iter()
        .filter(|(path, _)| !["/v1/sign-in", "/v1/sign-in/oidc"].contains(&path.as_str()))
    {
        for method in methods.as_object().unwrap().keys() {
            let request = || call(&method.to_uppercase(), &admin.url(&path.replace("{id}", &gate.run)));
            assert_eq!(admin.send(request()).await.status, 401, "{method} {path}");
        }
    }

    assert_eq!(admin.send(get(&admin.url("/v1/runs")).bearer(run_token)).await.status, 401);
    assert_eq!(gate.show_run().await["state"], "active");
    for path in ["/healthz", "/readyz"] {
        assert_eq!(admin.send(get(&format!("http://probe.test{path}"))).await.assert_ok().text(), "ok\n");
    }
    assert_lacks(gate.stored_text() + &gate.server.process.stderr.text(), &admin.token);
}

#[tokio::test]
async fn a_link_signs_in_once_and_signing_out_ends_the_session() {
    let (gate, admin) = started("").await;
    let (address, code) = link(&gate).await;
    assert_eq!(address, admin.address);

    let session = Session::open(&admin, code.clone()).await;

    assert_contains(&session.set_cookie, "HttpOnly; SameSite=Strict");
    assert_lacks(gate.stored_text(), &session.key);
    assert_eq!(sign_in(&admin, code).await.status, 401);
    admin.send(session.signed(get(&admin.url("/v1/runs")))).await.assert_ok();
    let act = |path| admin.send(session.signed(post(&admin.url(path), "")).header("origin", &admin.url("")));
    assert_eq!(act("/v1/sign-in-links").await.status, 403);
    assert_eq!(act("/v1/sign-out").await.status, 204);
    assert_eq!(admin.send(session.signed(get(&admin.url("/v1/runs")))).await.status, 401);
}

#[tokio::test]
async fn an_open_poll_gets_no_call_that_is_held_after_its_credential_has_ended() {
    let (gate, admin) = started(ASK_TO_DELETE).await;
    let kim = admin.with_token("kim", "approver").await;
    let of_kim = Session::open(&admin, json!({"token": kim.token})).await;
    let of_operator = Session::open(&admin, link(&gate).await.1).await;
    let tag = admin.get("/v1/approvals").await.header("etag").unwrap().to_owned();
    let in_browser = |Session { set_cookie, key }: &Session| {
        format!("cookie: {}\r\ntollgate-session: {key}", set_cookie.split(';').next().unwrap())
    };
    let mut polls = Vec::new();
    for credential in
        [format!("authorization: Bearer {}", kim.token), in_browser(&of_kim), in_browser(&of_operator)]
    {
        let head =
            format!("HTTP/1.1\r\nhost: {}\r\nif-none-match: {tag}\r\n{credential}\r\n\r\n", admin.address);
        // The second request is taken up as soon as the first, which shows that the credential works, is answered.
        let mut wire = admin.dial().await;
        wire.send(format!("GET /v1/ca {head}GET /v1/approvals?wait=60 {head}")).await;
        wire.reply().await.assert_ok();
        polls.push(wire);
    }

    let token = gate.json(&["tokens", "list"]).await;
    gate.cli(&["tokens", "revoke", token[0]["id"].as_str().unwrap()]).await.assert_success();
    let sign_out = of_operator.signed(post(&admin.url("/v1/sign-out"), "")).header("origin", &admin.url(""));
    assert_eq!(admin.send(sign_out).await.status, 204);
    let _held = gate.agent.spawn(call("DELETE", "https://api.test/"));

    for mut poll in polls {
        assert_eq!(poll.reply().await.status, 401);
    }
}

#[tokio::test]
async fn a_browser_decides_only_with_its_cookie_its_key_and_its_own_origin() {
    let (gate, admin) = started(ASK_TO_DELETE).await;
    let _held = gate.agent.spawn(call("DELETE", "https://api.test/"));
    let url = admin.url(&format!("/v1/approvals/{}/decision", gate.pending_approval().await));
    let session = Session::open(&admin, link(&gate).await.1).await;
    let from =
        |origin: &str| post_json(&url, json!({"answer": "deny", "by": "other"})).header("origin", origin);
    let own = admin.url("");

    for (attempt, status) in [
        (session.with_cookie(from(&own)), 401),
        (session.with_cookie(get(&admin.url("/v1/approvals"))), 401),
        (from(&own).header("tollgate-session", &session.key), 401),
        (session.signed(from("http://127.0.0.1:1")), 403),
        (session.signed(from("https://elsewhere.test")), 403),
        (session.signed(from("null")), 403),
        (session.signed(post_json(&url, json!({"answer": "approve"}))), 403),
        (session.signed(get(&url)), 405),
        (from("https://elsewhere.test").bearer(&admin.token), 403),
    ] {
        let reply = admin.send(attempt).await;
        assert_eq!((reply.status, reply.header("access-control-allow-origin")), (status, None));
    }

    let decision = admin.send(session.signed(from(&own))).await.assert_ok().json()["decision"].take();
    assert_eq!((&decision["by"], &decision["via"]), (&json!("operator"), &json!("console")));
}

#[tokio::test]
async fn only_its_own_names_are_answered() {
    let (gate, admin) = started("admin.public_url = 'https://gate.test'").await;
    for (host, status) in
        [("rebound.test", 403), ("localhost.test", 403), ("localhost:1", 200), ("gate.test", 200)]
    {
        for path in ["/", "/v1/runs"] {
            let reply = admin.send(get(&format!("http://{host}{path}")).bearer(&admin.token)).await;
            assert_eq!(reply.status, status, "{host}{path}");
        }
    }
    let (address, code) = link(&gate).await;
    let reply = admin
        .send(post_json("http://gate.test/v1/sign-in", code).header("origin", "https://gate.test"))
        .await;
    assert_eq!(address, "gate.test");
    assert_contains(reply.header("set-cookie").unwrap(), "; Secure");
    let with_path = Tollgate::new("admin.public_url = 'https://gate.test/console'");
    with_path.cli(&["check"]).await.assert_failure(&["no path"]);
}

#[tokio::test]
async fn every_reply_forbids_inline_code_and_framing() {
    let (_gate, admin) = started("").await;
    for path in ["/", "/assets/icon.svg", "/v1/runs", "/nowhere"] {
        let reply = admin.send(get(&admin.url(path))).await;
        let policy = reply.header("content-security-policy").unwrap();
        assert_contains(policy, "default-src 'none'; script-src 'self'; style-src 'self';");
        assert_contains(policy, "frame-ancestors 'none'");
        assert_eq!(reply.header("x-content-type-options"), Some("nosniff"));
    }
}

#[tokio::test]
async fn guessing_is_slowed_and_a_link_still_works() {
    let (gate, admin) = started("").await;
    for _ in 0..20 {
        assert_eq!(sign_in(&admin, json!({"token": "wrong"})).await.status, 401);
    }
    assert_eq!(sign_in(&admin, json!({"token": admin.token})).await.status, 429);
    assert_eq!(admin.get("/v1/runs").await.status, 429);
    let session = Session::open(&admin, link(&gate).await.1).await;
    admin.send(session.signed(get(&admin.url("/v1/runs")))).await.assert_ok();
}

#[tokio::test]
async fn a_large_body_is_refused_and_a_slow_head_is_dropped() {
    let (_gate, admin) = started("").await;
    let mut slow = admin.dial().await;
    slow.send("GET / HTTP/1.1\r\n").await;
    assert_eq!(admin.send(post(&admin.url("/v1/sign-in"), vec![b' '; (256 << 10) + 1])).await.status, 413);
    assert_eq!(slow.rest().await, b"");
}

#[tokio::test]
async fn replacing_the_token_file_ends_the_old_token_and_its_sessions() {
    let tollgate = Tollgate::new("admin.token = { file = 'token' }");
    let file = tollgate.path("token");
    std::fs::write(&file, "short").unwrap();
    tollgate.cli(&["serve"]).await.assert_failure(&["admin.token", "16"]);
    std::fs::write(&file, "the-first-admin-token\n").unwrap();
    let mut gate = tollgate.start().await;
    let admin = gate.admin().await;
    let session = Session::open(&admin, json!({"token": "the-first-admin-token"})).await;

    std::fs::write(&file, "the-second-admin-token\n").unwrap();

    let runs = || get(&admin.url("/v1/runs"));
    eventually("the session to end", async || {
        (admin.send(session.signed(runs())).await.status == 401).then_some(())
    })
    .await;
    assert_eq!(admin.get("/v1/runs").await.status, 401);
    let second =
        async || (admin.send(runs().bearer("the-second-admin-token")).await.status == 200).then_some(());
    eventually("the new token to work", second).await;
}

#[tokio::test]
async fn no_rule_opens_the_listener_to_an_agent() {
    let (gate, admin) = started(
        "rule = [{ name = 'all', action = 'allow', host = ['127.0.0.1:*', 'localhost:*'], internal = true }]",
    )
    .await;
    gate.agent
        .send(get(&admin.url("/v1/runs")).bearer(&admin.token))
        .await
        .assert_refused(403, "secret_leak");
    let reply = gate.agent.send(get(&admin.url("/v1/runs"))).await;
    assert_contains(reply.assert_refused(403, "internal_address").message(), "own listeners");
}

#[tokio::test]
async fn run_serves_a_console_and_keeps_it_from_the_agent() {
    let token = "a-plain-looking-value";
    let origin = Origin::new(Transport::Plain, move |_| async move { ok(format!("echo {token}")) }).await;
    let config = "admin.token = { env = 'DOOR' }
        rule = [{ name = 'all', action = 'allow', host = '127.0.0.1:*', internal = true }]
        credential = [{ name = 'c', env = 'KEY', secret = { env = 'KEY' }, host = '127.0.0.1:*' }]";
    let tollgate = Tollgate::new(config).env("DOOR", token).env("COPY", token).env("KEY", "another-real-key");
    let script = format!(
        "env; {0} token; {0} console; request GET http://{1}/; echo ready; read url; request GET $url",
        tollgate.binary.display(),
        origin.address
    );
    let mut run = tollgate.run(&[], &script);
    run.stdout.wait_for("ready").await;
    let (address, code) = link(&tollgate).await;
    let admin = Admin { address, token: token.into() };
    let session = Session::open(&admin, code).await;
    assert_eq!(admin.post("/v1/runs", json!({})).await.status, 409);

    // Whoever takes over the port of a run that has ended is sent its session, so that must open nothing else.
    let mut gate = tollgate.start().await;
    let other = gate.admin().await;
    assert_eq!(other.send(session.signed(get(&admin.url("/v1/runs")))).await.status, 401);

    run.type_in(&format!("{}\n", admin.url("/healthz"))).await;
    let finished = run.finish().await;
    let output = finished.stdout + &finished.stderr;
    for part in ["own listeners", "a real key in the reply", "inside a run"] {
        assert_contains(&output, part);
    }
    assert_lacks(&output, token);
    assert_lacks(&output, "#code=");
}

#[tokio::test]
async fn a_get_neither_decides_nor_stops_nor_tops_up() {
    let mut gate = Gateway::with(ASK_TO_DELETE, &Origin::ok().await).await;
    let _held = gate.agent.spawn(call("DELETE", "https://api.test/"));
    let (id, admin, run) = (gate.pending_approval().await, gate.admin().await, gate.run.clone());

    for path in [
        format!("/v1/approvals/{id}/decision?answer=approve"),
        format!("/v1/runs/{run}/stop"),
        format!("/v1/runs/{run}/top-up?amount_usd=1"),
    ] {
        assert_eq!(admin.get(&path).await.status, 405, "{path}");
    }

    assert_eq!(gate.pending_approval().await, id);
    assert_usd(&gate.show_run().await["budget_usd"], 5.0);
}
