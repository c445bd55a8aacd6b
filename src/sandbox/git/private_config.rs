//! A repository's config as the agent has it: a copy with stand-ins, which it can change, as `git push -u` does.
//! When the run ends, the harmless changes go to the real file.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::Git;
use super::config::{Entry, MAX_CONFIG};
use super::remotes::without_stand_ins;
use super::safe_keys::is_safe;
use crate::base::dir::{self, Dir};
use crate::credential::stand_in;
use crate::sandbox::project::Project;

/// In the run's temporary file system.
const COPIES: &str = "/run/tollgate-git";
/// Each takes a start of git.
const MAX_CHANGES: usize = 1000;
/// The user's signing key is not there, and every commit would fail.
const UNSIGNED: &str = "\n[commit]\n\tgpgsign = false\n[tag]\n\tgpgsign = false\n";

pub struct PrivateConfig {
    real: PathBuf,
    /// Where the agent finds the copy. A link to it is mounted over the real file, and git writes through that.
    pub directory: PathBuf,
    first_text: String,
}

/// The keys that the agent changed.
#[derive(Default)]
pub struct Changes {
    pub dropped: BTreeSet<String>,
    /// Those of the kept ones that say where the user's next push goes.
    pub remotes: BTreeSet<String>,
}

impl PrivateConfig {
    pub fn new(number: usize, real: &Path, mut text: String) -> Self {
        if text.to_ascii_lowercase().contains("gpgsign") {
            text += UNSIGNED;
        }
        Self {
            real: real.to_owned(),
            directory: Path::new(COPIES).join(number.to_string()),
            first_text: text,
        }
    }

    pub fn write(&self, scratch: &Dir) -> std::io::Result<()> {
        scratch.make(&self.directory)?.write("config".as_ref(), self.first_text.as_bytes())
    }

    /// Adds settings that are only for the run.
    pub fn append(&mut self, text: &str, scratch: &Dir) -> std::io::Result<()> {
        self.first_text = format!("{}\n{text}", self.first_text);
        self.write(scratch)
    }

    pub fn text(&self) -> &str {
        &self.first_text
    }

    pub fn merge_back(
        &self,
        scratch: &Dir,
        git: &Git,
        project: &Project,
        changes: &mut Changes,
    ) -> Result<()> {
        let last_text = scratch.descend(&self.directory)?.read("config".as_ref(), MAX_CONFIG)?;
        if last_text == self.first_text.as_bytes() {
            return Ok(());
        }
        let (first, mut last) = (git.parse(self.first_text.as_bytes())?, git.parse(&last_text)?);
        // Where the agent's copy began with a stand-in, the real URL has the user's token, which must stay.
        let had_stand_in = |key: &str| with_key(&first, key).iter().any(|it| stand_in::occurs_in(&it.value));
        for entry in last.iter_mut().filter(|it| stand_in::occurs_in(&it.value) && !had_stand_in(&it.key)) {
            entry.value = without_stand_ins(&entry.value).into_owned();
        }
        // Read without following a link, since git will follow one.
        let real = git.parse(&dir::read(&self.real, MAX_CONFIG)?)?;
        let keys: BTreeSet<_> = first.iter().chain(&last).map(|entry| &entry.key).collect();
        ensure!(keys.len() <= first.len() + MAX_CHANGES, "it has over {MAX_CHANGES} new settings");
        for key in keys {
            let [first, last, real] = [&first, &last, &real].map(|entries| with_key(entries, key));
            if first == last || last == real {
                continue;
            }
            let git_directory = self.real.parent().unwrap_or(&self.real);
            let may_keep =
                |entry: &&Entry| is_safe(entry, git_directory, project) && !stand_in::occurs_in(&entry.value);
            let changed = if last.is_empty() { &first } else { &last };
            if changed.len() > MAX_CHANGES || !changed.iter().all(may_keep) {
                changes.dropped.insert(key.clone());
                continue;
            }
            git.set(&self.real, key, &Vec::from_iter(last.iter().map(|entry| &*entry.value)))?;
            changes.remotes.extend(key.ends_with("url").then(|| key.clone()));
        }
        Ok(())
    }

    pub fn real(&self) -> &Path {
        &self.real
    }
}

fn with_key<'a>(entries: &'a [Entry], key: &str) -> Vec<&'a Entry> {
    entries.iter().filter(|entry| entry.key == key).collect()
}
