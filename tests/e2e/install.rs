//! Each package installs outside the checkout, and does the main job there.

use std::fs;
use std::path::Path;

use serde_json::json;
use tokio::net::TcpListener;
use tokio::process::Command;

use crate::support::*;

/// A metered call with a stand-in, which needs a bundled preset and a bundled price. Then one that is refused.
const AGENT: &str = r#"
import os, sys, urllib.request as web
body = b'{"model": "gpt-4o", "messages": [], "max_completion_tokens": 100}'
headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "content-type": "application/json"}
web.urlopen(web.Request("https://api.openai.com/v1/chat/completions", body, headers)).read()
try:
    web.urlopen("https://other.test/")
except OSError:
    print(sys.executable, os.environ["OPENAI_API_KEY"])
"#;

/// A user who has Python and Node, and has yet to install Tollgate.
struct Newcomer {
    tollgate: Tollgate,
    provider: Origin,
}

impl Newcomer {
    async fn new() -> Self {
        let provider = Origin::new(Transport::Tls, bill_the_limit).await;
        let runtimes = tool("runtimes", "python").replace("/bin/python", "/bin");
        let tollgate = Tollgate::with_providers("policy.default = 'deny'", &provider);
        Self { tollgate: tollgate.env("PATH", &format!("{runtimes}:/usr/bin:/bin")), provider }
    }

    /// `command` is what the user types for `tollgate`, and `binary` is where the package has put that.
    async fn assert_works(mut self, command: &str, binary: &str) {
        self.tollgate.put("work/agent.py", AGENT);
        self.tollgate.put("home/launch", &format!("#!/bin/sh\nexec {command} \"$@\"\n"));
        self.tollgate.binary = self.tollgate.path("home/launch");
        let Self { tollgate, provider } = &self;

        let run = "run --isolation required --budget 2 --report report.json -- python agent.py";
        let printed = tollgate.cli(&run.split(' ').collect::<Vec<_>>()).await.assert_success().stdout;
        assert_contains(&printed, &format!("{} sk-proj-", tool("runtimes", "python")));
        assert_lacks(printed, OPENAI_KEY);
        assert_eq!(provider.only_request().header("authorization"), Some(&*format!("Bearer {OPENAI_KEY}")));
        assert_usd(&tollgate.report()["spent_usd"], 0.001_025);
        assert_eq!(tollgate.report()["refusals"], json!({ "policy_denied": 1 }));

        let mut waiting = tollgate.run(&[], "trap 'exit 42' TERM; sleep 60 & echo ready; wait");
        waiting.stdout.wait_for("ready").await;
        waiting.signal(Signal::TERM);
        waiting.finish().await.assert_code(42);

        let mut terminal = tollgate.on_terminal("agent", "echo Name:; read name; echo Hello $name");
        terminal.shows("Name:").await;
        terminal.type_in("Ada\r").await;
        terminal.shows("Hello Ada").await;

        // AppArmor goes by the path of the program itself, and not by that of a link or a script.
        let real = tollgate.outside(&format!("realpath {binary}")).await;
        assert!(fs::read(real.trim()).unwrap().starts_with(b"\x7fELF"));
        assert_contains(tollgate.cli(&["apparmor"]).await.stdout, &format!("\"{}\"", real.trim()));
    }
}

#[tokio::test]
#[ignore = "needs the packages and user namespaces"]
async fn the_archive_has_a_checksum_the_licences_and_the_program() {
    let (user, archive) = (Newcomer::new().await, package("-linux.tar.gz"));
    let checked = format!("cd {:?}; sha256sum --check SHA256SUMS", checkout().join("dist"));
    assert_contains(user.tollgate.outside(&checked).await, "-linux.tar.gz: OK");

    user.tollgate.outside(&format!("mkdir ~/bin; tar -xzf {archive:?} -C ~/bin --strip-components 1")).await;

    assert_contains(user.tollgate.text_of("home/bin/LICENSE"), "Apache License");
    let others = user.tollgate.text_of("home/bin/THIRD-PARTY-LICENSES");
    for part in ["GNU LESSER GENERAL PUBLIC LICENSE", "The Rust Project", "\nhyper v", "\naws-lc-sys v"] {
        assert!(others.contains(part), "{part}");
    }
    user.assert_works("~/bin/tollgate", "~/bin/tollgate").await;
}

#[tokio::test]
#[ignore = "needs the packages and user namespaces"]
async fn the_wheel_installs_with_pip() {
    let user = Newcomer::new().await;
    let (dist, pip) =
        (checkout().join("dist"), "python -m pip --python ~/venv/bin/python install --no-index");
    let install = format!("python -m venv --without-pip ~/venv; {pip} --find-links {dist:?} tollgate-proxy");
    user.tollgate.outside(&install).await;
    user.assert_works("~/venv/bin/tollgate", "~/venv/bin/tollgate").await;
}

#[tokio::test]
#[ignore = "needs the packages, uv and user namespaces"]
async fn the_wheel_runs_with_uvx_and_leaves_the_agent_its_own_python() {
    let (uvx, dist) = (tool("languages", "uvx"), checkout().join("dist"));
    let command = format!("{uvx:?} --quiet --no-index --find-links {dist:?} tollgate-proxy");
    Newcomer::new().await.assert_works(&command, "~/.cache/uv/archive-v*/*/bin/tollgate").await;
}

#[tokio::test]
#[ignore = "needs the packages and user namespaces"]
async fn the_npm_package_installs() {
    let (user, arch) = (Newcomer::new().await, if cfg!(target_arch = "aarch64") { "arm64" } else { "x64" });
    let tarball = package(&format!("-linux-{arch}.tgz"));
    user.tollgate.outside(&format!("npm install --offline --global --prefix ~/npm {tarball:?}")).await;
    user.assert_works("~/npm/bin/tollgate", "~/npm/bin/tollgate").await;
}

#[tokio::test]
#[ignore = "needs the packages and user namespaces"]
async fn the_binary_needs_no_library_and_loads_none_to_look_up_a_host_or_a_user() {
    let (tollgate, database) = (Tollgate::on_sqlite(""), TcpListener::bind("127.0.0.1:0").await.unwrap());
    // A program that follows this file finds nobody and nothing.
    let services = "absent [UNAVAIL=return] files";
    tollgate.put("root/etc/nsswitch.conf", &format!("hosts: {services}\npasswd: {services}\n"));
    tollgate.put("root/etc/hosts", "127.0.0.1 database.test\n");
    tollgate.put("root/etc/passwd", "root:x:0:0::/found:/none\n");
    let url =
        format!("postgres://me@database.test:{}/db?sslmode=disable", database.local_addr().unwrap().port());
    tollgate.put("root/gateway.toml", &format!("store = {{ url = '{url}', key.env = 'KEY' }}"));
    tollgate.outside(&format!("cp {:?} ../root", package("/tollgate"))).await;
    let alone = |args: &[&str]| {
        let mut command = Command::new("unshare");
        command.env_clear().env("KEY", "k".repeat(32));
        command.args(["--map-root-user", "--root"]).arg(tollgate.path("root")).arg("/tollgate").args(args);
        Process::spawn(command)
    };

    assert_contains(alone(&["ca"]).finish().await.assert_success().stdout, "BEGIN CERTIFICATE");
    assert!(tollgate.path("root/found/.local/state/tollgate/tollgate.db").exists());

    let _listing = alone(&["runs", "list", "--config", "/gateway.toml"]);
    patiently("a connection to the database", database.accept()).await.unwrap();
}

async fn cargo_install(tollgate: &Tollgate, args: &[&str]) -> Finished {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["install", "--locked", "--debug"]).args(args).current_dir(checkout());
    cargo.arg("--root").arg(tollgate.path("prefix"));
    // The compiled dependencies are shared, but not the place of the binary, which other tests are running.
    cargo.env("CARGO_BUILD_BUILD_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap());
    cargo.arg("--target-dir").arg(tollgate.path("target"));
    Process::spawn(cargo).finish_within(60 * PATIENCE).await
}

#[tokio::test]
#[ignore = "builds the last commit again"]
async fn cargo_install_from_a_git_url() {
    let (user, url) = (Newcomer::new().await, format!("file://{}", checkout().display()));
    // Offline, Cargo will not clone even a local repository, and online it wants the registry. Asking for a
    // package that the repository lacks makes it clone and then stop.
    let cloned = cargo_install(&user.tollgate, &["--git", &url, "only-clone"]).await;
    assert_contains(cloned.stderr, "could not find `only-clone`");

    // Cargo takes any earlier build for that of a git checkout. A setting that differs makes it compile the commit.
    let afresh = format!("profile.dev.package.tollgate.codegen-units={}", 257 + std::process::id());
    let args = ["--git", &url, "tollgate", "--config", &afresh, "--offline"];
    assert_contains(cargo_install(&user.tollgate, &args).await.assert_success().stderr, "Compiling tollgate");
    user.assert_works("~/../prefix/bin/tollgate", "../prefix/bin/tollgate").await;
}
