//! Where the agent runs: isolated, or beside Tollgate.

use std::io::{self, IsTerminal};
use std::process::{Command, Stdio};

use anyhow::{Result, bail};
use rustix::stdio::{stderr, stdout};

use super::isolation::{Isolation, Sandbox};
use super::terminal::pipe::Pipes;
use super::terminal::relay::Relay;

pub enum Place {
    /// The pipes carry its output to a terminal that is not relayed.
    Isolated(Sandbox, Pipes),
    /// With the reason.
    Open(String),
}

impl Place {
    pub fn prepare(wish: Isolation, relay: Option<&mut Relay>) -> Result<Self> {
        if wish == Isolation::Off {
            return Ok(Self::Open("--isolation off was given".into()));
        }
        let mut pipes = Pipes::default();
        let sandbox = Sandbox::create(|command| match relay {
            Some(relay) => relay.connect(command),
            None => keep_from_terminal(command, &mut pipes),
        })?;
        match sandbox {
            Ok(sandbox) => Ok(Self::Isolated(sandbox, pipes)),
            Err(why) if wish == Isolation::Required => bail!("isolation is required, and {why}"),
            Err(why) => Ok(Self::Open(why.to_string())),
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
