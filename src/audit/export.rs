//! Tracks how far the log has been delivered to a collector. A process takes a lease before it sends, so that records
//! go in order, and advances the cursor afterwards, so that none is lost.

use std::time::Duration;

use crate::base::clock::Timestamp;
use crate::store::sql::params;
use crate::store::{Result, Tx};

/// The number of the last record that was delivered, or that the collector refused for good.
pub fn delivered(tx: &mut Tx<'_>, destination: &str) -> Result<i64> {
    Ok(tx.value("SELECT seq FROM audit_exports WHERE destination = ?1", params![destination])?.unwrap_or(0))
}

pub fn backlog(tx: &mut Tx<'_>, destination: &str) -> Result<i64> {
    let (sql, delivered) =
        ("SELECT MAX(seq) - MIN(seq) + 1 FROM audit_log WHERE seq > ?1", delivered(tx, destination)?);
    Ok(tx.value(sql, params![delivered])?.flatten().unwrap_or(0))
}

pub fn is_due(tx: &mut Tx<'_>, destination: &str) -> Result<bool> {
    let sql = "SELECT 1 FROM audit_exports WHERE destination = ?1 AND due_at > ?2";
    let is_leased = tx.value::<i64>(sql, params![destination, Timestamp::now()])?.is_some();
    Ok(!is_leased && backlog(tx, destination)? > 0)
}

/// Returns the number after which to go on, if there is anything for this process to send.
pub fn claim(tx: &mut Tx<'_>, destination: &str, lease: Duration) -> Result<Option<i64>> {
    if !is_due(tx, destination)? {
        return Ok(None);
    }
    let after = delivered(tx, destination)?;
    advance(tx, destination, after, Timestamp::now().after(lease)).map(|()| Some(after))
}

/// Nothing more is sent until `due`. A process that has outlived its lease cannot move the cursor back.
pub fn advance(tx: &mut Tx<'_>, destination: &str, delivered: i64, due: Timestamp) -> Result<()> {
    let sql = "INSERT INTO audit_exports VALUES (?1, ?2, ?3)
               ON CONFLICT (destination) DO UPDATE SET seq = ?2, due_at = ?3 WHERE audit_exports.seq <= ?2";
    tx.execute(sql, params![destination, delivered, due]).map(drop)
}
