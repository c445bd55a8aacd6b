//! Reading a project into a tree. It reads no file: a content is known only if an earlier tree has the same stamp.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rayon::prelude::*;
use rustix::fs::{FileType, Stat};

use super::tree::{File, Node};
use crate::base::clock::Timestamp;
use crate::base::dir::{self, Dir, Stamp, kind_of};
use crate::sandbox::names::DEPENDENCIES;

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
        Self { excluded, scope, started: Timestamp::now(), entries: AtomicU64::new(0) }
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
                let listed = list(&directory, &found, earlier)?;
                Ok(Some(self.directory(&directory, listed, &found, root, earlier, Filter::Rules(None))))
            }
            Ok((_, parent, name)) => Ok(self.entry(&parent, root, name, earlier, Filter::KeepAll)),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn directory(
        &self,
        directory: &Dir,
        listed: Vec<(OsString, FileType)>,
        found: &Stat,
        path: &Path,
        earlier: Option<&Node>,
        filter: Filter<'_>,
    ) -> Node {
        self.entries.fetch_add(listed.len() as u64, Ordering::Relaxed);
        let has_rules = listed.iter().any(|(name, _)| name == ".gitignore" || name == ".git");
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
        let earlier = earlier.and_then(Node::entries);
        let read = |(name, _): (OsString, FileType)| {
            let node = self.entry(directory, path, &name, earlier.and_then(|it| it.get(&name)), filter)?;
            Some((name, node))
        };
        let (below, files): (Vec<_>, Vec<_>) = listed.into_iter().partition(|(_, kind)| kind.is_dir());
        let mut entries: Vec<_> = files.into_par_iter().with_min_len(256).filter_map(read).collect();
        entries.par_extend(below.into_par_iter().filter_map(read));
        let stamp = Some(Stamp::of(found)).filter(|stamp| stamp.was_settled_at(self.started));
        Node::Directory { mode: mode_of(found), is_source, stamp, entries: entries.into_iter().collect() }
    }

    fn entry(
        &self,
        parent: &Dir,
        above: &Path,
        name: &OsStr,
        earlier: Option<&Node>,
        filter: Filter<'_>,
    ) -> Option<Node> {
        let found = match parent.stat(name) {
            Ok(found) => found,
            // It keeps its place in the list, so that a later scan looks again.
            Err(error) => return (error.kind() != ErrorKind::NotFound).then_some(Node::LeftOut),
        };
        let earlier_scope = earlier.filter(|_| self.scope == Scope::AsEarlier);
        Some(match kind_of(&found) {
            FileType::Directory if earlier_scope == Some(&Node::LeftOut) => Node::LeftOut,
            FileType::Directory => {
                let path = above.join(name);
                self.subdirectory(parent, &found, &path, earlier, filter).unwrap_or(Node::LeftOut)
            }
            FileType::RegularFile => {
                let is_bulk = Stamp::of(&found).size > IGNORED_FILE
                    && !earlier_scope.is_some_and(Node::is_saved)
                    && filter.ignores(&above.join(name), false);
                if is_bulk { Node::LeftOut } else { Node::File(self.file(&found, earlier)) }
            }
            FileType::Symlink => Node::Link(parent.read_link(name).ok()?),
            _ => Node::Special,
        })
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
        let directory = parent.child(name).ok()?;
        let listed = list(&directory, found, earlier).ok()?;
        let has = |wanted: &str| listed.iter().any(|(name, _)| name == wanted);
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

    fn file(&self, found: &Stat, earlier: Option<&Node>) -> File {
        let (stamp, mode) = (Stamp::of(found), mode_of(found));
        if let Some(Node::File(earlier)) = earlier
            && earlier.is_settled
            && (earlier.stamp, earlier.mode) == (stamp, mode)
        {
            return earlier.clone();
        }
        File { mode, stamp, is_settled: stamp.was_settled_at(self.started), content: None }
    }
}

fn list(directory: &Dir, found: &Stat, earlier: Option<&Node>) -> io::Result<Vec<(OsString, FileType)>> {
    match earlier {
        Some(Node::Directory { stamp, entries, .. }) if *stamp == Some(Stamp::of(found)) => {
            let kind =
                |node: &Node| if node.is_directory() { FileType::Directory } else { FileType::Unknown };
            Ok(entries.iter().map(|(name, node)| (name.clone(), kind(node))).collect())
        }
        _ => directory.list(),
    }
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
