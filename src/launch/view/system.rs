//! The parts of the agent's view that are the same for every run.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::layout::{Layout, Reason};
use super::places;
use crate::launch::isolation::Step;

/// No disk, and none of the person's terminals.
pub fn devices(layout: &mut Layout) {
    for entry in fs::read_dir("/dev").into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if name == "tty" || places::DEVICES.iter().any(|start| name.starts_with(start)) {
            layout.show(&entry.path(), Reason::Needed);
        }
    }
    for (link, text) in places::DEVICE_LINKS {
        layout.step(link.as_ref(), Step::Link(text.into()));
    }
    layout.step("/dev/pts".as_ref(), Step::Terminals);
    layout.step("/dev/shm".as_ref(), Step::Directory);
}

pub fn kernel(layout: &mut Layout) {
    // By access and not by uid: in a user namespace, root can have another number.
    if rustix::fs::access("/proc/sys/kernel/core_pattern", rustix::fs::Access::WRITE_OK).is_ok() {
        places::KERNEL.iter().for_each(|path| layout.step(path.as_ref(), Step::ReadOnly));
    }
}

/// Every name but the machine's own goes to the stub resolver.
pub fn names(layout: &mut Layout) {
    let machine = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let hosts = format!("127.0.0.1 localhost\n::1 localhost\n127.0.1.1 {machine}\n");
    layout.replace_exactly("/etc/hosts".as_ref(), hosts);
    layout.replace_exactly("/etc/resolv.conf".as_ref(), "nameserver 127.0.0.1\n".into());
    let switch = Path::new("/etc/nsswitch.conf");
    let old = fs::read_to_string(switch).unwrap_or_default();
    let others = old.lines().filter(|line| !line.trim_start().starts_with("hosts:"));
    layout.replace_exactly(switch, others.chain(["hosts: files dns\n"]).collect::<Vec<_>>().join("\n"));
}

/// The Unix sockets that are bound now, wherever they are.
pub fn bound_sockets() -> Vec<PathBuf> {
    let table = String::from_utf8_lossy(&fs::read("/proc/net/unix").unwrap_or_default()).into_owned();
    let mut paths: Vec<_> =
        table.lines().filter_map(|line| Some(PathBuf::from(&line[line.find(" /")? + 1..]))).collect();
    paths.sort();
    paths.dedup();
    paths.retain(|path| path.metadata().is_ok_and(|found| found.file_type().is_socket()));
    paths
}
