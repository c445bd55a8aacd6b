//! Replies that are kept while a call in them waits for a person, so that a client that times out and resends
//! gets the same reply and the model is not called again.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use http::Response;
use http::response::Parts;
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::TaskTracker;

use super::ProxyState;
use crate::base::body::Body;
use crate::base::crypto::Hash;
use crate::base::refusal::{Reason, Refusal};
use crate::base::text::with_causes;
use crate::quota::memory::Allowance;
use crate::run::Run;
use crate::tool::reply::{CallKey, CallOutcome, Unreadable, check_size};

/// By run and request, each with the time until which it is kept.
#[derive(Default)]
pub struct HeldReplies(Mutex<HashMap<Hash, (Arc<Recording>, Instant)>>);

impl HeldReplies {
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub fn find(&self, identity: Hash) -> Option<Arc<Recording>> {
        self.0.lock().get(&identity).map(|(recording, _)| recording.clone())
    }

    pub fn forget(&self, recording: &Arc<Recording>) {
        self.0.lock().retain(|_, (held, _)| !Arc::ptr_eq(held, recording));
    }
}

/// Keeps the reply for as long as an approval that is asked for now can wait.
pub fn keep(state: &Arc<ProxyState>, run: &Arc<Run>, identity: Hash, recording: &Arc<Recording>) {
    let (state, run) = (state.clone(), run.clone());
    let expiry = tokio::time::sleep(state.settings().config.approvals.expire.0);
    let until = expiry.deadline();
    state.held_replies.0.lock().insert(identity, (recording.clone(), until));
    state.clone().spawn_background(async move {
        tokio::select! {
            () = expiry => {}
            () = run.ended() => {}
        }
        let mut held = state.held_replies.0.lock();
        if held.get(&identity).is_some_and(|(_, latest)| *latest == until) {
            held.remove(&identity);
        }
    });
}

/// A reply as the meter passed it on. It is read for as long as a client or [`HeldReplies`] has this.
pub struct Recording {
    pub head: Parts,
    recorded: watch::Receiver<Recorded>,
    /// What people have said of its calls, so that a client that joins does not ask them again.
    /// None once an approval has been used.
    answers: Mutex<HashMap<CallKey, Option<Answer>>>,
    /// Questions whose clients have left, and which may be about to store an answer.
    pub abandoned: TaskTracker,
}

struct Answer {
    outcome: CallOutcome,
    /// It answers no others.
    reasons: Vec<String>,
}

#[derive(Default)]
struct Recorded {
    bytes: Vec<u8>,
    ending: Option<Result<(), Refusal>>,
    allowance: Option<Allowance>,
}

impl Recording {
    pub fn start(state: &ProxyState, run: &Run, response: Response<Body>) -> Arc<Self> {
        let (head, body) = response.into_parts();
        let (writer, recorded) = watch::channel(Recorded::default());
        let allowance = state.account_of(run).for_body();
        state.spawn(async move {
            tokio::select! {
                ending = record(body, allowance, &writer) => writer.send_modify(|recorded| recorded.ending = Some(ending)),
                () = writer.closed() => {}
            }
        });
        let abandoned = TaskTracker::new();
        // Closed, it still takes tasks, and waiting on it ends whenever it has none.
        abandoned.close();
        Arc::new(Self { head, recorded, answers: Mutex::default(), abandoned })
    }

    pub fn reader(&self) -> Reader {
        Reader { recorded: self.recorded.clone(), position: 0 }
    }

    /// What a person has said, and the reasons for which they were asked.
    pub fn answer(&self, call: CallKey) -> Option<(CallOutcome, Vec<String>)> {
        let answers = self.answers.lock();
        answers.get(&call)?.as_ref().map(|answer| (answer.outcome.clone(), answer.reasons.clone()))
    }

    pub fn was_answered(&self, call: CallKey) -> bool {
        self.answers.lock().contains_key(&call)
    }

    pub fn remember(&self, call: CallKey, outcome: CallOutcome, reasons: Vec<String>) {
        self.answers.lock().insert(call, Some(Answer { outcome, reasons }));
    }

    /// Uses up the approvals of calls that are about to be sent, so that each reaches one client.
    pub fn claim(&self, mut calls: impl Iterator<Item = CallKey>) -> Result<(), Refusal> {
        let mut answers = self.answers.lock();
        if calls.all(|call| answers.get_mut(&call).and_then(Option::take).is_some()) {
            return Ok(());
        }
        Err(Reason::Superseded
            .because("An identical request got the approved tool calls. Do not send it again."))
    }
}

async fn record(
    mut body: Body,
    allowance: Result<Allowance, Refusal>,
    recorded: &watch::Sender<Recorded>,
) -> Result<(), Refusal> {
    let allowance = allowance?;
    recorded.send_modify(|recorded| recorded.allowance = Some(allowance));
    while let Some(frame) = body.frame().await {
        let broke_off =
            |error| Reason::UpstreamFailed.because(format!("The reply broke off: {}.", with_causes(&error)));
        let data = frame.map_err(broke_off)?.into_data().unwrap_or_default();
        let mut added = Ok(());
        recorded.send_modify(|recorded| added = recorded.add(&data));
        added?;
    }
    Ok(())
}

impl Recorded {
    fn add(&mut self, data: &[u8]) -> Result<(), Refusal> {
        check_size(self.bytes.len() + data.len()).map_err(|why| unreadable(&why))?;
        self.allowance.iter_mut().try_for_each(|allowance| allowance.grow(data.len()))?;
        self.bytes.extend_from_slice(data);
        Ok(())
    }
}

pub fn unreadable(why: &Unreadable) -> Refusal {
    Reason::UpstreamFailed.because(format!("The tool calls in the model's reply cannot be judged: {why}."))
}

pub enum Piece {
    Data(Bytes),
    End,
    Broken(Refusal),
}

/// Goes through a recording from its first byte.
pub struct Reader {
    recorded: watch::Receiver<Recorded>,
    position: usize,
}

impl Reader {
    pub async fn next(&mut self) -> Piece {
        let from = self.position;
        let Ok(recorded) =
            self.recorded.wait_for(|recorded| recorded.bytes.len() > from || recorded.ending.is_some()).await
        else {
            return Piece::Broken(Reason::Unavailable.because("Tollgate is shutting down."));
        };
        self.position = recorded.bytes.len();
        match (&recorded.bytes[from..], &recorded.ending) {
            ([], Some(Err(refusal))) => Piece::Broken(refusal.clone()),
            ([], _) => Piece::End,
            (new, _) => Piece::Data(Bytes::copy_from_slice(new)),
        }
    }
}
