//! Tollgate's own helper processes, such as secret commands.
//!
//! `tollgate run` collects and ends every process below it. It leaves those that are listed here alone, or it
//! would take their exit status from whoever waits for it.

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};

static HELPERS: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

/// Dropped before it has been waited for, it is killed with its process group.
pub struct Helper {
    pub child: Child,
    pid: Pid,
}

/// In a process group of its own, out of reach of the terminal's signals.
pub fn spawn(command: &mut Command) -> std::io::Result<Helper> {
    // Held from before the fork, so that nobody sees the process and does not find it listed.
    let mut helpers = HELPERS.lock();
    let child = command.process_group(0).spawn()?;
    let pid = child.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
    let pid = pid.ok_or_else(|| std::io::Error::other("the process has no id"))?;
    helpers.push(pid);
    Ok(Helper { child, pid })
}

pub fn is_helper(pid: Pid) -> bool {
    HELPERS.lock().contains(&pid)
}

impl Drop for Helper {
    fn drop(&mut self) {
        // Once it has been waited for, its id may be another's.
        if self.child.id().is_some() {
            kill_process_group(self.pid, Signal::KILL).ok();
        }
        HELPERS.lock().retain(|pid| *pid != self.pid);
    }
}
