//! `.env` files in and above the working directory. They may hold real keys, which the agent must not read, and
//! they may have come with a cloned repository, so Tollgate takes keys only from one that a person has chosen.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::ask::confirm;
use super::environment::looks_secret;
use crate::base::crypto::hash;
use crate::config::dotenv::{self, Entry};
use crate::config::source::{Source, read_text};
use crate::config::{Config, Options};
use crate::sandbox::names::is_env_file;

/// In the state directory: an empty file for each confirmation, named by a hash of the path and the keys.
const CONFIRMED: &str = "env-files";
const MAX_FILE: u64 = 256 << 10;

pub struct EnvFiles {
    /// Later runs take settings from these too, so an agent must not change them.
    pub named: Vec<PathBuf>,
    found: Vec<EnvFile>,
    /// The keys of which the user has been told that `--env-file` would use them.
    pub unused: Vec<String>,
}

struct EnvFile {
    path: PathBuf,
    entries: Vec<Entry>,
}

impl EnvFiles {
    /// Adds to `options.env` what the named files hold.
    pub fn load(options: &mut Options, source: &Source, flagged: &[PathBuf]) -> Result<Self> {
        let named = [flagged, &Config::env_files(source)?].concat();
        named.iter().try_for_each(|path| options.env.add_file(path))?;
        let mut files: Vec<EnvFile> = Vec::new();
        for path in named.iter().cloned().chain(nearby()).filter_map(|path| path.canonicalize().ok()) {
            if is_file_or_pipe(&path) && !files.iter().any(|file| file.path == path) {
                files.push(EnvFile::read(path, options));
            }
        }
        Ok(Self { named, found: files, unused: Vec::new() })
    }

    /// Adds to `options.env` the keys of the files that a person has confirmed, or confirms now.
    pub fn offer_keys(&mut self, options: &mut Options, source: &Source, may_ask: bool) -> Result<()> {
        for file in &self.found {
            self.unused.extend(file.offer_keys(options, source, may_ask)?);
        }
        Ok(())
    }

    /// Those that an agent's program may look for.
    pub fn paths(&self) -> Vec<PathBuf> {
        self.named.iter().cloned().chain(nearby()).collect()
    }
}

/// Not a device, and nothing in /proc, whatever a link with such a name points to.
fn is_file_or_pipe(path: &Path) -> bool {
    !path.starts_with("/proc")
        && path.metadata().is_ok_and(|found| found.is_file() || found.file_type().is_fifo())
}

/// The nearest first, as python-dotenv looks for them.
fn nearby() -> Vec<PathBuf> {
    let is_env_file = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b".env") && is_env_file(name))
    };
    let within = |directory: &Path| {
        let listed = std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
        // A directory that cannot be listed may still be entered.
        let mut paths: Vec<_> = listed.chain([directory.join(".env")]).filter(is_env_file).collect();
        paths.sort();
        paths.dedup();
        paths
    };
    std::env::current_dir().unwrap_or_default().ancestors().flat_map(within).collect()
}

impl EnvFile {
    fn read(path: PathBuf, options: &Options) -> Self {
        // Reading a named pipe, as password managers make, would wait or prompt.
        let is_plain = path.metadata().is_ok_and(|found| found.is_file() && found.len() <= MAX_FILE);
        let text = is_plain.then(|| read_text(&path).ok()).flatten();
        let entries = text.as_ref().map(|text| dotenv::parse(text, &options.env).entries).unwrap_or_default();
        Self { path, entries }
    }

    /// Returns the names of the keys, if they are left unused.
    fn offer_keys(&self, options: &mut Options, source: &Source, may_ask: bool) -> Result<Vec<String>> {
        let keys = self.usable_keys(options, source);
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let mut names: Vec<_> = keys.iter().map(|key| key.name.as_str()).collect();
        names.sort_unstable();
        names.dedup();
        let (names, path) = (names.join(", "), self.path.display());
        // A key that has changed, as by a `git pull`, is asked about again.
        let identity = keys.iter().flat_map(|key| [key.name.as_bytes(), key.value.as_bytes()]);
        let mark = hex::encode(hash(identity.chain([self.path.as_os_str().as_encoded_bytes()])));
        let marks = Options::state_directory()?.join(CONFIRMED);
        if !marks.join(&mark).exists() {
            if !(may_ask && confirm(&format!("{path} holds {names}. Use it, now and in later runs?"))) {
                tracing::warn!("{path} holds {names}, and is not used. To use it, add --env-file {path}");
                return Ok(keys.iter().map(|key| key.name.clone()).collect());
            }
            crate::base::files::make_private_directory(&marks)
                .and_then(|()| std::fs::write(marks.join(mark), ""))
                .with_context(|| format!("cannot write in {}", marks.display()))?;
        }
        options.env.fill(keys.iter().map(|key| (&*key.name, &*key.value)));
        Ok(Vec::new())
    }

    /// The entries that some credential would read, and that nothing else has set.
    fn usable_keys(&self, options: &Options, source: &Source) -> Vec<&Entry> {
        let is_new = |entry: &&Entry| !entry.value.is_empty() && options.env.get(&entry.name).is_none();
        let mut keys: Vec<_> = self.entries.iter().filter(is_new).collect();
        if !keys.is_empty() {
            let secrets = keys.iter().filter(|key| looks_secret(&key.name, &key.value));
            let mut trial = options.clone();
            trial.env.fill(secrets.map(|key| (&*key.name, &*key.value)));
            let config = Config::parse(source, &trial).ok();
            let credentials = || config.iter().flat_map(Config::credentials);
            keys.retain(|key| {
                credentials().any(|credential| credential.secret.variables().contains(&&key.name))
            });
        }
        keys
    }
}
