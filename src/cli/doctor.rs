//! `tollgate doctor`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::colour::Label;
use super::output::Output;
use crate::analysis::doctor::{self, Status};
use crate::config::Options;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tollgate doctor --env-file .env")]
pub struct Args {
    /// Read keys and settings from this .env file, as `run` would
    #[arg(long, value_name = "FILE")]
    env_file: Vec<PathBuf>,
}

pub async fn execute(args: Args, options: Options, output: Output) -> Result<u8> {
    let checks = doctor::examine(Options { for_run: true, ..options }, &args.env_file).await?;
    let mut lines = Vec::new();
    for check in &checks {
        let label = match check.status {
            Status::Ok => Label::Good("ok       "),
            Status::Skipped => Label::Plain("skipped  "),
            Status::Warning => Label::Doubtful("warning  "),
            Status::Failed => Label::Bad("failed   "),
        };
        lines.push((label, format!("{}: {}", check.name, check.detail)));
        lines.extend(check.fix.iter().map(|fix| (Label::Plain("         fix: "), fix.clone())));
    }
    let ok = checks.iter().all(|check| check.status != Status::Failed);
    output.show_labelled(&json!({"ok": ok, "checks": checks}), &lines)?;
    Ok(u8::from(!ok))
}
