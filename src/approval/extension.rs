//! More time for a run: moving its deadline, and offering that before it comes.

use std::sync::Arc;
use std::time::Duration;

use super::hold::{self, Ask};
use super::{Answer, Decider, Decision, HeldRequest, Question, Scope, State, decide};
use crate::audit::{Kind, Record};
use crate::base::clock::{Timestamp, roughly};
use crate::base::crypto::hash;
use crate::base::refusal::{Reason, Refusal};
use crate::run::{self, RUNS_CHANGED, Run};
use crate::store::{Result, Store, Tx};

const SHORTEST_NOTICE: Duration = Duration::from_secs(30);
const LONGEST_NOTICE: Duration = Duration::from_secs(600);

/// Moves the deadline of a run, and of the descendants that would have ended with it.
pub fn extend(
    tx: &mut Tx<'_>,
    id: &str,
    span: Duration,
    decider: &Decider,
) -> Result<std::result::Result<(), Refusal>> {
    let lineage = run::lineage(tx, id)?;
    let Some(old) = tx.deadline_if_active(id)? else {
        return Ok(Err(Reason::RunEnded.because(format!("{id} has ended, so it cannot be extended"))));
    };
    let new = old.after(span);
    if let Some(parent) = lineage.get(1)
        && tx.deadline_if_active(parent)?.is_none_or(|latest| new > latest)
    {
        return Ok(Err(
            Reason::BadRequest.because(format!("{id} cannot outlast its parent; extend {parent}"))
        ));
    }
    let mut moving = vec![id.to_owned()];
    while let Some(run) = moving.pop() {
        tx.set_deadline(&run, new)?;
        tx.signal(&run)?;
        let children = tx.open_children(lineage.last().map_or(id, String::as_str), &run)?;
        moving.extend(children.into_iter().filter(|(_, deadline)| *deadline == old).map(|(child, _)| child));
    }
    let (approver, via) = (Some(decider.by.clone()), Some(decider.via.clone()));
    let message = Some(format!("by {}, until {new}", roughly(span)));
    tx.log(Record { approver, via, message, ..Record::new(Kind::Extended) }.entry(lineage));
    for mut offer in decide::pending_in_tree(tx, id)? {
        if offer.run == id && offer.question.extend_seconds.is_some() {
            let answer = Answer::Approve { scope: Scope::Once };
            offer.decision = Some(Decision { answer, decider: decider.clone(), at: Timestamp::now() });
            decide::close(
                tx,
                &mut offer,
                State::Approved,
                Some(format!("covered by {} more", roughly(span))),
            )?;
        }
    }
    tx.signal(RUNS_CHANGED).map(Ok)
}

/// How long before its deadline a person is told that a run of this length is ending.
pub fn notice(length: Duration) -> Duration {
    (length / 4).clamp(SHORTEST_NOTICE, LONGEST_NOTICE).min(length / 2)
}

/// Before each of the run's deadlines, asks once whether to add as much time as it began with. It never returns.
pub async fn offer(store: Store, run: Arc<Run>) {
    let length = Duration::from_secs(run.deadline().remaining().as_secs() + 1);
    let mut offered = None;
    loop {
        let deadline = run.deadline();
        if offered != Some(deadline) && deadline.remaining() <= notice(length) {
            let run = run.clone();
            let asked =
                store.write(run.lock(), move |tx| hold::enter(tx, &asking(run, deadline, length)?).map(drop));
            offered = asked.await.ok().map(|()| deadline);
        }
        tokio::time::sleep(crate::base::clock::LOOK_EVERY).await;
    }
}

fn asking(run: Arc<Run>, deadline: Timestamp, span: Duration) -> Result<Ask> {
    let question = Question {
        summary: format!("Give the run {} more", roughly(span)),
        notes: vec![
            "It is near its deadline. Without more time, its command is ended when this question expires."
                .into(),
        ],
        extend_seconds: Some(span.as_secs()),
        ..Question::default()
    };
    let (method, url) = ("EXTEND".into(), format!("{} until {}", run.id, deadline.after(span)));
    let request =
        HeldRequest { method, url, headers: Vec::new(), body: String::new(), body_is_base64: false };
    Ok(Ask {
        fingerprint: hash([b"extend".as_slice(), &deadline.millis().to_be_bytes()]),
        question,
        request: serde_json::to_vec(&request)?,
        expire: deadline.remaining(),
        // An agent that fills the queue does not keep this question from being asked.
        max_pending: u32::MAX,
        attended: true,
        notify: Vec::new(),
        resumes: None,
        run,
    })
}
