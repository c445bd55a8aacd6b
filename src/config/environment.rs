//! The variables that secrets are read from: the process's own, and those of a `.env` file that the user named.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::dotenv;
use super::source::read_text;

#[derive(Clone, Default)]
pub struct Environment {
    variables: BTreeMap<OsString, OsString>,
    files: Vec<NamedFile>,
}

#[derive(Clone)]
struct NamedFile {
    path: PathBuf,
    /// The variables that were taken from it.
    supplied: Vec<String>,
    /// The values that it spells out, with nothing filled in from other variables.
    own_values: Vec<String>,
}

impl Environment {
    pub fn of_process() -> Self {
        Self::of(std::env::vars_os())
    }

    fn of(variables: impl Iterator<Item = (impl Into<OsString>, impl Into<OsString>)>) -> Self {
        Self {
            variables: variables.map(|(name, value)| (name.into(), value.into())).collect(),
            files: Vec::new(),
        }
    }

    /// Reads `NAME=value` entries that each end in a zero byte, as the kernel keeps them.
    #[cfg(target_os = "linux")]
    pub fn from_block(block: &[u8]) -> Self {
        let text = String::from_utf8_lossy(block);
        let entries = text.split('\0').filter_map(|entry| entry.split_once('='));
        Self::of(entries)
    }

    /// None if it is unset or blank.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(OsStr::new(name))?.to_str().map(str::trim).filter(|value| !value.is_empty())
    }

    pub fn first_of(&self, names: &[String]) -> Result<&str> {
        let value = names.iter().find_map(|name| self.get(name));
        value.with_context(|| format!("{} is not set in Tollgate's environment", names.join(" or ")))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.variables.iter()
    }

    /// Adds the variables of a `.env` file. Those that are already set win.
    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        let text = read_text(path).with_context(|| format!("cannot read {}", path.display()))?;
        let file = dotenv::parse(&text, self);
        if let Some(line) = file.bad_line {
            bail!("cannot read {}: line {line} is not NAME=value", path.display());
        }
        let names = file.entries.iter().map(|entry| entry.name.clone());
        let alone = dotenv::parse(&text, &Self::default()).entries;
        self.files.push(NamedFile {
            path: path.to_owned(),
            supplied: names.filter(|name| self.get(name).is_none()).collect(),
            own_values: alone.iter().map(|entry| entry.value.trim().to_owned()).collect(),
        });
        self.fill(file.entries.iter().map(|entry| (&*entry.name, &*entry.value)));
        Ok(())
    }

    /// Whether `key` may go to the URL in the variable `name`. A file may have come with a repository, so it can direct
    /// only a key that it holds itself. `key` is None if it does not come from a variable.
    pub fn check_destination(&self, name: &str, key: Option<&str>) -> Result<()> {
        match self.files.iter().rfind(|file| file.supplied.iter().any(|supplied| supplied == name)) {
            Some(file) if !file.own_values.iter().any(|value| Some(value.as_str()) == key) => bail!(
                "{name} comes from {}, and its key does not, so that key is not sent there. If you trust that \
                 address with it, set {name} in your shell",
                file.path.display()
            ),
            _ => Ok(()),
        }
    }

    /// Sets those that are not set. Of two with one name, the later one counts.
    pub fn fill<'a>(&mut self, variables: impl Iterator<Item = (&'a str, &'a str)>) {
        let unset: Vec<_> = variables.filter(|(name, _)| self.get(name).is_none()).collect();
        self.variables.extend(unset.into_iter().map(|(name, value)| (name.into(), value.into())));
    }
}

impl<const N: usize> From<[(&str, &str); N]> for Environment {
    fn from(pairs: [(&str, &str); N]) -> Self {
        Self::of(pairs.into_iter())
    }
}

impl std::fmt::Debug for Environment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.variables.keys()).finish()
    }
}
