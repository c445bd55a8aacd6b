//! Signing in with OIDC: in a browser at a real provider, and at a fake one.

use std::path::Path;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use tokio::process::Command;

use super::provider::{CLIENT_SECRET, claims_of, fields, jwt, obliging_provider};
use super::*;

pub const ISSUER: &str = "https://login.test";
const GOOGLE: &str = "https://accounts.google.com";

pub fn config(issuer: &str) -> String {
    format!(
        "[access]
         oidc = {{ issuer = '{issuer}', client_id = 'tollgate', client_secret = {{ env = 'CLIENT' }}, scopes = 'groups' }}
         admin = 'root@example.com'
         approver = 'group:sre'
         launcher = [{{ members = '*@example.com', profiles = 'default', max_budget_usd = 2 }}]"
    )
}

pub async fn with_fake(more: &str) -> (Gateway, Admin, Origin) {
    with_provider(ISSUER, "client_secret_basic", &format!("{more}\n{}", config(ISSUER))).await
}

async fn with_provider(
    issuer: &'static str,
    auth_method: &'static str,
    config: &str,
) -> (Gateway, Admin, Origin) {
    let answer = move |seen| std::future::ready(obliging_provider(issuer, auth_method, &seen));
    let provider = Origin::new(Transport::Tls, answer).await;
    let host = format!("{}:443", issuer.trim_start_matches("https://"));
    let tollgate = Tollgate::new(config).env("CLIENT", CLIENT_SECRET);
    let mut gate = tollgate.route(&host, &provider).route("api.test:443", &provider).start().await;
    let admin = gate.admin().await;
    (gate, admin, provider)
}

/// Begins a sign-in, and makes what the page would hand back. `changes` are laid over the claims of Kim.
async fn returning(at: &Admin, changes: Value) -> Value {
    let begun = at.send(post(&at.url("/v1/sign-in/oidc"), "")).await.assert_ok().json();
    let (issuer, query) = begun["url"].as_str().unwrap().split_once("/authorize?").unwrap();
    let asked = fields(query);
    let mut claims = json!({
        "iss": issuer, "aud": "tollgate", "sub": "17", "iat": 1, "exp": 1u64 << 33, "nonce": asked["nonce"],
        "email": "Kim@example.com", "email_verified": true, "alg": "HS256", "asked": asked,
    });
    claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    json!({"oidc": {"flow": begun["flow"], "state": asked["state"], "code": jwt(claims)}})
}

pub async fn signed_in(at: &Admin, changes: Value) -> Reply {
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
        json!({"aud": ["tollgate", "another"]}),
        json!({"aud": ["tollgate", "another"], "azp": "another"}),
        json!({"aud": ["another", "third"], "azp": "tollgate"}),
        json!({"aud": []}),
        json!({"azp": "another"}),
        json!({"iss": "https://other.test"}),
        json!({"iss": null}),
        json!({"exp": null}),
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
async fn an_id_token_needs_an_announced_algorithm_and_one_key_that_is_meant_for_it() {
    let (_gate, admin, _provider) = with_fake("").await;
    for changes in [
        json!({"alg": "RS256", "kid": "rsa", "typ": "JWT", "aud": ["tollgate"], "azp": "tollgate"}),
        json!({"alg": "RS256", "kid": "twin"}),
        json!({"alg": "RS256", "kid": "leading-zero"}),
        json!({"alg": "ES256"}),
    ] {
        assert_eq!(signed_in(&admin, changes).await.assert_ok().json()["user"], "kim@example.com");
    }
    for (changes, why) in [
        (json!({"alg": "RS256", "kid": "rsa", "key": "another"}), "InvalidSignature"),
        (json!({"alg": "HS256", "kid": "published", "key": "published"}), "InvalidSignature"),
        (json!({"alg": "RS512", "kid": "twin"}), "does not announce"),
        (json!({"alg": "RS256"}), "several of the provider's keys"),
        (json!({"alg": "RS256", "kid": "unknown"}), "none of the provider's keys"),
        (json!({"alg": "RS256", "kid": "ec"}), "none of the provider's keys"),
        (json!({"alg": "RS256", "kid": "for-encryption"}), "none of the provider's keys"),
        (json!({"alg": "RS256", "kid": "for-pss"}), "none of the provider's keys"),
        (json!({"typ": "at+jwt"}), "has the type"),
        (json!({"cty": "JWT"}), "nested"),
        (json!({"crit": ["exp"]}), "needs an extension"),
        (json!({"iat": null}), "when it was issued"),
    ] {
        assert_problem(signed_in(&admin, changes).await, 401, why);
    }
}

#[tokio::test]
async fn user_info_counts_only_if_it_is_about_the_same_person() {
    let (_gate, admin, _provider) = with_fake("").await;
    let info = |subject: &str, key: &str| {
        json!({
            "sub": subject, "email": "root@example.com", "email_verified": true,
            "iss": ISSUER, "aud": "tollgate", "alg": "RS256", "kid": "rsa", "key": key,
        })
    };
    let with = async |info: Value| signed_in(&admin, json!({"email": null, "info": info})).await;
    for own in [info("17", ""), jwt(info("17", CLIENT_SECRET)).into()] {
        assert_eq!(with(own).await.assert_ok().json()["user"], "root@example.com");
    }
    for other in [info("18", ""), jwt(info("18", CLIENT_SECRET)).into(), jwt(info("17", "another")).into()] {
        assert_problem(with(other).await, 401, "did not say who you are");
    }
}

#[tokio::test]
async fn the_code_is_exchanged_with_its_verifier_and_the_login_that_the_provider_takes() {
    let public = config(ISSUER).replace("client_secret = { env = 'CLIENT' }, ", "");
    let login = basic(&format!("tollgate:{CLIENT_SECRET}"));
    for (method, config, expected) in [
        ("client_secret_basic", config(ISSUER), [Some(login.as_str()), None, None]),
        ("client_secret_post", config(ISSUER), [None, Some("tollgate"), Some(CLIENT_SECRET)]),
        ("none", public, [None, Some("tollgate"), None]),
    ] {
        let (_gate, admin, provider) = with_provider(ISSUER, method, &config).await;
        signed_in(&admin, json!({"alg": "ES256"})).await.assert_ok();

        let exchange = provider.requests().into_iter().find(|seen| seen.target.ends_with("/token")).unwrap();
        let sent = fields(&exchange.content.text());
        let field = |name: &str| sent.get(name).map(String::as_str);
        assert_eq!(
            [exchange.content.header("authorization"), field("client_id"), field("client_secret")],
            expected
        );
        let asked = &claims_of(&sent["code"])["asked"];
        let challenge = URL_SAFE_NO_PAD.encode(digest(&SHA256, sent["code_verifier"].as_bytes()));
        assert_eq!([&asked["code_challenge"], &asked["code_challenge_method"]], [challenge.as_str(), "S256"]);
        assert_eq!([&asked["scope"], &asked["tenant"]], ["openid email groups", "1"]);
        assert_eq!(asked["redirect_uri"], sent["redirect_uri"]);
        // A public client has no secret to check an HMAC with.
        assert_eq!(signed_in(&admin, json!({})).await.status, if method == "none" { 401 } else { 200 });
    }
}

#[tokio::test]
async fn a_private_google_account_does_not_get_the_roles_of_its_work_address() {
    let config = format!("{}\nviewer = ['lee@gmail.com', 'oidc:18']", config(GOOGLE));
    let (_gate, admin, _provider) = with_provider(GOOGLE, "client_secret_basic", &config).await;
    for private in [
        json!({}),
        json!({"email": "root@example.com"}),
        json!({"hd": ""}),
        json!({"hd": "example.com", "email_verified": false}),
        json!({"info": {"sub": "17", "email": "root@example.com", "email_verified": true}}),
    ] {
        assert_problem(signed_in(&admin, private).await, 401, "no role");
    }
    for (claims, user, role) in [
        (json!({"hd": "example.com"}), "kim@example.com", "launcher"),
        (json!({"email": "Lee@Gmail.com"}), "lee@gmail.com", "viewer"),
        (json!({"email": "root@example.com", "sub": "18"}), "oidc:18", "viewer"),
    ] {
        let person = signed_in(&admin, claims).await.assert_ok().json();
        assert_eq!((&person["user"], &person["roles"]), (&json!(user), &json!([role])));
    }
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
