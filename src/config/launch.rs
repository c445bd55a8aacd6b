//! `[run]` and `[isolation]`: how `tollgate run` starts an agent.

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

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Isolation {
    pub hide: List<PathBuf>,
    pub read_only: List<PathBuf>,
    /// Exceptions to what is hidden, private or read-only.
    pub expose: List<PathBuf>,
}

impl Isolation {
    pub(super) fn paths_mut(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        [&mut self.hide, &mut self.read_only, &mut self.expose].into_iter().flat_map(|list| &mut list.0)
    }
}
