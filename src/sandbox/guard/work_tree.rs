//! How a work tree's files that run outside compare with its index.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::fs::Stat;

use super::filter::{has_conflict, is_blank};
use super::mirror::Content;
use super::versions::Versions;
use crate::base::dir::{self, Dir, Stamp};
use crate::sandbox::git::config::MAX_CONFIG;
use crate::sandbox::git::history::blob_ids;
use crate::sandbox::git::index::{Entry, Index};
use crate::sandbox::git::{Git, exclude};
use crate::sandbox::names::set_aside_names;
use crate::sandbox::project::Project;

pub struct WorkTree {
    pub top: PathBuf,
    pub git_path: PathBuf,
    pub git_directory: Dir,
}

impl WorkTree {
    /// None unless its git directory is in the project.
    pub fn open(top: &Path, project: &Project) -> Option<Self> {
        let git_path = exclude::git_directory(top).filter(|own| project.holds(own))?;
        Some(Self { top: top.to_owned(), git_directory: Dir::open(&git_path).ok()?, git_path })
    }

    /// With the entries at and below these absolute paths.
    pub fn index(&self, paths: &[PathBuf]) -> io::Result<Index> {
        Index::read(&self.git_directory, paths.iter().filter_map(|it| it.strip_prefix(&self.top).ok()))
    }

    pub fn index_stamp(&self) -> Option<Stamp> {
        self.git_directory.stat("index".as_ref()).ok().map(|found| Stamp::of(&found))
    }

    pub fn has_any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.git_directory.stat(name.as_ref()).is_ok())
    }

    /// Of these entries, those whose blob is not the user's and is not on disk, each with that blob. What is on disk must
    /// be in git too, since git will feel free to overwrite it.
    pub fn not_on_disk<'a>(
        &self,
        entries: impl Iterator<Item = &'a Entry>,
        versions: &Versions,
        git: &Git,
    ) -> HashMap<PathBuf, Content> {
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
        let blobs = git.blobs(&self.top, &ids).unwrap_or_default();
        let with_blob = |(path, entry, ids): &(PathBuf, &Entry, Vec<String>)| {
            let blob = blobs.get(&entry.id).filter(|blob| !is_blank(blob) && !versions.has(path, blob))?;
            let is_in_git = ids.is_empty() || ids.iter().any(|id| blobs.contains_key(id));
            is_in_git.then(|| (path.clone(), Content::File(blob.clone(), entry.is_executable)))
        };
        found.iter().filter_map(with_blob).collect()
    }

    /// A hook that the user has with the entry's content, but that only the index says can be run.
    pub fn turned_on(&self, entry: &Entry) -> Option<(PathBuf, Content)> {
        let path = self.top.join(&entry.path);
        stat(&path).ok().filter(|found| entry.is_executable && !is_executable(found))?;
        let content = dir::read(&path, MAX_CONFIG).ok().filter(|it| blob_ids(it).contains(&entry.id))?;
        Some((path, Content::File(content, true)))
    }

    /// The file with the markers of this entry's conflict, if that was set aside last.
    pub fn conflict_set_aside(&self, entry: &Entry) -> Option<(PathBuf, Content)> {
        let path = self.top.join(&entry.path);
        let (directory, name) = Dir::holding(&path).ok().filter(|_| entry.has_conflict)?;
        let last = set_aside_names(name).take_while(|name| directory.stat(name).is_ok()).last()?;
        let content = directory.read(&last, MAX_CONFIG).ok().filter(|it| has_conflict(it))?;
        Some((path.clone(), Content::File(content, entry.is_executable)))
    }
}

pub fn stat(path: &Path) -> io::Result<Stat> {
    Dir::holding(path).and_then(|(directory, name)| directory.stat(name))
}

pub fn is_executable(found: &Stat) -> bool {
    found.st_mode & 0o100 != 0
}
