//! Telling the user's versions of the files that run outside from those that a run brought.
//!
//! An agent can write to `.git`, so what is in it proves nothing. A version is the user's if it was on disk at the start
//! of a run, or in a commit that appeared while no run was going on. A blob that a run has committed, staged or fetched
//! never counts by a later commit, since the user may have amended, merged or cloned it unread.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::versions::{Tracked, Versions};
use crate::base::clock::Timestamp;
use crate::base::dir::{self, Dir, Stamp};
use crate::sandbox::git::config::MAX_CONFIG;
use crate::sandbox::git::history::{Branch, Change, ObjectId, blob_ids, literally};
use crate::sandbox::git::{Git, exclude};
use crate::sandbox::names;
use crate::sandbox::project::Project;
use crate::sandbox::view::layout::short_hash;

/// Of those that are new at the start of a run, and of those that are new at its end.
const MAX_COMMITS: usize = 500;
const MAX_BRANCHES: usize = 200;
const MAX_WORK_TREES: usize = 20;
/// The blobs that runs have brought, in any repository, the oldest first.
const FROM_RUNS: &str = "from-runs";
const MAX_FROM_RUNS: usize = 50_000;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    versions: Versions,
    /// The tips that the last run left. No commit that leads to one is news.
    known: BTreeSet<ObjectId>,
}

/// The record of one repository, in the state directory, for the length of a run.
pub struct VersionLog {
    git: Git,
    top: PathBuf,
    work_trees: Vec<PathBuf>,
    directory: PathBuf,
    name: String,
    /// Each run holds a shared lock on it. It is empty once all runs have noted what they left.
    running: File,
    started: Timestamp,
    tips_at_start: BTreeSet<ObjectId>,
    protected: Vec<OsString>,
}

impl VersionLog {
    /// None if the project is no repository.
    pub fn open(project: &Project, git: &Git) -> Result<Option<Self>> {
        let Some((top, shared)) = project.main.clone().zip(project.git_directories.last()) else {
            return Ok(None);
        };
        let (directory, name) = (super::unreviewed::directory()?, short_hash(shared));
        Ok(Some(Self {
            git: git.clone(),
            top,
            work_trees: project.work_trees.clone(),
            running: File::options()
                .create(true)
                .append(true)
                .open(directory.join(format!("{name}.running")))?,
            directory,
            name,
            started: Timestamp::now(),
            tips_at_start: BTreeSet::new(),
            protected: Vec::new(),
        }))
    }

    /// `protected` has the uppermost paths that run outside, and `files` each file at or below those.
    pub fn begin(&mut self, protected: &[PathBuf], files: &[PathBuf]) -> Result<Tracked> {
        let _lock = self.lock(&self.name)?;
        let was_running = self.running.metadata()?.len() > 0;
        self.running.lock_shared()?;
        self.running.set_len(1)?;
        let earlier = self.read::<Record>(&self.name);
        let mut record = earlier.clone().unwrap_or_default();
        let is_first = earlier.is_none() && !was_running;
        let protected: Vec<_> = protected.iter().filter_map(|path| self.split(path)).collect();
        self.protected =
            BTreeSet::from_iter(protected.iter().map(|it| literally(it.1))).into_iter().collect();

        let branches = self.git.branches(&self.top)?;
        let tips: BTreeSet<_> = branches.iter().map(|branch| branch.tip.clone()).collect();
        // A run that was killed has noted nothing, so all that is new since it began counts as this one's.
        self.tips_at_start = if was_running { record.known.clone() } else { &tips | &record.known };
        let mut tracked = Tracked { may_be_unfinished: was_running, ..Tracked::default() };
        let mut found = Vec::new();
        for top in self.work_trees.iter().take(MAX_WORK_TREES).filter(|_| !branches.is_empty()) {
            let own = protected.iter().filter(|it| it.0 == *top).map(|it| literally(it.1));
            let usual = names::AUTORUN.iter().filter(|_| is_first).map(OsString::from);
            let changes = self.compare(top, &branches, &Vec::from_iter(own.chain(usual)), &mut tracked)?;
            found.extend(changes.into_iter().filter(|_| is_first));
        }
        if !was_running && !tips.is_subset(&record.known) {
            found.extend(self.changes_between(&record.known, &tips)?);
            record.known.extend(tips);
        }
        if !found.is_empty() {
            let from_runs =
                HashSet::<_>::from_iter(self.read::<Vec<ObjectId>>(FROM_RUNS).unwrap_or_default());
            let blobs = found.into_iter().filter_map(|(path, blob)| Some((path, blob?)));
            record.versions.add_blobs(blobs.filter(|(_, id)| !from_runs.contains(id)));
        }
        tracked.versions = record.versions.clone();
        for (path, (_, relative)) in files.iter().filter_map(|path| Some((path, self.split(path)?))) {
            if tracked.at_head.contains_key(path)
                && let Ok(content) = dir::read(path, MAX_CONFIG)
            {
                tracked.versions.add(relative, &content);
            }
        }
        // Another run's agent may have written a file just now, which its guard is about to set aside.
        if !was_running {
            record.versions = tracked.versions.clone();
        }
        if earlier.as_ref() != Some(&record) {
            self.write(&self.name, &record)?;
        }
        Ok(tracked)
    }

    /// Notes how a work tree's HEAD and the branches that a person switches to differ. Returns the blobs of them all.
    fn compare(
        &self,
        top: &Path,
        branches: &[Branch],
        paths: &[OsString],
        tracked: &mut Tracked,
    ) -> Result<Vec<Change>> {
        // A branch that has no commit yet differs from nothing.
        let Some(Ok(head)) = (!paths.is_empty()).then(|| self.git.head(top)) else { return Ok(Vec::new()) };
        let files = self.git.files_at(top, &head, paths)?;
        tracked.at_head.extend(files.iter().map(|(path, id)| (top.join(path), id.clone())));
        let local = branches.iter().filter_map(|branch| branch.name.strip_prefix("refs/heads/"));
        let followed: BTreeSet<_> = local.chain(["HEAD", "main", "master"]).collect();
        let is_followed = |branch: &&Branch| {
            !is_remote(branch) || branch.name.splitn(4, '/').last().is_some_and(|it| followed.contains(it))
        };
        let tips: BTreeSet<_> = branches.iter().filter(is_followed).map(|branch| &branch.tip).collect();
        let others = tips.into_iter().filter(|tip| **tip != head).take(MAX_BRANCHES);
        let pairs: Vec<_> = others.map(|tip| format!("{tip} {head}")).collect();
        let changes = self.git.changes(top, &pairs, paths)?;
        for (path, blob) in &changes {
            tracked.optional.extend((blob.is_none() || !files.contains_key(path)).then(|| top.join(path)));
            tracked.differing.insert(top.join(path));
        }
        Ok(files.into_iter().map(|(path, id)| (path, Some(id))).chain(changes).collect())
    }

    /// Notes what the run leaves. Until that has been done, no new commit counts as the user's.
    /// Returns the files that run outside and that it has staged, or changed on a local branch.
    pub fn finish(&self) -> Result<BTreeSet<PathBuf>> {
        let _lock = self.lock(&self.name)?;
        let tips = self.git.tips(&self.top)?;
        let (mut named, mut brought) = (BTreeSet::new(), Vec::new());
        if !tips.is_subset(&self.tips_at_start) {
            brought = self.changes_between(&self.tips_at_start, &tips)?;
        }
        if !brought.is_empty() {
            let local = self.git.branches(&self.top)?.into_iter().filter(|branch| !is_remote(branch));
            let on_branches = self.changes_between(&self.tips_at_start, &local.map(|it| it.tip).collect())?;
            named.extend(on_branches.iter().map(|(path, _)| self.top.join(path)));
            brought.extend(on_branches);
        }
        for top in self.work_trees.iter().take(MAX_WORK_TREES).filter(|top| self.has_new_index(top)) {
            let staged = self.git.staged_changes(top, &self.pathspecs()).unwrap_or_default();
            named.extend(staged.iter().map(|(path, _)| top.join(path)));
            brought.extend(staged);
        }
        self.note_from_runs(brought.into_iter().filter_map(|(_, blob)| blob).collect())?;
        let record: Record = self.read(&self.name).unwrap_or_default();
        if record.known != tips {
            self.write(&self.name, &Record { known: tips, ..record })?;
        }
        self.running.unlock()?;
        if self.running.try_lock().is_ok() {
            self.running.set_len(0)?;
            self.running.unlock()?;
        }
        Ok(named)
    }

    /// Whether a run is going on, other than one whose log this is and that has finished.
    pub fn is_in_use(&self) -> bool {
        self.running.try_lock().is_err() || self.running.unlock().is_err()
    }

    /// Whether a run is going on, or was killed.
    pub fn is_unfinished(&self) -> bool {
        self.running.metadata().is_ok_and(|found| found.len() > 0)
    }

    /// From now on, git may switch to this version in a run.
    pub fn accept(&self, path: &Path, content: &[u8]) -> Result<()> {
        let Some((_, relative)) = self.split(path) else { return Ok(()) };
        let _lock = self.lock(&self.name)?;
        let mut record: Record = self.read(&self.name).unwrap_or_default();
        record.versions.add_blobs(blob_ids(content).into_iter().map(|id| (relative.to_owned(), id)));
        self.write(&self.name, &record)
    }

    /// What runs have brought, and a checkout of a local branch would put in place. Each comes with one such branch.
    pub fn on_other_branches(&self) -> Result<Vec<(String, PathBuf, Vec<u8>)>> {
        let (head, record) = (self.git.head(&self.top)?, self.read::<Record>(&self.name).unwrap_or_default());
        let from_runs = HashSet::<_>::from_iter(self.read::<Vec<ObjectId>>(FROM_RUNS).unwrap_or_default());
        let unaccepted = |branches: &[Branch]| -> Result<BTreeSet<_>> {
            let pairs = Vec::from_iter(branches.iter().map(|branch| format!("{} {head}", branch.tip)));
            let changes = self.git.changes(&self.top, &pairs, &self.pathspecs())?;
            let blobs = changes.into_iter().filter_map(|(path, blob)| Some((path, blob?)));
            Ok(blobs
                .filter(|(path, id)| from_runs.contains(id) && !record.versions.has_blob(path, id))
                .collect())
        };
        let mut branches = self.git.branches(&self.top)?;
        branches.retain(|branch| !is_remote(branch) && branch.tip != head);
        branches.truncate(MAX_BRANCHES);
        let (mut left, mut found) = (unaccepted(&branches)?, Vec::new());
        // No checkout writes to any other path, and git does not check the names in a tree when it lists them.
        left.retain(|(path, _)| path.components().all(|part| matches!(part, Component::Normal(_))));
        let blobs = self.git.blobs(&self.top, &left.iter().map(|(_, id)| id).collect())?;
        for branch in &branches {
            if left.is_empty() {
                break;
            }
            let name = branch.name.strip_prefix("refs/heads/").unwrap_or(&branch.name);
            for (path, id) in
                unaccepted(std::slice::from_ref(branch))?.into_iter().filter(|it| left.remove(it))
            {
                found.extend(blobs.get(&id).map(|blob| (name.into(), self.top.join(path), blob.clone())));
            }
        }
        Ok(found)
    }

    fn note_from_runs(&self, blobs: BTreeSet<ObjectId>) -> Result<()> {
        if blobs.is_empty() {
            return Ok(());
        }
        let _lock = self.lock(FROM_RUNS)?;
        let mut all: Vec<ObjectId> = self.read(FROM_RUNS).unwrap_or_default();
        all.retain(|id| !blobs.contains(id));
        all.extend(blobs);
        self.write(FROM_RUNS, &&all[all.len().saturating_sub(MAX_FROM_RUNS)..])
    }

    fn changes_between(&self, known: &BTreeSet<ObjectId>, tips: &BTreeSet<ObjectId>) -> Result<Vec<Change>> {
        let commits = self.git.commits_since(&self.top, (tips, known), MAX_COMMITS)?;
        self.git.changes(&self.top, &commits, &self.pathspecs())
    }

    fn has_new_index(&self, top: &Path) -> bool {
        let index = exclude::git_directory(top).and_then(|own| rustix::fs::lstat(own.join("index")).ok());
        index.is_some_and(|found| !Stamp::of(&found).was_settled_at(self.started))
    }

    /// The names that run outside, at any depth, and what else is protected here.
    fn pathspecs(&self) -> Vec<OsString> {
        let names = names::AUTORUN.iter().chain(&["*.code-workspace"]);
        let anywhere =
            names.flat_map(|name| ["", "/**"].map(|below| format!(":(glob)**/{name}{below}").into()));
        anywhere.chain(self.protected.iter().cloned()).collect()
    }

    /// The work tree that holds a path, and the path from there. None for git's own files.
    fn split<'a>(&self, path: &'a Path) -> Option<(PathBuf, &'a Path)> {
        let within = self.work_trees.iter().filter_map(|top| Some((top, path.strip_prefix(top).ok()?)));
        let (top, rest) = within.min_by_key(|(_, rest)| rest.as_os_str().len())?;
        rest.iter().all(|part| part != ".git").then(|| (top.clone(), rest))
    }

    fn lock(&self, name: &str) -> Result<File> {
        let lock = File::create(self.directory.join(format!("{name}.lock")))?;
        lock.lock()?;
        Ok(lock)
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        postcard::from_bytes(&fs::read(self.directory.join(name)).ok()?).ok()
    }

    fn write(&self, name: &str, value: &impl Serialize) -> Result<()> {
        Ok(Dir::open(&self.directory)?.write(name.as_ref(), &postcard::to_stdvec(value)?)?)
    }
}

fn is_remote(branch: &Branch) -> bool {
    branch.name.starts_with("refs/remotes/")
}
