//! The parts of the agent's view that are the same for every run.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::layout::{Access, Layout, Over, Reason, Wishes};
use super::places;
use crate::sandbox::plan::{OwnFile, Step};

pub fn wish(wishes: &mut Wishes) {
    places::SCRATCH.iter().for_each(|path| wishes.make_private(path.as_ref(), Step::Scratch, Over::Shown));
    wishes.make_private("/dev".as_ref(), Step::Directory, Over::Shown);
    wishes.make_private("/dev/pts".as_ref(), Step::Terminals, Over::Shown);
    let own_processes = Step::Show { source: "/proc".into(), is_writable: true, is_required: true };
    wishes.make_private("/proc".as_ref(), own_processes, Over::Shown);
    places::SYSTEM.iter().for_each(|path| wishes.show(path.as_ref(), Access::Read, Reason::Needed));
    // No disk, and none of the person's terminals.
    for entry in fs::read_dir("/dev").into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name == "tty" || places::DEVICES.iter().any(|start| name.starts_with(start)) {
            wishes.show(&entry.path(), Access::Read, Reason::Needed);
        }
    }
    // By access and not by uid: in a user namespace, root can have another number.
    if rustix::fs::access("/etc", rustix::fs::Access::WRITE_OK).is_ok() {
        hide_what_only_root_reads(wishes, "/etc".as_ref());
    }
}

/// Password hashes, host keys and the logins of services.
fn hide_what_only_root_reads(wishes: &mut Wishes, directory: &Path) {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink())) {
        match entry.metadata() {
            Ok(found) if found.mode() & 0o005 == 0 => wishes.hide(&entry.path()),
            Ok(found) if found.is_dir() => hide_what_only_root_reads(wishes, &entry.path()),
            _ => {}
        }
    }
}

pub fn arrange(layout: &mut Layout) {
    if layout.is_private("/dev".as_ref()) {
        for (link, text) in places::DEVICE_LINKS {
            layout.step(link.as_ref(), Step::Link(text.into()));
        }
    }
    if rustix::fs::access("/proc/sys/kernel/core_pattern", rustix::fs::Access::WRITE_OK).is_ok() {
        places::KERNEL.iter().for_each(|path| layout.step(path.as_ref(), Step::ReadOnly));
    }
    names(layout);
    // A read-only mount does not stop a connection.
    bound_sockets().iter().for_each(|socket| layout.cover(socket, OwnFile::Bytes(Vec::new())));
}

/// Every name but the machine's own goes to the stub resolver.
fn names(layout: &mut Layout) {
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let hosts = format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {machine}\n");
    layout.place("/etc/hosts".as_ref(), hosts);
    // Without `ndots:0`, a bare name would get the domain of the machine's own name.
    layout.place("/etc/resolv.conf".as_ref(), "nameserver 127.0.0.1\noptions ndots:0\n".into());
    let switch = Path::new("/etc/nsswitch.conf");
    let old = fs::read_to_string(switch).unwrap_or_default();
    let others = old.lines().filter(|line| !line.trim_start().starts_with("hosts:"));
    layout.place(switch, others.chain(["hosts: files dns\n"]).collect::<Vec<_>>().join("\n"));
}

/// The Unix sockets that are bound now, wherever they are.
fn bound_sockets() -> Vec<PathBuf> {
    let table = String::from_utf8_lossy(&fs::read("/proc/net/unix").unwrap_or_default()).into_owned();
    let mut paths: Vec<_> =
        table.lines().filter_map(|line| Some(Path::new(&line[line.find(" /")? + 1..]))).collect();
    paths.sort();
    paths.dedup();
    let real = paths.into_iter().filter_map(|path| path.canonicalize().ok());
    real.filter(|path| path.metadata().is_ok_and(|found| found.file_type().is_socket())).collect()
}
