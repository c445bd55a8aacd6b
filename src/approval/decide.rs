//! The approver's side: listing, showing and deciding.

use std::time::Duration;

use super::delivery::Delivery;
use super::quorum::{self, Vote};
use super::{Answer, Approval, Decider, Decision, QUEUE_CHANGED, Scope, State, extension, grant};
use crate::audit::{Kind, Record, name_of};
use crate::base::clock::Timestamp;
use crate::base::money::Money;
use crate::base::redact;
use crate::config::access::Person;
use crate::run;
use crate::spend::ledger;
use crate::store::tables::approvals::ApprovalRow;
use crate::store::{Lock, Result, Store, Tx};

/// How long the request behind an approval can still be looked at.
pub const KEEP_REQUESTS: Duration = Duration::from_secs(7 * 24 * 3600);
pub const MAX_REASON: usize = 2000;

fn from_row(row: ApprovalRow) -> Result<Approval> {
    let mut approval = Approval {
        id: row.id,
        run: row.run,
        state: serde_json::from_value(row.state.into())?,
        question: serde_json::from_str(&row.question)?,
        copies: row.copies,
        delivered: row.delivered,
        created_at: row.created_at,
        expires_at: row.expires_at,
        votes: serde_json::from_str(&row.votes)?,
        decision: row.decision.map(|text| serde_json::from_str(&text)).transpose()?,
        delivery: row.delivery.map(|text| serde_json::from_str(&text)).transpose()?,
        request: None,
    };
    // Expiry holds from its moment, not from when a sweep writes it down.
    if approval.state == State::Pending && approval.expires_at.has_passed() {
        approval.state = State::Expired;
    }
    if approval.delivery.is_none() {
        approval.delivery = Delivery::inferred(&approval, row.run_ended_at.is_some());
    }
    Ok(approval)
}

pub(super) fn from_rows(rows: Vec<ApprovalRow>) -> Result<Vec<Approval>> {
    rows.into_iter().map(from_row).collect()
}

/// The oldest first.
pub fn pending(tx: &mut Tx<'_>) -> Result<Vec<Approval>> {
    from_rows(tx.pending_approvals()?)
}

/// The ids of those pending under a root run, the oldest first.
pub fn pending_in_family(tx: &mut Tx<'_>, root: &str) -> Result<Vec<String>> {
    Ok(tx.pending_in_tree(root)?.into_iter().map(|row| row.id).collect())
}

/// The approvals of a run, or of a root's family, whose outcome has not reached the agent and was not asked for again.
/// A call under a grant needs no approval of its own, so whether that came again is not known.
pub fn abandoned(tx: &mut Tx<'_>, run: &str) -> Result<Vec<Approval>> {
    let is_grant = |decision: &Decision| {
        matches!(decision.answer, Answer::Approve { scope: Scope::Run | Scope::Always })
    };
    let mut all = from_rows(tx.uncollected_approvals(run)?)?;
    all.retain(|approval| {
        approval.question.extend_seconds.is_none() && !approval.decision.as_ref().is_some_and(is_grant)
    });
    Ok(all)
}

/// Without the request.
pub fn find(tx: &mut Tx<'_>, id: &str) -> Result<Option<Approval>> {
    tx.approval(id)?.map(from_row).transpose()
}

/// With the whole request.
pub fn show(tx: &mut Tx<'_>, id: &str) -> Result<Option<Approval>> {
    let Some(mut approval) = find(tx, id)? else { return Ok(None) };
    if let Some(sealed) = tx.sealed_request(id)? {
        approval.request = Some(serde_json::from_slice(&tx.key.open(id, sealed)?)?);
    }
    Ok(Some(approval))
}

#[derive(Debug, thiserror::Error)]
pub enum DecideError {
    #[error("there is no approval {0:?}")]
    Unknown(String),
    #[error("{} is no longer pending: {}", .0.id, outcome(.0))]
    Closed(Box<Approval>),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Forbidden(String),
}

/// How an approval ended, in a few words.
pub fn outcome(approval: &Approval) -> String {
    match (approval.state, &approval.decision) {
        (State::Pending, _) if !approval.votes.is_empty() => {
            format!("{} said yes, and it is waiting for somebody else", quorum::names(&approval.votes))
        }
        (State::Pending, _) => "it is waiting for a decision".into(),
        (State::Void, Some(_)) => "the policy changed, so the call is judged anew".into(),
        (State::Void, None) => "its run ended".into(),
        (State::Expired, _) | (_, None) => "it expired".into(),
        (state, Some(Decision { decider, .. })) => {
            format!("{} by {} ({})", name_of(&state), decider.by, decider.via)
        }
    }
}

/// The first decision wins; any later one is told what it was. Under a rule that restricts who approves, a yes
/// counts only from a `person`, and may leave the approval pending. A no needs nobody else.
pub async fn decide(
    store: &Store,
    id: &str,
    answer: Answer,
    decider: Decider,
    person: Option<Person>,
) -> Result<std::result::Result<Approval, DecideError>> {
    let (lock, id) = (Lock::approval(id), id.to_owned());
    let decided = store.write(lock, move |tx| apply(tx, &id, answer, decider, person.as_ref())).await?;
    if let Ok(Approval { run, decision: Some(decision), .. }) = &decided
        && matches!(decision.answer, Answer::Approve { scope: Scope::Always })
        && let Err(error) = close_in_other_runs(store, run.clone()).await
    {
        tracing::warn!("other runs' calls that the new grant covers are still held, because {error}");
    }
    Ok(decided)
}

/// A grant for always also answers what other runs in the project have pending. Each is closed under its own lock.
async fn close_in_other_runs(store: &Store, run: String) -> Result<()> {
    let closing = store.read(move |tx| tx.pending_in_project_of(&run)).await?.into_iter().map(|id| {
        store.write(Lock::approval(&id), move |tx| match find(tx, &id)? {
            Some(mut other) if other.state == State::Pending => close_if_granted(tx, &mut other),
            _ => Ok(false),
        })
    });
    futures_util::future::try_join_all(closing).await.map(drop)
}

fn apply(
    tx: &mut Tx<'_>,
    id: &str,
    mut answer: Answer,
    mut decider: Decider,
    person: Option<&Person>,
) -> Result<std::result::Result<Approval, DecideError>> {
    let Some(mut approval) = find(tx, id)? else { return Ok(Err(DecideError::Unknown(id.to_owned()))) };
    if approval.state == State::Pending && !run::is_active(tx, &approval.run)? {
        approval.state = State::Void;
    }
    if approval.state != State::Pending {
        return Ok(Err(DecideError::Closed(Box::new(approval))));
    }
    if let Some(why) = why_not_offered(&approval, &answer) {
        return Ok(Err(DecideError::Invalid(why.into())));
    }
    if let Answer::Approve { scope } = &mut answer
        && quorum::is_needed(&approval.question.concerns)
    {
        if let Err(why) = vote(tx, &mut approval, *scope, &decider.via, person)? {
            return Ok(Err(DecideError::Forbidden(why)));
        }
        let Some(agreed) = quorum::agreed(&approval.question.concerns, &approval.votes) else {
            return Ok(Ok(approval));
        };
        (*scope, decider.by) = (agreed, quorum::names(&approval.votes));
    }
    // The reason is stored unsealed and goes to the agent.
    if let Answer::Deny { reason: Some(reason) } = &mut answer
        && let Some(clean) = redact::overwrite_keys(reason)
    {
        *reason = clean;
    }
    let decision = Decision { answer, decider: decider.clone(), at: Timestamp::now() };
    let (state, message) = match &decision.answer {
        Answer::Deny { reason: Some(reason) } if reason.chars().count() > MAX_REASON => {
            return Ok(Err(DecideError::Invalid(format!(
                "a reason can have at most {MAX_REASON} characters"
            ))));
        }
        Answer::Deny { reason } => (State::Denied, reason.clone()),
        Answer::Approve { scope: Scope::Once } => (State::Approved, Some("once".into())),
        Answer::Approve { scope: Scope::Run } => {
            grant::add_for_run(tx, &approval)?;
            (State::Approved, Some("for the rest of the run".into()))
        }
        Answer::Approve { scope: Scope::Always } => match grant::add_for_project(tx, &approval, &decision)? {
            Ok(grant) => (State::Approved, Some(format!("always, as {grant}"))),
            Err(why) => return Ok(Err(DecideError::Invalid(why))),
        },
    };
    let is_grant = matches!(decision.answer, Answer::Approve { scope: Scope::Run | Scope::Always });
    approval.decision = Some(decision);
    // An approval given at the last moment must still be there when the client comes back.
    approval.expires_at = Timestamp::now().after(approval.expires_at.since(approval.created_at));
    close(tx, &mut approval, state, message)?;
    if let Some(asked) = approval.question.top_up.as_ref().filter(|_| state == State::Approved) {
        top_up(tx, &asked.run, asked.amount_usd, &decider)?;
    }
    if let Some(seconds) = approval.question.extend_seconds.filter(|_| state == State::Approved)
        && let Err(refusal) = extension::extend(tx, &approval.run, Duration::from_secs(seconds), &decider)?
    {
        return Ok(Err(DecideError::Invalid(refusal.message)));
    }
    if is_grant {
        for mut other in pending_in_tree(tx, &approval.run)? {
            close_if_granted(tx, &mut other)?;
        }
    }
    Ok(Ok(approval))
}

fn why_not_offered(Approval { question, .. }: &Approval, answer: &Answer) -> Option<&'static str> {
    match answer {
        Answer::Approve { scope: Scope::Run | Scope::Always } if question.covers.is_empty() => {
            Some("this one can only be approved once")
        }
        Answer::Approve { scope: Scope::Always } if !question.offers_always => Some(
            "this one can be approved once or for the run. Always is not offered outside a project, for a cost with \
             no bound, or under a rule that restricts its approvers or reads the run's marks or spend",
        ),
        _ => None,
    }
}

/// Adds a person's yes, or says why it does not count.
fn vote(
    tx: &mut Tx<'_>,
    approval: &mut Approval,
    scope: Scope,
    via: &str,
    person: Option<&Person>,
) -> Result<std::result::Result<(), String>> {
    let owner = tx.run(&approval.run)?.map(|run| run.owner);
    let counts_for = match quorum::counts_toward(
        &approval.question.concerns,
        &approval.votes,
        person,
        &owner.unwrap_or_default(),
    ) {
        Ok(places) => places,
        Err(why) => return Ok(Err(why)),
    };
    let (by, via) = (person.map(|person| person.name.as_str().to_owned()), via.to_owned());
    let voted =
        Record { approver: by.clone(), via: Some(via.clone()), ..record(approval, Kind::ApprovalVoted) };
    let runs = run::lineage(tx, &approval.run)?;
    tx.log(Record { message: Some(name_of(&scope)), ..voted }.entry(runs));
    let decider = Decider { by: by.unwrap_or_default(), via };
    approval.votes.push(Vote { decider, scope, at: Timestamp::now(), counts_for });
    let votes = serde_json::to_string(&approval.votes)?;
    tx.set_votes(&approval.id, &votes)?;
    tx.signal(QUEUE_CHANGED).map(Ok)
}

/// Raises a budget, which answers every question about raising it: their calls go back to the ledger.
pub fn top_up(tx: &mut Tx<'_>, run: &str, amount: Money, decider: &Decider) -> Result<()> {
    let owner = ledger::top_up(tx, run, amount, &decider.by)?;
    for mut approval in pending_in_tree(tx, run)? {
        if approval.question.top_up.as_ref().is_some_and(|asked| asked.run == owner) {
            let answer = Answer::Approve { scope: Scope::Once };
            approval.decision = Some(Decision { answer, decider: decider.clone(), at: Timestamp::now() });
            close(tx, &mut approval, State::Approved, Some(format!("covered by a top-up of {amount}")))?;
        }
    }
    Ok(())
}

/// The approvals pending anywhere in this run's tree.
pub(super) fn pending_in_tree(tx: &mut Tx<'_>, run: &str) -> Result<Vec<Approval>> {
    from_rows(tx.pending_in_tree(run)?)
}

/// A grant given on another call of the same kind answers this one too.
pub(super) fn close_if_granted(tx: &mut Tx<'_>, approval: &mut Approval) -> Result<bool> {
    let Some(granted) = grant::take(tx, &approval.run, &approval.question.concerns)? else {
        return Ok(false);
    };
    approval.decision = granted.decision;
    close(tx, approval, State::Approved, Some(format!("covered by {}", granted.approval)))?;
    Ok(true)
}

pub(super) fn close(
    tx: &mut Tx<'_>,
    approval: &mut Approval,
    state: State,
    message: Option<String>,
) -> Result<()> {
    approval.state = state;
    let decision = approval.decision.as_ref().map(serde_json::to_string).transpose()?;
    tx.close_approval(&approval.id, &name_of(&state), decision.as_deref(), approval.expires_at)?;
    let record =
        Record { verdict: Some(name_of(&state)), message, ..record(approval, Kind::ApprovalDecided) };
    let runs = run::lineage(tx, &approval.run)?;
    tx.log(record.entry(runs));
    tx.signal(&approval.id)?;
    tx.signal(QUEUE_CHANGED)
}

pub(super) fn record(approval: &Approval, kind: Kind) -> Record {
    let decider = approval.decision.as_ref().map(|decision| &decision.decider);
    Record {
        approval: Some(approval.id.clone()),
        action: Some(approval.question.summary.clone()),
        rule: approval.question.concerns.first().map(|concern| concern.rule.clone()),
        approver: decider.map(|decider| decider.by.clone()),
        via: decider.map(|decider| decider.via.clone()),
        ..Record::new(kind)
    }
}

pub fn void_all(tx: &mut Tx<'_>, run: &str) -> Result<()> {
    from_rows(tx.undecided_of(run)?)?
        .iter_mut()
        .try_for_each(|approval| close(tx, approval, State::Void, None))
}

/// Writes down that an approval has expired, if it has.
pub fn expire(tx: &mut Tx<'_>, id: &str) -> Result<()> {
    let is_due = |row: &ApprovalRow| row.state == name_of(&State::Pending) && row.expires_at.has_passed();
    match tx.approval(id)?.filter(is_due) {
        Some(row) => close(tx, &mut from_row(row)?, State::Expired, None),
        None => Ok(()),
    }
}
