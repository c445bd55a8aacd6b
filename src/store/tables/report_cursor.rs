//! `report_cursor`: how far reports have followed the audit log.

use crate::store::sql::params;
use crate::store::{Result, Tx};

impl Tx<'_> {
    /// The number of the last record that reports include.
    pub fn report_cursor(&mut self) -> Result<i64> {
        Ok(self.value("SELECT seq FROM report_cursor", &[])?.unwrap_or(0))
    }

    /// False if it is no longer at `from`. The row stays locked until the commit, so one process moves it at a time.
    pub fn move_report_cursor(&mut self, from: i64, to: i64) -> Result<bool> {
        Ok(self.execute("UPDATE report_cursor SET seq = ?2 WHERE seq = ?1", params![from, to])? > 0)
    }
}
