//! Named API tokens.

use crate::base::clock::Timestamp;
use crate::base::crypto::Hash;
use crate::base::money::Money;
use crate::store::sql::{Row, columns, params};
use crate::store::{Lock, Result, Tx};

columns! {
    pub struct TokenRow {
        pub id: String,
        pub hash: Vec<u8>,
        pub name: String,
        pub role: String,
        /// JSON.
        pub profiles: String,
        pub max_budget: Option<Money>,
        pub created_by: String,
        pub created_at: Timestamp,
        pub expires_at: Timestamp,
        pub is_revoked: bool,
    }
}

pub fn lock() -> Lock {
    Lock::named("tokens")
}

impl Tx<'_> {
    pub fn token(&mut self, id: &str) -> Result<Option<TokenRow>> {
        Ok(self.select("FROM tokens WHERE id = ?1", params![id])?.pop())
    }

    pub fn token_with_hash(&mut self, hash: Hash) -> Result<Option<TokenRow>> {
        Ok(self.select("FROM tokens WHERE hash = ?1", params![hash])?.pop())
    }

    /// The newest first.
    pub fn tokens(&mut self) -> Result<Vec<TokenRow>> {
        self.select("FROM tokens ORDER BY created_at DESC, id", &[])
    }

    /// The ids of a name's tokens that work.
    pub fn active_tokens(&mut self, name: &str) -> Result<Vec<String>> {
        let sql = "SELECT id FROM tokens WHERE name = ?1 AND is_revoked = 0 AND expires_at > ?2";
        self.all(sql, params![name, Timestamp::now()], Row::take)
    }

    pub fn add_token(&mut self, token: &TokenRow) -> Result<()> {
        self.insert("tokens", token)
    }

    /// Returns whether it was active.
    pub fn revoke_token(&mut self, id: &str) -> Result<bool> {
        let sql = "UPDATE tokens SET is_revoked = 1, expires_at = ?2 WHERE id = ?1 AND is_revoked = 0 AND expires_at > ?2";
        Ok(self.execute(sql, params![id, Timestamp::now()])? > 0)
    }

    pub fn forget_tokens(&mut self, ended_before: Timestamp) -> Result<()> {
        self.defer("DELETE FROM tokens WHERE expires_at < ?1", params![ended_before])
    }
}
