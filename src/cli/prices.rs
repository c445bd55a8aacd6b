//! `tollgate prices`.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http::{Request, Uri};
use serde_json::json;

use super::output::Output;
use crate::base::files::make_private_directory;
use crate::base::target::Target;
use crate::config::Options;
use crate::provider::Prices;
use crate::upstream::Upstream;

/// The feed in the format that the genai-prices crate reads.
const FEED: &str =
    "https://raw.githubusercontent.com/pydantic/genai-prices/main/prices/new_data/v2/data.json";
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_BYTES: usize = 32 << 20;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Download the current genai-prices data, which later runs use. Nothing else ever fetches prices
    #[command(after_help = "Example:\n  tollgate prices update")]
    Update {
        /// Where to get it, such as a mirror
        #[arg(long, value_name = "URL", default_value = FEED)]
        url: Uri,
    },
}

pub async fn execute(Command::Update { url }: Command, options: &Options, output: Output) -> Result<u8> {
    super::outside_run("change prices")?;
    let config = options.load()?;
    let target = Target::from_url(&url).map_err(|why| anyhow!("--url: {why}"))?;
    ensure!(target.tls, "prices are fetched only over https://");
    let upstream = Upstream::new(&config.upstream, Vec::new())?;
    let reply = upstream.call(&target, Request::get(url).body(Bytes::new())?, PATIENCE, MAX_BYTES).await?;
    ensure!(reply.status().is_success(), "{target} answered {}; the prices are unchanged", reply.status());
    let models = Prices::count_models(reply.body())
        .map_err(|why| anyhow!("the reply of {target} is {why}; the prices are unchanged"))?;

    // A run that starts meanwhile must not read half a file.
    let path = Options::fetched_prices()?;
    let draft = path.with_extension(format!("{}.tmp", std::process::id()));
    make_private_directory(&Options::state_directory()?)
        .and_then(|()| std::fs::write(&draft, reply.body()))
        .and_then(|()| std::fs::rename(&draft, &path))
        .with_context(|| format!("cannot write {}", path.display()))?;

    let is_used = config.spend.price_file.is_none();
    output.show(&json!({ "path": path, "models": models, "used": is_used }), |_| {
        let effect = if is_used {
            "New runs use them, and a gateway does once it is restarted."
        } else {
            "They are not used while the config sets `spend.price_file`."
        };
        format!("Saved the prices of {models} models in {}. {effect}", path.display())
    })
}
