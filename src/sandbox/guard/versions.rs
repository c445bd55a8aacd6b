//! The user's own versions of the files that run outside. A checkout or a rebase may put any of those in place.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::mirror::Content;
use crate::sandbox::git::history::{ObjectId, blob_ids};

/// Past this the list starts again.
const MAX_VERSIONS: usize = 20_000;

/// Blobs, each with the paths at which the user had it. Those start at the top of a work tree.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Versions(BTreeMap<ObjectId, BTreeSet<OsString>>);

impl Versions {
    pub fn has(&self, path: &Path, content: &[u8]) -> bool {
        blob_ids(content).iter().any(|id| self.has_blob(path, id))
    }

    /// It may have the same content under another kind of id.
    pub fn has_blob(&self, path: &Path, id: &ObjectId) -> bool {
        self.0.get(id).into_iter().flatten().any(|relative| path.ends_with(relative))
    }

    pub fn add(&mut self, path: &Path, content: &[u8]) {
        self.add_blobs(blob_ids(content).pop().map(|id| (path.to_owned(), id)));
    }

    pub fn add_blobs(&mut self, blobs: impl IntoIterator<Item = (PathBuf, ObjectId)>) {
        if self.0.len() > MAX_VERSIONS {
            self.0.clear();
        }
        for (path, id) in blobs {
            self.0.entry(id).or_default().insert(path.into());
        }
    }
}

/// What git has of the files that run outside, when a run starts. Paths are absolute.
#[derive(Default)]
pub struct Tracked {
    pub versions: Versions,
    pub at_head: BTreeMap<PathBuf, ObjectId>,
    /// What a checkout of one of the user's branches would change.
    pub differing: BTreeSet<PathBuf>,
    /// Of those, the ones that a branch does not have.
    pub optional: BTreeSet<PathBuf>,
    /// Whether another run is going on, or was killed.
    pub may_be_unfinished: bool,
    /// The versions that git expects and that earlier runs have kept off the disk.
    pub held: BTreeMap<PathBuf, Content>,
}
