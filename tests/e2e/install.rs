//! An installed binary needs nothing from the checkout.

use std::path::Path;

use tokio::process::Command;

use crate::support::*;

async fn cargo_install(tollgate: &Tollgate, args: &[&str]) -> Finished {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["install", "--locked", "--debug"]).args(args).current_dir(checkout());
    cargo.arg("--root").arg(tollgate.path("prefix"));
    // The compiled dependencies are shared, but not the place of the binary, which other tests are running.
    cargo.env("CARGO_BUILD_BUILD_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap());
    cargo.arg("--target-dir").arg(tollgate.path("target"));
    Process::spawn(cargo).finish_within(60 * PATIENCE).await
}

/// Returns what Cargo printed.
async fn assert_installs_and_works(source: &[&str]) -> String {
    let mut tollgate = Tollgate::with_providers("", &Origin::new(Transport::Tls, bill_the_limit).await);
    let installed = cargo_install(&tollgate, &[source, &["--offline"]].concat()).await.assert_success();
    tollgate.binary = tollgate.path("prefix/bin/tollgate");

    // This call needs a bundled preset and a bundled price.
    let gate = tollgate.start().await;
    let mut request = Api::Chat.request(false);
    request["model"] = "gpt-4o".into();
    gate.agent.send(Api::Chat.call(&gate.agent, &request)).await.assert_ok();
    installed.stderr
}

#[tokio::test]
#[ignore = "builds the crate again"]
async fn cargo_install_from_a_path() {
    assert_installs_and_works(&["--path", "."]).await;
}

#[tokio::test]
#[ignore = "builds the last commit again"]
async fn cargo_install_from_a_git_url() {
    let url = format!("file://{}", checkout().display());
    // Offline, Cargo will not clone even a local repository, and online it wants the registry. Asking for a
    // package that the repository lacks makes it clone and then stop.
    let cloned = cargo_install(&Tollgate::new(""), &["--git", &url, "only-clone"]).await;
    assert_contains(cloned.stderr, "could not find `only-clone`");

    // Cargo takes any earlier build for that of a git checkout. A setting that differs makes it compile the commit.
    let afresh = format!("profile.dev.package.tollgate.codegen-units={}", 257 + std::process::id());
    let printed = assert_installs_and_works(&["--git", &url, "tollgate", "--config", &afresh]).await;
    assert_contains(printed, "Compiling tollgate");
}
