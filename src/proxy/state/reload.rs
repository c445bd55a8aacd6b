//! Following the config file. A bad edit leaves the old policy in force.

use std::fs::File;
use std::future::pending;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::signal::unix::{SignalKind, signal};

use super::ProxyState;
use super::policy_record::Outline;
use crate::base::metrics::METRICS;
use crate::config::credential::SecretSource;
use crate::config::source::Source;
use crate::config::{Config, Options};

/// Reading the file, unlike watching it, also works where an editor or Kubernetes swaps a link.
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// The agent is isolated, and what it sees was settled when it started.
#[derive(Clone, Copy)]
pub struct Enclosed {
    /// Once another file has taken the config's name, the agent may have written it.
    pub config_is_in_reach: bool,
}

/// Reloads when the file's text changes, and under `serve` on SIGHUP. `loaded` is the text in force.
pub fn follow(
    state: &Arc<ProxyState>,
    mut options: Options,
    loaded: Source,
    enclosed: Option<Enclosed>,
) -> std::io::Result<()> {
    let only_in_place = enclosed.is_some_and(|enclosed| enclosed.config_is_in_reach);
    let mut hangups = (!options.for_run).then(|| signal(SignalKind::hangup())).transpose()?;
    // It is kept open, so that no other file can get its inode number.
    let original = options.path.as_ref().filter(|_| only_in_place).map(File::open).transpose()?;
    let mut outline = Outline::of(&loaded, &state.settings().config);
    if !options.for_run {
        outline.clone().record_for_gateway(&state.store, "start");
    }
    let follower = state.clone();
    state.spawn_background(async move {
        if options.for_run && options.path.is_none() {
            options.path = Some(first_config(enclosed).await);
        }
        // A pipe, as in `--config <(..)`, is empty the second time.
        if !options.path.as_ref().is_some_and(|path| path.is_file()) {
            return pending().await;
        }
        let read = || options.read().map_err(|error| format!("{error:#}"));
        let mut last = Ok(loaded);
        loop {
            let hangup = async { if let Some(signal) = &mut hangups { signal.recv().await } else { pending().await } };
            let was_told = tokio::time::timeout(LOOK_EVERY, hangup).await.is_ok();
            let now = read();
            if !was_told && now == last {
                continue;
            }
            // A file that is being written may be valid halfway, without its last deny rule.
            tokio::time::sleep(Duration::from_millis(50)).await;
            if read() != now {
                continue;
            }
            if original.as_ref().zip(options.path.as_ref()).is_some_and(|(file, path)| !is_at(file, path)) {
                return tracing::warn!(
                    "the config was replaced in a directory that the agent sees, so the agent may have written it. \
                     It is no longer followed; one in ~/.config/tollgate would be"
                );
            }
            let source = now.as_ref().map_err(|error| anyhow::anyhow!("{error}"));
            // `generate > config.toml` leaves it empty for a while. `serve` then denies everything, but `run`
            // would be left with its flags and presets, and none of the file's deny rules.
            let source = source.and_then(|source| {
                Some(source)
                    .filter(|source| !(options.for_run && source.text.is_empty()))
                    .context("the config is empty")
            });
            let applied = source.and_then(|source| {
                apply(&follower, Config::parse(source, &options)?, enclosed.is_some())?;
                Ok(Outline::of(source, &follower.settings().config))
            });
            METRICS.config_stale.set(applied.is_err().into());
            match applied {
                Ok(new) => {
                    if options.for_run {
                        new.record_for_run(&follower.store, &outline);
                    } else {
                        new.clone().record_for_gateway(&follower.store, "reload");
                    }
                    outline = new;
                    tracing::info!("policy reloaded");
                }
                Err(error) => tracing::error!("{error:#}; keeping the old policy"),
            }
            last = now;
        }
    });
    Ok(())
}

/// Waits for the usual config to be made. Never returns one that the agent could have written.
async fn first_config(enclosed: Option<Enclosed>) -> PathBuf {
    let Some(path) = Options::usual_file() else { return pending().await };
    while !path.is_file() {
        tokio::time::sleep(LOOK_EVERY).await;
    }
    // A link could lead into the project.
    let has_no_link = path.canonicalize().is_ok_and(|real| real == path);
    if has_no_link && enclosed.is_some_and(|enclosed| !enclosed.config_is_in_reach) {
        return path;
    }
    tracing::warn!(
        "{} is new, and the agent may be able to write it, so only a new run uses it",
        path.display()
    );
    pending().await
}

fn is_at(file: &File, path: &Path) -> bool {
    let identity = |found: std::fs::Metadata| (found.dev(), found.ino());
    file.metadata()
        .map(identity)
        .is_ok_and(|held| path.metadata().map(identity).is_ok_and(|named| named == held))
}

fn paths_of(source: &SecretSource) -> Vec<&Path> {
    [source.files(), source.programs()].concat()
}

fn apply(state: &ProxyState, new: Config, is_enclosed: bool) -> anyhow::Result<()> {
    let old = &state.settings().config;
    fn paths(config: &Config) -> Vec<&Path> {
        config.secrets().flat_map(paths_of).collect()
    }
    if let Some(added) = paths(&new).into_iter().find(|path| is_enclosed && !paths(old).contains(path)) {
        let credential = new.credentials().find(|credential| paths_of(&credential.secret).contains(&added));
        let secret = credential.map_or("a secret".into(), |it| format!("the credential {:?}", it.name));
        anyhow::bail!(
            "{} is not kept from the agent, so only a new run can use it for {secret}",
            added.display()
        );
    }
    if old.proxy != new.proxy || old.admin != new.admin || old.store != new.store {
        tracing::warn!("changes to [proxy], [admin] and [store] take effect at the next start");
    }
    if old.sidecar != new.sidecar {
        tracing::warn!("changes to [sidecar] take effect at the next start");
    }
    state.reconfigure(new)
}
