//! Where files that run outside can be, for the parts of the guard that have no survey at hand.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Baseline;
use super::versions::Versions;
use crate::sandbox::git::history::ObjectId;
use crate::sandbox::names::{self, DEPENDENCIES};
use crate::sandbox::project::Project;

/// The agent gets a copy. Paths are absolute, and kept as `OsString` since they need not be UTF-8.
#[derive(Serialize, Deserialize)]
pub struct Scope {
    pub(super) versions: Versions,
    at_head: BTreeMap<OsString, ObjectId>,
    /// Each with whether the agent can write there. The deepest one counts.
    zones: Vec<(OsString, bool)>,
    /// The uppermost paths that ran outside at the start.
    pub(super) protected: Vec<OsString>,
    unguarded: Vec<OsString>,
    mirrors: Vec<OsString>,
}

impl Scope {
    pub fn new(
        project: &Project,
        zones: &[(PathBuf, bool)],
        protected: &[PathBuf],
        baseline: &Baseline,
    ) -> Self {
        let roots = project.roots.iter().map(|path| (path.into(), true));
        let excluded = project.excluded.iter().map(|path| (path.into(), false));
        Self {
            versions: baseline.tracked.versions.clone(),
            at_head: baseline.tracked.at_head.iter().map(|(path, id)| (path.into(), id.clone())).collect(),
            zones: roots.chain(excluded).chain(zones.iter().map(|(path, is)| (path.into(), *is))).collect(),
            protected: protected.iter().map(Into::into).collect(),
            unguarded: baseline.unguarded.iter().map(Into::into).collect(),
            mirrors: baseline.mirrors.iter().map(|mirror| mirror.top.clone().into()).collect(),
        }
    }

    /// `relative` starts at `top`, the top of a work tree.
    pub(super) fn runs_outside(&self, top: &Path, relative: &Path) -> bool {
        let path = top.join(relative);
        let is_packages = |part| DEPENDENCIES.iter().any(|known| part == *known);
        let is_named = top.iter().all(|part| !is_packages(part))
            && relative.iter().take_while(|part| !is_packages(part)).any(names::is_autorun);
        // What is protected above a work tree, as `.claude` above `.claude/worktrees/a`, ends at its top.
        let is_protected = |it: &OsString| path.starts_with(it) && Path::new(it).starts_with(top);
        (is_named || self.protected.iter().any(is_protected))
            && self.zone_of(&path).is_some()
            && !self.unguarded.iter().any(|it| path.starts_with(it))
            && !path.file_name().is_some_and(names::is_inert)
    }

    pub(super) fn is_writable(&self, path: &Path) -> bool {
        self.zone_of(path) == Some(true)
    }

    pub(super) fn is_mirrored(&self, path: &Path) -> bool {
        let mut above =
            self.mirrors.iter().filter_map(|top| Some((Path::new(top), path.strip_prefix(top).ok()?)));
        above.any(|(top, rest)| !(top.ends_with(".claude") && rest.starts_with("worktrees")))
    }

    /// The blob that HEAD had there when the run started.
    pub(super) fn at_head(&self, path: &Path) -> Option<&ObjectId> {
        self.at_head.get(path.as_os_str())
    }

    fn zone_of(&self, path: &Path) -> Option<bool> {
        let above = self.zones.iter().filter(|(above, _)| path.starts_with(above));
        above.max_by_key(|(above, _)| above.len()).map(|(_, is_writable)| *is_writable)
    }
}
