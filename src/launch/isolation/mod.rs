//! Keeping the agent apart from Tollgate and from the network. This is the one seam between systems.

#[cfg_attr(not(target_os = "linux"), path = "unsupported.rs")]
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
mod system;

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};

pub use self::system::{Network, Sandbox, enter};

pub const SUBCOMMAND: &str = "internal-isolate";
/// Where the agent finds the files that Tollgate made for it.
pub const OWN_DIRECTORY: &str = "/run/tollgate";

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Isolation {
    /// Where the system allows it
    Auto,
    /// Refuse to start without it
    Required,
    Off,
}

/// Why this system gives no isolation, and what would change that. Nothing that an agent can do causes one.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{cause}. {fix}")]
pub struct Unavailable {
    pub cause: String,
    pub fix: String,
}

/// What to run, and what it sees.
#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    /// A directory comes before what is in it.
    pub steps: Vec<(OsString, Step)>,
    /// The contents of [`OWN_DIRECTORY`], by name.
    pub files: BTreeMap<String, String>,
    pub directory: OsString,
    pub command: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
}

#[cfg(target_os = "linux")]
impl Plan {
    /// Whether what is at this path outside is out of the agent's sight.
    fn is_emptied(&self, path: &std::path::Path) -> bool {
        let decides = |step: &Step| matches!(step, Step::Show(_) | Step::Empty | Step::Forbid);
        let nearest = self
            .steps
            .iter()
            .rfind(|(above, step)| decides(step) && path != above && path.starts_with(above));
        nearest.is_some_and(|(_, step)| !matches!(step, Step::Show(_)))
    }
}

/// What is done to one path. Several on the same path are taken in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Step {
    /// Puts here, in an emptied directory, what is at this path outside.
    Show(OsString),
    Link(OsString),
    Directory,
    /// A set of terminals of the agent's own.
    Terminals,
    /// Stops it from being renamed or removed.
    Pin,
    ReadOnly,
    /// A file reads as this one of [`Plan::files`].
    Replace(String),
    /// It is empty. What is written in a directory is gone after the run.
    Empty,
    /// It cannot be opened.
    Forbid,
}
