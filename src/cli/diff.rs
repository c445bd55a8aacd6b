//! `tollgate diff`.

use std::io::{IsTerminal, Write};

use anyhow::Result;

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
    // Other unseen characters are spelled out, even in a pipe. Only `--json` has the exact patch.
    let line_end = if stdout.is_terminal() { "\\r\n" } else { "\r\n" };
    let NotShown { in_git, bulk } = diff(&last::checkpoints()?, &run, |file| {
        if output.json {
            files.push(file);
            return Ok(());
        }
        let parts: Vec<_> = file.patch.split("\r\n").map(visible_lines).collect();
        Ok(stdout.write_all(parts.join(line_end).as_bytes())?)
    })?;
    if !in_git.is_empty() {
        tracing::info!("git's own files have changed too: {}", some_of(&in_git));
    }
    if !bulk.is_empty() {
        tracing::warn!("also written, and not shown: {}", some_of(&bulk));
    }
    if output.json { output.show(&files, |_| String::new()) } else { Ok(0) }
}
