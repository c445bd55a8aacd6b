//! A directory tree as a checkpoint holds it, and the changes between two.
//!
//! These types are stored. A change to them needs a new `record::FORMAT`, and a reader for the old one.

use std::ffi::{OsStr, OsString};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::objects::Content;
use crate::base::dir::Stamp;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Node {
    File(File),
    Link(OsString),
    Directory {
        mode: u32,
        /// Neither ignored nor marked as a cache when it was first seen. Such a directory stays in later checkpoints,
        /// so an agent cannot take it out of them by editing `.gitignore`.
        is_source: bool,
        /// While it has this stamp, it has the same names and need not be listed. None if it had only just changed.
        stamp: Option<Stamp>,
        entries: Entries,
    },
    /// A socket, pipe or device.
    Special,
    /// Bulk, or a directory that cannot be read.
    LeftOut,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct File {
    pub mode: u32,
    pub stamp: Stamp,
    /// False if it was written so shortly before the scan that another write could leave the same stamp.
    pub is_settled: bool,
    /// None if it is too large to keep, or cannot be read.
    pub content: Option<Content>,
}

/// What is in a directory, sorted by name. A later tree shares those that have not changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entries(Arc<Vec<(OsString, Node)>>);

impl Entries {
    pub fn from_sorted(entries: Vec<(OsString, Node)>) -> Self {
        Self(Arc::new(entries))
    }

    pub fn get(&self, name: &OsStr) -> Option<&Node> {
        let at = self.binary_search_by(|(other, _)| other.as_os_str().cmp(name)).ok()?;
        self.0.get(at).map(|(_, node)| node)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.iter().map(|(_, node)| node)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (&OsStr, &mut Node)> {
        Arc::make_mut(&mut self.0).iter_mut().map(|(name, node)| (name.as_os_str(), node))
    }
}

impl Deref for Entries {
    type Target = [(OsString, Node)];

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl PartialEq for Entries {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0
    }
}

impl Node {
    pub fn entries(&self) -> Option<&Entries> {
        if let Self::Directory { entries, .. } = self { Some(entries) } else { None }
    }

    pub fn is_directory(&self) -> bool {
        self.entries().is_some()
    }

    pub fn at(&self, relative: &Path) -> Option<&Self> {
        relative.iter().try_fold(self, |node, name| node.entries()?.get(name))
    }

    /// Adds the paths that are left out below this node, which is at `path`.
    pub fn left_out(&self, path: &mut PathBuf, found: &mut Vec<PathBuf>) {
        found.extend((*self == Self::LeftOut).then(|| path.clone()));
        let entries = self.entries().into_iter().flat_map(|entries| entries.iter());
        for (name, node) in entries.filter(|(_, it)| !matches!(it, Self::File(_))) {
            path.push(name);
            node.left_out(path, found);
            path.pop();
        }
    }

    /// Whether the checkpoint has what it takes to make this again.
    pub fn is_saved(&self) -> bool {
        matches!(self, Self::File(File { content: Some(_), .. }) | Self::Link(_) | Self::Directory { .. })
    }
}

/// Of two directories, only the modes are compared.
pub fn is_same(a: Option<&Node>, b: Option<&Node>) -> bool {
    match (a, b) {
        (Some(Node::File(a)), Some(Node::File(b))) => match a.content.as_ref().zip(b.content.as_ref()) {
            Some((one, other)) => a.mode == b.mode && one == other,
            None => a.stamp == b.stamp,
        },
        (Some(Node::Directory { mode: a, .. }), Some(Node::Directory { mode: b, .. })) => a == b,
        _ => a == b,
    }
}

pub struct Change<'a> {
    /// Below the root of the trees.
    pub path: PathBuf,
    pub old: Option<&'a Node>,
    pub new: Option<&'a Node>,
}

impl Change<'_> {
    /// False if it is only about a directory itself.
    pub fn is_of_a_file(&self) -> bool {
        self.old
            .into_iter()
            .chain(self.new)
            .any(|node| !matches!(node, Node::Directory { .. } | Node::LeftOut))
    }
}

/// A directory comes before what is in it.
pub fn changes<'a>(old: Option<&'a Node>, new: Option<&'a Node>) -> Vec<Change<'a>> {
    let mut found = Vec::new();
    compare(&mut PathBuf::new(), old, new, &mut found);
    found
}

fn compare<'a>(
    path: &mut PathBuf,
    old: Option<&'a Node>,
    new: Option<&'a Node>,
    found: &mut Vec<Change<'a>>,
) {
    if !is_same(old, new) {
        found.push(Change { path: path.clone(), old, new });
    }
    let (before, after) = (old.and_then(Node::entries), new.and_then(Node::entries));
    if before == after {
        return;
    }
    let both = before.into_iter().chain(after).flat_map(|entries| entries.iter());
    let mut names: Vec<_> = both.map(|(name, _)| name).collect();
    names.sort();
    names.dedup();
    for name in names {
        path.push(name);
        compare(path, before.and_then(|it| it.get(name)), after.and_then(|it| it.get(name)), found);
        path.pop();
    }
}
