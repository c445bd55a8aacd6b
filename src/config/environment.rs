//! The variables that secrets are read from: the process's own, and those of a `.env` file that the user named.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use anyhow::{Context, Result, bail};

use super::dotenv;
use super::source::read_text;

#[derive(Clone, Default)]
pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub fn of_process() -> Self {
        Self(std::env::vars_os().collect())
    }

    /// Reads `NAME=value` entries that each end in a zero byte, as the kernel keeps them.
    #[cfg(target_os = "linux")]
    pub fn from_block(block: &[u8]) -> Self {
        let text = String::from_utf8_lossy(block);
        let entries = text.split('\0').filter_map(|entry| entry.split_once('='));
        Self(entries.map(|(name, value)| (name.into(), value.into())).collect())
    }

    /// None if it is unset or blank.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(OsStr::new(name))?.to_str().map(str::trim).filter(|value| !value.is_empty())
    }

    pub fn first_of(&self, names: &[String]) -> Result<&str> {
        let value = names.iter().find_map(|name| self.get(name));
        value.with_context(|| format!("{} is not set in Tollgate's environment", names.join(" or ")))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&OsString, &OsString)> {
        self.0.iter()
    }

    /// Adds the variables of a `.env` file. Those that are already set win.
    pub fn add_file(&mut self, path: &Path) -> Result<()> {
        let text = read_text(path).with_context(|| format!("cannot read {}", path.display()))?;
        let file = dotenv::parse(&text, self);
        if let Some(line) = file.bad_line {
            bail!("cannot read {}: line {line} is not NAME=value", path.display());
        }
        self.fill(file.entries.iter().map(|entry| (&*entry.name, &*entry.value)));
        Ok(())
    }

    /// Sets those that are not set. Of two with one name, the later one counts.
    pub fn fill<'a>(&mut self, variables: impl Iterator<Item = (&'a str, &'a str)>) {
        let unset: Vec<_> = variables.filter(|(name, _)| self.get(name).is_none()).collect();
        self.0.extend(unset.into_iter().map(|(name, value)| (name.into(), value.into())));
    }
}

impl<const N: usize> From<[(&str, &str); N]> for Environment {
    fn from(pairs: [(&str, &str); N]) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

impl std::fmt::Debug for Environment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
