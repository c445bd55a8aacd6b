//! Making the namespaces. What fails here depends on the system alone, and only then may a person choose to go on
//! without them.

use std::fs;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::process::{self, DumpableBehavior};

use super::{channel, filesystems, init, mounts, network, sys};
use crate::sandbox::{Bounds, Unavailable, apparmor};

/// The hidden subcommand. It must be called before any thread is started.
pub fn enter(control: RawFd, sockets: RawFd) -> Result<u8> {
    ensure!(control > 2 && sockets > 2 && control != sockets, "only `tollgate run` uses this command");
    let (mut control, sockets) = (UnixStream::from(sys::adopt(control)?), sys::adopt(sockets)?.into());
    let forked = unshare_and_fork().map_err(unavailable);
    if let Some(outcome) = forked.transpose() {
        return channel::send(&mut control, &outcome).map(|()| 0);
    }
    // Until `run` has read the id, an answer from here could overtake it.
    let bounds = channel::receive(&mut control)?;
    let ready = furnish(bounds).map_err(unavailable);
    channel::send(&mut control, &ready.as_ref().map(drop))?;
    let Ok(scratch) = ready else { return Ok(0) };
    channel::send_descriptor(&control, Some(scratch.as_fd()))?;
    init::serve(control, sockets, scratch, bounds)
}

fn unshare_and_fork() -> Result<Option<i32>> {
    let (user, group) = (process::geteuid().as_raw(), process::getegid().as_raw());
    let alone = sys::unshare().context("cannot make namespaces")?;
    let maps = [
        ("setgroups", "deny".into()),
        ("uid_map", format!("{user} {user} 1")),
        ("gid_map", format!("{group} {group} 1")),
    ];
    for (file, text) in maps {
        fs::write(format!("/proc/self/{file}"), text).context("cannot use a user namespace")?;
    }
    Ok(alone.fork()?)
}

fn furnish(bounds: Bounds) -> Result<OwnedFd> {
    let scratch = mounts::detach(bounds).context("cannot mount in a user namespace")?;
    network::raise_loopback().context("cannot set up a network namespace")?;
    close_ways_out().context("cannot list the open files")?;
    sys::leave_session_keyring();
    // This process keeps its capabilities, and the agent has its uid.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Ok(scratch)
}

/// An inherited socket, directory or terminal leads past the isolation. Pipes and files, as from `<(..)`, stay.
fn close_ways_out() -> std::io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        let path = entry?.path();
        let is_harmless = fs::metadata(&path).is_ok_and(|it| it.is_file() || it.file_type().is_fifo());
        match path.file_name().and_then(|name| name.to_str()?.parse().ok()) {
            Some(fd @ 3..) if !is_harmless => sys::close_on_exec(fd, true)?,
            // It fails for a file that no path leads to, such as a here-document.
            Some(fd) => reopen_read_only(fd, &path).unwrap_or_default(),
            None => {}
        }
    }
    Ok(())
}

/// A file that was given to be read, as with `< prompt.md`, could be opened for writing through its `link` in
/// /proc/self/fd. So the agent gets it from a read-only mount.
fn reopen_read_only(fd: RawFd, link: &Path) -> std::io::Result<()> {
    // The link's own mode says how the file was opened.
    let (given, is_for_writing) = (fs::metadata(link)?, fs::symlink_metadata(link)?.mode() & 0o200 != 0);
    if !given.is_file() || is_for_writing {
        return Ok(());
    }
    let mount = filesystems::copy_of_path(&fs::read_link(link)?, false)?;
    let copy = format!("/proc/self/fd/{}", mount.as_raw_fd());
    let found = fs::metadata(&copy)?;
    if (found.dev(), found.ino()) == (given.dev(), given.ino()) {
        sys::redirect(fd, fs::File::open(&copy)?)?;
    }
    Ok(())
}

fn unavailable(error: anyhow::Error) -> Unavailable {
    let setting = |name: &str| fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")));
    let is = |name: &str, value: &str| setting(name).is_ok_and(|found| found.trim() == value);
    let switches = [("kernel.unprivileged_userns_clone", "1"), ("user.max_user_namespaces", "10000")];
    let fix = match switches.iter().find(|(name, _)| is(name, "0")) {
        Some((name, on)) => format!(
            "User namespaces are switched off; `sudo sysctl -w {name}={on}` allows them for every program"
        ),
        None if is(apparmor::RESTRICTION, "1") && !process::geteuid().is_root() => apparmor::ADVICE.into(),
        None => "It needs Linux 5.14 and user namespaces; from a container, use `tollgate serve` in another"
            .into(),
    };
    Unavailable { cause: format!("{error:#}"), fix }
}
