//! Reading a model's reply for its usage while it streams to the agent.
//!
//! This runs in a task of its own, because the provider goes on billing when the client has hung up.

use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http::header::CONTENT_LENGTH;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use tokio::sync::{mpsc, oneshot};

use super::billing::Billing;
use super::call::Call;
use super::exchange::Exchange;
use super::reply::{self, Outgoing};
use super::request::Cleared;
use super::{job, refusal, send};
use crate::audit::Flag;
use crate::base::body::{Body, BodyError};
use crate::base::money::Money;
use crate::base::refusal::Reason;
use crate::provider::{Outcome, Quote, ReplyReader};
use crate::spend::reservation::Charge;

/// How long a reply is still read after its client has gone.
pub const LINGER: Duration = Duration::from_secs(30);

type Frames = mpsc::Sender<Result<Frame<Bytes>, BodyError>>;

pub async fn deliver(exchange: Exchange, call: Call, cleared: Cleared) -> Response<Body> {
    let (gate, run, shape) = (exchange.gate.clone(), exchange.run.clone(), exchange.shape.clone());
    let (head_to_client, head) = oneshot::channel();
    let (frames, mut received): (Frames, _) = mpsc::channel(1);
    let ended = run.clone();
    gate.spawn(async move {
        let client_gone = async {
            frames.closed().await;
            tokio::time::sleep(LINGER).await;
        };
        tokio::select! {
            biased;
            () = relay(exchange, call, cleared, head_to_client, &frames) => {}
            () = client_gone => {}
            () = ended.ended() => {}
        }
    });
    // A reply that is dropped halfway must not look whole, so only an explicit empty frame ends it.
    let stream = futures_util::stream::poll_fn(move |cx| {
        received.poll_recv(cx).map(|frame| match frame {
            Some(Ok(frame)) if frame.data_ref().is_some_and(Bytes::is_empty) => None,
            Some(frame) => Some(frame),
            None => Some(Err(BodyError::other("the reply was cut"))),
        })
    });
    match head.await {
        Ok(Ok(head)) => Response::from_parts(head, StreamBody::new(stream).boxed_unsync()),
        Ok(Err(refused)) => refused,
        Err(_) => {
            let closing = || Reason::Unavailable.because("Tollgate is shutting down.");
            refusal::reply(&run.check_active().err().unwrap_or_else(closing), shape)
        }
    }
}

async fn relay(
    mut exchange: Exchange,
    call: Call,
    cleared: Cleared,
    head_to_client: oneshot::Sender<Result<http::response::Parts, Response<Body>>>,
    frames: &Frames,
) {
    let store = exchange.gate.store.clone();
    let answered = send::send(&mut exchange, call, &cleared).await.and_then(|response| {
        let (mut head, body) = response.into_parts();
        reply::decompressed(&mut head, body, &exchange.buffers()).map(|body| (head, body))
    });
    let (mut head, body) = match answered {
        Ok(answer) => answer,
        Err(refusal) => {
            let refused = exchange.refuse(refusal);
            store.flush().await.ok();
            return drop(head_to_client.send(Err(refused)));
        }
    };
    let scrubbing = reply::prepare(&mut exchange, &mut head, &cleared);
    let mut reader = match &cleared.billing {
        Billing::Model(metered) => Some(metered.call.reader(&head.headers)),
        Billing::Job { route, .. } => Some(route.reader(&head.headers)),
        _ => None,
    };
    reader = reader.filter(|_| head.status.is_success());
    if reader.as_ref().is_some_and(ReplyReader::edits) {
        head.headers.remove(CONTENT_LENGTH);
    }
    head_to_client.send(Ok(head)).ok();

    let mut body = Outgoing::new(body, scrubbing, exchange);
    let mut ending = pump(&mut body, &mut reader, frames).await;
    if let Some((tail, outcome)) = reader.map(ReplyReader::finish) {
        ending.last.push(tail);
        match &cleared.billing {
            Billing::Model(metered) => {
                if let Some(id) = outcome.id.as_ref().filter(|_| outcome.unfinished) {
                    body.exchange.charge = Charge::Later(job::name(&cleared, id));
                }
                account(&mut body.exchange, &metered.quote, &outcome);
            }
            Billing::Job { id, route } => job::settle(&body.exchange, &cleared, id, route, outcome),
            _ => {}
        }
    }
    // The end of the reply waits for the commit, so that a client that has it all sees the cost entered.
    drop(body);
    store.flush().await.ok();
    let last = ending.last.into_iter().filter(|data| !data.is_empty()).map(|data| Ok(Frame::data(data)));
    for frame in last.chain(ending.after).chain([Ok(Frame::data(Bytes::new()))]) {
        frames.send(frame).await.ok();
    }
}

/// What is kept back until the call is settled.
struct Ending {
    last: Vec<Bytes>,
    /// Trailers, or the error that broke the reply off.
    after: Option<Result<Frame<Bytes>, BodyError>>,
}

async fn pump(body: &mut Outgoing, reader: &mut Option<ReplyReader>, frames: &Frames) -> Ending {
    let mut allowance = body.exchange.buffers().empty();
    loop {
        let mut data = match body.frame().await.map(|frame| frame.map(Frame::into_data)) {
            Some(Ok(Ok(data))) => data,
            Some(Ok(Err(trailers))) => return Ending { last: Vec::new(), after: Some(Ok(trailers)) },
            Some(Err(error)) => return Ending { last: Vec::new(), after: Some(Err(error)) },
            None => return Ending { last: Vec::new(), after: None },
        };
        if let Some(reader) = reader {
            data = reader.feed(data);
            if let Err(refusal) = allowance.reach(reader.held()) {
                return Ending {
                    last: Vec::new(),
                    after: Some(Err(BodyError::other(body.exchange.note(refusal)))),
                };
            }
        }
        if body.is_end_stream() {
            return Ending { last: vec![data], after: None };
        }
        if !data.is_empty() {
            // With the client gone this fails, and reading goes on.
            frames.send(Ok(Frame::data(data))).await.ok();
        }
    }
}

/// Sets what the exchange is closed with. Without usage it stays an estimate.
pub fn account(exchange: &mut Exchange, quote: &Quote, outcome: &Outcome) {
    if let Some(usage) = &outcome.usage {
        exchange.charge = Charge::Exactly(quote.cost(usage));
        exchange.record.notional_usd = exchange.is_notional.then(|| quote.cost(usage));
        exchange.record.usage = serde_json::to_value(usage).ok();
    } else if outcome.was_rejected {
        exchange.charge = Charge::Exactly(Money::ZERO);
    }
    if outcome.hit_limit && exchange.record.flags.contains(&Flag::Lowered) {
        exchange.flag(Flag::Cut);
    }
}
