//! Keeping git from taking a held version for a change.
//!
//! A version is held when git's index has it and the disk does not, because it is not the user's. Left at that, the next
//! `commit -a` would revert it, and the next `stash` would put it in place.
//!
//! During a run the agent's git must be able to move on from it. So the index is given the times and size of the file
//! that is on disk, and git takes that for the held version. Between runs the entry is marked skip-worktree and fits no
//! file. git then commits no change to the file, and stops with an error where it would have to overwrite it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;

use super::filter::{BELIEVED, below, is_blank};
use super::mirror::{self, Content};
use super::unreviewed::{MAX_PATHS, Unreviewed};
use super::versions::Tracked;
use super::work_tree::{Held, WorkTree, is_executable, remember, remove_placeholder, set_writable, stat};
use super::{Baseline, Findings, Scope};
use crate::base::dir::{Dir, Stamp};
use crate::sandbox::git::config::MAX_CONFIG;
use crate::sandbox::git::history::{blob_ids, is_exactly};
use crate::sandbox::git::index::{Entry, Flag, Index, Memory};
use crate::sandbox::git::{Git, exclude};
use crate::sandbox::names::{before_it_was_set_aside, is_one_of};
use crate::sandbox::project::Project;

/// An index is changed once git has left it alone for this long, so that git seldom finds it locked.
const QUIET_FOR: Duration = Duration::from_millis(200);
/// At the end, for a git of the user's that has the lock.
const LAST_TRIES: usize = 5;
const MAX_WORK_TREES: usize = 50;
/// Aborting these compares files with the index by their times alone.
const MERGES: [&str; 3] = ["MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD"];
/// git may have the index in memory, and would not notice that it has changed.
const SEQUENCES: [&str; 3] = ["rebase-merge", "rebase-apply", "sequencer"];
/// git's own bookkeeping. Nobody can tell from its lines what it would run, so it is not offered for review.
const NOT_FOR_REVIEW: [&str; 3] = [".git", "commondir", "git-rebase-todo"];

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
    unreviewed: Unreviewed,
    /// For each work tree, the stamps of what decides its marks, as of when those were last right.
    marked_at: HashMap<PathBuf, Vec<Option<Stamp>>>,
}

/// What earlier runs have left held at and below `protected`, with the version that git expects.
pub fn find_earlier(
    (project, git): (&Project, &Git),
    protected: &[PathBuf],
    tracked: &Tracked,
) -> Result<BTreeMap<PathBuf, Content>> {
    let (unreviewed, mut held) = (Unreviewed::open(project)?, BTreeMap::new());
    for tree in work_trees_of(project, protected).iter().filter_map(|top| WorkTree::open(top, (project, git)))
    {
        let Ok(index) = tree.index(protected) else { continue };
        let is_marked = |entry: &&Entry| unreviewed.has_marked(&tree.top.join(&entry.path), entry);
        let (marked, mut others): (Vec<_>, Vec<_>) = index.entries().iter().partition(is_marked);
        // A run that was killed may have left some that it had not marked yet.
        others.retain(|entry| tracked.may_be_unfinished && entry.memory.flag.is_none());
        let mut found = tree.not_on_disk(others.into_iter(), &tracked.versions);
        found.retain(|_, it| it.may_overwrite);
        found.extend(marked.iter().filter_map(|entry| tree.turned_on(entry)));
        found.extend(tree.not_on_disk(marked.into_iter(), &tracked.versions));
        held.extend(found.into_iter().map(|(path, it)| (path, it.content)));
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
            unreviewed: Unreviewed::open(&project)?,
            scratch: scratch.child(".".as_ref())?,
            earlier: tracked.held.keys().cloned().collect(),
            kept_off: BTreeSet::new(),
            edited: edited.map(|(path, content)| (path.clone(), content.clone())).collect(),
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
        let (mut last_seen, mut saved) = (HashMap::new(), 0);
        loop {
            match set_aside.recv_timeout(QUIET_FOR) {
                Ok(path) => self.note(path),
                Err(RecvTimeoutError::Disconnected) => return self,
                Err(RecvTimeoutError::Timeout) => {
                    self.note_the_filters();
                    // Now, in case the run is killed.
                    if std::mem::replace(&mut saved, self.kept_off.len()) < self.kept_off.len() {
                        self.save_set_aside(self.kept_off.clone());
                    }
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

    /// Marks the indexes for the user's git, and leaves beside its file each version that only the agent's git had.
    pub(super) fn finish(&mut self, findings: &mut Findings) {
        self.note_the_filters();
        // The filter is not told when git removes a file.
        let mut present = &self.kept_off | &self.earlier;
        present.retain(|path| stat(path).is_ok());
        for path in &present {
            if self.in_filter(path).is_some() || self.earlier.contains(path) {
                remove_placeholder(path).ok();
            }
        }
        self.restore_edits();
        for tree in self.work_trees() {
            let has_any = self.unreviewed.held().next().is_some()
                || !self.earlier.is_empty()
                || !self.kept_off.is_empty();
            let is_as_marked = self.marked_at.get(&tree.top) == Some(&self.stamps(&tree));
            if is_as_marked && !has_any && !tree.has_any(&MERGES) {
                continue;
            }
            let mut marked = self.mark(&tree, Phase::End);
            for _ in 0..LAST_TRIES {
                if marked.as_ref().is_err_and(is_busy) {
                    std::thread::sleep(QUIET_FOR);
                    marked = self.mark(&tree, Phase::End);
                }
            }
            if let Some(error) = marked.err().filter(|error| has_any && error.kind() != ErrorKind::NotFound) {
                tracing::warn!(
                    "cannot update the index of {}: {error}. git may show a file that was set aside as a change of yours",
                    tree.top.display()
                );
            }
        }
        for path in present {
            let Some(bytes) = self.in_filter(&path).filter(|it| !self.is_staged(&path, it)) else { continue };
            let content = Content::File(bytes, stat(&path).is_ok_and(|found| is_executable(&found)));
            findings.set_aside.extend(mirror::put_beside(&path, &content, &self.project).ok());
        }
        let original = |path: &PathBuf| Some(path.with_file_name(before_it_was_set_aside(path.file_name()?)));
        self.save_set_aside(findings.set_aside.iter().filter_map(original).collect());
    }

    fn save_set_aside(&mut self, mut paths: BTreeSet<PathBuf>) {
        paths.retain(|path| path.file_name().is_some_and(|name| !is_one_of(name, &NOT_FOR_REVIEW)));
        if !paths.is_empty()
            && let Err(error) =
                self.unreviewed.change(|lists| lists.set_aside.extend(paths.into_iter().map(Into::into)))
        {
            tracing::warn!("cannot note which files are set aside: {error}");
        }
    }

    /// A stash takes the user's edit off the disk. If it comes back merged with a version that is held, the disk would be
    /// left without it.
    fn restore_edits(&self) {
        for (path, content) in &self.edited {
            if self.in_filter(path).is_none() {
                continue;
            }
            let restoring = Dir::holding(path)
                .and_then(|(directory, name)| mirror::put(&directory, name.as_ref(), Some(content)));
            if let Err(error) = restoring {
                tracing::warn!("cannot put your edit of {} back: {error}", path.display());
            }
        }
    }

    /// None if the index that could have this file cannot be read.
    pub(super) fn is_tracked(&self, path: &Path) -> Option<bool> {
        Some(!self.index_of(path)?.entries().is_empty())
    }

    fn is_staged(&self, path: &Path, content: &[u8]) -> bool {
        let has = |entry: &Entry| !entry.has_conflict && blob_ids(content).contains(&entry.id);
        self.index_of(path).is_some_and(|index| index.entries().iter().any(has))
    }

    fn index_of(&self, path: &Path) -> Option<Index> {
        WorkTree::open(exclude::top_of(path)?, (&self.project, &self.git))?.index(&[path.to_owned()]).ok()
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
        protected.chain(self.noted().map(Path::to_owned)).collect()
    }

    fn noted(&self) -> impl Iterator<Item = &Path> {
        self.kept_off.iter().map(PathBuf::as_path).chain(self.unreviewed.held())
    }

    fn work_trees(&self) -> Vec<WorkTree> {
        let protected: Vec<_> = self.scope.protected.iter().map(PathBuf::from).collect();
        let mut tops = work_trees_of(&self.project, &protected);
        tops.extend(self.noted().filter_map(exclude::top_of).map(Path::to_owned));
        let trees = tops
            .iter()
            .take(MAX_WORK_TREES)
            .filter_map(|top| WorkTree::open(top, (&self.project, &self.git)));
        trees.filter(|tree| self.scope.is_writable(&tree.git_path)).collect()
    }

    fn stamps(&self, tree: &WorkTree) -> Vec<Option<Stamp>> {
        let own = self.noted().filter(|path| path.starts_with(&tree.top));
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

    /// Brings the marks in one index up to date.
    fn mark(&mut self, tree: &WorkTree, phase: Phase) -> io::Result<()> {
        let index = tree.index(&self.paths())?;
        let is_marked = |entry: &Entry| self.unreviewed.has_marked(&tree.top.join(&entry.path), entry);
        let is_ours =
            |entry: &&Entry| !entry.has_conflict && (entry.memory.flag.is_none() || is_marked(entry));
        let entries: Vec<_> = index.entries().iter().filter(is_ours).collect();
        let held = self.held_among(tree, &entries);
        let is_merging = phase != Phase::Running && tree.has_any(&MERGES);
        let is_sparse = phase == Phase::End && !held.is_empty() && self.git.is_sparse(&tree.top);
        let mut changes = Vec::new();
        for entry in entries {
            let path = tree.top.join(&entry.path);
            if is_marked(entry) {
                set_writable(&path, true).ok();
            }
            let memory = match held.get(&path) {
                Some(_) if phase == Phase::End => {
                    tree.lock(entry).ok();
                    // In a sparse checkout, git takes skip-worktree off each file that is on disk.
                    entry.memory.held(if is_sparse { Flag::AssumeUnchanged } else { Flag::SkipWorktree })
                }
                Some(held) => self.while_held((&path, entry), held, &index),
                None => self.unmarked((&path, entry), &index, is_merging, phase),
            };
            changes.extend((memory != entry.memory).then_some((entry, memory)));
        }
        // A mark is noted before it is set, and forgotten after it is cleared.
        if !held.is_empty() {
            self.unreviewed.change(|lists| lists.held.extend(held.keys().map(Into::into)))?;
        }
        if !changes.is_empty() {
            index.write(&tree.git_directory, &changes)?;
        }
        let is_cleared = |path: &Path| !held.contains_key(path) && exclude::top_of(path) == Some(&tree.top);
        if self.unreviewed.held().any(is_cleared) {
            self.unreviewed.change(|lists| lists.held.retain(|path| !is_cleared(path.as_ref())))?;
        }
        Ok(())
    }

    fn held_among(&self, tree: &WorkTree, entries: &[&Entry]) -> HashMap<PathBuf, Held> {
        let was_held = |path: &Path, entry: &Entry| {
            self.earlier.contains(path) || self.unreviewed.has_marked(path, entry)
        };
        let (mut candidates, mut certain) = (Vec::new(), BTreeSet::new());
        for &entry in entries {
            let path = tree.top.join(&entry.path);
            if self.may_be_held(&path, entry, was_held(&path, entry)) {
                candidates.push(entry);
            }
            if was_held(&path, entry) || self.kept_off.contains(&path) {
                certain.insert(path);
            }
        }
        let mut held = tree.not_on_disk(candidates.into_iter(), &self.scope.versions);
        // Otherwise it is more likely that the user has committed one edit and begun another.
        held.retain(|path, it| {
            it.may_overwrite || certain.contains(path) || self.is_only_in_mirror(path, it)
        });
        let runs_in_mirror = |path: &Path| {
            let found = self.holding(path, true).and_then(|(directory, name)| directory.stat(name));
            self.scope.is_mirrored(path) && found.is_ok_and(|it| is_executable(&it))
        };
        let turned_on = entries.iter().filter_map(|entry| tree.turned_on(entry));
        held.extend(turned_on.filter(|(path, _)| certain.contains(path) || runs_in_mirror(path)));
        held
    }

    fn is_only_in_mirror(&self, path: &Path, held: &Held) -> bool {
        self.scope.is_mirrored(path) && self.believed(path).is_some_and(|it| it == held.content.bytes())
    }

    /// False where the disk may differ from the index because somebody meant it to.
    fn may_be_held(&self, path: &Path, entry: &Entry, was_held: bool) -> bool {
        if self.scope.at_head(path) == Some(&entry.id) && !was_held {
            return false;
        }
        match self.believed(path) {
            Some(_) if self.scope.is_mirrored(path) => true,
            Some(content) => !self.scope.versions.has(path, &content),
            None => was_held || self.kept_off.contains(path) || stat(path).is_ok(),
        }
    }

    fn unmarked(
        &self,
        (path, entry): (&Path, &Entry),
        index: &Index,
        is_merging: bool,
        phase: Phase,
    ) -> Memory {
        let (unmarked, in_mirror) =
            (entry.memory.with(None), phase != Phase::End && self.scope.is_mirrored(path));
        // git takes another size for a change without reading the file.
        let refreshed = |(directory, name): (Dir, &OsStr)| {
            let is_due =
                is_merging || (phase == Phase::Start && !entry.memory.has_size_of(&directory.stat(name)?));
            match is_due && is_exactly(&directory.read(name, MAX_CONFIG)?, &entry.id) {
                true => remember(unmarked, (directory, name), index),
                false => Ok(unmarked),
            }
        };
        self.holding(path, in_mirror).and_then(refreshed).unwrap_or(unmarked)
    }

    /// The mark for as long as the run goes on.
    fn while_held(&self, (path, entry): (&Path, &Entry), held: &Held, index: &Index) -> Memory {
        let (unmarked, in_mirror) = (entry.memory.with(None), self.scope.is_mirrored(path));
        if self.believed(path).map_or(in_mirror, |it| !blob_ids(&it).contains(&entry.id)) {
            // It has a change that the agent's git must still see.
            return unmarked;
        }
        if !held.may_overwrite {
            return entry.memory.held(Flag::SkipWorktree);
        }
        match self.holding(path, in_mirror).and_then(|file| remember(unmarked, file, index)) {
            // The agent's git compares with the copy, and the flag keeps the user's from comparing with the real file.
            Ok(memory) if in_mirror => memory.with(Some(Flag::AssumeUnchanged)),
            // git compares the mode by itself.
            Ok(memory) if stat(path).is_ok_and(|found| is_executable(&found) != entry.is_executable) => {
                memory.with(Some(Flag::SkipWorktree))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => unmarked.with(Some(Flag::SkipWorktree)),
            memory => memory.unwrap_or(unmarked),
        }
    }
}

/// Those of the project's repository that have any of these paths outside git's own files.
fn work_trees_of(project: &Project, paths: &[PathBuf]) -> BTreeSet<PathBuf> {
    let has =
        |top: &Path, path: &Path| path.strip_prefix(top).is_ok_and(|rest| rest.iter().all(|it| it != ".git"));
    let tops = project.work_trees.iter().take(MAX_WORK_TREES);
    tops.filter(|top| paths.iter().any(|path| has(top, path))).cloned().collect()
}

fn is_busy(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::AlreadyExists | ErrorKind::ResourceBusy)
}
