//! What a run did to files: its record, and its part of the summary.

use std::path::{Path, PathBuf};

use super::workspace::Changes;
use crate::audit::files::{ChangedFile, ChangedFiles, FileChange};
use crate::base::text::{count, some_of};
use crate::control::Control;
use crate::sandbox::checkpoint::{KEPT_FOR_DAYS, Tally};
use crate::sandbox::{Leftovers, Report};

pub async fn record(changes: &Changes, control: &Control, run: &str) {
    let Some(tally) = &changes.tally else { return };
    let listed = tally.files.iter().map(|(path, change)| (path, *change));
    let all = listed.chain(tally.changed_bulk.iter().map(|path| (path, FileChange::Written)));
    let files =
        all.map(|(path, change)| ChangedFile { path: name(path, changes.project.as_deref()), change });
    let total = tally.changed + tally.added + tally.deleted + tally.lost.len() as u64;
    let unlisted = total.saturating_sub(tally.files.len() as u64);
    let files = ChangedFiles { files: files.collect(), unlisted, touched_git: tally.touched_git };
    if !files.is_empty()
        && let Err(error) = control.record_files(run, files).await
    {
        tracing::warn!("cannot record which files the run has changed: {error:#}");
    }
}

pub fn print(changes: &Changes, run: &str) {
    let project = changes.project.as_deref();
    if let Some(tally) = &changes.tally {
        print_tally(tally, project, run);
    }
    if let Some(report) = &changes.report {
        print_report(report, project);
    }
}

fn print_tally(tally: &Tally, project: Option<&Path>, run: &str) {
    let counts = [(tally.changed, "changed"), (tally.added, "added"), (tally.deleted, "deleted")];
    let counts = counts.iter().filter(|(number, _)| *number > 0);
    let mut parts: Vec<_> = counts.map(|(number, how)| format!("{} {how}", count(*number, "file"))).collect();
    parts.extend(tally.touched_git.then(|| "git's history or settings changed".into()));
    if !parts.is_empty() {
        tracing::info!(
            "  {}: see `tollgate diff {run}`, or take it back with `tollgate undo {run}`",
            parts.join(", ")
        );
    }
    if !tally.changed_bulk.is_empty() {
        tracing::info!(
            "  also written, which `diff` and `undo` leave out: {}",
            names(&tally.changed_bulk, project)
        );
    }
    if !tally.lost.is_empty() {
        tracing::info!("  deleted or replaced, and not in the checkpoint: {}", names(&tally.lost, project));
    }
}

fn print_report(report: &Report, project: Option<&Path>) {
    if !report.changed_instructions.is_empty() {
        tracing::warn!(
            "instructions for later runs have changed: {}",
            names(&report.changed_instructions, project)
        );
    }
    if !report.set_aside.is_empty() {
        tracing::warn!("set aside, since it could run outside: {}", names(&report.set_aside, project));
    }
    if !report.not_removed.is_empty() {
        tracing::info!(
            "  removed only for the run, since it runs outside: {}",
            names(&report.not_removed, project)
        );
    }
    if !report.removed.is_empty() {
        tracing::info!("  hooks and settings that are gone: {}", names(&report.removed, project));
    }
    if !report.committed.is_empty() {
        tracing::warn!(
            "git now has changes to files that run outside: {}",
            names(&report.committed, project)
        );
    }
    if !report.dropped_git_settings.is_empty() {
        tracing::info!(
            "  git settings that lasted only for the run: {}",
            some_of(&report.dropped_git_settings)
        );
    }
    if !report.changed_remotes.is_empty() {
        tracing::info!("  git remotes have changed: {}", some_of(&report.changed_remotes));
    }
    let Leftovers { files, kept_in, .. } = &report.in_home;
    if !files.is_empty() {
        tracing::info!("  left in the private home: {}; that is {}", names(files, None), kept_in.display());
    }
    let Leftovers { files, kept_in, lost, .. } = &report.in_scratch;
    if !files.is_empty() {
        let (names, place) = (names(files, None), kept_in.display());
        tracing::info!("  left in temporary directories: {names}; kept for {KEPT_FOR_DAYS} days in {place}");
    }
    if !lost.is_empty() {
        tracing::warn!("left in temporary directories, and too much to keep: {}", names(lost, None));
    }
}

/// Those in `project` are named from there.
pub fn names(paths: &[PathBuf], project: Option<&Path>) -> String {
    some_of(&Vec::from_iter(paths.iter().map(|path| name(path, project))))
}

pub fn name(path: &Path, project: Option<&Path>) -> String {
    let inside =
        project.and_then(|project| path.strip_prefix(project).ok()).filter(|it| it.parent().is_some());
    inside.unwrap_or(path).display().to_string()
}
