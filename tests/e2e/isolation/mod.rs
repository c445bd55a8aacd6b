//! `tollgate run` with isolation. Whatever an agent tries here is aimed at the test's own files and listeners.

mod autorun;
mod boundary;
mod env_files;
mod files;
mod git;
mod held;
mod home;
mod network;
mod ports;
mod processes;
mod review;
mod switching;
mod unavailable;

use std::fs;
use std::os::unix::fs::lchown;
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

    pub fn unprivileged(&self, args: &[&str]) -> Command {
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

    /// Makes the config, the state and the rest lie in the project, where the agent would have them but for their covers.
    fn in_plain_sight(mut self) -> Self {
        self.always("isolation.write = '.'");
        self
    }

    /// Like [`Tollgate::run`], but isolated for sure.
    fn isolated_as(&self, user: User, flags: &[&str], script: &str) -> Process {
        match user {
            User::Root => self.run(&[&["--isolation", "required"], flags].concat(), script),
            User::Ordinary => self.isolated(flags, script),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum User {
    Root,
    Ordinary,
}

pub const USERS: [User; 2] = [User::Root, User::Ordinary];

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
