//! Approvals that are remembered: for the rest of a run, or for every run of one owner in one project.
//!
//! A grant is stored under a rule's digest and the key of a kind of call, so it answers no other rule, and no longer
//! answers one that has been edited.

use serde::{Deserialize, Serialize};

use super::{Approval, Concern, Decision, decide};
use crate::audit::{Kind, Record};
use crate::base::clock::Timestamp;
use crate::base::crypto::{Hash, hash, new_id};
use crate::run;
use crate::store::sql::{Row, params};
use crate::store::{Result, Tx};

pub const MAX_PER_OWNER: i64 = 1000;
const COLUMNS: &str = "id, owner, project, covers, rules, approval, decision, created_at, used_at";

/// An approval for always.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    pub id: String,
    pub owner: String,
    pub project: String,
    /// As the question spelled it out. The text may come from the agent.
    pub covers: Vec<String>,
    pub rules: Vec<String>,
    pub approval: String,
    pub approver: String,
    pub created_at: Timestamp,
    pub used_at: Option<Timestamp>,
}

/// The grants that answer a call.
pub struct Granted {
    /// The approval behind one of them.
    pub approval: String,
    pub decision: Option<Decision>,
    /// The ids of those that are for always.
    pub lasting: Vec<String>,
}

/// Whose grants a run can use.
struct Holder {
    owner: String,
    project: String,
}

impl Holder {
    fn of(tx: &mut Tx<'_>, run: &str) -> Result<Option<Self>> {
        let sql = "SELECT owner, project FROM runs WHERE id = ?1 AND project IS NOT NULL";
        tx.first(sql, params![run], |row| Ok(Self { owner: row.take()?, project: row.take()? }))
    }

    fn key(&self, concern: &Concern, cover: &str) -> Hash {
        hash([&*self.owner, &self.project, &concern.granted_rule(), cover].map(str::as_bytes))
    }
}

/// Some if every one of the concerns is covered.
pub fn find(tx: &mut Tx<'_>, run: &str, concerns: &[Concern]) -> Result<Option<Granted>> {
    let (mut last, mut lasting) = (None, Vec::new());
    for concern in concerns {
        // The first release granted a whole host or tool. Such a grant keeps what it promised until its run ends.
        if let Some(found) = for_run(tx, run, concern, &concern.subject)? {
            last = Some(found);
            continue;
        }
        if concern.covers.is_empty() {
            return Ok(None);
        }
        for cover in &concern.covers {
            last = match for_run(tx, run, concern, &cover.key)? {
                Some(found) => Some(found),
                None => {
                    let Some((id, found)) = for_project(tx, run, concern, &cover.key)? else {
                        return Ok(None);
                    };
                    lasting.push(id);
                    Some(found)
                }
            };
        }
    }
    lasting.sort_unstable();
    lasting.dedup();
    Ok(last.map(|(approval, decision)| Granted { approval, decision, lasting }))
}

/// An approval's id, and how it was decided.
type Source = (String, Option<Decision>);

fn for_run(tx: &mut Tx<'_>, run: &str, concern: &Concern, subject: &str) -> Result<Option<Source>> {
    let sql = "SELECT approval FROM grants WHERE run = ?1 AND rule = ?2 AND subject = ?3";
    let Some(id) = tx.value::<String>(sql, params![run, concern.granted_rule(), subject])? else {
        return Ok(None);
    };
    Ok(decide::find(tx, &id)?.map(|approval| (id, approval.decision)))
}

fn for_project(
    tx: &mut Tx<'_>,
    run: &str,
    concern: &Concern,
    cover: &str,
) -> Result<Option<(String, Source)>> {
    let Some(holder) = Holder::of(tx, run)? else { return Ok(None) };
    let sql = "SELECT id, approval, decision FROM project_grants
               WHERE id IN (SELECT id FROM project_grant_keys WHERE key = ?1) ORDER BY created_at, id LIMIT 1";
    tx.first(sql, params![holder.key(concern, cover)], |row| {
        Ok((row.take()?, (row.take()?, serde_json::from_str(&row.take::<String>()?)?)))
    })
}

impl Granted {
    /// A grant for always is used far from its approval's records, so each use gets one of its own.
    pub fn record_use(&self, tx: &mut Tx<'_>, run: &str) -> Result<()> {
        for id in &self.lasting {
            tx.execute(
                "UPDATE project_grants SET used_at = ?2 WHERE id = ?1",
                params![id, Timestamp::now()],
            )?;
            if let Some(grant) = show(tx, id)? {
                let runs = run::lineage(tx, run)?;
                tx.log(grant.record(Kind::GrantUsed, &grant.approver).entry(runs));
            }
        }
        Ok(())
    }
}

pub(super) fn add_for_run(tx: &mut Tx<'_>, approval: &Approval) -> Result<()> {
    for concern in &approval.question.concerns {
        for cover in &concern.covers {
            let sql = "INSERT INTO grants VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO NOTHING";
            tx.execute(sql, params![approval.run, concern.granted_rule(), cover.key, approval.id])?;
        }
    }
    Ok(())
}

/// Returns the grant's id, or why there is none.
pub(super) fn add_for_project(
    tx: &mut Tx<'_>,
    approval: &Approval,
    decision: &Decision,
) -> Result<std::result::Result<String, String>> {
    let Some(holder) = Holder::of(tx, &approval.run)? else {
        return Ok(Err("its run has no project".into()));
    };
    let Holder { owner, project } = &holder;
    if tx.value("SELECT COUNT(*) FROM project_grants WHERE owner = ?1", params![owner])?
        >= Some(MAX_PER_OWNER)
    {
        return Ok(Err(format!("{owner} has {MAX_PER_OWNER} grants; `tollgate grants revoke` removes one")));
    }
    let (id, question) = (new_id("grant"), &approval.question);
    let mut rules: Vec<_> = question.concerns.iter().map(|concern| &concern.rule).collect();
    rules.sort_unstable();
    rules.dedup();
    let (covers, rules) = (serde_json::to_string(&question.covers)?, serde_json::to_string(&rules)?);
    tx.execute(
        "INSERT INTO project_grants (id, owner, project, covers, rules, approval, decision, created_at)
         VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)",
        params![
            id,
            owner,
            project,
            covers,
            rules,
            approval.id,
            serde_json::to_string(decision)?,
            decision.at
        ],
    )?;
    for concern in &question.concerns {
        for cover in &concern.covers {
            let sql = "INSERT INTO project_grant_keys VALUES (?1, ?2) ON CONFLICT DO NOTHING";
            tx.execute(sql, params![holder.key(concern, &cover.key), id])?;
        }
    }
    if let Some(grant) = show(tx, &id)? {
        let runs = run::lineage(tx, &approval.run)?;
        let via = Some(decision.decider.via.clone());
        tx.log(Record { via, ..grant.record(Kind::GrantCreated, &grant.approver) }.entry(runs));
    }
    Ok(Ok(id))
}

/// The oldest first. With an `owner`, only theirs.
pub fn list(tx: &mut Tx<'_>, owner: Option<&str>) -> Result<Vec<Grant>> {
    let of_owner = if owner.is_some() { "owner = ?1" } else { "?1 = ''" };
    let sql = format!("SELECT {COLUMNS} FROM project_grants WHERE {of_owner} ORDER BY created_at, id");
    tx.all(&sql, params![owner.unwrap_or_default()], from_row)
}

pub fn show(tx: &mut Tx<'_>, id: &str) -> Result<Option<Grant>> {
    tx.first(&format!("SELECT {COLUMNS} FROM project_grants WHERE id = ?1"), params![id], from_row)
}

/// Returns the grant as it was.
pub fn revoke(tx: &mut Tx<'_>, id: &str, by: &str) -> Result<Option<Grant>> {
    let Some(grant) = show(tx, id)? else { return Ok(None) };
    tx.execute("DELETE FROM project_grant_keys WHERE id = ?1", params![id])?;
    tx.execute("DELETE FROM project_grants WHERE id = ?1", params![id])?;
    tx.log(grant.record(Kind::GrantRevoked, by).entry(Vec::new().into()));
    Ok(Some(grant))
}

fn from_row(row: &mut Row) -> Result<Grant> {
    Ok(Grant {
        id: row.take()?,
        owner: row.take()?,
        project: row.take()?,
        covers: serde_json::from_str(&row.take::<String>()?)?,
        rules: serde_json::from_str(&row.take::<String>()?)?,
        approval: row.take()?,
        approver: serde_json::from_str::<Decision>(&row.take::<String>()?)?.decider.by,
        created_at: row.take()?,
        used_at: row.take()?,
    })
}

impl Grant {
    fn record(&self, kind: Kind, by: &str) -> Record {
        Record {
            grant: Some(self.id.clone()),
            approval: Some(self.approval.clone()),
            approver: Some(by.to_owned()),
            action: Some(self.covers.join(" and ")),
            rule: self.rules.first().cloned(),
            message: Some(format!("for {} in {}", self.owner, self.project)),
            ..Record::new(kind)
        }
    }
}
