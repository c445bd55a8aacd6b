//! The queue of notices for Slack and the webhook.
//!
//! A row is committed with its approval. The same row serves first for the "asked" notice and then for the "ended"
//! notice, so the two stay in order. A Slack message is also rewritten at each stage between and after those. A
//! process takes a lease on a row before it sends.

use std::time::Duration;

use crate::base::clock::Timestamp;
use crate::store::sql::params;
use crate::store::{Lock, Result, Tx};

#[derive(Clone)]
pub struct Notice {
    pub approval: String,
    pub destination: String,
    /// Set once the first notice is sent: what the destination needs to refer back to it.
    pub receipt: Option<String>,
    /// Attempts so far, including the current one.
    pub attempts: u32,
    stage: String,
}

/// For any change but adding one.
pub fn lock() -> Lock {
    Lock::named("notices")
}

/// Changes with a vote, the decision, the delivery, and the end of the wait for one. `?2` is the time.
const STAGE: &str = "state || ' ' || LENGTH(votes)
    || (SELECT CASE WHEN COUNT(*) > 0 THEN ' delivered' ELSE '' END FROM deliveries WHERE deliveries.approval = approvals.id)
    || (SELECT CASE WHEN ended_at IS NULL AND expires_at > ?2 THEN '' ELSE ' over' END FROM runs WHERE runs.id = run)";

impl Tx<'_> {
    pub fn add_notice(&mut self, approval: &str, destination: &str) -> Result<()> {
        let sql = "INSERT INTO notices (approval, destination, due_at) VALUES (?1, ?2, ?3)";
        self.defer(sql, params![approval, destination, Timestamp::now()])
    }

    /// The notice that has been due the longest.
    pub fn due_notice(&mut self, destination: &str) -> Result<Option<Notice>> {
        let sql = format!(
            "SELECT approval, receipt, attempts + 1, {STAGE} FROM notices JOIN approvals ON approvals.id = approval
             WHERE destination = ?1 AND due_at <= ?2
               AND (receipt IS NULL OR (stage IS NULL AND state <> 'pending') OR stage <> {STAGE})
             ORDER BY due_at LIMIT 1"
        );
        self.first(&sql, params![destination, Timestamp::now()], |row| {
            let (approval, destination) = (row.take()?, destination.to_owned());
            Ok(Notice {
                approval,
                destination,
                receipt: row.take()?,
                attempts: row.take()?,
                stage: row.take()?,
            })
        })
    }

    /// No other process gets the notice until the lease is over.
    pub fn claim_notice(&mut self, destination: &str, lease: Duration) -> Result<Option<Notice>> {
        let notice = self.due_notice(destination)?;
        notice.iter().try_for_each(|notice| notice.postpone(self, lease))?;
        Ok(notice)
    }

    /// Whether this destination has been asked, and has not yet been told the outcome.
    pub fn has_open_notice(&mut self, approval: &str, destination: &str) -> Result<bool> {
        self.exists(
            "SELECT 1 FROM notices WHERE approval = ?1 AND destination = ?2",
            params![approval, destination],
        )
    }
}

impl Notice {
    pub fn postpone(&self, tx: &mut Tx<'_>, wait: Duration) -> Result<()> {
        self.update(tx, self.receipt.as_deref(), self.attempts, Timestamp::now().after(wait))
    }

    /// With a receipt, the row stays for the notice of the outcome. Without one, it is finished.
    pub fn complete(&self, tx: &mut Tx<'_>, receipt: Option<&str>) -> Result<()> {
        if receipt.is_some() {
            return self.update(tx, receipt, 0, Timestamp::now());
        }
        let sql = "DELETE FROM notices WHERE approval = ?1 AND destination = ?2";
        tx.defer(sql, params![self.approval, self.destination])
    }

    /// Makes it due again as soon as the approval has come further, and not only when it is decided.
    pub fn follow_stages(&self, tx: &mut Tx<'_>) -> Result<()> {
        let sql = "UPDATE notices SET stage = ?3 WHERE approval = ?1 AND destination = ?2";
        tx.defer(sql, params![self.approval, self.destination, self.stage])
    }

    fn update(&self, tx: &mut Tx<'_>, receipt: Option<&str>, attempts: u32, due: Timestamp) -> Result<()> {
        let sql = "UPDATE notices SET receipt = ?3, attempts = ?4, due_at = ?5 WHERE approval = ?1 AND destination = ?2";
        tx.defer(sql, params![self.approval, self.destination, receipt, attempts, due])
    }
}
