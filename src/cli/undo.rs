//! `tollgate undo`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::last;
use super::output::Output;
use crate::base::text::{count, visible};
use crate::launch::ask;
use crate::sandbox::checkpoint::undo::{Outcome, Undo};
use crate::sandbox::project::normalised;
use crate::sandbox::review::lock_held_files;
use crate::sandbox::view::{in_real_directory, own_directories};

/// For each kind of change. What is skipped is always named in full.
const MAX_LISTED: usize = 20;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tollgate undo last\n  tollgate undo RUN src/main.py --yes")]
pub struct Args {
    /// The run's id, `last`, or the id of an earlier undo
    run: String,
    /// Take back only these files or directories
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Do not ask
    #[arg(long, short)]
    yes: bool,
}

pub fn execute(args: Args, output: Output) -> Result<u8> {
    super::outside_run("undo a run")?;
    let run = last::resolve_here(args.run)?;
    let absolute = |path: &PathBuf| Ok(in_real_directory(&normalised(&std::path::absolute(path)?)));
    let undo =
        Undo::prepare(&last::checkpoints()?, &run, args.paths.iter().map(absolute).collect::<Result<_>>()?)?;
    let (project, preview) = (undo.project().map(Path::to_owned), undo.preview());
    let project = project.as_deref();
    for other in undo.simultaneous_runs() {
        tracing::warn!(
            "{other} worked in this project at the same time, so its changes to files count as those of {run}"
        );
    }
    if !preview.has_work {
        let text = format!("{}There is nothing of {run} to take back.", describe(&preview, project, false));
        return output.show(&as_json(&preview, None), |_| text);
    }
    if !args.yes {
        describe(&preview, project, false).lines().for_each(|line| tracing::info!("{line}"));
        ensure!(ask::person_is_there(), "nothing was changed; add --yes to do this");
        let place = project.map(|project| format!(" in {}", project.display())).unwrap_or_default();
        if !ask::confirm(&format!("Take back {run}{place}?")) {
            bail!("nothing was changed");
        }
    }
    let (outcome, id) = undo.apply()?;
    if let Some(project) = project
        && let Err(error) = own_directories().and_then(|closed| lock_held_files(project, &closed))
    {
        tracing::warn!("{error:#}. Run `tollgate review` before you use git");
    }
    let text = format!("{}To take this undo back: tollgate undo {id}", describe(&outcome, project, true));
    output.show(&as_json(&outcome, Some(&id)), |_| text)?;
    Ok(u8::from(!outcome.failed.is_empty()))
}

fn describe(outcome: &Outcome, project: Option<&Path>, is_done: bool) -> String {
    let name = |path: &Path| {
        let inside =
            project.and_then(|project| path.strip_prefix(project).ok()).filter(|it| it.parent().is_some());
        visible(&inside.unwrap_or(path).to_string_lossy()).into_owned()
    };
    let (restore, remove, skip) =
        if is_done { ("restored", "removed", "skipped") } else { ("restore", "remove", "skip") };
    let repositories = Vec::from_iter(outcome.repositories.iter().cloned());
    let mut text = String::new();
    for (verb, paths) in [(restore, &repositories), (restore, &outcome.restored), (remove, &outcome.removed)]
    {
        text.extend(paths.iter().take(MAX_LISTED).map(|path| format!("{verb} {}\n", name(path))));
        if let Some(more @ 1..) = paths.len().checked_sub(MAX_LISTED) {
            text += &format!("{verb} {}\n", count(more as u64, "more file"));
        }
    }
    text.extend(outcome.skipped.iter().map(|(path, why)| format!("{skip} {}: {why}\n", name(path))));
    text.extend(outcome.failed.iter().map(|(path, error)| format!("failed with {}: {error}\n", name(path))));
    text
}

fn as_json(outcome: &Outcome, id: Option<&str>) -> Value {
    let name = |path: &PathBuf| path.to_string_lossy().into_owned();
    let with_reason = |path: &PathBuf, why: String| json!({"path": name(path), "reason": why});
    json!({
        "id": id,
        "restored": Vec::from_iter(outcome.repositories.iter().chain(&outcome.restored).map(name)),
        "removed": Vec::from_iter(outcome.removed.iter().map(name)),
        "skipped": Vec::from_iter(outcome.skipped.iter().map(|(path, why)| with_reason(path, (*why).into()))),
        "failed": Vec::from_iter(outcome.failed.iter().map(|(path, error)| with_reason(path, error.to_string()))),
    })
}
