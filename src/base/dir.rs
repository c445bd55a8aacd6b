//! Working in a directory that an agent controls. No link is followed, so none can lead Tollgate somewhere else.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use serde::{Deserialize, Serialize};

use super::clock::Timestamp;
use super::crypto::random_text;

/// Opens without needing the right to read, where the system can.
#[cfg(target_os = "linux")]
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
#[cfg(not(target_os = "linux"))]
const HANDLE: OFlags = OFlags::RDONLY.union(OFlags::CLOEXEC);

pub struct Dir {
    fd: OwnedFd,
    /// The mode to put back, if the owner's rights had to be added.
    closed_as: Option<Mode>,
}

impl Dir {
    /// `path` is absolute, and has no link in it.
    pub fn open(path: &Path) -> io::Result<Self> {
        #[cfg(target_os = "linux")]
        if let Ok(fd) = fs::openat2(
            fs::CWD,
            path,
            HANDLE | OFlags::DIRECTORY,
            Mode::empty(),
            fs::ResolveFlags::NO_SYMLINKS,
        ) {
            return Self::from(fd).granting(Mode::RUSR | Mode::XUSR);
        }
        // Step by step, it also gets through directories that are closed, and along paths of any length.
        Self::from(fs::open("/", HANDLE, Mode::empty())?).descend(path)
    }

    /// The directory that holds `path`, and its name there.
    pub fn holding(path: &Path) -> io::Result<(Self, &OsStr)> {
        Ok((Self::open(path.parent().unwrap_or(path))?, path.file_name().unwrap_or(".".as_ref())))
    }

    pub fn descend(&self, path: &Path) -> io::Result<Self> {
        names_in(path).try_fold(self.child(".".as_ref())?, |parent, name| parent.child(name?))
    }

    /// As [`Self::descend`], making what is missing. Anything else that is in the way is renamed.
    pub fn make(&self, path: &Path) -> io::Result<Self> {
        names_in(path).try_fold(self.child(".".as_ref())?, |parent, name| {
            let name = name?;
            if !parent.make_way(name, FileType::Directory)? {
                fs::mkdirat(&parent, name, Mode::RWXU).or_else(unless_exists)?;
            }
            parent.child(name)
        })
    }

    /// Whether `name` is of this kind. If it is of another, it is renamed.
    pub fn make_way(&self, name: &OsStr, kind: FileType) -> io::Result<bool> {
        match self.stat(name) {
            Ok(found) if kind_of(&found) == kind => Ok(true),
            Ok(_) => {
                let mut other = name.to_owned();
                other.push(format!(".{}", random_text(6)));
                fs::renameat(self, name, self, other)?;
                Ok(false)
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// An agent could hide things behind `chmod 0`, so a directory of ours is opened up while it is held.
    pub fn child(&self, name: &OsStr) -> io::Result<Self> {
        let flags = HANDLE | OFlags::DIRECTORY | OFlags::NOFOLLOW;
        Self::from(fs::openat(self, name, flags, Mode::empty())?).granting(Mode::RUSR | Mode::XUSR)
    }

    /// As [`Self::child`], with one system call less, for a directory that has just been looked at.
    pub fn child_seen_as(&self, name: &OsStr, found: &Stat) -> io::Result<Self> {
        if !Mode::from_raw_mode(found.st_mode).contains(Mode::RUSR | Mode::XUSR) {
            return self.child(name);
        }
        Ok(fs::openat(self, name, HANDLE | OFlags::DIRECTORY | OFlags::NOFOLLOW, Mode::empty())?.into())
    }

    pub fn writable(self) -> io::Result<Self> {
        self.granting(Mode::WUSR)
    }

    fn granting(mut self, rights: Mode) -> io::Result<Self> {
        let was = grant(self.fd.as_fd(), rights)?;
        self.closed_as = self.closed_as.or(was);
        Ok(self)
    }

    pub fn list(&self) -> io::Result<Vec<(OsString, FileType)>> {
        let listing = fs::Dir::new(fs::openat(self, ".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?)?;
        let mut entries = Vec::new();
        for entry in listing {
            let entry = entry?;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            let kind = match entry.file_type() {
                _ if name == "." || name == ".." => continue,
                FileType::Unknown => self.stat(name).map_or(FileType::Unknown, |found| kind_of(&found)),
                kind => kind,
            };
            entries.push((name.to_owned(), kind));
        }
        Ok(entries)
    }

    pub fn stat(&self, name: &OsStr) -> io::Result<Stat> {
        Ok(fs::statat(self, name, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    pub fn read_link(&self, name: &OsStr) -> io::Result<OsString> {
        Ok(OsString::from_vec(fs::readlinkat(self, name, Vec::new())?.into_bytes()))
    }

    /// Fails for anything but a regular file.
    pub fn open_file(&self, name: &OsStr) -> io::Result<File> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let open = || fs::openat(self, name, flags, Mode::empty());
        let file = File::from(match open() {
            Err(rustix::io::Errno::ACCESS) => {
                let handle = self.handle(name)?;
                let (was, file) = (grant(handle.as_fd(), Mode::RUSR)?, open());
                was.map(|mode| set_mode(handle.as_fd(), mode)).transpose()?;
                file?
            }
            other => other?,
        });
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a regular file")) }
    }

    pub fn read(&self, name: &OsStr, limit: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open_file(name)?.take(limit + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > limit { Err(ErrorKind::FileTooLarge.into()) } else { Ok(bytes) }
    }

    /// Puts a new file under the name in one step, so nothing is written through a link, soft or hard.
    pub fn replace(
        &self,
        name: &OsStr,
        mode: Mode,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        self.put(name, |draft| {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let mut file = File::from(fs::openat(self, draft, flags, Mode::RUSR | Mode::WUSR)?);
            fill(&mut file)?;
            Ok(fs::fchmod(&file, mode)?)
        })
    }

    /// Only its owner may read it.
    pub fn write(&self, name: &OsStr, bytes: &[u8]) -> io::Result<()> {
        self.replace(name, Mode::RUSR | Mode::WUSR, |file| io::Write::write_all(file, bytes))
    }

    pub fn link(&self, name: &OsStr, target: &OsStr) -> io::Result<()> {
        self.put(name, |draft| Ok(fs::symlinkat(target, self, draft)?))
    }

    fn put(&self, name: &OsStr, make: impl FnOnce(&str) -> io::Result<()>) -> io::Result<()> {
        let draft = format!(".tollgate-{}", random_text(12));
        let done = make(&draft).and_then(|()| Ok(fs::renameat(self, &draft, self, name)?));
        done.inspect_err(|_| fs::unlinkat(self, &draft, AtFlags::empty()).unwrap_or_default())
    }

    /// A directory must be empty.
    pub fn remove(&self, name: &OsStr) -> io::Result<()> {
        let is_directory = kind_of(&self.stat(name)?).is_dir();
        Ok(fs::unlinkat(self, name, if is_directory { AtFlags::REMOVEDIR } else { AtFlags::empty() })?)
    }

    pub fn set_mode(&self, name: &OsStr, mode: Mode) -> io::Result<()> {
        set_mode(self.handle(name)?.as_fd(), mode)
    }

    pub fn handle(&self, name: &OsStr) -> io::Result<OwnedFd> {
        Ok(fs::openat(self, name, HANDLE | OFlags::NOFOLLOW, Mode::empty())?)
    }
}

impl From<OwnedFd> for Dir {
    fn from(fd: OwnedFd) -> Self {
        Self { fd, closed_as: None }
    }
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Dir {
    fn drop(&mut self) {
        if let Some(mode) = self.closed_as {
            set_mode(self.fd.as_fd(), mode).ok();
        }
    }
}

/// Changes whenever the file does. Nobody can set `changed`, the inode's own time. Checkpoints store it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    pub inode: u64,
    pub written: (i64, u32),
    pub changed: (i64, u32),
}

impl Stamp {
    #[allow(clippy::unnecessary_cast, reason = "the types differ between systems")]
    pub fn of(found: &rustix::fs::Stat) -> Self {
        let changed = (found.st_ctime as i64, found.st_ctime_nsec as u32);
        let written = (found.st_mtime as i64, found.st_mtime_nsec as u32);
        Self { size: found.st_size as u64, inode: found.st_ino as u64, written, changed }
    }

    /// Whether any change from `time` on gives another stamp.
    pub fn was_settled_at(&self, time: Timestamp) -> bool {
        // Some file systems count whole seconds, or two. The others go by the kernel's tick.
        let margin = if self.changed.1 == 0 { 2_000 } else { 20 };
        self.changed_millis().saturating_add(margin) < time.millis()
    }

    pub fn changed_millis(&self) -> i64 {
        let (seconds, nanos) = self.changed;
        seconds.saturating_mul(1000).saturating_add(i64::from(nanos / 1_000_000))
    }
}

pub fn kind_of(found: &Stat) -> FileType {
    FileType::from_raw_mode(found.st_mode)
}

pub fn read(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    Dir::holding(path).and_then(|(directory, name)| directory.read(name, limit))
}

pub fn unless_exists(error: rustix::io::Errno) -> io::Result<()> {
    if error == rustix::io::Errno::EXIST { Ok(()) } else { Err(error.into()) }
}

fn names_in(path: &Path) -> impl Iterator<Item = io::Result<&OsStr>> {
    path.components().filter_map(|part| match part {
        Component::Normal(name) => Some(Ok(name)),
        Component::ParentDir => Some(Err(io::Error::other("the path has `..` in it"))),
        _ => None,
    })
}

/// Returns the old mode, if it had to be changed.
fn grant(fd: BorrowedFd<'_>, rights: Mode) -> io::Result<Option<Mode>> {
    let found = fs::fstat(fd)?;
    let mode = Mode::from_raw_mode(found.st_mode);
    let is_needed = !mode.contains(rights) && found.st_uid == rustix::process::geteuid().as_raw();
    // Where it cannot be changed, as on a read-only mount, what needed the right fails by itself.
    Ok((is_needed && set_mode(fd, mode | rights).is_ok()).then_some(mode))
}

#[cfg(target_os = "linux")]
fn set_mode(fd: BorrowedFd<'_>, mode: Mode) -> io::Result<()> {
    // `fchmod` does not take a descriptor that is only a path.
    Ok(fs::chmod(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&fd)), mode)?)
}

#[cfg(not(target_os = "linux"))]
fn set_mode(fd: BorrowedFd<'_>, mode: Mode) -> io::Result<()> {
    Ok(fs::fchmod(fd, mode)?)
}
