//! A list of every directory in a project, with the files in it that need care. It can be brought up to date
//! without reading what has not changed.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use rayon::prelude::*;
use rustix::fs::{FileType, Stat};

use super::names::{self, DEPENDENCIES, Format, is_one_of};
use super::parallel::in_parallel;
use crate::base::clock::Timestamp;
use crate::base::dir::{Dir, Stamp};

const MAX_DIRECTORIES: usize = 500_000;
/// Twice what a program can name.
const MAX_PATH: usize = 8192;
/// With these a directory becomes a repository.
const GIT_PARTS: [&str; 4] = ["HEAD", "commondir", "objects", "refs"];

#[derive(Default)]
pub struct Survey {
    roots: Vec<PathBuf>,
    excluded: Vec<PathBuf>,
    /// Further places that run unasked, such as `core.hooksPath`.
    marked: Vec<PathBuf>,
    directories: HashMap<PathBuf, Listing>,
}

/// What a directory is part of.
#[derive(Clone, Copy, PartialEq)]
pub enum Area {
    Project,
    Dependencies,
    /// All that is in it may run unasked.
    Autorun,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Secret(Format),
    Instructions,
    /// A file or link that may run unasked.
    Autorun,
    GitConfig,
    /// A `.git` or `commondir` that is no directory.
    GitPointer,
    /// The commands that are left of a rebase.
    RebaseList,
}

pub struct Listing {
    pub area: Area,
    pub is_git_directory: bool,
    /// Always known in an area that runs unasked.
    pub identity: Option<Identity>,
    pub files: Vec<(OsString, Kind)>,
    pub children: Vec<(OsString, Area)>,
    /// None if it changed so shortly before that another change could leave the same stamp.
    stamp: Option<Stamp>,
}

/// A directory's stamp, and the names that it has with that stamp.
pub type KnownNames<'a> = (Stamp, Vec<(&'a OsStr, FileType)>);

/// A device and an inode.
pub type Identity = (u64, u64);

#[allow(clippy::unnecessary_cast, reason = "the types differ between systems")]
pub fn identity_of(found: &Stat) -> Identity {
    (found.st_dev as u64, found.st_ino as u64)
}

impl Survey {
    pub fn take(roots: &[PathBuf], excluded: &[PathBuf]) -> Result<Self> {
        Self::take_knowing(roots, excluded, |_| None)
    }

    /// Reads only the directories whose names are not `known` from a moment ago.
    pub fn take_knowing<'a>(
        roots: &[PathBuf],
        excluded: &[PathBuf],
        known: impl Fn(&Path) -> Option<KnownNames<'a>> + Sync,
    ) -> Result<Self> {
        let mut survey = Self { roots: roots.to_vec(), excluded: excluded.to_vec(), ..Self::default() };
        survey.list_knowing(roots.to_vec(), known)?;
        Ok(survey)
    }

    pub fn get(&self, directory: &Path) -> Option<&Listing> {
        self.directories.get(directory)
    }

    pub fn directories(&self) -> impl Iterator<Item = (&PathBuf, &Listing)> {
        self.directories.iter()
    }

    pub fn files(&self) -> impl Iterator<Item = (PathBuf, Kind)> {
        self.directories().flat_map(|(path, listing)| listing.files_in(path))
    }

    /// Has a path treated as one that runs unasked, whether or not it exists.
    pub fn mark(&mut self, path: &Path) -> Result<()> {
        self.marked.push(path.to_owned());
        self.list(path.ancestors().skip(1).map(Path::to_owned).collect()).map(drop)
    }

    /// Whether a change to this name could change the directory's listing or matter in it.
    pub fn cares_about(&self, directory: &Path, name: &OsStr) -> bool {
        self.get(directory).is_some_and(|listing| {
            let kind = self.place(directory, listing.area, listing.is_git_directory).kind_of(name, true);
            is_one_of(name, &GIT_PARTS) || kind.is_some_and(|kind| kind != Kind::Instructions)
        })
    }

    /// Forgets a directory and all below it, so that it is read afresh.
    pub fn forget(&mut self, directory: PathBuf) {
        let mut pending = vec![directory];
        while let Some(path) = pending.pop() {
            let children = self.directories.remove(&path).into_iter().flat_map(|listing| listing.children);
            pending.extend(children.map(|(name, _)| path.join(name)));
        }
    }

    /// The directories that may have changed since they were listed.
    pub fn changed(&self) -> Result<Vec<PathBuf>> {
        let has_changed = |(path, listing): &(&PathBuf, &Listing)| listing.is_out_of_date(path);
        let mut changed: Vec<_> =
            in_parallel(|| self.directories.par_iter().filter(has_changed).map(|it| it.0.clone()).collect())?;
        changed.extend(self.roots.iter().filter(|root| self.get(root).is_none()).cloned());
        Ok(changed)
    }

    /// Lists these directories again, and all that is new below them. Returns each that it listed.
    pub fn list(&mut self, directories: Vec<PathBuf>) -> Result<Vec<PathBuf>> {
        self.list_knowing(directories, |_| None)
    }

    fn list_knowing<'a>(
        &mut self,
        directories: Vec<PathBuf>,
        known: impl Fn(&Path) -> Option<KnownNames<'a>> + Sync,
    ) -> Result<Vec<PathBuf>> {
        let with_area = |path: PathBuf| {
            let of_root = self.roots.contains(&path).then_some(Area::Project);
            self.get(&path).map(|listing| listing.area).or(of_root).map(|area| (path, area))
        };
        let (mut level, mut listed): (Vec<_>, _) =
            (directories.into_iter().filter_map(with_area).collect(), Vec::new());
        while !level.is_empty() {
            let listing =
                |(path, area): &(PathBuf, Area)| match known(path).filter(|_| *area != Area::Autorun) {
                    Some((stamp, names)) => {
                        Ok(Some(Listing { stamp: Some(stamp), ..self.classify(path, *area, &names) }))
                    }
                    None => self.read(path, *area),
                };
            let listings: Vec<_> = in_parallel(|| level.par_iter().map(listing).collect())?;
            let mut children = Vec::new();
            for ((path, _), listing) in level.into_iter().zip(listings) {
                match listing.with_context(|| format!("cannot read {}", path.display()))? {
                    Some(listing) => {
                        children.extend(listing.children.iter().map(|(name, area)| (path.join(name), *area)));
                        listed.push(path.clone());
                        self.directories.insert(path, listing);
                    }
                    None => self.forget(path),
                }
            }
            children.retain(|(path, area)| {
                self.get(path).is_none_or(|known| known.area != *area)
                    && !self.excluded.contains(path)
                    && path.as_os_str().len() <= MAX_PATH
            });
            ensure!(
                self.directories.len() + children.len() <= MAX_DIRECTORIES,
                "there are over {MAX_DIRECTORIES} directories to search for secrets and hooks; list the bulk under \
                 `isolation.hide`"
            );
            level = children;
        }
        Ok(listed)
    }

    /// None if it has gone, or if it is closed to us and so to the agent.
    fn read(&self, path: &Path, area: Area) -> io::Result<Option<Listing>> {
        let started = Timestamp::now();
        let opened = Dir::open(path).and_then(|it| Ok((rustix::fs::fstat(&it)?, it.list()?)));
        let (found, entries) = match opened.as_ref().map_err(io::Error::kind) {
            Err(ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::PermissionDenied) => {
                return Ok(None);
            }
            _ => opened?,
        };
        let names: Vec<_> = entries.iter().map(|(name, kind)| (name.as_os_str(), *kind)).collect();
        let stamp = Some(Stamp::of(&found)).filter(|stamp| stamp.was_settled_at(started));
        Ok(Some(Listing { identity: Some(identity_of(&found)), stamp, ..self.classify(path, area, &names) }))
    }

    fn classify(&self, path: &Path, area: Area, entries: &[(&OsStr, FileType)]) -> Listing {
        let has = |part: &str| entries.iter().any(|(name, _)| name.eq_ignore_ascii_case(part));
        let is_git_directory = path.file_name().is_some_and(|name| is_one_of(name, &[".git"]))
            || (has("objects") && has("refs"))
            || (has("HEAD") && has("commondir"));
        let place = self.place(path, area, is_git_directory);
        let (mut files, mut children) = (Vec::new(), Vec::new());
        for &(name, kind) in entries {
            if kind.is_dir() {
                children.push((name.to_owned(), place.area_of(name)));
            } else {
                let secret = place.format_of(name).map(Kind::Secret);
                let kinds = secret.into_iter().chain(place.kind_of(name, kind == FileType::Symlink));
                files.extend(kinds.map(|kind| (name.to_owned(), kind)));
            }
        }
        Listing { area, is_git_directory, identity: None, files, children, stamp: None }
    }

    fn place<'a>(&'a self, path: &'a Path, area: Area, is_git_directory: bool) -> Place<'a> {
        let marked = self.marked.iter().filter_map(|marked| marked.strip_prefix(path).ok()).collect();
        Place { name: path.file_name().unwrap_or_default(), area, is_git_directory, marked }
    }
}

impl Listing {
    pub fn files_in(&self, directory: &Path) -> impl Iterator<Item = (PathBuf, Kind)> {
        self.files.iter().map(move |(name, kind)| (directory.join(name), *kind))
    }

    pub fn is_out_of_date(&self, path: &Path) -> bool {
        self.stamp.is_none() || rustix::fs::lstat(path).ok().map(|found| Stamp::of(&found)) != self.stamp
    }
}

/// A directory, as far as it decides what the names in it mean.
struct Place<'a> {
    name: &'a OsStr,
    area: Area,
    is_git_directory: bool,
    /// The marked paths that go through it, from here on.
    marked: Vec<&'a Path>,
}

impl Place<'_> {
    fn area_of(&self, name: &OsStr) -> Area {
        if self.name == ".claude" && name == "worktrees" {
            Area::Project
        } else if self.runs_unasked(name) {
            Area::Autorun
        } else if DEPENDENCIES.iter().any(|known| name == *known) {
            Area::Dependencies
        } else {
            self.area
        }
    }

    fn kind_of(&self, name: &OsStr, is_link: bool) -> Option<Kind> {
        let is = |names: &[&str]| is_one_of(name, names);
        let diverts_a_mark = is_link && self.marked.iter().any(|rest| rest.starts_with(name));
        if self.runs_unasked(name) || diverts_a_mark {
            (is_link || !names::is_inert(name)).then_some(Kind::Autorun)
        } else if is(&[".git"]) || (self.is_git_directory && is(&["commondir"])) {
            Some(Kind::GitPointer)
        } else if self.is_git_directory && is(&["config", "config.worktree"]) {
            Some(Kind::GitConfig)
        } else if self.is_git_directory && is_link && is(&["rebase-merge", "modules", "worktrees"]) {
            Some(Kind::Autorun)
        } else if is(&["git-rebase-todo"]) {
            Some(Kind::RebaseList)
        } else {
            (self.area == Area::Project && names::is_instructions(name)).then_some(Kind::Instructions)
        }
    }

    fn format_of(&self, name: &OsStr) -> Option<Format> {
        let name = names::before_it_was_set_aside(name);
        let is_settings = self.area == Area::Autorun
            && (names::ends_with(name, ".json") || names::ends_with(name, ".toml"));
        Format::of_secret_file(name).or(is_settings.then_some(Format::Settings))
    }

    fn runs_unasked(&self, name: &OsStr) -> bool {
        self.area == Area::Autorun
            || (self.area == Area::Project && names::is_autorun(name))
            || (self.is_git_directory && is_one_of(name, &["hooks"]))
            || self.marked.iter().any(|rest| rest.as_os_str() == name)
    }
}
