//! `tollgate diff`.

use std::io::{IsTerminal, Write};

use anyhow::Result;
use rustix::fs::FileType;

use super::last;
use super::output::Output;
use crate::base::text::{some_of, visible_lines};
use crate::sandbox::checkpoint::diff::{NotShown, diff};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  tollgate diff last")]
pub struct Args {
    /// The run's id, or `last`
    run: String,
}

pub fn execute(args: Args, output: Output) -> Result<u8> {
    let (run, mut files) = (last::resolve_here(args.run)?, Vec::new());
    let mut stdout = std::io::stdout().lock();
    // A pipe often ends on a terminal, so only a file gets the agent's control characters as they are.
    let is_saved = rustix::fs::fstat(&stdout).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file());
    let (line_end, mut is_exact) = (if stdout.is_terminal() { "\\r\n" } else { "\r\n" }, true);
    let NotShown { in_git, bulk } = diff(&last::checkpoints()?, &run, |file| {
        if output.json {
            files.push(file);
            return Ok(());
        }
        let shown = Vec::from_iter(file.patch.split("\r\n").map(visible_lines)).join(line_end);
        is_exact &= is_saved || shown == file.patch;
        Ok(stdout.write_all(if is_saved { &file.patch } else { &shown }.as_bytes())?)
    })?;
    if !is_exact && !stdout.is_terminal() {
        tracing::warn!("unseen characters are spelled out; for an exact patch, redirect the diff to a file");
    }
    if !in_git.is_empty() {
        tracing::info!("git's own files have changed too: {}", some_of(&in_git));
    }
    if !bulk.is_empty() {
        tracing::warn!("also written, and not shown: {}", some_of(&bulk));
    }
    if output.json { output.show(&files, |_| String::new()) } else { Ok(0) }
}
