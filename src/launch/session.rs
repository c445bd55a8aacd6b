//! The leader of the agent's terminal session: this binary again, between `run` and the command.
//!
//! The command cannot lead the session itself. Its process group would have no parent there, and the kernel
//! ignores Ctrl-Z for such a group.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::ExitStatus;

use anyhow::{Context, Result};
use rustix::process::{self, Signal, WaitOptions};

use crate::base::process::{Signals, command_of, shell_code, spawn, standard_terminal};

pub const SUBCOMMAND: &str = "internal-session";

/// Stops when the command stops, and exits with its status.
pub async fn lead(words: &[OsString]) -> Result<u8> {
    let pty = standard_terminal();
    let pty = pty.context("only `tollgate run` uses this command")?;
    process::setsid()
        .and_then(|_| process::ioctl_tiocsctty(pty))
        .context("cannot start a terminal session")?;
    let mut signals = Signals::listen()?;
    let command = spawn(command_of(words)?.process_group(0))?;
    let send = |signal| process::kill_process_group(command, signal).unwrap_or_default();
    rustix::termios::tcsetpgrp(pty, command).ok();
    // In case it touched the terminal before that was its own.
    send(Signal::CONT);
    loop {
        match process::waitpid(Some(command), WaitOptions::NOHANG | WaitOptions::UNTRACED)? {
            Some((_, status)) if status.stopped() => {
                process::kill_process(process::getpid(), Signal::STOP)?;
                send(Signal::CONT);
            }
            Some((_, status)) => return Ok(shell_code(ExitStatus::from_raw(status.as_raw()))),
            None => signals.next().await.into_iter().for_each(send),
        }
    }
}
