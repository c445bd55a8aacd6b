//! Reading a project into a tree. It reads no file: a content is known only if an earlier tree has the same stamp.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rayon::prelude::*;
use rustix::fs::{FileType, Stat};

use super::tree::{Entries, File, Node};
use crate::base::clock::Timestamp;
use crate::base::dir::{self, Dir, Stamp, kind_of};
use crate::sandbox::names::DEPENDENCIES;
use crate::sandbox::survey::identity_of;

pub const MAX_ENTRIES: u64 = 500_000;
const MAX_DEPTH: usize = 200;
/// What git ignores is kept up to these sizes: a file, and the files and bytes of a directory.
const IGNORED_FILE: u64 = 16 << 20;
const IGNORED_DIRECTORY: Size = Size { entries: 2_000, bytes: 32 << 20 };
/// A directory that holds one of these is a cache or an environment.
const BULK_MARKERS: [&str; 3] = ["CACHEDIR.TAG", "pyvenv.cfg", "conda-meta"];
const MAX_IGNORE_FILE: u64 = 1 << 20;

#[derive(Clone, Copy)]
struct Size {
    entries: u64,
    bytes: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// What is bulk is decided now.
    Fresh,
    /// What the earlier tree holds is read, whatever it has become. Else an agent could hide a change by
    /// editing `.gitignore`.
    AsEarlier,
}

pub struct Scan<'a> {
    excluded: &'a [PathBuf],
    scope: Scope,
    started: Timestamp,
    entries: AtomicU64,
    /// The root's device, if a directory there is sure to get a new stamp with each new name.
    reliable_device: OnceLock<u64>,
}

/// A name in a directory, with what the earlier tree has under it.
struct Listed<'e> {
    name: Cow<'e, OsStr>,
    is_directory: bool,
    earlier: Option<&'e Node>,
}

/// The rules of git for one directory and those above it. They are compiled when first asked.
struct Rules<'a> {
    directory: &'a Path,
    compiled: OnceLock<Option<Gitignore>>,
    above: Option<&'a Rules<'a>>,
}

/// Whether git's rules apply in a directory.
#[derive(Clone, Copy)]
enum Filter<'a> {
    Rules(Option<&'a Rules<'a>>),
    /// In a repository's own files, or in an ignored directory that is small.
    KeepAll,
}

impl<'a> Scan<'a> {
    pub fn new(excluded: &'a [PathBuf], scope: Scope) -> Self {
        let (entries, reliable_device) = Default::default();
        Self { excluded, scope, started: Timestamp::now(), entries, reliable_device }
    }

    pub fn is_over_limit(&self) -> bool {
        self.entries.load(Ordering::Relaxed) > MAX_ENTRIES
    }

    /// None if nothing is there.
    pub fn root(&self, root: &Path, earlier: Option<&Node>) -> io::Result<Option<Node>> {
        let found = Dir::holding(root).and_then(|(parent, name)| Ok((parent.stat(name)?, parent, name)));
        match found {
            Ok((found, parent, name)) if kind_of(&found).is_dir() => {
                let directory = parent.child(name)?;
                if has_reliable_stamps(&directory) {
                    self.reliable_device.get_or_init(|| identity_of(&found).0);
                }
                let listed = self.list(&directory, &found, earlier)?;
                Ok(Some(self.directory(&directory, listed, &found, root, earlier, Filter::Rules(None))))
            }
            Ok((_, parent, name)) => {
                Ok(self.entry(&parent, root, name, earlier, Filter::KeepAll).map(Cow::into_owned))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn directory(
        &self,
        directory: &Dir,
        listed: Vec<Listed<'_>>,
        found: &Stat,
        path: &Path,
        earlier: Option<&Node>,
        filter: Filter<'_>,
    ) -> Node {
        self.entries.fetch_add(listed.len() as u64, Ordering::Relaxed);
        let has_rules = listed.iter().any(|it| *it.name == *".gitignore" || *it.name == *".git");
        let own;
        let filter = match filter {
            _ if path.ends_with(".git") => Filter::KeepAll,
            Filter::Rules(above) if has_rules => {
                own = Rules { directory: path, compiled: OnceLock::new(), above };
                Filter::Rules(Some(&own))
            }
            other => other,
        };
        let is_source = matches!(filter, Filter::Rules(_));
        // A directory is worth a thread, and a file is not.
        let per_task = if listed.iter().any(|it| it.is_directory) { 1 } else { 256 };
        let nodes: Vec<_> = listed
            .par_iter()
            .with_min_len(per_task)
            .map(|it| self.entry(directory, path, &it.name, it.earlier, filter))
            .collect();
        let is_as_earlier = |(listed, node): (&Listed<'_>, &Option<Cow<'_, Node>>)| match node {
            Some(Cow::Borrowed(_)) => true,
            Some(Cow::Owned(node)) => listed.earlier == Some(node),
            None => false,
        };
        let entries = match earlier.and_then(Node::entries) {
            Some(same) if same.len() == listed.len() && listed.iter().zip(&nodes).all(is_as_earlier) => {
                same.clone()
            }
            _ => {
                let pairs = listed.into_iter().zip(nodes);
                let owned = pairs.filter_map(|(it, node)| Some((it.name.into_owned(), node?.into_owned())));
                Entries::from_sorted(owned.collect())
            }
        };
        let stamp = Some(Stamp::of(found)).filter(|stamp| stamp.was_settled_at(self.started));
        Node::Directory { mode: mode_of(found), is_source, stamp, entries }
    }

    /// A file that has not changed is borrowed from the earlier tree.
    fn entry<'e>(
        &self,
        parent: &Dir,
        above: &Path,
        name: &OsStr,
        earlier: Option<&'e Node>,
        filter: Filter<'_>,
    ) -> Option<Cow<'e, Node>> {
        let found = match parent.stat(name) {
            Ok(found) => found,
            // It keeps its place in the list, so that a later scan looks again.
            Err(error) => return (error.kind() != ErrorKind::NotFound).then_some(Cow::Owned(Node::LeftOut)),
        };
        let earlier_scope = earlier.filter(|_| self.scope == Scope::AsEarlier);
        Some(Cow::Owned(match kind_of(&found) {
            FileType::Directory if earlier_scope == Some(&Node::LeftOut) => Node::LeftOut,
            FileType::Directory => {
                let path = above.join(name);
                self.subdirectory(parent, &found, &path, earlier, filter).unwrap_or(Node::LeftOut)
            }
            FileType::RegularFile => {
                let is_bulk = Stamp::of(&found).size > IGNORED_FILE
                    && !earlier_scope.is_some_and(Node::is_saved)
                    && filter.ignores(&above.join(name), false);
                if !is_bulk {
                    return Some(self.file(&found, earlier));
                }
                Node::LeftOut
            }
            FileType::Symlink => Node::Link(parent.read_link(name).ok()?),
            _ => Node::Special,
        }))
    }

    /// None if it is left out.
    fn subdirectory(
        &self,
        parent: &Dir,
        found: &Stat,
        path: &Path,
        earlier: Option<&Node>,
        mut filter: Filter<'_>,
    ) -> Option<Node> {
        let name = path.file_name()?;
        let must_be_read = self.scope == Scope::AsEarlier && earlier.is_some_and(Node::is_directory);
        let is_repository = path.iter().any(|part| part == ".git");
        let was_source = matches!(earlier, Some(Node::Directory { is_source: true, .. }));
        let may_be_bulk = !must_be_read && !is_repository && !was_source;
        if self.excluded.iter().any(|excluded| excluded == path)
            || path.iter().count() > MAX_DEPTH
            || (!must_be_read && self.is_over_limit())
            || (may_be_bulk && (name == "__pycache__" || DEPENDENCIES.iter().any(|bulk| name == *bulk)))
        {
            return None;
        }
        let directory = parent.child_seen_as(name, found).ok()?;
        let listed = self.list(&directory, found, earlier).ok()?;
        let has = |wanted: &str| listed.iter().any(|it| *it.name == *wanted);
        let is_marked = BULK_MARKERS.into_iter().any(has);
        if !was_source && !is_repository && (is_marked || filter.ignores(path, true)) {
            // A marker alone may have come with a cloned repository.
            if may_be_bulk && is_marked && (has(".gitignore") || filter.ignores(path, true)) {
                return None;
            }
            if may_be_bulk {
                room_after(&directory, IGNORED_DIRECTORY, MAX_DEPTH)?;
            }
            filter = Filter::KeepAll;
        }
        Some(self.directory(&directory, listed, found, path, earlier, filter))
    }

    fn file<'e>(&self, found: &Stat, earlier: Option<&'e Node>) -> Cow<'e, Node> {
        let (stamp, mode) = (Stamp::of(found), mode_of(found));
        if let Some(node @ Node::File(earlier)) = earlier
            && earlier.is_settled
            && (earlier.stamp, earlier.mode) == (stamp, mode)
        {
            return Cow::Borrowed(node);
        }
        let is_settled = stamp.was_settled_at(self.started);
        Cow::Owned(Node::File(File { mode, stamp, is_settled, content: None }))
    }

    /// Sorted by name.
    fn list<'e>(
        &self,
        directory: &Dir,
        found: &Stat,
        earlier: Option<&'e Node>,
    ) -> io::Result<Vec<Listed<'e>>> {
        if let Some(Node::Directory { stamp, entries, .. }) = earlier
            && *stamp == Some(Stamp::of(found))
            && self.reliable_device.get() == Some(&identity_of(found).0)
        {
            let known = entries.iter().map(|(name, node)| Listed {
                name: name.into(),
                is_directory: node.is_directory(),
                earlier: Some(node),
            });
            return Ok(known.collect());
        }
        let mut names = directory.list()?;
        names.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        // A name that is renamed during the listing can come twice.
        names.dedup_by(|a, b| a.0 == b.0);
        let read = names.into_iter().map(|(name, kind)| Listed {
            earlier: earlier.and_then(Node::entries).and_then(|entries| entries.get(&name)),
            is_directory: kind.is_dir(),
            name: name.into(),
        });
        Ok(read.collect())
    }
}

/// FAT, and some network and FUSE file systems, can leave a directory's times as they were.
#[cfg(target_os = "linux")]
fn has_reliable_stamps(directory: &Dir) -> bool {
    // ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS, F2FS and bcachefs.
    const KINDS: [u32; 8] =
        [0xEF53, 0x5846_5342, 0x9123_683E, 0x0102_1994, 0x794C_7630, 0x2FC1_2FC1, 0xF2F5_2010, 0xCA45_1A4E];
    rustix::fs::fstatfs(directory).is_ok_and(|found| KINDS.contains(&(found.f_type as u32)))
}

#[cfg(not(target_os = "linux"))]
fn has_reliable_stamps(_: &Dir) -> bool {
    true
}

#[allow(clippy::useless_conversion, reason = "the type differs between systems")]
fn mode_of(found: &Stat) -> u32 {
    u32::from(found.st_mode) & 0o7777
}

/// Whether anything in a directory that no checkpoint holds has changed since `time`.
pub fn has_changed_since(parent: &Dir, name: &OsStr, time: Timestamp, depth: usize) -> bool {
    let Ok(found) = parent.stat(name) else { return false };
    let is_newer = Stamp::of(&found).changed_millis() > time.millis();
    if !kind_of(&found).is_dir() || depth > MAX_DEPTH {
        return is_newer;
    }
    // Python writes these whenever it runs, and with them a directory changes, so only files count.
    let Some(directory) = parent.child(name).ok().filter(|_| name != "__pycache__") else { return false };
    let listed = directory.list().unwrap_or_default();
    listed.par_iter().any(|(name, _)| has_changed_since(&directory, name, time, depth + 1))
}

/// What is left of `room`, or None as soon as the directory is known not to fit.
fn room_after(directory: &Dir, mut room: Size, depth: usize) -> Option<Size> {
    let listed = directory.list().ok()?;
    room.entries = room.entries.checked_sub(listed.len() as u64)?;
    for (name, kind) in listed {
        if kind.is_dir() {
            room = room_after(&directory.child(&name).ok()?, room, depth.checked_sub(1)?)?;
        } else {
            room.bytes = room.bytes.checked_sub(directory.stat(&name).map_or(0, |it| Stamp::of(&it).size))?;
        }
    }
    Some(room)
}

impl Filter<'_> {
    fn ignores(self, path: &Path, is_directory: bool) -> bool {
        let Self::Rules(nearest) = self else { return false };
        let all = std::iter::successors(nearest, |rules| rules.above).filter_map(Rules::get);
        let decided = all.map(|rules| rules.matched(path, is_directory)).find(|found| !found.is_none());
        decided.is_some_and(|found| found.is_ignore())
    }
}

impl Rules<'_> {
    fn get(&self) -> Option<&Gitignore> {
        let compile = || {
            let mut builder = GitignoreBuilder::new(self.directory);
            for name in [".git/info/exclude", ".gitignore"] {
                let text = dir::read(&self.directory.join(name), MAX_IGNORE_FILE).unwrap_or_default();
                for line in String::from_utf8_lossy(&text).trim_start_matches('\u{feff}').lines() {
                    // As git does, it passes over a line that is no pattern.
                    builder.add_line(None, line).ok();
                }
            }
            builder.build().ok()
        };
        self.compiled.get_or_init(compile).as_ref()
    }
}
