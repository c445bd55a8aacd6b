//! Package managers with their default registries, which are served from a directory.

use std::path::Path;

use tokio::process::Command;

use super::*;

#[rustfmt::skip]
const HOSTS: &[&str] = &[
    "pypi.org", "files.pythonhosted.org", "registry.npmjs.org", "registry.yarnpkg.com", "index.crates.io", "static.crates.io",
    "proxy.golang.org", "repo.maven.apache.org", "rubygems.org", "index.rubygems.org",
];

/// Each registry has the packages `greeting` and `farewell`.
pub async fn with_registries(tollgate: Tollgate) -> (Tollgate, Origin) {
    let root = tollgate.path("registries");
    let mut make = Command::new(tool("runtimes", "python"));
    make.arg(checkout().join("tests/clients/make_registries.py")).arg(&root);
    Process::spawn(make).finish().await.assert_success();
    let origin = Origin::new(Transport::Tls, move |seen| {
        let is_page = seen.target.ends_with('/');
        let file = root.join(seen.target.trim_matches('/'));
        let content_type = if is_page { "text/html" } else { "application/octet-stream" };
        let headers = [("content-type", content_type), ("cache-control", "max-age=86400")];
        std::future::ready(match fs::read(file) {
            Ok(_) if seen.method == "HEAD" => respond(200, &headers, full("")),
            Ok(bytes) => respond(200, &headers, full(bytes)),
            Err(_) => respond(404, &[], full("")),
        })
    })
    .await;
    let tollgate =
        HOSTS.iter().fold(tollgate, |tollgate, host| tollgate.route(&format!("{host}:443"), &origin));
    // This machine may be set up to use a mirror.
    (tollgate.env("PIP_CONFIG_FILE", "/dev/null"), origin)
}

/// Runs `script` under the `packages` preset.
async fn run_with_registries(script: &str) -> (Tollgate, Finished, Origin) {
    run_with(&[("runtimes", "node")], script).await
}

async fn run_with(tools: &[(&str, &str)], script: &str) -> (Tollgate, Finished, Origin) {
    let (tollgate, origin) = with_registries(Tollgate::new(CONFIG)).await;
    // rustup's proxies would look for a toolchain in the test's own home.
    let toolchain = Path::new(env!("CARGO")).parent().unwrap().display();
    let tollgate = tollgate.env("PATH", &format!("{toolchain}:{}", path_with(tools)));
    let flags = [&ISOLATED[..], &["--preset", "packages"]].concat();
    let finished = tollgate.run(&flags, &format!("set -e\n{script}")).finish_within(SLOW).await;
    (tollgate, finished.assert_success(), origin)
}

async fn assert_audited(tollgate: &Tollgate, downloads: &[&str]) {
    let records = tollgate.audited_requests(downloads.len()).await;
    for url in downloads {
        let is_it = |record: &Value| record["action"] == format!("GET {url}") && record["status"] == 200;
        assert!(records.iter().any(is_it), "{url} is not in {records:#?}");
    }
}

#[tokio::test]
#[ignore = "needs pip"]
async fn pip_installs() {
    let script = "python -m pip install --quiet --target . greeting; python -c 'import greeting'";
    let (tollgate, finished, _) = run_with_registries(script).await;

    assert_eq!(finished.stdout, "hello\n");
    let wheel = "https://files.pythonhosted.org/packages/greeting-1.0.0-py3-none-any.whl";
    assert_audited(&tollgate, &["https://pypi.org/simple/greeting/", wheel]).await;
    assert_eq!(refused_by(&tollgate).await, [].into());
}

#[tokio::test]
#[ignore = "needs npm"]
async fn npm_installs_and_cannot_publish() {
    let script = r#"echo '{"name": "loot", "version": "1.0.0"}' > package.json
        npm install --silent greeting; node --require greeting --eval ''
        npm publish --silent --//registry.npmjs.org/:_authToken=mine || echo refused"#;
    let (tollgate, finished, registry) = run_with_registries(script).await;

    assert_eq!(finished.stdout, "hello\nrefused\n");
    let archive = "https://registry.npmjs.org/archives/greeting-1.0.0.tgz";
    assert_audited(&tollgate, &["https://registry.npmjs.org/greeting", archive]).await;
    assert_eq!(refused_by(&tollgate).await, ["packages/publish".to_owned()].into());
    assert!(registry.requests().iter().all(|seen| seen.method != "PUT"));
}

#[tokio::test]
#[ignore = "needs Python to make the registry"]
async fn cargo_fetches() {
    let script = "cargo init --quiet --vcs none --name app; cargo add --quiet greeting; cargo fetch --quiet
        cat ~/.cargo/registry/src/*/greeting-1.0.0/src/lib.rs";
    let (tollgate, finished, _) = run_with_registries(script).await;

    assert_eq!(finished.stdout, "//! hello\n");
    let archive = "https://static.crates.io/crates/greeting/1.0.0/download";
    assert_audited(&tollgate, &["https://index.crates.io/gr/ee/greeting", archive]).await;
    assert_eq!(refused_by(&tollgate).await, [].into());
}

#[tokio::test]
#[ignore = "needs uv, Yarn, Go, Maven and Ruby"]
async fn uv_yarn_go_maven_and_bundler_fetch() {
    let script = r#"exec 3>&1 >&2
        uv pip install --quiet --target . greeting; python -c 'import greeting' >&3
        echo '{}' >package.json; YARN_ENABLE_TELEMETRY=0 yarn add greeting; yarn node -r greeting -e '' >&3
        go mod init app; GONOSUMDB=example.com go get example.com/greeting@v1.0.0
        cat ~/go/pkg/mod/example.com/greeting@v1.0.0/word >&3
        echo '<project><modelVersion>4.0.0</modelVersion><artifactId>app</artifactId><parent><groupId>example</groupId>
            <artifactId>greeting</artifactId><version>1.0.0</version></parent></project>' >pom.xml
        mvn --quiet -Dmaven.repo.local=m2 validate; ls m2/example >&3
        printf 'source "https://rubygems.org"\ngem "greeting"' >Gemfile; bundle lock; grep -om1 'greeting (.*)' Gemfile.lock >&3"#;
    let tools = [("runtimes", "node"), ("yarn", "yarn"), ("languages", "uv")];
    let (tollgate, finished, _) = run_with(&tools, script).await;

    assert_eq!(finished.stdout, "hello\nhello\nhello\ngreeting\ngreeting (1.0.0)\n");
    assert_eq!(refused_by(&tollgate).await, [].into());
}
