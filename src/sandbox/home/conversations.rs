//! Copying the conversations that the user has had in this project outside, so that the agent can resume one. Those
//! of other projects stay out of view.

use std::fs;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::Mode;

use super::PrivateHome;
use crate::config::program::Program;
use crate::sandbox::Disguise;
use crate::sandbox::names::Format;
use crate::sandbox::project::Project;
use crate::sandbox::view::layout::short_hash;
use crate::sandbox::view::route::resolve;

/// For each start, the newest first.
const MAX_BYTES: u64 = 256 << 20;
const MAX_DEPTH: usize = 6;
/// A conversation names its directory in its first record, though that may hold long instructions.
const HEAD: u64 = 32 << 10;

pub fn copy(
    home: &PrivateHome,
    (program, source): (&Program, &Path),
    (project, directory): (&Project, &Path),
    disguise: &dyn Disguise,
) -> io::Result<()> {
    let mark = home.store.join(format!("copied-{}", short_hash(&source.join(short_hash(directory)))));
    let since = mark.metadata().and_then(|found| found.modified()).unwrap_or(SystemTime::UNIX_EPOCH);
    let started = SystemTime::now();

    // Claude Code has a directory for each working directory, with its path for a name. Codex has one for each day.
    let places: Vec<&Path> = project.main.as_deref().into_iter().chain([directory]).collect();
    let slug = |path: &&Path| path.to_string_lossy().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let own: Vec<_> = places.iter().map(|path| source.join(slug(path))).collect();
    let mut files = Vec::new();
    collect(source, &own, MAX_DEPTH, &mut files);
    let is_ours = |path: &Path| match (own.iter().any(|own| path.starts_with(own)), directory_of(path)) {
        // Two paths can have one name there, as `a/b` and `a-b` do.
        (true, held_in) => held_in.is_none_or(|it| project.holds(&it) || places.contains(&&*it)),
        (false, held_in) => held_in.is_some_and(|it| places.contains(&&*it)),
    };
    files.retain(|(changed, _, path)| *changed >= since && is_ours(path));
    files.sort_by(|a, b| b.cmp(a));

    let mut room = MAX_BYTES;
    for (changed, size, path) in files {
        let (Some(left), Some(parent), Some(name)) =
            (room.checked_sub(size), path.parent(), path.file_name())
        else {
            continue;
        };
        let target = home.directory(parent)?;
        let has_gone_on_inside =
            target.open_file(name).and_then(|it| it.metadata()?.modified()).is_ok_and(|at| at >= changed);
        if let Some(text) = fs::read_to_string(&path).ok().filter(|_| !has_gone_on_inside) {
            let text = disguise.rewrite(Format::Prose, &text).text;
            // The programs go by this time to tell which conversation was the last.
            target.replace(name, Mode::RUSR | Mode::WUSR, |file| {
                file.write_all(text.as_bytes()).and_then(|()| file.set_modified(changed))
            })?;
            room = left;
        }
    }
    if room < MAX_BYTES {
        remove_indexes(home, program)?;
    }
    fs::File::create(mark)?.set_modified(started)
}

fn remove_indexes(home: &PrivateHome, program: &Program) -> io::Result<()> {
    let directory = home.directory(&resolve(&program.directory()))?;
    for (name, kind) in directory.list()? {
        let is_index =
            program.indexes.iter().any(|start| name.as_encoded_bytes().starts_with(start.as_bytes()));
        if is_index && kind.is_file() {
            directory.remove(&name)?;
        }
    }
    Ok(())
}

fn collect(directory: &Path, own: &[PathBuf], depth: usize, files: &mut Vec<(SystemTime, u64, PathBuf)>) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let (path, is_a_projects) = (entry.path(), entry.file_name().as_encoded_bytes().starts_with(b"-"));
        match entry.metadata() {
            Ok(found) if found.is_dir() && depth > 0 && (!is_a_projects || own.contains(&path)) => {
                collect(&path, own, depth - 1, files);
            }
            Ok(found) if found.is_file() => files.extend(found.modified().map(|at| (at, found.len(), path))),
            _ => {}
        }
    }
}

fn directory_of(conversation: &Path) -> Option<PathBuf> {
    let mut head = Vec::new();
    fs::File::open(conversation).and_then(|file| file.take(HEAD).read_to_end(&mut head)).ok();
    let head = String::from_utf8_lossy(&head);
    let value = head
        .split_once("\"cwd\":")
        .map(|(_, rest)| serde_json::Deserializer::from_str(rest).into_iter::<PathBuf>());
    value.and_then(|mut values| values.next()?.ok())
}
