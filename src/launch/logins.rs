//! Showing a coding agent its subscription login, with a stand-in in it.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::environment::OsVariables;
use crate::base::files::make_private_directory;
use crate::config::Options;
use crate::config::profile::Profile;
use crate::config::secret::{Cli, Login, SecretSource};
use crate::credential::source::login::{plan_variable, with_stand_in};
use crate::run::Run;

/// What the program would have read from its login.
pub fn variables(run: &Run, profile: &Profile) -> OsVariables {
    let plans = of_run(run, profile).filter_map(|(login, _)| plan_variable(login));
    plans.map(|(name, value)| (name.into(), value.into())).collect()
}

/// For an isolated agent: each login file, and what it reads there.
pub fn overlays(run: &Run, profile: &Profile) -> Vec<(PathBuf, String)> {
    of_run(run, profile).map(|(login, text)| (login.file.clone(), text)).collect()
}

/// For an agent that is not isolated. Claude Code takes its stand-in from a variable. Codex takes it only from
/// its home, so it gets one that links to everything in the real one but the login.
pub fn redirect(run: &Run, profile: &Profile) -> Result<OsVariables> {
    let Some((login, text)) = of_run(run, profile).find(|(login, _)| login.cli == Cli::Codex) else {
        return Ok(OsVariables::new());
    };
    let home = home_of(run)?;
    mirror(&login.file, &home, &text).with_context(|| format!("cannot make {}", home.display()))?;
    Ok([("CODEX_HOME".into(), home.into())].into())
}

pub fn clean_up(run: &Run) {
    home_of(run).map(fs::remove_dir_all).ok();
}

fn of_run<'a>(run: &'a Run, profile: &'a Profile) -> impl Iterator<Item = (&'a Login, String)> {
    profile.credentials.iter().filter_map(|credential| {
        let SecretSource::Login(login) = &credential.secret else { return None };
        Some((login, with_stand_in(login, run.keys.stand_ins.get(&credential.name)?, run.deadline)?))
    })
}

fn home_of(run: &Run) -> Result<PathBuf> {
    Ok(Options::state_directory()?.join("codex").join(&run.id))
}

fn mirror(login: &Path, home: &Path, text: &str) -> std::io::Result<()> {
    make_private_directory(home)?;
    // What Codex makes in the mirror itself is lost with it, and its sessions should not be.
    fs::create_dir_all(login.with_file_name("sessions"))?;
    for entry in fs::read_dir(login.with_file_name(""))? {
        let entry = entry?;
        let copy = home.join(entry.file_name());
        if entry.path() == login { fs::write(copy, text)? } else { symlink(entry.path(), copy)? }
    }
    Ok(())
}
