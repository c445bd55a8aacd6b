//! Sharing a login file with the program that it belongs to.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::config::source::read_text;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A lock of this age was left by a process that died.
const STALE: Duration = Duration::from_secs(60);

pub fn read(path: &Path) -> Result<Value> {
    let read = || serde_json::from_str(&read_text(path)?).ok().context("it is not JSON");
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Retries, since the program that owns the file may be halfway through writing it.
pub async fn read_with_retries(path: &Path) -> Result<Value> {
    for _ in 0..5 {
        if let Ok(login) = read(path) {
            return Ok(login);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    read(path)
}

pub fn open_for_writing(path: &Path) -> Result<File> {
    File::options().write(true).open(path).with_context(|| format!("cannot write {}", path.display()))
}

/// In place: a new file under the old name would lift the mount that hides it from an isolated agent.
/// Spaces cover what is left of a longer text, so that one write takes it from valid to valid.
pub fn overwrite(path: &Path, login: &Value) -> Result<()> {
    let (mut file, mut text) = (open_for_writing(path)?, serde_json::to_vec_pretty(login)?);
    text.resize(text.len().max(file.metadata()?.len().try_into()?), b' ');
    file.write_all(&text)
        .and_then(|()| file.sync_all())
        .with_context(|| format!("cannot write {}", path.display()))
}

/// A lock directory, which exists while a process refreshes the token.
pub struct Lock(PathBuf);

impl Lock {
    pub async fn take(path: PathBuf) -> Result<Self> {
        let started = Instant::now();
        while started.elapsed() < STALE + Duration::from_secs(5) {
            match std::fs::create_dir(&path) {
                Ok(()) => return Ok(Self(path)),
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                Err(error) => bail!("cannot make {}: {error}", path.display()),
            }
            let age = path.metadata().and_then(|lock| lock.modified()).ok().and_then(|at| at.elapsed().ok());
            if age.is_some_and(|age| age > STALE) {
                std::fs::remove_dir(&path).ok();
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        bail!("another process holds {}", path.display())
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        std::fs::remove_dir(&self.0).ok();
    }
}
