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
    // Locked before the fork, so that the reaper never sees the process before it is listed.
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
        // Once the process has been reaped, its id may have been reused.
        if self.child.id().is_some() {
            kill_process_group(self.pid, Signal::KILL).ok();
        }
        HELPERS.lock().retain(|pid| *pid != self.pid);
    }
}
