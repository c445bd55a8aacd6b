//! Files that an agent wrote outside its project, which a person would otherwise never hear of.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode};

use crate::base::clock::Timestamp;
use crate::base::dir::{Dir, Stamp};
use crate::base::files::make_private_directory;

/// Entries that are looked at, and the depth.
const MAX_ENTRIES: usize = 50_000;
const MAX_DEPTH: usize = 64;
pub const MAX_KEPT_MIB: u64 = 256;
const MAX_KEPT_FILES: usize = 10_000;

/// What tools keep for themselves, by the start of a name.
#[rustfmt::skip]
const NOT_OUTPUT: &[&str] = &[
    ".cache", ".npm", ".cargo", ".rustup", ".yarn", ".bun", ".gradle", ".m2", ".conda", ".pki", ".bash_history", ".python_history",
    ".node_repl_history", ".lesshst", ".viminfo", ".wget-hsts", ".claude.json", "node-compile-cache", "v8-compile-cache", "hsperfdata_",
    "uv-",
];

#[derive(Default)]
pub struct Leftovers {
    /// As the agent named them, those nearest to the top first.
    pub files: Vec<PathBuf>,
    /// Where they are now.
    pub kept_in: PathBuf,
    /// Those that were too many or too large to keep.
    pub lost: Vec<PathBuf>,
    pub kept_bytes: u64,
}

/// The files in `top`, which the agent had at `path`, that have changed since `since`.
pub fn find(top: &Dir, path: &Path, since: Timestamp, skipped: &BTreeSet<PathBuf>) -> Vec<PathBuf> {
    let (mut found, mut seen, mut level) = (Vec::new(), 0, vec![PathBuf::new()]);
    for _ in 0..MAX_DEPTH {
        for relative in std::mem::take(&mut level) {
            let Some(directory) = top.descend(&relative).ok().filter(|_| seen < MAX_ENTRIES) else {
                continue;
            };
            let mut entries = directory.list().unwrap_or_default();
            entries.sort_by(|a, b| a.0.cmp(&b.0));
            seen += entries.len();
            for (name, kind) in entries {
                let whole = path.join(&relative).join(&name);
                let is_new = || directory.stat(&name).is_ok_and(|it| !Stamp::of(&it).was_settled_at(since));
                match kind {
                    _ if skipped.contains(&whole) => {}
                    _ if NOT_OUTPUT.iter().any(|it| name.as_encoded_bytes().starts_with(it.as_bytes())) => {}
                    FileType::Directory => level.push(relative.join(name)),
                    FileType::RegularFile if is_new() => found.push(whole),
                    _ => {}
                }
            }
        }
    }
    found
}

/// Copies files out of the run's temporary file system, before that goes.
pub fn keep(scratch: &Dir, found: Vec<PathBuf>, destination: PathBuf) -> Leftovers {
    let mut kept = Leftovers { kept_in: destination, ..Leftovers::default() };
    for path in found {
        let room = (MAX_KEPT_MIB << 20).saturating_sub(kept.kept_bytes);
        match (kept.files.len() < MAX_KEPT_FILES).then(|| copy(scratch, &path, &kept.kept_in, room)) {
            Some(Ok(bytes)) => {
                kept.kept_bytes += bytes;
                kept.files.push(path);
            }
            _ => kept.lost.push(path),
        }
    }
    kept
}

fn copy(scratch: &Dir, path: &Path, destination: &Path, room: u64) -> io::Result<u64> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let source = scratch.descend(parent)?.open_file(name)?;
    let size = source.metadata()?.len();
    if size > room {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    make_private_directory(destination)?;
    let directory = Dir::open(&destination.canonicalize()?)?.make(parent)?;
    directory.replace(name, Mode::RUSR | Mode::WUSR, |to| io::copy(&mut source.take(size), to).map(drop))?;
    Ok(size)
}
