//! What the command needs in order to start: its program, the programs on `PATH`, and the paths among its arguments.

use std::ffi::{OsStr, OsString};
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use super::route::Route;
use super::{Variables, places};
use crate::sandbox::project::Project;

/// Variables that list where libraries are.
const LIBRARY_PATHS: [&str; 3] = ["PYTHONPATH", "NODE_PATH", "LD_LIBRARY_PATH"];
/// What a program in a `bin` needs beside that. The rest of the directory could be anything, as in `~/.local`.
#[rustfmt::skip]
const INSTALLATION: &[&str] = &["bin", "lib", "lib64", "libexec", "include", "pyvenv.cfg"];
/// With one of these in it, a directory is all toolchain: conda, Go, a JDK.
const WHOLE_INSTALLATION: [&str; 3] = ["conda-meta", "pkg/tool", "lib/modules"];
/// A script may import what is beside it, or what is in its package.
const SCRIPTS: [&str; 8] = ["py", "js", "mjs", "cjs", "ts", "sh", "rb", "pl"];
const PACKAGES: [&str; 2] = ["package.json", "pyproject.toml"];
const INTERPRETERS: [&str; 3] = ["python", "pypy", "node"];

#[derive(Default)]
pub struct Needs {
    pub toolchains: Vec<PathBuf>,
    /// The packages of virtual environments. Python caches its bytecode there, and some frameworks write their logs.
    pub packages: Vec<PathBuf>,
    /// The user's own files, which may have secrets among them.
    pub files: Vec<PathBuf>,
}

impl Needs {
    pub fn of(command: &[OsString], variables: &Variables, project: &Project) -> Self {
        let listed = |name: &str| variables.get(OsStr::new(name)).into_iter().flat_map(std::env::split_paths);
        let mut needs =
            Self { files: LIBRARY_PATHS.into_iter().flat_map(listed).collect(), ..Self::default() };
        let tops = std::env::current_dir().into_iter().chain(project.main.clone());
        let environments =
            tops.flat_map(|top| [top.join(".venv"), top.join("venv")]).chain(listed("VIRTUAL_ENV"));
        let mut directories: Vec<_> = listed("PATH").chain(environments.map(|it| it.join("bin"))).collect();
        directories.sort();
        directories.dedup();
        for directory in directories {
            needs.add_programs(&directory, project);
        }
        if let Some(program) = command.first().and_then(|name| find_program(name.as_ref(), listed("PATH"))) {
            needs.add_program(&program, project);
            interpreter_of(&program)
                .filter(|_| !project.holds(&super::route::resolve(&program)))
                .inspect(|it| needs.add_program(it, project));
        }
        for word in command {
            let after_sign = word.to_str().and_then(|word| word.strip_prefix('-')?.split_once('='));
            let path: &Path = after_sign.map_or(word.as_ref(), |(_, value)| value.as_ref());
            // As in `env`, `timeout` or `tollgate mcp`, the real program may come later.
            if path.is_absolute() && path.parent().is_some_and(is_bin) {
                needs.add_program(path, project);
            }
            needs.add_argument(path);
        }
        needs
    }

    pub fn add_argument(&mut self, path: &Path) {
        let Some(path) = std::path::absolute(path).ok().filter(|path| path.is_file() || path.is_dir()) else {
            return;
        };
        if path.extension().is_some_and(|end| SCRIPTS.iter().any(|known| end == *known)) {
            let package = path.ancestors().skip(1).take(3).find(|above| is_package(above));
            self.files.extend(package.into_iter().chain(path.parent()).map(Path::to_owned));
        }
        let modules = path.ancestors().filter(|above| above.ends_with("node_modules")).last();
        self.toolchains.extend(modules.map(Path::to_owned));
        self.files.push(path);
    }

    /// Links in a directory of programs lead to further installations.
    fn add_programs(&mut self, directory: &Path, project: &Project) {
        if is_system(directory) && !directory.starts_with("/usr/local") {
            return;
        }
        self.add_installation(directory);
        let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
        for link in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink())) {
            let text = std::fs::read_link(link.path()).unwrap_or_default();
            if text.components().count() > 1 {
                self.add_program(&link.path(), project);
            }
        }
    }

    pub fn add_program(&mut self, program: &Path, project: &Project) {
        let Some(Route { end, links, .. }) = Route::to(program).filter(|route| route.end.is_file()) else {
            return;
        };
        // The agent can make links in its project, so only a virtual environment's way to its interpreter counts.
        let program = match links.iter().rfind(|(link, _)| project.holds(link)) {
            Some((link, text)) if is_interpreter(&end) && !project.holds(&end) => {
                crate::sandbox::project::normalised(&link.with_file_name("").join(text))
            }
            Some(_) => return,
            None => program.to_owned(),
        };
        if is_system(&program) && is_system(&end) {
            return;
        }
        let modules = end.ancestors().filter(|above| above.ends_with("node_modules")).last();
        self.toolchains.extend(modules.map(Path::to_owned));
        for directory in [&program, &end].into_iter().filter_map(|it| it.parent()).filter(|it| is_bin(it)) {
            self.add_installation(directory);
        }
        self.toolchains.push(program);
    }

    fn add_installation(&mut self, programs: &Path) {
        if self.toolchains.iter().any(|known| known == programs) {
            return;
        }
        self.toolchains.push(programs.to_owned());
        let Some(top) = programs.parent().filter(|_| is_bin(programs)) else { return };
        if ["pyvenv.cfg", "conda-meta"].iter().any(|sign| top.join(sign).exists()) {
            let versions = std::fs::read_dir(top.join("lib")).into_iter().flatten().flatten();
            let pythons =
                versions.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python"));
            self.packages.extend(pythons.map(|entry| entry.path().join("site-packages")));
        }
        if top.ends_with("node_modules") || WHOLE_INSTALLATION.iter().any(|sign| top.join(sign).exists()) {
            self.toolchains.push(top.to_owned());
        } else if std::env::home_dir().is_none_or(|home| home != top) {
            let shared = (!top.ends_with(".local")).then_some(&"share");
            self.toolchains.extend(INSTALLATION.iter().chain(shared).map(|part| top.join(part)));
        }
    }
}

pub fn is_system(path: &Path) -> bool {
    places::SYSTEM.iter().any(|system| path.starts_with(system))
}

pub fn is_package(directory: &Path) -> bool {
    PACKAGES.iter().any(|name| directory.join(name).is_file())
}

fn is_bin(directory: &Path) -> bool {
    directory.ends_with("bin") || directory.ends_with(".bin")
}

fn is_interpreter(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().as_encoded_bytes();
    path.parent().is_some_and(is_bin) && INTERPRETERS.iter().any(|start| name.starts_with(start.as_bytes()))
}

/// From the `#!` line of a script.
fn interpreter_of(program: &Path) -> Option<PathBuf> {
    let mut line = String::new();
    BufReader::new(std::fs::File::open(Some(program).filter(|it| it.is_file())?).ok()?.take(512))
        .read_line(&mut line)
        .ok()?;
    line.strip_prefix("#!")?.split_whitespace().next().map(PathBuf::from)
}

fn find_program(name: &Path, mut directories: impl Iterator<Item = PathBuf>) -> Option<PathBuf> {
    if name.components().count() > 1 {
        return std::path::absolute(name).ok();
    }
    directories.find_map(|directory| Some(directory.join(name)).filter(|path| path.is_file()))
}
