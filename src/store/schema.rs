//! Versioned migrations. A released one is never edited; a change is a new file.

use super::sql::{Database, params};
use super::{Result, StoreError};

const MIGRATIONS: &[&str] = &[include_str!("migrations/001.sql"), include_str!("migrations/002.sql")];

/// Runs inside a write transaction, so processes that start together take turns. True for a new store.
pub fn migrate(database: &mut dyn Database) -> Result<bool> {
    database.define("CREATE TABLE IF NOT EXISTS schema_versions (version BIGINT PRIMARY KEY)")?;
    let found = database.query("SELECT version FROM schema_versions", &[])?.len();
    let pending = MIGRATIONS.get(found..).ok_or_else(|| {
        let known = MIGRATIONS.len();
        StoreError::new(format!(
            "it has schema version {found}, and this Tollgate knows up to {known}; upgrade Tollgate"
        ))
    })?;
    for (migration, version) in pending.iter().zip(found as i64 + 1..) {
        database.define(migration)?;
        database.execute("INSERT INTO schema_versions VALUES (?1)", params![version])?;
    }
    Ok(found == 0)
}
