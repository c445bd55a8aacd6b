//! Making the namespaces. What fails here depends on the system alone, and only that lets a run go on without them.

use std::fs;
use std::os::fd::RawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};
use rustix::process::{self, DumpableBehavior};

use super::{channel, init, mounts, network, sys};
use crate::launch::isolation::Unavailable;

/// The hidden subcommand. It must be called before any thread is started.
pub fn enter(control: RawFd, sockets: RawFd) -> Result<u8> {
    ensure!(control > 2 && sockets > 2 && control != sockets, "only `tollgate run` uses this command");
    let (mut control, sockets) = (UnixStream::from(sys::adopt(control)?), sys::adopt(sockets)?.into());
    let forked = unshare_and_fork().map_err(unavailable);
    if let Some(outcome) = forked.transpose() {
        return channel::send(&mut control, &outcome).map(|()| 0);
    }
    // Until `run` has read the id, an answer from here could overtake it.
    channel::receive::<()>(&mut control)?;
    let ready = furnish().map_err(unavailable);
    channel::send(&mut control, &ready)?;
    if ready.is_ok() { init::serve(control, sockets) } else { Ok(0) }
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

fn furnish() -> Result<()> {
    mounts::detach().context("cannot mount in a user namespace")?;
    network::raise_loopback().context("cannot set up a network namespace")?;
    close_ways_out().context("cannot list the open files")?;
    sys::leave_session_keyring();
    // This process keeps its capabilities, and the agent has its uid.
    Ok(process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

/// An inherited socket, directory or terminal leads past the isolation. Pipes and files, as from `<(..)`, stay.
fn close_ways_out() -> std::io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        let path = entry?.path();
        let is_harmless = fs::metadata(&path).is_ok_and(|it| it.is_file() || it.file_type().is_fifo());
        match path.file_name().and_then(|name| name.to_str()?.parse().ok()) {
            Some(fd @ 3..) if !is_harmless => sys::close_on_exec(fd, true)?,
            _ => {}
        }
    }
    Ok(())
}

fn unavailable(error: anyhow::Error) -> Unavailable {
    let setting = |name: &str| fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/")));
    let in_the_way = [
        ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
        ("kernel.unprivileged_userns_clone", "0", "1"),
        ("user.max_user_namespaces", "0", "10000"),
    ];
    let found =
        in_the_way.iter().find(|(name, bad, _)| setting(name).is_ok_and(|value| value.trim() == *bad));
    let fix = match found {
        Some((name, _, good)) => format!("`sudo sysctl -w {name}={good}` allows it"),
        None => {
            "It needs Linux 5.2 and user namespaces; from a container, use `tollgate serve` in another".into()
        }
    };
    Unavailable { cause: format!("{error:#}"), fix }
}
