//! Showing a coding agent its login, with a stand-in in it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::json;

use super::environment::OsVariables;
use crate::base::files::make_private_directory;
use crate::config::Options;
use crate::config::profile::Profile;
use crate::config::secret::{Cli, Login, SecretSource};
use crate::config::source::read_text;
use crate::credential::source::login::{plan_variable, with_stand_in};
use crate::run::Run;
use crate::run::variables::Variables;

/// A background server of the user's would make Codex's calls with the real login and without Tollgate. A snapshot of
/// the shell holds the stand-ins.
const NOT_MIRRORED: [&str; 4] = ["app-server-control", "app-server-daemon", "packages", "shell_snapshots"];

/// The agent reads its login once, so the expiry in it leaves room for the run to be extended.
const EXTENSIONS: std::time::Duration = std::time::Duration::from_secs(365 * 24 * 3600);

/// What the program would have read from its login.
pub fn variables(run: &Run, profile: &Profile) -> OsVariables {
    let plans = of_run(run, profile).filter_map(|(login, _)| plan_variable(login));
    plans.map(|(name, value)| (name.into(), value.into())).collect()
}

/// Each login file, and what the agent reads there.
pub fn files(run: &Run, profile: &Profile) -> Vec<(PathBuf, String)> {
    of_run(run, profile).map(|(login, text)| (login.file.clone(), text)).collect()
}

/// Codex saves the key that it finds in its environment as its login, and a stand-in is void after the run. So it is
/// given a login that has it already.
pub fn add_codex_key(logins: &mut Vec<(PathBuf, String)>, variables: &Variables) {
    let file = Login::from(Cli::Codex).file;
    if let Some(key) = codex_key(variables).filter(|_| !logins.iter().any(|(other, _)| *other == file)) {
        logins.push((file, json!({"auth_mode": "apikey", "OPENAI_API_KEY": key}).to_string()));
    }
}

fn codex_key(variables: &Variables) -> Option<&String> {
    ["CODEX_API_KEY", "OPENAI_API_KEY"].iter().find_map(|name| variables.get(*name))
}

/// For an agent that is not isolated. A script may start Codex where nothing tells Tollgate so. If that saves a
/// stand-in as the user's login, the earlier one is put back when this is dropped.
pub struct CodexLoginGuard {
    file: PathBuf,
    stand_in: String,
    earlier: Option<String>,
}

impl CodexLoginGuard {
    pub fn new(variables: &Variables) -> Option<Self> {
        let (file, stand_in) = (Login::from(Cli::Codex).file, codex_key(variables)?.clone());
        Some(Self { earlier: read_login(&file), file, stand_in })
    }
}

impl Drop for CodexLoginGuard {
    fn drop(&mut self) {
        if read_login(&self.file).is_some_and(|text| text.contains(&self.stand_in)) {
            let restored = match &self.earlier {
                Some(text) => fs::write(&self.file, text),
                None => fs::remove_file(&self.file),
            };
            if let Err(error) = restored {
                tracing::warn!("cannot take the stand-in out of {}: {error}", self.file.display());
            }
        }
    }
}

fn read_login(file: &Path) -> Option<String> {
    file.is_file().then(|| read_text(file).ok()).flatten()
}

/// For an agent that is not isolated. Claude Code takes its stand-in from a variable. Codex takes it only from
/// its home, so it gets one that links to everything in the real one but the login.
pub struct CodexHome(pub PathBuf);

impl CodexHome {
    pub fn make(run: &str, logins: &[(PathBuf, String)]) -> Result<Option<Self>> {
        let file = Login::from(Cli::Codex).file;
        let Some((_, text)) = logins.iter().find(|(other, _)| *other == file) else { return Ok(None) };
        let home = Self(Options::state_directory()?.join("codex").join(run));
        mirror(&file, &home.0, text).with_context(|| format!("cannot make {}", home.0.display()))?;
        Ok(Some(home))
    }
}

impl Drop for CodexHome {
    fn drop(&mut self) {
        // Codex's list of conversations has their paths through this home, so that one link stays.
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        for path in entries.filter(|entry| entry.file_name() != "sessions").map(|entry| entry.path()) {
            fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)).ok();
        }
    }
}

fn of_run<'a>(run: &'a Run, profile: &'a Profile) -> impl Iterator<Item = (&'a Login, String)> {
    profile.credentials.iter().filter_map(|credential| {
        let SecretSource::Login(login) = &credential.secret else { return None };
        Some((
            login,
            with_stand_in(
                login,
                run.keys.stand_ins.get(&credential.name)?,
                run.deadline().after(EXTENSIONS),
            )?,
        ))
    })
}

fn mirror(login: &Path, home: &Path, text: &str) -> std::io::Result<()> {
    make_private_directory(home)?;
    // What Codex makes in the mirror itself is lost with it, and its sessions should not be.
    fs::create_dir_all(login.with_file_name("sessions"))?;
    for entry in fs::read_dir(login.with_file_name(""))? {
        let entry = entry?;
        if entry.path() != login && !NOT_MIRRORED.iter().any(|name| entry.file_name() == *name) {
            symlink(entry.path(), home.join(entry.file_name()))?;
        }
    }
    fs::write(home.join(login.file_name().unwrap_or_default()), text)
}
