//! The console's sign-in codes and browser sessions, and where each process serves its console.

use crate::base::clock::Timestamp;
use crate::base::crypto::Hash;
use crate::store::sql::{Row, columns, params};
use crate::store::{Lock, Result, Tx};

columns! {
    pub struct Console {
        pub process: String,
        pub url: String,
        pub realm: String,
        pub started_at: Timestamp,
    }
}

pub fn lock() -> Lock {
    Lock::named("sessions")
}

impl Tx<'_> {
    /// `holder` is JSON.
    pub fn add_pass(&mut self, hash: Hash, holder: &str, expires_at: Timestamp) -> Result<()> {
        self.defer("DELETE FROM passes WHERE expires_at <= ?1", params![Timestamp::now()])?;
        self.defer("INSERT INTO passes VALUES (?1, ?2, ?3)", params![hash, holder, expires_at])
    }

    pub fn holder_of_pass(&mut self, hash: Hash) -> Result<Option<String>> {
        self.value(
            "SELECT holder FROM passes WHERE hash = ?1 AND expires_at > ?2",
            params![hash, Timestamp::now()],
        )
    }

    /// Returns its holder.
    pub fn remove_pass(&mut self, hash: Hash) -> Result<Option<String>> {
        self.value("DELETE FROM passes WHERE hash = ?1 RETURNING holder", params![hash])
    }

    /// Removes those of somebody who signed in with OIDC, or gave this name as the operator. Returns how many.
    pub fn remove_passes_of(&mut self, name: &str) -> Result<usize> {
        let sql = "SELECT hash, holder FROM passes WHERE expires_at > ?1";
        let all: Vec<(Vec<u8>, String)> =
            self.all(sql, params![Timestamp::now()], |row| Ok((row.take()?, row.take()?)))?;
        let mut removed = 0;
        for (hash, holder) in all {
            let holder: serde_json::Value = serde_json::from_str(&holder)?;
            if holder["signed_in"]["person"]["name"] == name || holder["operator"] == name {
                self.defer("DELETE FROM passes WHERE hash = ?1", params![hash])?;
                removed += 1;
            }
        }
        Ok(removed)
    }

    /// Those of dead processes are removed.
    pub fn add_console(&mut self, console: &Console) -> Result<()> {
        let processes = self.all("SELECT process FROM consoles", &[], Row::take)?;
        for process in self.dead(processes)? {
            self.defer("DELETE FROM consoles WHERE process = ?1", params![process])?;
        }
        self.insert("consoles", console)
    }

    /// The newest whose process is alive, in this realm if there is one.
    pub fn best_console(&mut self, realm: &str) -> Result<Option<Console>> {
        let all: Vec<Console> =
            self.select("FROM consoles ORDER BY realm <> ?1, started_at DESC", params![realm])?;
        let dead = self.dead(all.iter().map(|console| console.process.clone()).collect())?;
        Ok(all.into_iter().find(|console| !dead.contains(&console.process)))
    }
}
