//! Checkpoints: the project as it was before a run and after it, so that the run can be shown and undone.

pub mod diff;
mod objects;
mod prune;
mod record;
mod restore;
mod scan;
mod snapshots;
#[cfg(test)]
mod tests;
mod tree;
pub mod undo;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::FileType;

pub use self::prune::KEPT_FOR_DAYS;
use self::record::{Record, Root};
use self::snapshots::{Snapshot, Snapshots};
use self::tree::{Change, Node};
use super::parallel::in_parallel;
use super::project::Project;
use super::survey::KnownNames;
use crate::audit::files::{FileChange, MAX_FILES};
use crate::base::clock::Timestamp;
use crate::base::dir::Dir;

/// The checkpoints of all projects, in the state directory.
#[derive(Clone)]
pub struct Checkpoints(PathBuf);

/// The project before a run that has no id yet.
pub struct Checkpoint {
    /// Kept open, so that nothing is pruned before a record names it.
    store: Snapshots,
    record: Record,
    before: Vec<Snapshot>,
    /// The roots that have no checkpoint, with the reason.
    pub missing: Vec<(PathBuf, anyhow::Error)>,
}

/// The checkpoint of a run that goes on.
pub struct Active {
    checkpoints: Checkpoints,
    record: Record,
    before: Vec<Snapshot>,
    added: u64,
    _lock: fs::File,
}

/// What a run did to its project.
#[derive(Debug, Default, PartialEq)]
pub struct Tally {
    pub changed: u64,
    pub added: u64,
    pub deleted: u64,
    /// The first of the files that were changed, added, deleted or lost.
    pub files: Vec<(PathBuf, FileChange)>,
    /// Commits, branches, the stash and the like.
    pub touched_git: bool,
    /// Deleted or replaced, and not in the checkpoint.
    pub lost: Vec<PathBuf>,
    /// Bulk that was added or written to. No diff shows that, and no undo takes it back.
    pub changed_bulk: Vec<PathBuf>,
}

/// One root, before and after a run.
struct Pair {
    root: PathBuf,
    before: Snapshot,
    after: Snapshot,
}

impl Checkpoints {
    pub fn within(state: &Path) -> Self {
        Self(state.join("checkpoints"))
    }

    pub fn take(&self, project: &Project) -> Result<Checkpoint> {
        let store = Snapshots::open(&self.0).with_context(|| format!("cannot use {}", self.0.display()))?;
        let (mut roots, mut before, mut missing) = (Vec::new(), Vec::new(), Vec::new());
        for root in &project.roots {
            match store.first(root, &project.excluded) {
                Ok(snapshot) => {
                    roots.push(Root { path: root.into(), before: snapshot.id.clone(), after: None });
                    before.push(snapshot);
                }
                Err(why) => missing.push((root.clone(), why)),
            }
        }
        let record = Record {
            id: String::new(),
            started: Timestamp::now(),
            ended: None,
            project: project.main.clone().map(Into::into),
            roots,
            excluded: project.excluded.iter().map(Into::into).collect(),
            writable: Vec::new(),
            changed_bulk: Vec::new(),
        };
        Ok(Checkpoint { store, record, before, missing })
    }

    /// The newest run of the nearest project that holds this directory.
    pub fn last_in(&self, directory: &Path) -> Option<String> {
        let runs = self.runs();
        let of = |project: &Path| runs.iter().find(|run| run.project.as_deref() == Some(project.as_os_str()));
        directory.ancestors().find_map(of).map(|run| run.id.clone())
    }

    pub fn last(&self) -> Option<String> {
        self.runs().into_iter().next().map(|run| run.id)
    }

    fn runs(&self) -> Vec<Record> {
        Record::all(&self.0).into_iter().filter(|record| !record.id.starts_with(undo::ID_KIND)).collect()
    }

    /// Where a run has no last snapshot, the project as it is now stands in for that.
    fn load(&self, id: &str) -> Result<(Snapshots, Record, Vec<Pair>)> {
        let store = Snapshots::open(&self.0)?;
        let record = Record::read(&self.0, id)?.with_context(|| {
            format!(
                "there is no checkpoint of {id:?}. `tollgate run` takes one on the machine where it is started, \
                 and keeps it for up to {KEPT_FOR_DAYS} days"
            )
        })?;
        ensure!(
            !record.roots.is_empty(),
            "{id} has no checkpoint: it had no project, or one that was too large"
        );
        if record.roots.iter().any(|root| root.after.is_none()) {
            tracing::warn!(
                "{id} is still running or was killed, so all that has changed since its start counts"
            );
        }
        let pair = |Root { path, before, after }: &Root| {
            let (root, before) = (PathBuf::from(path), store.load(before)?);
            let after = match after {
                Some(after) => store.load(after)?,
                None => store.next(&root, &record.excluded(), &before)?,
            };
            Ok(Pair { root, before, after })
        };
        let pairs = record.roots.iter().map(pair).collect::<Result<_>>()?;
        Ok((store, record, pairs))
    }
}

impl Checkpoint {
    pub fn is_whole(&self) -> bool {
        self.missing.is_empty() && !self.before.is_empty()
    }

    /// What a directory held, so that the survey need not list it again. None if that is not known in full.
    pub(super) fn names_in(&self, directory: &Path) -> Option<KnownNames<'_>> {
        let mut roots = self.record.roots.iter().zip(&self.before);
        let found = roots.find_map(|(root, snapshot)| {
            snapshot
                .tree
                .as_ref()?
                .at(directory.strip_prefix(&root.path).ok()?)
                .filter(|it| it.is_directory())
        });
        let Node::Directory { stamp, entries, .. } = found? else { return None };
        let kind = |node: &Node| match node {
            Node::Directory { .. } => Some(FileType::Directory),
            Node::Link(_) => Some(FileType::Symlink),
            Node::File(_) => Some(FileType::RegularFile),
            Node::Special | Node::LeftOut => None,
        };
        let names = entries.iter().map(|(name, node)| Some((name.as_os_str(), kind(node)?)));
        Some(((*stamp)?, names.collect::<Option<_>>()?))
    }

    /// `writable` has the paths in the project that are mounted apart, with whether the agent can write there.
    pub fn assign(self, run: &str, writable: Vec<(PathBuf, bool)>) -> Result<Active> {
        let Self { store, mut record, before, .. } = self;
        record.id = run.to_owned();
        record.writable = writable.into_iter().map(|(path, is)| (path.into(), is)).collect();
        let lock = Record::lock(&store.directory, run)?;
        record.write(&store.directory)?;
        let checkpoints = Checkpoints(store.directory.clone());
        Ok(Active { checkpoints, record, before, added: store.added(), _lock: lock })
    }
}

impl Active {
    /// Where the files that the run leaves outside its project are kept, for as long as its checkpoint.
    pub fn kept_files(&self) -> PathBuf {
        Record::directory(&self.checkpoints.0, &self.record.id).join("files")
    }

    /// `kept` is the size of the files that were put beside the record.
    pub fn finish(mut self, kept: u64) -> Result<Tally> {
        let (checkpoints, excluded) = (&self.checkpoints.0, self.record.excluded());
        let (store, mut tally) = (Snapshots::open(checkpoints)?, Tally::default());
        for (root, before) in self.record.roots.iter_mut().zip(self.before) {
            let after = store.next(root.path.as_ref(), &excluded, &before)?;
            root.after = Some(after.id.clone());
            let pair = Pair { root: root.path.clone().into(), before, after };
            pair.changes().iter().for_each(|change| tally.count(&pair, change));
            let mut bulk = Vec::new();
            pair.after.tree.iter().for_each(|tree| tree.left_out(&mut pair.root.clone(), &mut bulk));
            let has_changed = |path: &PathBuf| {
                Dir::holding(path).is_ok_and(|(parent, name)| {
                    scan::has_changed_since(&parent, name, self.record.started, 0)
                })
            };
            bulk.retain(|path| !excluded.contains(path));
            tally
                .changed_bulk
                .extend(in_parallel(|| bulk.into_iter().filter(has_changed).collect::<Vec<_>>())?);
        }
        self.record.changed_bulk = tally.changed_bulk.iter().map(Into::into).collect();
        self.record.ended = Some(Timestamp::now());
        self.record.write(checkpoints)?;
        let added = self.added + store.added() + kept;
        drop(store);
        if let Err(error) = prune::after_adding(checkpoints, added) {
            tracing::warn!("cannot remove old checkpoints: {error:#}");
        }
        Ok(tally)
    }
}

impl Tally {
    fn count(&mut self, pair: &Pair, change: &Change<'_>) {
        let path = pair.path_of(change);
        if let Some(repository) = repository_of(&path) {
            self.touched_git |= !is_gits_scratch(&path, repository);
        } else if change.old.is_some_and(|old| !old.is_saved() && *old != Node::Special) {
            self.list(
                path.clone(),
                if change.new.is_some() { FileChange::Changed } else { FileChange::Deleted },
            );
            self.lost.push(path);
        } else if change.is_of_a_file() {
            let is_file = |node: Option<&Node>| node.is_some_and(|node| !node.is_directory());
            let (number, how) = match (is_file(change.old), is_file(change.new)) {
                (true, true) => (&mut self.changed, FileChange::Changed),
                (true, false) => (&mut self.deleted, FileChange::Deleted),
                (false, _) => (&mut self.added, FileChange::Added),
            };
            *number += 1;
            self.list(path, how);
        }
    }

    fn list(&mut self, path: PathBuf, how: FileChange) {
        if self.files.len() < MAX_FILES {
            self.files.push((path, how));
        }
    }
}

impl Pair {
    fn changes(&self) -> Vec<Change<'_>> {
        if self.before.id == self.after.id {
            return Vec::new();
        }
        tree::changes(self.before.tree.as_ref(), self.after.tree.as_ref())
    }

    fn path_of(&self, change: &Change<'_>) -> PathBuf {
        self.root.components().chain(change.path.components()).collect()
    }
}

/// The `.git` directory that a path is inside of.
fn repository_of(path: &Path) -> Option<&Path> {
    path.ancestors().skip(1).filter(|above| above.ends_with(".git")).last()
}

/// Files that git rewrites when it is only asked something, as by `git status`.
fn is_gits_scratch(path: &Path, repository: &Path) -> bool {
    let name = path.file_name().unwrap_or_default();
    !path.starts_with(repository.join("refs")) && (name == "index" || name == "FETCH_HEAD")
}
