//! `last`, in place of a run's id.

use anyhow::{Context, Result};

use crate::config::Options;
use crate::control::Control;
use crate::sandbox::checkpoint::Checkpoints;

/// Of all users, the newest first.
const RUNS_SEARCHED: u32 = 1000;

pub fn checkpoints() -> Result<Checkpoints> {
    Ok(Checkpoints::within(&Options::state_directory()?))
}

fn of_project() -> Option<String> {
    checkpoints().ok()?.last_in(&std::env::current_dir().ok()?)
}

/// The newest run of this project, or else of this user.
pub async fn resolve(id: String, control: &Control) -> Result<String> {
    if id != "last" {
        return Ok(id);
    }
    // It may have been at another gateway, or in another store.
    if let Some(id) = of_project()
        && control.run(&id).await.is_ok()
    {
        return Ok(id);
    }
    let (user, runs) = (super::user(), control.runs(RUNS_SEARCHED).await?);
    let own = runs.into_iter().filter(|run| run.owner == user && run.parent.is_none());
    let newest = own.max_by_key(|run| run.created_at).map(|run| run.id);
    newest.or_else(|| checkpoints().ok()?.last()).with_context(|| format!("{user} has no run yet"))
}

/// As [`resolve`], among the runs that were started on this machine.
pub fn resolve_here(id: String) -> Result<String> {
    if id != "last" {
        return Ok(id);
    }
    of_project().or(checkpoints()?.last()).context("no run has been started on this machine yet")
}
