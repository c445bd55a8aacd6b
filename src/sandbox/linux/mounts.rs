//! Carrying out a [`Plan`] with mounts, in a root directory that starts empty. The agent has no capability to undo
//! them, and in namespaces that it makes itself the kernel locks them.

use std::ffi::OsStr;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, FileType, Mode, OFlags, StatxAttributes, StatxFlags, fstat, openat, statx};
use rustix::mount::{MountFlags, MountPropagationFlags, UnmountFlags, mount, mount_change, unmount};
use rustix::process::{chdir, fchdir, pivot_root};

use super::filesystems::{self, attach, copy_of, copy_of_path};
use super::sys;
use crate::base::dir::{Dir, kind_of};
use crate::sandbox::names::set_aside_names;
use crate::sandbox::plan::{Bounds, OWN_DIRECTORY, OwnFile, Plan, Step};

const EMPTY: &str = "empty";
const FORBIDDEN: &str = "forbidden";
/// Where the temporary file system is while parts of it are mounted elsewhere.
const SCRATCH: &str = "/.scratch";
/// For one name. An agent can make such files too, and each takes a mount.
const MAX_SET_ASIDE: usize = 200;

/// Makes this namespace's mounts its own, and its /proc that of its own processes. Returns the file system for the
/// run's temporary files.
pub fn detach(bounds: Bounds) -> io::Result<OwnedFd> {
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    mount("proc", "/proc", "proc", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, None)?;
    // Older kernels and some container runtimes lack these calls.
    copy_of_path("/proc".as_ref(), false)?;
    let size = bounds.scratch_mib.map_or("25%".into(), |mib| format!("{mib}m"));
    filesystems::in_memory(&[("mode", "755"), ("size", &size), ("nr_inodes", "1m")])
}

/// `pty` is the agent's terminal, which must have a name for programs to find it.
pub fn arrange(plan: &Plan, scratch: OwnedFd, pty: Option<BorrowedFd<'_>>) -> Result<Covers> {
    let pty = pty.and_then(|pty| rustix::termios::ttyname(pty, Vec::new()).ok()?.into_string().ok());
    let console = pty.map(|name| {
        ("/dev/console".into(), Step::Show { source: name.into(), is_writable: true, is_required: false })
    });
    let steps = || plan.steps.iter().chain(&console).map(|(path, step)| (Path::new(path), step));
    // What is to be shown is taken hold of first, while it can still be reached.
    let sources: Vec<_> = steps().map(|(path, step)| source_of(path, step)).collect();
    let mut root = Root::enter(scratch).context("cannot make a root directory")?;
    for ((path, step), source) in steps().zip(sources) {
        match source.and_then(|source| root.take(path, step, source)) {
            Err(error)
                if is_out_of_reach(&error) && !matches!(step, Step::Show { is_required: true, .. }) => {}
            Err(error) if error.kind() == ErrorKind::PermissionDenied => anyhow::bail!(
                "{} is another user's, and an isolated agent has no power over those, even as root",
                path.display()
            ),
            taken => taken.with_context(|| format!("cannot mount on {}", path.display()))?,
        }
    }
    root.finish(plan)
}

/// What has gone, or is closed to this process, the agent cannot reach either.
fn is_out_of_reach(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotFound || error.raw_os_error() == Some(libc::EACCES)
}

fn source_of(path: &Path, step: &Step) -> io::Result<Option<OwnedFd>> {
    match step {
        Step::Show { source, is_writable, .. } => copy_of_path(source.as_ref(), *is_writable).map(Some),
        Step::Overlay { layer, or_read_only } => match filesystems::overlay(path, layer.as_ref()) {
            Err(_) if *or_read_only => copy_of_path(path, false).map(Some),
            made => Ok(made.ok()),
        },
        Step::Terminals => filesystems::terminals().map(Some),
        _ => Ok(None),
    }
}

struct Root {
    top: Dir,
    scratch: Dir,
    /// These are made read-only once all mount points in them exist.
    empty: Vec<OwnedFd>,
    covers: Vec<(PathBuf, Cover)>,
}

enum Cover {
    /// One of the files in [`OWN_DIRECTORY`].
    File(String),
    ReadOnly,
}

impl Root {
    fn enter(scratch: OwnedFd) -> io::Result<Self> {
        let root = filesystems::in_memory(&[("mode", "755")])?;
        attach(&root, &Dir::open("/".as_ref())?, "dev".as_ref())?;
        fchdir(&root)?;
        // This stacks the old root on the new one, from where it is taken away.
        pivot_root(".", ".")?;
        unmount(".", UnmountFlags::DETACH)?;
        chdir("/")?;
        let top = Dir::open("/".as_ref())?;
        top.make(SCRATCH.as_ref())?;
        attach(&scratch, &top, SCRATCH[1..].as_ref())?;
        Ok(Self { top, scratch: scratch.into(), empty: vec![root], covers: Vec::new() })
    }

    fn take(&mut self, path: &Path, step: &Step, source: Option<OwnedFd>) -> io::Result<()> {
        match (step, source) {
            (_, Some(source)) => self.mount(&source, path),
            (Step::Show { .. } | Step::Overlay { .. } | Step::Terminals, None) => Ok(()),
            (Step::Scratch, _) => self.mount(&copy_of(&self.scratch.make(path)?, ".".as_ref())?, path),
            (Step::Directory, _) => self.top.make(path).map(drop),
            (Step::File, _) => self.make_file(path).map(drop),
            (Step::Link(target), _) => {
                let (parent, name) = self.make_parent(path)?;
                // Replacing a link would take it from another run for a moment.
                if parent.make_way(name, FileType::Symlink)? && parent.read_link(name)? == *target {
                    return Ok(());
                }
                parent.link(name, target)
            }
            // The kernel does not rename or remove what has something mounted on it.
            (Step::Pin | Step::ReadOnly, _) => {
                let (parent, name) = Dir::holding(path)?;
                attach(copy_of_path(path, *step == Step::Pin)?, &parent, name)?;
                self.covers.extend((*step == Step::ReadOnly).then(|| (path.to_owned(), Cover::ReadOnly)));
                Ok(())
            }
            (Step::Replace(name), _) => {
                self.covers.push((path.to_owned(), Cover::File(name.clone())));
                Ok(())
            }
            (Step::Empty, _) => self.close(path, "755", EMPTY),
            (Step::Forbid, _) => self.close(path, "0", FORBIDDEN),
        }
    }

    fn close(&mut self, path: &Path, mode: &str, file: &str) -> io::Result<()> {
        if !path.symlink_metadata().is_ok_and(|found| found.is_dir()) {
            self.covers.push((path.to_owned(), Cover::File(file.into())));
            return Ok(());
        }
        let ((parent, name), empty) = (Dir::holding(path)?, filesystems::in_memory(&[("mode", mode)])?);
        attach(&empty, &parent, name)?;
        self.empty.push(empty);
        Ok(())
    }

    fn mount(&self, source: &OwnedFd, path: &Path) -> io::Result<()> {
        let (parent, name) = if kind_of(&fstat(source)?).is_dir() {
            self.top.make(path)?;
            Dir::holding(path)?
        } else {
            self.make_file(path)?
        };
        attach(source, &parent, name)
    }

    fn make_parent<'a>(&self, path: &'a Path) -> io::Result<(Dir, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
        Ok((self.top.make(parent)?, name))
    }

    /// Anything but a directory can be mounted on, and must be left as it is: it may be the user's own.
    fn make_file<'a>(&self, path: &'a Path) -> io::Result<(Dir, &'a OsStr)> {
        let (parent, name) = self.make_parent(path)?;
        let is_there = parent.stat(name).is_ok_and(|found| !kind_of(&found).is_dir());
        if !is_there && !parent.make_way(name, FileType::RegularFile)? {
            openat(
                &parent,
                name,
                OFlags::CREATE | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::RUSR | Mode::WUSR,
            )?;
        }
        Ok((parent, name))
    }

    fn finish(self, plan: &Plan) -> Result<Covers> {
        let own = self.own_directory(plan).with_context(|| format!("cannot make {OWN_DIRECTORY}"))?;
        unmount(SCRATCH, UnmountFlags::DETACH)?;
        std::fs::remove_dir(SCRATCH)?;
        self.empty.iter().try_for_each(|mount| sys::make_read_only(mount.as_fd(), false))?;
        let mut covers = Covers { own, all: self.covers };
        for (path, cover) in covers.all.iter().filter(|(_, cover)| matches!(cover, Cover::File(_))) {
            match covers.put(path, cover) {
                Err(error) if is_out_of_reach(&error) => {}
                put => put.with_context(|| format!("cannot cover {}", path.display()))?,
            }
        }
        // Of two on one path, the file is the one to put back.
        covers.all.sort_by_key(|(_, cover)| matches!(cover, Cover::ReadOnly));
        Ok(covers)
    }

    fn own_directory(&self, plan: &Plan) -> io::Result<Dir> {
        let mount = filesystems::in_memory(&[("mode", "755")])?;
        let own = Dir::from(mount.try_clone()?);
        for (name, file) in &plan.files {
            match file {
                OwnFile::Bytes(bytes) => {
                    own.replace(name.as_ref(), 0o644.into(), |to| to.write_all(bytes))?
                }
                OwnFile::Executable(bytes) => {
                    own.replace(name.as_ref(), 0o755.into(), |to| to.write_all(bytes))?
                }
                OwnFile::Link(target) => own.link(name.as_ref(), target)?,
            }
        }
        for (name, mode) in [(EMPTY, Mode::RUSR), (FORBIDDEN, Mode::empty())] {
            own.replace(name.as_ref(), mode, |_| Ok(()))?;
        }
        sys::make_read_only(mount.as_fd(), false)?;
        self.mount(&mount, OWN_DIRECTORY.as_ref()).map(|()| own)
    }
}

/// The mounts on single names. The kernel drops one when its file is replaced from outside, as editors do.
pub struct Covers {
    own: Dir,
    all: Vec<(PathBuf, Cover)>,
}

impl Covers {
    pub fn renew(&self) {
        for (path, cover) in &self.all {
            self.put_unless_covered(path, cover);
            // What the user has saved there may have been set aside, with its secrets.
            let names = set_aside_names(path.file_name().unwrap_or_default());
            for other in names
                .map(|name| path.with_file_name(name))
                .take_while(|other| other.is_file())
                .take(MAX_SET_ASIDE)
            {
                self.put_unless_covered(&other, &Cover::File(EMPTY.into()));
            }
        }
    }

    fn put_unless_covered(&self, path: &Path, cover: &Cover) {
        let found = statx(rustix::fs::CWD, path, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty());
        if found.is_ok_and(|found| !found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)) {
            self.put(path, cover).ok();
        }
    }

    fn put(&self, path: &Path, cover: &Cover) -> io::Result<()> {
        let (parent, name) = Dir::holding(path)?;
        match cover {
            Cover::File(file) => attach(copy_of(&self.own, file.as_ref())?, &parent, name),
            Cover::ReadOnly => attach(copy_of_path(path, false)?, &parent, name),
        }
    }
}
