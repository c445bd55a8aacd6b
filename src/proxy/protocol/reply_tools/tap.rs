//! Recording the tool calls in a reply that no rule looks at.
//!
//! A tap only listens. On the reply's way it searches for the start of a call, and from there on a task of its own parses
//! a copy. So nothing that it meets can delay, change or end the reply. What it cannot read, it records as such.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::stream;
use http::{Method, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::sync::mpsc;

use super::{batch, content_type, realtime};
use crate::audit::{Kind, PASSED_TO};
use crate::base::body::{Body, BodyError};
use crate::base::crypto::Hash;
use crate::base::target::Target;
use crate::base::text::shorten;
use crate::config::tool_server::ReplyTool;
use crate::provider::Format;
use crate::proxy::body::codec::{self, Encoding};
use crate::proxy::body::size_of_arguments;
use crate::proxy::exchange::Exchange;
use crate::proxy::state::ProxyState;
use crate::quota::memory::Allowance;
use crate::run::Run;
use crate::tool::call::{ToolCall, ToolSource};
use crate::tool::reply::{
    CallOutcome, CallSearch, Found, ReplyFilter, Searched, Step, Unreadable, check_size, may_have_call,
};

/// An unfinished event of up to this size is covered by its connection's slot.
const UNCHARGED: usize = 4 << 10;
/// What a waiting piece costs besides its content.
const PER_PIECE: usize = 128;
const NO_MEMORY: &str = "its run holds too much memory";

/// The request that a reply answers. It has no head or body, which need not stay in memory while the reply streams.
#[derive(Clone)]
pub struct Answered {
    pub state: Arc<ProxyState>,
    pub run: Arc<Run>,
    pub target: Target,
    pub method: Method,
    pub path: String,
    pub request_id: Option<String>,
}

/// What a tap listens to.
enum Source {
    Body {
        format: Format,
        content_type: String,
        encodings: Vec<Encoding>,
        tools: Vec<Arc<ReplyTool>>,
    },
    /// One response on a WebSocket.
    Messages(Vec<Arc<ReplyTool>>),
    Realtime,
    /// A batch's results.
    Lines(Vec<Encoding>, Vec<Arc<ReplyTool>>),
}

/// A copy of a piece with its charge, or why the rest of the reply is missing.
type Piece = Result<(Bytes, Allowance), &'static str>;

pub struct Tap {
    /// Until its task has been started.
    waiting: Option<(Answered, Source)>,
    search: Option<CallSearch>,
    /// For what the search holds. After that it only names the pool that pays for the copies.
    allowance: Option<Allowance>,
    task: Option<mpsc::UnboundedSender<Piece>>,
}

impl Tap {
    fn new(request: Answered, source: Source, search: Option<CallSearch>) -> Self {
        Self { waiting: Some((request, source)), search, allowance: None, task: None }
    }

    pub fn on_reply(
        request: Answered,
        format: Format,
        tools: Vec<Arc<ReplyTool>>,
        response: Response<Body>,
    ) -> Response<Body> {
        let content_type = content_type(response.headers()).to_owned();
        // A metered reply has been decompressed, and one at a flat price has not.
        let encodings = match codec::encodings(response.headers()) {
            Ok(encodings) => encodings,
            Err(why) => {
                request.record_unread(&Unreadable(why));
                return response;
            }
        };
        // A call that is written as text has no marker.
        let search = (tools.is_empty() && encodings.is_empty()).then(|| CallSearch::new(&content_type));
        Self::new(request, Source::Body { format, content_type, encodings, tools }, search).on(response)
    }

    pub fn on_results(
        request: Answered,
        tools: Vec<Arc<ReplyTool>>,
        response: Response<Body>,
    ) -> Response<Body> {
        match codec::encodings(response.headers()) {
            Ok(encodings) => Self::new(request, Source::Lines(encodings, tools), None).on(response),
            Err(_) => response,
        }
    }

    pub fn for_messages(request: Answered, tools: Vec<Arc<ReplyTool>>) -> Self {
        Self::new(request, Source::Messages(tools), None)
    }

    pub fn for_realtime(request: Answered) -> Self {
        Self::new(request, Source::Realtime, None)
    }

    fn on(self, response: Response<Body>) -> Response<Body> {
        let mut tap = Box::new(self);
        let listen = move |frame: &Frame<Bytes>| frame.data_ref().into_iter().for_each(|data| tap.push(data));
        response.map(|body| body.inspect_frame(listen).boxed_unsync())
    }

    pub fn has_found_call(&self) -> bool {
        self.waiting.is_none()
    }

    /// The next piece of a body, or the next message.
    pub fn push(&mut self, piece: &[u8]) {
        let Some((request, source)) = &self.waiting else { return self.send(piece) };
        let Some(search) = &mut self.search else {
            if !matches!(source, Source::Messages(tools) if tools.is_empty()) || may_have_call(piece) {
                self.start();
                self.send(piece);
            }
            return;
        };
        match search.push(piece) {
            Searched::Nothing if search.held_bytes() <= UNCHARGED => self.allowance = None,
            Searched::Nothing => {
                // Charged anew, so that it leaves the room that calls under way need.
                self.allowance = None;
                let bodies = request.state.account_of(&request.run).bodies();
                let held = search.held_bytes();
                self.allowance = check_size(held).ok().and_then(|()| bodies.admit(held).ok());
                if self.allowance.is_none() {
                    search.forget();
                }
            }
            Searched::Found(start) => {
                self.start();
                self.send(&start);
            }
            Searched::Missed => {
                self.start();
                self.give_up("it is too large for the memory that its run has left");
            }
        }
    }

    fn start(&mut self) {
        (self.search, self.allowance) = (None, None);
        let Some((request, source)) = self.waiting.take() else { return };
        let (task, pieces) = mpsc::unbounded_channel();
        self.allowance = Some(request.state.account_of(&request.run).bodies().empty());
        self.task = Some(task);
        request.state.clone().spawn(async move {
            if let Err(why) = request.read(source, pieces).await {
                request.record_unread(&why);
            }
        });
    }

    fn send(&mut self, piece: &[u8]) {
        let (Some(task), Some(allowance)) = (&self.task, &self.allowance) else { return };
        let Ok(charge) = allowance.pool().admit(piece.len() + PER_PIECE) else {
            return self.give_up(NO_MEMORY);
        };
        // A copy, since a piece may be a small part of a large buffer.
        if task.send(Ok((Bytes::copy_from_slice(piece), charge))).is_err() {
            self.task = None;
        }
    }

    fn give_up(&mut self, why: &'static str) {
        self.task.take().into_iter().for_each(|task| drop(task.send(Err(why))));
    }
}

impl Answered {
    /// Returns when the tap is dropped.
    async fn read(&self, source: Source, pieces: mpsc::UnboundedReceiver<Piece>) -> Result<(), Unreadable> {
        let (mut filter, encodings) = match source {
            Source::Body { format, content_type, encodings, tools } => {
                (ReplyFilter::of_body(format, &content_type, tools), encodings)
            }
            Source::Messages(tools) => (ReplyFilter::of_messages(Format::Responses, tools), Vec::new()),
            Source::Realtime => return self.read_session(pieces).await,
            Source::Lines(encodings, tools) => {
                return self.read_lines(self.decoded(pieces, encodings), tools).await;
            }
        };
        let mut body = self.decoded(pieces, encodings);
        let mut allowance = self.state.account_of(&self.run).bodies().empty();
        while let Some(frame) = body.frame().await {
            filter
                .push(&frame.map_err(|error| Unreadable(error.to_string()))?.into_data().unwrap_or_default());
            allowance.resize(filter.backlog()).map_err(|_| NO_MEMORY)?;
            self.record_calls(&mut filter).await?;
        }
        filter.end();
        self.record_calls(&mut filter).await
    }

    async fn read_session(&self, mut events: mpsc::UnboundedReceiver<Piece>) -> Result<(), Unreadable> {
        let (account, mut known) = (self.state.account_of(&self.run), VecDeque::<Hash>::new());
        while let Some(event) = events.recv().await {
            let (event, _charge) = event?;
            let calls = account.compute(event.len(), || realtime::whole_calls(&event, &self.target)).await;
            for (key, call) in calls {
                if !known.contains(&key) {
                    known.truncate(realtime::MAX_VERDICTS - 1);
                    known.push_front(key);
                    self.record(call).await;
                }
            }
        }
        Ok(())
    }

    /// With no encodings, each piece stays a frame of its own.
    fn decoded(&self, mut pieces: mpsc::UnboundedReceiver<Piece>, encodings: Vec<Encoding>) -> Body {
        let as_frame = |piece: Piece| piece.map(|(data, _)| Frame::data(data)).map_err(BodyError::other);
        let frames = stream::poll_fn(move |cx| pieces.poll_recv(cx).map(|piece| piece.map(as_frame)));
        let buffers = self.state.account_of(&self.run).buffers();
        codec::decoded(StreamBody::new(frames).boxed_unsync(), encodings, &buffers)
    }

    async fn read_lines(&self, mut body: Body, tools: Vec<Arc<ReplyTool>>) -> Result<(), Unreadable> {
        let account = self.state.account_of(&self.run);
        let (mut line, mut allowance) = (BytesMut::new(), account.bodies().empty());
        let mut is_results = false;
        while let Some(frame) = body.frame().await {
            let data = match frame {
                Ok(frame) => frame.into_data().unwrap_or_default(),
                Err(error) => return if is_results { Err(Unreadable(error.to_string())) } else { Ok(()) },
            };
            for part in data.split_inclusive(|byte| *byte == b'\n') {
                // Any other file.
                if !is_results && !part.starts_with(b"{") {
                    return Ok(());
                }
                is_results = true;
                check_size(line.len() + part.len())?;
                allowance.reach(line.len() + part.len()).map_err(|_| NO_MEMORY)?;
                line.extend_from_slice(part);
                if part.ends_with(b"\n") {
                    self.read_line(&line.split(), &tools).await;
                }
            }
        }
        self.read_line(&line, &tools).await;
        Ok(())
    }

    async fn read_line(&self, line: &[u8], tools: &[Arc<ReplyTool>]) {
        let find = || (!tools.is_empty() || may_have_call(line)).then(|| batch::reply_in(line)).flatten();
        let Some((_, format, reply)) = self.state.account_of(&self.run).compute(line.len(), find).await
        else {
            return;
        };
        let mut filter = ReplyFilter::of_body(format, "application/json", tools.to_vec());
        filter.push(reply);
        filter.end();
        if let Err(why) = self.record_calls(&mut filter).await {
            self.record_unread(&why);
        }
    }

    /// Those that are whole by now.
    async fn record_calls(&self, filter: &mut ReplyFilter) -> Result<(), Unreadable> {
        let account = self.state.account_of(&self.run);
        loop {
            match account.compute(filter.backlog(), || filter.step()).await? {
                Step::Read | Step::Done => return Ok(()),
                Step::Send(_) => tokio::task::consume_budget().await,
                Step::Judge(calls) => {
                    for Found { key, name, toolset, args } in calls {
                        filter.decide(key, CallOutcome::Allow);
                        let server = self.target.authority();
                        self.record(ToolCall { name, toolset, source: ToolSource::Model, server, args })
                            .await;
                    }
                }
            }
        }
    }

    async fn record(&self, call: ToolCall) {
        // It is the log that waits here, and not the reply. A store that fails keeps what is queued.
        self.state.store.ready().await.ok();
        let mut exchange = self.exchange(&action_of(&call));
        let calls = [call];
        exchange.record.tools = vec![exchange.tool_record(&calls[0], None, "allow")];
        exchange.keep_arguments(&calls, size_of_arguments(&calls)).await;
        exchange.record.message = Some(format!("{PASSED_TO} the agent."));
        exchange.only_record();
    }

    fn record_unread(&self, why: &Unreadable) {
        let mut exchange = self.exchange(&format!("a reply from {}", self.target.authority()));
        let message = format!("The reply was passed on, but tool calls in it may not be recorded: {why}.");
        exchange.record.message = Some(shorten(&exchange.mask(&message), 500).into_owned());
        exchange.only_record();
    }

    /// For something in the reply.
    pub fn exchange(&self, action: &str) -> Exchange {
        let mut exchange = Exchange::open(self.state.clone(), self.run.clone());
        (exchange.record.kind, exchange.record.request) = (Kind::ToolCall, self.request_id.clone());
        exchange.describe(&self.method, &format!("{}{}", self.target, self.path));
        let action = exchange.mask(action);
        exchange.record.reply_to = exchange.record.action.replace(action);
        exchange
    }
}

pub fn action_of(call: &ToolCall) -> String {
    format!("{} from {}", shorten(&call.full_name(), 200), call.server)
}
