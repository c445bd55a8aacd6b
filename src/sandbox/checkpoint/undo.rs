//! Deciding what an undo takes back. It loses no work: what changed after the run stays, and the undo has a
//! checkpoint of its own.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::record::{Record, Root};
use super::restore::{Restore, restore};
use super::snapshots::{Snapshot, Snapshots};
use super::tree::{self, Change, Node, is_same};
use super::{Checkpoints, Pair, is_gits_scratch, repository_of};
use crate::base::clock::Timestamp;
use crate::base::crypto::new_id;

pub const ID_KIND: &str = "undo";

const CHANGED_LATER: &str = "it changed after the run";
const GIT_MOVED_ON: &str = "git has been used since the run, so its commits and branches stay";
const NOT_THE_AGENTS: &str = "the agent could not write to it; name it to take it back all the same";
const ANOTHER_RUNS: &str = "another run worked there at the same time; name it to take it back all the same";
const NOT_SAVED: &str = "it is not in the checkpoint";
const CANNOT_SAVE: &str = "it is bulk, which the undo could not bring back";
const NOT_EMPTY: &str = "it holds files that stay";

/// An undo that has changed nothing yet.
pub struct Undo {
    store: Snapshots,
    record: Record,
    /// Each with its root as it is now.
    roots: Vec<(Pair, Snapshot)>,
    only: Vec<PathBuf>,
    rivals: Vec<Record>,
    _lock: Option<fs::File>,
}

#[derive(Default)]
pub struct Outcome {
    pub restored: Vec<PathBuf>,
    pub removed: Vec<PathBuf>,
    /// The `.git` directories that go back.
    pub repositories: BTreeSet<PathBuf>,
    pub skipped: BTreeSet<(PathBuf, &'static str)>,
    pub failed: Vec<(PathBuf, std::io::Error)>,
    /// Whether anything is to be done, if only to a directory.
    pub has_work: bool,
}

impl Undo {
    /// `only` has absolute paths, or is empty for the whole project.
    pub fn prepare(checkpoints: &Checkpoints, id: &str, only: Vec<PathBuf>) -> Result<Self> {
        let lock = Record::read(&checkpoints.0, id)?.map(|_| Record::lock(&checkpoints.0, id)).transpose()?;
        let (store, record, pairs) = checkpoints.load(id)?;
        for path in &only {
            let is_changed = |pair: &Pair| pair.changes().iter().any(|it| pair.path_of(it).starts_with(path));
            ensure!(pairs.iter().any(is_changed), "{id} did not change {}", path.display());
        }
        let with_present = |pair: Pair| {
            let now = store.next(&pair.root, &record.excluded(), &pair.after)?;
            Ok((pair, now))
        };
        let roots = pairs.into_iter().map(with_present).collect::<Result<_>>()?;
        Ok(Self { rivals: record.rivals(&checkpoints.0), store, record, roots, only, _lock: lock })
    }

    pub fn project(&self) -> Option<&Path> {
        self.record.project.as_deref().map(Path::new)
    }

    pub fn preview(&self) -> Outcome {
        let mut outcome = Outcome::default();
        let steps: Vec<_> =
            self.roots.iter().flat_map(|(pair, now)| self.plan(pair, now, &mut outcome)).collect();
        steps.iter().for_each(|step| outcome.note(step));
        outcome
    }

    /// Also returns the id under which this undo can be undone.
    pub fn apply(self) -> Result<(Outcome, String)> {
        let root = |(pair, now): &(Pair, Snapshot)| Root {
            path: pair.root.clone().into(),
            before: now.id.clone(),
            after: None,
        };
        let mut own = Record {
            id: new_id(ID_KIND),
            started: Timestamp::now(),
            ended: None,
            project: self.record.project.clone(),
            roots: self.roots.iter().map(root).collect(),
            excluded: self.record.excluded.clone(),
            writable: Vec::new(),
            changed_bulk: Vec::new(),
        };
        // First, so that an undo that is interrupted can be undone too.
        own.write(&self.store.directory)?;
        let mut outcome = Outcome::default();
        for ((pair, now), root) in self.roots.iter().zip(&mut own.roots) {
            let steps = self.plan(pair, now, &mut outcome);
            for (step, done) in steps.iter().zip(restore(&self.store.objects, &steps)) {
                match done {
                    Ok(true) => outcome.note(step),
                    Ok(false) if step.present.is_some_and(Node::is_directory) => {
                        outcome.skipped.insert((step.path.clone(), NOT_EMPTY));
                    }
                    Ok(false) => drop(outcome.skipped.insert((step.path.clone(), CHANGED_LATER))),
                    Err(error) => outcome.failed.push((step.path.clone(), error)),
                }
            }
            root.after = Some(self.store.next(&pair.root, &self.record.excluded(), now)?.id);
        }
        own.ended = Some(Timestamp::now());
        own.write(&self.store.directory)?;
        Ok((outcome, own.id))
    }

    fn plan<'a>(&self, pair: &'a Pair, now: &'a Snapshot, outcome: &mut Outcome) -> Vec<Restore<'a>> {
        let moved_on = repositories_in_use(pair, now);
        let mut steps = Vec::new();
        for change in pair.changes() {
            let (path, Change { old, new, .. }) = (pair.path_of(&change), &change);
            let present = now.tree.as_ref().and_then(|tree| tree.at(&change.path));
            if !self.is_chosen(&path, &change) || is_same(present, *old) {
                continue;
            }
            let repository = repository_of(&path);
            let obstacle = match repository {
                // A lost object can always come back, but one more or less of anything else breaks history.
                Some(git) if moved_on.contains(git) => {
                    let is_lost_object = present.is_none() && path.starts_with(git.join("objects"));
                    (!is_lost_object).then_some((git, GIT_MOVED_ON))
                }
                Some(git) if !self.rivals.is_empty() && self.only.is_empty() && present.is_some() => {
                    Some((git, ANOTHER_RUNS))
                }
                Some(git) if is_gits_scratch(&path, git) => None,
                None if self.only.is_empty() && self.is_a_rivals(&path) => Some((&*path, ANOTHER_RUNS)),
                _ if !is_same(present, *new) => Some((&*path, CHANGED_LATER)),
                _ if !self.record.agent_could_write(&path) && !self.only.contains(&path) => {
                    Some((&*path, NOT_THE_AGENTS))
                }
                _ if old.is_some_and(|old| !old.is_saved()) => Some((&*path, NOT_SAVED)),
                _ if present.is_some_and(|it| !it.is_saved() && *it != Node::Special) => {
                    Some((&*path, CANNOT_SAVE))
                }
                _ => None,
            };
            match obstacle {
                Some((path, why)) => drop(outcome.skipped.insert((path.to_owned(), why))),
                None => steps.push(Restore { path, present, wanted: *old }),
            }
        }
        outcome.has_work |= !steps.is_empty();
        steps
    }

    /// Agents that work side by side, each in a worktree, can all write to every one.
    fn is_a_rivals(&self, path: &Path) -> bool {
        let depth = |run: &Record| run.project.as_ref().filter(|it| path.starts_with(it)).map(|it| it.len());
        self.rivals.iter().any(|rival| depth(rival) > depth(&self.record))
    }

    /// Those that worked in this very project at the same time. Their changes cannot be told from this run's.
    pub fn simultaneous_runs(&self) -> impl Iterator<Item = &str> {
        self.rivals.iter().filter(|rival| rival.project == self.record.project).map(|rival| &*rival.id)
    }

    /// A directory that the run removed is chosen along with anything in it.
    fn is_chosen(&self, path: &Path, change: &Change<'_>) -> bool {
        let was_removed =
            change.old.is_some_and(Node::is_directory) && !change.new.is_some_and(Node::is_directory);
        self.only.is_empty()
            || self.only.iter().any(|only| path.starts_with(only) || (was_removed && only.starts_with(path)))
    }
}

impl Outcome {
    fn note(&mut self, step: &Restore<'_>) {
        let is_file = |node: Option<&Node>| node.is_some_and(|node| !node.is_directory());
        if let Some(repository) = repository_of(&step.path) {
            if self.removed.last().is_none_or(|removed| removed != repository) {
                self.repositories.insert(repository.to_owned());
            }
        } else if step.path.ends_with(".git") && step.wanted.is_none() {
            self.removed.push(step.path.clone());
        } else if is_file(step.wanted) {
            self.restored.push(step.path.clone());
        } else if is_file(step.present) {
            self.removed.push(step.path.clone());
        }
    }
}

/// The `.git` directories in which something has happened since the run.
fn repositories_in_use(pair: &Pair, now: &Snapshot) -> BTreeSet<PathBuf> {
    let in_use = |change: &Change<'_>| {
        let path = pair.path_of(change);
        repository_of(&path).filter(|git| !is_gits_scratch(&path, git)).map(Path::to_owned)
    };
    tree::changes(pair.after.tree.as_ref(), now.tree.as_ref()).iter().filter_map(in_use).collect()
}
