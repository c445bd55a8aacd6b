//! `tollgate run` with isolation. Whatever an agent tries here is aimed at the test's own files and listeners.

mod env_files;
mod files;
mod network;
mod processes;

use std::fs;
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::Path;

use tokio::process::Command;

use crate::support::*;

const NOBODY: u32 = 65534;

impl Tollgate {
    /// Like [`Tollgate::run`], but isolated for sure and as a user with no privileges.
    fn isolated(&self, flags: &[&str], script: &str) -> Process {
        let script = format!("{}\n{script}", include_str!("../../clients/request.bash"));
        let args = [&["run", "--isolation", "required"], flags, &["--", "bash", "-c", &script]].concat();
        Process::spawn(self.unprivileged(&args))
    }

    /// The script's output.
    async fn isolated_output(&self, flags: &[&str], script: &str) -> String {
        self.isolated(flags, script).finish().await.assert_success().stdout
    }

    fn unprivileged(&self, args: &[&str]) -> Command {
        let binary = self.path("bin/tollgate");
        if !binary.exists() {
            fs::create_dir(self.path("bin")).unwrap();
            // By another process: a fork of this one would hold the copy open, and it could not be started.
            assert!(
                std::process::Command::new("cp").arg(&self.binary).arg(&binary).status().unwrap().success()
            );
        }
        let words = if hand_over(&self.path("")).is_ok() {
            format!("setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups")
        } else {
            // Where there is no second user, this one gives up its capabilities.
            format!("unshare --map-user {NOBODY} --map-group {NOBODY}")
        };
        let (program, flags) = words.split_once(' ').unwrap();
        let mut command = self.other_command(program, &flags.split(' ').collect::<Vec<_>>());
        command.arg(binary).args(args).env("PATH", format!("{}:/usr/bin:/bin", self.path("bin").display()));
        command
    }

    fn put(&self, relative: &str, text: &str) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        fs::set_permissions(path, fs::Permissions::from_mode(0o700)).unwrap();
    }

    fn text_of(&self, relative: &str) -> String {
        fs::read_to_string(self.path(relative)).unwrap()
    }

    /// Makes the config, the state and the rest lie where the agent would see them but for their covers.
    fn in_plain_sight(self) -> Self {
        let root = self.path("").display().to_string();
        self.env("PYTHONPATH", &root)
    }
}

fn hand_over(path: &Path) -> std::io::Result<()> {
    lchown(path, Some(NOBODY), Some(NOBODY))?;
    if fs::symlink_metadata(path)?.is_dir() {
        // A running Tollgate makes and removes files meanwhile.
        fs::read_dir(path)?.flatten().for_each(|entry| drop(hand_over(&entry.path())));
    }
    Ok(())
}

/// A script that prints each of these commands that succeeds, and then `tried`.
fn attempts(commands: &[&str]) -> String {
    let attempt =
        |command: &&str| format!("if ( {command} ) >/dev/null 2>&1; then cat <<'END'\n{command}\nEND\nfi\n");
    commands.iter().map(attempt).chain(["echo tried".into()]).collect()
}

#[tokio::test]
#[ignore = "needs user namespaces"]
async fn without_namespaces_auto_says_so_and_required_refuses() {
    let tollgate = Tollgate::new("");
    let restricted = |mode: &str| {
        let script =
            "echo 0 >/proc/sys/user/max_user_namespaces && exec \"$0\" run --isolation $1 -- echo ran";
        let mut command = tollgate.other_command("unshare", &["--map-root-user", "sh", "-c", script]);
        command.arg(&tollgate.binary).arg(mode);
        Process::spawn(command)
    };

    let refused = restricted("required").finish().await.assert_code(125);
    let ran = restricted("auto").finish().await.assert_success();
    tollgate.run(&["--isolation", "required"], "true").finish().await.assert_success();

    assert_eq!((&*refused.stdout, &*ran.stdout), ("", "ran\n"));
    assert_contains(refused.stderr, "sysctl -w user.max_user_namespaces=");
    let warning = ran.stderr.lines().find(|line| line.contains("the agent is not isolated")).unwrap();
    assert_contains(warning, "sysctl -w user.max_user_namespaces=");
    let mut starts = tollgate.audit().await;
    starts.retain(|record| record["kind"] == "run_started");
    starts.sort_by_key(|record| record["seq"].as_u64());
    assert_eq!([&starts[0]["isolated"], &starts[1]["isolated"]], [false, true]);
    assert_contains(starts[0]["message"].as_str().unwrap(), "not isolated: cannot make namespaces");
}

#[tokio::test]
async fn with_isolation_off_the_run_says_what_is_unprotected() {
    let tollgate = Tollgate::new("");
    let finished = tollgate.run(&["--isolation", "off"], "true").finish().await.assert_success();
    assert_contains(finished.stderr, "the agent is not isolated, so its code can go round the proxy");
}
