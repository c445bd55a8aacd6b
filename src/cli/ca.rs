//! `tollgate ca`.

use std::time::Duration;

use anyhow::{Result, bail};

use super::output::Output;
use crate::base::text::{count, shorten};
use crate::config::values::Span;
use crate::control::Control;
use crate::tls::keys::{self, Rotation};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a new CA. Both are handed out at once, and the new one takes over after the overlap
    #[command(after_help = "Example:\n  tollgate ca rotate --overlap 12h")]
    Rotate {
        /// How long the old CA goes on signing
        #[arg(long, value_name = "DURATION", default_value = "24h")]
        overlap: Span,
    },
}

pub async fn execute(command: Option<Command>, control: &Control, output: Output) -> Result<u8> {
    match command {
        None => output.show(&control.ca().await?, |ca| ca.certificate.clone()),
        Some(Command::Rotate { overlap }) => output.show(&rotate(control, overlap.0).await?, describe),
    }
}

async fn rotate(control: &Control, overlap: Duration) -> Result<Rotation> {
    super::outside_run("rotate the CA")?;
    let Control::Local(store) = control else {
        bail!(
            "the CA is rotated in the store itself; run this with the gateway's config, and without TOLLGATE_URL"
        );
    };
    Ok(store.write(keys::lock(), move |tx| keys::rotate(tx, overlap, &super::user())).await?)
}

fn describe(Rotation { signs_from, runs_affected }: &Rotation) -> String {
    let mut text =
        format!("The new CA signs from {signs_from}. Until then `tollgate ca` and new runs have both.");
    if !runs_affected.is_empty() {
        text += &format!(
            "\n{} will outlast the old one, and then fail at TLS: {}. To avoid that, rotate again with a longer --overlap.",
            count(runs_affected.len() as u64, "run"),
            shorten(&runs_affected.join(", "), 200)
        );
    }
    text
}
