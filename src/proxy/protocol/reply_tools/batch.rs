//! Judging the tool calls in the results of a batch, which have one reply on each line.

use bytes::{Bytes, BytesMut};
use futures_util::stream;
use http::Response;
use http::header::{CONTENT_LENGTH, CONTENT_RANGE};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};

use super::context::ReplyContext;
use super::decide_all;
use super::tap::Tap;
use crate::base::body::{Body, BodyError};
use crate::base::refusal::{Reason, Refusal};
use crate::provider::json::Object;
use crate::provider::{Api, Endpoint, Format, Task};
use crate::proxy::admit::Call;
use crate::proxy::exchange::Exchange;
use crate::proxy::exchange::error_format::{self, ErrorFormat};
use crate::proxy::outbound::reply::decompressed;
use crate::proxy::state::held_replies::unreadable;
use crate::quota::memory::Allowance;
use crate::tool::reply::{ReplyFilter, Step, check_size};

/// Where OpenAI and Anthropic put the reply in a line.
const REPLY_PATHS: [[&str; 2]; 2] = [["response", "body"], ["result", "message"]];

/// A request for what may be a batch's results.
pub struct ResultsRequest {
    tools: ReplyContext,
    /// Whether a rule could apply to a call in them.
    is_watched: bool,
}

impl ResultsRequest {
    pub fn of(exchange: &Exchange, call: &Call) -> Option<Box<Self>> {
        let may_be_results = match call.endpoint.as_ref()? {
            Endpoint::Stored { route, .. } => route.format() == Format::Task(Task::MessageBatch),
            Endpoint::Storage => call.head.uri.path().ends_with("/content"),
            _ => false,
        };
        let tools = may_be_results.then(|| ReplyContext::new(exchange, call))?;
        Some(Box::new(Self { is_watched: tools.watches_replies(), tools }))
    }

    pub fn filter(self, response: Response<Body>) -> Response<Body> {
        if !response.status().is_success() {
            return response;
        } else if !self.is_watched {
            let Some(request) = self.tools.for_tap() else { return response };
            return Tap::on_results(request, self.tools.reply_tools(), response);
        }
        let (tools, (mut head, body)) = (self.tools, response.into_parts());
        let account = tools.state.account_of(&tools.run);
        let body = match head.headers.contains_key(CONTENT_RANGE) {
            true => Err(Reason::BadRequest
                .because("Part of a file cannot be searched for tool calls. Fetch all of it.")),
            false => decompressed(&mut head, body, &account.buffers()),
        };
        let body = match body {
            Ok(body) => body,
            Err(refusal) => {
                return error_format::reply(&tools.note(refusal), ErrorFormat::Provider(Api::OpenAi));
            }
        };
        head.headers.remove(CONTENT_LENGTH);
        let allowance = account.buffers().empty();
        let lines = Lines { tools, body, unsent: BytesMut::new(), allowance, is_json: None };
        let frames = stream::try_unfold(lines, |mut lines| async {
            let data = lines.next().await?;
            Ok::<_, BodyError>(data.map(|data| (Frame::data(data), lines)))
        });
        Response::from_parts(head, StreamBody::new(frames).boxed_unsync())
    }
}

struct Lines {
    tools: ReplyContext,
    body: Body,
    unsent: BytesMut,
    allowance: Allowance,
    /// Any other file passes as it comes.
    is_json: Option<bool>,
}

impl Lines {
    async fn next(&mut self) -> Result<Option<Bytes>, BodyError> {
        let mut searched = 0;
        let length = loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unsent[searched..]) {
                break searched + end + 1;
            }
            searched = self.unsent.len();
            let Some(frame) = self.body.frame().await else { break searched };
            let data = frame?.into_data().unwrap_or_default();
            self.is_json = self.is_json.or(data.first().map(|first| *first == b'{'));
            if self.is_json == Some(false) {
                return Ok(Some(data));
            }
            let size = searched + data.len();
            let fits =
                check_size(size).map_err(|why| unreadable(&why)).and_then(|()| self.allowance.reach(size));
            fits.map_err(|refusal| BodyError::other(self.tools.note(refusal)))?;
            self.unsent.extend_from_slice(&data);
        };
        if length == 0 {
            return Ok(None);
        }
        judged(&self.tools, self.unsent.split_to(length).freeze()).await.map(Some).map_err(BodyError::other)
    }
}

async fn judged(tools: &ReplyContext, line: Bytes) -> Result<Bytes, Refusal> {
    let Some((path, format, reply)) = tools.compute(line.len(), || reply_in(&line)).await else {
        return Ok(line);
    };
    let mut filter = ReplyFilter::of_body(format, "application/json", tools.reply_tools());
    filter.push(reply);
    filter.end();
    let mut passed = Vec::new();
    loop {
        let step = tools.compute(filter.backlog(), || filter.step()).await;
        match step.map_err(|why| tools.note(unreadable(&why)))? {
            Step::Read | Step::Done => break,
            Step::Send(events) => passed.extend(events.concat()),
            Step::Judge(calls) => decide_all(tools, &mut filter, calls).await?,
        }
    }
    if passed == reply {
        return Ok(line.clone());
    }
    let edited = Object::parse(&line).and_then(|line| line.with(&path, &String::from_utf8_lossy(&passed)));
    edited.map(|line| (line + "\n").into()).map_err(|why| tools.note(unreadable(&why.as_str().into())))
}

pub(super) fn reply_in(line: &[u8]) -> Option<([&'static str; 2], Format, &[u8])> {
    let line = Object::parse(line).ok().filter(|line| line.has("custom_id") == Ok(true))?;
    REPLY_PATHS.into_iter().find_map(|path @ [outer, inner]| {
        let raw = line.object(outer).ok()?.get(inner).ok()??;
        let formats =
            [("choices", Format::Chat), ("output", Format::Responses), ("content", Format::Messages)];
        let reply = Object::of(raw).ok()?;
        let (_, format) = formats.into_iter().find(|(key, _)| reply.has(key) == Ok(true))?;
        Some((path, format, raw.get().as_bytes()))
    })
}
