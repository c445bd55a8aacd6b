//! One isolated run, from the look at its project to the report of what it left.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::process::Pid;
use tokio_util::sync::CancellationToken;

use super::checkpoint::{Checkpoint, Checkpoints};
use super::git::private_config::{Changes, PrivateConfig};
use super::git::{Git, exclude};
use super::guard::review::Review;
use super::guard::{Guard, VersionLog};
use super::home::PrivateHome;
use super::leftovers::{self, Leftovers};
use super::project::Project;
use super::survey::Survey;
use super::view::remembered::Remembered;
use super::view::{self, Scene, View};
use crate::base::clock::Timestamp;
use crate::base::dir::Dir;
use crate::base::files::raise_open_file_limit;

/// A project, with what is in it.
pub struct Inspected {
    pub(super) project: Arc<Project>,
    pub(super) survey: Survey,
    pub(super) git: Git,
    pub(super) version_log: Option<VersionLog>,
}

pub struct Confinement {
    project: Arc<Project>,
    git: Git,
    guard: Guard,
    version_log: Option<VersionLog>,
    alarm: CancellationToken,
    home: PrivateHome,
    scratch: Dir,
    git_configs: Vec<PrivateConfig>,
    mount_points: BTreeSet<PathBuf>,
    remembered: Remembered,
    started: Timestamp,
}

pub struct Report {
    /// Files that would have run outside, by their new names.
    pub set_aside: Vec<PathBuf>,
    /// What this run and earlier ones have left for the user to decide.
    pub review: Option<Review>,
    /// Such files that the agent has removed, and that stay.
    pub not_removed: Vec<PathBuf>,
    /// Such files that are gone, as after a checkout.
    pub removed: Vec<PathBuf>,
    /// Such files that are staged, or that new commits on a local branch change.
    pub committed: Vec<PathBuf>,
    pub changed_instructions: Vec<PathBuf>,
    pub dropped_git_settings: Vec<String>,
    pub changed_remotes: Vec<String>,
    pub in_home: Leftovers,
    pub in_scratch: Leftovers,
    /// Why the project could not be guarded to the end.
    pub failure: Option<anyhow::Error>,
}

impl Inspected {
    /// Takes the checkpoint too, so that the project is walked once.
    pub fn with_checkpoint(project: Arc<Project>, checkpoints: &Checkpoints) -> Result<(Self, Checkpoint)> {
        // The isolated process has been started, so the command keeps the limit that it was given.
        raise_open_file_limit();
        let mut checkpoint = checkpoints.take(&project)?;
        let survey =
            Survey::take_knowing(&project.roots, &project.excluded, |path| checkpoint.names_in(path))?;
        if exclude::make_missing(&survey) {
            // That is no change of the run's.
            checkpoint = checkpoints.take(&project)?;
        }
        let git = Git::find(&project);
        Ok((Self { version_log: VersionLog::open(&project, &git)?, git, project, survey }, checkpoint))
    }
}

impl Confinement {
    /// Guards the project from now on. The command is started next, with the plan that this returns.
    pub fn begin(
        mut inspected: Inspected,
        scene: Scene<'_>,
        (init, scratch): (Pid, Dir),
    ) -> Result<(Self, view::Outline)> {
        let View { outline, home, baseline, held, git_configs, mount_points, remembered } =
            view::build(&mut inspected, scene, &scratch)?;
        let Inspected { project, survey, git, version_log } = inspected;
        let alarm = CancellationToken::new();
        let guard =
            Guard::start((project.clone(), git.clone()), (survey, baseline, held), init, alarm.clone())?;
        let started = Timestamp::now();
        Ok((
            Self {
                project,
                git,
                guard,
                version_log,
                alarm,
                home,
                scratch,
                git_configs,
                mount_points,
                remembered,
                started,
            },
            outline,
        ))
    }

    /// Comes when the project can no longer be guarded, so that the run must end.
    pub async fn has_failed(&self) {
        self.alarm.cancelled().await;
    }

    /// Call it when all of the agent's processes have ended. Temporary files are copied to `kept_files`.
    pub fn finish(self, kept_files: PathBuf) -> Report {
        let (findings, guarded) = self.guard.finish();
        if let Err(error) = self.remembered.save() {
            tracing::warn!("cannot note where the covered files are now: {error:#}");
        }
        let mut changes = Changes::default();
        for config in &self.git_configs {
            let merged = config.merge_back(&self.scratch, &self.git, &self.project, &mut changes);
            if let Err(error) = merged {
                tracing::warn!("the agent's changes to {} are not kept: {error:#}", config.real().display());
            }
        }
        let committed = self.version_log.as_ref().and_then(|log| log.finish().ok()).unwrap_or_default();
        let mut review = Review::new((self.project, self.git), self.version_log, BTreeSet::new())
            .inspect_err(|error| tracing::warn!("cannot tell what there is to review: {error:#}"))
            .ok();
        if let Some(review) = review.as_mut().filter(|_| !committed.is_empty()) {
            review.add_branches();
        }
        let mut skipped = &self.mount_points - &findings.unread_mirrors;
        skipped.extend(["/run", "/dev"].map(PathBuf::from));
        let temporary = leftovers::find(&self.scratch, Path::new("/"), Timestamp::default(), &skipped);
        Report {
            set_aside: findings.set_aside.into_iter().filter(|path| path.exists()).collect(),
            review,
            not_removed: findings.not_removed,
            committed: committed.into_iter().collect(),
            removed: findings.removed,
            changed_instructions: findings.instructions,
            dropped_git_settings: changes.dropped.into_iter().collect(),
            changed_remotes: changes.remotes.into_iter().collect(),
            in_home: self.home.finish(self.started, &self.mount_points),
            in_scratch: leftovers::keep(&self.scratch, temporary, kept_files),
            failure: guarded.context("the run was ended, since its project could not be guarded").err(),
        }
    }
}
