//! The agent's process and its descendants.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::signal::unix::{self as signals, SignalKind};

const FORWARDED: [Signal; 6] =
    [Signal::INT, Signal::QUIT, Signal::TERM, Signal::HUP, Signal::USR1, Signal::USR2];
/// Between asking the processes to end and killing them.
const GRACE: Duration = Duration::from_millis(500);

pub struct Agent {
    pid: Pid,
    /// On a terminal it stays in our process group, or it could not read from it.
    shares_terminal: bool,
    signals: Vec<(Signal, signals::Signal)>,
    children: signals::Signal,
    status: Option<ExitStatus>,
}

pub struct Ending {
    /// As a shell gives it: 128 plus the number of a signal.
    pub code: u8,
    pub was_interrupted: bool,
}

impl Agent {
    pub fn start(command: &[OsString], variables: BTreeMap<OsString, OsString>) -> Result<Self> {
        let (program, arguments) = command.split_first().context("no command was given")?;
        let listen = |signal: Signal| {
            signals::signal(SignalKind::from_raw(signal.as_raw())).map(|stream| (signal, stream))
        };
        let (signals, children) =
            (FORWARDED.into_iter().map(listen).collect::<Result<_, _>>()?, listen(Signal::CHILD)?.1);
        super::tree::adopt_orphans();
        let shares_terminal = std::fs::File::open("/dev/tty").is_ok_and(|terminal| terminal.is_terminal());
        let mut child = Command::new(program);
        child.args(arguments).env_clear().envs(variables);
        if !shares_terminal {
            child.process_group(0);
        }
        let child = child.spawn().map_err(|error| match error.kind() {
            std::io::ErrorKind::NotFound => anyhow::anyhow!("command not found: {}", program.display()),
            _ => anyhow::anyhow!("cannot run {}: {error}", program.display()),
        })?;
        Ok(Self { pid: Pid::from_child(&child), shares_terminal, signals, children, status: None })
    }

    /// Forwards signals until the command exits or `stop` comes, then ends whatever is left of its tree.
    pub async fn wait(&mut self, stop: impl Future<Output = ()>) -> Result<Ending> {
        let (mut stop, mut was_interrupted) = (std::pin::pin!(stop), false);
        while self.reap().is_none() {
            tokio::select! {
                _ = self.children.recv() => {}
                signal = next(&mut self.signals) => {
                    was_interrupted |= !matches!(signal, Signal::USR1 | Signal::USR2);
                    self.forward(signal);
                }
                () = &mut stop => {
                    was_interrupted = true;
                    break;
                }
            }
        }
        self.end_tree().await;
        let code =
            self.status.and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)));
        Ok(Ending { code: code.and_then(|code| code.try_into().ok()).unwrap_or(u8::MAX), was_interrupted })
    }

    pub async fn next_signal(&mut self) {
        next(&mut self.signals).await;
    }

    fn forward(&self, signal: Signal) {
        // The terminal has already sent these two to the whole group.
        let is_from_keyboard =
            matches!(signal, Signal::INT | Signal::QUIT) && super::tree::is_in_foreground();
        match self.shares_terminal {
            true if is_from_keyboard => Ok(()),
            true => process::kill_process(self.pid, signal),
            false => process::kill_process_group(self.pid, signal),
        }
        .ok();
    }

    /// Collects every child that has exited, adopted ones too, and returns the command's status once it has one.
    fn reap(&mut self) -> Option<ExitStatus> {
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            if pid == self.pid {
                self.status = Some(ExitStatus::from_raw(status.as_raw()));
            }
        }
        self.status
    }

    async fn end_tree(&mut self) {
        let started = std::time::Instant::now();
        let mut signal = Some(Signal::TERM);
        // Round after round, since a process may fork while it is being killed.
        while started.elapsed() < 10 * GRACE {
            self.reap();
            let left = super::tree::descendants();
            if left.is_empty() {
                return;
            }
            if let Some(signal) = signal.take().or((started.elapsed() >= GRACE).then_some(Signal::KILL)) {
                left.into_iter().for_each(|pid| process::kill_process(pid, signal).unwrap_or_default());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        tracing::warn!("some of the agent's processes could not be ended");
    }
}

async fn next(streams: &mut [(Signal, signals::Signal)]) -> Signal {
    std::future::poll_fn(|cx| {
        let received = streams
            .iter_mut()
            .find_map(|(signal, stream)| stream.poll_recv(cx).is_ready().then_some(*signal));
        received.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
    })
    .await
}
