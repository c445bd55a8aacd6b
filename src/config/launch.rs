//! `[run]` and `[isolation]`: how `tollgate run` starts an agent.

use std::num::NonZeroU32;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::values::List;

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Run {
    /// As if each were given with `--env-file`.
    pub env_files: List<PathBuf>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Isolation {
    /// The default for `--isolation`.
    pub mode: Mode,
    /// As if each were given with `--read`.
    pub read: List<PathBuf>,
    /// As if each were given with `--write`.
    pub write: List<PathBuf>,
    pub hide: List<PathBuf>,
    pub read_only: List<PathBuf>,
    /// Shown as they are, with no cover, guard or checkpoint of their own.
    pub expose: List<PathBuf>,
    /// Threads count too.
    pub max_processes: NonZeroU32,
    /// For all temporary files together. By default, a quarter of the memory.
    pub max_tmp_mib: Option<NonZeroU32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// Isolate. Where the system cannot, ask on a terminal, and else refuse to start
    #[default]
    Auto,
    /// Isolate, or refuse to start
    Required,
    /// Do not isolate
    Off,
}

impl Default for Isolation {
    fn default() -> Self {
        const MAX_PROCESSES: NonZeroU32 = NonZeroU32::MIN.saturating_add(4095);
        let (mode, read, write, hide, read_only, expose) = Default::default();
        Self { mode, read, write, hide, read_only, expose, max_processes: MAX_PROCESSES, max_tmp_mib: None }
    }
}

impl Isolation {
    pub(super) fn paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        let Self { read, write, hide, read_only, expose, .. } = self;
        [read, write, hide, read_only, expose].into_iter().flat_map(|list| &mut list.0)
    }
}
