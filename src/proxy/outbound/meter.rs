//! Reading a model's reply for its usage while it streams to the agent.
//!
//! The provider goes on billing when the client has hung up, so the reading then goes on in a task of its own.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, Stream, StreamExt};
use http::Response;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH};
use http::response::Parts;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};

use super::job;
use super::reply::{self, Outgoing};
use crate::audit::Flag;
use crate::base::body::{Body, BodyError};
use crate::base::money::Money;
use crate::base::refusal::Refusal;
use crate::base::target::Target;
use crate::provider::{Failure, Outcome, Quote, ReplyReader};
use crate::proxy::admit::{Billing, Outbound, Permit};
use crate::proxy::exchange::Exchange;
use crate::proxy::state::ProxyState;
use crate::quota::memory::Allowance;
use crate::run::Run;
use crate::spend::reservation::Charge;
use crate::upstream;

/// How long a reply is still read after its client has gone.
pub const DRAIN_AFTER_DISCONNECT: Duration = Duration::from_secs(30);
/// The head of a reply up to this size waits for its body, so that both go out in one write.
const SMALL: u64 = 16 << 10;

type Piece = Result<Frame<Bytes>, BodyError>;
type Pieces = BoxStream<'static, Piece>;
/// The error is the refusal, as the client gets it.
type Answer = Result<(Parts, Pieces), Box<Response<Body>>>;

pub async fn deliver(outbound: Outbound) -> Response<Body> {
    let (state, run) = (outbound.exchange.state.clone(), outbound.exchange.run.clone());
    // The first call to an alias is charged only by its usage, so hanging up must not make it free.
    let patience =
        if outbound.exchange.first_call.is_some() { Duration::MAX } else { DRAIN_AFTER_DISCONNECT };
    let mut rest = DrainOnDisconnect { state, run, patience, head: None, pieces: None };
    let answered = rest.head.insert(begin(outbound).boxed()).await;
    rest.head = None;
    let (head, pieces) = match answered {
        Ok(answer) => answer,
        Err(refused) => return *refused,
    };
    rest.pieces = Some(pieces);
    Response::from_parts(head, StreamBody::new(rest).boxed_unsync())
}

/// What is still to come of a reply. Dropped, it reads that without the client.
struct DrainOnDisconnect {
    state: Arc<ProxyState>,
    run: Arc<Run>,
    patience: Duration,
    head: Option<BoxFuture<'static, Answer>>,
    pieces: Option<Pieces>,
}

impl Stream for DrainOnDisconnect {
    type Item = Piece;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Piece>> {
        let Some(pieces) = &mut self.pieces else { return Poll::Ready(None) };
        let next = ready!(pieces.poll_next_unpin(cx));
        self.pieces.take_if(|pieces| next.is_none() || pieces.size_hint().1 == Some(0));
        Poll::Ready(next)
    }
}

impl Drop for DrainOnDisconnect {
    fn drop(&mut self) {
        let (head, mut pieces, run) = (self.head.take(), self.pieces.take(), self.run.clone());
        if head.is_none() && pieces.is_none() {
            return;
        }
        let reading = async move {
            if let Some(head) = head {
                pieces = head.await.ok().map(|(_, pieces)| pieces);
            }
            stream::iter(pieces).flatten().for_each(|_| tokio::task::consume_budget()).await;
        };
        let patience = self.patience;
        self.state.spawn(async move {
            tokio::select! {
                biased;
                () = run.ended() => {}
                _ = tokio::time::timeout(patience, reading) => {}
            }
        });
    }
}

async fn begin(Outbound { mut exchange, request, line, permit }: Outbound) -> Answer {
    let buffers = exchange.buffers();
    let answered = async {
        let (mut head, body) = super::send(&mut exchange, request, line, &permit).await?.into_parts();
        let is_small = head.status.is_success() && body.size_hint().exact().is_some_and(|size| size <= SMALL);
        let body = if is_small { received(body, &exchange.run, permit.target()).await? } else { body };
        let is_whole = is_small && !head.headers.contains_key(CONTENT_ENCODING);
        reply::decompressed(&mut head, body, &buffers).map(|body| (head, body, is_whole))
    };
    let (mut head, body, is_whole) = match answered.await {
        Ok(answer) => answer,
        Err(refusal) => return Err(super::refuse(exchange, refusal).await.into()),
    };
    let scrubbing = reply::prepare(&mut exchange, &mut head, &permit);
    let mut reader = match &permit.billing {
        Billing::Model(metered) => Some(metered.call.reader(&head.headers)),
        Billing::Job { route, .. } | Billing::BatchFile(_, route) => Some(route.reader(&head.headers)),
        _ => None,
    };
    reader = reader.filter(|_| head.status.is_success());
    if reader.as_ref().is_some_and(ReplyReader::edits) {
        head.headers.remove(CONTENT_LENGTH);
    }
    let (body, allowance) = (Outgoing::new(body, scrubbing, exchange), buffers.empty());
    let reading = Box::new(Reading { body, reader, permit, allowance });
    let batches = stream::unfold(Some(reading), |reading| async { Some(reading?.next().await) });
    let pieces = batches.flat_map(stream::iter);
    Ok((head, if is_whole { stream::iter(pieces.collect::<Vec<_>>().await).boxed() } else { pieces.boxed() }))
}

/// While the client has no head yet, a reply that breaks off can still become a refusal.
async fn received(body: Body, run: &Run, target: &Target) -> Result<Body, Refusal> {
    tokio::select! {
        biased;
        all = body.collect() => match all {
            Ok(all) => Ok(all.map_err(BodyError::other).boxed_unsync()),
            Err(error) => Err(upstream::describe(target, &error)),
        },
        () = run.ended() => Err(run.ended_refusal()),
    }
}

struct Reading {
    body: Outgoing,
    reader: Option<ReplyReader>,
    permit: Permit,
    /// For what the reader holds.
    allowance: Allowance,
}

impl Reading {
    /// What can go to the client now, and itself unless that is the end.
    async fn next(mut self: Box<Self>) -> (Vec<Piece>, Option<Box<Self>>) {
        let (mut data, mut after) = match self.body.frame().await {
            Some(Ok(frame)) if frame.is_data() => (frame.into_data().unwrap_or_default(), None),
            end => return (self.settle(Bytes::new(), end).await, None),
        };
        if let Some(reader) = &mut self.reader {
            data = self.body.exchange.compute(reader.unfinished_event(), || reader.feed(data)).await;
            let refusal = self.allowance.reach(reader.held()).err();
            after = refusal.map(|refusal| Err(BodyError::other(self.body.exchange.note(refusal))));
        }
        if after.is_some() || self.body.is_end_stream() {
            return (self.settle(data, after).await, None);
        }
        (frames([data]).collect(), Some(self))
    }

    /// The end of the reply waits for the commit, so that a client that has it all sees the cost entered.
    /// `after` is the trailers, or the error that broke the reply off.
    async fn settle(self: Box<Self>, last: Bytes, after: Option<Piece>) -> Vec<Piece> {
        let (store, lock) = (self.body.exchange.state.store.clone(), self.body.exchange.run.lock());
        let (account, held) =
            (self.body.exchange.account(), self.reader.as_ref().map_or(0, ReplyReader::held));
        let tail = account.compute(held, || self.close()).await;
        store.flush_under(lock).await.ok();
        frames([last, tail]).chain(after).collect()
    }

    /// Returns what the reader has held back.
    fn close(self: Box<Self>) -> Bytes {
        let Self { mut body, reader, permit, .. } = *self;
        let (tail, outcome) = reader.map(ReplyReader::finish).unzip();
        match (&permit.billing, outcome) {
            (Billing::Model(metered), Some(outcome)) => {
                if let Some(id) = outcome.id.as_ref().filter(|_| outcome.unfinished) {
                    body.exchange.charge = Charge::Later(job::name(&permit, id));
                }
                account(&mut body.exchange, &metered.quote, &outcome);
                body.exchange.run.history.remember(&metered.quote, &outcome);
            }
            (Billing::BatchFile(file, _), Some(Outcome { id: Some(id), .. })) => {
                body.exchange.run.history.learned.add_batch_file(
                    &permit.target().authority(),
                    &id,
                    file.clone(),
                );
            }
            (Billing::Job { id, route }, Some(outcome)) => {
                job::settle(&body.exchange, &permit, id, route, outcome)
            }
            _ => {}
        }
        tail.unwrap_or_default()
    }
}

fn frames(data: impl IntoIterator<Item = Bytes>) -> impl Iterator<Item = Piece> {
    data.into_iter().filter(|data| !data.is_empty()).map(|data| Ok(Frame::data(data)))
}

/// Sets what the exchange is closed with. Without usage it stays an estimate.
pub fn account(exchange: &mut Exchange, quote: &Quote, outcome: &Outcome) {
    if let Some(usage) = &outcome.usage {
        let cost = quote.cost(usage);
        exchange.charge = Charge::Exactly(cost);
        exchange.record.notional_usd = exchange.is_notional.then_some(cost);
        // The reply may have named a paid model behind an alias.
        exchange.record.flags.retain(|flag| *flag != Flag::Unpriced || cost == Money::ZERO);
        exchange.record.usage = serde_json::to_value(usage).ok().map(Arc::new);
    } else if let Some(failure) = outcome.failure.as_ref().filter(|_| !outcome.unfinished) {
        account_failure(exchange, quote, failure);
    }
    if outcome.failure.is_some() {
        exchange.record.failed = true;
        exchange.record.message.get_or_insert_with(|| "The provider ended its reply with an error.".into());
    }
    if outcome.hit_limit && exchange.record.flags.contains(&Flag::Lowered) {
        exchange.flag(Flag::Cut);
    }
}

fn account_failure(exchange: &mut Exchange, quote: &Quote, failure: &Failure) {
    // What the provider ran for a call with no bound need not show in its stream.
    if quote.unbounded().is_some() && !failure.was_rejected {
        return;
    }
    let cost = quote.cost_of_failure(failure, exchange.record.output_limit.unwrap_or(quote.output_tokens()));
    exchange.record.usage =
        failure.reported.as_ref().and_then(|usage| serde_json::to_value(usage).ok()).map(Arc::new);
    if failure.is_exact() {
        exchange.charge = Charge::Exactly(cost);
        exchange.record.notional_usd = exchange.is_notional.then_some(cost);
    } else if let Some(reservation) = &exchange.reservation {
        exchange.charge = Charge::Exactly(cost.min(reservation.amount));
        exchange.flag(Flag::Estimated);
    }
}
