//! Following the config file. A bad edit leaves the old policy in force.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use super::gate::Gate;
use crate::config::source::Source;
use crate::config::{Config, Options};

/// Reading the file, unlike watching it, also works where an editor or Kubernetes swaps a link.
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// Reloads when the file's text changes and on SIGHUP. `loaded` is the text in force.
pub fn follow(gate: &Arc<Gate>, options: Options, loaded: Source) -> std::io::Result<()> {
    let (mut hangups, follower) = (signal(SignalKind::hangup())?, gate.clone());
    gate.spawn_background(async move {
        // A pipe, as in `--config <(..)`, is empty the second time.
        if !options.path.as_ref().is_some_and(|path| path.is_file()) {
            return std::future::pending().await;
        }
        let read = || options.read().map_err(|error| format!("{error:#}"));
        let mut last = Ok(loaded);
        loop {
            let was_told = tokio::time::timeout(LOOK_EVERY, hangups.recv()).await.is_ok();
            let now = read();
            if !was_told && now == last {
                continue;
            }
            // A file that is being written may be valid halfway, without its last deny rule.
            tokio::time::sleep(Duration::from_millis(50)).await;
            if read() != now {
                continue;
            }
            let source = now.as_ref().map_err(|error| anyhow::anyhow!("{error}"));
            // `generate > config.toml` leaves it empty for a while. `serve` then denies everything, but `run`
            // would be left with its flags and presets, and none of the file's deny rules.
            let source = source.and_then(|source| {
                Some(source)
                    .filter(|source| !(options.for_run && source.text.is_empty()))
                    .context("the config is empty")
            });
            match source.and_then(|source| apply(&follower, Config::parse(source, &options)?)) {
                Ok(()) => tracing::info!("policy reloaded"),
                Err(error) => tracing::error!("{error:#}; keeping the old policy"),
            }
            last = now;
        }
    });
    Ok(())
}

fn apply(gate: &Gate, new: Config) -> anyhow::Result<()> {
    let old = &gate.settings().config;
    if old.proxy != new.proxy || old.admin != new.admin || old.store != new.store {
        tracing::warn!("changes to [proxy], [admin] and [store] take effect at the next start");
    }
    gate.reconfigure(new)
}
