//! Clients that know nothing of the proxy. Isolation brings them to the gate all the same.

use super::*;

const KEY: &str = "real-token-0123456789abcdef";

/// Runs a script that posts to `api.test` with a stand-in, gets it over plain HTTP, and tries `other.test`.
async fn assert_gated(interpreter: &str, script: &str, output: &str, expected: &[(&str, u16)]) {
    let (secure, plain) = (Origin::ok().await, Origin::ok_over(Transport::Plain).await);
    let credential = "{ name = 'api', env = 'API_TOKEN', secret.env = 'API_TOKEN', host = 'api.test' }";
    let tollgate =
        Tollgate::new(&format!("policy.default = 'deny'\ncredential = [{credential}]\n{ALLOW_API}"))
            .route("api.test:443", &secure)
            .route("api.test:80", &plain)
            .env("API_TOKEN", KEY);
    fs::copy(checkout().join("tests/clients").join(script), tollgate.path("work").join(script)).unwrap();

    let command = format!("unset $(compgen -e | grep -i proxy); exec $0 {script}");
    let finished =
        tollgate.cli(&[&["run"], &ISOLATED[..], &["--", "bash", "-c", &command, interpreter]].concat()).await;

    assert_eq!(finished.assert_success().stdout, output);
    assert_eq!(secure.requests()[0].header("authorization"), Some(&*format!("Bearer {KEY}")));
    let records = tollgate.audited_requests(expected.len()).await;
    let audited = records.iter().map(|record| json!([record["action"], record["status"]]).to_string());
    assert_eq!(BTreeSet::from_iter(audited), expected.iter().map(|pair| json!(pair).to_string()).collect());
}

const REQUESTS: [(&str, u16); 4] = [
    ("POST https://api.test/", 200),
    ("GET http://api.test/", 200),
    ("GET https://other.test/", 403),
    ("GET https://api.test/", 200),
];

#[tokio::test]
#[ignore = "needs Node"]
async fn node_without_proxy_settings() {
    let output = "200 ok\n200 ok\n403 policy_denied\n200 ok\n";
    assert_gated(&tool("runtimes", "node"), "fetch.mjs", output, &REQUESTS).await;
}

#[tokio::test]
#[ignore = "needs aiohttp"]
async fn aiohttp_without_trust_env() {
    let output = "200 ok\n200 ok\n403 policy_denied\n";
    assert_gated(&tool("agentverse", "python"), "aiohttp_direct.py", output, &REQUESTS[..3]).await;
}

#[tokio::test]
#[ignore = "needs curl"]
async fn a_direct_call_to_the_bmtools_shell_is_held() {
    let server = Origin::ok_over(Transport::Plain).await;
    let tollgate = Tollgate::new(CONFIG).route("127.0.0.1:8079", &server);
    let script = "get() { curl --silent --noproxy '*' http://127.0.0.1:8079/tools/shell/$1; }
        get openapi.json; get shell_run?commands=reboot";
    let mut run = tollgate.run(&[&ISOLATED[..], &["--preset", "agentverse"]].concat(), script);

    let approval = held(&tollgate, &mut run, "reboot").await;
    tollgate.cli(&["approvals", "deny", &approval]).await.assert_success();

    assert_contains(run.finish().await.assert_success().stdout, "approval_denied");
    assert_eq!(server.targets(), ["/tools/shell/openapi.json"]);
}
