//! Judging the tool calls in a model's reply on its way to the agent.
//!
//! This stands between the meter and the client, so a reply is read and billed at the provider's pace however
//! long a person takes.

pub mod batch;
pub mod context;
mod question;
pub mod realtime;
pub mod socket;
mod tap;
mod together;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{HeaderMap, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::sync::mpsc;

use self::context::ReplyContext;
use self::tap::Tap;
use self::together::Together;
use crate::approval::fingerprint;
use crate::base::body::{self, Body, BodyError};
use crate::base::crypto::{Hash, hash};
use crate::base::refusal::{Reason, Refusal};
use crate::base::text::shorten;
use crate::provider::{Endpoint, Route};
use crate::proxy::admit::{self, Call, Candidate, Watch};
use crate::proxy::exchange::Exchange;
use crate::proxy::exchange::error_format::{self, ErrorFormat};
use crate::proxy::state::held_replies::{self, Piece, Reader, Recording, unreadable};
use crate::tool::call::{ToolCall, ToolSource};
use crate::tool::reply::{CallKey, CallOutcome, Found, ReplyFilter, Step};

/// Well under the shortest read timeout of an official SDK, which is botocore's 60 s.
pub const KEEP_ALIVE_EVERY: Duration = Duration::from_secs(2);
/// Lets the event that says why a stream is cut leave before the connection is reset.
const BEFORE_CUTTING: Duration = Duration::from_millis(100);

/// A request whose reply may hold tool calls, as the agent sent it.
pub struct ModelRequest {
    tools: ReplyContext,
    route: Route,
    url: String,
}

/// The reply to an earlier copy of this request, if it is waiting for a person.
pub fn held_reply_to(candidate: &Candidate) -> Option<(ModelRequest, Arc<Recording>)> {
    let (exchange, call) = (candidate.exchange(), candidate.call());
    let replies = &exchange.state.held_replies;
    // Nearly always nothing is held, and then the request is not hashed.
    if call.endpoint.is_none() || replies.is_empty() {
        return None;
    }
    let request = ModelRequest::of(exchange, call)?;
    replies.find(request.identity()).map(|held| (request, held))
}

impl ModelRequest {
    pub fn of(exchange: &Exchange, call: &Call) -> Option<Self> {
        let (Endpoint::Model(route) | Endpoint::Stored { route, .. }) = call.endpoint.as_ref()? else {
            return None;
        };
        route.format().is_conversation().then(|| Self {
            tools: ReplyContext::new(exchange, call),
            route: route.clone(),
            url: call.url(),
        })
    }

    /// Answers a resent request from the reply that it already has. Nothing is sent, reserved or billed.
    pub async fn join(self, candidate: Candidate, held: Arc<Recording>) -> Response<Body> {
        let mut exchange = match admit::judge_only(candidate).await {
            Ok(exchange) => exchange,
            Err(refused) => return super::http::refuse(refused).await,
        };
        exchange.record.status = Some(held.head.status.as_u16());
        exchange.record.message =
            Some("It joined the held reply to an identical request, and was not sent.".into());
        drop(exchange);
        self.deliver(held).await
    }

    /// Unless a rule could apply to a call in it, the reply passes as it comes, and its calls are only recorded.
    pub async fn filter(self, response: Response<Body>) -> Response<Body> {
        if !response.status().is_success() {
            return response;
        } else if !self.tools.watches_replies() {
            let Some(request) = self.tools.for_tap() else { return response };
            return Tap::on_reply(request, self.route.format(), self.tools.reply_tools(), response);
        }
        let recording = Recording::start(&self.tools.state, &self.tools.run, response);
        Box::pin(self.deliver(recording)).await
    }

    fn identity(&self) -> Hash {
        let ReplyContext { run, head, content, .. } = &self.tools;
        hash([run.id.as_bytes(), &fingerprint::of_request(&head.method, &self.url, &head.headers, content)])
    }

    async fn deliver(self, recording: Arc<Recording>) -> Response<Body> {
        let mut head = recording.head.clone();
        head.headers.remove(CONTENT_LENGTH);
        let content_type = content_type(&head.headers);
        let mut delivery = Delivery {
            filter: ReplyFilter::of_body(self.route.format(), content_type, self.tools.reply_tools()),
            reader: recording.reader(),
            approved: Vec::new(),
            recording,
            request: self,
        };
        if content_type.contains("stream") || content_type.contains("ndjson") {
            return Response::from_parts(head, delivery.into_stream(None));
        }
        // A plain reply keeps its head back too, so that it can still turn into a refusal.
        match delivery.next().await {
            Ok(Some(whole)) if delivery.filter.keep_alive().is_none() => {
                delivery.finish();
                Response::from_parts(head, body::whole(whole))
            }
            Ok(first) => Response::from_parts(head, delivery.into_stream(first)),
            Err(refusal) => {
                error_format::reply(&refusal, ErrorFormat::Provider(delivery.request.route.api()))
            }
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
    filter: ReplyFilter,
    /// Calls that a person has approved and that have not been sent yet.
    approved: Vec<CallKey>,
}

impl Delivery {
    /// The next bytes for the client.
    async fn next(&mut self) -> Result<Option<Bytes>, Refusal> {
        loop {
            let step = self.request.tools.compute(self.filter.backlog(), || self.filter.step()).await;
            match step.map_err(|why| self.fail(unreadable(&why)))? {
                Step::Read => match self.reader.next().await {
                    Piece::Data(data) => self.filter.push(&data),
                    Piece::End => self.filter.end(),
                    Piece::Broken(refusal) => return Err(self.fail(refusal)),
                },
                Step::Judge(calls) => {
                    let mut together = Together::new(calls);
                    while let Some(call) = together.next().await {
                        let watch = self.decide(call.clone()).await?;
                        together.decided(call, watch);
                    }
                }
                Step::Send(events) => {
                    self.recording.claim(self.approved.drain(..))?;
                    self.request.tools.remember_denied(&mut self.filter);
                    return Ok(Some(events.concat().into()));
                }
                Step::Done => {
                    self.finish();
                    return Ok(None);
                }
            }
        }
    }

    /// Returns a watch if the call is let through.
    async fn decide(&mut self, found: Found) -> Result<Option<Watch>, Refusal> {
        let (key, tools) = (found.key, &self.request.tools);
        let call = as_tool_call(tools, found);
        self.approved.retain(|approved| *approved != key);
        let Some(asking) = tools.would_ask(&call).await else {
            let (outcome, watch) = verdict(tools, call, || false).await?;
            self.filter.decide(key, outcome);
            return Ok(watch);
        };
        let reasons = asking.reasons();
        self.recording.abandoned.wait().await;
        let (outcome, watch) = match asking.earlier_answer(&self.recording, key).await? {
            Some(answer) => answer,
            None => {
                held_replies::keep(&tools.state, &tools.run, self.request.identity(), &self.recording);
                question::ask(tools, &self.recording, (key, call), reasons).await?
            }
        };
        self.approved.extend(watch.is_some().then_some(key));
        self.filter.decide(key, outcome);
        Ok(watch)
    }

    /// The next identical request is a new call.
    fn finish(&self) {
        self.request.tools.state.held_replies.forget(&self.recording);
    }

    fn fail(&self, refusal: Refusal) -> Refusal {
        self.finish();
        self.request.tools.note(refusal)
    }

    fn into_stream(self, first: Option<Bytes>) -> Body {
        let (frames, mut received) = mpsc::channel(1);
        let state = self.request.tools.state.clone();
        state.spawn(async move {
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
        let error = self.request.route.api().error_body(status, code, &error_format::message(&refusal));
        if let Some(event) = self.filter.error_event(&error) {
            client.send(Some(event)).await.ok();
        }
        tokio::time::sleep(BEFORE_CUTTING).await;
    }

    async fn next_with_keep_alives(
        &mut self,
        client: &mpsc::Sender<Option<Bytes>>,
    ) -> Result<Option<Bytes>, Refusal> {
        let keep_alive = self.filter.keep_alive();
        let mut next = pin!(self.next());
        loop {
            match tokio::time::timeout(KEEP_ALIVE_EVERY, &mut next).await {
                Ok(outcome) => return outcome,
                Err(_) => keep_alive.iter().for_each(|filler| drop(client.try_send(Some(filler.clone())))),
            }
        }
    }
}

/// For a reply that is not kept for a resend.
async fn decide_all(
    tools: &ReplyContext,
    filter: &mut ReplyFilter,
    calls: Vec<Found>,
) -> Result<(), Refusal> {
    let mut together = Together::new(calls);
    while let Some(call) = together.next().await {
        let (outcome, watch) = verdict(tools, as_tool_call(tools, call.clone()), || false).await?;
        filter.decide(call.key, outcome);
        together.decided(call, watch);
    }
    Ok(())
}

pub fn as_tool_call(tools: &ReplyContext, Found { name, toolset, args, .. }: Found) -> ToolCall {
    ToolCall { name, toolset, source: ToolSource::Model, server: tools.target.authority(), args }
}

/// A call that is let through comes with its watch. An error is no answer about the call, and ends the whole reply.
/// `is_moot` says whether the client has left, or another client of this same reply got an answer.
pub async fn verdict(
    tools: &ReplyContext,
    call: ToolCall,
    is_moot: impl Fn() -> bool,
) -> Result<(CallOutcome, Option<Watch>), Refusal> {
    let name = shorten(&call.full_name(), 200).into_owned();
    let mut outcome = tools.pass(call.clone()).await;
    // Two replies that make the same call are two actions, and the approval released only one.
    while outcome.as_ref().is_err_and(|refusal| refusal.reason == Reason::Superseded) && !is_moot() {
        outcome = tools.pass(call.clone()).await;
    }
    match outcome {
        Ok(watch) => Ok((CallOutcome::Allow, Some(watch))),
        Err(refusal)
            if matches!(refusal.reason, Reason::Superseded | Reason::RunEnded | Reason::Unavailable) =>
        {
            Err(refusal)
        }
        // The remedy is for the operator. In the model's own words it would read as a plan.
        Err(refusal) => {
            let notice = format!("[Tollgate: the tool {name:?} was not run. {}]", refusal.message);
            Ok((CallOutcome::Deny(notice), None))
        }
    }
}
