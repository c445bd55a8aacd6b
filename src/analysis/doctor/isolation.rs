//! Starting a command with `tollgate run --isolation required`.

use std::path::Path;

use anyhow::{Result, bail};
use serde_json::Value;

use super::{Check, Status, bare_command, finish};
use crate::base::files::own_binary;

const NAME: &str = "isolation";
/// The working directory of a trial run, in the scratch directory.
pub const PROJECT: &str = "project";

pub async fn check(scratch: &Path) -> Check {
    let Err(error) = start(scratch).await else {
        return Check::new(NAME, Status::Ok, "a command ran in namespaces of its own");
    };
    let message = format!("{error:#}");
    let message = message.trim_start_matches("isolation is required, and ");
    let (cause, fix) = message
        .rsplit_once(". ")
        .unwrap_or((message, "Start the agent in a container whose only route is `tollgate serve`"));
    // Only Linux supports isolation, so its absence elsewhere is no failure.
    let status = if cfg!(target_os = "linux") { Status::Failed } else { Status::Warning };
    Check::new(NAME, status, format!("{cause}, so an agent's code could go round the proxy")).fix(fix)
}

/// `tollgate run --isolation required --` with this config, to which the command is still to be added.
pub fn isolated(scratch: &Path, config: &str) -> Result<tokio::process::Command> {
    // The user's own config could have the run call Slack or a collector.
    let path = scratch.join("trial.toml");
    std::fs::write(&path, config)?;
    // In the user's own directory, the run would take a checkpoint of all that is there.
    let project = scratch.join(PROJECT);
    std::fs::create_dir_all(&project)?;
    let mut command = bare_command(&own_binary()?);
    command
        .current_dir(project)
        .env("TOLLGATE_CONFIG", path)
        .env("TOLLGATE_STATE_DIR", scratch)
        .env("TOLLGATE_LOG_FORMAT", "json")
        .args(["run", "--isolation", "required", "--"]);
    Ok(command)
}

async fn start(scratch: &Path) -> Result<()> {
    let output = finish(isolated(scratch, "")?.arg(own_binary()?).arg("--version")).await?;
    if output.status.success() {
        return Ok(());
    }
    let log = String::from_utf8_lossy(&output.stderr);
    let error = log
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line).ok())
        .find(|it| it["level"] == "error");
    match error.as_ref().and_then(|error| error["message"].as_str()) {
        Some(message) => bail!("{message}"),
        None => bail!("the isolated command ended with {}", output.status),
    }
}
