//! The held call's side of an approval: filing or joining one, and waiting for the decision.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::grant::{self, Granted};
use super::{Answer, Approval, Concern, Decider, Decision, QUEUE_CHANGED, Question, Scope, State, decide};
use crate::audit::{Coverage, Kind, name_of};
use crate::base::clock::{Timestamp, roughly};
use crate::base::crypto::{Hash, new_id};
use crate::base::refusal::{Reason, Refusal};
use crate::run::Run;
use crate::store::tables::approvals::NewApproval;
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
    /// What the call was waiting on when a reload sent it round again.
    pub resumes: Option<Ticket>,
}

/// Proof that a person agreed to this call. It is committed, and no other copy of the call can get it.
#[derive(Debug)]
pub struct Release {
    approval: String,
    approver: String,
    coverage: Option<Coverage>,
}

impl Release {
    fn of(approval: &Approval) -> Self {
        let approver = approval.decision.as_ref().map(|decision| decision.decider.by.clone());
        Self { approval: approval.id.clone(), approver: approver.unwrap_or_default(), coverage: None }
    }

    pub fn under(Granted { approval, decision, .. }: Granted) -> Self {
        let approver = decision.map(|decision| decision.decider.by).unwrap_or_default();
        Self { approval, approver, coverage: Some(Coverage::Grant) }
    }

    /// None if the approval was given for this very call.
    pub fn coverage(&self) -> Option<Coverage> {
        self.coverage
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
#[derive(Clone)]
pub struct Ticket {
    pub id: String,
    copy: u32,
    run: Arc<Run>,
    fingerprint: Hash,
    since: Instant,
    /// Cancels its token when the last clone is dropped.
    presence: Arc<DropGuard>,
}

/// A pending approval, for the task that withdraws it if the policy changes after its client has gone.
pub struct Filed {
    id: String,
    run: Arc<Run>,
    left: CancellationToken,
}

impl Ask {
    fn ticket(&self, id: String, copy: u32) -> Ticket {
        let presence = CancellationToken::new().drop_guard().into();
        Ticket {
            id,
            copy,
            run: self.run.clone(),
            fingerprint: self.fingerprint,
            since: Instant::now(),
            presence,
        }
    }
}

/// Lets an approval that has just been used also cover the one call that completes the same action.
pub fn cover_follow_up(tx: &mut Tx<'_>, run: &str, key: Hash, approval: &str) -> store::Result<()> {
    tx.add_follow_up(run, key, approval, Timestamp::now().after(FOLLOW_UP_WITHIN))
}

/// Uses up a follow-up that an earlier approval covers. `suffices` is given the reasons that the approver saw.
pub fn take_follow_up(
    tx: &mut Tx<'_>,
    run: &Run,
    keys: &[Hash],
    suffices: impl Fn(&[Concern]) -> bool,
) -> store::Result<Option<Release>> {
    for key in keys {
        let Some(id) = tx.take_follow_up(&run.id, *key)? else { continue };
        let approval = decide::find(tx, &id)?.filter(|approval| suffices(&approval.question.concerns));
        let Some(approval) = approval else { continue };
        tx.log(decide::record(&approval, Kind::ApprovalUsed).entry(run.lineage.clone()));
        return Ok(Some(Release { coverage: Some(Coverage::EarlierStep), ..Release::of(&approval) }));
    }
    Ok(None)
}

/// Joins the approval that this call already has, or files a new one.
pub fn enter(tx: &mut Tx<'_>, ask: &Ask) -> store::Result<HoldState> {
    let run = &ask.run;
    if !crate::run::is_active(tx, &run.id)? {
        return Ok(HoldState::Decided(Err(run.ended_refusal())));
    }
    if let Some(ticket) = &ask.resumes
        && let Some(mut approval) = decide::find(tx, &ticket.id)?.filter(|it| it.state != State::Void)
    {
        if ticket.fingerprint == ask.fingerprint && approval.question.has_rules_of(&ask.question) {
            return Ok(
                collect(tx, run, approval)?.map_or(HoldState::Waiting(ticket.clone()), HoldState::Decided)
            );
        }
        if approval.state == State::Pending {
            close_by_reload(tx, &mut approval, State::Void, Answer::Deny { reason: None })?;
        }
    }
    // An approval answers its rules as they were written when it was asked.
    let earlier = decide::from_rows(tx.approvals_of_call(&run.id, ask.fingerprint)?)?;
    if let Some(approval) = earlier.into_iter().find(|it| it.question.has_rules_of(&ask.question)) {
        let (id, copy) = (approval.id.clone(), approval.copies.saturating_add(1));
        tx.set_copies(&id, copy)?;
        return Ok(
            collect(tx, run, approval)?.map_or(HoldState::Waiting(ask.ticket(id, copy)), HoldState::Decided)
        );
    }
    file(tx, ask)
}

/// Ends a question that the policy no longer asks. Nothing is left for a resend to collect.
fn close_by_reload(
    tx: &mut Tx<'_>,
    approval: &mut Approval,
    state: State,
    answer: Answer,
) -> store::Result<()> {
    let decider = Decider { by: "the policy".into(), via: "reload".into() };
    approval.decision = Some(Decision { answer, decider, at: Timestamp::now() });
    if state == State::Void {
        // Until it expires, it would count against the limit on pending calls.
        approval.expires_at = Timestamp::now();
    }
    tx.set_collected(&approval.id)?;
    decide::close(tx, approval, state, Some("the policy was reloaded".into()))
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
    let row = NewApproval {
        id: id.clone(),
        run: run.id.clone(),
        root: run.root().to_owned(),
        fingerprint: ask.fingerprint.to_vec(),
        state: name_of(&State::Pending),
        question: serde_json::to_string(&ask.question)?,
        size: request.len() as i64,
        copies: 1,
        created_at: now,
        expires_at: now.after(ask.expire),
        sealed_request: tx.key.seal(&id, request)?,
    };
    tx.add_approval(&row)?;
    if let Some(approval) = decide::find(tx, &id)? {
        tx.log(decide::record(&approval, Kind::ApprovalAsked).entry(run.lineage.clone()));
    }
    ask.notify.iter().try_for_each(|destination| tx.add_notice(&id, destination))?;
    tx.signal(QUEUE_CHANGED)?;
    Ok(HoldState::Waiting(ask.ticket(id, 1)))
}

fn over_limit(tx: &mut Tx<'_>, ask: &Ask, size: i64) -> store::Result<Option<Refusal>> {
    // Other runs may file at the same moment, so the limits on all can be passed by a call for each of those.
    let [own, others] = tx.approval_load(ask.run.root())?;
    let (own, own_bytes, all, all_bytes) =
        (own.count, own.bytes, own.count + others.count, own.bytes + others.bytes);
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
    tx.set_collected(&id)?;
    Ok(Some(match (approval.state, &approval.decision) {
        // A top-up releases no call by itself: each that waited goes back to the ledger.
        (State::Approved, _) if approval.question.top_up.is_some() => Ok(Release::of(&approval)),
        (State::Approved, _) if approval.delivered => Err(Reason::Superseded.because(format!(
            "The approval {id} released one call, and an identical copy of this one was sent in its place. Do not send it again."
        ))),
        (State::Approved, _) => {
            tx.log(decide::record(&approval, Kind::ApprovalUsed).entry(run.lineage.clone()));
            Ok(Release { coverage: grant::coverage_of(tx, &approval)?, ..Release::of(&approval) })
        }
        (State::Denied, Some(Decision { answer: Answer::Deny { reason: Some(why) }, decider, .. }))
            if decider.via == "reload" => Err(Reason::PolicyDenied.because(why.clone())),
        (State::Denied, Some(decision)) => {
            let reason = match &decision.answer {
                Answer::Deny { reason: Some(reason) } => format!(" Their reason: {reason}"),
                _ => " Do not try it another way.".into(),
            };
            Err(Reason::ApprovalDenied.because(format!("A person denied this call ({id}).{reason}")))
        }
        (State::Void, Some(_)) => Err(Reason::ApprovalPending.because("The policy changed while this call was held, and it has not been sent. Send it again.")),
        (State::Void, None) => Err(run.ended_refusal()),
        _ => {
            let waited = roughly(approval.expires_at.since(approval.created_at));
            let message = format!("Nobody approved this call ({id}) within {waited}, so it was not sent. Sending it again asks anew.");
            Err(Reason::ApprovalExpired.because(message).remedy("To wait longer, raise `approvals.expire`."))
        }
    }))
}

impl Filed {
    pub async fn left(&self) {
        self.left.cancelled().await;
    }

    /// Makes the question void once it is `outdated`, unless it ends first. A resend is then judged like any call.
    pub async fn withdraw_when(self, store: &Store, outdated: impl Future<Output = ()>) -> store::Result<()> {
        // Not to its id: a subscriber to that counts as a client that still waits.
        let (mut outdated, mut changed) = (std::pin::pin!(outdated), store.subscribe(QUEUE_CHANGED));
        loop {
            let id = self.id.clone();
            let found = store.read(move |tx| decide::find(tx, &id)).await?;
            let Some(approval) = found.filter(|it| it.state == State::Pending) else { return Ok(()) };
            tokio::select! {
                () = &mut outdated => break,
                () = changed.changed() => {}
                () = approval.expires_at.reached() => {}
                () = self.run.ended() => return Ok(()),
            }
        }
        // A later copy may still be waiting. It ends the question itself, and with a better answer.
        tokio::time::sleep(3 * HEAD_START).await;
        let id = self.id;
        let closing = store.write(self.run.lock(), move |tx| match decide::find(tx, &id)? {
            Some(mut approval) if approval.state == State::Pending => {
                close_by_reload(tx, &mut approval, State::Void, Answer::Deny { reason: None })
            }
            _ => Ok(()),
        });
        closing.await
    }
}

impl Ticket {
    /// None unless this copy filed the question.
    pub fn as_filer(&self) -> Option<Filed> {
        let left = self.presence.token().clone();
        (self.copy == 1).then(|| Filed { id: self.id.clone(), run: self.run.clone(), left })
    }

    /// Ends the question of a call that a reload has allowed. Of several copies only one may go, as after an approval.
    pub async fn allowed_by_reload(self, store: &Store) -> Result<(), Refusal> {
        let id = self.id.clone();
        if store.read(move |tx| decide::find(tx, &id)).await?.is_some_and(|it| it.copies != self.copy) {
            tokio::time::sleep(HEAD_START).await;
        }
        let lifting = store.write(self.run.lock(), move |tx| match decide::find(tx, &self.id)? {
            Some(mut approval) if approval.state == State::Pending => {
                close_by_reload(tx, &mut approval, State::Approved, Answer::Approve { scope: Scope::Once })
                    .map(Ok)
            }
            Some(approval) if matches!(approval.state, State::Approved | State::Denied) => {
                Ok(collect(tx, &self.run, approval)?.transpose().map(drop))
            }
            _ => Ok(Ok(())),
        });
        lifting.await?
    }

    /// Ends the question of a call that a reload has denied.
    pub async fn denied_by_reload(self, store: &Store, why: String) -> store::Result<()> {
        let closing = store.write(self.run.lock(), move |tx| match decide::find(tx, &self.id)? {
            Some(mut approval) if approval.state == State::Pending => {
                close_by_reload(tx, &mut approval, State::Denied, Answer::Deny { reason: Some(why) })
            }
            _ => Ok(()),
        });
        closing.await
    }

    /// After `patience` the caller is told to call again, and the approval stays pending. None if `interrupted`
    /// comes first, which loses no decision.
    pub async fn wait(
        &self,
        store: &Store,
        patience: Option<Duration>,
        interrupted: impl Future<Output = ()>,
    ) -> Result<Option<Release>, Refusal> {
        // A monotonic timer, like the client's own timeout.
        let left = patience.unwrap_or(Duration::MAX).saturating_sub(self.since.elapsed());
        let mut giving_up = std::pin::pin!(tokio::time::sleep(left));
        let mut interrupted = std::pin::pin!(interrupted);
        let mut decided = store.subscribe(&self.id);
        loop {
            let (id, run) = (self.id.clone(), self.run.clone());
            let looked = store.read(move |tx| {
                let approval = decide::find(tx, &id)?
                    .ok_or_else(|| store::StoreError::new("an approval has vanished"))?;
                let is_ready = approval.state != State::Pending
                    || grant::find(tx, &run.id, &approval.question.concerns)?.is_some();
                Ok((approval, is_ready))
            });
            let (approval, is_ready) = looked.await?;
            // Another copy of the call has met the reload first.
            if approval.state == State::Void && approval.decision.is_some() {
                return Ok(None);
            }
            if is_ready {
                if approval.copies != self.copy {
                    tokio::time::sleep(HEAD_START).await;
                }
                let (id, run) = (self.id.clone(), self.run.clone());
                let collected = store.write(run.lock(), move |tx| {
                    decide::find(tx, &id)?.map_or(Ok(None), |now| collect(tx, &run, now))
                });
                if let Some(outcome) = collected.await? {
                    return outcome.map(Some);
                }
            }
            tokio::select! {
                () = decided.changed() => {}
                () = &mut interrupted => return Ok(None),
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
