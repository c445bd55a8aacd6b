//! Signing in with OIDC: in a browser at a real provider, and at a fake one that gives out whatever ID token it is told to.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use tokio::process::Command;

use super::*;

const ISSUER: &str = "https://login.test";
const CLIENT_SECRET: &str = "the-client-secret-of-the-tests";

fn config(issuer: &str) -> String {
    format!(
        "[access]
         oidc = {{ issuer = '{issuer}', client_id = 'tollgate', client_secret = {{ env = 'CLIENT' }}, scopes = 'groups' }}
         admin = 'root@example.com'
         approver = 'group:sre'
         launcher = [{{ members = '*@example.com', profiles = 'default', max_budget_usd = 2 }}]"
    )
}

fn fields(query: &str) -> HashMap<String, String> {
    form_urlencoded::parse(query.as_bytes()).into_owned().collect()
}

/// The code that it is sent is the ID token that it gives back.
async fn obliging_provider(seen: Seen) -> http::Response<Body> {
    let answer = match seen.target.rsplit('/').next().unwrap() {
        "token" => {
            json!({"access_token": "a", "token_type": "Bearer", "id_token": fields(&seen.content.text())["code"]})
        }
        "keys" => json!({"keys": []}),
        _ => json!({
            "issuer": ISSUER,
            "authorization_endpoint": format!("{ISSUER}/authorize"),
            "token_endpoint": format!("{ISSUER}/token"),
            "jwks_uri": format!("{ISSUER}/keys"),
            "response_types_supported": ["code"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["HS256", "none"],
        }),
    };
    respond(200, &[("content-type", "application/json")], full(answer.to_string()))
}

async fn with_fake(more: &str) -> (Gateway, Admin, Origin) {
    let provider = Origin::new(Transport::Tls, obliging_provider).await;
    let tollgate = Tollgate::new(&format!("{more}\n{}", config(ISSUER))).env("CLIENT", CLIENT_SECRET);
    let mut gate = tollgate.route("login.test:443", &provider).route("api.test:443", &provider).start().await;
    let admin = gate.admin().await;
    (gate, admin, provider)
}

/// Begins a sign-in, and makes what the page would hand back. `changes` are laid over the claims of Kim.
async fn returning(at: &Admin, changes: Value) -> Value {
    let begun = at.send(post(&at.url("/v1/sign-in/oidc"), "")).await.assert_ok().json();
    let asked = fields(begun["url"].as_str().unwrap().split_once('?').unwrap().1);
    let mut claims = json!({
        "iss": ISSUER, "aud": "tollgate", "sub": "17", "iat": 1, "exp": 1u64 << 33, "nonce": asked["nonce"],
        "email": "Kim@example.com", "email_verified": true, "alg": "HS256", "key": CLIENT_SECRET,
    });
    claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let (head, key) = (json!({"alg": claims["alg"].take()}), claims["key"].take());
    let signed = [head, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let signature = URL_SAFE_NO_PAD.encode(hmac_sha256(key.as_str().unwrap().as_bytes(), &signed));
    json!({"oidc": {"flow": begun["flow"], "state": asked["state"], "code": format!("{signed}.{signature}")}})
}

async fn signed_in(at: &Admin, changes: Value) -> Reply {
    sign_in(at, returning(at, changes).await).await
}

#[tokio::test]
async fn a_sign_in_begun_at_one_replica_ends_at_another_and_its_roles_follow_the_config() {
    let (mut gate, admin, _provider) = with_fake("").await;
    let mut second = gate.serve().await;
    let address = second.process.stderr.wait_for("admin listening on http://").await;
    let other = Admin { address, ..admin.clone() };

    let kim = Session::from(sign_in(&other, returning(&admin, json!({"groups": ["sre"]})).await).await);

    assert_eq!(
        (&kim.about["user"], &kim.about["roles"]),
        (&json!("kim@example.com"), &json!(["approver", "launcher"]))
    );
    // The cookie's name has the port in it, and replicas are reached under one.
    let at_first = async |path| {
        let call = get(&other.url(path)).header("cookie", &kim.cookie);
        admin.send(call.header("tollgate-session", kim.about["key"].as_str().unwrap())).await
    };
    at_first("/v1/tools").await.assert_ok();
    gate.reconfigure(&config(ISSUER).replace("group:sre", "group:other")).await;
    assert_problem(at_first("/v1/tools").await, 403, "has launcher");
    gate.reconfigure("").await;
    assert_problem(at_first("/v1/runs").await, 401, "no role");
    let is_recorded = async || gate.audit().await.into_iter().find(|record| record["kind"] == "signed_in");
    assert_eq!(eventually("the record", is_recorded).await["approver"], "kim@example.com");
}

#[tokio::test]
async fn only_a_valid_id_token_for_this_very_sign_in_is_taken() {
    let (_gate, admin, provider) = with_fake("").await;
    let (mut crossed, mut forged) = (returning(&admin, json!({})).await, returning(&admin, json!({})).await);
    crossed["oidc"]["flow"] = std::mem::replace(&mut forged["oidc"]["flow"], json!("00".repeat(200)));
    for returned in [crossed, forged] {
        assert_problem(sign_in(&admin, returned).await, 401, "not begun in this browser");
    }
    assert!(!provider.targets().iter().any(|target| target.ends_with("/token")));
    for changes in [
        json!({"nonce": "another"}),
        json!({"nonce": null}),
        json!({"aud": "another"}),
        json!({"iss": "https://other.test"}),
        json!({"exp": 2}),
        json!({"key": "another"}),
        json!({"alg": "none"}),
    ] {
        assert_problem(signed_in(&admin, changes).await, 401, "the ID token is not valid");
    }
    for changes in [
        json!({"email_verified": false}),
        json!({"email_verified": null, "sub": "root@example.com"}),
        json!({"email": "kim@example.com.test", "groups": ["sres"]}),
    ] {
        assert_problem(signed_in(&admin, changes).await, 401, "no role");
    }
    let by_group =
        signed_in(&admin, json!({"email": "root@example.com", "email_verified": false, "groups": "sre"}))
            .await;
    assert_eq!(
        (&by_group.json()["user"], &by_group.json()["roles"]),
        (&json!("oidc:17"), &json!(["approver"]))
    );
}

#[tokio::test]
async fn failed_sign_ins_are_slowed_before_they_reach_the_provider() {
    let (_gate, admin, provider) = with_fake("").await;
    signed_in(&admin, json!({})).await.assert_ok();
    for _ in 0..20 {
        assert_eq!(signed_in(&admin, json!({"key": "another"})).await.status, 401);
    }
    assert_problem(signed_in(&admin, json!({})).await, 429, "too many");
    assert_eq!(provider.targets().iter().filter(|target| target.ends_with("/token")).count(), 21);
    admin.get("/v1/runs").await.assert_ok();
}

#[tokio::test]
async fn a_person_who_launches_and_approves_can_widen_nothing() {
    let rules = "limits.at_budget = 'ask'\nrule = [{ action = 'allow', host = 'api.test', price_usd = 3 }]";
    let (gate, admin, _provider) = with_fake(rules).await;
    let kim = Session::from(signed_in(&admin, json!({"groups": ["sre"]})).await);
    let made = kim.post(&admin, "/v1/tokens/own", json!({})).await.json();
    let token = Admin { token: made["token"].as_str().unwrap().to_owned(), ..admin.clone() };
    let (run, agent) = laptop(&token).create_run(&gate.server, &[]).await;
    let shown = gate.json(&["runs", "show", &run]).await;
    assert_eq!((&shown["owner"], &shown["budget_usd"]), (&json!("kim@example.com"), &json!(2.0)));
    let held = delete(&agent, "/");
    let id = gate.pending_approval().await;
    let (decision, yes) = (format!("/v1/approvals/{id}/decision"), json!({"answer": "approve"}));

    assert_problem(token.post("/v1/tokens/own", json!({})).await, 403, "cannot renew itself");
    assert_problem(approve(&token, &id, "once").await, 403, "needs the role");
    assert_problem(kim.post(&admin, &decision, yes.clone()).await, 403, "your own run");
    assert_problem(kim.post(&admin, "/v1/runs", json!({"parent": gate.run})).await, 403, "somebody else's");
    assert_problem(
        kim.post(&admin, &format!("/v1/runs/{}/stop", gate.run), json!({})).await,
        403,
        "somebody else's",
    );

    let lee = Session::from(signed_in(&admin, json!({"email": "lee@example.com", "groups": ["sre"]})).await);
    lee.post(&admin, &decision, yes).await.assert_ok();
    held.await.unwrap().assert_ok();
}

#[tokio::test]
async fn a_provider_that_cannot_be_used_is_named() {
    Tollgate::new(&config(ISSUER)).cli(&["serve"]).await.assert_failure(&["access.oidc.client_secret"]);
    let (mut gate, admin, _provider) = with_fake("").await;
    gate.reconfigure(&config("https://login.test/tenant")).await;
    assert_problem(admin.post("/v1/sign-in/oidc", json!({})).await, 503, "access.oidc.issuer");
}

#[tokio::test]
#[ignore = "needs Chromium and oidc-provider"]
async fn two_people_sign_in_at_a_real_provider_and_approve_one_call() {
    let node = |script: &str| {
        let mut command = Command::new(tool("runtimes", "node"));
        command.arg(checkout().join("tests/clients").join(script));
        command
    };
    let mut command = node("oidc_provider.mjs");
    command.args([&std::env::var("TOLLGATE_TEST_TOOLS").unwrap(), CLIENT_SECRET]);
    let mut provider = Process::spawn(command);
    let issuer = provider.stdout.wait_for("issuer ").await;
    let rules = ASK_TO_DELETE.replace("'DELETE'", "'DELETE', approvers = 'group:sre', min_approvers = 2");
    let origin = Origin::ok().await;
    let tollgate = Tollgate::new(&format!("{rules}\n{}", config(&issuer))).env("CLIENT", CLIENT_SECRET);
    let mut gate = tollgate.route("api.test:443", &origin).start().await;
    let admin = gate.admin().await;
    provider.type_in(&format!("{}\n", admin.url("/sign-in"))).await;
    provider.stdout.wait_for("ready").await;
    let held = delete(&gate.agent, "/site");
    let page = admin.url(&format!("/approvals/{}", gate.pending_approval().await));
    // The people take longer than the test's client waits. It resends.
    held.abort();

    let playwright = Path::new(&tool("browser", "playwright-core")).canonicalize().unwrap();
    let mut command = node("oidc_browser.mjs");
    command.arg(playwright.parent().unwrap()).args([tool("chromium", "chromium"), page]);
    let browsed = Process::spawn(command).finish_within(Duration::from_secs(180)).await.assert_success();

    delete(&gate.agent, "/site").await.unwrap().assert_ok();
    assert_eq!(gate.audited_requests(2).await[1]["approver"], "kim@example.com and lee@example.com");
    let token = Admin { token: browsed.stdout.trim().to_owned(), ..admin };
    let (run, _) = laptop(&token).create_run(&gate.server, &[]).await;
    assert_eq!(gate.json(&["runs", "show", &run]).await["owner"], "lee@example.com");
}
