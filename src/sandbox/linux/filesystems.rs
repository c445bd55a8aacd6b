//! Making mounts that are attached nowhere yet, and attaching them. No link is followed, since an agent may have
//! made one on the way.

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;

use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, fsconfig_create,
    fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount, open_tree,
};

use super::sys;
use crate::base::dir::Dir;
use crate::base::files::make_private_directory;

/// An option with no value is a flag.
fn make(kind: &str, options: &[(&str, &str)], attributes: MountAttrFlags) -> io::Result<OwnedFd> {
    let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for (name, value) in [("source", kind)].iter().chain(options) {
        if value.is_empty() {
            fsconfig_set_flag(&context, *name)
        } else {
            fsconfig_set_string(&context, *name, *value)
        }?;
    }
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes | MountAttrFlags::MOUNT_ATTR_NOSUID)?)
}

pub fn in_memory(options: &[(&str, &str)]) -> io::Result<OwnedFd> {
    make("tmpfs", options, MountAttrFlags::MOUNT_ATTR_NODEV)
}

pub fn terminals() -> io::Result<OwnedFd> {
    make("devpts", &[("newinstance", ""), ("ptmxmode", "0666"), ("mode", "620")], MountAttrFlags::empty())
}

pub fn overlay(lower: &Path, layer: &Path) -> io::Result<OwnedFd> {
    // `volatile` saves a sync of the whole disk at the end of each run, and leaves a mark here that must go.
    std::fs::remove_dir_all(layer.join("work")).ok();
    ["changes", "work"].iter().try_for_each(|name| make_private_directory(&layer.join(name)))?;
    let directories =
        [Dir::open(lower)?, Dir::open(&layer.join("changes"))?, Dir::open(&layer.join("work"))?];
    // By descriptor, since commas and colons in a path would be read as syntax.
    let [lower, upper, work] =
        directories.each_ref().map(|it| format!("/proc/self/fd/{}", it.as_fd().as_raw_fd()));
    let options = [
        ("lowerdir", &*lower),
        ("upperdir", &upper),
        ("workdir", &work),
        ("userxattr", ""),
        ("volatile", ""),
    ];
    make("overlay", &options, MountAttrFlags::MOUNT_ATTR_NODEV)
}

/// With all that is mounted below it. Of a link, it is the link itself.
pub fn copy_of(directory: &Dir, name: &OsStr) -> io::Result<OwnedFd> {
    use OpenTreeFlags as Flags;
    let flags = Flags::OPEN_TREE_CLONE | Flags::OPEN_TREE_CLOEXEC | Flags::AT_RECURSIVE;
    Ok(open_tree(directory, name, flags | Flags::AT_SYMLINK_NOFOLLOW)?)
}

pub fn copy_of_path(path: &Path, is_writable: bool) -> io::Result<OwnedFd> {
    let copy = Dir::holding(path).and_then(|(directory, name)| copy_of(&directory, name))?;
    if !is_writable {
        sys::make_read_only(copy.as_fd(), true)?;
    }
    Ok(copy)
}

pub fn attach(mount: impl AsFd, directory: &Dir, name: &OsStr) -> io::Result<()> {
    Ok(move_mount(mount, "", directory, name, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}
