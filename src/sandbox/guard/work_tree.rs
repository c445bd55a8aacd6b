//! How a work tree's files that run outside compare with its index.

use std::collections::{BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, Stat};

use super::filter::{PLACEHOLDER, has_conflict, is_blank};
use super::mirror::{self, Content};
use super::versions::Versions;
use crate::base::dir::{self, Dir, Stamp};
use crate::sandbox::git::config::MAX_CONFIG;
use crate::sandbox::git::history::{blob_ids, is_exactly};
use crate::sandbox::git::index::{Entry, Index, Memory, set_written_at};
use crate::sandbox::git::{Git, exclude};
use crate::sandbox::names::before_it_was_set_aside;
use crate::sandbox::project::Project;

pub struct WorkTree {
    pub top: PathBuf,
    pub git_path: PathBuf,
    pub git_directory: Dir,
    git: Git,
}

/// A version that git's index has and the disk does not.
pub struct Held {
    pub content: Content,
    /// Whether git has what is on disk too, so that nothing is lost if it overwrites that.
    pub may_overwrite: bool,
}

impl WorkTree {
    /// None unless its git directory is in the project.
    pub fn open(top: &Path, (project, git): (&Project, &Git)) -> Option<Self> {
        let git_path = exclude::git_directory(top).filter(|own| project.holds(own))?;
        Some(Self {
            top: top.to_owned(),
            git_directory: Dir::open(&git_path).ok()?,
            git_path,
            git: git.clone(),
        })
    }

    /// With the entries at and below these absolute paths.
    pub fn index(&self, paths: &[PathBuf]) -> io::Result<Index> {
        let chosen = paths.iter().filter_map(|it| it.strip_prefix(&self.top).ok());
        Index::read(&self.git_directory, chosen, |split| {
            let joined = super::unreviewed::directory()
                .and_then(|own| self.git.join_index(&self.git_path, split, &own));
            joined.map_err(io::Error::other)
        })
    }

    pub fn index_stamp(&self) -> Option<Stamp> {
        self.git_directory.stat("index".as_ref()).ok().map(|found| Stamp::of(&found))
    }

    pub fn has_any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.git_directory.stat(name.as_ref()).is_ok())
    }

    /// Of these entries, those whose blob is not the user's and is not on disk.
    pub fn not_on_disk<'a>(
        &self,
        entries: impl Iterator<Item = &'a Entry>,
        versions: &Versions,
    ) -> HashMap<PathBuf, Held> {
        let differs = |entry: &'a Entry| {
            let path = self.top.join(&entry.path);
            let ids = match dir::read(&path, MAX_CONFIG) {
                Ok(content) if blob_ids(&content).contains(&entry.id) => return None,
                Ok(content) if is_blank(&content) => Vec::new(),
                Ok(content) => {
                    blob_ids(&content).into_iter().filter(|id| id.len() == entry.id.len()).collect()
                }
                Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
                Err(_) => return None,
            };
            Some((path, entry, ids))
        };
        let foreign =
            entries.filter(|it| !it.has_conflict && !versions.has_blob(&self.top.join(&it.path), &it.id));
        let found: Vec<_> = foreign.filter_map(differs).collect();
        let ids: BTreeSet<_> =
            found.iter().flat_map(|(_, entry, ids)| ids.iter().chain([&entry.id])).collect();
        let blobs = self.git.blobs(&self.top, &ids).unwrap_or_default();
        let with_blob = |(path, entry, ids): &(PathBuf, &Entry, Vec<String>)| {
            let blob = blobs.get(&entry.id).filter(|blob| !is_blank(blob) && !versions.has(path, blob))?;
            let may_overwrite = ids.is_empty() || ids.iter().any(|id| blobs.contains_key(id));
            Some((
                path.clone(),
                Held { content: Content::File(blob.clone(), entry.is_executable), may_overwrite },
            ))
        };
        found.iter().filter_map(with_blob).collect()
    }

    /// A hook that the user has with the entry's content, but that only the index says can be run.
    pub fn turned_on(&self, entry: &Entry) -> Option<(PathBuf, Held)> {
        let path = self.top.join(&entry.path);
        stat(&path).ok().filter(|found| entry.is_executable && !is_executable(found))?;
        let content = dir::read(&path, MAX_CONFIG).ok().filter(|it| blob_ids(it).contains(&entry.id))?;
        Some((path, Held { content: Content::File(content, true), may_overwrite: true }))
    }

    /// Whether a checkout of this entry would bring nothing new.
    pub fn has_on_disk(&self, entry: &Entry) -> bool {
        let content = dir::read(&self.top.join(&entry.path), MAX_CONFIG);
        content.is_ok_and(|it| blob_ids(&it).contains(&entry.id)) && self.turned_on(entry).is_none()
    }

    /// Makes the user's file read-only, since git will overlook an edit. If there is none it adds a blank one, since git
    /// refuses only to overwrite a file that is there.
    pub fn lock(&self, entry: &Entry) -> io::Result<()> {
        let path = self.top.join(&entry.path);
        if stat(&path).is_err_and(|error| error.kind() == ErrorKind::NotFound) {
            mirror::put(
                &Dir::open(&self.top)?,
                &entry.path,
                Some(&Content::File(PLACEHOLDER.into(), false)),
            )?;
        }
        set_writable(&path, false)
    }

    /// Takes Tollgate's mark off a file's entry, and removes a blank that stood in for the file.
    pub fn release(&self, path: &Path) -> io::Result<()> {
        let index = self.index(&[path.to_owned()])?;
        let Some(entry) = index.entries().iter().find(|entry| self.top.join(&entry.path) == path) else {
            return Ok(());
        };
        let mut memory = entry.memory.forgotten();
        if dir::read(path, MAX_CONFIG).is_ok_and(|content| is_exactly(&content, &entry.id)) {
            memory = remember(memory, Dir::holding(path)?, &index)?;
        } else {
            remove_placeholder(path).ok();
        }
        index.write(&self.git_directory, &[(entry, memory)])
    }

    /// The file with the markers of this entry's conflict, if that was set aside last.
    pub fn conflict_set_aside(&self, entry: &Entry) -> Option<(PathBuf, Content)> {
        let path = self.top.join(&entry.path);
        let (directory, name) = Dir::holding(&path).ok().filter(|_| entry.has_conflict)?;
        let newest = set_aside_beside(&directory, name).ok()?.into_iter().next()?;
        let content = directory.read(&newest, MAX_CONFIG).ok().filter(|it| has_conflict(it))?;
        Some((path.clone(), Content::File(content, entry.is_executable)))
    }
}

/// What the index must remember for git to take this file as unchanged. The file is made older than the index for that.
pub fn remember(memory: Memory, (directory, name): (Dir, &OsStr), index: &Index) -> io::Result<Memory> {
    let file = directory.open_file(name)?;
    if Stamp::of(&rustix::fs::fstat(&file)?).written.0 >= index.written_at() {
        set_written_at(&file, index.written_at().saturating_sub(1))?;
    }
    Ok(memory.of_file(&rustix::fs::fstat(&file)?))
}

/// None if there is no such file, or only a blank in its place.
pub fn users_version(path: &Path) -> Option<Content> {
    let (directory, name) = Dir::holding(path).ok()?;
    if let Ok(target) = directory.read_link(name) {
        return Some(Content::Link(target));
    }
    let bytes = directory.read(name, MAX_CONFIG).ok().filter(|it| it != PLACEHOLDER)?;
    Some(Content::File(bytes, is_executable(&directory.stat(name).ok()?)))
}

/// The versions of this file that have been set aside, the newest first.
pub fn set_aside_beside(directory: &Dir, name: &OsStr) -> io::Result<Vec<OsString>> {
    let mut others = Vec::from_iter(directory.list()?.into_iter().map(|(other, _)| other));
    others.retain(|other| other != name && before_it_was_set_aside(other) == name);
    others.sort_by_cached_key(|other| {
        let changed = directory.stat(other).ok().map(|found| Stamp::of(&found).changed);
        std::cmp::Reverse((changed, other.len(), other.clone()))
    });
    Ok(others)
}

/// Returns whether it was one.
pub fn remove_placeholder(path: &Path) -> io::Result<bool> {
    let (directory, name) = Dir::holding(path)?;
    if directory.read(name, PLACEHOLDER.len() as u64)? != PLACEHOLDER {
        return Ok(false);
    }
    directory.remove(name).map(|()| true)
}

/// For its owner.
pub fn set_writable(path: &Path, is_writable: bool) -> io::Result<()> {
    let file = Dir::holding(path).and_then(|(directory, name)| directory.open_file(name))?;
    let mut mode = Mode::from_raw_mode(rustix::fs::fstat(&file)?.st_mode);
    if mode.contains(Mode::WUSR) != is_writable {
        mode.toggle(Mode::WUSR);
        rustix::fs::fchmod(&file, mode)?;
    }
    Ok(())
}

pub fn stat(path: &Path) -> io::Result<Stat> {
    Dir::holding(path).and_then(|(directory, name)| directory.stat(name))
}

pub fn is_executable(found: &Stat) -> bool {
    found.st_mode & 0o100 != 0
}
