//! Versioned migrations. A released one is never edited; a change is a new file.

use super::sql::{Database, Definition, params};
use super::{Result, StoreError};
use crate::base::crypto::hash;

const MIGRATIONS: &[Definition] = &[
    Definition {
        sqlite: include_str!("migrations/001.sql"),
        postgres: include_str!("migrations/postgres/001.sql"),
    },
    Definition {
        sqlite: include_str!("migrations/002.sql"),
        postgres: include_str!("migrations/postgres/002.sql"),
    },
];

const BOOKKEEPING: &str = "
    CREATE TABLE IF NOT EXISTS schema_versions (version BIGINT PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS schema_checksums (version BIGINT PRIMARY KEY, checksum TEXT NOT NULL)";

/// Runs inside a write transaction, so processes that start together take turns. True for a new store.
pub fn migrate(database: &mut dyn Database) -> Result<bool> {
    database.define(&Definition { sqlite: BOOKKEEPING, postgres: BOOKKEEPING })?;
    let (found, known) =
        (database.query("SELECT version FROM schema_versions", &[])?.len(), MIGRATIONS.len());
    if found > known {
        return Err(StoreError::new(format!(
            "it has schema version {found}, and this Tollgate knows up to {known}; upgrade Tollgate"
        )));
    }
    for (migration, version) in MIGRATIONS.iter().zip(1i64..) {
        if version > found as i64 {
            database.define(migration)?;
            database.execute("INSERT INTO schema_versions VALUES (?1)", params![version])?;
        }
        record_or_compare(database, version, &checksum(migration.sqlite))?;
    }
    Ok(found == 0)
}

/// Two builds can give one number to different migrations, and neither can use the other's tables.
fn record_or_compare(database: &mut dyn Database, version: i64, checksum: &str) -> Result<()> {
    let mut rows =
        database.query("SELECT checksum FROM schema_checksums WHERE version = ?1", params![version])?;
    match rows.first_mut().map(|row| row.take::<String>()).transpose()? {
        None => database
            .execute("INSERT INTO schema_checksums VALUES (?1, ?2)", params![version, checksum])
            .map(drop),
        Some(stored) if stored == checksum => Ok(()),
        Some(_) => Err(StoreError::new(format!(
            "its migration {version} has another checksum than this Tollgate's; use the build that migrated it, \
             or restore a backup from before that"
        ))),
    }
}

fn checksum(migration: &str) -> String {
    hex::encode(hash([migration.as_bytes()]))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A release adds its migrations here.
    const RELEASED: [&str; 1] = ["32e70036c5b11210693f6cbfc144999680e6b84b5204f5918065514c2610c67c"];

    #[test]
    fn released_migrations_are_unchanged() {
        let checksums: Vec<_> =
            MIGRATIONS.iter().take(RELEASED.len()).map(|migration| checksum(migration.sqlite)).collect();
        assert_eq!(checksums, RELEASED);
    }
}
