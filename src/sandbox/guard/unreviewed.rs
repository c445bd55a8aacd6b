//! What runs have left for the user to review in a project. It is kept in the state directory, out of an agent's reach.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::base::crypto::Hash;
use crate::base::dir::Dir;
use crate::base::files::make_private_directory;
use crate::config::Options;
use crate::sandbox::git::index::Entry;
use crate::sandbox::project::Project;
use crate::sandbox::view::layout::short_hash;

/// For each list.
pub const MAX_PATHS: usize = 10_000;

pub struct Unreviewed {
    directory: PathBuf,
    name: OsString,
    lists: Lists,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Lists {
    /// The files with a held version. An index flag on any other file is the user's.
    pub held: BTreeSet<OsString>,
    /// The files that may have a version beside them, as `NAME.held`.
    pub set_aside: BTreeSet<OsString>,
    /// The versions that the user has said no to, the oldest first.
    pub declined: Vec<Hash>,
}

pub fn directory() -> Result<PathBuf> {
    let directory = Options::state_directory()?.join("versions");
    make_private_directory(&directory)?;
    Ok(directory.canonicalize()?)
}

impl Unreviewed {
    pub fn open(project: &Project) -> Result<Self> {
        let key = project.git_directories.last().or(project.main.as_ref()).cloned().unwrap_or_default();
        let name = format!("{}.unreviewed", short_hash(&key)).into();
        let mut opened = Self { directory: directory()?, name, lists: Lists::default() };
        opened.lists = opened.read();
        Ok(opened)
    }

    pub fn lists(&self) -> &Lists {
        &self.lists
    }

    pub fn held(&self) -> impl Iterator<Item = &Path> {
        self.lists.held.iter().map(Path::new)
    }

    /// Whether Tollgate has marked the entry of this file. The mark itself tells in a project that was copied or moved.
    pub fn has_marked(&self, path: &Path, entry: &Entry) -> bool {
        self.lists.held.contains(path.as_os_str()) || entry.memory.is_held()
    }

    /// Reads the lists again first, since another run may have changed them.
    pub fn change(&mut self, change: impl FnOnce(&mut Lists)) -> io::Result<()> {
        let lock = File::open(&self.directory)?;
        lock.lock()?;
        let stored = self.read();
        self.lists = stored.clone();
        change(&mut self.lists);
        let Lists { held, set_aside, declined } = &mut self.lists;
        for paths in [held, set_aside] {
            *paths = std::mem::take(paths).into_iter().take(MAX_PATHS).collect();
        }
        declined.drain(..declined.len().saturating_sub(MAX_PATHS));
        if self.lists == stored {
            return Ok(());
        }
        let bytes = postcard::to_stdvec(&self.lists).map_err(io::Error::other)?;
        Dir::open(&self.directory)?.write(&self.name, &bytes)
    }

    fn read(&self) -> Lists {
        let bytes = std::fs::read(self.directory.join(&self.name)).unwrap_or_default();
        postcard::from_bytes(&bytes).unwrap_or_default()
    }
}
