//! Giving a test its own mounts and network.

use tokio::process::Command;

use crate::support::*;

const MARK: &str = "TOLLGATE_TEST_IN_NAMESPACE";

/// Starts the calling test again in new namespaces, with only loopback, and runs `test` there.
pub async fn in_namespaces(test: impl Future<Output = ()>) {
    if std::env::var_os(MARK).is_some() {
        shell("ip link set lo up").await;
        return test.await;
    }
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "--net"]).arg(std::env::current_exe().unwrap());
    command.args(["--ignored", "--exact", std::thread::current().name().unwrap()]).env(MARK, "1");
    assert_contains(Process::spawn(command).finish().await.assert_success().stdout, " 1 passed");
}

pub async fn shell(script: &str) {
    let mut command = Command::new("sh");
    command.args(["-ec", script]);
    Process::spawn(command).finish().await.assert_success();
}
