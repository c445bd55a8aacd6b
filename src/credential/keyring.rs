//! Reading real keys, and remembering each so that it can be scrubbed from whatever the agent sees.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};

use super::leak::KeyId;
use super::scrub::Scrubber;
use crate::config::credential::SecretSource;
use crate::config::environment::Environment;
use crate::config::source::read_text;

/// How soon a rotated file is noticed.
const REREAD_AFTER: Duration = Duration::from_secs(1);
const MAX_SECRET: usize = 16 << 10;
/// Replaced keys are still scrubbed, since they may still work. Past this many the oldest is forgotten.
const MAX_REMEMBERED: usize = 1024;

pub type Secret = Arc<SecretString>;

pub struct Keyring {
    env: Environment,
    files: Mutex<HashMap<PathBuf, (Instant, Secret)>>,
    known: Mutex<Vec<Secret>>,
    /// Keys, each with the name of a credential that it belongs to.
    owners: Mutex<VecDeque<(KeyId, String)>>,
    scrubber: ArcSwap<Scrubber>,
}

impl Keyring {
    pub fn new(env: Environment) -> Self {
        Self {
            env,
            files: Mutex::default(),
            known: Mutex::default(),
            owners: Mutex::default(),
            scrubber: ArcSwap::default(),
        }
    }

    /// Covers every key that has been read so far.
    pub fn scrubber(&self) -> Arc<Scrubber> {
        self.scrubber.load_full()
    }

    /// For a variable or a file. The broker has the other sources.
    pub fn read(&self, source: &SecretSource) -> Result<Secret> {
        match source {
            SecretSource::Env(names) => self.remember(self.env.first_of(names)?),
            SecretSource::File(path) => {
                if let Some((_, secret)) =
                    self.files.lock().get(path).filter(|(at, _)| at.elapsed() < REREAD_AFTER)
                {
                    return Ok(secret.clone());
                }
                let secret = read_text(path).and_then(|text| self.remember(text.trim()));
                let secret = secret.with_context(|| format!("cannot use {}", path.display()))?;
                self.files.lock().insert(path.clone(), (Instant::now(), secret.clone()));
                Ok(secret)
            }
            _ => bail!("it takes only `env` or `file`"),
        }
    }

    /// As [`Self::read`], for a text of several lines, which is not remembered.
    pub fn read_whole(&self, source: &SecretSource) -> Result<Secret> {
        let text = match source {
            SecretSource::Env(names) => self.env.first_of(names)?.to_owned(),
            SecretSource::File(path) => {
                read_text(path).with_context(|| format!("cannot use {}", path.display()))?
            }
            _ => bail!("it takes only `env` or `file`"),
        };
        Ok(Arc::new(text.into()))
    }

    pub fn knows(&self, value: &str) -> bool {
        self.known.lock().iter().any(|secret| secret.expose_secret() == value)
    }

    /// Notes whose key this is, so that a leak of it can be named and replaced by the right stand-in.
    pub fn attribute(&self, key: &Secret, credential: &str) {
        let (id, mut owners) = (KeyId::of(key.expose_secret()), self.owners.lock());
        owners.retain(|(other, name)| *other != id || name != credential);
        owners.push_front((id, credential.to_owned()));
        owners.truncate(MAX_REMEMBERED);
    }

    pub fn owners_of(&self, key: KeyId) -> Vec<String> {
        self.owners.lock().iter().filter(|(id, _)| *id == key).map(|(_, name)| name.clone()).collect()
    }

    /// Has a secret scrubbed from now on.
    pub fn remember(&self, value: &str) -> Result<Secret> {
        if value.is_empty() || value.len() > MAX_SECRET || value.contains(char::is_control) {
            bail!("a key must be one line of at most {} KiB, and not empty", MAX_SECRET >> 10);
        }
        let mut known = self.known.lock();
        if let Some(secret) = known.iter().rev().find(|secret| secret.expose_secret() == value) {
            return Ok(secret.clone());
        }
        let secret = Arc::new(SecretString::from(value));
        let mut all = known[known.len().saturating_sub(MAX_REMEMBERED - 1)..].to_vec();
        all.push(secret.clone());
        self.scrubber.store(Arc::new(Scrubber::new(all.iter().map(|secret| secret.expose_secret()))?));
        *known = all;
        Ok(secret)
    }
}
