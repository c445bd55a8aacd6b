//! The store key, which seals what must be kept in the database yet stay secret.

use std::io::{ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, bail};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};

use super::{Result, StoreError, Tx};
use crate::base::crypto::{hash, random_bytes, random_text};
use crate::config::credential::SecretSource;
use crate::config::environment::Environment;

const SHORTEST: usize = 32;
/// In the state directory, unless the config names a key. The second is there during a rotation.
pub const KEY_FILE: &str = "store.key";
pub const NEXT_KEY_FILE: &str = "store.key.next";

pub struct StoreKey {
    key: LessSafeKey,
    /// During a rotation, values are opened with either key.
    next: Option<Box<Self>>,
    seals_with_next: AtomicBool,
    /// Tells keys apart, and gives none away.
    fingerprint: String,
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
        let fingerprint = hex::encode(&hash([b"tollgate store key fingerprint", secret])[..16]);
        let key = LessSafeKey::new(UnboundKey::from(key));
        Ok(Self { key, next: None, seals_with_next: false.into(), fingerprint, origin })
    }

    pub fn with_next(self, next: Option<Self>) -> Self {
        Self { next: next.map(Box::new), ..self }
    }

    /// The key of a state directory, made on first use.
    pub(super) fn of_directory(state: &Path) -> anyhow::Result<Self> {
        // This one first, since a rotation ends by renaming it.
        let next = Some(state.join(NEXT_KEY_FILE)).filter(|path| path.exists()).map(|path| Self::read(&path));
        Ok(Self::read_or_make(&state.join(KEY_FILE))?.with_next(next.transpose()?))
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
                "the store key in {} is not the one that this store was made with or rotated to. Put that key \
                 back, or name it with `store.key`. If it is lost, start a new store",
                self.origin
            );
        }
        Ok(())
    }

    /// `name` is bound in, so that one sealed value cannot be put in the place of another.
    pub fn seal(&self, name: &str, plain: &[u8]) -> Result<Vec<u8>> {
        if let Some(next) = self.next.as_ref().filter(|_| self.seals_with_next()) {
            return next.seal(name, plain);
        }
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

    pub fn open(&self, name: &str, sealed: Vec<u8>) -> Result<Vec<u8>> {
        self.opened_by_next(name, &sealed).map_or_else(|| self.open_with_first(name, sealed), Ok)
    }

    /// Opens the value whose key is the store's, and seals with that key from now on.
    pub(super) fn adopt(&self, name: &str, sealed: Vec<u8>) -> Result<Vec<u8>> {
        let by_next = self.opened_by_next(name, &sealed).inspect(|_| self.seal_with_next());
        by_next.map_or_else(|| self.open_with_first(name, sealed), Ok)
    }

    /// The value under the next key. None if it is so already, or opens with neither.
    pub(super) fn resealed(&self, name: &str, sealed: &[u8]) -> Result<Option<Vec<u8>>> {
        let next = self.next.as_ref().filter(|next| next.fingerprint != self.fingerprint);
        let plain = self.open_with_first(name, sealed.to_vec()).ok();
        next.zip(plain).map(|(next, plain)| next.seal(name, &plain)).transpose()
    }

    pub(super) fn seal_with_next(&self) {
        self.seals_with_next.store(true, SeqCst);
    }

    pub(super) fn seals_with_next(&self) -> bool {
        self.seals_with_next.load(SeqCst)
    }

    pub(super) fn first_fingerprint(&self) -> &str {
        &self.fingerprint
    }

    pub(super) fn sealing_fingerprint(&self) -> &str {
        self.next_fingerprint().filter(|_| self.seals_with_next()).unwrap_or(&self.fingerprint)
    }

    pub(super) fn next_fingerprint(&self) -> Option<&str> {
        self.next.as_ref().map(|next| next.fingerprint.as_str())
    }

    pub fn next_is_the_same(&self) -> bool {
        self.next_fingerprint() == Some(&self.fingerprint)
    }

    fn opened_by_next(&self, name: &str, sealed: &[u8]) -> Option<Vec<u8>> {
        self.next.as_ref()?.open_with_first(name, sealed.to_vec()).ok()
    }

    fn open_with_first(&self, name: &str, mut sealed: Vec<u8>) -> Result<Vec<u8>> {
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
    // What it is about to seal must not outlast it in a power cut.
    path.parent().into_iter().try_for_each(|directory| std::fs::File::open(directory)?.sync_all())?;
    linked.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}
