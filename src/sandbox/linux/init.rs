//! The first process in the namespaces. It leads the agent's session, and collects its orphans.

use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Resource, Signal, WaitOptions};

use super::mounts::{self, Covers};
use super::processes::{self, Unenforced};
use super::{channel, network, sys};
use crate::base::files::raise_open_file_limit;
use crate::base::process::{GRACE, Signals, command_of, shell_code, spawn, standard_terminal};
use crate::sandbox::{Bounds, Plan};

/// How soon a covered file that was replaced from outside is covered again, if `run` has not told of it sooner.
const RECOVER_EVERY: Duration = Duration::from_millis(100);

pub fn serve(control: UnixStream, sockets: UnixStream, scratch: OwnedFd, bounds: Bounds) -> Result<u8> {
    // Closed before the exit, it would have `run` close the other, and the thread below would set the status.
    let mut control = ManuallyDrop::new(control);
    std::thread::Builder::new().spawn(move || {
        network::supply(sockets).ok();
        // However `run` has ended, the agent does not outlive it.
        std::process::exit(1)
    })?;
    // `run` has failed, and says why itself.
    let Ok(plan) = channel::receive::<Plan>(&mut control) else { return Ok(1) };
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let signals = Signals::listen_also(&[Signal::TSTP, Signal::CONT, Signal::URG])?;
        let limit = processes::bound(bounds.processes);
        let started = start(plan, scratch).map_err(|error| format!("{error:#}"));
        channel::send(&mut control, &started.as_ref().map(drop))?;
        let Ok((command, covers)) = started else { return Ok(1) };
        let code = attend(command, (&covers, &limit), signals, &mut control).await?;
        end_the_rest().await;
        Ok(code)
    })
}

fn start(plan: Plan, scratch: OwnedFd) -> Result<(Pid, Covers)> {
    let pty = standard_terminal();
    // Each mount takes a descriptor for a while. The command starts with the limit that it was given.
    let open_files = process::getrlimit(Resource::Nofile);
    raise_open_file_limit();
    let covers = mounts::arrange(&plan, scratch, pty).context("cannot isolate the agent")?;
    process::setrlimit(Resource::Nofile, open_files)?;
    std::env::set_current_dir(&plan.directory)
        .with_context(|| format!("the isolated agent cannot enter {}", plan.directory.display()))?;
    // In a session of its own, it can neither signal our process group nor type on the person's terminal.
    process::setsid()?;
    pty.map(process::ioctl_tiocsctty).transpose().context("cannot start a terminal session")?;
    let mut command = command_of(&plan.command)?;
    sys::without_privileges(command.envs(plan.variables).process_group(0));
    let command = spawn(&mut command)?;
    if let Some(pty) = pty {
        rustix::termios::tcsetpgrp(pty, command).ok();
        // In case it touched the terminal before that was its own.
        process::kill_process_group(command, Signal::CONT).ok();
    }
    Ok((command, covers))
}

/// Passes signals on until the command exits, and returns its status.
async fn attend(
    command: Pid,
    (covers, limit): (&Covers, &Unenforced),
    mut signals: Signals,
    control: &mut UnixStream,
) -> Result<u8> {
    let mut ticks = tokio::time::interval(RECOVER_EVERY);
    loop {
        while let Some((pid, status)) = process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)? {
            if pid == command && status.stopped() {
                // The first process of a namespace cannot stop itself, so it says so instead.
                control.write_all(&[0])?;
            } else if pid == command {
                return Ok(shell_code(ExitStatus::from_raw(status.as_raw())));
            }
        }
        tokio::select! {
            signal = signals.next() => match signal {
                Some(Signal::URG) => covers.renew(),
                Some(signal) => process::kill_process_group(command, signal).unwrap_or_default(),
                None => {}
            },
            _ = ticks.tick() => {
                covers.renew();
                if limit.is_exceeded() {
                    tracing::error!("the agent has more processes than `isolation.max_processes`, so it is ended");
                    sys::signal_all(Signal::KILL);
                }
            }
        }
    }
}

/// Those that have not ended after the grace are killed by the kernel, as this process exits.
async fn end_the_rest() {
    sys::signal_all(Signal::TERM);
    let all_gone = async {
        while let Ok(reaped) = process::wait(WaitOptions::NOHANG) {
            if reaped.is_none() {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        }
    };
    tokio::time::timeout(GRACE, all_gone).await.ok();
}
