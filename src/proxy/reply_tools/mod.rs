//! Judging the tool calls in a model's reply on its way to the agent.
//!
//! This stands between the meter and the client, so a reply is read and billed at the provider's pace however
//! long a person takes.

pub mod held;
pub mod socket;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::sync::mpsc;

use self::held::{Piece, Reader, Recording};
use super::call::Call;
use super::exchange::Exchange;
use super::judge;
use super::refusal::{self, Shape};
use super::tool_gate::ToolGate;
use crate::approval::fingerprint;
use crate::base::body::{self, Body, BodyError};
use crate::base::crypto::{Hash, hash};
use crate::base::refusal::{Reason, Refusal};
use crate::base::text::shorten;
use crate::provider::{Endpoint, Route, Service};
use crate::tool::call::{ToolCall, ToolSource};
use crate::tool::reply::{CallKey, CallOutcome, Found, ReplyFilter, Step, Unreadable};

/// Well under the shortest read timeout of an official SDK, which is botocore's 60 s.
const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(2);
/// Lets the event that says why a stream is cut leave before the connection is reset.
const BEFORE_CUTTING: Duration = Duration::from_millis(100);

/// A request whose reply may hold tool calls, as the agent sent it.
pub struct ModelRequest {
    tools: ToolGate,
    route: Route,
    url: String,
}

impl ModelRequest {
    pub fn of(exchange: &Exchange, call: &Call, service: Option<&Service>) -> Option<Self> {
        let (Endpoint::Model(route) | Endpoint::Stored { route, .. }) = call.endpoint(service?) else {
            return None;
        };
        (!route.format().is_embedding()).then(|| Self {
            tools: ToolGate::new(exchange, call),
            route,
            url: call.url(),
        })
    }

    /// The reply to an earlier copy of this request, if it is waiting for a person.
    pub fn held_reply(&self) -> Option<Arc<Recording>> {
        self.tools.gate.held_replies.find(|| self.identity())
    }

    /// Answers a resent request from the reply that it already has. Nothing is sent, reserved or billed.
    pub async fn join(self, mut exchange: Exchange, mut call: Call, held: Arc<Recording>) -> Response<Body> {
        if let Err(refusal) = judge::judge(&mut exchange, &mut call).await {
            return exchange.refuse(refusal);
        }
        exchange.record.status = Some(held.head.status.as_u16());
        exchange.record.message =
            Some("It joined the held reply to an identical request, and was not sent.".into());
        drop((exchange, call));
        self.deliver(held).await
    }

    /// Leaves the reply alone unless a rule could apply to a call in it.
    pub async fn screen(self, response: Response<Body>) -> Response<Body> {
        if !response.status().is_success() || !self.tools.watches_replies() {
            return response;
        }
        let recording = Recording::start(&self.tools, response);
        Box::pin(self.deliver(recording)).await
    }

    fn identity(&self) -> Hash {
        let ToolGate { run, head, content, .. } = &self.tools;
        hash([run.id.as_bytes(), &fingerprint::of_request(&head.method, &self.url, &head.headers, content)])
    }

    async fn deliver(self, recording: Arc<Recording>) -> Response<Body> {
        let mut head = recording.head.clone();
        head.headers.remove(CONTENT_LENGTH);
        let content_type = content_type(&head.headers);
        let mut delivery = Delivery {
            screen: ReplyFilter::of_body(self.route.format(), content_type, self.tools.reply_tools()),
            reader: recording.reader(),
            approved: Vec::new(),
            recording,
            request: self,
        };
        if content_type.contains("stream") {
            return Response::from_parts(head, delivery.into_stream(None));
        }
        // A plain reply keeps its head back too, so that it can still turn into a refusal.
        match delivery.next().await {
            Ok(Some(whole)) if delivery.screen.keep_alive().is_none() => {
                delivery.finish();
                Response::from_parts(head, body::whole(whole))
            }
            Ok(first) => Response::from_parts(head, delivery.into_stream(first)),
            Err(refusal) => refusal::reply(&refusal, Shape::Provider(delivery.request.route.api())),
        }
    }
}

fn content_type(headers: &HeaderMap) -> &str {
    headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// One client's pass over a reply.
struct Delivery {
    request: ModelRequest,
    recording: Arc<Recording>,
    reader: Reader,
    screen: ReplyFilter,
    /// Calls that a person has approved and that have not been sent yet.
    approved: Vec<CallKey>,
}

impl Delivery {
    /// The next bytes for the client.
    async fn next(&mut self) -> Result<Option<Bytes>, Refusal> {
        loop {
            let step = self.request.tools.turn(self.screen.backlog()).await.run(|| self.screen.step());
            match step.map_err(|why| self.fail(unreadable(&why)))? {
                Step::Read => match self.reader.next().await {
                    Piece::Data(data) => self.screen.push(&data),
                    Piece::End => self.screen.end(),
                    Piece::Broken(refusal) => return Err(self.fail(refusal)),
                },
                Step::Judge(calls) => {
                    for call in calls {
                        self.decide(call).await?;
                    }
                }
                Step::Send(events) => {
                    self.recording.claim(self.approved.drain(..))?;
                    return Ok(Some(events.concat().into()));
                }
                Step::Done => {
                    self.finish();
                    return Ok(None);
                }
            }
        }
    }

    async fn decide(&mut self, found: Found) -> Result<(), Refusal> {
        let (key, tools) = (found.key, &self.request.tools);
        let call = as_tool_call(tools, found);
        let needs_person = tools.would_ask(&call).await;
        let verdict = match self.recording.answer(key).filter(|_| needs_person) {
            Some(answer) => answer,
            None if needs_person => {
                held::keep(tools, self.request.identity(), &self.recording);
                let answer = verdict(tools, call, || self.recording.was_answered(key)).await?;
                self.recording.remember(key, answer.clone());
                answer
            }
            None => verdict(tools, call, || false).await?,
        };
        self.approved.extend((needs_person && verdict == CallOutcome::Allow).then_some(key));
        self.screen.decide(key, verdict);
        Ok(())
    }

    /// The next identical request is a new call.
    fn finish(&self) {
        self.request.tools.gate.held_replies.forget(&self.recording);
    }

    fn fail(&self, refusal: Refusal) -> Refusal {
        self.finish();
        self.request.tools.note(refusal)
    }

    fn into_stream(self, first: Option<Bytes>) -> Body {
        let (frames, mut received) = mpsc::channel(1);
        let gate = self.request.tools.gate.clone();
        gate.spawn(async move {
            tokio::select! {
                biased;
                () = frames.closed() => {}
                () = self.stream(first, &frames) => {}
            }
        });
        // Only an explicit None ends it: a reply that is dropped halfway must not look whole.
        let frames = futures_util::stream::poll_fn(move |cx| {
            received.poll_recv(cx).map(|piece| match piece {
                Some(piece) => piece.map(|data| Ok(Frame::data(data))),
                None => Some(Err(BodyError::other("the reply was cut"))),
            })
        });
        StreamBody::new(frames).boxed_unsync()
    }

    async fn stream(mut self, first: Option<Bytes>, client: &mpsc::Sender<Option<Bytes>>) {
        if first.is_some() {
            client.send(first).await.ok();
        }
        let refusal = loop {
            match self.next_with_keep_alives(client).await {
                Ok(None) => return drop(client.send(None).await),
                Ok(data) => drop(client.send(data).await),
                Err(refusal) => break refusal,
            }
        };
        let (status, code) = (refusal.reason.status().as_u16(), refusal.reason.code());
        let error = self.request.route.api().error_body(status, code, &refusal::message(&refusal));
        if let Some(event) = self.screen.error_event(&error) {
            client.send(Some(event)).await.ok();
        }
        tokio::time::sleep(BEFORE_CUTTING).await;
    }

    async fn next_with_keep_alives(
        &mut self,
        client: &mpsc::Sender<Option<Bytes>>,
    ) -> Result<Option<Bytes>, Refusal> {
        let keep_alive = self.screen.keep_alive();
        let mut next = pin!(self.next());
        loop {
            match tokio::time::timeout(KEEP_ALIVE_EVERY, &mut next).await {
                Ok(outcome) => return outcome,
                Err(_) => keep_alive.iter().for_each(|filler| drop(client.try_send(Some(filler.clone())))),
            }
        }
    }
}

pub fn as_tool_call(tools: &ToolGate, Found { name, toolset, args, .. }: Found) -> ToolCall {
    ToolCall { name, toolset, source: ToolSource::Model, server: tools.target.authority(), args }
}

/// An error is no answer about the call, and ends the whole reply. `went_to_a_copy` says whether another
/// client of this same reply got an answer.
pub async fn verdict(
    tools: &ToolGate,
    call: ToolCall,
    went_to_a_copy: impl Fn() -> bool,
) -> Result<CallOutcome, Refusal> {
    let name = shorten(&call.full_name(), 200).into_owned();
    let mut outcome = tools.pass(call.clone()).await;
    // Two replies that make the same call are two actions, and the approval released only one.
    while outcome.as_ref().is_err_and(|refusal| refusal.reason == Reason::Superseded) && !went_to_a_copy() {
        outcome = tools.pass(call.clone()).await;
    }
    match outcome {
        Ok(()) => Ok(CallOutcome::Allow),
        Err(refusal)
            if matches!(refusal.reason, Reason::Superseded | Reason::RunEnded | Reason::Unavailable) =>
        {
            Err(refusal)
        }
        // The remedy is for the operator. In the model's own words it would read as a plan.
        Err(refusal) => {
            Ok(CallOutcome::Deny(format!("[Tollgate: the tool {name:?} was not run. {}]", refusal.message)))
        }
    }
}

pub fn unreadable(why: &Unreadable) -> Refusal {
    Reason::UpstreamFailed.because(format!("The tool calls in the model's reply cannot be judged: {why}."))
}
