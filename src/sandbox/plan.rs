//! What `run` tells the first process in the namespaces to do.

use std::collections::BTreeMap;
use std::ffi::OsString;

use serde::{Deserialize, Serialize};

/// Where the agent finds the files that Tollgate made for it.
pub const OWN_DIRECTORY: &str = "/run/tollgate";

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Bounds {
    /// Threads count too.
    pub processes: u32,
    /// For all temporary files together. None for a quarter of the memory.
    pub scratch_mib: Option<u32>,
}

/// What to run, and what it sees. The agent's root directory starts empty.
#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    /// A directory comes before what is in it.
    pub steps: Vec<(OsString, Step)>,
    /// The contents of [`OWN_DIRECTORY`], by name.
    pub files: BTreeMap<String, OwnFile>,
    pub directory: OsString,
    pub command: Vec<OsString>,
    pub variables: Vec<(OsString, OsString)>,
}

#[derive(Serialize, Deserialize)]
pub enum OwnFile {
    Bytes(Vec<u8>),
    Executable(Vec<u8>),
    Link(OsString),
}

/// What is done to one path. Several on the same path are taken in this order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Step {
    /// Puts here what is at `source` outside. One that is not required may have gone.
    Show {
        source: OsString,
        is_writable: bool,
        is_required: bool,
    },
    /// What is at this path outside, with all changes going to a directory in `layer`. Where the kernel cannot
    /// do that, it is read-only or left out.
    Overlay {
        layer: OsString,
        or_read_only: bool,
    },
    /// The directory with this same path in the run's temporary file system.
    Scratch,
    Link(OsString),
    Directory,
    /// An empty file, for [`Step::Replace`] to cover.
    File,
    /// A set of terminals of the agent's own.
    Terminals,
    /// Stops it from being renamed or removed.
    Pin,
    ReadOnly,
    /// A file reads as this one of [`Plan::files`].
    Replace(String),
    Empty,
    /// It cannot be opened. If nothing is there yet, a file is covered when it appears.
    Forbid,
}
