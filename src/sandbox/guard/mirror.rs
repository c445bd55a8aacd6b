//! The agent's own copy of a directory that git tracks and that runs outside, such as `.vscode`.
//!
//! git must be able to write there, or no checkout could change a file in it. The user's changes flow into the copy.
//! Of the changes to the copy, only the user's own versions flow out.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode};

use super::versions::{Tracked, Versions};
use crate::base::clock::Timestamp;
use crate::base::dir::{Dir, Stamp, kind_of};
use crate::sandbox::git::exclude;
use crate::sandbox::git::index::Entry;
use crate::sandbox::names::{before_it_was_set_aside, set_aside_names};
use crate::sandbox::project::Project;

/// A larger directory is read-only instead.
const MAX_ENTRIES: usize = 2000;
const MAX_BYTES: u64 = 16 << 20;

#[derive(Clone, PartialEq)]
pub enum Content {
    /// With whether it can be run, which is all that git keeps of a mode.
    File(Vec<u8>, bool),
    Link(OsString),
}

impl Content {
    /// What a checkout would make of this blob.
    pub fn of(entry: &Entry, blob: &[u8]) -> Self {
        match entry.is_link {
            true => Self::Link(OsStr::from_bytes(blob).to_owned()),
            false => Self::File(blob.to_vec(), entry.is_executable),
        }
    }

    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::File(bytes, _) => bytes,
            Self::Link(target) => target.as_encoded_bytes(),
        }
    }
}

pub struct Mirror {
    pub top: PathBuf,
    real: Side,
    copy: Side,
    /// What the agent has something else mounted on, such as a file with secrets.
    skipped: BTreeSet<PathBuf>,
    /// What the agent has changed, and only it sees.
    pending: BTreeSet<PathBuf>,
    /// Of those, the ones that the user has changed meanwhile. Nothing of the agent's may replace them.
    unseen: BTreeSet<PathBuf>,
}

/// The files in a directory as they were last read, by their paths in it.
struct Side {
    top: Dir,
    files: BTreeMap<PathBuf, (Option<Stamp>, Content)>,
}

impl Mirror {
    /// Fills `copy`. The paths in `skipped` start at `top`.
    pub fn new(top: &Path, copy: Dir, skipped: BTreeSet<PathBuf>, tracked: &Tracked) -> io::Result<Self> {
        let [mut real, copy] = [Dir::open(top)?, copy].map(|top| Side { top, files: BTreeMap::new() });
        let names = real.refresh(&skipped)?;
        let mut mirror = Self {
            top: top.to_owned(),
            real,
            copy,
            skipped,
            pending: BTreeSet::new(),
            unseen: BTreeSet::new(),
        };
        for path in &mirror.skipped {
            let placeholder = Content::File(Vec::new(), false);
            match top.join(path).symlink_metadata().ok().is_none_or(|found| found.is_dir()) {
                true => mirror.copy.top.make(path).map(drop)?,
                false => put(&mirror.copy.top, path, Some(&placeholder))?,
            }
        }
        for path in names.iter().filter(|path| !is_set_aside(path)) {
            mirror.copy.put(path, mirror.real.get(path))?;
        }
        for (path, content) in &tracked.held {
            let is_own = |path: &&Path| !mirror.skipped.iter().any(|skipped| path.starts_with(skipped));
            if let Some(path) = path.strip_prefix(top).ok().filter(is_own) {
                mirror.copy.put(path, Some(content))?;
                mirror.pending.insert(path.to_owned());
            }
        }
        Ok(mirror)
    }

    pub fn sync(&mut self, versions: &mut Versions, optional: &BTreeSet<PathBuf>) -> io::Result<()> {
        self.pending.extend(self.copy.refresh(&self.skipped)?);
        for path in self.real.refresh(&self.skipped)?.into_iter().filter(|path| !is_set_aside(path)) {
            let content = self.real.get(&path);
            if let Some(Content::File(bytes, _)) = content {
                versions.add(&self.top.join(&path), bytes);
            }
            if self.pending.contains(&path) {
                self.unseen.insert(path);
            } else {
                self.copy.put(&path, content)?;
            }
        }
        for path in self.pending.clone() {
            let (content, real, whole) = (self.copy.get(&path), self.real.get(&path), self.top.join(&path));
            let is_the_users = match (content, real) {
                // git skips a hook that cannot be run, which is how people turn one off.
                (Some(Content::File(_, true)), Some(Content::File(_, false))) => false,
                (Some(Content::File(bytes, _)), _) => versions.has(&whole, bytes),
                (Some(Content::Link(_)), _) => false,
                (None, _) => optional.contains(&whole),
            };
            match () {
                () if content == real => {}
                () if !is_the_users => continue,
                () if self.unseen.contains(&path) => self.copy.put(&path, real)?,
                () => self.real.put(&path, content)?,
            }
            self.pending.remove(&path);
            self.unseen.remove(&path);
        }
        Ok(())
    }

    /// The changes that only the agent has seen, by their whole paths. None for a file that it has removed.
    pub fn pending(&self) -> impl Iterator<Item = (PathBuf, Option<&Content>)> {
        self.pending.iter().map(|path| (self.top.join(path), self.copy.get(path)))
    }
}

impl Side {
    fn get(&self, path: &Path) -> Option<&Content> {
        self.files.get(path).map(|(_, content)| content)
    }

    fn put(&mut self, path: &Path, content: Option<&Content>) -> io::Result<()> {
        put(&self.top, path, content)?;
        match content {
            Some(content) => self.files.insert(path.to_owned(), (None, content.clone())),
            None => self.files.remove(path),
        };
        Ok(())
    }

    /// Returns the paths that have changed.
    fn refresh(&mut self, skipped: &BTreeSet<PathBuf>) -> io::Result<BTreeSet<PathBuf>> {
        let (started, mut room) = (Timestamp::now(), MAX_BYTES);
        let (mut unread, mut entries, mut found) = (vec![PathBuf::new()], 0, BTreeMap::new());
        let too_large =
            || io::Error::other(format!("it has over {MAX_ENTRIES} entries or {} MiB", MAX_BYTES >> 20));
        while let Some(relative) = unread.pop() {
            let directory = self.top.descend(&relative)?;
            for (name, _) in directory.list()? {
                let (path, stat) = (relative.join(&name), directory.stat(&name)?);
                if skipped.contains(&path) {
                    continue;
                }
                let stamp = Stamp::of(&stat);
                entries += 1;
                room =
                    room.checked_sub(stamp.size).filter(|_| entries <= MAX_ENTRIES).ok_or_else(too_large)?;
                let content = match kind_of(&stat) {
                    _ if self.files.get(&path).is_some_and(|(known, _)| *known == Some(stamp)) => None,
                    FileType::RegularFile => {
                        Some(Content::File(directory.read(&name, stamp.size)?, stat.st_mode & 0o100 != 0))
                    }
                    FileType::Symlink => Some(Content::Link(directory.read_link(&name)?)),
                    kind => {
                        unread.extend(kind.is_dir().then_some(path));
                        continue;
                    }
                };
                found.insert(path, content.map(|it| (stamp.was_settled_at(started).then_some(stamp), it)));
            }
        }
        let gone = self.files.extract_if(.., |path, _| !found.contains_key(path));
        let mut changed: BTreeSet<_> = gone.map(|(path, _)| path).collect();
        for (path, read) in found.into_iter().filter_map(|(path, read)| Some((path, read?))) {
            changed.extend((self.get(&path) != Some(&read.1)).then(|| path.clone()));
            self.files.insert(path, read);
        }
        Ok(changed)
    }
}

/// Writes or removes a file below `top`.
pub fn put(top: &Dir, path: &Path, content: Option<&Content>) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    match content {
        Some(Content::File(bytes, is_executable)) => {
            let directory = top.make(parent)?;
            // A file that only its owner may read stays so.
            let earlier = directory.stat(name).ok().filter(|found| kind_of(found).is_file());
            let mode = earlier.map_or(0o644, |found| found.st_mode & 0o666);
            let mode = Mode::from_raw_mode(if *is_executable { mode | (mode & 0o444) >> 2 } else { mode });
            directory.replace(name, mode, |to| to.write_all(bytes))
        }
        Some(Content::Link(target)) => top.make(parent)?.link(name, target),
        None => match top.descend(parent).and_then(|directory| directory.remove(name)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed,
        },
    }
}

/// Writes a version beside its file, as if it had been set aside there. Returns its path.
pub fn put_beside(path: &Path, content: &Content, project: &Project) -> io::Result<PathBuf> {
    exclude::ignore_set_aside(path, project).ok();
    let (directory, name) = Dir::holding(path)?;
    let (directory, is_executable) = (directory.writable()?, matches!(content, Content::File(_, true)));
    let other = free_name(&directory, name);
    put(&directory, other.as_ref(), Some(&Content::File(content.bytes().into(), is_executable)))?;
    Ok(path.with_file_name(other))
}

pub fn free_name(directory: &Dir, name: &OsStr) -> OsString {
    set_aside_names(name).find(|name| directory.stat(name).is_err()).unwrap_or_default()
}

fn is_set_aside(path: &Path) -> bool {
    path.file_name().is_some_and(|name| before_it_was_set_aside(name) != name)
}
