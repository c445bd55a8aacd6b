//! A repository's `info/exclude`, which keeps what Tollgate puts in a project out of commits.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use super::config::MAX_CONFIG;
use crate::base::dir::Dir;
use crate::sandbox::project::{Project, follow};
use crate::sandbox::survey::{Kind, Survey};

pub const SET_ASIDE: &[u8] = b"\n# Set aside by Tollgate\n*.held\n*.held[0-9]*\n";

/// The top of the work tree that holds this path.
pub fn top_of(path: &Path) -> Option<&Path> {
    path.ancestors().skip(1).find(|above| above.join(".git").exists())
}

pub fn git_directory(top: &Path) -> Option<PathBuf> {
    follow(&top.join(".git")).or_else(|| top.join(".git").canonicalize().ok())
}

pub fn file_of(top: &Path) -> Option<PathBuf> {
    let own = git_directory(top)?;
    Some(follow(&own.join("commondir")).unwrap_or(own).join("info/exclude"))
}

/// A cover needs a file to go on, and a repository that was made without templates has none.
/// Returns whether it made any.
pub fn make_missing(survey: &Survey) -> bool {
    let mut has_made = false;
    let secrets = survey.files().filter(|(_, kind)| matches!(kind, Kind::Secret(_)));
    let tops: BTreeSet<_> = secrets.filter_map(|(path, _)| Some(top_of(&path)?.to_owned())).collect();
    for file in tops.iter().filter_map(|top| file_of(top)) {
        let git_directory =
            file.ancestors().nth(2).filter(|it| survey.get(it).is_some_and(|it| it.is_git_directory));
        if let Some(directory) = git_directory.filter(|_| file.symlink_metadata().is_err()) {
            let made =
                Dir::open(directory).and_then(|it| it.make("info".as_ref())?.write("exclude".as_ref(), b""));
            has_made |= made.is_ok();
        }
    }
    has_made
}

/// Has the repository that holds `path` ignore the files that are set aside.
pub fn ignore_set_aside(path: &Path, project: &Project) -> io::Result<()> {
    add_once(path, project, SET_ASIDE)
}

/// Has it ignore a file that it no longer tracks, and that stays on disk.
pub fn ignore_removed(path: &Path, project: &Project) -> io::Result<()> {
    let relative = top_of(path).and_then(|top| path.strip_prefix(top).ok()).unwrap_or(path);
    add_once(
        path,
        project,
        &[b"\n# Removed in a run, and kept by Tollgate", &pattern(relative)[..], b"\n"].concat(),
    )
}

fn add_once(path: &Path, project: &Project, lines: &[u8]) -> io::Result<()> {
    let file = top_of(path).filter(|top| !path.starts_with(top.join(".git"))).and_then(file_of);
    let Some(file) = file.filter(|file| project.holds(file)) else { return Ok(()) };
    let (info, name) = Dir::holding(&file)?;
    if memchr::memmem::find(&info.read(name, MAX_CONFIG)?, lines).is_some() {
        return Ok(());
    }
    // In place, since replacing the file would take its cover off.
    let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    File::from(rustix::fs::openat(&info, name, flags, Mode::empty())?).write_all(lines)
}

/// A line that matches this path from the top.
pub fn pattern(relative: &Path) -> Vec<u8> {
    let escape = |byte: &u8| match byte {
        b'\n' | b'\r' => vec![b'?'],
        b'*' | b'?' | b'[' | b'\\' | b' ' => vec![b'\\', *byte],
        _ => vec![*byte],
    };
    b"\n/".iter().copied().chain(relative.as_os_str().as_encoded_bytes().iter().flat_map(escape)).collect()
}
