//! `tollgate learn`.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::output::{Output, print};
use crate::analysis::learn::history::History;
use crate::analysis::learn::learn;
use crate::config::Options;
use crate::control::Control;
use crate::run::{config_of, is_attached};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tollgate run --observe -- python agent.py\n  tollgate learn last > policy.toml"
)]
pub struct Args {
    /// The run's id, or `last`
    run: String,
}

pub async fn execute(args: Args, control: &Control, options: &Options, output: Output) -> Result<u8> {
    let run = super::last::resolve(args.run, control).await?;
    let history = History::of(control, &run).await?;
    let (attached, runs_config) = match control {
        Control::Local(store) => {
            store.read(move |tx| Ok((is_attached(tx, &run)?, config_of(tx, &run)?))).await?
        }
        Control::Remote(_) => (false, None),
    };
    let learned = learn(history, &base(options, runs_config.map(PathBuf::from))?, attached).await?;
    if output.json {
        return output.show(&learned, |_| String::new());
    }
    // Not escaped again: the user's own text must stay as it is, and the agent's has been escaped.
    print(learned.policy.trim_end())?;
    Ok(0)
}

/// Unless another is named, it is the run's own config. Any other could lack its budget and its deny rules.
fn base(options: &Options, runs_config: Option<PathBuf>) -> Result<Options> {
    let is_named = options.path != Options::new(None).path;
    let Some(path) = runs_config.filter(|path| !is_named && Some(path) != options.path.as_ref()) else {
        return Ok(options.clone());
    };
    ensure!(
        path.is_file(),
        "the run's config {} is gone; name the one to add to with --config",
        path.display()
    );
    tracing::info!("adding to the run's config, {}", path.display());
    Ok(Options { path: Some(path), ..options.clone() })
}
