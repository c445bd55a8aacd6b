//! Starting a command and passing signals on to it.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::fd::BorrowedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use rustix::process::{Pid, Signal};
use rustix::stdio::{stderr, stdin, stdout};
use tokio::signal::unix::{self as signals, SignalKind};

const FORWARDED: [Signal; 6] =
    [Signal::INT, Signal::QUIT, Signal::TERM, Signal::HUP, Signal::USR1, Signal::USR2];
/// Between asking the processes to end and killing them.
pub const GRACE: Duration = Duration::from_millis(500);

/// The first of the standard streams that is a terminal.
pub fn standard_terminal() -> Option<BorrowedFd<'static>> {
    [stdin(), stderr(), stdout()].into_iter().find(IsTerminal::is_terminal)
}

/// On Linux a process whose parent exits stays below this one, so that it can be found and ended.
pub fn adopt_orphans() {
    #[cfg(target_os = "linux")]
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).ok();
}

/// Whether [`adopt_orphans`] has worked.
pub fn adopts_orphans() -> bool {
    cfg_select! {
        target_os = "linux" => matches!(rustix::process::child_subreaper(), Ok(Some(_))),
        _ => false,
    }
}

pub fn command_of(words: &[OsString]) -> Result<Command> {
    let (program, arguments) = words.split_first().context("no command was given")?;
    let mut command = Command::new(program);
    command.args(arguments);
    Ok(command)
}

pub fn spawn(command: &mut Command) -> Result<Pid> {
    let child = command.spawn().map_err(|error| match error.kind() {
        std::io::ErrorKind::NotFound => anyhow!("command not found: {}", command.get_program().display()),
        _ => anyhow!("cannot run {}: {error}", command.get_program().display()),
    })?;
    Ok(Pid::from_child(&child))
}

pub fn shell_code(status: ExitStatus) -> u8 {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| code.try_into().ok()).unwrap_or(u8::MAX)
}

pub struct Signals(Vec<(Signal, signals::Signal)>);

impl Signals {
    pub fn listen() -> Result<Self> {
        Self::listen_also(&[])
    }

    pub fn listen_also(extra: &[Signal]) -> Result<Self> {
        let listen = |signal: Signal| {
            signals::signal(SignalKind::from_raw(signal.as_raw())).map(|stream| (signal, stream))
        };
        // Under nohup it stays ignored, here and in the command.
        let forwarded = FORWARDED.into_iter().filter(|signal| *signal != Signal::HUP || !ignores_hangups());
        Ok(Self(
            forwarded
                .chain([Signal::CHILD])
                .chain(extra.iter().copied())
                .map(listen)
                .collect::<Result<_, _>>()?,
        ))
    }

    /// A signal to forward, or None when a child has exited or stopped.
    pub async fn next(&mut self) -> Option<Signal> {
        let received = std::future::poll_fn(|cx| {
            let mut streams = self.0.iter_mut();
            let ready =
                streams.find_map(|(signal, stream)| stream.poll_recv(cx).is_ready().then_some(*signal));
            ready.map_or(Poll::Pending, Poll::Ready)
        });
        Some(received.await).filter(|signal| *signal != Signal::CHILD)
    }
}

/// Whether SIGHUP is ignored. Only on Linux can this be found out without `unsafe`.
fn ignores_hangups() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|set| set & (1 << (Signal::HUP.as_raw() - 1)) != 0)
}
