//! `.env` files in and above the working directory. They may hold real keys, which the agent must not read, and
//! they may have come with a cloned repository, so Tollgate takes keys only from one that a person has chosen.

use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::environment::{Prepared, looks_secret};
use crate::base::crypto::hash;
use crate::base::text::visible;
use crate::config::dotenv::{self, Entry};
use crate::config::source::{Source, read_text};
use crate::config::{Config, Options};
use crate::credential::stand_in;

/// In the state directory: an empty file for each confirmation, named by a hash of the path and the keys.
pub const CONFIRMED: &str = "env-files";
const TEMPLATES: [&str; 5] = ["example", "sample", "template", "dist", "defaults"];
const MAX_FILE: u64 = 256 << 10;

pub struct EnvFiles(Vec<EnvFile>);

struct EnvFile {
    path: PathBuf,
    /// None if it cannot be read.
    text: Option<String>,
    entries: Vec<Entry>,
}

impl EnvFiles {
    /// Adds to `options.env` what the named files hold, and the keys of confirmed ones.
    pub fn load(options: &mut Options, source: &Source, flagged: &[PathBuf], may_ask: bool) -> Result<Self> {
        let named = [flagged, &Config::env_files(source)?].concat();
        named.iter().try_for_each(|path| options.env.add_file(path))?;
        let mut files: Vec<EnvFile> = Vec::new();
        for path in named.into_iter().chain(nearby()).filter_map(|path| path.canonicalize().ok()) {
            if !files.iter().any(|file| file.path == path) {
                let file = EnvFile::read(path, options);
                file.offer_keys(options, source, may_ask)?;
                files.push(file);
            }
        }
        Ok(Self(files))
    }

    /// What an isolated agent reads in place of each file that holds a secret.
    pub fn overlays(&self, prepared: &Prepared) -> Vec<(PathBuf, String)> {
        self.0.iter().filter_map(|file| Some((file.path.clone(), file.disguised(prepared)?))).collect()
    }
}

/// The nearest first, as python-dotenv looks for them.
fn nearby() -> Vec<PathBuf> {
    let is_env_file = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_variant = name.starts_with(".env.") && !TEMPLATES.iter().any(|end| name.ends_with(end));
        (name == ".env" || name == ".envrc" || is_variant) && !path.is_dir()
    };
    let within = |directory: &Path| {
        let listed = std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
        // A directory that cannot be listed may still be entered.
        let mut paths: Vec<_> = listed.chain([directory.join(".env")]).filter(is_env_file).collect();
        paths.sort();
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
        Self { path, text, entries }
    }

    fn offer_keys(&self, options: &mut Options, source: &Source, may_ask: bool) -> Result<()> {
        let keys = self.usable_keys(options, source);
        if keys.is_empty() {
            return Ok(());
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
                return Ok(());
            }
            crate::base::files::make_private_directory(&marks)
                .and_then(|()| std::fs::write(marks.join(mark), ""))
                .with_context(|| format!("cannot write in {}", marks.display()))?;
        }
        options.env.fill(keys.iter().map(|key| (&*key.name, &*key.value)));
        Ok(())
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

    /// None if it may be read as it is. Comments are left out, since old keys linger in them.
    fn disguised(&self, prepared: &Prepared) -> Option<String> {
        let Some(text) = &self.text else {
            tracing::warn!(
                "{} cannot be read as a .env file, so the agent finds it empty",
                self.path.display()
            );
            return Some(String::new());
        };
        let (mut lines, mut dead, mut is_changed) = (String::new(), Vec::new(), false);
        for Entry { name, value, text } in &self.entries {
            // A program may let the file override its environment.
            let replacement = prepared.own.get(name).cloned().or_else(|| {
                let is_secret = prepared.secrets.must_withhold(name, value) && !value.is_empty();
                is_secret.then(|| stand_in::mint(Some(value), None)).inspect(|_| dead.push(name.as_str()))
            });
            is_changed |= replacement.is_some();
            lines += &replacement.map_or_else(|| format!("{text}\n"), |value| format!("{name}={value}\n"));
        }
        if !dead.is_empty() {
            let (path, names) = (self.path.display(), dead.join(", "));
            tracing::info!("withheld in {path}: {names} (--pass-env NAME passes one on)");
        }
        let hides_secret = |line: &str| {
            let (name, value) =
                line.trim_start_matches(['#', ' ', '\t']).split_once('=').unwrap_or(("", line));
            let is_entry = self.entries.iter().any(|entry| entry.text.contains(line.trim()));
            let value = value.trim_matches(['"', '\'', '#', ' ', '\t']);
            !is_entry
                && value.split_whitespace().any(|word| prepared.secrets.must_withhold(name.trim(), word))
        };
        (is_changed || text.lines().any(hides_secret)).then_some(lines)
    }
}

/// No, unless a person is at the terminal.
fn confirm(question: &str) -> bool {
    let (input, mut output, mut answer) = (std::io::stdin(), std::io::stderr(), String::new());
    input.is_terminal()
        && output.is_terminal()
        && super::tree::is_in_foreground()
        && write!(output, "tollgate: {} [y/N] ", visible(question)).is_ok()
        && input.read_line(&mut answer).is_ok()
        && matches!(answer.trim().to_ascii_lowercase().as_str(), "y" | "yes")
}
