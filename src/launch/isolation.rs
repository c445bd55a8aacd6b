//! Where the agent runs: isolated, or beside Tollgate.

use std::io::{self, IsTerminal};
use std::process::{Command, Stdio};

use anyhow::{Result, bail, ensure};
use rustix::stdio::{stderr, stdout};

use super::terminal::pipe::Pipes;
use super::terminal::relay::Relay;
use super::{Launch, ask};
use crate::config::launch::{Isolation, Mode};
use crate::sandbox::{Bounds, Sandbox};

const RISK: &str = "its code can go round the proxy, read your keys and change any of your files";
const OPT_OUT: &str =
    "To accept that, add --isolation off, or set `mode = \"off\"` under [isolation] in the config";

pub enum IsolationState {
    /// The pipes carry its output to a terminal that is not relayed.
    Isolated(Sandbox, Pipes),
    /// With the reason.
    Open(String),
}

impl IsolationState {
    pub fn prepare(launch: &Launch, settings: &Isolation, relay: Option<&mut Relay>) -> Result<Self> {
        let mode = launch.boundary.isolation.unwrap_or(settings.mode);
        if mode == Mode::Off {
            let why = if launch.boundary.isolation.is_some() {
                "--isolation off was given"
            } else {
                "`isolation.mode` is off"
            };
            return Ok(Self::Open(why.into()));
        }
        let bounds = Bounds {
            processes: settings.max_processes.get(),
            scratch_mib: settings.max_tmp_mib.map(Into::into),
        };
        let mut pipes = Pipes::default();
        let sandbox = Sandbox::create(bounds, |command| match relay {
            Some(relay) => relay.connect(command),
            None => keep_from_terminal(command, &mut pipes),
        })?;
        match sandbox {
            Ok(sandbox) => Ok(Self::Isolated(sandbox, pipes)),
            Err(why) if mode == Mode::Required => bail!("isolation is required, and {why}"),
            Err(why) if launch.may_use_terminal && ask::person_is_there() => {
                tracing::warn!("the agent cannot be isolated: {why}");
                ensure!(
                    ask::confirm(&format!("Without isolation {RISK}. Run it all the same?")),
                    "the command was not started. {OPT_OUT}"
                );
                Ok(Self::Open(why.cause))
            }
            Err(why) => bail!(
                "the command was not started, since it cannot be isolated: {why}\nWithout isolation {RISK}. {OPT_OUT}"
            ),
        }
    }

    pub fn why_open(&self) -> Option<&str> {
        match self {
            Self::Isolated(..) => None,
            Self::Open(why) => Some(why),
        }
    }
}

/// Whoever holds a terminal can read what is typed on it, even while the person is using their shell.
fn keep_from_terminal(command: &mut Command, pipes: &mut Pipes) -> io::Result<()> {
    if io::stdin().is_terminal() && super::tree::is_in_foreground() {
        let (its_input, mut inlet) = io::pipe()?;
        std::thread::Builder::new().spawn(move || io::copy(&mut io::stdin(), &mut inlet))?;
        command.stdin(its_input);
    } else if io::stdin().is_terminal() {
        command.stdin(Stdio::null());
    }
    if stdout().is_terminal() {
        command.stdout(pipes.feed(stdout())?);
    }
    if stderr().is_terminal() {
        command.stderr(pipes.feed(stderr())?);
    }
    Ok(())
}
