//! A directory tree as a checkpoint holds it, and the changes between two.
//!
//! These types are stored. A change to them needs a new `record::FORMAT`, and a reader for the old one.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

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
        entries: BTreeMap<OsString, Node>,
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

impl Node {
    pub fn entries(&self) -> Option<&BTreeMap<OsString, Node>> {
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
        for (name, node) in
            self.entries().into_iter().flatten().filter(|(_, it)| !matches!(it, Self::File(_)))
        {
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
    let mut names: Vec<_> = before.into_iter().chain(after).flat_map(BTreeMap::keys).collect();
    names.sort();
    names.dedup();
    for name in names {
        path.push(name);
        compare(path, before.and_then(|it| it.get(name)), after.and_then(|it| it.get(name)), found);
        path.pop();
    }
}
