//! Keeping git from taking a held version for a change.
//!
//! A version is held when git's index has it and the disk does not, because it is not the user's. Left at that, the next
//! `commit -a` would revert it. So the index is given the times and size of the file that is on disk, and git takes that
//! for the held version until either changes. Where no file is on disk, or its mode differs, the
//! entry is marked skip-worktree.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;

use super::filter::{BELIEVED, PLACEHOLDER, below, is_blank};
use super::mirror::{self, Content};
use super::versions::Tracked;
use super::work_tree::{WorkTree, is_executable, stat};
use super::{Baseline, Findings, Scope};
use crate::base::dir::{Dir, Stamp};
use crate::base::files::make_private_directory;
use crate::config::Options;
use crate::sandbox::git::config::MAX_CONFIG;
use crate::sandbox::git::history::{blob_ids, is_exactly};
use crate::sandbox::git::index::{Entry, Flag, Index, Memory, set_written_at};
use crate::sandbox::git::{Git, exclude};
use crate::sandbox::names::set_aside_names;
use crate::sandbox::project::Project;
use crate::sandbox::view::layout::short_hash;

/// An index is changed once git has left it alone for this long, so that git seldom finds it locked.
const QUIET_FOR: Duration = Duration::from_millis(200);
/// At the end, for a git of the user's that has the lock.
const LAST_TRIES: usize = 5;
const MAX_PATHS: usize = 10_000;
const MAX_WORK_TREES: usize = 50;
/// Aborting these compares files with the index by their times alone.
const MERGES: [&str; 3] = ["MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD"];
/// git may have the index in memory, and would not notice that it has changed.
const SEQUENCES: [&str; 3] = ["rebase-merge", "rebase-apply", "sequencer"];

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Start,
    Running,
    End,
}

pub struct HeldVersions {
    git: Git,
    project: Arc<Project>,
    scope: Scope,
    scratch: Dir,
    /// What was held when the run started.
    earlier: BTreeSet<PathBuf>,
    /// What the guard or the filter has kept off the disk since.
    kept_off: BTreeSet<PathBuf>,
    /// The files that had a change of the user's which was not committed when the run started.
    edited: BTreeMap<PathBuf, Content>,
    /// Those of them that were put back at its end.
    restored: BTreeSet<PathBuf>,
    has_held_any: bool,
    flagged: Flagged,
    /// For each work tree, the stamps of what decides its marks, as of when those were last right.
    marked_at: HashMap<PathBuf, Vec<Option<Stamp>>>,
}

/// The entries that Tollgate has set a flag on, from run to run. Any other flag is the user's.
struct Flagged {
    directory: PathBuf,
    name: OsString,
    paths: BTreeSet<PathBuf>,
}

/// What earlier runs have left held at and below `protected`, with the version that git expects.
pub fn find_earlier(
    (project, git): (&Project, &Git),
    protected: &[PathBuf],
    tracked: &Tracked,
) -> Result<BTreeMap<PathBuf, Content>> {
    let (flagged, mut held) = (Flagged::open(project)?, BTreeMap::new());
    for tree in work_trees_of(project, protected).iter().filter_map(|top| WorkTree::open(top, project)) {
        let Ok(index) = tree.index(protected) else { continue };
        let is_marked = |entry: &&Entry| {
            let path = tree.top.join(&entry.path);
            match entry.memory.flag {
                Some(_) => flagged.paths.contains(&path),
                None => {
                    let beside =
                        set_aside_names(path.file_name().unwrap_or_default()).next().unwrap_or_default();
                    tracked.may_be_unfinished
                        || stat(&path.with_file_name(beside)).is_ok()
                        || stat(&path).is_ok_and(|found| entry.memory.fits(&found))
                }
            }
        };
        held.extend(tree.not_on_disk(index.entries().iter().filter(is_marked), &tracked.versions, git));
        let with_flag = index.entries().iter().filter(|entry| entry.memory.flag.is_some()).filter(is_marked);
        held.extend(with_flag.filter_map(|entry| tree.turned_on(entry)));
        held.extend(index.entries().iter().filter_map(|entry| tree.conflict_set_aside(entry)));
    }
    Ok(held)
}

impl HeldVersions {
    /// Comes after the mirrors have been filled, and before the agent starts.
    pub fn begin(
        (project, git): (Arc<Project>, Git),
        scope: Scope,
        Baseline { tracked, watched, .. }: &Baseline,
        scratch: &Dir,
    ) -> Result<Self> {
        let is_edited = |path: &PathBuf, content: &Content| match (content, tracked.at_head.get(path)) {
            (Content::File(bytes, _), Some(id)) => {
                !blob_ids(bytes).contains(id) && !tracked.held.contains_key(path)
            }
            _ => false,
        };
        let edited = watched.iter().filter(|(path, content)| is_edited(path, content));
        let mut held = Self {
            flagged: Flagged::open(&project)?,
            scratch: scratch.child(".".as_ref())?,
            earlier: tracked.held.keys().cloned().collect(),
            kept_off: BTreeSet::new(),
            edited: edited.map(|(path, content)| (path.clone(), content.clone())).collect(),
            restored: BTreeSet::new(),
            has_held_any: false,
            marked_at: HashMap::new(),
            git,
            project,
            scope,
        };
        for tree in held.work_trees() {
            if held.mark(&tree, Phase::Start).is_ok() {
                held.marked_at.insert(tree.top.clone(), held.stamps(&tree));
            }
        }
        Ok(held)
    }

    /// Has a thread of its own, since an agent can make git slow. The guard sends the paths that it sets aside.
    pub(super) fn follow(mut self, set_aside: &Receiver<PathBuf>) -> Self {
        let mut last_seen = HashMap::new();
        loop {
            match set_aside.recv_timeout(QUIET_FOR) {
                Ok(path) => self.note(path),
                Err(RecvTimeoutError::Disconnected) => return self,
                Err(RecvTimeoutError::Timeout) => {
                    self.note_the_filters();
                    for tree in self.work_trees() {
                        let stamps = self.stamps(&tree);
                        let is_quiet =
                            last_seen.insert(tree.top.clone(), stamps.clone()).as_ref() == Some(&stamps);
                        let is_due = self.marked_at.get(&tree.top) != Some(&stamps);
                        if is_quiet && is_due && !tree.has_any(&["index.lock"]) && !tree.has_any(&SEQUENCES) {
                            // Whatever makes this fail has changed a stamp, or would make it fail again.
                            self.mark(&tree, Phase::Running).ok();
                            self.marked_at.insert(tree.top, stamps);
                        }
                    }
                }
            }
        }
    }

    /// Leaves each held version beside its file, and marks the indexes for the user's git.
    pub(super) fn finish(&mut self, findings: &mut Findings) {
        self.note_the_filters();
        for path in self.kept_off.iter().chain(&self.earlier) {
            if self.in_filter(path).is_some() || self.earlier.contains(path) {
                remove_placeholder(path).ok();
            }
        }
        self.restore_edits();
        for tree in self.work_trees() {
            let has_any = self.has_held_any || !self.earlier.is_empty() || !self.kept_off.is_empty();
            let is_as_marked = self.marked_at.get(&tree.top) == Some(&self.stamps(&tree));
            if is_as_marked && !has_any && self.flagged.paths.is_empty() && !tree.has_any(&MERGES) {
                continue;
            }
            let mut marked = self.mark(&tree, Phase::End);
            for _ in 0..LAST_TRIES {
                if marked.as_ref().is_err_and(is_busy) {
                    std::thread::sleep(QUIET_FOR);
                    marked = self.mark(&tree, Phase::End);
                }
            }
            match marked {
                Ok(held) => findings.held.extend(held),
                Err(error) if has_any && error.kind() != ErrorKind::NotFound => tracing::warn!(
                    "cannot update the index of {}: {error}. git may show a file that was set aside as a change of yours",
                    tree.top.display()
                ),
                Err(_) => {}
            }
        }
        let mut versions = findings.held.clone();
        for path in &self.kept_off | &self.earlier {
            let believed = self.in_filter(&path);
            let is_executable = matches!(versions.get(&path), Some(Content::File(_, true)));
            versions.extend(believed.map(|bytes| (path, Content::File(bytes, is_executable))));
        }
        for (path, content) in versions {
            findings.set_aside.extend(mirror::put_beside(&path, &content, &self.project).ok());
        }
    }

    /// A stash takes the user's edit off the disk. If it comes back merged with a version that is held, the disk would be
    /// left without it.
    fn restore_edits(&mut self) {
        for (path, content) in &self.edited {
            if self.in_filter(path).is_none() {
                continue;
            }
            let restoring = Dir::holding(path)
                .and_then(|(directory, name)| mirror::put(&directory, name.as_ref(), Some(content)));
            match restoring {
                Ok(()) => tracing::warn!(
                    "{} has your uncommitted edit, and not the run's changes to it. Merge those from the copy beside it \
                     before you commit it",
                    path.display()
                ),
                Err(error) => tracing::warn!("cannot put your edit of {} back: {error}", path.display()),
            }
            self.restored.insert(path.clone());
        }
    }

    /// None if the index that could have this file cannot be read.
    pub(super) fn is_tracked(&self, path: &Path) -> Option<bool> {
        let tree = WorkTree::open(exclude::top_of(path)?, &self.project)?;
        Some(!tree.index(&[path.to_owned()]).ok()?.entries().is_empty())
    }

    fn note(&mut self, path: PathBuf) {
        if self.kept_off.len() < MAX_PATHS {
            self.kept_off.insert(path);
        }
    }

    /// The agent can write to the filter's notes, so they count only for what it could have had set aside anyway.
    fn note_the_filters(&mut self) {
        let (mut unread, mut room) = (vec![PathBuf::from("/")], MAX_PATHS);
        while let Some(directory) = unread.pop() {
            let listed = self.scratch.descend(&below(BELIEVED, &directory)).and_then(|it| it.list());
            for (name, kind) in listed.unwrap_or_default() {
                let Some(rest) = room.checked_sub(1) else { return };
                room = rest;
                let path = directory.join(name);
                if kind.is_dir() {
                    unread.push(path);
                } else if !self.kept_off.contains(&path) && self.is_the_filters(&path) {
                    self.note(path);
                }
            }
        }
    }

    fn is_the_filters(&self, path: &Path) -> bool {
        let runs_outside = |top| path.strip_prefix(top).is_ok_and(|rest| self.scope.runs_outside(top, rest));
        self.scope.is_writable(path)
            && exclude::top_of(path).is_some_and(runs_outside)
            && self.in_filter(path).is_some()
    }

    /// The version that the filter keeps off the disk.
    fn in_filter(&self, path: &Path) -> Option<Vec<u8>> {
        let content = self.believed(path).filter(|_| !self.scope.is_mirrored(path))?;
        (!is_blank(&content) && !self.scope.versions.has(path, &content)).then_some(content)
    }

    /// What the agent's git finds in a file, where that can differ from the disk.
    fn believed(&self, path: &Path) -> Option<Vec<u8>> {
        let at = if self.scope.is_mirrored(path) { path.to_owned() } else { below(BELIEVED, path) };
        self.scratch.descend(at.parent()?).ok()?.read(at.file_name()?, MAX_CONFIG).ok()
    }

    fn paths(&self) -> Vec<PathBuf> {
        let protected = self.scope.protected.iter().map(PathBuf::from);
        protected.chain(self.kept_off.iter().chain(&self.flagged.paths).cloned()).collect()
    }

    fn work_trees(&self) -> Vec<WorkTree> {
        let protected: Vec<_> = self.scope.protected.iter().map(PathBuf::from).collect();
        let mut tops = work_trees_of(&self.project, &protected);
        let others = self.kept_off.iter().chain(&self.flagged.paths).filter_map(|path| exclude::top_of(path));
        tops.extend(others.map(Path::to_owned));
        let trees = tops.iter().take(MAX_WORK_TREES).filter_map(|top| WorkTree::open(top, &self.project));
        trees.filter(|tree| self.scope.is_writable(&tree.git_path)).collect()
    }

    fn stamps(&self, tree: &WorkTree) -> Vec<Option<Stamp>> {
        let own = self.kept_off.iter().chain(&self.flagged.paths).filter(|path| path.starts_with(&tree.top));
        let files = own
            .flat_map(|path| [stat(path).ok(), self.holding(path, true).and_then(|it| it.0.stat(it.1)).ok()]);
        files.map(|found| Some(Stamp::of(&found?))).chain([tree.index_stamp()]).collect()
    }

    fn holding<'a>(&self, path: &'a Path, in_mirror: bool) -> io::Result<(Dir, &'a OsStr)> {
        match path.parent().zip(path.file_name()).filter(|_| in_mirror) {
            Some((parent, name)) => Ok((self.scratch.descend(parent)?, name)),
            None => Dir::holding(path),
        }
    }

    /// Brings the marks in one index up to date, and returns what is held there.
    fn mark(&mut self, tree: &WorkTree, phase: Phase) -> io::Result<HashMap<PathBuf, Content>> {
        let index = tree.index(&self.paths())?;
        let is_ours = |entry: &&Entry| {
            let is_users_flag =
                entry.memory.flag.is_some() && !self.flagged.paths.contains(&tree.top.join(&entry.path));
            !entry.has_conflict && !is_users_flag
        };
        let entries: Vec<_> = index.entries().iter().filter(is_ours).collect();
        let candidates = entries.iter().copied().filter(|it| self.may_be_held(&tree.top.join(&it.path), it));
        let mut held = tree.not_on_disk(candidates, &self.scope.versions, &self.git);
        let runs_in_mirror = |path: &Path| {
            let found = self.holding(path, true).and_then(|(directory, name)| directory.stat(name));
            self.scope.is_mirrored(path) && found.is_ok_and(|it| is_executable(&it))
        };
        held.extend(
            entries.iter().filter_map(|entry| tree.turned_on(entry)).filter(|it| runs_in_mirror(&it.0)),
        );
        let is_merging = phase != Phase::Running && tree.has_any(&MERGES);
        let (mut changes, mut flags) = (Vec::new(), BTreeSet::new());
        for entry in entries {
            let path = tree.top.join(&entry.path);
            let memory = self.memory_for((&path, entry), &index, held.contains_key(&path), is_merging, phase);
            changes.extend((memory != entry.memory).then_some((entry, memory)));
            flags.extend(memory.flag.map(|_| path));
        }
        // A flag is noted before it is set, and forgotten after it is cleared.
        self.flagged.change(|paths| paths.extend(flags.iter().cloned()))?;
        if !changes.is_empty() {
            index.write(&tree.git_directory, &changes)?;
        }
        let is_cleared = |path: &PathBuf| !flags.contains(path) && exclude::top_of(path) == Some(&tree.top);
        self.flagged.change(|paths| paths.retain(|path| !is_cleared(path)))?;
        self.has_held_any |= !held.is_empty();
        Ok(held)
    }

    /// False where the disk may differ from the index because somebody meant it to.
    fn may_be_held(&self, path: &Path, entry: &Entry) -> bool {
        let is_flagged = entry.memory.flag.is_some();
        let was_held = self.earlier.contains(path) || is_flagged;
        if self.restored.contains(path) || (self.scope.at_head(path) == Some(&entry.id) && !was_held) {
            return false;
        }
        match self.believed(path) {
            Some(_) if self.scope.is_mirrored(path) => true,
            Some(content) => !self.scope.versions.has(path, &content),
            None => was_held || self.kept_off.contains(path) || stat(path).is_ok(),
        }
    }

    fn memory_for(
        &self,
        (path, entry): (&Path, &Entry),
        index: &Index,
        is_held: bool,
        is_merging: bool,
        phase: Phase,
    ) -> Memory {
        let unmarked = entry.memory.with(None);
        let is_blob = |content: &[u8]| blob_ids(content).contains(&entry.id);
        let in_mirror = phase != Phase::End && self.scope.is_mirrored(path);
        let of_file = || self.holding(path, in_mirror).and_then(|it| remember(unmarked, it, index));
        if !is_held {
            // git takes another size for a change without reading the file, as when the user has accepted a version.
            let is_outdated = |(directory, name): (Dir, &OsStr)| {
                let is_due = is_merging
                    || (phase == Phase::Start && !entry.memory.has_size_of(&directory.stat(name)?));
                Ok(is_due && is_exactly(&directory.read(name, MAX_CONFIG)?, &entry.id))
            };
            let is_due = self.holding(path, in_mirror).and_then(is_outdated).unwrap_or(false);
            return is_due.then(of_file).and_then(Result::ok).unwrap_or(unmarked);
        }
        if in_mirror {
            // The agent's git compares with the copy, and the flag keeps the user's from comparing with the real file.
            let memory = self.believed(path).filter(|it| is_blob(it)).and_then(|_| of_file().ok());
            return memory.map_or(unmarked, |memory| memory.with(Some(Flag::AssumeUnchanged)));
        }
        if phase != Phase::End && self.believed(path).is_some_and(|it| !is_blob(&it)) {
            // It has a change that the agent's git must still see.
            return unmarked;
        }
        match of_file() {
            Err(error) if error.kind() == ErrorKind::NotFound => unmarked.with(Some(Flag::SkipWorktree)),
            // git compares the mode by itself.
            Ok(memory) if stat(path).is_ok_and(|found| is_executable(&found) != entry.is_executable) => {
                memory.with(Some(Flag::SkipWorktree))
            }
            memory => memory.unwrap_or(unmarked),
        }
    }
}

impl Flagged {
    fn open(project: &Project) -> Result<Self> {
        let directory = Options::state_directory()?.join("versions");
        let key = project.git_directories.last().or(project.main.as_ref()).cloned().unwrap_or_default();
        make_private_directory(&directory)?;
        let name = format!("{}.flagged", short_hash(&key)).into();
        let mut flagged = Self { directory: directory.canonicalize()?, name, paths: BTreeSet::new() };
        flagged.change(|_| {})?;
        Ok(flagged)
    }

    /// Reads them again first, since another run may have added some.
    fn change(&mut self, change: impl FnOnce(&mut BTreeSet<PathBuf>)) -> io::Result<()> {
        let bytes = std::fs::read(self.directory.join(&self.name)).unwrap_or_default();
        let stored: Vec<OsString> = postcard::from_bytes(&bytes).unwrap_or_default();
        self.paths = stored.iter().map(PathBuf::from).collect();
        change(&mut self.paths);
        let kept: Vec<_> = self.paths.iter().take(MAX_PATHS).map(|path| path.as_os_str()).collect();
        if kept == stored {
            return Ok(());
        }
        Dir::open(&self.directory)?.write(&self.name, &postcard::to_stdvec(&kept).map_err(io::Error::other)?)
    }
}

/// Those of the project's repository that have any of these paths outside git's own files.
fn work_trees_of(project: &Project, paths: &[PathBuf]) -> BTreeSet<PathBuf> {
    let has =
        |top: &Path, path: &Path| path.strip_prefix(top).is_ok_and(|rest| rest.iter().all(|it| it != ".git"));
    let tops = project.work_trees.iter().take(MAX_WORK_TREES);
    tops.filter(|top| paths.iter().any(|path| has(top, path))).cloned().collect()
}

/// What the index must remember for git to take this file as unchanged. The file is made older than the index for that.
fn remember(memory: Memory, (directory, name): (Dir, &OsStr), index: &Index) -> io::Result<Memory> {
    let file = directory.open_file(name)?;
    if Stamp::of(&rustix::fs::fstat(&file)?).written.0 >= index.written_at() {
        set_written_at(&file, index.written_at().saturating_sub(1))?;
    }
    Ok(memory.of_file(&rustix::fs::fstat(&file)?))
}

fn remove_placeholder(path: &Path) -> io::Result<()> {
    let (directory, name) = Dir::holding(path)?;
    if directory.read(name, PLACEHOLDER.len() as u64)? == PLACEHOLDER {
        directory.remove(name)
    } else {
        Ok(())
    }
}

fn is_busy(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::ResourceBusy)
}
