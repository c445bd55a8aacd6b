//! Covering the files that hold secrets with ones that hold stand-ins.

use std::collections::BTreeMap;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::layout::Layout;
use crate::base::dir::{self, Dir};
use crate::config::source::read_text;
use crate::sandbox::git::Git;
use crate::sandbox::names::Format;
use crate::sandbox::plan::OwnFile;
use crate::sandbox::project::target_of;
use crate::sandbox::survey::{Kind, Survey};
use crate::sandbox::{Disguise, Rewritten};

const MAX_FILE: u64 = 256 << 10;
const MAX_SETTINGS: u64 = 16 << 20;

pub struct Secrets<'a> {
    disguise: &'a dyn Disguise,
    /// By their real paths, each with the text on disk and the one to show.
    found: BTreeMap<PathBuf, (String, Rewritten)>,
}

impl<'a> Secrets<'a> {
    pub fn new(disguise: &'a dyn Disguise) -> Self {
        Self { disguise, found: BTreeMap::new() }
    }

    pub fn search(&mut self, layout: &Layout, survey: &Survey) {
        for (path, kind) in survey.files() {
            let Kind::Secret(format) = kind else { continue };
            if path.canonicalize().is_ok_and(|real| layout.is_free(&real) && real.is_file())
                && !layout.is_closed(&path)
            {
                tracing::warn!(
                    "{} links to a file outside the project; --read {0} shows it, with stand-ins",
                    path.display()
                );
            }
            self.add(layout, &path, format);
        }
    }

    /// Of a link, it is the file at its end that is covered, and only if that is in view.
    pub fn add(&mut self, layout: &Layout, path: &Path, format: Format) {
        let Some(real) = path.canonicalize().ok().filter(|real| layout.may_cover(real)) else { return };
        if let Some(found) =
            self.rewrite(&real, format).filter(|(text, shown)| *text != shown.text || text.is_empty())
        {
            let is_empty_file = real.metadata().is_ok_and(|it| it.is_file() && it.len() == 0);
            self.found.extend((!is_empty_file).then_some((real, found)));
        }
    }

    /// For a `.env` file above the project, which programs look for although its directory is not shown.
    pub fn place(&mut self, layout: &mut Layout, path: &Path) {
        let Some(real) = path.canonicalize().ok().filter(|real| !layout.is_closed(real)) else { return };
        if let Some((_, shown)) = self.rewrite(&real, Format::Lines) {
            self.disguise.covered(path, &shown);
            layout.place(path, shown.text);
        }
    }

    /// None if it is no file. Reading a named pipe, as password managers make, would wait or prompt.
    fn rewrite(&self, real: &Path, format: Format) -> Option<(String, Rewritten)> {
        let found = real.metadata().ok().filter(|it| it.is_file() || it.file_type().is_fifo())?;
        let limit = if format == Format::Settings { MAX_SETTINGS } else { MAX_FILE };
        match (found.is_file() && found.len() <= limit && !real.starts_with("/proc")).then(|| read_text(real))
        {
            Some(Ok(text)) => Some((text.clone(), self.disguise.rewrite(format, &text))),
            _ => {
                tracing::warn!(
                    "{} cannot be searched for secrets, so the agent finds it empty",
                    real.display()
                );
                Some(Default::default())
            }
        }
    }

    /// git must not see a cover as a change, or `commit -a` would write stand-ins into history. So a file that it tracks
    /// reads as git has it, which is no secret from the agent, and one that it does not track is ignored.
    pub fn cover(mut self, layout: &mut Layout, git: &Git) {
        let mut repositories: BTreeMap<Option<PathBuf>, Vec<PathBuf>> = BTreeMap::new();
        for path in self.found.keys() {
            let top = top_of(path).filter(|top| !layout.is_free(top)).map(Path::to_owned);
            repositories.entry(top).or_default().push(path.clone());
        }
        let mut ignored: BTreeMap<PathBuf, Vec<u8>> = BTreeMap::new();
        for (top, paths) in repositories {
            let paths: Vec<_> = paths.iter().map(PathBuf::as_path).collect();
            let mut staged = top.iter().filter_map(|top| git.staged(top, &paths).ok()).flatten();
            for (path, (text, shown)) in paths.iter().filter_map(|path| self.found.remove_entry(*path)) {
                let staged = staged.next().flatten();
                let is_as_staged = |staged: &Vec<u8>| {
                    String::from_utf8_lossy(staged).trim_start_matches('\u{feff}').replace("\r\n", "\n")
                        == text
                        || dir::read(&path, staged.len() as u64).is_ok_and(|on_disk| on_disk == *staged)
                };
                match staged {
                    Some(staged) if is_as_staged(&staged) => {}
                    Some(staged) => {
                        tracing::info!(
                            "{} has secrets and uncommitted changes, so the agent reads it as git has it",
                            path.display()
                        );
                        let mut only_new = Rewritten { secrets: shown.secrets, ..Rewritten::default() };
                        only_new.secrets.retain(|it| memchr::memmem::find(&staged, it.as_bytes()).is_none());
                        self.disguise.covered(&path, &only_new);
                        layout.cover(&path, OwnFile::Bytes(staged));
                    }
                    None => {
                        self.disguise.covered(&path, &shown);
                        layout.cover(&path, OwnFile::Bytes(shown.text.into()));
                        if let Some((top, file)) =
                            top.as_ref().and_then(|top| Some((top, exclude_file(top)?)))
                        {
                            ignored
                                .entry(file)
                                .or_default()
                                .extend(pattern(path.strip_prefix(top).unwrap_or(&path)));
                        }
                    }
                }
            }
        }
        for (file, patterns) in ignored {
            if let Ok(own) = dir::read(&file, MAX_SETTINGS) {
                layout.cover(&file, OwnFile::Bytes([own, patterns].concat()));
            }
        }
    }
}

/// A cover needs a file to go on, and a repository that was made without templates has none.
pub fn make_exclude_files(survey: &Survey) {
    let secrets = survey.files().filter(|(_, kind)| matches!(kind, Kind::Secret(_)));
    for file in secrets.filter_map(|(path, _)| exclude_file(top_of(&path)?)) {
        let git_directory =
            file.ancestors().nth(2).filter(|it| survey.get(it).is_some_and(|it| it.is_git_directory));
        if let Some(directory) = git_directory.filter(|_| file.symlink_metadata().is_err()) {
            Dir::open(directory).and_then(|it| it.make("info".as_ref())?.write("exclude".as_ref(), b"")).ok();
        }
    }
}

fn top_of(path: &Path) -> Option<&Path> {
    path.ancestors().skip(1).find(|above| above.join(".git").exists())
}

fn exclude_file(top: &Path) -> Option<PathBuf> {
    let follow = |pointer: PathBuf| dir::read(&pointer, 16 << 10).ok().map(|text| target_of(&pointer, &text));
    let own = follow(top.join(".git")).unwrap_or_else(|| top.join(".git")).canonicalize().ok()?;
    Some(follow(own.join("commondir")).unwrap_or(own).canonicalize().ok()?.join("info/exclude"))
}

/// A line of an exclude file that matches this path from the top.
fn pattern(relative: &Path) -> Vec<u8> {
    let escape = |byte: &u8| match byte {
        b'\n' | b'\r' => vec![b'?'],
        b'*' | b'?' | b'[' | b'\\' | b' ' => vec![b'\\', *byte],
        _ => vec![*byte],
    };
    b"\n/".iter().copied().chain(relative.as_os_str().as_encoded_bytes().iter().flat_map(escape)).collect()
}
