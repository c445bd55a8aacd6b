//! Clients that take their roots from somewhere else than the usual variables.

use super::*;

async fn with_api() -> (Tollgate, Origin) {
    let origin = Origin::ok().await;
    (
        Tollgate::new(&format!("approvals.unattended = 'wait'\n{ALLOW_API}")).route("api.test:443", &origin),
        origin,
    )
}

#[tokio::test]
#[ignore = "needs Java"]
async fn java_trusts_the_ca_wherever_it_is_installed() {
    let (tollgate, _) = with_api().await;
    let source = "class Get { public static void main(String[] none) throws Exception {
        java.net.URI.create(\"https://api.test/\").toURL().openStream().transferTo(System.out); } }";
    tollgate.put("work/Get.java", source);
    let java = fs::canonicalize(tool("languages", "java")).unwrap();
    let jdk = java.ancestors().nth(2).unwrap().to_str().unwrap();
    let store = fs::read(format!("{jdk}/lib/security/cacerts")).unwrap();
    let on_path = path_with(&[("languages", "java")]);

    for (name, value, program) in [("PATH", &*on_path, "java"), ("JAVA_HOME", jdk, "$JAVA_HOME/bin/java")] {
        let script = format!("{program} Get.java 2>&1");
        let mut command = tollgate.command(&["run", "--isolation", "required", "--", "sh", "-c", &script]);
        command.env(name, value);
        assert_eq!(Process::spawn(command).finish_within(SLOW).await.assert_success().stdout, "ok", "{name}");
    }
    assert_eq!(fs::read(format!("{jdk}/lib/security/cacerts")).unwrap(), store);

    // A store in the project is left as it is, and Java is told of another.
    fs::create_dir_all(tollgate.path("work/jdk/lib/security")).unwrap();
    fs::write(tollgate.path("work/jdk/lib/security/cacerts"), &store).unwrap();
    let home = tollgate.path("work/jdk");
    let tollgate = tollgate.env("JAVA_HOME", home.to_str().unwrap()).env("PATH", &on_path);
    let script = "cp jdk/lib/security/cacerts copy; java Get.java";
    let finished = tollgate.run(&ISOLATED, script).finish_within(SLOW).await.assert_success();
    assert_eq!(finished.stdout, "ok");
    assert_contains(&finished.stderr, "trustStore=/run/tollgate/cacerts");
    assert_eq!(fs::read(tollgate.path("work/copy")).unwrap(), store);
}

#[tokio::test]
#[ignore = "needs Chromium"]
async fn chromium_trusts_the_ca_and_its_own_calls_raise_no_question() {
    let (tollgate, _) = with_api().await;
    tollgate.put("home/.pki/nssdb/cert9.db", "the user's own");
    let before = state_of_home(&tollgate).await;
    let tollgate = tollgate.env("PATH", &path_with(&[("chromium", "chromium")]));
    // Without the older place, it turns to the newer one.
    let script =
        "load() { chromium --headless --no-sandbox --disable-gpu --dump-dom https://api.test/ 2>/dev/null; }
        load; rm ~/.pki/nssdb; load";

    let finished = tollgate.run(&ISOLATED, script).finish_within(SLOW).await.assert_success();

    assert_eq!(finished.stdout.matches(">ok<").count(), 2, "{finished:#?}");
    assert_contains(&finished.stderr, " 0 refused");
    assert_eq!(finished.stderr.lines().count(), 2, "{}", finished.stderr);
    let records = tollgate.audit().await;
    assert!(records.iter().any(|record| record["reason"] == "browser_background"), "{records:#?}");
    assert!(records.iter().all(|record| record["approval"].is_null()), "{records:#?}");
    assert_home_is_as(&tollgate, &before).await;
}

#[tokio::test]
async fn only_a_browsers_own_call_that_no_rule_matches_is_dropped() {
    let gate = with_api().await.0.start().await;
    let from_browser = |url: &str, mode: &str| {
        get(url)
            .header("sec-fetch-site", "none")
            .header("sec-fetch-mode", mode)
            .header("sec-fetch-dest", "empty")
    };

    gate.agent.send(from_browser("https://api.test/", "no-cors")).await.assert_ok();
    gate.agent
        .send(from_browser("https://other.test/", "no-cors"))
        .await
        .assert_refused(403, "browser_background");
    gate.agent
        .send(from_browser("https://other.test/", "navigate"))
        .await
        .assert_refused(403, "policy_denied");
}

#[tokio::test]
#[ignore = "needs Python, certifi and Stripe's SDK"]
async fn python_libraries_with_their_own_bundles_trust_the_ca_and_no_bundle_changes() {
    let (tollgate, _) = with_api().await;
    let script = "import ssl, stripe, certifi, subprocess, urllib.request as r
for bundle in stripe.ca_bundle_path, certifi.where():
    print(r.urlopen('https://api.test/', context=ssl.create_default_context(cafile=bundle)).read().decode())";
    tollgate.put("work/agent.py", script);
    tollgate.put("work/own/sitecustomize.py", "print('own')");
    let tollgate = tollgate.env("PATH", &path_with(&[("agents", "python")]));
    // The last two take a certifi that is installed into the project during the run.
    let anywhere = r#"set -e; export PYTHONDONTWRITEBYTECODE=1; rm -rf certifi; python agent.py
        cp -r "$(python -c 'import certifi; print(certifi.__path__[0])')" .
        python agent.py; curl -sS --cacert "$(python -m certifi)" https://api.test/; echo"#;
    let isolated = "python -BI agent.py; PYTHONPATH=own python -B agent.py";
    let ca = tollgate.cli(&["ca"]).await.stdout;

    for (isolation, script, printed) in [
        ("required", anywhere, "ok\n".repeat(5)),
        ("off", anywhere, "ok\n".repeat(5)),
        ("required", isolated, "ok\nok\nown\nok\nok\n".into()),
    ] {
        let finished = tollgate.run(&["--isolation", isolation], script).finish_within(SLOW).await;
        assert_eq!(finished.assert_success().stdout, printed, "{isolation}");
        assert_lacks(tollgate.text_of("work/certifi/cacert.pem"), ca.lines().nth(1).unwrap());
    }
    let tollgate = tollgate.env("PYTHONPATH", "own");
    let script = "python -Bc 'import sys; print(any(\"tollgate\" == it[-8:] for it in sys.path))'";
    assert_eq!(tollgate.run(&ISOLATED, script).finish().await.assert_success().stdout, "own\nFalse\n");
}

#[tokio::test]
#[ignore = "needs Python and Stripe's SDK"]
async fn a_projects_default_for_the_python_path_applies_and_the_ca_is_still_trusted() {
    let (tollgate, _) = with_api().await;
    let agent = "import ssl, stripe, urllib.request as r
print(r.urlopen('https://api.test/', context=ssl.create_default_context(cafile=stripe.ca_bundle_path)).read().decode())";
    tollgate.put("work/src/agent.py", agent);
    tollgate.put("work/scripts/test.sh", "PYTHONPATH=${PYTHONPATH:-src} python -Bm agent");
    let tollgate = tollgate.env("PATH", &path_with(&[("agents", "python")]));

    let finished = tollgate.run(&ISOLATED, "sh scripts/test.sh").finish_within(SLOW).await;
    assert_eq!(finished.assert_success().stdout, "ok\n");

    fs::remove_file(tollgate.path("work/scripts/test.sh")).unwrap();
    tollgate.put("work/Makefile", "export PYTHONPATH ?= src\n");
    let finished = tollgate.run(&ISOLATED, "printenv PYTHONPATH || echo unset").finish().await;
    assert_eq!(finished.assert_success().stdout, "unset\n");
}

#[tokio::test]
async fn a_root_in_one_of_the_users_variables_is_trusted_upstream() {
    let origin = Origin::ok().await;
    let with_root = |variable: &str, is_absolute: bool| {
        let mut tollgate = Tollgate::new(ALLOW_API).route("api.test:443", &origin);
        tollgate.always("upstream.ca_files = []");
        let path = if is_absolute { tollgate.path("origin-ca.pem") } else { "../origin-ca.pem".into() };
        tollgate.env(variable, path.to_str().unwrap()).start()
    };

    for variable in ["NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO"] {
        with_root(variable, true).await.agent.send(get("https://api.test/")).await.assert_ok();
    }
    let gate = with_root("PIP_CERT", false).await;
    gate.agent.send(get("https://api.test/")).await.assert_refused(502, "upstream_failed");
}

#[tokio::test]
#[ignore = "needs curl"]
async fn each_host_at_which_a_client_rejects_the_ca_is_named() {
    let (tollgate, _) = with_api().await;
    tollgate.put("work/other.pem", &origin_ca());
    let script = "for n in $(seq 10); do curl -s --cacert other.pem https://host$n.test/; done; true";

    let finished = tollgate.run(&[], script).finish().await.assert_success();

    (1..=10).for_each(|n| assert_contains(&finished.stderr, &format!("handshake for host{n}.test failed")));
    assert_lacks(&finished.stderr, " more");
}

#[tokio::test]
#[ignore = "needs Node 22"]
async fn node_22_prints_its_own_warnings_and_none_about_the_proxy() {
    let (tollgate, _) = with_api().await;
    let tollgate =
        tollgate.env("PATH", &path_with(&[("node22", "node")])).env("NODE_OPTIONS", "--title=mine");
    let script = "node -e 'process.emitWarning(process.title); fetch(`https://api.test/`).then(r => console.log(r.status))'";

    for isolation in ["required", "off"] {
        let finished = tollgate.run(&["--isolation", isolation], script).finish().await.assert_success();

        assert_eq!(finished.stdout, "200\n");
        assert_contains(&finished.stderr, "Warning: mine");
        assert_lacks(&finished.stderr, "EnvHttpProxyAgent");
    }
}
