//! This process's files and descriptors.

use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::Context;

/// Only its owner may see it, or the parents that are made with it. One that exists is left as it is.
pub fn make_private_directory(path: &Path) -> std::io::Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn own_binary() -> anyhow::Result<PathBuf> {
    std::env::current_exe().context("cannot find Tollgate's own binary")
}

/// Each stream takes two descriptors, and the usual soft limit is 1,024.
pub fn raise_open_file_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).ok();
}

/// How this process divides its file descriptor limit.
pub struct Descriptors {
    pub admin_connections: usize,
    pub idle_upstream: usize,
    /// For the proxy's clients and their requests.
    pub traffic: usize,
}

impl Descriptors {
    /// For the store, listeners, DNS and secret commands.
    const OWN: usize = 64;

    /// Based on the hard limit, to which the soft one is raised.
    pub fn of_process() -> Self {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
        let limit = limit.and_then(|limit| usize::try_from(limit).ok()).unwrap_or(1 << 20);
        let (admin_connections, idle_upstream) = ((limit / 16).clamp(8, 512), (limit / 32).clamp(8, 4096));
        let traffic = limit.saturating_sub(Self::OWN + admin_connections + idle_upstream).max(32);
        Self { admin_connections, idle_upstream, traffic }
    }
}
