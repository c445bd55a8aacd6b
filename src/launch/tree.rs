//! Finding the processes below this one.

use rustix::process::{self, Pid, WaitId, WaitIdOptions, WaitOptions};

use crate::base::children::is_helper;

pub fn is_in_foreground() -> bool {
    let terminal = std::fs::File::open("/dev/tty");
    terminal.is_ok_and(|terminal| rustix::termios::tcgetpgrp(terminal) == Ok(process::getpgrp()))
}

/// Collects the adopted children that have exited. The agent and Tollgate's helpers have their own waiters.
pub fn reap_orphans(agent: Pid) {
    if has_exited_child() == Some(true) {
        for orphan in descendants().into_iter().filter(|pid| *pid != agent) {
            process::waitpid(Some(orphan), WaitOptions::NOHANG).ok();
        }
    }
}

/// None if there is no child at all.
fn has_exited_child() -> Option<bool> {
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    process::waitid(WaitId::All, peek).ok().map(|status| status.is_some())
}

/// Without Tollgate's helpers and what is below them.
pub fn descendants() -> Vec<Pid> {
    if has_exited_child().is_none() {
        return Vec::new();
    }
    let (mut all, mut found) = (processes_and_parents(), vec![process::getpid().as_raw_pid()]);
    all.retain(|(pid, _)| !Pid::from_raw(*pid).is_some_and(is_helper));
    let mut index = 0;
    while let Some(&parent) = found.get(index) {
        found.extend(all.iter().filter(|(_, its_parent)| *its_parent == parent).map(|(pid, _)| *pid));
        index += 1;
    }
    found.into_iter().skip(1).filter_map(Pid::from_raw).collect()
}

#[cfg(target_os = "linux")]
fn processes_and_parents() -> Vec<(i32, i32)> {
    let read = |entry: std::fs::DirEntry| {
        let pid = entry.file_name().into_string().ok()?;
        Some((pid.parse().ok()?, parent_of(&pid)?))
    };
    std::fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(read).collect()
}

/// `process` is the name of its directory in /proc.
#[cfg(target_os = "linux")]
pub fn parent_of(process: &str) -> Option<i32> {
    // The name in brackets may hold anything, so fields are counted from its end.
    let stat = std::fs::read(format!("/proc/{process}/stat")).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()
}

#[cfg(not(target_os = "linux"))]
fn processes_and_parents() -> Vec<(i32, i32)> {
    let listing = std::process::Command::new("/bin/ps").args(["-A", "-o", "pid=,ppid="]).output();
    let read = |line: &str| {
        let mut numbers = line.split_whitespace().map(str::parse);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    };
    listing
        .map(|listing| String::from_utf8_lossy(&listing.stdout).lines().filter_map(read).collect())
        .unwrap_or_default()
}
