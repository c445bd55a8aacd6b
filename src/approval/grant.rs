//! Approvals that are remembered: for the rest of a run, or for every run of one owner in one project.
//!
//! A grant is stored under a rule's digest and the key of a kind of call, so it answers no other rule, and no longer
//! answers one that has been edited.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Answer, Approval, Concern, Decision, Scope};
use crate::audit::{Coverage, Kind, Record};
use crate::base::clock::Timestamp;
use crate::base::crypto::{Hash, hash, new_id};
use crate::run::{self, Run};
use crate::store::tables::grants::{self, GrantRow};
use crate::store::{Lock, Result, Store, Tx};

pub const MAX_PER_OWNER: i64 = 1000;

/// An approval for always.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Grant {
    pub id: String,
    pub owner: String,
    pub project: String,
    /// As the question spelled it out. The text may come from the agent.
    pub covers: Vec<String>,
    pub rules: Vec<String>,
    /// Of each of the rules, as it was written.
    #[serde(skip)]
    pub rule_digests: Vec<String>,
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
    lasting: BTreeSet<String>,
}

/// Whose grants a run can use.
struct Holder {
    owner: String,
    project: String,
}

impl Holder {
    fn of(tx: &mut Tx<'_>, run: &str) -> Result<Option<Self>> {
        Ok(tx.run(run)?.and_then(|run| Some(Self { owner: run.owner, project: run.project? })))
    }

    fn key(&self, concern: &Concern, cover: &str) -> Hash {
        hash([&*self.owner, &self.project, &concern.granted_rule(), cover].map(str::as_bytes))
    }
}

/// What grants say to a call's concerns.
#[derive(Default)]
pub struct Lookup {
    /// Those that no grant covers.
    pub open: Vec<Concern>,
    /// The grants that cover the others.
    pub granted: Option<Granted>,
}

impl Lookup {
    fn of(tx: &mut Tx<'_>, run: &str, concerns: &[Concern]) -> Result<Self> {
        let mut found = Self::default();
        for concern in concerns {
            match covering(tx, run, concern)? {
                Some(mut granted) => {
                    granted.lasting.extend(found.granted.into_iter().flat_map(|earlier| earlier.lasting));
                    found.granted = Some(granted);
                }
                None => found.open.push(concern.clone()),
            }
        }
        Ok(found)
    }

    fn if_complete(self) -> Option<Granted> {
        self.granted.filter(|_| self.open.is_empty())
    }
}

/// Some if every one of the concerns is covered.
pub fn find(tx: &mut Tx<'_>, run: &str, concerns: &[Concern]) -> Result<Option<Granted>> {
    Ok(Lookup::of(tx, run, concerns)?.if_complete())
}

/// Some if each kind of call in the concern is covered.
fn covering(tx: &mut Tx<'_>, run: &str, concern: &Concern) -> Result<Option<Granted>> {
    // The first release granted a whole host or tool. Such a grant keeps what it promised until its run ends.
    let (mut last, mut lasting) = (for_run(tx, run, concern, &concern.subject)?, BTreeSet::new());
    let covers = if last.is_some() { &[][..] } else { &concern.covers };
    for cover in covers {
        last = for_run(tx, run, concern, &cover.key)?;
        if last.is_none() {
            let Some((id, found)) = for_project(tx, run, concern, &cover.key)? else { return Ok(None) };
            lasting.insert(id);
            last = Some(found);
        }
    }
    Ok(last.map(|(approval, decision)| Granted { approval, decision, lasting }))
}

/// Some if nobody answered this approval itself: a grant closed it, and gave it a copy of its own decision.
pub(super) fn coverage_of(tx: &mut Tx<'_>, approval: &Approval) -> Result<Option<Coverage>> {
    let Some(Decision { answer: Answer::Approve { scope: Scope::Run | Scope::Always }, at, .. }) =
        &approval.decision
    else {
        return Ok(None);
    };
    let is_copied =
        |it: Granted| it.approval != approval.id && it.decision.is_some_and(|decision| decision.at == *at);
    Ok(find(tx, &approval.run, &approval.question.concerns)?
        .is_some_and(is_copied)
        .then_some(Coverage::Grant))
}

/// An approval's id, and how it was decided.
type Source = (String, Option<Decision>);

fn for_run(tx: &mut Tx<'_>, run: &str, concern: &Concern, subject: &str) -> Result<Option<Source>> {
    let Some((id, decision)) = tx.run_grant(run, &concern.granted_rule(), subject)? else { return Ok(None) };
    Ok(Some((id, decision.map(|text| serde_json::from_str(&text)).transpose()?)))
}

fn for_project(
    tx: &mut Tx<'_>,
    run: &str,
    concern: &Concern,
    cover: &str,
) -> Result<Option<(String, Source)>> {
    let Some(holder) = Holder::of(tx, run)? else { return Ok(None) };
    let Some(row) = tx.grant_with_key(holder.key(concern, cover))? else { return Ok(None) };
    Ok(Some((row.id, (row.approval, serde_json::from_str(&row.decision)?))))
}

/// As [`find`], for a call that then goes out under the grants.
pub(super) fn take(tx: &mut Tx<'_>, run: &str, concerns: &[Concern]) -> Result<Option<Granted>> {
    lock_out_revoking(tx, run)?;
    let granted = find(tx, run, concerns)?;
    granted.iter().try_for_each(|granted| record_use(tx, run, granted))?;
    Ok(granted)
}

/// Uses the grants that cover any of the concerns. Only one for always needs a write.
pub async fn take_any(store: &Store, run: &Run, concerns: Vec<Concern>) -> Result<Lookup> {
    let (id, wanted) = (run.id.clone(), concerns.clone());
    let found = store.read(move |tx| Lookup::of(tx, &id, &wanted)).await?;
    if found.granted.as_ref().is_none_or(|granted| granted.lasting.is_empty()) {
        return Ok(found);
    }
    let id = run.id.clone();
    let taking = store.write(run.lock(), move |tx| {
        lock_out_revoking(tx, &id)?;
        // It may have been revoked since the read.
        let found = Lookup::of(tx, &id, &concerns)?;
        found.granted.iter().try_for_each(|granted| record_use(tx, &id, granted))?;
        Ok(found)
    });
    taking.await
}

fn lock_out_revoking(tx: &mut Tx<'_>, run: &str) -> Result<()> {
    Holder::of(tx, run)?.map_or(Ok(()), |holder| tx.lock(&grants::lock(&holder.owner)))
}

/// A grant for always is used far from its approval's records, so each use gets one of its own.
fn record_use(tx: &mut Tx<'_>, run: &str, granted: &Granted) -> Result<()> {
    for id in &granted.lasting {
        tx.note_grant_used(id)?;
        if let Some(grant) = show(tx, id)? {
            let runs = run::lineage(tx, run)?;
            tx.log(grant.record(Kind::GrantUsed, &grant.approver).entry(runs));
        }
    }
    Ok(())
}

pub(super) fn add_for_run(tx: &mut Tx<'_>, approval: &Approval) -> Result<()> {
    for concern in &approval.question.concerns {
        for cover in &concern.covers {
            tx.add_run_grant(&approval.run, &concern.granted_rule(), &cover.key, &approval.id)?;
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
    tx.lock(&grants::lock(owner))?;
    if tx.count_grants(owner)? >= MAX_PER_OWNER {
        return Ok(Err(format!("{owner} has {MAX_PER_OWNER} grants; `tollgate grants revoke` removes one")));
    }
    let (id, question) = (new_id("grant"), &approval.question);
    let mut rules: Vec<_> =
        question.concerns.iter().map(|concern| (&concern.rule, &concern.rule_digest)).collect();
    rules.sort_unstable();
    rules.dedup();
    let row = GrantRow {
        id,
        owner: owner.clone(),
        project: project.clone(),
        covers: serde_json::to_string(&question.covers)?,
        rules: serde_json::to_string(&rules)?,
        approval: approval.id.clone(),
        decision: serde_json::to_string(decision)?,
        created_at: decision.at,
        used_at: None,
    };
    let mut keys = Vec::new();
    for concern in &question.concerns {
        keys.extend(concern.covers.iter().map(|cover| holder.key(concern, &cover.key)));
    }
    tx.add_grant(&row, &keys)?;
    let (grant, runs) = (from_row(row)?, run::lineage(tx, &approval.run)?);
    let via = Some(decision.decider.via.clone());
    tx.log(Record { via, ..grant.record(Kind::GrantCreated, &grant.approver) }.entry(runs));
    Ok(Ok(grant.id))
}

/// The oldest first. With an `owner`, only theirs.
pub fn list(tx: &mut Tx<'_>, owner: Option<&str>) -> Result<Vec<Grant>> {
    tx.grants(owner)?.into_iter().map(from_row).collect()
}

pub fn show(tx: &mut Tx<'_>, id: &str) -> Result<Option<Grant>> {
    tx.grant(id)?.map(from_row).transpose()
}

/// Returns the grant as it was.
pub async fn revoke(store: &Store, id: String, by: String) -> Result<Option<Grant>> {
    let revoking = store.write(Lock::Nothing, move |tx| {
        let Some(grant) = tx.grant(&id)? else { return Ok(None) };
        tx.lock(&grants::lock(&grant.owner))?;
        let Some(grant) = show(tx, &id)? else { return Ok(None) };
        tx.remove_grant(&id)?;
        tx.log(grant.record(Kind::GrantRevoked, &by).entry(Vec::new().into()));
        Ok(Some(grant))
    });
    revoking.await
}

fn from_row(row: GrantRow) -> Result<Grant> {
    let rules: Vec<(String, String)> = serde_json::from_str(&row.rules)?;
    let (rules, rule_digests) = rules.into_iter().unzip();
    Ok(Grant {
        id: row.id,
        owner: row.owner,
        project: row.project,
        covers: serde_json::from_str(&row.covers)?,
        rules,
        rule_digests,
        approval: row.approval,
        approver: serde_json::from_str::<Decision>(&row.decision)?.decider.by,
        created_at: row.created_at,
        used_at: row.used_at,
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
