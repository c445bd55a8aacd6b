//! How far the log has been delivered to a collector. A process takes a lease before it sends, so that records go in
//! order, and advances the cursor afterwards, so that none is lost.

use std::time::Duration;

use crate::base::clock::Timestamp;
use crate::store::sql::params;
use crate::store::{Result, Tx};

impl Tx<'_> {
    /// The number of the last record that was delivered, or that the collector refused for good.
    pub fn exported(&mut self, destination: &str) -> Result<i64> {
        Ok(self
            .value("SELECT seq FROM audit_exports WHERE destination = ?1", params![destination])?
            .unwrap_or(0))
    }

    pub fn export_backlog(&mut self, destination: &str) -> Result<i64> {
        let (sql, delivered) =
            ("SELECT MAX(seq) - MIN(seq) + 1 FROM audit_log WHERE seq > ?1", self.exported(destination)?);
        Ok(self.value(sql, params![delivered])?.flatten().unwrap_or(0))
    }

    pub fn is_export_due(&mut self, destination: &str) -> Result<bool> {
        let sql = "SELECT 1 FROM audit_exports WHERE destination = ?1 AND due_at > ?2";
        let is_leased = self.exists(sql, params![destination, Timestamp::now()])?;
        Ok(!is_leased && self.export_backlog(destination)? > 0)
    }

    /// Returns the number after which to go on, if there is anything for this process to send.
    pub fn claim_export(&mut self, destination: &str, lease: Duration) -> Result<Option<i64>> {
        if !self.is_export_due(destination)? {
            return Ok(None);
        }
        let after = self.exported(destination)?;
        self.advance_export(destination, after, Timestamp::now().after(lease)).map(|()| Some(after))
    }

    /// Nothing more is sent until `due`. A process that has outlived its lease cannot move the cursor back.
    pub fn advance_export(&mut self, destination: &str, delivered: i64, due: Timestamp) -> Result<()> {
        let sql = "INSERT INTO audit_exports VALUES (?1, ?2, ?3)
                   ON CONFLICT (destination) DO UPDATE SET seq = ?2, due_at = ?3 WHERE audit_exports.seq <= ?2";
        self.defer(sql, params![destination, delivered, due])
    }
}
