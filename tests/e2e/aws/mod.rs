//! `aws` credentials: the agent signs with a stand-in, and Tollgate signs again.

mod environment;
mod examples;
mod fake;

use serde_json::{Value, json};

use self::fake::{KEY_ID, ROLE, SECRET, sha256, signer};
use crate::support::*;

const S3: &str = "files.s3.eu-west-1.amazonaws.com";
const BEDROCK: &str = "bedrock-runtime.eu-west-1.amazonaws.com";
const POLICY: &str =
    r#"{"Statement":[{"Effect":"Allow","Action":"s3:*","Resource":"arn:aws:s3:::files/*"}]}"#;

/// `fields` are those of the `aws` source. Its hosts and STS are all `origin`.
fn with_aws(fields: &str, origin: &Origin) -> Tollgate {
    let config = format!(
        "price = [{{ model = 'test-model:0', input_per_mtok = 1.0, output_per_mtok = 1000.0, max_output_tokens = 9000 }}]
         policy.default = 'deny'
         rule = [{{ action = 'allow', host = ['{S3}', '{BEDROCK}', 'other.test'] }}]
         credential = [{{ name = 'aws', host = ['{S3}', '{BEDROCK}'], secret.aws = {{ {fields} }} }}]"
    );
    let hosts = [S3, BEDROCK, "sts.us-east-1.amazonaws.com", "other.test"];
    let tollgate =
        hosts.iter().fold(Tollgate::new(&config), |all, host| all.route(&format!("{host}:443"), origin));
    tollgate.env("AWS_ACCESS_KEY_ID", KEY_ID).env("AWS_SECRET_ACCESS_KEY", SECRET)
}

fn as_role() -> String {
    format!("role_arn = '{ROLE}', external_id = 'acme', policy = ' {POLICY} '")
}

fn signed_by(id: &str, service: &str, call: Call) -> Call {
    let credential = format!("{id}/20150830/eu-west-1/{service}/aws4_request");
    let value = format!(
        "AWS4-HMAC-SHA256 Credential={credential}, SignedHeaders=content-type;host;x-amz-date, Signature=00"
    );
    call.header("authorization", &value).header("x-amz-date", "20150830T123600Z")
}

fn signed(agent: &Agent, service: &str, call: Call) -> Call {
    signed_by(&agent.env["AWS_ACCESS_KEY_ID"], service, call)
}

fn put(agent: &Agent, name: &str) -> Call {
    signed(agent, "s3", call("PUT", &format!("https://{S3}/{name}")).body(full("text")))
}

#[tokio::test]
async fn a_request_is_signed_again_with_the_real_keys() {
    let (origin, account) = fake::start().await;
    let gate = with_aws("", &origin).start().await;
    assert_eq!(gate.agent.env["AWS_SECRET_ACCESS_KEY"], gate.agent.env["AWS_ACCESS_KEY_ID"]);

    for hash in [None, Some("UNSIGNED-PAYLOAD"), Some(&*sha256(b"text"))] {
        let request = put(&gate.agent, "a%20b//c?x-id=Put%2B").header("x-amz-security-token", "its own");
        let request =
            hash.into_iter().fold(request, |request, hash| request.header("x-amz-content-sha256", hash));
        gate.agent.send(request).await.assert_ok();
        assert_eq!(account.lock().objects.remove("a b//c").unwrap(), b"text");
    }

    assert_eq!(gate.audited_requests(3).await[0]["credential"], "aws");
}

#[tokio::test]
async fn an_upload_streams() {
    let origin =
        Origin::streaming(Transport::Tls, async |request| respond(200, &[], relayed(request.into_body())));
    let gate = with_aws("", &origin.await).start().await;
    let (feed, body) = fed();
    let request = put(&gate.agent, "a").header("x-amz-content-sha256", "STREAMING-UNSIGNED-PAYLOAD-TRAILER");

    let mut echo = gate.agent.stream(Http::One, request.body(body)).await.into_body();

    feed.send("3\r\nabc\r\n").await;
    expect_data(&mut echo, "3\r\nabc\r\n").await;
}

#[tokio::test]
async fn what_cannot_be_signed_is_refused_and_the_keys_go_nowhere_else() {
    let (origin, _) = fake::start().await;
    let gate = with_aws("", &origin).start().await;
    let (agent, url) = (&gate.agent, format!("https://{S3}/a"));
    let stand_in = &agent.env["AWS_ACCESS_KEY_ID"];
    let version_4a =
        format!("AWS4-ECDSA-P256-SHA256 Credential={stand_in}/20150830/s3/aws4_request, Signature=00");
    let presigned = "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential=AKIATHEIRS%2F20150830%2Feu-west-1%2Fs3%2Faws4_request";
    for (request, reason, part) in [
        (get(&url).bearer(stand_in), "credential_scope", "SigV4"),
        (get(&url).header("authorization", &version_4a), "credential_scope", "SigV4"),
        (get(&format!("{url}?AWSAccessKeyId={stand_in}")), "credential_scope", "SigV4"),
        (signed(agent, "s3", get("https://other.test/")), "credential_scope", "does not cover"),
        (signed_by("AKIATHEIRS", "s3", get(&url)), "foreign_key", "did not issue"),
        (get(&format!("{url}?{presigned}")), "foreign_key", "did not issue"),
        (signed_by(KEY_ID, "s3", get(&url)), "secret_leak", "\"aws\""),
        (put(agent, "a").body(full(SECRET)), "secret_leak", "\"aws\""),
        (
            put(agent, "a").header("x-amz-content-sha256", "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"),
            "bad_request",
            "chunk",
        ),
    ] {
        let reply = agent.send(request).await;
        assert_eq!(reply.reason(), Some(reason), "{reply:?}");
        assert_contains(reply.text().replace("&quot;", "\"").replace("\\\"", "\""), part);
    }
    assert_eq!(origin.connections(), 0);
}

#[tokio::test]
async fn each_run_gets_a_session_of_its_own_once() {
    let (origin, account) = fake::start().await;
    let gate = with_aws(&as_role(), &origin).start().await;
    let (other_run, other) = gate.create_run(&gate.server, &[]).await;

    for call in (0..10).map(|_| gate.agent.spawn(put(&gate.agent, "a"))).collect::<Vec<_>>() {
        call.await.unwrap().assert_ok();
    }
    other.send(put(&other, "b")).await.assert_ok();
    let echo = gate.agent.send(signed(&gate.agent, "s3", get(&format!("https://{S3}/missing")))).await.text();

    let account = account.lock();
    let names: Vec<_> = account.sessions.iter().map(|form| form["RoleSessionName"].clone()).collect();
    assert_eq!(names, [&gate.run, &other_run].map(|run| format!("tollgate-{run}")));
    assert_eq!((&*account.sessions[0]["Policy"], &*account.sessions[0]["ExternalId"]), (POLICY, "acme"));
    for seen in origin.requests().iter().filter(|seen| seen.method == "PUT") {
        assert_eq!(
            signer(seen),
            if seen.target == "/a" { "ASIASESSION000000001" } else { "ASIASESSION000000002" }
        );
    }
    assert_contains(&echo, "x-amz-security-token");
    for part in ["session/Token", "session/Secret", "ASIASESSION"] {
        assert_lacks(format!("{echo}{}", gate.stored_text()), part);
    }
}

#[tokio::test]
async fn a_session_is_renewed_before_it_expires() {
    let (origin, account) = fake::start().await;
    account.lock().session_seconds = 2;
    let gate = with_aws(&as_role(), &origin).start().await;
    eventually("a second session to be used", async || {
        gate.agent.send(put(&gate.agent, "a")).await;
        origin.requests().iter().any(|seen| signer(seen) == "ASIASESSION000000002").then_some(())
    })
    .await;
}

#[tokio::test]
async fn without_its_role_or_its_keys_a_call_is_not_sent() {
    let (origin, account) = fake::start().await;
    for (fields, cause) in [
        ("role_arn = 'arn:aws:iam::123456789012:role/admin'", "AccessDenied"),
        ("access_key_id.env = 'UNSET', secret_access_key.env = 'AWS_SECRET_ACCESS_KEY'", "UNSET"),
    ] {
        let gate = with_aws(fields, &origin).start().await;
        let reply = gate.agent.send(put(&gate.agent, "a")).await;
        assert_contains(reply.assert_refused(503, "unavailable").text(), cause);
        assert_lacks(reply.text(), KEY_ID);
    }
    assert!(account.lock().objects.is_empty());
}

#[tokio::test]
async fn keys_can_come_from_what_a_credential_process_prints() {
    let (origin, account) = fake::start().await;
    let (id, secret, token) = ("ASIAFROMSSO000000000", "sso/Secret0123456789", "sso/Token0123456789");
    account.lock().keys.insert(id.into(), (secret.into(), Some(token.into())));
    let tollgate = with_aws("credentials.file = 'aws.json'", &origin);
    let keys = json!({ "Version": 1, "AccessKeyId": id, "SecretAccessKey": secret, "SessionToken": token });
    std::fs::write(tollgate.path("aws.json"), format!("{keys:#}")).unwrap();
    let gate = tollgate.start().await;

    gate.agent.send(post("https://other.test/", secret)).await.assert_refused(403, "secret_leak");
    gate.agent.send(put(&gate.agent, "a")).await.assert_ok();

    assert_eq!(signer(&origin.only_request()), id);
}

#[tokio::test]
async fn a_credential_process_is_run_again_before_its_keys_expire_and_expired_ones_are_not_sent() {
    let origin = Origin::ok().await;
    let printed = |name: &str, expiry: &str| {
        let id = format!("ASIA{name}00000000000");
        json!({"Version": 1, "AccessKeyId": id, "SecretAccessKey": SECRET, "Expiration": expiry}).to_string()
    };
    let started = async |name: &str, expiry: &str| {
        let mut tollgate = Tollgate::new("");
        tollgate.put("aws.json", &printed(name, expiry));
        let source = format!("credentials.command = ['cat', {:?}]", tollgate.path("aws.json"));
        tollgate.configure(&format!(
            "rule = [{{ action = 'allow', host = '{S3}' }}]
             credential = [{{ name = 'aws', host = '{S3}', refresh = '1h', secret.aws = {{ {source} }} }}]"
        ));
        tollgate.route(&format!("{S3}:443"), &origin).start().await
    };
    for (expiry, cause) in [
        ("2020-01-01T02:00:00+02:00", "expired at 2020-01-01T00:00:00"),
        ("2020-01-01T02:00:00+0200", "expired at 2020-01-01T00:00:00"),
        ("2020-01-01T00:00:00", "expired at 2020-01-01T00:00:00"),
        ("soon", "is not a time"),
    ] {
        let gate = started("STALE", expiry).await;
        assert_contains(
            gate.agent.send(put(&gate.agent, "a")).await.assert_refused(503, "unavailable").text(),
            cause,
        );
    }
    assert_eq!(origin.connections(), 0);

    let soon = std::time::SystemTime::now() + std::time::Duration::from_secs(3);
    let gate = started("FIRST", &humantime::format_rfc3339(soon).to_string()).await;
    gate.put("aws.json", &printed("LATER", "2999-01-01T00:00:00Z"));
    eventually("the next keys to be used", async || {
        gate.agent.send(put(&gate.agent, "a")).await;
        origin.requests().iter().any(|seen| signer(seen).starts_with("ASIALATER")).then_some(())
    })
    .await;
}

#[tokio::test]
async fn a_mistake_in_the_source_is_named() {
    let origin = Origin::ok().await;
    for (fields, part) in [
        ("policy = '{}'".to_owned(), "role_arn"),
        (format!("role_arn = '{ROLE}', policy = 'allow'"), "not JSON"),
        ("access_key_id.env = 'A'".to_owned(), "secret_access_key"),
        ("profile = 'default'".to_owned(), "unknown key"),
    ] {
        with_aws(&fields, &origin).cli(&["check"]).await.assert_failure(&["tollgate.toml:", part]);
    }
}

#[tokio::test]
async fn bedrock_is_signed_after_its_input_is_counted_and_its_limit_lowered() {
    let (origin, _) = fake::start().await;
    let gate = with_aws("", &origin).start().await;
    let messages = json!([{ "role": "user", "content": [{ "text": format!("The file has {SECRET}") }] }]);
    let request = json!({ "messages": messages, "inferenceConfig": { "maxTokens": 9000 } }).to_string();
    let converse = post_json(&format!("https://{BEDROCK}/model/test-model%3A0/converse"), &request);
    let converse = converse.header("x-amz-content-sha256", &sha256(request.as_bytes()));

    gate.agent.send(signed(&gate.agent, "bedrock", converse)).await.assert_ok();

    let [count, call] = origin.requests().try_into().unwrap();
    assert!(count.target.ends_with("/count-tokens") && !(count.text() + &call.text()).contains(SECRET));
    assert_contains(call.text(), &gate.agent.env["AWS_SECRET_ACCESS_KEY"]);
    assert!(gate.audited_requests(2).await.iter().all(|record| record["status"] == 200));
    let limit = call.json()["inferenceConfig"]["maxTokens"].as_f64().unwrap();
    assert!(limit < 5000.0, "{limit}");
    assert_usd(&gate.settled_run().await["spent_usd"], limit / 1000.0 + 0.000_01);
}

#[tokio::test]
#[ignore = "needs Python and boto3"]
async fn boto3_uploads_to_s3_and_calls_bedrock() {
    for fields in [String::new(), as_role()] {
        let (origin, account) = fake::start().await;
        let tollgate = with_aws(&fields, &origin).env("AWS_EC2_METADATA_DISABLED", "true");

        let mut run =
            tollgate.run_client(&["--report", "report.json"], &tool("aws", "python"), "aws_agent.py");
        let agent: Value = run.finish().await.assert_success().json();

        let objects = std::mem::take(&mut account.lock().objects);
        assert_eq!(objects["notes/ü a+b=c.txt"], b"small");
        assert_eq!(objects["presigned"], b"by URL");
        assert_eq!(agent["large_sha256"], sha256(&objects["large"]));
        let parts: Vec<_> =
            origin.requests().into_iter().filter(|seen| seen.target.contains("partNumber")).collect();
        assert_eq!(parts.len(), 2);
        assert_eq!(parts[0].header("x-amz-content-sha256"), Some("STREAMING-UNSIGNED-PAYLOAD-TRAILER"));
        assert_eq!((&agent["read"], &agent["answers"]), (&json!("small"), &json!(["Hi there", "Hi there"])));
        assert_eq!(agent["refusal"]["Code"], "policy_denied");
        assert_usd(&tollgate.report()["spent_usd"], 2.0 * CALL_USD);
        for key in [KEY_ID, SECRET] {
            assert_lacks(agent["environment"].to_string(), key);
        }
    }
}
