//! The versions of files that run outside that wait for the user's answer, and what each answer does.
//!
//! A version is read once, so what is put in place is what the user was shown.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};

use super::VersionLog;
use super::filter::has_conflict;
use super::mirror::{self, Content};
use super::unreviewed::Unreviewed;
use super::work_tree::{WorkTree, is_executable, set_aside_beside, set_writable, stat, users_version};
use crate::base::crypto::{Hash, hash};
use crate::base::dir::Dir;
use crate::sandbox::git::config::MAX_CONFIG;
use crate::sandbox::git::{Git, exclude};
use crate::sandbox::names::is_one_of;
use crate::sandbox::project::Project;
use crate::sandbox::survey::{Kind, Survey};

/// The versions in one review, together. The rest come up once these have been dealt with.
const MAX_BYTES: usize = 64 << 20;

pub struct Review {
    project: Arc<Project>,
    git: Git,
    log: Option<VersionLog>,
    unreviewed: Unreviewed,
    /// For each file, git's version comes first, and then those beside it from the newest on.
    proposals: Vec<Proposal>,
}

/// A version of a file that is not the user's.
#[derive(Clone, PartialEq)]
pub struct Proposal {
    pub path: PathBuf,
    pub source: Source,
    content: Content,
}

#[derive(Clone, PartialEq)]
pub enum Source {
    /// git's index has it.
    Held,
    /// The file that has it.
    SetAside(PathBuf),
    /// The name of a branch that has it, and that is not checked out here.
    Branch(String),
}

/// What accepting a version would do to its file.
pub struct Change {
    /// None if the user has no such file.
    pub old: Option<Content>,
    pub new: Content,
    /// How many older versions beside the file would be deleted.
    pub supersedes: usize,
}

impl Review {
    /// For the project that holds `directory`, whichever runs have left them.
    pub fn of_project(directory: &Path, closed: &[PathBuf]) -> Result<Self> {
        let mut project = Project::find(directory, &[], closed)?;
        ensure!(project.main.is_some(), "{} is not in a project", directory.display());
        let survey = Survey::take(&project.roots, &project.excluded)?;
        let protected = survey.files().filter(|(_, kind)| *kind == Kind::Autorun).map(|(path, _)| path);
        // A run may have had further repositories, through `--write`.
        project.roots.extend(Unreviewed::open(&project)?.held().filter_map(exclude::top_of).map(Into::into));
        let git = Git::find(&project);
        let log = VersionLog::open(&project, &git)?;
        let mut review = Self::new((project.into(), git), log, protected.collect())?;
        review.add_branches();
        Ok(review)
    }

    /// Looks at what runs have noted, and at `further` files. It clears away what is out of date.
    pub(in crate::sandbox) fn new(
        (project, git): (Arc<Project>, Git),
        log: Option<VersionLog>,
        mut further: BTreeSet<PathBuf>,
    ) -> Result<Self> {
        let unreviewed = Unreviewed::open(&project)?;
        let set_aside = Vec::from_iter(unreviewed.lists().set_aside.iter().map(PathBuf::from));
        further.extend(unreviewed.held().map(Path::to_owned).chain(set_aside.iter().cloned()));
        let mut review = Self { project, git, log, unreviewed, proposals: Vec::new() };
        let mut by_top = BTreeMap::<_, Vec<_>>::new();
        for path in &further {
            by_top.entry(exclude::top_of(path)).or_default().push(path.clone());
        }
        let mut resolved = BTreeSet::new();
        for (top, paths) in by_top {
            resolved.extend(top.and_then(|top| review.add_held(top, &paths)).into_iter().flatten());
        }
        let mut gone = Vec::new();
        for path in set_aside {
            if !review.add_set_aside(&path, resolved.contains(&path)).unwrap_or(false) {
                gone.push(OsString::from(path));
            }
        }
        review.unreviewed.change(|lists| lists.set_aside.retain(|path| !gone.contains(path)))?;
        review.proposals.sort_by(|a, b| a.path.cmp(&b.path));
        Ok(review)
    }

    /// Returns those of `paths` that git tracks, with no conflict. None if its index cannot be read.
    fn add_held(&mut self, top: &Path, paths: &[PathBuf]) -> Option<Vec<PathBuf>> {
        let tree = WorkTree::open(top, (&self.project, &self.git))?;
        let index = tree.index(paths).ok()?;
        let entries = Vec::from_iter(index.entries().iter().filter(|entry| !entry.has_conflict));
        let mut marked = entries.clone();
        marked.retain(|entry| self.unreviewed.has_marked(&top.join(&entry.path), entry));
        let blobs = self.git.blobs(top, &marked.iter().map(|entry| &entry.id).collect()).ok()?;
        for entry in marked {
            let path = top.join(&entry.path);
            if tree.has_on_disk(entry) {
                self.release(&path).ok();
            } else if let Some(blob) = blobs.get(&entry.id)
                // A run that has ended leaves a flag. Without one, an undo or the user has taken it off.
                && (entry.memory.flag.is_some() || self.log.as_ref().is_some_and(VersionLog::is_unfinished))
            {
                self.add(Proposal { path, source: Source::Held, content: Content::of(entry, blob) });
            }
        }
        Some(entries.iter().map(|entry| top.join(&entry.path)).collect())
    }

    /// Deletes those that say nothing new, and what is left of a conflict that `is_resolved`. True if any stay.
    fn add_set_aside(&mut self, path: &Path, is_resolved: bool) -> io::Result<bool> {
        let (directory, name) = Dir::holding(path)?;
        let (on_disk, mut has_any) = (users_version(path), false);
        for other in set_aside_beside(&directory, name)? {
            let Ok(bytes) = directory.read(&other, MAX_CONFIG) else { continue };
            let is_outdated = bytes.is_empty() || (is_resolved && has_conflict(&bytes));
            let content = Content::File(bytes, is_executable(&directory.stat(&other)?));
            let is_known = |known: &Proposal| known.path == path && known.content == content;
            if is_outdated || on_disk.as_ref() == Some(&content) || self.proposals.iter().any(is_known) {
                directory.remove(&other).ok();
                continue;
            }
            has_any = true;
            let source = Source::SetAside(path.with_file_name(other));
            self.add(Proposal { path: path.to_owned(), source, content });
        }
        Ok(has_any)
    }

    /// Adds what runs have committed to the branches that are not checked out.
    pub(in crate::sandbox) fn add_branches(&mut self) {
        let found = self.log.as_ref().and_then(|log| log.on_other_branches().ok()).unwrap_or_default();
        for (branch, path, bytes) in found {
            let is_executable = matches!(users_version(&path), Some(Content::File(_, true)));
            let is_held = |it: &Proposal| it.source == Source::Held && it.content.bytes() == bytes;
            if !self.proposals.iter().any(is_held) {
                let content = Content::File(bytes, is_executable);
                self.add(Proposal { path, source: Source::Branch(branch), content });
            }
        }
    }

    fn add(&mut self, proposal: Proposal) {
        if self.proposals.iter().map(|it| it.content.bytes().len()).sum::<usize>() < MAX_BYTES {
            self.proposals.push(proposal);
        }
    }

    pub fn project(&self) -> Option<&Path> {
        self.project.main.as_deref()
    }

    /// Those that have been neither accepted nor dropped.
    pub fn proposals(&self) -> &[Proposal] {
        &self.proposals
    }

    pub fn was_declined(&self, proposal: &Proposal) -> bool {
        self.unreviewed.lists().declined.contains(&proposal.id())
    }

    /// The guard of a run that goes on would set an accepted version aside again.
    pub fn is_project_in_use(&self) -> bool {
        self.log.as_ref().is_some_and(VersionLog::is_in_use)
    }

    /// Against the file as it is now.
    pub fn change(&self, proposal: &Proposal) -> Change {
        let old = users_version(&proposal.path);
        let new = match (&old, &proposal.content) {
            // Only the new settings were taken out of it.
            (Some(Content::File(old, mode)), Content::File(more, _)) if is_git_config(&proposal.path) => {
                let line_end = if old.ends_with(b"\n") { "" } else { "\n" };
                Content::File([old, line_end.as_bytes(), more].concat(), *mode)
            }
            (_, content) => content.clone(),
        };
        Change { old, new, supersedes: self.older_than(proposal).len() }
    }

    fn older_than(&self, proposal: &Proposal) -> Vec<Proposal> {
        let replaces = matches!(proposal.source, Source::SetAside(_)) && !is_git_config(&proposal.path);
        let later = self.proposals.iter().skip_while(|it| *it != proposal).skip(1);
        let is_sibling =
            |it: &&Proposal| it.path == proposal.path && matches!(it.source, Source::SetAside(_));
        later.filter(|it| replaces && is_sibling(it)).cloned().collect()
    }

    /// `shown` is the change that the user has seen.
    pub fn accept(&mut self, proposal: &Proposal, shown: &Change) -> Result<()> {
        let path = &proposal.path;
        if !matches!(proposal.source, Source::Branch(_)) {
            ensure!(users_version(path) == shown.old, "it has changed since it was shown");
            let (directory, name) = Dir::holding(path)?;
            let directory = directory.writable()?;
            // The user's own file may have been set aside whole. If only they could read it, it stays so.
            if let (None, Source::SetAside(file)) = (&shown.old, &proposal.source)
                && stat(file)?.st_mode & 0o044 == 0
            {
                directory.write(name, b"")?;
            }
            mirror::put(&directory, name.as_ref(), Some(&shown.new))?;
        }
        if let Some(log) = &self.log {
            log.accept(path, shown.new.bytes())?;
        }
        self.older_than(proposal).iter().chain([proposal]).try_for_each(|done| self.discard(done))
    }

    pub fn decline(&mut self, proposal: &Proposal) -> Result<()> {
        if !self.was_declined(proposal) {
            self.unreviewed.change(|lists| lists.declined.push(proposal.id()))?;
        }
        Ok(())
    }

    /// Leaves the file as it is. Where git has the version, it then shows the file as changed.
    pub fn discard(&mut self, proposal: &Proposal) -> Result<()> {
        match &proposal.source {
            Source::Held => self.release(&proposal.path).context("cannot update git's index")?,
            Source::SetAside(file) => {
                let (directory, name) = Dir::holding(file)?;
                mirror::put(&directory.writable()?, name.as_ref(), None)?;
            }
            Source::Branch(_) => {}
        }
        self.proposals.retain(|other| other != proposal);
        Ok(())
    }

    /// Makes it an ordinary file for git again.
    fn release(&mut self, path: &Path) -> io::Result<()> {
        let tree = exclude::top_of(path).and_then(|top| WorkTree::open(top, (&self.project, &self.git)));
        let tree = tree.ok_or(ErrorKind::NotFound)?;
        set_writable(path, true).ok();
        tree.release(path)?;
        self.unreviewed.change(|lists| lists.held.retain(|held| held != path))
    }
}

/// Makes each file with a held version read-only again, or puts its blank back. An undo that leaves git's index as it is
/// has taken those back, and git would then overlook an edit, or put the version in place.
pub fn lock_held_files(directory: &Path, closed: &[PathBuf]) -> Result<()> {
    let project = Project::find(directory, &[], closed)?;
    let (git, unreviewed) = (Git::find(&project), Unreviewed::open(&project)?);
    for path in unreviewed.held() {
        let Some(tree) = exclude::top_of(path).and_then(|top| WorkTree::open(top, (&project, &git))) else {
            continue;
        };
        let Ok(index) = tree.index(&[path.to_owned()]) else { continue };
        for entry in index.entries().iter().filter(|entry| entry.memory.is_held()) {
            tree.lock(entry).with_context(|| format!("cannot protect {}", path.display()))?;
        }
    }
    Ok(())
}

impl Proposal {
    fn id(&self) -> Hash {
        let mode = [u8::from(matches!(self.content, Content::File(_, true)))];
        hash([self.path.as_os_str().as_encoded_bytes(), &mode, self.content.bytes()])
    }
}

fn is_git_config(path: &Path) -> bool {
    path.file_name().is_some_and(|name| is_one_of(name, &["config", "config.worktree"]))
        && path.with_file_name("HEAD").exists()
}
