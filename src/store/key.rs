//! The store key, which seals what must be kept in the database yet stay secret.

use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, bail};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};

use super::{Result, StoreError, Tx};
use crate::base::crypto::{random_bytes, random_text};
use crate::config::credential::SecretSource;
use crate::config::environment::Environment;

const SHORTEST: usize = 32;

pub struct StoreKey {
    key: LessSafeKey,
    /// Where it came from, for a person.
    origin: String,
}

impl StoreKey {
    fn new(secret: &[u8], origin: String) -> anyhow::Result<Self> {
        let secret = secret.trim_ascii_end();
        if secret.len() < SHORTEST {
            bail!("the store key in {origin} has {} bytes and needs at least {SHORTEST}", secret.len());
        }
        let material = Salt::new(HKDF_SHA256, b"tollgate store key").extract(secret);
        let key = material.expand(&[b"seal 1"], &AES_256_GCM).context("cannot derive the sealing key")?;
        Ok(Self { key: LessSafeKey::new(UnboundKey::from(key)), origin })
    }

    pub fn from_source(source: &SecretSource, env: &Environment) -> anyhow::Result<Self> {
        match source {
            SecretSource::File(path) => Self::read(path),
            SecretSource::Env(names) => {
                Self::new(env.first_of(names)?.as_bytes(), format!("${}", names.join(" or $")))
            }
            _ => bail!("it takes only `env` or `file`"),
        }
    }

    fn read(path: &Path) -> anyhow::Result<Self> {
        let secret = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        Self::new(&secret, path.display().to_string())
    }

    /// Reads the key file, making it on first use.
    pub fn read_or_make(path: &Path) -> anyhow::Result<Self> {
        if !path.exists() {
            make(path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Self::read(path)
    }

    /// Fails if the store holds secrets that were sealed under another key.
    pub(super) fn check(&self, tx: &mut Tx<'_>) -> anyhow::Result<()> {
        let sql = "SELECT name, sealed FROM secrets";
        let all: Vec<(String, Vec<u8>)> = tx.all(sql, &[], |row| Ok((row.take()?, row.take()?)))?;
        if !all.is_empty() && all.into_iter().all(|(name, sealed)| self.open(&name, sealed).is_err()) {
            bail!(
                "the store key in {} is not the one that this store was made with. Put that key back, or name it \
                 with `store.key`. If it is lost, start a new store",
                self.origin
            );
        }
        Ok(())
    }

    /// `name` is bound in, so that one sealed value cannot be put in the place of another.
    pub fn seal(&self, name: &str, plain: &[u8]) -> Result<Vec<u8>> {
        let (nonce, mut sealed) = (random_bytes::<NONCE_LEN>(), Vec::new());
        sealed.reserve_exact(plain.len() + self.key.algorithm().tag_len() + NONCE_LEN);
        sealed.extend_from_slice(plain);
        let done = self.key.seal_in_place_append_tag(
            Nonce::assume_unique_for_key(nonce),
            Aad::from(name),
            &mut sealed,
        );
        done.map_err(|_| StoreError::new(format!("cannot seal {name}")))?;
        sealed.extend(nonce);
        Ok(sealed)
    }

    pub fn open(&self, name: &str, mut sealed: Vec<u8>) -> Result<Vec<u8>> {
        let opened = sealed.split_last_chunk_mut::<NONCE_LEN>().and_then(|(text, nonce)| {
            self.key
                .open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(name), text)
                .ok()
                .map(|plain| plain.len())
        });
        let wrong = || {
            StoreError::new(format!(
                "the store key does not open {name}; it is not the key that the store was made with"
            ))
        };
        sealed.truncate(opened.ok_or_else(wrong)?);
        Ok(sealed)
    }
}

/// Links a finished file into place, so that processes that start together all end up with the same key.
fn make(path: &Path) -> std::io::Result<()> {
    let draft = path.with_extension(random_text(8));
    let mut file = std::fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(&draft)?;
    let linked = writeln!(file, "{}", random_text(64))
        .and_then(|()| file.sync_all())
        .and_then(|()| std::fs::hard_link(&draft, path));
    std::fs::remove_file(&draft)?;
    linked.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}
