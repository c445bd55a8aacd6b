//! Sign-in codes and browser sessions. The store keeps only their hashes, so it cannot give one away.

use std::time::Duration;

use super::caller::Holder;
use crate::base::clock::Timestamp;
use crate::base::crypto::{Hash, hash};
use crate::store::tables::sessions;
use crate::store::{Result, Store};

pub const CODE_LIFE: Duration = Duration::from_secs(10 * 60);
pub const SESSION_LIFE: Duration = Duration::from_secs(12 * 3600);

/// A sign-in code or a session. Each is valid in one `realm` only: one `run` process, or the replicas of `serve`. This
/// matters because, once a run has ended, anybody may listen on its port and receive what a browser still holds.
pub struct BrowserCredential {
    hash: Hash,
    life: Duration,
}

impl BrowserCredential {
    pub fn code(realm: &str, code: &str) -> Self {
        Self { hash: hash(["code", realm, code].map(str::as_bytes)), life: CODE_LIFE }
    }

    /// A browser sends `cookie` to every port of the host, where an agent may listen. Only the console's own
    /// origin can read `key`. With `token` in the hash, replacing the admin token ends every session.
    pub fn session(realm: &str, token: &str, cookie: &str, key: &str) -> Self {
        Self { hash: hash(["session", realm, token, cookie, key].map(str::as_bytes)), life: SESSION_LIFE }
    }

    pub async fn grant(self, store: &Store, holder: &Holder) -> Result<()> {
        let (holder, expires_at) = (serde_json::to_string(holder)?, Timestamp::now().after(self.life));
        store.write(sessions::lock(), move |tx| tx.add_pass(self.hash, &holder, expires_at)).await
    }

    /// Its holder, if it is valid.
    pub async fn holder(&self, store: &Store) -> Result<Option<Holder>> {
        let hash = self.hash;
        parsed(store.read(move |tx| tx.holder_of_pass(hash)).await?)
    }

    /// As [`Self::holder`], and deletes it, so that it works only once.
    pub async fn consume(self, store: &Store) -> Result<Option<Holder>> {
        // Read first, so that a wrong guess causes no write.
        if self.holder(store).await?.is_none() {
            return Ok(None);
        }
        parsed(store.write(sessions::lock(), move |tx| tx.remove_pass(self.hash)).await?)
    }
}

fn parsed(holder: Option<String>) -> Result<Option<Holder>> {
    Ok(holder.map(|json| serde_json::from_str(&json)).transpose()?)
}
