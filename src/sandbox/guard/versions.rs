//! The user's own versions of the files that run outside. A checkout or a rebase may put any of those in place.
//!
//! An agent can write to `.git`, so what is in it proves nothing. A version counts only if it was on disk at the start
//! of a run, or in a commit that appeared while no run was going on. The list is kept in the state directory.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::base::dir::{self, Dir};
use crate::base::files::make_private_directory;
use crate::config::Options;
use crate::sandbox::git::Git;
use crate::sandbox::git::config::MAX_CONFIG;
use crate::sandbox::git::history::{Branch, ObjectId, blob_ids, literally};
use crate::sandbox::names;
use crate::sandbox::project::Project;
use crate::sandbox::view::layout::short_hash;

/// Of those that are new since the last run.
const MAX_COMMITS: usize = 500;
const MAX_BRANCHES: usize = 200;
/// Past this the list starts again.
const MAX_VERSIONS: usize = 20_000;

/// Blobs, each with the paths at which the user had it. Those start at the top of a work tree.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Versions(BTreeMap<ObjectId, BTreeSet<OsString>>);

impl Versions {
    pub fn has(&self, path: &Path, content: &[u8]) -> bool {
        let ids = blob_ids(content);
        ids.iter().filter_map(|id| self.0.get(id)).flatten().any(|relative| path.ends_with(relative))
    }

    pub fn add(&mut self, path: &Path, content: &[u8]) {
        self.add_blobs(blob_ids(content).pop().map(|id| (path.to_owned(), id)));
    }

    fn add_blobs(&mut self, blobs: impl IntoIterator<Item = (PathBuf, ObjectId)>) {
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
    /// What a checkout of one of the user's branches, or a stash, would change.
    pub differing: BTreeSet<PathBuf>,
    /// Of those, the ones that a branch does not have.
    pub optional: BTreeSet<PathBuf>,
    /// Whether a fetch could bring further versions.
    pub has_remote: bool,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Record {
    versions: Versions,
    /// The tips that the last run left. No commit that leads to one is news.
    known: BTreeSet<ObjectId>,
}

/// The record of one repository, for the length of a run.
pub struct VersionLog {
    git: Git,
    top: PathBuf,
    file: PathBuf,
    /// Each run holds a shared lock on it. It is empty once all runs have noted the commits that they left.
    running: File,
    tips_at_start: Option<BTreeSet<ObjectId>>,
}

impl VersionLog {
    /// None if the project is no repository.
    pub fn open(project: &Project, git: &Git) -> Result<Option<Self>> {
        let Some((top, shared)) = project.main.clone().zip(project.git_directories.last()) else {
            return Ok(None);
        };
        let directory = Options::state_directory()?.join("versions");
        make_private_directory(&directory)?;
        let file = directory.canonicalize()?.join(short_hash(shared));
        let running = File::options().create(true).append(true).open(file.with_extension("running"))?;
        Ok(Some(Self { git: git.clone(), top, file, running, tips_at_start: None }))
    }

    /// `protected` has the uppermost paths that run outside, and `files` each file at or below those.
    pub fn begin(&mut self, protected: &[PathBuf], files: &[PathBuf]) -> Result<Tracked> {
        let _lock = self.lock()?;
        let was_running = self.running.metadata()?.len() > 0;
        self.running.lock_shared()?;
        self.running.set_len(1)?;
        let earlier = self.read();
        let mut record = earlier.clone().unwrap_or_default();
        let is_first = earlier.is_none() && !was_running;

        let branches = self.git.branches(&self.top)?;
        let paths: Vec<_> = protected.iter().filter_map(|path| self.relative(path)).map(literally).collect();
        let mut tracked = Tracked { has_remote: branches.iter().any(is_remote), ..Tracked::default() };
        if !branches.is_empty() && (is_first || !paths.is_empty()) {
            let all = names::AUTORUN.iter().filter(|_| is_first).map(OsString::from).chain(paths.clone());
            let blobs = self.compare(&branches, &Vec::from_iter(all), &mut tracked)?;
            record.versions.add_blobs(blobs.into_iter().filter(|_| is_first));
        }
        let tips = branches.into_iter().map(|branch| branch.tip).collect::<BTreeSet<_>>();
        if !was_running && !tips.is_subset(&record.known) {
            let commits = self.git.commits_since(&self.top, (&tips, &record.known), MAX_COMMITS)?;
            let changes = self.git.changes(&self.top, &commits, &[anywhere(), paths].concat())?;
            record.versions.add_blobs(changes.into_iter().filter_map(|(path, blob)| Some((path, blob?))));
        }
        self.tips_at_start = Some(&tips | &record.known);
        for (path, relative) in files.iter().filter_map(|path| Some((path, self.relative(path)?))) {
            let Some(at_head) = tracked.at_head.get(path) else { continue };
            let Ok(content) = dir::read(path, MAX_CONFIG) else { continue };
            record.versions.add(relative, &content);
            tracked.differing.extend((!blob_ids(&content).contains(at_head)).then(|| path.clone()));
        }
        if earlier.as_ref() != Some(&record) {
            self.write(&record)?;
        }
        Ok(Tracked { versions: record.versions, ..tracked })
    }

    /// Notes how HEAD and the branches that a person switches to differ. Returns the blobs of them all.
    fn compare(
        &self,
        branches: &[Branch],
        paths: &[OsString],
        tracked: &mut Tracked,
    ) -> Result<Vec<(PathBuf, ObjectId)>> {
        // A branch that has no commit yet differs from nothing.
        let Ok(head) = self.git.head(&self.top) else { return Ok(Vec::new()) };
        let mut blobs = Vec::from_iter(self.git.files_at(&self.top, &head, paths)?);
        tracked.at_head = blobs.iter().map(|(path, id)| (self.top.join(path), id.clone())).collect();
        let local = branches.iter().filter_map(|branch| branch.name.strip_prefix("refs/heads/"));
        let followed: BTreeSet<_> = local.chain(["HEAD", "main", "master"]).collect();
        let is_followed = |branch: &&Branch| {
            !is_remote(branch) || branch.name.splitn(4, '/').last().is_some_and(|it| followed.contains(it))
        };
        let tips: BTreeSet<_> = branches.iter().filter(is_followed).map(|branch| &branch.tip).collect();
        let others = tips.into_iter().filter(|tip| **tip != head).take(MAX_BRANCHES);
        let pairs: Vec<_> = others.map(|tip| format!("{tip} {head}")).collect();
        for (path, blob) in self.git.changes(&self.top, &pairs, paths)? {
            let whole = self.top.join(&path);
            if blob.is_none() || !tracked.at_head.contains_key(&whole) {
                tracked.optional.insert(whole.clone());
            }
            tracked.differing.insert(whole);
            blobs.extend(blob.map(|id| (path, id)));
        }
        Ok(blobs)
    }

    /// Notes the commits that the run leaves. Until that has been done, no new commit counts as the user's.
    /// Returns the files that run outside and that the new commits on local branches change.
    pub fn finish(self) -> Result<Vec<PathBuf>> {
        let _lock = self.lock()?;
        let (record, tips) = (self.read().unwrap_or_default(), self.git.tips(&self.top)?);
        if record.known != tips {
            self.write(&Record { known: tips.clone(), ..record })?;
        }
        self.running.unlock()?;
        if self.running.try_lock().is_ok() {
            self.running.set_len(0)?;
            self.running.unlock()?;
        }
        let Some(at_start) = self.tips_at_start.as_ref().filter(|it| !tips.is_subset(it)) else {
            return Ok(Vec::new());
        };
        let local = self.git.branches(&self.top)?.into_iter().filter(|branch| !is_remote(branch));
        let local = local.map(|branch| branch.tip).collect();
        let commits = self.git.commits_since(&self.top, (&local, at_start), MAX_COMMITS)?;
        let changes = self.git.changes(&self.top, &commits, &anywhere())?;
        Ok(BTreeSet::from_iter(changes.into_iter().map(|(path, _)| self.top.join(path)))
            .into_iter()
            .collect())
    }

    /// None for what is not in the work tree.
    fn relative<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        path.strip_prefix(&self.top).ok().filter(|rest| rest.iter().all(|part| part != ".git"))
    }

    fn lock(&self) -> Result<File> {
        let lock = File::create(self.file.with_extension("lock"))?;
        lock.lock()?;
        Ok(lock)
    }

    fn read(&self) -> Option<Record> {
        let record: Record = postcard::from_bytes(&fs::read(&self.file).ok()?).ok()?;
        Some(if record.versions.0.len() > MAX_VERSIONS {
            Record { versions: Versions::default(), ..record }
        } else {
            record
        })
    }

    fn write(&self, record: &Record) -> Result<()> {
        let (directory, name) = Dir::holding(&self.file)?;
        directory.write(name, &postcard::to_stdvec(record)?).context("cannot write the list of versions")
    }
}

fn is_remote(branch: &Branch) -> bool {
    branch.name.starts_with("refs/remotes/")
}

/// Pathspecs for the names that run outside, at any depth.
fn anywhere() -> Vec<OsString> {
    let names = names::AUTORUN.iter().chain(&["*.code-workspace"]);
    names.flat_map(|name| ["", "/**"].map(|below| format!(":(glob)**/{name}{below}").into())).collect()
}
