//! Covering the files that hold secrets with ones that hold stand-ins.

use std::collections::BTreeMap;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::anyhow;

use super::layout::Layout;
use super::remembered::Remembered;
use crate::base::dir;
use crate::base::redact::is_secret_name;
use crate::config::source::read_text;
use crate::sandbox::git::{Git, exclude};
use crate::sandbox::names::Format;
use crate::sandbox::plan::OwnFile;
use crate::sandbox::survey::{Kind, Survey};
use crate::sandbox::{Disguise, Rewritten};

const MAX_FILE: u64 = 256 << 10;
/// An agent can leave repositories in which git hangs. After this, files count as not tracked.
const ASK_GIT_FOR: Duration = Duration::from_secs(5);
const MAX_SETTINGS: u64 = 16 << 20;

pub struct Secrets<'a> {
    disguise: &'a dyn Disguise,
    /// By their real paths, each with the text on disk and the one to show.
    found: BTreeMap<PathBuf, (String, Rewritten)>,
    pub remembered: Remembered,
}

impl<'a> Secrets<'a> {
    pub fn new(disguise: &'a dyn Disguise, remembered: Remembered) -> Self {
        Self { disguise, found: BTreeMap::new(), remembered }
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
        let needs_cover = |(text, shown): &(String, Rewritten)| {
            *text != shown.text || text.is_empty() || (format == Format::Lines && awaits_secret(text))
        };
        if let Some(found) = self.rewrite(&real, format).filter(needs_cover) {
            let is_empty_file = real.metadata().is_ok_and(|it| it.is_file() && it.len() == 0);
            if !is_empty_file && !self.found.contains_key(&real) {
                self.remembered.follow(&real, format);
                self.found.insert(real, found);
            }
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
        let read = match found.is_file() && !real.starts_with("/proc") {
            true if found.len() > limit => Err(anyhow!("it is over {} KiB", limit >> 10)),
            // One stray byte, as in a comment, should not cost the whole file.
            true => read_text(real).or_else(|error| match std::fs::read(real) {
                Ok(bytes) if !bytes.contains(&0) => Ok(String::from_utf8_lossy(&bytes).into_owned()),
                _ => Err(error),
            }),
            false => Err(anyhow!("it is not a regular file")),
        };
        let rewritten = read.map(|text| (text.clone(), self.disguise.rewrite(format, &text)));
        Some(rewritten.unwrap_or_else(|why| {
            tracing::warn!(
                "{} cannot be searched for secrets, so the agent finds it empty: {why}",
                real.display()
            );
            Default::default()
        }))
    }

    /// git must not see a cover as a change, or `commit -a` would write stand-ins into history. So a file that it tracks
    /// reads as git has it, which is no secret from the agent, and one that it does not track is ignored.
    pub fn cover(mut self, layout: &mut Layout, git: &Git) -> Remembered {
        let mut repositories: BTreeMap<Option<PathBuf>, Vec<PathBuf>> = BTreeMap::new();
        for path in self.found.keys() {
            let top = exclude::top_of(path).filter(|top| !layout.is_free(top)).map(Path::to_owned);
            repositories.entry(top).or_default().push(path.clone());
        }
        let mut ignored: BTreeMap<PathBuf, Vec<u8>> = BTreeMap::new();
        let started = Instant::now();
        for (top, paths) in repositories {
            let paths: Vec<_> = paths.iter().map(PathBuf::as_path).collect();
            let asked =
                top.as_ref().filter(|top| started.elapsed() < ASK_GIT_FOR && has_own_index(top, layout));
            let mut staged = asked.and_then(|top| git.staged(top, &paths).ok()).into_iter().flatten();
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
                            top.as_ref().and_then(|top| Some((top, exclude::file_of(top)?)))
                        {
                            ignored
                                .entry(file)
                                .or_default()
                                .extend(exclude::pattern(path.strip_prefix(top).unwrap_or(&path)));
                        }
                    }
                }
            }
        }
        for (file, patterns) in ignored {
            if let Ok(own) = dir::read(&file, MAX_SETTINGS) {
                layout.cover(&file, OwnFile::Bytes([&own, &patterns, exclude::SET_ASIDE].concat()));
            }
        }
        self.remembered
    }
}

/// Whether it has a line such as `API_KEY=`, where the user may well paste a key while the run goes on.
fn awaits_secret(text: &str) -> bool {
    let is_blank = |value: &str| {
        value.split(" #").next().is_some_and(|value| value.trim().trim_matches(['"', '\'']).is_empty())
    };
    let mut settings =
        text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once('='));
    settings
        .any(|(name, value)| is_blank(value) && name.split_whitespace().last().is_some_and(is_secret_name))
}

/// With a link for an index, an agent could have git fetch another repository's files for it.
fn has_own_index(top: &Path, layout: &Layout) -> bool {
    let index =
        exclude::git_directory(top).map(|own| own.join("index")).filter(|index| layout.may_cover(index));
    index.is_some_and(|index| index.symlink_metadata().is_ok_and(|found| found.is_file()))
}
