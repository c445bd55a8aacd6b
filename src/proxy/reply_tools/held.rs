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

use super::unreadable;
use crate::base::body::Body;
use crate::base::crypto::Hash;
use crate::base::memory::Allowance;
use crate::base::refusal::{Reason, Refusal};
use crate::base::text::with_causes;
use crate::proxy::tool_gate::ToolGate;
use crate::tool::reply::{CallKey, CallOutcome, check_size};

/// By run and request, each with the time until which it is kept.
#[derive(Default)]
pub struct HeldReplies(Mutex<HashMap<Hash, (Arc<Recording>, Instant)>>);

impl HeldReplies {
    /// Nearly always nothing is held, and then the request is not hashed.
    pub fn find(&self, identity: impl FnOnce() -> Hash) -> Option<Arc<Recording>> {
        let is_empty = self.0.lock().is_empty();
        let identity = (!is_empty).then(identity)?;
        self.0.lock().get(&identity).map(|(recording, _)| recording.clone())
    }

    pub fn forget(&self, recording: &Arc<Recording>) {
        self.0.lock().retain(|_, (held, _)| !Arc::ptr_eq(held, recording));
    }
}

/// Keeps the reply for as long as an approval that is asked for now can wait.
pub fn keep(tools: &ToolGate, identity: Hash, recording: &Arc<Recording>) {
    let (gate, run) = (tools.gate.clone(), tools.run.clone());
    let expiry = tokio::time::sleep(gate.settings().config.approvals.expire.0);
    let until = expiry.deadline();
    gate.held_replies.0.lock().insert(identity, (recording.clone(), until));
    tools.gate.spawn_background(async move {
        tokio::select! {
            () = expiry => {}
            () = run.ended() => {}
        }
        let mut held = gate.held_replies.0.lock();
        if held.get(&identity).is_some_and(|(_, latest)| *latest == until) {
            held.remove(&identity);
        }
    });
}

/// A reply as the meter passed it on. It is read for as long as a client or [`HeldReplies`] has this.
pub struct Recording {
    pub head: Parts,
    tape: watch::Receiver<Tape>,
    /// What people have said of its calls, so that a client that joins does not ask them again.
    /// None once an approval has been used.
    answers: Mutex<HashMap<CallKey, Option<CallOutcome>>>,
}

#[derive(Default)]
struct Tape {
    bytes: Vec<u8>,
    ending: Option<Result<(), Refusal>>,
    allowance: Option<Allowance>,
}

impl Recording {
    pub fn start(tools: &ToolGate, response: Response<Body>) -> Arc<Self> {
        let (head, body) = response.into_parts();
        let (writer, tape) = watch::channel(Tape::default());
        let allowance = tools.gate.memory.for_body(tools.run.root());
        tools.gate.spawn(async move {
            tokio::select! {
                ending = record(body, allowance, &writer) => writer.send_modify(|tape| tape.ending = Some(ending)),
                () = writer.closed() => {}
            }
        });
        Arc::new(Self { head, tape, answers: Mutex::default() })
    }

    pub fn reader(&self) -> Reader {
        Reader { tape: self.tape.clone(), position: 0 }
    }

    pub fn answer(&self, call: CallKey) -> Option<CallOutcome> {
        self.answers.lock().get(&call)?.clone()
    }

    pub fn was_answered(&self, call: CallKey) -> bool {
        self.answers.lock().contains_key(&call)
    }

    pub fn remember(&self, call: CallKey, answer: CallOutcome) {
        self.answers.lock().insert(call, Some(answer));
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
    tape: &watch::Sender<Tape>,
) -> Result<(), Refusal> {
    let allowance = allowance?;
    tape.send_modify(|tape| tape.allowance = Some(allowance));
    while let Some(frame) = body.frame().await {
        let broke_off =
            |error| Reason::UpstreamFailed.because(format!("The reply broke off: {}.", with_causes(&error)));
        let data = frame.map_err(broke_off)?.into_data().unwrap_or_default();
        let mut added = Ok(());
        tape.send_modify(|tape| added = tape.add(&data));
        added?;
    }
    Ok(())
}

impl Tape {
    fn add(&mut self, data: &[u8]) -> Result<(), Refusal> {
        check_size(self.bytes.len() + data.len()).map_err(|why| unreadable(&why))?;
        self.allowance.iter_mut().try_for_each(|allowance| allowance.grow(data.len()))?;
        self.bytes.extend_from_slice(data);
        Ok(())
    }
}

pub enum Piece {
    Data(Bytes),
    End,
    Broken(Refusal),
}

/// Goes through a recording from its first byte.
pub struct Reader {
    tape: watch::Receiver<Tape>,
    position: usize,
}

impl Reader {
    pub async fn next(&mut self) -> Piece {
        let from = self.position;
        let Ok(tape) = self.tape.wait_for(|tape| tape.bytes.len() > from || tape.ending.is_some()).await
        else {
            return Piece::Broken(Reason::Unavailable.because("Tollgate is shutting down."));
        };
        self.position = tape.bytes.len();
        match (&tape.bytes[from..], &tape.ending) {
            ([], Some(Err(refusal))) => Piece::Broken(refusal.clone()),
            ([], _) => Piece::End,
            (new, _) => Piece::Data(Bytes::copy_from_slice(new)),
        }
    }
}
