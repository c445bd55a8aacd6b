//! A filter for the agent's git, which keeps a version that is not the user's off the disk while git believes it is there.
//!
//! The guard would set such a version aside a moment after git wrote it, and git would take that for a change: a rebase
//! would stop, and `commit -a` would revert it. So git writes the user's version in the first place, and reads the other
//! back. The filter runs inside and is no defence. The guard judges what reaches the disk all the same.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use super::mirror::{self, Content};
use super::{Baseline, Scope};
use crate::base::dir::Dir;
use crate::sandbox::git::config::{self, Entry};
use crate::sandbox::git::exclude;
use crate::sandbox::git::filter_protocol::{self, Direction};
use crate::sandbox::git::history::{blob_ids, literally};
use crate::sandbox::names::AUTORUN;
use crate::sandbox::project::Project;

pub const SUBCOMMAND: &str = "internal-git-filter";
/// On disk where the user has no version. git takes an empty file for a changed one.
pub(super) const PLACEHOLDER: &[u8] = b"\n";

/// In the run's temporary file system.
const DIRECTORY: &str = "/run/tollgate-git/filter";
/// Below each of these, a file's whole path has what is on disk, and what git believes is there.
const ON_DISK: &str = "/run/tollgate-git/on-disk";
pub(super) const BELIEVED: &str = "/run/tollgate-git/held";

/// Returns what the agent's git config needs. `attributes` is the user's global file of those, which this one replaces.
pub fn install(
    scratch: &Dir,
    (scope, baseline): (&Scope, &Baseline),
    project: &Project,
    (binary, attributes): (&str, &[u8]),
) -> Result<String> {
    let named = AUTORUN.iter().chain(&["*.code-workspace"]).map(|name| format!("\n**/{name}").into_bytes());
    let relative =
        |path| project.work_trees.iter().filter_map(move |top| Path::new(path).strip_prefix(top).ok());
    // A pattern here ends at the first blank, even an escaped one.
    let without_blanks = |path: &Path| {
        let mut pattern = exclude::pattern(path);
        while let Some(at) = memchr::memmem::find(&pattern, b"\\ ") {
            pattern.splice(at..at + 2, *b"?");
        }
        pattern
    };
    let patterns = named.chain(scope.protected.iter().flat_map(relative).map(without_blanks));
    let lines =
        patterns.flat_map(|it| [&it[..], b" filter=tollgate", &it[..], b"/** filter=tollgate"].concat());
    let directory = scratch.make(DIRECTORY.as_ref())?;
    directory.write("attributes".as_ref(), &[&Vec::from_iter(lines), &b"\n"[..], attributes].concat())?;
    directory.write("scope".as_ref(), &postcard::to_stdvec(scope)?)?;
    let held = baseline.tracked.held.iter().filter(|(path, _)| !scope.is_mirrored(path));
    for (path, content) in held {
        mirror::put(scratch, &below(BELIEVED, path), Some(content))?;
    }
    for (path, content) in &baseline.watched {
        mirror::put(scratch, &below(ON_DISK, path), Some(content))?;
    }
    let settings = [
        ("core.attributesfile", format!("{DIRECTORY}/attributes")),
        ("filter.tollgate.process", format!("'{}' {SUBCOMMAND}", binary.replace('\'', r"'\''"))),
        ("filter.tollgate.required", "true".into()),
    ];
    Ok(config::to_text(&settings.map(|(key, value)| Entry { key: key.into(), value })))
}

/// git starts this at the top of a work tree.
pub fn serve() -> Result<()> {
    let scope =
        fs::read(Path::new(DIRECTORY).join("scope")).ok().and_then(|it| postcard::from_bytes(&it).ok());
    let filter = scope.zip(std::env::current_dir().ok()).map(|(scope, top)| Filter { scope, top });
    filter_protocol::serve((io::stdin().lock(), io::stdout().lock()), |direction, relative, content| {
        let Some(filter) = filter.as_ref().filter(|it| it.applies_to(relative)) else { return Some(content) };
        match direction {
            Direction::ToDisk => Some(filter.for_disk(relative, &content).unwrap_or(content)),
            Direction::ToGit => filter.for_git(relative, content),
        }
    })
    .context("cannot talk to git")
}

struct Filter {
    scope: Scope,
    top: PathBuf,
}

impl Filter {
    fn applies_to(&self, relative: &Path) -> bool {
        self.scope.runs_outside(&self.top, relative) && !self.scope.is_mirrored(&self.top.join(relative))
    }

    /// None if it stays as it is.
    fn for_disk(&self, relative: &Path, content: &[u8]) -> Option<Vec<u8>> {
        let path = self.top.join(relative);
        // `git archive` and others convert a file without writing it there.
        if !self.is_changing_index() || !self.scope.is_writable(&path) {
            return None;
        }
        note(BELIEVED, &path, content).ok()?;
        if self.may_be_on_disk(&path, content) {
            note(ON_DISK, &path, content).ok();
            return None;
        }
        tracing::info!(
            "{} runs outside, so git has the new version and the disk does not. Read it in {}",
            relative.display(),
            below(BELIEVED, &path).display()
        );
        let users = fs::read(below(ON_DISK, &path)).ok().filter(|it| !it.is_empty());
        Some(users.unwrap_or_else(|| PLACEHOLDER.into()))
    }

    /// None for a conflict that has not been resolved.
    fn for_git(&self, relative: &Path, content: Vec<u8>) -> Option<Vec<u8>> {
        let path = self.top.join(relative);
        let believed = below(BELIEVED, &path);
        let is_in_its_place =
            content == PLACEHOLDER || fs::read(below(ON_DISK, &path)).is_ok_and(|it| it == content);
        match fs::read(&believed) {
            Ok(other) if is_in_its_place => {
                if has_conflict(&other) && self.is_changing_index() && self.is_unmerged(relative) {
                    tracing::error!(
                        "{} has a conflict. It runs outside, so resolve that in {}, and then add it again",
                        relative.display(),
                        believed.display()
                    );
                    return None;
                }
                Some(other)
            }
            // It has been written by other means.
            Ok(_) => {
                note(BELIEVED, &path, &content).ok();
                if self.may_be_on_disk(&path, &content) {
                    note(ON_DISK, &path, &content).ok();
                }
                Some(content)
            }
            // The index may have got a version that never came by here, as when git could not replace a read-only file.
            Err(_) if self.scope.at_head(&path).is_some_and(|id| blob_ids(&content).contains(id)) => {
                let name = [":0:".as_ref(), relative.as_os_str()].join(OsStr::new(""));
                let staged = git(&["cat-file".as_ref(), "blob".as_ref(), &name]);
                Some(staged.filter(|it| !self.may_be_on_disk(&path, it)).unwrap_or(content))
            }
            Err(_) => Some(content),
        }
    }

    fn may_be_on_disk(&self, path: &Path, content: &[u8]) -> bool {
        is_blank(content) || self.scope.versions.has(path, content)
    }

    fn is_changing_index(&self) -> bool {
        exclude::git_directory(&self.top).is_some_and(|own| own.join("index.lock").exists())
    }

    fn is_unmerged(&self, relative: &Path) -> bool {
        git(&["ls-files".as_ref(), "--unmerged".as_ref(), &literally(relative)])
            .is_some_and(|it| !it.is_empty())
    }
}

pub(super) fn is_blank(content: &[u8]) -> bool {
    content.is_empty() || content == PLACEHOLDER
}

pub fn has_conflict(content: &[u8]) -> bool {
    content.split(|byte| *byte == b'\n').any(|line| line.starts_with(b"<<<<<<< "))
}

pub(super) fn below(directory: &str, path: &Path) -> PathBuf {
    Path::new(directory).join(path.strip_prefix("/").unwrap_or(path))
}

fn note(directory: &str, path: &Path, content: &[u8]) -> io::Result<()> {
    mirror::put(
        &Dir::open("/".as_ref())?,
        &below(directory, path),
        Some(&Content::File(content.into(), false)),
    )
}

fn git(words: &[&OsStr]) -> Option<Vec<u8>> {
    let mut command = Command::new("git");
    let output =
        command.args(words).env_remove("GIT_LITERAL_PATHSPECS").stdin(Stdio::null()).output().ok()?;
    output.status.success().then_some(output.stdout)
}
