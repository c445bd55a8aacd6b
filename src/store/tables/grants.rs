//! Approvals that are remembered, for a run or for a project.

use crate::base::clock::Timestamp;
use crate::base::crypto::Hash;
use crate::store::sql::{columns, params};
use crate::store::{Lock, Result, Tx};

columns! {
    /// An approval for always. `covers`, `rules` (names with digests) and `decision` are JSON.
    pub struct GrantRow {
        pub id: String,
        pub owner: String,
        pub project: String,
        pub covers: String,
        pub rules: String,
        pub approval: String,
        pub decision: String,
        pub created_at: Timestamp,
        pub used_at: Option<Timestamp>,
    }
}

/// The lock of an owner's grants for always, which all their runs share.
pub fn lock(owner: &str) -> Lock {
    Lock::Named(format!("grants of {owner}"))
}

impl Tx<'_> {
    /// The approval behind a grant for the run, and its decision.
    pub fn run_grant(
        &mut self,
        run: &str,
        rule: &str,
        subject: &str,
    ) -> Result<Option<(String, Option<String>)>> {
        let sql = "SELECT id, decision FROM grants JOIN approvals ON id = approval
                   WHERE grants.run = ?1 AND rule = ?2 AND subject = ?3";
        self.first(sql, params![run, rule, subject], |row| Ok((row.take()?, row.take()?)))
    }

    pub fn add_run_grant(&mut self, run: &str, rule: &str, subject: &str, approval: &str) -> Result<()> {
        let sql = "INSERT INTO grants VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO NOTHING";
        self.defer(sql, params![run, rule, subject, approval])
    }

    pub fn grant(&mut self, id: &str) -> Result<Option<GrantRow>> {
        Ok(self.select("FROM project_grants WHERE id = ?1", params![id])?.pop())
    }

    /// The oldest that has this key.
    pub fn grant_with_key(&mut self, key: Hash) -> Result<Option<GrantRow>> {
        let rest = "FROM project_grants WHERE id IN (SELECT id FROM project_grant_keys WHERE key = ?1)
                    ORDER BY created_at, id LIMIT 1";
        Ok(self.select(rest, params![key])?.pop())
    }

    /// The oldest first. With an `owner`, only theirs.
    pub fn grants(&mut self, owner: Option<&str>) -> Result<Vec<GrantRow>> {
        match owner {
            Some(owner) => {
                self.select("FROM project_grants WHERE owner = ?1 ORDER BY created_at, id", params![owner])
            }
            None => self.select("FROM project_grants ORDER BY created_at, id", &[]),
        }
    }

    pub fn count_grants(&mut self, owner: &str) -> Result<i64> {
        Ok(self.value("SELECT COUNT(*) FROM project_grants WHERE owner = ?1", params![owner])?.unwrap_or(0))
    }

    pub fn add_grant(&mut self, grant: &GrantRow, keys: &[Hash]) -> Result<()> {
        self.insert("project_grants", grant)?;
        let sql = "INSERT INTO project_grant_keys VALUES (?1, ?2) ON CONFLICT DO NOTHING";
        keys.iter().try_for_each(|key| self.defer(sql, params![*key, grant.id]))
    }

    pub fn note_grant_used(&mut self, id: &str) -> Result<()> {
        self.defer("UPDATE project_grants SET used_at = ?2 WHERE id = ?1", params![id, Timestamp::now()])
    }

    pub fn remove_grant(&mut self, id: &str) -> Result<()> {
        self.defer("DELETE FROM project_grant_keys WHERE id = ?1", params![id])?;
        self.defer("DELETE FROM project_grants WHERE id = ?1", params![id])
    }
}
