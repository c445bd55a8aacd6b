//! Judging one file that could run outside, and making it harmless.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Event;
use super::baseline::{self, Baseline};
use super::filter::is_blank;
use super::held::HeldVersions;
use super::mirror::{self, Content, free_name};
use super::work_tree::remove_placeholder;
use crate::base::dir::Dir;
use crate::sandbox::git::config::{self, MAX_CONFIG};
use crate::sandbox::git::safe_keys::is_safe;
use crate::sandbox::git::{Git, exclude};
use crate::sandbox::names;
use crate::sandbox::project::{Project, target_of};
use crate::sandbox::survey::{Area, Kind, Survey, identity_of};

/// Each is there for a moment. An agent that puts one back again and again is trying to hit that moment.
const MAX_REPEATS: u32 = 50;
const PAGE: usize = 4096;

pub struct Checker {
    pub survey: Survey,
    project: Arc<Project>,
    git: Git,
    baseline: Baseline,
    /// What each git config held when it last passed.
    passed: HashMap<PathBuf, Vec<u8>>,
    has_ended: bool,
    repeats: HashMap<PathBuf, u32>,
    findings: Findings,
    /// Takes the path of each file that is set aside.
    tell: Option<Sender<PathBuf>>,
}

#[derive(Default)]
pub struct Findings {
    /// By their new names.
    pub set_aside: BTreeSet<PathBuf>,
    pub removed: Vec<PathBuf>,
    pub not_removed: Vec<PathBuf>,
    /// Those that were too large to read at the end.
    pub unread_mirrors: BTreeSet<PathBuf>,
    pub instructions: Vec<PathBuf>,
}

impl Checker {
    pub fn new(
        project: Arc<Project>,
        git: Git,
        survey: Survey,
        baseline: Baseline,
        tell: Sender<PathBuf>,
    ) -> Self {
        let (passed, repeats, findings) = Default::default();
        Self { survey, project, git, baseline, passed, has_ended: false, repeats, findings, tell: Some(tell) }
    }

    pub(super) fn may_be_covered(&self, event: &Event) -> bool {
        self.baseline.covered.contains(&event.directory.join(names::before_it_was_set_aside(&event.name)))
    }

    /// Lists these directories and checks the files in them. Returns all that were listed.
    pub fn look_at(&mut self, directories: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
        let listed = self.survey.list(directories)?;
        let files = listed.iter().filter_map(|path| Some(self.survey.get(path)?.files_in(path))).flatten();
        self.check_all(files.collect())?;
        Ok(listed)
    }

    /// A file can be written without a change to its directory, so all are checked.
    pub fn sweep(&mut self) -> Result<Vec<PathBuf>> {
        let Baseline { mirrors, tracked, .. } = &mut self.baseline;
        for mirror in mirrors {
            // One that is being written to is read again at the next sweep.
            if mirror.sync(&mut tracked.versions, &tracked.optional).is_err() && self.has_ended {
                self.findings.unread_mirrors.insert(mirror.top.clone());
            }
        }
        let listed = self.survey.changed().and_then(|changed| self.survey.list(changed));
        self.check_all(self.survey.files().collect()).and(listed)
    }

    pub fn agent_has_ended(&mut self) {
        self.has_ended = true;
    }

    /// Ends the thread that hears of what is set aside.
    pub fn stop_telling(&mut self) {
        self.tell = None;
    }

    /// Puts what the agent has written to a mirror beside the user's file, as if it had been set aside there.
    pub fn keep_mirrored_changes(&mut self, held: &HeldVersions) -> Result<()> {
        for mirror in std::mem::take(&mut self.baseline.mirrors) {
            let top = Dir::open(&mirror.top)?;
            for (path, content) in mirror.pending() {
                let Some(content) = content else {
                    if remove_placeholder(&path).unwrap_or(false) {
                        continue;
                    }
                    // git has removed it, and the next `add -A` would bring it back.
                    let tracked = &self.baseline.tracked;
                    if tracked.at_head.contains_key(&path) && held.is_tracked(&path) == Some(false) {
                        exclude::ignore_removed(&path, &self.project).ok();
                    }
                    self.findings.not_removed.push(path);
                    continue;
                };
                top.make(path.with_file_name("").strip_prefix(&mirror.top)?)?;
                self.findings.set_aside.insert(mirror::put_beside(&path, content, &self.project)?);
            }
        }
        Ok(())
    }

    /// Only git may remove a watched file.
    pub fn put_back_removed(&mut self, held: &HeldVersions) {
        for (path, last) in &self.baseline.watched {
            let put = |(directory, name): (Dir, &OsStr)| {
                mirror::put(&directory.writable()?, name.as_ref(), Some(last))
            };
            if path.symlink_metadata().is_err()
                && held.is_tracked(path) == Some(true)
                && Dir::holding(path).and_then(put).is_ok()
            {
                self.findings.not_removed.push(path.clone());
            }
        }
    }

    pub fn into_findings(self) -> Findings {
        let (before, after) = (&self.baseline.instructions, baseline::instructions(&self.survey));
        let all: BTreeSet<_> = before.keys().chain(after.keys()).collect();
        let changed = all.into_iter().filter(|path| before.get(*path) != after.get(*path));
        let is_gone = |path: &&PathBuf| self.baseline.tracked.at_head.contains_key(*path) && !path.exists();
        let removed = BTreeSet::from_iter(self.baseline.autorun.iter().filter(is_gone).cloned());
        Findings {
            instructions: changed.cloned().collect(),
            removed: removed.into_iter().collect(),
            ..self.findings
        }
    }

    /// A failure with one does not spare the others.
    fn check_all(&mut self, files: Vec<(PathBuf, Kind)>) -> Result<()> {
        let mut outcome = Ok(());
        for (path, kind) in files {
            let checked = self.check(&path, kind).or_else(unless_gone);
            outcome = outcome.and(checked.with_context(|| format!("cannot guard {}", path.display())));
        }
        outcome
    }

    fn check(&mut self, path: &Path, kind: Kind) -> Result<()> {
        // `git rebase --exec` is fine inside. Only what is left over could run outside.
        let is_due = !matches!(kind, Kind::Secret(_) | Kind::Instructions)
            && (kind != Kind::RebaseList || self.has_ended);
        if !is_due || self.is_the_users(path)? {
            return Ok(());
        }
        let (directory, name) = Dir::holding(path)?;
        let mut read = directory.read(name, MAX_CONFIG);
        if read.as_ref().is_ok_and(|content| !content.is_empty() && content.len().is_multiple_of(PAGE)) {
            // It may have been caught in the middle of git's write.
            std::thread::sleep(Duration::from_millis(2));
            read = directory.read(name, MAX_CONFIG);
        }
        let content = match read {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            read => read.ok(),
        };
        let may_stay = match (kind, &content) {
            (_, None) => false,
            (_, Some(content)) if content.is_empty() || self.baseline.contents.get(path) == Some(content) => {
                true
            }
            (Kind::GitConfig, Some(content)) => return self.check_git_config(path, content),
            (Kind::GitPointer, Some(content)) => self.project.holds_plainly(&target_of(path, content)),
            (Kind::RebaseList, Some(content)) => !has_command(content),
            (_, Some(content)) => {
                is_blank(content)
                    || self.baseline.tracked.versions.has(path, content)
                    || self.is_copy(name, content)
            }
        };
        if !may_stay {
            let set_aside = self.set_aside(path);
            if let Some(last) = self.baseline.watched.get(path) {
                mirror::put(&directory.writable()?, name.as_ref(), Some(last))?;
            }
            if let Some(tell) = self.tell.as_ref().filter(|_| kind == Kind::Autorun) {
                tell.send(path.to_owned()).ok();
            }
            return set_aside;
        }
        if let Some(Content::File(last, _)) = self.baseline.watched.get_mut(path)
            && let Some(content) = content.filter(|content| !is_blank(content))
        {
            *last = content;
        }
        Ok(())
    }

    fn is_the_users(&self, path: &Path) -> io::Result<bool> {
        let listings = path.ancestors().skip(1).map_while(|directory| self.survey.get(directory));
        let mut above = listings.take_while(|listing| listing.area == Area::Autorun);
        Ok(self.baseline.unguarded.iter().any(|unguarded| path.starts_with(unguarded))
            || above.any(|listing| listing.identity.is_some_and(|it| self.baseline.is_mounted(it)))
            || self
                .baseline
                .is_mounted(identity_of(&Dir::holding(path).and_then(|(it, name)| it.stat(name))?)))
    }

    fn is_copy(&self, name: &OsStr, content: &[u8]) -> bool {
        let mut namesakes =
            self.baseline.autorun.iter().filter(|original| original.file_name() == Some(name));
        namesakes.any(|original| {
            self.is_the_users(original).unwrap_or(false)
                && crate::base::dir::read(original, content.len() as u64).is_ok_and(|it| it == content)
        })
    }

    /// Takes out the settings that are neither harmless nor the user's.
    fn check_git_config(&mut self, path: &Path, content: &[u8]) -> Result<()> {
        if self.passed.get(path).is_some_and(|passed| passed == content) && !self.has_ended {
            return Ok(());
        }
        let Ok(entries) = self.git.parse(content) else { return self.set_aside(path) };
        let users =
            self.baseline.contents.get(path).and_then(|it| self.git.parse(it).ok()).unwrap_or_default();
        let git_directory = path.parent().unwrap_or(path);
        let (kept, removed): (Vec<_>, Vec<_>) =
            entries.iter().partition(|it| users.contains(it) || is_safe(it, git_directory, &self.project));
        if removed.is_empty() {
            self.passed.insert(path.to_owned(), content.to_vec());
            return Ok(());
        }
        let (directory, name) = Dir::holding(path)?;
        let directory = directory.writable()?;
        directory.write(name, config::to_text(kept).as_bytes())?;
        let other = free_name(&directory, name);
        directory.write(&other, config::to_text(removed).as_bytes())?;
        self.note(path, &other)
    }

    fn set_aside(&mut self, path: &Path) -> Result<()> {
        let (directory, name) = Dir::holding(path)?;
        let directory = directory.writable()?;
        let other = free_name(&directory, name);
        rustix::fs::renameat(&directory, name, &directory, &other).map_err(io::Error::from)?;
        exclude::ignore_set_aside(path, &self.project).ok();
        // Under any name, a link can add a directory of commands.
        if let Ok(target) = directory.read_link(&other) {
            directory.write(&other, target.as_encoded_bytes())?;
        }
        self.note(path, &other)
    }

    fn note(&mut self, path: &Path, new_name: &OsStr) -> Result<()> {
        self.findings.set_aside.insert(path.with_file_name(new_name));
        let repeats = self.repeats.entry(path.to_owned()).or_default();
        *repeats += 1;
        ensure!(*repeats != MAX_REPEATS, "it was set aside {MAX_REPEATS} times, and written again each time");
        Ok(())
    }
}

fn unless_gone(error: anyhow::Error) -> Result<()> {
    match error.downcast_ref().map(io::Error::kind) {
        Some(ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(()),
        _ => Err(error),
    }
}

fn has_command(rebase_list: &[u8]) -> bool {
    let is_command = |line: &str| matches!(line.split_whitespace().next(), Some("exec" | "x"));
    String::from_utf8_lossy(rebase_list).lines().any(is_command)
}
