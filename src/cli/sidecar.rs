//! `tollgate serve --sidecar DIR`: one run, handed to the agent through a directory.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::run_directory::env_file;
use crate::config::secret::SecretSource;
use crate::config::{Config, DEFAULT_PROFILE, Options};
use crate::credential::stand_in;
use crate::lifecycle::sidecar;
use crate::proxy::state::ProxyState;
use crate::run::Run;
use crate::run::create::NewRun;
use crate::run::description::Description;
use crate::run::variables::{self, Variables};
use crate::store::Lock;
use crate::tls;
use crate::tls::TrustFiles;

const RETRY_EVERY: Duration = Duration::from_secs(1);

struct Sidecar {
    gate: Arc<ProxyState>,
    directory: PathBuf,
    name: String,
    renew: Option<Duration>,
}

/// Returns once the directory is written. `/readyz` then follows the run.
pub async fn start(gate: &Arc<ProxyState>, directory: &Path) -> Result<()> {
    let config = &gate.settings().config;
    let directory = prepare(directory, config)
        .with_context(|| format!("cannot use --sidecar {}", directory.display()))?;
    let (name, renew) = (config.sidecar.name.clone(), config.sidecar.renew.map(|span| span.0));
    let sidecar = Sidecar { gate: gate.clone(), directory, name, renew };
    let run = sidecar.resume().await?;
    gate.spawn_background(async move { tokio::join!(sidecar.follow(run), sidecar.follow_ca()).0 });
    Ok(())
}

fn prepare(directory: &Path, config: &Config) -> Result<PathBuf> {
    std::fs::create_dir_all(directory)?;
    let (real, state) = (directory.canonicalize()?, Options::state_directory()?);
    let keys = config.listener_tls().map(|(_, tls)| tls.key_file.as_path());
    for private in config.secrets().flat_map(SecretSource::files).chain(keys).chain([state.as_path()]) {
        ensure!(
            !private.canonicalize().is_ok_and(|private| private.starts_with(&real)),
            "the agent gets this directory, and {} is in it",
            private.display()
        );
    }
    Ok(std::path::absolute(directory)?)
}

impl Sidecar {
    /// So that an agent that starts during a rotation gets both certificates.
    async fn follow_ca(&self) {
        let mut published = String::new();
        loop {
            tokio::time::sleep(RETRY_EVERY).await;
            let last = std::mem::replace(&mut published, self.gate.authority.certificate());
            if last != published
                && let Err(error) = self.publish_ca()
            {
                tracing::error!("{error:#}");
            }
        }
    }

    async fn follow(&self, mut active: Option<Arc<Run>>) {
        while let Some(run) = active {
            run.ended().await;
            let mut has_failed = false;
            active = loop {
                match self.resume().await {
                    Ok(run) => break run,
                    Err(error) if !has_failed => tracing::error!("{error:#}; trying again"),
                    Err(_) => {}
                }
                has_failed = true;
                self.gate.has_no_run.store(true, Relaxed);
                tokio::time::sleep(RETRY_EVERY).await;
            };
        }
    }

    /// None once the last run has ended.
    async fn resume(&self) -> Result<Option<Arc<Run>>> {
        let (gate, settings) = (&self.gate, self.gate.settings());
        let profile = settings.config.profile(DEFAULT_PROFILE)?;
        let usual = NewRun::under(profile, self.name.clone(), None);
        let stand_ins = stand_in::for_profile(profile, &gate.keyring);
        let description = Description { labels: settings.config.sidecar.labels.clone(), command_line: None };
        let new = NewRun { ttl: self.renew.or(usual.ttl), stand_ins, description, ..usual };
        let (name, renews) = (self.name.clone(), self.renew.is_some());
        let stored = gate
            .store
            .write(Lock::named("sidecars"), move |tx| sidecar::resume(tx, &name, new, renews))
            .await??;
        // The registry's copy is the one that learns of the run's end.
        let run =
            gate.runs.identify(&stored.keys.token).await?.context("the sidecar's run is not served here")?;

        gate.has_no_run.store(stored.is_closed(), Relaxed);
        self.publish(variables::of_run(&run, profile, &gate.address))?;
        if stored.is_closed() {
            tracing::warn!(
                "the sidecar's run {} has ended, so it is not ready. Change `sidecar.name` and restart for a new \
                 run; `sidecar.renew` starts one at each deadline",
                run.id
            );
        } else {
            tracing::info!("the sidecar's run is {}, until {}", run.id, run.deadline());
        }
        Ok((!stored.is_closed()).then_some(run))
    }

    /// `env` comes last, so that whoever waits for it finds the rest.
    fn publish(&self, mut variables: Variables) -> Result<()> {
        variables.extend(self.publish_ca()?.variables());
        let (path, text) = (self.directory.join("env"), env_file(&variables)?);
        tls::replace(&path, &text).with_context(|| format!("cannot write {}", path.display()))
    }

    fn publish_ca(&self) -> Result<TrustFiles> {
        let issuers = tls::proxy_issuers(self.gate.address.tls, &self.gate.settings().config.upstream)?;
        tls::publish(&(self.gate.authority.certificate() + &issuers), &self.directory)
    }
}
