//! Sealed secrets, and what is remembered about keys and tokens by their hashes.

use crate::base::clock::Timestamp;
use crate::base::crypto::Hash;
use crate::store::sql::params;
use crate::store::{Result, Tx};

const MAX_OBJECTS_WITH_KEYS: i64 = 10_000;

impl Tx<'_> {
    /// A secret of the deployment, made by whichever process needs it first. Its name is its lock.
    pub fn secret(&mut self, name: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        if let Some(sealed) = self.sealed_secret(name)? {
            return self.key.open(name, sealed);
        }
        let secret = make()?;
        let sealed = self.key.seal(name, &secret)?;
        self.defer("INSERT INTO secrets VALUES (?1, ?2)", params![name, sealed]).map(|()| secret)
    }

    pub(in crate::store) fn sealed_secret(&mut self, name: &str) -> Result<Option<Vec<u8>>> {
        self.value("SELECT sealed FROM secrets WHERE name = ?1", params![name])
    }

    pub fn replace_secret(&mut self, name: &str, secret: &[u8]) -> Result<()> {
        let sealed = self.key.seal(name, secret)?;
        self.defer("UPDATE secrets SET sealed = ?2 WHERE name = ?1", params![name, sealed])
    }

    /// A chain of refresh tokens, opened, and until when a process is using it.
    pub fn refresh_chain(&mut self, id: &str) -> Result<Option<(Vec<u8>, Timestamp)>> {
        let (sql, key) = ("SELECT sealed, busy_until FROM refresh_tokens WHERE id = ?1", self.key);
        self.first(sql, params![id], |row| Ok((key.open(id, row.take()?)?, row.take()?)))
    }

    pub fn set_refresh_chain(&mut self, id: &str, chain: &[u8], busy_until: Timestamp) -> Result<()> {
        let sealed = self.key.seal(id, chain)?;
        let sql = "INSERT INTO refresh_tokens VALUES (?1, ?2, ?3)
                   ON CONFLICT (id) DO UPDATE SET sealed = ?2, busy_until = ?3";
        self.defer(sql, params![id, sealed, busy_until])
    }

    pub fn is_issued_token(&mut self, id: &str) -> Result<bool> {
        self.exists("SELECT 1 FROM issued_tokens WHERE id = ?1", params![id])
    }

    /// A run keeps its newest, up to `most`.
    pub fn add_issued_tokens(&mut self, run: &str, ids: &[String], most: i64) -> Result<()> {
        for id in ids {
            let sql =
                "INSERT INTO issued_tokens VALUES (?1, ?2, ?3) ON CONFLICT (id) DO UPDATE SET issued_at = ?3";
            self.defer(sql, params![id, run, Timestamp::now()])?;
        }
        let sql = "DELETE FROM issued_tokens WHERE run = ?1
                   AND id NOT IN (SELECT id FROM issued_tokens WHERE run = ?1 ORDER BY issued_at DESC LIMIT ?2)";
        self.defer(sql, params![run, most])
    }

    /// A compressed object in which a real key was found. It is stored, since a client resumes a download that broke
    /// off, and may do so in another run or through another replica.
    pub fn add_object_with_key(&mut self, object: &Hash) -> Result<()> {
        let sql =
            "INSERT INTO objects_with_keys VALUES (?1, ?2) ON CONFLICT (id) DO UPDATE SET found_at = ?2";
        self.defer(sql, params![hex::encode(object), Timestamp::now()])?;
        let sql = "DELETE FROM objects_with_keys
                   WHERE id NOT IN (SELECT id FROM objects_with_keys ORDER BY found_at DESC LIMIT ?1)";
        self.defer(sql, params![MAX_OBJECTS_WITH_KEYS])
    }

    pub fn is_object_with_key(&mut self, object: &Hash) -> Result<bool> {
        self.exists("SELECT 1 FROM objects_with_keys WHERE id = ?1", params![hex::encode(object)])
    }
}
