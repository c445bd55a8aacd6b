//! Approvals, what became of their calls, and the follow-ups that they cover.

use crate::base::clock::Timestamp;
use crate::base::crypto::Hash;
use crate::store::sql::{Param, Row, columns, params};
use crate::store::{Result, Tx};

columns! {
    /// The state and the JSON are as `approval/` writes them.
    pub struct ApprovalRow {
        pub id: String,
        pub run: String,
        pub state: String,
        pub question: String,
        pub copies: u32,
        pub delivered: bool,
        pub created_at: Timestamp,
        pub expires_at: Timestamp,
        pub votes: String,
        pub decision: Option<String>,
        pub delivery: Option<String>,
        pub run_ended_at: Option<Timestamp>,
    }
}

columns! {
    pub struct NewApproval {
        pub id: String,
        pub run: String,
        pub root: String,
        pub fingerprint: Vec<u8>,
        pub state: String,
        pub question: String,
        pub size: i64,
        pub copies: u32,
        pub created_at: Timestamp,
        pub expires_at: Timestamp,
        pub sealed_request: Vec<u8>,
    }
}

/// How many approvals, and the bytes of their requests.
#[derive(Clone, Copy, Default)]
pub struct Load {
    pub count: i64,
    pub bytes: i64,
}

impl Tx<'_> {
    /// The oldest first.
    fn approvals_where(&mut self, condition: &str, params: &[Param<'_>]) -> Result<Vec<ApprovalRow>> {
        let rest = format!(
            "FROM (SELECT id, run, state, question, copies, delivered, created_at, expires_at, votes, decision,
                       (SELECT delivery FROM deliveries WHERE approval = one.id) AS delivery,
                       (SELECT ended_at FROM runs WHERE runs.id = one.run) AS run_ended_at
                   FROM approvals AS one WHERE {condition}) AS found
             ORDER BY created_at, id"
        );
        self.select(&rest, params)
    }

    pub fn approval(&mut self, id: &str) -> Result<Option<ApprovalRow>> {
        Ok(self.approvals_where("id = ?1", params![id])?.pop())
    }

    pub fn pending_approvals(&mut self) -> Result<Vec<ApprovalRow>> {
        self.approvals_where("state = 'pending' AND expires_at > ?1", params![Timestamp::now()])
    }

    /// Those pending anywhere in this run's tree.
    pub fn pending_in_tree(&mut self, run: &str) -> Result<Vec<ApprovalRow>> {
        let condition =
            "state = 'pending' AND root = (SELECT root FROM runs WHERE id = ?1) AND expires_at > ?2";
        self.approvals_where(condition, params![run, Timestamp::now()])
    }

    /// Those that this run itself has pending, expired or not.
    pub fn undecided_of(&mut self, run: &str) -> Result<Vec<ApprovalRow>> {
        self.approvals_where("run = ?1 AND state = 'pending'", params![run])
    }

    /// The ids of those pending in any run that has this run's owner and project.
    pub fn pending_in_project_of(&mut self, run: &str) -> Result<Vec<String>> {
        let sql = "SELECT id FROM approvals WHERE state = 'pending' AND expires_at > ?2 AND run IN (
                       SELECT other.id FROM runs AS own JOIN runs AS other ON other.owner = own.owner
                       WHERE own.id = ?1 AND other.ended_at IS NULL AND other.project = own.project)";
        self.all(sql, params![run, Timestamp::now()], Row::take)
    }

    /// Those of a run, or of a root's family, whose outcome has not reached the agent and that were not asked again.
    pub fn uncollected_approvals(&mut self, run: &str) -> Result<Vec<ApprovalRow>> {
        let condition = "run IN (SELECT id FROM runs WHERE root = ?1 OR id = ?1) AND delivered = 0 AND NOT EXISTS (
            SELECT 1 FROM approvals WHERE run = one.run AND fingerprint = one.fingerprint AND created_at > one.created_at)";
        self.approvals_where(condition, params![run])
    }

    /// Those that a resend of this call can join.
    pub fn approvals_of_call(&mut self, run: &str, fingerprint: Hash) -> Result<Vec<ApprovalRow>> {
        let condition = "run = ?1 AND fingerprint = ?2 AND delivered = 0 AND expires_at > ?3";
        self.approvals_where(condition, params![run, fingerprint, Timestamp::now()])
    }

    /// Whether a person has said no to this very question in this run or its descendants.
    pub fn was_denied(&mut self, root: &str, fingerprint: Hash) -> Result<bool> {
        let sql = "SELECT 1 FROM approvals WHERE state = 'denied' AND root = ?1 AND fingerprint = ?2 LIMIT 1";
        self.exists(sql, params![root, fingerprint])
    }

    pub fn sealed_request(&mut self, id: &str) -> Result<Option<Vec<u8>>> {
        Ok(self.value("SELECT sealed_request FROM approvals WHERE id = ?1", params![id])?.flatten())
    }

    pub fn count_pending_approvals(&mut self) -> Result<i64> {
        Ok(self.value("SELECT COUNT(*) FROM approvals WHERE state = 'pending'", &[])?.unwrap_or(0))
    }

    /// What one family holds, and what all others do. The first is exact under the family's lock. Voided approvals
    /// count until they would have expired, or short-lived child runs could bypass the limit.
    pub fn approval_load(&mut self, root: &str) -> Result<[Load; 2]> {
        let sums = "SELECT COUNT(*) AS count, CAST(COALESCE(SUM(size), 0) AS BIGINT) AS bytes
                    FROM approvals WHERE expires_at > ?1";
        let sql = format!(
            "SELECT own.count, own.bytes, others.count, others.bytes
             FROM ({sums} AND state IN ('pending', 'void') AND root = ?2) AS own,
                  ({sums} AND state = 'pending' AND root <> ?2) AS others"
        );
        let load = |row: &mut Row| Result::Ok(Load { count: row.take()?, bytes: row.take()? });
        Ok(self
            .first(&sql, params![Timestamp::now(), root], |row| Ok([load(row)?, load(row)?]))?
            .unwrap_or_default())
    }

    pub fn add_approval(&mut self, approval: &NewApproval) -> Result<()> {
        self.insert("approvals", approval)
    }

    pub fn set_copies(&mut self, id: &str, copies: u32) -> Result<()> {
        self.defer("UPDATE approvals SET copies = ?2 WHERE id = ?1", params![id, copies])
    }

    pub fn set_votes(&mut self, id: &str, votes: &str) -> Result<()> {
        self.defer("UPDATE approvals SET votes = ?2 WHERE id = ?1", params![id, votes])
    }

    pub fn close_approval(
        &mut self,
        id: &str,
        state: &str,
        decision: Option<&str>,
        expires_at: Timestamp,
    ) -> Result<()> {
        let sql = "UPDATE approvals SET state = ?2, decision = ?3, expires_at = ?4 WHERE id = ?1";
        self.defer(sql, params![id, state, decision, expires_at])
    }

    /// Its outcome has reached the agent.
    pub fn set_collected(&mut self, id: &str) -> Result<()> {
        self.defer("UPDATE approvals SET delivered = 1 WHERE id = ?1", params![id])
    }

    pub fn set_delivery(&mut self, id: &str, delivery: &str) -> Result<()> {
        let sql = "INSERT INTO deliveries VALUES (?1, ?2) ON CONFLICT (approval) DO UPDATE SET delivery = ?2";
        self.defer(sql, params![id, delivery])
    }

    /// Drops the requests of approvals that expired before this time, and their notices, which no process was
    /// configured to send.
    pub fn forget_old_approvals(&mut self, before: Timestamp) -> Result<()> {
        let sql =
            "UPDATE approvals SET sealed_request = NULL WHERE sealed_request IS NOT NULL AND expires_at < ?1";
        self.defer(sql, params![before])?;
        let sql = "DELETE FROM notices WHERE due_at < ?1 AND (SELECT expires_at FROM approvals WHERE id = approval) < ?1";
        self.defer(sql, params![before])
    }

    pub fn add_follow_up(
        &mut self,
        run: &str,
        key: Hash,
        approval: &str,
        expires_at: Timestamp,
    ) -> Result<()> {
        self.defer(
            "DELETE FROM follow_ups WHERE run = ?1 AND expires_at <= ?2",
            params![run, Timestamp::now()],
        )?;
        let sql = "INSERT INTO follow_ups VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO NOTHING";
        self.defer(sql, params![run, key, approval, expires_at])
    }

    /// Uses one up, and returns the approval that covered it.
    pub fn take_follow_up(&mut self, run: &str, key: Hash) -> Result<Option<String>> {
        let sql = "DELETE FROM follow_ups WHERE run = ?1 AND key = ?2 AND approval = (
                       SELECT MIN(approval) FROM follow_ups WHERE run = ?1 AND key = ?2 AND expires_at > ?3)
                   RETURNING approval";
        self.value(sql, params![run, key, Timestamp::now()])
    }
}
