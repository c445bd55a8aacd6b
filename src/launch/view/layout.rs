//! Turning wishes about paths into steps that do not undo each other.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

use super::route::Route;
use crate::launch::isolation::{Plan, Step};

/// What the agent gets of everything below a path, unless a deeper one says otherwise.
#[derive(Clone, Copy, PartialEq)]
enum Zone {
    Shown,
    /// Empty, but for what the command needs.
    Private,
    /// Empty, but for what the user has named.
    Hidden,
    Forbidden,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Named,
    Needed,
}

#[derive(Default)]
pub struct Layout {
    steps: BTreeSet<(PathBuf, Step)>,
    zones: BTreeMap<PathBuf, Zone>,
    wanted: BTreeSet<(PathBuf, Reason)>,
    links: BTreeSet<(PathBuf, PathBuf)>,
    /// Not hidden, private or read-only, whatever the lists say.
    exposed: BTreeSet<PathBuf>,
    files: BTreeMap<String, String>,
}

impl Layout {
    /// Comes before the calls that it makes an exception to.
    pub fn expose(&mut self, path: &Path) {
        self.exposed.extend(Route::to(path).map(|route| route.end));
        self.show(path, Reason::Named);
    }

    pub fn show(&mut self, path: &Path, reason: Reason) {
        if let Some(route) = Route::to(path).filter(|route| !route.is_barred) {
            self.wanted.insert((route.end, reason));
            self.links.extend(route.links);
        }
    }

    pub fn make_private(&mut self, path: &Path) {
        if let Some(Route { end, .. }) = self.unless_exposed(path) {
            self.step(&end, Step::Empty);
            self.zones.insert(end, Zone::Private);
        }
    }

    pub fn hide(&mut self, path: &Path) {
        if let Some(route) = self.unless_exposed(path) {
            self.guard(route, Step::Empty, Some(Zone::Hidden));
        }
    }

    /// For what is Tollgate's own. Nothing exposes it.
    pub fn forbid(&mut self, path: &Path) {
        if let Some(route) = Route::to(path) {
            self.guard(route, Step::Forbid, Some(Zone::Forbidden));
        } else {
            // It is covered when it appears.
            self.step(path, Step::Forbid);
        }
    }

    /// As [`Self::forbid`], but the agent reads `text` there.
    pub fn disguise(&mut self, path: &Path, text: String) {
        if let Some(route) = Route::to(path) {
            let name = format!("file-{}", self.files.len());
            self.add_file(&name, text);
            self.guard(route, Step::Replace(name), Some(Zone::Forbidden));
        }
    }

    pub fn make_read_only(&mut self, path: &Path) {
        if let Some(route) = self.unless_exposed(path) {
            self.guard(route, Step::ReadOnly, None);
        }
    }

    /// The agent reads `text` in this file, and cannot write to it.
    pub fn replace(&mut self, path: &Path, text: String) {
        if let Some(route) = self.unless_exposed(path).filter(|route| !route.is_barred) {
            self.replace_exactly(&route.end, text);
            self.zones.entry(route.end).or_insert(Zone::Hidden);
        }
    }

    /// The text is made from the file's own, so it must not be that of a file which is out of sight.
    pub fn replace_if_shown(&mut self, real_path: &Path, text: String) {
        if self.zone_of(real_path) == Zone::Shown {
            self.replace(real_path, text);
        }
    }

    /// If the path is a link, it is the link that is replaced.
    pub fn replace_exactly(&mut self, path: &Path, text: String) {
        let name = format!("file-{}", self.files.len());
        self.add_file(&name, text);
        self.step(path, Step::Replace(name));
    }

    /// Puts a file in the agent's directory of Tollgate's files.
    pub fn add_file(&mut self, name: &str, text: String) {
        self.files.insert(name.into(), text);
    }

    pub fn step(&mut self, path: &Path, step: Step) {
        self.steps.insert((path.to_owned(), step));
    }

    fn unless_exposed(&self, path: &Path) -> Option<Route> {
        Route::to(path).filter(|route| !self.exposed.contains(&route.end))
    }

    /// The way there is pinned too. An agent could else move a directory aside, and have a later run miss it
    /// or a reload read another file.
    fn guard(&mut self, route: Route, step: Step, zone: Option<Zone>) {
        // A directory of its own that is closed now, the agent can open.
        if route.is_barred && !may_change(&route.end) {
            return;
        }
        for path in route.directories.iter().chain(route.links.iter().map(|(link, _)| link)) {
            if path.parent().is_some_and(may_change) {
                self.step(path, Step::Pin);
            }
        }
        self.step(&route.end, step);
        if let Some(zone) = zone.filter(|_| self.zones.get(&route.end) != Some(&Zone::Forbidden)) {
            self.zones.insert(route.end, zone);
        }
    }

    fn zone_of(&self, path: &Path) -> Zone {
        path.ancestors().find_map(|ancestor| self.zones.get(ancestor).copied()).unwrap_or(Zone::Shown)
    }

    /// Decides what is shown. Comes after every wish.
    pub fn settle(&mut self) {
        for (path, reason) in std::mem::take(&mut self.wanted) {
            let is_granted = match self.zone_of(&path) {
                Zone::Private => true,
                Zone::Hidden => reason == Reason::Named,
                Zone::Shown | Zone::Forbidden => false,
            };
            if is_granted && !self.zones.contains_key(&path) {
                self.step(&path, Step::Show(path.clone().into()));
                self.zones.insert(path, Zone::Shown);
            }
        }
        for (link, text) in std::mem::take(&mut self.links) {
            let is_made =
                self.steps.iter().any(|(path, step)| *path == link && matches!(step, Step::Link(_)));
            if self.is_private(&link) && !is_made {
                self.step(&link, Step::Link(text.into()));
            }
        }
    }

    pub fn is_private(&self, path: &Path) -> bool {
        self.zone_of(path) == Zone::Private
    }

    /// Whether the agent sees the directory that this file is in.
    pub fn shows_directory_of(&self, path: &Path) -> bool {
        let Some(Route { end, links, .. }) = Route::to(path) else { return false };
        let on_the_way = links.iter().map(|(link, _)| link).chain([&end]);
        on_the_way.filter_map(|path| path.parent()).any(|directory| self.zone_of(directory) == Zone::Shown)
    }

    pub fn into_plan(self) -> Plan {
        let steps = self.steps.into_iter().map(|(path, step)| (path.into(), step)).collect();
        Plan { steps, files: self.files, ..Plan::default() }
    }
}

fn may_change(directory: &Path) -> bool {
    let is_ours = |found: std::fs::Metadata| found.uid() == rustix::process::geteuid().as_raw();
    directory.metadata().is_ok_and(is_ours) || access(directory, Access::WRITE_OK).is_ok()
}
