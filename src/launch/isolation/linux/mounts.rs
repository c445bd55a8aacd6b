//! Carrying out a [`Plan`] with mounts. The agent has no capability to undo them, and in namespaces that it makes
//! itself the kernel locks them.

use std::ffi::{CString, OsString};
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use rustix::fs::{CWD, FileType, fstat, statvfs};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, mount, mount_change, mount_remount,
    move_mount, open_tree,
};

use crate::base::files::make_private_directory;
use crate::launch::isolation::{OWN_DIRECTORY, Plan, Step};

const EMPTY: &str = "empty";
const FORBIDDEN: &str = "forbidden";
const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Makes this namespace's mounts its own, and its /proc that of its own processes.
pub fn detach() -> io::Result<()> {
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    mount("proc", "/proc", "proc", PLAIN | MountFlags::NOEXEC, None)?;
    // Older kernels and some container runtimes lack this call.
    copy_of(CWD, "/proc".as_ref()).map(drop)
}

/// `pty` is the agent's terminal, which must have a name for programs to find it.
pub fn arrange(plan: &Plan, pty: Option<BorrowedFd<'_>>) -> Result<Covers> {
    let pty = pty.and_then(|pty| rustix::termios::ttyname(pty, Vec::new()).ok()?.into_string().ok());
    let console = pty.map(|name| ("/dev/console".into(), Step::Show(name.into())));
    let steps = || plan.steps.iter().chain(&console).map(|(path, step)| (Path::new(path), step));
    // What is to be shown is taken hold of first, while it can still be reached.
    let take_hold = |step: &Step| match step {
        Step::Show(outside) => copy_of(CWD, outside.as_ref()).map(Some),
        _ => Ok(None),
    };
    let shown: Vec<_> = steps().map(|(_, step)| take_hold(step)).collect();
    let mut files = Vec::new();
    for ((path, step), shown) in steps().zip(shown) {
        match shown.and_then(|shown| take(step, path, shown)) {
            Ok(cover) => files.extend(cover.map(|name| (path.to_owned(), name.to_owned()))),
            // It has gone, or it is in a directory that has been emptied.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                // A secret file may yet be written, as by a secret manager.
                let may_appear = *step == Step::Forbid && !plan.is_emptied(path);
                files.extend(may_appear.then(|| (path.to_owned(), FORBIDDEN.to_owned())));
            }
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                bail!(
                    "{} is another user's, and an isolated agent has no power over those, even as root",
                    path.display()
                )
            }
            Err(error) => return Err(error).with_context(|| format!("cannot mount on {}", path.display())),
        }
    }
    let own = own_directory(plan).with_context(|| format!("cannot make {OWN_DIRECTORY}"))?;
    let covers = Covers { device: own.metadata()?.dev(), own, files };
    for (path, name) in &covers.files {
        covers.cover(path, name).with_context(|| format!("cannot cover {}", path.display()))?;
    }
    Ok(covers)
}

/// For a file that must be covered, returns the name of its cover.
fn take<'a>(step: &'a Step, path: &Path, shown: Option<OwnedFd>) -> io::Result<Option<&'a str>> {
    let make_parent = || path.parent().map_or(Ok(()), make_private_directory);
    match (step, shown) {
        (_, Some(shown)) => {
            if FileType::from_raw_mode(fstat(&shown)?.st_mode).is_dir() {
                make_private_directory(path)?;
            } else {
                make_parent().and_then(|()| File::create_new(path))?;
            }
            attach(&shown, path)?;
        }
        (Step::Link(target), _) => make_parent().and_then(|()| symlink(target, path))?,
        (Step::Directory | Step::Show(_), _) => make_private_directory(path)?,
        (Step::Terminals, _) => {
            make_private_directory(path)?;
            mount("devpts", path, "devpts", MountFlags::NOSUID, c"newinstance,ptmxmode=0666,mode=620")?;
        }
        // The kernel does not rename or remove what has something mounted on it.
        (Step::Pin, _) => attach(&copy_of(CWD, path)?, path)?,
        (Step::ReadOnly, _) => {
            attach(&copy_of(CWD, path)?, path)?;
            make_read_only(path)?;
            if path.is_dir() {
                mounts_below(path)?
                    .iter()
                    .try_for_each(|below| make_read_only(below).or_else(if_unreachable))?;
            }
        }
        (Step::Replace(name), _) => return Ok((!fs::symlink_metadata(path)?.is_dir()).then_some(name)),
        (Step::Empty | Step::Forbid, _) => match (fs::symlink_metadata(path)?, step == &Step::Forbid) {
            (found, false) if found.is_dir() => scratch(path, found.mode() & 0o7777, PLAIN)?,
            (found, true) if found.is_dir() => scratch(path, 0, PLAIN | MountFlags::RDONLY)?,
            (_, is_forbidden) => return Ok(Some(if is_forbidden { FORBIDDEN } else { EMPTY })),
        },
    }
    Ok(None)
}

fn own_directory(plan: &Plan) -> io::Result<File> {
    let directory = Path::new(OWN_DIRECTORY);
    fs::create_dir_all(directory)?;
    scratch(directory, 0o755, PLAIN)?;
    plan.files.iter().try_for_each(|(name, text)| fs::write(directory.join(name), text))?;
    for (name, mode) in [(EMPTY, 0o400), (FORBIDDEN, 0)] {
        OpenOptions::new().write(true).create_new(true).mode(mode).open(directory.join(name))?;
    }
    make_read_only(directory)?;
    File::open(directory)
}

/// Files with another mounted over them. The kernel drops such a mount when the file is replaced from outside,
/// as editors do.
pub struct Covers {
    own: File,
    device: u64,
    files: Vec<(PathBuf, String)>,
}

impl Covers {
    pub fn renew(&self) {
        for (path, name) in &self.files {
            self.cover(path, name).ok();
        }
    }

    fn cover(&self, path: &Path, name: &str) -> io::Result<()> {
        let covering = || match fs::symlink_metadata(path)?.dev() == self.device {
            true => Ok(()),
            false => attach(&copy_of(self.own.as_fd(), name.as_ref())?, path),
        };
        covering().or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }
}

/// Of a link, it is the link itself.
fn copy_of(directory: BorrowedFd<'_>, path: &Path) -> io::Result<OwnedFd> {
    use OpenTreeFlags as Flags;
    let flags = Flags::OPEN_TREE_CLONE | Flags::OPEN_TREE_CLOEXEC | Flags::AT_RECURSIVE;
    Ok(open_tree(directory, path, flags | Flags::AT_SYMLINK_NOFOLLOW)?)
}

fn attach(copy: &OwnedFd, path: &Path) -> io::Result<()> {
    Ok(move_mount(copy, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn scratch(path: &Path, mode: u32, flags: MountFlags) -> io::Result<()> {
    Ok(mount("tmpfs", path, "tmpfs", flags, &*CString::new(format!("mode={mode:o}"))?)?)
}

/// The kernel refuses a remount that leaves out a restriction which the mount came with.
fn make_read_only(path: &Path) -> io::Result<()> {
    let has =
        MountFlags::from_bits_retain(statvfs(path)?.f_flag.bits() as u32) & (PLAIN | MountFlags::NOEXEC);
    Ok(mount_remount(path, has | MountFlags::BIND | MountFlags::RDONLY, "")?)
}

/// A mount that lies under another one, or in a closed directory, is out of the agent's reach too.
fn if_unreachable(error: io::Error) -> io::Result<()> {
    let is_out_of_reach = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput)
        || error.raw_os_error() == Some(libc::EACCES);
    if is_out_of_reach { Ok(()) } else { Err(error) }
}

fn mounts_below(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let table = fs::read("/proc/self/mountinfo")?;
    let points = table.split(|byte| *byte == b'\n').filter_map(mount_point);
    let mut below: Vec<_> =
        points.filter(|point| point.starts_with(directory) && point != directory).collect();
    below.sort();
    below.dedup();
    Ok(below)
}

/// From a line of `mountinfo`, where white space and backslashes are in octal. One that is misread would be
/// taken for unreachable, and stay writable.
fn mount_point(line: &[u8]) -> Option<PathBuf> {
    let mut parts = line.split(|byte| *byte == b' ').nth(4)?.split(|byte| *byte == b'\\');
    let mut path = parts.next()?.to_vec();
    for part in parts {
        let (digits, rest) = part.split_at_checked(3)?;
        path.push(u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok()?);
        path.extend(rest);
    }
    Some(OsString::from_vec(path).into())
}
