//! The agent's process and its descendants.

use std::ffi::OsString;
use std::io::IsTerminal;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::sync::Notify;

use super::environment::OsVariables;
use super::terminal::relay::Relay;
use crate::base::files::own_binary;
use crate::base::process::{GRACE, Signals, adopt_orphans, command_of, shell_code, spawn};
use crate::sandbox::{Plan, Sandbox};

pub struct Agent {
    pid: Pid,
    group: ProcessGroup,
    signals: Signals,
    stopped: Arc<Notify>,
    status: Option<ExitStatus>,
}

#[derive(Clone, Copy, PartialEq)]
enum ProcessGroup {
    /// Isolated, or on a pty of its own. `pid` is then the session's leader, which stands for the command.
    Session,
    /// On a terminal that is not relayed it stays in our process group, or it could not read from it.
    OurGroup,
    OwnGroup,
}

pub struct Ending {
    /// As a shell gives it: 128 plus the number of a signal.
    pub code: u8,
    pub was_interrupted: bool,
}

/// Tells when the agent's session has been stopped, as by Ctrl-Z.
pub struct Stops(Pid, Arc<Notify>);

impl Stops {
    pub async fn stopped(&self) {
        self.1.notified().await;
    }

    pub fn resume(&self) {
        process::kill_process(self.0, Signal::CONT).ok();
    }
}

impl Agent {
    pub fn start(words: &[OsString], variables: OsVariables, relay: Option<&mut Relay>) -> Result<Self> {
        let signals = Signals::listen()?;
        adopt_orphans();
        let mut command = command_of(words)?;
        let group = if let Some(relay) = relay {
            command = Command::new(own_binary()?);
            relay.connect(command.args([super::session::SUBCOMMAND, "--"]).args(words))?;
            ProcessGroup::Session
        } else if std::fs::File::open("/dev/tty").is_ok_and(|terminal| terminal.is_terminal()) {
            ProcessGroup::OurGroup
        } else {
            command.process_group(0);
            ProcessGroup::OwnGroup
        };
        let pid = spawn(command.env_clear().envs(variables))?;
        Ok(Self { pid, group, signals, stopped: Arc::default(), status: None })
    }

    pub fn start_isolated(sandbox: Sandbox, plan: &Plan, has_pty: bool) -> Result<Self> {
        // Without a pty of its own, it does not get the terminal's Ctrl-Z.
        let also: &[Signal] = if has_pty { &[] } else { &[Signal::TSTP] };
        let (signals, stopped) = (Signals::listen_also(also)?, Arc::<Notify>::default());
        Ok(Self {
            pid: sandbox.start(plan, stopped.clone())?,
            group: ProcessGroup::Session,
            signals,
            stopped,
            status: None,
        })
    }

    pub fn stops(&self) -> Stops {
        Stops(self.pid, self.stopped.clone())
    }

    /// It stays in our process group, so that a client which kills that group leaves nothing behind.
    pub fn start_piped(
        words: &[OsString],
        variables: OsVariables,
        stdin: std::io::PipeReader,
        stdout: std::io::PipeWriter,
    ) -> Result<Self> {
        let signals = Signals::listen()?;
        adopt_orphans();
        let pid = spawn(command_of(words)?.stdin(stdin).stdout(stdout).env_clear().envs(variables))?;
        Ok(Self { pid, group: ProcessGroup::OurGroup, signals, stopped: Arc::default(), status: None })
    }

    /// Forwards signals until the command exits or `stop` comes, then ends whatever is left of its tree.
    pub async fn wait(&mut self, stop: impl Future<Output = ()>) -> Ending {
        let (mut stop, mut was_interrupted) = (std::pin::pin!(stop), false);
        while self.reap().is_none() {
            tokio::select! {
                signal = self.signals.next() => if let Some(signal) = signal {
                    was_interrupted |= !matches!(signal, Signal::USR1 | Signal::USR2 | Signal::TSTP);
                    self.forward(signal);
                    if signal == Signal::TSTP {
                        self.suspend().await;
                    }
                },
                () = &mut stop => {
                    was_interrupted = true;
                    break;
                }
            }
        }
        self.end_tree().await;
        let code = self.status.map_or(u8::MAX, shell_code);
        // On its own pty, Ctrl-C reaches the command and not this process.
        was_interrupted |= i32::from(code) == 128 + Signal::INT.as_raw();
        Ending { code, was_interrupted }
    }

    pub async fn next_signal(&mut self) {
        while self.signals.next().await.is_none() {}
    }

    /// Stops this process once the command has stopped, and has both go on together.
    async fn suspend(&self) {
        tokio::time::timeout(GRACE, self.stopped.notified()).await.ok();
        // From the main thread, so that the call returns only after the stop.
        process::kill_process(process::getpid(), Signal::STOP).ok();
        self.forward(Signal::CONT);
    }

    fn forward(&self, signal: Signal) {
        // The terminal has already sent these two to the whole group.
        let is_from_keyboard =
            matches!(signal, Signal::INT | Signal::QUIT) && super::tree::is_in_foreground();
        match self.group {
            ProcessGroup::OurGroup if is_from_keyboard => Ok(()),
            ProcessGroup::OurGroup | ProcessGroup::Session => process::kill_process(self.pid, signal),
            ProcessGroup::OwnGroup => process::kill_process_group(self.pid, signal),
        }
        .ok();
    }

    /// Collects every child that has exited, adopted ones too, and returns the command's status once it has one.
    fn reap(&mut self) -> Option<ExitStatus> {
        while self.status.is_none()
            && let Ok(Some((_, status))) =
                process::waitpid(Some(self.pid), WaitOptions::NOHANG | WaitOptions::UNTRACED)
        {
            if status.stopped() {
                self.stopped.notify_one();
            } else {
                self.status = Some(ExitStatus::from_raw(status.as_raw()));
            }
        }
        super::tree::reap_orphans(self.pid);
        self.status
    }

    async fn end_tree(&mut self) {
        let started = std::time::Instant::now();
        let mut signal = Some(Signal::TERM);
        // Round after round, since a process may fork while it is being killed.
        while started.elapsed() < 10 * GRACE {
            self.reap();
            let left = super::tree::left_of(self.pid);
            if left.is_empty() {
                return;
            }
            if let Some(signal) = signal.take().or((started.elapsed() >= GRACE).then_some(Signal::KILL)) {
                // The leader would pass it on, and the command would be asked twice.
                let is_spared = |pid: &Pid| {
                    signal == Signal::TERM && self.group == ProcessGroup::Session && *pid == self.pid
                };
                left.into_iter()
                    .filter(|pid| !is_spared(pid))
                    .for_each(|pid| process::kill_process(pid, signal).unwrap_or_default());
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        tracing::warn!("some of the agent's processes could not be ended");
    }
}
