//! Finding the processes below this one.

use rustix::process::{self, Pid, WaitId, WaitIdOptions};

/// On Linux a process whose parent exits stays below this one, so that it can be found and ended.
pub fn adopt_orphans() {
    #[cfg(target_os = "linux")]
    process::set_child_subreaper(Some(process::getpid())).ok();
}

pub fn is_in_foreground() -> bool {
    let terminal = std::fs::File::open("/dev/tty");
    terminal.is_ok_and(|terminal| rustix::termios::tcgetpgrp(terminal) == Ok(process::getpgrp()))
}

pub fn descendants() -> Vec<Pid> {
    // With no child there is nothing to look for.
    if process::waitid(WaitId::All, WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT)
        .is_err()
    {
        return Vec::new();
    }
    let (all, mut found) = (processes_and_parents(), vec![process::getpid().as_raw_pid()]);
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
