//! Keeping an agent to its project: what it sees, what it may leave behind, and the way back.
//!
//! Before a run, [`project`] finds what is writable, [`checkpoint`] saves it, and [`survey`] says what is in it.
//! [`view`] turns that into a [`Plan`], which `linux/` carries out with namespaces. During the run [`guard`]
//! watches the project.

pub mod apparmor;
pub mod checkpoint;
mod confinement;
pub mod git;
mod guard;
mod home;
mod leftovers;
pub mod names;
mod parallel;
mod plan;
pub mod project;
mod survey;
#[cfg_attr(not(target_os = "linux"), path = "unsupported.rs")]
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
mod system;
pub mod view;

use std::path::Path;

use serde::{Deserialize, Serialize};

pub use self::confinement::{Confinement, Inspected, Report};
pub use self::git::remotes::remove_stand_ins;
pub use self::guard::filter::{SUBCOMMAND as GIT_FILTER, serve as serve_git_filter};
pub use self::guard::{Content, review};
pub use self::leftovers::Leftovers;
use self::names::Format;
pub use self::plan::{Bounds, OWN_DIRECTORY, Plan};
#[cfg(all(target_os = "linux", target_env = "gnu"))]
pub use self::system::use_built_in_name_services;
pub use self::system::{Network, Sandbox, enter};

pub const SUBCOMMAND: &str = "internal-isolate";

/// Why this system gives no isolation, and what would change that. Nothing that an agent can do causes one.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{cause}. {fix}")]
pub struct Unavailable {
    pub cause: String,
    pub fix: String,
}

/// Knows the run's keys, which the sandbox does not.
pub trait Disguise {
    /// The same text, with stand-ins in place of its secrets.
    fn rewrite(&self, format: Format, text: &str) -> Rewritten;

    /// Takes note that the agent is shown this in place of the file at `path`.
    fn covered(&self, path: &Path, rewritten: &Rewritten);
}

#[derive(Default)]
pub struct Rewritten {
    pub text: String,
    /// The names whose stand-ins open nothing.
    pub withheld: Vec<String>,
    /// The secrets that are distinct enough to be searched for in traffic.
    pub secrets: Vec<String>,
}
