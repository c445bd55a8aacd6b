//! The held call's side of an approval: filing or joining one, and waiting for the decision.

use std::sync::Arc;
use std::time::Duration;

use super::{Answer, Approval, Concern, QUEUE_CHANGED, Question, State, decide};
use crate::audit::Kind;
use crate::base::clock::{Timestamp, roughly};
use crate::base::crypto::{Hash, new_id};
use crate::base::refusal::{Reason, Refusal};
use crate::run::Run;
use crate::store::sql::params;
use crate::store::{self, Store, Tx};

const MAX_PENDING_IN_ALL: i64 = 5000;
const MAX_PENDING_BYTES_PER_RUN: i64 = 256 << 20;
const MAX_PENDING_BYTES_IN_ALL: i64 = 2 << 30;
/// A client that resent has probably abandoned its earlier copies, even if they are still connected. Those wait this
/// long after a decision, so that the newest copy is the one that is sent.
const HEAD_START: Duration = Duration::from_millis(300);

const FOLLOW_UP_WITHIN: Duration = Duration::from_secs(600);

pub struct Ask {
    pub run: Arc<Run>,
    pub fingerprint: Hash,
    pub question: Question,
    /// A [`super::HeldRequest`] as JSON. A large one takes long to write out, and other writers must not wait for that.
    pub request: Vec<u8>,
    pub expire: Duration,
    pub max_pending: u32,
    /// Whether anybody could answer.
    pub attended: bool,
    /// The destinations to tell.
    pub notify: Vec<String>,
}

/// Proof that a person agreed to this call. It is committed, and no other copy of the call can get it.
#[derive(Debug)]
pub struct Release {
    approval: String,
    approver: String,
}

impl Release {
    fn of(approval: &Approval) -> Self {
        let approver = approval.decision.as_ref().map(|decision| decision.decider.by.clone());
        Self { approval: approval.id.clone(), approver: approver.unwrap_or_default() }
    }

    pub fn approval(&self) -> &str {
        &self.approval
    }

    pub fn approver(&self) -> &str {
        &self.approver
    }
}

type Outcome = Result<Release, Refusal>;

pub enum HoldState {
    Decided(Outcome),
    Waiting(Ticket),
}

/// One copy of a call, waiting. Dropping it leaves the approval pending.
pub struct Ticket {
    pub id: String,
    copy: u32,
    run: Arc<Run>,
}

/// A standing grant that covers every concern, if there is one.
pub fn granted(tx: &mut Tx<'_>, run: &str, concerns: &[Concern]) -> store::Result<Option<Release>> {
    let mut last: Option<String> = None;
    for concern in concerns {
        let sql = "SELECT approval FROM grants WHERE run = ?1 AND rule = ?2 AND subject = ?3";
        last = tx.value(sql, params![run, concern.granted_rule(), concern.subject])?;
        if last.is_none() {
            return Ok(None);
        }
    }
    Ok(last.map_or(Ok(None), |id| decide::find(tx, &id))?.as_ref().map(Release::of))
}

/// Lets an approval that has just been used also cover the one call that completes the same action.
pub fn cover_follow_up(tx: &mut Tx<'_>, run: &str, key: Hash, approval: &str) -> store::Result<()> {
    let now = Timestamp::now();
    tx.execute("DELETE FROM follow_ups WHERE expires_at <= ?1", params![now])?;
    let sql = "INSERT INTO follow_ups VALUES (?1, ?2, ?3, ?4) ON CONFLICT DO NOTHING";
    tx.execute(sql, params![run, key, approval, now.after(FOLLOW_UP_WITHIN)]).map(drop)
}

/// Uses up a follow-up that an earlier approval covers. `suffices` is given the reasons that the approver saw.
pub fn take_follow_up(
    tx: &mut Tx<'_>,
    run: &Run,
    keys: &[Hash],
    suffices: impl Fn(&[Concern]) -> bool,
) -> store::Result<Option<Release>> {
    for key in keys {
        let sql = "SELECT approval FROM follow_ups WHERE run = ?1 AND key = ?2 AND expires_at > ?3";
        let Some(id) = tx.value::<String>(sql, params![run.id, *key, Timestamp::now()])? else { continue };
        tx.execute(
            "DELETE FROM follow_ups WHERE run = ?1 AND key = ?2 AND approval = ?3",
            params![run.id, *key, id],
        )?;
        let approval = decide::find(tx, &id)?.filter(|approval| suffices(&approval.question.concerns));
        let Some(approval) = approval else { continue };
        tx.log(decide::record(&approval, Kind::ApprovalUsed).entry(run.lineage.clone()));
        return Ok(Some(Release::of(&approval)));
    }
    Ok(None)
}

/// Joins the approval that this call already has, or files a new one.
pub fn enter(tx: &mut Tx<'_>, ask: &Ask) -> store::Result<HoldState> {
    let run = &ask.run;
    if !crate::run::is_active(tx, &run.id)? {
        return Ok(HoldState::Decided(Err(run.ended_refusal())));
    }
    let sql =
        "SELECT id FROM approvals WHERE run = ?1 AND fingerprint = ?2 AND delivered = 0 AND expires_at > ?3";
    let id: Option<String> = tx.value(sql, params![run.id, ask.fingerprint, Timestamp::now()])?;
    let Some(approval) = id.map_or(Ok(None), |id| decide::find(tx, &id))? else { return file(tx, ask) };
    let copy = approval.copies.saturating_add(1);
    tx.execute("UPDATE approvals SET copies = ?2 WHERE id = ?1", params![approval.id, copy])?;
    let waiting = HoldState::Waiting(Ticket { id: approval.id.clone(), copy, run: run.clone() });
    Ok(collect(tx, run, approval)?.map_or(waiting, HoldState::Decided))
}

fn file(tx: &mut Tx<'_>, ask: &Ask) -> store::Result<HoldState> {
    let (id, now, run) = (new_id("apr"), Timestamp::now(), &ask.run);
    if !ask.attended {
        let message = format!(
            "This needs a person's approval, and there is nobody to ask. {}",
            ask.question.notes.join(" ")
        );
        return Ok(HoldState::Decided(Err(Reason::ApprovalDenied.because(message))));
    }
    let request = &ask.request;
    if let Some(refusal) = over_limit(tx, ask, request.len() as i64)? {
        return Ok(HoldState::Decided(Err(refusal)));
    }
    let (sealed, question) = (tx.key.seal(&id, request)?, serde_json::to_string(&ask.question)?);
    tx.execute(
        "INSERT INTO approvals (id, run, root, fingerprint, state, question, sealed_request, size, copies, created_at, expires_at)
         VALUES (?1, ?2, ?3, ?4, 'pending', ?5, ?6, ?7, 1, ?8, ?9)",
        params![id, run.id, run.root(), ask.fingerprint, question, sealed, (request.len() as i64), now, now.after(ask.expire)],
    )?;
    if let Some(approval) = decide::find(tx, &id)? {
        tx.log(decide::record(&approval, Kind::ApprovalAsked).entry(run.lineage.clone()));
    }
    ask.notify.iter().try_for_each(|destination| super::outbox::add(tx, &id, destination))?;
    tx.signal(QUEUE_CHANGED)?;
    Ok(HoldState::Waiting(Ticket { id, copy: 1, run: run.clone() }))
}

fn over_limit(tx: &mut Tx<'_>, ask: &Ask, size: i64) -> store::Result<Option<Refusal>> {
    let mut count = |which: &str| {
        let sql = format!(
            "SELECT COUNT(*), CAST(COALESCE(SUM(size), 0) AS BIGINT) FROM approvals WHERE expires_at > ?1 AND {which}"
        );
        tx.first(&sql, params![Timestamp::now(), ask.run.root()], |row| {
            Ok((row.take::<i64>()?, row.take::<i64>()?))
        })
        .map(Option::unwrap_or_default)
    };
    // Voided approvals count until they would have expired. Otherwise short-lived child runs could bypass the limit.
    let (own, own_bytes) = count("state IN ('pending', 'void') AND root = ?2")?;
    let (others, other_bytes) = count("state = 'pending' AND root <> ?2")?;
    let (all, all_bytes) = (own + others, own_bytes + other_bytes);
    let full = |what: String| {
        Reason::LimitReached.because(format!("{what} Wait for a decision, then send this again."))
    };
    Ok(if own >= ask.max_pending.into() {
        let refusal =
            full(format!("This run and its children already have {own} calls that nobody has decided."));
        Some(refusal.remedy("To allow more, raise `approvals.max_pending`."))
    } else if own_bytes + size > MAX_PENDING_BYTES_PER_RUN {
        Some(full(format!(
            "This run's calls that wait for approval may hold {} MiB.",
            MAX_PENDING_BYTES_PER_RUN >> 20
        )))
    } else if all >= MAX_PENDING_IN_ALL || all_bytes + size > MAX_PENDING_BYTES_IN_ALL {
        Some(full("The queue of calls that wait for approval is full.".into()))
    } else {
        None
    })
}

/// Takes the outcome, if there is one. Only the first copy of an approved call is released.
fn collect(tx: &mut Tx<'_>, run: &Run, mut approval: Approval) -> store::Result<Option<Outcome>> {
    let id = approval.id.clone();
    if approval.state == State::Pending && !decide::close_if_granted(tx, &mut approval)? {
        return Ok(None);
    }
    tx.execute("UPDATE approvals SET delivered = 1 WHERE id = ?1", params![id])?;
    Ok(Some(match (approval.state, &approval.decision) {
        // A top-up releases no call by itself: each that waited goes back to the ledger.
        (State::Approved, _) if approval.question.top_up.is_some() => Ok(Release::of(&approval)),
        (State::Approved, _) if approval.delivered => Err(Reason::Superseded.because(format!(
            "The approval {id} released one call, and an identical copy of this one was sent in its place. Do not send it again."
        ))),
        (State::Approved, _) => {
            tx.log(decide::record(&approval, Kind::ApprovalUsed).entry(run.lineage.clone()));
            Ok(Release::of(&approval))
        }
        (State::Denied, Some(decision)) => {
            let reason = match &decision.answer {
                Answer::Deny { reason: Some(reason) } => format!(" Their reason: {reason}"),
                _ => " Do not try it another way.".into(),
            };
            Err(Reason::ApprovalDenied.because(format!("A person denied this call ({id}).{reason}")))
        }
        (State::Void, _) => Err(run.ended_refusal()),
        _ => {
            let waited = roughly(approval.expires_at.since(approval.created_at));
            let message = format!("Nobody approved this call ({id}) within {waited}, so it was not sent. Sending it again asks anew.");
            Err(Reason::ApprovalExpired.because(message).remedy("To wait longer, raise `approvals.expire`."))
        }
    }))
}

impl Ticket {
    /// After `patience` the caller is told to call again, and the approval stays pending.
    pub async fn wait(self, store: &Store, patience: Option<Duration>) -> Outcome {
        // A monotonic timer, like the client's own timeout.
        let mut giving_up = std::pin::pin!(tokio::time::sleep(patience.unwrap_or(Duration::MAX)));
        let mut decided = store.subscribe(&self.id);
        loop {
            let (id, run) = (self.id.clone(), self.run.clone());
            let looked = store.read(move |tx| {
                let approval = decide::find(tx, &id)?
                    .ok_or_else(|| store::StoreError::new("an approval has vanished"))?;
                let is_ready = approval.state != State::Pending
                    || granted(tx, &run.id, &approval.question.concerns)?.is_some();
                Ok((approval, is_ready))
            });
            let (approval, is_ready) = looked.await?;
            if is_ready {
                if approval.copies != self.copy {
                    tokio::time::sleep(HEAD_START).await;
                }
                let (id, run) = (self.id.clone(), self.run.clone());
                let collected = store
                    .write(move |tx| decide::find(tx, &id)?.map_or(Ok(None), |now| collect(tx, &run, now)));
                if let Some(outcome) = collected.await? {
                    return outcome;
                }
            }
            tokio::select! {
                () = decided.changed() => {}
                () = approval.expires_at.reached() => {}
                () = &mut giving_up => {
                    return Err(Reason::ApprovalPending.because(format!(
                        "This call has not been sent: it is waiting for a person's approval ({}). Call again with exactly the same arguments to go on waiting.",
                        self.id
                    )));
                }
                () = self.run.ended() => return Err(self.run.ended_refusal()),
            }
        }
    }
}
