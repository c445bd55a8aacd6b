//! What the command needs in order to start, which is shown even in a private directory.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use super::places;
use crate::launch::environment::OsVariables;

pub fn needs(command: &[OsString], variables: &OsVariables) -> Vec<PathBuf> {
    let listed = |name: &str| variables.get(OsStr::new(name)).into_iter().flat_map(std::env::split_paths);
    let mut paths: Vec<_> = places::SEARCH_PATHS.into_iter().flat_map(listed).collect();
    if let Some(program) = command.first().and_then(|name| find_program(name.as_ref(), listed("PATH"))) {
        paths.extend(program.canonicalize());
        paths.push(program);
    }
    // A program in a `bin` finds its libraries beside that, as in a virtual environment.
    let installations = paths.iter().filter_map(|path| {
        let root =
            path.ancestors().take(2).find(|it| it.ends_with("bin") || it.ends_with(".bin"))?.parent()?;
        (root.join("lib").is_dir() || root.ends_with("node_modules")).then_some(root)
    });
    let mut needed: Vec<_> = installations.map(Path::to_owned).collect();
    needed.append(&mut paths);
    for path in command.iter().map(Path::new).filter(|path| path.is_file() || path.is_dir()) {
        let is_script = path.extension().is_some_and(|end| places::SCRIPTS.iter().any(|known| end == *known));
        needed.extend(path.parent().filter(|_| is_script).map(Path::to_owned));
        needed.push(path.to_owned());
    }
    needed
}

fn find_program(name: &Path, mut directories: impl Iterator<Item = PathBuf>) -> Option<PathBuf> {
    if name.components().count() > 1 {
        return Some(name.to_owned());
    }
    directories.find_map(|directory| Some(directory.join(name)).filter(|path| path.is_file()))
}
