//! `secret = { command = [..] }`, and finding its program without trusting the working directory.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::config::source::Source;
use crate::config::values::List;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "List<String>")]
pub struct Command {
    /// As it was written.
    pub name: String,
    pub arguments: Vec<String>,
    /// Found as the config is read, so that an agent cannot put another before it on `PATH`.
    pub program: Option<PathBuf>,
    /// The command's own `PATH`.
    pub search: Vec<PathBuf>,
}

impl TryFrom<List<String>> for Command {
    type Error = &'static str;

    fn try_from(words: List<String>) -> Result<Self, Self::Error> {
        match words.split_first() {
            Some((name, arguments)) if name.contains('/') || name.split_whitespace().count() == 1 => {
                Ok(Self {
                    name: name.clone(),
                    arguments: arguments.to_vec(),
                    program: None,
                    search: Vec::new(),
                })
            }
            _ => Err(
                "no shell reads `command`; list the program and each argument, as in [\"gh\", \"auth\", \"token\"]",
            ),
        }
    }
}

impl Command {
    pub(super) fn resolve(&mut self, config: &Source) {
        self.search = trusted_search_path();
        self.program = if self.name.contains('/') {
            let mut path = PathBuf::from(&self.name);
            config.resolve(&mut path);
            Some(path)
        } else {
            find_program(&self.name)
        };
    }

    /// The directories that were looked in before the program was found.
    pub(super) fn searched(&self) -> Vec<&Path> {
        let is_before = |directory: &&Path| {
            self.program.as_ref().is_none_or(|found| *found != directory.join(&self.name))
        };
        self.search
            .iter()
            .map(PathBuf::as_path)
            .take_while(is_before)
            .filter(|_| !self.name.contains('/'))
            .collect()
    }

    /// The program, and the files among its arguments: in `["python3", "/opt/key.py"]` that is the script.
    pub(super) fn programs(&self) -> Vec<&Path> {
        let files = self.arguments.iter().map(Path::new).filter(|path| path.is_absolute() && path.is_file());
        self.program.as_deref().into_iter().chain(files).collect()
    }
}

/// On `PATH`, but not in the working directory.
pub fn find_program(name: &str) -> Option<PathBuf> {
    trusted_search_path().iter().map(|directory| directory.join(name)).find(|path| is_trusted_program(path))
}

/// `PATH` without what leads into the project, such as `.` or a project's `.venv/bin`.
pub fn trusted_search_path() -> Vec<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).filter(|entry| entry.is_absolute() && !is_in_project(entry)).collect()
}

fn is_trusted_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        && !is_in_project(path)
}

/// The home directory and those above it are no project: the user's own programs are there.
fn is_in_project(path: &Path) -> bool {
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let home = real(&std::env::home_dir().unwrap_or_else(|| "/".into()));
    let Ok(here) = std::env::current_dir() else { return false };
    // A run's project is the whole repository, wherever in it the run starts.
    let mut candidates = here.ancestors().take_while(|directory| !home.starts_with(directory));
    let nearest = candidates.clone().next();
    let top = candidates.find(|directory| directory.join(".git").exists()).or(nearest);
    top.is_some_and(|top| path.ancestors().any(|part| real(part).starts_with(top)))
}
