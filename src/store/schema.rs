//! Versioned migrations. A released one is never edited; a change is a new file.

use super::sql::{Database, Definition, params};
use super::{Result, StoreError};
use crate::base::crypto::hash;

struct Migration {
    definition: Definition,
    /// Whether a Tollgate that knows only the migrations before it can go on using the store.
    is_additive: bool,
}

const MIGRATIONS: &[Migration] = &[
    Migration {
        definition: Definition {
            sqlite: include_str!("migrations/001.sql"),
            postgres: include_str!("migrations/postgres/001.sql"),
        },
        is_additive: false,
    },
    Migration {
        definition: Definition {
            sqlite: include_str!("migrations/002.sql"),
            postgres: concat!(
                include_str!("migrations/postgres/002.sql"),
                include_str!("migrations/postgres/002_transactions.sql"),
                include_str!("migrations/postgres/002_ledger.sql"),
            ),
        },
        is_additive: false,
    },
];
pub const VERSION: i64 = MIGRATIONS.len() as i64;

const BOOKKEEPING: &str = "
    CREATE TABLE IF NOT EXISTS schema_versions (version BIGINT PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS schema_checksums (version BIGINT PRIMARY KEY, checksum TEXT NOT NULL);
    CREATE TABLE IF NOT EXISTS schema_additive (version BIGINT PRIMARY KEY)";

/// Every write reads this table first, so this waits for those under way, and later ones see the new version.
pub const EXCLUDE_WRITERS: Definition = Definition { sqlite: "", postgres: "LOCK TABLE schema_versions" };

/// Runs inside a transaction in which processes that start together take turns. True for a new store.
pub fn migrate(database: &mut dyn Database) -> Result<bool> {
    database.define(&Definition { sqlite: BOOKKEEPING, postgres: BOOKKEEPING })?;
    let found = database.query("SELECT version FROM schema_versions", &[])?.len() as i64;
    if is_outdated(database)? {
        return Err(StoreError::new(format!(
            "it has schema version {found}, and this Tollgate knows up to {VERSION}; upgrade Tollgate"
        )));
    }
    for (Migration { definition, is_additive }, version) in MIGRATIONS.iter().zip(1i64..) {
        if version > found {
            database.define(&EXCLUDE_WRITERS)?;
            database.define(definition)?;
            database.execute("INSERT INTO schema_versions VALUES (?1)", params![version])?;
            if *is_additive {
                database.execute("INSERT INTO schema_additive VALUES (?1)", params![version])?;
            }
        }
        // SQLite's text identifies a migration in either database.
        record_or_compare(database, version, &checksum(definition.sqlite))?;
    }
    Ok(found == 0)
}

/// Whether the store has a migration that this Tollgate does not know, and that is not additive.
pub fn is_outdated(database: &mut dyn Database) -> Result<bool> {
    let sql = "SELECT 1 FROM schema_versions WHERE version > ?1
               AND NOT EXISTS (SELECT 1 FROM schema_additive WHERE version = schema_versions.version)";
    Ok(!database.query(sql, params![VERSION])?.is_empty())
}

pub fn outdated() -> StoreError {
    StoreError::new(format!(
        "a newer Tollgate has migrated it, and this one knows schema versions up to {VERSION}; upgrade Tollgate"
    ))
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

    /// A release adds its migrations here, for SQLite and for PostgreSQL.
    const RELEASED: [[&str; 2]; 2] = [
        [
            "32e70036c5b11210693f6cbfc144999680e6b84b5204f5918065514c2610c67c",
            "d183970683800ec4888e571981892a472bd464768829351617d813ae1007d30e",
        ],
        [
            "1b08fda42c25489dd33dbc0d13e0884c4f8ab583c20ed58dd4d57f402e2a9850",
            "9f709eba201697b64630ef04179a2fd3466552dfcedd9d24a3041136f95459e7",
        ],
    ];

    #[test]
    fn released_migrations_are_unchanged() {
        let released = MIGRATIONS.iter().take(RELEASED.len()).map(|migration| &migration.definition);
        let checksums: Vec<_> = released.map(|sql| [sql.sqlite, sql.postgres].map(checksum)).collect();
        assert_eq!(checksums, RELEASED);
    }
}
