//! `last`, in place of a run's id.

use anyhow::{Context, Result};

use crate::config::Options;
use crate::control::Control;
use crate::run::status::{RunFilter, Sort};
use crate::sandbox::checkpoint::Checkpoints;

/// One more than a run can have descendants.
const RUNS_SEARCHED: u32 = 1001;

pub fn checkpoints() -> Result<Checkpoints> {
    Ok(Checkpoints::within(&Options::state_directory()?))
}

fn of_project() -> Option<String> {
    checkpoints().ok()?.last_in(&std::env::current_dir().ok()?)
}

/// The newest run of this project, or else of this user, or else of the store's sidecar.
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
    let user = control.owner(super::user()).await?;
    let own = RunFilter {
        owner: Some(user.clone()),
        sort: Sort::Newest,
        limit: RUNS_SEARCHED,
        ..RunFilter::default()
    };
    let newest = control.runs(own).await?.into_iter().find(|run| run.parent.is_none()).map(|run| run.id);
    let id = match (newest.or_else(|| checkpoints().ok()?.last()), control) {
        (None, Control::Local(store)) => store.browse(|tx| tx.only_sidecar_run()).await?,
        (id, _) => id,
    };
    id.with_context(|| format!("{user} has no run yet"))
}

/// As [`resolve`], among the runs that were started on this machine.
pub fn resolve_here(id: String) -> Result<String> {
    if id != "last" {
        return Ok(id);
    }
    of_project().or(checkpoints()?.last()).context("no run has been started on this machine yet")
}
