//! `tollgate learn`.

use anyhow::Result;

use super::output::{Output, print};
use crate::analysis::learn::history::History;
use crate::analysis::learn::learn;
use crate::config::Options;
use crate::control::Control;
use crate::run::is_attached;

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
    let attached = match control {
        Control::Local(store) => store.read(move |tx| is_attached(tx, &run)).await?,
        Control::Remote(_) => false,
    };
    let learned = learn(history, options, attached).await?;
    if output.json {
        return output.show(&learned, |_| String::new());
    }
    // Not escaped again: the user's own text must stay as it is, and the agent's has been escaped.
    print(learned.policy.trim_end())?;
    Ok(0)
}
