//! Finding what a run may write to.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};

use crate::base::dir;

/// These are never a project, though a directory in one may be.
#[rustfmt::skip]
const TOO_WIDE: &[&str] = &[
    "/", "/home", "/Users", "/var/home", "/tmp", "/var/tmp", "/private/tmp", "/run", "/usr", "/usr/local", "/var", "/var/lib",
    "/opt", "/mnt", "/media",
];
/// Nor is anything in these.
#[rustfmt::skip]
const SYSTEM: &[&str] = &[
    "/bin", "/sbin", "/lib", "/lib64", "/etc", "/boot", "/usr/bin", "/usr/sbin", "/usr/lib", "/usr/local/bin", "/usr/local/sbin",
    "/proc", "/sys", "/dev",
];
const NOT_FILES: [&str; 4] = ["/proc", "/sys", "/dev", "/run"];
const MAX_POINTER: u64 = 16 << 10;

/// No path here has a link in it.
#[derive(Default)]
pub struct Project {
    /// The working directory, or the top of the repository that holds it. None if that is too wide to be a project.
    pub main: Option<PathBuf>,
    /// All that is writable. None of them is inside another.
    pub roots: Vec<PathBuf>,
    /// Those that the user named.
    pub named: Vec<PathBuf>,
    /// The git directories of `main`: its own, and the one that its worktrees share.
    pub git_directories: Vec<PathBuf>,
    /// The tops of that repository's work trees, `main` first.
    pub work_trees: Vec<PathBuf>,
    /// Places inside the roots that are no part of the project, such as Tollgate's state.
    pub excluded: Vec<PathBuf>,
}

impl Project {
    /// `closed` has the directories that the agent will not see.
    pub fn find(directory: &Path, writable: &[PathBuf], closed: &[PathBuf]) -> Result<Self> {
        let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
        let may_be_project = |path: &&Path| {
            Some(*path) != home.as_deref()
                && !TOO_WIDE.iter().any(|wide| *path == Path::new(wide))
                && !SYSTEM.iter().any(|system| path.starts_with(system))
        };
        let mut candidates = directory.ancestors().take_while(may_be_project).peekable();
        let nearest = candidates.peek().copied();
        let main = candidates.find(|path| is_repository(path)).or(nearest).map(Path::to_owned);

        let resolve = |path: &PathBuf| {
            path.canonicalize().with_context(|| format!("cannot let the agent write to {}", path.display()))
        };
        let named: Vec<_> = writable.iter().map(resolve).collect::<Result<_>>()?;
        let git_directories = main.as_deref().map(git_directories).unwrap_or_default();
        let mut worktrees = git_directories.last().map(|shared| worktrees(shared)).unwrap_or_default();
        worktrees.retain(|path| may_be_project(&path.as_path()));

        let mut roots: Vec<_> =
            main.iter().chain(&git_directories).chain(&worktrees).chain(&named).cloned().collect();
        roots.sort();
        roots.dedup_by(|inner, outer| inner.starts_with(outer));
        let real = closed.iter().filter_map(|path| path.canonicalize().ok());
        let mut excluded: Vec<_> = real.chain(home).chain(NOT_FILES.map(PathBuf::from)).collect();
        excluded.retain(|path| !named.contains(path) && roots.iter().any(|root| is_below(path, root)));
        // What is named inside a closed directory is walked by itself.
        let is_cut_off = |path: &&PathBuf| excluded.iter().any(|above| is_below(path, above));
        roots.extend(main.iter().chain(&named).filter(is_cut_off).cloned());
        worktrees.retain(|path| Some(path) != main.as_ref());
        let work_trees =
            main.iter().filter(|_| !git_directories.is_empty()).cloned().chain(worktrees).collect();
        Ok(Self { main, roots, named, git_directories, work_trees, excluded })
    }

    /// What its grants are kept under.
    pub fn name(&self) -> Option<String> {
        self.main.as_deref()?.to_str().map(str::to_owned)
    }

    pub fn holds(&self, path: &Path) -> bool {
        let nearest = |paths: &[PathBuf]| {
            paths.iter().filter(|above| path.starts_with(above)).map(|above| above.as_os_str().len()).max()
        };
        nearest(&self.roots) > nearest(&self.excluded)
    }

    /// As [`Self::holds`], for a path that an agent wrote. It must not pass through a link.
    pub fn holds_plainly(&self, path: &Path) -> bool {
        let is_link = |above: &Path| above.is_symlink();
        path.is_absolute() && self.holds(&normalised(path)) && !path.ancestors().any(is_link)
    }
}

fn is_below(path: &Path, above: &Path) -> bool {
    path != above && path.starts_with(above)
}

/// Resolves `..` without looking at the file system.
pub fn normalised(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut whole, part| {
        if part == Component::ParentDir {
            whole.pop();
        } else {
            whole.push(part);
        }
        whole
    })
}

fn is_repository(top: &Path) -> bool {
    top.join(".git").is_file() || top.join(".git/HEAD").exists()
}

/// Where a `.git`, `commondir` or `gitdir` file with this content points.
pub fn target_of(pointer: &Path, content: &[u8]) -> PathBuf {
    let mut text = content.strip_prefix(b"gitdir: ").unwrap_or(content);
    while let [rest @ .., b'\n' | b'\r'] = text {
        text = rest;
    }
    pointer.with_file_name("").join(OsStr::from_bytes(text))
}

/// The real path that such a file points to.
pub fn follow(pointer: &Path) -> Option<PathBuf> {
    target_of(pointer, &dir::read(pointer, MAX_POINTER).ok()?).canonicalize().ok()
}

/// An agent or an archive could supply a `.git` file that points at any repository. So one counts only if the
/// other side points back.
fn git_directories(top: &Path) -> Vec<PathBuf> {
    let pointer = top.join(".git");
    match pointer.symlink_metadata() {
        Ok(found) if found.is_dir() => return vec![pointer],
        Ok(_) => {}
        Err(_) => return Vec::new(),
    }
    match follow(&pointer) {
        Some(own) if follow(&own.join("gitdir")).as_ref() == Some(&pointer) => {
            let shared = follow(&own.join("commondir")).filter(|shared| is_worktree_of(&own, shared));
            [own].into_iter().chain(shared).collect()
        }
        Some(own) if own.starts_with(top) || submodule_of(&own).as_deref() == Some(top) => vec![own],
        _ => {
            tracing::warn!(
                "{} points to a repository that does not point back, so that is not part of the project. \
                 If it is yours, name it with --write",
                pointer.display()
            );
            Vec::new()
        }
    }
}

fn is_worktree_of(own: &Path, shared: &Path) -> bool {
    own.parent() == Some(&shared.join("worktrees"))
        && shared.join("HEAD").is_file()
        && shared.join("objects").is_dir()
}

fn submodule_of(git_directory: &Path) -> Option<PathBuf> {
    let config = String::from_utf8(dir::read(&git_directory.join("config"), 1 << 20).ok()?).ok()?;
    let worktree = config.lines().find_map(|line| line.trim().strip_prefix("worktree = "))?;
    git_directory.join(worktree).canonicalize().ok()
}

fn worktrees(shared: &Path) -> Vec<PathBuf> {
    let linked = std::fs::read_dir(shared.join("worktrees")).into_iter().flatten().flatten();
    let verified = linked.filter_map(|entry| {
        let pointer = follow(&entry.path().join("gitdir"))?;
        (pointer.ends_with(".git") && follow(&pointer)? == entry.path()).then_some(pointer)
    });
    let first = Some(shared.to_owned()).filter(|shared| shared.ends_with(".git"));
    first.into_iter().chain(verified).filter_map(|pointer| Some(pointer.parent()?.to_owned())).collect()
}
