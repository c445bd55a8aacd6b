//! `[[program]]`: what an isolated program needs of its user's home directory.

use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::environment::Environment;
use super::preset;
use super::source::Source;
use super::values::List;

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Program {
    /// Its name on the command line.
    pub command: String,
    /// Where it keeps its files. The agent has one of its own there, and the paths below start in it.
    directory: PathBuf,
    /// A variable that moves the directory.
    variable: Option<String>,
    /// Shown as they are. What the agent changes in them stays in its private home.
    #[serde(default)]
    pub read: List<PathBuf>,
    /// Copied, with stand-ins for their secrets.
    #[serde(default)]
    pub settings: List<PathBuf>,
    /// The conversations in it that belong to this project are copied.
    pub conversations: Option<PathBuf>,
}

impl Program {
    /// What the presets declare for a command of this name, whether or not they are on.
    pub fn for_command(command: &Path) -> Vec<Self> {
        let name = command.file_name().unwrap_or_default().to_string_lossy();
        let line = format!("\ncommand = \"{name}\"\n");
        let declaring = preset::PRESETS.iter().filter(|(_, text)| text.contains(&line));
        let presets = declaring.filter_map(|(preset, _)| preset::load(preset, &Environment::default()).ok());
        presets.flat_map(|preset| preset.program).filter(|program| program.command == name).collect()
    }

    pub(super) fn resolve(mut self, source: &Source) -> Self {
        source.resolve(&mut self.directory);
        self
    }

    pub fn directory(&self) -> PathBuf {
        // Not from a `.env` file, and not a path in the working directory.
        let moved = self.variable.as_ref().and_then(std::env::var_os).map(PathBuf::from);
        moved.filter(|path| path.is_absolute()).unwrap_or_else(|| within("/".into(), &self.directory))
    }

    pub fn path(&self, name: &Path) -> PathBuf {
        within(self.directory(), name)
    }
}

fn within(directory: PathBuf, name: &Path) -> PathBuf {
    let mut path = name.to_owned();
    Source { directory, ..Source::default() }.resolve(&mut path);
    path
}
