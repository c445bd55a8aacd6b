//! `tollgate learn`.

use anyhow::Result;

use super::output::Output;
use crate::admin::control::Control;
use crate::config::Options;
use crate::learn::history::History;
use crate::learn::learn;

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  tollgate run --observe -- python agent.py\n  tollgate learn RUN > policy.toml"
)]
pub struct Args {
    /// The run's id, from its summary or `tollgate runs list`
    run: String,
}

pub async fn execute(args: Args, control: &Control, options: &Options, output: Output) -> Result<u8> {
    let learned = learn(History::of(control, &args.run).await?, &options.env).await?;
    output.show(&learned, |learned| learned.policy.clone())
}
