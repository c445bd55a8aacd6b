//! `[[program]]`: what an isolated program needs of its user's home directory.

use std::ffi::OsString;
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
    /// Put before the user's arguments when it is the command, isolated or not.
    #[serde(default)]
    arguments: List<String>,
    /// Shown as they are. What the agent changes in them stays in its private home. `*.md` names all with that ending.
    #[serde(default)]
    pub read: List<PathBuf>,
    /// Copied, with stand-ins for their secrets.
    #[serde(default)]
    pub settings: List<PathBuf>,
    /// Directories that each run has to itself, empty.
    #[serde(default)]
    pub temporary: List<PathBuf>,
    /// The conversations in it that belong to this project are copied.
    pub conversations: Option<PathBuf>,
    /// The files in which it lists its conversations, by the start of their names. When one is copied they are
    /// removed, so that it makes them again.
    #[serde(default)]
    pub indexes: List<String>,
}

impl Program {
    /// What the presets declare for a command of this name, whether or not they are on.
    pub fn for_command(command: &Path) -> Vec<Self> {
        let preset =
            preset::for_command(command).and_then(|name| preset::load(name, &Environment::default()).ok());
        preset.map(|preset| preset.program).unwrap_or_default()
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

    pub fn paths(&self, names: &[PathBuf]) -> Vec<PathBuf> {
        let matching = |path: PathBuf| {
            let Some(end) = path.file_name().and_then(|name| name.to_str()?.strip_prefix('*')) else {
                return vec![path];
            };
            let entries = std::fs::read_dir(path.with_file_name("")).into_iter().flatten().flatten();
            let entries = entries.filter(|it| it.file_name().as_encoded_bytes().ends_with(end.as_bytes()));
            entries.map(|entry| entry.path()).collect()
        };
        names.iter().map(|name| self.path(name)).flat_map(matching).collect()
    }

    /// The command, with the arguments that its program is to have.
    pub fn complete(programs: &[Self], command: &[OsString]) -> Vec<OsString> {
        let Some((first, rest)) = command.split_first() else { return Vec::new() };
        let program = programs.iter().find(|it| Path::new(first).file_name() == Some(it.command.as_ref()));
        let added = program.into_iter().flat_map(|it| it.arguments.iter().map(OsString::from));
        std::iter::once(first.clone()).chain(added).chain(rest.iter().cloned()).collect()
    }
}

fn within(directory: PathBuf, name: &Path) -> PathBuf {
    let mut path = name.to_owned();
    Source { directory, ..Source::default() }.resolve(&mut path);
    path
}
