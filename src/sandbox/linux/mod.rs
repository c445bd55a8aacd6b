//! Isolation by user, network, mount, PID and IPC namespaces.
//!
//! `run` starts this binary again, which makes the namespaces and forks their first process, [`init`]. That one
//! arranges the files and starts the command. When it ends, or `run` does, the kernel ends all the rest.

mod channel;
mod filesystems;
mod init;
mod mounts;
mod namespaces;
mod netlink;
mod network;
mod processes;
mod sys;

use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::Pid;
use tokio::sync::Notify;

pub use self::namespaces::enter;
pub use self::network::Network;
#[cfg(target_env = "gnu")]
pub use self::sys::use_built_in_name_services;
use super::{Bounds, Plan, SUBCOMMAND, Unavailable};
use crate::base::dir::Dir;
use crate::base::files::own_binary;
use crate::base::process::adopt_orphans;

/// Mounting takes milliseconds, unless a network file system hangs.
const ANSWER_WITHIN: Duration = Duration::from_secs(60);

/// Namespaces in which nothing has been started yet.
pub struct Sandbox {
    init: Pid,
    control: UnixStream,
    network: Arc<Network>,
    scratch: OwnedFd,
}

impl Sandbox {
    /// `connect` gives the command its standard streams.
    pub fn create(
        bounds: Bounds,
        connect: impl FnOnce(&mut Command) -> io::Result<()>,
    ) -> Result<Result<Self, Unavailable>> {
        let ((mut control, its_control), (sockets, its_sockets)) = (UnixStream::pair()?, UnixStream::pair()?);
        let inherited = [its_control.as_raw_fd(), its_sockets.as_raw_fd()];
        // The agent's variables come later: LD_PRELOAD among them would run before the isolation does.
        let mut command = Command::new(own_binary()?);
        command.arg(SUBCOMMAND).args(inherited.map(|fd| fd.to_string())).env_clear();
        connect(&mut command)?;
        sys::inherit(&mut command, inherited);
        adopt_orphans();
        // It exits as soon as it has forked, and leaves `init` to this process.
        command.status().context("cannot start the process that isolates the agent")?;
        drop((its_control, its_sockets));

        [&control, &sockets].iter().try_for_each(|end| end.set_read_timeout(Some(ANSWER_WITHIN)))?;
        let made: Result<i32, Unavailable> = channel::receive(&mut control)?;
        let init = match made {
            Ok(pid) => Pid::from_raw(pid).context("the isolated process has no id")?,
            Err(unavailable) => return Ok(Err(unavailable)),
        };
        channel::send(&mut control, &bounds)?;
        let ready: Result<(), Unavailable> = channel::receive(&mut control)?;
        if let Err(unavailable) = ready {
            return Ok(Err(unavailable));
        }
        let scratch =
            channel::receive_descriptor(&control)?.context("the agent has no temporary directory")?;
        Ok(Ok(Self { init, control, network: Network::new(sockets, init).into(), scratch }))
    }

    /// The first process in the namespaces, and the file system that has the run's temporary files.
    pub fn handles(&self) -> io::Result<(Pid, Dir)> {
        Ok((self.init, self.scratch.try_clone()?.into()))
    }

    pub fn network(&self) -> Arc<Network> {
        self.network.clone()
    }

    /// Returns the process that stands for the command: it passes signals on, and exits with the command's status.
    pub fn start(mut self, plan: &Plan, stopped: Arc<Notify>) -> Result<Pid> {
        channel::send(&mut self.control, plan)?;
        channel::receive::<Result<(), String>>(&mut self.control)?.map_err(anyhow::Error::msg)?;
        self.control.set_read_timeout(None)?;
        std::thread::Builder::new().name("isolation".into()).spawn(move || {
            // `init` exits once this is closed.
            let _network = self.network;
            while self.control.read_exact(&mut [0]).is_ok() {
                stopped.notify_one();
            }
        })?;
        Ok(self.init)
    }
}
