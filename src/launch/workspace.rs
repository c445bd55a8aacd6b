//! A run's project: its checkpoint, and for an isolated agent the guard over it.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::Launch;
use crate::config::{Config, Options};
use crate::sandbox::checkpoint::{Active, Checkpoint, Checkpoints, Tally};
use crate::sandbox::project::Project;
use crate::sandbox::view::own_directories;
use crate::sandbox::{Confinement, Inspected, Report, remove_stand_ins};

/// Before the command starts.
pub struct Workspace {
    pub project: Arc<Project>,
    /// None unless the agent is isolated.
    pub inspected: Option<Inspected>,
    pub checkpoint: Checkpoint,
}

/// While the command runs.
pub struct InUse {
    pub project: Arc<Project>,
    /// Whether the agent has a stand-in that it may have put in a remote's URL.
    pub has_git_login: bool,
    pub confinement: Option<Confinement>,
    pub checkpoint: Active,
}

/// What the run did to files.
pub struct Changes {
    /// Paths in it are shown without it.
    pub project: Option<PathBuf>,
    pub tally: Option<Tally>,
    /// None unless the agent was isolated.
    pub report: Option<Report>,
}

impl Workspace {
    pub fn prepare(launch: &Launch, config: &Config, is_isolated: bool) -> Result<Self> {
        let directory = std::env::current_dir().context("cannot find the working directory")?;
        let writable = [&launch.boundary.write[..], &config.isolation.write].concat();
        let mut closed = own_directories()?;
        closed.extend(config.isolation.hide.iter().filter(|_| is_isolated).cloned());
        let project = Arc::new(Project::find(&directory, &writable, &closed)?);
        let checkpoints = Checkpoints::within(&Options::state_directory()?);
        if !is_isolated {
            return Ok(Self { checkpoint: checkpoints.take(&project)?, project, inspected: None });
        }
        for path in launch.boundary.read.iter().chain(config.isolation.read.iter()) {
            path.metadata().with_context(|| format!("cannot show {} to the agent", path.display()))?;
        }
        let (inspected, checkpoint) = Inspected::with_checkpoint(project.clone(), &checkpoints)?;
        Ok(Self { project, inspected: Some(inspected), checkpoint })
    }

    /// Whether all that the agent can change on this machine can be undone.
    pub fn is_contained(&self) -> bool {
        self.inspected.is_some() && self.checkpoint.is_whole()
    }
}

impl InUse {
    /// Comes if the run must end for its project's sake.
    pub async fn has_failed(&self) {
        match &self.confinement {
            Some(confinement) => confinement.has_failed().await,
            None => std::future::pending().await,
        }
    }

    pub fn finish(self) -> Changes {
        let report = self.confinement.map(|confinement| confinement.finish(self.checkpoint.kept_files()));
        if self.has_git_login
            && let Err(error) = remove_stand_ins(&self.project)
        {
            tracing::warn!("a stand-in may be left in the URL of a git remote: {error:#}");
        }
        let tally = self.checkpoint.finish(report.as_ref().map_or(0, |report| report.in_scratch.kept_bytes));
        let tally =
            tally.inspect_err(|error| tracing::warn!("cannot note what the run has changed: {error:#}"));
        Changes { project: self.project.main.clone(), tally: tally.ok(), report }
    }
}
