//! A call on its way through the pipeline, and the view of it that the steps get.

use std::pin::Pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;

use super::Call;
use super::inspect::{self, Inspected};
use super::reserve::Claim;
use crate::approval::Concern;
use crate::approval::hold::Ticket;
use crate::audit::Flag;
use crate::base::batching::give_way;
use crate::base::refusal::Refusal;
use crate::policy::form::Form;
use crate::proxy::exchange::Exchange;
use crate::proxy::state::mcp_directory::Cancellable;
use crate::proxy::state::settings::Snapshot;

/// A call that has been inspected. It is the only way into the pipeline.
pub struct Candidate {
    draft: Box<Draft>,
    inspected: Inspected,
}

/// Boxed, so that it is not copied into each future that it passes.
struct Draft {
    exchange: Exchange,
    call: Call,
    history: History,
}

/// What a call keeps when it goes round again, so that nothing is asked, counted or waited for twice.
#[derive(Default)]
pub(super) struct History {
    pub is_counted: bool,
    /// The reasons to ask that a person has answered.
    pub answered: Vec<Concern>,
    /// The question that it was waiting on when a reload came.
    pub interrupted: Option<Box<Ticket>>,
    /// Marks that the call itself has put on the run. They are ignored when this call is judged again.
    pub own_marks: Vec<String>,
    pub claim: Claim,
}

/// A call that goes no further. Its protocol tells the client why.
pub struct Refused {
    draft: Box<Draft>,
    refusal: Refusal,
}

/// What the steps of one round work on. They write the record, and can only read the call.
pub(super) struct Round<'a> {
    pub call: ReadOnly<'a>,
    pub snapshot: &'a Snapshot,
    pub exchange: &'a mut Exchange,
    pub history: &'a mut History,
    pub waits: &'a Waits,
}

impl Candidate {
    pub fn inspect(exchange: Exchange, call: Call) -> impl Future<Output = Result<Self, Refused>> {
        let mut draft = Box::new(Draft { exchange, call, history: History::default() });
        async move {
            match inspect::inspect(&mut draft.exchange, &mut draft.call).await {
                Ok(inspected) => Ok(Self { draft, inspected }),
                Err(refusal) => Err(Refused { draft, refusal }),
            }
        }
    }

    pub fn call(&self) -> &Call {
        &self.draft.call
    }

    pub fn exchange(&self) -> &Exchange {
        &self.draft.exchange
    }

    /// Drops the call and keeps its record. This says nothing about admission, so no protocol can call it.
    pub(super) fn into_exchange(self) -> Exchange {
        self.draft.exchange
    }

    pub(super) fn round<'a>(&'a mut self, waits: &'a Waits) -> Round<'a> {
        let Draft { exchange, call, history } = &mut *self.draft;
        Round {
            call: ReadOnly::new(call, waits),
            snapshot: self.inspected.snapshot(),
            exchange,
            history,
            waits,
        }
    }

    /// Forgets what a stale round found. A new config may declare a tool server or a meter, so it is inspected anew.
    pub(super) async fn start_over(&mut self) -> Result<(), Refusal> {
        let Draft { exchange, call, history } = &mut *self.draft;
        history.claim.keep(exchange.reservation.take());
        let record = &mut *exchange.record;
        record.flags.retain(|flag| *flag == Flag::SecretLeak);
        (record.credential, record.model, record.reserved_usd, record.output_limit) = Default::default();
        (record.provisional_price, record.input_bound, record.provider) = (None, None, None);
        (exchange.listed_model, exchange.first_call) = (None, None);
        if !exchange.state.is_current(&self.inspected.snapshot().settings) {
            self.inspected = inspect::inspect(exchange, call).await?;
        }
        Ok(())
    }

    /// None unless it has an MCP tool call, which its client can cancel.
    pub(super) fn cancellation(&self) -> Option<Cancellable> {
        let Draft { exchange, call, .. } = &*self.draft;
        exchange.state.mcp.watch(&exchange.run, call.mcp().filter(|_| !call.tools.is_empty())?)
    }

    pub(super) fn refused(self, refusal: Refusal) -> Refused {
        Refused { draft: self.draft, refusal }
    }

    pub(super) fn snapshot(&self) -> &Snapshot {
        self.inspected.snapshot()
    }

    /// For [`super::Admitted`], which alone may change a call that has been judged.
    pub(super) fn edit(&mut self, _: &super::Confirmed) -> (&mut Exchange, &mut Call) {
        (&mut self.draft.exchange, &mut self.draft.call)
    }

    pub(super) fn into_parts(self) -> (Exchange, Call, Snapshot) {
        (self.draft.exchange, self.draft.call, self.inspected.into_snapshot())
    }
}

impl Refused {
    /// Records the refusal, and returns it as the agent may see it.
    pub fn note(mut self) -> Refusal {
        self.draft.exchange.note(self.refusal)
    }

    pub fn into_parts(self) -> (Exchange, Call, Refusal) {
        (self.draft.exchange, self.draft.call, self.refusal)
    }
}

/// A call that cannot be changed. Its body can be read into memory, which leaves what is sent the same.
pub(super) struct ReadOnly<'a> {
    call: &'a mut Call,
    waits: &'a Waits,
}

impl<'a> ReadOnly<'a> {
    pub fn new(call: &'a mut Call, waits: &'a Waits) -> Self {
        Self { call, waits }
    }

    /// The whole body, decompressed. `why` completes "Tollgate must read this body…".
    pub async fn read_body(&mut self, why: &str) -> Result<Bytes, Refusal> {
        self.note_wait_for_body();
        self.call.read_body(why).await
    }

    /// Reads the body as the rules' `request.json`.
    pub async fn read_json(&mut self) -> Result<(), Refusal> {
        self.note_wait_for_body();
        let call = &mut *self.call;
        let content = call.read_body_to_parse("for a rule").await?;
        call.json = Some(match call.may_be_form(&content) {
            true => Err("it is sent as a form".into()),
            false => call.body.with_parsed(|| super::judge::as_json(&content)).await?,
        });
        Ok(())
    }

    /// Reads the body as the rules' `request.form`.
    pub async fn read_form(&mut self) -> Result<(), Refusal> {
        let content = self.read_body("for a rule").await?;
        let Call { head, body, form, .. } = &mut *self.call;
        // Two readings of it, and the copy that a condition gets.
        body.charge_parsed(3 * content.len())?;
        *form = Some(Box::new(body.with_parsed(|| Form::parse(&head.method, &head.headers, &content)).await));
        Ok(())
    }

    /// At least the first `size` bytes of the body, unless it pauses for long, and whether they are all of it.
    pub async fn read_start(&mut self, size: usize) -> Result<(Bytes, bool), Refusal> {
        self.note_wait_for_body();
        match self.call.body.content() {
            Some(content) => Ok((content, true)),
            None => self.call.body.peek(|_| Duration::from_secs(10), |start| start.len() >= size).await,
        }
    }

    /// Even bytes that are ready at once may have been sent after the marks were read.
    fn note_wait_for_body(&self) {
        if self.call.body.is_still_arriving() {
            self.waits.note();
        }
    }
}

impl std::ops::Deref for ReadOnly<'_> {
    type Target = Call;

    fn deref(&self) -> &Call {
        self.call
    }
}

/// Whether the call has waited since the store was last consulted. Every suspension of the pipeline counts, so a
/// step that gains a new wait need not know of this.
#[derive(Default)]
pub(super) struct Waits(AtomicBool);

impl Waits {
    pub fn during<F: Future>(&self, mut work: Pin<&mut F>) -> impl Future<Output = F::Output> {
        std::future::poll_fn(move |cx| {
            let progress = work.as_mut().poll(cx);
            if progress.is_pending() {
                self.note();
            }
            progress
        })
    }

    pub fn any(&self) -> bool {
        self.0.load(Relaxed)
    }

    pub fn note(&self) {
        self.0.store(true, Relaxed);
    }

    pub fn clear(&self) {
        self.0.store(false, Relaxed);
    }

    /// Lets other ready tasks go first. That takes no longer than any turn of the scheduler, so it is no wait.
    pub async fn give_way(&self) {
        let had_waited = self.any();
        give_way().await;
        self.0.store(had_waited, Relaxed);
    }
}
