//! Turning wishes about paths into steps that do not undo each other.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::route::{Route, resolve};
use crate::base::crypto::hash;
use crate::sandbox::plan::{OwnFile, Plan, Step};
use crate::sandbox::project::Project;

/// What the agent gets of everything below a path, unless a deeper one says otherwise.
#[derive(Clone, Copy, PartialEq)]
enum Zone {
    Absent,
    /// A directory of the agent's own is there.
    Private,
    Shown(Access),
    /// Absent, even if the command names it.
    Hidden,
    /// Absent, even if the user names it.
    Forbidden,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Read,
    /// The agent's changes are its own. Without overlays it has an empty one.
    Cache,
    /// Likewise, but without overlays it is read-only.
    CopyOnWrite,
    Write,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    Needed,
    Project,
    Named,
}

/// What a private directory may take the place of.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Over {
    Absent,
    Private,
    Shown,
}

/// Wishes come first, in any order. Then they are settled, and then what is shown can be covered.
pub struct Wishes {
    layout: Layout,
    shown: BTreeMap<PathBuf, (Access, Reason)>,
    private: BTreeMap<PathBuf, (Step, Over)>,
    closed: BTreeMap<PathBuf, (Zone, Option<Route>)>,
    links: BTreeMap<PathBuf, PathBuf>,
    /// Where overlays keep their changes.
    layers: PathBuf,
}

pub struct Layout {
    project: Arc<Project>,
    steps: BTreeSet<(PathBuf, Step)>,
    zones: BTreeMap<PathBuf, Zone>,
    /// Not covered, whatever the lists say.
    exposed: BTreeSet<PathBuf>,
    files: BTreeMap<String, OwnFile>,
}

impl Wishes {
    pub fn new(project: Arc<Project>, layers: PathBuf) -> Self {
        let (steps, zones, exposed, files) = Default::default();
        let (shown, private, closed, links) = Default::default();
        Self {
            layout: Layout { project, steps, zones, exposed, files },
            shown,
            private,
            closed,
            links,
            layers,
        }
    }

    pub fn expose(&mut self, path: &Path) {
        self.layout.exposed.extend(Route::to(path).map(|route| route.end));
        self.show(path, Access::Write, Reason::Named);
    }

    pub fn show(&mut self, path: &Path, access: Access, reason: Reason) {
        let Some(route) = Route::to(path).filter(|route| !route.is_barred) else { return };
        // An earlier run could have made a link in the project, and one of the command's paths with it.
        let is_planted = route.links.iter().any(|(link, _)| self.layout.project.holds(link));
        let is_too_wide = route.end.parent().is_none() || self.holds_a_private_directory(&route.end);
        if reason == Reason::Named || !(is_planted || (is_too_wide && reason == Reason::Needed)) {
            let wish = self.shown.entry(route.end).or_insert((access, reason));
            *wish = (wish.0.max(access), wish.1.max(reason));
        }
        if reason == Reason::Named || !is_planted {
            self.links.extend(route.links);
        }
    }

    /// Such as /home or /var, which hold what is not the user's to show.
    fn holds_a_private_directory(&self, path: &Path) -> bool {
        self.private.iter().any(|(private, (_, over))| *over == Over::Shown && private.starts_with(path))
    }

    /// Keeps the links on the way to a path, so that it can be named as it is outside.
    pub fn keep_way_to(&mut self, path: &Path) {
        self.links.extend(path.ancestors().find_map(Route::to).into_iter().flat_map(|route| route.links));
    }

    /// `step` mounts the directory that the agent has there.
    pub fn make_private(&mut self, path: &Path, step: Step, over: Over) {
        self.keep_way_to(path);
        let path = resolve(path);
        if path.parent().is_some() && self.private.get(&path).is_none_or(|(_, earlier)| *earlier <= over) {
            self.private.insert(path, (step, over));
        }
    }

    pub fn hide(&mut self, path: &Path) {
        if let Some(route) = Route::to(path) {
            self.closed.entry(route.end.clone()).or_insert((Zone::Hidden, Some(route)));
        }
    }

    /// For what is Tollgate's own. Nothing exposes it.
    pub fn forbid(&mut self, path: &Path) {
        let route = Route::to(path);
        self.closed.insert(
            route.as_ref().map_or_else(|| resolve(path), |it| it.end.clone()),
            (Zone::Forbidden, route),
        );
    }

    pub fn settle(mut self) -> Layout {
        let paths: BTreeSet<_> =
            self.shown.keys().chain(self.private.keys()).chain(self.closed.keys()).cloned().collect();
        for path in paths {
            self.decide(&path);
        }
        let mut layout = self.layout;
        for (link, text) in self.links {
            if link.parent().is_some_and(|parent| layout.is_free(parent)) && !layout.zones.contains_key(&link)
            {
                layout.step(&link, Step::Link(text.into()));
            }
        }
        layout
    }

    /// All that is above `path` has been decided.
    fn decide(&mut self, path: &Path) {
        let (above, wish) = (self.layout.zone_of(path), self.shown.get(path).copied());
        let is_named = wish.is_some_and(|(_, reason)| reason == Reason::Named);
        let closed = self.closed.remove(path).filter(|(zone, _)| *zone == Zone::Forbidden || !is_named);
        let private = self.private.remove(path).filter(|(_, over)| match above {
            Zone::Absent => !is_named && (*over > Over::Absent || wish.is_none()),
            Zone::Private => !is_named && *over >= Over::Private,
            Zone::Shown(_) | Zone::Hidden => !is_named && *over == Over::Shown,
            Zone::Forbidden => false,
        });
        let zone = match (closed, private, wish) {
            _ if above == Zone::Forbidden => return,
            (Some((zone, route)), ..) => {
                if matches!(above, Zone::Shown(_)) {
                    self.layout.close(path, zone, route);
                }
                zone
            }
            (_, Some((step, _)), _) => {
                self.layout.step(path, step);
                Zone::Private
            }
            (.., Some((_, Reason::Needed))) if above == Zone::Hidden => return,
            (.., Some((access, _))) if matches!(above, Zone::Shown(has) if has >= access) => return,
            (.., Some((access, reason))) => {
                self.layout.step(path, self.step_that_shows(path, access, reason));
                Zone::Shown(access)
            }
            (None, None, None) => return,
        };
        self.layout.zones.insert(path.to_owned(), zone);
    }

    fn step_that_shows(&self, path: &Path, access: Access, reason: Reason) -> Step {
        if matches!(access, Access::Cache | Access::CopyOnWrite) && path.is_dir() {
            let layer = self.layers.join(short_hash(path)).into();
            return Step::Overlay { layer, or_read_only: access == Access::CopyOnWrite };
        }
        Step::Show {
            source: path.into(),
            is_writable: access == Access::Write,
            is_required: reason != Reason::Needed,
        }
    }
}

impl Layout {
    fn close(&mut self, path: &Path, zone: Zone, route: Option<Route>) {
        route.iter().for_each(|route| self.pin_way(route));
        self.step(path, if zone == Zone::Forbidden { Step::Forbid } else { Step::Empty });
    }

    /// An agent could else move a directory aside, and have a later run miss it or a reload read another file.
    fn pin_way(&mut self, route: &Route) {
        for path in route.directories.iter().chain(route.links.iter().map(|(link, _)| link)) {
            if path.parent().is_some_and(|parent| self.is_writable(parent)) && self.is_writable(path) {
                self.step(path, Step::Pin);
            }
        }
    }

    /// Follows links, and keeps the way there as it is. Returns the path that has become read-only.
    pub fn make_read_only(&mut self, path: &Path) -> Option<PathBuf> {
        let route = Route::to(path).filter(|route| !self.exposed.contains(&route.end))?;
        self.pin_way(&route);
        self.make_read_only_exactly(&route.end).then_some(route.end)
    }

    /// Only this name, which may be a link. False if the agent cannot write there anyway.
    pub fn make_read_only_exactly(&mut self, path: &Path) -> bool {
        let is_needed = self.is_writable(path) && !self.exposed.contains(path);
        if is_needed {
            self.step(path, Step::ReadOnly);
            self.zones.insert(path.to_owned(), Zone::Shown(Access::Read));
        }
        is_needed
    }

    /// Takes back [`Self::make_read_only_exactly`], and has `step` mount something else there.
    pub fn replace_read_only(&mut self, path: &Path, step: Option<Step>) {
        self.steps.retain(|(at, _)| at != path);
        self.steps.extend(step.map(|step| (path.to_owned(), step)));
        self.zones.remove(path);
    }

    /// Opens a directory again inside one that has been made read-only.
    pub fn make_writable(&mut self, path: &Path) {
        if self.zone_of(path) == Zone::Shown(Access::Read) {
            self.step(path, Step::Show { source: path.into(), is_writable: true, is_required: false });
            self.zones.insert(path.to_owned(), Zone::Shown(Access::Write));
        }
    }

    /// Whether the agent sees the real file, and the user has not asked for that by name.
    pub fn may_cover(&self, path: &Path) -> bool {
        matches!(self.zone_of(path), Zone::Shown(_)) && !self.exposed.contains(path)
    }

    /// The agent finds `file` in place of what is at this name, and cannot write to it.
    pub fn cover(&mut self, path: &Path, file: OwnFile) {
        // git would take another mode for a change.
        let is_executable = || path.metadata().is_ok_and(|found| found.mode() & 0o100 != 0);
        match file {
            _ if !self.may_cover(path) => {}
            OwnFile::Bytes(bytes) if is_executable() => self.mount_file(path, OwnFile::Executable(bytes)),
            file => self.mount_file(path, file),
        }
    }

    /// Puts a read-only file there, whether or not the real one is shown or hidden.
    pub fn place(&mut self, path: &Path, text: String) {
        let Some(parent) = path.parent() else { return };
        if self.is_free(parent) && !matches!(self.zone_of(path), Zone::Shown(_)) {
            self.steps.retain(|(at, _)| at != path);
            self.step(path, Step::File);
        } else if matches!(self.zone_of(parent), Zone::Hidden | Zone::Forbidden) {
            return;
        }
        self.steps.retain(|(at, step)| at != path || !matches!(step, Step::Empty | Step::Forbid));
        self.mount_file(path, OwnFile::Bytes(text.into()));
    }

    fn mount_file(&mut self, path: &Path, file: OwnFile) {
        let name = format!("file-{}", self.files.len());
        self.files.insert(name.clone(), file);
        self.step(path, Step::Replace(name));
        self.zones.insert(path.to_owned(), Zone::Hidden);
    }

    /// Puts a file in the agent's directory of Tollgate's files.
    pub fn add_file(&mut self, name: &str, content: impl Into<Vec<u8>>) {
        self.files.insert(name.into(), OwnFile::Bytes(content.into()));
    }

    pub fn step(&mut self, path: &Path, step: Step) {
        self.steps.insert((path.to_owned(), step));
    }

    fn zone_of(&self, path: &Path) -> Zone {
        path.ancestors().find_map(|ancestor| self.zones.get(ancestor).copied()).unwrap_or(Zone::Absent)
    }

    /// Whether Tollgate can make things there without touching a real directory.
    pub fn is_free(&self, path: &Path) -> bool {
        matches!(self.zone_of(path), Zone::Absent | Zone::Private)
    }

    pub fn is_private(&self, path: &Path) -> bool {
        self.zone_of(path) == Zone::Private
    }

    pub fn is_closed(&self, path: &Path) -> bool {
        matches!(self.zone_of(path), Zone::Hidden | Zone::Forbidden)
    }

    /// Whether the agent can write to the real one.
    pub fn is_writable(&self, path: &Path) -> bool {
        self.zone_of(path) == Zone::Shown(Access::Write)
    }

    /// Whether the agent could put another file under this name.
    pub fn can_replace(&self, path: &Path) -> bool {
        let Some(Route { end, links, .. }) = Route::to(path) else { return false };
        let on_the_way = links.iter().map(|(link, _)| link).chain([&end]);
        on_the_way.filter_map(|path| path.parent()).any(|directory| self.is_writable(directory))
    }

    pub fn steps(&self) -> impl Iterator<Item = &(PathBuf, Step)> {
        self.steps.iter()
    }

    /// The paths in the project that are set apart, each with whether the agent can write there.
    pub fn zones_in_project(&self) -> Vec<(PathBuf, bool)> {
        let inside = self.zones.iter().filter(|(path, _)| self.project.holds(path));
        inside.map(|(path, zone)| (path.clone(), *zone == Zone::Shown(Access::Write))).collect()
    }

    pub fn into_plan(self) -> Plan {
        let steps = self.steps.into_iter().map(|(path, step)| (path.into(), step)).collect();
        Plan { steps, files: self.files, ..Plan::default() }
    }
}

/// A file name that stands for a path.
pub fn short_hash(path: &Path) -> String {
    hex::encode(&hash([path.as_os_str().as_encoded_bytes()])[..6])
}
