//! Mounting over what the project already has that runs outside: hooks, git's config, editors' and agents' settings.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::layout::Layout;
use super::remembered::Remembered;
use super::route::resolve;
use crate::base::dir::{self, Dir};
use crate::sandbox::git::config::{Entry, MAX_CONFIG};
use crate::sandbox::git::private_config::PrivateConfig;
use crate::sandbox::guard::Baseline;
use crate::sandbox::names::Format;
use crate::sandbox::plan::{OwnFile, Step};
use crate::sandbox::survey::{Area, Kind};
use crate::sandbox::{Disguise, Inspected};

/// A mount keeps the directories above it from being removed. Deeper repositories are mostly what a build has
/// fetched, so unless they have hooks or tokens they are left to the guard, and `rm -r build` works.
const MOUNTED_DEPTH: usize = 3;
/// git's own limit.
const MAX_INCLUDE_DEPTH: usize = 10;

pub struct Protector<'a> {
    pub inspected: &'a mut Inspected,
    pub layout: &'a mut Layout,
    pub disguise: &'a dyn Disguise,
    pub scratch: &'a Dir,
    pub remembered: &'a mut Remembered,
    /// What the user has named as writable.
    pub named: Vec<PathBuf>,
}

pub struct Protected {
    pub baseline: Baseline,
    pub git_configs: Vec<PrivateConfig>,
    /// The uppermost paths that run outside, but for those that are read-only for another reason too.
    pub tops: Vec<PathBuf>,
}

impl Protector<'_> {
    /// `users_config` is the git config of the home directory.
    pub fn protect(mut self, users_config: &[Entry]) -> Result<Protected> {
        let asked_for = self.layout.steps().filter(|(_, step)| *step == Step::ReadOnly);
        let asked_for: Vec<_> = asked_for.map(|(path, _)| path.clone()).collect();
        for path in self.named_by_git(users_config).into_iter().chain(self.link_targets()) {
            let real = resolve(&path);
            if self.inspected.project.holds(&real) && !self.inspected.project.roots.contains(&real) {
                self.inspected.survey.mark(&real)?;
            }
            if !self.inspected.project.roots.iter().chain(&self.named).any(|named| named.starts_with(&real)) {
                self.layout.make_read_only(&path);
            }
        }
        let mut baseline = Baseline::of(&self.inspected.survey);
        baseline.unguarded = self.named.iter().filter(|path| self.is_guarded(path)).cloned().collect();
        let configs = self.git_files(&baseline)?;
        let mut tops = self.tops();
        for path in &tops {
            if !baseline.unguarded.iter().any(|named| path.starts_with(named)) {
                self.layout.make_read_only_exactly(path);
            }
            self.leave_room_in(path)?;
        }
        baseline.unguarded.iter().for_each(|path| self.layout.make_writable(path));
        tops.retain(|path| !asked_for.contains(path));
        Ok(Protected { baseline, git_configs: configs, tops })
    }

    /// Naming the whole project does not name its hooks.
    fn is_guarded(&self, path: &Path) -> bool {
        let survey = &self.inspected.survey;
        let in_parent = || survey.cares_about(path.parent()?, path.file_name()?).then_some(());
        survey.get(path).map_or_else(|| in_parent().is_some(), |listing| listing.area == Area::Autorun)
    }

    /// The uppermost files and directories that run unasked.
    fn tops(&self) -> Vec<PathBuf> {
        let mut tops = Vec::new();
        for (path, listing) in self.inspected.survey.directories().filter(|(_, it)| it.area != Area::Autorun)
        {
            let files =
                listing.files_in(path).filter(|(_, kind)| *kind == Kind::Autorun).map(|(file, _)| file);
            let below = listing.children.iter().filter(|(_, area)| *area == Area::Autorun);
            let is_idle = |hooks: &PathBuf| {
                listing.is_git_directory
                    && !self.is_near_top(path)
                    && self
                        .inspected
                        .survey
                        .get(hooks)
                        .is_some_and(|it| it.files.is_empty() && it.children.is_empty())
            };
            tops.extend(files.chain(below.map(|(name, _)| path.join(name)).filter(|it| !is_idle(it))));
        }
        tops.sort();
        tops
    }

    fn is_near_top(&self, git_directory: &Path) -> bool {
        let project = &self.inspected.project;
        let depths = project.roots.iter().filter_map(|root| git_directory.strip_prefix(root).ok());
        project.git_directories.iter().any(|own| git_directory.starts_with(own))
            || depths.into_iter().any(|rest| rest.iter().count() <= MOUNTED_DEPTH)
    }

    fn leave_room_in(&mut self, top: &Path) -> Result<()> {
        let worktrees = top.join("worktrees");
        if top.ends_with(".claude") && self.inspected.survey.get(&worktrees).is_some() {
            self.layout.make_writable(&worktrees);
        }
        // Each `npm install` writes these again, and fails if it cannot. So the agent has a copy.
        let generated = top.join("_");
        if top.ends_with(".husky")
            && self.layout.may_cover(top)
            && self.inspected.survey.get(&generated).is_some()
        {
            let (real, copy) = (Dir::open(&generated)?, self.scratch.make(&generated)?);
            for (name, _) in real.list()? {
                if let Ok(mut file) = real.open_file(&name) {
                    copy.replace(&name, rustix::fs::Mode::RWXU, |to| std::io::copy(&mut file, to).map(drop))?;
                }
            }
            self.layout.step(&generated, Step::Scratch);
        }
        Ok(())
    }

    fn git_files(&mut self, baseline: &Baseline) -> Result<Vec<PrivateConfig>> {
        let (mut configs, project) = (Vec::new(), self.inspected.project.clone());
        let own_pointers = project.git_directories.iter().map(|own| own.join("commondir"));
        for pointer in own_pointers.chain(project.main.iter().map(|main| main.join(".git"))) {
            if pointer.is_file() {
                self.layout.make_read_only_exactly(&pointer);
            } else if project.git_directories.contains(&pointer) && self.layout.is_writable(&pointer) {
                self.layout.step(&pointer, Step::Pin);
            }
        }
        for path in self.git_configs() {
            if baseline.unguarded.contains(&path) || !self.layout.may_cover(&path) {
                continue;
            }
            let bytes = path.canonicalize().and_then(|real| dir::read(&real, MAX_CONFIG));
            let bytes = bytes.with_context(|| format!("cannot read {}", path.display()))?;
            let text = String::from_utf8_lossy(&bytes);
            let shown = self.disguise.rewrite(Format::GitConfig, &text);
            self.disguise.covered(&path, &shown);
            if shown.text != text {
                self.remembered.follow(&path, Format::GitConfig);
            }
            // A bare repository among a project's test data is tracked, and must look as it is.
            let is_in_use = path.iter().any(|part| part == ".git")
                || project.git_directories.iter().any(|it| path.starts_with(it));
            let is_near_top = path.parent().is_some_and(|directory| self.is_near_top(directory));
            if is_in_use
                && (is_near_top || shown.text != text)
                && self.layout.is_writable(&path)
                && !path.is_symlink()
            {
                let config = PrivateConfig::new(configs.len(), &path, shown.text);
                config.write(self.scratch)?;
                self.layout.cover(&path, OwnFile::Link(config.directory.join("config").into()));
                configs.push(config);
            } else if shown.text != text {
                self.layout.cover(&resolve(&path), OwnFile::Bytes(shown.text.into()));
                self.layout.make_read_only_exactly(&path);
            } else if is_near_top || path.is_symlink() {
                self.layout.make_read_only_exactly(&path);
            }
        }
        Ok(configs)
    }

    fn git_configs(&self) -> Vec<PathBuf> {
        self.inspected
            .survey
            .files()
            .filter(|(path, kind)| *kind == Kind::GitConfig && path.is_file())
            .map(|it| it.0)
            .collect()
    }

    /// The directories of hooks and the further config files that git is told to use.
    fn named_by_git(&self, users_config: &[Entry]) -> Vec<PathBuf> {
        let is_hooks = |entry: &&Entry| entry.key == "core.hookspath";
        let mut found = Vec::new();
        for config in self.git_configs() {
            let git_directory = config.with_file_name("");
            let tops = match self.inspected.project.git_directories.contains(&git_directory) {
                true => {
                    self.inspected.project.roots.iter().chain(&self.inspected.project.main).cloned().collect()
                }
                false => Vec::from_iter(git_directory.parent().map(Path::to_owned)),
            };
            let (mut entries, mut files) = (users_config.to_vec(), vec![config]);
            for _ in 0..MAX_INCLUDE_DEPTH {
                for file in std::mem::take(&mut files) {
                    let own = self.entries_that_name_paths(&file);
                    files.extend(
                        own.iter()
                            .filter(|it| it.is_include())
                            .map(|it| it.path_from(&file.with_file_name(""))),
                    );
                    entries.extend(own);
                }
                files.retain(|file| !found.contains(file));
                found.extend(files.iter().cloned());
            }
            found.extend(
                entries.iter().filter(is_hooks).flat_map(|it| tops.iter().map(|top| it.path_from(top))),
            );
        }
        found
    }

    /// Most configs have none, and then git need not be started.
    fn entries_that_name_paths(&self, file: &Path) -> Vec<Entry> {
        let bytes = dir::read(&resolve(file), MAX_CONFIG).unwrap_or_default();
        let has_any = String::from_utf8_lossy(&bytes).to_ascii_lowercase().contains("path");
        has_any.then(|| self.inspected.git.parse(&bytes).ok()).flatten().unwrap_or_default()
    }

    /// A hook is often a link to a script that is checked in.
    fn link_targets(&self) -> Vec<PathBuf> {
        let links =
            self.inspected.survey.files().filter(|(_, kind)| matches!(kind, Kind::Autorun | Kind::GitConfig));
        let target =
            |(link, _): (PathBuf, Kind)| Some(link.with_file_name("").join(std::fs::read_link(&link).ok()?));
        links.filter_map(target).collect()
    }
}
