//! Reading real keys, and remembering each so that it can be scrubbed from whatever the agent sees.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use arc_swap::ArcSwap;
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};

use super::leak::{self, KeyId};
use super::scrub::Scrubber;
use crate::base::clock::Timestamp;
use crate::base::redact::{self, KnownKeys};
use crate::base::tasks;
use crate::config::credential::SecretSource;
use crate::config::environment::Environment;
use crate::config::source::read_text;

/// How soon a rotated file is noticed.
const REREAD_AFTER: Duration = Duration::from_secs(1);
const MAX_SECRET: usize = 16 << 10;
/// Replaced keys are still scrubbed, since they may still work. Past this many one is forgotten.
const MAX_REMEMBERED: usize = 1024;
/// How long an expired token is still scrubbed, since a server's clock may be behind.
const KEPT_AFTER_EXPIRY: Duration = Duration::from_secs(300);

pub type Secret = Arc<SecretString>;

/// A key, and the credential that it is for.
struct Owner {
    id: KeyId,
    credential: String,
    /// Spares each request a hash of its key.
    secret: Weak<SecretString>,
}

struct Known {
    secret: Secret,
    /// Only a minted token has one.
    expiry: Option<Timestamp>,
}

impl Known {
    /// Whether no cache or call is using the key.
    fn is_idle(&self) -> bool {
        Arc::strong_count(&self.secret) == 1
    }
}

pub struct Keyring {
    env: Environment,
    files: Mutex<HashMap<PathBuf, (Instant, Secret)>>,
    known: Mutex<Vec<Known>>,
    /// Held while a scrubber is built. That is slow, and calls with known keys must not wait for it.
    building: Mutex<()>,
    /// Keys, each with the name of a credential that it belongs to.
    owners: Mutex<VecDeque<Owner>>,
    scrubber: Arc<ArcSwap<Scrubber>>,
}

/// Only whole keys: a part of one, or a short one, may be an ordinary word in a record.
impl KnownKeys for ArcSwap<Scrubber> {
    fn overwrite(&self, text: &str) -> Option<String> {
        let clean = leak::replace(&self.load(), text.as_bytes(), |_| None)?;
        Some(String::from_utf8_lossy(&clean).into_owned())
    }
}

impl Keyring {
    pub fn new(env: Environment) -> Self {
        let scrubber = Arc::<ArcSwap<Scrubber>>::default();
        redact::register(&scrubber);
        Self {
            env,
            files: Mutex::default(),
            known: Mutex::default(),
            building: Mutex::default(),
            owners: Mutex::default(),
            scrubber,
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
        self.find(value).is_some()
    }

    fn find(&self, value: &str) -> Option<Secret> {
        let known = self.known.lock();
        known.iter().map(|known| &known.secret).rfind(|secret| secret.expose_secret() == value).cloned()
    }

    /// Lets a minted token be forgotten after it expires, since each remembered key makes the scrubber larger.
    pub fn expires(&self, token: &Secret, at: Timestamp) {
        if let Some(known) = self.known.lock().iter_mut().rfind(|known| Arc::ptr_eq(&known.secret, token)) {
            known.expiry = Some(at);
        }
    }

    /// Notes whose key this is, so that a leak of it can be named and replaced by the right stand-in.
    pub fn attribute(&self, key: &Secret, credential: &str) {
        let mut owners = self.owners.lock();
        let same = owners.iter().find(|owner| owner.secret.as_ptr() == Arc::as_ptr(key));
        let id = same.map_or_else(|| KeyId::of(key.expose_secret()), |owner| owner.id);
        let known = owners.iter().position(|owner| owner.id == id && owner.credential == credential);
        let new = || Owner { id, credential: credential.to_owned(), secret: Arc::downgrade(key) };
        let owner = known.and_then(|at| owners.remove(at)).unwrap_or_else(new);
        owners.push_front(owner);
        owners.truncate(MAX_REMEMBERED);
    }

    pub fn owners_of(&self, key: KeyId) -> Vec<String> {
        self.owners
            .lock()
            .iter()
            .filter(|owner| owner.id == key)
            .map(|owner| owner.credential.clone())
            .collect()
    }

    /// Registers a secret, which is scrubbed from now on.
    pub fn remember(&self, value: &str) -> Result<Secret> {
        self.find(value).map_or_else(|| Ok(self.remember_all(&[value])?.remove(0)), Ok)
    }

    /// As [`Self::remember`] for each value, but rebuilds the scrubber only once.
    pub fn remember_all(&self, values: &[&str]) -> Result<Vec<Secret>> {
        if values
            .iter()
            .any(|value| value.is_empty() || value.len() > MAX_SECRET || value.contains(char::is_control))
        {
            bail!("a key must be one line of at most {} KiB, and not empty", MAX_SECRET >> 10);
        }
        let found = || values.iter().map(|value| self.find(value)).collect::<Option<Vec<_>>>();
        let build = || {
            let _building = self.building.lock();
            found().map_or_else(|| self.add(values), Ok)
        };
        found().map_or_else(|| tasks::run_blocking(build), Ok)
    }

    fn add(&self, values: &[&str]) -> Result<Vec<Secret>> {
        let kept = prune(&mut self.known.lock());
        let all = kept.iter().map(|secret| secret.expose_secret()).chain(values.iter().copied());
        self.scrubber.store(Arc::new(Scrubber::new(all)?));
        let insert = |value: &str| {
            let secret = Arc::new(SecretString::from(value));
            self.known.lock().push(Known { secret: secret.clone(), expiry: None });
            secret
        };
        Ok(values.iter().map(|value| self.find(value).unwrap_or_else(|| insert(value))).collect())
    }
}

/// Makes room for one more, and returns the rest. A key in use stays, and minted ones go before configured ones.
fn prune(known: &mut Vec<Known>) -> Vec<Secret> {
    known.retain(|known| known.expiry.is_none_or(|expiry| !expiry.after(KEPT_AFTER_EXPIRY).has_passed()));
    for _ in MAX_REMEMBERED..=known.iter().filter(|known| known.is_idle()).count() {
        let minted = known.iter().position(|known| known.is_idle() && known.expiry.is_some());
        if let Some(oldest) = minted.or_else(|| known.iter().position(Known::is_idle)) {
            known.remove(oldest);
        }
    }
    known.iter().map(|known| known.secret.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_scrubbed_until_well_after_its_expiry() {
        let keyring = Keyring::new(Environment::default());
        keyring.expires(&keyring.remember("long-expired").unwrap(), Timestamp::default());
        keyring.expires(&keyring.remember("just-expired").unwrap(), Timestamp::now());
        keyring.remember("next-token").unwrap();
        assert_eq!(keyring.scrubber().scrub_text("long-expired just-expired"), "long-expired xxxxxxxxxxxx");
    }

    #[test]
    fn many_tokens_push_out_neither_a_configured_key_nor_one_in_use() {
        let key = |name: usize| Known {
            secret: Arc::new(name.to_string().into()),
            expiry: (name > 0).then(|| Timestamp::now().after(Duration::from_secs(3600))),
        };
        let mut known: Vec<_> = (0..=MAX_REMEMBERED).map(key).collect();
        let _in_use = known[1].secret.clone();
        let kept = prune(&mut known);
        assert_eq!(Vec::from_iter(kept[..3].iter().map(|secret| secret.expose_secret())), ["0", "1", "3"]);
    }
}
