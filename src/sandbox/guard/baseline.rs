//! What in the project was the user's when the run began.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use super::mirror::{Content, Mirror};
use super::versions::Tracked;
use crate::base::crypto::{Hash, hash};
use crate::base::dir::{self, Dir};
use crate::sandbox::git::config::MAX_CONFIG;
use crate::sandbox::survey::{Identity, Kind, Survey, identity_of};

#[derive(Default)]
pub struct Baseline {
    /// What is mounted over, so that the agent cannot write to it. It is told by its inode, since a directory above it
    /// can be renamed. Each is kept open, so that no new file gets its number.
    mounted: HashMap<Identity, OwnedFd>,
    /// git's own files, which may stay as they were.
    pub(super) contents: HashMap<PathBuf, Vec<u8>>,
    /// A new file may be a copy of one of these, as in a new worktree.
    pub autorun: Vec<PathBuf>,
    pub(super) instructions: BTreeMap<PathBuf, Option<Hash>>,
    /// What the user has let the agent write to, or what it only has a copy of.
    pub unguarded: Vec<PathBuf>,
    /// The files that are covered, and must be again if they are replaced.
    pub covered: BTreeSet<PathBuf>,
    pub tracked: Tracked,
    pub mirrors: Vec<Mirror>,
    /// The files that git may switch, each as it last passed.
    pub(super) watched: HashMap<PathBuf, Content>,
}

impl Baseline {
    pub fn of(survey: &Survey) -> Self {
        let mut baseline = Self { instructions: instructions(survey), ..Self::default() };
        for (path, kind) in survey.files() {
            match kind {
                Kind::Autorun => baseline.autorun.push(path),
                Kind::GitConfig | Kind::GitPointer | Kind::RebaseList => {
                    baseline
                        .contents
                        .extend(dir::read(&path, MAX_CONFIG).ok().map(|content| (path, content)));
                }
                Kind::Secret(_) | Kind::Instructions => {}
            }
        }
        baseline
    }

    pub fn add_mounted(&mut self, path: &Path) -> std::io::Result<()> {
        let handle = Dir::holding(path).and_then(|(directory, name)| directory.handle(name))?;
        self.mounted.insert(identity_of(&rustix::fs::fstat(&handle)?), handle);
        Ok(())
    }

    pub fn watch(&mut self, path: &Path) -> std::io::Result<()> {
        let content = dir::read(path, MAX_CONFIG)?;
        self.tracked.versions.add(path, &content);
        let is_executable = rustix::fs::lstat(path)?.st_mode & 0o100 != 0;
        self.watched.insert(path.to_owned(), Content::File(content, is_executable));
        Ok(())
    }

    pub(super) fn is_mounted(&self, identity: Identity) -> bool {
        self.mounted.contains_key(&identity)
    }
}

/// Each with the hash of what an agent would read there, also through a link.
pub(super) fn instructions(survey: &Survey) -> BTreeMap<PathBuf, Option<Hash>> {
    let hash_of = |path: &Path| Some(hash([&*dir::read(&path.canonicalize().ok()?, MAX_CONFIG).ok()?]));
    let found = survey.files().filter(|(_, kind)| *kind == Kind::Instructions);
    found.map(|(path, _)| (path.clone(), hash_of(&path))).collect()
}
