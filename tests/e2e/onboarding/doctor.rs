use std::fs;
use std::os::unix::fs::symlink;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::support::*;

const KEY: &str = "sk-a-real-key-0123456789abcdef";

/// Its `PATH` has only these programs, each under the name that goes with it.
fn with_programs(tollgate: Tollgate, programs: &[(&str, &str)]) -> Tollgate {
    let bin = tollgate.path("bin");
    fs::create_dir(&bin).unwrap();
    programs.iter().for_each(|(name, program)| symlink(program, bin.join(name)).unwrap());
    tollgate.env("PATH", bin.to_str().unwrap())
}

#[track_caller]
fn check<'a>(report: &'a Value, name: &str, status: &str) -> &'a Value {
    let found = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name);
    let found = found.unwrap_or_else(|| panic!("no {name} in {report:#}"));
    assert_eq!(found["status"], status, "{report:#}");
    assert_eq!(found["fix"].is_string(), matches!(status, "warning" | "failed"), "{found:#}");
    found
}

#[tokio::test]
async fn each_source_of_keys_is_tried_and_no_provider_is_called() {
    let provider = Origin::ok().await;
    let tollgate = Tollgate::new(
        "admin.token.env = 'UNSET_TOKEN'
         credential = [
            { name = 'printed', env = 'A', host = 'api.test', secret.command = ['/bin/sh', '-c', 'echo pr$((6*7))nted-key'] },
            { name = 'failing', env = 'B', host = 'api.test', secret.command = ['/bin/sh', '-c', 'exit 3'] },
            { name = 'unset', env = 'C', host = 'api.test', secret.env = 'UNSET_KEY' },
         ]",
    );
    let tollgate = with_programs(tollgate.route("api.openai.com:443", &provider), &[]);
    fs::write(tollgate.path("keys.env"), format!("OPENAI_API_KEY={KEY}")).unwrap();

    let finished = tollgate.cli(&["doctor", "--json", "--env-file", "../keys.env"]).await.assert_code(1);

    let report = finished.json();
    for name in ["config", "store", "key printed", "key openai"] {
        check(&report, name, "ok");
    }
    assert_contains(check(&report, "key failing", "failed")["detail"].to_string(), "3");
    assert_contains(check(&report, "key unset", "failed")["fix"].to_string(), "UNSET_KEY");
    assert_contains(check(&report, "secret", "failed")["fix"].to_string(), "UNSET_TOKEN");
    check(&report, "curl", "skipped");
    [KEY, "pr42nted"].iter().for_each(|key| assert_lacks(&finished.stdout, key));
    assert_eq!((provider.connections(), tollgate.dns.queries().len()), (0, 0));
    assert_eq!(tollgate.json(&["runs", "list"]).await, json!([]));
}

#[tokio::test]
async fn a_broken_store_old_prices_and_a_client_that_fetches_nothing_are_all_reported() {
    let tollgate = Tollgate::on_sqlite("spend.price_file = 'prices.json'");
    let tollgate = with_programs(tollgate, &[("curl", "/usr/bin/true"), ("git", "/usr/bin/false")]);
    fs::create_dir(tollgate.path("state")).unwrap();
    fs::write(tollgate.path("state/tollgate.db"), "no database".repeat(100)).unwrap();
    fs::write(tollgate.path("prices.json"), include_str!("../../../src/provider/price/genai-prices.json"))
        .unwrap();
    let prices = fs::File::open(tollgate.path("prices.json")).unwrap();
    prices.set_modified(SystemTime::now() - Duration::from_secs(100 * 86_400)).unwrap();

    let report = tollgate.cli(&["doctor", "--json"]).await.assert_code(1).json();

    for name in ["store", "curl", "git"] {
        check(&report, name, "failed");
    }
    assert_contains(check(&report, "prices", "warning")["detail"].to_string(), "100 days");
}

#[tokio::test]
async fn a_bad_config_is_reported_and_no_program_of_the_project_is_run() {
    let tollgate = Tollgate::new("");
    let bin = tollgate.path("work/.venv/bin");
    fs::create_dir_all(&bin).unwrap();
    symlink("/usr/bin/false", bin.join("python3")).unwrap();
    let tollgate = tollgate.env("PATH", bin.to_str().unwrap());
    tollgate.write_config("limits.budget = 1");

    let report = tollgate.cli(&["doctor", "--json"]).await.assert_code(1).json();

    assert_contains(check(&report, "config", "failed")["detail"].to_string(), "budget_usd");
    check(&report, "python", "skipped");
}

#[tokio::test]
#[ignore = "needs Python, Node, curl, git, Java, Chromium and user namespaces"]
async fn real_clients_trust_the_ca_whatever_proxy_the_user_has() {
    let corporate = Origin::ok().await;
    let path = ["runtimes", "languages", "chromium"].map(|set| tool(set, ".")).join(":")
        + ":"
        + &std::env::var("PATH").unwrap();
    let proxy = format!("http://{}", corporate.address);
    let tollgate = Tollgate::new("").env("PATH", &path).env("https_proxy", &proxy).env("OPENAI_API_KEY", KEY);
    fs::write(tollgate.path("home/.curlrc"), format!("proxy = {proxy}\n")).unwrap();
    fs::write(tollgate.path("home/.gitconfig"), format!("[http]\nproxy = {proxy}\n")).unwrap();

    let mut doctor = tollgate.spawn(&["doctor", "--json"]);
    let report = doctor.finish_within(Duration::from_secs(120)).await.assert_success().json();

    check(&report, "isolation", "ok");
    for name in ["python", "python bundles", "node", "curl", "git"] {
        assert_contains(check(&report, name, "ok")["detail"].to_string(), "uses the proxy");
    }
    check(&report, "java", "ok");
    check(&report, "chromium", "ok");
    assert_eq!(corporate.connections(), 0);
}

#[tokio::test]
#[ignore = "needs Node, curl and user namespaces"]
async fn no_isolation_a_client_that_distrusts_the_ca_and_one_that_ignores_the_proxy_fail() {
    let tollgate = Tollgate::new("");
    // The limit is that of a user namespace made for this test.
    let script = format!(
        r#"mkdir ../bin
        printf '#!/bin/sh\nunset CURL_CA_BUNDLE SSL_CERT_FILE\nexec %s "$@"' "$(command -v curl)" > ../bin/curl
        printf '#!/bin/sh\nunset NODE_USE_ENV_PROXY\nexec %s "$@"' {} > ../bin/node
        chmod +x ../bin/*
        echo 0 > /proc/sys/user/max_user_namespaces && PATH=${{PWD%/*}}/bin exec {:?} doctor --json"#,
        tool("runtimes", "node"),
        tollgate.binary
    );
    let command = tollgate.other_command("unshare", &["--user", "--map-root-user", "sh", "-c", &script]);

    let report = Process::spawn(command).finish().await.assert_code(1).json();

    assert_contains(check(&report, "isolation", "failed")["fix"].to_string(), "user.max_user_namespaces");
    assert_contains(check(&report, "curl", "failed")["detail"].to_string(), "certificate");
    assert_contains(check(&report, "node", "failed")["detail"].to_string(), "goes round the proxy");
}
