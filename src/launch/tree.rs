//! Finding the processes below this one.

use rustix::process::{self, Pid, WaitId, WaitIdOptions, WaitOptions};

use crate::base::children::is_helper;
use crate::base::process::adopts_orphans;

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

/// The command, if it still runs, and all that can be found of what it started.
pub fn left_of(command: Pid) -> Vec<Pid> {
    if adopts_orphans() {
        return descendants();
    }
    // An orphan is then no longer below this process, but it keeps its process group and its session.
    descendants_and(|pid| group_and_session(pid).contains(&Some(command)))
}

fn descendants() -> Vec<Pid> {
    if has_exited_child().is_none() { Vec::new() } else { descendants_and(|_| false) }
}

/// The processes below this one, those that `is_wanted` and those below them. Tollgate's helpers are left out.
fn descendants_and(is_wanted: impl Fn(Pid) -> bool) -> Vec<Pid> {
    let (mut all, mut found) = (processes_and_parents(), vec![process::getpid().as_raw_pid()]);
    all.retain(|(pid, _)| !Pid::from_raw(*pid).is_some_and(is_helper));
    found.extend(
        all.extract_if(.., |(pid, _)| Pid::from_raw(*pid).is_some_and(&is_wanted)).map(|(pid, _)| pid),
    );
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
    status_field(process, 1)
}

/// Not by `getpgid` and `getsid`, whose wrappers cannot return the 0 of a kernel thread.
#[cfg(target_os = "linux")]
fn group_and_session(pid: Pid) -> [Option<Pid>; 2] {
    [2, 3].map(|field| Pid::from_raw(status_field(&pid.to_string(), field)?.max(0)))
}

#[cfg(target_os = "linux")]
fn status_field(process: &str, index: usize) -> Option<i32> {
    // The name in brackets may hold anything, so fields are counted from its end.
    let stat = std::fs::read(format!("/proc/{process}/stat")).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(index)?.parse().ok()
}

#[cfg(not(target_os = "linux"))]
fn group_and_session(pid: Pid) -> [Option<Pid>; 2] {
    [process::getpgid(Some(pid)).ok(), process::getsid(Some(pid)).ok()]
}

#[cfg(not(target_os = "linux"))]
fn processes_and_parents() -> Vec<(i32, i32)> {
    let mut ps = std::process::Command::new("/bin/ps");
    let Ok(ps) = ps.args(["-A", "-o", "pid=", "-o", "ppid="]).stdout(std::process::Stdio::piped()).spawn()
    else {
        return Vec::new();
    };
    // It lists itself, as a child of this process.
    let itself = Pid::from_child(&ps).as_raw_pid();
    let listing = ps.wait_with_output().map(|output| output.stdout).unwrap_or_default();
    let read = |line: &str| {
        let mut numbers = line.split_whitespace().map(str::parse);
        Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
    };
    String::from_utf8_lossy(&listing).lines().filter_map(read).filter(|(pid, _)| *pid != itself).collect()
}
